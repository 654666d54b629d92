"""The structure, dtypes and shapes of a row."""

import functools
import math
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from prefetch._data import tree as trees
from prefetch._data.arguments import Args
from prefetch._data.tree import Tree

Array = NDArray[Any]
# A dtype's name or "" for each leaf, and then for each leaf of a session's state; or nothing.
Casts = tuple[str, ...]

# By torch's names. NumPy has no bfloat16, so its bits travel as int16.
STORAGE: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
} | {"bfloat16": np.dtype("int16")}
FLOATS = ("float16", "bfloat16", "float32", "float64")
_CLASSES = "named", "dataclass"


class Leaf(NamedTuple):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, le=trees.MAX_BYTES)], ...]  # of one row


class Target(msgspec.Struct, frozen=True, array_like=True):
    """What runs on a row. `None` in its place means the model's own call, on its newest weights."""

    method: str = ""
    weights: bytes = b""  # the name of frozen ones
    state: bytes = b""  # for a session's step: the digest of the layout of one row's state
    axis: int = 0  # of the rows in that state
    reads: bool = False  # the result is the state itself, and the model does not run


class _Index(int):
    pass


class Layout:
    """Rows share a batch only if they share one. Get it from `layout_of` or `layout_from`."""

    def __init__(
        self, code: bytes, tree: Tree, leaves: tuple[Leaf, ...], target: Target | None, casts: Casts
    ) -> None:
        self.tree = tree
        self.leaves = leaves
        self.target = target
        self.casts = casts  # for the device to make; only the engine has layouts with any
        self.whole = tree.kind == "whole"
        self.storage = [STORAGE[leaf.dtype] for leaf in leaves]
        self.sizes = [STORAGE[dtype].itemsize * math.prod(shape) for dtype, shape in leaves]
        self.row_bytes = sum(self.sizes)
        self.code = code  # equal for equal layouts
        self.digest = _digest((trees.without_order(tree), leaves, target))
        nodes = list(trees.nodes_of(tree))
        self.has_keys = any(map(trees.has_keys_to_order, nodes))
        self.has_own_mappings = any(
            x == trees.RAGGED or (x.kind == "dict" and x.name) for x in nodes
        )
        self.classes = {(x.module, x.name, x.keys) for x in nodes if x.module or x.kind in _CLASSES}
        named = zip(tree.keys, tree.children, strict=False)
        self.constants = tuple([(key, x.name) for key, x in named if x.kind == "constant"])
        # What sets its rows' user keys apart from others in the cache.
        self.scope = _digest((target, self.constants)) if target or self.constants else b""
        # For the fast paths: each leaf's shape and dtype, if NumPy has all the dtypes; and the
        # first leaf's again, if the row is one array and nothing else.
        self.fields = [(shape, STORAGE[dtype]) for dtype, shape in leaves]
        if tree == trees.RAGGED or self.whole or any(leaf.dtype == "bfloat16" for leaf in leaves):
            self.fields = []
        self.bare = self.fields[0] if self.fields and tree.kind == "leaf" else None
        flat = all(child.kind == "leaf" for child in tree.children)
        self.flat_dict = tree.kind == "dict" and flat and not tree.order
        self.flat_tuple = tree.kind == "tuple" and flat
        # Arguments that are leaves and constants, with each leaf's index in its place.
        self._template: Args | None = None
        if tree.kind == "args" and all(x.kind in ("leaf", "constant") for x in tree.children):
            self._template = trees.unflatten(tree, map(_Index, range(len(leaves))))

    @functools.cached_property
    def kind(self) -> bytes:
        """The same for calls that differ only in sizes, and in constants that are no switches."""
        leaves = [(leaf.dtype, len(leaf.shape)) for leaf in self.leaves]
        return _digest((trees.outline(self.tree), leaves, self.target))

    def __repr__(self) -> str:
        shown = [f"{dtype}{list(shape)}" for dtype, shape in self.leaves]
        return str(self.build(shown)).replace("'", "")

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_from, (self.code,)

    def build(self, values: Sequence[Any]) -> Any:
        """The structure, from one value per leaf."""
        if self.flat_dict:
            return dict(zip(self.tree.keys, values))  # noqa: B905 (a keyword doubles the cost)
        return trees.unflatten(self.tree, iter(values))

    def arguments(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The same, as the model's positional and named arguments."""
        if (template := self._template) is None:
            batch = self.build(values)
            return (list(batch.positional), batch.named) if type(batch) is Args else ([batch], {})
        positional, named = list(template.positional), template.named.copy()
        for place, given in enumerate(positional):
            if type(given) is _Index:
                positional[place] = values[given]
        for name, given in template.named.items():
            if type(given) is _Index:
                named[name] = values[given]
        return positional, named


def _digest(value: Any) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(value))


def round_up(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24...: at most a third of it is filler."""
    power = 1 << max(count - 1, 0).bit_length()
    return power * 3 // 4 if power >= 4 and count <= power * 3 // 4 else power


class _LiveLayouts:
    """Every layout that is in use, by its code, so that equal layouts are one object.

    This is no `WeakValueDictionary`. Its `setdefault` is not atomic, and its callback is Python
    code, which swallows a Ctrl-C that lands in it. There is no lock either, since a signal handler
    or a forked child could find it taken. Each change is one atomic operation on the dict.
    """

    def __init__(self) -> None:
        self._references: dict[bytes, weakref.ref[Layout]] = {}
        self._sweep_at = 0

    def get(self, code: bytes) -> Layout | None:
        reference = self._references.get(code)
        return None if reference is None else reference()

    def add(self, layout: Layout) -> Layout:
        """Returns this layout, or the equal one that another thread has added first."""
        references = self._references
        if len(references) >= self._sweep_at:
            for code in references.copy():
                _remove_dead_weakref(references, code)
            self._sweep_at = max(2 * len(references), 256)
        while (first := references.setdefault(layout.code, weakref.ref(layout))()) is None:
            # Unlike `del`, this leaves a live entry that another thread has just put there.
            _remove_dead_weakref(references, layout.code)
        return first


_live = _LiveLayouts()


@functools.lru_cache(1024)  # which only saves time: a layout that it drops stays in `_live`
def layout_of(
    tree: Tree, leaves: tuple[Leaf, ...], target: Target | None = None, casts: Casts = ()
) -> Layout:
    """Returns the one layout with these parts."""
    # A layout without casts may cross a socket, and the protocol gives it three parts.
    parts = (tree, leaves, target, casts) if casts else (tree, leaves, target)
    code = msgspec.msgpack.encode(parts)
    return _live.get(code) or _live.add(Layout(code, tree, leaves, target, casts))


@functools.lru_cache(1024)
def layout_from(code: bytes) -> Layout:
    """The layout with this `code`, or `ValueError`."""
    try:
        form = tuple[Tree, tuple[Leaf, ...], Target | None]
        tree, leaves, target = msgspec.msgpack.decode(code, type=form)
        if not 0 < len(leaves) == len(list(trees.paths(tree))) <= trees.MAX_LEAVES:
            raise ValueError("its leaves don't match its structure")
        if any(node.kind == "whole" and len(node.children) != 1 for node in trees.nodes_of(tree)):
            raise ValueError("a whole value has one structure")
        return layout_of(tree, leaves, target)
    except (msgspec.DecodeError, KeyError, RecursionError) as error:
        raise ValueError(f"not a layout: {error}") from None
