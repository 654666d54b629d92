"""From a user's sample to rows: the sample is checked, and its values are copied.

`Encoder._read` is the general way, and handles every sample. It remembers what it has found under
the sample's *signature*: its dtypes, shapes, keys and constants. A later sample with that signature
only has its bytes copied. Arrays, tensors, and flat dicts or arguments of them have signatures.
"""

import sys
import warnings
from operator import attrgetter, countOf, itemgetter
from typing import Any

import msgspec
import numpy as np

from prefetch._data import leaves, padding, text
from prefetch._data import tree as trees
from prefetch._data.decode import AS_TENSOR, AS_TENSORS, BATCHED, SINGLE, ResultFormat
from prefetch._data.errors import InputError
from prefetch._data.layout import (
    TEXT,
    Array,
    KeyOrder,
    Layout,
    Leaf,
    Target,
    clear_if_full,
    layout_of,
)
from prefetch._data.messages import KEY_BYTES, Info
from prefetch._data.rows import Rows, copy_of
from prefetch._data.tree import CONSTANTS, MAX_ROWS, Args, UnsupportedValue, check_size
from prefetch._system.pool import LARGE, Pool

_MAX_TARGETS = 64
_ndarray = np.ndarray


class _Known(msgspec.Struct, frozen=True, gc=False):
    """What all samples with one signature have in common."""

    layout: Layout
    count: int
    result_format: ResultFormat
    plain: bool  # the leaves are small and need no cast, so `tobytes` makes their buffers


