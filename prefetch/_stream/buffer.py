"""The elements that have been taken from the source and not yet handed out, in source order.

Readers take no lock, since Ctrl-C could leave it held. Each makes its result first, and then
deletes the element's place from its batch's `unread`. Only one reader's `del` succeeds. Ctrl-C
before it has changed nothing, and none can land between it and the `return`, since Python runs
signal handlers only at calls and at the end of a loop's body.

An element's *index* counts from the start of the source, and its *place* from that of its batch.
"""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from prefetch._calls.channel import Channel
from prefetch._calls.waiters import Notifier, Ticket
from prefetch._data.decode import Outcomes, ResultFormat, outcomes_of
from prefetch._data.errors import EndOfStream, Fault
from prefetch._data.messages import Reply
from prefetch._data.rows import Rows
from prefetch._data.rules import NOT_AHEAD
from prefetch._system.signals import reraise_interruption


class Submission(Ticket):
    """One request for the results of a batch's elements, from the place `start` up to `stop`."""

    takes_room: ClassVar[bool] = False  # A stream keeps to `max_pending` by itself.
    start: int = 0
    stop: int = 1
    rows: int = 0
    formats: Sequence[ResultFormat] = ()
    direct: bool = False  # whether the engine knows that a reader waits for it
    outcomes: Outcomes | None = None  # made from the reply by its first reader

    def is_older_than(self, version: int) -> bool:
        """Whether the reply is too old to hand out, so that the request must be sent again.

        A failure is never too old, since it has no version. A request that was refused for being
        ahead of its turn always is.
        """
        reply = self.reply
        if reply is not None and reply.fault == NOT_AHEAD:
            return True
        if reply is None or reply.version >= version:
            return False
        return reply.rows is not None or any(part.rows for part in reply.parts)


class Batch(msgspec.Struct, eq=False):
    """Neighbouring elements whose samples share a layout, or one that could not be prepared."""

    first: int  # the index of its first element in the source
    elements: Sequence[Any]
    formats: Sequence[ResultFormat]
    rows: Rows | None  # kept until it is read, since an update may call for computing it again
    # The places that no reader has taken. They are always the last ones, so their count says which
    # is next.
    unread: dict[int, None]
    submissions: tuple[Submission, ...] = ()
    sent: int = 0  # the place up to which the submissions reach


Found = tuple[Batch, Submission, int]  # with the element's place in the batch

# What `Stream.__next__` needs to hand out a result at once: a batch's `unread` and its size, the
# results by place, the place at which they end, and the last version at which they are fresh.
Current = tuple[dict[int, None], int, list[Any], int, int]
NOTHING: Current = {}, 0, [], 0, 0
# The `max_staleness` of a stream whose results never go stale.
NO_LIMIT = 1 << 62


@functools.lru_cache(8)
def _places(count: int) -> dict[int, None]:
    """Returns a template for `Batch.unread`. To copy it is nine times as quick as to fill one."""
    return dict.fromkeys(range(count))


