"""How long a stream's partial batch waits for more elements.

A source with a length is held for a full batch, and any other briefly. Either may stall, even until
its reader has had the last result, so one that has been held in vain is not held for a while.
"""

import math
import threading
from time import perf_counter
from typing import Any

from prefetch._api.buffer import Buffer
from prefetch._data.rows import Rows
from prefetch._data.samples import Form

Outcome = tuple[Rows, Form] | BaseException  # of preparing an element

_BRIEFLY = 0.008  # seconds, which leaves 2 ms of the promised 10 for a wake-up
_STALL = 0.25  # seconds without an element; or in all, while a live source's readers have enough
_LONGEST = 1.0  # seconds
_SKIPS = 16, 4096  # holds that are left out after one in vain: at first, and at most


class Hold:
    """One thread at a time adds elements. The housekeeper sends those that are overdue."""

    def __init__(self, buffer: Buffer, sized: bool) -> None:
        self._buffer, self._sized = buffer, sized
        self.newest = 0.0  # when the last element came
        self.due = self._alarm = math.inf
        self._arming = threading.Lock()
        self._reset()

    def add(self, element: Any, outcome: Outcome) -> None:
        if isinstance(outcome, BaseException):
            self._buffer.add_failure(element, outcome)
        else:
            self._buffer.add(element, *outcome)
            self.added()

    def added(self) -> None:
        """After each element that has joined the buffer's `pending`."""
        buffer = self._buffer
        self.newest = now = perf_counter()
        if (gathered := len(buffer.pending)) >= buffer.longest_run:
            buffer.seal(urgent=True)
            self._reset()
        elif gathered == 1:
            self._begin(now)
        elif now > self.due:  # the housekeeper may be waiting for the GIL
            buffer.seal(urgent=True)

    def mind(self, timeout: float) -> None:
        """A reader's time-out must not run out on a hold."""
        if timeout < 2 * _LONGEST:
            self._sized = self._buffer.waits_for_a_full_batch = False

    def _reset(self) -> None:
        self._skips, self._next_skips = 0, _SKIPS[0]
        self._buffer.waits_for_a_full_batch = self._sized

    def _begin(self, now: float) -> None:
        buffer = self._buffer
        buffer.waits_for_a_full_batch = self._sized and not self._skips
        if (hurried := buffer.runs_low()) and self._skips:
            # The housekeeper gets the GIL once the source blocks.
            buffer.dispatcher.housekeeper.call(buffer.seal)
        self._skips = max(0, self._skips - 1)
        self.due = now + (_LONGEST if self._sized else _BRIEFLY if hurried else _STALL)
        if self._deadline < self._alarm:
            self._arm()

    @property
    def _deadline(self) -> float:
        return min(self.due, self.newest + _STALL)

    def _arm(self) -> None:
        """An alarm that is early stays, since each wake-up of the housekeeper takes the GIL."""
        with self._arming:
            self._alarm = due = self._deadline
            self._buffer.dispatcher.housekeeper.call_later(due - perf_counter(), self._look)

    def _look(self) -> None:
        buffer = self._buffer
        with self._arming:
            self._alarm = math.inf
        if not buffer.pending:
            return
        if (now := perf_counter()) < self._deadline:
            return self._arm()
        if buffer.runs_low() and now - self.newest >= (_STALL if self._sized else _BRIEFLY / 2):
            self._skips, self._next_skips = self._next_skips, min(2 * self._next_skips, _SKIPS[1])
        buffer.seal()
