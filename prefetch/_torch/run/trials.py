"""The tools of the checks: trial passes on a scratch copy, comparing them, and what has been found.

A kind of call is all the calls with one structure, dtypes and target. Each has its own `Findings`.
"""

import contextlib
import math
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import numpy as np
import torch

from prefetch._data import padding, tensors
from prefetch._data import tree as trees
from prefetch._data.errors import Fault, Refused
from prefetch._data.layout import Casts, Layout, Target, casts_to, clear_if_full
from prefetch._data.padding import Cuts, Lengths
from prefetch._data.rows import Rows, cast_rows, pack_ragged
from prefetch._data.rules import FREE, Rules
from prefetch._data.tree import Path, Tree
from prefetch._torch.model.scratch import Scratch
from prefetch._torch.model.watch import GeneratorWatch, Watch
from prefetch._torch.run.forward import Forward, OutputLeaf, output_leaves
from prefetch._torch.states import States, dtypes_of_state

_MOST_INCONCLUSIVE_PAIRS = 6
_MOST_KINDS_OF_A_METHOD = 8
_STATE_TRIALS = 2  # since a cache of length 1 may still hide that its axes are mixed up
Values = dict[Path, torch.Tensor]

_CHOICE, _STATE = "<choice>", "<state>"
_READS_THE_LEARNER = Fault(
    "RuntimeError",
    "the pass reads the learner's own tensors, which the engine can't keep still or update. Reach "
    "the module through `self`, or through the first argument of forward=; or pass copy=False.",
)
# What rounding may explain: a share of a leaf's largest value, plus an absolute amount. The first
# pair is for passes of one size, which use the same kernels, and the second for passes of two
# sizes.
_FULL_PRECISION = (1e-4, 1e-6), (2e-4, 1e-5)
_TF32 = (1e-4, 1e-6), (5e-3, 1e-5)  # in which a GPU's convolutions run by default
_HALF_PRECISION = (2e-2, 1e-2), (6e-2, 3e-2)
_NOISE = 4  # times the spread among equal passes, within which a difference shows nothing
_REPEATS = 8  # of a difference, so that even the toss of a coin is seldom taken for one


class Setup(msgspec.Struct):
    """How rows of one kind reach the model."""

    casts: Casts = ()
    squeezed: frozenset[Path] = frozenset()  # the output's leaves that drop a lone row's axis
    watched: bool = True  # unless the model fails under a dispatch mode
    step: Any = None  # of the session whose rows are being tried
    choices: frozenset[Path] | None = None  # the choices made for each row, once that is known
    # With these, each row has its own session's state. Otherwise all have that of `step`'s first.
    steps: list[Any] | None = None

    def dtypes_of(self, layout: Layout) -> list[str]:
        """The dtypes of the leaves and then of the session's state, in the order of `casts`."""
        state = dtypes_of_state(self.step) if self.step else []
        return [leaf.dtype for leaf in layout.leaves] + state


class PaddingTrials(msgspec.Struct):
    """What comparing rows with and without filler has shown, for one range of lengths."""

    filler: int = 0  # the most filler that has been tried
    rows: set[bytes] = msgspec.field(default_factory=set)  # the digests of the rows that were tried
    cuts: Cuts | None = None  # what to cut from the output; `None` leaves that to `unpad`


