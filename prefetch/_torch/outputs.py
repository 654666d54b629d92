"""What a pass gives back."""

import functools
import operator
from typing import Any, Protocol, Self

import msgspec
import torch

from prefetch._data import leaves
from prefetch._data import tree as trees
from prefetch._data.layout import Layout, Leaf, layout_of
from prefetch._data.memo import make_room
from prefetch._data.rows import Rows
from prefetch._data.tree import Unusable
from prefetch._torch import tensors
from prefetch._torch.axes import MisalignedError

_known: dict[Any, Layout] = {}  # of flat dicts and tuples that have passed the full check


class Output(msgspec.Struct):
    """The real rows' results, and each stage's seconds. Also a flight that has already landed."""

    rows: Rows
    upload: float
    compute: float
    download: float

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


class Relabelled(msgspec.Struct):
    """A flight whose rows get another layout, of the same leaves."""

    flight: Flight
    layout: Layout

    def done(self) -> bool:
        return self.flight.done()

    def result(self) -> Output:
        output = self.flight.result()
        output.rows = msgspec.structs.replace(output.rows, layout=self.layout)
        return output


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
    layout, found = _examine(output, rows)
    if signature and all(map(operator.is_, found, values)):
        make_room(_known)
        _known[signature] = layout
    return layout, found


def _examine(output: Any, rows: int) -> tuple[Layout, list[torch.Tensor]]:
    found: list[torch.Tensor] = []
    try:
        tree, values = trees.flatten(output, sample=False)
        try:
            for value in values:
                found.append(_as_tensor(value))
        except Unusable as problem:
            problem.path = list(trees.paths(tree))[len(found)]
            raise
    except Unusable as problem:
        raise ValueError(problem.describe("output")) from None
    for path, leaf in zip(trees.paths(tree), found, strict=True):
        if leaf.shape[:1] != (rows,):
            raise MisalignedError(tree, path, tuple(leaf.shape), rows)
    described = [Leaf(tensors.NAMES[leaf.dtype], tuple(leaf.shape)[1:]) for leaf in found]
    return layout_of(tree, tuple(described)), found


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
