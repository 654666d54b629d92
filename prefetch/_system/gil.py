"""Wins the GIL back for an inference thread that shares it with busy Python threads.

Every torch operator gives up the GIL. Python then lets a busy thread keep it for a whole switch
interval, 5 ms by default, so a pass of 30 operators takes 150 ms. A short interval changes no
result, but it is the whole process's setting. So it is short only while an inference thread has
work, and only if that thread has lately lost time to others.
"""

import contextlib
import ctypes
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
    """Lives on an inference thread, which tells it of each pass, and of each time that it rests."""

    def __init__(self, launches: "Launches", on_a_gpu: bool) -> None:
        self._launches, self._on_a_gpu = launches, on_a_gpu
        self._launch: Launch | None = None
        # For how many more measured passes each remedy is used, unless there is new cause for it.
        self._short_for = self._stand_back_for = 0
        self._is_short = False
        self._next_look = 0.0
        self._began: tuple[float, float, float, int] | None = None

    def before_a_pass(self, now: float) -> None:
        if self._short_for and not self._is_short:
            self._is_short = True
            _interval.shorten()
        if (self._on_a_gpu or self._stand_back_for) and not self._launch:
            self._launch = self._launches.begin()
        if now > self._next_look and process.HAS_GIL:
            self._began = now, time.thread_time(), time.process_time(), _sleeps()

    def after_a_pass(self, now: float, awaited: bool) -> float | None:
        if self._on_a_gpu and self._launch:
            self._launch = self._launches.end(self._launch)
        if (began := self._began) is None:
            return None
        self._began, self._next_look = None, now + _LOOK_EVERY
        took, own = now - began[0], time.thread_time() - began[1]
        others = time.process_time() - began[2] - own
        lost = min(took - own, others)
        if os.environ.get("GILDEBUG"):
            DEBUG.append(
                (
                    took,
                    own,
                    others,
                    _sleeps() - began[3],
                    self._is_short,
                    bool(self._launch),
                    awaited,
                )
            )
        if lost > (_LOSS_WHILE_SHORT if self._is_short and not self._launch else _LOSS):
            if not self._short_for and sys.platform == "linux":
                # Or each of this thread's short waits would last 50 µs longer.
                ctypes.PyDLL(None).prctl(_PR_SET_TIMERSLACK, 1, 0, 0, 0)
            self._short_for = _LOOKS_UNTIL_CALM
        elif self._short_for:
            self._short_for -= 1
        if took - lost > _BRIEF_PASS:
            self._stand_back_for //= 2
        elif lost > own / 4:
            self._stand_back_for = 8 * _LOOKS_UNTIL_CALM
        elif self._stand_back_for:
            self._stand_back_for -= 1
        if (self._is_short and not self._short_for) or (self._launch and not self._stand_back_for):
            self.rest()
        return None

    def rest(self) -> None:
        if self._launch:
            self._launch = self._launches.end(self._launch)
        if self._is_short:
            self._is_short = False
            _interval.restore()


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