class Findings(Setup):
    """What one replica has found out about one kind of call."""

    target: Target = Target()
    rules: Rules = FREE
    accepted: bool = False  # the model has been seen to take such rows with these casts
    examined: bool = False  # the checks of the first row have run
    pair_tried: bool = False  # two copies of that row have been tried in one batch
    min_rows: int = 1  # the smallest batch that the model takes
    # A row that waits to be tried beside a different one. It is `None` once that is decided.
    reference_row: Rows | None = None
    state_shapes: object = None  # of the session's state that came with that row
    state_trials_left: int = _STATE_TRIALS  # of two rows with states of their own
    # The hashes of the pairs that decided nothing: their two rows got the same answer, or a
    # neighbour changed only its last bits.
    inconclusive_pairs: set[int] = msgspec.field(default_factory=set)
    pairs_left: int = _MOST_INCONCLUSIVE_PAIRS  # to try, before the rows count as independent
    may_hide_mixing: bool = False  # later weights might show a dependence that these do not
    # Its first rows as they ran, and the next few that had other texts, by the digest of those.
    # They are tried with other methods' rows.
    samples: dict[bytes, Rows] = msgspec.field(default_factory=dict)
    split_error: str = ""  # why the output can't be cut into rows, if it can't
    # The constant arguments with which a pass has been watched for random draws.
    watched_constants: set[object] = msgspec.field(default_factory=set)
    # The lengths at which the model fails, unless they are padded.
    refused_lengths: set[Lengths] = msgspec.field(default_factory=set)
    # By the range of lengths, and by which leaves have filler, and as much as which others. For a
    # leaf of text, which the model may pad for itself, by its index.
    paddings: dict[object, PaddingTrials] = msgspec.field(default_factory=dict)
    fixed_sizes: frozenset[int] = frozenset()  # of the output's axes that filler has left alone

    def least_lengths(self, own: Lengths) -> Lengths:
        """The shortest lengths at which the model takes a row of these."""
        return padding.usual(own) if own in self.refused_lengths else own

    @contextlib.contextmanager
    def trying(self, step: Any) -> Iterator[None]:
        """Trials use this session's step meanwhile. Keeping it longer would keep its state."""
        before, self.step = self.step, step
        try:
            yield
        finally:
            self.step = before


class FindingsTable:
    """One replica's findings for each kind of call, and whether its model keeps state."""

    def __init__(self, dtype: str | None, warn: Callable[[str], None]) -> None:
        self._dtype, self._warn = dtype, warn
        self._kinds: dict[bytes, Findings] = {}
        self._updates = 0
        self.stateful = False
        self.cleared: dict[Layout, Findings] = {}  # the layouts that need no more checks or rules

    def of(self, layout: Layout, step: Any = None) -> Findings:
        if (found := self._kinds.get(layout.kind)) is None:
            clear_if_full(self._kinds)
            found = self._kinds[layout.kind] = Findings(target=layout.target or Target())
            if self._dtype == "bfloat16":  # callers have made every cast that NumPy can make
                found.casts = casts_to(Setup(step=step).dtypes_of(layout), "bfloat16")
        return found

    def of_other_methods(self, own: Target) -> list[Findings]:
        """The latest few of each method on the same weights, so that none crowds another out."""
        by_method: dict[str, list[Findings]] = {}
        for found in self._kinds.values():
            target = found.target
            if found.samples and target.weights == own.weights and target.method != own.method:
                by_method.setdefault(target.method, []).append(found)
        return [x for kinds in by_method.values() for x in kinds[-_MOST_KINDS_OF_A_METHOD:]]

    def forget_frozen_weights(self, but: Container[bytes]) -> None:
        """Findings hold samples, which would otherwise pile up with every frozen handle."""

        def is_wanted(found: Findings) -> bool:
            return not found.target.weights or found.target.weights in but

        self._kinds = {kind: found for kind, found in self._kinds.items() if is_wanted(found)}
        self.cleared = {layout: found for layout, found in self.cleared.items() if is_wanted(found)}

    def restrict(self, found: Findings, layout: Layout, why: str, **rules: bool) -> None:
        """Adds these rules for a kind of call, and warns. `why` goes on from "the model"."""
        found.rules = msgspec.structs.replace(found.rules, **rules)
        self.stateful |= found.rules.stateful
        self.cleared.clear()
        method = layout.target.method if layout.target else ""
        subject = f"the method {method!r}" if method else "the model"
        self._warn(f"prefetch: {subject} {why}")

    def note_update(self, restructured: bool) -> None:
        """Forgets what an update may have made untrue.

        A new epsilon may make a model draw. After a new flag or layer (`restructured`), it may do
        anything.
        """
        self._updates += 1
        # What is still in doubt is checked again after updates 1, 2, 4, 8 and so on.
        is_due = self._updates.bit_count() == 1
        for found in self._kinds.values():
            found.watched_constants.clear()
            # Untrained weights are small, so the effect of filler may have passed for rounding.
            if restructured or is_due:
                found.paddings = {}
            if restructured or (is_due and (found.may_hide_mixing or found.inconclusive_pairs)):
                found.examined, found.may_hide_mixing, found.choices = False, False, None
                found.inconclusive_pairs = set()
                found.state_trials_left = _STATE_TRIALS
                found.pairs_left = _MOST_INCONCLUSIVE_PAIRS if restructured else 1
        self.cleared.clear()


