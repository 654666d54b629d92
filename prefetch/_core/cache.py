"""Results by key, bounded in real bytes. Plain state: the core's lock guards it."""

import sysconfig
from collections import OrderedDict

import msgspec

from prefetch._values.layout import Layout

# What an entry costs besides its key's and its result's bytes: two bytes headers and the entry
# with the allocator's rounding, a list node, and a share of a hash table that churn keeps sparse.
# A free-threaded build has longer headers, and an allocator that rounds up by as much as a quarter.
_OVERHEAD, _ROUNDING = (560, 1.25) if sysconfig.get_config_var("Py_GIL_DISABLED") else (464, 1)


class Entry(msgspec.Struct, gc=False):
    layout: Layout
    data: bytes
    version: int
    hinted: bool  # computed for a hint alone, and not hit yet


class Cache:
    """Evicts the least recently used entry; docs/search.md compares the alternatives."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.hints_used = 0
        self.entries: OrderedDict[bytes, Entry] = OrderedDict()

    def use(self, key: bytes) -> Entry | None:
        entry = self.entries.get(key)
        if entry is not None:
            self.entries.move_to_end(key)
            if entry.hinted:
                entry.hinted = False
                self.hints_used += 1
        return entry

    def put(self, key: bytes, entry: Entry) -> None:
        """`key` must not be in the cache."""
        size = cost(key, entry)
        if size <= self.capacity:
            self.size += size
            while self.size > self.capacity:
                self.size -= cost(*self.entries.popitem(last=False))
            self.entries[key] = entry

    def clear(self) -> object:
        """Returns the old entries, for the caller to free outside its lock."""
        old, self.entries, self.size = self.entries, OrderedDict(), 0
        return old


def cost(key: bytes, entry: Entry) -> int:
    return int((len(key) + len(entry.data)) * _ROUNDING) + _OVERHEAD
