"""Records CUDA graphs, in a process where other code uses the same device.

There is one graph for each warmed-up layout, batch size and slot, on that slot's own memory.
"""

import contextlib
import functools
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from prefetch._data.layout import Layout
from prefetch._system import compat
from prefetch._torch.cuda.slot import Results, Slot, Streams, Views
from prefetch._torch.tensors import RunPass

_SHORT_PASS = 1.0  # seconds for which all engines are held up for the sake of a slow one
_LONGEST_PASS = 300.0  # seconds; a compilation counts as a pass
# Bytes of a batch's input and output. Up to this, the copies take the device less time than
# queueing them on streams of their own takes the host, so the graph makes them.
_SMALL = 512 << 10
_PAUSES = 0.01, 0.05, 0.25, 1.0  # seconds before each new try at a spoiled capture
_replicas = itertools.count()
_NOT_PERMITTED = 900  # CUDA's error for a call, such as a wait, that a capture can't hold

_NOT_THE_MODEL = tuple(map(str, [Path(torch.__file__).parent, Path(__file__).parents[1]]))


class DeviceLock:
    """Keeps this process's engines off a device while one of them captures graphs on it.

    Beside a capture, another thread's random numbers raise, and its synchronisation spoils the
    capture. This is a readers-writer lock: `with lock:` shares the device, and does not nest. Only
    inference threads use it. `_changed` guards every field.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._one_at_a_time = threading.Lock()
        self._working: set[int] = set()
        self._is_barred: Callable[[int], bool] | None = None

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._is_barred and self._is_barred(thread):
                self._changed.wait()
            self._working.add(thread)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._working.discard(threading.get_ident())
            if self._is_barred:
                self._changed.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """No other thread works meanwhile. Raises `TimeoutError` if one seems to hang."""
        with self._one_at_a_time:
            try:
                with self._changed:
                    self._wait_for_the_others()
                yield
            finally:
                with self._changed:
                    self._bar(None)

    def _wait_for_the_others(self) -> None:
        """Bars all other threads, and waits for their passes to end.

        If some pass is slow, only its thread stays barred while it ends, so that the other engines
        go on.
        """
        slow: frozenset[int] = frozenset()  # it only grows, or two could take turns for ever
        while True:
            self._bar(threading.get_ident().__ne__)
            if self._changed.wait_for(lambda: not self._working, _SHORT_PASS):
                return
            slow |= self._working
            if not self._wait_for_the_slow(slow):
                raise TimeoutError(f"another engine's pass has run for {_LONGEST_PASS:.0f} s")

    def _wait_for_the_slow(self, slow: frozenset[int]) -> bool:
        self._bar(slow.__contains__)
        return self._changed.wait_for(lambda: slow.isdisjoint(self._working), _LONGEST_PASS)

    def _bar(self, is_barred: Callable[[int], bool] | None) -> None:
        self._is_barred = is_barred
        self._changed.notify_all()


_by_device: dict[torch.device, DeviceLock] = {}


def lock_of(device: torch.device) -> DeviceLock:
    return _by_device.setdefault(device, DeviceLock())


class SpoiledError(Exception):
    """The capture was invalidated, and not by the model's own call. Another try may succeed."""


class Recorder:
    """Records graphs that share their memory, so they must replay on one stream.

    It records on the upload stream, where the model never runs eagerly. That stream's cuBLAS
    workspace therefore serves graphs alone. An error spoils the pool and the recorder's generator
    for further captures, and the generator for its earlier graphs too.
    """

    def __init__(self, streams: Streams, pool: Any, seed: int) -> None:
        self._streams = streams
        self._device = streams.upload.device
        self._pool = pool
        self._seed = seed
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

        A graph keeps whichever generator state was the default while it was captured.
        """
        if not compat.GRAPHS_SHARE_RANDOM_STATE:
            yield
            return
        default = torch.cuda.default_generators[self._device.index]
        theirs = default.graphsafe_get_state()
        default.graphsafe_set_state(self._generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(theirs)
        self._generator.manual_seed(self._seed)  # last, since another thread may have seeded it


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

    def replay(self) -> Results:
        self.graph.replay()
        return self.results


Key = tuple[bytes, int, Slot]


class Graphs:
    def __init__(
        self, streams: Streams, slots: list[Slot], device_lock: DeviceLock, forward: RunPass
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
        """Drops that layout's graphs, or all. None of them may be running."""
        graphs = self._graphs.items()
        self._graphs = {key: graph for key, graph in graphs if layout and key[0] != layout.code}
        self._pool = None  # torch can't capture into a pool whose graphs are all gone

    def capture(self, layout: Layout, outputs: dict[int, Layout]) -> None:
        """Captures a graph for each size in `outputs`, which has the layout that an eager pass
        gave.

        No batch may be in flight. A capture that another thread has spoiled is tried again.
        """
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
        """A seed that follows from the process's, and draws none of the learner's numbers."""
        name = f"{self._replica} {next(self._recorders)}".encode()
        return xxhash.xxh3_64_intdigest(name, torch.cuda.initial_seed())
