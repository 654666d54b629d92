"""One client as the server sees it. Only the holder of the server's lock reads from it.

A **guest** is a client that has come by a named address, and not through `Engine.client`. Each of
its messages is screened, within the limits that docs/serving.md states.
"""

import functools
import resource
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

from msgspec.structs import replace

from prefetch._core.core import Core
from prefetch._core.items import Peer
from prefetch._data.classes import UNTRUSTED, Identity
from prefetch._data.errors import Fault
from prefetch._data.layout import Layout, layout_of
from prefetch._data.limits import Quota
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
from prefetch._system.pool import Pool
from prefetch._transport import frames
from prefetch._transport.acceptor import ListenerConfig
from prefetch._transport.backlog import MOST_UNREAD, Backlog
from prefetch._transport.endpoint import Endpoint
from prefetch._transport.engine_lanes import EngineLane
from prefetch._transport.sockets import hang_up

_FIRST_SEGMENT = 4 << 20  # bytes of address space, for each size of large result
_MOST_READS = 16  # from one client before the others get a turn

Notify = Callable[["Connection"], None]


LONGEST_FRAME, LONGEST_WITH_UPDATES = 1 << 30, 64 << 30  # bytes
LARGEST_LAYOUT = 256 << 10  # bytes of a sample's structure, names and constants
MOST_SESSIONS, MOST_FROZEN = 16_384, 1024
# The bytes of a frame that a client leaves for all but a call's values and keys. That is mainly
# layouts, of which a session's step has up to three.
_ENVELOPE = 4 * LARGEST_LAYOUT

_OWNERS_ONLY = Fault("PermissionError", "only the engine's owner may ask for that")


class Guest:
    def __init__(
        self, allow_update: bool, allowed_classes: Callable[[], frozenset[Identity]]
    ) -> None:
        self._allow_update, self._allowed_classes = allow_update, allowed_classes
        self._sessions = Quota("sessions", MOST_SESSIONS)
        self._frozen = Quota("frozen handles", MOST_FROZEN)

    def screened(self, message: Any) -> Any:
        """What to post in its place; or a `Reply` that refuses it."""
        if type(message) is Request and not (
            message.initial or message.first or message.rows.layout.classes
        ):
            return message
        match message:
            case Request(number, rows, step=step, initial=initial, first=first):
                if initial and (fault := _enter(self._sessions, (step or b"")[:TOKEN_SIZE])):
                    return Reply(number, fault=fault)
                safe = self._safe
                return replace(message, rows=safe(rows), initial=safe(initial), first=safe(first))
            case Command(number, Update() | Freeze(update=Update())) if not self._allow_update:
                return Reply(number, fault=frames.NO_UPDATES)
            case Command(number, Freeze(token)):
                if fault := _enter(self._frozen, token):
                    return Reply(number, fault=fault)
            case Command(number, operation) if type(operation) not in (GetStats, Update):
                return Reply(number, fault=_OWNERS_ONLY)
            case Release(tokens):
                sessions, frozen = self._sessions.tokens, self._frozen.tokens
                own = [token for token in tokens if token in sessions or token in frozen]
                sessions.difference_update(own)
                frozen.difference_update(own)
                return Release(own)
        return message

    def _safe(self, rows: Rows | None) -> Rows | None:
        if rows is None or rows.layout.classes <= (allowed_classes := self._allowed_classes()):
            return rows
        return Rows(_distrusted(rows.layout, allowed_classes), rows.count, rows.leaves)


def _enter(quota: Quota, token: bytes) -> Fault | None:
    """Counts the token, or returns why it is refused."""
    if len(token) != TOKEN_SIZE:
        return Fault("RuntimeError", f"a token must have {TOKEN_SIZE} bytes")
    try:
        quota.add([token])
    except RuntimeError as error:
        return Fault.of(error)
    return None


@functools.lru_cache(1024)
def _distrusted(layout: Layout, allowed_classes: frozenset[Identity]) -> Layout:
    def marked(tree: Tree) -> Tree:
        identity = tree.module, tree.name, tree.keys
        suspect = identity in layout.classes and identity not in allowed_classes
        children = tuple(map(marked, tree.children))
        return replace(tree, children=children, module=UNTRUSTED * suspect + tree.module)

    return layout_of(marked(layout.tree), layout.leaves, layout.target)


def _as_lost(reply: Reply) -> Reply:
    """To a guest, an engine that closes is a connection that breaks."""
    if reply.fault and reply.fault.type == "ClosedError":
        return replace(reply, fault=Fault.gone(reply.fault.message))
    return reply


