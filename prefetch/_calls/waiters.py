"""How threads, asyncio tasks and trio tasks wait for a reply, and how they are woken.

A waiter is used once. `wake` takes no lock, so any thread may call it at any point, even from a
finalizer. It wakes each group of waiters in one step, such as all the tasks of one event loop.

Loops are not woken through anyio's `from_thread`. That waits for the loop, so a stalled loop would
stall the model.
"""

import itertools
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from operator import attrgetter, length_hint
from threading import get_ident
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec

from prefetch._data.messages import Reply
from prefetch._system import process
from prefetch._system.process import refuse_to_block
from prefetch._system.signals import SIGNAL_DELAY, Bell, reraise_interruption
from prefetch._system.threads import Thread

T = TypeVar("T")

_GROUP = attrgetter("group")
_AT_ONCE = 3 if process.HAS_GIL else sys.maxsize  # threads that a relay wakes to begin with
_modules = sys.modules


class Waiter(Protocol):
    reply: Reply | None
    takes_room: ClassVar[bool]  # whether its request counts towards `max_pending`

    @property
    def group(self) -> object:
        """Waiters of one group are woken together."""

    def wake_all(self, waiters: Sequence[Any]) -> None:
        """Wakes these members of this waiter's group, without blocking."""


def wake(waiters: Sequence[Waiter]) -> None:
    groups: dict[object, list[Waiter]] = {}
    for key, members in itertools.groupby(waiters, _GROUP):
        groups.setdefault(key, []).extend(members)
    for group in groups.values():
        group[0].wake_all(group)


# ---- Threads


