"""The streams that a pipeline works on, and their order with those of the rest of the program.

The model's code runs on the default stream, as a direct call would. So it comes after an
optimizer's step on weights that it shares, and a kernel that ignores the current stream stays in
order. The price is that a pass queues behind a learner's kernels. Only graphs that read nothing of
the learner's are spared that, and replay on a private stream.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from prefetch._system import compat
from prefetch._torch.cuda.lock import lock_of
from prefetch._torch.tensors import usable_device


class Streams(NamedTuple):
    upload: torch.cuda.Stream
    private: torch.cuda.Stream
    download: torch.cuda.Stream
    workspace_pool: Any  # where cuBLAS keeps the workspace of graphs captured on these streams


_streams_lock = threading.Lock()
_idle: defaultdict[torch.device, list[Streams]] = defaultdict(list)


def borrow_streams(device: torch.device) -> Streams:
    """Returns a pipeline's own streams, which are a closed engine's if there are any.

    Before 2.15, torch keeps a cuBLAS workspace for every stream that has run a matrix product, and
    never frees it. With new streams for each engine, every closed one would leave 32 MiB behind.
    """
    with _streams_lock:
        if _idle[device]:
            return _idle[device].pop()
        # Torch deals out 32 streams of each priority in turn, and users seldom ask for high ones.
        upload, private, download = (torch.cuda.Stream(device, priority=-1) for _ in range(3))
    return Streams(upload, private, download, torch.cuda.graph_pool_handle())


def give_back_streams(streams: Streams) -> None:
    """Call this only once they are idle, and their graphs are gone."""
    with _streams_lock:
        _idle[streams.upload.device].append(streams)


class ComputeStream:
    """An inference thread's current stream, which changes without losing the order of its work.

    As a context, it holds the device's lock for any work but a replay, on the default stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = lock_of(device)
        self.default = self.current = torch.cuda.default_stream(device)

    def move_to(self, stream: torch.cuda.Stream) -> None:
        """The lock must be held."""
        if stream is not self.current:
            stream.wait_stream(self.current)
            torch.cuda.set_stream(stream)
            self.current = stream

    def __enter__(self) -> None:
        self.lock.__enter__()
        try:
            self.move_to(self.default)
            compat.allow_graph_trees_on_all_threads()  # The user may have compiled the model.
        except BaseException:
            self.lock.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.lock.__exit__()
        compat.allow_graph_trees_on_all_threads()  # The pass may have been the first to use them.


def follower_of_callers(names: Iterable[str]) -> Callable[[], None] | None:
    """Returns a function that has later passes wait for what the calling thread has queued.

    A thread on the default stream is in order already. It returns `None` if none of the named
    devices is a CUDA device.
    """
    devices = {device for device in map(usable_device, names) if device.type == "cuda"}

    def follow() -> None:
        for device in devices:
            if compat.is_on_a_side_stream(device):
                torch.cuda.default_stream(device).wait_stream(torch.cuda.current_stream(device))

    return follow if devices else None
