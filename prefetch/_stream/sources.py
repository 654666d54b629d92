"""What a stream can tell of its source without reading it, and copies of its elements.

A camera or a simulator may write its next element over the last. The stream reads ahead, so it must
take a `snapshot` of each element of such a source.
"""

import copy
import dataclasses
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np

from prefetch._data.leaves import is_tensor, shared_array, tensors
from prefetch._data.tree import Args
from prefetch._system.signals import reraise_interruption

# The type of the iterator that Python makes for whatever has only `__getitem__`.
_BY_INDEX = type(iter(np.zeros(1)))
_SEQUENCES = list, tuple, range, np.ndarray
_SEQUENCE_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(()))


def length_of(source: Any) -> int | None:
    """Returns the source's length, or `None` if it has none."""
    try:
        return len(source)
    except Exception as error:  # a DataLoader's `__len__` may raise, and a long range's does
        reraise_interruption(error)
        return None


def iterator_from(source: Iterable[Any], start: int) -> tuple[Iterator[Any], int]:
    """Returns an iterator, and how many of its elements must be skipped to reach `start`.

    One that goes by index is moved there at once, so that a data set loads none of those before.
    """
    iterator = iter(source)
    if start and type(iterator) in (_BY_INDEX, *_SEQUENCE_ITERATORS) and iterator is not source:
        iterator.__setstate__(start)  # type: ignore[attr-defined]
        return iterator, 0
    return iterator, start


def is_in_memory(source: Any) -> bool:
    """Whether slicing the source can't block. A memory map can, and its class is another."""
    return type(source) in _SEQUENCES or shared_array(source) is not None


def may_overwrite(source: Any) -> bool:
    """Whether it may write its next element over an earlier one, as cameras and simulators do."""
    if (
        is_in_memory(source)
        or is_tensor(source)
        or isinstance(source, (np.memmap, *_SEQUENCE_ITERATORS))
    ):
        return False
    # A DataLoader stacks each batch anew, and its batches are too large to copy for nothing.
    default_collate = getattr(sys.modules.get("torch.utils.data"), "default_collate", False)
    return getattr(source, "collate_fn", None) is not default_collate


# ---- Snapshots of elements

_IMMUTABLE = frozenset([int, float, bool, str, bytes, type(None)])
_SMALL = 1 << 20  # bytes
# Containers that are nested more deeply than this are not searched for buffers.
_DEEPEST = 6


class _Cycle(Exception):
    """A container holds itself."""


def snapshot(element: Any) -> Any:
    """Returns the element with copies of its buffers, and of the containers around them.

    `copy.deepcopy` would also copy an open file, an environment or a whole search tree.
    """
    return element if type(element) in _IMMUTABLE else _Copier().copied(element)


class _Copier:
    def __init__(self) -> None:
        self._path: list[int] = []  # the ids of the containers around the value in hand
        self._buffers = 0  # copied so far

    def copied(self, value: Any) -> Any:
        if (buffer := _copy_of_a_buffer(value)) is not None:
            self._buffers += 1
            return buffer
        if type(value) is list or type(value) is tuple:
            return type(value)(self._members(value, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self._members(value, value))
        if type(value) is Args:
            return Args(*self._members(value, [value.positional, value.named]))
        if isinstance(value, MutableMapping) and hasattr(value, "copy"):
            mapping = value.copy()
            for key, member in zip(value, self._members(value, value.values()), strict=True):
                mapping[key] = member
            return mapping
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._record(value)
        return value

    def _members(self, container: Any, members: Iterable[Any]) -> list[Any]:
        """Copies a container's members.

        One of the element's own members that leads into a cycle, as a node's parent does, is kept.
        """
        if id(container) in self._path:
            raise _Cycle
        own, depth = list(members), len(self._path)
        if depth >= _DEEPEST:
            return own
        for place, member in enumerate(own):
            if type(member) not in _IMMUTABLE:
                self._path[depth:] = [id(container)]
                try:
                    own[place] = self.copied(member)
                except _Cycle:
                    if depth:
                        raise
        del self._path[depth:]
        return own

    def _record(self, record: Any) -> Any:
        """Copies a dataclass that has a buffer. One without is kept, like any other object."""
        names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
        before = self._buffers
        members = self._members(record, [getattr(record, name) for name in names])
        if self._buffers == before:
            return record
        own = copy.copy(record)
        for name, member in zip(names, members, strict=True):
            object.__setattr__(own, name, member)  # it may be frozen
        return own


def _copy_of_a_buffer(value: Any) -> Any:
    """Returns a copy, or `None` if it is no buffer. A memory map may be huge, and is none."""
    if type(value) is np.ndarray and value.nbytes < _SMALL and value.dtype.kind in "biufc":
        # `copy` gives up the GIL, and a busy reader would then keep it for 5 ms.
        return np.ndarray(value.shape, value.dtype, bytearray(value.tobytes()))
    if isinstance(value, (np.ndarray, bytearray)) and not isinstance(value, np.memmap):
        return copy.copy(value)
    if isinstance(value, memoryview):
        return np.array(value).data
    if not is_tensor(value):
        return None
    array = shared_array(value) if type(value).__name__ == "Tensor" else None
    return value.clone() if array is None else tensors().wrap(_copy_of_a_buffer(array))
