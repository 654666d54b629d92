"""Frames that differ from an earlier one only in their bytes, made and read without the codec.

Actor processes take turns on the cores, so each call runs on cold caches. There the codec and its
checks cost more than the system calls.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prefetch._data.messages import Message
from prefetch._transport import frames


class FrameTemplate:
    def __init__(self, build: Callable[[list[bytes]], Message], sizes: Sequence[int]) -> None:
        """`build` makes the message from its blanks, which come in its order and aren't empty."""
        low, high = (
            frames.framed(frames.encode([build([fill * size for size in sizes])]))
            for fill in (b"\x00", b"\xff")
        )
        blank = np.frombuffer(low, np.uint8) != np.frombuffer(high, np.uint8)
        edges = np.flatnonzero(np.diff(blank)) + 1
        pieces = struct.Struct("".join(f"{size}s" for size in np.diff([0, *edges, len(low)])))
        self._size, self._cut = len(low), pieces.unpack
        self._pieces = list(pieces.unpack(low))
        self._fixed = tuple(self._pieces[::2])

    def fill(self, blanks: Sequence[Any]) -> bytes:
        pieces = self._pieces.copy()
        pieces[1::2] = blanks
        return b"".join(pieces)

    def blanks_of(self, data: memoryview) -> tuple[bytes, ...] | None:
        """`None` unless the data is one whole frame like this one."""
        if len(data) != self._size or (pieces := self._cut(data))[::2] != self._fixed:
            return None
        return pieces[1::2]
