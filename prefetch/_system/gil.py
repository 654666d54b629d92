"""Wins the GIL back for an inference thread that shares it with busy Python threads.

Every torch operator gives up the GIL. Python then lets a busy thread keep it for a whole switch
interval, 5 ms by default, so a pass of 30 operators takes 150 ms. A short interval changes no
result, but it is the whole process's setting. So it is short only while an inference thread has
work, and only if that thread has lately lost time to others.
"""

import contextlib
import ctypes
import math
import os
import queue
import sys
import threading
import time

from prefetch._system import process

if sys.platform == "linux":
    import resource

_SHORT = float(os.environ.get("SHORT", 5e-6))  # seconds
_PR_SET_TIMERSLACK = 29
_LOOK_EVERY = 1e-3  # seconds; passes in between are not measured
_LOSS, _LOSS_WHILE_SHORT = 500e-6, 30e-6  # seconds of one pass that show a busy thread
_LOOKS_UNTIL_CALM = 16
_BRIEF_PASS = 1e-3
_WINDOW = 0.5  # seconds of measured passes, over which a loss must last to be worth a warning
_LONGEST_LAUNCH = 0.02  # seconds for which readers stand back


class _SwitchInterval:
    """Short while any inference thread asks for that. No other thread takes the lock."""

    def __init__(self) -> None:
        self._lock, self._askers = threading.Lock(), 0
        self._users = self._ours = 0.0

    def shorten(self) -> None:
        with self._lock:
            self._askers += 1
            if self._askers == 1 and (users := sys.getswitchinterval()) > _SHORT:
                self._users = users
                sys.setswitchinterval(_SHORT)
                self._ours = sys.getswitchinterval()

    def restore(self) -> None:
        with self._lock:
            self._askers -= 1
            if not self._askers:
                self._put_back()

    def _put_back(self) -> None:
        """Unless the user has set another meanwhile."""
        if self._users and sys.getswitchinterval() <= _SHORT:
            # Python cuts it off at whole microseconds, which could take one away each time.
            sys.setswitchinterval(self._users + 0.5e-6)
        self._users = 0.0

    def after_fork(self) -> None:
        self._put_back()
        self._lock, self._askers = threading.Lock(), 0


_interval = _SwitchInterval()
process.after_fork(_interval.after_fork)


class GilWatch:
    """Lives on an inference thread, which tells it of its passes, and of each time that it rests."""

    def __init__(self) -> None:
        self.next_look = 0.0 if process.HAS_GIL else math.inf
        self.needed_for = 0  # more looks, unless one of them finds a loss again
        self.is_short = False

    def hurry(self) -> None:
        self.is_short = True
        _interval.shorten()

    def rest(self) -> None:
        if self.is_short:
            self.is_short = False
            _interval.restore()

    def begin_a_look(self) -> None:
        self._began = time.perf_counter(), time.thread_time(), time.process_time(), _sleeps()

    def end_the_look(self, awaited: bool) -> float | None:
        began, now = self._began, time.perf_counter()
        self.next_look = now + _LOOK_EVERY
        took, own = now - began[0], time.thread_time() - began[1]
        others = time.process_time() - began[2] - own
        lost = min(took - own, others)
        if os.environ.get("GILDEBUG"):
            DEBUG.append((took, own, others, _sleeps() - began[3], self.is_short, 0, awaited))
        if lost > (_LOSS_WHILE_SHORT if self.is_short else _LOSS):
            if not self.needed_for and sys.platform == "linux":
                # Or each of this thread's short waits would last 50 µs longer.
                ctypes.PyDLL(None).prctl(_PR_SET_TIMERSLACK, 1, 0, 0, 0)
            self.needed_for = _LOOKS_UNTIL_CALM
        elif self.needed_for:
            self.needed_for -= 1
            if not self.needed_for:
                self.rest()
        return None


DEBUG = []


def _sleeps() -> int:
    """How often this thread has gone to sleep. Only Linux counts that by thread."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0


class Launch:
    def __init__(self) -> None:
        self.ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.deadline = 0.0


class Launches(set[Launch]):
    """The passes that are being launched on a GPU just now.

    A launch needs the GIL again and again, but only briefly, and the device then computes without
    it. So a reader gains by standing back until the launch has ended.
    """

    def begin(self) -> Launch:
        self.add(launch := Launch())
        return launch

    def end(self, launch: Launch) -> None:
        self.discard(launch)
        launch.ended.put(None)

    def let_through(self, timeout: float | None) -> None:
        """Only so long, since a model that waits for its device has a launch as long as its pass."""
        for launch in self.copy() if not process.this_thread.inside else ():
            now = time.monotonic()
            launch.deadline = launch.deadline or now + _LONGEST_LAUNCH
            seconds = (
                launch.deadline - now if timeout is None else min(timeout, launch.deadline - now)
            )
            with contextlib.suppress(queue.Empty):
                launch.ended.put(launch.ended.get(timeout=max(0, seconds)))  # for the next reader
