"""The bounded cache of results that is kept topped up."""

import threading
import time
import weakref
from collections.abc import AsyncIterable, Iterable
from typing import Any, NamedTuple, Self

from prefetch._api.buffer import Buffer, Taken
from prefetch._api.feeder import Feeder, Prepare
from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.loops import checkpoint
from prefetch._data import checks
from prefetch._data.errors import EndOfStream, ModelError
from prefetch._data.results import part_with
from prefetch._system.locks import new_reentrant_lock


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
        self._counting = new_reentrant_lock()  # among readers only
        self._waits, self._wait_time = 0, 0.0
        self._buffer = Buffer(dispatcher, capacity, bool(batched), max_staleness)
        self._feeder = Feeder(self._buffer, prepare)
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
        return self._waits

    @property
    def wait_time(self) -> float:
        """For how many seconds readers had to wait."""
        return self._wait_time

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
        buffer = self._buffer
        unread, first, read = buffer.current
        if unread and not (buffer.fault or buffer.dispatcher.fault):
            try:
                place = unread.popleft()
            except IndexError:  # another reader was quicker
                pass
            else:
                if first + place >= buffer.refill_at and buffer.fillable.waiters:
                    buffer.fillable.notify()
                return read(place)
        try:
            taken = self._take(None)
        except EndOfStream:
            raise StopIteration from None
        return self._result(taken)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            taken = await self._atake()
        except EndOfStream:
            raise StopAsyncIteration from None
        return self._result(taken)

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

    def _take(self, timeout: float | None) -> Taken:
        buffer = self._buffer
        oldest = 0 if buffer.max_staleness is None else buffer.oldest_allowed()
        if (taken := buffer.take(oldest)) is not None:
            return taken
        if timeout is None and self._loop_thread == threading.get_ident():
            raise RuntimeError("this would block the loop that reads the source; use `async for`")
        reader, start, counts = object(), time.perf_counter(), True
        try:
            buffer.readers.add(reader)
            return buffer.readable.until(lambda: buffer.take_or_hurry(oldest), timeout)
        except EndOfStream:
            counts = False
            raise
        finally:
            buffer.readers.discard(reader)
            self._count_wait(start, counts)

    async def _atake(self) -> Taken:
        await checkpoint()
        buffer = self._buffer
        oldest = buffer.oldest_allowed()
        if (taken := buffer.take(oldest)) is not None:
            return taken
        reader, start, counts = object(), time.perf_counter(), True
        try:
            buffer.readers.add(reader)
            return await buffer.readable.auntil(lambda: buffer.take_or_hurry(oldest))
        except EndOfStream:
            counts = False
            raise
        finally:
            buffer.readers.discard(reader)
            self._count_wait(start, counts)

    def _count_wait(self, start: float, counts: bool) -> None:
        """A wait that only found the end of the stream does not count."""
        if counts:
            seconds = time.perf_counter() - start
            with self._counting:
                self._waits += 1
                self._wait_time += seconds

    def _result(self, taken: Taken) -> Any:
        if (error := taken[0].error) is None:
            return self._buffer.result(taken)
        if isinstance(error, (StopIteration, StopAsyncIteration, EndOfStream)):
            raise RuntimeError(f"prepare raised {type(error).__name__}") from error
        raise error

    def _item(self, taken: Taken) -> Item:
        run, attempt, place = taken
        index, element = run.first + place, run.elements[place]
        if run.error or not attempt.reply:
            return Item(index, element, None, None, run.error)
        try:
            output = self._buffer.result(taken)
        except ModelError as error:
            return Item(index, element, None, None, error)
        return Item(
            index, element, output, part_with(attempt.reply, place - attempt.skipped).version, None
        )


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
