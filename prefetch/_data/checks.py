"""Checks of single arguments. Each says what was expected and what came."""

import math
import numbers
import re
import threading
from typing import Any

import numpy as np

from prefetch._data import leaves
from prefetch._data.layout import Array
from prefetch._data.tree import Unusable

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


def hook(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, got {type(value).__name__}")


def mask(name: str, value: Any, shapes: set[tuple[int, ...]]) -> Array:
    try:
        array = leaves.read(list(value) if isinstance(value, tuple) else value)[1]
    except Unusable as problem:
        raise TypeError(problem.describe(name)) from None
    if array.shape not in shapes or not (array.dtype == bool or np.isin(array, (0, 1)).all()):
        count = max(shapes)
        wanted = f"hold one bool for each of {count[0]} environments" if count else "be a bool"
        raise ValueError(f"{name} must {wanted}, got {value!r}")
    return array.astype(bool)


def seconds(value: Any, name: str = "timeout") -> float | None:
    """A time-out; `None` for one that never comes."""
    if value is None:
        return None
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, got {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must not be negative, got {value!r}")
    return float(value) if float(value) < threading.TIMEOUT_MAX / 2 else None


def size(name: str, value: Any) -> int:
    """Bytes, from a number or from text. "MB" and "M" count in thousands, "MiB" in 1024s."""
    forms = 'a number of bytes, or a size such as "256MiB", "256 mb" or "1.5G"'
    if value is True or not isinstance(value, (str, numbers.Real)):
        raise TypeError(f"{name} must be {forms}; got {value!r}")
    amount = math.nan
    if not isinstance(value, str):
        amount = float(value)
    elif match := _SIZE.fullmatch(value.strip().replace("_", "")):
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        amount = float(number) * (1024 if binary else 1000) ** power
    if not (amount == 0 or 1 <= amount < 2**63):
        raise ValueError(f"{name} must be {forms}; got {value!r}")
    return round(amount)
