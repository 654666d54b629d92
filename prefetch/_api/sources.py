"""What a stream can tell of its source without reading it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prefetch._system.signals import reraise_interruption

_BY_INDEX = type(iter(np.zeros(1)))  # Python's own, for whatever has only `__getitem__`


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except Exception as error:  # a DataLoader's `__len__` may raise, and a long range's does
        reraise_interruption(error)
        return None


def iterator_from(source: Iterable[Any], start: int) -> tuple[Iterator[Any], int]:
    """With the count of elements still to be skipped. A data set loads none of those it skips."""
    iterator = iter(source)
    if start and type(iterator) is _BY_INDEX and iterator is not source:
        iterator.__setstate__(start)  # type: ignore[attr-defined]
        return iterator, 0
    return iterator, start
