"""The CUDA pipeline: up to three batches in flight, each run eagerly or as a graph."""

import functools
from collections.abc import Callable, Container

import torch

from prefetch._data import tensors
from prefetch._data.errors import BrokenError
from prefetch._data.layout import TEXT, Layout, Leaf, clear_if_full, layout_of
from prefetch._data.rows import Rows, strings_of
from prefetch._system import compat
from prefetch._system.pool import Pool
from prefetch._system.process import keep_forever
from prefetch._torch.cuda.graphs import Graphs, Kind
from prefetch._torch.cuda.slot import (
    Results,
    Slot,
    SlotFlight,
    Staging,
    Timing,
    Views,
    fatal_cuda_error,
    offsets,
)
from prefetch._torch.cuda.streams import ComputeStream, borrow_streams, give_back_streams
from prefetch._torch.states import States
from prefetch._torch.tensors import RunPass

_MOST_RESERVED = 256 << 20  # bytes set aside in a slot for a full batch that may never come


class CudaPipeline:
    depth = 3

    def __init__(self, device: torch.device, forward: RunPass, max_batch: int, pool: Pool) -> None:
        torch.cuda.set_device(device)
        self.device_lock = self._compute = ComputeStream(device)
        self._streams = borrow_streams(device)
        self._forward = forward
        self._max_batch = max_batch
        self._slots = [Slot(self._streams, pool) for _ in range(self.depth)]
        self._free = self._slots.copy()  # The last is used next.
        self._timings: dict[tuple[Layout, int, bool], Timing] = {}
        self.graphs = Graphs(self._streams, self._slots, self._compute.lock, forward)
        self.replays_in_private = False  # since the graphs read nothing that others may write

    def launch(
        self,
        parts: list[Rows],
        rows: int,
        size: int,
        states: States | None = None,
        may_replay: bool = True,
    ) -> SlotFlight:
        """`parts` holds `size` rows, of which the first `rows` are real.

        If this raises, call `drain` before the next launch: the slot's upload may be in flight.
        """
        layout, compute = parts[0].layout, self._compute
        if may_replay and (graphs := self.graphs.by_layout.get(layout.code)):
            with compute.lock:
                is_private = self.replays_in_private
                compute.move_to(self._streams.private if is_private else compute.default)
                leaves = states.leaves(size, layout) if states else []
                if graph := graphs.get((states.form if states else (), size, self._free[-1])):
                    graph.inputs.fill(parts)
                    replay = functools.partial(graph.replay, states, leaves, size)
                    inputs = None if graph.has_copies else graph.inputs
                    return self._queue(inputs, replay, rows, (layout, size, True))
        with compute:
            inputs = self._views("inputs", layout, size)
            inputs.fill(parts)
            run = functools.partial(self._eager, parts, inputs, size, states)
            return self._queue(inputs, run, rows, (layout, size, False))

    def _queue(
        self,
        inputs: Views | None,
        run: Callable[[], Results],
        rows: int,
        timed_as: tuple[Layout, int, bool],
    ) -> SlotFlight:
        if (timing := self._timings.get(timed_as)) is None:
            clear_if_full(self._timings)
            timing = self._timings[timed_as] = Timing()
        results = self._free[-1].queue(self._compute.current, inputs, run, timing)
        return SlotFlight(self._free.pop(), self._free, results, rows, timing)

    def _eager(self, parts: list[Rows], inputs: Views, size: int, states: States | None) -> Results:
        """Results go to the slot at once: the next pass may reuse the memory they are in."""
        layout, values = parts[0].layout, inputs.for_the_model()
        for index in layout.texts:
            values[index] = strings_of(parts, index)
        output, found = self._forward(layout, values, size, states)
        outputs = self._views("outputs", output, size)
        arrays = list(outputs.host_leaves)
        for index, tensor in enumerate(found):
            if index in output.texts:
                arrays[index] = tensor
            elif tensor.is_cpu:
                arrays[index] = tensors.read(tensor)[1].copy()
            else:
                outputs.device_leaves[index].copy_(tensor, non_blocking=True)
        return Results(output, outputs, arrays)

    def _views(self, side: str, layout: Layout, size: int) -> Views:
        staging: Staging = getattr(self._free[-1], side)
        if layout.texts:
            layout = _without_text(layout)
        # Make room in all idle slots for a full batch now, so that later ones allocate nothing.
        if not staging.knows(layout, size):
            full = offsets(layout, self._max_batch)[-1]
            if full <= _MOST_RESERVED:
                for slot in self._free:
                    getattr(slot, side).reserve(full)
        return staging.views(layout, size)

    def use_the_next_slot(self) -> None:
        """Otherwise batches that run one at a time all use the same slot, and its graphs."""
        self._free.insert(0, self._free.pop())

    def keep_only_graphs(self, kinds: Container[Kind]) -> None:
        """Drops all other graphs, and frees their memory."""
        self.drain()
        with self._compute:
            self.graphs.keep_only(kinds)
            torch.cuda.empty_cache()

    def drain(self) -> None:
        """Waits for the streams, and frees every slot. The batches in flight keep their results.

        It fails only after an error that nothing survives.
        """
        try:
            # Torch has 32 such streams, and each engine takes three. So another engine may have one
            # of these too, and must not be capturing on it.
            with self._compute.lock:
                for stream in self._streams.upload, self._compute.current, self._streams.download:
                    tensors.wait_for_stream(stream)
        except RuntimeError as error:
            raise fatal_cuda_error(error) from error
        for slot in self._slots:
            if slot.flight:
                slot.flight.land()

    def close(self) -> None:
        """Call it once the model is gone, so that its memory goes back to the device too."""
        try:
            self.drain()
            with self._compute.lock:
                self.graphs.keep_only(())
                self._slots.clear()
                self._free.clear()
            self.drain()  # Torch frees pinned memory only after events that it has just recorded.
        except BrokenError:
            # CUDA now fails every call, which in one of torch's destructors aborts the process.
            keep_forever(self)
            return
        with self._compute.lock:
            torch.cuda.empty_cache()  # torch would keep it for these streams, and lend it to none
            compat.free_unused_pinned_memory()
        give_back_streams(self._streams)


@functools.lru_cache(256)
def _without_text(layout: Layout) -> Layout:
    """Text stays on the host, so in a slot each such leaf is an empty one."""
    kept = [Leaf("uint8", (0,)) if leaf.dtype == TEXT else leaf for leaf in layout.leaves]
    return layout_of(layout.tree, tuple(kept))
