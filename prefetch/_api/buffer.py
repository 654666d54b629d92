"""A stream's state: the elements taken from the source and not yet handed out, in source order.

One feeder adds to it and any number of readers take from it. No method blocks. `_lock` guards
`_slots` and the fields beside it. Completions, `close` and the port's news only set flags and
notify, without the lock, so they are safe on any thread and in a finalizer.
"""

import itertools
from collections import deque
from typing import Any

import msgspec

from prefetch._api.dispatcher import ENDED, Dispatcher
from prefetch._api.waiting import Signal
from prefetch._values.errors import EndOfStream, Fault
from prefetch._values.locks import new_reentrant_lock
from prefetch._values.port import DIRECT, STREAM, Job


class Slot(msgspec.Struct):
    index: int
    input: Any
    job: Job | None  # `None` if the element could not be made into a sample
    error: BaseException | None = None
    promoted: bool = False


class Buffer:
    def __init__(
        self, dispatcher: Dispatcher, capacity: int, per_batch: int, max_staleness: int | None
    ) -> None:
        """`per_batch` is the number of elements in a batch's worth."""
        self.dispatcher = dispatcher
        self.capacity = capacity
        self.readable = Signal()
        self.fillable = Signal()
        self.fault: Fault | None = None  # why the stream was cut short
        self._per_batch = per_batch
        self._refill_at = capacity - max(1, min(per_batch, capacity // 2))
        self.max_staleness = max_staleness
        self._lock = new_reentrant_lock()  # reentrant for a signal handler that closes the stream
        self._slots: deque[Slot] = deque()
        self._taken = 0
        self._finished = False
        self._source_error: BaseException | None = None
        self._waiting_readers = 0
        self._refreshing = False
        self.waits = 0
        self.wait_time = 0.0
        dispatcher.watch(self)

    @property
    def stopped(self) -> Fault | None:
        return self.fault or self.dispatcher.fault

    # ---- The feeder

    def room(self) -> int:
        return self.capacity - len(self._slots)

    def should_refill(self) -> bool | None:
        """Room for a burst: waking the feeder for each free place costs readers a tenth."""
        return len(self._slots) <= self._refill_at or bool(self.stopped) or None

    def add(self, element: Any, job: Job | None, error: BaseException | None = None) -> bool:
        """Whether the stream goes on."""
        slot = Slot(self._taken, element, job, error)
        with self._lock:
            if self.fault or self.dispatcher.fault:
                return False
            self._taken += 1
            self._slots.append(slot)
            if job is not None:
                slot.promoted = self._waiting_readers > 0 and len(self._slots) <= self._per_batch
                job.priority, job.signal = DIRECT if slot.promoted else STREAM, self.readable
                self.dispatcher.send(job)
                return True
        self.readable.notify()
        return True

    def finish(self, error: BaseException | None) -> None:
        with self._lock:
            self._source_error, self._finished = error, True
        self.readable.notify()

    # ---- The readers

    def oldest_allowed(self) -> int:
        """Fixed when a read begins, so that a run of updates can't keep it waiting for ever."""
        if self.max_staleness is None or self.stopped:
            return 0
        return self.dispatcher.port.version - self.max_staleness

    def take(self, oldest: int) -> Slot | None:
        """The next slot, if its outcome is there."""
        if self.dispatcher.forked:
            self.dispatcher.check()
        with self._lock:
            slots = self._slots
            if self._finished and not slots and not self.fault:
                error, self._source_error = self._source_error, None
                raise error or EndOfStream("the stream has ended")
            if fault := self.fault or self.dispatcher.fault:
                raise fault.exception()
            if not slots:
                return None
            if (job := slots[0].job) is not None:
                if job.stage != ENDED:
                    return None
                if job.fault and job.fault.fatal:
                    raise job.fault.exception()
                if oldest > 0 and _is_stale(job, oldest):
                    self._recompute(oldest)
                    return None
            slot = slots.popleft()
            if len(slots) == self._refill_at:
                self.fillable.notify()
            return slot

    def take_or_hurry(self, oldest: int) -> Slot | None:
        """For a waiting reader: the batch that it needs counts as direct, the rest doesn't."""
        if (slot := self.take(oldest)) is not None:
            return slot
        with self._lock:
            late = [s for s in itertools.islice(self._slots, self._per_batch) if not s.promoted]
            for slot in late:
                slot.promoted = True
            if late:
                self.dispatcher.promote([slot.job for slot in late if slot.job])
        return None

    def begin_wait(self) -> None:
        with self._lock:
            self._waiting_readers += 1

    def end_wait(self, seconds: float | None) -> None:
        """`None` for a wait that only found the end of the stream."""
        with self._lock:
            self._waiting_readers -= 1
            if seconds is not None:
                self.waits += 1
                self.wait_time += seconds

    def ready(self) -> int:
        if self.stopped:
            return 0
        oldest = self.oldest_allowed()
        with self._lock:
            for count, slot in enumerate(self._slots):
                if (job := slot.job) and (job.stage != ENDED or _is_stale(job, oldest)):
                    return count
            return len(self._slots)

    # ---- Staleness

    def updated(self) -> None:
        if self.max_staleness is not None and not self._refreshing and not self.stopped:
            self._refreshing = True
            self.dispatcher.helpers.run(self.refresh)

    def refresh(self) -> None:
        """Recompute ahead of the readers, unless one is about to take what it has waited for."""
        self._refreshing = False
        oldest = self.oldest_allowed()
        with self._lock:
            if not self._waiting_readers:
                self._recompute(oldest)

    def _recompute(self, oldest: int) -> None:
        for slot in self._slots:
            if (job := slot.job) and job.stage == ENDED and _is_stale(job, oldest):
                slot.job = Job(
                    job.layout, job.data, job.rows, job.batched, job.tensors, job.lengths
                )
                slot.job.priority, slot.job.signal, slot.promoted = STREAM, self.readable, False
                self.dispatcher.send(slot.job)

    # ---- The end

    def ended(self, fault: Fault) -> None:
        self.readable.notify()
        self.fillable.notify()

    def close(self) -> None:
        self.fault = self.fault or Fault.closed("stream")
        self.ended(self.fault)

    def discard(self) -> None:
        """After `close`: withdraw what has not been computed."""
        if self.dispatcher.forked:
            return
        with self._lock:
            slots, self._slots = self._slots, deque()
        for slot in reversed(slots):  # held jobs first, or each would be sent as room appears
            if slot.job:
                self.dispatcher.abandon(slot.job)


def _is_stale(job: Job, oldest: int) -> bool:
    return job.version < oldest and not job.fault
