"""The benchmarks' models. Importing this sets torch to one thread, for every contestant."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from prefetch._cli.workload import board, tower

__all__ = ["board", "camera", "direct", "flat_cost", "inputs_like", "tiny", "tower", "two_headed"]

torch.set_num_threads(1)


def tiny() -> tuple[nn.Module, np.ndarray]:
    torch.manual_seed(0)
    layers = nn.Linear(20, 100), nn.ReLU(), nn.Linear(100, 50), nn.ReLU(), nn.Linear(50, 30)
    return nn.Sequential(*layers).eval(), np.zeros(20, np.float32)


class _Camera(nn.Module):
    """Cheap, so that the transport is what counts."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(3 * 14 * 14, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(x[:, :, ::16, ::16].flatten(1))


def camera() -> tuple[nn.Module, np.ndarray]:
    torch.manual_seed(0)
    return _Camera().eval(), np.zeros((3, 224, 224), np.float32)


class _TwoHeaded(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(24, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.policy, self.value = nn.Linear(64, 6), nn.Linear(64, 1)

    def forward(self, x: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        hidden = self.body(torch.cat([x["state"], x["goal"]], 1))
        return {"logits": self.policy(hidden), "value": self.value(hidden)}


def two_headed() -> tuple[nn.Module, dict[str, np.ndarray]]:
    """Dicts in and out."""
    torch.manual_seed(0)
    return _TwoHeaded().eval(), {"state": np.zeros(20, np.float32), "goal": np.zeros(4, np.float32)}


def flat_cost(seconds: float = 0.005) -> tuple[Callable[[Any], Any], np.ndarray]:
    """Waits rather than computes, whatever the batch's size, as a host does for a GPU."""

    def model(x: torch.Tensor) -> torch.Tensor:
        time.sleep(seconds)
        return x + 1

    return model, np.zeros(20, np.float32)


def inputs_like(example: Any, count: int) -> list[Any]:
    random = np.random.default_rng(0)

    def like(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: like(value) for key, value in x.items()}
        if x.dtype == np.uint8:
            return random.integers(0, 256, x.shape, np.uint8)
        return random.random(x.shape, np.float32)

    return [like(example) for _ in range(count)]


def direct(model: Callable[[Any], Any], samples: list[Any]) -> list[Any]:
    """Stack, call and split, as one would by hand."""
    torch.get_num_threads()  # a new thread obeys `set_num_threads` only from this call on
    with torch.no_grad():
        if not isinstance(samples[0], dict):
            return list(model(torch.from_numpy(np.stack(samples))).numpy())
        batch = {key: torch.from_numpy(np.stack([x[key] for x in samples])) for key in samples[0]}
        output = {key: value.numpy() for key, value in model(batch).items()}
    return [{key: value[row] for key, value in output.items()} for row in range(len(samples))]
