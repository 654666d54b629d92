"""Finds the least casting and padding with which a model takes a kind of call.

A sample reaches the model as it is, and is changed only if the model raises on it.
"""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from prefetch._data import padding
from prefetch._data.layout import Casts, Layout, candidate_casts, clear_if_full, milder_casts
from prefetch._data.padding import Lengths, Padder
from prefetch._data.rows import Rows
from prefetch._torch import memory
from prefetch._torch.findings import Findings, Setup
from prefetch._torch.forward import Forward
from prefetch._torch.trials import Answer, Trials

_MOST_LEAVES_TRIED = 8  # for a milder cast


class Adapter:
    def __init__(self, forward: Forward, trials: Trials, padder: Padder, casts: bool) -> None:
        """`casts` says that the user has left the dtype to the engine."""
        self._forward, self._trials, self._padder, self._casts = forward, trials, padder, casts

    def fit(self, found: Findings, *batches: Rows) -> list[Answer | Exception]:
        """Runs the batches in the first way that the model takes the first one in, and notes that.

        If there is none, all get the error of the last way.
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
                if memory.is_exhausted(answers[0]):
                    break
                continue
            if casts != found.casts or not found.fitted:
                found.casts = self._mildest(setup, padded[0])
            found.watched, found.fitted = watched, True
            if length != own:
                clear_if_full(found.refused_lengths)
                found.refused_lengths.add(own)
            return answers if found.casts == casts else self._trials.run(found, *padded)
        if not found.fitted:  # so that the call gets its own error, and not one about a dtype
            found.casts = candidates[-1]
        return answers

    def refit(self, found: Findings, parts: Sequence[Rows]) -> bool:
        """After a pass has failed: whether there is another way to try its rows in."""
        rows = max(parts, key=lambda part: (part.count > 0, self._padder.lengths(part.layout)))
        before, own = (found.casts, len(found.refused_lengths)), self._padder.lengths(rows.layout)
        may_cast = len({found.casts, *self._candidates(found, rows.layout)[-1:]}) > 1
        may_pad = own != padding.usual(own) and own not in found.refused_lengths
        if may_cast or may_pad:
            self.fit(found, rows.slice(0, min(2, rows.count)))
        return (found.casts, len(found.refused_lengths)) != before

    def length_for(self, found: Findings, rows: Rows) -> Lengths:
        own = self._padder.lengths(rows.layout)
        return padding.usual(own) if own in found.refused_lengths else own

    def padded_if_needed(self, found: Findings, rows: Rows) -> Rows:
        return self._padder.padded([rows], self.length_for(found, rows))

    def _candidates(self, found: Findings, layout: Layout) -> list[Casts]:
        if not self._casts:
            return [found.casts]
        floats = self._forward.model_for(layout.target).floats
        every = candidate_casts(found.dtypes_of(layout), floats)
        # What it has needed once stays, so that its answers don't change their precision.
        return list(dict.fromkeys([found.casts, *every[1:]])) if found.fitted else every

    def _mildest(self, setup: Setup, rows: Rows) -> Casts:
        """An observation may need a cast that would ruin the timestamp beside it."""
        casts, dtypes = setup.casts, setup.dtypes_of(rows.layout)
        if not (self._casts and 1 < sum(map(bool, casts)) <= _MOST_LEAVES_TRIED):
            return casts
        for index in range(len(dtypes)):
            for milder in filter(None, milder_casts(dtypes, casts, index)):
                if isinstance(self._trials.run(replace(setup, casts=milder), rows)[0], Answer):
                    casts = milder
                    break
        return casts
