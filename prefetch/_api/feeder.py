"""Reads a stream's source into its buffer: on a pooled thread, or as a task on the running loop.

A feeder never refers to its `Stream`, so that a stream that nobody holds can close itself.
"""

import contextvars
import itertools
import math
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from prefetch._api.buffer import Buffer
from prefetch._calls.loops import TrioWaiter, call_on_loop, checkpoint, task_waiter
from prefetch._data.errors import ClosedError
from prefetch._data.rows import Rows
from prefetch._data.samples import Form

Prepare = Callable[[Any], Any] | None
Encode = Callable[[Any, bool], tuple[Rows, Form]]

_SLOW = 500e-6  # seconds; an element that took longer to come does not wait for company
# Seconds for which elements may stay unsent, without and with a reader that has nothing else.
_LONGEST_STALL, _HURRIED_STALL = 0.25, 0.01
_END = object()
_tasks: set[Any] = set()  # asyncio keeps only weak references to its tasks


class Feeder:
    def __init__(self, buffer: Buffer, encode: Encode, prepare: Prepare) -> None:
        self._buffer = buffer
        self._encode = encode
        self._prepare = prepare
        self._usual: tuple[Any, Any, Any] = None, None, None  # see `_add_unusual`
        self._fluent = False  # whether the source gave the last run in one go
        self._watch = self._wanted_watch = math.inf  # seconds between two looks for a stall
        self._interrupt: Callable[[], object] | None = None

    def start(self, source: Iterator[Any]) -> None:
        self._buffer.dispatcher.feeders.run(lambda: self._read(source))

    def start_async(self, source: AsyncIterator[Any]) -> None:
        import anyio

        here, scope = task_waiter(), anyio.CancelScope()
        self._interrupt = lambda: call_on_loop(here.group, scope.cancel)
        if isinstance(here, TrioWaiter):
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            spawn(self._aread, source, scope, context=contextvars.copy_context())
        else:
            task = here.group.create_task(self._aread(source, scope))
            _tasks.add(task)
            task.add_done_callback(self._task_ended)

    def stop(self) -> None:
        """Takes no lock, so that a finalizer may call it."""
        self._buffer.close()
        if self._interrupt and not self._buffer.dispatcher.forked:
            self._interrupt()

    def _read(self, source: Iterator[Any]) -> None:
        buffer, channel, failure = self._buffer, self._buffer.dispatcher.channel, None
        try:
            while not buffer.stopped and self._burst(source):
                if buffer.should_refill() is None:
                    buffer.fillable.until(buffer.should_refill)
                channel.assist(receive=buffer.needs_replies())
        except BaseException as error:
            failure = error
        self._end(failure)
        channel.receive_soon()

    def _burst(self, source: Iterator[Any]) -> bool:
        """Fill the room that there is now. Returns whether there is more to do."""
        buffer, prepare, ndarray = self._buffer, self._prepare, np.ndarray
        dispatcher, pending, longest = buffer.dispatcher, buffer.pending, buffer.longest_run
        room, last = buffer.room(), perf_counter()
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
            now, gathered = perf_counter(), len(pending)
            if gathered >= longest or now - last > _SLOW:
                self._fluent = gathered >= longest
                buffer.seal(urgent=True)
                now = perf_counter()
            elif gathered == 1:
                self._guard_against_a_stall()
            last = now
            if buffer.fault or dispatcher.fault:
                return False
        buffer.seal(urgent=True)
        return not room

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

    def _guard_against_a_stall(self) -> None:
        """A source may block at any element, and must not strand those that it has given."""
        buffer, clerk = self._buffer, self._buffer.dispatcher.clerk
        starving = bool(buffer.readers) and not buffer.runs
        if starving and not self._fluent:
            clerk.call(buffer.seal)  # the clerk gets the GIL as soon as the source blocks
        patience = _HURRIED_STALL if starving else _LONGEST_STALL
        self._wanted_watch = min(self._wanted_watch, patience)
        if patience < self._watch:
            self._watch = patience
            clerk.call_later(patience, self._look_for_a_stall)

    def _look_for_a_stall(self) -> None:
        """On the clerk's thread. It goes on looking for as long as elements go on gathering."""
        self._watch = math.inf
        patience, self._wanted_watch = self._wanted_watch, math.inf
        if patience < math.inf:
            self._watch = patience
            self._buffer.dispatcher.clerk.call_later(patience, self._look_for_a_stall)
        self._buffer.seal()

    async def _aread(self, source: AsyncIterator[Any], scope: Any) -> None:
        buffer = self._buffer
        failure: BaseException | None = _loop_gone()
        try:
            with scope:
                while not buffer.stopped:
                    if not buffer.room():
                        await buffer.fillable.auntil(buffer.should_refill)
                    elif (element := await anext(source, _END)) is _END:
                        break
                    else:
                        self._add(element)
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

    def _add(self, element: Any) -> None:
        """It is sent at once: the loop may run other tasks for long before the next comes."""
        buffer = self._buffer
        buffer.taken += 1
        try:
            x = element if self._prepare is None else self._prepare(element)
            buffer.add(element, *self._encode(x, buffer.batched))
        except BaseException as error:
            buffer.add_failure(element, error)
        buffer.seal()

    def _end(self, failure: BaseException | None) -> None:
        self._buffer.seal(urgent=True)
        if self._buffer.stopped:
            self._buffer.discard()
        else:
            self._buffer.finish(failure)


def _loop_gone() -> ClosedError:
    return ClosedError("the task that read this stream's source was cancelled, or its loop ended")
