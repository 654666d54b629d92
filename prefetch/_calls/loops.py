"""Waiters for asyncio and trio tasks, of which one system call wakes many.

Not through anyio's `from_thread`, which waits for the loop: a stalled loop would stall the model.
"""

import sys
from collections.abc import Awaitable, Callable, Iterator
from operator import length_hint
from typing import Any, ClassVar

import msgspec

from prefetch._data.messages import Reply
from prefetch._system.signals import reraise_interruption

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
        if len(waiters) == 1:
            call_on_loop(self.group, self.resume)
        else:
            call_on_loop(self.group, _resume_tasks, self.group, iter(waiters))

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
        call_on_loop(self.group, _resume_all, iter(waiters))

    def resume(self) -> None:
        self._event.set()


def task_waiter() -> AsyncioWaiter | TrioWaiter:
    """Something for the current task to await, until it is woken."""
    if "trio" in _modules:
        trio = getattr(_modules["trio"], "lowlevel", None)  # another thread may be importing it
        if trio and getattr(trio, "in_trio_task", _in_old_trio)():
            return TrioWaiter()
    try:
        loop = _modules["asyncio"].get_running_loop()
    except (KeyError, RuntimeError) as error:
        reraise_interruption(error)
        raise RuntimeError("this needs a running asyncio or trio event loop") from None
    return AsyncioWaiter(loop, loop)


def _in_old_trio() -> bool:
    """Before 0.29."""
    try:
        _modules["trio"].lowlevel.current_task()
    except RuntimeError as error:
        reraise_interruption(error)
        return False
    return True


def call_on_loop(loop: Any, function: Callable[..., object], *arguments: Any) -> None:
    """From any thread. `loop` is an asyncio loop or a trio token."""
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    try:
        schedule(function, *arguments)
    except RuntimeError as error:  # the loop has closed, and its waiters with it
        reraise_interruption(error)


def _resume_all(waiters: Iterator[AsyncioWaiter | TrioWaiter]) -> None:
    for waiter in waiters:
        waiter.resume()


def _resume_tasks(loop: Any, waiters: Iterator[AsyncioWaiter]) -> None:
    """A task may raise through here, or run the loop again inside its step, as nest_asyncio allows.

    So the loop's next turn has a call in it that goes on with the others.
    """
    if length_hint(waiters):
        loop.call_soon(_resume_tasks, loop, waiters)
        _resume_all(waiters)


def checkpoint() -> Awaitable[None]:
    """Lets other tasks run, and a cancellation arrive, where a result is ready at once."""
    if isinstance(task_waiter(), TrioWaiter):
        return _modules["trio"].lowlevel.checkpoint()  # type: ignore[no-any-return]
    return _modules["asyncio"].sleep(0)  # type: ignore[no-any-return]
