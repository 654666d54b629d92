"""The public `Stream`, through which readers take results out of the buffer, and wait for them."""

import time
from collections.abc import AsyncIterable, Callable, Iterable
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple, Self

from prefetch._calls.binding import Binding
from prefetch._calls.waiters import checkpoint
from prefetch._data import validate
from prefetch._data.decode import outcomes_of, part_with
from prefetch._data.errors import EndOfStream
from prefetch._stream.buffer import NO_LIMIT, NOTHING, Buffer, Found
from prefetch._stream.feeder import SAME_AS_ITS_ROW, Feeder, Prepare
from prefetch._stream.sender import Sender
from prefetch._system.process import ClosedByWith
from prefetch._system.signals import new_reentrant_lock

# Makes what a read returns from an element's output and error. `None` returns those two as a pair.
Wrap = Callable[[Found, Any, BaseException | None], Any] | None


class Item(NamedTuple):
    """One element of a stream, with its outcome."""

    index: int  # type: ignore[assignment]
    """Its place in the source."""
    input: Any
    """The source's element, as it was when the stream took it."""
    output: Any
    """The result, or `None` if it failed."""
    version: int | None
    """The version of the weights that gave the result."""
    error: BaseException | None
    """Why it failed, or `None`."""


class Stream(ClosedByWith):
    """The results for a source's elements, computed ahead of readers. Made by `Engine.stream`.

    Read it with `for`, `async for`, `get`, `aget` or `items`, from any number of threads and tasks.
    Results come in source order, each exactly once. A failed element raises in its place, and
    reading on continues after it. An error of the source itself is raised after the results before
    it.

    `close` it, or use it in `with` or `async with`, to stop it before the source ends.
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
        if isinstance(source, str) and prepare is None:
            raise TypeError("source is one str, whose elements are letters; pass a list of texts")
        per_batch = 1 if validate.flag("batched", batched) else binding.info.max_batch
        capacity = 4 * per_batch if capacity is None else validate.count("capacity", capacity)
        if max_staleness is not None:
            max_staleness = validate.count("max_staleness", max_staleness, least=0)
        validate.hook("prepare", prepare)
        workers, start = validate.count("workers", workers), validate.count("start", start, least=0)
        binding.check()
        if binding.weights:
            max_staleness = None  # no update makes its results stale
        self._binding, self._channel = binding, binding.channel
        self._launches = self._channel.launches
        # A handle that nobody refers to closes itself, so the stream keeps its handle alive.
        self._owner = owner
        # Only readers take this lock. It is reentrant since a signal handler may be one of them.
        self._counting = new_reentrant_lock()
        self._waits, self._wait_time = 0, 0.0
        self._buffer = Buffer(binding.channel, capacity, bool(batched), max_staleness, start)
        self._sender = Sender(self._buffer)
        if self._channel.is_replaced and not binding.weights:  # That has only just happened.
            self._sender.ended()
        self._feeder = Feeder(self._buffer, self._sender, binding.encoder, source, prepare)
        self._unwatch = self._channel.when_collected(self, self._feeder.stop)
        try:
            self._feeder.start(source, workers)
        except BaseException:
            self._feeder.stop()
            raise

    @property
    def ready(self) -> int:
        """The number of results that can be read now without waiting. It is 0 once closed."""
        self._sender.poll()
        return 0 if self._buffer.stopped else self._buffer.ready()

    @property
    def waits(self) -> int:
        """The number of times that readers have had to wait for a result.

        If it keeps growing, the model or the source is slower than the readers. If that happens
        only in bursts, raise `capacity`.
        """
        return self._waits

    @property
    def wait_time(self) -> float:
        """The seconds that readers have spent waiting for results, summed over all of them."""
        return self._wait_time

    def get(self, timeout: float | None = None) -> Any:
        """Returns the next result, and waits for it if need be.

        Args:
            timeout: The most seconds to wait, or `None` for no limit.

        Returns:
            The model's output for the next element of the source.

        Raises:
            EndOfStream: Every result has been handed out.
            TimeoutError: The time ran out. Nothing is lost, and a later read gets the result.
            ClosedError: The stream or its engine has been closed.
            BrokenError: The engine or the connection to it has failed.
            Exception: Whatever this element failed with, such as `InputError`, `ModelError` or an
                error of `prepare`. The next read goes on with the next element.
        """
        output, error = self._take(validate.seconds(timeout), wrap=None)
        if error is None:
            return output
        raise error

    async def aget(self) -> Any:
        """Returns the next result without blocking the event loop. Cancelling it loses nothing.

        Returns:
            The model's output for the next element of the source.

        Raises:
            EndOfStream: Every result has been handed out.
            ClosedError: The stream or its engine has been closed.
            BrokenError: The engine or the connection to it has failed.
            Exception: Whatever this element failed with, as for `get`.
        """
        output, error = await self._atake(wrap=None)
        if error is None:
            return output
        raise error

    def items(self) -> "Items":
        """Reads the stream as `Item`s, which have each result's index, input and version too.

        A failed element does not raise, but is an `Item` with `error` set.

        Returns:
            An iterator for both `for` and `async for`. It shares the stream's position with all
                other readers.
        """
        return Items(self)

    def close(self) -> None:
        """Stops filling the stream, and drops the results that have not been read.

        Readers that wait, and later reads, raise `ClosedError`. It does not wait for a source that
        is blocked, and calling it again does nothing.
        """
        self._feeder.stop()
        self._unwatch()

    def __len__(self) -> int:
        """Returns the number of results that have yet to be handed out.

        Raises:
            TypeError: The source has no length.
        """
        buffer, length = self._buffer, self._feeder.length
        if length is None:
            raise TypeError("this stream has no length, since its source has none")
        end = buffer.added if buffer.finished else max(length, buffer.added)
        return 0 if buffer.stopped else max(0, end - buffer.handed_out())

    def __bool__(self) -> bool:
        """Returns `True`. Python would otherwise ask `__len__`, which may raise."""
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        """Returns the next result as `get` does, but ends with `StopIteration`."""
        # This is the fast path. Within a batch whose results have been decoded, `_take` comes down
        # to these few lines.
        unread, size, results, stop, fresh_until = self._buffer.current
        place = size - len(unread)
        if (
            place < stop
            and self._channel.version_cell[0] <= fresh_until
            and not (self._channel.fault or self._launches)
        ):
            try:
                del unread[place]
                return results[place]
            except KeyError:  # another reader was quicker
                pass
        try:
            output, error = self._take(timeout=None, wrap=None)
        except EndOfStream:
            raise StopIteration from None
        if error is None:
            return output
        raise error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """Returns the next result as `aget` does, but ends with `StopAsyncIteration`."""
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

    def _take(self, timeout: float | None, wrap: Wrap) -> Any:
        """Waits for the next element, and starts over whenever another reader takes it first."""
        deadline = timeout and time.monotonic() + timeout
        if self._launches:
            # Stand back while an inference thread launches GPU work, for which it needs the GIL.
            self._launches.let_through(timeout)
        oldest = self._buffer.oldest_allowed(timeout)
        while True:
            found = self._buffer.find(oldest) or self._look_again(oldest)
            found = found or self._wait(oldest, timeout)
            if outcome := self._hand_out(found, wrap, may_block=timeout is None):
                return outcome
            timeout = deadline and max(0.0, deadline - time.monotonic())

    async def _atake(self, wrap: Wrap) -> Any:
        await checkpoint()
        if self._buffer.max_staleness == NO_LIMIT:
            oldest = 0
        elif time.monotonic() < self._channel.version_expires:
            oldest = self._buffer.oldest_allowed()
        else:
            oldest = await self._ask_for_the_oldest_allowed()
        while True:
            found = self._buffer.find(oldest) or self._look_again(oldest)
            found = found or await self._await(oldest)
            if outcome := self._hand_out(found, wrap, may_block=False):
                return outcome

    async def _ask_for_the_oldest_allowed(self) -> int:
        """Asks on another thread, since waiting for the network would block the event loop."""
        from anyio import CapacityLimiter, to_thread

        # The default limiter is shared with the program's own threads, which could fill it.
        return await to_thread.run_sync(
            self._buffer.oldest_allowed, abandon_on_cancel=True, limiter=CapacityLimiter(1)
        )

    def _hand_out(self, found: Found, wrap: Wrap, may_block: bool) -> Any:
        """Takes the element and returns it wrapped, or `None` if another reader was quicker.

        All the work comes before the `del` that takes it, so that Ctrl-C can't lose a result.
        """
        buffer, (batch, submission, place) = self._buffer, found
        reply: Any = submission.reply
        submission.outcomes = submission.outcomes or outcomes_of(reply, submission.formats)
        results, errors = submission.outcomes
        row = place - submission.start
        outcome: Any = results[row], errors.get(row) if errors else None
        if wrap:
            outcome = wrap(found, *outcome)
        elif errors and row in errors:
            outcome = None, _raisable(errors[row])
        following = batch.first + place + 1
        if buffer.unsent or not (following - buffer.start) % buffer.step:
            self._sender.free(following, may_block)
        current = buffer.current_from(batch, place + 1) if wrap is None else NOTHING
        try:
            del batch.unread[place]
        except KeyError:
            return None
        buffer.current = current
        if buffer.fault:  # it was closed meanwhile
            buffer.current = NOTHING
        return outcome

    # ---- Waiting

    def _look_again(self, oldest: int) -> Found | None:
        """Tops up and looks once more, before a reader begins to wait.

        The reply may lie uncollected in the lane, or Ctrl-C may have kept a reader from freeing
        room.
        """
        self._sender.free(self._buffer.handed_out())
        return self._buffer.find(oldest)

    def _find_or_hurry(self, oldest: int) -> Found | None:
        if found := self._buffer.find(oldest):
            return found
        self._sender.hurry()
        return self._buffer.find(oldest)

    def _wait(self, oldest: int, timeout: float | None) -> Found:
        if timeout is None and self._feeder.loop_thread == get_ident():
            raise RuntimeError("this would block the loop that reads the source; use `async for`")
        if self._sender.is_interrupted():
            raise RuntimeError("a signal handler can't wait for a stream whose read it interrupted")
        buffer, reader, start, counts = self._buffer, object(), time.perf_counter(), True
        try:
            buffer.readers[reader] = oldest
            self._feeder.batcher.reader_waits(timeout)
            return buffer.readable.until(partial(self._find_or_hurry, oldest), timeout)
        except EndOfStream:
            counts = False
            raise
        finally:
            buffer.readers.pop(reader, None)
            self._count_wait(start, counts)

    async def _await(self, oldest: int) -> Found:
        buffer, reader, start, counts = self._buffer, object(), time.perf_counter(), True
        try:
            buffer.readers[reader] = oldest
            self._feeder.batcher.reader_waits(None)
            return await buffer.readable.auntil(partial(self._find_or_hurry, oldest))
        except (EndOfStream, GeneratorExit):
            counts = False
            raise
        finally:
            buffer.readers.pop(reader, None)
            self._count_wait(start, counts)

    def _count_wait(self, start: float, counts: bool) -> None:
        """Adds to `waits` and `wait_time`. A wait that only found the end does not count."""
        if counts:
            seconds = time.perf_counter() - start
            with self._counting:
                self._waits += 1
                self._wait_time += seconds


def _raisable(error: BaseException) -> BaseException:
    """Returns the error to raise for an element, wrapped if it would end the reader's loop."""
    if not isinstance(error, (StopIteration, StopAsyncIteration, EndOfStream)):
        return error
    wrapped = RuntimeError(f"prepare raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped


class Items:
    """An iterator over a stream's `Item`s, for `for` and `async for`. Made by `Stream.items`.

    It has no position of its own, so an element that it gives is not given to any other reader. A
    failed element is an `Item` with `error` set. An error of the source, or the end of the engine,
    is raised as by `Stream.get`.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __len__(self) -> int:
        """Returns the number of items that have yet to be handed out.

        Raises:
            TypeError: The source has no length.
        """
        return len(self._stream)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        """Waits for the next `Item`, and returns it."""
        try:
            item: Item = self._stream._take(timeout=None, wrap=self._item)
            return item
        except EndOfStream:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        """Returns the next `Item` without blocking the event loop. Cancelling it loses nothing."""
        try:
            item: Item = await self._stream._atake(self._item)
            return item
        except EndOfStream:
            raise StopAsyncIteration from None

    def _item(self, found: Found, output: Any, error: BaseException | None) -> Item:
        batch, submission, place = found
        element, version = batch.elements[place], None
        # The feeder kept no copy of this element, since its sample has the same bytes.
        if element is SAME_AS_ITS_ROW and batch.rows:
            own = slice(None) if batch.formats[place].batched else place
            element = batch.rows.layout.build([x[own, ...].copy() for x in batch.rows.arrays()])
        if error is None and submission.reply:
            part = part_with(submission.reply, place - submission.start)
            version = self._stream._binding.version_of(part.version)
        return Item(batch.first + place, element, output, version, error)
