"""Rows on their way to or from the model: for each leaf, one buffer with its values in C order.

A small buffer is `bytes`, which are joined and cut without giving up the GIL. A large one is a
pooled block. That of a leaf of text is a list of each text's bytes. None changes once it is filled.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash

from prefetch._data import text
from prefetch._data import tree as trees
from prefetch._data.layout import (
    STORAGE,
    TEXT,
    Array,
    Casts,
    Layout,
    Leaf,
    layout_after,
    layout_of,
    round_up,
)
from prefetch._data.leaves import read_any
from prefetch._data.tree import MAX_ROWS, RAGGED, Tree, UnsupportedValue
from prefetch._system.memory import Block
from prefetch._system.pool import LARGE, Pool

# It is `bytes | Block | list[bytes]`. msgspec takes no union with a class of ours, so
# `Rows.is_sound` checks that instead.
Buffer = Any

# Up to this many bytes, a copy takes less time than getting the GIL back from a busy thread.
_MOST_UNDER_THE_GIL = 4 << 20
# Below this many bytes, copying a row is quicker than cutting it out as a view.
_SMALL_ROW = 4 << 10
_LEAVES, _LAYOUT = operator.attrgetter("leaves"), operator.attrgetter("layout")
_ndarray = np.ndarray


class Rows(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Some rows of one layout. The fields and their order are part of the wire protocol."""

    layout: Layout
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]
    leaves: tuple[Buffer, ...]

    @staticmethod
    def copied(layout: Layout, arrays: Sequence[Array], count: int, pool: Pool | None) -> "Rows":
        """Copies one array for each leaf, and casts it to the leaf's storage dtype."""
        buffers = map(copy_of, arrays, layout.storage, itertools.repeat(pool))
        return Rows(layout, count, tuple(buffers))

    @staticmethod
    def joined(parts: Sequence["Rows"], pool: Pool | None = None) -> "Rows":
        """Joins parts that share a layout."""
        if len(parts) == 1:
            return parts[0]
        count = sum([part.count for part in parts])
        return Rows.stacked(parts[0].layout, count, columns(parts), pool)

    @staticmethod
    def stacked(
        layout: Layout, count: int, columns: Iterable[Sequence[Any]], pool: Pool | None
    ) -> "Rows":
        """Joins the buffers that `columns` has for each leaf."""
        leaves: list[Buffer] = []
        for size, column in zip(layout.sizes, columns, strict=True):
            if len(column) == 1:
                leaves.append(column[0])
            elif layout.texts and type(column[0]) is list:
                leaves.append(joined(column))
            elif size * count >= LARGE and pool and (block := pool.take(size * count)) is not None:
                join_into(block.data, column)
                leaves.append(block)
            else:
                leaves.append(b"".join(column))
        return Rows(layout, count, tuple(leaves))

    @staticmethod
    def blank(layout: Layout) -> "Rows":
        """Makes up one row, of zeros and of a short word for each text."""
        described = zip(layout.leaves, layout.sizes, strict=True)
        return Rows(
            layout, 1, tuple([[b"a"] * n if x.dtype == TEXT else bytes(n) for x, n in described])
        )

    def size(self) -> int:
        """Returns the bytes of all its values."""
        size = self.count * self.layout.row_bytes
        for index in self.layout.texts:
            size += text.size_of(self.leaves[index])
        return size

    def is_sound(self) -> bool:
        """Whether the buffers match the layout and the count, which a peer's may not."""
        count, sizes = self.count, self.layout.sizes
        if len(self.leaves) != len(sizes):
            return False
        if self.layout.texts:
            described = zip(self.leaves, self.layout.leaves, sizes, strict=True)
            return all(_holds(leaf, x.dtype) and len(leaf) == count * n for leaf, x, n in described)
        for leaf, size in zip(self.leaves, sizes):  # noqa: B905 (a keyword doubles the cost)
            if (type(leaf) is not bytes and type(leaf) is not Block) or len(leaf) != count * size:
                return False
        return True

    def arrays(self) -> list[Array]:
        """Returns a view of each leaf, in its storage dtype and with a leading axis of rows."""
        described = zip(self.layout.leaves, self.layout.storage, self.leaves, strict=True)
        return [
            text.array_of(data, (self.count, *leaf.shape))
            if type(data) is list
            else _ndarray((self.count, *leaf.shape), dtype, data)
            for leaf, dtype, data in described
        ]

    def slice(self, start: int, stop: int) -> "Rows":
        return self if stop - start == self.count else self.split([start, stop])[0]

    def split(self, bounds: Sequence[int]) -> list["Rows"]:
        """Returns the rows between each bound and the next."""
        counts = list(map(operator.sub, bounds[1:], bounds))
        if len(counts) == self.count == counts.count(1) and self.layout.row_bytes < _SMALL_ROW:
            return self.singles()
        spans = list(itertools.pairwise(bounds))
        cut = [
            [leaf[start * size : stop * size] for start, stop in spans]
            for leaf, size in zip(self.leaves, self.layout.sizes, strict=True)
        ]
        return list(map(Rows, itertools.repeat(self.layout), counts, zip(*cut, strict=True)))

    def singles(self) -> list["Rows"]:
        """Returns each row in memory of its own."""
        cut = [self.cells(index) for index in range(len(self.leaves))]
        layouts, ones = itertools.repeat(self.layout), itertools.repeat(1)
        return list(map(Rows, layouts, ones, zip(*cut, strict=True)))

    def cells(self, index: int) -> list[Any]:
        """Returns each row's own buffer for one leaf. NumPy cuts bytes all in one call."""
        leaf, size = self.leaves[index], self.layout.sizes[index]
        if type(leaf) is list:
            return [leaf[row * size : (row + 1) * size] for row in range(self.count)]
        if not size:
            return [b""] * self.count
        cells: list[bytes] = _ndarray(self.count, _opaque(size), leaf).tolist()
        return cells

    def chosen(self, places: Sequence[int]) -> "Rows":
        """Returns the rows with these indices, which must ascend.

        A slice may keep the whole buffer alive, so it is taken only for most of the rows.
        """
        if places and places[-1] - places[0] == len(places) - 1 and len(places) * 2 > self.count:
            return self.slice(places[0], places[-1] + 1)
        leaves = [
            joined([leaf[place * size : (place + 1) * size] for place in places] or [leaf[:0]])
            for leaf, size in zip(self.leaves, self.layout.sizes, strict=True)
        ]
        return Rows(self.layout, len(places), tuple(leaves))

    def unlike(self, row: "Rows") -> Iterator["Rows"]:
        """Yields each row that differs from `row`, which has the same layout."""
        if not are_copies([self], row):
            singles = (self.slice(place, place + 1).singles()[0] for place in range(self.count))
            yield from (single for single in singles if single.leaves != row.leaves)

    def repeated(self, times: int) -> "Rows":
        leaves = [(x if type(x) is list else bytes(x)) * times for x in self.leaves]
        return Rows(self.layout, self.count * times, tuple(leaves))

    def digest(self) -> bytes:
        """Stands for the layout and the values."""
        return _digest(b"".join(_keys_by_content(self)))


