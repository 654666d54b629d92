"""Loads an update into a module, in place, so that graphs and compiled code see it."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from prefetch._data import fitting, packing, weights
from prefetch._data.errors import BrokenError
from prefetch._data.fitting import Entry
from prefetch._data.layout import STORAGE, Array
from prefetch._data.messages import Update
from prefetch._data.weights import Weight
from prefetch._torch import snapshots, tensors
from prefetch._torch.holders import memory_of
from prefetch._torch.modes import deriving_anew

_NOT_LOADED = (
    "prefetch: update did not load {}, which the learner {}, so the engine may answer otherwise "
    "than the learner. Keep what the answers depend on in a buffer of a fixed shape."
)
_UNTIED = (
    "prefetch: update has different values for {}, which are tied in the engine's model, so the "
    "engine answers otherwise than the learner. Start the engine from a model like the learner."
)


class Loaded(NamedTuple):
    warnings: list[str]
    constants_changed: bool  # state that is no tensor, and so is baked into a graph


def entries_of(module: nn.Module) -> dict[str, Entry]:
    beside = snapshots.attributes(module), snapshots.transients(module)
    return _entries(module, module.state_dict(), *beside)


def _entries(
    module: nn.Module, state: dict[str, Any], attributes: Iterable[str], transients: Iterable[str]
) -> dict[str, Entry]:
    entries = dict.fromkeys(attributes, Entry("attribute", None))
    entries |= dict.fromkeys(transients, Entry("transient", None))
    owners = dict(module.named_modules())
    for name, value in state.items():
        if nn.parameter.is_lazy(value) or _is_an_observers(owners, name, value):
            entry = Entry("dense", None)
        elif weights.is_dense(name, value):
            entry = Entry("dense", tuple(value.shape))
        else:
            entry = Entry("packed", packing.shape_of(name, value))
        entries[weights.plain_name(name)] = entry
    return entries


def _is_an_observers(owners: dict[str, nn.Module], name: str, value: Any) -> bool:
    """Quantisation's statistics take the shape of what they load."""
    package = type(owners.get(name.rpartition(".")[0])).__module__
    return package.startswith("torch.ao.quantization.") and torch.is_tensor(value)


def load(module: nn.Module, update: Update, key: bytes, device: torch.device) -> Loaded:
    """Raises `ValueError` before anything has changed, or else `BrokenError`."""
    own = module.state_dict()
    attributes, buffers = snapshots.attributes(module), snapshots.transients(module)
    update, warnings = fitting.fitted(_entries(module, own, attributes, buffers), update)
    names = {weights.plain_name(name): name for name in own}
    dense = {name: _as_tensor(value) for name, value in update.weights.items()}
    packed = {name: packing.unpack(name, x, key, device) for name, x in update.packed.items()}
    changed = any(_constants(own[names[name]]) != _constants(x) for name, x in packed.items())
    given = {names[name]: value for name, value in (dense | packed).items() if name in names}
    transient = {name: value for name, value in dense.items() if name not in names}
    if untied := _untied(own, {names[name]: dense[name] for name in dense.keys() & names.keys()}):
        warnings.append(_UNTIED.format(fitting.listed(map(weights.plain_name, untied))))
    before = attributes | buffers
    # A buffer that the model has rebound under inference mode can be changed only there.
    state: list[Any] = [*own.values(), *before.values()]
    inference = any(tensors.is_dense(x) and x.is_inference() for x in state)
    try:
        with (
            torch.inference_mode() if inference else contextlib.nullcontext(),
            deriving_anew(module, update.learner, warnings),
        ):
            module.load_state_dict(_completed(own, given), strict=False)
            resized = _load_transient(module, transient, device)
    except Exception as error:
        raise BrokenError(f"an update failed halfway, so the weights are mixed: {error}") from error
    return Loaded(warnings + _differences(module, update, before, resized), changed)


def _as_tensor(weight: torch.Tensor | Weight) -> torch.Tensor:
    if not isinstance(weight, Weight):
        return weight
    array: Array = np.ndarray(weight.shape, STORAGE[weight.dtype], weight.data)
    return tensors.wrap(np.require(array, requirements=["ALIGNED", "WRITEABLE"]), weight.dtype)


def _constants(value: Any) -> str:
    return repr(tree_map_only(torch.Tensor, lambda tensor: tensor.shape, value))


def _untied(own: dict[str, Any], given: dict[str, torch.Tensor]) -> set[str]:
    """The names that are one weight in the module, but are given different values."""
    first_names: dict[object, str] = {}
    found: set[str] = set()
    for name, value in given.items():
        if memory_of(weight := own[name]):
            first = first_names.setdefault((weight.data_ptr(), weight.shape, weight.stride()), name)
            if first != name and not _are_equal(given[first], value):
                found |= {first, name}
    return found


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    other = other.to(one)
    return one.shape == other.shape and (
        torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
    )


def _completed(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Some modules' loaders need every name, and the metadata."""
    state = copy.copy(own)
    state.update(given)
    if left_out := own.keys() - given.keys():
        written = {memory_of(own[name]) for name in given} - {0}
        for name in left_out:
            if memory_of(own[name]) in written:  # a tied weight's old value would follow its new
                del state[name]
    return state


def _load_transient(
    module: nn.Module, given: dict[str, torch.Tensor], device: torch.device
) -> list[str]:
    """Returns the names of those that have another shape."""
    resized = []
    for name, owner, key in snapshots.transient_buffers(module) if given else ():
        if (new := given.get(name)) is None:
            continue
        if (old := owner._buffers[key]) is not None and old.shape != new.shape:
            resized.append(name)
        elif old is None or not tensors.is_dense(old):
            owner._buffers[key] = new.to(device, copy=True)
        elif old.is_contiguous():
            old.copy_(new)
        elif not torch.equal(old, new.to(old)):  # an expanded one can't be written to
            owner._buffers[key] = new.to(old, copy=True)
    return resized


def _differences(
    module: nn.Module, update: Update, before: dict[str, Any], resized: list[str]
) -> list[str]:
    """What the model has just dropped or derived again is no difference."""
    now = snapshots.attributes(module) | snapshots.transients(module)
    kept = {name: x for name, x in now.items() if x is not None and before.get(name) is x}
    found = {"has in another shape": [name for name in resized if name in kept]}
    if learner := update.learner:
        found["lacks"] = list(kept.keys() - update.weights.keys() - learner.attributes.keys())
        found["has with other values"] = [
            name
            for name, digest in learner.attributes.items()
            if name in kept and digest != snapshots.digest(kept[name])
        ]
    return [_NOT_LOADED.format(fitting.listed(x), how) for how, x in found.items() if x]
