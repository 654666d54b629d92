"""For `unpad=True`: marks the output leaves whose size equals the padded length only by chance.

What follows the length shows at a second one. Where none has come yet, a row with filler is run
with one place of that less. That is still a valid sample, which an invented one might not be.
"""

from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from prefetch._data import padding
from prefetch._data import tree as trees
from prefetch._data.layout import Layout, Leaf, layout_of
from prefetch._data.rows import Rows
from prefetch._data.tree import Tree

_MAX_KNOWN = 1024
_UNSURE = (
    "prefetch: unpad=True cuts the outputs {}, which have the padded length. The model failed at "
    "another length, so that may be chance. Name the outputs to cut, as in unpad=['tokens']."
)


class _Seen(msgspec.Struct):
    length: int  # the first
    sizes: list[int | None]  # of each leaf's first axis, at that length
    fixed: list[bool] | None = None  # whether each had that size at a second length too
    probed: bool = False


class Lengths:
    def __init__(self, pad: padding.Pad, left: bool, warn: Callable[[str], None]) -> None:
        self._pad, self._left, self._warn = pad, left, warn
        self._seen: dict[tuple[Tree, Tree], _Seen] = {}  # by the sample's and the output's

    def marked(
        self, output: Layout, parts: list[Rows], probe: Callable[[Rows], Layout | Exception]
    ) -> Layout:
        """`probe` runs the model on some rows."""
        if not (fills := padding.fills_by_leaf(self._pad, asked := parts[0].layout.tree)):
            return output
        length = parts[0].layout.leaves[next(iter(fills))].shape[0]
        seen, long = self._note(asked, output, length), [n == length for n in _sizes(output)]
        unknown = any(long) and not (seen.fixed or seen.probed)
        if unknown and (rows := _shortened(parts, fills, self._left)):
            seen.probed = True
            if isinstance(shorter := probe(rows), Layout):
                self._note(asked, shorter, length - 1)
            if not seen.fixed:
                paths = zip(trees.paths(output.tree), long, strict=True)
                self._warn(_UNSURE.format([trees.dotted(path) for path, cut in paths if cut]))
        by_chance = [is_long and fixed for is_long, fixed in zip(long, seen.fixed or ())]  # noqa: B905
        if not any(by_chance):
            return output
        return layout_of(_with_marks(output.tree, iter(by_chance)), output.leaves)

    def _note(self, asked: Tree, output: Layout, length: int) -> _Seen:
        if (seen := self._seen.get((asked, output.tree))) is None:
            if len(self._seen) >= _MAX_KNOWN:
                self._seen.clear()
            seen = self._seen[asked, output.tree] = _Seen(length, _sizes(output))
        elif seen.fixed is None and length != seen.length:
            seen.fixed = [now == then for now, then in zip(_sizes(output), seen.sizes, strict=True)]
        return seen


def _sizes(layout: Layout) -> list[int | None]:
    return [leaf.shape[0] if leaf.shape else None for leaf in layout.leaves]


def _shortened(parts: list[Rows], fills: dict[int, float], left: bool) -> Rows | None:
    end, rest = (0, slice(1, None)) if left else (-1, slice(-1))
    for part in parts:
        arrays = part.arrays()
        for row in range(part.count):
            if all(_is_filler(arrays[index][row, end], fill) for index, fill in fills.items()):
                cut = [a[row, rest] if n in fills else a[row, ...] for n, a in enumerate(arrays)]
                pairs = zip(part.layout.leaves, cut, strict=True)
                leaves = tuple(Leaf(leaf.dtype, array.shape) for leaf, array in pairs)
                return Rows.copied(
                    layout_of(part.layout.tree, leaves, part.layout.target), cut, 1, None
                )
    return None


def _is_filler(values: np.ndarray, fill: float) -> bool:
    return np.array_equal(values, np.full_like(values, fill), equal_nan=True)


def _with_marks(tree: Tree, marks: Iterator[bool]) -> Tree:
    if tree.kind == "leaf":
        return padding.WHOLE if next(marks) else tree
    children = tuple([_with_marks(child, marks) for child in tree.children])
    return msgspec.structs.replace(tree, children=children)
