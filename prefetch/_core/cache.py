"""The results of one version of the weights, by key, bounded by the memory that they really take.

This is plain state under the core's lock. Only `peek` may be called without it.
"""

import itertools
import sys
from collections import OrderedDict
from collections.abc import Iterable

import msgspec

from prefetch._data.layout import Layout, layout_from
from prefetch._data.rows import Buffer, Rows

# What an entry costs besides its key's and its result's bytes: headers with the allocator's
# rounding, a list node, and a share of a hash table that churn keeps sparse. A free-threaded build
# has longer headers, and an allocator that rounds up by as much as a quarter.
_FREE_THREADED = "free-threading" in sys.version
_OVERHEAD, _PER_LEAF, _ROUNDING = (560, 80, 1.25) if _FREE_THREADED else (464, 64, 1)


class Entry(msgspec.Struct, gc=False):
    """The result of one row."""

    # The layout's code is kept and not the layout, which takes twenty times the memory.
    code: bytes
    leaves: tuple[Buffer, ...]
    cost: int
    hinted: bool = False  # computed for a hint alone, and not hit yet

    def row(self) -> Rows:
        return Rows(layout_from(self.code), 1, self.leaves)


class Cache:
    """Evicts the least recently used entry; docs/search.md says why."""

    def __init__(self, capacity: int, version: int = 0) -> None:
        self.capacity = capacity
        self.version = version
        self.size = 0
        self.entries: OrderedDict[bytes, Entry] = OrderedDict()

    def peek(self, keys: list[bytes]) -> Rows | None:
        """Returns the rows if all are here. It changes nothing, so `use` must be called later."""
        if len(keys) == 1:
            entry = self.entries.get(keys[0])
            return None if entry is None else Rows(layout_from(entry.code), 1, entry.leaves)
        found = list(itertools.takewhile(bool, map(self.entries.get, keys)))
        if not keys or len(found) < len(keys):
            return None
        rows = [entry.row() for entry in found if entry]
        try:
            return Rows.joined(rows) if len({row.layout.code for row in rows}) == 1 else None
        except MemoryError:
            return None

    def use(self, keys: Iterable[bytes]) -> int:
        """Counts the keys as just used. Returns how many of them were hints' first hits."""
        entries, hints = self.entries, 0
        for key in keys:
            if (entry := entries.get(key)) is not None:
                entries.move_to_end(key)
                if entry.hinted:
                    entry.hinted = False
                    hints += 1
        return hints

    def put(self, keys: list[bytes], rows: Rows, hinted: Iterable[bytes] = ()) -> None:
        """Stores a row under each key, none of which may be in the cache yet.

        If not all fit, the last ones are kept. `hinted` are the keys that only a hint asked for.
        """
        layout = rows.layout
        if layout.texts and rows.count > 1:  # Each of these rows has a cost of its own.
            hinted = set(hinted)
            for key, row in zip(keys, rows.singles(), strict=True):
                self.put([key], row, hinted & {key})
            return
        of_texts = rows.size() - layout.row_bytes if layout.texts else 0
        entries, each = self.entries, cost(max(map(len, keys)) + of_texts, layout)
        if not (fitting := min(len(keys), self.capacity // each)):
            return
        try:
            if fitting < len(keys):
                keys, rows = keys[-fitting:], rows.slice(rows.count - fitting, rows.count)
            if fitting == 1 and not layout.texts:
                # The bytes are copied, since a view would keep the whole batch's output alive.
                leaves = [tuple(map(bytes, rows.leaves))]
            else:
                leaves = list(zip(*map(rows.cells, range(len(rows.leaves))), strict=True))
        except MemoryError:
            return
        size, capacity, pop = self.size + fitting * each, self.capacity, entries.popitem
        while size > capacity:
            size -= pop(False)[1].cost
        self.size = size
        for key, cells in zip(keys, leaves):  # noqa: B905 (a keyword doubles the cost)
            entries[key] = Entry(layout.code, cells, each)
        for key in hinted:
            if key in entries:
                entries[key].hinted = True


def cost(size: int, layout: Layout) -> int:
    """Returns the bytes of memory that one entry takes, whose key and any texts have this size."""
    data = int((size + layout.row_bytes + len(layout.code)) * _ROUNDING)
    return data + _OVERHEAD + _PER_LEAF * len(layout.leaves)