class Buffer:
    """A stream's batches. One thread at a time adds to it, and any number read it."""

    def __init__(
        self,
        channel: Channel,
        capacity: int,
        batched: bool,
        max_staleness: int | None,
        start: int,
    ) -> None:
        info = channel.info
        self.channel, self.capacity, self.batched = channel, capacity, batched
        self.max_staleness = NO_LIMIT if max_staleness is None else max_staleness
        self.batch_size = 1 if batched else min(info.max_batch, info.max_pending)
        # Room is freed in steps of this many, so that the source is read in full batches.
        self.step = max(1, min(self.batch_size, capacity // 2))
        self.batches: deque[Batch] = deque()
        # Those of the batches that have places which have not been submitted yet.
        self.unsent: deque[Batch] = deque()
        self.current = NOTHING
        self.start = start
        self.added = start  # the index after the newest element
        self.freed = start  # the index up to which the elements' room may be used again
        # The readers that wait now, each with the oldest version that it accepts.
        self.readers: dict[object, int] = {}
        self.readable, self.fillable = Notifier(), Notifier()
        self.fault: Fault | None = None  # why the stream was cut short
        self.finished = False
        self._source_error: list[BaseException] = []

    @property
    def stopped(self) -> Fault | None:
        """Why the stream or its engine has been closed, or `None` while both are open."""
        return self.fault or self.channel.fault

    # ---- Filling

    def add(self, elements: Sequence[Any], formats: Sequence[ResultFormat], rows: Rows) -> None:
        size = len(elements)
        batch = (Batch(self.added, elements, formats, rows, _places(size).copy()),)
        # A reader may be the one that adds, so Ctrl-C may land here. Unlike `append`, `+=` is no
        # call, so nothing can come between these three lines.
        self.batches += batch
        self.unsent += batch
        self.added += size

    def add_failure(self, element: Any, error: BaseException) -> None:
        """Adds an element that could not be prepared, as a batch that already has its outcome."""
        submission = Submission(
            id=-1, group=self.readable, reply=Reply(-1), outcomes=([None], {0: error})
        )
        self.batches.append(
            Batch(
                self.added,
                [element],
                formats=(),
                rows=None,
                unread={0: None},
                submissions=(submission,),
                sent=1,
            )
        )
        self.added += 1
        self.readable.notify()

    def finish(self, error: BaseException | None) -> None:
        """Notes that the source has ended, perhaps with an error, and all of it has been added."""
        self._source_error, self.finished = [error] if error else [], True
        self.readable.notify()

    def fail(self, error: BaseException) -> None:
        """Ends the stream after an error of the library's own, since elements may have been lost.

        If the engine has ended meanwhile, that is the cause, and the error only follows from it.
        """
        reraise_interruption(error)
        self.close(self.stopped or Fault.broken("the stream could not send its elements", error))

    def close(self, fault: Fault) -> None:
        self.fault = self.fault or fault
        self.current = NOTHING
        self.readable.notify()
        self.fillable.notify()

    # ---- Reading

    def handed_out(self) -> int:
        """Returns the index of the next element to be read."""
        added = self.added  # read first, since a batch is in `batches` before it counts as added
        try:
            batch = self.batches[0]
            # A batch that has been read to its end stays in front until the next `find` removes it.
            batch = batch if batch.unread else self.batches[1]
        except IndexError:
            return added
        return batch.first + len(batch.elements) - len(batch.unread)

    def oldest_allowed(self, timeout: float | None = None) -> int:
        """Returns the oldest version that a read which begins now may hand out.

        A read asks only once, so that a series of updates can't keep it waiting for ever.
        """
        if self.max_staleness == NO_LIMIT or self.fault or self.channel.fault:
            return 0
        channel = self.channel
        version = channel.version_cell[0] if timeout is None else channel.version_within(timeout)
        return version - self.max_staleness

    def find(self, oldest: int) -> Found | None:
        """Returns the next element if it has an outcome that is fresh enough, without taking it.

        It raises at the end of the stream, and once the stream has been closed.
        """
        batches = self.batches
        while True:
            finished = self.finished  # read first, since the last batch is added before it is set
            try:
                batch = batches[0]
            except IndexError:
                self._raise_if_over(finished)
                return None
            if unread := len(batch.unread):
                break
            try:
                batches.remove(batch)
            except (ValueError, IndexError) as error:  # another reader was quicker
                reraise_interruption(error)
        if fault := self.fault or self.channel.fault:
            raise fault.exception()
        place = len(batch.elements) - unread
        for submission in batch.submissions:
            if submission.start <= place < submission.stop and (reply := submission.reply):
                if reply.fault and reply.fault.ends_handle:
                    raise reply.fault.exception()
                is_fresh = reply.version >= oldest and not reply.fault  # saves a call
                if is_fresh or not submission.is_older_than(oldest):
                    return batch, submission, place
        return None

    def current_from(self, batch: Batch, place: int) -> Current:
        """Returns what the fast path needs for the reads from this place on.

        The place may be the end of the batch, which stands for the start of the next.
        """
        if place == len(batch.elements):
            try:
                following = self.batches[1]
            except IndexError:
                return NOTHING
            if following.first != batch.first + place:  # other readers have moved on
                return NOTHING
            batch, place = following, 0
        for submission in batch.submissions:
            if submission.start <= place < submission.stop and (reply := submission.reply):
                submission.outcomes = submission.outcomes or outcomes_of(reply, submission.formats)
                results, errors = submission.outcomes
                # The fast path stops before the read that frees a step's room or ends a submission,
                # since that read has more to do.
                to_the_step = self.step - 1 - (batch.first + place - self.start) % self.step
                stop = 0 if errors else min(submission.stop - 1, place + to_the_step)
                by_place = [None] * submission.start + results if submission.start else results
                fresh_until = reply.version + self.max_staleness
                return batch.unread, len(batch.elements), by_place, stop, fresh_until
        return NOTHING

    def _raise_if_over(self, finished: bool) -> None:
        if finished and not self.fault and not self.channel.forked:
            self.current = NOTHING
            errors, self._source_error = self._source_error, []
            raise errors[0] if errors else EndOfStream("the stream has ended")
        if fault := self.stopped:
            raise fault.exception()

    def is_running_low(self) -> bool:
        """Whether just one more batch has its results, after the one that is being read."""
        answered = 0
        for place in 1, 2:
            try:
                answered += self.batches[place].submissions[-1].reply is not None
            except IndexError:  # there is no such batch, or it has not been sent
                break
        return answered == 1 and not self.finished

    def ready(self) -> int:
        """Returns how many elements, from the next on, have an outcome that may be handed out."""
        oldest, count = self.oldest_allowed(), 0
        for batch in self.batches.copy():
            place = len(batch.elements) - len(batch.unread)
            for submission in batch.submissions:
                if place < submission.stop:
                    if submission.reply is None or submission.is_older_than(oldest):
                        return count
                    count, place = count + submission.stop - place, submission.stop
            if place < len(batch.elements):
                break
        return count
