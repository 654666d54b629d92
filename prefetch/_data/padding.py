"""`pad`: samples of different lengths are padded to a few common lengths, and so share batches."""

import math

import numpy as np

from prefetch._data import tree as trees
from prefetch._data.layout import STORAGE, Array, round_up
from prefetch._data.messages import Info
from prefetch._data.tree import Tree, Unusable

Pad = float | dict[str, float] | None

WHOLE = Tree("leaf", name="whole")  # an output that has the padded length only by chance
_SHORTEST = 16


def fills_by_leaf(pad: Pad, tree: Tree, all_needed: bool = False) -> dict[int, float]:
    paths = list(trees.paths(tree))
    if isinstance(pad, dict):
        places = _places(tree)
        if all_needed and (missing := pad.keys() - places.keys()):
            own = list(map(trees.dotted, paths))
            raise Unusable(f"lacks {sorted(missing)}, which `pad` names; it has {own}")
        return {places[name]: fill for name, fill in pad.items() if name in places}
    if pad is None or len(paths) > 1:
        raise Unusable(f"has {len(paths)} leaves, so `pad` must name them: pad={{name: fill}}")
    return {0: pad}


def _places(tree: Tree) -> dict[str, int]:
    """By name. The first argument stands where a whole sample does, and the reverse."""
    paths = list(trees.paths(tree))
    places = {trees.dotted(path): index for index, path in enumerate(paths)}
    for index, path in enumerate(paths):
        if tree.kind != "args":
            places.setdefault(trees.dotted((0, *path)), index)
        elif path[0] == 0 and path[1:]:
            places.setdefault(trees.dotted(path[1:]), index)
    return places


def doubt_about(pad: Pad, tree: Tree) -> str | None:
    """With `methods`, a name that a sample lacks may be another method's, or a forgotten mask."""
    missing = sorted(pad.keys() - _places(tree).keys()) if isinstance(pad, dict) else []
    if not missing or not fills_by_leaf(pad, tree):
        return None
    return (
        f"prefetch: this sample is padded, but lacks {missing}, which `pad` names too. If that is "
        "its mask, pass it, or the model takes the filler for data."
    )


def pad(
    info: Info, tree: Tree, dtypes: list[str], arrays: list[Array], axis: int
) -> tuple[int, int] | None:
    """Replace the arrays that `info.pad` names. Returns the lengths that `unpad` will need."""
    paths, fills = list(trees.paths(tree)), fills_by_leaf(info.pad, tree, not info.methods)
    lengths, shapes = set(), [array.shape for array in arrays]
    for index, fill in fills.items():
        array = arrays[index]
        if array.ndim <= axis:
            raise Unusable("has no axis to pad", paths[index])
        if not _fits(fill, array):
            raise Unusable(f"is {array.dtype}, which can't hold the fill {fill}", paths[index])
        own = array.shape[axis]
        padded = max(round_up(own), _SHORTEST)
        lengths.add((own, padded))
        shapes[index] = (*array.shape[:axis], padded, *array.shape[axis + 1 :])
    sizes = zip(shapes, dtypes, strict=True)
    trees.check_size(sum([math.prod(shape) * STORAGE[name].itemsize for shape, name in sizes]))
    for index, fill in fills.items():
        array, arrays[index] = arrays[index], np.full(shapes[index], fill, dtypes[index])
        span = _own_span(info, array.shape[axis], shapes[index][axis])
        arrays[index][(slice(None),) * axis + (span,)] = array
    if not (info.unpad and lengths):
        return None
    if len(lengths) > 1:
        raise Unusable("has padded leaves of different lengths, so `unpad` can't know which to use")
    return lengths.pop()


def _own_span(info: Info, own: int, padded: int) -> slice:
    return slice(padded - own, padded) if info.pads_left else slice(own)


def _fits(fill: float, array: Array) -> bool:
    if array.dtype.kind in "fc":
        return True
    if array.dtype.kind == "b":
        return fill in (0, 1)
    limits = np.iinfo(array.dtype)
    return limits.min <= fill <= limits.max and fill == int(fill)


def unpad(info: Info, tree: Tree, arrays: list[Array], lengths: tuple[int, int]) -> None:
    """Replace the arrays, which have a leading axis of rows, that `info.unpad` names."""
    own, padded = lengths
    places = {trees.dotted(path): index for index, path in enumerate(trees.paths(tree))}
    nodes = [node for node in trees.nodes_of(tree) if node.kind == "leaf"]
    long = [
        name
        for name, index in places.items()
        if arrays[index].shape[1:2] == (padded,) and nodes[index] != WHOLE
    ]
    names = long if isinstance(info.unpad, bool) else info.unpad
    for name in names:
        if info.methods and name not in places:  # it is another method's
            continue
        if name not in long:
            raise Unusable(f"has no leaf {name!r} of the padded length to unpad; it has {long}")
        arrays[places[name]] = arrays[places[name]][:, _own_span(info, own, padded)]
