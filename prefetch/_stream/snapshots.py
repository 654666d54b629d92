"""Copies of elements, for a source that may write its next element over the last.

Not `copy.deepcopy`, which would also copy an open file, an environment or a whole search tree.
"""

import copy
import dataclasses
from collections.abc import Iterable, MutableMapping
from typing import Any

import numpy as np

from prefetch._data.leaves import is_tensor, shared_array, tensors
from prefetch._data.tree import Args

_IMMUTABLE = frozenset([int, float, bool, str, bytes, type(None)])
_SMALL = 1 << 20  # bytes
_DEEPEST = 6  # containers within each other


class _Cycle(Exception):
    """A container holds itself."""


def snapshot(element: Any) -> Any:
    """The element with copies of its buffers, and of the containers around them."""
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
        """An element's member that leads into a cycle, as a node's parent does, stays as it is."""
        if id(container) in self._path:
            raise _Cycle
        own, depth = list(members), len(self._path)
        for place, member in enumerate(own if depth < _DEEPEST else ()):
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
        """Without a buffer it keeps its identity, like any other object."""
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
    """`None` if it is no buffer. A memory map counts as none, since it may be huge."""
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
