"""Sessions, and who holds them and the frozen handles. Plain state: the core's lock guards it."""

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


class Holdings:
    def __init__(self) -> None:
        self._sessions: dict[bytes, _Session] = {}
        self._holders: dict[bytes, object] = {}  # by token

    def hold(self, peer: object, token: bytes) -> None:
        self._holders[token] = peer

    def held_by(self, peer: object) -> list[bytes]:
        return [token for token, holder in self._holders.items() if holder is peer]

    def release(self, tokens: list[bytes]) -> list[bytes]:
        """Returns those of frozen handles."""
        held = [token for token in tokens if self._holders.pop(token, None) is not None]
        return [token for token in held if self._sessions.pop(token, None) is None]

    def begin(self, peer: object, request: Request, step: bytes) -> SessionStep | Fault:
        """Its caller has given up on every other state than the one that it starts from."""
        token, base, serial = STEP.unpack_from(step)
        session = self._sessions.get(token)
        if session is None and request.initial:
            session = self._sessions[token] = _Session(request.initial, SessionState())
            self.hold(peer, token)
        if session is None or not (before := session.states.get(base) if base else session.initial):
            return Fault.lost_session()
        after = SessionState()
        if serial:  # or else it only reads
            if serial < session.newest:
                return _OVERTAKEN
            session.newest, session.states = serial, {base: before, serial: after}
        reset = step[STEP.size :]
        return SessionStep(request.rows.count, session.given, session.initial, before, after, reset)
