"""What graphs and compiled code have taken from a model for good, and an update may change.

A graph holds each tensor by its address, and has every number built in.

Undoes what passes have left in a module, where they could not run on a scratch copy.

Compiled code and graphs belong to the module itself, so their warm-up has to use it.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from prefetch._torch import tensors
from prefetch._torch.model.description import SCALARS, Description, summary
from prefetch._torch.model.graft import Code, Graft
from prefetch._torch.model.replica import Model

CODE = "forward= or methods="


class Baked:
    def __init__(self, model: Model, run: Callable[[], object]) -> None:
        """`run` is an eager pass. What it replaces, such as a policy's last distribution, is only
        left over from it, and is no input of the next."""
        self._model = model
        before = _contents(model)
        run()
        self._held = _contents(model)
        self._leftovers = {x for x, value in self._held.items() if _differ(before.get(x), value)}
        self._calls = model.calls  # whose closures may hold tensors that a graph reads

    def refill(self, run: Callable[[], object], lock: AbstractContextManager[None]) -> list[str]:
        """After an update, copies each replaced tensor's new values into the old one.

        Returns the names of what has changed in any other way.
        """
        now = _contents(self._model)
        if self._changed(now):  # the model may derive it again
            run()
            now = _contents(self._model)
        if changed := self._changed(now):
            return changed
        with lock, torch.inference_mode():  # which may write to any tensor
            for path, old in self._held.items():
                if torch.is_tensor(old) and path not in self._leftovers and now[path] is not old:
                    if 0 not in old.stride():
                        old.copy_(now[path])
                    elif not torch.equal(old, now[path]):  # an expanded one can't be written to
                        changed.append(path)
        return changed

    def _changed(self, now: dict[str, Any]) -> list[str]:
        paths = (self._held.keys() | now.keys()) - self._leftovers
        return sorted(x for x in paths if _form(self._held.get(x)) != _form(now.get(x)))


def _differ(one: Any, other: Any) -> bool:
    return one is not other if torch.is_tensor(one) or torch.is_tensor(other) else one != other


def _form(value: Any) -> Any:
    return (value.shape, value.dtype, value.device) if torch.is_tensor(value) else value


def _contents(model: Model) -> dict[str, Any]:
    """By path, all that a pass can read: the tensors on the device, and a text for the rest."""
    found: dict[str, Any] = {CODE: model.code_digest}
    if model.module is None:
        return found
    description = Description(model.module, model.entry_names)
    reach, objects = description.reach(), description.objects
    classes = description.classes()
    found |= {path: objects[path] for path in description.state}
    for path, node in description.nodes.items():
        slots = {key.rpartition(".")[2]: value for key, value in node.slots.items()}
        bases = classes[path].__mro__[:-1] if path in classes else ()
        for base in [x for x in bases if not x.__module__.startswith("torch.")]:
            slots = {key: x for key, x in vars(base).items() if type(x) in SCALARS} | slots
        for key, value in slots.items():
            if key.startswith("_forward_") or reach.includes(key) or node.code:
                found[f"{path}.{key}".lstrip(".")] = repr(value)
        found[f"{path or 'the model'} "] = node.kind, repr(node.items)
    for path, value in description.tensors.items():
        is_by_address = torch.is_tensor(value) and value.device.type == model.device.type
        found[f"{path}  "] = value if is_by_address else summary(value, {})
    return found


class _Restoration(Graft):
    def _tensor(self, tensor: Any, form: str, old: Any) -> Any:
        """The very one that was there, which the owner of an adopted module may hold too."""
        return tensor


@contextlib.contextmanager
def rewinding(model: Model) -> Iterator[None]:
    """Afterwards the module's buffers and attributes are as they were."""
    if (module := model.module) is None:
        yield
        return
    before = Description(module, model.entry_names)
    buffers = [(owner, owner._buffers.copy()) for owner in module.modules() if _is_eager(owner)]
    held = filter(_can_be_written, [*before.tensors.values(), *module.buffers()])
    saved = [(x, x.clone() if torch.is_tensor(x) else copy.copy(x)) for x in held]
    try:
        yield
    finally:
        now, code = Description(module, model.entry_names), Code(before.classes(), before.others)
        _Restoration(now, before.nodes, before.tensors, code, model.device, alike=True).apply()
        for owner, own in buffers:
            owner._buffers.update(own)
        with torch.inference_mode():  # which may write to any tensor
            for original, values in saved:
                if original.shape == values.shape:
                    original[...] = values


def _is_eager(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _can_be_written(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.flags.writeable)
    return tensors.is_dense(value) and 0 not in value.stride()
