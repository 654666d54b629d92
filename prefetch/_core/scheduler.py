"""Every decision about requests, as plain state changes: no thread, no torch, no clock.

Guarantees:
- An admitted request that is not cancelled gets exactly one reply. Hints get none.
- A request of at most `max_batch` rows gets them all from one version, unless they are independent.
- A keyed row is computed once, however many want it, and only while one does or it is hinted.
- Once a replica has handed back a batch with `Rules`, no later one of that kind breaks them.

The caller must finish or fail every planned batch before it calls `start_version`. That is what
keeps old results out of the cache, and away from later calls.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from prefetch._core.cache import Cache
from prefetch._core.holdings import SessionStep
from prefetch._core.pieces import NOT_QUEUED, Asker, Assembly, Claim, Peer, Piece
from prefetch._core.queues import ReadyQueues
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
        self.in_order = False  # the model keeps state
        self._padded = padded
        self._rules: dict[bytes, Rules] = {}  # by the layout's kind, unless they are `FREE`
        self.replies: Replies = defaultdict(list)  # for the caller to take and deliver
        self.retries: deque[list[Piece]] = deque()  # the halves of failed batches
        self._max_batch = max_batch
        self._bounds = max_pending, pending_bytes
        self._pool = pool
        self._open: dict[Asker, Piece | Assembly] = {}
        self._computing: dict[bytes, Piece] = {}  # by key, waiting or running
        self._hinted: set[bytes] = set()  # among those
        self._pending = self._rows = self._batches = 0
        self._requests = self._hits = self._joined = self._hints = self._hints_used = 0
        self.failed_passes = 0

    def stats(self) -> Stats:
        unclaimed = sum(len(piece.unclaimed_keys()) for piece in set(self._computing.values()))
        return Stats(
            requests=self._requests,
            rows=self._rows,
            hits=self._hits,
            joined=self._joined,
            hints=self._hints,
            hints_used=self._hints_used,
            pending=self._pending + unclaimed,
            batches=self._batches,
            cache_bytes=self.cache.size,
            version=self.cache.version,
            failed_passes=self.failed_passes,
        )

    # ---- What callers ask for

    def admit_all(self, requests: Sequence[tuple[Peer, Request, float]]) -> None:
        """Does what `admit` does for each, at less cost for those that just join a queue."""
        if self._rules:
            deque(itertools.starmap(self.admit, requests), maxlen=0)
            return
        pieces, count, most, notes = [], 0, self._max_batch, self._open
        for peer, request, sent in requests:
            rows, asker = request.rows, (peer, request.id)
            is_usual = rows.count <= most and request.priority != HINT and not request.keys
            if is_usual and not rows.layout.whole and asker not in notes:
                divisible = request.independent and rows.count > 1
                notes[asker] = piece = Piece(
                    rows, request.priority, sent, request, asker, divisible
                )
                pieces.append(piece)
                count += rows.count
            else:
                self.queues.add(pieces)
                pieces.clear()
                self.admit(peer, request, sent)
        self._requests += count
        self._pending += count
        self.queues.add(pieces)

    def admit(
        self, peer: Peer, request: Request, sent: float, session_step: SessionStep | None = None
    ) -> None:
        """`sent` is when its caller posted it."""
        rows, asker = request.rows, (peer, request.id)
        rules = self._rules_for(rows.layout) if self._rules or rows.layout.whole else FREE
        if request.priority == HINT:
            if rules.shares_results:
                self._hint(request, sent)
        elif asker not in self._open:  # Otherwise the peer broke the protocol, and waits in vain.
            self._requests += rows.count
            self._enter(asker, request, sent, session_step, rules)

    def _enter(
        self, asker: Asker, request: Request, sent: float, step: SessionStep | None, rules: Rules
    ) -> None:
        rows, priority, alone = request.rows, request.priority, False
        if rules is not FREE:
            if refusal := self._refusal(request, rules):
                self.replies[asker[0]].append(Reply(asker[1], fault=refusal))
                return
            if request.keys and not rules.shares_results:
                request = replace(request, keys=None)
            priority = DIRECT if rules.stateful else priority  # so that none overtakes another
            alone = not rules.shares_batches
        self._pending += rows.count
        one_by_one = alone and rows.count > 1 and not step
        one_by_one = one_by_one and (request.independent or not rules.alone)
        if request.keys or one_by_one or (rows.count > self._max_batch and not alone):
            self._open[asker] = assembly = Assembly(asker, request, priority, sent)
            assembly.one_by_one = one_by_one
            if rows.count == 1 and (keys := request.keys) and self._is_new(keys[0]):
                # What `_advance` would do, for a search's usual request.
                piece = Piece(rows, priority, sent, request, keys=keys)
                piece.add(Claim(assembly, 0, _FIRST))
                assembly.fed, self._computing[keys[0]] = 1, piece
                self.queues.add([piece])
            else:
                self._advance(assembly)
        else:
            divisible = request.independent and rows.count > 1
            self._open[asker] = piece = Piece(rows, priority, sent, request, asker, divisible)
            piece.session_step, piece.alone = step, alone
            self.queues.add([piece])

    def count_hits(self, keys: list[bytes]) -> None:
        """For rows that a caller found through `cache.peek`."""
        self._requests += len(keys)
        self._hits += len(keys)
        self._hints_used += self.cache.use(keys)

    def cancel(self, asker: Asker) -> None:
        if asker in self._open:
            self._retire(asker)

    def cancel_all(self, peer: Peer) -> None:
        for asker in [asker for asker in self._open if asker[0] is peer]:
            self._retire(asker)

    def promote(self, asker: Asker) -> None:
        note = self._open.get(asker)
        if isinstance(note, Piece):
            self.queues.move(note, DIRECT)
        elif note:
            note.priority = DIRECT
            for piece in note.pieces:
                self.queues.move(piece, DIRECT)

    def start_version(self, version: int) -> object:
        """Returns the old cache, for the caller to free outside its lock."""
        old, self.cache = self.cache, Cache(self.cache.capacity, version)
        return old

    # ---- Batches

    def plan(self) -> list[Piece]:
        """The next batch, all of one layout; empty if nothing waits."""
        while self.retries:
            if batch := [piece for piece in self.retries.popleft() if self._keep(piece)]:
                return batch
        return self.queues.take(self._divide)

    def finish(self, batch: list[Piece], output: Rows, each: list[Rows] | None = None) -> None:
        """`output` has a result for each row of the batch, in order, or is one piece's whole.

        `each` has the pieces' own results, where those are not just their share of it.
        """
        results = each or [output]
        if len(results) < len(batch):
            try:
                results = output.split([0, *itertools.accumulate(map(_COUNT, batch))])
            except MemoryError:
                return self.fail(batch, Fault.too_large("result"))
        version, replies = self.cache.version, self.replies
        for piece, rows in zip(batch, results):  # noqa: B905 (a keyword doubles the cost)
            if asker := piece.asker:
                del self._open[asker]
                self._pending -= piece.rows.count
                replies[asker[0]].append(Reply(asker[1], rows, version))
            else:
                self._finish_claims(piece, rows)
        self._rows += batch[0].rows.count if len(batch) == 1 else output.count
        self._batches += 1

    def fail(self, batch: list[Piece], fault: Fault) -> None:
        """The model failed. Halve the batch until the sample at fault is alone."""
        batch = [single for piece in batch for single in self._singles(piece)]
        if len(batch) == 1:
            self.abort(batch, fault)
        else:
            middle = len(batch) // 2
            self.retries.extendleft([batch[middle:], batch[:middle]])

    def abort(self, batch: list[Piece], fault: Fault) -> None:
        for piece in batch:
            if piece.asker:
                self._end(piece.asker, Reply(piece.asker[1], fault=fault))
            for claim in self._release(piece):
                assembly = claim.assembly
                if assembly.open and assembly.request.independent and not fault.ends_handle:
                    assembly.parts += [Part(place, None, fault=fault) for place in claim.places]
                    assembly.done += len(claim.places)
                    self._advance(assembly)
                elif assembly.open:
                    self._end(assembly.asker, Reply(assembly.request.id, fault=fault))

    def abort_waiting(self, fault: Fault) -> None:
        while batch := self.plan():
            self.abort(batch, fault)

    # ---- Rules

    def replan(self, batch: list[Piece], rules: Rules, lasting: bool) -> None:
        """A replica has handed the batch back. Its calls begin again, under these rules."""
        kind = batch[0].rows.layout.kind
        again = {piece.asker for piece in batch}
        again |= {assembly.asker for piece in batch for assembly in piece.claims or ()}
        if lasting and (rules.stateful or self._rules.get(kind) != rules):
            clear_if_full(self._rules)
            self._rules[kind], self.in_order = rules, self.in_order or rules.stateful
            self.start_version(self.cache.version)
            waiting = {piece for retry in self.retries for piece in retry}
            for asker, note in self._open.items():
                runs = isinstance(note, Piece) and note.queue == NOT_QUEUED and note not in waiting
                layout = note.request.rows.layout if note.request else None
                if not runs and layout and (rules.stateful or layout.kind == kind):
                    again.add(asker)
        notes = [(asker, note) for asker, note in self._open.items() if asker in again]
        order = list(self._open)
        for asker, _ in notes:
            self._retire(asker)
        for piece in batch:
            self._release(piece)
        for asker, note in notes:
            if request := note.request:
                step = note.session_step if isinstance(note, Piece) else None
                request = replace(request, priority=note.priority)
                own = self._rules_for(request.rows.layout) if lasting else rules
                self._enter(asker, request, note.sent, step, own)
        # A call that another replica has yet to hand back keeps its place among these.
        self._open = {asker: self._open[asker] for asker in order if asker in self._open}

    def _rules_for(self, layout: Layout) -> Rules:
        if self.in_order:
            return IN_ORDER
        return ALONE if layout.whole else self._rules.get(layout.kind, FREE)

    def _refusal(self, request: Request, rules: Rules) -> Fault | None:
        if rules.stateful and request.ahead:
            return NOT_AHEAD
        is_known = self._rules_for(request.rows.layout).alone
        return NOT_IN_PARTS if request.first and is_known else None

    def _group_of(self, layout: Layout) -> Layout:
        if self._padded is None or (self._rules and self._rules_for(layout).unpadded):
            return layout
        return self._padded(layout)

    # ---- Pieces

    def _queue(self, piece: Piece) -> Piece:
        if piece.keys:
            self._computing.update(dict.fromkeys(piece.keys, piece))
        self.queues.add([piece])
        return piece

    def _divide(self, piece: Piece, bounds: Sequence[int]) -> list[Piece]:
        if piece.asker and piece.request:  # its rows must now be put together again
            count = piece.rows.count
            assembly = Assembly(piece.asker, piece.request, piece.priority, piece.sent, fed=count)
            self._open[piece.asker], piece.asker = assembly, None
            piece.add(Claim(assembly, 0, range(count)))
        pieces = piece.divided(bounds)
        for each in pieces:
            self._computing.update(dict.fromkeys(each.keys or (), each))
        return pieces

    def _singles(self, piece: Piece) -> list[Piece]:
        """One piece for each row, if it can be divided. They wait if it did."""
        if not piece.divisible or piece.rows.count < 2:
            return [piece]
        waited = self.queues.remove(piece)
        singles = self._divide(piece, range(piece.rows.count + 1))
        if waited:
            self.queues.add(singles)
        return singles

    def _keep(self, piece: Piece) -> bool:
        """Whether anybody still wants a piece that is not running. If not, it is gone."""
        if piece.asker or piece.claims or not self._hinted.isdisjoint(piece.keys or ()):
            return True
        self.queues.remove(piece)
        self._release(piece)
        return False

    def _release(self, piece: Piece) -> list[Claim]:
        """The piece is over. Returns the claims that it had."""
        if keys := piece.keys:
            for key in keys:
                del self._computing[key]
            if self._hinted:
                self._hinted.difference_update(keys)
        return piece.take_claims()

    def _finish_claims(self, piece: Piece, rows: Rows) -> None:
        version = self.cache.version
        if piece.keys:
            unasked = self._hinted.intersection(piece.unclaimed_keys()) if self._hinted else ()
            self.cache.put(piece.keys, rows, unasked)
        for claim in self._release(piece):
            assembly, places = claim.assembly, claim.places
            if not assembly.open:
                continue
            if len(places) == rows.count == assembly.request.rows.count:
                self._end(assembly.asker, Reply(assembly.request.id, rows, version))
                continue
            if len(places) == rows.count and places[-1] - places[0] == rows.count - 1:
                assembly.parts.append(Part(places[0], rows, version))
            else:
                singles = rows.split(range(claim.start, claim.start + len(places) + 1))
                assembly.parts += map(Part, places, singles, itertools.repeat(version))
            assembly.done += len(places)
            self._advance(assembly)

    # ---- Keyed rows

    def _is_new(self, key: bytes) -> bool:
        return key not in self.cache.entries and key not in self._computing

    def _hint(self, request: Request, sent: float) -> None:
        self._hints += request.rows.count
        most = room_for(request.rows.layout, *self._bounds)
        room = most - len(self._computing) if self._pending < most else 0
        new: dict[bytes, int] = {}
        for place, key in enumerate(request.keys or ()):
            if key in self._computing:
                self._hinted.add(key)
            elif len(new) < room and key not in self.cache.entries:
                new.setdefault(key, place)
        self._hinted.update(new)
        keys, places, step = list(new), list(new.values()), self._max_batch
        for first in range(0, len(new), step):
            rows = request.rows.chosen(places[first : first + step])
            self._queue(Piece(rows, HINT, sent, keys=keys[first : first + step], divisible=True))

    def _feed_keyed(self, assembly: Assembly, places: range, keys: list[bytes]) -> None:
        entries, computing, rows = self.cache.entries, self._computing, assembly.request.rows
        new: dict[bytes, int] = {}
        for place, key in enumerate(keys, places.start):
            if key not in entries and key not in computing and key not in new:
                new[key] = place
        if new:
            claim = Claim(assembly, 0, list(new.values()))
            piece = Piece(rows.chosen(claim.places), assembly.priority, assembly.sent)
            piece.keys, piece.divisible, piece.request = list(new), True, assembly.request
            self._queue(piece).add(claim)
        if len(new) < len(keys):
            for place, key in zip(places, keys, strict=True):
                if new.get(key) != place:
                    self._share(assembly, place, key)

    def _share(self, assembly: Assembly, place: int, key: bytes) -> None:
        """For a row that is in the cache, or on its way there."""
        if entry := self.cache.entries.get(key):
            self._hits += 1
            self._hints_used += self.cache.use([key])
            assembly.parts.append(Part(place, entry.row(), self.cache.version))
            assembly.done += 1
            return
        self._joined += 1
        piece = self._computing[key]
        if assembly.priority < piece.priority and piece.queue != NOT_QUEUED:
            self._singles(piece)  # so that only this row jumps the queue
            piece = self._computing[key]
            self.queues.move(piece, assembly.priority)
        piece.add(Claim(assembly, (piece.keys or []).index(key), [place]))

    # ---- Assemblies

    def _advance(self, assembly: Assembly) -> None:
        """Queue a batch's worth at a time, so that others get turns; reply once it is whole."""
        request, step = assembly.request, 1 if assembly.one_by_one else self._max_batch
        rows, ahead = request.rows, (self.window - 1) * step
        if self.in_order:  # a later call must not come between its rows
            ahead = rows.count
        while assembly.fed < rows.count and assembly.fed - assembly.done <= ahead:
            places = range(assembly.fed, min(assembly.fed + step, rows.count))
            assembly.fed = places.stop
            if request.keys:
                self._feed_keyed(assembly, places, request.keys[places.start : places.stop])
            else:
                piece = Piece(
                    rows.slice(places.start, places.stop), assembly.priority, assembly.sent
                )
                piece.divisible, piece.request = request.independent, request
                piece.alone = assembly.one_by_one
                self._queue(piece).add(Claim(assembly, 0, places))
        if assembly.done == rows.count:
            self._conclude(assembly)

    def _conclude(self, assembly: Assembly) -> None:
        asker, request, parts = assembly.asker, assembly.request, assembly.parts
        if len(parts) == 1:
            self._end(asker, Reply(request.id, parts[0].rows, parts[0].version, parts[0].fault))
        elif request.rows.count > self._max_batch or not request.mixes_versions(parts):
            self._end(asker, Reply.assembled(request, parts, self._pool))
        else:  # an update came between its rows; as one piece, that can't happen again
            assembly.open = False
            piece = Piece(request.rows, assembly.priority, assembly.sent, request, asker)
            self._open[asker] = self._queue(piece)

    # ---- Endings

    def _end(self, asker: Asker, reply: Reply) -> None:
        self._retire(asker)
        self.replies[asker[0]].append(reply)

    def _retire(self, asker: Asker) -> None:
        note = self._open.pop(asker)
        if isinstance(note, Piece):
            self._pending -= note.rows.count
            note.asker = None
            self.queues.remove(note)
            return
        self._pending -= note.request.rows.count
        note.open = False
        pieces, note.pieces = note.pieces, {}
        for piece in pieces:
            if piece.claims:
                piece.claims.pop(note, None)
            if piece.queue == NOT_QUEUED or not self._keep(piece):
                continue
            # One that many wait for is split without a look, or each who left would look at all.
            if len(piece.claims or ()) > piece.rows.count or piece.unclaimed_keys():
                for single in self._singles(piece):
                    if self._keep(single) and not single.claims:
                        self.queues.move(single, HINT)
