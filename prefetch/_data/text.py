"""Leaves of text, which users and models see as a `str` or a list of them.

In between, a text is its UTF-8 bytes, and a leaf of texts is a NumPy array of those objects. So
their lengths are no part of a layout, and rows with any texts share a batch without padding.
"""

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
    if (strings := _strings_in(value)) is None:
        return None
    items = strings.ravel().tolist()
    for place, item in enumerate(items):
        if not isinstance(item, str):
            raise UnsupportedValue(f"holds strings, but also {item!r:.40} at index {place}")
    lengths = list(map(len, items))  # A character takes at least a byte.
    check_size(sum(lengths))
    if max(lengths, default=0) <= longest:
        items = [str.encode(item, errors=_ERRORS) for item in items]
    if max(map(len, items), default=0) > longest:
        raise TooLarge(f"has a text of over {longest:,} bytes as UTF-8, which is the limit")
    return array_of(items, strings.shape)


def _strings_in(value: Any) -> Array | None:
    """Returns an array of the value's items, if any of them is a string."""
    if isinstance(value, str):
        return array_of([value], ())
    if isinstance(value, (list, tuple)):
        return array_of(value, (len(value),)) if _has_a_string(value) else None
    kind = getattr(getattr(value, "dtype", None), "kind", None)  # A column of pandas has one too.
    if kind not in ("U", "T", "O"):
        return None
    items = np.asarray(value, object)
    return items if kind != "O" or _has_a_string(items.flat) else None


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
