"""The memory and events that a batch uses on its way through a CUDA device.

A batch owns its slot from its launch until its results have been copied out. That one rule covers
every write-after-read hazard, so three waits are enough: compute for the upload, the download for
compute, and the host for the download.
"""

import functools
import itertools
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from prefetch._data import tensors
from prefetch._data.errors import BrokenError
from prefetch._data.flight import Output
from prefetch._data.layout import STORAGE, Array, Layout, clear_if_full
from prefetch._data.rows import Rows, columns, join_into
from prefetch._system import compat
from prefetch._system.pool import Pool
from prefetch._torch.cuda.streams import Streams

# Bytes. Up to this, a copy takes the device less time than queueing it on a stream of its own takes
# the host, so it is made in line with the pass.
SMALL = 512 << 10
# Seconds. A wait that was shorter last time is spun out, since waking from sleep would add much.
_SHORT_WAIT = 500e-6
# Events take time too, so of the passes that are shorter than this, only one in `_TIME_EVERY` is
# timed.
_ALWAYS_TIMED = 2e-3  # seconds
_TIME_EVERY = 32
_ALIGNMENT = 512  # what torch's own allocator gives, and kernels may assume
_MOST_VIEWS = 256
_WORTH_ITS_OWN_COPY = 2 << 10  # bytes in a part; smaller ones are quicker joined first

T = TypeVar("T")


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
    is_small: bool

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
        capacity = 1 << (max(size, _ALIGNMENT) - 1).bit_length()  # as the pinned allocator rounds
        host = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=True)
        with torch.cuda.stream(self._stream):
            device = torch.empty(capacity, dtype=torch.uint8, device=self._stream.device)
        # The block may have been freed by other code that torch has dealt the same stream. The
        # wait also raises after a fatal CUDA error, when freeing the old pinned memory would abort.
        tensors.wait_for_stream(self._stream)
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
        views = Views(host, device, host_leaves, device_leaves, host_bytes, kept, size <= SMALL)
        self._views[layout, rows] = views
        return views


class Results(NamedTuple):
    """Where a pass leaves its output."""

    layout: Layout
    views: Views
    arrays: list[Array]  # one per leaf, to be read once the download has ended


class Timing:
    """How long batches of one layout and size have lately taken."""

    def __init__(self) -> None:
        self.stages = 0.0, 0.0, 0.0  # the seconds of upload, compute and download, when last timed
        self.wait = math.inf  # the seconds for which the host last waited for one
        self.to_skip = 0  # batches, before the next is timed


class Slot:
    def __init__(self, streams: Streams, pool: Pool) -> None:
        self.pool = pool  # for results on their way out
        self.flight: SlotFlight | None = None
        self.inputs, self.outputs = Staging(streams.upload), Staging(streams.download)
        self._streams = streams
        # Generic events keep the GIL while they are recorded, but only CUDA's own can sleep.
        event: Callable[..., Any] = torch.cuda.Event
        if compat.CAN_GRAPH:
            event = functools.partial(torch.Event, streams.upload.device)
        self._marks = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(3)]
        self._timed: list[int] | None = None  # the stages that have been, if this batch is timed
        self._handover, self._spinning = event(), event()
        self._sleeping = self.done = torch.cuda.Event(blocking=True)

    def queue(
        self,
        compute: torch.cuda.Stream,
        inputs: Views | None,
        compute_pass: Callable[[], Results],
        timing: Timing,
    ) -> Results:
        """Queues a pass between the upload of its `inputs` and the download of its results.

        `compute` is the current stream. A large copy runs on another, beside other batches' passes.
        `inputs` is `None` for a graph that makes both copies itself.
        """
        self._timed = None if timing.to_skip else []
        timing.to_skip = max(0, timing.to_skip - 1)
        self.done = self._spinning if timing.wait < _SHORT_WAIT else self._sleeping
        stream = compute
        try:
            if inputs:
                if not inputs.is_small:
                    torch.cuda.set_stream(stream := self._streams.upload)
                self._stage(0, stream, inputs.upload)
                stream = self._hand_over(stream, compute)
            results = self._stage(1, stream, compute_pass)
            if inputs:
                if not results.views.is_small:
                    stream = self._hand_over(stream, self._streams.download)
                self._stage(2, stream, results.views.download)
            self.done.record(stream)
        finally:
            if stream is not compute:
                torch.cuda.set_stream(compute)
        return results

    def _stage(self, index: int, stream: torch.cuda.Stream, work: Callable[[], T]) -> T:
        if self._timed is None:
            return work()
        self._timed.append(index)
        start, end = self._marks[index]
        start.record(stream)
        result = work()
        end.record(stream)
        return result

    def _hand_over(self, old: torch.cuda.Stream, new: torch.cuda.Stream) -> torch.cuda.Stream:
        if new is not old:
            self._handover.record(old)
            self._handover.wait(new)
            torch.cuda.set_stream(new)
        return new

    def wait(self, timing: Timing) -> None:
        """Waits until the download has ended, and notes the batch's times."""
        began = perf_counter()
        if not self.done.query():
            self.done.synchronize()
        timing.wait = perf_counter() - began
        if self._timed:
            upload, compute, download = (
                start.elapsed_time(end) / 1000 if index in self._timed else 0.0
                for index, (start, end) in enumerate(self._marks)
            )
            timing.stages = upload, compute, download
            timing.to_skip = _TIME_EVERY - 1 if compute < _ALWAYS_TIMED else 0


class SlotFlight:
    """A batch in its slot. Landing it puts the slot back among the `free` ones."""

    def __init__(
        self, slot: Slot, free: list[Slot], results: Results, rows: int, timing: Timing
    ) -> None:
        self._slot, self._free = slot, free
        self._results, self._rows, self._timing = results, rows, timing
        self._output: Output | None = None
        self._has_landed = False
        slot.flight = self

    @property
    def layout(self) -> Layout:
        return self._results.layout

    def done(self) -> bool:
        try:
            return self._has_landed or bool(self._slot.done.query())
        except RuntimeError as error:
            raise fatal_cuda_error(error) from error

    def land(self) -> None:
        """Waits for the batch, and copies its results out of the slot, if there is memory."""
        slot, rows, (layout, _, arrays) = self._slot, self._rows, self._results
        try:
            slot.wait(self._timing)
        except RuntimeError as error:
            raise fatal_cuda_error(error) from error
        try:
            results = Rows.copied(layout, [array[:rows] for array in arrays], rows, slot.pool)
            self._output = Output(results, *self._timing.stages)
        except MemoryError:  # It is this batch's alone, so `result` raises it.
            pass
        self._has_landed, slot.flight = True, None
        self._free.append(slot)

    def result(self) -> Output:
        if not self._has_landed:
            self.land()
        if self._output is None:
            raise MemoryError
        return self._output


def fatal_cuda_error(error: RuntimeError) -> BrokenError:
    return BrokenError(f"a fatal CUDA error: {type(error).__name__}: {error}")
