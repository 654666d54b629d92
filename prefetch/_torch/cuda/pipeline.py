"""The CUDA pipeline: up to three batches in flight, each eager or as a graph that has been proved.

The compute stream is the inference thread's current one.

Graphs are trusted only after they have matched the eager model, on inputs that the user gave.

An invented input could hold a bad index or length, and the device assert that follows would end
CUDA for the whole process.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
import torch

from prefetch._data import leaves
from prefetch._data.errors import BrokenError, warn_from_thread
from prefetch._data.layout import Array, Layout
from prefetch._data.rows import Rows
from prefetch._system.pool import Pool
from prefetch._system.process import keep_forever
from prefetch._torch import tensors
from prefetch._torch.cuda.graphs import Graphs, explain, lock_of
from prefetch._torch.cuda.slot import (
    Results,
    Slot,
    SlotFlight,
    Staging,
    Views,
    borrow,
    fatal,
    give_back,
    offsets,
)
from prefetch._torch.flight import Output
from prefetch._torch.tensors import RunPass, is_exhausted

_MOST_RESERVED = 256 << 20  # bytes set aside in a slot for a full batch that may never come
_RUNS_EAGERLY = "prefetch: CUDA graph capture failed, so the model runs eagerly. "
_DIFFERS = "A replay differs from the eager result"
_DRAWS = 8
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_ACROSS_SIZES = 2e-2  # of a leaf's largest value: other batch sizes use other kernels

Run = Callable[[], Output]
RunRows = Callable[[int], Output]  # given the batch size, with one sample in every row


class CudaPipeline:
    depth = 3

    def __init__(self, device: torch.device, forward: RunPass, max_batch: int, pool: Pool) -> None:
        torch.cuda.set_device(device)
        self.device_lock = lock_of(device)
        self._streams = borrow(device)
        torch.cuda.set_stream(self._streams.compute)
        self._forward = forward
        self._max_batch = max_batch
        self._slots = [Slot(self._streams, pool) for _ in range(self.depth)]
        self._free = deque(self._slots)
        self._graphs = Graphs(self._streams, self._slots, self.device_lock, forward)
        # By layout, the example and sizes of graphs that have met no other sample yet.
        self._unproved: dict[bytes, tuple[Rows, list[int]]] = {}
        self._warned = False

    # ---- Batches

    def launch(self, parts: list[Rows], rows: int, size: int) -> SlotFlight:
        """`parts` holds `size` rows, of which the first `rows` are real.

        If this raises, call `drain` before the next launch: the slot's upload may be in flight.
        """
        if self._unproved and parts[0].layout.code in self._unproved:
            self._prove(parts[0].layout, parts)
        return self._launch(parts, rows, size, True)

    def _launch(self, parts: list[Rows], rows: int, size: int, may_replay: bool) -> SlotFlight:
        slot, layout = self._free[0], parts[0].layout
        graph = self._graphs.get(layout, size, slot) if may_replay else None
        overlapped = not (graph and graph.has_copies)
        with self.device_lock:
            inputs = graph.inputs if graph else self._views("inputs", layout, size)
            inputs.fill(parts)
            run = graph.replay if graph else functools.partial(self._eager, layout, inputs, size)
            results = slot.overlap(inputs, run) if overlapped else run()
        return SlotFlight(self._free.popleft(), self._free, results, rows, overlapped)

    def _eager(self, layout: Layout, inputs: Views, size: int) -> Results:
        """Results go to the slot at once: the next pass may reuse the memory they are in."""
        output, found = self._forward(layout, inputs.for_the_model(), size)
        outputs = self._views("outputs", output, size)
        arrays = list(outputs.host_leaves)
        for index, tensor in enumerate(found):
            if tensor.is_cpu:
                arrays[index] = tensors.read(tensor)[1].copy()
            else:
                outputs.device_leaves[index].copy_(tensor, non_blocking=True)
        return Results(output, outputs, arrays)

    def _views(self, side: str, layout: Layout, size: int) -> Views:
        staging: Staging = getattr(self._free[0], side)
        # Make room in all idle slots for a full batch now, so that later ones allocate nothing.
        if not staging.knows(layout, size):
            full = offsets(layout, self._max_batch)[-1]
            for slot in self._free if full <= _MOST_RESERVED else ():
                getattr(slot, side).reserve(full)
        return staging.views(layout, size)

    # ---- Graphs

    def has_graphs(self, layout: Layout | None = None) -> bool:
        return bool(self._graphs.get(layout, 1, self._slots[0]) if layout else self._graphs)

    def drop_graphs(self, layout: Layout | None = None) -> None:
        """That layout's, or all."""
        self.drain()
        with self.device_lock:
            self._graphs.drop(layout)
            torch.cuda.empty_cache()
        if layout is None:
            self._unproved.clear()

    def capture(self, example: Rows, eager: dict[int, Output]) -> list[str]:
        """`eager` has the example's result at each size to capture. Returns warnings."""
        layout = example.layout
        try:
            self._graphs.capture(layout, {size: out.rows.layout for size, out in eager.items()})
            self.drain()  # torch sets up a graph's random state on the stream of its capture
            sound = all(
                holds(
                    expected,
                    functools.partial(self._repeated, example, False, size),
                    functools.partial(self._repeated, example, True, size),
                )
                for size, expected in eager.items()
                for _ in self._slots  # they take turns, and each has its own graph
            )
            reason = None if sound else f"{_DIFFERS} on the example."
        except BrokenError:
            raise
        except Exception as error:
            reason = explain(error)
        if reason:
            return self._give_up(layout, reason)
        self._unproved[layout.code] = example, list(eager)
        return []

    def _prove(self, layout: Layout, parts: list[Rows]) -> None:
        """A graph that ignores its input is right on the example, and on that alone."""
        example, sizes = self._unproved[layout.code]
        if (row := other_row(parts, example)) is None:
            return
        eager, replay = (functools.partial(self._repeated, row, x) for x in (False, True))
        try:
            sound = holds_at_every_size(sizes, eager, replay)
            reason = None if sound else f"{_DIFFERS} on a second input."
        except Exception as error:
            if not is_exhausted(error):
                raise
            reason = "There was no memory left to compare a replay with the eager result."
        del self._unproved[layout.code]
        for message in self._give_up(layout, reason) if reason else ():
            warn_from_thread(message)

    def _repeated(self, row: Rows, may_replay: bool, size: int) -> Output:
        return self._launch([row] * size, size, size, may_replay).result()

    def _give_up(self, layout: Layout, reason: str) -> list[str]:
        self.drop_graphs(layout)
        warned, self._warned = self._warned, True
        return [] if warned else [_RUNS_EAGERLY + reason]

    # ---- Waiting and closing

    def drain(self) -> None:
        """Wait for the three streams. That fails only after an error that nothing survives."""
        try:
            for stream in self._streams[:3]:
                event = torch.cuda.Event(blocking=True)
                event.record(stream)
                event.synchronize()
        except RuntimeError as error:
            raise fatal(error) from error

    def close(self) -> None:
        """Call it once the model is gone, so that its memory goes back to the device too."""
        try:
            self.drain()
        except BrokenError:
            # CUDA now fails every call, which in one of torch's destructors aborts the process.
            keep_forever(self)
            return
        with self.device_lock:
            self._graphs.drop()
            self._slots.clear()
            self._free.clear()
            torch.cuda.empty_cache()  # torch would keep it for these streams, and lend it to none
        give_back(self._streams)


