"""Imports an example's module, for the benchmarks that measure the examples' own code."""

import importlib
import sys
from pathlib import Path
from typing import Any


def load(name: str) -> Any:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
    return importlib.import_module(name)
