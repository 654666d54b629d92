"""Large buffers cross a socket as loans: a place in memory that both processes have mapped.

The lender keeps a block until the borrower says that nothing refers to it any more. That may be
long after its call: a cancelled one may be in a batch, and a model may keep its input.
"""

import contextlib
import itertools
import os
import struct
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._data.rows import join_into
from prefetch._system.memory import Block, Segment
from prefetch._system.pool import LARGE, Pool
from prefetch._system.process import HAS_GIL
from prefetch._transport import frames
from prefetch._transport.frames import ProtocolError

LOAN = struct.Struct("<5Q")  # its number; the segment's inode and block size; its start and size
_MOST_SEGMENTS = 1024  # an honest peer has a few for each power of two


class Lender:
    def __init__(self, pool: Pool) -> None:
        self.peer_can_map = pool.shared
        self.offered: set[int] = set()  # the inodes whose descriptors have been sent
        self._pool = pool
        self._numbers = itertools.count()
        self.lent: dict[int, Block] = {}

    def encode(self, messages: Any, loans: list[int]) -> tuple[bytearray, list[Segment]]:
        """With the segments whose descriptors the peer needs first. It lists the `loans` made."""
        body = bytearray()
        try:
            frames.encode_without_blocks(messages, body)
            return body, []
        except AttributeError:
            del body
        new: dict[int, Segment] = {}

        def lend(block: Block) -> msgspec.msgpack.Ext | None:
            if (shared := self._shared(block)) is None:
                return None
            (segment, start), number = shared.place(), next(self._numbers)
            if segment.inode not in self.offered:
                new[segment.inode] = segment
            loans.append(number)
            self.lent[number] = shared
            place = LOAN.pack(number, segment.inode, segment.block_size, start, len(shared))
            return msgspec.msgpack.Ext(0, place)

        return frames.encode(messages, lend), list(new.values())

    def take_back(self, numbers: list[int]) -> None:
        for number in numbers:
            self.lent.pop(number, None)

    def close(self) -> None:
        """After the pool's own `close`, so that no block which the peer still reads is reused."""
        self.lent.clear()

    def _shared(self, block: Block) -> Block | None:
        if not self.peer_can_map or len(block) < LARGE:
            return None
        if block.place()[0].is_ours:
            return block
        if (copy := self._pool.take(len(block))) is not None:
            join_into(copy.data, [block])
        return copy


class _Debt(weakref.ref[Block]):
    __slots__ = ("number",)
    number: int


class Borrower:
    def __init__(self, on_return: Callable[[Any], object]) -> None:
        """`on_return` runs when a block dies, on any thread, so it must take no lock."""
        self.returned: deque[_Debt] = deque()
        self.missed = False  # whether a loan lay in memory that is not mapped here
        self._on_return = on_return
        self._segments: dict[int, Segment] = {}
        # This keeps the weak references alive until they call back.
        self.debts: dict[int, tuple[list[weakref.ref[Block]], _Debt]] = {}

    def accept(self, descriptor: int) -> None:
        try:
            with contextlib.suppress(OSError):  # which its loans will show
                if len(self._segments) < _MOST_SEGMENTS:
                    segment = Segment.behind(descriptor)
                    self._segments.setdefault(segment.inode, segment)
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        finally:
            os.close(descriptor)

    def borrow(self, _: int, place: memoryview) -> Block | None:
        if len(place) != LOAN.size:
            raise ProtocolError("a malformed loan")
        number, inode, block_size, start, size = LOAN.unpack(place)
        if (segment := self._segments.get(inode)) is None:
            self.missed = True
            return None
        if start + size > segment.size or not segment.is_cut_into(block_size):
            raise ProtocolError("a loan lies outside its lender's memory")
        block = segment.block(start, size)
        # The newest reference calls back first. Neither runs Python code, where Ctrl-C gets lost.
        alarms = [weakref.ref(block, self._on_return)]
        debt = _Debt(block, self.returned.append)
        debt.number = number
        if not HAS_GIL:  # There the oldest may call back first, and the alarm must follow the debt.
            alarms.append(weakref.ref(block, self._on_return))
        self.debts[number] = alarms, debt
        return block

    def holds_any(self) -> bool:
        """Whether anything here still refers to a borrowed block."""
        return any(debt() is not None for _, debt in self.debts.copy().values())

    def take_returned(self) -> list[int]:
        """Returns the loans to give back now."""
        numbers = []
        with contextlib.suppress(IndexError):
            while True:
                numbers.append(self.returned.popleft().number)
                self.debts.pop(numbers[-1], None)
        return numbers

    def close(self) -> None:
        """Each segment is unmapped with its last block."""
        self._segments, self.debts = {}, {}
