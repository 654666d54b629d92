"""Validation of the arguments that users pass.

Each function takes the argument's name and its value, and returns the value in its plain type. For
a bad one it raises `TypeError` or `ValueError`, with a text that says what was expected.
"""

import math
import numbers
import re
import threading
from typing import Any

import numpy as np

from prefetch._data import leaves
from prefetch._data.layout import Array
from prefetch._data.tree import UnsupportedValue

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes?)?", re.IGNORECASE)


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not least <= int(value) < 2**63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, got {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def hook(name: str, value: Any) -> Any:
    """Accepts a callable or `None`."""
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, got {type(value).__name__}")
    return value


def mask(name: str, value: Any, shapes: set[tuple[int, ...]]) -> Array:
    """Accepts bools, or zeros and ones, in any of these shapes. Returns a new array of bools."""
    try:
        array = leaves.read(list(value) if isinstance(value, tuple) else value)[1]
    except UnsupportedValue as problem:
        raise TypeError(problem.describe(name)) from None
    if array.shape not in shapes or not (array.dtype == bool or np.isin(array, (0, 1)).all()):
        shape = max(shapes)
        wanted = f"hold one bool for each of {shape[0]} environments" if shape else "be a bool"
        raise ValueError(f"{name} must {wanted}, got {value!r}")
    return array.astype(bool)


def seconds(value: Any, name: str = "timeout") -> float | None:
    """Accepts a time-out. One that is too long for a lock to wait becomes `None`: no limit."""
    if value is None:
        return None
    if not isinstance(value, (float, int, numbers.Real)):  # The first two are far quicker to check.
        raise TypeError(f"{name} must be a number of seconds or None, got {value!r}")
    if not float(value) >= 0:  # written so that NaN fails too
        raise ValueError(f"{name} must not be negative, got {value!r}")
    return float(value) if float(value) < threading.TIMEOUT_MAX / 2 else None


def size(name: str, value: Any) -> int:
    """Accepts bytes as a number or as text. "MB" and "M" count in thousands, "MiB" in 1024s."""
    expected = 'a number of bytes, or a size such as "256MiB", "256 mb" or "1.5G"'
    if value is True or not isinstance(value, (str, numbers.Real)):
        raise TypeError(f"{name} must be {expected}; got {value!r}")
    amount = math.nan
    if not isinstance(value, str):
        amount = float(value)
    elif match := _SIZE.fullmatch(value.strip().replace("_", "")):
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        amount = float(number) * (1024 if binary else 1000) ** power
    if not (amount == 0 or 1 <= amount < 2**63):
        raise ValueError(f"{name} must be {expected}; got {value!r}")
    return round(amount)
