"""Recording CUDA graphs in a process where other code uses the same device."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from prefetch._system.process import keep_forever
from prefetch._torch.streams import Streams

_NOT_PERMITTED = 900  # CUDA's error for a call, such as a wait, that a capture can't hold
# Until 2.13, all graphs on one generator read their seed and offset from the same two tensors.
_SHARES_RANDOM_STATE = torch.__version__ < "2.13"
# From 2.15, each matrix product allocates and frees its own cuBLAS workspace, unless the user asks
# for the old way. During a capture it then comes from the graph's own pool, like any temporary.
_KEEPS_WORKSPACES = (
    torch.__version__ < "2.15" or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE", "0") != "0"
)
_NOT_THE_MODEL = tuple(map(str, [Path(torch.__file__).parent, Path(__file__).parent]))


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
            self._leave_capture_mode(graph)
            if getattr(_first(error), "error_code", None) == _NOT_PERMITTED:
                raise
            raise SpoiledError from error

    def _leave_capture_mode(self, graph: torch.cuda.CUDAGraph) -> None:
        """Torch 2.11's allocator would free nothing ever again, and 2.13's not this pool."""
        if torch.__version__ >= "2.14":
            return
        with contextlib.suppress(RuntimeError):  # 2.13 has done this much
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
        torch._C._cuda_releasePool(self._device.index, self._pool)
        keep_forever(graph)  # 2.11's pinned allocator still has a pointer to it

    def _place_workspace(self) -> None:
        """Have cuBLAS take its workspace from a pool that is never released.

        A graph holds the workspace's address, but torch drops all workspaces whenever
        `reduce-overhead` records anywhere in the process. Dropped into this pool, it stays ours.
        """
        pool = self._device.index, self._streams.workspace_pool
        torch._C._cuda_beginAllocateCurrentThreadToPool(*pool)
        try:
            take_workspace()
        finally:
            torch._C._cuda_endAllocateToPool(*pool)

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """A graph keeps the generator state that was the default while it was captured."""
        if not _SHARES_RANDOM_STATE:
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


def take_workspace() -> None:
    """Have cuBLAS allocate what it keeps for the current stream, unless it has."""
    if not _KEEPS_WORKSPACES:
        return
    matrix = torch.empty(16, 16, dtype=torch.float32, device="cuda")
    torch.addmm(matrix[0], matrix @ matrix, matrix)  # a bias brings in cuBLASLt's too


def explain(error: BaseException) -> str:
    """Why a capture failed, at which line of the model, and the fix where one is known."""
    cause = _first(error)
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


def _first(error: BaseException) -> BaseException:
    while error.__context__:
        error = error.__context__
    return error
