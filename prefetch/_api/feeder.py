"""Reads a stream's source into its buffer: on a helper thread, or as a task on the running loop.

A feeder never refers to its `Stream`, so that a stream that nobody holds can close itself.
"""

import contextvars
import itertools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from prefetch._api.buffer import Buffer
from prefetch._api.loops import TrioWaiter, checkpoint, task_waiter, wake_on_loop
from prefetch._values.errors import ClosedError

Prepare = Callable[[Any], Any] | None

_END = object()
_tasks: set[Any] = set()  # asyncio keeps only weak references to its tasks


class Feeder:
    def __init__(self, buffer: Buffer, prepare: Prepare, batched: bool) -> None:
        self._buffer = buffer
        self._prepare = prepare
        self._batched = batched
        self._interrupt: Callable[[], object] | None = None

    def start(self, source: Iterator[Any]) -> None:
        self._buffer.dispatcher.helpers.run(lambda: self._read(source))

    def start_async(self, source: AsyncIterator[Any]) -> None:
        import anyio

        here, scope = task_waiter(), anyio.CancelScope()
        self._interrupt = lambda: wake_on_loop(here._loop, [lambda _: scope.cancel()])
        if isinstance(here, TrioWaiter):
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            spawn(self._aread, source, scope, context=contextvars.copy_context())
        else:
            task = here._loop.create_task(self._aread(source, scope))
            _tasks.add(task)
            task.add_done_callback(self._task_ended)

    def stop(self) -> None:
        """Takes no lock, so that a finalizer may call it."""
        self._buffer.close()
        if self._interrupt and not self._buffer.dispatcher.forked:
            self._interrupt()

    def _read(self, source: Iterator[Any]) -> None:
        buffer, failure = self._buffer, None
        try:
            while not buffer.stopped and self._burst(source):
                if not buffer.room():
                    buffer.fillable.until(buffer.should_refill)
        except BaseException as error:
            failure = error
        self._end(failure)

    def _burst(self, source: Iterator[Any]) -> bool:
        """Fill the room that there is now. Returns whether there is more to do."""
        room = self._buffer.room()
        for element in itertools.islice(source, room):
            if not self._add(element):
                return False
            room -= 1
        return not room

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

    def _add(self, element: Any) -> bool:
        try:
            sample = element if self._prepare is None else self._prepare(element)
            job = self._buffer.dispatcher.encode(sample, self._batched)
        except BaseException as error:
            return self._buffer.add(element, None, error)
        return self._buffer.add(element, job)

    def _end(self, failure: BaseException | None) -> None:
        if self._buffer.stopped:
            self._buffer.discard()
        else:
            self._buffer.finish(failure)


def _loop_gone() -> ClosedError:
    return ClosedError("the task that read this stream's source was cancelled, or its loop ended")
