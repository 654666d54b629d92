"""Reads a stream's source into its buffer: on a pooled thread, or as a task on the running loop.

A feeder never refers to its `Stream`, so that a stream that nobody holds can close itself.
"""

import contextvars
import itertools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from prefetch._api.buffer import Buffer
from prefetch._api.hold import Hold, Outcome
from prefetch._api.workers import Workers
from prefetch._calls.loops import TrioWaiter, call_on_loop, checkpoint, task_waiter
from prefetch._data.errors import ClosedError
from prefetch._data.rows import Rows
from prefetch._data.samples import Form

Prepare = Callable[[Any], Any] | None
Encode = Callable[[Any, bool], tuple[Rows, Form]]

_END = object()
_tasks: set[Any] = set()  # asyncio keeps only weak references to its tasks


class Feeder:
    def __init__(self, buffer: Buffer, encode: Encode, prepare: Prepare, sized: bool) -> None:
        self._buffer = buffer
        self._encode = encode
        self._prepare = prepare
        self.hold = Hold(buffer, sized)
        self._workers: Workers | None = None
        self._usual: tuple[Any, Any, Any] = None, None, None  # see `_add_unusual`
        self._interrupt: Callable[[], object] | None = None

    def employ(self, workers: int) -> None:
        self._workers = Workers(self._buffer, self.hold, self._outcome_of)
        self._workers.start(workers)

    def start(self, source: Iterator[Any], skipped: int) -> None:
        self._buffer.dispatcher.feeders.run(lambda: self._read(source, skipped))

    def start_async(self, source: AsyncIterator[Any], skipped: int) -> None:
        import anyio

        here, scope = task_waiter(), anyio.CancelScope()
        self._interrupt = lambda: call_on_loop(here.group, scope.cancel)
        if isinstance(here, TrioWaiter):
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            spawn(self._aread, source, skipped, scope, context=contextvars.copy_context())
        else:
            task = here.group.create_task(self._aread(source, skipped, scope))
            _tasks.add(task)
            task.add_done_callback(self._task_ended)

    def stop(self) -> None:
        """Takes no lock, so that a finalizer may call it."""
        self._buffer.close()
        if self._workers:
            self._workers.stop()
        if self._interrupt and not self._buffer.dispatcher.forked:
            self._interrupt()

    def _read(self, source: Iterator[Any], skipped: int) -> None:
        buffer, channel, failure = self._buffer, self._buffer.dispatcher.channel, None
        burst = self._burst_for_workers if self._workers else self._burst
        try:
            while skipped and not buffer.stopped and next(source, _END) is not _END:
                skipped -= 1
            while not (skipped or buffer.stopped) and burst(source):
                if buffer.should_refill() is None:
                    self._once_prepared(self._send)
                    buffer.fillable.until(buffer.should_refill)
                channel.assist(receive=buffer.needs_replies())
        except BaseException as error:
            failure = error
        self._end(failure)
        channel.receive_soon()

    def _burst(self, source: Iterator[Any]) -> bool:
        """Fill the room that there is now. Returns whether there is more to do."""
        buffer, prepare, ndarray = self._buffer, self._prepare, np.ndarray
        dispatcher, pending, hold = buffer.dispatcher, buffer.pending, self.hold
        room, longest = buffer.room(), buffer.longest_run
        buffer.taken += room  # if the source has fewer, nobody will ask for room again
        dtype, shape, kind = self._usual
        for element in itertools.islice(source, room):
            room -= 1
            try:
                x = element if prepare is None else prepare(element)
                if type(x) is ndarray and x.dtype is dtype and x.shape == shape:
                    pending.append((element, kind, (x.tobytes(),)))
                else:
                    dtype, shape, kind = self._usual = self._add_unusual(element, x)
            except BaseException as error:
                buffer.add_failure(element, error)
            else:
                hold.newest = now = perf_counter()
                if not 1 < len(pending) < longest or now > hold.due:  # else it has nothing to do
                    hold.added()
            if buffer.fault or dispatcher.fault:
                return False
        return not room

    def _burst_for_workers(self, source: Iterator[Any]) -> bool:
        for _ in range(self._buffer.room()):
            if self._buffer.stopped or (element := next(source, _END)) is _END:
                return False
            self._take(element)
        return True

    def _add_unusual(self, element: Any, x: Any) -> tuple[Any, Any, Any]:
        """Returns the dtype, shape and kind of arrays like `x`, if `tobytes` is all they need."""
        dispatcher = self._buffer.dispatcher
        rows, form = self._encode(x, self._buffer.batched)
        kind = self._buffer.add(element, rows, form)
        plain = (
            type(x) is np.ndarray and type(rows.leaves[0]) is bytes and dispatcher.info.pad is None
        )
        if plain and x.dtype == rows.layout.storage[0]:
            return x.dtype, x.shape, kind
        return None, None, None

    async def _aread(self, source: AsyncIterator[Any], skipped: int, scope: Any) -> None:
        buffer = self._buffer
        failure: BaseException | None = _loop_gone()
        try:
            with scope:
                while not buffer.stopped:
                    if not buffer.room():
                        self._once_prepared(self._send)
                        await buffer.fillable.auntil(buffer.should_refill)
                    elif (element := await anext(source, _END)) is _END:
                        break
                    else:
                        if (skipped := skipped - 1) < 0:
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

    def _take(self, element: Any) -> None:
        self._buffer.taken += 1
        if self._workers:
            self._workers.put(element)
        else:
            self.hold.add(element, self._outcome_of(element))

    def _outcome_of(self, element: Any) -> Outcome:
        try:
            x = element if self._prepare is None else self._prepare(element)
            return self._encode(x, self._buffer.batched)
        except BaseException as error:
            return error

    def _once_prepared(self, then: Callable[[], object]) -> None:
        if self._workers and not self._buffer.stopped:
            self._workers.when_done(then)
        else:
            then()

    def _send(self) -> None:
        self._buffer.seal(urgent=True)

    def _end(self, failure: BaseException | None) -> None:
        def finish() -> None:
            self._send()
            if self._workers:
                self._workers.stop()
            if self._buffer.stopped:
                self._buffer.discard()
            else:
                self._buffer.finish(failure)

        self._once_prepared(finish)


def _loop_gone() -> ClosedError:
    return ClosedError("the task that read this stream's source was cancelled, or its loop ended")
