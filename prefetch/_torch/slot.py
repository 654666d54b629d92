"""The memory and events of one batch on its way through a CUDA device.

A batch owns its slot from its launch until its results have been copied out. That one rule covers
every write-after-read hazard, so three waits are enough: compute for the upload, the download for
compute, and the host for the download.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from prefetch._data.errors import BrokenError
from prefetch._data.layout import Array, Layout
from prefetch._data.rows import Rows
from prefetch._system.pool import Pool
from prefetch._torch.outputs import Output
from prefetch._torch.staging import Staging, Views
from prefetch._torch.streams import Streams

CAN_GRAPH = torch.__version__ >= "2.11"  # 2.7 lacks what captures need; 2.8 to 2.10 are untried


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
        if CAN_GRAPH:
            event = functools.partial(torch.Event, streams.compute.device, enable_timing=True)
        in_graphs = {"external": True} if CAN_GRAPH else {}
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
        """Of the upload, the compute and the download. Copies inside a graph count as compute."""
        if not overlapped:
            return 0.0, self.started.elapsed_time(self.done) / 1000, 0.0
        return (
            self._uploading.elapsed_time(self._uploaded) / 1000,
            self._computing.elapsed_time(self._computed) / 1000,
            self._downloading.elapsed_time(self._downloaded) / 1000,
        )


class SlotFlight:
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
            raise fatal(error) from error

    def result(self) -> Output:
        slot, rows, (layout, _, arrays) = self._slot, self._rows, self._results
        try:
            if not self.done():
                slot.done.synchronize()
            seconds = slot.seconds(self._overlapped)
        except RuntimeError as error:
            raise fatal(error) from error
        results = Rows.copied(layout, [array[:rows] for array in arrays], rows, slot.pool)
        self._free.append(slot)
        return Output(results, *seconds)


def fatal(error: RuntimeError) -> BrokenError:
    return BrokenError(f"a fatal CUDA error: {type(error).__name__}: {error}")
