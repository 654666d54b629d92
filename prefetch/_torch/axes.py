"""Whether an output's first axis is the batch's, where its size may match only by chance.

One layout seen at two batch sizes settles it. Until then, an output that leaves room for doubt
costs one pass at another size.
"""

from collections.abc import Callable, Iterator

from prefetch._data import tree as trees
from prefetch._data.layout import Layout
from prefetch._data.memo import make_room
from prefetch._data.tree import Path, Tree

_SETTLED = -1
_RAGGED = "For a list with one element per row, as a detector returns, pass ragged=True."


class MisalignedError(ValueError):
    """A leaf's first axis does not have the batch's size."""

    def __init__(self, tree: Tree, path: Path, shape: tuple[int, ...], rows: int) -> None:
        self.tree, self.path, self.shape = tree, path, shape
        found = f"has {shape[0]} rows" if shape else "has no batch axis"
        if any(path[: len(place)] == place for place in _lists_of(rows, tree)):
            fix = _RAGGED
        elif rows in shape:
            axis = shape.index(rows)
            fix = f"If the batch is its axis {axis}, return it as .movedim({axis}, 0), in forward=."
            fix += " A model for sessions needs no change, but takes no example=." * (axis == 1)
        else:
            fix = "Every leaf needs the batch as its first axis; forward= can expand or drop one."
        super().__init__(f"{trees.spell('output', path)} {found}; expected {rows}. {fix}")


class Axes:
    def __init__(self, max_batch: int) -> None:
        self.doubt: tuple[bytes, Layout, int] | None = None  # about the last pass
        self._sizes: dict[bytes, int] = {}  # by layout: the one batch size seen, or `_SETTLED`
        self.cleared: object = None  # the last pass, if it left no doubt
        self._max_batch = max_batch
        self._verdicts: dict[tuple[bytes, int], str] = {}
        self._refused_sizes: set[int] = set()  # of first axes
        self._batched: set[Tree] = set()  # whose leaves have all shown that they follow the rows

    def note(self, asked: Layout, layout: Layout, size: int) -> None:
        """Raises `ValueError` for an output that was found out before."""
        key = layout.code + asked.scope if asked.constants else layout.code
        if (seen := self._sizes.get(key, size)) != size:
            if seen != _SETTLED:
                self._sizes[key] = _SETTLED
        elif verdict := self._verdicts.get((key, size)):
            raise ValueError(verdict)
        else:
            for table in self._sizes, self._verdicts, self._batched:
                make_room(table)
            self._sizes[key] = size
            if self._is_doubtful(layout, size):
                self.doubt = key, layout, size
            else:
                self._batched.add(layout.tree)
        self.cleared = None if self.doubt else (asked, layout, size)

    def refused(self, error: MisalignedError) -> None:
        """Halving the batch will go looking for that size."""
        if error.shape and error.shape[0] <= self._max_batch:
            self._refused_sizes.add(error.shape[0])
            self.cleared = None

    def _is_doubtful(self, layout: Layout, size: int) -> bool:
        if layout.tree.children and any(True for _ in _lists_of(size, layout.tree)):
            return self._max_batch > 1
        shapes = [leaf.shape for leaf in layout.leaves]
        if size > 1 and len(shapes) > 1 and layout.tree not in self._batched:
            return True  # one may have no batch axis, as a policy's log_std
        return size > 1 and (size in self._refused_sizes or any(size in each for each in shapes))

    def settle(self, probe: Callable[[int], Layout | Exception]) -> None:
        """`probe` runs the model at a size. Raises `ValueError` if the doubt was right."""
        if self.doubt is None:
            return
        (key, layout, size), self.doubt = self.doubt, None
        # One row is the last choice: many a model squeezes it away.
        other = 2 if size != 2 else 3 if self._max_batch > 2 else 1
        outcome, verdict = probe(other), None
        if isinstance(outcome, (Layout, MisalignedError)):
            for place in set(_lists_of(size, layout.tree)) & set(_lists_of(other, outcome.tree)):
                verdict = f"{trees.spell('output', place)} grows with the batch. {_RAGGED}"
        if isinstance(outcome, MisalignedError) and outcome.shape[:1] == (size,):
            verdict = verdict or f"the batch is not the first axis: with {other} rows, {outcome}"
        if verdict:
            self._verdicts[key, size] = verdict
            raise ValueError(verdict)
        self._sizes[key] = _SETTLED
        self._batched.add(layout.tree)


def _lists_of(length: int, tree: Tree, place: Path = ()) -> Iterator[Path]:
    if tree.kind in ("list", "tuple") and len(tree.children) == length:
        yield place
    for step, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from _lists_of(length, child, (*place, step))
