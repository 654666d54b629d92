"""Decides which batches replay CUDA graphs, and keeps those graphs right.

A graph is trusted only after it has matched the eager model on the example, and on the first other
sample that comes. An invented input could hold a bad index or length, and the device assert that
follows would end CUDA for the whole process.

A graph reads tensors by their addresses. A model may cache one by the shape of its input, as rotary
embeddings do. So a graph keeps alive what its pass has read, and is dropped if a pass of another
shape overwrites that.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from prefetch._data import tensors
from prefetch._data.errors import BrokenError
from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.options import Options
from prefetch._data.rows import Rows
from prefetch._system import compat
from prefetch._torch.cuda.comparison import Answer, Comparison
from prefetch._torch.cuda.graphs import Kind, explain_failed_capture
from prefetch._torch.cuda.pipeline import CudaPipeline
from prefetch._torch.cuda.slot import SlotFlight
from prefetch._torch.model.baked import Baked
from prefetch._torch.model.rewinding import rewinding
from prefetch._torch.model.watch import Footprint
from prefetch._torch.run.forward import Forward
from prefetch._torch.run.trials import Findings, Trials
from prefetch._torch.states import RowState, States, StaticStates
from prefetch._torch.tensors import is_out_of_memory, memory_of

_MOST_KINDS_OF_STEP = 4  # since each capture holds up the calls, and takes memory
# An engine shows one warning for each first line, so the reason follows on a second.
_RUNS_EAGERLY = "prefetch: CUDA graph capture failed, so the model runs eagerly.\n"
_DIFFERS = "A replay differs from the eager result"
_DRAWS_ON_THE_HOST = (
    "The model draws random numbers on the CPU, and a graph would repeat one outcome. Draw them "
    "with torch on the model's device, and choose with torch.where."
)
_OVERWRITES = (
    "The model has overwritten a tensor that a graph of another shape reads. Have it make a new "
    "tensor for each shape."
)


class Sample(NamedTuple):
    """One row as it runs, padded and cast, and for a session's step the state that goes with it."""

    row: Rows
    found: Findings
    state: RowState | None = None

    @property
    def kind(self) -> Kind:
        return self.row.layout.code, self.state.form if self.state else ()


class _Snapshot(NamedTuple):
    """All that a pass of one size takes from outside its batch."""

    size: int
    baked: Baked
    used: dict[int, torch.Tensor]  # by memory, also those that a closure or a global holds
    tables: list[torch.Tensor]  # those of them that no pass may write to

    def is_like(self, other: "_Snapshot") -> bool:
        return self.used.keys() == other.used.keys() and self.baked.is_like(other.baked)


class _Captured(msgspec.Struct):
    """The graphs of one kind of batch."""

    example: Sample
    sizes: list[int]
    may_draw: bool
    snapshots: list[_Snapshot]

    def tables(self) -> list[torch.Tensor]:
        return [table for snapshot in self.snapshots for table in snapshot.tables]


