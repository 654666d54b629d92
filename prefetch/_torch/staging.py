"""Reused pinned and device memory for one direction of one batch."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from prefetch._data.layout import STORAGE, Array, Layout, clear_if_full
from prefetch._data.rows import Rows, columns, join_into
from prefetch._torch import tensors

_ALIGNMENT = 512  # what torch's own allocator gives, and kernels may assume
_MAX_VIEWS = 256
_WORTH_ITS_OWN_COPY = 2 << 10  # bytes in a part; smaller ones are quicker joined first


def offsets(layout: Layout, rows: int) -> list[int]:
    """Where each leaf's rows start in a flat buffer; last, the buffer's size."""
    sizes = (-(-size * rows // _ALIGNMENT) * _ALIGNMENT for size in layout.sizes)
    return list(itertools.accumulate(sizes, initial=0))


def _leaf_views(flat: torch.Tensor, layout: Layout, rows: int) -> list[torch.Tensor]:
    return [
        flat[start : start + size * rows].view(tensors.DTYPES[dtype]).view(rows, *shape)
        for start, size, (dtype, shape) in zip(
            offsets(layout, rows), layout.sizes, layout.leaves, strict=False
        )
    ]


def _anchors(*targets: torch.Tensor) -> list[torch.Tensor]:
    """Views to keep beside tensors that are copied into. These must not be views themselves.

    While only Python refers to a tensor, torch takes the GIL again in the middle of each copy.
    """
    return [target.view_as(target) for target in targets]


class Views(NamedTuple):
    """A batch's place in both memories. One flat copy moves all its leaves."""

    host: torch.Tensor
    device: torch.Tensor
    host_leaves: list[Array]
    device_leaves: list[torch.Tensor]
    host_bytes: list[memoryview]  # of each leaf
    anchors: list[torch.Tensor]

    def fill(self, parts: list[Rows]) -> None:
        """Copy rows into the pinned memory."""
        for target, buffers in zip(self.host_bytes, columns(parts), strict=True):
            small = len(target) < len(buffers) * _WORTH_ITS_OWN_COPY
            join_into(target, [b"".join(buffers)] if small else buffers)

    def upload(self) -> None:
        self.device.copy_(self.host, non_blocking=True)

    def download(self) -> None:
        self.host.copy_(self.device, non_blocking=True)

    def for_the_model(self) -> list[torch.Tensor]:
        """New tensors on the same memory, since a model may reshape its input in place."""
        return [leaf.detach() for leaf in self.device_leaves]


def _pinned(size: int) -> torch.Tensor:
    """Pinned memory that torch's allocator does not recognise in a copy, by its offset.

    Freeing memory that it has seen copied records an event, which after a fatal CUDA error aborts
    the process. The slot rule makes that event needless.
    """
    block = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.from_numpy(block.numpy()[_ALIGNMENT:])


class Staging:
    """Only ever grows, so all shapes together take the memory of the largest."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        """`stream` only copies, so its cache holds no block of a pass that this would pin down."""
        self._stream = stream
        self._capacity = -1
        self._host = self._device = torch.empty(0)
        self._views: dict[tuple[Layout, int], Views] = {}

    def reserve(self, size: int) -> None:
        """Only while no work that uses this memory is in flight."""
        if size <= self._capacity:
            return
        # The pinned allocator rounds up to a power of two, of which `_pinned` skips the start.
        capacity = max(size, (1 << max(size - 1, _ALIGNMENT).bit_length()) - _ALIGNMENT)
        host = _pinned(capacity)
        with torch.cuda.stream(self._stream):
            device = torch.empty(capacity, dtype=torch.uint8, device=self._stream.device)
        # The block may have been freed by other code that torch has dealt the same stream.
        torch.cuda.current_stream().wait_stream(self._stream)
        self._host, self._device, self._capacity = host, device, capacity
        self._views.clear()

    def knows(self, layout: Layout, rows: int) -> bool:
        return (layout, rows) in self._views

    def views(self, layout: Layout, rows: int) -> Views:
        """Kept, since every slice of a tensor gives up the GIL."""
        if known := self._views.get((layout, rows)):
            return known
        *starts, size = offsets(layout, rows)
        self.reserve(size)
        clear_if_full(self._views, _MAX_VIEWS)
        host, device = self._host[:size].detach(), self._device[:size].detach()
        memory = host.numpy()
        host_leaves: list[Array] = [
            np.ndarray((rows, *shape), STORAGE[dtype], memory, start)
            for start, (dtype, shape) in zip(starts, layout.leaves, strict=True)
        ]
        device_leaves = [leaf.detach() for leaf in _leaf_views(device, layout, rows)]
        kept = _anchors(host, device, *device_leaves)
        spans = zip(starts, layout.sizes, strict=True)
        host_bytes = [memory.data[start : start + rows * row_bytes] for start, row_bytes in spans]
        views = Views(host, device, host_leaves, device_leaves, host_bytes, kept)
        self._views[layout, rows] = views
        return views
