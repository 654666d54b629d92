"""Models that only copy, since the stand-in runtime carries values through copies alone."""

import os

import numpy as np
import pytest
import torch

ON_STANDIN = "CUDA_STANDIN" in os.environ
standin_only = pytest.mark.skipif(not ON_STANDIN, reason="needs the stand-in's faults or counters")
if ON_STANDIN:
    import cuda_standin as standin
else:
    standin = None

MAX_BATCH = 8


def schedules():
    """Twenty rounds. On the stand-in, queued work runs in another order in each."""
    for seed in range(20):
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


def written_late(values):
    """A CUDA tensor whose values are still on their way, on the current stream."""
    return torch.as_tensor(values).pin_memory().to("cuda", non_blocking=True)
