"""Wins the GIL back for an inference thread that shares it with busy Python threads.

Every torch operator gives up the GIL. Python then lets a busy thread keep it for a whole switch
interval, 5 ms by default, so a pass of 30 operators takes 150 ms. A short interval changes no
result, but it is the whole process's setting. So it is short only while an inference thread has
work, and only if that thread has lately lost time to others.
"""

import contextlib
import ctypes
import math
import queue
import sys
import threading
import time

from prefetch._system import process

if sys.platform != "win32":
    import resource

_SHORT = 5e-6  # seconds
_PR_SET_TIMERSLACK = 29
_LOOK_EVERY = 1e-3  # seconds; the passes in between are not measured
_LOSS, _LOSS_WHILE_SHORT = 500e-6, 30e-6  # seconds lost in one pass that show a busy thread
_LOOKS_UNTIL_CALM = 16
_WINDOW = 1.0  # seconds for which a loss must last to be worth a warning
_MUCH = 0.2  # of the time
_LONGEST_HAND_OVER = 100e-6  # seconds; a longer sleep is the model's own
_PROBE = 50e-6  # seconds
_LONGEST_LAUNCH = 0.02  # seconds for which readers stand back


class _SwitchInterval:
    """Short while any inference thread asks for that. No other thread takes the lock."""

    def __init__(self) -> None:
        self._lock, self._askers = threading.Lock(), 0
        self._users = 0.0  # the value to put back

    def shorten(self) -> None:
        with self._lock:
            self._askers += 1
            if (users := sys.getswitchinterval()) > _SHORT:
                self._users = users
                sys.setswitchinterval(_SHORT)

    def restore(self) -> None:
        with self._lock:
            self._askers -= 1
            if not self._askers:
                self._put_back()

    def after_fork(self) -> None:
        self._put_back()
        self._lock, self._askers = threading.Lock(), 0

    def _put_back(self) -> None:
        """Unless the user has set another meanwhile."""
        if self._users and sys.getswitchinterval() <= _SHORT:
            # Python cuts it off at whole microseconds, which could take one away each time.
            sys.setswitchinterval(self._users + 0.5e-6)
        self._users = 0.0


_interval = _SwitchInterval()
process.after_fork(_interval.after_fork)


class GilWatch:
    """Lives on an inference thread, and measures some of its passes."""

    def __init__(self, shared: bool) -> None:
        self.next_look = 0.0 if shared and process.HAS_GIL else math.inf
        self.needed_for = 0  # more looks, unless one of them finds a loss again
        self.is_short = False
        self._begin_a_window(0.0)

    def shorten(self) -> None:
        self.is_short = True
        _interval.shorten()

    def rest(self) -> None:
        if self.is_short:
            self.is_short = False
            _interval.restore()

    def begin_a_look(self) -> None:
        self._began = time.perf_counter(), time.thread_time(), time.process_time(), _sleeps()

    def end_the_look(self, late: float, may_warn: bool) -> float | None:
        """Returns the share of its time that the thread loses, if `isolate` would gain much.

        `late` is how long it took to wake up for this pass, if a stream's reader waits for that.
        """
        (start, own, everyone, sleeps), now = self._began, time.perf_counter()
        self.next_look, own = start + _LOOK_EVERY, time.thread_time() - own
        # A model may sleep, or wait for its device. So time off the CPU counts only as far as other
        # threads have computed meanwhile.
        lost = min(now - start - own, time.process_time() - everyone - own)
        if lost > (_LOSS_WHILE_SHORT if self.is_short else _LOSS):
            if not self.needed_for and sys.platform == "linux":
                # Or each of this thread's short waits would last 50 µs longer.
                ctypes.PyDLL(None).prctl(_PR_SET_TIMERSLACK, 1, 0, 0, 0)
            self.needed_for = _LOOKS_UNTIL_CALM
        elif self.needed_for:
            self.needed_for -= 1
            if not self.needed_for:
                self.rest()
        if not (self.is_short and may_warn):
            self._begin_a_window(now)
            return None
        sleeps = _sleeps() - sleeps
        self._sleeps += sleeps
        self._late += late
        self._lost += min(max(0.0, lost), sleeps * _LONGEST_HAND_OVER)
        if (window := now - self._window_began) < _WINDOW:
            return None
        # Each hand-over also burns CPU time, in both of the threads.
        cost = _cost_of_a_sleep()
        share = (self._late + (self._lost + 2 * self._sleeps * cost if cost else 0.0)) / window
        self._begin_a_window(now)
        return min(share, 1.0) if share > _MUCH else None

    def _begin_a_window(self, now: float) -> None:
        self._window_began, self._late, self._lost, self._sleeps = now, 0.0, 0.0, 0


def _sleeps() -> int:
    """How often this thread has gone to sleep. Only Linux counts that by thread."""
    if sys.platform == "win32":
        return 0
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def _cost_of_a_sleep() -> float:
    """In a wait for the GIL; or 0 if nobody holds it, so that the model's sleeps are its own."""
    costs = []
    for _ in range(5):
        sleeps, start = _sleeps(), time.perf_counter()
        time.sleep(_PROBE)  # long enough for another thread to take the GIL
        took, sleeps = time.perf_counter() - start - _PROBE, _sleeps() - sleeps
        if sleeps > 1:
            costs.append(took / sleeps)
    return min(costs, default=0.0)


class Launch:
    def __init__(self) -> None:
        self.ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.deadline = 0.0  # set by the first reader that stands back


class Launches(set[Launch]):
    """The passes that are being launched on a GPU just now.

    A launch needs the GIL again and again, but only briefly, and the device then computes without
    it. So a stream's reader gains by standing back until the launch has ended.
    """

    def begin(self) -> Launch:
        self.add(launch := Launch())
        return launch

    def end(self, launch: Launch) -> None:
        self.discard(launch)
        launch.ended.put(None)

    def let_through(self, timeout: float | None) -> None:
        """Only briefly, since a model that waits for its device launches for all of its pass."""
        for launch in self.copy():
            now = time.monotonic()
            launch.deadline = launch.deadline or now + _LONGEST_LAUNCH
            seconds = min(launch.deadline - now, math.inf if timeout is None else timeout)
            with contextlib.suppress(queue.Empty):
                launch.ended.put(launch.ended.get(timeout=max(0, seconds)))  # for the next reader
