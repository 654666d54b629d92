"""A stream's state: the elements taken from the source and not yet handed out, in source order.

Elements gather in `pending`, and leave it as a run, which is one request. Readers take no lock:
whoever deletes a place from a run's `unread` hands that element out, or after Ctrl-C puts it back.
Only the feeder, its workers and the housekeeper make and resend runs, under `_sealing`.
"""

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import msgspec

from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.waiters import Signal, Ticket
from prefetch._data import results
from prefetch._data.errors import EndOfStream, Fault
from prefetch._data.layout import Layout
from prefetch._data.messages import DIRECT, STREAM, Reply, Request
from prefetch._data.rows import Rows
from prefetch._data.samples import Form
from prefetch._system.signals import reraise_interruption

Kind = tuple[Layout, int, Form]  # of a sample, with its count of rows
Pending = tuple[Any, Kind, tuple[Any, ...]]  # an element, and its sample's kind and leaves


class Attempt(Ticket):
    """A run's request, for its elements from `skipped` on."""

    skipped: int = 0
    promoted: bool = False
    read: Callable[[int], Any] | None = None  # by row of the reply, made by the first reader


class Run(msgspec.Struct, eq=False):
    first: int  # the index of its first element
    elements: Sequence[Any]
    unread: dict[int, None]  # the last places in `elements`
    attempt: Attempt
    forms: Sequence[Form] = ()
    rows: Rows | None = None  # kept only if they may be computed again
    error: BaseException | None = None  # why its one element could not be made into a sample


Found = tuple[Run, Attempt, int]  # with the element's place in the run
T = TypeVar("T")
Present = Callable[[Found, Any, BaseException | None], T]  # from its output or its error
Current = tuple[dict[int, None], int, Run, Callable[[int], Any]]  # unread, length, run and reader
_NOTHING: Current = {}, 0, Run(0, (), {}, Attempt(-1, Signal())), int


@functools.lru_cache(8)
def _places(count: int) -> dict[int, None]:
    """To be copied, which is nine times as quick as filling one."""
    return dict.fromkeys(range(count))


