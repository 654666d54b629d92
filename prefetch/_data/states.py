"""A state that a user gives a session: it is checked, copied, and cut up for the requests."""

from typing import Any

import msgspec
import numpy as np

from prefetch._data import tree as trees
from prefetch._data.decode import ResultFormat, present
from prefetch._data.encode import Encoder
from prefetch._data.errors import InputError
from prefetch._data.layout import Array, Leaf, layout_of
from prefetch._data.messages import Info
from prefetch._data.rows import Rows


def skeleton(tree: trees.Tree) -> object:
    """Tuples, lists and named tuples are alike, since models turn one into another."""
    if not tree.children:
        return tree.kind == "leaf"
    return tree.keys if tree.kind in ("dict", "dataclass") else (), *map(skeleton, tree.children)


def _most_rows(state: Any, axis: int) -> int:
    """Returns how many rows a batched state has at most, without reading it."""
    try:
        values = trees.flatten(state, sample=True)[1]
    except trees.UnsupportedValue:  # Encoding it will say why.
        return 1
    shapes = [getattr(value, "shape", ()) for value in values]
    return max([1, *(size for shape in shapes for size in (*shape[:1], *shape[axis : axis + 1]))])


class GivenState:
    """A copy of a state that a session starts from, which `cut` prepares for its requests.

    `axis` is where the model wants the rows in each leaf of the state.
    """

    def __init__(self, state: Any, batched: bool, axis: int, info: Info) -> None:
        limit = info.largest_message
        if batched and limit:  # A served engine's limit is on each batch's worth of the state.
            limit *= -(-_most_rows(state, axis) // info.max_batch)
        encoder = Encoder(msgspec.structs.replace(info, pad=None, largest_message=limit))
        try:
            rows, given_as = encoder.encode(state, batched=False)
        except InputError as error:
            raise InputError(str(error).replace("sample", "state", 1)) from None
        if texts := rows.layout.texts:
            name = trees.spell("state", list(trees.paths(rows.layout.tree))[texts[0]])
            raise InputError(f"{name} is text, but a state holds only numbers")
        self.result_format = ResultFormat(batched=batched, tensors=given_as.tensors)
        self.given_axis = 0  # where the user has put the rows
        self._rows, self._axis, self._ambiguous = rows, axis, False
        # Encoding has added a leading axis of one row, which a batched state does not need.
        self._arrays = [array[0, ...] if batched else array for array in rows.arrays()]
        for path, array in zip(trees.paths(rows.layout.tree), self._arrays, strict=True):
            if array.ndim <= axis:
                axes = array.ndim if batched else array.ndim - 1
                asked = f"batched=True and axis={axis}" if batched else f"axis={axis}"
                name = trees.spell("state", path)
                raise InputError(f"{name} has {axes} axes, too few for {asked}")

    def value(self, tensors: bool) -> Any:
        """Returns a copy of the state as it was given."""
        return present(self._rows.layout, self._rows.arrays(), ResultFormat(tensors=tensors))

    def check_replacement(self, saved: "GivenState", count: int | None, info: Info) -> None:
        """Raises unless a session that began with this state can go on from `saved`.

        `count` is the session's number of rows, if a step has shown it.
        """
        own, other = self._rows.layout, saved._rows.layout
        axes = [[len(leaf.shape) for leaf in layout.leaves] for layout in (own, other)]
        if skeleton(own.tree) != skeleton(other.tree) or axes[0] != axes[1]:
            raise InputError(
                f"the state is {other}, but needs the structure and the number of axes of the "
                f"session's initial state, {own}"
            )
        if count:
            saved._find_rows(count, like=self)
        pair = self._as_one_row([self, saved], 0, info.max_batch).layout
        if len(pair.leaves) > trees.MAX_LEAVES or 0 < info.largest_layout < len(pair.code):
            raise InputError("the state has too many leaves to be set; start a session from it")

    def cut(self, count: int, longest: int, saved: "GivenState | None") -> tuple[bytes, list[Rows]]:
        """Cuts the state of `count` rows into runs of at most `longest` rows.

        Returns a digest of the state's layout, and the state of each run. A run travels as a single
        row, whose leaves have the shapes that the model sees. With `saved`, it is a pair of both.

        The digest leaves out the sizes, which may change with each step. So the engine checks the
        model once for all of them, and sessions that began at different lengths can share a batch.
        """
        self._find_rows(count)
        layout = self._rows.layout
        leaves = [Leaf(leaf.dtype, (0,) * len(leaf.shape)) for leaf in layout.leaves]
        digest = layout_of(layout.tree, tuple(leaves)).digest
        if saved:
            saved._find_rows(count, like=self)
            # In a shared batch, a wider dtype would spread to the other sessions' states, and ints
            # would become floats.
            pairs = zip(saved._rows.layout.storage, layout.storage, strict=True)
            if not all(new.kind == old.kind and np.can_cast(new, old) for new, old in pairs):
                digest += " ".join(leaf.dtype for leaf in saved._rows.layout.leaves).encode()
        states, starts = [self, saved] if saved else [self], range(0, count, longest)
        return digest, [self._as_one_row(states, n, n + longest) for n in starts]

    def _as_one_row(self, states: list["GivenState"], start: int, stop: int) -> Rows:
        arrays, leaves, tree = [], [], self._rows.layout.tree
        for state in states:
            for leaf, array in zip(state._rows.layout.leaves, state._arrays, strict=True):
                run = np.moveaxis(array, state.given_axis, 0)[start:stop]
                arrays.append(np.moveaxis(run, 0, self._axis))
                leaves.append(Leaf(leaf.dtype, arrays[-1].shape))
        tree = trees.Tree("tuple", (tree, tree)) if len(states) > 1 else tree
        return Rows.copied(layout_of(tree, tuple(leaves)), arrays, count=1, pool=None)

    def _find_rows(self, count: int, like: "GivenState | None" = None) -> None:
        """Finds the state's axis of `count` rows: the first, or else the one the model wants.

        A state that has grown may fit both by chance. It is then taken to be arranged `like` the
        initial state, as `Session.state` returns it.
        """
        arrays, axis = self._arrays, self._axis
        fits = [n for n in (0, axis) if count and all(x.shape[n] == count for x in arrays)]
        if not fits:
            raise InputError(
                f"the session has {count} rows, but the state is {self._rows.layout}; with "
                "batched=True, each of its leaves starts with an axis of the rows"
            )
        if like and not like._ambiguous and like.given_axis in fits:
            fits = [like.given_axis]
        self._ambiguous = count > 1 and len(set(fits)) > 1
        self.refuse_if_ambiguous(arrays)
        self.given_axis = fits[0]

    def refuse_if_ambiguous(self, arrays: list[Array]) -> None:
        """Raises `ValueError` if either of two axes could hold the rows, and it matters which.

        For a state of zeros, it does not matter.
        """
        axis = self._axis
        fits_both = self._ambiguous and all(len(x) == x.shape[axis] for x in arrays)
        if fits_both and any((x != x.swapaxes(0, axis)).any() for x in arrays):
            raise ValueError(
                f"axes 0 and {axis} of the state both have {len(arrays[0])} rows, so either could "
                "be the batch's. To say which, give the state with its rows first and axis=0, and "
                f"let forward= pass the model state.movedim(0, {axis}).contiguous() and return "
                f"new_state.movedim({axis}, 0)."
            )
