"""Leaves of text, which users and models see as a `str` or a list of them.

In between, a text is its UTF-8 bytes, and a leaf of texts is a NumPy array of those objects. So
their lengths are no part of a layout, and rows with any texts share a batch without padding.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from prefetch._data.layout import Array
from prefetch._data.tree import MAX_BYTES, TooLarge, UnsupportedValue, check_size

LONGEST = 4 << 20  # bytes in one text of a sample
OVERHEAD = 48  # bytes that each text takes beside its own: a header, and its place in a list
# Python's strings may hold half of a surrogate pair, as from a file name or from JSON.
_ERRORS = "surrogatepass"


def read(value: Any, longest: int = MAX_BYTES) -> Array | None:
    """Returns the texts of a leaf, or `None` if it is not text.

    Raises:
        UnsupportedValue: A text has more bytes than `longest`, or only some items are strings.
    """
    if (strings := strings_in(value)) is None:
        return None
    if 0 in strings.shape[1:]:  # Its empty lists would take memory that no limit has counted.
        raise UnsupportedValue(f"is an array of strings with empty rows: {strings.shape}")
    check_size(sum(map(operator.length_hint, strings.flat)))  # before any is copied
    texts = []
    for place, item in enumerate(strings.flat):
        if not isinstance(item, str):
            raise UnsupportedValue(f"holds strings, but also {item!r:.40} at index {place}")
        if len(item) > longest or len(data := str.encode(item, errors=_ERRORS)) > longest:
            raise TooLarge(f"has a text of over {longest:,} bytes as UTF-8, which is the limit")
        texts.append(data)
    return array_of(texts, strings.shape)


def strings_in(value: Any) -> Array | None:
    """Returns an array of a leaf's items if it is meant as text, and otherwise `None`."""
    if isinstance(value, str):
        return array_of([value], ())
    if isinstance(value, (list, tuple)):
        is_text = value and _has_a_string(value[0] if type(value[0]) is list else value)
        return np.array(value, object) if is_text else None
    kind = getattr(getattr(value, "dtype", None), "kind", None)  # A column of pandas has one too.
    if kind not in ("U", "T", "O") or np.ma.is_masked(value):
        return None
    check_size(OVERHEAD * math.prod(max(1, size) for size in value.shape))  # before it is expanded
    items = np.asarray(value, object)
    return items if kind != "O" or not items.size or _has_a_string(items.flat) else None


def _has_a_string(items: Iterable[Any]) -> bool:
    return any(issubclass(kind, str) for kind in set(map(type, items)))


def array_of(items: Sequence[Any], shape: tuple[int, ...]) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def shown(texts: Array) -> Any:
    """Returns a `str`, or lists of them that are nested as the array's axes are."""
    strings = [item.decode(errors=_ERRORS) for item in texts.flat]
    return array_of(strings, texts.shape).tolist()


def size_of(texts: list[bytes]) -> int:
    """Returns the bytes of memory that they take, which is more than in any message."""
    return sum(map(len, texts)) + OVERHEAD * len(texts)
