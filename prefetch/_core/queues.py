"""The work that waits for a pass, and the choice of what goes into the next batch.

The unit of work is a `BatchItem`. Most requests are exactly one. A request that is larger than a
batch, or has keys, gets a `RequestProgress` instead, and its rows are computed in any number of
items. `RowMapping`s then say which rows of an item belong to which request. Requests with the same
key share a row, so one item may serve many. All this is plain state under the core's lock.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final, Protocol

import msgspec

from prefetch._core.sessions import SessionStep
from prefetch._data.layout import Layout
from prefetch._data.messages import Part, Reply, Request
from prefetch._data.rows import Rows

NOT_QUEUED: Final = -1


class Peer(Protocol):
    """One process's callers, as the engine sees them."""

    def deliver(self, replies: list[Reply]) -> None:
        """Called on a thread of the library's, with no lock held. It must not block."""


# Names a request or a command: the peer that sent it, and the id that it has there.
RequestKey = tuple[Peer, int]


class RequestProgress(msgspec.Struct, eq=False):
    """The progress of a request whose rows may be computed apart."""

    request_key: RequestKey
    request: Request
    priority: int
    sent: float
    parts: list[Part] = []  # the finished rows, in no order
    items: dict["BatchItem", None] = {}  # those that hold its unfinished rows
    fed: int = 0  # rows handed to items so far
    done: int = 0
    open: bool = True
    one_by_one: bool = False  # each of its rows has a pass of its own


class RowMapping(msgspec.Struct, eq=False):
    """Says that an item's rows from `start` on are the rows `places` of a request."""

    progress: RequestProgress
    start: int
    places: Sequence[int]


class BatchItem(msgspec.Struct, eq=False, gc=False):
    """At most a batch's worth of rows, which go into a batch together.

    Either it is a whole request and has a `request_key`, or it has `mappings`. Those form a cycle
    with it, and for speed the garbage collector does not see items. So whoever ends an item must
    call `take_mappings`.
    """

    rows: Rows
    priority: int
    sent: float
    # The request that it was made for, unless that is a hint.
    request: Request | None = None
    request_key: RequestKey | None = None
    # Whether its rows may be cut apart, to fill a batch or to find the one that fails.
    divisible: bool = False
    mappings: dict[RequestProgress, list[RowMapping]] | None = None
    keys: list[bytes] | None = None
    queue: int = NOT_QUEUED  # the priority under which it waits
    session_step: SessionStep | None = None
    alone: bool = False  # it shares its batch with no other

    def add(self, mapping: RowMapping) -> None:
        self.mappings = self.mappings or {}
        self.mappings.setdefault(mapping.progress, []).append(mapping)
        mapping.progress.items[self] = None

    def take_mappings(self) -> list[RowMapping]:
        """Detaches the item from the requests that want its rows, and returns the mappings."""
        mappings, taken, self.mappings = self.mappings or {}, [], None
        for progress, own in mappings.items():
            progress.items.pop(self, None)
            taken += own
        return taken

    def unwanted_keys(self) -> list[bytes]:
        """Returns the keys of the rows that no request wants."""
        keys = self.keys or []
        wanted: set[int] = set()
        for mapping in itertools.chain.from_iterable((self.mappings or {}).values()):
            if len(mapping.places) == len(keys):
                return []
            wanted.update(range(mapping.start, mapping.start + len(mapping.places)))
        return [key for row, key in enumerate(keys) if row not in wanted]

    def divided(self, bounds: Sequence[int]) -> list["BatchItem"]:
        """Returns new items, from each bound to the next, which take over the mappings."""
        items, mappings = [], self.take_mappings()
        spans = itertools.pairwise(bounds)
        for (start, stop), rows in zip(spans, self.rows.split(bounds), strict=True):
            keys = self.keys and self.keys[start:stop]
            item = BatchItem(
                rows, self.priority, self.sent, self.request, divisible=True, keys=keys
            )
            for mapping in mappings:
                if places := mapping.places[
                    max(start - mapping.start, 0) : max(stop - mapping.start, 0)
                ]:
                    item.add(RowMapping(mapping.progress, max(mapping.start - start, 0), places))
            items.append(item)
        return items


