"""The arguments of `chunks`."""

import numbers
from collections.abc import Callable
from typing import Any, Literal

from prefetch._data import validate

RefillAt = int | float | Literal["auto"]
Blend = float | Callable[[Any, Any], Any]
Prepare = Callable[[Any, Any, int], Any] | None
OnEmpty = Literal["wait", "hold"] | Callable[[Any], Any]


def checked_refill_at(value: Any, delay: int | None) -> int | float | None:
    forms = 'refill_at must be "auto", a number of actions, or a share of H from 0 to 1'
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise TypeError(f"{forms}; got {value!r}")
    if value == "auto":
        return None
    if isinstance(value, numbers.Integral):
        if validate.count("refill_at", value, least=0) < (delay or 0):
            raise ValueError(f"refill_at={value} leaves too few actions to cover delay={delay}")
        return int(value)
    if isinstance(value, str) or not 0 <= float(value) <= 1:
        raise ValueError(f"{forms}; got {value!r}")
    return float(value)


def checked_blend(value: Any) -> Blend:
    if callable(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, numbers.Real):
        raise TypeError(f"blend must be a weight or a function of two actions, got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"blend must be from 0 to 1, got {value!r}")
    return float(value)


def checked_on_empty(value: Any) -> OnEmpty:
    if callable(value) or (isinstance(value, str) and value in ("wait", "hold")):
        return value  # type: ignore[no-any-return]
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f'on_empty must be "wait", "hold" or a function of the last action; got {value!r}')