class Encoder:
    """Turns samples into rows for one target of one engine. Safe on any thread."""

    def __init__(self, info: Info, pool: Pool | None = None, target: Target | None = None) -> None:
        self._info = info
        self._pool = pool
        self._target = target
        # Large leaves in shared memory are no part of a message.
        self._limit = 0 if pool and pool.shared else info.largest_message
        self._constants = _ConstantWatch()
        self._others: dict[Target, Encoder] = {}
        # The engine orders keys too, but on Ray each replica could settle on another order.
        self._key_order = KeyOrder()
        self._known: dict[Any, _Known] = {}  # by signature

    def for_target(self, target: Target) -> "Encoder":
        """Returns another target's encoder. It is kept, since users make many short handles."""
        if (other := self._others.get(target)) is None:
            clear_if_full(self._others, _MAX_TARGETS)
            other = Encoder(self._info, self._pool, target)
            other._key_order, other._constants = self._key_order, self._constants
            self._others[target] = other
        return other

    def encode(self, x: Any, batched: bool) -> tuple[Rows, ResultFormat]:
        """Returns a copy of the sample as rows, and the format for its result.

        Raises:
            InputError: The sample can't be used.
        """
        if type(x) is _ndarray:
            signature = x.dtype, x.shape, batched
            if (known := self._known.get(signature)) is None:
                return self._encode_any(x, batched, signature)
            leaf = x.tobytes() if known.plain else copy_of(x, known.layout.storage[0], self._pool)
            return Rows(known.layout, known.count, (leaf,)), known.result_format
        if type(x) is dict:
            return self._encode_dict(x, batched)
        if type(x) is Args:
            return self._encode_args(x, batched)
        if (array := leaves.shared_array(x)) is not None:  # a tensor on the CPU
            return self.encode(array, batched)[0], AS_TENSORS if batched else AS_TENSOR
        return self._encode_any(x, batched)

    def stack(self, samples: Any) -> tuple[Rows, ResultFormat] | None:
        """Encodes many samples at once, as a row each, if they are small and alike.

        `samples` is a sequence that is not empty, or an array or a tensor of them. Returns `None`
        if each must be encoded by itself, which also shows which of them is bad.
        """
        if (batch := _stacked(samples)) is None:
            return None
        try:
            rows, result_format = self.encode(batch, batched=True)
        except InputError:
            return None
        return rows, AS_TENSOR if result_format.tensors else SINGLE

    def _encode_dict(self, x: dict[Any, Any], batched: bool) -> tuple[Rows, ResultFormat]:
        signature: list[Any] = [batched]
        for key, value in x.items():
            if type(value) is not _ndarray:
                break
            signature.append((key, value.dtype, value.shape))
        else:  # it holds only arrays
            if (known := self._known.get(tuple(signature))) is None:
                return self._encode_any(x, batched, tuple(signature))
            layout, count = known.layout, known.count
            in_order = map(x.__getitem__, layout.tree.keys)
            if known.plain:
                rows = Rows(layout, count, tuple(map(_ndarray.tobytes, in_order)))
            else:
                rows = Rows.copied(layout, list(in_order), count, self._pool)
            return rows, known.result_format

        arrays = list(map(leaves.shared_array, x.values()))
        if any(array is None for array in arrays):
            return self._encode_any(x, batched)
        rows, _ = self._encode_dict(dict(zip(x, arrays, strict=True)), batched)  # only CPU tensors
        return rows, AS_TENSORS if batched else AS_TENSOR

    def _encode_args(self, x: Args, batched: bool) -> tuple[Rows, ResultFormat]:
        values, named = x.positional, x.named
        if named:  # a layout has them in the order of their names
            values += tuple(named.values() if len(named) == 1 else map(named.get, sorted(named)))
        elif len(values) == 1 and type(values[0]) not in CONSTANTS:
            return self.encode(values[0], batched)  # the model can't tell the two apart

        parts: list[Any] = [Args, batched, *named]
        arrays: list[Any] = []
        constants: tuple[Any, ...] = ()
        is_flat = True
        for value in values:
            if (kind := type(value)) is _ndarray or issubclass(kind, np.generic):
                parts.append((value.dtype, value.shape))
                arrays.append(value)
            elif kind in CONSTANTS:
                # As floats, -0.0 would equal 0.0, and NaN would not equal itself.
                parts.append((kind, value.hex() if kind is float else value))
                if kind is int or kind is float or kind is str:
                    constants += (value,)
            elif (array := leaves.shared_array(value)) is not None:
                parts.append((kind, array.dtype, array.shape))
                arrays.append(array)
            else:
                is_flat = False
        if constants and not self._constants.warned:
            self._constants.note(constants)

        signature = tuple(parts) if is_flat else None
        if (known := self._known.get(signature)) is None:
            return self._encode_any(x, batched, signature)
        if known.plain:
            rows = Rows(known.layout, known.count, tuple([array.tobytes() for array in arrays]))
        else:
            rows = Rows.copied(known.layout, list(map(np.asarray, arrays)), known.count, self._pool)
        return rows, known.result_format

    def _encode_any(
        self, x: Any, batched: bool, signature: Any = None
    ) -> tuple[Rows, ResultFormat]:
        try:
            return self._read(x, bool(batched), signature)
        except UnsupportedValue as problem:
            raise InputError(problem.describe("sample")) from problem.__cause__

    def _read(self, x: Any, batched: bool, signature: Any) -> tuple[Rows, ResultFormat]:
        info = self._info
        tree, values = trees.flatten(x, sample=True, batched=batched)
        # Reading a leaf may copy it, so a sample that is too large is refused first. A single leaf
        # is left to `inspect`, whose error names it, but which knows no served engine's limit.
        if len(values) > 1 or self._limit:
            least = sum([leaves.least_size(value, info.floats) for value in values])
            check_size(least, self._limit)
        dtypes: list[str] = []
        arrays: list[Array] = []
        try:
            for value in values:
                dtype, array = TEXT, text.read(value, text.LONGEST)
                if array is None:
                    dtype, array = leaves.inspect(value, info.floats)
                if batched and array.ndim and len(array) > MAX_ROWS:
                    raise UnsupportedValue(f"has {len(array):,} rows; the limit is {MAX_ROWS:,}")
                dtypes.append(dtype)
                arrays.append(array)
        except UnsupportedValue as problem:
            problem.path = list(trees.paths(tree))[len(arrays)]
            raise

        count, shapes = 1, [array.shape for array in arrays]
        if batched:
            # A single string stands for every row, so it has no say in their number.
            first_axes = {x.shape[:1] for x in arrays if x.ndim or not x.dtype.hasobject}
            if first_axes <= {()}:
                path = next(trees.paths(tree))
                raise UnsupportedValue("has no batch axis, but batched=True", path)
            if len(first_axes) == 1:
                (count,), shapes = first_axes.pop(), [shape[1:] for shape in shapes]
                arrays = [x if x.ndim else x.repeat(count) for x in arrays]
            else:
                tree = trees.whole(tree)

        layout = layout_of(tree, tuple(map(Leaf, dtypes, shapes)), self._target)
        if info.pad is not None:
            padding.check(info.pad, layout, all_needed=not info.methods)
        if layout.has_keys:
            layout = self._key_order.applied(layout)
        if 0 < info.largest_layout < len(layout.code):
            raise UnsupportedValue(
                f"has {len(layout.code):,} bytes of constants and names; the limit for a served "
                f"engine is {info.largest_layout:,}"
            )
        size = max(count, 1) * layout.row_bytes
        for index in layout.texts:
            size += text.size_of(arrays[index].ravel().tolist())
        check_size(size)
        if 0 < self._limit < (with_keys := size + info.cached * count * KEY_BYTES):
            raise trees.TooLarge(trees.too_large_to_serve(with_keys, self._limit))

        if any(map(leaves.is_tensor, values)):
            result_format = AS_TENSORS if batched else AS_TENSOR
        else:
            result_format = BATCHED if batched else SINGLE
        if signature and not (layout.whole or layout.texts):
            clear_if_full(self._known)
            plain = size < LARGE and [array.dtype for array in arrays] == layout.storage
            self._known[signature] = _Known(layout, count, result_format, plain)
        return Rows.copied(layout, arrays, count, self._pool), result_format


