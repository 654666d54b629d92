"""A learner's state dict on its way to the model.

A dense tensor or an array travels as a `Weight`. Anything else, such as a module's extra state or
its quantised weights, travels as `Packed`. That is MessagePack if it holds only tensors and plain
data, and otherwise a pickle. Loading a pickle runs code, so the engine takes one only from its
owner, who alone has the key that seals it.
"""

import hashlib
import hmac
import math
import pickle
import sys
import types
from collections import OrderedDict
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from prefetch._data import leaves
from prefetch._data.layout import STORAGE
from prefetch._data.rows import Buffer, copy_of, to_msgpack
from prefetch._data.tree import UnsupportedValue
from prefetch._system.memory import Block
from prefetch._system.pool import Pool
from prefetch._system.signals import reraise_interruption


class Weight(msgspec.Struct, frozen=True, array_like=True):
    """A private copy of a weight as plain data."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data: Buffer

    def is_sound(self) -> bool:
        """Whether the data matches the dtype and the shape, which a peer's may not."""
        if self.dtype not in STORAGE or type(self.data) not in (bytes, Block):
            return False
        return len(self.data) == STORAGE[self.dtype].itemsize * math.prod(self.shape)


def module_of(model: Any) -> Any:
    """Returns the `nn.Module` that the model is, or is a method of, or else `None`."""
    owner = model.__self__ if isinstance(model, types.MethodType) else model
    return owner if isinstance(owner, getattr(sys.modules.get("torch.nn"), "Module", ())) else None


def plain_name(name: str) -> str:
    """Removes the prefix that `torch.compile` adds at each module that it wraps."""
    return name.replace("_orig_mod.", "")


def named(weights: Any) -> dict[str, Any]:
    """Returns the entries of a module, a state dict or a `TensorDict` by dotted name, uncopied."""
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
        # A meta tensor counts, so that `copied` refuses it and says why.
        return bool(value.is_meta or leaves.tensors().is_dense(value))
    return isinstance(value, (np.ndarray, np.generic))


def copied(name: str, value: Any, pool: Pool | None) -> Weight:
    """Copies a dense weight. Raises `ValueError` if it has no values, or an unsupported dtype."""
    try:
        dtype, array = leaves.inspect(value, limit=sys.maxsize)
    except UnsupportedValue as problem:
        raise ValueError(problem.describe(repr(name))) from None
    return Weight(dtype, array.shape, copy_of(array, STORAGE[dtype], pool))


# ---- State that is no dense tensor

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class Packed(msgspec.Struct, frozen=True, array_like=True):
    """An entry of a state dict that is no dense tensor, or some code, as bytes."""

    data: bytes
    kind: str  # the name of the value's type
    shape: tuple[int, ...] | None  # of the weight inside, where it must keep one
    seal: bytes | None = None  # set if `data` is a pickle


def packed_shape(name: str, value: Any) -> tuple[int, ...] | None:
    """Returns the shape of the weight in such an entry, or `None` if any shape may replace it."""
    first = value[0] if type(value) is tuple and value else value
    fixed = leaves.is_tensor(first) and not name.endswith("_extra_state")
    return tuple(first.shape) if fixed else None


def pack_state(name: str, value: Any, key: bytes | None) -> Packed:
    """Packs an entry that is no dense tensor. Only the owner, who has a `key`, may use pickle.

    Raises:
        ValueError: The value needs a pickle, and there is no key or it can't be pickled.
    """
    kind, shape = type(value).__name__, packed_shape(name, value)
    try:
        return Packed(bytes(to_msgpack(_plain(value))), kind, shape)
    except (UnsupportedValue, RecursionError) as problem:
        reraise_interruption(problem)
        if key is None:
            reason = problem.reason if isinstance(problem, UnsupportedValue) else "contains itself"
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


def seal_pickle(pickled: bytes, key: bytes) -> Packed:
    return Packed(pickled, "pickle", None, _seal(pickled, key))


def open_pickle(name: str, packed: Packed, key: bytes) -> bytes:
    """Returns the pickle if it has the owner's seal, and otherwise raises `ValueError`."""
    if not hmac.compare_digest(packed.seal or b"", _seal(packed.data, key)):
        raise ValueError(f"{name!r} is a pickle that does not come from the engine's owner")
    return packed.data


def unpack_state(name: str, packed: Packed, key: bytes, device: Any) -> Any:
    """Undoes `pack_state`. Tensors that were not on the CPU go to `device`.

    Raises:
        ValueError: The data can't be read, or is a pickle without the owner's seal.
    """
    data = packed.data if packed.seal is None else open_pickle(name, packed, key)
    try:
        if packed.seal is None:
            return _value(msgspec.msgpack.decode(data), device)
        return pickle.loads(data)
    except Exception as error:
        raise ValueError(f"{name!r} can't be read: {error!r}") from error


def _seal(data: bytes, key: bytes) -> bytes:
    return hashlib.blake2b(data, key=key).digest()


def _plain(value: Any) -> Any:
    """Turns each value whose type MessagePack would lose into a list that starts with a tag."""
    kind = type(value)
    if value is None or kind in (bool, float, str, bytes):
        return value
    if kind is int:
        return ["int", hex(value)]  # MessagePack's have 64 bits, but a generator's state has 128
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(_plain, value)]
    if kind in (dict, OrderedDict):
        return ["dict", *map(_plain, value.items())]
    if kind is np.ndarray or isinstance(value, np.generic):
        dtype, array = leaves.read(value)
        return ["array", dtype, array.shape, array.tobytes(), kind is np.ndarray]
    if kind.__module__.startswith("torch") and (parts := leaves.tensors().taken_apart(value)):
        return ["torch", *map(_plain, parts)]
    raise UnsupportedValue(f"holds a {kind.__name__}")


def _value(plain: Any, device: Any) -> Any:
    """Undoes `_plain`."""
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