class Buffer:
    def __init__(
        self,
        dispatcher: Dispatcher,
        capacity: int,
        batched: bool,
        max_staleness: int | None,
        start: int = 0,
    ) -> None:
        info = dispatcher.info
        self.dispatcher = dispatcher
        self.capacity = capacity
        self.batched = batched
        self.max_staleness = max_staleness
        self.per_batch = 1 if batched else info.max_batch  # elements in a batch's worth
        self.longest_run = min(self.per_batch, info.max_pending)
        self.pending: deque[Pending] = deque()
        self.runs: deque[Run] = deque()
        # For `Stream.__next__`, which skips `find` while this run lasts.
        self.current = _NOTHING
        self.readable = Signal()
        self.fillable = Signal()
        self.readers: set[object] = set()  # those that wait
        self.fault: Fault | None = None  # why the stream was cut short
        self.taken = start  # from the source; only the feeder counts them
        self.refill_at = 0  # the index of the element whose reader wakes the feeder
        self.waits_for_a_full_batch = False  # even while a reader waits
        self._sealing = threading.Lock()
        self._sealed = start
        self._finished = False
        self._source_error: list[BaseException] = []
        self._oldest_wanted = 0  # the version that a waiting reader needs
        dispatcher.watch(self)

    @property
    def stopped(self) -> Fault | None:
        return self.fault or self.dispatcher.fault

    # ---- The feeder

    def room(self) -> int:
        return max(0, self.capacity - self.taken + self._handed_out())

    def _handed_out(self) -> int:
        sealed = self._sealed  # read first: a run is in `runs` before it counts as sealed
        try:
            run = self.runs[0]
        except IndexError:
            return sealed
        return run.first + len(run.elements) - len(run.unread)

    def should_refill(self) -> bool | None:
        """Only for a burst: each wake-up of the feeder takes the GIL from a reader."""
        burst = max(1, min(self.per_batch, self.capacity // 2))
        self.refill_at = self.taken - self.capacity + burst - 1
        return self.room() >= burst or bool(self.stopped) or None

    def runs_low(self) -> bool:
        """Whether a reader waits, or less than a batch's worth has been sent for the readers."""
        return bool(self.readers) or self._sealed - self._handed_out() < self.per_batch

    def needs_replies(self) -> bool:
        """Not while readers have half the stream in hand: replies are cheaper taken in bulk."""
        try:
            return (
                self.runs[len(self.runs) // 2].attempt.reply is None
                or self.max_staleness is not None
            )
        except IndexError:
            return True

    def add(self, element: Any, rows: Rows, form: Form) -> Kind:
        kind = rows.layout, rows.count, form
        self.pending.append((element, kind, rows.leaves))
        return kind

    def seal(self, urgent: bool = False) -> None:
        """Send what is pending."""
        with self._sealing:
            while count := len(self.pending):  # again, for an element that came meanwhile
                pending = list(itertools.starmap(self.pending.popleft, [()] * count))
                if not self.stopped:
                    self._send_all(pending, urgent)
        if self.stopped:
            self.discard()

    def add_failure(self, element: Any, error: BaseException) -> None:
        self.seal()
        with self._sealing:
            attempt = Attempt(-1, self.readable, Reply(-1), promoted=True)
            self.runs.append(Run(self._sealed, [element], {0: None}, attempt, error=error))
            self._sealed += 1
        self.readable.notify()

    def finish(self, error: BaseException | None) -> None:
        """After the last `seal`."""
        self._source_error, self._finished = [error] if error else [], True
        self.readable.notify()

    def _send_all(self, pending: list[Pending], urgent: bool) -> None:
        elements, kinds, leaves = zip(*pending, strict=True)
        alike = kinds.count(kinds[0]) == len(kinds)
        forms = [kinds[0][2]] * len(kinds) if alike else [kind[2] for kind in kinds]
        groups = [kinds] if alike else [list(x) for _, x in itertools.groupby(kinds, itemgetter(0))]
        start, pool = 0, self.dispatcher.channel.pool
        for group in groups:
            layout, stop = group[0][0], start + len(group)
            step = min(self.longest_run, self.dispatcher.info.samples_per_request(layout))
            for first in range(start, stop, step):
                span = slice(first, min(first + step, stop))
                count = kinds[first][1] if self.batched else span.stop - first
                rows = Rows.stacked(layout, count, zip(*leaves[span], strict=True), pool)
                self._send(elements[span], rows, forms[span], urgent and span.stop == len(kinds))
            start = stop

    def _send(
        self, elements: Sequence[Any], rows: Rows, forms: Sequence[Form], urgent: bool
    ) -> None:
        first = self._sealed
        awaited = self._is_awaited(first)
        attempt = self._attempt(rows, 0, awaited, urgent)
        kept = None if self.max_staleness is None else rows
        unread = _places(len(elements)).copy()
        self.runs.append(Run(self._sealed, elements, unread, attempt, forms, kept))
        self._sealed += len(elements)
        # A reader that looked meanwhile did not find this run, to take or to promote.
        if attempt.reply or (not awaited and self._is_awaited(first)):
            self.readable.notify()

    def _is_awaited(self, index: int) -> bool:
        return bool(self.readers) and index - self._handed_out() < self.per_batch

    def _attempt(self, rows: Rows, skipped: int, awaited: bool, urgent: bool) -> Attempt:
        number = self.dispatcher.next_id()
        attempt = Attempt(number, self.readable, skipped=skipped, promoted=awaited)
        request = Request(number, rows, None, DIRECT if awaited else STREAM, not self.batched)
        self.dispatcher.send(request, attempt, urgent)
        return attempt

    # ---- The readers

    def oldest_allowed(self) -> int:
        """Fixed when a read begins, so that a run of updates can't keep it waiting for ever."""
        if self.max_staleness is None or self.stopped:
            return 0
        return self.dispatcher.channel.version - self.max_staleness

    def find(self, oldest: int) -> Found | None:
        """The next element, if its outcome is there."""
        runs = self.runs
        while True:
            finished = self._finished  # read first: the last run comes before it
            try:
                run = runs[0]
            except IndexError:
                self._raise_if_over(finished)
                return None
            if not run.unread:
                try:
                    runs.remove(run)
                except (ValueError, IndexError) as error:  # another reader was quicker
                    reraise_interruption(error)
                continue
            if fault := self.fault or self.dispatcher.fault:
                raise fault.exception()
            attempt = run.attempt
            if (reply := attempt.reply) is None:
                return None
            if reply.fault and reply.fault.final:
                raise reply.fault.exception()
            if oldest > 0 and _is_stale(reply, oldest):
                return None
            return run, attempt, len(run.elements) - len(run.unread)

    def _raise_if_over(self, finished: bool) -> None:
        if finished and not self.fault and not self.dispatcher.forked:
            errors, self._source_error = self._source_error, []
            raise errors[0] if errors else EndOfStream("the stream has ended")
        if fault := self.stopped:
            raise fault.exception()

    def find_or_hurry(self, oldest: int) -> Found | None:
        """For a waiting reader: the batch that it needs counts as direct, the rest doesn't."""
        if (found := self.find(oldest)) is not None:
            return found
        late, wanted = [], self.per_batch
        try:
            runs = list(itertools.islice(self.runs, wanted + 1))
        except RuntimeError as error:  # without a GIL, another thread can change it meanwhile
            reraise_interruption(error)
            runs = list(self.runs.copy())
        for run in runs:
            attempt = run.attempt
            if attempt.reply is None and not attempt.promoted:
                late.append(attempt)
            elif attempt.reply and oldest > 0 and _is_stale(attempt.reply, oldest):
                self._oldest_wanted = max(self._oldest_wanted, oldest)
                self.dispatcher.housekeeper.call(self._refresh_for_a_reader)
            if (wanted := wanted - len(run.unread)) <= 0:
                break
        if late:
            self.dispatcher.promote([attempt.id for attempt in late])
            for attempt in late:
                attempt.promoted = True
        if self.pending and wanted > 0 and not self.waits_for_a_full_batch:
            self.dispatcher.housekeeper.call(self.seal)
        if self.fillable.waiters and self._handed_out() > self.refill_at:
            self.fillable.notify()  # a Ctrl-C has kept a reader from doing so
        return None

    def hand_out(self, found: Found, present: Present[T]) -> T | None:
        """The element as `present` makes it, or `None` if another reader was quicker."""
        run, attempt, place = found
        try:
            del run.unread[place]
        except KeyError:
            return None
        try:
            if run.first + place >= self.refill_at and self.fillable.waiters:
                self.fillable.notify()
            if run.error:
                return present(found, None, run.error)
            try:
                output = (attempt.read or self._start_reading(found))(place - attempt.skipped)
            except Exception as error:
                reraise_interruption(error)
                return present(found, None, error)
            return present(found, output, None)
        except BaseException:
            self.put_back(run, place)
            raise

    def put_back(self, run: Run, place: int) -> None:
        """As a run of its own, since other readers may have gone on."""
        self.current = _NOTHING
        elements = run.elements[: place + 1]
        self.runs.appendleft(msgspec.structs.replace(run, elements=elements, unread={place: None}))
        self.readable.notify()

    def _start_reading(self, found: Found) -> Callable[[int], Any]:
        run, attempt, _ = found
        read = attempt.read = self._reader(attempt, run.forms[attempt.skipped :])
        if self.max_staleness is None:
            self.current = run.unread, len(run.elements), run, read
        return read

    def _reader(self, attempt: Attempt, forms: Sequence[Form]) -> Callable[[int], Any]:
        reply, info = attempt.reply, self.dispatcher.info
        if reply is None:
            raise AssertionError("an element is taken only after its reply")
        if self.batched:
            return lambda _: results.result_of(reply, forms[0], info)
        return results.reader_of(reply, forms, info)

    def ready(self) -> int:
        if self.stopped:
            return 0
        self.dispatcher.channel.receive_soon()
        oldest, count = self.oldest_allowed(), 0
        for run in self.runs.copy():
            reply = run.attempt.reply
            if run.unread and (reply is None or _is_stale(reply, oldest)):
                break
            count += len(run.unread)
        return count

    def left_of(self, length: int) -> int:
        """The elements still to be handed out, if the source keeps to the `length` that it gave."""
        if self.stopped:
            return 0
        finished, sealed = self._finished, self._sealed
        unread = sum([len(run.unread) for run in self.runs.copy() if run.first < sealed])
        return unread + (0 if finished else max(0, length - sealed))

    # ---- Staleness

    def updated(self) -> None:
        if self.max_staleness is not None and not self.stopped:
            self.dispatcher.housekeeper.call(self.refresh)

    def refresh(self) -> None:
        """Recompute ahead of the readers, unless one is about to take what it has waited for."""
        if not self.readers:
            self._recompute(self.oldest_allowed())

    def _refresh_for_a_reader(self) -> None:
        self._recompute(self._oldest_wanted)

    def _recompute(self, oldest: int) -> None:
        with self._sealing:
            for run in self.runs.copy():
                reply, unread = run.attempt.reply, len(run.unread)
                if run.rows and unread and reply and _is_stale(reply, oldest):
                    skipped = len(run.elements) - unread
                    rows = run.rows.slice(skipped, run.rows.count)
                    run.attempt = self._attempt(rows, skipped, False, False)
        self.readable.notify()
        if self.stopped:
            self.discard()

    # ---- The end

    def ended(self) -> None:
        self.readable.notify()
        self.fillable.notify()

    def close(self, fault: Fault | None = None) -> None:
        self.fault = self.fault or fault or Fault.closed("stream")
        self.current = _NOTHING
        self.ended()

    def discard(self) -> None:
        """Once stopped: withdraw what has not been computed."""
        if self.dispatcher.forked:
            return
        if self.runs:
            self.fault = self.stopped  # so that an emptied stream does not pass for a finished one
        with contextlib.suppress(IndexError):
            while True:  # held requests first, or each would be sent as room appears
                if (attempt := self.runs.pop().attempt).reply is None:
                    self.dispatcher.abandon(attempt.id)


def _is_stale(reply: Reply, oldest: int) -> bool:
    return reply.version < oldest and (reply.rows is not None or any(x.rows for x in reply.parts))
