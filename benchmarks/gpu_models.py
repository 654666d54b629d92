"""Two networks of realistic size for gpu.py, with random weights."""

import numpy as np
import torch
from torch import nn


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
