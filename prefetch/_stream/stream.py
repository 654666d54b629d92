"""What readers hold."""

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

# Makes what a read returns from an output and an error. Without it, a read returns those two.
Present = Callable[[Found, Any, BaseException | None], Any] | None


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
        self._owner = owner  # keeps the engine open
        self._counting = new_reentrant_lock()  # among readers only
        self._waits, self._wait_time = 0, 0.0
        self._buffer = Buffer(binding.channel, capacity, bool(batched), max_staleness, start)
        self._sender = Sender(self._buffer)
        self._feeder = Feeder(self._buffer, self._sender, binding.encoder, source, prepare)
        self._unwatch = self._channel.when_collected(self, self._feeder.stop)
        try:
            self._feeder.start(source, workers)
        except BaseException:
            self._feeder.stop()
            raise

    @property
    def ready(self) -> int:
        """How many results can be had at once."""
        self._sender.poll()
        return 0 if self._buffer.stopped else self._buffer.ready()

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
        output, error = self._take(validate.seconds(timeout), None)
        if error is None:
            return output
        raise error

    async def aget(self) -> Any:
        """The next result. Raises `EndOfStream` at the end. Cancelling it loses nothing."""
        output, error = await self._atake(None)
        if error is None:
            return output
        raise error

    def items(self) -> "Items":
        """Iterate, sync or async, over `Item`s. A failed element is an `Item` with `error` set."""
        return Items(self)

    def close(self) -> None:
        """Stop filling. Does not wait for a source that is blocked."""
        self._feeder.stop()
        self._unwatch()

    def __len__(self) -> int:
        """The results not yet handed out."""
        buffer, length = self._buffer, self._feeder.length
        if length is None:
            raise TypeError("this stream has no length, since its source has none")
        end = buffer.added if buffer.finished else max(length, buffer.added)
        return 0 if buffer.stopped else max(0, end - buffer.handed_out())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # Within a batch whose results are made, `_take` comes down to these few lines.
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
            output, error = self._take(None, None)
        except EndOfStream:
            raise StopIteration from None
        if error is None:
            return output
        raise error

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

    def _take(self, timeout: float | None, present: Present) -> Any:
        deadline = timeout and time.monotonic() + timeout
        if self._launches:
            self._launches.let_through(timeout)
        oldest = self._buffer.oldest_allowed(timeout)
        while True:
            found = self._buffer.find(oldest) or self._look_again(oldest)
            found = found or self._wait(oldest, timeout)
            if outcome := self._hand_out(found, present, may_block=timeout is None):
                return outcome
            timeout = deadline and max(0.0, deadline - time.monotonic())

    async def _atake(self, present: Present) -> Any:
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
            if outcome := self._hand_out(found, present, may_block=False):
                return outcome

    async def _ask_for_the_oldest_allowed(self) -> int:
        """On another thread, since the answer comes over the network and the loop must go on."""
        from anyio import CapacityLimiter, to_thread

        # The default limiter is shared with the program's own threads, which could fill it.
        return await to_thread.run_sync(
            self._buffer.oldest_allowed, abandon_on_cancel=True, limiter=CapacityLimiter(1)
        )

    def _hand_out(self, found: Found, present: Present, may_block: bool) -> Any:
        """The element as `present` makes it, or `None` if another reader was quicker."""
        buffer, (batch, attempt, place) = self._buffer, found
        reply: Any = attempt.reply
        attempt.outcomes = attempt.outcomes or outcomes_of(reply, attempt.forms)
        results, errors = attempt.outcomes
        row = place - attempt.start
        outcome: Any = results[row], errors.get(row) if errors else None
        if present:
            outcome = present(found, *outcome)
        elif errors and row in errors:
            outcome = None, _raisable(errors[row])
        following = batch.first + place + 1
        if buffer.unsent or not (following - buffer.start) % buffer.step:
            self._sender.free(following, may_block)
        current = buffer.current_from(batch, place + 1) if present is None else NOTHING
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
        """The reply may be in the lane. A Ctrl-C may also have kept a reader from freeing room."""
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
        """A wait that only found the end of the stream does not count."""
        if counts:
            seconds = time.perf_counter() - start
            with self._counting:
                self._waits += 1
                self._wait_time += seconds


def _raisable(error: BaseException) -> BaseException:
    """One that would pass for the end of the stream is wrapped."""
    if not isinstance(error, (StopIteration, StopAsyncIteration, EndOfStream)):
        return error
    wrapped = RuntimeError(f"prepare raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped


class Items:
    """A stream's `Item`s, for `for` and `async for`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __len__(self) -> int:
        return len(self._stream)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        try:
            item: Item = self._stream._take(None, self._item)
            return item
        except EndOfStream:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            item: Item = await self._stream._atake(self._item)
            return item
        except EndOfStream:
            raise StopAsyncIteration from None

    def _item(self, found: Found, output: Any, error: BaseException | None) -> Item:
        batch, attempt, place = found
        element, version = batch.elements[place], None
        if element is SAME_AS_ITS_ROW and batch.rows:
            own = slice(None) if batch.forms[place].batched else place
            element = batch.rows.layout.build([x[own, ...].copy() for x in batch.rows.arrays()])
        if error is None and attempt.reply:
            part = part_with(attempt.reply, place - attempt.start)
            version = self._stream._binding.version_of(part.version)
        return Item(batch.first + place, element, output, version, error)