def joined(buffers: Sequence[Any]) -> Buffer:
    """Joins one leaf's buffers, of which there must be at least one."""
    if type(buffers[0]) is list:
        return list(itertools.chain.from_iterable(buffers))
    return b"".join(buffers)


def strings_of(parts: Sequence[Rows], index: int) -> Any:
    """Returns the parts' leaf of text with this index as the model gets it."""
    shape = sum([part.count for part in parts]), *parts[0].layout.leaves[index].shape
    return text.shown(text.array_of(joined([part.leaves[index] for part in parts]), shape))


def _holds(buffer: Any, dtype: str) -> bool:
    if dtype == TEXT:
        return type(buffer) is list and set(map(type, buffer)) <= {bytes}
    return type(buffer) in (bytes, Block)


@functools.lru_cache(1024)
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


def are_copies(parts: Sequence[Rows], row: Rows) -> bool:
    """Whether every row of every part equals `row`. It is quick for many small parts, too."""
    if set(map(_LAYOUT, parts)) != {row.layout}:
        return False
    for cell, column in zip(row.leaves, columns(parts), strict=True):
        buffers = [joined(column)] if len(cell) < _SMALL_ROW else column
        if not all(map(_is_a_repetition, buffers, itertools.repeat(cell))):
            return False
    return True