class ThreadWaiter(Bell):
    """For any thread, the main one included."""

    reply: Reply | None = None
    takes_room: ClassVar[bool] = True
    group: ClassVar[object] = None

    def wake_all(self, waiters: Sequence["ThreadWaiter"]) -> None:
        for waiter in waiters:
            waiter.ring()

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it was woken in time."""
        if get_ident() != process.main_thread:
            return Bell.wait(self, timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is None or deadline - time.monotonic() > SIGNAL_DELAY:
            if self.lock.acquire(True, SIGNAL_DELAY):
                return True
        return Bell.wait(self, deadline - time.monotonic())

    def give_up(self) -> None:
        """For a caller that may have been woken, but will not wait."""


# The blocked callers that have their replies, and whose turn to wake has not come.
relay: deque["RelayedWaiter"] = deque()
process.after_fork(relay.clear)


class RelayedWaiter(ThreadWaiter):
    """A batch's blocked callers wake a few at a time, and each wakes the next.

    Woken all at once, they would find the GIL taken and go back to sleep, so every call would pay
    for two wake-ups. The main thread takes no part, since a signal handler could hold it up.
    """

    has_given_up: bool = False
    group: ClassVar[object] = "relay"

    def wake_all(self, waiters: Sequence[Any]) -> None:
        relay.extend(waiters)
        _pass_on(min(_AT_ONCE, len(waiters)))

    def wait(self, timeout: float | None = None) -> bool:
        """Unless this returns `True`, the caller must call `give_up`."""
        if not self.lock.acquire(True, -1 if timeout is None else max(0, timeout)):
            return False
        if relay:
            _pass_on(1)
        return True

    def give_up(self) -> None:
        self.has_given_up = True
        _pass_on(1)


def _pass_on(count: int) -> None:
    while count and relay:
        try:
            waiter = relay.popleft()
        except IndexError:  # Another thread was quicker.
            return
        if not waiter.has_given_up:
            waiter.lock.release()  # Only whoever pops a waiter rings it.
            count -= 1


# ---- Tasks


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

    takes_room: ClassVar[bool] = True
    result: ClassVar = tuple  # A task calls this only to see whether it raises.

    def __await__(self) -> Any:
        return iter((self,))

    async def within(self, timeout: float) -> None:
        """Waits until it is woken, or the time is up."""
        timer = self._loop.call_later(timeout, self._resume_tasks, iter((self,)))
        try:
            await self
        finally:
            timer.cancel()

    def add_done_callback(self, resume: Callable[[Any], object], *, context: Any) -> None:
        self._resume, self._context = resume, context

    def wake_all(self, waiters: Sequence[Any]) -> None:
        call_on_loop(self.group, self._resume_tasks, iter(waiters))

    def cancel(self, msg: object = None) -> bool:
        """Declines, so that the task raises its own cancellation when it resumes."""
        self._loop.call_soon(self._resume_tasks, iter((self,)))
        return False

    def done(self) -> bool:
        return self._resume is None

    def _resume_tasks(self, waiters: Iterator["AsyncioWaiter"]) -> None:
        # A task may raise through here, or run the loop again inside its step, as nest_asyncio
        # allows. So the loop's next turn has a call in it that goes on with the others.
        if length_hint(waiters) > 1:
            self._loop.call_soon(self._resume_tasks, waiters)
        for waiter in waiters:
            if resume := waiter._resume:
                waiter._resume = None
                waiter._context.run(resume, waiter)


class TrioWaiter:
    __slots__ = ("_event", "group", "reply")
    takes_room: ClassVar[bool] = True

    def __init__(self) -> None:
        trio = _modules["trio"]
        self.group = trio.lowlevel.current_trio_token()
        self.reply: Reply | None = None
        self._event = trio.Event()

    def __await__(self) -> Any:
        return self._event.wait().__await__()

    async def within(self, timeout: float) -> None:
        """Waits until it is woken, or the time is up."""
        with _modules["trio"].move_on_after(timeout):
            await self._event.wait()

    def wake_all(self, waiters: Sequence[Any]) -> None:
        call_on_loop(self.group, self._resume_tasks, waiters)

    @staticmethod
    def _resume_tasks(waiters: Sequence["TrioWaiter"]) -> None:
        for waiter in waiters:
            waiter._event.set()


def task_waiter() -> AsyncioWaiter | TrioWaiter:
    """Returns something for the current task to await, until it is woken."""
    if "trio" in _modules:
        trio = getattr(_modules["trio"], "lowlevel", None)  # Another thread may be importing it.
        if trio and getattr(trio, "in_trio_task", _in_old_trio)():
            return TrioWaiter()
    try:
        loop = _modules["asyncio"].get_running_loop()
    except (KeyError, RuntimeError) as error:
        reraise_interruption(error)
        raise RuntimeError("this needs a running asyncio or trio event loop") from None
    return AsyncioWaiter(loop, loop)


def _in_old_trio() -> bool:
    """Stands in for `in_trio_task`, which trio has only since 0.29."""
    try:
        _modules["trio"].lowlevel.current_task()
    except RuntimeError as error:
        reraise_interruption(error)
        return False
    return True


def call_on_loop(loop: Any, function: Callable[..., object], *arguments: Any) -> None:
    """Works from any thread. `loop` is an asyncio loop or a trio token."""
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    try:
        schedule(function, *arguments)
    except RuntimeError as error:  # The loop has closed, and its waiters with it.
        reraise_interruption(error)


def checkpoint() -> Awaitable[None]:
    """Lets other tasks run, and a cancellation arrive, where a result is ready at once."""
    if isinstance(task_waiter(), TrioWaiter):
        return _modules["trio"].lowlevel.checkpoint()  # type: ignore[no-any-return]
    return _modules["asyncio"].sleep(0)  # type: ignore[no-any-return]


async def run_to_its_end(function: Callable[..., object], *arguments: Any) -> None:
    """Runs a blocking function on a thread, and lets a cancellation through only afterwards."""
    import asyncio

    import anyio

    done, errors = Notifier(), list[BaseException | None]()

    def run() -> None:
        try:
            function(*arguments)
            errors.append(None)
        except BaseException as error:
            errors.append(error)
        done.notify()

    Thread("prefetch-helper", run, inside=None).start_soon()
    cancellation: BaseException | None = None
    with anyio.CancelScope(shield=True):
        while not errors:
            try:
                await done.auntil(lambda: errors or None)
            except asyncio.CancelledError as error:  # asyncio's own passes through anyio's shield.
                cancellation = error
    if failure := cancellation or errors[0]:
        raise failure


# ---- Waiting for a state of affairs


class Notifier:
    """Lets an operation be written once for threads and tasks, as an attempt that never blocks.

    `until` and `auntil` repeat the attempt after each `notify`, for as long as it returns `None`.
    A waiter registers before its last attempt, so it can't miss a change.
    """

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: dict[Waiter, None] = {}

    def notify(self, _: object = None) -> None:
        if self.waiters:
            waiters = list(self.waiters.copy())
            wake(waiters)
            for waiter in waiters:  # Only now, so that the next call makes up for a Ctrl-C here.
                self.waiters.pop(waiter, None)

    def until(
        self,
        attempt: Callable[[], T | None],
        timeout: float | None = None,
        timed_out: Callable[[], Exception] | None = None,
    ) -> T:
        """Past the time-out it raises what `timed_out` returns, or else a plain `TimeoutError`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            waiter = ThreadWaiter()
            try:
                self.waiters[waiter] = None
                if (outcome := attempt()) is not None:
                    return outcome
                refuse_to_block()
                if not waiter.wait(deadline and max(0, deadline - time.monotonic())):
                    raise timed_out() if timed_out else _out_of_time(timeout)
            finally:
                self.waiters.pop(waiter, None)

    async def auntil(
        self,
        attempt: Callable[[], T | None],
        timeout: float | None = None,
        timed_out: Callable[[], Exception] | None = None,
    ) -> T:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            waiter = task_waiter()
            try:
                self.waiters[waiter] = None
                if (outcome := attempt()) is not None:
                    return outcome
                refuse_to_block()
                if deadline is None:
                    await waiter
                elif (left := deadline - time.monotonic()) > 0:
                    await waiter.within(left)
                else:
                    raise timed_out() if timed_out else _out_of_time(timeout)
            finally:
                self.waiters.pop(waiter, None)


def _out_of_time(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"timed out after {timeout:g} s")


class Ticket(msgspec.Struct, eq=False):
    """Keeps a reply for whoever asks later, and tells a notifier of its arrival."""

    id: int
    group: Any  # a `Notifier`, or whatever else has `notify`
    reply: Reply | None = None
    takes_room: ClassVar[bool] = True

    def wake_all(self, _: Sequence[Any]) -> None:
        self.group.notify()

    def wait(self) -> Reply:
        """Blocks for the reply. The group must be a `Notifier`."""
        reply: Reply = self.group.until(lambda: self.reply)
        return reply
