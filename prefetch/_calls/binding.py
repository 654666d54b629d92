"""Ties a handle to a dispatcher, with the method and the weights that its rows run on."""

from typing import Any

from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.leases import FrozenWeights
from prefetch._data.decode import ResultFormat
from prefetch._data.errors import Fault
from prefetch._data.layout import Target
from prefetch._data.messages import Reply, Request
from prefetch._data.rows import Keys, Rows, cache_keys


class Binding:
    def __init__(
        self, dispatcher: Dispatcher, method: str = "", weights: FrozenWeights | None = None
    ) -> None:
        self.dispatcher, self.info, self.weights = dispatcher, dispatcher.info, weights
        self.target = Target(method, weights.name if weights else b"")
        encoder = dispatcher.encoder
        self.encoder = encoder.for_target(self.target) if method or weights else encoder
        self.encode = self.encoder.encode

    def check(self) -> None:
        self.dispatcher.check()
        if self.weights and self.weights.closed:
            raise Fault.released("frozen handle").exception()

    def version_of(self, engine_version: int) -> int:
        """A result's version, given the engine's at the time."""
        return self.weights.version if self.weights else engine_version

    def keys_of(self, rows: Rows, batched: bool, key: Keys | None) -> list[bytes]:
        keys = cache_keys(rows, batched, key, self.info.key_scope)
        return list(map(self.weights.token.__add__, keys)) if self.weights else keys

    def request_for(
        self, x: Any, batched: bool, key: Keys | None
    ) -> tuple[Request | Reply, ResultFormat]:
        """A direct call's request, or its reply if the cache has that."""
        dispatcher, weights = self.dispatcher, self.weights
        if dispatcher.fault or (weights and weights.closed):
            self.check()
        rows, form = self.encode(x, batched)
        if self.info.cached and not rows.layout.whole:
            keys = self.keys_of(rows, batched, key)
            hit = dispatcher.channel.recall(keys)
            return hit or Request(dispatcher.next_id(), rows, keys, batched=form.batched), form
        if key is not None and not rows.layout.whole:
            cache_keys(rows, batched, key)  # a bad key is an error with or without a cache
        return Request(dispatcher.next_id(), rows, batched=form.batched), form
