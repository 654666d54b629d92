"""Samples that reach the model as arguments, and the constants among those."""

import functools
import json
import warnings
from typing import Any

import msgspec

CONSTANTS = frozenset([type(None), bool, int, float, str])

_WINDOW, _MOST_VALUES = 64, 8  # so many values in so many calls are no setting


class Args(msgspec.Struct, frozen=True):
    positional: tuple[Any, ...]
    named: dict[str, Any]


def args(*args: Any, **kwargs: Any) -> Args:
    """A sample that reaches the model as arguments: `model(*args, **kwargs)`.

    Python's own `None`, `bool`, `int`, `float` and `str` are constants: the model gets them as they
    are, and only calls with equal ones share a batch. Every other argument is a sample.
    """
    return Args(args, kwargs)


spelled = json.dumps  # which tells 1, 1.0 and True apart
constant = functools.lru_cache(1024)(json.loads)


class NumberWatch:
    """Notices a Python number that differs from call to call. Safe on any thread."""

    def __init__(self) -> None:
        self.warned = False
        self._seen: set[tuple[Any, ...]] = set()
        self._calls = 0

    def note(self, numbers: tuple[Any, ...]) -> None:
        """One call's constants that are ints or floats."""
        self._seen.add(numbers)
        self._calls += 1
        if len(self._seen) >= _MOST_VALUES and not self.warned:
            self.warned = True
            warnings.warn(
                f"prefetch: the Python numbers among the arguments, now {list(numbers)}, differ "
                "from call to call. They are constants, so these calls share no batch. Pass a "
                "number that belongs to the row as a NumPy scalar, such as np.int64(action).",
                RuntimeWarning,
                stacklevel=6,
            )
        if self._calls >= _WINDOW:
            self._seen, self._calls = set(), 0
