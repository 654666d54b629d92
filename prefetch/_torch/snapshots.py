"""Reading a learner's state, on the caller's thread."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from prefetch._data import fitting, leaves, weights
from prefetch._data.messages import Learner
from prefetch._data.tree import Unusable
from prefetch._data.weights import Weight
from prefetch._system.pool import LARGE, Pool
from prefetch._torch import tensors
from prefetch._torch.holders import BOOKKEEPING, has_attributes

_DEEPEST = 3  # containers between a module and an array
_MOST_ITEMS = 256
_LARGEST_INNER = 1 << 20  # bytes; more is a buffer of data, too costly to read at each update
# Classes whose tensors an update loads, or that hold only what the last pass or step has left. By
# name, since RL libraries have distributions of their own.
_NOT_LOOKED_INTO = frozenset(["Module", "Parameter", "Distribution", "Optimizer"])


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


def transients(module: nn.Module) -> dict[str, Any]:
    return {name: owner._buffers[key] for name, owner, key in transient_buffers(module)}


def beyond_its_state(module: nn.Module, state: Iterable[str]) -> tuple[Learner, dict[str, Any]]:
    """With the non-persistent buffers that can be sent. Other ones are compared, as attributes."""
    buffers = transients(module)
    sent = {name: x for name, x in buffers.items() if tensors.is_dense(x)}
    rest = attributes(module) | {name: x for name, x in buffers.items() if name not in sent}
    digests = {name: digest(x) for name, x in rest.items()}
    modes = {fitting.place_of(n): getattr(x, "training", False) for n, x in module.named_modules()}
    return Learner(modes, list(sent.keys() - state), digests), sent


def attributes(module: nn.Module) -> dict[str, Any]:
    """The plain attributes that are tensors, arrays or `None`, and small ones inside others."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    for prefix, owner in _owners(module):
        for name, value in vars(owner).items():
            if name in BOOKKEEPING or type(value) in (int, bool, float, str):
                continue
            if value is None or isinstance(value, (torch.Tensor, np.ndarray)):
                # Before each pass, pruning and the older norms derive it from these.
                derived = f"{name}_orig" in owner._parameters or f"{name}_g" in owner._parameters
                if not derived:
                    found[prefix + name] = value
            elif name != "_flat_weights":  # a recurrent layer derives those, too
                found.update(_inner(prefix + name, value, seen, _DEEPEST))
    return found


def _inner(name: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or _NOT_LOOKED_INTO.intersection(x.__name__ for x in type(value).__mro__):
        return
    if type(value) is np.ndarray or (type(value) is torch.Tensor and tensors.is_dense(value)):
        if value.nbytes <= _LARGEST_INNER:
            yield name, value
        return
    items = value if type(value) in (list, tuple) or issubclass(type(value), dict) else None
    items = vars(value) if items is None and has_attributes(value) else items
    if depth and items and len(items) <= _MOST_ITEMS:
        seen.add(id(value))
        for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
            if type(item) not in (int, bool, float, str):
                yield from _inner(f"{name}.{key}", item, seen, depth - 1)


def digest(value: Any) -> str:
    if value is None:
        return ""
    if (
        isinstance(value, torch.Tensor)
        and value.layout is not torch.strided
        and not value.is_nested
    ):
        with contextlib.suppress(RuntimeError):
            sparse = value.detach().to_sparse_coo().coalesce()
            return digest(sparse.indices()) + digest(sparse.values())
    try:
        name, array = leaves.read(value)
    except Unusable:
        return f"unreadable {value.dtype}"
    return f"{name}{array.shape}{xxhash.xxh3_128_hexdigest(array.tobytes())}"


def _owners(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, owner in module.named_modules():
        yield weights.plain_name(name and f"{name}."), owner
