"""Takes elements from a stream's source and prepares them, as far as the buffer has room.

A thread that wakes takes the GIL from the readers. So a source that is in memory is sliced by the
readers themselves, for as long as its elements are small and alike. Any other source may block, and
is read by a pooled thread, or by a task on the running loop.

A feeder never refers to its `Stream`, so that a stream that nobody refers to can close itself.
"""

import contextvars
import functools
import itertools
import sys
import threading
from _queue import SimpleQueue
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from prefetch._calls.waiters import TrioWaiter, call_on_loop, checkpoint, task_waiter
from prefetch._data.decode import ResultFormat
from prefetch._data.encode import Encoder
from prefetch._data.errors import ClosedError, Fault
from prefetch._data.rows import Rows
from prefetch._data.tree import TooLarge
from prefetch._stream import sources
from prefetch._stream.batcher import Batcher, Outcome
from prefetch._stream.buffer import Buffer
from prefetch._stream.sender import Sender

Prepare = Callable[[Any], Any] | None

# Stands for an element that needs no snapshot, since it can be made again from its sample.
SAME_AS_ITS_ROW = object()
# A reader slices at most so many batches at once. The service thread does the rest.
_MOST_SLICES = 4
_END = object()
_tasks: set[Any] = set()  # asyncio keeps only weak references to its tasks


