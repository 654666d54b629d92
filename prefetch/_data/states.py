"""A session's initial state, from the user's value to what each request carries."""

from typing import Any

import msgspec
import numpy as np

from prefetch._data import tree as trees
from prefetch._data.errors import InputError
from prefetch._data.layout import Array, Leaf, layout_of
from prefetch._data.messages import Info
from prefetch._data.results import present
from prefetch._data.rows import Rows
from prefetch._data.samples import Encoder, Form


class InitialState:
    def __init__(self, state: Any, batched: bool, axis: int, info: Info) -> None:
        try:
            rows, form = Encoder(msgspec.structs.replace(info, pad=None)).encode(state, False)
        except InputError as error:
            raise InputError(str(error).replace("sample", "state", 1)) from None
        self.form = Form(batched, form.tensors)
        self.given_axis = 0  # where the user has put the rows
        self._rows, self._axis, self._ambiguous = rows, axis, False
        self._arrays = [array[0, ...] if batched else array for array in rows.arrays()]
        for path, array in zip(trees.paths(rows.layout.tree), self._arrays, strict=True):
            if array.ndim <= axis:
                raise InputError(
                    f"{trees.spell('state', path)} has {array.ndim - (not batched)} axes, too few "
                    f"for {'batched=True and ' * batched}axis={axis}"
                )

    def value(self) -> Any:
        return present(self._rows.layout, self._rows.arrays(), Form(False, self.form.tensors))

    def cut(self, count: int, longest: int) -> tuple[bytes, list[Rows]]:
        """The digest of one row's layout, and the state of each run of `longest` rows.

        That is one row, with the shapes that the model sees.
        """
        self.given_axis = self._axis_with(count)
        arrays = [np.moveaxis(array, self.given_axis, 0) for array in self._arrays]
        runs = [[x[n : n + longest] for x in arrays] for n in range(0, count, longest)]
        return self._packed([x[:1] for x in arrays]).layout.digest, list(map(self._packed, runs))

    def _packed(self, arrays: list[Array]) -> Rows:
        moved, layout = [np.moveaxis(x, 0, self._axis) for x in arrays], self._rows.layout
        leaves = [Leaf(leaf.dtype, x.shape) for leaf, x in zip(layout.leaves, moved, strict=True)]
        return Rows.copied(layout_of(layout.tree, tuple(leaves)), moved, 1, None)

    def _axis_with(self, count: int) -> int:
        """The first; but a state that has its rows only where the model wants them is clear too."""
        arrays, axis = self._arrays, self._axis
        fits = [n for n in (0, axis) if count and all(x.shape[n] == count for x in arrays)]
        if not fits:
            raise InputError(
                f"the sample has {count} rows, but the state is {self._rows.layout}; with "
                "batched=True, each of its leaves starts with an axis of the rows"
            )
        self._ambiguous = len(set(fits)) > 1
        self.refuse_if_ambiguous(arrays)
        return fits[0]

    def refuse_if_ambiguous(self, arrays: list[Array]) -> None:
        """Raises `ValueError` for a value of the state in which it matters which axis has the rows.

        A state of zeros is the same either way.
        """
        axis = self._axis
        if self._ambiguous and any((x != x.swapaxes(0, axis)).any() for x in arrays):
            raise ValueError(
                f"axes 0 and {axis} of the state both have {len(arrays[0])} rows, so either could "
                "be the batch's. To say which, give the state with its rows first and axis=0, and "
                f"let forward= pass the model state.movedim(0, {axis}).contiguous() and return "
                f"new_state.movedim({axis}, 0)."
            )
