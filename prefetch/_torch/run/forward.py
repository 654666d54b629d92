"""One pass: from a batch's tensors and its sessions' states to the leaves of the model's output."""

import functools
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from prefetch._data import leaves, tensors, text
from prefetch._data import tree as trees
from prefetch._data.errors import Fault, Refused
from prefetch._data.layout import (
    TEXT,
    Array,
    Layout,
    Leaf,
    Target,
    clear_if_full,
    layout_of,
)
from prefetch._data.options import Options
from prefetch._data.rows import Rows
from prefetch._data.tree import Args, Path, Tree, UnsupportedValue
from prefetch._torch.model.replica import Model
from prefetch._torch.model.update import FrozenModels
from prefetch._torch.run.compile import Compiled
from prefetch._torch.states import States

Call = Callable[..., Any]
OutputLeaf = torch.Tensor | Array  # The array holds text.
_known_layouts: dict[Any, Layout] = {}  # of flat dicts and tuples that have passed the full check
RAGGED_FIX = "For a list with one element per row, as a detector returns, pass ragged=True."
STATE_FIX = "A recurrent state belongs in a session, with axis=1 for nn.LSTM and nn.GRU."


class Forward:
    """Calls the right method of the live or a frozen model, compiled or under autocast if asked."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.frozen = model, FrozenModels(model)
        self.compiled: dict[str, Compiled] = {}  # by the method's name
        self._autocast = options.autocast and tensors.DTYPES[options.autocast]
        self._device = model.device

    def model_for(self, target: Target | None) -> Model:
        return self.frozen.model(target.weights) if target and target.weights else self.model

    def call_for(self, target: Target | None) -> Call:
        if (call := self.model_for(target).calls.get(target.method if target else "")) is None:
            raise Refused(Fault("ValueError", f"the engine has no such method: {target}"))
        return call

    def inputs_from(self, rows: Rows) -> list[Any]:
        """The rows as tensors and lists of strings, which the model may keep or change."""
        arrays = [x[0, ...] if rows.layout.whole else x for x in rows.arrays()]
        pairs = zip(arrays, rows.layout.leaves, strict=True)
        return [
            text.shown(x) if dtype == TEXT else tensors.wrap(x.copy(), dtype).to(self._device)
            for x, (dtype, _) in pairs
        ]

    def output(
        self,
        layout: Layout,
        inputs: list[Any],
        size: int,
        states: States | None = None,
        eager: Call | None = None,
    ) -> Any:
        """Runs one pass of `size` rows, and returns what the model returns.

        `eager` is called in place of the model's method. With `states`, the result is `y` and the
        new state's leaves.
        """
        if layout.casts:
            inputs = tensors.cast(inputs, layout.casts)
        positional, named = (inputs, {}) if layout.bare else layout.arguments(inputs)
        target = layout.target
        call = eager
        if call is None:
            call = self.call_for(target) if target else self.model.calls[""]
        if states:
            state = states.gathered(size, layout)
            return states.split(self._call(call, (*positional, state), named), size)
        if self.compiled and eager is None and not (layout.whole or (target and target.weights)):
            compiled = self.compiled[target.method if target else ""]
            if compiled.takes(layout):
                batch = Args(tuple(positional), named)
                return self._call(compiled, (call, batch, layout, inputs, size), {})
        return self._call(call, positional, named)

    def _call(self, call: Call, positional: Sequence[Any], named: Any) -> Any:
        try:
            if not self._autocast:
                return call(*positional, **named)
            # A cached cast would outlive an update, and be baked into a graph.
            with torch.autocast(self._device.type, self._autocast, cache_enabled=False):
                return call(*positional, **named)
        finally:
            if torch.is_grad_enabled():  # the model switched it on, and not off again
                torch.set_grad_enabled(False)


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


def flatten_output(output: Any, rows: int) -> tuple[Layout, list[Any]]:
    """Returns the layout and the leaves of what the model has returned for `rows` rows.

    It has fast paths for one tensor, and for a flat dict or tuple of shapes that it has seen
    before. Raises `ValueError` if the output can't be cut into rows.
    """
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
            if layout := _known_layouts.get(signature):
                return layout, values
    layout, found = check_batch_axis(*output_leaves(output), rows)
    if signature and all(map(operator.is_, found, values)):
        clear_if_full(_known_layouts)
        _known_layouts[signature] = layout
    return layout, found


def output_leaves(output: Any, least: int = 1) -> tuple[Tree, list[OutputLeaf]]:
    """Returns an output's structure and its leaves, whatever their shapes.

    Raises `ValueError` if it holds something that no caller can be given.
    """
    found: list[OutputLeaf] = []
    try:
        tree, values = trees.flatten(output, sample=False, least=least)
        try:
            for value in values:
                found.append(_as_a_leaf(value))
        except UnsupportedValue as problem:
            problem.path = list(trees.paths(tree))[len(found)]
            raise
    except UnsupportedValue as problem:
        raise ValueError(problem.describe("output")) from None
    return tree, found


def check_batch_axis(
    tree: Tree, found: list[OutputLeaf], rows: int, squeezed: Container[Path] = ()
) -> tuple[Layout, list[Any]]:
    """Returns the leaves with their layout. Raises `MisalignedError` if one lacks the batch axis.

    `squeezed` names the leaves that lose that axis when there is a single row. They get it back.
    """
    found = found.copy()
    for index, path in enumerate(trees.paths(tree)):
        if rows == 1 and path in squeezed:
            found[index] = found[index][None]
        elif found[index].shape[:1] != (rows,):
            in_a_list = any(
                path[: len(x)] == x for x in lists_of_length(rows, tree, kinds=["list"])
            )
            raise MisalignedError(path, tuple(found[index].shape), rows, in_a_list)
    described = [
        Leaf(TEXT if isinstance(x, np.ndarray) else tensors.NAMES[x.dtype], tuple(x.shape)[1:])
        for x in found
    ]
    return layout_of(tree, tuple(described)), found


def flatten_lone_output(
    output: Any, call: Rows, squeezed: frozenset[Path], as_it_is: bool
) -> tuple[Layout, list[Any]]:
    """Like `flatten_output`, for a pass that served only one call.

    With `as_it_is`, an output that has no batch axis becomes one row, which holds all of it.
    """
    tree, found = output_leaves(output)
    if not as_it_is:  # a number can't be another call's, so it is this one's
        squeezed |= {x for x, leaf in zip(trees.paths(tree), found, strict=True) if not leaf.ndim}
    try:
        return check_batch_axis(tree, found, call.count, squeezed)
    except MisalignedError:
        if not as_it_is:
            raise
    return check_batch_axis(trees.whole(tree), [leaf[None] for leaf in found], 1)


def lists_of_length(
    length: int, tree: Tree, place: Path = (), kinds: Container[str] = ("list", "tuple")
) -> Iterator[Path]:
    """The paths of the sequences that have exactly so many elements."""
    if tree.kind in kinds and len(tree.children) == length:
        yield place
    for step, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from lists_of_length(length, child, (*place, step), kinds)


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def _as_a_leaf(value: Any) -> OutputLeaf:
    if isinstance(value, torch.Tensor):
        tensors.check(value)
        return tensors.in_known_dtype(value)
    name, array = leaves.read_any(value)
    return array if name == TEXT else tensors.wrap(array.copy(), name)


@functools.lru_cache(1024)
def _single(dtype: str, shape: torch.Size) -> Layout:
    return layout_of(trees.LEAF, (Leaf(dtype, tuple(shape)[1:]),))
