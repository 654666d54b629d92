"""The state of each session between its steps, and which peer owns each session or frozen handle.

What a peer owns is freed when that peer goes. This is plain state under the core's lock.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._data.errors import Fault
from prefetch._data.layout import layout_of
from prefetch._data.messages import RESET_SOME, SAVED, STEP, Request
from prefetch._data.rows import Rows

_OVERTAKEN = Fault("RuntimeError", "a later step of this session has begun")
_CHANGED_SHAPE = (
    "reset can't restart only some rows, since a row's state now has the shapes {}, and the "
    "initial one has {}. Reset all rows, or give each a session of its own; those still share a "
    "batch whenever their shapes agree."
)


class SessionState(msgspec.Struct, eq=False):
    """One state of a session. Only replicas look at its tensors."""

    # Of each leaf, without the rows' axis. Steps share a batch only if these are equal.
    shapes: tuple[tuple[int, ...], ...] = ()
    given: Rows | None = None  # as the caller has sent it, unless a step has made it
    tensors: Any = None


class SessionStep(msgspec.Struct, eq=False):
    """What a replica needs for one step. It keeps the tensors alive while the device reads them."""

    count: int
    initial: SessionState
    before: SessionState
    after: SessionState
    reset: bytes  # for each row, whether it starts from `initial` and not `before`; or nothing


class _Session(msgspec.Struct):
    initial: SessionState
    states: dict[int, SessionState] = {}  # by the serial of the step that ends with it
    newest: int = 0


class SessionTable:
    """Sessions and frozen handles, by the random token that their caller has given them."""

    def __init__(self, ordered: Callable[[Rows], Rows] = lambda rows: rows) -> None:
        """`ordered` puts a state's keys in the order in which the model is to meet them."""
        self._ordered = ordered
        self._sessions: dict[bytes, _Session] = {}
        self._owners: dict[bytes, object] = {}  # by token

    def set_owner(self, peer: object, token: bytes) -> None:
        self._owners[token] = peer

    def owned_by(self, peer: object) -> list[bytes]:
        return [token for token, owner in self._owners.items() if owner is peer]

    def release(self, tokens: list[bytes]) -> list[bytes]:
        """Forgets the tokens. Returns those of frozen handles, which the replicas must free."""
        owned = [token for token in tokens if self._owners.pop(token, None) is not None]
        return [token for token in owned if self._sessions.pop(token, None) is None]

    def begin(self, peer: object, request: Request, step: bytes) -> SessionStep | Fault:
        """Returns what a replica needs to run a step, or the fault with which to refuse it.

        A step names the state that it starts from, since its caller may have given up on a later
        one after a time-out. Only that state and the one that the step makes are kept.
        """
        token, base, serial = STEP.unpack_from(step)
        session = self._sessions.get(token)
        if session is None and request.initial:
            target = request.rows.layout.target
            session = self._opened(request.initial, target.axis if target else 0, base == SAVED)
            self._sessions[token] = session
            self.set_owner(peer, token)
        if session is None or not (before := session.states.get(base) if base else session.initial):
            return Fault.lost_session()
        after = SessionState()
        # A step with the serial 0 only reads the state.
        if serial:
            if serial < session.newest:
                return _OVERTAKEN
            session.newest, session.states = serial, {base: before, serial: after}
        if reset := step[STEP.size :]:
            initial = session.initial
            # A shard whose rows are all reset refuses too, if the session's other rows go on.
            if before.shapes != initial.shapes and (0 in reset or RESET_SOME in reset):
                shapes = list(before.shapes), list(initial.shapes)
                return Fault("ValueError", _CHANGED_SHAPE.format(*shapes))
            if 0 not in reset:
                before, reset = initial, b""
        return SessionStep(request.rows.count, session.initial, before, after, reset)

    def _opened(self, given: Rows, axis: int, is_a_pair: bool) -> _Session:
        """With `is_a_pair`, `given` holds the initial state and then the one to start from."""

        def state_of(rows: Rows) -> SessionState:
            shapes = [x.shape[:axis] + x.shape[axis + 1 :] for x in rows.layout.leaves]
            return SessionState(tuple(shapes), self._ordered(rows))

        trees, leaves = given.layout.tree.children, given.layout.leaves
        if not (is_a_pair and len(trees) == 2 and trees[0] == trees[1]):
            return _Session(state_of(given))
        initial, saved = (
            state_of(Rows(layout_of(trees[0], leaves[half]), 1, given.leaves[half]))
            for half in (slice(len(leaves) // 2), slice(len(leaves) // 2, None))
        )
        return _Session(initial, {SAVED: saved})
