"""The demo's model and consumer, which the benchmarks use too."""

import statistics
import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x + self.body(x))


def board() -> tuple[nn.Module, NDArray[np.float32]]:
    """Returns a small AlphaZero-style network for Connect Four, and an example of its input."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            *(_Residual(32) for _ in range(4)),
            nn.Flatten(),
            nn.Linear(32 * 6 * 7, 8),
        )
    return model.eval(), np.zeros((3, 6, 7), np.float32)


def tower() -> tuple[nn.Module, NDArray[np.float32]]:
    """Returns a wider network for Go, whose operators last for milliseconds, and an example."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(3, 64, 3, padding=1),
            *(_Residual(64) for _ in range(4)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
    return model.eval(), np.zeros((3, 19, 19), np.float32)


def work(steps: int) -> int:
    """Stands for a consumer's work. It is pure Python, so it holds the GIL throughout."""
    total = 0
    for step in range(steps):
        total += step & 7
    return total


def steps_for(seconds: float) -> int:
    """Returns the argument that makes `work` take this long."""
    steps = 2000
    for _ in range(2):  # small ints are cheaper, so it is timed again near the first answer
        times = []
        for _ in range(21):
            start = time.perf_counter()
            work(steps)
            times.append(time.perf_counter() - start)
        steps = max(1, round(steps * seconds / statistics.median(times)))
    return steps


def steps_beside(model: nn.Module, batch: NDArray[np.float32], weight: float) -> int:
    """Returns the argument that makes `work` take `weight` times the model's time for a row.

    The two are timed in turns, since a shared machine's speed changes from second to second.
    """
    steps, estimates = 2000, []
    with torch.no_grad():
        for _ in range(15):
            start = time.perf_counter()
            model(torch.from_numpy(batch))
            middle = time.perf_counter()
            for _ in batch:
                work(steps)
            estimates.append(steps * (middle - start) / (time.perf_counter() - middle))
            steps = max(1, round(statistics.median(estimates)))
    return max(1, round(weight * steps))
