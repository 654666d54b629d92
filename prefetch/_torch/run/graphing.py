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
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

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
from prefetch._torch.model.scratch import Scratch
from prefetch._torch.model.watch import Footprint
from prefetch._torch.run.forward import Forward
from prefetch._torch.run.trials import Findings, Trials
from prefetch._torch.states import RowState, States, StaticStates
from prefetch._torch.tensors import is_out_of_memory, memory_of

_MOST_KINDS_OF_STEP = 4  # since each capture holds up the calls, and takes memory
_LARGEST_STATE = 64 << 20  # bytes in a full batch; a capture takes several times as much
# An engine shows one warning for each first line, so the reason follows on a second.
_RUNS_EAGERLY = "prefetch: CUDA graph capture failed, so the model runs eagerly.\n"
_DIFFERS = "A replay differs from the eager result"
_DRAWS_ON_THE_HOST = (
    "The model draws random numbers on the CPU, and a graph would repeat one outcome. Draw them "
    "with torch on the model's device, and choose with torch.where. If they change no answer, pass "
    "check=False."
)
_REPLACES = (
    "Each pass reads a tensor that the one before it has made, as with a cache that has room for "
    "fewer shapes than a pass needs."
)
_OVERWRITES = (
    "The model has overwritten a tensor that a graph of another shape reads. Have it make a new "
    "tensor for each shape."
)
_OUTSIDE = "a tensor that is cached outside the module"  # among the names of what has changed


class _UnfitError(Exception):
    """Says why graphs can't stand in for the model."""


class Sample(NamedTuple):
    """One row as it runs, padded and cast, and for a session's step the state that goes with it."""

    row: Rows
    found: Findings
    state: RowState | None = None

    @property
    def kind(self) -> Kind:
        return self.row.layout.code, self.state.form if self.state else ()


class _Snapshot(NamedTuple):
    """All that a pass of some size takes from outside its batch. Memory is known by its address."""

    size: int  # at which a pass has the model make the same again, after an update
    baked: Baked
    used: dict[int, torch.UntypedStorage]  # also what a closure or a global holds
    only_read: set[int]

    def is_like(self, other: "_Snapshot") -> bool:
        return self.used.keys() == other.used.keys() and self.baked.is_like(other.baked)

    def outside_the_module(self) -> set[int]:
        return self.used.keys() - set(map(memory_of, self.baked.tensors()))


