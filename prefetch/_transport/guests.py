"""What a client that has come by a named address may ask for. docs/serving.md states the limits."""

import functools
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from prefetch._data.classes import UNTRUSTED, Identity
from prefetch._data.errors import Fault
from prefetch._data.layout import Layout, layout_of
from prefetch._data.messages import (
    TOKEN_SIZE,
    Command,
    Freeze,
    GetStats,
    Release,
    Reply,
    Request,
    Update,
)
from prefetch._data.rows import Rows
from prefetch._data.tree import Tree

LONGEST_FRAME, LONGEST_WITH_UPDATES = 1 << 30, 64 << 30  # bytes
LARGEST_LAYOUT = 256 << 10  # bytes of a sample's structure, names and constants
MOST_SESSIONS, MOST_FROZEN = 16_384, 1024

NO_UPDATES = Fault("PermissionError", "this address takes no weights; serve with allow_update=True")
_OWNERS_ONLY = Fault("PermissionError", "only the engine's owner may ask for that")
_FULL = "a connection may hold at most {:,} {}; close those that you are done with"


class Guest:
    def __init__(self, allow_update: bool, vouched_for: Callable[[], frozenset[Identity]]) -> None:
        self._allow_update, self._vouched_for = allow_update, vouched_for
        self._sessions: set[bytes] = set()
        self._frozen: set[bytes] = set()

    def screened(self, message: Any) -> Any:
        """What to post in its place; or a `Reply` that refuses it."""
        if type(message) is Request and not (
            message.initial or message.first or message.rows.layout.classes
        ):
            return message
        match message:
            case Request(number, rows, step=step, initial=initial, first=first):
                if initial and not _enter(self._sessions, step, MOST_SESSIONS):
                    return Reply(number, fault=_full(MOST_SESSIONS, "sessions"))
                safe = self._safe
                return replace(message, rows=safe(rows), initial=safe(initial), first=safe(first))
            case Command(number, Update() | Freeze(update=Update())) if not self._allow_update:
                return Reply(number, fault=NO_UPDATES)
            case Command(number, Freeze(token)):
                if len(token) != TOKEN_SIZE or not _enter(self._frozen, token, MOST_FROZEN):
                    return Reply(number, fault=_full(MOST_FROZEN, "frozen handles"))
            case Command(number, operation) if type(operation) not in (GetStats, Update):
                return Reply(number, fault=_OWNERS_ONLY)
            case Release(tokens):
                own = [
                    token for token in tokens if token in self._sessions or token in self._frozen
                ]
                self._sessions.difference_update(own)
                self._frozen.difference_update(own)
                return Release(own)
        return message

    def _safe(self, rows: Rows | None) -> Rows | None:
        if rows is None or rows.layout.classes <= (vouched_for := self._vouched_for()):
            return rows
        return Rows(_distrusted(rows.layout, vouched_for), rows.count, rows.leaves)


def _enter(tokens: set[bytes], start: bytes | None, most: int) -> bool:
    """Whether there is room for the token."""
    token = (start or b"")[:TOKEN_SIZE]
    if len(tokens) < most:
        tokens.add(token)
    return token in tokens


def _full(most: int, what: str) -> Fault:
    return Fault("RuntimeError", _FULL.format(most, what))


@functools.lru_cache(1024)
def _distrusted(layout: Layout, vouched_for: frozenset[Identity]) -> Layout:
    def marked(tree: Tree) -> Tree:
        identity = tree.module, tree.name, tree.keys
        suspect = identity in layout.classes and identity not in vouched_for
        children = tuple(map(marked, tree.children))
        return replace(tree, children=children, module=UNTRUSTED * suspect + tree.module)

    return layout_of(marked(layout.tree), layout.leaves, layout.target)


def as_lost(reply: Reply) -> Reply:
    """To a guest, an engine that closes is a connection that breaks."""
    if reply.fault and reply.fault.type == "ClosedError":
        return replace(reply, fault=Fault.gone(reply.fault.message))
    return reply
