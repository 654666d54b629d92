"""Casts and pads rows, so that the model takes them and they can share a batch.

A sample reaches the model as it is, and `Adapter` changes it only if the model raises on it.
`Padding` decides how long a padded batch is made. By comparing one row's output with and without
filler, it learns whether the filler changes the answer, and what to cut from the output.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from prefetch._data import padding
from prefetch._data import tree as trees
from prefetch._data.flight import Flight, Output
from prefetch._data.layout import (
    FLOATS,
    TEXT,
    Casts,
    Layout,
    Leaf,
    candidate_casts,
    clear_if_full,
    layout_of,
    milder_casts,
    round_up,
)
from prefetch._data.options import Options
from prefetch._data.padding import Cuts, Lengths, Padder
from prefetch._data.rows import Rows
from prefetch._data.rules import ALONE, Replan
from prefetch._torch.run.forward import Forward
from prefetch._torch.run.trials import (
    Answer,
    Findings,
    FindingsTable,
    PaddingTrials,
    Setup,
    Trials,
    Values,
    row_of,
)
from prefetch._torch.tensors import is_out_of_memory

_MOST_LEAVES_TRIED = 8  # for a milder cast
_MOST_EMPTY_LISTS = 4  # that are tried as text, since each doubles the tries
_SHOWS = (
    "gives another answer when padded, so only samples of equal lengths share a batch. Pass it a "
    "mask that `pad` names too; and if it is padded on the left, its position_ids."
)
_CHANGES_SHAPES = (
    "has an output that can't be cut back once it is padded, so only samples of equal lengths "
    "share a batch. Return only what has the sample's length or a fixed one, such as the new "
    "tokens from `generate`."
)


class Adapter:
    """Finds the least casting and padding with which a model takes a kind of call."""

    def __init__(self, forward: Forward, trials: Trials, padder: Padder, casts: bool) -> None:
        """`casts` says that the user has left the dtype to the engine."""
        self._forward, self._trials, self._padder, self._casts = forward, trials, padder, casts

    def fit(self, found: Findings, *batches: Rows) -> list[Answer | Exception]:
        """Finds a way in which the model takes the first batch, notes it, and runs all that way.

        If there is none, all get the error of the last way that was tried.
        """
        layout = batches[0].layout
        own, candidates = self._padder.lengths(layout), self._candidates(found, layout)
        lengths = dict.fromkeys([own, padding.usual(own)])
        answers: list[Answer | Exception] = []
        for watched, length, casts in itertools.product([True, False], lengths, candidates):
            setup = Setup(casts, found.squeezed, watched, found.step, found.choices)
            padded = [self._padder.padded([rows], length) for rows in batches]
            answers = self._trials.run(setup, *padded)
            if isinstance(answers[0], Exception):
                if is_out_of_memory(answers[0]):
                    break
                continue
            if casts != found.casts or not found.accepted:
                found.casts = self._mildest(setup, padded[0])
            found.watched, found.accepted = watched, True
            if length != own:
                clear_if_full(found.refused_lengths)
                found.refused_lengths.add(own)
            return answers if found.casts == casts else self._trials.run(found, *padded)
        if not found.accepted:  # so that the call gets its own error, and not one about a dtype
            found.casts = candidates[-1]
        return answers

    def refit(self, found: Findings, parts: Sequence[Rows]) -> bool:
        """After a pass has failed, looks for another way to run its rows. Says if it found one."""
        rows = max(parts, key=lambda part: (part.count > 0, self._padder.lengths(part.layout)))
        before, own = (found.casts, len(found.refused_lengths)), self._padder.lengths(rows.layout)
        may_cast = len({found.casts, *self._candidates(found, rows.layout)[-1:]}) > 1
        may_pad = own != padding.usual(own) and own not in found.refused_lengths
        if may_cast or may_pad:
            self.fit(found, rows.slice(0, min(2, rows.count)))
        return (found.casts, len(found.refused_lengths)) != before

    def padded_if_needed(self, found: Findings, rows: Rows) -> Rows:
        return self._padder.padded([rows], found.least_lengths(self._padder.lengths(rows.layout)))

    def _candidates(self, found: Findings, layout: Layout) -> list[Casts]:
        if not self._casts:
            return [found.casts]
        floats = self._forward.model_for(layout.target).floats
        every = candidate_casts(found.dtypes_of(layout), floats)
        # A cast that was needed once stays, so that the answers don't change their precision.
        return list(dict.fromkeys([found.casts, *every[1:]])) if found.accepted else every

    def _mildest(self, setup: Setup, rows: Rows) -> Casts:
        """Takes back each leaf's cast as far as the model allows.

        An observation may need a cast that would ruin the timestamp beside it.
        """
        casts, dtypes = setup.casts, setup.dtypes_of(rows.layout)
        if not (self._casts and 1 < sum(map(bool, casts)) <= _MOST_LEAVES_TRIED):
            return casts
        for index in range(len(dtypes)):
            for milder in filter(None, milder_casts(dtypes, casts, index)):
                if isinstance(self._trials.run(replace(setup, casts=milder), rows)[0], Answer):
                    casts = milder
                    break
        return casts


def readings_without_rows(layout: Layout) -> Iterator[Layout]:
    """Yields what a sample without rows may stand for. `[]` is read as floats, but may be texts."""
    places = [n for n, x in enumerate(layout.leaves) if x.dtype in FLOATS and not x.shape]
    del places[_MOST_EMPTY_LISTS:]
    for count in range(len(places) + 1):
        for chosen in itertools.combinations(places, count):
            leaves = [Leaf(TEXT, ()) if n in chosen else x for n, x in enumerate(layout.leaves)]
            yield layout_of(layout.tree, tuple(leaves), layout.target)


class Padding:
    def __init__(
        self, known: FindingsTable, trials: Trials, padder: Padder, options: Options, device: str
    ) -> None:
        self._known, self._trials, self._padder = known, trials, padder
        self._options, self._device = options, device

    def launch(
        self, found: Findings, parts: list[Rows], alone: bool, run: Callable[[Rows], Flight]
    ) -> Flight:
        """Pads the parts and passes them to `run`. Raises `Replan` if they must not be padded."""
        lengths = [self._padder.lengths(part.layout) for part in parts]
        padded = self.length_of(found, lengths, alone)
        short = {own: part for own, part in zip(lengths, parts, strict=True) if part.count}
        short.pop(padded, None)
        learnt = {own: self._cuts_for(found, short[own], padded) for own in sorted(short)}
        flight = run(self._padder.padded(parts, padded))
        if not learnt or flight.layout.whole:
            return flight
        try:
            cuts = {
                own: self._cuts_that_fit(found, each, flight.layout, parts[0].layout, padded)
                for own, each in learnt.items()
            }
        except Exception:
            flight.result()  # which frees its slot
            raise
        return _PaddedFlight(flight, functools.partial(self._unpadded, parts, lengths, cuts))

    def length_of(
        self, found: Findings, lengths: Sequence[Lengths], alone: bool = False
    ) -> Lengths:
        """The lengths to pad to, with as little filler as the device and the model allow."""
        options, longest = self._options, tuple(map(max, zip(*lengths, strict=True)))
        if alone or found.rules.unpadded:
            return found.least_lengths(longest)
        # Without the checks, what `unpad` leaves in must not depend on the other calls.
        leaves_filler_in = not (options.check or options.unpad is True)
        if options.fixes_shapes(self._device) or found.refused_lengths or leaves_filler_in:
            return padding.usual(longest)
        if self._device == "cuda" and len(set(lengths)) > 1:  # cuDNN plans for each length anew
            return tuple(map(round_up, longest))
        return longest

    def examine_an_example(self, found: Findings, row: Rows) -> None:
        """Runs the check of filler during warm-up, so that the first call need not wait for it."""
        own = self._padder.lengths(row.layout)
        if own == padding.usual(own) or found.rules.unpadded or not found.rules.shares_batches:
            return
        if self._device != "cpu" and not self._options.fixes_shapes(self._device):
            # No call may ever be padded so far, and on a GPU a position out of range is fatal.
            return
        longer = self._padder.padded([row], padding.usual(own)).repeated(found.min_rows)
        (answer,) = self._trials.run(found, longer)
        if isinstance(answer, Answer):  # otherwise that length is past the model's limit
            self._cuts_for(found, row, padding.usual(own))

    # ---- What to cut

    def _cuts_that_fit(
        self, found: Findings, learnt: Cuts | None, output: Layout, asked: Layout, padded: Lengths
    ) -> Cuts:
        """The learnt cuts if they fit this output, or else those that `unpad` asks for."""
        if learnt is not None and padding.cuts_fit(learnt, output, padded):
            return learnt
        if learnt is not None and not (found.rules.unpadded or found.rules.alone):
            raise self._forbid_padding(found, asked, _CHANGES_SHAPES)
        return padding.cuts_by_name(self._options.unpad, output, padded, not self._options.methods)

    def _unpadded(
        self, parts: list[Rows], lengths: list[Lengths], cuts: dict[Lengths, Cuts], output: Output
    ) -> Output:
        shares = output.rows.split([0, *itertools.accumulate(part.count for part in parts)])
        output.each = [
            self._padder.cut(share, cuts[own], own) if any(cuts.get(own, ())) else share
            for share, own in zip(shares, lengths, strict=True)
        ]
        return output

    def _cuts_for(self, found: Findings, rows: Rows, padded: Lengths) -> Cuts | None:
        """What to cut from these rows' output, after a comparison if one is due.

        `None` leaves that to `unpad`.
        """
        if not self._options.check:
            return None
        own = self._padder.lengths(rows.layout)
        pairs, is_refused = list(zip(own, padded, strict=True)), own in found.refused_lengths
        # Which leaves have filler, and which of those have as much as each other.
        pattern = is_refused, *[pairs.index(pair) if pair[0] != pair[1] else None for pair in pairs]
        filler = max(whole - part for part, whole in pairs)
        # At another length a model may work in another way: it truncates, or stretches positions.
        # So a size that has not followed the length may be a limit, below which it would.
        usual = padding.usual(padded)
        limits = frozenset(x for x in found.fixed_sizes if max(padded) <= x < max(usual))
        tried = found.paddings.setdefault((usual, limits, pattern), PaddingTrials())
        # A little filler may not show where more does, and none shows in an example of zeros.
        is_new = len(tried.rows) < 2 and rows.slice(0, 1).digest() not in tried.rows
        if is_new or filler > 2 * tried.filler:
            row = rows.slice(0, 1).singles()[0]
            compare = self._cuts_at_two_lengths if is_refused else self._compare_with_unpadded
            tried.cuts = compare(found, row.repeated(found.min_rows), own, padded)
            tried.filler = max(filler, tried.filler)
            tried.rows.add(row.digest())
        return tried.cuts

    def _compare_with_unpadded(
        self, found: Findings, rows: Rows, own: Lengths, padded: Lengths
    ) -> Cuts:
        longer = self._padder.padded([rows], padded)
        plain, filled = (self._trials.run(found, each)[0] for each in (rows, longer))
        errors = [x for x in (plain, filled) if isinstance(x, Exception)]
        if len(errors) == 2 or any(map(is_out_of_memory, errors)):  # the trial shows nothing
            raise Replan(ALONE, lasting=False)
        if isinstance(plain, Exception):
            found.refused_lengths.add(own)
            raise Replan(found.rules)
        if isinstance(filled, Exception):
            raise self._forbid_padding(found, rows.layout)
        if (cuts := _cuts_between(plain, filled, own, padded)) is None:
            raise self._forbid_padding(found, rows.layout, _CHANGES_SHAPES)

        found.fixed_sizes |= {n for x in filled.outputs().values() for n in x.shape[1:]} - {*padded}

        def cut(answer: Answer | Exception) -> Values:
            values = row_of(answer, 0)
            for path, axes in zip(trees.paths(plain.tree), cuts, strict=True):
                for axis, source in axes if path in values else ():
                    span = self._padder.span(own[source], padded[source])
                    values[path] = values[path][(slice(None),) * axis + (span,)]
            return values

        def again() -> tuple[Values, Values]:
            one, other = self._trials.run(found, rows, longer)
            return row_of(one, 0), cut(other)

        if self._trials.differ(
            (plain.row(0), cut(filled)), again, plain.half_precision, same_size=False
        ):
            raise self._forbid_padding(found, rows.layout)
        return [[]] if plain.ragged else cuts  # ragged elements travel as one leaf

    def _cuts_at_two_lengths(
        self, found: Findings, rows: Rows, own: Lengths, padded: Lengths
    ) -> Cuts | None:
        """The model fails unpadded, so there is no answer to compare with.

        Another padded length still shows which of its leaves have that length only by chance.
        """
        if self._options.unpad is not True:
            return None
        half, double = (tuple([int(x * factor) for x in padded]) for factor in (0.5, 2))
        others = [half] if all(x >= y for x, y in zip(half, own, strict=True)) else []
        if self._device == "cpu":  # elsewhere a position that is out of range is fatal
            others.append(double)
        for other in others:
            batches = [self._padder.padded([rows], length) for length in (other, padded)]
            one, two = self._trials.run(found, *batches)
            if isinstance(one, Answer) and isinstance(two, Answer):
                return _cuts_between(one, two, other, padded)
        return None

    def _forbid_padding(self, found: Findings, layout: Layout, why: str = _SHOWS) -> Replan:
        self._known.restrict(found, layout, why, unpadded=True)
        return Replan(found.rules)


def _cuts_between(short: Answer, long: Answer, own: Lengths, padded: Lengths) -> Cuts | None:
    """The axes that have gone from one length to the other; `None` if anything else has changed."""
    if short.tree != long.tree:
        return None
    pairs, cuts = list(zip(own, padded, strict=True)), []
    for path, one in short.outputs().items():
        other = long.leaves[path]
        if one.ndim != other.ndim or (short.ragged and one.shape != other.shape):
            return None
        sizes = enumerate(zip(one.shape[1:], other.shape[1:], strict=True))
        grown = [(axis, pair) for axis, pair in sizes if pair[0] != pair[1]]
        if any(pair not in pairs for _, pair in grown):
            return None
        cuts.append([(axis, pairs.index(pair)) for axis, pair in grown])
    return cuts


class _PaddedFlight(msgspec.Struct):
    """A flight whose output needs a last step on the host."""

    flight: Flight
    finish: Callable[[Output], Output]

    @property
    def layout(self) -> Layout:
        return self.flight.layout

    def done(self) -> bool:
        return self.flight.done()

    def result(self) -> Output:
        return self.finish(self.flight.result())
