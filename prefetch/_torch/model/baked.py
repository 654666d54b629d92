"""What graphs and compiled code have built in, and whether that still holds after an update."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from prefetch._torch.model.description import SCALARS, Description, fingerprint
from prefetch._torch.model.replica import Model

CODE = "forward= or methods="  # stands for those among the names of what an update has changed


class Baked:
    """What graphs and compiled code have taken from a model for good, and an update may change.

    A graph holds each tensor by its address, and has every number built in.
    """

    def __init__(self, model: Model, run: Callable[[], object]) -> None:
        """`run` makes an eager pass.

        What that pass replaces, such as a policy's last distribution, is only left over from it. It
        is no input of the next pass, so changes to it are ignored.
        """
        self._model = model
        before = _contents(model)
        run()
        after = _contents(model)
        self._leftovers = {x for x, value in after.items() if _differ(before.get(x), value)}
        self._held = {x: value for x, value in after.items() if x not in self._leftovers}
        # Their closures may hold tensors that a graph reads, so they must outlive an update.
        self._calls = model.calls

    def tensors(self) -> Iterable[torch.Tensor]:
        return filter(torch.is_tensor, self._held.values())

    def is_like(self, other: "Baked") -> bool:
        """Whether both have the very same tensors, and equal numbers."""
        paths = self._held.keys() | other._held.keys()
        return not any(_differ(self._held.get(x), other._held.get(x)) for x in paths)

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
                if torch.is_tensor(old) and now[path] is not old:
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
    """All that a pass can read, by path: the tensors on the device, and a text for the rest.

    An attribute, its node and its tensor have one path, so trailing spaces keep their keys apart.
    """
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
        found[f"{path}  "] = value if is_by_address else fingerprint(value, {})
    return found