class Feeder:
    """Reads one source in the way that suits it: by slices, on a thread, or on an event loop."""

    def __init__(
        self, buffer: Buffer, sender: Sender, encoder: Encoder, source: Any, prepare: Prepare
    ) -> None:
        self._buffer, self._sender, self._channel = buffer, sender, buffer.channel
        self._encoder, self._prepare = encoder, prepare
        self.length = sources.length_of(source)
        self.batcher = Batcher(buffer, sender, sized=self.length is not None)
        # The thread of the event loop that reads an async source. A read must not block it.
        self.loop_thread: int | None = None
        self._copies = sources.may_overwrite(source)
        self._taken = buffer.start
        self._workers: _PrepareThreads | None = None
        # The dtype, shape and kind of the last array that was its own sample, byte for byte. Later
        # ones like it skip the encoder.
        self._usual: tuple[Any, Any, Any] = None, None, None
        self._interrupt: Callable[[], object] | None = None
        self._to_hand_over: list[Any] = []  # the source, on its way from the readers to a thread

    def start(self, source: Iterable[Any] | AsyncIterable[Any], workers: int) -> None:
        """Begins to read the source, with so many threads to run `prepare`."""
        if self._prepare is not None and workers > 1:
            self._workers = _PrepareThreads(self._buffer, self.batcher, self._outcome_of)
            self._workers.start(min(workers, self._buffer.capacity))
        if isinstance(source, AsyncIterable) and not isinstance(source, Iterable):
            self._start_a_task(aiter(source))
        elif self._prepare is None and not self._buffer.batched and sources.is_in_memory(source):
            iter(source)  # an array with no axis raises here
            self._sender.refill = functools.partial(self._slice, source)
            self._sender.top_up()
        else:
            iterator, skipped = sources.iterator_from(source, self._buffer.start)
            self._channel.service.run_in_pool(lambda: self._read(iterator, skipped))

    def stop(self) -> None:
        """Closes the stream. It waits for nothing, so that a finalizer may call it."""
        self._buffer.close(Fault.closed("stream"))
        if self._workers:
            self._workers.stop()
        if self._interrupt and not self._channel.forked:
            self._interrupt()
        self._sender.top_up()

    def updated(self) -> None:
        pass

    def ended(self) -> None:
        """The engine has gone, so the task must not go on waiting for an async source."""
        if self._interrupt:
            self._interrupt()

    def _room(self) -> int:
        return self._buffer.freed + self._buffer.capacity - self._taken

    def _can_go_on(self) -> bool | None:
        """Returns `True` or else `None`, which is what tells a `Notifier` to go on waiting."""
        return self._room() > 0 or bool(self._buffer.stopped) or None

    # ---- By the readers, under the sender's lock

    def _slice(self, source: Any) -> None:
        """Adds batches by slicing the source. If a slice can't be stacked, a thread takes over."""
        buffer = self._buffer
        for _ in range(_MOST_SLICES):
            first = buffer.added
            stop = min(first + buffer.batch_size, buffer.freed + buffer.capacity)
            if stop <= first:
                return
            if not len(elements := source[first:stop]):
                buffer.finish(None)
                self._sender.refill = None
                return
            if (stacked := self._encoder.stack(elements)) is None:
                self._to_hand_over, self._taken = [source], first
                self._sender.refill = self._hand_over
                self._hand_over()
                return
            rows, result_format = stacked
            buffer.add(elements, [result_format] * rows.count, rows)
        if buffer.added < buffer.freed + buffer.capacity:
            self._channel.service.call(self._sender.top_up)

    def _hand_over(self) -> None:
        self._channel.service.run_in_pool(self._take_over)
        self._sender.refill = None

    # ---- On a thread

    def _take_over(self) -> None:
        try:
            source = self._to_hand_over.pop()
        except IndexError:  # Ctrl-C has made the readers hand it over twice
            return
        self._read(*sources.iterator_from(source, self._taken))

    def _read(self, source: Iterator[Any], skipped: int) -> None:
        """Skips so many elements, and then reads the source to its end as room is freed."""
        buffer, failure = self._buffer, None
        try:
            while skipped and not buffer.stopped and next(source, _END) is not _END:
                skipped -= 1
            while not (skipped or buffer.stopped) and self._fill(source):
                if self._room() <= 0:
                    if self._workers or self.batcher.pending:
                        self._once_prepared(self.batcher.flush)
                    buffer.fillable.until(self._can_go_on)
        except BaseException as error:
            failure = error
        self._end(failure)

    def _fill(self, source: Iterator[Any]) -> bool:
        """Uses the room that there is now. Returns whether the source may have more."""
        buffer, channel, batcher = self._buffer, self._channel, self.batcher
        pending, full, ndarray = batcher.pending, buffer.batch_size, np.ndarray
        copies, (dtype, shape, kind) = self._copies, self._usual
        room = max(0, self._room())
        self._taken += room
        for element in itertools.islice(source, room):
            room -= 1
            # This does what `_take` would do, in a fifth of its time.
            if type(element) is ndarray and element.dtype is dtype and element.shape == shape:
                pending.append((SAME_AS_ITS_ROW if copies else element, kind, element.tobytes()))
                batcher.newest = perf_counter()
                if not 1 < len(pending) < full:
                    batcher.added()
            else:
                self._take(element)
                dtype, shape, kind = self._usual
            if buffer.fault or channel.fault:
                return False
        return not room

    def _take(self, element: Any) -> None:
        """Prepares or copies an element, since the source may overwrite it once this returns."""
        outcome = None
        if self._prepare is None:
            outcome = self._outcome_of(element)
            if type(outcome) is tuple and self._is_its_own_sample(element, *outcome):
                return self.batcher.add(SAME_AS_ITS_ROW if self._copies else element, outcome)
            if isinstance(outcome, BaseException) and type(outcome.__context__) is TooLarge:
                return self.batcher.add(element, outcome)
        try:
            element = sources.snapshot(element) if self._copies else element
        except Exception as error:
            return self._buffer.fail(error)
        if self._workers:
            return self._workers.put(element)
        return self.batcher.add(element, outcome or self._outcome_of(element))

    def _is_its_own_sample(self, element: Any, rows: Rows, result_format: ResultFormat) -> bool:
        """Whether its arrays were neither cast nor padded, so that one copy serves as both."""
        layout, is_an_array = rows.layout, type(element) is np.ndarray
        if not (layout.fields and (is_an_array or (layout.flat_dict and type(element) is dict))):
            return False
        arrays = [element] if is_an_array else map(element.get, layout.tree.keys)
        for x, field in zip(arrays, layout.fields):  # noqa: B905 (a keyword doubles the cost)
            if type(x) is not np.ndarray or (x.shape[result_format.batched :], x.dtype) != field:
                return False
        if is_an_array and type(rows.leaves[0]) is bytes:
            self._usual = element.dtype, element.shape, (layout, rows.count, result_format)
        return True

    def _outcome_of(self, element: Any) -> Outcome:
        try:
            x = element if self._prepare is None else self._prepare(element)
            return self._encoder.encode(x, self._buffer.batched)
        except BaseException as error:
            return error

    # ---- On a loop

    def _start_a_task(self, source: AsyncIterator[Any]) -> None:
        import anyio

        here, scope, self.loop_thread = task_waiter(), anyio.CancelScope(), threading.get_ident()
        self._interrupt = lambda: call_on_loop(here.group, scope.cancel)
        self._channel.watch(self)
        if isinstance(here, TrioWaiter):
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            spawn(self._aread, source, scope, context=contextvars.copy_context())
        else:
            task = here.group.create_task(self._aread(source, scope))
            _tasks.add(task)
            task.add_done_callback(self._task_ended)

    async def _aread(self, source: AsyncIterator[Any], scope: Any) -> None:
        """Does for an async source what `_read` does for any other."""
        buffer, skipped = self._buffer, self._buffer.start
        failure: BaseException | None = _loop_gone()
        try:
            with scope:
                while not buffer.stopped:
                    if self._room() <= 0:
                        self._once_prepared(self.batcher.flush)
                        await buffer.fillable.auntil(self._can_go_on)
                    elif (element := await anext(source, _END)) is _END:
                        break
                    else:
                        if (skipped := skipped - 1) < 0:
                            self._taken += 1
                            self._take(element)
                        await checkpoint()
            failure = None
        except (Exception, SystemExit) as error:
            failure = error
        finally:
            self._end(failure)

    def _task_ended(self, task: Any) -> None:
        _tasks.discard(task)
        if task.cancelled():  # perhaps before it began
            self._end(_loop_gone())

    # ---- The end

    def _once_prepared(self, then: Callable[[], object]) -> None:
        """Calls `then` as soon as every element that has been taken has reached the batcher."""
        if self._workers and not self._buffer.stopped:
            self._workers.when_done(then)
        else:
            then()

    def _end(self, failure: BaseException | None) -> None:
        def finish() -> None:
            self.batcher.flush()
            if self._workers:
                self._workers.stop()
            if not self._buffer.stopped:
                self._buffer.finish(failure)

        self._once_prepared(finish)


