"""A row's layout: its structure, the dtypes and shapes of its leaves, and what runs on it.

Rows share a batch only if they share a layout, so layouts are the keys of queues and of many
caches. Equal layouts are one object, so they hash and compare by identity, with no Python call.

A mapping's keys are sorted, and their order is kept beside them. So samples whose keys come in any
order share buffers, batches and cache keys.
"""

import functools
import math
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from prefetch._data import tree as trees
from prefetch._data.tree import Args, Path, Tree

Array = NDArray[Any]
# For each leaf of a sample, and then of a session's state: the dtype to cast it to, or "" for none.
# If no leaf is cast, the tuple is empty.
Casts = tuple[str, ...]

# The NumPy dtype that stores each dtype, by torch's name for it.
# NumPy has no bfloat16, so its bits travel as int16.
STORAGE: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
} | {"bfloat16": np.dtype("int16")}
TEXT = "text"  # the dtype of a leaf of strings, which `text.py` describes
FLOATS = ("float16", "bfloat16", "float32", "float64")


def clear_if_full(memo: dict[Any, Any] | set[Any], most: int = 1024) -> None:
    """Keeps a memo from growing with a program's variety of shapes. Call it before adding to one.

    Unlike evicting one entry, clearing is a single atomic step, and costs a hit nothing.
    """
    if len(memo) >= most:
        memo.clear()


class Leaf(NamedTuple):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, le=trees.MAX_BYTES)], ...]  # of one row


class Target(msgspec.Struct, frozen=True, array_like=True):
    """What runs on a row. `None` in its place means the model's own call, on its newest weights."""

    method: str = ""
    weights: bytes = b""  # the name of frozen weights
    state: bytes = b""  # for a session's step: the digest of the layout of one row's state
    axis: int = 0  # where the rows are in that state
    reads: bool = False  # the result is the state itself, and the model does not run


class _Index(int):
    """Stands for the leaf with this index, among constants that may be ints too."""


