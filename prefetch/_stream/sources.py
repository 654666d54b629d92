"""What a stream can tell of its source without reading it."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prefetch._data.leaves import is_tensor, shared_array
from prefetch._system.signals import reraise_interruption

_BY_INDEX = type(iter(np.zeros(1)))  # Python's own, for whatever has only `__getitem__`
_FIXED = list, tuple, range, np.ndarray
_OVER_THE_FIXED: tuple[type, ...] = type(iter([])), type(iter(()))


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
    return type(source) in _FIXED or shared_array(source) is not None


def may_refill(source: Any) -> bool:
    """Whether it may write its next element over an earlier one, as cameras and simulators do."""
    if is_in_hand(source) or is_tensor(source) or isinstance(source, (np.memmap, *_OVER_THE_FIXED)):
        return False
    # A DataLoader stacks each batch anew, and its batches are too large to copy for nothing.
    default_collate = getattr(sys.modules.get("torch.utils.data"), "default_collate", False)
    return getattr(source, "collate_fn", None) is not default_collate
