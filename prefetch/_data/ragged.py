"""`ragged=True`: each row's result is packed into bytes, so that it travels as any other row."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from prefetch._data import leaves, msgpack
from prefetch._data import tree as trees
from prefetch._data.layout import STORAGE, Array, Layout, Leaf, layout_of, round_up
from prefetch._data.rows import Rows
from prefetch._data.tree import RAGGED, Tree, Unusable

_HEADER = 8  # bytes, with the length of what follows
_decode = msgspec.msgpack.Decoder(tuple[Tree, list[Leaf], list[memoryview]]).decode


def pack(output: Any, rows: int) -> tuple[Layout, Array]:
    """Or `ValueError`."""
    if not isinstance(output, (list, tuple)) or len(output) != rows:
        got = f"{len(output)} elements" if isinstance(output, (list, tuple)) else type(output)
        raise ValueError(f"with ragged=True, the output must be a list of {rows}; got {got}")
    elements = [_packed(element, row) for row, element in enumerate(output)]
    width = round_up(_HEADER + max(map(len, elements)))
    matrix = np.zeros((rows, width), np.uint8)
    for row, element in zip(matrix, elements, strict=True):
        row.data[:_HEADER] = len(element).to_bytes(_HEADER, "little")
        row.data[_HEADER : _HEADER + len(element)] = element
    return _layout(width), matrix


def _packed(element: Any, row: int) -> bytearray:
    described: list[Leaf] = []
    data: list[bytes] = []
    tree = None
    try:
        tree, values = trees.flatten(element, sample=False, least=0)
        for dtype, array in map(leaves.read, values):
            described.append(Leaf(dtype, array.shape))
            data.append(array.tobytes())
    except Unusable as problem:
        problem.path = (row, *(list(trees.paths(tree))[len(data)] if tree else problem.path))
        raise ValueError(problem.describe("output")) from None
    return msgpack.encode((tree, described, data))


def unpack(row: Array) -> tuple[Tree, list[Leaf], list[Array]]:
    """The arrays are new."""
    size = int.from_bytes(row.data[:_HEADER], "little")
    tree, described, data = _decode(row.data[_HEADER : _HEADER + size])
    pairs = zip(described, data, strict=True)
    return tree, described, [np.ndarray(x.shape, STORAGE[x.dtype], b).copy() for x, b in pairs]


def evened(parts: Sequence[Rows]) -> Sequence[Rows]:
    """Ragged rows at one width, so that they can be joined. Others stay as they are."""
    if not parts or parts[0].layout.tree != RAGGED:
        return parts
    width = max(part.layout.row_bytes for part in parts)
    wide = [np.pad(p.arrays()[0], [(0, 0), (0, width - p.layout.row_bytes)]) for p in parts]
    return [Rows(_layout(width), len(array), (array.tobytes(),)) for array in wide]


def _layout(width: int) -> Layout:
    return layout_of(RAGGED, (Leaf("uint8", (width,)),))
