"""Gathers a feeder's elements into batches, and decides how long a partial one waits for more.

A batch is sent when it is full, or when it is overdue. A source with a length is given time to fill
it. Any other may be live, so it gets only a moment while the readers are short of results. A source
that has kept readers waiting for nothing, such as a camera, gets no time for a while.
"""

import itertools
import math
import threading
from operator import countOf, itemgetter
from time import perf_counter
from typing import Any

from prefetch._data.decode import ResultFormat
from prefetch._data.layout import Layout
from prefetch._data.rows import Rows
from prefetch._stream.buffer import Buffer
from prefetch._stream.sender import Sender

# A sample's layout, its number of rows, and the format in which its result is wanted.
Kind = tuple[Layout, int, ResultFormat]
Pending = tuple[Any, ...]  # an element, its sample's kind, and each of the sample's leaves
# What preparing an element gives: its sample, or the error.
Outcome = tuple[Rows, ResultFormat] | BaseException

_KIND = itemgetter(1)
_BRIEFLY = 0.008  # seconds, which leaves 2 ms of the promised 10 for a wake-up
# The seconds without a new element after which any batch is sent. It is also the longest that a
# live source's batch waits while the readers have enough results.
_STALL = 0.25
# The most seconds that a batch waits if its source has a length.
_LONGEST = 1.0
# After a batch has waited in vain, so many don't wait. The number doubles each time, up to the
# most.
_FIRST_SKIPS, _MOST_SKIPS = 16, 4096


class Batcher:
    """Collects the next batch. One thread at a time adds; the service thread sends a late one."""

    def __init__(self, buffer: Buffer, sender: Sender, sized: bool) -> None:
        self._buffer, self._sender, self._sized = buffer, sender, sized
        self.pending: list[Pending] = []
        self.newest = 0.0  # when the last pending element came
        self._oldest = 0.0  # when the first did
        self._skips, self._next_skips = 0, _FIRST_SKIPS
        self._alarm = math.inf
        # A real lock is safe here, since no reader takes it and so Ctrl-C never lands inside it.
        self._flushing = threading.Lock()

    def add(self, element: Any, outcome: Outcome) -> None:
        """Adds a prepared element. One that failed ends the pending batch, to keep its place."""
        if isinstance(outcome, BaseException):
            self.flush()
            with self._flushing:
                self._buffer.add_failure(element, outcome)
        else:
            rows, result_format = outcome
            self.pending.append((element, (rows.layout, rows.count, result_format), *rows.leaves))
            self.newest = perf_counter()
            self.added()

    def added(self) -> None:
        """Sends a full batch, or sets the alarm for a new one.

        Whoever appends to `pending` must call it at least for a batch's first and last elements.
        """
        if (count := len(self.pending)) >= self._buffer.batch_size:
            self.flush()
            self._skips, self._next_skips = 0, _FIRST_SKIPS
        elif count == 1:
            self._oldest, self._skips = self.newest, max(0, self._skips - 1)
            self._set_the_alarm()

    def reader_waits(self, timeout: float | None) -> None:
        """Brings the deadline forward, so that a reader does not time out while a batch fills."""
        if timeout is not None and timeout < 2 * _LONGEST:
            self._sized = False
        if self.pending:
            self._set_the_alarm()

    def flush(self) -> None:
        """Moves the pending elements into the buffer, and has them sent."""
        try:
            with self._flushing:
                while taken := self.pending.copy():  # again, for an element that came meanwhile
                    del self.pending[: len(taken)]
                    self._join(taken)
        except Exception as error:
            self._buffer.fail(error)
        self._sender.top_up()

    def _join(self, pending: list[Pending]) -> None:
        """Stacks neighbouring samples of one layout into batches, and adds those to the buffer."""
        buffer, channel = self._buffer, self._buffer.channel
        groups = [pending]
        if not (alike := countOf(map(_KIND, pending), pending[0][1]) == len(pending)):
            groups = [list(x) for _, x in itertools.groupby(pending, lambda each: each[1][0])]
        for group in groups:
            layout, _, result_format = group[0][1]
            size = min(buffer.batch_size, channel.info.samples_per_request(layout))
            for first in range(0, len(group), size):
                elements, kinds, *columns = zip(*group[first : first + size], strict=True)
                formats = [result_format] * len(kinds) if alike else [kind[2] for kind in kinds]
                count = kinds[0][1] if buffer.batched else len(kinds)
                rows = Rows.stacked(layout, count, columns, channel.pool)
                buffer.add(elements, formats, rows)

    # ---- Partial batches

    def _readers_are_short(self) -> bool:
        buffer = self._buffer
        return bool(buffer.readers) or buffer.added - buffer.handed_out() < buffer.batch_size

    def _deadline(self) -> float:
        short = self._readers_are_short()
        if short and self._skips:
            return self._oldest
        longest = _LONGEST if self._sized else _BRIEFLY if short else _STALL
        return min(self._oldest + longest, self.newest + _STALL)

    def _set_the_alarm(self) -> None:
        """Brings the alarm forward to the deadline.

        One that is too early is left alone, since each wake-up of the service thread takes the GIL.
        """
        if self._deadline() < self._alarm:
            self._buffer.channel.service.call(self._check)

    def _check(self) -> None:
        """Sends an overdue batch. It runs on the service thread, which alone changes the alarm."""
        now, self._alarm = perf_counter(), math.inf
        if now < (deadline := self._deadline()):
            self._alarm = deadline
            self._buffer.channel.service.call_later(deadline - now, self._check)
        elif self.pending:
            quiet = now - self.newest >= (_STALL if self._sized else _BRIEFLY / 2)
            if quiet and not self._skips and self._readers_are_short():
                self._skips = self._next_skips
                self._next_skips = min(2 * self._skips, _MOST_SKIPS)
            self.flush()
