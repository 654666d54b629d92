"""Finds out, once for each kind of call, which optimisations leave the model's answers as they are.

Every check compares passes of one or two real rows on a scratch copy. An invented row could hold
an index that is out of range, and on CUDA that ends the process. A check is a sample, not a proof;
one that errs on the side of caution costs only speed.

The first row of a kind shows whether the model keeps state, and whether its output has a batch
axis. That rows don't depend on each other shows only when a second, different one has come.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from msgspec.structs import replace

from prefetch._data import casting, padding
from prefetch._data import tree as trees
from prefetch._data.errors import Fault, Refused
from prefetch._data.layout import Casts, Layout
from prefetch._data.memo import make_room
from prefetch._data.messages import Request
from prefetch._data.options import Options
from prefetch._data.padding import Cuts, Lengths, Padder
from prefetch._data.rows import Rows
from prefetch._data.rules import ALONE, FREE, IN_ORDER, SINGLE_ROWS, Replan, Rules
from prefetch._torch import memory, outputs
from prefetch._torch.forward import Forward
from prefetch._torch.outputs import RAGGED_FIX, STATE_FIX, MisalignedError
from prefetch._torch.trials import Answer, Setup, Trials, Values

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
_NO_BATCH_AXIS = f"has no batch axis in its output, {_ALONE}: "
_NEEDS_WHOLE_CALLS = f"fails on one or two of a call's rows, {_ALONE}.\nIt raised "
_UNEVEN = (
    f"is given leaves that differ in their number of rows, {_ALONE}. To share batches, bind what is "
    f"the same for all rows in forward=. {STATE_FIX}"
)
_FAILS_ON_BATCHES = (
    "fails on every batch but works on single rows, so each row runs alone. Make it treat a batch "
    "row by row, or pass max_batch=1.\nOn a batch it raised "
)
_DRAWS = (
    "draws random numbers, so its results are not cached. To cache them, return the distribution's "
    "parameters, and draw in the caller."
)
_PADDING_SHOWS = (
    "gives another answer when padded, so only samples of equal lengths share a batch. Pass it a "
    "mask that `pad` names too; and if it is padded on the left, its position_ids."
)
_STATE_IN_MANY_PROCESSES = Fault(
    "RuntimeError",
    "the model keeps state inside itself, which replicas can't share; pass replicas=1",
)
_MOST_LEAVES_TRIED = 8  # for a milder cast


class Piece(Protocol):
    """Part of a batch, as the scheduler has planned it."""

    rows: Rows
    keys: list[bytes] | None
    alone: bool
    session_step: Any
    request: Request | None


class Findings(Setup):
    """What is known of one kind of call."""

    rules: Rules = FREE
    fitted: bool = False  # the model has been seen to take it with these casts
    examined: bool = False
    paired: bool = False  # two rows have been tried together
    fewest_rows: int = 1  # that the model takes
    witness: Rows | None = None  # the only row seen so far, until another has been tried beside it
    blind: bool = False  # two rows got the same answer, as from a head that starts at zero
    complaint: str = ""  # why a row's share of the output can't be told
    drawless: set[object] = set()  # the constants with which it has been seen not to draw
    refused_lengths: set[Lengths] = set()  # that it raises on unless they are padded
    # By which leaves have filler, and as much as which others: the most that has been tried, and
    # what to cut. `None` leaves that to `unpad`.
    cuts: dict[object, tuple[int, Cuts | None]] = {}


class Checks:
    def __init__(
        self,
        forward: Forward,
        trials: Trials,
        padder: Padder,
        options: Options,
        warn: Callable[[str], None],
    ) -> None:
        self._forward, self._trials, self._padder = forward, trials, padder
        self._options, self._warn = options, warn
        self._kinds: dict[bytes, Findings] = {}
        self.stateful = False
        self._runs_in_order = False  # the scheduler has been told so
        self.cleared: dict[Layout, Findings] = {}  # whose batches can break no rule

    def updated(self, restructured: bool) -> None:
        """A new epsilon may make a model draw, and a new flag or layer may make it do anything."""
        for found in self._kinds.values():
            found.drawless = set()
            if restructured or found.blind:
                found.examined, found.blind, found.cuts = False, False, {}
        self.cleared.clear()

    def findings_for(self, layout: Layout, step: Any = None) -> Findings:
        if (found := self._kinds.get(layout.kind)) is None:
            self._forward.call_for(layout.target)
            make_room(self._kinds)
            found = self._kinds[layout.kind] = Findings()
            if (
                self._options.dtype == "bfloat16"
            ):  # callers have made every cast that NumPy can make
                found.casts = casting.to(_dtypes(layout, step), "bfloat16")
        return found

    # ---- Batches

    def clear(self, batch: Sequence[Piece]) -> Findings:
        """Runs the checks that this batch is the first to need. Raises `Replan` if it may not run."""
        first = next(piece for piece in batch if piece.rows.count)
        layout = first.rows.layout
        found = self.findings_for(layout, first.session_step)
        if self._options.check:
            found.step = first.session_step
            try:
                self._check(found, batch, first)
            finally:
                found.step = None
        rules = IN_ORDER if self.stateful else found.rules
        if self.stateful and self._options.processes > 1:
            raise Refused(_STATE_IN_MANY_PROCESSES)
        if rules is FREE:
            if found.paired and found.examined or not self._options.check:
                make_room(self.cleared)
                self.cleared[layout] = found
        elif _breaks(batch, rules) or rules.stateful != self._runs_in_order:
            self._runs_in_order = rules.stateful
            raise Replan(rules)
        return found

    def _check(self, found: Findings, batch: Sequence[Piece], first: Piece) -> None:
        row = first.rows.slice(0, 1).singles()[0]
        must_pair = any(map(_is_cut_or_long, batch)) and found.rules.shares_batches
        if not found.examined or (must_pair and not found.paired):
            is_whole = len(batch) == 1 and (first.alone or _is_a_whole_call(first))
            if not self.examine(found, row, first.rows if is_whole else None, must_pair):
                if not (is_whole and not first.keys):
                    raise Replan(ALONE, lasting=False)
                return
        if first.alone or self.stateful or not found.rules.shares_batches:
            return
        if found.witness is not None and self.needs_company(batch):
            self._compare_with_another(found, batch, row)
        self._watch_for_draws(found, row)

    def _watch_for_draws(self, found: Findings, row: Rows) -> None:
        constants = row.layout.constants
        if self._options.cache and found.rules.shares_results and constants not in found.drawless:
            if self._trials.draws(found, self._as_it_runs(found, row)):
                self._restrict(found, row.layout, _DRAWS, uncached=True)
            make_room(found.drawless)
            found.drawless.add(constants)

    def needs_company(self, batch: Sequence[Piece]) -> bool:
        """Whether the batch rests on rows being independent. A lone call of one row does not."""
        piece, request = batch[0], batch[0].request
        if len(batch) > 1 or piece.keys or request is None or self._options.cuda_graphs:
            return True
        return request.rows.count > 1 or request.ahead or request.first is not None

    def _restrict(self, found: Findings, layout: Layout, why: str, **rules: bool) -> None:
        found.rules = replace(found.rules, **rules)
        self.stateful |= found.rules.stateful
        self.cleared.clear()
        method = layout.target.method if layout.target else ""
        self._warn(f"prefetch: {f'the method {method!r}' if method else 'the model'} {why}")

    # ---- The first row

    def examine_an_example(self, found: Findings, row: Rows) -> bool:
        """Whether the model took it. This makes every check that needs no second row."""
        with contextlib.suppress(Replan):
            if not (found.examined or self.examine(found, row, row, must_pair=False)):
                return False
            self._watch_for_draws(found, row)
            own = self._padder.lengths(row.layout)
            if own != padding.usual(own) and found.rules.shares_batches:
                self.refit(found, [row], None)
                longer = self._padder.padded([row], padding.usual(own))
                if isinstance(self._trials.run(found, longer)[0], Answer):  # or it is too long
                    self.cuts_for(found, row, padding.usual(own), None)
        return True

    def examine(self, found: Findings, row: Rows, call: Rows | None, must_pair: bool) -> bool:
        """Whether the model took the row, or else the whole `call`. If not, nothing is known."""
        layout, options = row.layout, self._options
        may_pair = (must_pair or options.max_batch > 1 or options.cache) and not layout.whole
        pair = row.repeated(2) if may_pair else None
        errors: list[Exception] = []
        tries = [pair, row, call if call and call.count > 1 else None]
        for rows in filter(None, tries):
            then = [rows, row] if rows is pair else [rows]
            if not isinstance(answers := self._fit(found, rows, *then), Exception):
                break
            errors.append(answers)
        else:
            found.casts = found.casts if found.fitted else self._candidates(layout, found)[-1]
            return False
        if pair and rows is row and memory.is_exhausted(errors[0]):
            if (call is None or call.count > 1) and not (found.step or found.rules.alone):
                raise Replan(SINGLE_ROWS, lasting=False)
            return True
        found.examined, found.paired, found.witness = True, pair is not None, row
        rows = self._as_it_runs(found, rows, least=1)
        if self._keeps_state(found, answers[0], answers[1], rows):
            self._restrict(found, layout, _KEEPS_STATE, alone=True, stateful=True)
        elif layout.whole:
            self._restrict(found, layout, _UNEVEN, alone=True)
        elif errors and rows.count > 1:
            self._restrict(found, layout, _NEEDS_WHOLE_CALLS + repr(errors[-1]), alone=True)
        elif errors and options.max_batch > 1:
            self._restrict(found, layout, _FAILS_ON_BATCHES + repr(errors[0]), single_rows=True)
        elif errors:
            found.witness = None  # its calls are cut into single rows anyway
        if pair and not errors and isinstance(answers[0], Answer):
            self._compare_with_itself(
                found, self._as_it_runs(found, row, least=1), answers[0], answers[2]
            )
        return True

    def _keeps_state(self, found: Findings, first: Any, last: Any, *batches: Rows) -> bool:
        """Whether a pass changes a later one's answer. They ran the batches, and the first again."""

        def again() -> tuple[Values, Values]:
            answers = self._trials.run(found, *batches, batches[0])
            return _all(answers[0]), _all(answers[-1])

        differ = self._trials.differ((_all(first), _all(last)), again, first.is_rough, True)
        if differ is None and self._options.cache and found.rules.shares_results:
            self._restrict(found, batches[0].layout, _DRAWS, uncached=True)
        return bool(differ)

    def _compare_with_itself(self, found: Findings, row: Rows, pair: Answer, single: Any) -> None:
        """A row alone, and twice in one batch."""
        found.fewest_rows = 1 if isinstance(single, Answer) else 2
        problem = None if pair.ragged else self._batch_axis_problem(found, pair, single)
        if found.rules.alone:
            return
        if problem:
            return self._restrict(found, row.layout, _NO_BATCH_AXIS + problem, alone=True)
        if isinstance(single, Answer):
            single.leaves |= {
                x: single.leaves[x][None]
                for x in found.squeezed
                if single.leaves[x].ndim < pair.leaves[x].ndim
            }

        def again(place: int, other: Rows) -> tuple[Values, Values]:
            answers = self._trials.run(found, row.repeated(2), other)
            return _row(answers[0], place), _row(answers[1], 0)

        differ, rough = self._trials.differ, pair.is_rough
        if differ((pair.row(1), pair.row(0)), lambda: again(1, row.repeated(2)), rough, False) or (
            isinstance(single, Answer)
            and differ((pair.row(0), single.row(0)), lambda: again(0, row), rough, False)
        ):
            self._restrict(found, row.layout, _MIXES, alone=True)
        return None

    def _batch_axis_problem(self, found: Findings, pair: Answer, single: Any) -> str | None:
        if isinstance(single, Answer) and single.tree != pair.tree:
            lists = set(outputs.lists_of(2, pair.tree)) & set(outputs.lists_of(1, single.tree))
            if not lists:
                return "its structure depends on the number of rows."
            found.complaint = (
                f"{trees.spell('output', min(lists))} grows with the batch. {RAGGED_FIX}"
            )
            return found.complaint
        for path, two in pair.outputs().items():
            one = single.leaves[path].shape if isinstance(single, Answer) else (1, *two.shape[1:])
            if two.shape[:1] != (2,):
                return str(MisalignedError(path, tuple(two.shape), 2, False))
            if one == two.shape[1:] and one[:1] != (1,):
                found.squeezed |= {path}
            elif one[:1] != (1,):
                return str(MisalignedError(path, tuple(one), 1, False))
            elif one[1:] != two.shape[1:]:
                return f"the shape of {trees.spell('output', path)} depends on the number of rows."
        return None

    # ---- The second row

    def _compare_with_another(self, found: Findings, batch: Sequence[Piece], row: Rows) -> None:
        requests = [piece.request for piece in batch if piece.request]
        others = (
            [piece.rows for piece in batch],
            [x.rows for x in requests],
            [x.first for x in requests],
        )
        other = self._unlike(row, filter(None, itertools.chain([found.witness], *others)))
        if other is None:
            if found.witness and found.witness.layout is not row.layout:
                # Nothing is known of copies of this row, which has other shapes.
                if not self.examine(found, row, None, must_pair=True):
                    raise Replan(ALONE, lasting=False)
            return
        lengths = tuple(map(max, self._length_for(found, row), self._length_for(found, other)))
        one, two = (self._padder.padded([x], lengths) for x in (row, other))
        batches = Rows.joined([one, two]), one.repeated(2), two.repeated(2)
        both, *copies, last = answers = self._trials.run(found, *batches, batches[0])
        if not isinstance(both, Answer) or not all(isinstance(x, Answer) for x in copies):
            is_short = any(isinstance(x, Exception) and memory.is_exhausted(x) for x in answers)
            raise Replan(SINGLE_ROWS if is_short else ALONE, lasting=False)
        found.witness = None
        if self._keeps_state(found, both, last, *batches):
            return self._restrict(found, row.layout, _KEEPS_STATE, alone=True, stateful=True)
        for place in 0, 1:

            def again(place: int = place) -> tuple[Values, Values]:
                answers = self._trials.run(found, batches[0], batches[1 + place])
                return _row(answers[0], place), _row(answers[1], place)

            pair = both.row(place), _row(copies[place], place)
            if self._trials.differ(pair, again, both.is_rough, True):
                return self._restrict(found, row.layout, _MIXES, alone=True)
        found.blind = both.row(0).keys() == both.row(1).keys() and all(
            torch.equal(x, both.row(1)[path]) for path, x in both.row(0).items()
        )
        return None

    def _unlike(self, row: Rows, candidates: Iterable[Rows]) -> Rows | None:
        """A row that differs from this one, and could share its batch."""
        layout, usual, seen = row.layout, self._padder.usual_layout, set()
        for rows in candidates:
            if id(rows) in seen or not rows.count:
                continue
            seen.add(id(rows))
            if rows.layout.code == layout.code:
                if other := rows.first_unlike(row):
                    return other
            elif usual(rows.layout).code == usual(layout).code:
                return rows.slice(0, 1)
        return None

    # ---- What the model raises on

    def _fit(
        self, found: Findings, rows: Rows, *then: Rows
    ) -> list[Answer | Exception] | Exception:
        """Finds the least casting and padding with which the model takes the rows, and runs them."""
        own = self._padder.lengths(rows.layout)
        lengths = dict.fromkeys([own, padding.usual(own)])
        ways = itertools.product([True, False], lengths, self._candidates(rows.layout, found))
        error: Any = None
        for watched, length, casts in ways:
            setup = Setup(casts, found.squeezed, watched, found.step)
            batches = [
                x if length == own else self._padder.padded([x], length) for x in (rows, *then)
            ]
            answers = self._trials.run(setup, *batches)
            if isinstance(error := answers[0], Answer):
                if casts != found.casts or not found.fitted:
                    found.casts = self._mildest(setup, batches[0])
                found.watched, found.fitted = watched, True
                if length != own:
                    make_room(found.refused_lengths)
                    found.refused_lengths.add(own)
                return answers if found.casts == casts else self._trials.run(found, *batches)
            if memory.is_exhausted(error):
                break
        return error  # type: ignore[no-any-return]

    def _candidates(self, layout: Layout, found: Findings) -> list[Casts]:
        if self._options.dtype != "auto":
            return [found.casts]
        floats = self._forward.model_for(layout.target).floats or "float32"
        every = casting.candidates(_dtypes(layout, found.step), floats)
        # What it has needed once stays, so that its answers don't change their precision.
        return list(dict.fromkeys([found.casts, *every[1:]])) if found.fitted else every

    def _mildest(self, setup: Setup, rows: Rows) -> Casts:
        """An observation may need a cast that would ruin the timestamp beside it."""
        casts, dtypes = setup.casts, _dtypes(rows.layout, setup.step)
        if self._options.dtype == "auto" and 1 < sum(map(bool, casts)) <= _MOST_LEAVES_TRIED:
            for index in range(len(dtypes)):
                for milder in casting.milder(dtypes, casts, index):
                    if milder and isinstance(
                        self._trials.run(replace(setup, casts=milder), rows)[0], Answer
                    ):
                        casts = milder
                        break
        return casts

    def refit(self, found: Findings, parts: Sequence[Rows], step: Any) -> bool:
        """After a pass has failed: whether more casting or padding lets the model take its rows."""
        rows = max(parts, key=lambda part: (part.count > 0, self._padder.lengths(part.layout)))
        before, own = (found.casts, len(found.refused_lengths)), self._padder.lengths(rows.layout)
        found.step = step
        try:
            may_cast = self._candidates(rows.layout, found)[-1] != found.casts
            may_pad = own != padding.usual(own) and own not in found.refused_lengths
            if self.stateful or not (may_cast or may_pad):
                return False
            rows = rows if rows.layout.whole else rows.slice(0, min(2, rows.count))
            if isinstance(self._fit(found, rows), Exception) and not found.fitted:
                found.casts = self._candidates(rows.layout, found)[
                    -1
                ]  # for the error that it gives
        finally:
            found.step = None
        return (found.casts, len(found.refused_lengths)) != before

    def _length_for(self, found: Findings, rows: Rows) -> Lengths:
        own = self._padder.lengths(rows.layout)
        return padding.usual(own) if own in found.refused_lengths else own

    def _as_it_runs(self, found: Findings, rows: Rows, least: int | None = None) -> Rows:
        if rows.count < (least or found.fewest_rows):
            rows = rows.repeated(2)
        length = self._length_for(found, rows)
        return (
            rows
            if length == self._padder.lengths(rows.layout)
            else self._padder.padded([rows], length)
        )

    # ---- Padding

    def cuts_for(self, found: Findings, rows: Rows, padded: Lengths, step: Any) -> Cuts | None:
        """What to cut from these rows' output at that length; `None` leaves it to `unpad`.

        Raises `Replan` if they must not be padded.
        """
        if not self._options.check:
            return None
        own = self._padder.lengths(rows.layout)
        pairs = list(zip(own, padded, strict=True))
        pattern = (
            tuple([pairs.index(x) if x[0] != x[1] else None for x in pairs]),
            own in found.refused_lengths,
        )
        filler = max(whole - part for part, whole in pairs)
        tried, cuts = found.cuts.get(pattern, (0, None))
        if filler > 2 * tried:  # a little filler may not show where more does
            found.step = step
            try:
                cuts = self._compare_with_padded(
                    found, rows.slice(0, 1).repeated(found.fewest_rows), padded
                )
            finally:
                found.step = None
            found.cuts[pattern] = filler, cuts
        return cuts

    def forbid_padding(self, found: Findings, layout: Layout) -> Replan:
        self._restrict(found, layout, _PADDING_SHOWS, unpadded=True)
        return Replan(found.rules)

    def _compare_with_padded(self, found: Findings, rows: Rows, padded: Lengths) -> Cuts | None:
        own, longer = self._padder.lengths(rows.layout), self._padder.padded([rows], padded)
        if own in found.refused_lengths:
            return self._cuts_at_two_lengths(found, rows, padded)
        plain, filled = (self._trials.run(found, x)[0] for x in (rows, longer))
        if isinstance(plain, Exception):
            if isinstance(filled, Exception) or memory.is_exhausted(plain):
                raise Replan(ALONE, lasting=False)
            found.refused_lengths.add(own)
            raise Replan(found.rules)
        if isinstance(filled, Exception) and memory.is_exhausted(filled):
            raise Replan(ALONE, lasting=False)
        cuts = isinstance(filled, Answer) and _cuts_between(plain, filled, own, padded)
        if not cuts or not isinstance(filled, Answer):
            raise self.forbid_padding(found, rows.layout)

        def cut(answer: Answer | Exception) -> Values:
            values = _row(answer, 0)
            for path, axes in zip(trees.paths(plain.tree), cuts, strict=True):
                for axis, source in axes if path in values else ():
                    span = self._padder.span(own[source], padded[source])
                    values[path] = values[path][(slice(None),) * axis + (span,)]
            return values

        def again() -> tuple[Values, Values]:
            one, other = self._trials.run(found, rows, longer)
            return _row(one, 0), cut(other)

        if self._trials.differ((plain.row(0), cut(filled)), again, plain.is_rough, False):
            raise self.forbid_padding(found, rows.layout)
        return [[]] if plain.ragged else cuts

    def _cuts_at_two_lengths(self, found: Findings, rows: Rows, padded: Lengths) -> Cuts | None:
        """The model fails unpadded, so there is no answer to compare with. But another padded
        length still shows which of its leaves have that length only by chance."""
        own = self._padder.lengths(rows.layout)
        half, double = (tuple([int(x * factor) for x in padded]) for factor in (0.5, 2))
        others = [half] if all(x >= y for x, y in zip(half, own, strict=True)) else []
        if self._forward.model.device.type == "cpu":  # elsewhere a position out of range is fatal
            others.append(double)
        for other in others if self._options.unpad is True else ():
            one, two = self._trials.run(
                found, *[self._padder.padded([rows], x) for x in (other, padded)]
            )
            if isinstance(one, Answer) and isinstance(two, Answer):
                return _cuts_between(one, two, other, padded)
        return None


