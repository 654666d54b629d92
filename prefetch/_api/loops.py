"""Waking tasks on asyncio and trio from another thread, many with one system call.

Not through anyio's `from_thread`, which waits for the loop: a stalled loop would stall the model.
"""

import contextlib
import sys
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any

import msgspec

Wake = Callable[[Any], object]

_modules = sys.modules


class AsyncioWaiter(msgspec.Struct, eq=False):
    """The least of asyncio's future protocol that a task can wait on.

    A real future would go through the loop's queue once more for every task that it wakes.
    """

    _loop: Any
    _resume: Wake | None = None
    _context: Any = None
    _asyncio_future_blocking: bool = True

    def __await__(self) -> Generator[Any, None, None]:
        yield self

    def add_done_callback(self, resume: Wake, *, context: Any) -> None:
        self._resume, self._context = resume, context

    def wake(self, _: object) -> None:
        if resume := self._resume:
            self._resume = None
            self._context.run(resume, self)

    def cancel(self, msg: object = None) -> bool:
        """Declines, so that the task raises its own cancellation when it resumes."""
        self._loop.call_soon(self.wake, None)
        return False

    def done(self) -> bool:
        return self._resume is None

    def result(self) -> None:
        pass


class TrioWaiter:
    __slots__ = ("_event", "_loop")

    def __init__(self) -> None:
        trio = _modules["trio"]
        self._loop = trio.lowlevel.current_trio_token()
        self._event = trio.Event()

    def __await__(self) -> Any:
        return self._event.wait().__await__()

    def wake(self, _: object) -> None:
        self._event.set()


def task_waiter() -> AsyncioWaiter | TrioWaiter:
    """Something for the current task to await, until `wake` is called on `_loop`."""
    if "trio" in _modules:
        trio = getattr(_modules["trio"], "lowlevel", None)  # another thread may be importing it
        if trio and trio.in_trio_task():
            return TrioWaiter()
    try:
        return AsyncioWaiter(_modules["asyncio"].get_running_loop())
    except (KeyError, RuntimeError):
        raise RuntimeError("this needs a running asyncio or trio event loop") from None


def wake_on_loop(loop: Any, wakes: Iterable[Wake]) -> None:
    """From any thread. `loop` is an asyncio loop or a trio token."""
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    with contextlib.suppress(RuntimeError):  # the loop has closed, and its waiters with it
        schedule(_wake_all, loop, iter(wakes))


def _wake_all(loop: Any, wakes: Iterable[Wake]) -> None:
    try:
        for wake in wakes:
            wake(None)
    except BaseException:  # a task let Ctrl-C or SystemExit through; the loop may be run again
        wake_on_loop(loop, wakes)
        raise


def checkpoint() -> Awaitable[None]:
    """Lets other tasks run, and a cancellation arrive, where a result is ready at once."""
    if isinstance(task_waiter(), TrioWaiter):
        return _modules["trio"].lowlevel.checkpoint()  # type: ignore[no-any-return]
    return _modules["asyncio"].sleep(0)  # type: ignore[no-any-return]
