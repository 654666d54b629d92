"""The bounded cache of results that is kept topped up."""

import functools
import threading
import time
from collections.abc import AsyncIterable, Iterable
from typing import Any, NamedTuple, Self

from prefetch._api import sources
from prefetch._api.buffer import Buffer, Found, Present, T
from prefetch._api.closing import ClosedByWith
from prefetch._api.feeder import Feeder, Prepare
from prefetch._calls.binding import Binding
from prefetch._calls.loops import checkpoint
from prefetch._data import checks
from prefetch._data.errors import EndOfStream
from prefetch._data.results import part_with
from prefetch._system.finalizers import on_a_thread, when_collected
from prefetch._system.locks import new_reentrant_lock
from prefetch._system.signals import reraise_interruption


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


class Stream(ClosedByWith):
    """Results in source order, each handed out exactly once. Made by `Engine.stream`.

    Any number of threads and tasks may read it. A failed element raises in its place, and reading
    on continues after it.
    """

    def __init__(
        self,
        binding: Binding,
        owner: object,
        source: Iterable[Any] | AsyncIterable[Any],
        capacity: int | None,
        batched: bool,
        prepare: Prepare,
        max_staleness: int | None,
        workers: int,
        start: int,
    ) -> None:
        per_batch = 1 if checks.flag("batched", batched) else binding.info.max_batch
        capacity = 4 * per_batch if capacity is None else checks.count("capacity", capacity)
        if max_staleness is not None:
            max_staleness = checks.count("max_staleness", max_staleness, least=0)
        checks.hook("prepare", prepare)
        workers, start = checks.count("workers", workers), checks.count("start", start, least=0)
        binding.check()
        if binding.weights:
            max_staleness = None  # no update makes its results stale
        self._binding = binding
        self._owner = owner  # keeps the engine open
        self._counting = new_reentrant_lock()  # among readers only
        self._waits, self._wait_time = 0, 0.0
        self._buffer = Buffer(binding.dispatcher, capacity, bool(batched), max_staleness, start)
        self._length = sources.length_of(source)
        self._feeder = Feeder(self._buffer, binding.encode, prepare, self._length is not None)
        self._loop_thread: int | None = None
        self._unwatch = when_collected(self, on_a_thread(self._feeder.stop))
        try:
            if prepare is not None and workers > 1:
                self._feeder.employ(min(workers, capacity))
            if isinstance(source, AsyncIterable) and not isinstance(source, Iterable):
                self._loop_thread = threading.get_ident()
                self._feeder.start_async(aiter(source), start)
            else:
                self._feeder.start(*sources.iterator_from(source, start))
        except BaseException:
            self._feeder.stop()
            raise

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
        output, error = self._take(checks.seconds(timeout), _outcome)
        if error is None:
            return output
        raise error

    async def aget(self) -> Any:
        """The next result. Raises `EndOfStream` at the end. Cancelling it loses nothing."""
        output, error = await self._atake(_outcome)
        if error is None:
            return output
        raise error

    def items(self) -> "Items":
        """Iterate, sync or async, over `Item`s. A failed element is an `Item` with `error` set."""
        return Items(self)

    def close(self) -> None:
        """Stop filling. Does not wait for a source that is blocked."""
        self._feeder.stop()
        self._buffer.discard()
        self._unwatch()

    def __len__(self) -> int:
        """The results not yet handed out."""
        if self._length is None:
            raise TypeError("this stream has no length, since its source has none")
        return self._buffer.left_of(self._length)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        buffer = self._buffer
        unread, length, run, read = buffer.current
        if unread and not (buffer.fault or buffer.dispatcher.fault):
            place = length - len(unread)  # what `hand_out` does, without its calls
            try:
                del unread[place]
            except KeyError:
                pass
            else:
                try:
                    if buffer.fillable.waiters and run.first + place >= buffer.refill_at:
                        buffer.fillable.notify()
                    return read(place)
                except BaseException as error:
                    buffer.put_back(run, place)
                    if not isinstance(error, Exception):
                        raise
                    reraise_interruption(error)
        try:
            return self.get()
        except EndOfStream:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.aget()
        except EndOfStream:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._buffer.stopped else f"{self.ready}/{self._buffer.capacity} ready"
        return f"<prefetch.Stream {state}, waited {self.waits} times for {self.wait_time:.3f} s>"

    def _take(self, timeout: float | None, present: Present[T]) -> T:
        buffer = self._buffer
        oldest = 0 if buffer.max_staleness is None else buffer.oldest_allowed()
        deadline = timeout and time.monotonic() + timeout
        while True:
            found = buffer.find(oldest) or self._wait(oldest, timeout)
            if (outcome := buffer.hand_out(found, present)) is not None:
                return outcome
            timeout = deadline and max(0.0, deadline - time.monotonic())

    async def _atake(self, present: Present[T]) -> T:
        await checkpoint()
        buffer = self._buffer
        oldest = buffer.oldest_allowed()
        while True:
            found = buffer.find(oldest) or await self._await(oldest)
            if (outcome := buffer.hand_out(found, present)) is not None:
                return outcome

    def _wait(self, oldest: int, timeout: float | None) -> Found:
        if timeout is None and self._loop_thread == threading.get_ident():
            raise RuntimeError("this would block the loop that reads the source; use `async for`")
        if timeout is not None:
            self._feeder.hold.mind(timeout)
        buffer, reader, start, counts = self._buffer, object(), time.perf_counter(), True
        try:
            buffer.readers.add(reader)
            return buffer.readable.until(lambda: buffer.find_or_hurry(oldest), timeout)
        except EndOfStream:
            counts = False
            raise
        finally:
            buffer.readers.discard(reader)
            self._count_wait(start, counts)

    async def _await(self, oldest: int) -> Found:
        buffer, reader, start, counts = self._buffer, object(), time.perf_counter(), True
        try:
            buffer.readers.add(reader)
            return await buffer.readable.auntil(lambda: buffer.find_or_hurry(oldest))
        except (EndOfStream, GeneratorExit):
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


def _outcome(_: Found, output: Any, error: BaseException | None) -> tuple[Any, Any]:
    if error and isinstance(error, (StopIteration, StopAsyncIteration, EndOfStream)):
        cause, error = error, RuntimeError(f"prepare raised {type(error).__name__}")
        error.__cause__ = cause
    return output, error


def _item(binding: Binding, found: Found, output: Any, error: BaseException | None) -> Item:
    run, attempt, place = found
    reply = attempt.reply if error is None else None
    version = (
        binding.version_of(part_with(reply, place - attempt.skipped).version) if reply else None
    )
    return Item(run.first + place, run.elements[place], output, version, error)


class Items:
    """A stream's `Item`s, for `for` and `async for`."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._item = stream, functools.partial(_item, stream._binding)

    def __len__(self) -> int:
        return len(self._stream)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        try:
            return self._stream._take(None, self._item)
        except EndOfStream:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            return await self._stream._atake(self._item)
        except EndOfStream:
            raise StopAsyncIteration from None
