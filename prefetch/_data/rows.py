"""Rows on their way to or from the model: for each leaf, one buffer with its values in C order.

A small buffer is `bytes`, which are joined and cut without giving up the GIL. A large one is a
pooled block. Neither changes once it is filled.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, cast

import msgspec
import numpy as np

from prefetch._data.layout import Array, Layout
from prefetch._data.tree import MAX_ROWS
from prefetch._system.memory import Block
from prefetch._system.pool import LARGE, Pool

if TYPE_CHECKING:
    Buffer = bytes | Block
else:
    Buffer = Any  # msgspec takes no union with a class of ours; `Rows.is_sound` checks instead

# Up to this, a copy takes less time than getting the GIL back from a busy thread.
_MOST_UNDER_THE_GIL = 4 << 20
_SMALL_ROW = 4 << 10  # bytes; quicker copied than cut out as a view
_LEAVES, _CODE = operator.attrgetter("leaves"), operator.attrgetter("layout.code")
_ndarray = np.ndarray


class Rows(msgspec.Struct, frozen=True, array_like=True, gc=False):
    layout: Layout
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]
    leaves: tuple[Buffer, ...]

    @staticmethod
    def copied(layout: Layout, arrays: Sequence[Array], count: int, pool: Pool | None) -> "Rows":
        """From one array per leaf, each cast to the leaf's storage dtype."""
        buffers = map(copy_of, arrays, layout.storage, itertools.repeat(pool))
        return Rows(layout, count, tuple(buffers))

    @staticmethod
    def joined(parts: Sequence["Rows"], pool: Pool | None = None) -> "Rows":
        """The parts share a layout."""
        if len(parts) == 1:
            return parts[0]
        count = sum([part.count for part in parts])
        return Rows.stacked(parts[0].layout, count, columns(parts), pool)

    @staticmethod
    def stacked(
        layout: Layout, count: int, columns: Iterable[Sequence[Any]], pool: Pool | None
    ) -> "Rows":
        """From each leaf's buffers."""
        leaves: list[Buffer] = []
        for size, column in zip(layout.sizes, columns, strict=True):
            if len(column) == 1:
                leaves.append(column[0])
            elif size * count >= LARGE and pool and (block := pool.take(size * count)) is not None:
                join_into(block.data, column)
                leaves.append(block)
            else:
                leaves.append(b"".join(column))
        return Rows(layout, count, tuple(leaves))

    def is_sound(self) -> bool:
        """For rows from a peer: whether the buffers are what the layout and the count say."""
        count, sizes = self.count, self.layout.sizes
        if len(self.leaves) != len(sizes):
            return False
        for leaf, size in zip(self.leaves, sizes):  # noqa: B905 (a keyword doubles the cost)
            if (type(leaf) is not bytes and type(leaf) is not Block) or len(leaf) != count * size:
                return False
        return True

    def arrays(self) -> list[Array]:
        """One view per leaf, in its storage dtype and with a leading axis of rows."""
        described = zip(self.layout.leaves, self.layout.storage, self.leaves, strict=True)
        return [_ndarray((self.count, *leaf.shape), dtype, data) for leaf, dtype, data in described]

    def slice(self, start: int, stop: int) -> "Rows":
        return self if stop - start == self.count else self.split([start, stop])[0]

    def split(self, bounds: Sequence[int]) -> list["Rows"]:
        """The rows between each bound and the next."""
        counts = list(map(operator.sub, bounds[1:], bounds))
        if len(counts) == self.count == counts.count(1) and self.layout.row_bytes < _SMALL_ROW:
            return self.singles()
        spans, leaves = list(itertools.pairwise(bounds)), cast("tuple[bytes, ...]", self.leaves)
        cut = [
            [leaf[start * size : stop * size] for start, stop in spans]
            for leaf, size in zip(leaves, self.layout.sizes, strict=True)
        ]
        return list(map(Rows, itertools.repeat(self.layout), counts, zip(*cut, strict=True)))

    def singles(self) -> list["Rows"]:
        """Each row in memory of its own."""
        cut = [self.cells(index) for index in range(len(self.leaves))]
        layouts, ones = itertools.repeat(self.layout), itertools.repeat(1)
        return list(map(Rows, layouts, ones, zip(*cut, strict=True)))

    def cells(self, index: int) -> list[bytes]:
        """One leaf, row by row."""
        if not (size := self.layout.sizes[index]):
            return [b""] * self.count
        cells: list[bytes] = _ndarray(self.count, _opaque(size), self.leaves[index]).tolist()
        return cells

    def chosen(self, places: Sequence[int]) -> "Rows":
        """`places` must ascend."""
        if places and places[-1] - places[0] == len(places) - 1 and len(places) * 2 > self.count:
            return self.slice(places[0], places[-1] + 1)
        whole = cast("tuple[bytes, ...]", self.leaves)
        leaves = [
            b"".join([leaf[place * size : (place + 1) * size] for place in places])
            for leaf, size in zip(whole, self.layout.sizes, strict=True)
        ]
        return Rows(self.layout, len(places), tuple(leaves))

    def unlike(self, row: "Rows") -> Iterator["Rows"]:
        """Each row that differs from this one, which has the same layout."""
        if not are_copies([self], row):
            singles = (self.slice(place, place + 1).singles()[0] for place in range(self.count))
            yield from (single for single in singles if single.leaves != row.leaves)

    def repeated(self, times: int) -> "Rows":
        return Rows(self.layout, self.count * times, tuple([bytes(x) * times for x in self.leaves]))


@functools.lru_cache(1024)
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


def are_copies(parts: Sequence[Rows], row: Rows) -> bool:
    """Whether all their rows equal this one. It is quick for many small parts, too."""
    if set(map(_CODE, parts)) != {row.layout.code}:
        return False
    for cell, column in zip(row.leaves, columns(parts), strict=True):
        buffers = [b"".join(column)] if len(cell) < _SMALL_ROW else column
        if not all(map(_is_a_repetition, buffers, itertools.repeat(cell))):
            return False
    return True


def _is_a_repetition(buffer: Any, cell: Any) -> bool:
    if len(buffer) < LARGE:
        return not cell or bytes(buffer) == cell * (len(buffer) // len(cell))
    # `startswith` compares as fast as memory can be read, which a memoryview's `==` does not.
    view, run = memoryview(buffer), cell * max(1, LARGE // len(cell))
    return all(run.startswith(view[n : n + len(run)]) for n in range(0, len(view), len(run)))


def columns(parts: Sequence[Rows]) -> list[Sequence[Any]]:
    """For each leaf, the parts' buffers."""
    return list(zip(*map(_LEAVES, parts), strict=True))


def copy_of(array: Array, dtype: np.dtype[Any], pool: Pool | None) -> Buffer:
    """The array's values as `dtype`, in one pass if they are large."""
    size = array.size * dtype.itemsize
    if size < LARGE or pool is None or (block := pool.take(size)) is None:
        return (array if array.dtype == dtype else array.astype(dtype)).tobytes()
    if array.dtype == dtype and array.flags.c_contiguous:
        join_into(block.data, [array.reshape(-1).view(np.uint8)])
    else:
        np.copyto(_ndarray(array.shape, dtype, block), array, casting="unsafe")
    return block


def join_into(target: memoryview, buffers: Sequence[Any]) -> None:
    start = 0
    for buffer in buffers:
        stop = start + len(buffer)
        if stop - start <= _MOST_UNDER_THE_GIL:
            target[start:stop] = buffer
        else:
            np.copyto(np.frombuffer(target[start:stop], np.uint8), np.frombuffer(buffer, np.uint8))
        start = stop
