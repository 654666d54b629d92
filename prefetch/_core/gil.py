"""Notices an inference thread that loses most of its time waiting for the GIL."""

import sys
import time

from prefetch._data.errors import warn_from_thread

if sys.platform == "linux":
    import resource

_WINDOW = 0.5  # seconds of passes between two looks


class GilWatch:
    """Lives on the inference thread.

    Time off the CPU alone proves nothing: the model may sleep, or wait for its device. So that
    time counts only as far as the thread's waits, times the measured cost of one, explain it.
    """

    def __init__(self) -> None:
        self._restart()

    def lost_share(self, pass_time: float) -> float | None:
        """Account for one pass. Returns the share lost, once that is more than half."""
        self._busy += pass_time
        if self._busy < _WINDOW:
            return None
        busy, interval = self._busy, sys.getswitchinterval()
        off_cpu = busy - (time.thread_time() - self._cpu)
        switches = _voluntary_switches()
        # A wait for the GIL sleeps twice: for the switch interval, then for the hand-over.
        waits = busy / interval if switches is None else (switches - (self._switches or 0)) / 2
        lost = 0.0
        if min(off_cpu, waits * interval) > busy / 2:
            lost = min(off_cpu, waits * _cost_of_a_wait())
        self._restart()
        return lost / busy if lost > busy / 2 else None

    def _restart(self) -> None:
        self._busy = 0.0
        self._cpu = time.thread_time()
        self._switches = _voluntary_switches()


def warn(share: float) -> None:
    warn_from_thread(
        f"prefetch: the inference thread lost {share:.0%} of its time waiting for the GIL, which "
        "other Python threads hold. Engine(..., isolate=True) puts it out of their reach."
    )


def _cost_of_a_wait() -> float:
    costs = []
    for _ in range(3):
        start = time.perf_counter()
        time.sleep(1e-5)
        costs.append(time.perf_counter() - start)
    return sorted(costs)[1]


def _voluntary_switches() -> int | None:
    if sys.platform == "linux":  # no other counts by thread
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw or None
    return None
