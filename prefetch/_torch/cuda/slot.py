"""The streams, memory and events that a batch uses on its way through a CUDA device.

A batch owns its slot from its launch until its results have been copied out. That one rule covers
every write-after-read hazard, so three waits are enough: compute for the upload, the download for
compute, and the host for the download.
"""

import functools
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from prefetch._data import tensors
from prefetch._data.errors import BrokenError
from prefetch._data.flight import Output
from prefetch._data.layout import STORAGE, Array, Layout, clear_if_full
from prefetch._data.rows import Rows, columns, join_into
from prefetch._system import compat
from prefetch._system.pool import Pool

_POOLED = 32  # streams of one priority, which torch deals out in turn
_ALIGNMENT = 512  # what torch's own allocator gives, and kernels may assume
_MOST_VIEWS = 256
_WORTH_ITS_OWN_COPY = 2 << 10  # bytes in a part; smaller ones are quicker joined first


class Streams(NamedTuple):
    upload: torch.cuda.Stream
    compute: torch.cuda.Stream
    download: torch.cuda.Stream
    workspace_pool: Any  # where cuBLAS keeps the workspace of graphs captured on these streams


_streams_lock = threading.Lock()
_idle: defaultdict[torch.device, list[Streams]] = defaultdict(list)
_taken: set[torch.cuda.Stream] = set()


def borrow_streams(device: torch.device) -> Streams:
    """Returns a pipeline's three streams, which are a closed engine's if there are any.

    Before 2.15, torch keeps a cuBLAS workspace for every stream that has run a matrix product, and
    never frees it. With new streams for each engine, every closed one would leave 32 MiB behind.
    """
    with _streams_lock:
        if _idle[device]:
            return _idle[device].pop()
        upload, compute, download = (_unshared(device) for _ in range(3))
    return Streams(upload, compute, download, torch.cuda.graph_pool_handle())


def give_back_streams(streams: Streams) -> None:
    """Call this only once they are idle, and their graphs are gone."""
    with _streams_lock:
        _idle[streams.compute.device].append(streams)


def _unshared(device: torch.device) -> torch.cuda.Stream:
    """A stream that no engine has. It is from the high-priority pool, which users seldom use."""
    for _ in range(_POOLED):
        stream = torch.cuda.Stream(device, priority=-1)
        if stream not in _taken:
            break
    _taken.add(stream)
    return stream


def offsets(layout: Layout, rows: int) -> list[int]:
    """Where each leaf's rows start in a flat buffer, followed by the buffer's size."""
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
            if target:  # A leaf of text has no place here.
                small = len(target) < len(buffers) * _WORTH_ITS_OWN_COPY
                join_into(target, [b"".join(buffers)] if small else buffers)

    def upload(self) -> None:
        self.device.copy_(self.host, non_blocking=True)

    def download(self) -> None:
        self.host.copy_(self.device, non_blocking=True)

    def for_the_model(self) -> list[Any]:
        """New tensors on the same memory, since a model may reshape its input in place."""
        return [leaf.detach() for leaf in self.device_leaves]


def _pinned(size: int) -> torch.Tensor:
    """Allocates pinned memory, at an offset so that torch's allocator won't recognise it in a copy.

    Freeing memory that the allocator has seen copied records an event, which after a fatal CUDA
    error aborts the process. The slot rule makes that event needless.
    """
    block = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.from_numpy(block.numpy()[_ALIGNMENT:])


