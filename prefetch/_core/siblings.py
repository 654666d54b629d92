"""Engines of this process that have adopted the same weights. An update of one changes all."""

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from prefetch._data.messages import Command, Reply, Update
from prefetch._system.process import after_fork

if TYPE_CHECKING:
    from prefetch._core.core import Core

WARNING = (
    "prefetch: another engine has adopted these weights too. It answers with the new ones from "
    "now on, but a pass that it ran during the update may have mixed both. With copy=True, each "
    "engine has its own."
)

_adopted: "dict[weakref.ref[Core], frozenset[int]]" = {}
after_fork(_adopted.clear)


def enrol(core: "Core", weights: frozenset[int]) -> None:
    if weights:
        _adopted[weakref.ref(core)] = weights


def leave(core: "Core") -> None:
    _adopted.pop(weakref.ref(core), None)


def of(core: "Core") -> list["Core"]:
    if not (own := _adopted.get(weakref.ref(core))):
        return []
    cores = [other() for other, theirs in _adopted.copy().items() if not own.isdisjoint(theirs)]
    return [other for other in cores if other is not None and other is not core]


class Refresh:
    """Has each sibling start a new version, and then calls `done`. Nobody blocks."""

    def __init__(self, siblings: list["Core"], done: Callable[[], None]) -> None:
        self._left, self._done = itertools.count(len(siblings) - 1, -1), done
        for core in siblings:
            core.post(self, Command(0, Update(False, {}, already_loaded=True)))

    def deliver(self, replies: list[Reply]) -> None:
        if not next(self._left):
            self._done()