class Layout:
    """Never changes. Get one from `layout_of` or `layout_from`, which keep equal ones identical."""

    def __init__(
        self, code: bytes, tree: Tree, leaves: tuple[Leaf, ...], target: Target | None, casts: Casts
    ) -> None:
        self.code = code  # the other four as MessagePack, which is how a layout travels
        self.tree = tree
        self.leaves = leaves
        self.target = target
        self.casts = casts  # for the device to make; only the engine has layouts with any

        self.texts = [index for index, leaf in enumerate(leaves) if leaf.dtype == TEXT]
        self.storage = [np.dtype(object) if x == TEXT else STORAGE[x] for x, _ in leaves]
        # How much of each leaf's buffer is one row's: so many bytes, or so many texts.
        self.sizes = [(1 if x == TEXT else STORAGE[x].itemsize) * math.prod(n) for x, n in leaves]
        self.row_texts = sum([self.sizes[index] for index in self.texts])
        self.row_bytes = sum(self.sizes) - self.row_texts  # without the texts

        nodes = list(trees.nodes_of(tree))
        self.whole = tree.kind == "whole"  # the one row is an entire batched call
        self.has_keys = any(map(trees.has_keys_to_order, nodes))
        # Whether a mapping may have a class of its own. Those in a ragged row can't be seen here.
        self.has_own_mappings = any(
            x == trees.RAGGED or (x.kind == "dict" and x.name) for x in nodes
        )
        self.classes = {
            (x.module, x.name, x.keys)
            for x in nodes
            if x.module or x.kind in ("named", "dataclass")
        }
        named = zip(tree.keys, tree.children, strict=False)
        self.constants = tuple([(key, x.name) for key, x in named if x.kind == "constant"])

        # A cache key starts with `digest` if it is made from a row's bytes, and with `scope` if the
        # user has given it. So the same key means another entry for another method or constant.
        self.digest = _digest((trees.without_order(tree), leaves, target))
        self.scope = _digest((target, self.constants)) if target or self.constants else b""

        # The rest is for the fast paths. `fields` has each leaf's shape and dtype, and is empty
        # unless the leaves can be handed out as they are stored. `bare` is set if the row is just
        # one array.
        self.fields = [(x.shape, dtype) for x, dtype in zip(leaves, self.storage, strict=True)]
        is_converted = any(leaf.dtype in ("bfloat16", TEXT) for leaf in leaves)
        if tree == trees.RAGGED or self.whole or is_converted:
            self.fields = []
        self.bare = self.fields[0] if self.fields and tree.kind == "leaf" else None
        flat = all(child.kind == "leaf" for child in tree.children)
        self.flat_dict = tree.kind == "dict" and flat and not tree.order
        self.flat_tuple = tree.kind == "tuple" and flat
        # If the arguments are only leaves and constants: those, with an `_Index` for each leaf.
        self._template: Args | None = None
        if tree.kind == "args" and all(x.kind in ("leaf", "constant") for x in tree.children):
            self._template = trees.unflatten(tree, map(_Index, range(len(leaves))))

    @functools.cached_property
    def kind(self) -> bytes:
        """Names the kind of call. The engine checks a model once for each kind.

        Calls are of one kind if they differ only in sizes, and in constants that `outline` drops.
        """
        leaves = [(leaf.dtype, len(leaf.shape)) for leaf in self.leaves]
        return _digest((trees.outline(self.tree), leaves, self.target))

    def __repr__(self) -> str:
        shown = [f"{dtype}{list(shape)}" for dtype, shape in self.leaves]
        return str(self.build(shown)).replace("'", "")

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_from, (self.code,)

    def build(self, values: Sequence[Any]) -> Any:
        """Builds the structure from one value for each leaf."""
        if self.flat_dict:
            return dict(zip(self.tree.keys, values))  # noqa: B905 (a keyword doubles the cost)
        return trees.unflatten(self.tree, iter(values))

    def arguments(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Builds the model's positional and named arguments from one value for each leaf."""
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
    """Rounds up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24..., so that at most a third is filler."""
    power = 1 << max(count - 1, 0).bit_length()
    return power * 3 // 4 if power >= 4 and count <= power * 3 // 4 else power


# ---- One object for each layout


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
    """Returns the one layout with this `code`, which may come from a peer.

    Raises:
        ValueError: The code describes no valid layout.
    """
    try:
        parts = tuple[Tree, tuple[Leaf, ...], Target | None]
        tree, leaves, target = msgspec.msgpack.decode(code, type=parts)
        if not 0 < len(leaves) == len(list(trees.paths(tree))) <= trees.MAX_LEAVES:
            raise ValueError("its leaves don't match its structure")
        if any(node.kind == "whole" and len(node.children) != 1 for node in trees.nodes_of(tree)):
            raise ValueError("a whole value has one structure")
        return layout_of(tree, leaves, target)
    except (msgspec.DecodeError, KeyError, RecursionError) as error:
        raise ValueError(f"not a layout: {error}") from None


# ---- The order of keys

_MAX_KEY_SETS = 16_384  # beyond these, a mapping keeps the order that it was written in


class KeyOrder:
    """Gives a mapping's keys the order that they had in the first sample with those keys.

    Samples that differ only in that order then have one layout, and a model that goes through a
    dict's values always meets them in the same order. Safe on any thread.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[Path, Path], tuple[int, ...]] = {}  # by a mapping's path and keys
        self._layouts: dict[Layout, Layout] = {}

    def applied(self, layout: Layout) -> Layout:
        """Returns the layout in that order. Its leaves don't move, so it fits the same buffers."""
        if (known := self._layouts.get(layout)) is None:
            clear_if_full(self._layouts)
            known = layout_of(self._arranged(layout.tree, ()), layout.leaves, layout.target)
            self._layouts[layout] = known
        return known

    def _arranged(self, tree: Tree, path: Path) -> Tree:
        order, identity = tree.order, (path, tree.keys)
        has_room = identity in self._first or len(self._first) < _MAX_KEY_SETS
        if tree.kind in ("dict", "args") and has_room:
            order = self._first.setdefault(identity, order)
        children = []
        for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
            # To the model, its first argument is the same thing as a whole sample.
            is_first_argument = tree.kind == "args" and key == 0
            children.append(self._arranged(child, path if is_first_argument else (*path, key)))
        return msgspec.structs.replace(tree, children=tuple(children), order=order)


# ---- Which floating leaves are cast, and to what


def casts_to(dtypes: Sequence[str], floats: str | None) -> Casts:
    """Returns the casts that give every floating leaf the dtype `floats`."""
    return _casts([floats if floats and x in FLOATS and x != floats else "" for x in dtypes])


def candidate_casts(dtypes: Sequence[str], floats: str) -> list[Casts]:
    """Lists the casts to try for a model whose weights are `floats`, from none to all.

    In between comes float64 to float32 alone. NumPy's float64 is the usual trouble, and a model in
    half precision may have parts in float32.
    """
    narrowed = _casts(["float32" if x == "float64" != floats else "" for x in dtypes])
    return list(dict.fromkeys([(), narrowed, casts_to(dtypes, floats)]))


def milder_casts(dtypes: Sequence[str], casts: Casts, index: int) -> Iterator[Casts]:
    """Yields variants of `casts` that round the leaf at `index` less, the mildest first."""
    if casts and casts[index]:
        halfway = ["float32"] if dtypes[index] == "float64" and casts[index] != "float32" else []
        for name in "", *halfway:
            yield _casts([*casts[:index], name, *casts[index + 1 :]])


@functools.lru_cache(1024)
def layout_after(layout: Layout, casts: Casts) -> tuple[Layout, list[int]]:
    """Returns the layout of rows after `cast_rows`, and the indices of the leaves it narrows."""
    leaves, left = list(layout.leaves), list(casts)
    narrowed = [n for n, leaf in enumerate(leaves) if casts[n] and leaf.dtype == "float64"]
    for index in narrowed:
        leaves[index] = Leaf("float32", leaves[index].shape)
        left[index] = "" if casts[index] == "float32" else casts[index]
    return layout_of(layout.tree, tuple(leaves), layout.target, _casts(left)), narrowed


def _casts(names: list[str]) -> Casts:
    return tuple(names) if any(names) else ()
