"""Dicts and sets that only save work, and must not grow with a program's variety of shapes."""

from typing import Any


def make_room(memo: dict[Any, Any] | set[Any], most: int = 1024) -> None:
    """Empties a full one. Unlike evicting, that is one atomic step and costs a hit nothing."""
    if len(memo) >= most:
        memo.clear()
