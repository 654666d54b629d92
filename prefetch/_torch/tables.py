"""Graphs and compiled code hold a model's tensors by address, and an update may replace some."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from prefetch._torch.holders import BOOKKEEPING, has_attributes

_DEEPEST = 3  # containers between a module and a tensor
_MOST_ITEMS = 256

Path = tuple[Any, ...]


class _Slot(NamedTuple):
    container: Any
    key: Any
    value: Any  # a tensor, or a tuple with some

    def tensors(self) -> list[torch.Tensor]:
        items = self.value if isinstance(self.value, tuple) else [self.value]
        return [item for item in items if isinstance(item, torch.Tensor)]


class Tables:
    """A module's tensors, before an update."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before = self._slots()

    def refill(self, derive: Callable[[], None], device_lock: AbstractContextManager[None]) -> bool:
        """Put the new values into the old tensors, and those back. Returns whether all could be.

        `derive` has the model build again what it has dropped.
        """
        before, after = self._before, self._slots()
        gone = [p for p in before if p not in after or after[p].value is not before[p].value]
        whole = after.keys() <= before.keys()
        if any(path not in after for path in gone):
            derive()
            after = self._slots()
        with device_lock:
            put_back = [path in after and _put_back(before[path], after[path]) for path in gone]
        return whole and all(put_back)

    def _slots(self) -> dict[Path, _Slot]:
        slots: dict[Path, _Slot] = {}
        for name, owner in self._module.named_modules():
            own = vars(owner)
            for key in own.keys() - BOOKKEEPING | {"_parameters", "_buffers"}:
                slots.update(_slots_at(own, key, (name,)))
        return slots


def _slots_at(container: Any, key: Any, place: Path) -> Iterator[tuple[Path, _Slot]]:
    value, path = container[key], (*place, key)
    if (slot := _Slot(container, key, value)).tensors():
        yield path, slot
    elif len(path) <= _DEEPEST + 1 and not isinstance(value, nn.Module):
        value = vars(value) if has_attributes(value) and not isinstance(value, dict) else value
        if isinstance(value, (dict, list)) and len(value) <= _MOST_ITEMS:
            for inner in list(value) if isinstance(value, dict) else range(len(value)):
                yield from _slots_at(value, inner, path)


def _put_back(old: _Slot, new: _Slot) -> bool:
    forms = [[(x.shape, x.dtype, x.device) for x in slot.tensors()] for slot in (old, new)]
    if forms[0] != forms[1]:
        return False
    try:
        with torch.inference_mode():  # which may write to any tensor
            for target, source in zip(old.tensors(), new.tensors(), strict=True):
                target.copy_(source)
    except RuntimeError:  # an expanded one
        return False
    new.container[new.key] = old.value
    return True
