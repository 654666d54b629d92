"""Waiters for asyncio and trio tasks, of which one system call wakes many.

Not through anyio's `from_thread`, which waits for the loop: a stalled loop would stall the model.
"""

import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, ClassVar

import msgspec

from prefetch._data.messages import Reply

_modules = sys.modules


class AsyncioWaiter(msgspec.Struct, eq=False):
    """The least of asyncio's future protocol that a task can wait on.

    A real future would go through the loop's queue once more for every task that it wakes.
    """

    group: Any  # its loop
    _loop: Any  # the same, by the name that asyncio reads
    reply: Reply | None = None
    _resume: Callable[[Any], object] | None = None
    _context: Any = None
    _asyncio_future_blocking: bool = True

    result: ClassVar = tuple  # a task calls it only to see whether it raises

    def __await__(self) -> Any:
        return iter((self,))

    def add_done_callback(self, resume: Callable[[Any], object], *, context: Any) -> None:
        self._resume, self._context = resume, context

    def wake_all(self, waiters: list[Any]) -> None:
        call_on_loop(self.group, _resume_all, self.group, iter(waiters))

    def resume(self) -> None:
        if resume := self._resume:
            self._resume = None
            self._context.run(resume, self)

    def cancel(self, msg: object = None) -> bool:
        """Declines, so that the task raises its own cancellation when it resumes."""
        self._loop.call_soon(self.resume)
        return False

    def done(self) -> bool:
        return self._resume is None


class TrioWaiter:
    __slots__ = ("_event", "group", "reply")

    def __init__(self) -> None:
        trio = _modules["trio"]
        self.group = trio.lowlevel.current_trio_token()
        self.reply: Reply | None = None
        self._event = trio.Event()

    def __await__(self) -> Any:
        return self._event.wait().__await__()

    def wake_all(self, waiters: list[Any]) -> None:
        call_on_loop(self.group, _resume_all, self.group, iter(waiters))

    def resume(self) -> None:
        self._event.set()


def task_waiter() -> AsyncioWaiter | TrioWaiter:
    """Something for the current task to await, until it is woken."""
    if "trio" in _modules:
        trio = getattr(_modules["trio"], "lowlevel", None)  # another thread may be importing it
        if trio and trio.in_trio_task():
            return TrioWaiter()
    try:
        loop = _modules["asyncio"].get_running_loop()
    except (KeyError, RuntimeError):
        raise RuntimeError("this needs a running asyncio or trio event loop") from None
    return AsyncioWaiter(loop, loop)


def call_on_loop(loop: Any, function: Callable[..., object], *arguments: Any) -> None:
    """From any thread. `loop` is an asyncio loop or a trio token."""
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    with contextlib.suppress(RuntimeError):  # the loop has closed, and its waiters with it
        schedule(function, *arguments)


def _resume_all(loop: Any, waiters: Iterator[AsyncioWaiter | TrioWaiter]) -> None:
    try:
        for waiter in waiters:
            waiter.resume()
    except BaseException:  # a task let Ctrl-C or SystemExit through; the loop may be run again
        call_on_loop(loop, _resume_all, loop, waiters)
        raise


def checkpoint() -> Awaitable[None]:
    """Lets other tasks run, and a cancellation arrive, where a result is ready at once."""
    if isinstance(task_waiter(), TrioWaiter):
        return _modules["trio"].lowlevel.checkpoint()  # type: ignore[no-any-return]
    return _modules["asyncio"].sleep(0)  # type: ignore[no-any-return]
