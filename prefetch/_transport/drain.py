"""A gentle end: the engine takes no more calls from its guests, and answers those that it has."""

import time
from queue import SimpleQueue

from prefetch._core.core import Core
from prefetch._data.messages import (
    HINT,
    Cancel,
    Command,
    GetShapes,
    GetStats,
    Operation,
    Promote,
    Reply,
    Request,
)
from prefetch._transport.connection import Connection
from prefetch._transport.frames import GOING_AWAY

LOOK_EVERY = 0.02  # seconds


class Drain:
    """To the core it is a peer, which asks how much is left."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._replies: SimpleQueue[list[Reply]] = SimpleQueue()

    def read(self, connection: Connection) -> None:
        """Takes the place of a guest's own `read`. Only what concerns open calls gets through."""
        refusals = []
        for message in connection.endpoint.receive()[0]:
            if type(message) in (Cancel, Promote):
                self._core.post(connection, message)
            elif type(message) is Command or (
                type(message) is Request and message.priority != HINT
            ):
                refusals.append(Reply(message.id, fault=GOING_AWAY))
        connection.endpoint.send(refusals)  # Without any it is a ping, which the client expects.

    def rows_left(self) -> int:
        """Asking makes the core read its lanes, even during a pass."""
        rows: int = self._ask(GetStats()).value.pending  # type: ignore[union-attr]
        return rows

    def wait_for_the_answers(self) -> None:
        """Returns once every call and operation has had its reply, or the engine is closing."""
        while not self._core.closing and self.rows_left():
            time.sleep(LOOK_EVERY)
        # Any operation will do. It waits its turn behind updates, and the last batch's replies.
        self._ask(GetShapes())

    def _ask(self, operation: Operation) -> Reply:
        self._core.post(self, Command(0, operation))
        return self._replies.get()[0]

    def deliver(self, replies: list[Reply]) -> None:
        self._replies.put(replies)
