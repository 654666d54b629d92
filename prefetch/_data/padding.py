"""`pad`: samples of different lengths are padded to a few common lengths, and so share batches."""

import math

import numpy as np

from prefetch._data import tree as trees
from prefetch._data.layout import STORAGE, Array
from prefetch._data.messages import Info
from prefetch._data.tree import Tree, Unusable

_SHORTEST = 16


def round_up(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24...: at most a third of it is filler."""
    power = 1 << max(count - 1, 0).bit_length()
    return power * 3 // 4 if power >= 4 and count <= power * 3 // 4 else power


def pad(
    info: Info, tree: Tree, dtypes: list[str], arrays: list[Array], axis: int
) -> tuple[int, int] | None:
    """Replace the arrays that `info.pad` names. Returns the lengths that `unpad` will need."""
    paths = list(trees.paths(tree))
    if isinstance(info.pad, dict):
        places = {trees.dotted(path): index for index, path in enumerate(paths)}
        if missing := info.pad.keys() - places.keys():
            raise Unusable(f"lacks {sorted(missing)}, which `pad` names; it has {list(places)}")
        fills = {places[name]: fill for name, fill in info.pad.items()}
    elif info.pad is not None and len(arrays) == 1:
        fills = {0: info.pad}
    else:
        raise Unusable(f"has {len(arrays)} leaves, so `pad` must name them: pad={{name: fill}}")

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
        arrays[index][(slice(None),) * axis + (slice(array.shape[axis]),)] = array
    if not info.unpad:
        return None
    if len(lengths) > 1:
        raise Unusable("has padded leaves of different lengths, so `unpad` can't know which to use")
    return lengths.pop()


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
    long = [name for name, index in places.items() if arrays[index].shape[1:2] == (padded,)]
    names = long if isinstance(info.unpad, bool) else info.unpad
    for name in names:
        if name not in long:
            raise Unusable(f"has no leaf {name!r} of the padded length to unpad; it has {long}")
        arrays[places[name]] = arrays[places[name]][:, :own]
