"""The frames of openpi's protocol: MessagePack, in which a NumPy value is a map with binary keys.

A frame is read one container at a time. One byte on the wire can stand for a whole Python object,
so decoding it at once could take a hundred times its size in memory.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import DecodeError, Meta, Raw, ValidationError, msgpack

from prefetch._data.errors import InputError
from prefetch._data.tree import MAX_DEPTH, Path, spell

# Others wait while a frame is read, so it may hold only so many values. An array of numbers is one.
_MOST_VALUES = 1 << 16
_TOO_MANY = f"a frame may hold {_MOST_VALUES:,} values; send arrays, not lists"
_NO_TEXT = "it is no valid text; send other bytes as an array of uint8"
# The first bytes of these kinds of value.
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_EXTENSIONS = {*range(0xC7, 0xCA), *range(0xD4, 0xD9)}
_NUMPY = b"\x83\xc4", b"\x84\xc4"  # maps of three or four entries, whose first key is binary
_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufcSU][0-9]{1,9}")  # so no objects, and no fields with any

_whole = msgpack.Decoder(Raw).decode
_map = msgpack.Decoder(Annotated[dict[str, Raw], Meta(max_length=_MOST_VALUES)]).decode
_list = msgpack.Decoder(Annotated[list[Raw], Meta(max_length=_MOST_VALUES)]).decode
_fields = msgpack.Decoder(Annotated[dict[bytes, Raw], Meta(max_length=4)]).decode
_shape = msgpack.Decoder(Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=64)]).decode


def decode(frame: bytes) -> Any:
    """Returns an observation, whose arrays share the frame's memory. Raises only `InputError`."""
    room = _MOST_VALUES

    def count(values: int) -> None:
        nonlocal room
        if (room := room - values) < 0:
            raise ValueError(_TOO_MANY)

    def read(raw: Raw, path: Path) -> Any:
        start = bytes(memoryview(raw)[:2])
        try:
            if start[0] in _EXTENSIONS:
                raise ValueError("it is an extension of MessagePack, which this protocol lacks")
            if start in _NUMPY or start[0] not in _MAPS | _LISTS:
                leaf = _numpy_value(raw) if start in _NUMPY else msgpack.decode(raw)
                if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU":
                    count(leaf.size)  # Each becomes an object.
                    return np.char.decode(leaf) if leaf.dtype.kind == "S" else leaf
                # A prompt from a TensorFlow data set is bytes, which openpi's own policies decode.
                return leaf.decode() if type(leaf) is bytes else leaf
            try:
                parts = _map(raw) if start[0] in _MAPS else dict(enumerate(_list(raw)))
            except ValidationError:
                raise ValueError(f"a map needs str keys, and {_TOO_MANY}") from None
            count(len(parts))
            if len(path) >= MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        except (ValueError, TypeError, ArithmeticError, DecodeError, RecursionError) as error:
            why = _NO_TEXT if isinstance(error, UnicodeDecodeError) else error
            raise InputError(f"{spell('observation', path)} can't be read: {why}") from None
        values = {key: read(part, (*path, key)) for key, part in parts.items()}
        return values if start[0] in _MAPS else list(values.values())

    try:
        whole = _whole(frame)
    except (DecodeError, RecursionError) as error:
        raise InputError(f"the frame is not one value of MessagePack: {error}") from None
    return read(whole, ())


def _numpy_value(raw: Raw) -> Any:
    try:
        fields = _fields(raw)
    except ValidationError:
        fields = {}
    is_array = fields.keys() == {b"__ndarray__", b"data", b"dtype", b"shape"}
    if not is_array and fields.keys() != {b"__npgeneric__", b"data", b"dtype"}:
        raise ValueError("it is neither a map with str keys, nor an array as openpi packs it")
    if not _PLAIN_DTYPE.fullmatch(name := msgpack.decode(fields[b"dtype"], type=str)):
        raise ValueError(f"its dtype is {name[:40]!r}; expected numbers, bools or strings")
    dtype = np.dtype(name)
    if not is_array:
        if dtype.kind in "SU":
            return msgpack.decode(fields[b"data"], type=str if dtype.kind == "U" else bytes)
        with np.errstate(all="raise", under="ignore"):
            return dtype.type(msgpack.decode(fields[b"data"], type=bool | int | float))
    shape, data = _shape(fields[b"shape"]), msgpack.decode(fields[b"data"], type=memoryview)
    if not dtype.itemsize or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data):,} bytes are no array of {dtype} with shape {tuple(shape)}")
    if dtype.kind == "U":  # NumPy does not check its characters, and fails later on a bad one.
        str(data, "utf-32-be" if dtype.str[0] == ">" else "utf-32-le", "surrogatepass")
    return np.frombuffer(data, dtype).reshape(shape)


def encode(value: Any) -> bytes:
    """Tuples become lists, and dataclasses maps. Raises `TypeError` for what can't be sent."""
    return msgpack.encode(_with_str_keys(value), enc_hook=_packed)


def _with_str_keys(value: Any) -> Any:
    """The client refuses a map with any other keys, such as ints."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _with_str_keys(item) for key, item in value.items()}
    return list(map(_with_str_keys, value)) if isinstance(value, (list, tuple)) else value


def _packed(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    if isinstance(value, (np.ndarray, np.generic)) and _PLAIN_DTYPE.fullmatch(value.dtype.str):
        described = {b"dtype": value.dtype.str, b"shape": value.shape}
        return {b"__ndarray__": True, b"data": value.tobytes(), **described}
    what = f"{type(value).__name__} of {value.dtype}" if hasattr(value, "dtype") else type(value)
    raise TypeError(f"openpi's protocol carries plain data and NumPy's numbers; got {what}")


def greeting(metadata: Any) -> bytes:
    """Returns the first frame of a connection. Raises `TypeError` unless a client can read it."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, got {type(metadata).__name__}")
    try:
        return encode(metadata)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise TypeError(f"metadata can't be sent: {error}") from None
