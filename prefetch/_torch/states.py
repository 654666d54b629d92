"""The states of one batch's sessions: gathered for the pass, and dealt out again after it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from prefetch._data import tree as trees
from prefetch._data.layout import Casts
from prefetch._data.tree import UnsupportedValue
from prefetch._torch import tensors

if TYPE_CHECKING:
    from prefetch._core.holdings import SessionStep

_split_copy: Any = torch.split_with_sizes_copy  # whose stub says that it returns nothing
_REARRANGE = "forward= can rearrange what the model returns."


class States:
    def __init__(
        self, steps: "list[SessionStep]", axis: int, device: torch.device, alike: bool = False
    ) -> None:
        """With `alike`, every row of a pass gets the first row's state."""
        self._steps, self._axis, self._device, self._alike = steps, axis, device, alike
        self._layout = steps[0].given.layout
        self._counts = [step.count for step in steps]

    def gathered(self, size: int, casts: Casts) -> Any:
        """For a pass of `size` rows, in memory that the model may change."""
        if self._alike:
            columns = [torch.cat([x] * size, self._axis) for x in self._columns(1)]
        else:
            columns = self._columns(size)
        return self._layout.build(tensors.cast(columns, casts))

    def rows_first(self, size: int) -> Any:
        return self._layout.build([x.movedim(self._axis, 0) for x in self._columns(size)])

    def _columns(self, size: int) -> list[torch.Tensor]:
        axis, spare, joined = self._axis, size - sum(self._counts), []
        for column in zip(*map(self._before, self._steps), strict=True):
            if spare > 0:
                column += (column[-1].narrow(axis, -1, 1),) * spare
            whole = column[0].clone() if len(column) == 1 else torch.cat(column, axis)
            joined.append(whole.narrow(axis, 0, size).contiguous() if spare < 0 else whole)
        return joined

    def _before(self, step: "SessionStep") -> list[torch.Tensor]:
        if step.before is step.initial or (step.reset and 0 not in step.reset):
            return self._initial(step)
        before = self._here(step.before.tensors)
        if not step.reset:
            return before
        mask = torch.from_numpy(np.frombuffer(step.reset, np.uint8) != 0)
        mask = mask.to(self._device, non_blocking=True)
        return [
            torch.where(mask.view(-1, *[1] * (x.ndim - self._axis - 1)), first, x)
            for first, x in zip(self._initial(step), before, strict=True)
        ]

    def _initial(self, step: "SessionStep") -> list[torch.Tensor]:
        if step.initial.tensors is None:
            pairs = zip(step.given.arrays(), step.given.layout.leaves, strict=True)
            made = [tensors.wrap(array[0].copy(), leaf.dtype) for array, leaf in pairs]
            step.initial.tensors = [x.to(self._device) for x in made]
        return self._here(step.initial.tensors)

    def _here(self, state: list[torch.Tensor]) -> list[torch.Tensor]:
        """Another replica may have taken the last step."""
        return state if state[0].device == self._device else [x.to(self._device) for x in state]

    def split(self, output: Any, size: int) -> tuple[Any, list[torch.Tensor]]:
        """What the model has returned, as `y` and the new state's leaves. Or `ValueError`."""
        if not isinstance(output, (tuple, list)) or len(output) != 2:
            length = f" of {len(output)}" if isinstance(output, (tuple, list)) else ""
            kind = type(output).__name__ + length
            raise ValueError(
                f"in a session, the model must return (y, state); got a {kind}. {_REARRANGE}"
            )
        y, state = output
        given, axis = self._layout, self._axis
        if type(state) is torch.Tensor:
            tree, found = trees.LEAF, [state]
        elif type(state) is tuple and set(map(type, state)) == {torch.Tensor}:
            tree, found = trees.Tree("tuple", (trees.LEAF,) * len(state)), list(state)
        else:
            try:
                tree, found = trees.flatten(state, sample=True)
            except UnsupportedValue as problem:
                raise ValueError(problem.describe("the new state")) from None
            found = list(map(self._as_a_tensor, found))
        shapes = [getattr(leaf, "shape", None) if torch.is_tensor(leaf) else leaf for leaf in found]
        wanted = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for x in given.leaves]
        rearranged = tree != given.tree and _skeleton(tree) != _skeleton(given.tree)
        if rearranged and torch.is_tensor(state):
            raise ValueError(
                f"the new state must be like the old, but it is one tensor. {_REARRANGE}"
            )
        if rearranged or not all(map(torch.is_tensor, found)) or shapes != wanted:
            got = [tuple(x.shape) if torch.is_tensor(x) else type(x).__name__ for x in found]
            names = f" named {[trees.dotted(x) for x in trees.paths(tree)]}" * rearranged
            raise ValueError(f"the new state must be like the old, but it has leaves {got}{names}")
        return y, found

    def _as_a_tensor(self, leaf: Any) -> Any:
        """Stable-baselines3's `predict` returns its state as arrays."""
        return torch.from_numpy(leaf).to(self._device) if type(leaf) is np.ndarray else leaf

    def keep(self, found: list[torch.Tensor], size: int) -> None:
        """Each session gets memory of its own: a view would keep the whole batch's alive."""
        axis, rows = self._axis, sum(self._counts)
        own = [x.narrow(axis, 0, rows) for x in found] if rows < size else found
        if len(self._steps) == 1:
            self._steps[0].after.tensors = [x.clone() for x in own]
            return
        columns = [_split_copy(x, self._counts, axis) for x in own]
        for step, state in zip(self._steps, zip(*columns, strict=True), strict=True):
            step.after.tensors = state

    def may_be_confused(self, size: int) -> bool:
        """Whether the model could take another axis for the rows."""
        axis, leaves = self._axis, self._layout.leaves
        return size > 1 and any(size in x.shape[:axis] + x.shape[axis + 1 :] for x in leaves)

    def advice(self) -> str:
        axis, leaves = self._axis, self._layout.leaves
        shapes = [
            ", ".join(map(str, [*x.shape[:axis], "rows", *x.shape[axis + 1 :]])) for x in leaves
        ]
        return (
            f"The session's state reaches the model as ({'), ('.join(shapes)}), in the last "
            "positional argument. Check the initial state's shapes, and axis=, which is 1 for "
            "nn.LSTM and nn.GRU."
        )


def _skeleton(tree: trees.Tree) -> object:
    """Tuples, lists and named tuples are alike, since models turn one into another."""
    if not tree.children:
        return tree.kind == "leaf"
    return tree.keys if tree.kind in ("dict", "dataclass") else (), *map(_skeleton, tree.children)