Divide = Callable[[BatchItem, Sequence[int]], list[BatchItem]]


class ReadyQueues:
    """The waiting items, in one queue for each priority and layout.

    Items that must run alone are under the layout `None`. Within a priority the layouts take turns,
    in the order of the dict. Removing from the middle of a deque is slow, so an item that leaves
    early is only marked, through `item.queue`. Its stale entry is dropped when it reaches the
    front, or by a sweep once there are more stale entries than live ones.
    """

    def __init__(self, max_batch: int, group: Callable[[Layout], Layout] | None = None) -> None:
        """`group` gives one layout for all those that may share a batch."""
        self._group = group
        self.rows = 0
        self.item_count = 0
        self._max_batch = max_batch
        self._stale = 0
        self._queues: list[dict[Layout | None, deque[BatchItem]]] = [{}, {}, {}]

    def add(self, items: list[BatchItem]) -> None:
        group, queues, count = self._group, self._queues, 0
        for item in items:
            rows = item.rows
            priority = item.queue = item.priority
            count += rows.count
            key = None if item.alone else group(rows.layout) if group else rows.layout
            if (queue := queues[priority].get(key)) is None:
                queue = queues[priority][key] = deque()
            queue.append(item)
        self.rows += count
        self.item_count += len(items)

    def remove(self, item: BatchItem) -> bool:
        """Takes the item out of its queue, and returns whether it was in one."""
        if item.queue == NOT_QUEUED:
            return False
        item.queue = NOT_QUEUED
        self.rows -= item.rows.count
        self.item_count -= 1
        self._stale += 1
        if self._stale > self.item_count:
            self._sweep()
        return True

    def move(self, item: BatchItem, priority: int) -> None:
        """Gives the item another priority, and if it waits, puts it at the back of that queue."""
        if item.priority != priority:
            item.priority = priority
            if self.remove(item):
                self.add([item])

    def take(self, divide: Divide) -> list[BatchItem]:
        """Returns the most urgent items of one layout, with less urgent ones in the spare rows."""
        first = self._next_item()
        batch: list[BatchItem] = []
        if first is None:
            return batch
        layout, front = first
        if layout is None:
            queues = self._queues[front.queue]
            queues[None] = queues.pop(None)
            self.remove(front)
            return [front]
        room = self._max_batch
        for priority, queues in enumerate(self._queues):
            queue = queues.get(layout)
            if queue is None:
                continue
            before = len(batch)
            while queue:
                item = queue[0]
                if item.queue != priority:
                    self._stale -= 1
                elif item.rows.count <= room:
                    item.queue = NOT_QUEUED
                    room -= item.rows.count
                    batch.append(item)
                else:
                    if room and item.divisible:
                        head, queue[0] = divide(item, [0, room, item.rows.count])
                        item.queue, queue[0].queue, room = NOT_QUEUED, priority, 0
                        self.item_count += 1
                        batch.append(head)
                    break
                queue.popleft()
            if not queue:
                del queues[layout]
            elif len(batch) > before:
                # This layout has had its turn, so it goes to the back.
                queues[layout] = queues.pop(layout)
        self.rows -= self._max_batch - room
        self.item_count -= len(batch)
        return batch

    def _next_item(self) -> tuple[Layout | None, BatchItem] | None:
        """Returns the key of the queue whose turn it is, and its first item."""
        for priority, queues in enumerate(self._queues):
            while queues:
                layout = next(iter(queues))
                queue = queues[layout]
                while queue and queue[0].queue != priority:
                    queue.popleft()
                    self._stale -= 1
                if queue:
                    return layout, queue[0]
                del queues[layout]
        return None

    def _sweep(self) -> None:
        """Drops all stale entries."""
        for priority, queues in enumerate(self._queues):
            for layout, queue in list(queues.items()):
                # An item that left a queue and came back has two entries there.
                queues[layout] = deque(dict.fromkeys(x for x in queue if x.queue == priority))
                if not queues[layout]:
                    del queues[layout]
        self._stale = 0
