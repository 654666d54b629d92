"""Passes on a scratch copy, and whether two of their answers are the same."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import numpy as np
import torch

from prefetch._data import tree as trees
from prefetch._data.errors import Fault, Refused
from prefetch._data.rows import Rows, cast_rows, pack_ragged
from prefetch._data.tree import Path, Tree
from prefetch._torch import outputs
from prefetch._torch.findings import Setup
from prefetch._torch.forward import Forward
from prefetch._torch.generators import GeneratorWatch
from prefetch._torch.scratch import Scratch
from prefetch._torch.states import States
from prefetch._torch.watch import Watch

Values = dict[Path, torch.Tensor]

_CHOICE, _STATE = "<choice>", "<state>"
_READS_THE_LEARNER = Fault(
    "RuntimeError",
    "the pass reads the learner's own tensors, which the engine can't keep still or update. Reach "
    "the module through `self`, or through the first argument of forward=; or pass copy=False.",
)
# As a share of a leaf's largest value, and at the least. The first pair is for passes of one size,
# which use the same kernels.
_FULL_PRECISION = (1e-4, 1e-6), (2e-4, 1e-5)
_TF32 = (1e-4, 1e-6), (5e-3, 1e-5)  # in which a GPU's convolutions run by default
_HALF_PRECISION = (2e-2, 1e-2), (6e-2, 3e-2)
_NOISE = 4  # times the spread among equal passes, within which a difference shows nothing
_REPEATS = 8  # of a difference, so that even the toss of a coin is seldom taken for one


class Answer(msgspec.Struct):
    tree: Tree
    leaves: Values  # with what the pass chose among, and a session's new state
    rows: int
    ragged: bool
    is_rough: bool  # computed in half precision
    remembers: bool  # computed from an earlier pass's input too, if only to multiply that by zero

    def keep_choices(self, wanted: frozenset[Path]) -> None:
        unwanted = {x for x in self.leaves if x[:1] == (_CHOICE,)} - wanted
        self.leaves = {path: x for path, x in self.leaves.items() if path not in unwanted}

    def choices_by_row(self) -> frozenset[Path]:
        """Those whose first axis has as many places as there were rows, perhaps by chance."""
        found = {path for path, x in self.leaves.items() if x.shape[:1] == (self.rows,)}
        return frozenset(path for path in found if path[:1] == (_CHOICE,))

    def outputs(self) -> Values:
        return {path: self.leaves[path] for path in trees.paths(self.tree)}

    def row(self, place: int) -> Values:
        if self.ragged:
            return {path[1:]: x for path, x in self.leaves.items() if path[0] == place}
        return {path: x[place] for path, x in self.leaves.items() if x.shape[:1] == (self.rows,)}


def leaves_of(answer: Answer | Exception) -> Values:
    return answer.leaves if isinstance(answer, Answer) else {}


def row_of(answer: Answer | Exception, place: int) -> Values:
    return answer.row(place) if isinstance(answer, Answer) else {}


class Trials:
    def __init__(self, forward: Forward, lock: AbstractContextManager[None], ragged: bool) -> None:
        self._forward, self._lock, self._ragged = forward, lock, ragged
        self.model_for = forward.model_for
        self._usual_precision = _FULL_PRECISION if forward.model.device.type == "cpu" else _TF32

    def run(self, setup: Setup, *batches: Rows) -> list[Answer | Exception]:
        """One after another on a new copy. If the first fails, all get its error."""
        answers: list[Answer | Exception] = []
        with self._scratch([(setup, batches[0])]) as (scratch, watch):
            for rows in batches:
                failed = answers and isinstance(answers[0], Exception)
                answers.append(answers[0] if failed else self._answer(setup, scratch, watch, rows))
        return answers

    @contextlib.contextmanager
    def _scratch(self, calls: list[tuple[Setup, Rows]]) -> Iterator[tuple[Scratch, Watch]]:
        """Its root has what to call for each target."""
        targets = [rows.layout.target for _, rows in calls]
        foreign = self._forward.model_for(targets[0]).foreign_memory()
        with self._lock:
            scratch = Scratch({x: self._forward.call_for(x) for x in targets}, foreign)
            watch = Watch(scratch.shared, foreign)
            with watch if all(setup.watched for setup, _ in calls) else contextlib.nullcontext():
                yield scratch, watch
        if watch.reads_foreign_memory or scratch.views_foreign_memory:
            raise Refused(_READS_THE_LEARNER)

    def _answer(
        self, setup: Setup, scratch: Scratch, watch: Watch, rows: Rows
    ) -> Answer | Exception:
        forward, rows = self._forward, cast_rows(rows, setup.casts)
        target = rows.layout.target
        axis = target.axis if target else 0
        states = setup.step and States([setup.step], axis, forward.model.device, alike=True)
        try:
            watch.begin_a_pass(inputs := forward.inputs_from(rows))
            output = forward.output(rows.layout, inputs, rows.count, states, scratch.root[target])
            output, state = output if states else (output, [])
            choices = watch.choices.copy()
            if self._ragged:
                pack_ragged(output, len(output) if rows.layout.whole else rows.count)
            tree, found = outputs.leaves_of(output, least=not self._ragged)
            remembers = watch.from_earlier_inputs.overlaps(found)
            leaves = dict(zip(trees.paths(tree), found, strict=True))
            if rows.count == 1:
                leaves |= {path: leaves[path][None] for path in setup.squeezed & leaves.keys()}
            leaves |= {(_STATE, n): x.movedim(axis, 0) for n, x in enumerate(state)}
            leaves |= {(_CHOICE, n): x for n, x in enumerate(choices)}
            leaves = {path: x.detach().to("cpu", copy=True) for path, x in leaves.items()}
        except Exception as error:
            return error.with_traceback(None)  # which would keep the pass's memory
        answer = Answer(
            tree, leaves, rows.count, self._ragged, watch.uses_half_precision, remembers
        )
        if setup.choices is not None:
            answer.keep_choices(setup.choices)
        return answer

    def draws(self, setup: Setup, rows: Rows) -> bool:
        """From any generator: torch's, the model's own, or one of the program's."""
        with self._scratch([(setup, rows)]) as (scratch, watch), GeneratorWatch() as generators:
            self._answer(setup, scratch, watch, rows)
        return bool(watch.draws) or scratch.has_drawn() or generators.have_moved()

    def is_restless(self, setup: Setup, rows: Rows) -> bool:
        """Whether a pass keeps something of its input, or each one changes a tensor or a number.

        No answer need show that. A table that the first pass derives from the weights is neither.
        """
        after, watch = self._after(1, setup, rows)
        keeps_its_input = not after.memory.isdisjoint(watch.from_the_input.memory())
        return bool(watch.written) or keeps_its_input or self.changes_each_time(setup, rows, after)

    def changes_each_time(self, setup: Setup, rows: Rows, after_one: Scratch | None = None) -> bool:
        """Whether a second pass of the same rows changes a tensor or a number, such as a count."""
        first = (after_one or self._after(1, setup, rows)[0]).values
        second = self._after(2, setup, rows)[0].values
        return len(first) != len(second) or not all(map(_is_equal, first, second))

    def _after(self, passes: int, setup: Setup, rows: Rows) -> tuple[Scratch, Watch]:
        """A copy of the model as so many passes leave it."""
        with self._scratch([(setup, rows)]) as (scratch, watch):
            for _ in range(passes):
                self._answer(setup, scratch, watch, rows)
        with self._lock:
            return Scratch(scratch.root), watch

    def reads_what_is_left(self, first: tuple[Setup, Rows], second: tuple[Setup, Rows]) -> bool:
        """Whether the second call reads a tensor that the first has computed from its input."""
        with self._scratch([first, second]) as (scratch, watch):
            for setup, rows in first, second:
                self._answer(setup, scratch, watch, rows)
        return watch.reads_earlier_inputs

    def are_alike(self, one: Values, other: Values, rough: bool) -> bool:
        share, least = (_HALF_PRECISION if rough else self._usual_precision)[0]
        return not any(_gap(one, other, x, share, least) for x in _comparable(one, other, False))

    def are_equal(self, one: Values, other: Values) -> bool:
        return not any(_gap(one, other, path, 0, 0) for path in _comparable(one, other, False))

    def differ(
        self,
        pair: tuple[Values, Values],
        again: Callable[[], tuple[Values, Values]],
        rough: bool,
        same_size: bool,
        exactly: bool = False,
    ) -> bool | None:
        """Whether two answers differ by more than rounding. `None` says that it is only noise.

        `again` gives another such pair, and is called only if they differ.
        """
        share, least = (_HALF_PRECISION if rough else self._usual_precision)[not same_size]
        if exactly:
            share = least = 0
        ones, others = [pair[0]], [pair[1]]
        suspects = {
            x
            for x in _comparable(*pair, rough and not same_size)
            if _gap(*pair, x, share, least) > 0
        }
        if not suspects:
            return False
        for _ in range(_REPEATS):
            one, other = again()
            ones.append(one)
            others.append(other)
            for path in suspects.copy():
                spread = max(_gap(x[0], y, path, 0, 0) for x in (ones, others) for y in x)
                if (
                    min(_gap(x, y, path, share, least) for x in ones for y in others)
                    <= _NOISE * spread
                ):
                    suspects.remove(path)
            if not suspects:
                return None
        return True


