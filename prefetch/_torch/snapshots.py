"""Reading a learner's state, on the caller's thread."""

from typing import Any, NamedTuple

import torch
from torch import nn

from prefetch._data import leaves, weights
from prefetch._data.tree import UnsupportedValue
from prefetch._data.weights import Weight
from prefetch._system.pool import LARGE, Pool
from prefetch._system.signals import reraise_interruption
from prefetch._torch import copying, tensors
from prefetch._torch.description import Description
from prefetch._torch.grafting import Code


class LocalLearner(NamedTuple):
    """What an engine in the same process gets of a learner, beside its description."""

    parts: list[tuple[str, Any]]  # with their paths; its closures must be led away from these
    code: Code


def snapshot(given: dict[str, Any], pool: Pool) -> dict[str, Any]:
    """Finished private copies, on the devices where the weights are."""
    copies = {name: _copy_of(name, value, pool) for name, value in given.items()}
    tensors.settle(each.device for each in copies.values() if isinstance(each, torch.Tensor))
    return copies


def _copy_of(name: str, value: Any, pool: Pool) -> torch.Tensor | Weight:
    if not leaves.is_tensor(value):
        return weights.copied(name, value, pool)
    try:
        tensors.check(value)
    except UnsupportedValue as problem:
        raise ValueError(problem.describe(repr(name))) from None
    plain = type(value) in (torch.Tensor, nn.Parameter) and value.dtype in tensors.NAMES
    if plain and value.is_cpu and value.nbytes >= LARGE:
        return weights.copied(name, value, pool)
    return torch.clone(value.detach())


def local_learner(description: Description) -> LocalLearner:
    parts = [(x, description.objects[x]) for x in description.parts.values()]
    parts += description.modules.items()
    others, memo = {}, {id(part): part for _, part in parts}
    for path, value in description.others.items():
        try:
            others[path] = copying.deep_copy(value, memo.copy())
        except Exception as error:  # such as a lock, of which the engine keeps its own
            reraise_interruption(error)
    return LocalLearner(parts, Code(description.portable_classes(), others))
