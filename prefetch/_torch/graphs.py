"""CUDA graphs: one for each warmed-up layout, batch size and slot, on that slot's own memory."""

import functools
import itertools
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import xxhash

from prefetch._data.layout import Layout
from prefetch._torch.capture import Recorder, SpoiledError
from prefetch._torch.device_lock import DeviceLock
from prefetch._torch.host import Forward
from prefetch._torch.slot import Results, Slot
from prefetch._torch.staging import Views
from prefetch._torch.streams import Streams

# Bytes of a batch's input and output. Up to this, the copies take the device less time than
# queueing them on streams of their own takes the host, so the graph makes them.
_SMALL = 512 << 10
_PAUSES = 0.01, 0.05, 0.25, 1.0  # seconds before each new try at a spoiled capture
_replicas = itertools.count()


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Views  # kept alive here, even if the slot moves on to larger buffers
    results: Results
    has_copies: bool

    def replay(self) -> Results:
        self.graph.replay()
        return self.results


Key = tuple[bytes, int, Slot]


class Graphs:
    def __init__(
        self, streams: Streams, slots: list[Slot], device_lock: DeviceLock, forward: Forward
    ) -> None:
        self._streams, self._slots = streams, slots
        self._device_lock, self._forward = device_lock, forward
        self._graphs: dict[Key, Graph] = {}
        self._pool: Any = None
        self._replica, self._recorders = next(_replicas), itertools.count()

    def __len__(self) -> int:
        return len(self._graphs)

    def get(self, layout: Layout, size: int, slot: Slot) -> Graph | None:
        return self._graphs.get((layout.code, size, slot))

    def drop(self, layout: Layout | None = None) -> None:
        """That layout's graphs, or all. None of them may be running."""
        graphs = self._graphs.items()
        self._graphs = {key: graph for key, graph in graphs if layout and key[0] != layout.code}
        self._pool = None  # torch can't capture into a pool whose graphs are all gone

    def capture(self, layout: Layout, outputs: dict[int, Layout]) -> None:
        """`outputs` has what an eager pass gave at each size. No batch may be in flight."""
        for pause in *_PAUSES, None:
            try:
                # The largest first, so that the others fit in the memory that it takes.
                self._graphs |= self._record_all(layout, sorted(outputs.items(), reverse=True))
                return
            except Exception as error:
                self._pool = None
                if pause is None or not isinstance(error, SpoiledError):
                    raise
            time.sleep(pause)

    def _record_all(
        self, layout: Layout, outputs: Iterable[tuple[int, Layout]]
    ) -> dict[Key, Graph]:
        with self._device_lock.exclusive():
            # A graph can't use the memory that eager passes have left in torch's cache, and torch
            # can't free that memory once the capture has begun.
            torch.cuda.empty_cache()
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            recorder = Recorder(self._streams, self._pool, self._new_seed())
            return {
                (layout.code, size, slot): self._record(recorder, slot, layout, output, size)
                for size, output in outputs
                for slot in self._slots
            }

    def _record(
        self, recorder: Recorder, slot: Slot, layout: Layout, output: Layout, size: int
    ) -> Graph:
        inputs, outputs = slot.inputs.views(layout, size), slot.outputs.views(output, size)
        run = functools.partial(self._run, layout, inputs, output, outputs, size)

        def with_copies() -> None:
            slot.started.record()
            inputs.upload()
            run()
            outputs.download()
            slot.done.record()

        small = size * (layout.row_bytes + output.row_bytes) <= _SMALL
        graph = recorder.record(with_copies if small else run)
        return Graph(graph, inputs, Results(output, outputs, outputs.host_leaves), small)

    def _run(
        self, layout: Layout, inputs: Views, expected: Layout, outputs: Views, size: int
    ) -> None:
        output, found = self._forward(layout, inputs.for_the_model(), size)
        if not all(tensor.is_cuda for tensor in found):
            raise ValueError("the model returns values that are not on its device")
        if output.code != expected.code:
            raise ValueError(f"the model's output changed from {expected} to {output}")
        for target, tensor in zip(outputs.device_leaves, found, strict=True):
            target.copy_(tensor, non_blocking=True)

    def _new_seed(self) -> int:
        """It follows from the process's seed, and draws none of the learner's numbers."""
        name = f"{self._replica} {next(self._recorders)}".encode()
        return xxhash.xxh3_64_intdigest(name, torch.cuda.initial_seed())