class Answer(msgspec.Struct):
    """What one trial pass has given, copied to the CPU."""

    tree: Tree
    leaves: Values  # with what the pass chose among, and a session's new state
    rows: int
    ragged: bool
    half_precision: bool  # some operator has used it, so rounding errors are larger
    uses_earlier_input: bool  # an earlier pass's, if only to multiply it by zero

    def keep_choices(self, wanted: frozenset[Path]) -> None:
        unwanted = {x for x in self.leaves if x[:1] == (_CHOICE,)} - wanted
        self.leaves = {path: x for path, x in self.leaves.items() if path not in unwanted}

    def choices_by_row(self) -> frozenset[Path]:
        """The choices whose first axis is as long as the batch, perhaps only by chance."""
        found = {path for path, x in self.leaves.items() if x.shape[:1] == (self.rows,)}
        return frozenset(path for path in found if path[:1] == (_CHOICE,))

    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of each leaf of a session's new state, without the rows' axis."""
        return tuple(x.shape[1:] for path, x in self.leaves.items() if path[:1] == (_STATE,))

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
    """Runs rows on scratch copies, and tells a real difference from rounding and noise."""

    def __init__(self, forward: Forward, lock: AbstractContextManager[None], ragged: bool) -> None:
        self._forward, self._lock, self._ragged = forward, lock, ragged
        self.model_for = forward.model_for
        self._usual_precision = _FULL_PRECISION if forward.model.device.type == "cpu" else _TF32

    def run(self, setup: Setup, *batches: Rows) -> list[Answer | Exception]:
        """Runs the batches in order on one new copy. If the first fails, all get its error."""
        answers: list[Answer | Exception] = []
        with self._scratch([(setup, batches[0])]) as (scratch, watch):
            for rows in batches:
                failed = answers and isinstance(answers[0], Exception)
                answers.append(answers[0] if failed else self._answer(setup, scratch, watch, rows))
        return answers

    @contextlib.contextmanager
    def _scratch(self, calls: list[tuple[Setup, Rows]]) -> Iterator[tuple[Scratch, Watch]]:
        """Yields a watched copy, whose root has what to call for each of the calls' targets."""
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
        steps, device = setup.steps or [setup.step], forward.model.device
        states = setup.step and States(steps, axis, device, alike=not setup.steps)
        try:
            watch.begin_a_pass(inputs := forward.inputs_from(rows))
            output = forward.output(rows.layout, inputs, rows.count, states, scratch.root[target])
            output, state = output if states else (output, [])
            choices = watch.choices.copy()
            if self._ragged:
                pack_ragged(output, len(output) if rows.layout.whole else rows.count)
                if len(output) <= trees.MAX_LEAVES:
                    # As a list, elements that are numbers or strings would be taken for one leaf.
                    output = dict(enumerate(output))
            tree, own = output_leaves(output, least=not self._ragged)
            found = list(map(_comparable_tensor, own))
            uses_earlier_input = watch.from_earlier_inputs.overlaps(found)
            leaves = dict(zip(trees.paths(tree), found, strict=True))
            if rows.count == 1:
                leaves |= {path: leaves[path][None] for path in setup.squeezed & leaves.keys()}
            leaves |= {(_STATE, n): x.movedim(axis, 0) for n, x in enumerate(state)}
            leaves |= {(_CHOICE, n): x for n, x in enumerate(choices)}
            leaves = {path: x.detach().to("cpu", copy=True) for path, x in leaves.items()}
        except Exception as error:
            return error.with_traceback(None)  # which would keep the pass's memory
        answer = Answer(
            tree, leaves, rows.count, self._ragged, watch.uses_half_precision, uses_earlier_input
        )
        if setup.choices is not None:
            answer.keep_choices(setup.choices)
        return answer

    def draws(self, setup: Setup, rows: Rows) -> set[str]:
        """The types of device on which a pass draws, from torch's generators or from any other."""
        with self._scratch([(setup, rows)]) as (scratch, watch), GeneratorWatch() as generators:
            self._answer(setup, scratch, watch, rows)
        bypasses_torch = scratch.has_drawn() or generators.have_moved()
        return watch.draws_on | {"cpu"} if bypasses_torch else watch.draws_on

    def changes_itself(self, setup: Setup, rows: Rows) -> bool:
        """Whether a pass keeps something of its input, or each one changes a tensor or a number.

        No answer need show that. A table that the first pass derives from the weights is neither.
        """
        after, watch = self._copy_after(1, setup, rows)
        keeps_its_input = not after.memory.isdisjoint(watch.from_the_input.memory())
        return bool(watch.written) or keeps_its_input or self.changes_each_time(setup, rows, after)

    def changes_each_time(self, setup: Setup, rows: Rows, after_one: Scratch | None = None) -> bool:
        """Whether a second pass of the same rows changes a tensor or a number, such as a count."""
        first = (after_one or self._copy_after(1, setup, rows)[0]).values
        second = self._copy_after(2, setup, rows)[0].values
        return len(first) != len(second) or not all(map(_is_equal, first, second))

    def _copy_after(self, passes: int, setup: Setup, rows: Rows) -> tuple[Scratch, Watch]:
        """A copy of the model as so many passes leave it."""
        with self._scratch([(setup, rows)]) as (scratch, watch):
            for _ in range(passes):
                self._answer(setup, scratch, watch, rows)
        with self._lock:
            return Scratch(scratch.root), watch

    def reads_what_is_left(self, first: tuple[Setup, Rows], second: tuple[Setup, Rows]) -> bool:
        """Whether the second call reads something that the first has made of its input."""

        def after(*earlier: tuple[Setup, Rows]) -> tuple[Values, Watch]:
            with self._scratch([first, second]) as (scratch, watch):
                watch.follows_text = True
                for setup, rows in earlier:
                    self._answer(setup, scratch, watch, rows)
                watch.follows_text = False
                return leaves_of(self._answer(second[0], scratch, watch, second[1])), watch

        def again() -> tuple[Values, Values]:
            return after(first)[0], after()[0]

        answer, watch = after(first)
        if watch.reads_earlier_inputs or not first[1].layout.texts:
            return watch.reads_earlier_inputs
        # No operator sees a string that the model keeps, so only the answer can show it.
        pair = answer, after()[0]
        return bool(self.differ(pair, again, watch.uses_half_precision, same_size=True))

    def are_alike(self, one: Values, other: Values, half_precision: bool) -> bool:
        share, least = (_HALF_PRECISION if half_precision else self._usual_precision)[0]
        return not any(_gap(one, other, x, share, least) for x in _comparable(one, other, False))

    def are_equal(self, one: Values, other: Values) -> bool:
        return not any(_gap(one, other, path, 0, 0) for path in _comparable(one, other, False))

    def differ(
        self,
        pair: tuple[Values, Values],
        again: Callable[[], tuple[Values, Values]],
        half_precision: bool,
        same_size: bool,
        exactly: bool = False,
    ) -> bool | None:
        """Whether two answers differ by more than rounding. `None` says that it is only noise.

        A difference is real if it keeps coming, and is much larger than that between repeats of one
        pass.

        Args:
            pair: The two answers.
            again: Gives another such pair. It is called only if they differ.
            half_precision: Whether the passes have used it.
            same_size: Whether both passes have used the same kernels.
            exactly: Whether even rounding counts as a difference.
        """
        share, least = (_HALF_PRECISION if half_precision else self._usual_precision)[not same_size]
        if exactly:
            share = least = 0
        ones, others = [pair[0]], [pair[1]]
        suspects = {
            x
            for x in _comparable(*pair, half_precision and not same_size)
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
                closest = min(_gap(x, y, path, share, least) for x in ones for y in others)
                if closest <= _NOISE * spread:
                    suspects.remove(path)
            if not suspects:
                return None
        return True


def _comparable_tensor(leaf: OutputLeaf) -> torch.Tensor:
    """Two texts are either equal or not, so a hash can stand for each."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    return torch.tensor(list(map(hash, leaf.flat)), dtype=torch.int64).view(leaf.shape)


def _comparable(one: Values, other: Values, may_flip: bool) -> set[Path]:
    """The paths to compare. What was chosen among counts only if both have it, in one shape.

    With `may_flip`, rounding may have tipped a choice such as an argmax. Then integer leaves are
    left out, and of the choices only the first one's odds count.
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
        return tensors.are_equal(one.cpu(), other.cpu())
    return type(one) is type(other) and np.array_equal(one, other)
