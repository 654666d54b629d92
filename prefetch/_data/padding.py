"""Padding, which lets samples of different lengths share a batch.

A leaf's length is the size of its first axis. The engine pads, since only it knows the batch's
longest sample, and cuts each result back. A caller only checks that its sample can be padded.
"""

import functools
from collections.abc import Sequence

import numpy as np

from prefetch._data import tree as trees
from prefetch._data.layout import STORAGE, TEXT, Layout, Leaf, layout_of, round_up
from prefetch._data.rows import Rows, columns, joined
from prefetch._data.tree import Tree, UnsupportedValue

Pad = float | dict[str, float] | None
Lengths = tuple[int, ...]  # one for each leaf that `pad` applies to
# For each leaf of an output: the axes to cut, each with the padded leaf whose length it has.
Cuts = Sequence[Sequence[tuple[int, int]]]

_SHORTEST = 16


def check(pad: Pad, layout: Layout, all_needed: bool) -> None:
    """Raises `UnsupportedValue` if a sample with this layout can't be padded.

    With `all_needed`, it must have every leaf that `pad` names. That does not hold for an engine
    with methods, since each of them may take other leaves.
    """
    paths = list(trees.paths(layout.tree))
    for index, fill in _fills(pad, layout, all_needed).items():
        dtype, shape = layout.leaves[index]
        if dtype == TEXT:
            raise UnsupportedValue("is text, which needs no `pad`", paths[index])
        if not shape:
            raise UnsupportedValue("has no axis to pad", paths[index])
        if not _fits(fill, dtype):
            raise UnsupportedValue(f"is {dtype}, which can't hold the fill {fill}", paths[index])


def _fills(pad: Pad, layout: Layout, all_needed: bool = False) -> dict[int, float]:
    """Returns the fills by the leaf's index. A call that shares no batch or pass has none."""
    if pad is None or layout.whole or (layout.target and layout.target.reads):
        return {}
    paths = list(trees.paths(layout.tree))
    if isinstance(pad, dict):
        places = _indices_by_name(layout.tree)
        if all_needed and (missing := pad.keys() - places.keys()):
            own = list(map(trees.dotted, paths))
            raise UnsupportedValue(f"lacks {sorted(missing)}, which `pad` names; it has {own}")
        return {places[name]: fill for name, fill in pad.items() if name in places}
    if len(paths) > 1:
        raise UnsupportedValue(
            f"has {len(paths)} leaves, so `pad` must name them: pad={{name: fill}}"
        )
    return {0: pad}


def _indices_by_name(tree: Tree) -> dict[str, int]:
    """To the model, a whole sample is its first argument. So "ids" and "0.ids" name one leaf."""
    paths = list(trees.paths(tree))
    places = {trees.dotted(path): index for index, path in enumerate(paths)}
    for index, path in enumerate(paths):
        if tree.kind != "args":
            places.setdefault(trees.dotted((0, *path)), index)
        elif path[0] == 0 and path[1:]:
            places.setdefault(trees.dotted(path[1:]), index)
    return places


def _fits(fill: float, name: str) -> bool:
    if "int" not in name:
        return name != "bool" or fill in (0, 1)
    limits = np.iinfo(name)
    return limits.min <= fill <= limits.max and fill == int(fill)


def usual(lengths: Lengths) -> Lengths:
    """Rounds each length up to one of a few. Samples that round alike may share a batch."""
    return tuple([max(round_up(length), _SHORTEST) for length in lengths])


