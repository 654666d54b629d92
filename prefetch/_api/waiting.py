"""Waiting, on threads, asyncio and trio. An operation is written once, as an attempt that never
blocks; `Signal.until` and `Signal.auntil` repeat it whenever something has changed.
"""

import concurrent.futures
import contextlib
import queue
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from prefetch._values.process import refuse_to_block

T = TypeVar("T")
Schedule = Callable[..., object]  # from any thread: call this function with these arguments


def running_asyncio() -> Any:
    """The asyncio loop that runs the current task, or `None` under trio."""
    trio = sys.modules.get("trio")
    if trio is not None and trio.lowlevel.in_trio_task():
        return None
    try:
        return sys.modules["asyncio"].get_running_loop()
    except (KeyError, RuntimeError):
        raise RuntimeError("this needs a running asyncio or trio event loop") from None


def loop_waiter() -> tuple[Schedule, Callable[[Any], object], Awaitable[Any]]:
    """How to reach the running loop, what to call there, and what that call wakes.

    Not anyio's `from_thread`, which waits for the loop: a stalled loop would stall the model.
    """
    if (loop := running_asyncio()) is not None:
        future = loop.create_future()
        return loop.call_soon_threadsafe, future.set_result, future
    trio = sys.modules["trio"]
    event = trio.Event()
    return trio.lowlevel.current_trio_token().run_sync_soon, lambda _: event.set(), _Later(event)


class _Later:
    """An awaitable that, unlike a coroutine, may be dropped without being awaited."""

    __slots__ = ("_event",)

    def __init__(self, event: Any) -> None:
        self._event = event

    def __await__(self) -> Any:
        return self._event.wait().__await__()


def wake_on_loop(schedule: Schedule, wakes: list[Callable[[Any], object]]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, and its waiters with it
        schedule(_wake_all, wakes)


def _wake_all(wakes: list[Callable[[Any], object]]) -> None:
    for wake in wakes:
        try:  # noqa: SIM105 (this runs once per call)
            wake(None)
        except Exception:  # the waiter was cancelled meanwhile
            pass


def checkpoint() -> Awaitable[None]:
    """Lets other tasks run, and a cancellation arrive, where a result is ready at once."""
    if running_asyncio() is None:
        return sys.modules["trio"].lowlevel.checkpoint()  # type: ignore[no-any-return]
    return sys.modules["asyncio"].sleep(0)  # type: ignore[no-any-return]


class Signal:
    """`notify` takes no lock, so any thread may call it at any point, even from a finalizer.

    An attempt returns `None` for "not yet". A waiter registers before its last attempt, so it
    can't miss a change.
    """

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[Callable[[Any], object], Schedule | None] = {}

    def notify(self, _: object = None) -> None:
        if self._waiters:
            for wake, schedule in self._waiters.copy().items():
                self._waiters.pop(wake, None)
                if schedule is None:
                    wake(None)
                else:
                    wake_on_loop(schedule, [wake])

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
            schedule, wake, woken = loop_waiter()
            try:
                self._waiters[wake] = schedule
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
