"""Ties a handle to a channel, with the method and the weights that its rows run on."""

import os
from functools import partial
from typing import Any, Protocol

import msgspec

from prefetch._calls.channel import Channel
from prefetch._data.decode import ResultFormat
from prefetch._data.errors import BrokenError, Fault
from prefetch._data.layout import Target
from prefetch._data.limits import Quota
from prefetch._data.messages import TOKEN_SIZE, Reply, Request
from prefetch._data.rows import Keys, Rows, cache_keys
from prefetch._system.service import Task


class Lease:
    """Has the engine keep sessions or frozen weights until it ends, or nothing refers to it."""

    def __init__(self, channel: Channel, quota: Quota, count: int = 1) -> None:
        """Raises `RuntimeError` if the connection may not hold so many more."""
        self.tokens = [os.urandom(TOKEN_SIZE) for _ in range(count)]
        self.channel = channel
        channel.users.add(self)
        self._cancel_finalizer: Task | None = channel.when_collected(
            self, partial(channel.release, self.tokens)
        )
        quota.add(self.tokens)

    def end(self) -> None:
        if cancel_finalizer := self._cancel_finalizer:
            self.channel.release(self.tokens)
            self._cancel_finalizer = None
            cancel_finalizer()


class FrozenWeights(msgspec.Struct, eq=False):
    """Names a frozen handle's weights. The handles that are made from it share this."""

    name: bytes
    version: int
    token: bytes
    engine: bytes  # its identity, since another run has other weights under the same name
    lease: Lease | None = None  # only in the process that made it
    closed: bool = False

    def check_kept_for(self, channel: Channel) -> None:
        """Raises unless the engine behind this channel still has the weights."""
        if self.engine != channel.info.identity:
            raise BrokenError("the engine that had these frozen weights has been restarted")
        holder = self.lease.channel if self.lease else channel
        if holder is not channel and not holder.forked:
            holder.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenWeights, (self.name, self.version, self.token, self.engine, None, self.closed)


class Binding:
    def __init__(
        self, channel: Channel, method: str = "", weights: FrozenWeights | None = None
    ) -> None:
        self.channel, self.info, self.weights = channel, channel.info, weights
        self.target = Target(method, weights.name if weights else b"")
        encoder = channel.encoder
        self.encoder = encoder.for_target(self.target) if method or weights else encoder
        self.encode = self.encoder.encode
        channel.users.add(self)

    def check(self) -> None:
        """Raises the reason why the handle takes no more calls, if there is one."""
        self.channel.check()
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
        """Returns a direct call's request, or its reply if the cache has that."""
        channel, weights = self.channel, self.weights
        if channel.fault or (weights and weights.closed):
            self.check()
        rows, form = self.encode(x, batched)
        keys = None
        if self.info.cached and not rows.layout.whole:
            keys = self.keys_of(rows, batched, key)
            if hit := channel.recall(keys):
                return hit, form
        elif key is not None and not rows.layout.whole:
            cache_keys(rows, batched, key)  # A bad key is an error with or without a cache.
        return Request(channel.next_id(), rows, keys, batched=form.batched), form


class Owner(Protocol):
    """What a queue or a session needs of the handle that made it, to follow a reconnection."""

    _binding: Binding | None

    @property
    def _reconnects(self) -> bool: ...

    def _connect(self) -> Binding: ...
