"""What a stream can tell of its source, and of its elements, without running the user's code."""

import copy
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from prefetch._data.arguments import Args
from prefetch._data.leaves import is_tensor, shared_array, tensors
from prefetch._system.signals import reraise_interruption

_BY_INDEX = type(iter(np.zeros(1)))  # Python's own, for whatever has only `__getitem__`
_FIXED = list, tuple, range, np.ndarray
_OVER_THE_FIXED: tuple[type, ...] = type(iter([])), type(iter(()))
_IMMUTABLE = frozenset([int, float, bool, str, bytes, type(None)])
_SMALL = 1 << 20  # bytes
_DEEPEST = 16  # containers within each other, so that one which holds itself comes to an end


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except Exception as error:  # a DataLoader's `__len__` may raise, and a long range's does
        reraise_interruption(error)
        return None


def iterator_from(source: Iterable[Any], start: int) -> tuple[Iterator[Any], int]:
    """With the count of elements still to be skipped. A data set loads none of those it skips."""
    iterator = iter(source)
    if start and type(iterator) in (_BY_INDEX, *_OVER_THE_FIXED) and iterator is not source:
        iterator.__setstate__(start)  # type: ignore[attr-defined]
        return iterator, 0
    return iterator, start


def is_in_hand(source: Any) -> bool:
    """Whether slicing it can't block. A memory map is an array of another class."""
    return type(source) in _FIXED or is_tensor(source)


def may_refill(source: Any) -> bool:
    """Whether it may write its next element over an earlier one, as cameras and simulators do."""
    if is_in_hand(source) or isinstance(source, (np.memmap, *_OVER_THE_FIXED)):
        return False
    # A DataLoader stacks each batch anew, and its batches are too large to copy for nothing.
    default_collate = getattr(sys.modules.get("torch.utils.data"), "default_collate", False)
    return getattr(source, "collate_fn", None) is not default_collate


def snapshot(value: Any, depth: int = _DEEPEST) -> Any:
    """The value with copies of its buffers, and of the containers around them.

    Not `copy.deepcopy`, which would also copy an open file, an environment or a search tree.
    """
    if type(value) in _IMMUTABLE or not depth:
        return value
    if type(value) is np.ndarray and value.nbytes < _SMALL and value.dtype.kind in "biufc":
        # `copy` gives up the GIL, and a busy reader would then keep it for 5 ms.
        return np.ndarray(value.shape, value.dtype, bytearray(value.tobytes()))
    if isinstance(value, (np.ndarray, bytearray)):
        return value if isinstance(value, np.memmap) else copy.copy(value)
    if is_tensor(value):
        array = shared_array(value) if type(value).__name__ == "Tensor" else None
        return value.clone() if array is None else tensors().wrap(snapshot(array))
    if isinstance(value, memoryview):
        return np.array(value).data
    if type(value) is list or type(value) is tuple:
        return type(value)([snapshot(each, depth - 1) for each in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([snapshot(each, depth - 1) for each in value])
    if type(value) is dict:
        return _snapshots(value, depth)
    if type(value) is Args:
        return Args(snapshot(value.positional, depth), _snapshots(value.named, depth))
    if isinstance(value, MutableMapping) and hasattr(value, "copy"):
        (mapping := value.copy()).update(_snapshots(value, depth))
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _with_own_buffers(value)
    return value


def _snapshots(mapping: Mapping[Any, Any], depth: int) -> dict[Any, Any]:
    return {key: snapshot(each, depth - 1) for key, each in mapping.items()}


def _with_own_buffers(record: Any) -> Any:
    """A dataclass may be a node of a tree, so only the arrays directly in it make it a copy."""
    fields = {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
    buffers = {name: x for name, x in fields.items() if isinstance(x, np.ndarray) or is_tensor(x)}
    own = copy.copy(record) if buffers else record
    for name, buffer in buffers.items():
        object.__setattr__(own, name, snapshot(buffer))  # it may be frozen
    return own
