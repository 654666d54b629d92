"""Sessions' states on a replica's device: how they enter a pass, and how they leave it."""

import itertools
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

from prefetch._data import tensors
from prefetch._data import tree as trees
from prefetch._data.layout import FLOATS, Layout
from prefetch._data.rows import Rows
from prefetch._data.states import skeleton
from prefetch._data.tree import UnsupportedValue

# The shape and dtype of each leaf of a state as the model gets it, but without the rows' axis.
Form = tuple[tuple[tuple[int, ...], torch.dtype], ...]
_split_copy: Any = torch.split_with_sizes_copy  # whose stub says that it returns nothing
_REARRANGE = "forward= can rearrange what the model returns."


class SessionStep(Protocol):
    """One step of a session, as the scheduler has planned it.

    `initial`, `before` and `after` are boxes for a state. This module reads what the caller has
    `given`, if it has, and reads and fills `tensors` and `shapes`.
    """

    count: int  # the session's number of rows
    initial: Any
    before: Any
    after: Any
    reset: bytes  # for each row, whether it starts from `initial` and not `before`; or nothing


def dtypes_of_state(step: SessionStep) -> list[str]:
    """The dtypes by which to choose the casts of a session's state.

    A state that the caller has set may have other floats than the initial one, and one cast must
    suit both. Such a leaf counts as float64, since every cast is tried on that.
    """
    given = step.initial.given
    pairs = zip(given.layout.leaves, (step.before.given or given).layout.leaves, strict=True)
    return ["float64" if x.dtype != y.dtype and y.dtype in FLOATS else x.dtype for x, y in pairs]


class States:
    """The states of one batch's sessions: gathered for the pass, and dealt out again after it.

    Each session has tensors of its own, and not rows of a table or views of a batch. So a closed
    session frees its memory, and an idle one keeps no other's alive. The states have the same
    shapes, but a pass may change those, as it does a decoder's cache.
    """

    def __init__(
        self, steps: list[SessionStep], axis: int, device: torch.device, alike: bool = False
    ) -> None:
        """With `alike`, every row of a pass gets the first row's state."""
        self.steps, self.axis, self.device, self._alike = steps, axis, device, alike
        self._layout: Layout = steps[0].initial.given.layout
        self._counts = [step.count for step in steps]
        # Of the leaves before and after the pass, without the rows' axis.
        self.shapes: tuple[tuple[int, ...], ...] = steps[0].before.shapes
        self.new_shapes: tuple[tuple[int, ...], ...] = ()
        self.dtypes: list[torch.dtype] = []  # of the leaves, once they have been gathered

    @property
    def form(self) -> Form:
        return tuple(zip(self.shapes, self.dtypes, strict=True))

    def keeps_its_form(self) -> bool:
        """After a pass: whether the new state has the shapes and dtypes of the old."""
        dtypes = [x.dtype for x in self.steps[0].after.tensors]
        return self.new_shapes == self.shapes and dtypes == self.dtypes

    def gathered(self, size: int, layout: Layout) -> Any:
        """The batched state for a pass of `size` rows, in memory that the model may change."""
        return self._layout.build(self.leaves(size, layout))

    def leaves(self, size: int, layout: Layout) -> list[torch.Tensor]:
        """`layout` is that of the samples. Its casts go on with those of the state."""
        if self._alike:
            columns = [torch.cat([x] * size, self.axis) for x in self._columns(1)]
        else:
            columns = self._columns(size)
        if layout.casts:
            columns = tensors.cast(columns, layout.casts[len(layout.leaves) :])
        self.dtypes = [x.dtype for x in columns]
        return columns

    def rows_first(self, size: int) -> Any:
        """The state as a caller reads it, with the rows on its first axis."""
        return self._layout.build([x.movedim(self.axis, 0) for x in self._columns(size)])

    def _columns(self, size: int) -> list[torch.Tensor]:
        axis, spare, joined = self.axis, size - sum(self._counts), []
        for column in zip(*map(self._state_before, self.steps), strict=True):
            if spare > 0:
                column += (column[-1].narrow(axis, -1, 1),) * spare
            whole = column[0].clone() if len(column) == 1 else torch.cat(column, axis)
            joined.append(whole.narrow(axis, 0, size).contiguous() if spare < 0 else whole)
        return joined

    def _state_before(self, step: SessionStep) -> list[torch.Tensor]:
        before = self._tensors_of(step.before)
        if not step.reset:
            return before
        mask = torch.from_numpy(np.frombuffer(step.reset, np.uint8) != 0)
        mask = mask.to(self.device, non_blocking=True)
        return [
            torch.where(mask.view(-1, *[1] * (x.ndim - self.axis - 1)), first, x)
            for first, x in zip(self._tensors_of(step.initial), before, strict=True)
        ]

    def _tensors_of(self, state: Any) -> list[torch.Tensor]:
        """Moves a state here, since a replica on another device may have taken the last step."""
        if state.tensors is None:
            pairs = zip(state.given.arrays(), state.given.layout.leaves, strict=True)
            made = [tensors.wrap(array[0].copy(), leaf.dtype) for array, leaf in pairs]
            state.tensors = [x.to(self.device) for x in made]
        own: list[torch.Tensor] = state.tensors
        return own if own[0].device == self.device else [x.to(self.device) for x in own]

    def split(self, output: Any, size: int) -> tuple[Any, list[torch.Tensor]]:
        """Splits what the model has returned into `y` and the new state's leaves.

        Raises `ValueError` unless the new state has the structure and the axes of the old one.
        """
        if not isinstance(output, (tuple, list)) or len(output) != 2:
            length = f" of {len(output)}" if isinstance(output, (tuple, list)) else ""
            kind = type(output).__name__ + length
            raise ValueError(
                f"in a session, the model must return (y, state); got a {kind}. {_REARRANGE}"
            )
        y, state = output
        given, axis = self._layout, self.axis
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
        rearranged = tree != given.tree and skeleton(tree) != skeleton(given.tree)
        if rearranged and torch.is_tensor(state):
            raise ValueError(
                f"the new state must be like the old, but it is one tensor. {_REARRANGE}"
            )
        if rearranged or not all(map(torch.is_tensor, found)):
            got = [tuple(x.shape) if torch.is_tensor(x) else type(x).__name__ for x in found]
            names = f" named {[trees.dotted(x) for x in trees.paths(tree)]}" if rearranged else ""
            raise ValueError(f"the new state must be like the old, but it has leaves {got}{names}")
        self.new_shapes = ()
        for new, old in zip(found, given.leaves):  # noqa: B905 (a keyword is slow)
            shape = [*new.shape]
            if len(shape) != len(old.shape) or shape.pop(axis) != size:
                raise ValueError(
                    f"the new state must be like the old, with as many axes and its {size} rows at "
                    f"axis {axis}, but it has leaves {[tuple(x.shape) for x in found]}"
                )
            self.new_shapes += (tuple(shape),)
        return y, found

    def _as_a_tensor(self, leaf: Any) -> Any:
        """Stable-baselines3's `predict` returns its state as arrays."""
        return torch.from_numpy(leaf).to(self.device) if type(leaf) is np.ndarray else leaf

    def keep(self, found: list[torch.Tensor], size: int) -> None:
        """Stores copies of the new states, since a view would keep the whole batch alive."""
        axis, rows, shapes = self.axis, sum(self._counts), self.new_shapes
        own = [x.narrow(axis, 0, rows) for x in found] if rows < size else found
        if len(self.steps) == 1:
            after = self.steps[0].after
            after.tensors, after.shapes = [x.clone() for x in own], shapes
            return
        columns = [_split_copy(x, self._counts, axis) for x in own]
        for step, state in zip(self.steps, zip(*columns, strict=True), strict=True):
            step.after.tensors, step.after.shapes = state, shapes

    def may_be_confused(self, size: int) -> bool:
        """Whether the model could take another axis for the rows, in the old state or the new."""
        return size in itertools.chain(*self.shapes, *self.new_shapes)

    def advice(self) -> str:
        axis = self.axis
        shapes = [", ".join(map(str, [*x[:axis], "rows", *x[axis:]])) for x in self.shapes]
        return (
            f"The session's state reaches the model as ({'), ('.join(shapes)}), in the last "
            "positional argument. Check the initial state's shapes, and axis=, which is 1 for "
            "nn.LSTM and nn.GRU."
        )


