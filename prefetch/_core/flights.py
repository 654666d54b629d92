"""A replica's batches in flight, and how long its thread may listen for more before it waits.

A thread can wait for the device or for callers, but not for both. If it always chose the device, a
batch that came during a pass would be launched only after it, and the device would stand idle in
between. So it listens for callers for as long as the oldest pass is likely to take.
"""

import math
from collections import deque

import msgspec

from prefetch._core.items import BatchItem
from prefetch._data.flight import Flight
from prefetch._data.layout import Layout, clear_if_full

# The thread listens for this share of a pass's time, less the seconds by which a sleep ends late.
_SHARE, _MARGIN = 0.9, 60e-6
_LONGEST_SLEEP = 2e-3  # seconds; a pass may end far sooner than any before it


class InFlight(msgspec.Struct, gc=False):
    batch: list[BatchItem]
    flight: Flight
    started: float
    rows: int


class Flights(deque[InFlight]):
    """The oldest comes first. Only the replica's own thread uses this."""

    def __init__(self) -> None:
        super().__init__()
        # The seconds of the shortest pass so far, for each layout and number of rows.
        self._shortest: dict[tuple[Layout, int], float] = {}
        self._last_landed = 0.0

    def note_landing(self, landed: InFlight, seconds: float, now: float) -> None:
        """`seconds` are those for which the device has computed it."""
        key, self._last_landed = (landed.batch[0].rows.layout, landed.rows), now
        if seconds < self._shortest.get(key, math.inf):
            clear_if_full(self._shortest)
            self._shortest[key] = seconds

    def time_to_listen(self, now: float) -> float:
        """The seconds until the next look at the oldest pass. At 0, the thread waits for that."""
        oldest = self[0]
        seconds = self._shortest.get((oldest.batch[0].rows.layout, oldest.rows), 0.0)
        end = max(oldest.started, self._last_landed) + _SHARE * seconds - _MARGIN
        return max(0.0, min(end - now, _LONGEST_SLEEP))
