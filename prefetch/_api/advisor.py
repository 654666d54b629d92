"""Notices a control loop that misses no tick, and yet acts on old plans."""

import time
import warnings
from collections import deque

from prefetch._api.timeline import ChunkRequest

_REFILLS, _ENOUGH = 8, 6  # the last few, and how many of those must show the same trouble
_BUSY = 1 / 3  # of the time, in which the loop's thread computes
_SLOWED = 1.5  # times the first chunk's time, during which the loop only waited

_STARVED = (
    "this loop's own Python holds the GIL that the model needs, so its chunks come late. "
    "Engine(..., isolate=True) puts the model out of its reach."
)
_USED_UP = (
    "chunks arrive with most of their actions already past, so this loop acts on old plans. Use a "
    "faster model or device, longer chunks, or a slower loop. A simulator that outruns real time "
    "needs chunks(delay=n), without on_empty."
)


class Advisor:
    """Warns once for a queue. The queue's lock guards all but `warn`."""

    def __init__(self, shares_the_gil: bool) -> None:
        self._shares_the_gil = shares_the_gil
        self._troubles: deque[list[str]] = deque(maxlen=_REFILLS)
        self._asked = 0.0, 0.0  # by the clock, and by the loop's thread
        self._advice: list[str] = []
        self._done = False

    def warn(self) -> None:
        """Before a step changes anything, since a filter may make it an error."""
        if self._advice:
            advice, self._advice = self._advice, []
            for text in advice:
                warnings.warn(f"prefetch: {text}", RuntimeWarning, stacklevel=3)

    def asked(self, request: ChunkRequest) -> None:
        if request.refill.any():
            self._asked = time.perf_counter(), time.thread_time()

    def note(self, request: ChunkRequest, horizon: int, now: int, first_took: float) -> None:
        """As a chunk arrives."""
        if self._done or not request.refill.any():
            return
        passed = now - request.start
        signs = {
            _STARVED: self._shares_the_gil and self._is_starved(passed, horizon, first_took),
            _USED_UP: passed > horizon / 2,
        }
        self._troubles.append([text for text, seen in signs.items() if seen])
        lasting = [x for x in signs if sum(x in seen for seen in self._troubles) >= _ENOUGH]
        self._advice, self._done = lasting[:1], bool(lasting)

    def _is_starved(self, passed: int, horizon: int, first_took: float) -> bool:
        took, used = time.perf_counter() - self._asked[0], time.thread_time() - self._asked[1]
        at_least = took * (passed - 1) / max(passed, 1)  # it came at some time in the last step
        # The first chunk is no measure where the model was cold.
        return used > _BUSY * took and (at_least > _SLOWED * first_took or passed - 1 > horizon / 4)
