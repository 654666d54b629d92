"""Wins the GIL back for an inference thread that shares it with busy Python threads.

Every torch operator gives up the GIL. Python then lets a busy thread keep it for a whole switch
interval, 5 ms by default, so a pass of 30 operators takes 150 ms. A short interval changes no
result, but it is the whole process's setting. So it is short only while an inference thread has
work, and only if that thread has lately lost time to others.
"""

import ctypes
import math
import sys
import threading
import time

import msgspec

from prefetch._system import process
from prefetch._system.signals import Bell

if sys.platform != "win32":
    import resource

# Seconds. On a virtual machine, a wait of 5 µs can be over before the thread sleeps. It then
# spins, and keeps the GIL's holder off their core if they share one.
_SHORT = 12e-6
_SHORT_FOR_A_CROWD = 100e-6  # the callers of a shared pass wake together, and would fight over it
_PR_SET_TIMERSLACK = 29
_LOOK_EVERY = 1e-3  # seconds; the passes in between are not measured
_LOSS, _LOSS_WHILE_SHORT = 500e-6, 30e-6  # seconds lost in one pass that show a busy thread
_LOOKS_UNTIL_CALM, _MOST_LOOKS_UNTIL_CALM = 16, 1024
_WINDOW = 1.0  # seconds for which a loss must last to be worth a warning
_MUCH = 0.2  # of the time
_LONGEST_HAND_OVER = 100e-6  # seconds; a longer sleep is the model's own
# Seconds. Some are long, since a busy thread may need that to wake up and take the GIL.
_PROBES = (50e-6, 50e-6, 50e-6, 100e-6, 200e-6, 400e-6, 800e-6)
_LONGEST_LAUNCH = 0.02  # seconds for which readers stand back


class _SwitchInterval:
    """Short while any inference thread asks for that. No other thread takes the lock."""

    def __init__(self) -> None:
        self._lock, self._askers = threading.Lock(), 0
        self._users = self._ours = 0.0  # the value to put back, and the one in its place

    def shorten(self, seconds: float) -> None:
        with self._lock:
            self._askers += 1
            if (now := sys.getswitchinterval()) > seconds:
                if now != self._ours:
                    self._users = now
                sys.setswitchinterval(seconds)
                self._ours = sys.getswitchinterval()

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
        if sys.getswitchinterval() == self._ours:
            # Python cuts it off at whole microseconds, which could take one away each time.
            sys.setswitchinterval(self._users + 0.5e-6)
        self._ours = 0.0


_interval = _SwitchInterval()
process.after_fork(_interval.after_fork)


class GilWatch:
    """Lives on an inference thread, and measures some of its passes."""

    def __init__(self, shared: bool) -> None:
        self.next_look = 0.0 if shared and process.HAS_GIL else math.inf
        self.is_needed = False  # a short interval, whenever the thread has work
        self.is_short = False
        self._patience = _LOOKS_UNTIL_CALM
        self._quiet_looks = math.inf  # since the last loss
        self._window: _Window | None = None

    def shorten(self, callers: int) -> None:
        self.is_short = True
        _interval.shorten(_SHORT if callers == 1 else _SHORT_FOR_A_CROWD)

    def rest(self) -> None:
        self.is_short = False
        _interval.restore()

    def look(self, began: tuple[float, float, float], late: float, may_warn: bool) -> float | None:
        """After a pass. Returns the share of its time that is lost, if `isolate` would gain much.

        `began` has the wall clock, this thread's CPU clock and the process's at the pass's start.
        `late` is how long the thread took to wake for it, if a stream's reader was waiting.
        """
        now, own = time.perf_counter(), time.thread_time() - began[1]
        self.next_look = began[0] + _LOOK_EVERY
        # A model may sleep, or wait for its device. So time off the CPU counts only as far as other
        # threads have computed meanwhile.
        lost = max(0.0, min(now - began[0] - own, time.process_time() - began[2] - own))
        if lost > (_LOSS_WHILE_SHORT if self.is_short else _LOSS):
            if not self.is_needed:
                self._meet_a_busy_thread()
            self._quiet_looks = 0
        else:
            self._quiet_looks += 1
        self.is_needed = self._quiet_looks < self._patience
        if self.is_short and not self.is_needed:
            self.rest()
        if not (self.is_short and may_warn):
            self._window = None
            return None
        window = self._window = self._window or _Window(now, _sleeps())
        window.late, window.lost = window.late + late, window.lost + lost
        if now < window.began + _WINDOW:
            return None
        self._window, share = None, window.loss() / (now - window.began)
        return min(share, 1.0) if share > _MUCH else None

    def _meet_a_busy_thread(self) -> None:
        """It may never have left. A very short wait can end before the thread has gone to sleep,
        and then passes for computing. That mistake costs a slow pass, so wait longer next time.
        """
        never_left = self._quiet_looks < self._patience + _LOOKS_UNTIL_CALM
        longer = min(8 * self._patience, _MOST_LOOKS_UNTIL_CALM)
        self._patience = longer if never_left else _LOOKS_UNTIL_CALM
        if sys.platform == "linux":
            # Or each of this thread's short waits would last 50 µs longer.
            ctypes.PyDLL(None).prctl(_PR_SET_TIMERSLACK, 1, 0, 0, 0)


class _Window(msgspec.Struct):
    """What an inference thread has lost of late, although the interval was short."""

    began: float
    sleeps: int  # so far, when it began
    late: float = 0.0
    lost: float = 0.0

    def loss(self) -> float:
        """Each hand-over of the GIL also burns CPU time, in both of its threads."""
        sleeps = _sleeps() - self.sleeps
        if not (cost := _cost_of_a_sleep()):
            return self.late
        return self.late + min(self.lost, sleeps * _LONGEST_HAND_OVER) + 2 * sleeps * cost


def _sleeps() -> int:
    """How often this thread has gone to sleep. Only Linux counts that by thread."""
    if sys.platform == "win32":
        return 0
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def _cost_of_a_sleep() -> float:
    """In a wait for the GIL; or 0 if nobody holds it, so that the model's sleeps are its own."""
    costs = []
    for probe in _PROBES:
        sleeps, start = _sleeps(), time.perf_counter()
        time.sleep(probe)
        took, sleeps = time.perf_counter() - start - probe, _sleeps() - sleeps
        if sleeps > 1:
            costs.append(took / sleeps)
    return min(costs, default=0.0)


class Launch:
    def __init__(self) -> None:
        self.ended = Bell()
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
        launch.ended.ring()

    def let_through(self, timeout: float | None) -> None:
        """Only briefly, since a model that waits for its device launches for all of its pass."""
        for launch in self.copy():
            now = time.monotonic()
            launch.deadline = launch.deadline or now + _LONGEST_LAUNCH
            seconds = min(launch.deadline - now, math.inf if timeout is None else timeout)
            if launch.ended.wait(seconds):
                launch.ended.ring()  # for the next reader
