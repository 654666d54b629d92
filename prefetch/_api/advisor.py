"""Notices a control loop that misses no tick, and yet acts on old plans."""

import time
import warnings
from collections import deque

import numpy as np

from prefetch._api.timeline import ChunkRequest, Leaves
from prefetch._data.layout import Array

_REFILLS, _ENOUGH = 8, 6  # the last few, and how many of those must show the same trouble
_BUSY = 1 / 3  # of the time, in which the loop's thread computes
_SLOWED = 1.5  # times the first chunk's time, during which the loop only waited
_DISAGREEING = 0.5, 0.05  # of the actions' spread, and of their size, lest noise count

_STARVED = (
    "this loop's own Python holds the GIL that the model needs, so its chunks come late. "
    "Engine(..., isolate=True) puts the model out of its reach."
)
_USED_UP = (
    "chunks arrive with most of their actions already past, so this loop acts on old plans. Use a "
    "faster model or device, longer chunks, or a slower loop. A simulator that outruns real time "
    "needs chunks(delay=n), without on_empty."
)
_OUTDATED = (
    'refill_at="auto" plays most of each chunk, and the next disagrees with what is left of it, so '
    "this loop acts on old plans. chunks(refill_at=0.8) asks sooner."
)


class Advisor:
    """Warns once for a queue. The queue's lock guards all but `warn`."""

    def __init__(self, auto: bool, shares_the_gil: bool) -> None:
        self._auto, self._shares_the_gil = auto, shares_the_gil
        self._troubles: deque[list[str]] = deque(maxlen=_REFILLS)
        self._asked = 0.0, 0.0  # by the clock, and by the loop's thread
        # A chunk, the step of its row 0, and the environments that play it.
        self._previous: tuple[Leaves, int, Array] | None = None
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

    def note(self, request: ChunkRequest, chunk: Leaves, now: int, first_took: float) -> None:
        """As a chunk arrives."""
        if self._done:
            return
        if request.refill.any():
            passed, horizon = now - request.start, chunk[0].shape[1]
            signs = {
                _STARVED: self._shares_the_gil and self._is_starved(passed, horizon, first_took),
                _USED_UP: passed > horizon / 2,
                _OUTDATED: self._auto and self._disagrees(request, chunk, now),
            }
            self._troubles.append([text for text, seen in signs.items() if seen])
            lasting = [x for x in signs if sum(x in seen for seen in self._troubles) >= _ENOUGH]
            self._advice, self._done = lasting[:1], bool(lasting)
        if request.refill.any() or request.first.all():
            self._previous = chunk, request.start, request.first | request.refill
        elif self._previous:
            self._previous[2][request.first] = False

    def _is_starved(self, passed: int, horizon: int, first_took: float) -> bool:
        took, used = time.perf_counter() - self._asked[0], time.thread_time() - self._asked[1]
        at_least = took * (passed - 1) / max(passed, 1)  # it came at some time in the last step
        # The first chunk is no measure where the model was cold.
        return used > _BUSY * took and (at_least > _SLOWED * first_took or passed - 1 > horizon / 4)

    def _disagrees(self, request: ChunkRequest, chunk: Leaves, now: int) -> bool:
        """With the rest of the last chunk. An equal one shows only that nothing has moved."""
        if self._previous is None:
            return False
        previous, start, playing = self._previous
        for old, new in zip(previous, chunk, strict=False):
            steps = old.shape[1] - (now - start)
            if new.dtype.kind != "f" or old.shape != new.shape or steps < 1:
                continue
            old, new = (x[playing & request.refill].astype(float) for x in (old, new))
            if (old == new).all():
                continue
            with np.errstate(all="ignore"):
                gap = old[:, -steps:] - new[:, now - request.start :][:, :steps]
                both = np.concatenate([old, new], 1)
                scales = np.sqrt([both.var(1).mean(), np.square(both).mean()])
                if np.sqrt(np.square(gap).mean()) > max(scales * _DISAGREEING):
                    return True
        return False