def require_rows(rows: Rows) -> None:
    """Raises `InputError` for a sample without rows. Sessions and action queues need them."""
    if rows.layout.whole:
        raise InputError(f"the sample's leaves differ in their number of rows: {rows.layout}")


class _ConstantWatch:
    """Warns once of a constant argument that differs from call to call. Safe on any thread."""

    # One that takes this many values within this many calls is data, and no setting.
    _MOST_VALUES, _WINDOW = 8, 64

    def __init__(self) -> None:
        self.warned = False
        self._seen: set[tuple[Any, ...]] = set()
        self._calls = 0

    def note(self, constants: tuple[Any, ...]) -> None:
        """Takes those constants of one call that are ints, floats or strings."""
        self._seen.add(constants)
        self._calls += 1
        if len(self._seen) >= self._MOST_VALUES and not self.warned:
            self.warned = True
            warnings.warn(
                "prefetch: the Python numbers or strings among the arguments, now "
                f"{list(constants)!r:.200}, differ from call to call. They are constants, so these "
                "calls share no batch. Pass one that belongs to the row as a NumPy scalar, such as "
                "np.int64(action) or np.str_(prompt).",
                RuntimeWarning,
                stacklevel=6,  # the user's call of `infer`
            )
        if self._calls >= self._WINDOW:
            self._seen, self._calls = set(), 0


# ---- Many small samples at once

_MAX_STACKED_BYTES = 4 << 20  # of one leaf, over all samples
_NUMBERS = {bool: "b", int: "i", float: "f"}  # with the kind of dtype that holds them exactly
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")


def _stacked(samples: Any, depth_left: int = 4) -> Any:
    """Makes one sample with a batch axis of many, without a Python call for each of them.

    Returns `None` unless they have one structure, and each leaf has one type, dtype and shape. It
    reads only types whose memory is at hand, so it never blocks, and runs none of the user's code.
    """
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if type(samples) in (_ndarray, tensor):
        array = samples if type(samples) is _ndarray else leaves.shared_array(samples)
        fits = array is not None and array.nbytes <= min(_MAX_STACKED_BYTES, LARGE * len(array) - 1)
        return samples if fits else None
    first, count = samples[0], len(samples)
    if countOf(map(type, samples), kind := type(first)) != count:
        return None
    if kind is _ndarray:
        return _stacked_arrays(samples)
    if kind is tensor:
        arrays = list(map(leaves.shared_array, samples))
        array = _stacked_arrays(arrays) if countOf(map(type, arrays), _ndarray) == count else None
        return None if array is None else leaves.tensors().wrap(array)
    if kind is str:
        fits = sum(map(len, samples)) <= _MAX_STACKED_BYTES
        return text.array_of(samples, (count,)) if fits else None
    if kind in _NUMBERS or issubclass(kind, (np.number, np.bool_)):
        array = np.array(samples)
        return array if array.dtype.kind == _NUMBERS.get(kind, array.dtype.kind) else None
    if kind not in (dict, tuple) or not depth_left:
        return None
    if countOf(map(len, samples), len(first)) != count:
        return None
    columns = {}
    for key in first if kind is dict else range(len(first)):
        try:
            columns[key] = _stacked(list(map(itemgetter(key), samples)), depth_left - 1)
        except KeyError:
            return None
        if columns[key] is None:
            return None
    return columns if kind is dict else tuple(columns.values())


def _stacked_arrays(arrays: Any) -> Array | None:
    """This avoids `np.stack`, which takes five times as long, gives up the GIL and mixes dtypes."""
    first, count = arrays[0], len(arrays)
    dtype, shape, size = first.dtype, first.shape, first.nbytes
    if dtype.kind not in "biufc" or size >= LARGE or size * count > _MAX_STACKED_BYTES:
        return None
    if countOf(map(_DTYPE, arrays), dtype) < count or countOf(map(_SHAPE, arrays), shape) < count:
        return None
    try:
        data = bytearray().join(arrays)
    except TypeError:  # one of them is not contiguous
        data = bytearray().join(map(_ndarray.tobytes, arrays))
    return _ndarray((count, *shape), dtype, data)