class Padder:
    """Pads an engine's batches and cuts their results.

    `lengths(layout)` returns a sample's lengths, and `layout_at(layout, lengths)` its layout once
    it is padded to others. Both are cached.
    """

    def __init__(self, pad: Pad, left: bool) -> None:
        self._pad, self._left = pad, left
        kept = 0 if pad is None else 1024  # without `pad`, keeping layouts would only cost memory
        self._fills = functools.lru_cache(kept)(self._find_fills)
        self.layout_at = functools.lru_cache(4 * kept)(self._layout_at)
        self.lengths = functools.lru_cache(kept)(self._lengths)

    def _find_fills(self, layout: Layout) -> dict[int, float]:
        try:
            check(self._pad, layout, all_needed=False)
        except UnsupportedValue:  # our own clients refuse such a sample, but another may not
            return {}
        return _fills(self._pad, layout)

    def _lengths(self, layout: Layout) -> Lengths:
        return tuple([layout.leaves[index].shape[0] for index in self._fills(layout)])

    def _layout_at(self, layout: Layout, lengths: Lengths) -> Layout:
        leaves = list(layout.leaves)
        for index, length in zip(self._fills(layout), lengths, strict=True):
            leaves[index] = Leaf(leaves[index].dtype, (length, *leaves[index].shape[1:]))
        return layout_of(layout.tree, tuple(leaves), layout.target)

    def usual_layout(self, layout: Layout) -> Layout:
        return self.layout_at(layout, usual(self.lengths(layout)))

    def padded(self, parts: Sequence[Rows], lengths: Lengths) -> Rows:
        """Pads the parts to these lengths, and joins them."""
        layout = self.layout_at(parts[0].layout, lengths)
        if len(parts) == 1 and layout is parts[0].layout:
            return parts[0]
        count, fills = sum([part.count for part in parts]), self._fills(parts[0].layout)
        buffers = []
        for index, (dtype, shape) in enumerate(layout.leaves):
            if index not in fills:
                buffers.append(joined(columns(parts)[index]))
                continue
            fill: float = fills[index]
            if dtype == "bfloat16":  # which travels as its bits
                fill = int(np.float32(fill).view(np.int32)) >> 16
            column, start = np.full((count, *shape), fill, STORAGE[dtype]), 0
            for part in parts:
                own = part.layout.leaves[index].shape
                values = np.ndarray((part.count, *own), column.dtype, part.leaves[index])
                column[start : start + part.count, self.span(own[0], shape[0])] = values
                start += part.count
            buffers.append(column.tobytes())
        return Rows(layout, count, tuple(buffers))

    def span(self, own: int, padded: int) -> slice:
        """Returns where a sample's own values lie along a padded axis."""
        return slice(padded - own, padded) if self._left else slice(own)

    def cut(self, result: Rows, cuts: Cuts, own: Lengths) -> Rows:
        """Cuts the result of a padded sample back to the sample's `own` lengths."""
        arrays = result.arrays()
        for index, axes in enumerate(cuts):
            for axis, source in axes:
                span = self.span(own[source], arrays[index].shape[axis + 1])
                arrays[index] = arrays[index][(slice(None),) * (axis + 1) + (span,)]
        pairs = zip(result.layout.leaves, arrays, strict=True)
        leaves = tuple([Leaf(leaf.dtype, array.shape[1:]) for leaf, array in pairs])
        return Rows.copied(layout_of(result.layout.tree, leaves), arrays, result.count, None)


def cuts_fit(cuts: Cuts, output: Layout, padded: Lengths) -> bool:
    """Whether every axis that `cuts` names has the padded length in this output."""
    return len(cuts) == len(output.leaves) and all(
        leaf.shape[axis : axis + 1] == (padded[source],)
        for leaf, axes in zip(output.leaves, cuts, strict=True)
        for axis, source in axes
    )


def cuts_by_name(
    unpad: bool | tuple[str, ...], output: Layout, padded: Lengths, all_needed: bool
) -> Cuts:
    """Returns the cuts that `unpad` asks for, where no comparison has shown what to cut.

    Raises:
        ValueError: `unpad` names a leaf that lacks the padded length, or with `all_needed` one
            that is missing.
    """
    names = list(map(trees.dotted, trees.paths(output.tree)))
    sizes = [leaf.shape[0] if leaf.shape else None for leaf in output.leaves]
    long = {x: padded.index(size) for x, size in zip(names, sizes, strict=True) if size in padded}
    wanted = tuple(long) if unpad is True else unpad or ()
    for name in wanted:
        if name not in long and (all_needed or name in names):
            raise ValueError(
                f"output has no leaf {name!r} of the padded length to unpad; it has {list(long)}"
            )
    return [[(0, long[name])] if name in wanted else [] for name in names]
