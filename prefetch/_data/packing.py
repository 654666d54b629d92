"""State that is no dense tensor, such as a module's extra state or its quantised weights.

Tensors and plain data travel as msgpack. Anything else is pickled, which only the engine's owner
may do: it alone has the key that seals the pickle.
"""

import hashlib
import hmac
import pickle
from collections import OrderedDict
from typing import Any

import msgspec
import numpy as np

from prefetch._data import leaves, msgpack
from prefetch._data.layout import STORAGE
from prefetch._data.tree import Unusable
from prefetch._system.signals import reraise_interruption

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class Packed(msgspec.Struct, frozen=True, array_like=True):
    data: bytes
    kind: str  # its type's name
    shape: tuple[int, ...] | None  # of the weight inside, where it must keep one
    seal: bytes | None = None  # of a pickle


def shape_of(name: str, value: Any) -> tuple[int, ...] | None:
    first = value[0] if type(value) is tuple and value else value
    fixed = leaves.is_tensor(first) and not name.endswith("_extra_state")
    return tuple(first.shape) if fixed else None


def pack(name: str, value: Any, key: bytes | None) -> Packed:
    """Or `ValueError`."""
    kind, shape = type(value).__name__, shape_of(name, value)
    try:
        return Packed(bytes(msgpack.encode(_plain(value))), kind, shape)
    except (Unusable, RecursionError) as problem:
        reraise_interruption(problem)
        if key is None:
            reason = problem.reason if isinstance(problem, Unusable) else "contains itself"
            raise ValueError(
                f"{name!r} {reason}, but a client sends only tensors and plain data"
            ) from None
    import cloudpickle

    try:
        data = cloudpickle.dumps(value)
    except Exception as error:
        reraise_interruption(error)
        raise ValueError(f"{name!r} can't be copied: {error}") from error
    return Packed(data, kind, shape, _seal(data, key))


def sealed(pickled: bytes, key: bytes) -> Packed:
    return Packed(pickled, "pickle", None, _seal(pickled, key))


def opened(name: str, packed: Packed, key: bytes) -> bytes:
    """A pickle that is safe to load; or `ValueError`."""
    if not hmac.compare_digest(packed.seal or b"", _seal(packed.data, key)):
        raise ValueError(f"{name!r} is a pickle that does not come from the engine's owner")
    return packed.data


def unpack(name: str, packed: Packed, key: bytes, device: Any) -> Any:
    """Or `ValueError`. Tensors that were not on the CPU go to `device`."""
    data = packed.data if packed.seal is None else opened(name, packed, key)
    try:
        if packed.seal is None:
            return _value(msgspec.msgpack.decode(data), device)
        return pickle.loads(data)
    except Exception as error:
        raise ValueError(f"{name!r} can't be read: {error!r}") from error


def _seal(data: bytes, key: bytes) -> bytes:
    return hashlib.blake2b(data, key=key).digest()


def _plain(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, float, str, bytes):
        return value
    if kind is int:
        return ["int", hex(value)]  # a generator's state has 128 bits
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(_plain, value)]
    if kind in (dict, OrderedDict):
        return ["dict", *map(_plain, value.items())]
    if kind is np.ndarray or isinstance(value, np.generic):
        dtype, array = leaves.read(value)
        return ["array", dtype, array.shape, array.tobytes(), kind is np.ndarray]
    if kind.__module__.startswith("torch") and (parts := leaves.tensors().taken_apart(value)):
        return ["torch", *map(_plain, parts)]
    raise Unusable(f"holds a {kind.__name__}")


def _value(plain: Any, device: Any) -> Any:
    if not isinstance(plain, list):
        return plain
    match plain:
        case ["int", digits]:
            return int(digits, 16)
        case ["array", dtype, shape, data, is_array]:
            array = np.frombuffer(data, STORAGE[dtype]).reshape(shape).copy()
            return array if is_array else array[()]
    kind, items = plain[0], [_value(item, device) for item in plain[1:]]
    if kind == "torch":
        return leaves.tensors().put_together(items, device)
    return dict(items) if kind == "dict" else _SEQUENCES[kind](items)
