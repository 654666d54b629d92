"""Reused pinned and device memory for one direction of one batch."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from prefetch._values import tensors
from prefetch._values.layout import STORAGE, Array, Bytes, Layout

_ALIGNMENT = 512  # what torch's own allocator gives, and kernels may assume
_MAX_VIEWS = 256


def offsets(layout: Layout, rows: int) -> list[int]:
    """Where each leaf's rows start in a flat buffer; last, the buffer's size."""
    sizes = (-(-size * rows // _ALIGNMENT) * _ALIGNMENT for size in layout.sizes)
    return list(itertools.accumulate(sizes, initial=0))


def leaf_views(flat: torch.Tensor, layout: Layout, rows: int) -> list[torch.Tensor]:
    return [
        flat[start : start + size * rows].view(tensors.DTYPES[dtype]).view(rows, *shape)
        for start, size, (dtype, shape) in zip(
            offsets(layout, rows), layout.sizes, layout.leaves, strict=False
        )
    ]


def anchors(*targets: torch.Tensor) -> list[torch.Tensor]:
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
    host_bytes: memoryview
    anchors: list[torch.Tensor]

    def fill(self, layout: Layout, parts: list[Bytes], rows: int) -> None:
        if len(layout.leaves) > 1:
            layout.unpack_into(b"".join(parts), rows, self.host_leaves)
            return
        start = 0
        for part in parts:
            self.host_bytes[start : start + len(part)] = part
            start += len(part)


class Staging:
    """Only ever grows, so all shapes together take the memory of the largest."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        """`stream` is the first to write the device memory."""
        self._stream = stream
        self._capacity = -1
        self._host = self._device = torch.empty(0)
        self._views: dict[tuple[Layout, int], Views] = {}

    def reserve(self, size: int) -> None:
        """Only while no work that uses this memory is in flight."""
        if size <= self._capacity:
            return
        capacity = 1 << max(size - 1, _ALIGNMENT).bit_length()  # as the pinned allocator rounds
        host = torch.empty(capacity, dtype=torch.uint8, pin_memory=True)
        # From the writer's own pool: a block freed on another stream may still be in use there.
        with torch.cuda.stream(self._stream):
            device = torch.empty(capacity, dtype=torch.uint8, device=self._stream.device)
        self._host, self._device, self._capacity = host, device, capacity
        self._views.clear()

    def known_views(self, layout: Layout, rows: int) -> Views | None:
        return self._views.get((layout, rows))

    def make_views(self, layout: Layout, rows: int) -> Views:
        """Kept, since every slice of a tensor gives up the GIL."""
        *starts, size = offsets(layout, rows)
        self.reserve(size)
        if len(self._views) >= _MAX_VIEWS:
            self._views.clear()
        host, device = self._host[:size].detach(), self._device[:size].detach()
        memory = host.numpy()
        host_leaves: list[Array] = [
            np.ndarray((rows, *shape), STORAGE[dtype], memory, start)
            for start, (dtype, shape) in zip(starts, layout.leaves, strict=True)
        ]
        device_leaves = [leaf.detach() for leaf in leaf_views(device, layout, rows)]
        kept = anchors(host, device, *device_leaves)
        views = Views(host, device, host_leaves, device_leaves, memory.data, kept)
        self._views[layout, rows] = views
        return views
