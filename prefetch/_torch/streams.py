"""The three CUDA streams of a pipeline, handed on from one engine to the next.

Before 2.15, torch keeps a cuBLAS workspace for every stream that has run a matrix product, and
never frees it. With new streams for each engine, every closed one would leave 32 MiB behind.
"""

import threading
from collections import defaultdict
from typing import Any, NamedTuple

import torch

_POOLED = 32  # streams of one priority, which torch deals out in turn


class Streams(NamedTuple):
    upload: torch.cuda.Stream
    compute: torch.cuda.Stream
    download: torch.cuda.Stream
    workspace_pool: Any  # where cuBLAS keeps the workspace of graphs captured on these streams


_lock = threading.Lock()
_idle: defaultdict[torch.device, list[Streams]] = defaultdict(list)
_taken: set[torch.cuda.Stream] = set()


def borrow(device: torch.device) -> Streams:
    with _lock:
        if _idle[device]:
            return _idle[device].pop()
        upload, compute, download = (_unshared(device) for _ in range(3))
    return Streams(upload, compute, download, torch.cuda.graph_pool_handle())


def give_back(streams: Streams) -> None:
    """Only once they are idle, and their graphs are gone."""
    with _lock:
        _idle[streams.compute.device].append(streams)


def _unshared(device: torch.device) -> torch.cuda.Stream:
    """From the urgent pool, which user code seldom draws on."""
    for _ in range(_POOLED):
        stream = torch.cuda.Stream(device, priority=-1)
        if stream not in _taken:
            break
    _taken.add(stream)
    return stream
