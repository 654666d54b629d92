"""Compares graphs with the eager model, which may itself give another answer each time."""

import itertools
from collections.abc import Callable

import numpy as np

from prefetch._data import leaves
from prefetch._data.layout import Array

_REPEATS = 8
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_ACROSS_SIZES = 2e-2  # of a leaf's largest value: other batch sizes use other kernels

Answer = list[tuple[str, Array]]  # the dtype and the values of each leaf, with the rows first
Run = Callable[[int, bool], Answer]  # runs one sample in so many rows, as a replay or eagerly


class Comparison:
    """Of one sample's passes. Only eager ones can show that a leaf is random.

    Replays that disagree show nothing of the kind: they may be reading memory that is not theirs.
    """

    def __init__(self, run: Run, may_draw: bool) -> None:
        """`may_draw` says that the model draws on its device, or that nobody has looked."""
        self._run, self._may_draw = run, may_draw
        self._eager: dict[int, list[Answer]] = {}  # by size
        self._random: set[int] = set()  # the leaves that have varied among eager passes

    def note(self, size: int, eager: Answer) -> None:
        """Takes an eager pass's answer, to compare replays with."""
        answers = self._eager.setdefault(size, [])
        answers.append(eager)
        self._random |= _differing(answers[0], eager)

    def matches(self, size: int, by_one_row: bool = False) -> bool:
        """Whether one graph of this size gives the model's answer. `run` must keep to that one.

        With `by_one_row`, one eager row stands for all where it can, since more need memory.
        """
        # Replays come before the eager passes wherever they can. Those could leave the right answer
        # in freed memory, for a broken graph to find.
        replays = [self._run(size, True)]
        for eager_size in dict.fromkeys([1, size] if by_one_row else [size]):
            if eager_size not in self._eager:
                self.note(eager_size, self._run(eager_size, False))
            eager, slack = self._eager[eager_size], 0.0 if eager_size == size else _ACROSS_SIZES
            while not self._agree(eager, replays, slack):
                if len(replays) <= _REPEATS:
                    replays.append(self._run(size, True))
                elif len(eager) <= _REPEATS:
                    self.note(eager_size, self._run(eager_size, False))
                else:
                    break
            else:
                return True
        return False

    def _agree(self, eager: list[Answer], replays: list[Answer], slack: float) -> bool:
        suspects = _differing(eager[0], replays[0], slack)
        for replay in replays[1:]:
            if suspects & self._random:
                suspects -= self._random & _differing(replays[0], replay)
        # Either answer may have been a rare outcome, such as exploring.
        for expected, found in itertools.product(eager, replays) if self._may_draw else ():
            if suspects:
                suspects &= _differing(expected, found, slack)
        return not suspects


def _differing(expected: Answer, found: Answer, slack: float = 0.0) -> set[int]:
    """The indices of the leaves that differ."""
    if _form(expected) != _form(found):
        return set(range(max(len(expected), len(found))))
    differing = set()
    for index, ((dtype, wanted), (_, given)) in enumerate(zip(expected, found, strict=True)):
        if dtype == "bfloat16":
            wanted, given = leaves.widen(wanted), leaves.widen(given)
        tolerance = margin = _HALF_TOLERANCE if dtype in ("float16", "bfloat16") else _TOLERANCE
        if slack and wanted.dtype.kind in "fc":
            margin += slack * float(abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if not np.allclose(given, wanted, rtol=tolerance, atol=margin, equal_nan=True):
            differing.add(index)
    return differing


def _form(answer: Answer) -> list[tuple[str, tuple[int, ...]]]:
    return [(dtype, values.shape[1:]) for dtype, values in answer]
