"""Finds out, once for each kind of call, whether its rows may share batches and results.

Every check compares passes of one or two real rows on a scratch copy. An invented row could hold
an index that is out of range, and on CUDA that ends the process. A check is a sample, not a proof;
one that errs on the side of caution costs only speed.

The first row of a kind shows whether the model keeps state, and whether its output has a batch
axis. That rows don't depend on each other shows only when a second, different one has come.
A model that takes text may pad it, so further texts are tried as they come.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import msgspec
import xxhash

from prefetch._data import tree as trees
from prefetch._data.errors import Fault, Refused
from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.messages import Request
from prefetch._data.options import Options
from prefetch._data.padding import Padder
from prefetch._data.rows import Rows, are_copies, to_msgpack
from prefetch._data.rules import ALONE, FREE, IN_ORDER, SINGLE_ROWS, Replan, Rules
from prefetch._torch.run.adapting import Adapter
from prefetch._torch.run.forward import RAGGED_FIX, STATE_FIX, MisalignedError, lists_of_length
from prefetch._torch.run.trials import (
    Answer,
    Findings,
    FindingsTable,
    PaddingTrials,
    Trials,
    Values,
    leaves_of,
    row_of,
)
from prefetch._torch.tensors import is_out_of_memory

_TEXTS_TRIED = 4  # different ones, or pairs of them, for each question that a text may settle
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
_MIXES_TEXTS = (
    f"gives a text another answer beside other texts, {_ALONE}. If it pads them, use the attention "
    "mask, also for a mean and for the positions, and return nothing that has the padded length; "
    "or pad to a fixed length. If the difference doesn't matter to you, pass check=False."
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


class BatchItem(Protocol):
    """Part of a batch, as the scheduler has planned it."""

    rows: Rows
    keys: list[bytes] | None
    alone: bool
    session_step: Any
    request: Request | None


class Checks:
    """Decides which comparisons a batch needs, runs them, and notes the rules that follow."""

    def __init__(
        self,
        known: FindingsTable,
        trials: Trials,
        adapter: Adapter,
        padder: Padder,
        options: Options,
    ) -> None:
        self._known, self._trials, self._adapter = known, trials, adapter
        self._padder, self._options = padder, options
        self._runs_in_order = False  # the scheduler has been told to

    def clear(self, batch: Sequence[BatchItem]) -> Findings:
        """Runs the checks that this batch is the first to need. Raises `Replan` if it can't run."""
        first, known = next(item for item in batch if item.rows.count), self._known
        found = known.of(first.rows.layout, first.session_step)
        if self._options.check:
            with found.trying(first.session_step):
                self._check(found, batch, first)
        else:
            found.state_trials_left = 0
        rules = IN_ORDER if known.stateful else found.rules
        if rules.stateful and self._options.processes > 1:
            raise Refused(_STATE_IN_MANY_PROCESSES)
        if _breaks(batch, rules) or rules.stateful != self._runs_in_order:
            self._runs_in_order = rules.stateful
            raise Replan(rules)
        is_settled = found.examined and not first.rows.layout.texts  # Any text may need a trial.
        if rules is FREE and (is_settled or not self._options.check):
            clear_if_full(known.cleared, 256)
            known.cleared[first.rows.layout] = found
        return found

    def must_compare(self, found: Findings, batch: Sequence[BatchItem], parts: list[Rows]) -> bool:
        """Whether this batch must wait for a comparison of two rows that its kind lacks."""
        if not self._relies_on_independence(batch):
            return False
        if found.reference_row is None:  # so it is their states that are still to be compared
            return True
        # Only these can be parts of a call whose other rows have gone elsewhere.
        may_be_cut = self._options.processes > 1 or batch[0].session_step
        return bool(may_be_cut) or not are_copies(parts, found.reference_row)

    def _relies_on_independence(self, batch: Sequence[BatchItem]) -> bool:
        """Whether the batch rests on rows being independent. A lone call of one row does not."""
        item, request = batch[0], batch[0].request
        if len(batch) > 1 or item.keys or request is None or self._options.cuda_graphs:
            return True
        return request.rows.count > 1 or request.ahead or request.first is not None

    def examine_an_example(self, found: Findings, row: Rows) -> bool:
        """Runs the checks on a warm-up's row, and returns whether the model took it."""
        if not (found.examined or self._examine(found, row, row, must_pair=False)):
            return False
        if found.reference_row is not None and found.pair_tried and found.rules.shares_batches:
            self._compare_with_another(found, row, [])
        self._watch_for_draws(found, row)
        return True

    def ran_unexamined(self, found: Findings, layout: Layout) -> None:
        """The model itself has taken a call that its scratch copies failed on."""
        found.examined, found.accepted, found.reference_row = True, True, None
        self._known.restrict(found, layout, _FAILS_WHEN_COPIED, alone=True)

    def _check(self, found: Findings, batch: Sequence[BatchItem], first: BatchItem) -> None:
        row, step = first.rows.slice(0, 1), first.session_step
        if step and found.state_shapes != step.before.shapes:
            # A row that came with a state of other sizes may hold an index that is out of range.
            found.state_shapes = step.before.shapes
            found.reference_row = found.reference_row and row.singles()[0]
        must_pair = (
            not found.pair_tried
            and found.rules.shares_batches
            and any(map(_has_linked_rows, batch))
        )
        if not found.examined or must_pair:
            is_whole = len(batch) == 1 and (first.alone or _is_a_whole_call(first))
            if not self._examine(found, row, first.rows if is_whole else None, must_pair):
                if first.keys or not is_whole:  # so that each call gets its own error
                    raise Replan(ALONE, lasting=False)
                return
        parts = [item.rows for item in batch]
        if row.layout.texts and self._options.methods:
            self._keep_new_texts(found, parts)
        if not (self._known.stateful or found.rules.shares_batches):
            self._look_for_late_state(found, row.singles()[0])
        if first.alone or self._known.stateful or not found.rules.shares_batches:
            return
        if (
            found.reference_row is not None
            and found.pair_tried
            and self._relies_on_independence(batch)
        ):
            # The calls' other rows too, so that none is begun that will have to begin again.
            requests = [item.request for item in batch if item.request]
            others = [x.rows for x in requests] + [x.first for x in requests if x.first]
            self._compare_with_another(found, row, others or parts)
        if step and found.state_trials_left and found.rules.shares_batches:
            self._compare_states(found, batch)
        for index in row.layout.texts:
            self._compare_short_with_long(found, parts, index)
        self._watch_for_draws(found, row)

    def _watch_for_draws(self, found: Findings, row: Rows) -> None:
        constants = row.layout.constants
        if (
            self._options.cache
            and found.rules.shares_results
            and constants not in found.watched_constants
        ):
            rows = self._adapter.padded_if_needed(found, row.repeated(found.min_rows))
            if self._trials.draws(found, rows):
                self._known.restrict(found, row.layout, _DRAWS, uncached=True)
            clear_if_full(found.watched_constants)
            found.watched_constants.add(constants)

    def _keeps_state(
        self, found: Findings, first: Answer, last: Answer | Exception, *batches: Rows
    ) -> bool:
        """Compares two answers for the first batch, from before and after the other batches.

        If they differ for good, the model is marked as stateful. If only by noise, it is left
        uncached.
        """

        def again() -> tuple[Values, Values]:
            answers = self._trials.run(found, *batches, batches[0])
            return leaves_of(answers[0]), leaves_of(answers[-1])

        pair, layout = (first.leaves, leaves_of(last)), batches[0].layout
        trials = self._trials
        compare = functools.partial(
            trials.differ, pair, again, first.half_precision, same_size=True
        )
        differ = (isinstance(last, Answer) and last.uses_earlier_input) or compare()
        if differ is False and not trials.are_equal(*pair):
            # A slow schedule, such as a decay, moves only the last bits from one pass to the next.
            differ = trials.changes_each_time(found, batches[0]) and bool(compare(exactly=True))
        if differ:
            self._known.restrict(found, layout, _KEEPS_STATE, alone=True, stateful=True)
        elif differ is None and self._options.cache and found.rules.shares_results:
            self._known.restrict(found, layout, _DRAWS, uncached=True)
        return bool(differ)

    def _mixes_rows(
        self,
        found: Findings,
        batches: tuple[Rows, Rows],
        answers: tuple[Answer, Answer],
        places: tuple[int, int],
    ) -> bool:
        """Whether a row's answer at its place in one batch differs from that in the other.

        If so, calls of this kind run alone from now on.
        """

        def again() -> tuple[Values, Values]:
            one, other = self._trials.run(found, *batches)
            return row_of(one, places[0]), row_of(other, places[1])

        pair = answers[0].row(places[0]), answers[1].row(places[1])
        # Other texts may be padded to another length, which takes other kernels too.
        same_texts = _texts_of(batches[0]) == _texts_of(batches[1])
        same_size = batches[0].count == batches[1].count
        same_kernels = same_size and same_texts and places[0] == places[1]
        if differ := self._trials.differ(pair, again, answers[0].half_precision, same_kernels):
            why = _MIXES_TEXTS if same_size and not same_texts else _MIXES
            self._known.restrict(found, batches[0].layout, why, alone=True)
        return bool(differ)

    # ---- The first row

    def _examine(self, found: Findings, row: Rows, call: Rows | None, must_pair: bool) -> bool:
        """Checks the first row of a kind, and returns whether the model took it in any form.

        It tries the row twice in one batch, then alone, and then the whole `call`. If all of those
        fail, nothing has been learnt.
        """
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
        if pair and rows is row and is_out_of_memory(errors[0]):
            # The shortage may pass, so nothing is concluded, and a later batch is examined again.
            if (call is None or call.count > 1) and not (found.step or found.rules.alone):
                raise Replan(SINGLE_ROWS, lasting=False)
            found.reference_row = row
            return True
        found.examined, found.pair_tried, found.reference_row = True, pair is not None, row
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
            found.reference_row = None  # its calls are cut into single rows anyway
        if rows is pair:
            self._compare_with_itself(found, padded(row), first)
        if options.methods or layout.texts:
            found.samples = {}
            self._keep_sample(found, padded(rows))
        return True

    def _compare_with_itself(self, found: Findings, row: Rows, pair: Answer) -> None:
        """Compares a row that is twice in one batch with itself, and with the row alone."""
        (single,), twice = self._trials.run(found, row), row.repeated(2)
        found.min_rows = 1 if isinstance(single, Answer) else 2
        # A choice between two critics has two places for any number of rows. So a choice is made
        # row by row only if its size follows the batch's in both passes.
        by_row = single.choices_by_row() if isinstance(single, Answer) else frozenset()
        found.choices = by_row & pair.choices_by_row()
        pair.keep_choices(found.choices)
        problem = None if pair.ragged else _batch_axis_problem(found, pair, single)
        if found.rules.alone:
            return
        if problem:
            self._known.restrict(found, row.layout, _NO_BATCH_AXIS + problem, alone=True)
            return
        follows_its_place = self._mixes_rows(found, (twice, twice), (pair, pair), (0, 1))
        if isinstance(single, Answer) and not follows_its_place:
            for path in found.squeezed:
                if single.leaves[path].ndim < pair.leaves[path].ndim:
                    single.leaves[path] = single.leaves[path][None]
            self._mixes_rows(found, (twice, row), (pair, single), (0, 0))

    def _keep_sample(self, found: Findings, rows: Rows) -> None:
        """Looks for state that one method sets and another reads, such as a goal.

        Any sample may set it, and each kind's first one reads it.
        """
        own, is_first = (found, rows), not found.samples
        found.samples[_texts_of(rows.slice(0, 1))] = rows
        if found.step or self._known.stateful:
            return
        for other in self._known.of_other_methods(found.target):
            theirs = [(other, sample) for sample in other.samples.values()]
            pairs = [(own, theirs[0]), *[(each, own) for each in theirs if is_first]]
            if any(itertools.starmap(self._trials.reads_what_is_left, pairs)):
                self._known.restrict(found, rows.layout, _KEEPS_STATE, alone=True, stateful=True)
                return

    def _keep_new_texts(self, found: Findings, parts: list[Rows]) -> None:
        """A command may change nothing until another one comes, so the first few are all tried."""
        for row in _rows_in(parts):
            if len(found.samples) >= _TEXTS_TRIED:
                return
            if _texts_of(row) not in found.samples:
                padded = self._adapter.padded_if_needed(found, row)
                self._keep_sample(found, padded.repeated(found.min_rows))

    def _look_for_state(self, found: Findings, one: Rows, other: Rows) -> None:
        first, _, last = self._trials.run(found, one, other, one)
        if isinstance(first, Answer) and isinstance(last, Answer):
            self._keeps_state(found, first, last, one, other)

    # ---- The second row

    def _compare_with_another(self, found: Findings, row: Rows, others: list[Rows]) -> None:
        """Tries the row beside different ones, until one of those pairs decides the matter."""
        row, reference_row = row.singles()[0], found.reference_row or row
        for other in self._unlike(row, [reference_row, *others]):
            if (
                found.reference_row is None
                or self._known.stateful
                or not found.rules.shares_batches
            ):
                return
            if _hash_of(row, other) not in found.inconclusive_pairs:
                self._compare(found, row, other)
        if found.reference_row and reference_row.layout.code != row.layout.code:
            found.reference_row = row  # a second one of these shapes is now the likelier

    def _compare(self, found: Findings, row: Rows, other: Rows) -> None:
        """Runs two rows together, and each beside itself. Its neighbour must not matter."""
        one, two = self._at_one_length(found, row, other)
        batches = Rows.joined([one, two]), one.repeated(2), two.repeated(2)
        *answers, last = self._trials.run(found, *batches, batches[0])
        good = [answer for answer in answers if isinstance(answer, Answer)]
        if len(good) < len(answers):
            # The cause may be state: what a pass of single rows has left may not fit two.
            self._look_for_state(found, one, two)
            if self._known.stateful:
                return
            is_short = any(isinstance(x, Exception) and is_out_of_memory(x) for x in answers)
            raise Replan(SINGLE_ROWS if is_short else ALONE, lasting=False)
        reference_row, found.reference_row, both = found.reference_row, None, good[0]
        if self._keeps_state(found, both, last, *batches):
            return
        for place in 0, 1:
            beside_itself, answer = batches[1 + place], good[1 + place]
            if self._mixes_rows(found, (batches[0], beside_itself), (both, answer), (place, place)):
                return
        # A branch that starts small shows only in the last bits, and one at zero not at all.
        is_faint = not all(self._trials.are_equal(both.row(n), good[1 + n].row(n)) for n in (0, 1))
        found.may_hide_mixing = (
            is_faint or self._trials.model_for(row.layout.target).has_zero_weights()
        )
        if is_faint or self._trials.are_alike(both.row(0), both.row(1), both.half_precision):
            found.inconclusive_pairs.add(_hash_of(row, other))
            found.pairs_left -= 2 if is_faint else 1  # on a GPU it may only be the order of a sum
            found.reference_row = reference_row if found.pairs_left > 0 else None
        else:
            found.inconclusive_pairs.clear()

    def _at_one_length(self, found: Findings, *rows: Rows) -> list[Rows]:
        least = [found.least_lengths(self._padder.lengths(x.layout)) for x in rows]
        return [self._padder.padded([x], tuple(map(max, *least))) for x in rows]

    def _compare_states(self, found: Findings, batch: Sequence[BatchItem]) -> None:
        """Runs the first two rows of some sessions with their own states, once those have moved on.

        The other trials give all rows one state, often an empty one, in which no mixing can show.
        """
        rows = list(itertools.islice(_rows_in([item.rows for item in batch]), 2))
        steps = [item.session_step for item in batch[:2]]
        if len(rows) < 2 or all(step.before is step.initial for step in steps):
            return
        found.state_trials_left -= 1
        one, two = self._at_one_length(found, *rows)
        own_states = msgspec.structs.replace(found, steps=steps)

        def answers() -> list[Answer | Exception]:
            together = self._trials.run(own_states, Rows.joined([one, two]))
            return together + self._trials.run(found, one.repeated(2))

        def again() -> tuple[Values, Values]:
            together, beside_itself = answers()
            return row_of(together, 0), row_of(beside_itself, 0)

        both, itself = answers()
        if isinstance(both, Answer) and isinstance(itself, Answer):
            pair = both.row(0), itself.row(0)
            if self._trials.differ(pair, again, both.half_precision, same_size=False):
                self._known.restrict(found, one.layout, _MIXES, alone=True)

    def _compare_short_with_long(self, found: Findings, parts: list[Rows], index: int) -> None:
        """Tries a batch's shortest text beside its longest, since the model may pad them.

        Only the model knows their tokens, so the first few pairs are tried whatever their lengths.
        After those, a pair is tried if its lengths are twice as far apart as any before.
        """
        texts = [(len(x), x) for part in parts for x in map(b"".join, part.cells(index))]
        short, long = min(texts), max(texts)
        if short == long or self._known.stateful or not found.rules.shares_batches:
            return
        tried, filler = found.paddings.setdefault(index, PaddingTrials()), long[0] - short[0]
        if len(tried.rows) >= _TEXTS_TRIED and filler <= 2 * tried.filler:
            return
        if (pair := xxhash.xxh3_128_digest(short[1] + long[1])) in tried.rows:
            return
        rows = list(_rows_in(parts))
        self._compare(found, *[rows[texts.index(x)].singles()[0] for x in (short, long)])
        tried.filler = max(filler, tried.filler)
        tried.rows.add(pair)

    def _look_for_late_state(self, found: Findings, row: Rows) -> None:
        """For calls that run alone already: looks for state that only a second row shows."""
        if found.reference_row and (other := next(self._unlike(row, [found.reference_row]), None)):
            rows = [self._adapter.padded_if_needed(found, x) for x in (row, other)]
            found.reference_row = None
            self._look_for_state(found, *[x.repeated(found.min_rows) for x in rows])

    def _unlike(self, row: Rows, candidates: Iterable[Rows]) -> Iterator[Rows]:
        """The rows that differ from this one, and could share its batch."""
        layout, usual = row.layout, self._padder.usual_layout
        for rows in {id(each): each for each in candidates if each.count}.values():
            if rows.layout.code == layout.code:
                yield from rows.unlike(row)
            elif usual(rows.layout).code == usual(layout).code:
                yield rows.slice(0, 1).singles()[0]


