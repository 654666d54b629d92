"""From many small samples to one with a batch axis, without a Python call for each.

It reads only types whose memory is at hand, so it never blocks, and runs none of the user's code.
"""

import sys
from operator import countOf, itemgetter
from typing import Any

import numpy as np

from prefetch._data import leaves
from prefetch._data.layout import Array
from prefetch._system.pool import LARGE

_LARGEST = 4 << 20  # bytes of a leaf, over all samples
_DEEPEST = 4  # containers within each other
_NUMBERS = {bool: "b", int: "i", float: "f"}  # with the kind of dtype that holds them exactly
_ndarray = np.ndarray


def stacked(samples: Any, depth: int = _DEEPEST) -> Any:
    """`None` unless they all have one structure, and each leaf one type, dtype and shape."""
    if type(samples) is _ndarray:
        return samples if _is_small(samples.nbytes // len(samples), len(samples)) else None
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if type(samples) is tensor:
        array = leaves.shared_array(samples)
        return None if array is None or stacked(array) is None else samples
    first = samples[0]
    if (kind := type(first)) is _ndarray:
        return _joined(samples)
    if countOf(map(type, samples), kind) != len(samples):
        return None
    if kind is tensor:
        array = _joined(list(map(leaves.shared_array, samples)))
        return None if array is None else leaves.tensors().wrap(array.copy())
    if kind in _NUMBERS or issubclass(kind, np.number):
        array = np.array(samples)
        return array if array.dtype.kind == _NUMBERS.get(kind, array.dtype.kind) else None
    if (
        kind not in (dict, tuple)
        or not depth
        or countOf(map(len, samples), len(first)) != len(samples)
    ):
        return None
    columns = {}
    for key in first if kind is dict else range(len(first)):
        try:
            columns[key] = stacked(list(map(itemgetter(key), samples)), depth - 1)
        except KeyError:
            return None
        if columns[key] is None:
            return None
    return columns if kind is dict else tuple(columns.values())


def _is_small(size: int, count: int) -> bool:
    return size < LARGE and size * count <= _LARGEST


def _joined(arrays: Any) -> Array | None:
    if (first := arrays[0]) is None or first.dtype.kind not in "biufc":
        return None
    dtype, shape = first.dtype, first.shape
    if not _is_small(first.nbytes, len(arrays)):
        return None
    data = [
        x.tobytes()
        for x in arrays
        if type(x) is _ndarray and (x.dtype is dtype or x.dtype == dtype) and x.shape == shape
    ]
    return (
        _ndarray((len(data), *shape), dtype, b"".join(data)) if len(data) == len(arrays) else None
    )
