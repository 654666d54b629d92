"""The calls that engines and clients share."""

import abc
from collections.abc import AsyncIterable, Iterable
from queue import Empty, SimpleQueue
from typing import Any, Self

from prefetch._api import feeder, waiting
from prefetch._api.chunks import ActionQueue, Blend, Prepare, RefillAt
from prefetch._api.dispatcher import HELD, Dispatcher
from prefetch._api.future import Future
from prefetch._api.loops import checkpoint, task_waiter
from prefetch._api.stream import Stream
from prefetch._values import checks
from prefetch._values import weights as state_dicts
from prefetch._values.port import HINT, GetStats, Op, Update
from prefetch._values.process import refuse_to_block, this_thread
from prefetch._values.results import result_of
from prefetch._values.samples import Keys, cache_keys
from prefetch._values.stats import Stats


class Front(abc.ABC):
    _dispatcher: Dispatcher | None = None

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
        job = dispatcher.job_for(x, batched, key)
        if job.output is None:
            if this_thread.inside:
                refuse_to_block()
            bell: SimpleQueue[object] = SimpleQueue()
            job.wake, job.urgent, job.relayed = bell.put, True, True
            job.blocking = timeout is None
            try:
                dispatcher.send(job)
                bell.get(True, timeout)
                if dispatcher.relay:
                    dispatcher.relay.pass_on()
            except BaseException as error:
                job.relayed = False
                dispatcher.relay.pass_on()
                dispatcher.abandon(job)
                if isinstance(error, Empty):
                    raise TimeoutError(f"no result within {timeout:g} s") from None
                raise
        return result_of(job, dispatcher.info)

    async def ainfer(self, x: Any, *, batched: bool = False, key: Keys | None = None) -> Any:
        """`infer` for asyncio and trio. A call cancelled while it waits never reaches the model."""
        dispatcher = self._dispatcher or self._connect()
        job = dispatcher.job_for(x, batched, key)
        if job.output is not None:
            await checkpoint()
        else:
            if this_thread.inside:
                refuse_to_block()
            woken = task_waiter()
            job.loop, job.wake = woken._loop, woken.wake
            try:
                dispatcher.send(job)
                await woken
            except GeneratorExit:  # collected with its loop, maybe while this thread holds a lock
                raise
            except BaseException:
                dispatcher.abandon(job)
                raise
        return result_of(job, dispatcher.info)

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
        job = dispatcher.job_for(x, batched, key)
        future = Future(dispatcher, job, self)
        if job.output is not None:
            future._settle(job)
            return future
        job.wake, job.urgent = future._settle, dispatcher.idle
        admitted = waiting.Signal()
        try:
            dispatcher.send(job, admitted)
            if job.stage == HELD:
                admitted.until(lambda: job.stage != HELD or None, timeout)
                dispatcher.check()
        except BaseException:
            dispatcher.abandon(job)
            raise
        return future

    def prefetch(self, x: Any, *, batched: bool = False, key: Keys | None = None) -> None:
        """Hint that `x` will be asked for. Never blocks, and a busy engine may drop the hint."""
        dispatcher = self._dispatcher or self._connect()
        if not dispatcher.info.cached:
            raise ValueError('prefetch needs a cache, as in Engine(model, cache="256MiB")')
        dispatcher.check()
        job = dispatcher.encode(x, batched)
        job.keys, job.priority = cache_keys(job, key), HINT
        dispatcher.port.send(job)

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
        """Load a state dict, or a module's, whole or not at all. Returns the new version.

        Calls made after it returns see only the new weights. `strict=False` lets either side have
        names that the other lacks, but never allows a wrong shape.
        """
        refuse_to_block()
        return int(self._request(_update(weights, strict)).result())

    async def aupdate(self, weights: Any, *, strict: bool = True) -> int:
        """`update` for asyncio and trio. Cancelling it ends the wait, not the update."""
        refuse_to_block()
        return int(await waiting.finished(self._request(_update(weights, strict))))

    @property
    def version(self) -> int:
        """The number of updates so far."""
        return (self._dispatcher or self._connect()).port.version

    def stats(self) -> Stats:
        """The engine's counters and latencies, over all its clients."""
        dispatcher = self._dispatcher or self._connect()
        if dispatcher.forked:
            dispatcher.check()
        stats: Stats = dispatcher.port.request(GetStats()).result()
        return stats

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

    def _request(self, op: Op) -> Any:
        dispatcher = self._dispatcher or self._connect()
        dispatcher.check()
        return dispatcher.port.request(op)


def _update(weights: Any, strict: bool) -> Update:
    return Update(checks.flag("strict", strict), state_dicts.named(weights))