def _cuts_between(short: Answer, long: Answer, own: Lengths, padded: Lengths) -> Cuts | None:
    """The axes that have grown from one length to the other; `None` if anything else has changed."""
    if short.tree != long.tree:
        return None
    pairs, cuts = list(zip(own, padded, strict=True)), []
    for path, one in short.outputs().items():
        other = long.leaves[path]
        sizes = list(
            zip(one.shape[not short.ragged :], other.shape[not short.ragged :], strict=False)
        )
        grown = [(axis, pair) for axis, pair in enumerate(sizes) if pair[0] != pair[1]]
        if one.ndim != other.ndim or any(short.ragged or pair not in pairs for _, pair in grown):
            return None
        cuts.append([(axis, pairs.index(pair)) for axis, pair in grown])
    return cuts


def _all(answer: Answer | Exception) -> Values:
    return answer.leaves if isinstance(answer, Answer) else {}


def _row(answer: Answer | Exception, place: int) -> Values:
    return answer.row(place) if isinstance(answer, Answer) else {}


def _dtypes(layout: Layout, step: Any) -> list[str]:
    return [leaf.dtype for leaf in (*layout.leaves, *(step.given.layout.leaves if step else ()))]


def _is_a_whole_call(piece: Piece) -> bool:
    request = piece.request
    if request is None or request.rows.count != piece.rows.count:
        return False
    return piece.rows.count == 1 or not request.independent


def _is_cut_or_long(piece: Piece) -> bool:
    """Whether it is from a call of several rows that belong together."""
    request = piece.request
    return bool(request and not request.independent and (request.rows.count > 1 or request.first))


def _breaks(batch: Sequence[Piece], rules: Rules) -> bool:
    if not rules.shares_batches:
        return not batch[0].alone
    if rules.uncached and any(piece.keys for piece in batch):
        return True
    return rules.unpadded and len({piece.rows.layout.code for piece in batch}) > 1
