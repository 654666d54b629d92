"""The benchmarks' models, all with random weights, and inputs for them."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from prefetch._cli.workload import board as board
from prefetch._cli.workload import tower as tower

ON_STANDIN = "CUDA_STANDIN" in os.environ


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


def import_torchvision() -> Any:
    """Imports it from where the Makefile puts it.

    Its compiled operators don't load beside torch's CPU build, so two of them are declared here.
    """
    if "torchvision" in sys.modules:
        return sys.modules["torchvision"]
    sys.path.append(str(Path(__file__).parent.parent / ".venv" / "vision"))
    with contextlib.suppress(RuntimeError):
        return __import__("torchvision")
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    return __import__("torchvision")


# ---- For the GPU


def gpu_forward(model: Callable[..., Any], batch: torch.Tensor) -> torch.Tensor:
    """Runs one pass, for the engines and their rivals alike."""
    if ON_STANDIN:
        torch.backends.cudnn.enabled = False  # here, to reach an isolated engine's process too
    with torch.no_grad():
        return model(batch)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.cell, self.head = nn.GRUCell(256, 256), nn.Linear(256, 8)

    def forward(self, x: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        state = self.cell(self.body(x), state)
        return self.head(state), state


def recurrent() -> tuple[nn.Module, np.ndarray, np.ndarray]:
    """Also returns the initial state."""
    torch.manual_seed(0)
    return _Recurrent().eval(), np.zeros(64, np.float32), np.zeros(256, np.float32)


def _block(inputs: int, outputs: int) -> nn.Module:
    def layer(width: int) -> list[nn.Module]:
        return [nn.Conv1d(width, outputs, 5, padding=2), nn.GroupNorm(8, outputs), nn.Mish()]

    return nn.Sequential(*layer(inputs), *layer(outputs))


class _UNet(nn.Module):
    """One denoising step of a diffusion policy, over (features, horizon)."""

    def __init__(self, features: int, actions: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_block, (features, *widths), widths))
        self.up = nn.ModuleList(
            _block(widths[level] + widths[level - 1], widths[level - 1])
            for level in reversed(range(1, len(widths)))
        )
        self.head = nn.Conv1d(widths[0], actions, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.avg_pool1d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def unet() -> tuple[nn.Module, np.ndarray]:
    return _UNet(32, 7, (256, 512, 1024)).eval(), np.zeros((32, 32), np.float32)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU()),
            *(_convolution(width, width, 3, stride), nn.ReLU()),
            _convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


class _FromBytes(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / 255


def resnet50() -> tuple[nn.Module, np.ndarray]:
    """On uint8 images, as a camera gives them."""
    layers = [_FromBytes(), _convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
        for index in range(count):
            layers.append(_Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
    return nn.Sequential(*layers).eval(), np.zeros((3, 224, 224), np.uint8)