class _Captured(NamedTuple):
    """The graphs of one kind of batch."""

    example: Sample
    sizes: list[int]
    snapshots: list[_Snapshot]
    may_draw: bool
    is_private: bool  # They read only tensors that nobody but the engine has.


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
        self._options, self._sizes_for, self._warn = options, sizes_for, warn
        self._captured: dict[Kind, _Captured] = {}
        self._unverified: set[Kind] = set()  # that have met no other row than their example's
        # The layouts, with their states' shapes, whose passes overwrite nothing that a graph reads.
        self._harmless: set[tuple[bytes, object]] = set()
        self._first_steps: dict[Kind, Sample] = {}
        self._later_steps: dict[Kind, tuple[Sample, Sample]] = {}  # each after its kind's first

    def launch(self, parts: list[Rows], rows: int, size: int, states: States | None) -> SlotFlight:
        """As the pipeline's, but no batch gets to a graph that is in doubt for it."""
        self.look_for_overwrites(parts, states)
        may_replay = not self._unverified or self._verify_on_another_row(parts, states)
        return self._pipeline.launch(parts, rows, size, states, may_replay)

    # ---- Capturing

    def capture(self, example: Sample) -> None:
        """Captures and verifies graphs for such samples, unless there are some; or else warns."""
        if not compat.CAN_GRAPH:
            self._warn("prefetch: cuda_graphs needs torch 2.11, so the model runs eagerly.")
        elif example.kind not in self._captured:
            self._try(example.kind, functools.partial(self._capture, example))

    def _try(self, kind: Kind, work: Callable[[], None]) -> None:
        try:
            return work()
        except BrokenError:
            raise
        except Exception as error:
            reason = str(error) if type(error) is _UnfitError else explain_failed_capture(error)
        # This is outside the handler, whose traceback would keep the attempt's memory.
        return self._give_up({kind}, reason)

    def _capture(self, example: Sample) -> None:
        pipeline, (row, found, state), check = self._pipeline, example, self._options.check
        pipeline.drain()
        draws = self._trials.draws(found, row) if check else set()
        if "cpu" in draws:
            raise _UnfitError(_DRAWS_ON_THE_HOST)
        sizes, may_draw = self._sizes_for(row.layout), bool(draws) or not (check and found.watched)
        comparison, outputs = self._comparison(example, may_draw), dict[int, Layout]()

        def snapshot(size: int) -> _Snapshot:
            outputs[size], answer = self._run(example, size, may_replay=False)
            comparison.note(size, answer)
            return self._snapshot(example, size)

        # Most models read the same at every size, so that one row can stand for all. That spares
        # them an eager pass before each capture, which needs memory beside that of the graphs.
        shared = snapshot(sizes[-1])
        is_shared = all(shared.is_like(snapshot(size)) for size in reversed(sizes[:-1]))
        snapshots = {1: shared._replace(size=1)} if is_shared else {}

        def prepare(size: int, larger: StaticStates | None) -> tuple[Layout, StaticStates | None]:
            if not is_shared:
                snapshots[size] = snapshot(size)
            return outputs[size], state.static(size, larger) if state else None

        pipeline.graphs.capture(row.layout, sizes, prepare)
        pipeline.drain()  # torch sets up a graph's random state on the stream of its capture
        kept = list(snapshots.values())
        is_private = self._is_all_seen(example) and not any(x.outside_the_module() for x in kept)
        self._captured[example.kind] = _Captured(example, sizes, kept, may_draw, is_private)
        self._unverified.add(example.kind)
        self._harmless = {(code, tuple(x for x, _ in form)) for code, form in self._captured}
        self._choose_the_stream()
        for _ in range(pipeline.depth):
            if not all(map(comparison.matches, sizes)):
                raise _UnfitError(f"{_DIFFERS} on the example.")
            pipeline.use_the_next_slot()

    def _snapshot(self, sample: Sample, size: int) -> _Snapshot:
        """Call it after a pass of this size, so that the model has whatever it caches for that."""
        second = Footprint(earlier=(first := Footprint()))

        def run_twice() -> None:
            for footprint in first, second:
                with self._pipeline.device_lock:
                    # Otherwise torch could cut the inputs from the large block that the last pass
                    # has freed, and this pass would need another.
                    torch.cuda.empty_cache()
                self._run_sample(sample, size, footprint if sample.found.watched else None)

        baked = Baked(self._forward.model, run_twice)
        if second.uses_leftovers:
            raise _UnfitError(_REPLACES)
        used = {x.data_ptr(): x for x in first.used}  # What has outlived the second pass is kept.
        return _Snapshot(size, baked, used, used.keys() - {x.data_ptr() for x in first.written})

    def _is_all_seen(self, example: Sample) -> bool:
        """Whether a footprint shows all that a pass reads."""
        with self._pipeline.device_lock:
            scratch = Scratch(self._forward.call_for(example.row.layout.target))
        return example.found.watched and not scratch.has_compiled_parts

    def _choose_the_stream(self) -> None:
        are_private = all(captured.is_private for captured in self._captured.values())
        self._pipeline.replays_in_private = are_private and self._forward.model.is_a_copy

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Afterwards the model is as it was. A graph is dropped if that undoes what it reads."""
        with rewinding(self._forward.model) as written:
            yield
        self._drop_the_readers_of(written)

    # ---- Sessions, whose own steps are the examples

    def note_a_step(self, rows: Rows, states: States, found: Findings, output: Layout) -> None:
        """Call it after a step's launch. A kind is captured once a step has made its state.

        Its first step then serves as the other sample, which shows a graph that ignores the state.
        """
        layout, kind = rows.layout, (rows.layout.code, states.form)

        def sample() -> Sample:
            with self._pipeline.device_lock:
                return Sample(rows.slice(0, 1).singles()[0], found, RowState(states, layout))

        if kind in self._unverified:
            if any(rows.slice(0, 1).unlike(self._captured[kind].example.row)):
                self._try(kind, lambda: self._verify(sample()))
        elif kind in self._later_steps or not self._is_worth_graphs(layout, states, output):
            return
        elif kind not in self._first_steps:
            clear_if_full(self._first_steps, 4 * _MOST_KINDS_OF_STEP)
            self._first_steps[kind] = sample()
        elif not states.steps[0].before.given:
            self._later_steps[kind] = samples = self._first_steps.pop(kind), sample()
            self._try(kind, functools.partial(self._capture_steps, *samples))

    def _is_worth_graphs(self, layout: Layout, states: States, output: Layout) -> bool:
        if len(self._later_steps) >= _MOST_KINDS_OF_STEP or not states.keeps_its_form():
            return False
        is_frozen = layout.target and layout.target.weights
        size = self._options.max_batch * sum(math.prod(x) * y.itemsize for x, y in states.form)
        return not (is_frozen or layout.texts or output.texts or size > _LARGEST_STATE)

    def capture_steps_again(self) -> None:
        """For the kinds of step whose graphs have been dropped, or could not be captured."""
        for kind, samples in self._later_steps.items():
            if kind not in self._captured:
                self._try(kind, functools.partial(self._capture_steps, *samples))

    def _capture_steps(self, first: Sample, example: Sample) -> None:
        row, found, state = example
        with self._pipeline.device_lock:
            step = state and state.repeated(1).steps[0]
        with found.trying(step):
            rewinds = self._options.check and self._trials.changes_itself(found, row)
            with self.rewinding() if rewinds else contextlib.nullcontext():
                self.capture(example)
                if example.kind in self._captured:
                    self._verify(first)
        with self._pipeline.device_lock:
            torch.cuda.empty_cache()  # The comparisons have left states of every size there.

    # ---- Verifying

    def _verify_on_another_row(self, parts: list[Rows], states: States | None) -> bool:
        """A graph that ignores its input is right on the example. Returns whether any may replay.

        Steps with another row run eagerly, and `note_a_step` verifies one with its own state.
        """
        for kind in [kind for kind in self._unverified if kind[0] == parts[0].layout.code]:
            example = self._captured[kind].example
            others = (row for part in parts if part.count for row in part.unlike(example.row))
            if (row := next(others, None)) is not None:
                if states:
                    return False
                self._verify(example._replace(row=row))
        return True

    def _verify(self, sample: Sample) -> None:
        captured = self._captured[sample.kind]
        comparison = self._comparison(sample, captured.may_draw)
        try:
            is_sound = all(comparison.matches(size, by_one_row=True) for size in captured.sizes)
            reason = None if is_sound else f"{_DIFFERS} on a second input."
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            reason = "There was no memory left to compare a replay with the eager result."
        if reason:
            self._give_up({sample.kind}, reason)
        elif any(sample.row.unlike(captured.example.row)):
            self._unverified.discard(sample.kind)

    def _comparison(self, sample: Sample, may_draw: bool) -> Comparison:
        return Comparison(lambda size, replays: self._run(sample, size, replays)[1], may_draw)

    # ---- Passes that no caller has asked for

    def _run(self, sample: Sample, size: int, may_replay: bool) -> tuple[Layout, Answer]:
        """Runs the sample in every row. The answer ends with the leaves of a new state."""
        pipeline, states = self._pipeline, self._states_of(sample, size)
        rows = pipeline.launch([sample.row] * size, size, size, states, may_replay).result().rows
        answer = [(x.dtype, y) for x, y in zip(rows.layout.leaves, rows.arrays(), strict=True)]
        if states:
            with pipeline.device_lock:
                new = list(map(tensors.read, states.steps[0].after.tensors))
            answer += [(dtype, np.moveaxis(x, states.axis, 0)) for dtype, x in new]
        return rows.layout, answer

    def _states_of(self, sample: Sample, size: int) -> States | None:
        if sample.state is None:
            return None
        with self._pipeline.device_lock:
            return sample.state.repeated(size)

    def _run_sample(self, sample: Sample, size: int, footprint: Footprint | None = None) -> None:
        self._run_uncompiled(sample.row.repeated(size), self._states_of(sample, size), footprint)

    def _run_uncompiled(self, rows: Rows, states: States | None, watch: Footprint | None) -> None:
        forward, layout = self._forward, rows.layout
        with self._pipeline.device_lock:
            inputs = forward.inputs_from(rows)
            if watch:
                watch.leave_out([inputs, states and states.steps[0].before.tensors])
            with watch or contextlib.nullcontext():
                forward.output(layout, inputs, rows.count, states, forward.call_for(layout.target))

    # ---- Keeping them right

    def look_for_overwrites(self, parts: list[Rows], states: States | None) -> None:
        """Call it before any batch. The first of a shape gets one more pass, which is watched.

        That shows a model that refills in place what it had cached for a graph's shape.
        """
        layout = parts[0].layout
        shape = layout.code, states.shapes if states else ()
        if not self._captured or shape in self._harmless or (layout.target and layout.target.reads):
            return
        footprint, rows = Footprint(), next(part for part in parts if part.count)
        # All rows get the first one's state here, so there must be no others.
        alike = states and States(states.steps[:1], states.axis, states.device, alike=True)
        with contextlib.suppress(Exception):  # The batch's own pass will raise it too.
            self._run_uncompiled(rows.slice(0, 1) if alike else rows, alike, footprint)
            clear_if_full(self._harmless)
            self._harmless.add(shape)
        self._drop_the_readers_of({storage.data_ptr() for storage in footprint.written})

    def refill(self) -> list[str]:
        """After an update, gives the graphs' tensors their new values, as `Baked.refill` does."""
        changed = []
        for captured in self._captured.values():
            for snapshot in captured.snapshots:
                run = functools.partial(self._run_sample, captured.example, snapshot.size)
                changed += snapshot.baked.refill(run, self._pipeline.device_lock)
                # An update can't refill these, but the model may have dropped them for new ones.
                if outside := snapshot.outside_the_module():
                    run(footprint := Footprint())
                    if not outside <= {storage.data_ptr() for storage in footprint.used}:
                        changed.append(_OUTSIDE)
        return changed

    def drop_all(self) -> bool:
        """Returns whether there were any graphs."""
        if kinds := set(self._captured):
            self._drop(kinds)
        return bool(kinds)

    def _drop_the_readers_of(self, written: set[int]) -> None:
        if kinds := {
            kind
            for kind, captured in self._captured.items()
            if any(written & snapshot.only_read for snapshot in captured.snapshots)
        }:
            self._give_up(kinds, _OVERWRITES)

    def _give_up(self, kinds: set[Kind], reason: str) -> None:
        self._drop(kinds)
        self._warn(_RUNS_EAGERLY + reason)

    def _drop(self, kinds: set[Kind]) -> None:
        self._pipeline.keep_only_graphs(self._captured.keys() - kinds)
        # Only now may the tensors go, which a replay in flight has been reading.
        self._captured = {kind: x for kind, x in self._captured.items() if kind not in kinds}
        self._unverified -= kinds
        self._choose_the_stream()
