"""What an engine keeps for a caller: sessions and frozen weights."""

import os
from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._calls.dispatcher import Dispatcher
from prefetch._data.errors import BrokenError
from prefetch._data.messages import TOKEN_SIZE
from prefetch._system.finalizers import on_a_thread, when_collected


class Lease:
    """Has the engine keep something until it ends, or nothing refers to it."""

    def __init__(self, dispatcher: Dispatcher, count: int = 1) -> None:
        self.tokens = [os.urandom(TOKEN_SIZE) for _ in range(count)]
        self.dispatcher = dispatcher
        self._unwatch: Callable[[], object] | None = when_collected(
            self, on_a_thread(dispatcher.release, self.tokens)
        )

    def end(self) -> None:
        if unwatch := self._unwatch:
            self.dispatcher.release(self.tokens)
            self._unwatch = None
            unwatch()


class FrozenWeights(msgspec.Struct, eq=False):
    """A frozen handle's, shared with the handles that are made from it."""

    name: bytes
    version: int
    token: bytes
    engine: bytes  # its identity: another run has other weights under the same name
    lease: Lease | None = None  # only where it was made
    closed: bool = False

    def check_kept_for(self, dispatcher: Dispatcher) -> None:
        if self.engine != dispatcher.info.identity:
            raise BrokenError("the engine that had these frozen weights has been restarted")
        holder = self.lease.dispatcher if self.lease else dispatcher
        if holder is not dispatcher and not holder.forked:
            holder.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenWeights, (self.name, self.version, self.token, self.engine, None, self.closed)
