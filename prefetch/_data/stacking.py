"""From many small samples to one with a batch axis, without a Python call for each.

It reads only types whose memory is at hand, so it never blocks, and runs none of the user's code.
"""

import sys
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np

from prefetch._data import leaves
from prefetch._data.layout import Array
from prefetch._system.pool import LARGE

_LARGEST = 4 << 20  # bytes of a leaf, over all samples
_DEEPEST = 4  # containers within each other
_NUMBERS = {bool: "b", int: "i", float: "f"}  # with the kind of dtype that holds them exactly
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")
_ndarray = np.ndarray


def stacked(samples: Any, depth: int = _DEEPEST) -> Any:
    """`None` unless they all have one structure, and each leaf one type, dtype and shape."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if type(samples) in (_ndarray, tensor):
        array = samples if type(samples) is _ndarray else leaves.shared_array(samples)
        fits = array is not None and array.nbytes <= min(_LARGEST, LARGE * len(array) - 1)
        return samples if fits else None
    first = samples[0]
    if countOf(map(type, samples), kind := type(first)) != len(samples):
        return None
    if kind is _ndarray:
        return _joined(samples)
    if kind is tensor:
        arrays = list(map(leaves.shared_array, samples))
        array = _joined(arrays) if countOf(map(type, arrays), _ndarray) == len(arrays) else None
        return None if array is None else leaves.tensors().wrap(array)
    if kind in _NUMBERS or issubclass(kind, (np.number, np.bool_)):
        array = np.array(samples)
        return array if array.dtype.kind == _NUMBERS.get(kind, array.dtype.kind) else None
    if kind in (dict, tuple) and depth and countOf(map(len, samples), len(first)) == len(samples):
        return _by_member(samples, depth - 1)
    return None


def _by_member(samples: Any, depth: int) -> Any:
    columns, named = {}, type(samples[0]) is dict
    for key in samples[0] if named else range(len(samples[0])):
        try:
            columns[key] = stacked(list(map(itemgetter(key), samples)), depth)
        except KeyError:
            return None
        if columns[key] is None:
            return None
    return columns if named else tuple(columns.values())


def _joined(arrays: Any) -> Array | None:
    """Not `np.stack`, which takes five times as long, gives up the GIL, and mixes dtypes."""
    first, count = arrays[0], len(arrays)
    dtype, shape = first.dtype, first.shape
    if dtype.kind not in "biufc" or first.nbytes >= LARGE or first.nbytes * count > _LARGEST:
        return None
    if countOf(map(_DTYPE, arrays), dtype) + countOf(map(_SHAPE, arrays), shape) < 2 * count:
        return None
    try:
        data = bytearray().join(arrays)
    except TypeError:  # one of them is not contiguous
        data = bytearray().join(map(_ndarray.tobytes, arrays))
    return _ndarray((count, *shape), dtype, data)
