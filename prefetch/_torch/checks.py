"""Finds out, once for each kind of call, whether its rows may share batches and results.

Every check compares passes of one or two real rows on a scratch copy. An invented row could hold
an index that is out of range, and on CUDA that ends the process. A check is a sample, not a proof;
one that errs on the side of caution costs only speed.

The first row of a kind shows whether the model keeps state, and whether its output has a batch
axis. That rows don't depend on each other shows only when a second, different one has come.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from prefetch._data import tree as trees
from prefetch._data.errors import Fault, Refused
from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.messages import Request
from prefetch._data.options import Options
from prefetch._data.padding import Padder
from prefetch._data.rows import Rows, are_copies
from prefetch._data.rules import ALONE, FREE, IN_ORDER, SINGLE_ROWS, Replan, Rules
from prefetch._torch import memory, outputs
from prefetch._torch.adapting import Adapter
from prefetch._torch.findings import Findings, Knowledge
from prefetch._torch.outputs import RAGGED_FIX, STATE_FIX, MisalignedError
from prefetch._torch.trials import Answer, Trials, Values, leaves_of, row_of

_ALONE = "so each call runs alone, uncached and without CUDA graphs"
_KEEPS_STATE = (
    "keeps state inside itself, so every call runs alone, uncached and in order. To share batches, "
    "have it take and return its state, in a session."
)
_MIXES = (
    f"gives a row another answer beside other rows, {_ALONE}. Look for a layer that lacks "
    "batch_first=True or is in training mode, a mean or maximum over the whole batch, or dynamic "
    "quantisation. If the difference doesn't matter to you, pass check=False."
)
_NO_BATCH_AXIS = f"has an output without the batch as its first axis, {_ALONE}: "
_NEEDS_WHOLE_CALLS = (
    f"fails on one or two of a call's rows, {_ALONE}. To share batches, make rows that belong "
    "together one sample, with an axis of their own behind the batch's.\nOn those it raised "
)
_UNEVEN = (
    f"is given leaves that differ in their number of rows, {_ALONE}. To share batches, bind what "
    f"is the same for all rows in forward=. {STATE_FIX}"
)
_FAILS_ON_BATCHES = (
    "fails on every batch but works on single rows, so each row runs alone. Make it treat a batch "
    "row by row, or pass max_batch=1.\nOn a batch it raised "
)
_FAILS_WHEN_COPIED = (
    f"can't be checked, since a copy of it fails where it does not, {_ALONE}. If its rows are "
    "independent, and it neither samples nor keeps state, pass check=False."
)
_DRAWS = (
    "draws random numbers, so its results are not cached. To cache them, return the distribution's "
    "parameters, and draw in the caller."
)
_STATE_IN_MANY_PROCESSES = Fault(
    "RuntimeError", "the model keeps state, which replicas can't share; pass replicas=1"
)


class Piece(Protocol):
    """Part of a batch, as the scheduler has planned it."""

    rows: Rows
    keys: list[bytes] | None
    alone: bool
    session_step: Any
    request: Request | None


class Checks:
    def __init__(
        self, known: Knowledge, trials: Trials, adapter: Adapter, padder: Padder, options: Options
    ) -> None:
        self._known, self._trials, self._adapter = known, trials, adapter
        self._padder, self._options = padder, options
        self._runs_in_order = False  # the scheduler has been told to

    def clear(self, batch: Sequence[Piece]) -> Findings:
        """Runs the checks that this batch is the first to need. Raises `Replan` if it can't run."""
        first, known = next(piece for piece in batch if piece.rows.count), self._known
        found = known.of(first.rows.layout, first.session_step)
        if self._options.check:
            with found.trying(first.session_step):
                self._check(found, batch, first)
        rules = IN_ORDER if known.stateful else found.rules
        if rules.stateful and self._options.processes > 1:
            raise Refused(_STATE_IN_MANY_PROCESSES)
        if _breaks(batch, rules) or rules.stateful != self._runs_in_order:
            self._runs_in_order = rules.stateful
            raise Replan(rules)
        if rules is FREE and (found.examined or not self._options.check):
            clear_if_full(known.cleared, 256)
            known.cleared[first.rows.layout] = found
        return found

    def is_overdue(self, witness: Rows, batch: Sequence[Piece], parts: list[Rows]) -> bool:
        """For a kind that has had only one row so far: whether this batch must wait for a check."""
        if not self._needs_company(batch):
            return False
        # Only these can be parts of a call whose other rows have gone elsewhere.
        may_be_cut = self._options.processes > 1 or batch[0].session_step
        return bool(may_be_cut) or not are_copies(parts, witness)

    def _needs_company(self, batch: Sequence[Piece]) -> bool:
        """Whether the batch rests on rows being independent. A lone call of one row does not."""
        piece, request = batch[0], batch[0].request
        if len(batch) > 1 or piece.keys or request is None or self._options.cuda_graphs:
            return True
        return request.rows.count > 1 or request.ahead or request.first is not None

    def examine_an_example(self, found: Findings, row: Rows) -> bool:
        """Whether the model took it."""
        if not (found.examined or self._examine(found, row, row, must_pair=False)):
            return False
        if found.witness is not None and found.paired and found.rules.shares_batches:
            self._compare_with_another(found, row, [])
        self._watch_for_draws(found, row)
        return True

    def ran_unexamined(self, found: Findings, layout: Layout) -> None:
        """The model itself has taken a call that its scratch copies failed on."""
        found.examined, found.fitted, found.witness = True, True, None
        self._known.restrict(found, layout, _FAILS_WHEN_COPIED, alone=True)

    def _check(self, found: Findings, batch: Sequence[Piece], first: Piece) -> None:
        row = first.rows.slice(0, 1)
        must_pair = not found.paired and found.rules.shares_batches and any(map(_has_rows, batch))
        if not found.examined or must_pair:
            is_whole = len(batch) == 1 and (first.alone or _is_a_whole_call(first))
            if not self._examine(found, row, first.rows if is_whole else None, must_pair):
                if first.keys or not is_whole:  # so that each call gets its own error
                    raise Replan(ALONE, lasting=False)
                return
        if not (self._known.stateful or found.rules.shares_batches):
            self._follow_a_lone_kind(found, row.singles()[0])
        if first.alone or self._known.stateful or not found.rules.shares_batches:
            return
        if found.witness is not None and found.paired and self._needs_company(batch):
            # The calls' other rows too, so that none is begun that will have to begin again.
            requests = [piece.request for piece in batch if piece.request]
            others = [x.rows for x in requests] + [x.first for x in requests if x.first]
            self._compare_with_another(found, row, others or [piece.rows for piece in batch])
        self._watch_for_draws(found, row)

    def _watch_for_draws(self, found: Findings, row: Rows) -> None:
        constants = row.layout.constants
        if self._options.cache and found.rules.shares_results and constants not in found.drawless:
            rows = self._adapter.padded_if_needed(found, row.repeated(found.fewest_rows))
            if self._trials.draws(found, rows):
                self._known.restrict(found, row.layout, _DRAWS, uncached=True)
            clear_if_full(found.drawless)
            found.drawless.add(constants)

    def _keeps_state(
        self, found: Findings, first: Answer, last: Answer | Exception, *batches: Rows
    ) -> bool:
        """The two answers are for the first of the batches: before the others, and after them."""

        def again() -> tuple[Values, Values]:
            answers = self._trials.run(found, *batches, batches[0])
            return leaves_of(answers[0]), leaves_of(answers[-1])

        pair, layout = (first.leaves, leaves_of(last)), batches[0].layout
        trials = self._trials
        compare = functools.partial(trials.differ, pair, again, first.is_rough, same_size=True)
        differ = (isinstance(last, Answer) and last.remembers) or compare()
        if differ is False and not trials.are_equal(*pair):
            # A schedule that is slow moves only the last bits from one pass to the next.
            differ = trials.changes_each_time(found, batches[0]) and bool(compare(exactly=True))
        if differ:
            self._known.restrict(found, layout, _KEEPS_STATE, alone=True, stateful=True)
        elif differ is None and self._options.cache and found.rules.shares_results:
            self._known.restrict(found, layout, _DRAWS, uncached=True)
        return bool(differ)

    def _differ(
        self,
        found: Findings,
        batches: tuple[Rows, Rows],
        answers: tuple[Answer, Answer],
        places: tuple[int, int],
    ) -> bool:
        """Whether a row has got another answer at its place in one batch than in the other."""

        def again() -> tuple[Values, Values]:
            one, other = self._trials.run(found, *batches)
            return row_of(one, places[0]), row_of(other, places[1])

        pair = answers[0].row(places[0]), answers[1].row(places[1])
        same_kernels = batches[0].count == batches[1].count and places[0] == places[1]
        if differ := self._trials.differ(pair, again, answers[0].is_rough, same_kernels):
            self._known.restrict(found, batches[0].layout, _MIXES, alone=True)
        return bool(differ)

    # ---- The first row

    def _examine(self, found: Findings, row: Rows, call: Rows | None, must_pair: bool) -> bool:
        """Whether the model took the row, or else the whole `call`. If not, nothing is known."""
        layout, options, row = row.layout, self._options, row.singles()[0]
        may_pair = (must_pair or options.max_batch > 1 or options.cache) and not layout.whole
        pair = row.repeated(2) if may_pair else None
        errors: list[Exception] = []
        for rows in filter(None, [pair, row, call if call and call.count > 1 else None]):
            first, second = self._adapter.fit(found, rows, rows)
            if isinstance(first, Answer):
                break
            errors.append(first)
        else:
            return False
        if pair and rows is row and memory.is_exhausted(errors[0]):  # which may pass
            if (call is None or call.count > 1) and not (found.step or found.rules.alone):
                raise Replan(SINGLE_ROWS, lasting=False)
            found.witness = row
            return True
        found.examined, found.paired, found.witness = True, pair is not None, row
        restrict = functools.partial(self._known.restrict, found, layout)
        padded = functools.partial(self._adapter.padded_if_needed, found)
        is_stateless = not self._keeps_state(found, first, second, padded(rows))
        if is_stateless and layout.whole:
            restrict(_UNEVEN, alone=True)
        elif is_stateless and errors and rows.count > 1:
            restrict(_NEEDS_WHOLE_CALLS + repr(errors[-1]), alone=True)
        elif is_stateless and errors and options.max_batch > 1:
            restrict(_FAILS_ON_BATCHES + repr(errors[0]), single_rows=True)
        elif errors:
            found.witness = None  # its calls are cut into single rows anyway
        if rows is pair:
            self._compare_with_itself(found, padded(row), first)
        if options.methods and not (found.step or self._known.stateful):
            self._compare_with_other_methods(found, padded(rows))
        return True

    def _compare_with_itself(self, found: Findings, row: Rows, pair: Answer) -> None:
        """A row twice in one batch, and alone."""
        (single,), twice = self._trials.run(found, row), row.repeated(2)
        found.fewest_rows = 1 if isinstance(single, Answer) else 2
        # A choice between two critics has two places for any number of rows.
        by_row = single.choices_by_row() if isinstance(single, Answer) else frozenset()
        found.choices = by_row & pair.choices_by_row()
        pair.keep_choices(found.choices)
        problem = None if pair.ragged else _batch_axis_problem(found, pair, single)
        if found.rules.alone:
            return
        if problem:
            self._known.restrict(found, row.layout, _NO_BATCH_AXIS + problem, alone=True)
            return
        follows_its_place = self._differ(found, (twice, twice), (pair, pair), (0, 1))
        if isinstance(single, Answer) and not follows_its_place:
            for path in found.squeezed:
                if single.leaves[path].ndim < pair.leaves[path].ndim:
                    single.leaves[path] = single.leaves[path][None]
            self._differ(found, (twice, row), (pair, single), (0, 0))

    def _compare_with_other_methods(self, found: Findings, rows: Rows) -> None:
        """One method may set what another reads, such as a goal."""
        own = found, rows
        for theirs in self._known.samples_of_other_methods(found.target):
            if any(self._trials.reads_what_is_left(*x) for x in [(own, theirs), (theirs, own)]):
                self._known.restrict(found, rows.layout, _KEEPS_STATE, alone=True, stateful=True)
                return
        found.sample = rows

    def _look_for_state(self, found: Findings, one: Rows, other: Rows) -> None:
        first, _, last = self._trials.run(found, one, other, one)
        if isinstance(first, Answer) and isinstance(last, Answer):
            self._keeps_state(found, first, last, one, other)

    # ---- The second row

    def _compare_with_another(self, found: Findings, row: Rows, others: list[Rows]) -> None:
        row, witness = row.singles()[0], found.witness or row
        for other in self._unlike(row, [witness, *others]):
            if found.witness is None or self._known.stateful or not found.rules.shares_batches:
                return
            if _hash_of(row, other) not in found.blind:
                self._compare(found, row, other)
        if found.witness and witness.layout.code != row.layout.code:
            found.witness = row  # a second one of these shapes is now the likelier

    def _compare(self, found: Findings, row: Rows, other: Rows) -> None:
        lengths = tuple(map(max, *[self._adapter.length_for(found, x) for x in (row, other)]))
        one, two = (self._padder.padded([x], lengths) for x in (row, other))
        batches = Rows.joined([one, two]), one.repeated(2), two.repeated(2)
        *answers, last = self._trials.run(found, *batches, batches[0])
        good = [answer for answer in answers if isinstance(answer, Answer)]
        if len(good) < len(answers):
            # State that single rows have left may not fit two.
            self._look_for_state(found, one, two)
            if self._known.stateful:
                return
            is_short = any(isinstance(x, Exception) and memory.is_exhausted(x) for x in answers)
            raise Replan(SINGLE_ROWS if is_short else ALONE, lasting=False)
        witness, found.witness, both = found.witness, None, good[0]
        if self._keeps_state(found, both, last, *batches):
            return
        for place in 0, 1:
            beside_itself, answer = batches[1 + place], good[1 + place]
            if self._differ(found, (batches[0], beside_itself), (both, answer), (place, place)):
                return
        # A branch that starts small shows only in the last bits, and one at zero not at all.
        is_faint = not all(self._trials.are_equal(both.row(n), good[1 + n].row(n)) for n in (0, 1))
        found.is_in_doubt = (
            is_faint or self._trials.model_for(row.layout.target).has_weights_of_zero()
        )
        if is_faint or self._trials.are_alike(both.row(0), both.row(1), both.is_rough):
            found.blind.add(_hash_of(row, other))
            found.pairs_left -= 2 if is_faint else 1  # on a GPU it may only be the order of a sum
            found.witness = witness if found.pairs_left > 0 else None
        else:
            found.blind.clear()

    def _follow_a_lone_kind(self, found: Findings, row: Rows) -> None:
        """Its calls run alone already. But state that copies of one row hide must be known too."""
        if found.witness and (other := next(self._unlike(row, [found.witness]), None)):
            rows = [self._adapter.padded_if_needed(found, x) for x in (row, other)]
            found.witness = None
            self._look_for_state(found, *[x.repeated(found.fewest_rows) for x in rows])

    def _unlike(self, row: Rows, candidates: Iterable[Rows]) -> Iterator[Rows]:
        """The rows that differ from this one, and could share its batch."""
        layout, usual = row.layout, self._padder.usual_layout
        for rows in {id(each): each for each in candidates if each.count}.values():
            if rows.layout.code == layout.code:
                yield from rows.unlike(row)
            elif usual(rows.layout).code == usual(layout).code:
                yield rows.slice(0, 1).singles()[0]


