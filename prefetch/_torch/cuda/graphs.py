"""Records CUDA graphs, in a process where other code uses the same device.

There is one graph for each kind of batch, batch size and slot, on that slot's own memory.
"""

import contextlib
import itertools
import time
import traceback
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from prefetch._data.layout import Layout
from prefetch._system import compat
from prefetch._torch.cuda.lock import DeviceLock
from prefetch._torch.cuda.slot import SMALL, Results, Slot, Views
from prefetch._torch.cuda.streams import Streams
from prefetch._torch.states import Form, States, StaticStates
from prefetch._torch.tensors import RunPass

_PAUSES = 0.01, 0.05, 0.25, 1.0  # seconds before each new try at a spoiled capture
_replicas = itertools.count()
_NOT_PERMITTED = 900  # CUDA's error for a call, such as a wait, that a capture can't hold

_NOT_THE_MODEL = tuple(map(str, [Path(torch.__file__).parent, Path(__file__).parents[1]]))


class SpoiledError(Exception):
    """The capture was invalidated, and not by the model's own call. Another try may succeed."""


class Recorder:
    """Records graphs that share their memory, so they must replay on one stream.

    It records on the upload stream, where the model never runs eagerly. That stream's cuBLAS
    workspace therefore serves graphs alone. An error spoils the pool and the recorder's generator
    for further captures, and the generator for its earlier graphs too.
    """

    def __init__(self, streams: Streams, pool: Any, new_seed: Callable[[], int]) -> None:
        self._streams = streams
        self._device = streams.upload.device
        self._pool = pool
        self._new_seed = new_seed
        self._generator = torch.Generator(self._device)

    def record(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Unlike `torch.cuda.graph`, this neither stalls the device nor restricts other threads."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._streams.upload), self._own_random_state():
            self._place_workspace()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                self._end(graph)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError as error:
            compat.clean_up_failed_capture(graph, self._pool, self._device)
            if getattr(_first_cause(error), "error_code", None) == _NOT_PERMITTED:
                raise
            raise SpoiledError from error

    def _place_workspace(self) -> None:
        """Have cuBLAS take its workspace from a pool that is never released.

        A graph holds the workspace's address, but torch drops all workspaces whenever
        `reduce-overhead` records anywhere in the process. Dropped into this pool, it stays ours.
        """
        with compat.allocating_from(self._streams.workspace_pool, self._device):
            allocate_cublas_workspace()

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """Gives the graph a generator of its own, so that replays and the learner share no state.

        A graph keeps whichever generator state was the default while it was captured. Meanwhile
        another thread may draw from that state too, or seed it, so it gets a new seed both before
        and after.
        """
        self._generator.manual_seed(self._new_seed())
        default = torch.cuda.default_generators[self._device.index]
        theirs = default.graphsafe_get_state()
        default.graphsafe_set_state(self._generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(theirs)
        self._generator.manual_seed(self._new_seed())


def allocate_cublas_workspace() -> None:
    """Have cuBLAS allocate what it keeps for the current stream, unless it has."""
    if not compat.KEEPS_CUBLAS_WORKSPACES:
        return
    matrix = torch.empty(16, 16, dtype=torch.float32, device="cuda")
    torch.addmm(matrix[0], matrix @ matrix, matrix)  # a bias brings in cuBLASLt's too


def explain_failed_capture(error: BaseException) -> str:
    """Why a capture failed, at which line of the model, and the fix where one is known."""
    cause = _first_cause(error)
    frames = traceback.extract_tb(cause.__traceback__)
    text = f"{type(cause).__name__}: {str(cause).partition(chr(10))[0]}"
    if isinstance(error, SpoiledError):
        return (
            f"{text}. It was invalidated at every try, as happens when another thread calls "
            "torch.cuda.synchronize(). Pause that thread and call warmup(), or use isolate=True."
        )
    if own := [frame for frame in frames if not frame.filename.startswith(_NOT_THE_MODEL)]:
        text += f" (at {own[-1].filename}:{own[-1].lineno})"
    match Path(frames[-1].filename).parts[-3:], frames[-1].name:
        case ("torch", "distributions", "distribution.py"), _:
            text += (
                ". A distribution checks its arguments by waiting for the device. Pass "
                "validate_args=False to it, or call "
                "torch.distributions.Distribution.set_default_validate_args(False) where the "
                "model runs."
            )
        case ("torch", "distributions", "normal.py"), "sample":
            text += ". Normal.sample() waits for the device; rsample() draws alike, and does not."
    return text


def _first_cause(error: BaseException) -> BaseException:
    while error.__context__:
        error = error.__context__
    return error


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Views  # kept alive here, even if the slot moves on to larger buffers
    results: Results
    has_copies: bool
    states: StaticStates | None

    def replay(self, states: States | None, leaves: list[torch.Tensor], size: int) -> Results:
        """`leaves` are those of the sessions' `states`, gathered for a batch of this size."""
        if not (states and self.states):
            self.graph.replay()
            return self.results
        self.states.load(leaves)
        self.graph.replay()
        states.new_shapes = states.shapes
        states.keep(self.states.new, size)
        return self.results


# A kind of batch has one layout, given by its code, and for sessions one form of their states.
Kind = tuple[bytes, Form]
# Readies the model for a capture at a size, given the states of the last one. It returns the
# output's layout, and the states for this one.
Prepare = Callable[[int, StaticStates | None], tuple[Layout, StaticStates | None]]


class Graphs:
    def __init__(
        self, streams: Streams, slots: list[Slot], device_lock: DeviceLock, forward: RunPass
    ) -> None:
        self._streams, self._slots = streams, slots
        self._device_lock, self._forward = device_lock, forward
        # By the layout's code, and then by the states' form, the size and the slot.
        self.by_layout: dict[bytes, dict[tuple[Form, int, Slot], Graph]] = {}
        self._pool: Any = None
        self._replica, self._seeds = next(_replicas), itertools.count()

    def keep_only(self, kinds: Container[Kind]) -> None:
        """Drops all other graphs. None of those may be running."""
        for code, graphs in self.by_layout.copy().items():
            self.by_layout[code] = {key: x for key, x in graphs.items() if (code, key[0]) in kinds}
            if not self.by_layout[code]:
                del self.by_layout[code]
        self._pool = None  # torch can't capture into a pool whose graphs are all gone

    def capture(self, layout: Layout, sizes: list[int], prepare: Prepare) -> None:
        """No batch may be in flight. A capture that another thread has spoiled is tried again."""
        for pause in *_PAUSES, None:
            try:
                graphs = self._record_all(layout, sizes, prepare)
                self.by_layout.setdefault(layout.code, {}).update(graphs)
                return
            except Exception as error:
                self._pool = None
                if pause is None or not isinstance(error, SpoiledError):
                    raise
            time.sleep(pause)

    def _record_all(
        self, layout: Layout, sizes: list[int], prepare: Prepare
    ) -> dict[tuple[Form, int, Slot], Graph]:
        graphs, states = {}, None
        with self._device_lock.exclusive():
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            recorder = Recorder(self._streams, self._pool, self._new_seed)
            # The largest comes first, so that the others fit in the memory that it takes.
            for size in sorted(sizes, reverse=True):
                output, states = prepare(size, states)
                # A graph can't use the memory that eager passes have left in torch's cache, and
                # torch can't free that memory once the capture has begun.
                torch.cuda.empty_cache()
                for slot in self._slots:
                    graph = self._record(recorder, slot, layout, output, states, size)
                    graphs[states.form if states else (), size, slot] = graph
        return graphs

    def _record(
        self,
        recorder: Recorder,
        slot: Slot,
        layout: Layout,
        expected: Layout,
        states: StaticStates | None,
        size: int,
    ) -> Graph:
        inputs, outputs = slot.inputs.views(layout, size), slot.outputs.views(expected, size)
        has_copies = size * (layout.row_bytes + expected.row_bytes) <= SMALL

        def run() -> None:
            if has_copies:
                inputs.upload()
            output, found = self._forward(layout, inputs.for_the_model(), size, states)
            if not all(tensor.is_cuda for tensor in found):
                raise ValueError("the model returns values that are not on its device")
            if output.code != expected.code:
                raise ValueError(f"the model's output changed from {expected} to {output}")
            for target, tensor in zip(outputs.device_leaves, found, strict=True):
                target.copy_(tensor, non_blocking=True)
            if has_copies:
                outputs.download()

        results = Results(expected, outputs, outputs.host_leaves)
        return Graph(recorder.record(run), inputs, results, has_copies, states)

    def _new_seed(self) -> int:
        """A seed that follows from the process's, and draws none of the learner's numbers."""
        name = f"{self._replica} {next(self._seeds)}".encode()
        return xxhash.xxh3_64_intdigest(name, torch.cuda.initial_seed())
