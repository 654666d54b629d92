"""The CUDA pipeline: up to three batches in flight, each run eagerly or as a graph.

The compute stream is the inference thread's current one.

A graph is trusted only after it has matched the eager model on the example, and on the first other
sample that comes. An invented input could hold a bad index or length, and the device assert that
follows would end CUDA for the whole process.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
import torch

from prefetch._data import leaves, tensors
from prefetch._data.errors import BrokenError
from prefetch._data.flight import Output
from prefetch._data.layout import TEXT, Array, Layout, Leaf, layout_of
from prefetch._data.rows import Rows, strings_of
from prefetch._system.pool import Pool
from prefetch._system.process import keep_forever
from prefetch._torch.cuda.graphs import Graphs, explain_failed_capture, lock_of
from prefetch._torch.cuda.slot import (
    Results,
    Slot,
    SlotFlight,
    Staging,
    Views,
    borrow_streams,
    fatal_cuda_error,
    give_back_streams,
    offsets,
)
from prefetch._torch.tensors import RunPass, is_out_of_memory

_MOST_RESERVED = 256 << 20  # bytes set aside in a slot for a full batch that may never come
# An engine shows one warning for each first line, so the reason follows on a second.
_RUNS_EAGERLY = "prefetch: CUDA graph capture failed, so the model runs eagerly.\n"
_DIFFERS = "A replay differs from the eager result"
_DRAWS = 8
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_ACROSS_SIZES = 2e-2  # of a leaf's largest value: other batch sizes use other kernels

Run = Callable[..., Output]  # runs one sample in every row, given the size and `may_replay`


class CudaPipeline:
    depth = 3

    def __init__(
        self,
        device: torch.device,
        forward: RunPass,
        max_batch: int,
        pool: Pool,
        warn: Callable[[str], None],
    ) -> None:
        torch.cuda.set_device(device)
        self.device_lock = lock_of(device)
        self._streams = borrow_streams(device)
        torch.cuda.set_stream(self._streams.compute)
        self._forward = forward
        self._max_batch = max_batch
        self._slots = [Slot(self._streams, pool) for _ in range(self.depth)]
        self._free = deque(self._slots)
        self._graphs = Graphs(self._streams, self._slots, self.device_lock, forward)
        # By layout, the example and sizes of graphs that have met no other sample yet.
        self._unverified: dict[bytes, tuple[Rows, list[int]]] = {}
        self._warn = warn

    # ---- Batches

    def launch(self, parts: list[Rows], rows: int, size: int) -> SlotFlight:
        """`parts` holds `size` rows, of which the first `rows` are real.

        If this raises, call `drain` before the next launch: the slot's upload may be in flight.
        """
        if self._unverified and parts[0].layout.code in self._unverified:
            self._verify(parts[0].layout, parts)
        return self._launch(parts, rows, size, may_replay=True)

    def _launch(self, parts: list[Rows], rows: int, size: int, may_replay: bool) -> SlotFlight:
        slot, layout = self._free[0], parts[0].layout
        graph = self._graphs.get(layout, size, slot) if may_replay else None
        overlapped = not (graph and graph.has_copies)
        with self.device_lock:
            inputs = graph.inputs if graph else self._views("inputs", layout, size)
            inputs.fill(parts)
            run = graph.replay if graph else functools.partial(self._eager, parts, inputs, size)
            results = slot.overlap(inputs, run) if overlapped else run()
        return SlotFlight(self._free.popleft(), self._free, results, rows, overlapped)

    def _eager(self, parts: list[Rows], inputs: Views, size: int) -> Results:
        """Results go to the slot at once: the next pass may reuse the memory they are in."""
        layout, values = parts[0].layout, inputs.for_the_model()
        for index in layout.texts:
            values[index] = strings_of(parts, index)
        output, found = self._forward(layout, values, size)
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
        staging: Staging = getattr(self._free[0], side)
        if layout.texts:
            layout = _without_text(layout)
        # Make room in all idle slots for a full batch now, so that later ones allocate nothing.
        if not staging.knows(layout, size):
            full = offsets(layout, self._max_batch)[-1]
            if full <= _MOST_RESERVED:
                for slot in self._free:
                    getattr(slot, side).reserve(full)
        return staging.views(layout, size)

    # ---- Graphs

    def has_graphs(self, layout: Layout | None = None) -> bool:
        return bool(self._graphs.get(layout, 1, self._slots[0]) if layout else self._graphs)

    def drop_graphs(self, layout: Layout | None = None) -> None:
        """Drops that layout's graphs, or all, and frees their memory."""
        self.drain()
        with self.device_lock:
            self._graphs.drop(layout)
            torch.cuda.empty_cache()
        if layout is None:
            self._unverified.clear()

    def capture(self, example: Rows, eager: dict[int, Output]) -> None:
        """Captures and verifies graphs, or else warns. `eager` has the result at each size."""
        layout = example.layout
        try:
            self._graphs.capture(layout, {size: output.layout for size, output in eager.items()})
            self.drain()  # torch sets up a graph's random state on the stream of its capture
            run = functools.partial(self._run_repeated, example)
            if all(
                replay_matches(run, expected, size, eager_size=size)
                for size, expected in eager.items()
                for _ in self._slots  # they take turns, and each has its own graph
            ):
                self._unverified[layout.code] = example, list(eager)
                return
            reason = f"{_DIFFERS} on the example."
        except BrokenError:
            raise
        except Exception as error:
            reason = explain_failed_capture(error)
        self._give_up(layout, reason)

    def _verify(self, layout: Layout, parts: list[Rows]) -> None:
        """Tries a second sample, since a graph that ignores its input is right on the example."""
        example, sizes = self._unverified[layout.code]
        (known,) = example.singles()
        others = (row for part in parts if part.count for row in part.unlike(known))
        if (row := next(others, None)) is None:
            return
        try:
            sound = replay_matches_at_every_size(functools.partial(self._run_repeated, row), sizes)
            reason = None if sound else f"{_DIFFERS} on a second input."
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            reason = "There was no memory left to compare a replay with the eager result."
        del self._unverified[layout.code]
        if reason:
            self._give_up(layout, reason)

    def _run_repeated(self, row: Rows, size: int, *, may_replay: bool) -> Output:
        return self._launch([row] * size, size, size, may_replay).result()

    def _give_up(self, layout: Layout, reason: str) -> None:
        self.drop_graphs(layout)
        self._warn(_RUNS_EAGERLY + reason)

    # ---- Waiting and closing

    def drain(self) -> None:
        """Wait for the three streams. That fails only after an error that nothing survives."""
        try:
            for stream in self._streams[:3]:
                tensors.wait_for_stream(stream)
        except RuntimeError as error:
            raise fatal_cuda_error(error) from error

    def close(self) -> None:
        """Call it once the model is gone, so that its memory goes back to the device too."""
        try:
            self.drain()
        except BrokenError:
            # CUDA now fails every call, which in one of torch's destructors aborts the process.
            del self._warn  # which would keep the whole engine alive too
            keep_forever(self)
            return
        with self.device_lock:
            self._graphs.drop()
            self._slots.clear()
            self._free.clear()
            torch.cuda.empty_cache()  # torch would keep it for these streams, and lend it to none
        give_back_streams(self._streams)


