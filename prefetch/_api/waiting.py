"""Waiting, on threads, asyncio and trio. An operation is written once, as an attempt that never
blocks; `Signal.until` and `Signal.auntil` repeat it whenever something has changed.
"""

import concurrent.futures
import queue
import time
from collections.abc import Callable
from typing import Any, TypeVar

from prefetch._api.loops import checkpoint, task_waiter, wake_on_loop
from prefetch._values.process import refuse_to_block

T = TypeVar("T")


class Signal:
    """`notify` takes no lock, so any thread may call it at any point, even from a finalizer.

    An attempt returns `None` for "not yet". A waiter registers before its last attempt, so it
    can't miss a change.
    """

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[Callable[[Any], object], Any] = {}  # each with its loop, if any

    def notify(self, _: object = None) -> None:
        if self._waiters:
            for wake, loop in self._waiters.copy().items():
                self._waiters.pop(wake, None)
                if loop is None:
                    wake(None)
                else:
                    wake_on_loop(loop, [wake])

    def until(self, attempt: Callable[[], T | None], timeout: float | None = None) -> T:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            bell: queue.SimpleQueue[None] = queue.SimpleQueue()
            try:
                self._waiters[bell.put] = None
                if (outcome := attempt()) is not None:
                    return outcome
                refuse_to_block()
                left = None if deadline is None else max(0, deadline - time.monotonic())
                try:
                    bell.get(True, left)
                except queue.Empty:
                    raise TimeoutError(f"timed out after {timeout:g} s") from None
            finally:
                self._waiters.pop(bell.put, None)

    async def auntil(self, attempt: Callable[[], T | None]) -> T:
        while True:
            woken = task_waiter()
            wake = woken.wake
            try:
                self._waiters[wake] = woken._loop
                if (outcome := attempt()) is not None:
                    return outcome
                refuse_to_block()
                await woken
            finally:
                self._waiters.pop(wake, None)


async def finished(future: concurrent.futures.Future[T]) -> T:
    """Await a thread's future. Cancelling the wait leaves the future alone."""
    signal = Signal()
    concurrent.futures.Future.add_done_callback(future, signal.notify)
    await checkpoint()
    await signal.auntil(lambda: future.done() or None)
    return future.result()