def _batch_axis_problem(found: Findings, pair: Answer, single: Answer | Exception) -> str | None:
    """Says why the output's first axis is not the batch, or returns `None` if it is.

    It also notes the leaves that lose that axis only for a single row.
    """
    if isinstance(single, Answer) and single.tree != pair.tree:
        lists = set(lists_of_length(2, pair.tree)) & set(lists_of_length(1, single.tree))
        if not lists:
            return "its structure depends on the number of rows."
        found.split_error = (
            f"{trees.spell('output', min(lists))} grows with the batch. {RAGGED_FIX}"
        )
        return found.split_error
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


def _rows_in(parts: list[Rows]) -> Iterator[Rows]:
    return (part.slice(place, place + 1) for part in parts for place in range(part.count))


def _texts_of(rows: Rows) -> bytes:
    """A digest of their texts alone."""
    return xxhash.xxh3_128_digest(to_msgpack([rows.leaves[n] for n in rows.layout.texts]))


def _hash_of(*rows: Rows) -> int:
    return hash(frozenset(row.digest() for row in rows))


def _is_a_whole_call(item: BatchItem) -> bool:
    request = item.request
    if request is None or request.rows.count != item.rows.count:
        return False
    return item.rows.count == 1 or not request.independent


def _has_linked_rows(item: BatchItem) -> bool:
    """Whether it is from a call of several rows that belong together."""
    request = item.request
    return bool(request and not request.independent and (request.rows.count > 1 or request.first))


def _breaks(batch: Sequence[BatchItem], rules: Rules) -> bool:
    """Whether the scheduler has planned this batch in a way that the rules forbid."""
    if not rules.shares_batches:
        return not batch[0].alone
    if rules.uncached and any(item.keys for item in batch):
        return True
    return rules.unpadded and len({item.rows.layout.code for item in batch}) > 1
