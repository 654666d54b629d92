"""`dtype`: which floating leaves are cast, and to what."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from prefetch._data.layout import FLOATS, Casts, Layout, Leaf, layout_of
from prefetch._data.rows import Rows


def to(dtypes: Sequence[str], floats: str | None) -> Casts:
    """Those that give every floating leaf this dtype."""
    return _tidy([floats if floats and x in FLOATS and x != floats else "" for x in dtypes])


def candidates(dtypes: Sequence[str], floats: str) -> list[Casts]:
    """For a model whose weights are `floats`, from none to all. NumPy's float64 is the usual
    trouble, and a model in half precision may have parts in float32."""
    narrowed = _tidy(["float32" if x == "float64" != floats else "" for x in dtypes])
    return list(dict.fromkeys([(), narrowed, to(dtypes, floats)]))


def milder(dtypes: Sequence[str], casts: Casts, index: int) -> Iterator[Casts]:
    """The same with less rounding of one leaf, the least first."""
    if casts and casts[index]:
        halfway = ["float32"] if dtypes[index] == "float64" and casts[index] != "float32" else []
        for name in "", *halfway:
            yield _tidy([*casts[:index], name, *casts[index + 1 :]])


def _tidy(names: list[str]) -> Casts:
    return tuple(names) if any(names) else ()


def applied(rows: Rows, casts: Casts) -> Rows:
    """float64 becomes float32 here, so that such samples and float32 ones use the same graphs.

    The rest is left in the layout, for the device.
    """
    if not casts:
        return rows
    layout, narrowed = _layout_after(rows.layout, casts)
    buffers = list(rows.leaves)
    for index in narrowed:
        buffers[index] = np.frombuffer(buffers[index], np.float64).astype(np.float32).tobytes()
    return Rows(layout, rows.count, tuple(buffers))


@functools.lru_cache(1024)
def _layout_after(layout: Layout, casts: Casts) -> tuple[Layout, list[int]]:
    leaves, left = list(layout.leaves), list(casts)
    narrowed = [n for n, leaf in enumerate(leaves) if casts[n] and leaf.dtype == "float64"]
    for index in narrowed:
        leaves[index] = Leaf("float32", leaves[index].shape)
        left[index] = "" if casts[index] == "float32" else casts[index]
    return layout_of(layout.tree, tuple(leaves), layout.target, _tidy(left)), narrowed
