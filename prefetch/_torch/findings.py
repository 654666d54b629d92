"""What one replica has found out about its model, for each kind of call."""

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import msgspec

from prefetch._data.layout import Casts, Layout, Target, casts_to, clear_if_full
from prefetch._data.padding import Cuts, Lengths
from prefetch._data.rows import Rows
from prefetch._data.rules import FREE, Rules
from prefetch._data.tree import Path

_MOST_BLIND_PAIRS = 6
_MOST_SAMPLES_OF_A_METHOD = 8


class Setup(msgspec.Struct):
    """How rows of one kind reach the model."""

    casts: Casts = ()
    squeezed: frozenset[Path] = frozenset()  # the output's leaves that drop a single row's axis
    watched: bool = True  # unless the model fails under a dispatch mode
    step: Any = None  # of the session whose rows are being tried
    choices: frozenset[Path] | None = None  # those that are made for each row, once that is known

    def dtypes_of(self, layout: Layout) -> list[str]:
        """One for each place in `casts`."""
        state = self.step.given.layout.leaves if self.step else ()
        return [leaf.dtype for leaf in (*layout.leaves, *state)]


class PaddingTrials(msgspec.Struct):
    filler: int = 0  # the most that has been tried
    rows: set[int] = msgspec.field(default_factory=set)  # the hashes of those that were
    cuts: Cuts | None = None  # `None` leaves them to `unpad`


class Findings(Setup):
    target: Target = Target()
    rules: Rules = FREE
    fitted: bool = False  # the model has been seen to take it with these casts
    examined: bool = False  # on its first row
    paired: bool = False  # two copies of that row have been tried together
    fewest_rows: int = 1  # that the model takes
    witness: Rows | None = None  # that row, for as long as others are to be tried beside it
    # The hashes of the pairs that settled nothing: their two rows got the same answer, or a
    # neighbour changed only its last bits.
    blind: set[int] = msgspec.field(default_factory=set)
    pairs_left: int = _MOST_BLIND_PAIRS
    is_in_doubt: bool = False  # whether other weights might show what these do not
    sample: Rows | None = None  # as it first ran, to be tried with the other methods'
    complaint: str = ""  # why a row's share of the output can't be told
    drawless: set[object] = msgspec.field(default_factory=set)  # the constants that were watched
    refused_lengths: set[Lengths] = msgspec.field(default_factory=set)  # unless they are padded
    # By the range of lengths, and by which leaves have filler, and as much as which others.
    paddings: dict[object, PaddingTrials] = msgspec.field(default_factory=dict)
    fixed_sizes: frozenset[int] = frozenset()  # of the output's axes that filler has left alone

    @contextlib.contextmanager
    def trying(self, step: Any) -> Iterator[None]:
        """The step is not kept, since it holds its session's state."""
        before, self.step = self.step, step
        try:
            yield
        finally:
            self.step = before


class Knowledge:
    def __init__(self, dtype: str | None, warn: Callable[[str], None]) -> None:
        self._dtype, self._warn = dtype, warn
        self._kinds: dict[bytes, Findings] = {}
        self._updates = 0
        self.stateful = False
        self.cleared: dict[Layout, Findings] = {}  # whose batches can break no rule

    def of(self, layout: Layout, step: Any = None) -> Findings:
        if (found := self._kinds.get(layout.kind)) is None:
            clear_if_full(self._kinds)
            found = self._kinds[layout.kind] = Findings(target=layout.target or Target())
            if self._dtype == "bfloat16":  # callers have made every cast that NumPy can make
                found.casts = casts_to(Setup(step=step).dtypes_of(layout), "bfloat16")
        return found

    def samples_of_other_methods(self, own: Target) -> list[tuple[Findings, Rows]]:
        """The latest few of each method on the same weights, so that none crowds another out."""
        by_method: dict[str, list[tuple[Findings, Rows]]] = {}
        for found in self._kinds.values():
            target = found.target
            if found.sample and target.weights == own.weights and target.method != own.method:
                by_method.setdefault(target.method, []).append((found, found.sample))
        return [x for samples in by_method.values() for x in samples[-_MOST_SAMPLES_OF_A_METHOD:]]

    def forget_frozen_weights(self, but: Container[bytes]) -> None:
        """Findings hold samples, which would otherwise pile up with every frozen handle."""

        def is_wanted(found: Findings) -> bool:
            return not found.target.weights or found.target.weights in but

        self._kinds = {kind: found for kind, found in self._kinds.items() if is_wanted(found)}
        self.cleared = {layout: found for layout, found in self.cleared.items() if is_wanted(found)}

    def restrict(self, found: Findings, layout: Layout, why: str, **rules: bool) -> None:
        """`why` goes on from the model as its subject."""
        found.rules = msgspec.structs.replace(found.rules, **rules)
        self.stateful |= found.rules.stateful
        self.cleared.clear()
        method = layout.target.method if layout.target else ""
        subject = f"the method {method!r}" if method else "the model"
        self._warn(f"prefetch: {subject} {why}")

    def updated(self, restructured: bool) -> None:
        """A new epsilon may make a model draw, and a new flag or layer may make it do anything."""
        self._updates += 1
        is_time = self._updates.bit_count() == 1  # so ever more rarely, if the doubt stays
        for found in self._kinds.values():
            found.drawless.clear()
            if restructured or is_time:  # new weights are small, so filler may pass for rounding
                found.paddings = {}
            if restructured or (is_time and (found.is_in_doubt or found.blind)):
                found.examined, found.is_in_doubt, found.choices = False, False, None
                found.blind = set()
                found.pairs_left = _MOST_BLIND_PAIRS if restructured else 1
        self.cleared.clear()
