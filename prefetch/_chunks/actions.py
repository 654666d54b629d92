"""From a model's output to the timeline's arrays, and from those to the actions that users get."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from prefetch._chunks.timeline import Leaves
from prefetch._data import decode, leaves
from prefetch._data import tree as trees
from prefetch._data.decode import ResultFormat
from prefetch._data.errors import ModelError
from prefetch._data.layout import Layout, Leaf, layout_of
from prefetch._data.messages import Reply
from prefetch._data.rows import Rows
from prefetch._data.tree import Path, Tree, UnsupportedValue


class ActionFormat(NamedTuple):
    """The structure of one action, and whether the user wants it batched or as tensors."""

    layout: Layout
    form: ResultFormat

    def present(self, arrays: Leaves) -> Any:
        return decode.present(self.layout, arrays, self.form)

    def apply(self, name: str, hook: Callable[..., Any], *actions: Leaves) -> Leaves:
        """Calls a user's hook on these actions, and returns its answer in the last one's shapes."""
        answer = hook(*map(self.present, actions))
        try:
            tree, values = trees.flatten(answer, sample=False)
            by_path = dict(zip(trees.paths(tree), values, strict=True))
            paths = trees.paths(self.layout.tree)
            found = [leaves.inspect(by_path[path], "float64")[1] for path in paths]
            return [np.broadcast_to(x, y.shape) for x, y in zip(found, actions[-1], strict=True)]
        except (UnsupportedValue, KeyError, ValueError):
            raise ValueError(f"{name} must return an action, got {answer!r}") from None


def _parts(tree: Tree, path: Path = (), first: int = 0) -> Iterator[tuple[str, Tree, slice]]:
    """Yields each part of an output that has leaves: its name, its structure, and their places."""
    tree = tree.children[0] if tree.kind == "whole" else tree
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        if count := len(list(trees.paths(child))):
            yield trees.dotted((*path, key)), child, slice(first, first + count)
            yield from _parts(child, (*path, key), first)
        first += count


def selected(output: Rows, select: str | None) -> Rows | None:
    """Returns the part of an output that has this name, if any. No other leaf is read."""
    if select is None:
        return output
    for name, tree, places in _parts(output.layout.tree):
        if name == select:
            own, count = output.layout.leaves[places], output.count
            if output.layout.whole:  # Some leaf has no batch axis, but this part may have one.
                if len(firsts := {leaf.shape[:1] for leaf in own}) == 1 and () not in firsts:
                    own, count = tuple(Leaf(x.dtype, x.shape[1:]) for x in own), own[0].shape[0]
                else:
                    tree = trees.whole(tree)
            return Rows(layout_of(tree, own), count, output.leaves[places])
    return None


def read_chunk(
    reply: Reply, form: ResultFormat, select: str | None, environments: int
) -> tuple[ActionFormat, Leaves]:
    """Returns the reply's actions and their format, or raises the reply's error."""
    if output := reply.rows:
        if output.layout.tree == trees.RAGGED:
            raise ValueError("chunks() needs actions of one shape, so not ragged=True")
        if (chunk := selected(output, select)) is None:
            names = [name for name, _, _ in _parts(output.layout.tree)]
            found = f"it has {names}" if names else "it is one array, so leave select out"
            raise ValueError(f"select={select!r} names no part of the output; {found}")
        horizons = {leaf.shape[:1] for leaf in chunk.layout.leaves}
        lacks_rows = chunk.layout.whole or chunk.count != environments
        if lacks_rows or chunk.layout.texts or len(horizons) > 1 or horizons & {(), (0,)}:
            subject = "the output" if select is None else f"the output's part {select!r}"
            fix = (
                "" if select else ". If only a part of it holds the actions, name that with select="
            )
            raise ModelError(
                "ValueError",
                f"{subject} has no horizon axis: a row of it is {chunk.layout}, but chunks() needs "
                f"every leaf as (batch, H, ...) numbers, with one H of at least 1{fix}",
            )
        reply = Reply(reply.id, chunk)
    layout, arrays = decode.arrays_of(reply, form)
    # NumPy can't compute with bfloat16, which blending would need, so it becomes float32 for good.
    arrays = [
        leaves.widen(array) if leaf.dtype == "bfloat16" else array
        for array, leaf in zip(arrays, layout.leaves, strict=True)
    ]
    action = tuple(Leaf(array.dtype.name, array.shape[2:]) for array in arrays)
    return ActionFormat(layout_of(layout.tree, action), form), arrays