class Grapher:
    """Stands between a replica's batches and its CUDA pipeline, if `cuda_graphs` is on."""

    def __init__(
        self,
        pipeline: CudaPipeline,
        forward: Forward,
        trials: Trials,
        options: Options,
        sizes_for: Callable[[Layout], list[int]],
        warn: Callable[[str], None],
    ) -> None:
        """`sizes_for` lists the sizes at which batches of a layout run, in rising order."""
        self._pipeline, self._forward, self._trials = pipeline, forward, trials
        self._checks, self._sizes_for, self._warn = options.check, sizes_for, warn
        self._captured: dict[Kind, _Captured] = {}
        self._unverified: set[Kind] = set()  # that have met no other row than their example's
        self._overwritten: set[Kind] = set()  # to be dropped before the next batch
        self._first_steps: dict[Kind, Sample] = {}
        # The first step of each kind that has been captured, and the later one that it was on.
        self._steps: dict[Kind, tuple[Sample, Sample]] = {}

    def launch(self, parts: list[Rows], rows: int, size: int, states: States | None) -> SlotFlight:
        """As the pipeline's, but no batch gets to a graph that is in doubt for it."""
        if self._unverified:
            self._verify_on_another_row(parts, states)
        if self._overwritten:
            self._drop_the_overwritten()
        return self._pipeline.launch(parts, rows, size, states)

    # ---- Capturing

    def capture(self, example: Sample) -> None:
        """Captures and verifies graphs for such samples, unless there are some; or else warns."""
        self._drop_the_overwritten()
        if example.kind in self._captured:
            return
        if not compat.CAN_GRAPH:
            self._warn("prefetch: cuda_graphs needs torch 2.11, so the model runs eagerly.")
            return
        try:
            reason = self._capture(example)
        except BrokenError:
            raise
        except Exception as error:
            reason = explain_failed_capture(error)
        if reason:
            self._give_up({example.kind}, reason)

    def _capture(self, example: Sample) -> str | None:
        """Returns why the graphs are no good, if they are not."""
        pipeline, layout = self._pipeline, example.row.layout
        pipeline.drain()
        is_known = self._checks and example.found.watched
        draws = self._trials.draws(example.found, example.row) if self._checks else set()
        if "cpu" in draws:
            return _DRAWS_ON_THE_HOST
        sizes, may_draw = self._sizes_for(layout), bool(draws) or not is_known
        comparison, outputs = self._comparison(example, may_draw), dict[int, Layout]()

        def snapshot(size: int) -> _Snapshot:
            outputs[size], answer = self._run(example, size, may_replay=False)
            comparison.note(size, answer)
            return self._snapshot(example, size)

        # Most models read the same at every size. That spares them an eager pass before each
        # capture, which needs memory beside that of the graphs.
        shared = snapshot(sizes[-1])
        is_shared = all(shared.is_like(snapshot(size)) for size in sizes[-2::-1])
        snapshots = {1: shared._replace(size=1)} if is_shared else {}

        def prepare(size: int) -> tuple[Layout, StaticStates | None]:
            if not is_shared:
                snapshots[size] = snapshot(size)
            return outputs[size], example.state.static(size) if example.state else None

        pipeline.graphs.capture(layout, sizes, prepare)
        pipeline.drain()  # torch sets up a graph's random state on the stream of its capture
        self._captured[example.kind] = _Captured(example, sizes, may_draw, [*snapshots.values()])
        self._unverified.add(example.kind)
        self._choose_the_stream()
        for _ in range(pipeline.depth):
            if not all(map(comparison.matches, sizes)):
                return f"{_DIFFERS} on the example."
            pipeline.use_the_next_slot()
        return None

    def _snapshot(self, sample: Sample, size: int) -> _Snapshot:
        """Call it after a pass of this size, so that the model has whatever it caches for that."""
        with self._pipeline.device_lock:
            # Otherwise the inputs could be cut from the last pass's block, and spoil it for this.
            torch.cuda.empty_cache()
        footprint = Footprint()
        watched = footprint if sample.found.watched else None
        baked = Baked(self._forward.model, lambda: self._run_uncompiled(sample, size, watched))
        return _Snapshot(size, baked, footprint.used, footprint.tables())

    def _choose_the_stream(self) -> None:
        def reads_only_its_own(captured: _Captured) -> bool:
            return captured.example.found.watched and all(
                each.used.keys() <= set(map(memory_of, each.baked.tensors()))
                for each in captured.snapshots
            )

        is_apart = all(map(reads_only_its_own, self._captured.values()))
        self._pipeline.replays_in_private = is_apart and self._forward.model.is_a_copy

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Afterwards the model is as it was, and any graph for which that is wrong is dropped."""
        written = set[int]()
        with rewinding(self._forward.model, written):
            yield
        for kind, captured in self._captured.items():
            if not written.isdisjoint(map(memory_of, captured.tables())):
                self._overwritten.add(kind)
        self._drop_the_overwritten()

    # ---- Sessions, whose own steps are the examples

    def note_a_step(self, rows: Rows, states: States, found: Findings, output: Layout) -> None:
        """Call it after a step's launch. A kind is captured once a step has made its state.

        Its first step then serves as the other sample, which shows a graph that ignores the state.
        """
        layout, kind = rows.layout, (rows.layout.code, states.form)
        if kind in self._steps or len(self._steps) >= _MOST_KINDS_OF_STEP:
            return
        is_frozen = layout.target and layout.target.weights
        if is_frozen or layout.texts or output.texts or not states.keeps_its_form():
            return
        first = self._first_steps.get(kind)
        if first and states.steps[0].before.given:
            return
        with self._pipeline.device_lock:
            sample = Sample(rows.slice(0, 1).singles()[0], found, RowState(states, layout))
        if first:
            self._steps[kind] = first, sample
            self._capture_steps(first, sample)
        else:
            clear_if_full(self._first_steps, 4 * _MOST_KINDS_OF_STEP)
            self._first_steps[kind] = sample

    def capture_steps_again(self) -> None:
        """For the kinds of step whose graphs have been dropped, or could not be captured."""
        for kind, samples in self._steps.items():
            if kind not in self._captured:
                self._capture_steps(*samples)

    def _capture_steps(self, first: Sample, example: Sample) -> None:
        assert example.state
        with self._pipeline.device_lock:
            step = example.state.repeated(1).steps[0]
        with example.found.trying(step):
            rewinds = self._checks and self._trials.changes_itself(example.found, example.row)
            with self.rewinding() if rewinds else contextlib.nullcontext():
                self.capture(example)
                if example.kind in self._captured:
                    self._verify(first)

    # ---- Verifying

    def _verify_on_another_row(self, parts: list[Rows], states: States | None) -> None:
        """A graph that ignores its input is right on the example."""
        code, shapes = parts[0].layout.code, states.shapes if states else ()
        for kind in self._unverified.copy():
            if kind[0] == code and tuple(shape for shape, _ in kind[1]) == shapes:
                example = self._captured[kind].example
                others = (x for part in parts if part.count for x in part.unlike(example.row))
                if (row := next(others, None)) is not None:
                    self._verify(example._replace(row=row))

    def _verify(self, sample: Sample) -> None:
        captured = self._captured[sample.kind]
        comparison = self._comparison(sample, captured.may_draw)
        try:
            is_sound = all(map(comparison.matches_one_row, captured.sizes))
            reason = None if is_sound else f"{_DIFFERS} on a second input."
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            reason = "There was no memory left to compare a replay with the eager result."
        if reason:
            self._give_up({sample.kind}, reason)
        elif sample.row.leaves != captured.example.row.leaves:
            self._unverified.discard(sample.kind)

    def _comparison(self, sample: Sample, may_draw: bool) -> Comparison:
        return Comparison(lambda size, replays: self._run(sample, size, replays)[1], may_draw)

    def _run(self, sample: Sample, size: int, may_replay: bool) -> tuple[Layout, Answer]:
        """Runs the sample in every row. The answer ends with the leaves of a new state."""
        pipeline, states = self._pipeline, None
        if sample.state:
            with pipeline.device_lock:
                states = sample.state.repeated(size)
        rows = pipeline.launch([sample.row] * size, size, size, states, may_replay).result().rows
        answer = [(x.dtype, y) for x, y in zip(rows.layout.leaves, rows.arrays(), strict=True)]
        if states:
            with pipeline.device_lock:
                new = list(map(tensors.read, states.steps[0].after.tensors))
            answer += [(dtype, np.moveaxis(x, states.axis, 0)) for dtype, x in new]
        return rows.layout, answer

    def _run_uncompiled(self, sample: Sample, size: int, watch: Footprint | None = None) -> None:
        forward, layout = self._forward, sample.row.layout
        with self._pipeline.device_lock:
            inputs = forward.inputs_from(sample.row.repeated(size))
            states = sample.state.repeated(size) if sample.state else None
            state = states.steps[0].before.tensors if states else []
            with watch.beside(inputs + state) if watch else contextlib.nullcontext():
                forward.output(layout, inputs, size, states, forward.call_for(layout.target))

    # ---- Keeping them right

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For an eager pass, which may refill in place what it had cached for another shape."""

        def writes() -> dict[Kind, int]:
            return {k: sum(map(compat.writes_to, x.tables())) for k, x in self._captured.items()}

        before = writes()
        try:
            yield
        finally:
            self._overwritten.update(x for x, count in writes().items() if count != before[x])

    def refill(self) -> list[str]:
        """After an update, gives the graphs' tensors their new values, as `Baked.refill` does."""
        return [
            name
            for captured in self._captured.values()
            for size, baked, _, _ in captured.snapshots
            for name in baked.refill(
                functools.partial(self._run_uncompiled, captured.example, size),
                self._pipeline.device_lock,
            )
        ]

    def drop_all(self) -> bool:
        """Returns whether there were any graphs."""
        if kinds := set(self._captured):
            self._drop(kinds)
        return bool(kinds)

    def _drop_the_overwritten(self) -> None:
        if self._overwritten:
            self._give_up(self._overwritten.copy(), _OVERWRITES)

    def _give_up(self, kinds: set[Kind], reason: str) -> None:
        self._drop(kinds)
        self._warn(_RUNS_EAGERLY + reason)

    def _drop(self, kinds: set[Kind]) -> None:
        self._pipeline.keep_only_graphs(self._captured.keys() - kinds)
        # Only now may the tensors go, which a replay in flight has been reading.
        self._captured = {kind: x for kind, x in self._captured.items() if kind not in kinds}
        self._unverified -= kinds
        self._overwritten -= kinds
        self._choose_the_stream()
