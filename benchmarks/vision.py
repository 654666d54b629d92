"""Imports torchvision from where the Makefile puts it."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch


def import_torchvision() -> Any:
    """Without its compiled operators, which don't load beside torch's CPU build."""
    if "torchvision" in sys.modules:
        return sys.modules["torchvision"]
    sys.path.append(str(Path(__file__).parent.parent / ".venv" / "vision"))
    with contextlib.suppress(RuntimeError):
        return __import__("torchvision")
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    return __import__("torchvision")
