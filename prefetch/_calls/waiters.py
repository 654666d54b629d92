"""The one way to wait, for threads, asyncio and trio.

A waiter is used once. `wake` takes no lock, so any thread may call it at any point, even from a
finalizer, and it wakes each group of waiters in one step.
"""

import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from threading import get_ident
from typing import Any, Protocol, TypeVar

import msgspec

from prefetch._calls.loops import task_waiter
from prefetch._data.messages import Reply
from prefetch._system import process
from prefetch._system.bell import Bell
from prefetch._system.process import refuse_to_block
from prefetch._system.signals import SIGNAL_DELAY

T = TypeVar("T")

_GROUP = attrgetter("group")
_AT_ONCE = 3 if process.HAS_GIL else sys.maxsize  # threads that a relay wakes to begin with


class Waiter(Protocol):
    reply: Reply | None

    @property
    def group(self) -> object: ...

    def wake_all(self, waiters: list[Any]) -> None:
        """Wake these members of this waiter's group, without blocking."""


def wake(waiters: Iterable[Waiter]) -> None:
    groups: dict[object, list[Waiter]] = {}
    for key, members in itertools.groupby(waiters, _GROUP):
        groups.setdefault(key, []).extend(members)
    for group in groups.values():
        group[0].wake_all(group)


class ThreadWaiter(Bell):
    reply: Reply | None = None
    group: object = None

    def wake_all(self, waiters: list["ThreadWaiter"]) -> None:
        for waiter in waiters:
            waiter.ring()

    def give_up(self) -> None:
        """For one that may have been woken, but will not wait."""

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it was woken in time."""
        longest = SIGNAL_DELAY if get_ident() == process.main_thread else None
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            last = timeout is not None and (longest is None or timeout <= longest)
            if Bell.wait(self, timeout if last else longest):
                return True
            if last:
                return False
            if deadline is not None:
                timeout = max(0.0, deadline - time.monotonic())


class _Relay(deque["RelayedWaiter"]):
    def pass_on(self) -> None:
        while self:
            try:
                waiter = self.popleft()
            except IndexError:
                return
            if not waiter.gone:
                waiter.ring()
                return


relay = _Relay()
process.after_fork(relay.clear)


class RelayedWaiter(ThreadWaiter):
    """A batch's blocked callers wake a few at a time, each waking the next.

    Woken all at once, they would find the GIL taken and go back to sleep, so every call would pay
    for two wake-ups. The main thread takes no part, since a signal handler could hold it up.
    """

    group = "relay"
    gone = False

    def wake_all(self, waiters: list[Any]) -> None:
        relay.extend(waiters)
        for _ in range(min(_AT_ONCE, len(waiters))):
            relay.pass_on()

    def wait(self, timeout: float | None = None) -> bool:
        """Unless this returns `True`, call `give_up`."""
        if not Bell.wait(self, timeout):
            return False
        if relay:
            relay.pass_on()
        return True

    def give_up(self) -> None:
        self.gone = True
        relay.pass_on()


class Signal:
    """For an operation that is written once, as an attempt that never blocks.

    `until` and `auntil` repeat it after each `notify`, for as long as it returns `None`. A waiter
    registers before its last attempt, so it can't miss a change.
    """

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: dict[Waiter, None] = {}

    def notify(self, _: object = None) -> None:
        if self.waiters:
            waiters = self.waiters.copy()
            wake(waiters)
            for waiter in waiters:  # only now, so that the next call makes up for a Ctrl-C here
                self.waiters.pop(waiter, None)

    def until(self, attempt: Callable[[], T | None], timeout: float | None = None) -> T:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            waiter = ThreadWaiter()
            try:
                self.waiters[waiter] = None
                if (outcome := attempt()) is not None:
                    return outcome
                refuse_to_block()
                if not waiter.wait(deadline and max(0, deadline - time.monotonic())):
                    raise TimeoutError(f"timed out after {timeout:g} s")
            finally:
                self.waiters.pop(waiter, None)

    async def auntil(self, attempt: Callable[[], T | None]) -> T:
        while True:
            waiter = task_waiter()
            try:
                self.waiters[waiter] = None
                if (outcome := attempt()) is not None:
                    return outcome
                refuse_to_block()
                await waiter
            finally:
                self.waiters.pop(waiter, None)


class Ticket(msgspec.Struct, eq=False):
    """Keeps a reply for whoever asks later, and tells a signal of its arrival."""

    id: int
    group: Any  # a `Signal`, or whatever else has `notify`
    reply: Reply | None = None

    def wake_all(self, _: list[Any]) -> None:
        self.group.notify()
