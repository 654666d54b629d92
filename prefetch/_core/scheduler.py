"""Follows each request from its admission to its reply, as plain state under the core's lock.

`admit` turns a request into items in the queues, `plan` takes out a batch of them, and `finish` or
`fail` turns the batch into replies. `items.py` describes the records that it keeps meanwhile.

It guarantees that:
- An admitted request that is not cancelled gets exactly one reply. Hints get none.
- A request of at most `max_batch` rows gets them all from one version, unless they are independent.
- A keyed row is computed once, however many want it, and only while one does or it is hinted.
- A paused peer's waiting requests take no pass, and keep their order.
- Once a replica has handed back a batch with `Rules`, no later one of that kind breaks them.

The caller must finish or fail every planned batch before it calls `start_version`. That is what
keeps old results out of the cache, and away from later calls.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from prefetch._calls.patience import Patience, rounded_down
from prefetch._core.cache import Cache
from prefetch._core.items import (
    BatchItem,
    Flow,
    Grade,
    GradedFlow,
    Line,
    Peer,
    RequestKey,
    RequestProgress,
    RowMapping,
)
from prefetch._core.queues import ReadyQueues
from prefetch._core.sessions import SessionStep
from prefetch._data.errors import Fault
from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.messages import DIRECT, HINT, Part, Reply, Request, room_for
from prefetch._data.rows import Rows
from prefetch._data.rules import ALONE, FREE, IN_ORDER, NOT_AHEAD, NOT_IN_PARTS, Rules
from prefetch._data.stats import Stats
from prefetch._system.pool import Pool

Replies = defaultdict[Peer, list[Reply]]
_FIRST = range(1)
_COUNT = attrgetter("rows.count")
# What it takes to queue a request anew: itself, when it was sent, and its step if it is one.
_SetAside = tuple[Request, float, SessionStep | None]


class Scheduler:
    def __init__(
        self,
        max_batch: int,
        max_pending: int,
        cache: int,
        pool: Pool | None = None,
        pending_bytes: int = 0,
        padded: Callable[[Layout], Layout] | None = None,
    ) -> None:
        """`padded` gives one layout for all those that padding lets share a batch."""
        self.window = 1  # how many batches' worth of one large request may be queued or running
        self.cache = Cache(cache)  # replaced at each update, so it also says the version
        self.queues = ReadyQueues(max_batch, self._group_of if padded else None)
        # Whether the model keeps state, so that all calls run alone and in their order.
        self.in_order = False
        self._padded = padded
        self._rules: dict[bytes, Rules] = {}  # by the layout's kind, unless they are `FREE`
        self.replies: Replies = defaultdict(list)  # for the caller to take and deliver
        self.retries: deque[list[BatchItem]] = deque()  # the halves of failed batches
        self._max_batch = max_batch
        self._bounds = max_pending, pending_bytes
        self._pool = pool
        # The requests that have no reply yet, in the order in which they came.
        self._open: dict[RequestKey, BatchItem | RequestProgress] = {}
        # The item that computes each key, whether it waits or runs.
        self._computing: dict[bytes, BatchItem] = {}
        # Those of these keys that a hint has asked for. They are computed even if no request waits.
        self._hinted: set[bytes] = set()
        # The requests of the peers that are not reading their replies, by peer and id.
        self._paused: dict[Peer, dict[int, _SetAside]] = {}
        self._pending = 0  # the rows of the open requests
        self._rows = self._batches = 0
        self._requests = self._hits = self._joined = self._hints = self._hints_used = 0
        self.failed_passes = self._refused = 0

    def stats(self) -> Stats:
        unwanted = sum(len(item.unwanted_keys()) for item in set(self._computing.values()))
        paused = sum(x[0].rows.count for own in self._paused.values() for x in own.values())
        return Stats(
            requests=self._requests,
            rows=self._rows,
            hits=self._hits,
            joined=self._joined,
            hints=self._hints,
            hints_used=self._hints_used,
            pending=self._pending + paused + unwanted,
            batches=self._batches,
            cache_bytes=self.cache.size,
            version=self.cache.version,
            failed_passes=self.failed_passes,
            refused=self._refused,
        )

    # ---- What callers ask for

    def admit_all(self, requests: Sequence[tuple[Peer, Request, float]]) -> None:
        """Does what `admit` does for each, at less cost for those that just join a queue."""
        if self._rules or self._paused:
            for peer, request, sent in requests:
                self.admit(peer, request, sent)
            return
        items, count, most, open_requests = [], 0, self._max_batch, self._open
        graded, timeout = None, None  # the last request's flow and time-out, if it had one
        for peer, request, sent in requests:
            rows, request_key = request.rows, (peer, request.id)
            is_usual = rows.count <= most and request.priority != HINT and not request.keys
            if is_usual and not rows.layout.whole and request_key not in open_requests:
                divisible = request.independent and rows.count > 1
                flow: Flow = peer
                if request.timeout is not None:
                    if not graded or graded.peer is not peer or request.timeout != timeout:
                        graded = GradedFlow(peer, Grade(rounded_down(timeout := request.timeout)))
                    flow = graded
                open_requests[request_key] = item = BatchItem(
                    rows, request.priority, sent, flow, request, request_key, divisible
                )
                items.append(item)
                count += rows.count
            else:
                self.queues.add(items)
                items.clear()
                self.admit(peer, request, sent)
        self._requests += count
        self._pending += count
        self.queues.add(items)

    def admit(
        self, peer: Peer, request: Request, sent: float, session_step: SessionStep | None = None
    ) -> None:
        """Takes in a request. `sent` is the time at which its caller posted it."""
        rows, request_key = request.rows, (peer, request.id)
        rules = self._rules_for(rows.layout) if self._rules or rows.layout.whole else FREE
        if request.priority == HINT:
            if rules.shares_results:
                self._hint(request, sent)
        elif request_key not in self._open:
            # A peer that uses an id twice breaks the protocol, and its second request is ignored.
            self._requests += rows.count
            self._enter(request_key, request, sent, session_step, rules)

    def _enter(
        self,
        request_key: RequestKey,
        request: Request,
        sent: float,
        step: SessionStep | None,
        rules: Rules,
    ) -> None:
        """Queues a request under these rules, as one item if it can be and otherwise in parts."""
        rows, priority, alone, peer = request.rows, request.priority, False, request_key[0]
        if self._paused and peer in self._paused:
            self._paused[peer][request.id] = request, sent, step
            return
        if rules is not FREE:
            if refusal := self._refusal(request, rules):
                self.replies[peer].append(Reply(request.id, fault=refusal))
                return
            if request.keys and not rules.shares_results:
                request = replace(request, keys=None)
            alone = not rules.shares_batches
        self._pending += rows.count
        one_by_one = alone and rows.count > 1 and not step
        one_by_one = one_by_one and (request.independent or not rules.alone)
        passes = rows.count if one_by_one else 1 if alone else -(-rows.count // self._max_batch)
        flow: Flow = peer
        if rules.stateful:  # No call may overtake another.
            priority, flow = DIRECT, None
        elif passes > 1 or request.timeout is not None:
            size = max(0, passes - 1).bit_length()
            flow = GradedFlow(peer, Grade(rounded_down(request.timeout), size))
        if request.keys or passes > 1:
            self._open[request_key] = progress = RequestProgress(
                request_key, request, priority, sent, flow
            )
            progress.one_by_one = one_by_one
            if rows.count == 1 and (keys := request.keys) and self._is_new(keys[0]):
                # This is a tree search's usual request. `_advance` would do the same, but more
                # slowly.
                item = BatchItem(rows, priority, sent, flow, request, keys=keys)
                item.add(RowMapping(progress, 0, _FIRST))
                progress.fed, self._computing[keys[0]] = 1, item
                self.queues.add([item])
            else:
                self._advance(progress)
        else:
            divisible = request.independent and rows.count > 1
            self._open[request_key] = item = BatchItem(
                rows, priority, sent, flow, request, request_key, divisible
            )
            item.session_step, item.alone = step, alone
            self.queues.add([item])

    def count_hits(self, keys: list[bytes]) -> None:
        """Counts rows that callers have found for themselves, through `cache.peek`."""
        self._requests += len(keys)
        self._hits += len(keys)
        self._hints_used += self.cache.use(keys)

    def cancel(self, request_key: RequestKey, now: float = 0.0) -> None:
        """Forgets a request whose caller has given up, and learns how long that caller waited."""
        if record := self._open.get(request_key):
            if record.priority == DIRECT and not self.in_order:
                # A row that it shares with others waits in a flow that is not the request's own.
                items = record.items if isinstance(record, RequestProgress) else ()
                flows = [record.flow, *(item.flow for item in items)]
                self.queues.note_giving_up(flows, now - record.sent, now, self._batches)
            self._retire(request_key)
        elif request_key[0] in self._paused:
            self._paused[request_key[0]].pop(request_key[1], None)

    def cancel_all(self, peer: Peer) -> None:
        self._paused.pop(peer, None)
        for request_key in [request_key for request_key in self._open if request_key[0] is peer]:
            self._retire(request_key)

    def promote(self, request_key: RequestKey) -> None:
        """Gives a request the priority of a direct call, since somebody now waits for it."""
        record, (peer, number) = self._open.get(request_key), request_key
        if isinstance(record, BatchItem):
            self.queues.move(record, DIRECT, record.flow)
        elif record:
            record.priority = DIRECT
            for item in record.items:
                self.queues.move(item, DIRECT, item.flow)
        elif aside := self._paused.get(peer, {}).get(number):
            self._paused[peer][number] = replace(aside[0], priority=DIRECT), aside[1], aside[2]

    # ---- Overload

    def line_of(self, request_key: RequestKey) -> Line | None:
        """Returns the line in which the request's last rows wait, if they do."""
        return self.last_item_of(request_key).line if request_key in self._open else None

    def last_item_of(self, request_key: RequestKey) -> BatchItem:
        record = self._open[request_key]
        return record if isinstance(record, BatchItem) else next(reversed(record.items))

    def with_time_outs(self) -> list[tuple[RequestKey, Request, float]]:
        """Returns the open requests that have a time-out, and when each was sent."""
        records = self._open.items()
        return [(key, x.request, x.sent) for key, x in records if x.request and x.request.timeout]

    def passes_left(self, request_key: RequestKey) -> int:
        """Returns the fewest passes that a request still needs."""
        record = self._open[request_key]
        if isinstance(record, BatchItem):
            return 1
        rows = record.request.rows.count - record.done
        return rows if record.one_by_one else -(-rows // self._max_batch)

    def refuse(self, request_key: RequestKey, fault: Fault) -> None:
        request = self._open[request_key].request
        self._refused += request.rows.count if request else 0
        self._end(request_key, Reply(request_key[1], fault=fault))

    def count_refused(self, rows: int) -> None:
        """Counts rows whose time ran out in their own process, while they waited for room."""
        self._requests += rows
        self._refused += rows

    def pause(self, peer: Peer) -> None:
        """Sets aside the peer's requests, but for those that have begun, until `resume`."""
        aside = self._paused.setdefault(peer, {})
        for request_key, record in list(self._open.items()):
            if request_key[0] is peer and (request := record.request):
                items = record.items if isinstance(record, RequestProgress) else [record]
                has_begun = isinstance(record, RequestProgress) and record.has_run
                if not has_begun and all(item.line for item in items):
                    step = record.session_step if isinstance(record, BatchItem) else None
                    self._retire(request_key)
                    aside[request.id] = (
                        replace(request, priority=record.priority),
                        record.sent,
                        step,
                    )

    def resume(self, peer: Peer) -> None:
        for number, (request, sent, step) in self._paused.pop(peer, {}).items():
            self._enter((peer, number), request, sent, step, self._rules_for(request.rows.layout))

    # ---- Batches

    def start_version(self, version: int) -> object:
        """Starts an empty cache. Returns the old one, for the caller to free outside its lock."""
        old, self.cache = self.cache, Cache(self.cache.capacity, version)
        return old

    def plan(self, now: float = 0.0) -> list[BatchItem]:
        """Returns the next batch, whose items share a layout. It is empty if nothing waits."""
        while self.retries:
            if batch := [item for item in self.retries.popleft() if self._keep(item)]:
                return batch
        return self.queues.take(self._divide, now)

    def finish(self, batch: list[BatchItem], output: Rows, each: list[Rows] | None = None) -> None:
        """Shares out a batch's results among its requests and the cache.

        Args:
            output: A result for each row of the batch, in order; or the whole output of a lone
                item, which may have any number of rows.
            each: Every item's own results, where those are not just its share of `output`.
        """
        results = each or [output]
        if len(results) < len(batch):
            try:
                results = output.split([0, *itertools.accumulate(map(_COUNT, batch))])
            except MemoryError:
                return self.fail(batch, Fault.too_large("result"))
        version, replies = self.cache.version, self.replies
        for item, rows in zip(batch, results):  # noqa: B905 (a keyword doubles the cost)
            if request_key := item.request_key:
                del self._open[request_key]
                self._pending -= item.rows.count
                replies[request_key[0]].append(Reply(request_key[1], rows, version))
            else:
                self._finish_mappings(item, rows)
        self._rows += batch[0].rows.count if len(batch) == 1 else output.count
        self._batches += 1
        if self.in_order:
            for own in replies.values():
                own[:] = [replace(reply, in_order=True) for reply in own]

    def fail(self, batch: list[BatchItem], fault: Fault) -> None:
        """Retries a failed batch in halves, until the sample at fault fails alone."""
        batch = [single for item in batch for single in self._singles(item)]
        if len(batch) == 1:
            self.abort(batch, fault)
        else:
            middle = len(batch) // 2
            self.retries.extendleft([batch[middle:], batch[:middle]])

    def abort(self, batch: list[BatchItem], fault: Fault) -> None:
        """Gives the fault to a batch's requests. Of independent rows, only those in it fail."""
        for item in batch:
            if item.request_key:
                self._end(item.request_key, Reply(item.request_key[1], fault=fault))
            for mapping in self._release(item):
                progress = mapping.progress
                if progress.open and progress.request.independent and not fault.ends_handle:
                    progress.parts += [Part(place, None, fault=fault) for place in mapping.places]
                    progress.done += len(mapping.places)
                    self._advance(progress)
                elif progress.open:
                    self._end(progress.request_key, Reply(progress.request.id, fault=fault))

    def abort_waiting(self, fault: Fault) -> None:
        for peer in list(self._paused):
            self.resume(peer)
        while batch := self.plan():
            self.abort(batch, fault)

    # ---- Rules

    def replan(self, batch: list[BatchItem], rules: Rules, lasting: bool) -> None:
        """Queues anew, under these rules, the requests of a batch that a replica has handed back.

        New rules that are `lasting` also apply to the waiting requests of the same kind, and empty
        the cache, whose results may have been computed in a way that they forbid.
        """
        kind = batch[0].rows.layout.kind
        again = {item.request_key for item in batch}
        again |= {progress.request_key for item in batch for progress in item.mappings or ()}
        if lasting and (rules.stateful or self._rules.get(kind) != rules):
            clear_if_full(self._rules)
            self._rules[kind], self.in_order = rules, self.in_order or rules.stateful
            if self.in_order:  # The newest must not go first, though callers have been giving up.
                self.queues.patience = Patience()
            self.start_version(self.cache.version)
            waiting = {item for retry in self.retries for item in retry}
            for request_key, record in self._open.items():
                is_running = (
                    isinstance(record, BatchItem) and not record.line and record not in waiting
                )
                layout = record.request.rows.layout if record.request else None
                if not is_running and layout and (rules.stateful or layout.kind == kind):
                    again.add(request_key)
        records = [
            (request_key, record)
            for request_key, record in self._open.items()
            if request_key in again
        ]
        order = list(self._open)
        for request_key, _ in records:
            self._retire(request_key)
        for item in batch:
            self._release(item)
        for request_key, record in records:
            if request := record.request:
                step = record.session_step if isinstance(record, BatchItem) else None
                request = replace(request, priority=record.priority)
                own = self._rules_for(request.rows.layout) if lasting else rules
                self._enter(request_key, request, record.sent, step, own)
        # A call that another replica has yet to hand back keeps its place among these.
        self._open = {
            request_key: self._open[request_key]
            for request_key in order
            if request_key in self._open
        }

    def _rules_for(self, layout: Layout) -> Rules:
        if self.in_order:
            return IN_ORDER
        return ALONE if layout.whole else self._rules.get(layout.kind, FREE)

    def _refusal(self, request: Request, rules: Rules) -> Fault | None:
        """Returns a fault if the request can't be served under the rules in the way it was sent."""
        if rules.stateful and request.ahead:
            return NOT_AHEAD
        is_known = self._rules_for(request.rows.layout).alone
        return NOT_IN_PARTS if request.first and is_known else None

    def _group_of(self, layout: Layout) -> Layout:
        """Returns the layout under which such rows queue. Those that padding can join share one."""
        if self._padded is None or (self._rules and self._rules_for(layout).unpadded):
            return layout
        return self._padded(layout)

    # ---- Items

    def _queue(self, item: BatchItem) -> BatchItem:
        if item.keys:
            self._computing.update(dict.fromkeys(item.keys, item))
        self.queues.add([item])
        return item

    def _divide(self, item: BatchItem, bounds: Sequence[int]) -> list[BatchItem]:
        """Cuts an item at the bounds, and returns the new items without queueing them."""
        # It was a whole request, whose rows will now have to be put together again.
        if item.request_key and item.request:
            count = item.rows.count
            progress = RequestProgress(
                item.request_key, item.request, item.priority, item.sent, item.flow, fed=count
            )
            self._open[item.request_key], item.request_key = progress, None
            item.add(RowMapping(progress, 0, range(count)))
        items = item.divided(bounds)
        for each in items:
            self._computing.update(dict.fromkeys(each.keys or (), each))
        return items

    def _singles(self, item: BatchItem) -> list[BatchItem]:
        """Returns an item for each row, if this one can be divided. They are queued if it was."""
        if not item.divisible or item.rows.count < 2:
            return [item]
        waited = self.queues.remove(item)
        singles = self._divide(item, range(item.rows.count + 1))
        if waited:
            self.queues.add(singles)
        return singles

    def _keep(self, item: BatchItem) -> bool:
        """Returns whether anybody still wants an item that is not running, and drops it if not."""
        if item.request_key or item.mappings or not self._hinted.isdisjoint(item.keys or ()):
            return True
        self.queues.remove(item)
        self._release(item)
        return False

    def _release(self, item: BatchItem) -> list[RowMapping]:
        """Forgets an item that has ended, and returns the mappings that it had."""
        if keys := item.keys:
            for key in keys:
                del self._computing[key]
            if self._hinted:
                self._hinted.difference_update(keys)
        return item.take_mappings()

    def _finish_mappings(self, item: BatchItem, rows: Rows) -> None:
        """Caches an item's results, and gives each request that wants some of them its share."""
        version = self.cache.version
        if item.keys:
            unasked = self._hinted.intersection(item.unwanted_keys()) if self._hinted else ()
            self.cache.put(item.keys, rows, unasked)
        for mapping in self._release(item):
            progress, places = mapping.progress, mapping.places
            if not progress.open:
                continue
            if len(places) == rows.count == progress.request.rows.count:
                self._end(progress.request_key, Reply(progress.request.id, rows, version))
                continue
            if len(places) == rows.count and places[-1] - places[0] == rows.count - 1:
                progress.parts.append(Part(places[0], rows, version))
            else:
                singles = rows.split(range(mapping.start, mapping.start + len(places) + 1))
                progress.parts += map(Part, places, singles, itertools.repeat(version))
            progress.done += len(places)
            progress.has_run = progress.flow == item.flow
            self._advance(progress)

    # ---- Keyed rows

    def _is_new(self, key: bytes) -> bool:
        return key not in self.cache.entries and key not in self._computing

    def _hint(self, request: Request, sent: float) -> None:
        """Queues the rows that are neither cached nor being computed, as far as there is room."""
        self._hints += request.rows.count
        most = room_for(request.rows, *self._bounds)
        room = most - len(self._computing) if self._pending < most else 0
        new: dict[bytes, int] = {}
        for place, key in enumerate(request.keys or ()):
            if key in self._computing:
                self._hinted.add(key)
            elif len(new) < room and key not in self.cache.entries:
                new.setdefault(key, place)
        self._hinted.update(new)
        keys, places, size = list(new), list(new.values()), self._max_batch
        for first in range(0, len(new), size):
            rows = request.rows.chosen(places[first : first + size])
            self._queue(
                BatchItem(rows, HINT, sent, None, keys=keys[first : first + size], divisible=True)
            )

    def _feed_keyed(self, progress: RequestProgress, places: range, keys: list[bytes]) -> None:
        """Queues those of a request's rows whose keys are new, and shares the others' results."""
        entries, computing, rows = self.cache.entries, self._computing, progress.request.rows
        new: dict[bytes, int] = {}
        for place, key in enumerate(keys, places.start):
            if key not in entries and key not in computing and key not in new:
                new[key] = place
        if new:
            mapping = RowMapping(progress, 0, list(new.values()))
            item = BatchItem(
                rows.chosen(mapping.places), progress.priority, progress.sent, progress.flow
            )
            item.keys, item.divisible, item.request = list(new), True, progress.request
            self._queue(item).add(mapping)
        if len(new) < len(keys):
            for place, key in zip(places, keys, strict=True):
                if new.get(key) != place:
                    self._share(progress, place, key)

    def _share(self, progress: RequestProgress, place: int, key: bytes) -> None:
        """Gives a request a cached row, or has it wait for the item that computes the row."""
        if entry := self.cache.entries.get(key):
            self._hits += 1
            self._hints_used += self.cache.use([key])
            progress.parts.append(Part(place, entry.row(), self.cache.version))
            progress.done += 1
            return
        self._joined += 1
        item = self._computing[key]
        # A row that several flows want belongs to none, or one would wait behind another's flood.
        is_foreign = item.flow != progress.flow and item.flow is not None
        is_foreign = is_foreign and progress.priority == item.priority
        if item.line and (progress.priority < item.priority or is_foreign):
            self._singles(item)  # so that only this row jumps the queue
            item = self._computing[key]
            self.queues.move(item, progress.priority, None if is_foreign else progress.flow)
        item.add(RowMapping(progress, (item.keys or []).index(key), [place]))

    # ---- Requests whose rows are computed apart

    def _advance(self, progress: RequestProgress) -> None:
        """Queues more of a request's rows, or replies if all of them are done.

        Only `window` batches' worth are queued at a time, which keeps a huge request cheap. Later
        ones go to the front of their line, so that a flow's large requests run one after another.
        Side by side, they would all hold their partial results at once.
        """
        request = progress.request
        size = 1 if progress.one_by_one else self._max_batch
        rows, ahead = request.rows, (self.window - 1) * size
        # No later call may come between its rows if the model keeps state. And a deadline is judged
        # by the rows that are in line.
        if self.in_order or request.timeout is not None:
            ahead = rows.count
        while progress.fed < rows.count and progress.fed - progress.done <= ahead:
            places = range(progress.fed, min(progress.fed + size, rows.count))
            progress.fed = places.stop
            if request.keys:
                self._feed_keyed(progress, places, request.keys[places.start : places.stop])
            else:
                item = BatchItem(
                    rows.slice(places.start, places.stop),
                    progress.priority,
                    progress.sent,
                    progress.flow,
                )
                item.divisible, item.request = request.independent, request
                item.alone = progress.one_by_one
                self._queue(item).add(RowMapping(progress, 0, places))
        if progress.has_run and ahead < rows.count:
            for item in reversed(progress.items):
                if item.line and item.flow == progress.flow:
                    item.line.items.move_to_end(item, last=False)
        if progress.done == rows.count:
            self._conclude(progress)

    def _conclude(self, progress: RequestProgress) -> None:
        """Replies to a request whose rows are all done."""
        request_key, request, parts = progress.request_key, progress.request, progress.parts
        if len(parts) == 1:
            self._end(
                request_key, Reply(request.id, parts[0].rows, parts[0].version, parts[0].fault)
            )
        elif request.rows.count > self._max_batch or not request.mixes_versions(parts):
            self._end(request_key, Reply.assembled(request, parts, self._pool))
        else:
            # An update came between its rows, which must have one version. It is computed again as
            # a single item, which no update can split.
            progress.open = False
            item = BatchItem(
                request.rows, progress.priority, progress.sent, progress.flow, request, request_key
            )
            self._open[request_key] = self._queue(item)

    # ---- The end of a request

    def _end(self, request_key: RequestKey, reply: Reply) -> None:
        self._retire(request_key)
        self.replies[request_key[0]].append(reply)

    def _retire(self, request_key: RequestKey) -> None:
        """Forgets a request, and drops those of its waiting rows that nobody else wants."""
        record = self._open.pop(request_key)
        if isinstance(record, BatchItem):
            self._pending -= record.rows.count
            record.request_key = None
            self.queues.remove(record)
            return
        self._pending -= record.request.rows.count
        record.open = False
        items, record.items = record.items, {}
        for item in items:
            if item.mappings:
                item.mappings.pop(record, None)
            if not item.line or not self._keep(item):
                continue
            # Split the item to drop its unwanted rows. If many requests wait for it, don't search
            # for such rows first, since each request that left would go through all the others.
            if len(item.mappings or ()) > item.rows.count or item.unwanted_keys():
                for single in self._singles(item):
                    if self._keep(single) and not single.mappings:
                        self.queues.move(single, HINT, None)
