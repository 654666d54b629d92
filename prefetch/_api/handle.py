"""The calls that engines, clients, and the handles made from them share."""

import abc
from collections.abc import AsyncIterable, Iterable
from typing import TYPE_CHECKING, Any

from prefetch._api.future import Future
from prefetch._api.many import Many
from prefetch._api.proxy import Proxy
from prefetch._api.session import Session
from prefetch._api.updates import Owner
from prefetch._calls.binding import Binding
from prefetch._calls.loops import checkpoint, task_waiter
from prefetch._calls.together import acall_all, call_all
from prefetch._calls.waiters import Signal
from prefetch._chunks.queue import ActionQueue, Blend, OnEmpty, Prepare, RefillAt
from prefetch._data import validate
from prefetch._data.decode import result_of
from prefetch._data.messages import HINT, Info, Request
from prefetch._data.rows import Keys
from prefetch._data.stats import Stats
from prefetch._stream import feeder
from prefetch._stream.stream import Stream
from prefetch._system.process import refuse_to_block, this_thread

if TYPE_CHECKING:
    from prefetch._api.derived import Frozen


class Handle(abc.ABC):
    """A way to call a model: an engine, a client, or what their `method` and `frozen` return."""

    _binding: Binding | None = None
    _ownership: Owner | None = None
    _info: Info

    @property
    def _reconnects(self) -> bool:
        """Whether it may get another binding, after this one has broken."""
        return False

    @abc.abstractmethod
    def _connect(self) -> Binding:
        """The binding, where `_binding` is not set yet."""

    async def _aconnect(self) -> Binding:
        return self._connect()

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
        binding = self._binding or self._connect()
        if timeout is not None:
            timeout = validate.seconds(timeout)
        message, form = binding.request_for(x, batched, key)
        if isinstance(message, Request):
            if this_thread.inside:
                refuse_to_block()
            message = binding.dispatcher.call(message, timeout)
        return result_of(message, form)

    async def ainfer(self, x: Any, *, batched: bool = False, key: Keys | None = None) -> Any:
        """`infer` for asyncio and trio. A call cancelled while it waits never reaches the model."""
        binding = self._binding or await self._aconnect()
        dispatcher = binding.dispatcher
        message, form = binding.request_for(x, batched, key)
        if not isinstance(message, Request):
            await checkpoint()
            return result_of(message, form)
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
        return result_of(waiter.reply, form)

    def infer_many(
        self, samples: Iterable[Any], *, keys: Keys | None = None, timeout: float | None = None
    ) -> list[Any]:
        """A result for each of the samples, which may differ in shape. Blocks.

        If any fails, the first one's error is raised, naming its index.
        """
        binding, timeout = self._binding or self._connect(), validate.seconds(timeout)
        many = Many(binding, samples, keys)
        replies = call_all(binding.dispatcher, many.messages, timeout)
        if many.is_sent_again(replies):
            replies = call_all(binding.dispatcher, many.messages, timeout)
        return many.results(replies)

    async def ainfer_many(self, samples: Iterable[Any], *, keys: Keys | None = None) -> list[Any]:
        """`infer_many` for asyncio and trio."""
        binding = self._binding or await self._aconnect()
        many = Many(binding, samples, keys)
        replies = await acall_all(binding.dispatcher, many.messages)
        if many.is_sent_again(replies):
            replies = await acall_all(binding.dispatcher, many.messages)
        return many.results(replies)

    def submit(
        self,
        x: Any,
        *,
        batched: bool = False,
        key: Keys | None = None,
        timeout: float | None = None,
    ) -> Future:
        """Start a call and return its `Future`. `timeout` limits only the wait for room."""
        binding = self._binding or self._connect()
        dispatcher, timeout = binding.dispatcher, validate.seconds(timeout)
        message, form = binding.request_for(x, batched, key)
        future = Future(binding, message.id, form, self)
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
        binding = self._binding or self._connect()
        if not binding.info.cached:
            raise ValueError('prefetch needs a cache, as in Engine(model, cache="256MiB")')
        binding.check()
        rows, _ = binding.encode(x, batched)
        dispatcher, keys = binding.dispatcher, binding.keys_of(rows, batched, key)
        dispatcher.channel.post(Request(dispatcher.next_id(), rows, keys, HINT))

    def stream(
        self,
        source: Iterable[Any] | AsyncIterable[Any],
        *,
        capacity: int | None = None,
        batched: bool = False,
        prepare: feeder.Prepare = None,
        max_staleness: int | None = 0,
        workers: int = 1,
        start: int = 0,
    ) -> Stream:
        """Results for `source`'s elements, computed ahead of their readers.

        At most `capacity` elements (by default four batches' worth) have been taken and not handed
        out. `prepare(element)` turns an element into a sample, on `workers` threads. A result more
        than `max_staleness` updates old is computed again; `None` keeps it, however old. The first
        `start` elements are skipped.
        """
        binding = self._binding or self._connect()
        return Stream(
            binding, self, source, capacity, batched, prepare, max_staleness, workers, start
        )

    def chunks(
        self,
        *,
        refill_at: RefillAt = "auto",
        delay: int | None = None,
        blend: Blend = 1.0,
        prepare: Prepare = None,
        batched: bool = False,
        history: int | None = None,
        on_empty: OnEmpty = "wait",
    ) -> ActionQueue:
        """An `ActionQueue`, for a model that returns `(H, ...)` actions per observation.

        The next chunk is asked for once `refill_at` or fewer actions remain (a count, a share of H,
        or "auto"), and takes effect on arrival, or exactly `delay` steps later. Where chunks
        overlap, `blend` is the new one's weight, or `f(old, new)`. `prepare(obs, remaining, delay)`
        returns the sample. With `history=n`, each leaf of `obs` holds the last n steps' values.
        With no action in hand a step waits, repeats the last ("hold"), or returns `on_empty(last)`.
        """
        binding = self._binding or self._connect()
        return ActionQueue(
            binding, self, refill_at, delay, blend, prepare, batched, history, on_empty
        )

    def session(self, state: Any, *, batched: bool = False, axis: int = 0) -> Session:
        """A `Session`, for a recurrent model: `model(x, state)` returns `(y, state)`.

        `state` is the initial one: without a batch axis, or with a leading one if `batched`. The
        model sees that axis at `axis`, so `axis=1` suits `nn.LSTM` and `nn.GRU`.
        """
        return Session(self._binding or self._connect(), self, state, batched, axis)

    def proxy(self, *, batched: bool = False) -> Proxy:
        """Stands in for the model: `p(...)` and `p.name(...)` take its arguments, and block."""
        return Proxy(self, validate.flag("batched", batched))

    def method(self, name: str) -> "Handle":
        """A handle on one of the engine's `methods`, with the same weights and version."""
        from prefetch._api.derived import method_of

        return method_of(self, name)

    def frozen(self, weights: Any = None) -> "Frozen":
        """A handle that no update changes: on the present weights, or on the given ones.

        A context manager. `close()`, dropping it, or this process's death frees its copy.
        """
        from prefetch._api.derived import frozen_of

        return frozen_of(self, weights)

    @property
    def version(self) -> int:
        """The number of updates so far; for a frozen handle, up to when it was made."""
        binding = self._binding or self._connect()
        return binding.weights.version if binding.weights else binding.dispatcher.version()

    def stats(self) -> Stats:
        """The engine's counters and latencies, over all its clients."""
        return (self._binding or self._connect()).dispatcher.stats()