def _comparable(one: Values, other: Values, may_flip: bool) -> set[Path]:
    """What was chosen among counts only where both have the like.

    With `may_flip`, rounding may have tipped a choice, so only the first one's odds count.
    """
    paths = one.keys() | other.keys()
    choices = {x for x in paths if x[:1] == (_CHOICE,)}
    alike = {x for x in choices & one.keys() & other.keys() if one[x].shape == other[x].shape}
    answers = paths - choices
    if not (may_flip and alike):
        return answers | alike
    exact = {x for x in answers & one.keys() & other.keys() if not one[x].is_floating_point()}
    return answers - {x for x in exact if one[x].shape == other[x].shape} | {min(alike)}


def _gap(ones: Values, others: Values, path: Path, share: float, least: float) -> float:
    """The largest difference in one leaf, less what rounding explains."""
    one, other = ones.get(path), others.get(path)
    if one is None or other is None or one.shape != other.shape:
        return 0 if one is other else math.inf
    if not (one.is_floating_point() or one.is_complex()):
        share = least = 0
    wide = torch.complex128 if one.is_complex() else torch.float64
    one, other = one.to(wide), other.to(wide)
    if not (unequal := (one != other) & ~(one.isnan() & other.isnan())).any():
        return 0
    largest = float(one.abs().nan_to_num(0, 0, 0).max())
    gap = float((one - other).abs()[unequal].nan_to_num(math.inf, math.inf).max())
    return max(0, gap - share * largest - least)


def _is_equal(one: Any, other: Any) -> bool:
    if torch.is_tensor(one) and torch.is_tensor(other):
        return _gap({(): one.cpu()}, {(): other.cpu()}, (), 0, 0) == 0
    return type(one) is type(other) and np.array_equal(one, other)
