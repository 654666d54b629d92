"""Models that only copy, since the stand-in runtime carries values through copies alone."""

import contextlib
import os

import numpy as np
import pytest
import torch

from tests.support import is_a_check

ON_STANDIN = "CUDA_STANDIN" in os.environ
standin_only = pytest.mark.skipif(not ON_STANDIN, reason="needs the stand-in's faults or counters")
gpu_only = pytest.mark.skipif(ON_STANDIN, reason="needs kernels that compute")
two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
graphs_must_hold = pytest.mark.filterwarnings("error:prefetch. CUDA graph")
if ON_STANDIN:
    import cuda_standin as standin
else:
    standin = None

SCHEDULES = int(os.environ.get("SCHEDULES", "6"))
MAX_BATCH = 8
GRAPHED = {"max_batch": MAX_BATCH, "example": np.ones(4, np.float32), "cuda_graphs": True}
WIDE = 40_000  # floats in a row, so that most batches are too large for a graph to copy


def schedules():
    """On the stand-in, queued work runs in another order in each round."""
    for seed in range(SCHEDULES):
        if standin:
            standin.set_seed(seed)
        yield seed


def distinct(seed, count, width=4):
    """Values that no earlier batch has left in recycled memory."""
    first = (seed + 1) * 10_000
    return np.arange(first, first + count * width, dtype=np.float32).reshape(count, width)


def echo(x):
    return x.clone()


class Tagged(torch.nn.Module):
    """Returns its input, and a row of its one weight."""

    def __init__(self, tag=0.0, device="cpu"):
        super().__init__()
        self.tag = torch.nn.Parameter(torch.full((MAX_BATCH, 2), float(tag), device=device))

    def forward(self, x):
        return {"x": x.clone(), "tag": self.tag[: len(x)].clone()}


_passes = []


class Counted(torch.nn.Module):
    """Tells eager passes from replays, in which no Python runs."""

    @staticmethod
    def note_a_pass():
        if not is_a_check():
            _passes.append(None)

    @staticmethod
    @contextlib.contextmanager
    def passes():
        """Yields a list that afterwards has an item for each eager pass meanwhile."""
        before, seen = len(_passes), []
        yield seen
        seen += _passes[before:]


def written_late(values):
    """A CUDA tensor whose values are still on their way, on the current stream."""
    return torch.as_tensor(values).pin_memory().to("cuda", non_blocking=True)


def prove_graphs(engine, width=4):
    """A second sample, on which an engine checks its graphs against the eager model."""
    engine.warmup(np.full(width, -1, np.float32))


def queue_device_assert():
    """On the current stream, to fail only once something waits for it."""
    if standin:
        standin.set_seed(0)
        standin.device_assert()
    else:
        values, index = torch.ones(4, device="cuda"), torch.full((1,), 10**6, device="cuda")
        values[index * 0]  # loading a kernel waits for the device
        torch.cuda._sleep(10**9)
        values[index]