@functools.lru_cache(256)
def _without_text(layout: Layout) -> Layout:
    """Text stays on the host, so in a slot each such leaf is an empty one."""
    kept = [Leaf("uint8", (0,)) if leaf.dtype == TEXT else leaf for leaf in layout.leaves]
    return layout_of(layout.tree, tuple(kept))


def replay_matches_at_every_size(run: Run, sizes: Iterable[int]) -> bool:
    """One eager row stands for all sizes where it can, since a large eager pass needs memory."""
    one_row = run(1, may_replay=False)
    return all(
        (size > 1 and replay_matches(run, one_row, size, eager_size=1))
        or replay_matches(run, run(size, may_replay=False), size, eager_size=size)
        for size in sizes
    )


def replay_matches(run: Run, expected: Output, size: int, eager_size: int) -> bool:
    """Whether each leaf of a replay at `size` is random, or equals the eager result `expected`."""
    slack = 0.0 if size == eager_size else _ACROSS_SIZES
    first = run(size, may_replay=True)
    if first.layout.code != expected.layout.code:
        return False
    suspects = _differing(expected, first, slack)
    for _ in range(_DRAWS):
        if suspects:  # a leaf that varies between replays is random, and was not built in
            suspects -= _differing(run(size, may_replay=True), first)
    for _ in range(_DRAWS):
        if suspects:  # the expected value may have been a rare random outcome
            suspects &= _differing(run(eager_size, may_replay=False), first, slack)
    return not suspects


def _differing(expected: Output, found: Output, slack: float = 0.0) -> set[int]:
    """The indices of the leaves that differ."""
    differing = set()
    pairs = zip(expected.rows.layout.leaves, _values(expected), _values(found), strict=True)
    for index, (leaf, wanted, given) in enumerate(pairs):
        tolerance = _HALF_TOLERANCE if leaf.dtype in ("float16", "bfloat16") else _TOLERANCE
        margin = tolerance
        if slack and wanted.dtype.kind in "fc":
            margin += slack * float(abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if not np.allclose(given, wanted, rtol=tolerance, atol=margin, equal_nan=True):
            differing.add(index)
    return differing


def _values(output: Output) -> list[Array]:
    return [
        leaves.widen(array) if leaf.dtype == "bfloat16" else array
        for array, leaf in zip(output.rows.arrays(), output.rows.layout.leaves, strict=True)
    ]
