"""From whatever a user passes or a model returns as a leaf, to a NumPy array and back."""

import functools
import importlib
import math
import sys
from typing import Any

import numpy as np

from prefetch._data.layout import STORAGE, Array
from prefetch._data.tree import MAX_BYTES, Unusable
from prefetch._system.signals import reraise_interruption

_NAMES = {dtype: name for name, dtype in STORAGE.items() if name != "bfloat16"}
_INTEGERS = int, np.integer, np.bool_


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # nobody holds a tensor unless torch is imported
    return isinstance(value, getattr(torch, "Tensor", ()))


def shared_array(value: Any) -> Array | None:
    """The memory of a plain CPU tensor; `None` for anything else."""
    try:
        return value.numpy() if is_tensor(value) else None
    except (RuntimeError, TypeError) as error:
        reraise_interruption(error)
        return None


@functools.cache
def tensors() -> Any:
    """The module that needs torch, on first need."""
    return importlib.import_module("prefetch._torch.tensors")


def least_size(value: Any, floats: str | None) -> int:
    """The bytes that a leaf will travel in, as far as that can be told without reading it."""
    count = 1
    while type(value) is list and value:
        count, value = count * len(value), value[0]
    if type(value) in (int, float):
        dtype: Any = np.dtype(type(value))
    elif isinstance(value, np.ndarray) or (is_tensor(value) and not value.is_nested):
        count, dtype = count * math.prod(value.shape), value.dtype
    else:
        return 0
    is_float = dtype.kind == "f" if isinstance(dtype, np.dtype) else dtype.is_floating_point
    return count * int((STORAGE[floats] if floats and is_float else dtype).itemsize)


def read(value: Any) -> tuple[str, Array]:
    """A leaf's dtype name, and its values in that name's storage dtype. May share its memory."""
    name, array = inspect(value)
    return name, array.astype(STORAGE[name], copy=False)


def inspect(value: Any, floats: str | None = None, limit: int = MAX_BYTES) -> tuple[str, Array]:
    """The name of the dtype that a leaf travels in, and its values, which are not cast to it yet.

    Floating leaves travel as `floats`, which is a NumPy dtype's name.
    """
    if type(value) is not np.ndarray:
        if is_tensor(value):
            _check_size(max(value.numel() * value.element_size(), least_size(value, floats)), limit)
            name, value = tensors().read(value)
            if name == "bfloat16":
                if floats is None:
                    return name, value
                value = widen(value)
        else:
            value = _as_array(value)
    _check_size(value.nbytes, limit)
    dtype = value.dtype
    name = floats if floats and dtype.kind == "f" else _NAMES.get(dtype) or _name_of(dtype)
    return name, value


def widen(bits: Array) -> Array:
    """The float32 values of bfloat16 bits."""
    wide = np.empty(bits.shape, np.float32)
    np.left_shift(bits, 16, out=wide.view(np.int32), dtype=np.int32)
    return wide


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Unusable(f"has {size:,} bytes; the limit is {limit:,}")


def _as_array(value: Any) -> Array:
    if isinstance(value, (str, bytes)):
        raise Unusable(f"is a {type(value).__name__}; turn text into numbers first")
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise Unusable("is a masked array with hidden values; call .filled() first")
    if not isinstance(value, (list, int, float, complex)) and not hasattr(value, "__array__"):
        name = type(value).__name__
        fix = ". For a transformers decoder, pass use_cache=False" * name.endswith("Cache")
        fix += ". For a distribution, use its parameters or a sample" * hasattr(value, "log_prob")
        raise Unusable(f"is a {name}; expected an array, a tensor or a number{fix}")
    try:
        array = np.asarray(value)
    except Exception as error:
        reraise_interruption(error)
        if isinstance(value, list):
            raise Unusable("is a ragged list: its rows differ in length") from None
        raise Unusable(f"can't be read as an array: {error}") from error
    if array.dtype.kind in "fO" and isinstance(value, (list, int)):
        return _kept_whole(value, array)
    return array


def _kept_whole(value: Any, array: Array) -> Array:
    """NumPy makes floats of ints that are signed and unsigned, as 1 and 2**63 are."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, _INTEGERS):
        return array
    items = np.asarray(value, object).ravel()
    if not all(isinstance(item, _INTEGERS) for item in items):
        return array
    ints = list(map(int, items))
    for dtype in np.int64, np.uint64:
        if np.iinfo(dtype).min <= min(ints) and max(ints) <= np.iinfo(dtype).max:
            return np.array(ints, dtype).reshape(array.shape)
    raise Unusable(f"has ints from {min(ints)} to {max(ints)}, which fit neither int64 nor uint64")


def _name_of(dtype: np.dtype[Any]) -> str:
    """For the dtypes that need a cast: another byte order, or extended precision."""
    if dtype.kind not in "biufc":
        what = "strings" if dtype.kind in "UST" else f"dtype {dtype}"
        raise Unusable(f"is an array of {what}; expected numbers or bools")
    if dtype.name in STORAGE:
        return dtype.name
    return "float64" if dtype.kind == "f" else "complex128"
