"""One handle's way to an engine: what its rows run on, and their names in the cache."""

import os
from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._calls.dispatcher import Dispatcher
from prefetch._data.errors import BrokenError, Fault
from prefetch._data.keys import Keys, cache_keys
from prefetch._data.layout import Target
from prefetch._data.messages import TOKEN_SIZE, Reply, Request
from prefetch._data.rows import Rows
from prefetch._data.samples import Form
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


class Weights(msgspec.Struct, eq=False):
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
        return Weights, (self.name, self.version, self.token, self.engine, None, self.closed)


class Line:
    def __init__(
        self, dispatcher: Dispatcher, method: str = "", weights: Weights | None = None
    ) -> None:
        self.dispatcher, self.info, self.weights = dispatcher, dispatcher.info, weights
        self.target = Target(method, weights.name if weights else b"")
        encoder = dispatcher.encoder
        self.encode = (encoder.for_target(self.target) if method or weights else encoder).encode

    def check(self) -> None:
        self.dispatcher.check()
        if self.weights and self.weights.closed:
            raise Fault.released("frozen handle").exception()

    def version_of(self, engines: int) -> int:
        """From the version that the engine had at the time."""
        return self.weights.version if self.weights else engines

    def keys_of(self, rows: Rows, batched: bool, key: Keys | None) -> list[bytes]:
        keys = cache_keys(rows, batched, key)
        return list(map(self.weights.token.__add__, keys)) if self.weights else keys

    def request_for(self, x: Any, batched: bool, key: Keys | None) -> tuple[Request | Reply, Form]:
        """A direct call's request, or its reply if the cache has that."""
        dispatcher, weights = self.dispatcher, self.weights
        if dispatcher.fault or (weights and weights.closed):
            self.check()
        rows, form = self.encode(x, batched)
        if self.info.cached:
            keys = self.keys_of(rows, batched, key) if weights else cache_keys(rows, batched, key)
            return dispatcher.channel.recall(keys) or Request(
                dispatcher.next_id(), rows, keys
            ), form
        if key is not None:
            cache_keys(rows, batched, key)  # a bad key is an error with or without a cache
        return Request(dispatcher.next_id(), rows), form
