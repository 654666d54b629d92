"""New weights on their way from the learner to the model."""

import math
import sys
import types
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from prefetch._data import leaves
from prefetch._data.layout import STORAGE
from prefetch._data.rows import Buffer, copy_of
from prefetch._data.tree import Unusable
from prefetch._system.memory import Block
from prefetch._system.pool import Pool

Shapes = dict[str, tuple[int, ...]]


class Weight(msgspec.Struct, frozen=True, array_like=True):
    """A private copy of a weight as plain data."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data: Buffer

    def is_sound(self) -> bool:
        """For a peer's: whether its data is what its dtype and shape say."""
        if self.dtype not in STORAGE or type(self.data) not in (bytes, Block):
            return False
        return len(self.data) == STORAGE[self.dtype].itemsize * math.prod(self.shape)


def module_of(model: Any) -> Any:
    """The `nn.Module` that the model is, or is a method of; else `None`."""
    owner = model.__self__ if isinstance(model, types.MethodType) else model
    return owner if isinstance(owner, getattr(sys.modules.get("torch.nn"), "Module", ())) else None


def plain_name(name: str) -> str:
    """Without the prefix that `torch.compile` adds at each module that it wraps."""
    return name.replace("_orig_mod.", "")


def named(weights: Any) -> dict[str, Any]:
    """The tensors or arrays of a state dict or a module, by name. They are not copied."""
    if not isinstance(weights, Mapping):
        if not hasattr(weights, "state_dict"):
            raise TypeError(f"expected a module or a state dict, got {type(weights).__name__}")
        weights = weights.state_dict()
    for name, value in weights.items():
        if not isinstance(name, str):
            raise ValueError(f"the names in a state dict must be str, got {name!r}")
        if not (leaves.is_tensor(value) or isinstance(value, (np.ndarray, np.generic))):
            raise ValueError(f"{name!r} is a {type(value).__name__}; expected a tensor or an array")
    return {plain_name(name): value for name, value in weights.items()}


def copied(name: str, value: Any, pool: Pool | None) -> Weight:
    try:
        dtype, array = leaves.inspect(value, limit=sys.maxsize)
    except Unusable as problem:
        raise ValueError(problem.describe(repr(name))) from None
    return Weight(dtype, array.shape, copy_of(array, STORAGE[dtype], pool))


def check_fit(own: Shapes | None, given: Shapes, strict: bool) -> None:
    """`own` is `None` for a model that is not a module."""
    if own is None:
        raise TypeError("update needs an engine on an nn.Module, or on a method of one")
    problems = [
        f"{name!r} has shape {shape}, expected {own[name]}"
        for name, shape in given.items()
        if name in own and shape != own[name]
    ]
    if strict:
        problems += [f"{name!r} is missing" for name in own if name not in given]
    if strict or not given.keys() & own.keys():
        problems += [f"{name!r} is not in the model" for name in given if name not in own]
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise ValueError(f"the weights don't fit the model: {'; '.join(problems[:8])}{more}")
