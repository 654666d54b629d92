"""The state of each session between its steps, and which peer owns each session or frozen handle.

What a peer owns is freed when that peer goes. This is plain state under the core's lock.
"""

from typing import Any

import msgspec

from prefetch._data.errors import Fault
from prefetch._data.messages import STEP, Request
from prefetch._data.rows import Rows

_OVERTAKEN = Fault("RuntimeError", "a later step of this session has begun")


class SessionState(msgspec.Struct, eq=False):
    """One state of a session. Only replicas look at its tensors."""

    tensors: Any = None


class SessionStep(msgspec.Struct, eq=False):
    """What a replica needs for one step. It keeps the tensors alive while the device reads them."""

    count: int
    given: Rows  # the initial state
    initial: SessionState
    before: SessionState
    after: SessionState
    reset: bytes  # a bool for each row, or nothing


class _Session(msgspec.Struct):
    given: Rows
    initial: SessionState
    states: dict[int, SessionState] = {}  # by the serial of the step that ends with it
    newest: int = 0


class SessionTable:
    """Sessions and frozen handles, by the random token that their caller has given them."""

    def __init__(self) -> None:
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
            session = self._sessions[token] = _Session(request.initial, SessionState())
            self.set_owner(peer, token)
        if session is None or not (before := session.states.get(base) if base else session.initial):
            return Fault.lost_session()
        after = SessionState()
        # A step with the serial 0 only reads the state.
        if serial:
            if serial < session.newest:
                return _OVERTAKEN
            session.newest, session.states = serial, {base: before, serial: after}
        reset = step[STEP.size :]
        return SessionStep(request.rows.count, session.given, session.initial, before, after, reset)
