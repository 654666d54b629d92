"""For `unpad=True`: marks the output leaves whose size equals the padded length only by chance.

What follows the length shows at another one. A much shorter one is needed to call a leaf fixed,
since models round lengths up and cut them off. Where none has come yet, a row is run at one.
"""

from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from prefetch._data import padding
from prefetch._data import tree as trees
from prefetch._data.layout import Layout, Leaf, layout_of
from prefetch._data.memo import make_room
from prefetch._data.rows import Rows
from prefetch._data.tree import Tree

_UNSURE = (
    "prefetch: unpad=True cuts the outputs {}, which have the padded length. The model did not run "
    "at a shorter one, so that may be chance. Name the outputs to cut, as in unpad=['tokens']."
)


Sizes = list[int | None]  # of each leaf's first axis


class Lengths:
    def __init__(
        self, pad: padding.Pad, left: bool, on_host: bool, warn: Callable[[str], None]
    ) -> None:
        self._pad, self._left, self._on_host, self._warn = pad, left, on_host, warn
        self._seen: dict[object, dict[int, Sizes | None]] = {}  # by length; `None` where it failed

    def marked(
        self, output: Layout, parts: list[Rows], probe: Callable[[Rows], Layout | Exception]
    ) -> Layout:
        """`probe` runs the model on some rows."""
        asked, row = parts[0].layout, next((part for part in parts if part.count), None)
        if not (row and (fills := padding.fills_by_leaf(self._pad, asked.tree))):
            return output
        length, sizes = asked.leaves[next(iter(fills))].shape[0], _sizes(output)
        others = tuple([leaf for n, leaf in enumerate(asked.leaves) if n not in fills])
        make_room(self._seen)
        seen = self._seen.setdefault((asked.tree, others, output.tree), {})
        seen[length] = sizes
        for other in self._lengths_to_try(length, others):
            if other not in seen and any(_unchanged(seen, length)):
                found = probe(_resized(row, fills, other, self._left))
                seen[other] = None
                if isinstance(found, Layout) and found.tree == output.tree:
                    seen[other] = _sizes(found)
        if not any(by_chance := _unchanged(seen, length)):
            return output
        if any(known and 2 * other <= length for other, known in seen.items()):
            return layout_of(_with_marks(output.tree, iter(by_chance)), output.leaves)
        paths = zip(trees.paths(output.tree), by_chance, strict=True)
        self._warn(_UNSURE.format([trees.dotted(path) for path, cut in paths if cut]))
        return output

    def _lengths_to_try(self, length: int, others: tuple[Leaf, ...]) -> list[int]:
        """On a GPU an index out of range is fatal: a position, or a length among the leaves."""
        if self._on_host:
            return [length // 2, 2 * length]
        return [] if any("int" in leaf.dtype for leaf in others) else [length // 2]


def _sizes(layout: Layout) -> Sizes:
    return [leaf.shape[0] if leaf.shape else None for leaf in layout.leaves]


def _unchanged(seen: dict[int, Sizes | None], length: int) -> list[bool]:
    """For each leaf, whether it has had this size at every length."""
    return [set(sizes) == {length} for sizes in zip(*filter(None, seen.values()), strict=True)]


def _resized(rows: Rows, fills: dict[int, float], length: int, left: bool) -> Rows:
    """Its first row, cut or filled on the padded side."""
    arrays = [array[0, ...] for array in rows.arrays()]
    for index, fill in fills.items():
        old, filler = arrays[index], np.full_like(arrays[index], fill)
        arrays[index] = np.r_[filler, old][-length:] if left else np.r_[old, filler][:length]
    layout = rows.layout
    leaves = tuple(
        Leaf(x.dtype, array.shape) for x, array in zip(layout.leaves, arrays, strict=True)
    )
    return Rows.copied(layout_of(layout.tree, leaves, layout.target), arrays, 1, None)


def _with_marks(tree: Tree, marks: Iterator[bool]) -> Tree:
    if tree.kind == "leaf":
        return padding.WHOLE if next(marks) else tree
    children = tuple([_with_marks(child, marks) for child in tree.children])
    return msgspec.structs.replace(tree, children=children)