class RowState:
    """A copy of one row's state on the host, with which passes can run that are no session's."""

    def __init__(self, states: States, layout: Layout) -> None:
        """Takes the first row of the batch's states, cast as for samples of that layout."""
        self._axis, self._device = states.axis, states.device
        # Passes need only the structure of the initial state, whose memory is its session's.
        self._initial = SimpleNamespace(given=Rows(states.steps[0].initial.given.layout, 0, ()))
        first = States(states.steps[:1], states.axis, states.device)
        self.form = states.form
        pairs = zip(first.leaves(first.steps[0].count, layout), self.form, strict=True)
        self._leaves = [x.cpu().narrow(self._axis, 0, 1).to(dtype) for x, (_, dtype) in pairs]

    def repeated(self, size: int) -> States:
        """The states of a batch in which every row has this one."""
        joined = (torch.cat([x] * size, self._axis).contiguous() for x in self._leaves)
        leaves = [x.to(self._device) for x in joined]
        return States([self._step(leaves, size)], self._axis, self._device)

    def static(self, size: int, larger: "StaticStates | None") -> "StaticStates":
        """Memory for a graph of this size. It is the start of a `larger` one's, if there is one."""
        if larger:
            old, new = ([self._start_of(x, size) for x in own] for own in (larger.old, larger.new))
        else:
            old = self.repeated(size).steps[0].before.tensors
            new = list(map(torch.empty_like, old))
        step = self._step(old, size)
        step.after.tensors = new
        made = StaticStates([step], self._axis, self._device)
        made.dtypes = [x.dtype for x in old]
        return made

    def _start_of(self, tensor: torch.Tensor, size: int) -> torch.Tensor:
        like = tensor.narrow(self._axis, 0, size)
        return tensor.view(-1)[: like.numel()].view(like.shape)

    def _step(self, leaves: list[torch.Tensor], size: int) -> Any:
        shapes = tuple(shape for shape, _ in self.form)
        before = SimpleNamespace(tensors=leaves, shapes=shapes, given=None)
        after = SimpleNamespace(tensors=None, shapes=shapes, given=None)
        return SimpleNamespace(
            count=size, initial=self._initial, before=before, after=after, reset=b""
        )


class StaticStates(States):
    """The states as a CUDA graph has them: it reads the old and writes the new at fixed places."""

    @property
    def old(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = self.steps[0].before.tensors
        return found

    @property
    def new(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = self.steps[0].after.tensors
        return found

    def load(self, leaves: list[torch.Tensor]) -> None:
        for target, leaf in zip(self.old, leaves, strict=True):
            target.copy_(leaf)

    def leaves(self, size: int, layout: Layout) -> list[torch.Tensor]:
        # They are new tensors on the same memory, since a model may reshape its input in place.
        return [x.detach() for x in self.old]

    def keep(self, found: list[torch.Tensor], size: int) -> None:
        for target, leaf in zip(self.new, found, strict=True):
            if leaf.shape != target.shape or leaf.dtype != target.dtype or not leaf.is_cuda:
                raise ValueError("the new state differs from the old in shape, dtype or device")
            target.copy_(leaf)
