"""Keeps the engine supplied with a stream's batches, and their results fresh.

All of it happens in `top_up`, on whichever thread has news: a reader, the feeder or the service
thread. Nobody waits for its lock. A thread that finds it taken leaves the work to the holder.

Results are only a cache of the batches. So there is one remedy for results that an update has made
stale, for a lane that has failed, and for a top-up that Ctrl-C has cut short: forget every
submission, and send again from the first unread element.

That won't do for a model that keeps state, which must see each element once. Its engine refuses
whatever is asked for ahead, and the stream then sends an element only when a reader asks for it.
"""

import math
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter

from prefetch._calls.channel import Lane
from prefetch._data.errors import Fault
from prefetch._data.messages import DIRECT, STREAM, Promote, Request
from prefetch._data.rows import Rows
from prefetch._data.rules import NOT_AHEAD
from prefetch._stream.buffer import NO_LIMIT, NOTHING, Batch, Buffer, Submission
from prefetch._system.process import HAS_GIL
from prefetch._system.signals import is_interruption
from prefetch._system.threads import let_a_waiting_thread_run

# Between frequent updates, a stream computes this many times what was read between the last two.
_HEADROOM = 1.5
# Updates count as having stopped after this many times the gap between the last two.
_PAUSE = 4
_SHORTEST_PAUSE = 0.25  # seconds
# A reader that takes fewer seconds than this for a batch would soon give up the GIL anyway.
_BUSY = 200e-6
_UNREPEATABLE = Fault.broken(
    "the stream was interrupted as it sent an element, and a model that keeps state can't be given "
    "that again"
)


