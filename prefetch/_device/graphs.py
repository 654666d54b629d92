"""CUDA graphs: one per warmed-up layout and batch size, on the compute stream and in one pool."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from prefetch._device.host import Forward
from prefetch._device.staging import anchors, leaf_views, offsets
from prefetch._values import leaves, tensors
from prefetch._values.layout import Array, Layout

_DRAWS = 8
_capture_lock = threading.Lock()


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    layout: Layout  # of the output
    static_in: torch.Tensor  # both flat, and outside the pool
    static_out: torch.Tensor
    anchors: list[torch.Tensor]

    def run(self, source: torch.Tensor, target: torch.Tensor) -> None:
        self.static_in.copy_(source, non_blocking=True)
        self.graph.replay()
        target.copy_(self.static_out, non_blocking=True)


class Graphs:
    def __init__(self, device: torch.device, forward: Forward) -> None:
        self._device = device
        self._forward = forward
        self._graphs: dict[tuple[bytes, int], Graph] = {}
        self._pool: Any = None

    def get(self, layout: Layout, size: int) -> Graph | None:
        return self._graphs.get((layout.code, size))

    def clear(self) -> None:
        """Always all together: freeing one graph can free a workspace that the others use."""
        self._graphs.clear()
        self._pool = None

    def capture(self, layout: Layout, row: bytes, size: int) -> None:
        """Capture a pass that has already run eagerly. After an error, call `clear`."""
        if self.get(layout, size):
            return
        example = layout.unpack(row * size, size)
        static_in = self._flat(layout, size)
        inputs = leaf_views(static_in, layout, size)

        def load(arrays: list[Array]) -> None:
            for target, array, leaf in zip(inputs, arrays, layout.leaves, strict=True):
                target.copy_(tensors.wrap(array, leaf.dtype))

        def eager() -> tuple[Layout, list[torch.Tensor]]:
            return self._forward(layout, [tensor.detach() for tensor in inputs], size)

        load(example)
        output, found = eager()
        if not all(tensor.is_cuda for tensor in found):
            raise ValueError("the model returns values that are not on its device")
        static_out = self._flat(output, size)
        targets = leaf_views(static_out, output, size)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with _capture_lock, _capturing(graph, self._pool, self._device):
            for target, tensor in zip(targets, eager()[1], strict=True):
                target.copy_(tensor, non_blocking=True)
        self._graphs[layout.code, size] = Graph(
            graph, output, static_in, static_out, anchors(static_in)
        )

        def replay() -> list[torch.Tensor]:
            graph.replay()
            return targets

        def on_second_input(run: Callable[[], list[torch.Tensor]]) -> list[Array]:
            load(list(map(_varied, example, (leaf.dtype for leaf in layout.leaves))))
            return [leaves.read(tensor, "float64")[1].copy() for tensor in run()]

        _compare(
            output, lambda: on_second_input(lambda: eager()[1]), lambda: on_second_input(replay)
        )

    def _flat(self, layout: Layout, size: int) -> torch.Tensor:
        return torch.empty(offsets(layout, size)[-1], dtype=torch.uint8, device=self._device)


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither stalls the device nor restricts other threads."""
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(pool, device)
            raise


def _recover(pool: Any, device: torch.device) -> None:
    """An invalidated capture leaves torch 2.11's allocator and generator in capture mode."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    trivial, scratch = torch.cuda.CUDAGraph(), torch.empty(1, device=device)
    trivial.capture_begin(capture_error_mode="thread_local")
    scratch.zero_()
    trivial.capture_end()


def _varied(array: Array, dtype: str) -> Array:
    """Other values of the same kind. Integers may be indices, so they only move or shrink."""
    if array.dtype.kind in "fc":
        noise = np.random.default_rng(0).uniform(0.1, 0.4, array.shape)
        return np.asarray(array * 0.5 + noise, array.dtype)
    moved = np.roll(array, 1)
    if np.array_equal(moved, array) and dtype != "bfloat16" and array.dtype.kind != "b":
        return moved // 2
    return moved


def _compare(
    output: Layout, eager: Callable[[], list[Array]], replay: Callable[[], list[Array]]
) -> None:
    """Each leaf of a replay must equal the eager one; or be random, if the eager one is."""
    eagers, replays = [eager()], [replay()]
    for index, leaf in enumerate(output.leaves):
        tolerance = 2e-2 if leaf.dtype in ("float16", "bfloat16") else 1e-3

        def same(a: list[Array], b: list[Array], index: int = index, by: float = tolerance) -> bool:
            return np.allclose(a[index], b[index], rtol=by, atol=by, equal_nan=True)

        if same(eagers[0], replays[0]):
            continue
        while len(eagers) < _DRAWS:
            eagers.append(eager())
            replays.append(replay())
        # A rare random outcome may show on one side only, but a frozen value never varies.
        agree_at_times = any(same(a, b) for a in eagers[1:] for b in replays)
        replay_varies = not all(same(replays[0], other) for other in replays)
        if not (agree_at_times or replay_varies):
            raise ValueError("a replay differs from the eager result on a second input")
