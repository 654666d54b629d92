"""Mapped memory for large arrays, which another process of this machine can read in place.

Shared memory is a `memfd`: that needs no /dev/shm, and leaves nothing behind. It is sealed against
shrinking, which would crash its readers.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

import numpy as np

from prefetch._system.signals import reraise_interruption, when_collected

if sys.platform == "linux":
    import fcntl

_MADV_POPULATE_READ = 22  # Linux 5.14; older ones refuse it, and fault the pages in one by one
# Conda's Python lacks these and `os.memfd_create`, having been built for an old C library.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2


class Block(np.ndarray[Any, Any]):
    """Bytes in a segment. Its slices and views keep it alive, and nobody writes it once filled."""

    segment: "Segment"
    start: int
    original: "Block"  # of a copy-on-write view

    def place(self) -> tuple["Segment", int]:
        """Its segment and its offset there, for a slice too."""
        if not isinstance(whole := self.base, Block):
            return self.segment, self.start
        return whole.segment, self.ctypes.data - whole.segment.address


class Segment:
    """One mapping, cut into blocks of one size. Only the pages that are written take memory."""

    def __init__(self, memory: Any, block_size: int) -> None:
        self.size = len(memory)
        self.block_size = block_size
        self.address = np.frombuffer(memory, np.uint8).ctypes.data
        self.is_ours = False  # whether it is a shared one that this process made
        self.descriptor = -1  # of such a one, until `close_descriptor`
        self._cancel_finalizer: Callable[[], object] = bool
        self.inode = 0  # of a shared one: the name by which both processes know it
        self._memory = memory
        self._overlay: Any = None  # the same pages again, where writes stay private
        self._overlaid: dict[int, object] = {}  # the starts of the blocks in use there

    @classmethod
    def private(cls, size: int) -> Self:
        return cls(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), size)

    @classmethod
    def shared(cls, block_size: int, blocks: int) -> Self:
        descriptor = memfd("prefetch")
        try:
            os.ftruncate(descriptor, block_size * blocks)
            fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
            segment = cls.behind(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        segment.block_size, segment.descriptor, segment.is_ours = block_size, descriptor, True
        segment._cancel_finalizer = when_collected(segment, partial(os.close, descriptor))
        return segment

    @classmethod
    def behind(cls, descriptor: int) -> Self:
        """The descriptor may be closed afterwards. Raises `ValueError` unless it is sealed."""
        if not fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK:
            raise ValueError("the shared memory is not sealed")
        status = os.fstat(descriptor)
        segment = cls(mapped(descriptor, status.st_size, mmap.MAP_SHARED), 0)
        segment.inode = status.st_ino
        try:
            segment._overlay = mapped(descriptor, status.st_size, mmap.MAP_PRIVATE)
        except OSError as error:  # its blocks will be copied instead
            reraise_interruption(error)
        return segment

    def fileno(self) -> int:
        return self.descriptor

    def close_descriptor(self) -> None:
        """For one that no further process will need to map. The memory stays."""
        if self._cancel_finalizer():
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    def is_cut_into(self, block_size: int) -> bool:
        """For a peer's segment, whose first loan says that once and for all."""
        self.block_size = self.block_size or block_size
        return 0 < block_size == self.block_size and block_size % mmap.PAGESIZE == 0

    def block(self, start: int, size: int) -> Block:
        block = Block(size, np.uint8, self._memory, start)
        block.segment, block.start = self, start
        return block

    def discard(self, start: int) -> None:
        """Give a shared block's pages back to the system."""
        _libc().madvise(self.address + start, self.block_size, mmap.MADV_REMOVE)


def has_memfd() -> bool:
    return sys.platform == "linux" and hasattr(_libc(), "memfd_create")


def memfd(name: str) -> int:
    """The descriptor of a new, empty file in memory."""
    descriptor = int(_libc().memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    if descriptor < 0:
        raise _last_error()
    return descriptor


def copy_on_write(block: Block) -> Block | None:
    """The same bytes, uncopied, for code that may change them; or `None` if it takes a copy."""
    segment, start = block.place()
    if segment._overlay is None or start % segment.block_size or len(block) > segment.block_size:
        return None
    view, claim = Block(len(block), np.uint8, segment._overlay, start), object()
    if segment._overlaid.setdefault(start, claim) is not claim:  # an earlier view is still kept
        return None
    view.original, address = block, view.ctypes.data
    forget_writes = partial(_libc().madvise, address, len(block), mmap.MADV_DONTNEED)
    if forget_writes():  # it fails under `mlockall`, whose copies of these pages follow nothing
        return None
    release = partial(segment._overlaid.pop, start, segment)  # holds the mapping until then
    when_collected(view, forget_writes, release)
    _libc().madvise(address, len(block), _MADV_POPULATE_READ)
    return view


def mapped(descriptor: int, size: int, flags: int) -> Any:
    """Not `mmap.mmap`, which holds a descriptor: an engine would need several for each client."""
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise _last_error()
    memory = (ctypes.c_char * size).from_address(address)
    when_collected(memory, partial(_libc().munmap, address, size))
    return memory


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span, number = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_int
    libc.mmap.argtypes = *span, number, number, number, ctypes.c_long
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = span
    libc.madvise.argtypes = *span, number
    return libc