class Staging:
    """Pinned and device memory for one direction of one slot.

    It only ever grows, so all shapes together take the memory of the largest.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        """Device memory is allocated on `stream`, which must only be used for copies.

        On the compute stream, it could be cut from a pass's large cached block, and keep all of
        that.
        """
        self._stream = stream
        self._capacity = -1
        self._host = self._device = torch.empty(0)
        self._views: dict[tuple[Layout, int], Views] = {}

    def reserve(self, size: int) -> None:
        """Makes room for `size` bytes. No work that uses this memory may be in flight."""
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
        """The place of such a batch. It is cached, since slicing a tensor gives up the GIL."""
        if known := self._views.get((layout, rows)):
            return known
        *starts, size = offsets(layout, rows)
        self.reserve(size)
        clear_if_full(self._views, _MOST_VIEWS)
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


class Results(NamedTuple):
    """Where a pass leaves its output."""

    layout: Layout
    views: Views
    arrays: list[Array]  # one per leaf, to be read once the download has ended


class Slot:
    def __init__(self, streams: Streams, pool: Pool) -> None:
        self.pool = pool  # for results on their way out
        self._streams = streams
        self.inputs, self.outputs = Staging(streams.upload), Staging(streams.download)
        # Generic events keep the GIL, but only CUDA's own can sleep rather than spin, or be
        # recorded by a graph.
        event: Callable[[], Any] = functools.partial(torch.cuda.Event, enable_timing=True)
        if compat.CAN_GRAPH:
            event = functools.partial(torch.Event, streams.compute.device, enable_timing=True)
        in_graphs = {"external": True} if compat.CAN_GRAPH else {}
        self._uploading, self._computing, self._downloading = event(), event(), event()
        self._uploaded, self._computed, self._downloaded = event(), event(), event()
        self.started = torch.cuda.Event(enable_timing=True, **in_graphs)
        self.done = torch.cuda.Event(enable_timing=True, blocking=True, **in_graphs)

    def overlap(self, inputs: Views, compute_pass: Callable[[], Results]) -> Results:
        """Queue a pass between an upload and a download, each on its own stream."""
        upload, compute, download, _ = self._streams
        try:
            torch.cuda.set_stream(upload)
            self._uploading.record(upload)
            inputs.upload()
            self._uploaded.record(upload)

            torch.cuda.set_stream(compute)
            self._uploaded.wait(compute)
            self._computing.record(compute)
            results = compute_pass()
            self._computed.record(compute)

            torch.cuda.set_stream(download)
            self._computed.wait(download)
            self._downloading.record(download)
            results.views.download()
            self._downloaded.record(download)
            self.done.record(download)
        finally:
            torch.cuda.set_stream(compute)
        return results

    def seconds(self, overlapped: bool) -> tuple[float, float, float]:
        """The times of upload, compute and download. Copies inside a graph count as compute."""
        if not overlapped:
            return 0.0, self.started.elapsed_time(self.done) / 1000, 0.0
        return (
            self._uploading.elapsed_time(self._uploaded) / 1000,
            self._computing.elapsed_time(self._computed) / 1000,
            self._downloading.elapsed_time(self._downloaded) / 1000,
        )


class SlotFlight:
    """A batch in its slot. Taking its result puts the slot back among the `free` ones."""

    def __init__(
        self, slot: Slot, free: deque[Slot], results: Results, rows: int, overlapped: bool
    ) -> None:
        self._slot, self._free = slot, free
        self._results, self._rows, self._overlapped = results, rows, overlapped

    @property
    def layout(self) -> Layout:
        return self._results.layout

    def done(self) -> bool:
        try:
            return bool(self._slot.done.query())
        except RuntimeError as error:
            raise fatal_cuda_error(error) from error

    def result(self) -> Output:
        slot, rows, (layout, _, arrays) = self._slot, self._rows, self._results
        try:
            if not self.done():
                slot.done.synchronize()
            seconds = slot.seconds(self._overlapped)
        except RuntimeError as error:
            raise fatal_cuda_error(error) from error
        results = Rows.copied(layout, [array[:rows] for array in arrays], rows, slot.pool)
        self._free.append(slot)
        return Output(results, *seconds)


def fatal_cuda_error(error: RuntimeError) -> BrokenError:
    return BrokenError(f"a fatal CUDA error: {type(error).__name__}: {error}")