def _batch_axis_problem(found: Findings, pair: Answer, single: Answer | Exception) -> str | None:
    """It also notes the leaves that lose that axis only for a single row."""
    if isinstance(single, Answer) and single.tree != pair.tree:
        lists = set(outputs.lists_of(2, pair.tree)) & set(outputs.lists_of(1, single.tree))
        if not lists:
            return "its structure depends on the number of rows."
        found.complaint = f"{trees.spell('output', min(lists))} grows with the batch. {RAGGED_FIX}"
        return found.complaint
    for path, two in pair.outputs().items():
        one = single.leaves[path].shape if isinstance(single, Answer) else (1, *two.shape[1:])
        if two.shape[:1] != (2,):
            return str(MisalignedError(path, tuple(two.shape), 2, in_a_list=False))
        if one == two.shape[1:] and one[:1] != (1,):
            found.squeezed |= {path}
        elif one[:1] != (1,):
            return str(MisalignedError(path, tuple(one), 1, in_a_list=False))
        elif one[1:] != two.shape[1:]:
            return f"the shape of {trees.spell('output', path)} depends on the number of rows."
    return None


def _hash_of(*rows: Rows) -> int:
    return hash(frozenset(row.leaves for row in rows))


def _is_a_whole_call(piece: Piece) -> bool:
    request = piece.request
    if request is None or request.rows.count != piece.rows.count:
        return False
    return piece.rows.count == 1 or not request.independent


def _has_rows(piece: Piece) -> bool:
    """Whether it is from a call of several rows that belong together."""
    request = piece.request
    return bool(request and not request.independent and (request.rows.count > 1 or request.first))


def _breaks(batch: Sequence[Piece], rules: Rules) -> bool:
    if not rules.shares_batches:
        return not batch[0].alone
    if rules.uncached and any(piece.keys for piece in batch):
        return True
    return rules.unpadded and len({piece.rows.layout.code for piece in batch}) > 1
