"""From a user's sample to rows."""

from typing import Any

import msgspec
import numpy as np

from prefetch._data import leaves, padding
from prefetch._data import tree as trees
from prefetch._data.arguments import CONSTANTS, Args, NumberWatch
from prefetch._data.errors import InputError
from prefetch._data.key_order import KeyOrder
from prefetch._data.layout import Array, Layout, Leaf, Target, layout_of
from prefetch._data.memo import make_room
from prefetch._data.messages import Info
from prefetch._data.rows import Rows, copy_of
from prefetch._data.stacking import stacked
from prefetch._data.tree import MAX_ROWS, Unusable, check_size
from prefetch._system.pool import LARGE, Pool

_MAX_TARGETS = 64
_ndarray = np.ndarray


class Form(msgspec.Struct, frozen=True, gc=False):
    """How the caller wants its result."""

    batched: bool = False
    tensors: bool = False


SINGLE, BATCHED = Form(), Form(batched=True)
AS_TENSOR, AS_TENSORS = Form(tensors=True), Form(batched=True, tensors=True)


class Encoder:
    """Reads samples. Safe on any thread.

    Arrays, tensors, and flat dicts or arguments of them are checked in full once for each
    combination of dtypes and shapes. After that a shortcut leads straight to their layout.
    """

    def __init__(self, info: Info, pool: Pool | None = None, target: Target | None = None) -> None:
        self._info = info
        self._pool = pool
        self._target = target
        self._numbers = NumberWatch()
        self._others: dict[Target, Encoder] = {}
        self._key_order = KeyOrder()  # the engine has one too, but each Ray replica its own
        # The layout, the count, the form, and whether `tobytes` is all that the leaves need.
        self._shortcuts: dict[Any, tuple[Layout, int, Form, bool]] = {}

    def for_target(self, target: Target) -> "Encoder":
        """Kept, since users make handles and sessions as they need them."""
        if (other := self._others.get(target)) is None:
            make_room(self._others, _MAX_TARGETS)
            other = Encoder(self._info, self._pool, target)
            other._key_order, other._numbers = self._key_order, self._numbers
            self._others[target] = other
        return other

    def encode(self, x: Any, batched: bool) -> tuple[Rows, Form]:
        """The rows are a copy."""
        if type(x) is _ndarray:
            signature: Any = (x.dtype, x.shape, batched)
            if known := self._shortcuts.get(signature):
                layout, count, form, plain = known
                leaf = x.tobytes() if plain else copy_of(x, layout.storage[0], self._pool)
                return Rows(layout, count, (leaf,)), form
        elif type(x) is dict:
            described = [type(v) is _ndarray and (k, v.dtype, v.shape) for k, v in x.items()]
            signature = (*described, batched)
            if known := self._shortcuts.get(signature):
                layout, count, form, plain = known
                if plain:
                    buffers = [x[key].tobytes() for key in layout.tree.keys]
                    return Rows(layout, count, tuple(buffers)), form
                in_order = [x[key] for key in layout.tree.keys]
                return Rows.copied(layout, in_order, count, self._pool), form
            if not all(described):
                signature, arrays = None, list(map(leaves.shared_array, x.values()))
                if all(array is not None for array in arrays):
                    return self._as_tensors(dict(zip(x, arrays, strict=True)), batched)
        elif type(x) is Args:
            return self._encode_args(x, batched)
        elif (array := leaves.shared_array(x)) is not None:
            return self._as_tensors(array, batched)
        else:
            signature = None
        return self._checked(x, batched, signature)

    def stack(self, samples: Any) -> tuple[Rows, Form] | None:
        """A row for each, if they are small and alike. Otherwise each must be encoded by itself.

        `samples` is a sequence that is not empty, or an array or a tensor of them.
        """
        if (batch := stacked(samples)) is None:
            return None
        try:
            rows, form = self.encode(batch, True)
        except InputError:
            return None
        return rows, AS_TENSOR if form.tensors else SINGLE

    def _encode_args(self, x: Args, batched: bool) -> tuple[Rows, Form]:
        values, named = x.positional, x.named
        if named:
            values += tuple(named.values() if len(named) == 1 else map(named.get, sorted(named)))
        elif len(values) == 1 and type(values[0]) not in CONSTANTS:
            return self.encode(values[0], batched)  # the model can't tell the two apart
        signature: list[Any] = [Args, batched, *named]
        arrays: list[Any] = []
        numbers: tuple[Any, ...] = ()
        usual = True
        for value in values:
            if (kind := type(value)) is _ndarray or issubclass(kind, np.generic):
                signature.append((value.dtype, value.shape))
                arrays.append(value)
            elif kind in CONSTANTS:
                signature.append((kind, value.hex() if kind is float else value))  # -0.0, NaN
                numbers += (value,) * (kind is int or kind is float)
            elif (array := leaves.shared_array(value)) is not None:
                signature.append((kind, array.dtype, array.shape))
                arrays.append(array)
            else:
                usual = False
        if numbers and not self._numbers.warned:
            self._numbers.note(numbers)
        key = tuple(signature) if usual else None
        if not (known := self._shortcuts.get(key)):
            return self._checked(x, batched, key)
        layout, count, form, plain = known
        if plain:
            return Rows(layout, count, tuple([array.tobytes() for array in arrays])), form
        return Rows.copied(layout, list(map(np.asarray, arrays)), count, self._pool), form

    def _checked(self, x: Any, batched: bool, signature: Any) -> tuple[Rows, Form]:
        try:
            return self._read(x, bool(batched), signature)
        except Unusable as problem:
            raise InputError(problem.describe("sample")) from problem.__cause__

    def _as_tensors(self, arrays: Any, batched: bool) -> tuple[Rows, Form]:
        rows, _ = self.encode(arrays, batched)
        return rows, AS_TENSORS if batched else AS_TENSOR

    def _read(self, x: Any, batched: bool, signature: Any) -> tuple[Rows, Form]:
        info = self._info
        tree, values = trees.flatten(x, sample=True)
        if len(values) > 1:  # one leaf is checked by name, below
            check_size(sum([leaves.least_size(value, info.floats) for value in values]))
        names: list[str] = []
        arrays: list[Array] = []
        try:
            for value in values:
                name, array = leaves.inspect(value, info.floats)
                if batched and array.ndim and len(array) > MAX_ROWS:
                    raise Unusable(f"has {len(array):,} rows; the limit is {MAX_ROWS:,}")
                names.append(name)
                arrays.append(array)
        except Unusable as problem:
            problem.path = list(trees.paths(tree))[len(arrays)]
            raise

        counts = {array.shape[:1] for array in arrays}
        if batched and counts == {()}:
            raise Unusable("has no batch axis, but batched=True", next(trees.paths(tree)))
        has_rows = batched and len(counts) == 1
        shapes = [array.shape[has_rows:] for array in arrays]
        tree = trees.whole(tree) if batched and not has_rows else tree
        layout = layout_of(tree, tuple(map(Leaf, names, shapes)), self._target)
        if info.pad is not None:
            padding.check(info.pad, layout, all_needed=not info.methods)
        layout = self._key_order.applied(layout) if layout.has_keys else layout
        if 0 < info.largest_layout < len(layout.code):
            limit = f"the limit for a served engine is {info.largest_layout:,}"
            raise Unusable(f"has {len(layout.code):,} bytes of constants and names; {limit}")
        count = len(arrays[0]) if has_rows else 1
        check_size(size := max(count, 1) * layout.row_bytes)
        form = BATCHED if batched else SINGLE
        if any(map(leaves.is_tensor, values)):
            form = AS_TENSORS if batched else AS_TENSOR
        if signature and not layout.whole:
            make_room(self._shortcuts)
            plain = size < LARGE and [array.dtype for array in arrays] == layout.storage
            self._shortcuts[signature] = layout, count, form, plain
        return Rows.copied(layout, arrays, count, self._pool), form


def require_rows(rows: Rows) -> None:
    """For what keeps something for each row, as a session and a queue of actions do."""
    if rows.layout.whole:
        raise InputError(f"the sample's leaves differ in their number of rows: {rows.layout}")