class Sender:
    """Sends a buffer's batches to the engine. The replies go straight to their submissions."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._channel = buffer, buffer.channel
        # The feeder sets this to add more batches, if the source is in memory and can be sliced.
        self.refill: Callable[[], object] | None = None
        # This is no `threading.Lock`, since Ctrl-C could land just before its `release()`. The
        # holder's token is under the key 0. `del lock[0]` is no call, so nothing can interrupt it.
        self._lock: dict[int, list[int]] = {}
        # Whether something has happened that no top-up has seen yet.
        self._has_news = False
        # This is set for the length of each top-up, so the next one knows if it was interrupted.
        self._cut_short = False
        self._reader_waited = self._updated = False
        self._on_demand = self._polled = False
        # The submissions in the order they were sent, from the oldest that has no reply.
        self._open: deque[Submission] = deque()
        self._open_rows = 0
        # Whether `max_pending` keeps a batch back, so that each reply calls for another top-up.
        self._at_the_limit = False
        info = self._channel.info
        self._has_a_limit = bool(
            buffer.batched or info.pending_bytes or buffer.capacity > info.max_pending
        )
        # How many elements beyond the readers to compute. Frequent updates lower it.
        self._look_ahead = math.inf
        self._last_restart = buffer.start, perf_counter()
        self._last_freed = 0.0  # when a reader last made room
        self._lane: Lane | None = None
        self._wants_a_lane = self._channel.has_lanes  # until one has failed
        self._channel.watch(self)
        self._channel.check()  # A fault that came before that would never reach `ended`.

    # ---- From any thread

    def top_up(self, pauses: int = 0, as_a_waiting_reader: bool = False) -> None:
        """Sends whatever can be sent now, or leaves that to the thread that has the lock.

        Args:
            pauses: How often a reader that is running out of results may let go of the GIL.
                Otherwise each thread that helps to make more would wait for a whole switch
                interval, and a few batches may not last that long. The reader keeps the lock
                meanwhile, so that it sends the feeder's new batches together, and the feeder is out
                of its way sooner.
            as_a_waiting_reader: Whether the caller is one of `Buffer.readers`.
        """
        lock, token = self._lock, [get_ident()]
        self._has_news = True
        while self._has_news and not self._channel.forked:
            try:
                if lock.setdefault(0, token) is not token:
                    return
                self._has_news = False
                self._top_up_once()
                if pauses and self._buffer.is_running_low():
                    pauses -= 1
                    let_a_waiting_thread_run()
            except BaseException as error:
                if 0 in lock and lock[0] is token:
                    del lock[0]
                self._failed(error, as_a_waiting_reader)
            finally:
                if 0 in lock and lock[0] is token:
                    del lock[0]

    def free(self, index: int, may_block: bool = False) -> None:
        """Frees the room of the elements before `index`, in whole steps, and tops up."""
        buffer = self._buffer
        index -= (index - buffer.start) % buffer.step
        if is_new := index > buffer.freed:
            buffer.freed = index
        if buffer.fillable.waiters:
            buffer.fillable.notify()
        if is_new or buffer.unsent or self._lane:
            # Pause once for each thread that needs the GIL to make more results: the feeder's,
            # unless readers slice the source, and the one that takes requests, unless there is a
            # lane.
            threads = 0 if self.refill else 1
            if self._lane is None:
                threads += 1
            is_busy = is_new and perf_counter() - self._last_freed > _BUSY
            self.top_up(pauses=threads if HAS_GIL and may_block and is_busy else 0)
            self._last_freed = perf_counter()

    def hurry(self) -> None:
        """Tops up for a reader that is about to wait. The batch that it needs counts as direct."""
        self._reader_waited = True
        self.top_up(as_a_waiting_reader=True)

    def poll(self) -> None:
        """Tops up for a reader that only looks, which also asks for a result that is on demand."""
        self.top_up()
        if self._on_demand:
            self._polled = True
            self.top_up()

    def is_interrupted(self) -> bool:
        """Whether this thread has the lock further up its stack, under a signal handler."""
        return self._lock.get(0) == [get_ident()]

    def notify(self) -> None:
        """Is called when a reply has come. It wakes the readers, and uses the room that is free."""
        self._buffer.readable.notify()
        if self._at_the_limit:
            self._channel.service.call(self.top_up)

    def updated(self) -> None:
        if self._buffer.max_staleness != NO_LIMIT and not self._buffer.stopped:
            self._updated = True
            self._channel.service.call(self.top_up)

    def ended(self) -> None:
        """The stream ends for good even if the channel comes back, since its feeder stops now."""
        buffer = self._buffer
        if not buffer.finished or buffer.handed_out() < buffer.added:
            # A channel that has been replaced may have been heard again already.
            buffer.fault = buffer.stopped or self._channel.silence
        buffer.readable.notify()
        buffer.fillable.notify()
        self.top_up()

    def _failed(self, error: BaseException, as_a_waiting_reader: bool) -> None:
        """Handles an exception in a top-up. Ctrl-C is raised again, and any other ends the stream.

        After Ctrl-C the next read makes up for the top-up, so a stream that is abandoned costs
        nothing. The service thread does so at once if other readers wait, or if the stream has to
        be cleared away.
        """
        buffer, service = self._buffer, self._channel.service
        if is_interruption(error):
            others = len(buffer.readers) - (1 if as_a_waiting_reader else 0)
            if others or buffer.stopped:
                service.call(self.top_up)
            raise error
        if not buffer.fault:
            buffer.fail(error)
            service.call(self.top_up)

    # ---- Under the lock

    def _top_up_once(self) -> None:
        """Collects the lane's replies, starts over if need be, and sends what is unsent."""
        buffer = self._buffer
        if buffer.fault or self._channel.fault:
            return self._discard()
        # After a top-up that was cut short, it is in doubt which requests the engine has got.
        in_doubt, self._cut_short = self._cut_short, True
        reader_waited, self._reader_waited = self._reader_waited or in_doubt, False
        if self._lane and not in_doubt:
            if (answered := self._lane.collect()) is None:
                in_doubt, self._wants_a_lane = True, False
            elif answered and buffer.readers:
                buffer.readable.notify()
        if self._on_demand:
            self._send_on_demand(in_doubt)
            self._cut_short = False
            return None
        if in_doubt:
            self._leave_the_lane(reuse=False)
            self._restart()
        if reader_waited or self._updated:
            self._updated = False
            self._check_next_batch(reader_waited)
        if self.refill:
            self.refill()
        self._send()
        if self._lane and (buffer.readers or self._at_the_limit):
            self._lane.on_the_next_reply(self.notify)
        if self._lane and buffer.finished and not (self._open or buffer.unsent):
            self._leave_the_lane(reuse=True)
        self._cut_short = False
        return None

    def _send(self) -> None:
        """Submits unsent batches, as far as `max_pending` and the look-ahead allow."""
        buffer, waiting, unsent = self._buffer, self._open, self._buffer.unsent
        # This is set first, so that a reply which comes after the count below asks for a top-up.
        self._at_the_limit = self._has_a_limit
        while waiting and (reply := waiting[0].reply):
            if reply.fault == NOT_AHEAD:
                return self._stop_looking_ahead()
            self._open_rows -= waiting.popleft().rows
        if self._wants_a_lane and not self._lane and unsent:
            self._find_a_lane()
        while unsent:
            batch = unsent[0]
            start, stop = batch.sent, len(batch.elements)
            if batch.rows and start < stop:
                if (
                    self._look_ahead < buffer.capacity
                    and (stop := self._send_up_to(batch)) == start
                ):
                    break
                rows = batch.rows
                if stop - start < len(batch.elements):
                    rows = rows.slice(start, stop)
                if self._has_a_limit and waiting and not self._fits(rows):
                    return None
                self._submit(batch, rows, stop)
            if batch.sent == len(batch.elements):
                unsent.popleft()
        self._at_the_limit = False
        return None

    def _fits(self, rows: Rows) -> bool:
        return self._open_rows + rows.count <= self._channel.info.room_for(rows)

    def _submit(self, batch: Batch, rows: Rows, stop: int) -> None:
        """Sends these rows, which are those of the batch's unsent places up to `stop`."""
        buffer, channel, start = self._buffer, self._channel, batch.sent
        direct = bool(buffer.readers) and (
            batch.first + start < buffer.handed_out() + buffer.batch_size
        )
        notifier = self if self._has_a_limit else buffer.readable
        formats = batch.formats[start:stop]
        submission = Submission(
            channel.next_id(),
            group=notifier,
            start=start,
            stop=stop,
            rows=rows.count,
            formats=formats,
            direct=direct,
        )
        batch.submissions, batch.sent = (*batch.submissions, submission), stop
        self._open.append(submission)
        self._open_rows += rows.count
        request = Request(
            submission.id,
            rows,
            priority=DIRECT if direct else STREAM,
            independent=not buffer.batched,
            batched=buffer.batched,
            ahead=not self._on_demand,
        )
        # A profile sees only the waits that go through the inbox.
        if channel.calls.waits or not (self._lane and self._lane.send(request, submission)):
            channel.post(request, submission)

    def _check_next_batch(self, reader_waited: bool) -> None:
        """Starts over if the next batch's results are stale, and promotes it if a reader waits."""
        buffer = self._buffer
        # While readers wait, go by the version that they accept and not by the newest. Otherwise a
        # series of updates could take their results away for ever.
        readers = buffer.readers.copy()
        newest = self._channel.known_version()
        oldest = max(readers.values()) if readers else newest - buffer.max_staleness
        next_index, late = buffer.handed_out(), []
        for batch in buffer.batches.copy():
            if batch.first >= next_index + buffer.batch_size:
                break
            for submission in batch.submissions:
                if submission.reply is None:
                    if not submission.direct:
                        late.append(submission)
                elif submission.reply.fault == NOT_AHEAD:
                    return None  # which `_send` deals with
                elif batch.first + submission.stop > next_index and submission.is_older_than(
                    oldest
                ):
                    self._limit_the_look_ahead(next_index)
                    return self._restart()
        if not reader_waited:
            return None
        for submission in late:
            submission.direct = True
            if not (self._lane and self._lane.promote(submission.id)):
                self._channel.post(Promote([submission.id]))
        return None

    def _restart(self) -> None:
        """Forgets every submission, so that all unread elements are sent again."""
        buffer = self._buffer
        buffer.current = NOTHING
        self._leave_the_lane(reuse=True)
        self._withdraw()
        for batch in reversed(buffer.batches.copy()):
            if batch.rows and batch.sent:
                buffer.unsent.appendleft(batch)  # `_send` passes over a second entry
                batch.submissions, batch.sent = (), len(batch.elements) - len(batch.unread)
        buffer.readable.notify()

    def _withdraw(self) -> None:
        """Cancels the submissions that have no reply."""
        while self._open:
            if self._open[-1].reply is None:
                self._channel.cancel(self._open[-1].id)
            self._open.pop()
        self._open_rows = 0

    def _discard(self) -> None:
        """Lets go of everything, once the stream or its engine has been closed."""
        buffer = self._buffer
        if buffer.handed_out() < buffer.added:
            buffer.fault = buffer.stopped  # so that an emptied stream does not pass for finished
        self._leave_the_lane(reuse=not (self._cut_short or self._channel.fault))
        self._withdraw()
        self.refill, buffer.current = None, NOTHING
        buffer.batches.clear()
        buffer.unsent.clear()

    # ---- For a model that keeps state

    def _stop_looking_ahead(self) -> None:
        """Changes to sending on demand, since the engine has refused a request that was ahead."""
        self._restart()
        self._wants_a_lane = self._at_the_limit = False
        # A result is now as new as the read that asked for it.
        self._on_demand, self._buffer.max_staleness = True, NO_LIMIT
        self._has_news = True

    def _send_on_demand(self, in_doubt: bool) -> None:
        """Sends the next element, if a reader asks for it and it has not been sent."""
        buffer, unsent = self._buffer, self._buffer.unsent
        while self._open and self._open[0].reply:
            self._open.popleft()
        if in_doubt and self._open:
            buffer.close(_UNREPEATABLE)
            return self._discard()
        if self.refill:
            self.refill()
        while unsent and unsent[0].sent == len(unsent[0].elements):
            unsent.popleft()
        is_asked, self._polled = self._polled or bool(buffer.readers), False
        batch = unsent[0] if is_asked and unsent else None
        if batch and batch.rows and batch.first + (place := batch.sent) == buffer.handed_out():
            rows = batch.rows if buffer.batched else batch.rows.slice(place, place + 1)
            self._submit(batch, rows, place + 1)
        return None

    # ---- How far to look ahead

    def _limit_the_look_ahead(self, next_index: int) -> None:
        """Computes less ahead once an update has made results stale, since more may follow."""
        (before, then), now = self._last_restart, perf_counter()
        self._last_restart = next_index, now
        if next_index > self._buffer.start or self._look_ahead < math.inf:
            self._look_ahead = 1 + _HEADROOM * (next_index - before)
        else:  # nobody has begun to read, and one update may be all there is
            self._look_ahead = self._buffer.capacity
        pause = max(_SHORTEST_PAUSE, _PAUSE * (now - then))
        self._channel.service.call_later(pause, self._look_ahead_in_full)

    def _look_ahead_in_full(self) -> None:
        self._look_ahead = math.inf
        self.top_up()

    def _send_up_to(self, batch: Batch) -> int:
        """Returns the place up to which to send now. It moves in large steps, for large passes."""
        next_index, size = self._buffer.handed_out(), len(batch.elements)
        ahead = max(self._look_ahead, _HEADROOM * (next_index - self._last_restart[0]))
        reach = int(next_index + ahead) - batch.first
        if reach >= size:
            return size
        return reach if reach - batch.sent >= ahead / 2 else batch.sent

    # ---- The lane

    def _find_a_lane(self) -> None:
        buffer = self._buffer
        slots = 1 + math.ceil(buffer.capacity / min(buffer.step, buffer.batch_size))
        # A stream that ends within its capacity would not make up for the cost of a new one.
        is_long = buffer.added > buffer.start + buffer.capacity
        self._lane = self._channel.open_lane(slots, may_make_one=is_long)
        if is_long and not self._lane:
            self._wants_a_lane = False

    def _leave_the_lane(self, reuse: bool) -> None:
        """Gives the lane back. One that still has requests is closed, which cancels them."""
        lane, self._lane = self._lane, None
        if lane:
            lane.close(reuse)
