"""The bounded cache of results that is kept topped up."""

import contextlib
import threading
import time
import weakref
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import Any, NamedTuple, Self

from prefetch._api.buffer import Buffer, Slot
from prefetch._api.dispatcher import Dispatcher
from prefetch._api.feeder import Feeder, Prepare
from prefetch._api.loops import checkpoint
from prefetch._values import checks
from prefetch._values.errors import EndOfStream, ModelError
from prefetch._values.results import result_of


class Item(NamedTuple):
    """One element of a stream, with its outcome."""

    index: int  # type: ignore[assignment]
    """Its place in the source."""
    input: Any
    """The source's own element."""
    output: Any
    """The result, or `None` if it failed."""
    version: int | None
    """The version of the weights that gave the result."""
    error: BaseException | None
    """Why it failed, or `None`."""


class Stream:
    """Results in source order, each handed out exactly once. Made by `Engine.stream`.

    Any number of threads and tasks may read it. A failed element raises in its place, and reading
    on continues after it.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        owner: object,
        source: Iterable[Any] | AsyncIterable[Any],
        capacity: int | None,
        batched: bool,
        prepare: Prepare,
        max_staleness: int | None,
    ) -> None:
        per_batch = 1 if checks.flag("batched", batched) else dispatcher.info.max_batch
        capacity = 4 * per_batch if capacity is None else checks.count("capacity", capacity)
        if max_staleness is not None:
            max_staleness = checks.count("max_staleness", max_staleness, least=0)
        checks.hook("prepare", prepare)
        dispatcher.check()
        self._owner = owner  # keeps the engine open
        self._info = dispatcher.info
        self._buffer = Buffer(dispatcher, capacity, per_batch, max_staleness)
        self._feeder = Feeder(self._buffer, prepare, bool(batched))
        self._loop_thread: int | None = None
        if isinstance(source, AsyncIterable) and not isinstance(source, Iterable):
            self._loop_thread = threading.get_ident()
            self._feeder.start_async(aiter(source))
        else:
            self._feeder.start(iter(source))
        weakref.finalize(self, self._feeder.stop).atexit = False

    @property
    def ready(self) -> int:
        """How many results can be had at once."""
        return self._buffer.ready()

    @property
    def waits(self) -> int:
        """How often readers had to wait."""
        return self._buffer.waits

    @property
    def wait_time(self) -> float:
        """For how many seconds readers had to wait."""
        return self._buffer.wait_time

    def get(self, timeout: float | None = None) -> Any:
        """The next result. Raises `EndOfStream` at the end. A time-out loses nothing."""
        return self._result(self._take(checks.seconds(timeout)))

    async def aget(self) -> Any:
        """The next result. Raises `EndOfStream` at the end. Cancelling it loses nothing."""
        return self._result(await self._atake())

    def items(self) -> "Items":
        """Iterate, sync or async, over `Item`s. A failed element is an `Item` with `error` set."""
        return Items(self)

    def close(self) -> None:
        """Stop filling. Does not wait for a source that is blocked."""
        self._feeder.stop()
        self._buffer.discard()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            slot = self._take(None)
        except EndOfStream:
            raise StopIteration from None
        return self._result(slot)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            slot = await self._atake()
        except EndOfStream:
            raise StopAsyncIteration from None
        return self._result(slot)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._buffer.stopped else f"{self.ready}/{self._buffer.capacity} ready"
        return f"<prefetch.Stream {state}, waited {self.waits} times for {self.wait_time:.3f} s>"

    def _take(self, timeout: float | None) -> Slot:
        buffer = self._buffer
        oldest = 0 if buffer.max_staleness is None else buffer.oldest_allowed()
        if (slot := buffer.take(oldest)) is not None:
            return slot
        if timeout is None and self._loop_thread == threading.get_ident():
            raise RuntimeError("this would block the loop that reads the source; use `async for`")
        with self._waiting():
            return buffer.readable.until(lambda: buffer.take_or_hurry(oldest), timeout)

    async def _atake(self) -> Slot:
        await checkpoint()
        buffer = self._buffer
        oldest = buffer.oldest_allowed()
        if (slot := buffer.take(oldest)) is not None:
            return slot
        with self._waiting():
            return await buffer.readable.auntil(lambda: buffer.take_or_hurry(oldest))

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start, counts = time.perf_counter(), True
        self._buffer.begin_wait()
        try:
            yield
        except EndOfStream:
            counts = False
            raise
        finally:
            self._buffer.end_wait(time.perf_counter() - start if counts else None)

    def _result(self, slot: Slot) -> Any:
        if slot.job is not None:
            return result_of(slot.job, self._info)
        if isinstance(slot.error, (StopIteration, StopAsyncIteration, EndOfStream)):
            raise RuntimeError(f"prepare raised {type(slot.error).__name__}") from slot.error
        raise slot.error or AssertionError("a slot has a job or an error")

    def _item(self, slot: Slot) -> Item:
        if slot.job is None:
            return Item(slot.index, slot.input, None, None, slot.error)
        try:
            return Item(slot.index, slot.input, self._result(slot), slot.job.version, None)
        except ModelError as error:
            return Item(slot.index, slot.input, None, None, error)


class Items:
    """A stream's `Item`s, for `for` and `async for`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        try:
            return self._stream._item(self._stream._take(None))
        except EndOfStream:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            return self._stream._item(await self._stream._atake())
        except EndOfStream:
            raise StopAsyncIteration from None
