"""Follows which memory has been computed from a pass's input, operator by operator.

State that a mask multiplies by zero shows in no answer, but it shows here.
"""

import weakref
from collections.abc import Iterable

import torch

from prefetch._torch.holders import memory_of

Span = tuple[int, int]  # of a storage's bytes, from a tensor's first to its last


class Derived:
    """Memory whose values come from some source."""

    def __init__(self) -> None:
        # Weakly, since the address of a tensor that has gone is used again.
        self._spans = weakref.WeakKeyDictionary[torch.UntypedStorage, set[Span]]()

    def copy(self) -> "Derived":
        made = Derived()
        made._spans.update({storage: spans.copy() for storage, spans in self._spans.items()})
        return made

    def memory(self) -> set[int]:
        """As `memory_of` names it."""
        return {storage.data_ptr() for storage, spans in self._spans.items() if spans}

    def overlaps(self, tensors: Iterable[torch.Tensor]) -> bool:
        for tensor in filter(memory_of, tensors):
            if spans := self._spans.get(tensor.untyped_storage()):
                start, stop = _span_of(tensor)
                if any(first < stop and start < last for first, last in spans):
                    return True
        return False

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in filter(memory_of, tensors):
            self._spans.setdefault(tensor.untyped_storage(), set()).add(_span_of(tensor))

    def discard(self, tensors: Iterable[torch.Tensor]) -> None:
        """They have been overwritten. The rest of a buffer that they are part of has not."""
        for tensor in filter(memory_of, tensors):
            (start, stop), storage = _span_of(tensor), tensor.untyped_storage()
            spans = self._spans.get(storage, ())
            before = {(first, min(last, start)) for first, last in spans if first < start}
            after = {(max(first, stop), last) for first, last in spans if last > stop}
            self._spans[storage] = before | after


def _span_of(tensor: torch.Tensor) -> Span:
    if tensor.is_nested:  # which has no strides
        return 0, tensor.untyped_storage().nbytes()
    steps = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, length = int(tensor.storage_offset()), steps + 1 if tensor.numel() else 0
    return start * tensor.itemsize, (start + length) * tensor.itemsize