def _loop_gone() -> ClosedError:
    return ClosedError("the task that read this stream's source was cancelled, or its loop ended")


class _PrepareThreads:
    """Threads that prepare elements side by side, and give them to the batcher in source order.

    Only the feeder puts elements. The thread that finishes the oldest adds all that are ready.
    """

    def __init__(self, buffer: Buffer, batcher: Batcher, make: Callable[[Any], Outcome]) -> None:
        self._buffer, self._batcher, self._make = buffer, batcher, make
        self._jobs: SimpleQueue[tuple[int, Any] | None] = SimpleQueue()
        self._adding = threading.Lock()  # guards the rest; no reader takes it
        self._prepared: dict[int, tuple[Any, Outcome]] = {}
        self._put = self._added = 0
        self._then: Callable[[], object] | None = None
        buffer.channel.watch(self)

    def start(self, count: int) -> None:
        for _ in range(count):
            self._buffer.channel.service.run_in_pool(self._work)

    def put(self, element: Any) -> None:
        self._then, number = None, self._put
        self._put += 1
        self._jobs.put((number, element))

    def when_done(self, then: Callable[[], object]) -> None:
        """Calls `then` once all elements so far have been added, unless more are put first."""
        with self._adding:
            self._then = then
            self._follow_up()

    def stop(self) -> None:
        """Ends the threads. It takes no lock, so that a finalizer may call it."""
        self._jobs.put(None)

    def updated(self) -> None:
        pass

    def ended(self) -> None:
        self.stop()

    def _work(self) -> None:
        try:
            while self._do(self._jobs.get()):
                pass
        except Exception as error:
            self._buffer.fail(error)
        # Each thread passes the signal to stop on to the next.
        self.stop()

    def _do(self, job: tuple[int, Any] | None) -> bool:
        """Prepares one element, and returns whether the thread should go on."""
        if job is None or self._buffer.stopped:
            return False
        number, element = job
        outcome = self._make(element)
        with self._adding:
            self._prepared[number] = element, outcome
            while ready := self._prepared.pop(self._added, None):
                self._batcher.add(*ready)
                self._added += 1
            self._follow_up()
        return True

    def _follow_up(self) -> None:
        if self._added == self._put and (then := self._then):
            self._then = None
            then()