def _is_a_repetition(buffer: Any, cell: Any) -> bool:
    if len(buffer) < LARGE or type(buffer) is list:
        return not cell or joined([buffer]) == cell * (len(buffer) // len(cell))
    # `startswith` compares as fast as memory can be read, which a memoryview's `==` does not.
    view, run = memoryview(buffer), cell * max(1, LARGE // len(cell))
    return all(run.startswith(view[n : n + len(run)]) for n in range(0, len(view), len(run)))


def columns(parts: Sequence[Rows]) -> list[Sequence[Any]]:
    """Returns the parts' buffers, leaf by leaf."""
    return list(zip(*map(_LEAVES, parts), strict=True))


def copy_of(array: Array, dtype: np.dtype[Any], pool: Pool | None) -> Buffer:
    """Copies the array's values as `dtype`. A large one is cast and copied in one pass."""
    if dtype.hasobject:
        return array.ravel().tolist()
    size = array.size * dtype.itemsize
    if size < LARGE or pool is None or (block := pool.take(size)) is None:
        return (array if array.dtype == dtype else array.astype(dtype)).tobytes()
    if array.dtype == dtype and array.flags.c_contiguous:
        join_into(block.data, [array.reshape(-1).view(np.uint8)])
    else:
        np.copyto(_ndarray(array.shape, dtype, block), array, casting="unsafe")
    return block


def join_into(target: memoryview, buffers: Sequence[Any]) -> None:
    """Copies the buffers one after another. NumPy copies a large one, since it gives up the GIL."""
    start = 0
    for buffer in buffers:
        stop = start + len(buffer)
        if stop - start <= _MOST_UNDER_THE_GIL:
            target[start:stop] = buffer
        else:
            np.copyto(np.frombuffer(target[start:stop], np.uint8), np.frombuffer(buffer, np.uint8))
        start = stop


def cast_rows(rows: Rows, casts: Casts) -> Rows:
    """Narrows float64 to float32, and leaves the rest of the casts in the layout, for the device.

    Narrowing happens here so that float64 samples and float32 ones use the same CUDA graphs.
    """
    if not casts:
        return rows
    layout, narrowed = layout_after(rows.layout, casts)
    buffers = list(rows.leaves)
    for index in narrowed:
        buffers[index] = np.frombuffer(buffers[index], np.float64).astype(np.float32).tobytes()
    return Rows(layout, rows.count, tuple(buffers))


def to_msgpack(value: Any, hook: Callable[[Any], Any] | None = None) -> bytearray:
    """Encodes a value that may be large.

    Where memory runs out, this raises `MemoryError`, but msgspec's `encode` crashes the process.
    """
    data = bytearray()
    msgspec.msgpack.Encoder(enc_hook=hook).encode_into(value, data)
    return data


# ---- Ragged results
#
# With `ragged=True`, each element of the output is packed into a row of bytes: a length, that much
# MessagePack, and zeros up to one of a few widths. It then travels and is cached as any other row.

_HEADER = 8  # the bytes of the length
_decode_element: Callable[[memoryview], tuple[Tree, list[Leaf], list[Buffer]]]
_decode_element = msgspec.msgpack.Decoder(
    tuple[Tree, list[Leaf], list[memoryview | list[bytes]]]
).decode


def pack_ragged(output: Any, rows: int) -> tuple[Layout, Array]:
    """Packs a model's output for this many rows, and returns its layout and its one leaf.

    Raises:
        ValueError: The output is no list with an element for each row, or one can't travel.
    """
    if not isinstance(output, (list, tuple)) or len(output) != rows:
        got = f"{len(output)} elements" if isinstance(output, (list, tuple)) else type(output)
        raise ValueError(f"with ragged=True, the output must be a list of {rows}; got {got}")
    elements = [_pack_element(element, row) for row, element in enumerate(output)]
    width = round_up(_HEADER + max(map(len, elements)))
    matrix = np.zeros((rows, width), np.uint8)
    for row, element in zip(matrix, elements, strict=True):
        row.data[:_HEADER] = len(element).to_bytes(_HEADER, "little")
        row.data[_HEADER : _HEADER + len(element)] = element
    return _ragged_layout(width), matrix


def _pack_element(element: Any, row: int) -> bytearray:
    described: list[Leaf] = []
    data: list[Buffer] = []
    tree = None
    try:
        tree, values = trees.flatten(element, sample=False, least=0)
        for dtype, array in map(read_any, values):
            described.append(Leaf(dtype, array.shape))
            data.append(copy_of(array, array.dtype, None))
    except UnsupportedValue as problem:
        problem.path = (row, *(list(trees.paths(tree))[len(data)] if tree else problem.path))
        raise ValueError(problem.describe("output")) from None
    return to_msgpack((tree, described, data))


def unpack_ragged(row: Array) -> tuple[Tree, list[Leaf], list[Array]]:
    """Returns one element's structure, the descriptions of its leaves, and new arrays of them."""
    size = int.from_bytes(row.data[:_HEADER], "little")
    tree, described, data = _decode_element(row.data[_HEADER : _HEADER + size])
    arrays = [
        text.array_of(own, shape) if dtype == TEXT else _ndarray(shape, STORAGE[dtype], own).copy()
        for (dtype, shape), own in zip(described, data, strict=True)
    ]
    return tree, described, arrays


def at_one_width(parts: Sequence[Rows]) -> Sequence[Rows]:
    """Widens ragged rows to one width, so that they can be joined. Others stay as they are."""
    if not parts or parts[0].layout.tree != RAGGED:
        return parts
    width = max(part.layout.row_bytes for part in parts)
    wide = [np.pad(p.arrays()[0], [(0, 0), (0, width - p.layout.row_bytes)]) for p in parts]
    return [Rows(_ragged_layout(width), len(array), (array.tobytes(),)) for array in wide]


def _ragged_layout(width: int) -> Layout:
    return layout_of(RAGGED, (Leaf("uint8", (width,)),))


# ---- Cache keys

Key = int | str | bytes
Keys = Key | Sequence[Key] | Array

_LONGEST_LITERAL = 128  # bytes; a longer row or key is known by its digest
_digest = xxhash.xxh3_128_digest


def cache_keys(rows: Rows, batched: bool, key: Keys | None, scope: bytes = b"") -> list[bytes]:
    """Returns the key under which each row's result is cached.

    That is the user's `key`, within `scope`. Without one, it is the row's layout and bytes.

    Raises:
        TypeError, ValueError: `key` is of the wrong type, or there is not one for each row.
    """
    if key is None:
        layout = rows.layout
        if rows.count != 1 or len(rows.leaves) != 1 or layout.texts:
            return _keys_by_content(rows)
        leaf = rows.leaves[0]  # the commonest call gets the same key without the loops
        return [layout.digest + (leaf if layout.row_bytes <= _LONGEST_LITERAL else _digest(leaf))]
    scope += rows.layout.scope
    if not batched:
        return [scope + _user_key(key)]
    if isinstance(key, (str, bytes)) or not hasattr(key, "__len__"):
        raise TypeError(f"with batched=True, key must hold one key per row, got {key!r}")
    keys: Any = key.tolist() if hasattr(key, "tolist") else key
    if len(keys) != rows.count:
        raise ValueError(f"key must hold one key per row: got {len(keys)} for {rows.count} rows")
    return [scope + _user_key(each) for each in keys]


def _keys_by_content(rows: Rows) -> list[bytes]:
    layout = rows.layout
    prefix, literal = layout.digest, layout.row_bytes <= _LONGEST_LITERAL and not layout.texts
    named = [_leaf_keys(rows, index, literal) for index in range(len(rows.leaves))]
    if len(named) == 1:
        return [prefix + name for name in named[0]]
    names = map(b"".join, zip(*named, strict=True))
    return [prefix + name for name in (names if literal else map(_digest, names))]


def _leaf_keys(rows: Rows, index: int, literal: bool) -> list[bytes]:
    """Returns each row's bytes in one leaf if `literal`, and otherwise their digest."""
    leaf = rows.leaves[index]
    if type(leaf) is list:  # MessagePack shows where one text ends and the next begins.
        return list(map(_digest, map(to_msgpack, rows.cells(index))))
    if rows.count == 1:
        return [bytes(leaf) if literal else _digest(leaf)]
    if len(leaf) < LARGE or literal:
        return rows.cells(index) if literal else list(map(_digest, rows.cells(index)))
    size, view = rows.layout.sizes[index], memoryview(leaf)
    return [_digest(view[start : start + size]) for start in range(0, len(view), size)]


def _user_key(key: object) -> bytes:
    """A tag for the type keeps 1, "1" and b"1" apart, and its case marks a digest."""
    if isinstance(key, str):
        tag, data = b"s", key.encode(errors="surrogatepass")
    elif isinstance(key, bytes):
        tag, data = b"b", key
    elif isinstance(key, (int, np.integer)):
        tag, data = b"i", b"%x" % int(key)
    else:
        raise TypeError(f"a key must be an int, str or bytes, got {type(key).__name__}")
    return tag + data if len(data) <= _LONGEST_LITERAL else tag.upper() + _digest(data)