def other_row(parts: Iterable[Rows], example: Rows) -> Rows | None:
    """The first row that is not the example."""
    (known,) = example.singles()
    for part in parts:
        for place in range(part.count):
            if (row := part.slice(place, place + 1).singles()[0]).leaves != known.leaves:
                return row
    return None


def holds_at_every_size(sizes: Iterable[int], eager: RunRows, replay: RunRows) -> bool:
    """One eager row stands for all sizes where it can: a large pass needs memory of its own."""
    one_row = eager(1)
    for size in sizes:
        replayed = functools.partial(replay, size)
        if size > 1 and holds(one_row, functools.partial(eager, 1), replayed, _ACROSS_SIZES):
            continue
        if not holds(eager(size), functools.partial(eager, size), replayed):
            return False
    return True


def holds(expected: Output, eager: Run, replay: Run, slack: float = 0.0) -> bool:
    """Whether each leaf of a replay equals the eager one, or is random."""
    first = replay()
    if first.rows.layout.code != expected.rows.layout.code:
        return False
    doubtful = _differing(expected, first, slack)
    for _ in range(_DRAWS):
        if doubtful:  # a frozen value never varies
            doubtful -= _differing(replay(), first)
    for _ in range(_DRAWS):
        if doubtful:  # the expected value may have been a rare random outcome
            doubtful &= _differing(eager(), first, slack)
    return not doubtful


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
