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
    """The state of a module, a state dict or a `TensorDict`, by dotted name. It is not copied."""
    if not isinstance(weights, Mapping):
        if not hasattr(weights, "state_dict"):
            raise TypeError(f"expected a module or a state dict, got {type(weights).__name__}")
        weights = weights.state_dict()
    state: dict[str, Any] = {}
    for name, value in weights.items():
        if not isinstance(name, str):
            raise ValueError(f"the names in a state dict must be str, got {name!r}")
        if isinstance(value, Mapping) and not isinstance(weights, dict):
            state |= {plain_name(f"{name}.{key}"): item for key, item in named(value).items()}
        elif leaves.is_tensor(value) and sys.modules["torch"].nn.parameter.is_lazy(value):
            raise ValueError(f"{name!r} is lazy and has no values yet; run the learner once")
        else:
            state[plain_name(name)] = value
    return state


def is_dense(name: str, value: Any) -> bool:
    """Whether it is a weight that can be copied into another, element by element."""
    if name.endswith("_extra_state"):
        return False
    if leaves.is_tensor(value):
        return bool(value.is_meta or leaves.tensors().is_dense(value))  # refused as it is copied
    return isinstance(value, (np.ndarray, np.generic))


def copied(name: str, value: Any, pool: Pool | None) -> Weight:
    try:
        dtype, array = leaves.inspect(value, limit=sys.maxsize)
    except Unusable as problem:
        raise ValueError(problem.describe(repr(name))) from None
    return Weight(dtype, array.shape, copy_of(array, STORAGE[dtype], pool))