class Connection:
    def __init__(
        self,
        sock: socket.socket,
        config: ListenerConfig,
        core: Core,
        on_lane: Callable[[EngineLane], None],
        on_backlog: Notify,
        on_return: Notify,
    ) -> None:
        self.config, self._core, self._on_lane = config, core, on_lane
        self.wants_updates, self.wants_logs = True, False
        self._answered = monotonic()  # when it last pinged a guest
        self._guest: Guest | None = None
        self._longest_frame = self._largest_layout = frames.MAX_FRAME
        if config.guests:
            self._guest = Guest(config.allow_update, lambda: core.allowed_classes)
            self._largest_layout, self._longest_frame = LARGEST_LAYOUT, LONGEST_FRAME
            if config.allow_update:
                self._longest_frame = LONGEST_WITH_UPDATES
        # Each connection has a pool of its own, since a client can write to all of it.
        self._pool = Pool(shared=config.local, first_segment=_FIRST_SEGMENT)
        self.endpoint = Endpoint(
            sock,
            self._pool,
            on_backlog=lambda: on_backlog(self),
            on_return=lambda _: on_return(self),
            on_lane=self._take_a_lane,
            longest_frame=self._longest_frame,
            largest_layout=self._largest_layout,
        )
        self._backlog = Backlog(self.endpoint, core.post, remind=lambda: on_return(self))

    def welcome(self) -> None:
        """Under the lock of the version, and before any news."""
        if self._guest:
            info = replace(
                self._core.info,
                largest_layout=LARGEST_LAYOUT,
                largest_message=self._longest_frame - _ENVELOPE,
                most_sessions=MOST_SESSIONS,
                most_frozen=MOST_FROZEN,
            )
            self.tell(frames.Welcome(info, self._core.version, self.config.allow_update))

    @property
    def overloaded(self) -> bool:
        """Whether its next requests are to be left unread."""
        return self.endpoint.unsent >= MOST_UNREAD or not self._backlog.is_empty

    def flush(self) -> bool:
        """Writes what the socket has room for. Returns whether nothing is left."""
        self.endpoint.flush()
        self._backlog.catch_up()
        return self._backlog.is_empty and not self.endpoint.unsent

    def read(self) -> None:
        """Hits and refusals are answered at once. Raises `Disconnected` or `ProtocolError`."""
        core, guest = self._core, self._guest
        if guest:
            now = monotonic()
            # It pings only when it has heard from the client, which then notices a link that has
            # lost either direction. Any bytes count, since a ping may be behind a long frame.
            if now - self._answered > frames.PING_EVERY / 2:
                self._answered = now
                self.endpoint.send([])
        for _ in range(_MOST_READS):
            messages, more = self.endpoint.receive()
            hits = []
            for message in map(guest.screened, messages) if guest else messages:
                if type(message) is Reply:
                    hits.append(message)
                elif type(message) is frames.Subscribe:
                    self.wants_updates = message.updates
                    self.wants_logs = message.logs and not guest
                elif type(message) is Request and message.keys and (hit := core.answer(message)):
                    hits.append(hit)
                else:
                    core.post(self, message)
            if hits:
                self.deliver(hits)
            if not more:
                break
        if self._backlog.paused:
            self._backlog.catch_up()

    def _take_a_lane(self, sock: socket.socket) -> None:
        """A client whose lane is refused sees its end, and keeps to the connection."""
        screen = self._guest.screened if self._guest else None
        try:
            if _descriptors_are_scarce(sock):
                raise OSError("new clients need the descriptors more")
            self._on_lane(
                EngineLane(sock, self, self.endpoint.borrower, screen, self._largest_layout)
            )
        except (OSError, ValueError):
            hang_up(sock)
            sock.close()

    def deliver(self, replies: list[Reply], lane: Peer | None = None) -> None:
        """`lane` is the one by which their requests came, if it has no room for the replies."""
        if self._guest and self._core.closing:
            replies = list(map(_as_lost, replies))
        self._backlog.send(replies, lane or self)

    def tell(self, message: object) -> None:
        if type(message) is frames.Goodbye:  # The client reads no further.
            self._backlog.send([message], self)
        else:
            self.endpoint.send([message])

    def close(self) -> None:
        self._backlog.close()
        self._pool.close()
        self.endpoint.close()
        self._core.post(self, None)


def _descriptors_are_scarce(newest: socket.socket) -> bool:
    """The system gives out the lowest free number."""
    return 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4 * newest.fileno()
