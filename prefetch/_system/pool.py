"""Reused blocks for large arrays: faulting fresh pages in costs several times the copy into them.

There is no lock: a block changes hands only by an atomic append or pop. It becomes idle when
nothing refers to it, and the service thread gives back the pages of those that stay idle.
"""

import contextlib
import weakref
from collections import deque

from prefetch._system import process
from prefetch._system.memory import Block, Segment, has_memfd
from prefetch._system.service import service
from prefetch._system.signals import reraise_interruption

LARGE = 128 << 10  # bytes; less is quicker as plain bytes
_SHRINK_EVERY = 4.0  # seconds; a block keeps its pages for one to two of these


class _Lease(weakref.ref[Block]):
    __slots__ = ("seen_idle", "segment", "start")
    seen_idle: bool
    segment: Segment
    start: int


class _Shelf:
    """The blocks of one size."""

    def __init__(self) -> None:
        self.blocks = 0
        # Held here, since a weak reference that is itself collected never runs its callback.
        self.leases: dict[tuple[Segment, int], _Lease] = {}
        self.idle: deque[_Lease] = deque()  # the last freed on the right
        self.without_pages: deque[tuple[Segment, int]] = deque()


class Pool:
    def __init__(self, shared: bool = False, first_segment: int = 64 << 20) -> None:
        """Blocks are shared only where the system has `memfd`.

        Each shared segment takes a descriptor, so the first of each block size is a large one.
        """
        self._first_segment = first_segment
        self.shared = shared and has_memfd()
        self._shelves: dict[int, _Shelf] = {}
        self._closed = False
        self._has_timer = False
        process.fork_aware.add(self)

    def take(self, size: int) -> Block | None:
        """`None` where plain bytes are better, or are all that there is."""
        if size < LARGE or self._closed:
            return None
        block_size = 1 << (size - 1).bit_length()
        shelf = self._shelves.get(block_size) or self._shelves.setdefault(block_size, _Shelf())
        try:
            segment, start = self._free_place(shelf, block_size)
        except OSError as error:  # No descriptor or address space is left.
            reraise_interruption(error)
            return None
        block = segment.block(start, size)
        # The callback is a builtin: a Python one would swallow a Ctrl-C that landed in it.
        lease = _Lease(block, shelf.idle.append)
        lease.segment, lease.start, lease.seen_idle = segment, start, False
        shelf.leases[segment, start] = lease
        return block

    def close(self) -> None:
        """Blocks in use stay good, here and in a peer, and their memory goes with the last."""
        self._closed = True
        service.cancel_timer(self._shrink)
        service.release(self)
        shelves, self._shelves = self._shelves, {}
        for shelf in list(shelves.values()):
            _shrink(shelf, at_once=True)
            shelf.leases.clear()

    def _free_place(self, shelf: _Shelf, block_size: int) -> tuple[Segment, int]:
        try:
            lease = shelf.idle.pop()
            return lease.segment, lease.start
        except IndexError:
            pass
        with contextlib.suppress(IndexError):
            return shelf.without_pages.pop()
        if not self._has_timer:
            service.retain(self)
            service.call_later(_SHRINK_EVERY, self._shrink)
            self._has_timer = True
        if not self.shared:
            return Segment.private(block_size), 0
        # Doubling keeps the descriptors few.
        blocks = max(1, self._first_segment // block_size, shelf.blocks)
        segment = Segment.shared(block_size, blocks)
        starts = range(block_size, segment.size, block_size)
        shelf.blocks += 1 + len(starts)
        shelf.without_pages.extend([(segment, start) for start in reversed(starts)])
        return segment, 0

    def _shrink(self) -> None:
        for shelf in list(self._shelves.values()):
            _shrink(shelf, at_once=False)
        if self._closed:  # just as the timer was set
            service.release(self)
        else:
            service.call_later(_SHRINK_EVERY, self._shrink)

    def _after_fork(self) -> None:
        self._closed, self._shelves = True, {}  # shared pages are still the parent's


def _shrink(shelf: _Shelf, at_once: bool) -> None:
    with contextlib.suppress(IndexError):
        while True:
            lease = shelf.idle.popleft()
            if not (at_once or lease.seen_idle):
                shelf.idle.appendleft(lease)
                break
            shelf.leases.pop((lease.segment, lease.start), None)
            if lease.segment.inode:
                lease.segment.discard(lease.start)
                shelf.without_pages.append((lease.segment, lease.start))
    for lease in shelf.idle.copy():
        lease.seen_idle = True
