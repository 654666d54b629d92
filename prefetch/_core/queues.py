"""Chooses what goes into the next batch, among the items that `items.py` describes.

Priorities come first. Within one, flows take turns, and share a batch's rows evenly. Within a flow,
the oldest item goes first, unless its callers are giving up. This is plain state under the core's
lock. The time is passed in, and never read.
"""

import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter

from prefetch._calls.patience import Patience
from prefetch._core.items import BatchItem, Flow, Grade, GradedFlow, Line
from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.messages import DIRECT

_ROWS, _GRADE = attrgetter("rows"), attrgetter("grade")
_TURNS_KEPT = 4
_FRESH = 0.25  # of a caller's patience; a call that has waited less has time for its pass
_USUAL = Grade()

Divide = Callable[[BatchItem, Sequence[int]], list[BatchItem]]


class ReadyQueues:
    """The waiting items. Flows take turns in the order of their dict, and so do a flow's lines."""

    def __init__(self, max_batch: int, group: Callable[[Layout], Layout] | None = None) -> None:
        """`group` gives one layout for all those that may share a batch."""
        self.group = group
        self.rows = 0
        self.item_count = 0
        self.patience = Patience()
        # The hashes of the flows whose callers are giving up. Other flows keep their order.
        self._impatient: set[int] = set()
        self.refuses_until = -math.inf  # Until this time, it counts as refusing calls.
        # The last batch's layout, whether it ran alone, and its rows.
        self.last_taken: tuple[Layout, bool, int] | None = None
        self._led_at: dict[Grade, float] = {}  # when `arrange` last put such a flow first
        self._max_batch = max_batch
        self._flows: list[dict[Flow, dict[Hashable, Line]]] = [{}, {}, {}]  # by priority

    def add(self, items: list[BatchItem]) -> None:
        group, by_priority, count = self.group, self._flows, 0
        for item in items:
            rows, flows = item.rows, by_priority[item.priority]
            form: Hashable = None if item.alone else group(rows.layout) if group else rows.layout
            if form and item.session_step:
                form = form, item.session_step.before.shapes
            if (lines := flows.get(item.flow)) is None:
                lines = flows[item.flow] = {}
            if (line := lines.get(form)) is None:
                grade = item.flow.grade if type(item.flow) is GradedFlow else _USUAL
                line = lines[form] = Line(item.flow, form, OrderedDict(), grade)
            item.line, line.items[item] = line, None
            line.rows += rows.count
            count += rows.count
        self.rows += count
        self.item_count += len(items)

    def remove(self, item: BatchItem) -> bool:
        """Takes the item out of its line, and returns whether it was in one."""
        if (line := item.line) is None:
            return False
        item.line = None
        del line.items[item]
        line.rows -= item.rows.count
        self.rows -= item.rows.count
        self.item_count -= 1
        if not line.items:
            flows = self._flows[item.priority]
            del flows[line.flow][line.form]
            if not flows[line.flow]:
                del flows[line.flow]
        return True

    def move(self, item: BatchItem, priority: int, flow: Flow) -> None:
        """Gives the item another priority or flow. If it waits, it goes to the back there."""
        if (item.priority, item.flow) != (priority, flow):
            waited = self.remove(item)
            item.priority, item.flow = priority, flow
            if waited:
                self.add([item])

    def rows_like(self, line: Line) -> int:
        """Returns the rows of all the direct calls that could share a batch with the line's."""
        lines = map(dict.get, self._flows[DIRECT].values(), itertools.repeat(line.form))
        return sum(map(_ROWS, filter(None, lines)))

    def note_giving_up(self, flows: list[Flow], waited: float, now: float, batches: int) -> None:
        """Notes that a direct call's caller has left. `batches` counts those that have run."""
        if not self.patience.remembers(now):
            self._impatient.clear()
        clear_if_full(self._impatient, most=1 << 16)
        self._impatient.update(map(hash, flows))
        self.patience.gave_up(waited, now, batches)

    def take(self, divide: Divide, now: float) -> list[BatchItem]:
        """Returns the next batch, whose form is that of the line whose turn it is.

        The most urgent flows share its rows evenly, and less urgent ones get those to spare.
        """
        batch: list[BatchItem] = []
        if not self.item_count:
            return batch
        most_urgent = next(filter(None, self._flows))
        first = next(iter(next(iter(most_urgent.values())).values()))
        form, room = first.form, self._max_batch
        for flows in filter(None, self._flows) if form else [most_urgent]:
            lines = [*filter(None, map(dict.get, flows.values(), itertools.repeat(form)))]
            if form is None:
                lines, rows = [first], self._take_from(first, 0, math.inf, batch, divide, now)
            elif (rows := sum(map(_ROWS, lines))) <= room:
                for line in lines:
                    batch += line.items
                    line.items.clear()
            else:
                shares = self._share_out(lines, room, batch, divide, now)
                lines, rows = list(shares), sum(shares.values())
            room -= rows
            for line in lines:
                # A line that only filled spare rows has not used up its flow's turn.
                own = flows[line.flow]
                was_its_turn = next(iter(own.values())) is line
                del own[form]
                if line.items:
                    own[form] = line
                if was_its_turn:
                    del flows[line.flow]
                    if own:
                        flows[line.flow] = own
        for item in batch:
            item.line = None
        self.last_taken = batch[0].rows.layout, not form, self._max_batch - room
        self.rows -= self._max_batch - room
        self.item_count -= len(batch)
        return batch

    def _share_out(
        self, lines: list[Line], room: int, batch: list[BatchItem], divide: Divide, now: float
    ) -> dict[Line, int]:
        """Fills the room from lines that don't all fit, and returns the rows that each gave.

        Each grade gets an equal share, which its lines divide evenly.
        """
        shares: dict[Line, int] = {}
        while lines and room:
            counts = Counter(map(_GRADE, lines)) if len(lines) > 1 else {lines[0].grade: 1}
            for_each_grade, hungry = room // len(counts), []
            for line in lines:
                served, share = line.served, for_each_grade // counts[line.grade]
                rows = self._take_from(line, share, room, batch, divide, now)
                if line.served > served:
                    shares[line] = shares.get(line, 0) + rows
                    if line.items:
                        hungry.append(line)
                if not (room := room - rows):
                    break
            lines = hungry
        for line, rows in shares.items():
            line.turns = (*line.turns[1 - _TURNS_KEPT :], (now, rows))
        return shares

    def _take_from(
        self,
        line: Line,
        share: int,
        room: float,
        batch: list[BatchItem],
        divide: Divide,
        now: float,
    ) -> int:
        """Moves one item to the batch, or as many as make the share, if they fit in the room.

        Returns the number of their rows.
        """
        items, rows, before, enough = line.items, 0, len(batch), min(share, room)
        is_impatient = now < self.patience.runs_out_until and hash(line.flow) in self._impatient
        while items:
            is_newest = is_impatient and self._prefers_the_newest(line, len(batch) - before, now)
            item, _ = items.popitem(is_newest)
            if rows + item.rows.count > room:
                rest = item
                if item.divisible:
                    item.line = None
                    item, rest = divide(item, [0, int(room - rows), item.rows.count])
                    self.item_count += 1
                rest.line, items[rest] = line, None
                items.move_to_end(rest, last=is_newest)
                if item is rest:
                    break
            batch.append(item)
            rows += item.rows.count
            if rows >= enough:
                break
        line.rows -= rows
        line.served += len(batch) - before
        return rows

    def _prefers_the_newest(self, line: Line, taken: int, now: float) -> bool:
        """Whether the next place goes to the line's newest item. It has just given `taken`."""
        first = next(iter(line.items))
        if first.priority != DIRECT or first.is_begun():
            return False
        return self.patience.prefers_the_newest(now - first.sent, now, line.served + taken)

    def arrange(self, now: float) -> None:
        """Reorders the direct flows, for when there are more than a batch can serve.

        Each grade then gets as many turns, however many peers use another. And under overload, a
        flow goes last if its next call is likely to be lost anyway. Otherwise many flows of one
        call each would form a queue that serves the oldest first.
        """
        flows = self._flows[DIRECT]
        if len(flows) < 2 or self.rows <= self._max_batch:
            return
        next_lines = [next(iter(lines.values())) for lines in flows.values()]
        counters: defaultdict[Grade, Iterator[int]] = defaultdict(itertools.count)
        places = {  # among the flows of the same grade, and then by when that grade last led
            line.flow: (next(counters[line.grade]), self._led_at.get(line.grade, -math.inf))
            for line in sorted(next_lines, key=lambda line: self._staleness(line, now))
        }
        self._flows[DIRECT] = {flow: flows[flow] for flow in sorted(flows, key=places.__getitem__)}
        leader = flows[next(iter(self._flows[DIRECT]))]
        self._led_at[next(iter(leader.values())).grade] = now

    def _staleness(self, line: Line, now: float) -> float:
        """Returns how long the line's next call has waited if that is too long, and otherwise 0.

        A large call that has begun gets less than that. If such calls took turns pass by pass, they
        would all end late.
        """
        first, patience, timeout = next(iter(line.items)), self.patience, line.grade.timeout
        oldest, is_impatient = now - first.sent, hash(line.flow) in self._impatient
        if timeout is not None and now < self.refuses_until:
            return -oldest if first.is_begun() else oldest if oldest > _FRESH * timeout else 0.0
        # A peer's first call may be given up too, though that peer is not yet known to give up.
        may_be_left = is_impatient or (timeout is None and len(line.items) == 1 and not line.served)
        if may_be_left and now < patience.runs_out_until and not patience.has_outlasted(oldest):
            newest = now - next(reversed(line.items)).sent
            is_stale = newest > _FRESH * patience.longest
            return -oldest if first.is_begun() else newest if is_stale else 0.0
        return 0.0
