"""The names under which rows are cached."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from prefetch._data.layout import Array
from prefetch._data.rows import Rows
from prefetch._system.pool import LARGE

Key = int | str | bytes
Keys = Key | Sequence[Key] | Array

_LONGEST_LITERAL = 128  # longer rows and keys are known by their digest
_digest = xxhash.xxh3_128_digest


def cache_keys(rows: Rows, batched: bool, key: Keys | None, scope: bytes = b"") -> list[bytes]:
    """One key per row: the user's, within `scope`; or else the row itself with its layout."""
    if key is None:
        layout = rows.layout
        if rows.count != 1 or len(rows.leaves) != 1:
            return _keys_by_content(rows)
        leaf: Any = rows.leaves[0]
        return [layout.digest + (leaf if layout.row_bytes <= _LONGEST_LITERAL else _digest(leaf))]
    scope += rows.layout.scope
    if not batched:
        return [scope + _user_key(key)]
    if isinstance(key, (str, bytes)) or not hasattr(key, "__len__"):
        raise TypeError(f"with batched=True, key must hold one key per row, got {key!r}")
    keys: Any = key.tolist() if hasattr(key, "tolist") else key
    if len(keys) != rows.count:
        raise ValueError(f"key must hold one key per row: got {len(keys)} for {rows.count} rows")
    return [scope + _user_key(each) for each in keys]


def _keys_by_content(rows: Rows) -> list[bytes]:
    layout = rows.layout
    prefix, literal = layout.digest, layout.row_bytes <= _LONGEST_LITERAL
    named = [_names(rows, index, literal) for index in range(len(rows.leaves))]
    if len(named) == 1:
        return [prefix + name for name in named[0]]
    joined = map(b"".join, zip(*named, strict=True))
    return [prefix + name for name in (joined if literal else map(_digest, joined))]


def _names(rows: Rows, index: int, literal: bool) -> list[bytes]:
    """For one leaf, each row's bytes or their digest."""
    leaf: Any = rows.leaves[index]
    if rows.count == 1:
        return [bytes(leaf) if literal else _digest(leaf)]
    if len(leaf) < LARGE or literal:
        return rows.cells(index) if literal else list(map(_digest, rows.cells(index)))
    size, view = rows.layout.sizes[index], memoryview(leaf)
    return [_digest(view[start : start + size]) for start in range(0, len(view), size)]


def _user_key(key: object) -> bytes:
    if isinstance(key, str):
        tag, data = b"s", key.encode(errors="surrogatepass")
    elif isinstance(key, bytes):
        tag, data = b"b", key
    elif isinstance(key, (int, np.integer)):
        tag, data = b"i", b"%x" % int(key)
    else:
        raise TypeError(f"a key must be an int, str or bytes, got {type(key).__name__}")
    return tag + data if len(data) <= _LONGEST_LITERAL else tag.upper() + _digest(data)
