"""Reading a learner's state, on the caller's thread."""

from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import nn

from prefetch._data import leaves, weights
from prefetch._data.tree import Unusable
from prefetch._data.weights import Weight
from prefetch._system.pool import LARGE, Pool
from prefetch._torch import tensors

BOOKKEEPING = frozenset(vars(nn.Module()))  # the attributes that every module has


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
    except Unusable as problem:
        raise ValueError(problem.describe(repr(name))) from None
    plain = type(value) in (torch.Tensor, nn.Parameter) and value.dtype in tensors.NAMES
    if plain and value.is_cpu and value.nbytes >= LARGE:
        return weights.copied(name, value, pool)
    return torch.clone(value.detach())


def transient_buffers(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Those that a state dict leaves out: each one's full name, its owner, and its name there."""
    for prefix, owner in _owners(module):
        for name in owner._non_persistent_buffers_set:
            if name in owner._buffers:
                yield prefix + name, owner, name


def attributes(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """The plain attributes that are tensors or `None`."""
    found = {}
    for prefix, owner in _owners(module):
        own = vars(owner)
        for name in own.keys() - BOOKKEEPING:
            if own[name] is None or tensors.is_dense(own[name]):
                # Before each pass, pruning and the older norms derive it from these.
                derived = f"{name}_orig" in owner._parameters or f"{name}_g" in owner._parameters
                if not derived:
                    found[prefix + name] = own[name]
    return found


def digest(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return ""
    name, array = tensors.read(tensor)
    return f"{name}{array.shape}{xxhash.xxh3_128_hexdigest(array.tobytes())}"


def _owners(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, owner in module.named_modules():
        yield weights.plain_name(name and f"{name}."), owner
