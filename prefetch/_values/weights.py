"""New weights on their way from the learner to the model."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from prefetch._values import leaves
from prefetch._values.layout import Bytes
from prefetch._values.tree import Unusable


class RawWeight(NamedTuple):
    """A private copy of a weight as plain data."""

    dtype: str
    shape: tuple[int, ...]
    data: Bytes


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


def raw(name: str, value: Any) -> RawWeight:
    try:
        dtype, array = leaves.read(value, limit=sys.maxsize)
    except Unusable as problem:
        raise ValueError(problem.describe(repr(name))) from None
    return RawWeight(dtype, array.shape, array.tobytes())
