"""The CUDA pipeline: uploads, compute and downloads on three streams, ordered by events.

A batch owns a slot from its launch until its results have been copied out. That one rule covers
every write-after-read hazard, so three waits are enough: compute for the upload, the download for
compute, and the host for the download. The compute stream is the inference thread's current one.
"""

import ctypes
import threading
from collections import deque

import torch

from prefetch._device.graphs import Graphs
from prefetch._device.host import Forward
from prefetch._device.outputs import Output
from prefetch._device.staging import Staging, Views, offsets
from prefetch._values import tensors
from prefetch._values.errors import BrokenError
from prefetch._values.layout import Array, Bytes, Layout

_MOST_RESERVED = 256 << 20  # bytes set aside in a slot for a full batch that may never come

_streams_lock = threading.Lock()
_streams_in_use: set[torch.cuda.Stream] = set()


def _unshared_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch deals streams from a pool of 32 per priority; user code seldom uses the urgent one."""
    with _streams_lock:
        for _ in range(32):
            stream = torch.cuda.Stream(device, priority=-1)
            if stream not in _streams_in_use:
                break
        _streams_in_use.add(stream)
    return stream


class _Slot:
    def __init__(self, upload: torch.cuda.Stream, compute: torch.cuda.Stream) -> None:
        self.inputs, self.outputs = Staging(upload), Staging(compute)
        # Generic events keep the GIL, but only CUDA's own can sleep rather than spin.
        (
            self.uploading,
            self.uploaded,
            self.computing,
            self.computed,
            self.downloading,
            self.downloaded,
        ) = (torch.Event(upload.device, enable_timing=True) for _ in range(6))
        self.done = torch.cuda.Event(blocking=True)


class _Flight:
    def __init__(
        self, slot: _Slot, free: deque[_Slot], layout: Layout, arrays: list[Array], rows: int
    ) -> None:
        self._slot, self._free = slot, free
        self._layout, self._arrays, self._rows = layout, arrays, rows

    def done(self) -> bool:
        try:
            return bool(self._slot.done.query())
        except RuntimeError as error:
            raise _fatal(error) from error

    def result(self) -> Output:
        slot, rows = self._slot, self._rows
        try:
            if not self.done():
                slot.done.synchronize()
            output = Output(
                self._layout,
                self._layout.pack([array[:rows] for array in self._arrays], rows),
                slot.uploading.elapsed_time(slot.uploaded) / 1000,
                slot.computing.elapsed_time(slot.computed) / 1000,
                slot.downloading.elapsed_time(slot.downloaded) / 1000,
            )
        except RuntimeError as error:
            raise _fatal(error) from error
        self._free.append(slot)
        return output


class CudaPipeline:
    depth = 3

    def __init__(self, device: torch.device, forward: Forward, max_batch: int) -> None:
        torch.cuda.set_device(device)
        self._streams = [_unshared_stream(device) for _ in range(3)]
        self._upload, self._compute, self._download = self._streams
        torch.cuda.set_stream(self._compute)
        self._forward = forward
        self._max_batch = max_batch
        self._slots = [_Slot(self._upload, self._compute) for _ in range(self.depth)]
        self._free = deque(self._slots)
        self.graphs = Graphs(device, forward)

    def launch(self, layout: Layout, parts: list[Bytes], rows: int, size: int) -> _Flight:
        """`parts` holds `size` records, of which the first `rows` are real.

        If this raises, call `drain` before the next launch: the slot's upload may be in flight.
        """
        slot = self._free[0]
        upload, compute, download = self._streams
        inputs = self._views("inputs", layout, size)
        inputs.fill(layout, parts, size)
        try:
            torch.cuda.set_stream(upload)
            slot.uploading.record(upload)
            inputs.device.copy_(inputs.host, non_blocking=True)
            slot.uploaded.record(upload)

            torch.cuda.set_stream(compute)
            slot.uploaded.wait(compute)
            slot.computing.record(compute)
            output, outputs, arrays = self._run(layout, inputs, size)
            slot.computed.record(compute)

            torch.cuda.set_stream(download)
            slot.computed.wait(download)
            slot.downloading.record(download)
            outputs.host.copy_(outputs.device, non_blocking=True)
            slot.downloaded.record(download)
            slot.done.record(download)
        finally:
            torch.cuda.set_stream(compute)
        return _Flight(self._free.popleft(), self._free, output, arrays, rows)

    def _run(self, layout: Layout, inputs: Views, size: int) -> tuple[Layout, Views, list[Array]]:
        """Results go to the slot at once: the next pass may reuse the memory they are in."""
        if graph := self.graphs.get(layout, size):
            outputs = self._views("outputs", graph.layout, size)
            graph.run(inputs.device, outputs.device)
            return graph.layout, outputs, outputs.host_leaves
        fresh = [leaf.detach() for leaf in inputs.device_leaves]  # the model may reshape in place
        output, found = self._forward(layout, fresh, size)
        outputs = self._views("outputs", output, size)
        arrays = list(outputs.host_leaves)
        for index, tensor in enumerate(found):
            if tensor.is_cpu:
                arrays[index] = tensors.read(tensor)[1].copy()
            else:
                outputs.device_leaves[index].copy_(tensor, non_blocking=True)
        return output, outputs, arrays

    def _views(self, side: str, layout: Layout, size: int) -> Views:
        staging: Staging = getattr(self._free[0], side)
        if views := staging.known_views(layout, size):
            return views
        # Make room in all idle slots for a full batch now, so that later ones allocate nothing.
        if (full := offsets(layout, self._max_batch)[-1]) <= _MOST_RESERVED:
            for slot in self._free:
                getattr(slot, side).reserve(full)
        return staging.make_views(layout, size)

    def drain(self) -> None:
        """Wait for the three streams. That fails only after an error that nothing survives."""
        try:
            for stream in self._streams:
                event = torch.cuda.Event(blocking=True)
                event.record(stream)
                event.synchronize()
        except RuntimeError as error:
            raise _fatal(error) from error

    def close(self) -> None:
        try:
            self.drain()
        except BrokenError:
            # Freeing pinned memory records an event, and would now abort the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        self.graphs.clear()
        self._slots.clear()
        self._free.clear()
        with _streams_lock:
            _streams_in_use.difference_update(self._streams)


def _fatal(error: RuntimeError) -> BrokenError:
    return BrokenError(f"a fatal CUDA error: {type(error).__name__}: {error}")
