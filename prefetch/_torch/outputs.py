"""What a pass gives back."""

import functools
import operator
from collections.abc import Callable, Container, Iterator
from typing import Any, Protocol, Self

import msgspec
import torch

from prefetch._data import leaves
from prefetch._data import tree as trees
from prefetch._data.layout import Layout, Leaf, clear_if_full, layout_of
from prefetch._data.rows import Rows
from prefetch._data.tree import Path, Tree, UnsupportedValue
from prefetch._torch import tensors

_known: dict[Any, Layout] = {}  # of flat dicts and tuples that have passed the full check
RAGGED_FIX = "For a list with one element per row, as a detector returns, pass ragged=True."
STATE_FIX = "A recurrent state belongs in a session, with axis=1 for nn.LSTM and nn.GRU."


class MisalignedError(ValueError):
    """A leaf's first axis does not have the batch's size."""

    def __init__(self, path: Path, shape: tuple[int, ...], rows: int, in_a_list: bool) -> None:
        found = f"has {shape[0]} rows" if shape else "has no batch axis"
        if rows in shape:
            axis = shape.index(rows)
            fix = f"If the batch is its axis {axis}, return it as .movedim({axis}, 0), in forward=."
            fix += f" {STATE_FIX}" if axis == 1 else ""
        else:
            fix = "Every leaf needs the batch as its first axis; forward= can expand or drop one."
        fix = RAGGED_FIX if in_a_list else fix
        super().__init__(f"{trees.spell('output', path)} {found}; expected {rows}. {fix}")


class Output(msgspec.Struct):
    """The real rows' results, and each stage's seconds. Also a flight that has already landed."""

    rows: Rows
    upload: float
    compute: float
    download: float
    each: list[Rows] | None = None  # each part's result, where it is not just its share of `rows`

    @property
    def layout(self) -> Layout:
        return self.rows.layout

    def done(self) -> bool:
        return True

    def result(self) -> Self:
        return self


class Flight(Protocol):
    """A batch that has been launched."""

    @property
    def layout(self) -> Layout: ...

    def done(self) -> bool: ...

    def result(self) -> Output:
        """Waits for the device. Call it once, and in the order of launching."""


class Finishing(msgspec.Struct):
    """A flight whose output needs a last step on the host."""

    flight: Flight
    finish: Callable[[Output], Output]

    @property
    def layout(self) -> Layout:
        return self.flight.layout

    def done(self) -> bool:
        return self.flight.done()

    def result(self) -> Output:
        return self.finish(self.flight.result())


def flatten(output: Any, rows: int) -> tuple[Layout, list[torch.Tensor]]:
    """The leaves of what the model returned for `rows` rows, or `ValueError`."""
    if type(output) is torch.Tensor and (name := tensors.NAMES.get(output.dtype)):
        shape = output.shape
        if shape and shape[0] == rows and output.layout is torch.strided:
            return _single(name, shape), [output]
    signature = None
    if type(output) in (dict, tuple):
        named = type(output) is dict
        values = list(output.values() if named else output)
        if all(map(_is_plain, values)):
            signature = rows, named and tuple(output), *[(x.dtype, x.shape) for x in values]
            if layout := _known.get(signature):
                return layout, values
    layout, found = aligned(*leaves_of(output), rows)
    if signature and all(map(operator.is_, found, values)):
        clear_if_full(_known)
        _known[signature] = layout
    return layout, found


def leaves_of(output: Any, least: int = 1) -> tuple[Tree, list[torch.Tensor]]:
    """Whatever their shapes; or `ValueError`."""
    found: list[torch.Tensor] = []
    try:
        tree, values = trees.flatten(output, sample=False, least=least)
        try:
            for value in values:
                found.append(_as_tensor(value))
        except UnsupportedValue as problem:
            problem.path = list(trees.paths(tree))[len(found)]
            raise
    except UnsupportedValue as problem:
        raise ValueError(problem.describe("output")) from None
    return tree, found


def aligned(
    tree: Tree, found: list[torch.Tensor], rows: int, squeezed: Container[Path] = ()
) -> tuple[Layout, list[torch.Tensor]]:
    """`squeezed` names the leaves that lose their batch axis when there is a single row."""
    found = found.copy()
    for index, path in enumerate(trees.paths(tree)):
        if rows == 1 and path in squeezed:
            found[index] = found[index][None]
        elif found[index].shape[:1] != (rows,):
            in_a_list = any(path[: len(x)] == x for x in lists_of(rows, tree, kinds=["list"]))
            raise MisalignedError(path, tuple(found[index].shape), rows, in_a_list)
    described = [Leaf(tensors.NAMES[leaf.dtype], tuple(leaf.shape)[1:]) for leaf in found]
    return layout_of(tree, tuple(described)), found


def of_one_call(
    output: Any, call: Rows, squeezed: frozenset[Path], as_it_is: bool
) -> tuple[Layout, list[torch.Tensor]]:
    """With `as_it_is`, an output that has no batch axis becomes one row, which holds all of it."""
    tree, found = leaves_of(output)
    if not as_it_is:  # a number can't be another call's, so it is this one's
        squeezed |= {x for x, leaf in zip(trees.paths(tree), found, strict=True) if not leaf.ndim}
    try:
        return aligned(tree, found, call.count, squeezed)
    except MisalignedError:
        if not as_it_is:
            raise
    return aligned(trees.whole(tree), [leaf[None] for leaf in found], 1)


def lists_of(
    length: int, tree: Tree, place: Path = (), kinds: Container[str] = ("list", "tuple")
) -> Iterator[Path]:
    if tree.kind in kinds and len(tree.children) == length:
        yield place
    for step, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from lists_of(length, child, (*place, step), kinds)


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        tensors.check(value)
        return tensors.in_known_dtype(value)
    name, array = leaves.read(value)
    return tensors.wrap(array.copy(), name)


@functools.lru_cache(1024)
def _single(dtype: str, shape: torch.Size) -> Layout:
    return layout_of(trees.LEAF, (Leaf(dtype, tuple(shape)[1:]),))
