"""The calls that engines and clients share."""

import abc
from collections.abc import AsyncIterable, Iterable
from typing import Any, Self

from prefetch._api import feeder, updates
from prefetch._api.actions import ActionQueue, Blend, Prepare, RefillAt
from prefetch._api.future import Future
from prefetch._api.stream import Stream
from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.loops import checkpoint, task_waiter
from prefetch._calls.waiters import Signal
from prefetch._data import checks
from prefetch._data.keys import Keys, cache_keys
from prefetch._data.messages import HINT, Request
from prefetch._data.results import result_of
from prefetch._data.stats import Stats
from prefetch._system.process import refuse_to_block, this_thread


class Handle(abc.ABC):
    _dispatcher: Dispatcher | None = None
    _key: bytes | None = None  # only the engine's owner has it

    @abc.abstractmethod
    def _connect(self) -> Dispatcher:
        """The dispatcher, where `_dispatcher` is not set yet."""

    @abc.abstractmethod
    def close(self) -> None:
        """Fail what waits with `ClosedError`, and release threads and buffers. Idempotent."""

    def infer(
        self,
        x: Any,
        *,
        batched: bool = False,
        key: Keys | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The model's result for the sample `x`, batched with other callers'. Blocks.

        `batched=True` says that `x` already has a batch axis. `key` (an int, str or bytes; one per
        row if batched) stands for the sample in the cache.
        """
        dispatcher = self._dispatcher or self._connect()
        if timeout is not None:
            timeout = checks.seconds(timeout)
        message, form = dispatcher.request_for(x, batched, key)
        if isinstance(message, Request):
            if this_thread.inside:
                refuse_to_block()
            message = dispatcher.call(message, timeout)
        return result_of(message, form, dispatcher.info)

    async def ainfer(self, x: Any, *, batched: bool = False, key: Keys | None = None) -> Any:
        """`infer` for asyncio and trio. A call cancelled while it waits never reaches the model."""
        dispatcher = self._dispatcher or self._connect()
        message, form = dispatcher.request_for(x, batched, key)
        if not isinstance(message, Request):
            await checkpoint()
            return result_of(message, form, dispatcher.info)
        if this_thread.inside:
            refuse_to_block()
        waiter: Any = task_waiter()
        try:
            dispatcher.send(message, waiter)
            await waiter
        except GeneratorExit:  # collected with its loop, on any thread and at any point
            raise
        except BaseException:
            dispatcher.abandon(message.id)
            raise
        return result_of(waiter.reply, form, dispatcher.info)

    def submit(
        self,
        x: Any,
        *,
        batched: bool = False,
        key: Keys | None = None,
        timeout: float | None = None,
    ) -> Future:
        """Start a call and return its `Future`. `timeout` limits only the wait for room."""
        dispatcher = self._dispatcher or self._connect()
        timeout = checks.seconds(timeout)
        message, form = dispatcher.request_for(x, batched, key)
        future = Future(dispatcher, message.id, form, self)
        if not isinstance(message, Request):
            future._reply = message
            future._settle()
            return future
        admitted = Signal()
        try:
            dispatcher.send(message, future._waiter(), dispatcher.idle, admitted)
            if dispatcher.is_held(message.id):
                admitted.until(lambda: not dispatcher.is_held(message.id) or None, timeout)
                dispatcher.check()
        except BaseException:
            dispatcher.abandon(message.id)
            raise
        return future

    def prefetch(self, x: Any, *, batched: bool = False, key: Keys | None = None) -> None:
        """Hint that `x` will be asked for. Never blocks, and a busy engine may drop the hint."""
        dispatcher = self._dispatcher or self._connect()
        if not dispatcher.info.cached:
            raise ValueError('prefetch needs a cache, as in Engine(model, cache="256MiB")')
        dispatcher.check()
        rows, _ = dispatcher.encode(x, batched)
        keys = cache_keys(rows, batched, key)
        dispatcher.channel.post(Request(dispatcher.next_id(), rows, keys, HINT))

    def stream(
        self,
        source: Iterable[Any] | AsyncIterable[Any],
        *,
        capacity: int | None = None,
        batched: bool = False,
        prepare: feeder.Prepare = None,
        max_staleness: int | None = None,
    ) -> Stream:
        """Results for `source`'s elements, computed ahead of their readers.

        At most `capacity` elements (by default four batches' worth) have been taken and not handed
        out. `prepare(element)` turns an element into a sample. A result more than `max_staleness`
        updates old is computed again.
        """
        dispatcher = self._dispatcher or self._connect()
        return Stream(dispatcher, self, source, capacity, batched, prepare, max_staleness)

    def chunks(
        self,
        *,
        refill_at: RefillAt = "auto",
        delay: int | None = None,
        blend: Blend = 1.0,
        prepare: Prepare = None,
        batched: bool = False,
    ) -> ActionQueue:
        """An `ActionQueue`, for a model that returns `(H, ...)` actions per observation.

        The next chunk is asked for once `refill_at` or fewer actions remain (a count, a share of H,
        or "auto"), and takes effect on arrival, or exactly `delay` steps later. Where chunks
        overlap, `blend` is the new one's weight, or `f(old, new)`. `prepare(obs, remaining, delay)`
        returns the sample.
        """
        dispatcher = self._dispatcher or self._connect()
        return ActionQueue(dispatcher, self, refill_at, delay, blend, prepare, batched)

    def update(self, weights: Any, *, strict: bool = True) -> int:
        """Load a module, state dict or `TensorDict`, whole or not at all. Returns the new version.

        Calls made after it returns see only the new weights. `strict=False` lets either side have
        names that the other lacks, but never allows a wrong shape.
        """
        refuse_to_block()
        dispatcher = self._dispatcher or self._connect()
        ticket = dispatcher.command(updates.snapshot(dispatcher, weights, strict, self._key))
        return updates.version_from(ticket.group.until(lambda: ticket.reply))

    async def aupdate(self, weights: Any, *, strict: bool = True) -> int:
        """`update` for asyncio and trio. Cancelling it ends the wait, not the update."""
        refuse_to_block()
        dispatcher = self._dispatcher or self._connect()
        ticket = dispatcher.command(updates.snapshot(dispatcher, weights, strict, self._key))
        await checkpoint()
        return updates.version_from(await ticket.group.auntil(lambda: ticket.reply))

    @property
    def version(self) -> int:
        """The number of updates so far."""
        return (self._dispatcher or self._connect()).channel.version

    def stats(self) -> Stats:
        """The engine's counters and latencies, over all its clients."""
        return (self._dispatcher or self._connect()).stats()

    async def aclose(self) -> None:
        """`close` for asyncio and trio. It finishes even in a task that is being cancelled."""
        import anyio.to_thread

        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.close, limiter=anyio.CapacityLimiter(1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
