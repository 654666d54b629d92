"""Graphs are trusted only after they have matched the eager model, on inputs that the user gave.

An invented input could hold a bad index or length, and the device assert that follows would end
CUDA for the whole process.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from prefetch._data import leaves
from prefetch._data.layout import Array
from prefetch._data.rows import Rows
from prefetch._torch.outputs import Output

_DRAWS = 8
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_ACROSS_SIZES = 2e-2  # of a leaf's largest value: other batch sizes use other kernels

Run = Callable[[], Output]
RunRows = Callable[[int], Output]  # given the batch size, with one sample in every row


def other_row(parts: Iterable[Rows], example: Rows) -> Rows | None:
    """The first row that is not the example."""
    (known,) = example.singles()
    for part in parts:
        for place in range(part.count):
            if (row := part.slice(place, place + 1).singles()[0]).leaves != known.leaves:
                return row
    return None


def holds_at_every_size(sizes: Iterable[int], eager: RunRows, replay: RunRows) -> bool:
    """One eager row stands for all sizes where it can: a large pass needs memory of its own."""
    one_row = eager(1)
    for size in sizes:
        replayed = functools.partial(replay, size)
        if size > 1 and holds(one_row, functools.partial(eager, 1), replayed, _ACROSS_SIZES):
            continue
        if not holds(eager(size), functools.partial(eager, size), replayed):
            return False
    return True


def holds(expected: Output, eager: Run, replay: Run, slack: float = 0.0) -> bool:
    """Whether each leaf of a replay equals the eager one, or is random."""
    first = replay()
    if first.rows.layout.code != expected.rows.layout.code:
        return False
    doubtful = _differing(expected, first, slack)
    for _ in range(_DRAWS):
        if doubtful:  # a frozen value never varies
            doubtful -= _differing(replay(), first)
    for _ in range(_DRAWS):
        if doubtful:  # the expected value may have been a rare random outcome
            doubtful &= _differing(eager(), first, slack)
    return not doubtful


def _differing(expected: Output, found: Output, slack: float = 0.0) -> set[int]:
    """The indices of the leaves that differ."""
    differing = set()
    pairs = zip(expected.rows.layout.leaves, _values(expected), _values(found), strict=True)
    for index, (leaf, wanted, given) in enumerate(pairs):
        tolerance = _HALF_TOLERANCE if leaf.dtype in ("float16", "bfloat16") else _TOLERANCE
        margin = tolerance
        if slack and wanted.dtype.kind in "fc":
            margin += slack * float(abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if not np.allclose(given, wanted, rtol=tolerance, atol=margin, equal_nan=True):
            differing.add(index)
    return differing


def _values(output: Output) -> list[Array]:
    return [
        leaves.widen(array) if leaf.dtype == "bfloat16" else array
        for array, leaf in zip(output.rows.arrays(), output.rows.layout.leaves, strict=True)
    ]
