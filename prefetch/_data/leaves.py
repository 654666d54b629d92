"""Reads a leaf, which may be an array, a tensor, a number or a list, as a NumPy array."""

import functools
import math
import sys
from typing import Any

import numpy as np

from prefetch._data import text
from prefetch._data.layout import STORAGE, TEXT, Array
from prefetch._data.tree import MAX_BYTES, TooLarge, UnsupportedValue
from prefetch._system.signals import reraise_interruption

_NAMES = {dtype: name for name, dtype in STORAGE.items() if name != "bfloat16"}
_INTEGERS = int, np.integer, np.bool_


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # nobody holds a tensor unless torch is imported
    return isinstance(value, getattr(torch, "Tensor", ()))


def shared_array(value: Any) -> Array | None:
    """Returns an array on the memory of a plain CPU tensor, and `None` for anything else."""
    try:
        return value.numpy() if is_tensor(value) else None
    except (RuntimeError, TypeError) as error:
        reraise_interruption(error)
        return None


@functools.cache
def tensors() -> Any:
    """Returns the module that handles tensors. It imports torch, so it is loaded on first use."""
    from prefetch._data import tensors as module

    return module


def least_size(value: Any, floats: str | None) -> int:
    """Returns the bytes that a leaf will travel in, or 0 if only reading it could tell."""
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
    """Like `inspect`, but the array is cast to its storage dtype."""
    name, array = inspect(value)
    return name, array.astype(STORAGE[name], copy=False)


def read_any(value: Any) -> tuple[str, Array]:
    """Like `read`, for a leaf of an output, which may also be text."""
    return read(value) if (texts := text.read(value)) is None else (TEXT, texts)


def inspect(value: Any, floats: str | None = None, limit: int = MAX_BYTES) -> tuple[str, Array]:
    """Returns the name of the dtype that a leaf travels in, and its values, not yet cast to that.

    The array may share the leaf's memory.

    Args:
        floats: The name of a NumPy dtype for floating leaves. By default they keep their own.
        limit: The most bytes that the leaf may have.

    Raises:
        UnsupportedValue: The value is no array of numbers, or is too large.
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
    """Returns the float32 values of bfloat16 bits, which are the upper half of a float32."""
    wide = np.empty(bits.shape, np.float32)
    np.left_shift(bits, 16, out=wide.view(np.int32), dtype=np.int32)
    return wide


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"has {size:,} bytes; the limit is {limit:,}")


def _as_array(value: Any) -> Array:
    if isinstance(value, bytes):
        raise UnsupportedValue(
            "is a bytes; decode it to a str, or pass np.frombuffer(it, np.uint8)"
        )
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise UnsupportedValue("is a masked array with hidden values; call .filled() first")
    if not isinstance(value, (list, int, float, complex)) and not hasattr(value, "__array__"):
        name = type(value).__name__
        reason = f"is a {name}; expected an array, a tensor or a number"
        if name.endswith("Cache"):
            reason += ". For a transformers decoder, pass use_cache=False, or keep a session whose "
            reason += "forward= turns the cache into tuples of tensors and back"
        if hasattr(value, "log_prob"):
            reason += ". For a distribution, use its parameters or a sample"
        raise UnsupportedValue(reason)
    try:
        array = np.asarray(value)
    except Exception as error:
        reraise_interruption(error)
        if isinstance(value, list):
            raise UnsupportedValue("is a ragged list: its rows differ in length") from None
        raise UnsupportedValue(f"can't be read as an array: {error}") from error
    if array.dtype.kind in "fO" and isinstance(value, (list, int)):
        return _with_exact_ints(value, array)
    return array


def _with_exact_ints(value: Any, array: Array) -> Array:
    """Reads a list of ints again, since NumPy makes floats of a mix such as 1 and 2**63."""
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
    span = f"from {min(ints)} to {max(ints)}"
    raise UnsupportedValue(f"has ints {span}, which fit neither int64 nor uint64")


def _name_of(dtype: np.dtype[Any]) -> str:
    """Names the dtype in which to send one with another byte order or extended precision."""
    if dtype.kind not in "biufc":
        what = {"S": "bytes", "U": "strings", "T": "strings"}.get(dtype.kind, f"dtype {dtype}")
        raise UnsupportedValue(f"is an array of {what}; expected numbers or bools")
    if dtype.name in STORAGE:
        return dtype.name
    return "float64" if dtype.kind == "f" else "complex128"
