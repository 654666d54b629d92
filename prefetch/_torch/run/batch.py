"""A batch's way through one replica: its checks, its padding and casts, its size and its memory.

Most batches go straight from `launch` through `within_memory` to the pipeline, which calls `_pass`.
The rest is for sessions, for padded or cast rows, and for calls that must run alone.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import msgspec
import numpy as np
import torch

from prefetch._data import tensors
from prefetch._data.errors import BrokenError, Fault, Refused
from prefetch._data.flight import Flight, Output
from prefetch._data.layout import Layout, Target, clear_if_full, round_up
from prefetch._data.messages import Request
from prefetch._data.options import Options
from prefetch._data.padding import Padder
from prefetch._data.rows import Rows, at_one_width, cast_rows, pack_ragged
from prefetch._data.rules import ALONE, NOT_IN_PARTS, Replan
from prefetch._system.pool import Pool
from prefetch._torch.cuda.pipeline import CudaPipeline
from prefetch._torch.model.replica import Model
from prefetch._torch.model.scratch import Scratch
from prefetch._torch.model.watch import Watch
from prefetch._torch.run.adapting import Adapter, Padding, readings_without_rows
from prefetch._torch.run.checks import BatchItem, Checks
from prefetch._torch.run.forward import (
    Call,
    Forward,
    MisalignedError,
    check_batch_axis,
    flatten_lone_output,
    flatten_output,
    output_leaves,
)
from prefetch._torch.run.graphing import Grapher
from prefetch._torch.run.host import HostPipeline
from prefetch._torch.run.trials import Findings, FindingsTable, Setup, Trials
from prefetch._torch.states import States
from prefetch._torch.tensors import is_out_of_memory

Run = Callable[[list[Rows], int], Flight]
_FIRST_PROBE = 256  # passes; the memory may have been another program's, and free again by then


class BatchLauncher:
    """Checks and adapts each batch of one replica, and hands it to the device's pipeline."""

    def __init__(
        self, options: Options, device: torch.device, pool: Pool, warn: Callable[[str], None]
    ) -> None:
        """`pool` is for gathered inputs and for results."""
        self._options, self._device, self._pool, self._warn = options, device, pool, warn
        self.pipeline: HostPipeline | CudaPipeline
        self.grapher: Grapher | None = None
        if device.type == "cuda":
            self.pipeline = CudaPipeline(device, self._pass, options.max_batch, pool)
        else:
            self.pipeline = HostPipeline(device, self._pass, pool)
        # cuDNN plans, compiled code and graphs all belong to a batch size, so these use only a few.
        self.fixed_sizes = device.type == "cuda" or options.compile is not None
        self.examples: dict[bytes, Rows] = {}  # a row of each warmed-up layout
        self.row_limits = RowLimits()
        self.profiling = False
        self.found = Findings()  # of the batch in hand
        self._states: States | None = None  # of the batch in hand, if it has sessions
        self._scratch_call: Call | None = None  # runs in the model's place while it is set
        self._advice = ""  # to append to the error of a session's step
        self._checked_axes: set[Target | None] = set()  # sessions whose axis has proved right

    def load(self, model: Model) -> None:
        """Takes the model, which must be loaded after the pipeline has set this thread's device."""
        options = self._options
        self.forward = forward = Forward(model, options)
        self.known = known = FindingsTable(options.dtype, self._warn)
        self.trials = trials = Trials(forward, self.pipeline.device_lock, options.ragged)
        self._padder = padder = Padder(options.pad, options.pads_left)
        self._padding = Padding(known, trials, padder, options, self._device.type)
        self._adapter = Adapter(forward, trials, padder, casts=options.dtype == "auto")
        self._checks = Checks(known, trials, self._adapter, padder, options)
        # A ragged output is packed on the host, which no graph can do.
        wants_graphs = options.cuda_graphs and not options.ragged
        if wants_graphs and isinstance(pipeline := self.pipeline, CudaPipeline):
            self.grapher = Grapher(pipeline, forward, trials, options, self._sizes_for, self._warn)

    def launch(self, parts: list[Rows], rows: int, batch: Sequence[BatchItem]) -> Flight:
        """Starts a batch, after any checks that its kind of call still needs.

        Args:
            parts: The rows of each of the batch's items.
            rows: Their total number.
            batch: The items themselves.

        Raises:
            Replan: The batch breaks a rule of this model's, and none of its rows has run.
            Exception: Whatever the model has raised. Pass it to `diagnose`.
        """
        first, layout = batch[0], parts[0].layout
        steps = [item.session_step for item in batch] if first.session_step else None
        if not rows:
            return self._empty_result(layout)
        if steps and layout.target and layout.target.reads:  # it only reads its session's state
            self.found = Findings()
            return self._step(parts, rows, steps, self._launch)
        found, checks = self.known.cleared.get(layout), self._checks
        is_open = found and (found.reference_row or (steps and found.state_trials_left))
        if found is None or (is_open and checks.must_compare(found, batch, parts)):
            if self.known.stateful and not self.forward.frozen.always_copies:
                with self.pipeline.device_lock:
                    self.forward.frozen.copy_from_now_on()
            found = checks.clear(batch)
        self.found, flight = found, None
        is_plain = not (found.casts or steps or first.alone or self._options.pad is not None)
        try:
            if is_plain:
                flight = self.within_memory(parts, rows)
            else:
                flight = self._launch_adapted(batch, parts, rows)
        except Exception as error:
            if not self._can_retry(error, batch, parts):
                raise
        flight = flight or self._launch_adapted(batch, parts, rows)
        if not found.accepted:
            found.accepted = True
            if self._options.check:
                checks.ran_unexamined(found, layout)
        return flight

    def _can_retry(self, error: Exception, batch: Sequence[BatchItem], parts: list[Rows]) -> bool:
        """After a pass has failed, looks for other casts or padding that the model takes.

        Raises `Replan` if the batch's calls may succeed when each runs alone.
        """
        first, found = batch[0], self.found
        if isinstance(error, MisalignedError):
            may_take_it = len(batch) == 1 or any(x.request and x.request.batched for x in batch)
            if may_take_it and not (first.alone or first.session_step):
                self.pipeline.drain()
                raise Replan(ALONE, lasting=False) from None  # a batched call gets it as it is
            return False
        if isinstance(error, (Replan, Refused, BrokenError)) or is_out_of_memory(error):
            return False
        # A bad sample is the likelier cause. The scheduler halves a failed batch, so a kind of call
        # that has worked before is tried in other ways only once the sample is alone.
        is_worth_it = len(batch) == 1 or not found.accepted or self._options.pad is not None
        if self.known.stateful or not is_worth_it:
            return False
        self.pipeline.drain()
        with found.trying(first.session_step):
            if has_changed := self._adapter.refit(found, parts):
                self._advice = ""
        return has_changed

    def _launch_adapted(self, batch: Sequence[BatchItem], parts: list[Rows], rows: int) -> Flight:
        """Wraps the launch in what this batch needs: running alone, sessions, casts, padding."""
        first = batch[0]
        steps = [item.session_step for item in batch] if first.session_step else None
        # A step is never run in parts: after running out of memory, the scheduler halves it.
        run: Run = self._launch if steps else self.within_memory
        if first.alone:
            run = functools.partial(self._run_alone, first.request)
        if steps:
            run = functools.partial(self._step, steps=steps, run=run)

        def cast_and_run(joined: Rows) -> Flight:
            return run([cast_rows(joined, self.found.casts)], rows)

        if self._options.pad is None:
            return cast_and_run(Rows.joined(parts)) if self.found.casts else run(parts, rows)
        with self.found.trying(first.session_step):
            return self._padding.launch(self.found, parts, first.alone, cast_and_run)

    # ---- Warm-up

    def prepare_example(self, example: Rows) -> Rows | None:
        """Runs the checks that an example allows, and returns it padded and cast as it will run.

        Returns `None` if such calls run alone, in which case they need no further warm-up.
        """
        found = self.found = self.known.of(example.layout)
        with contextlib.suppress(Replan):
            if not self._options.check:
                self._adapter.refit(found, [example])
            elif self._checks.examine_an_example(found, example):
                self._padding.examine_an_example(found, example)
            else:  # the scratch copy has failed, so let the model itself raise its error
                self._run_eagerly(cast_rows(example, found.casts))
                self._checks.ran_unexamined(found, example.layout)
        self.examples.setdefault(example.layout.code, example)
        if self._device.type == "cuda" and self._options.check:
            # The largest pass could not reuse the small blocks that the checks have left cached.
            with self.pipeline.device_lock:
                torch.cuda.empty_cache()
        if self.known.stateful or not found.rules.shares_batches:
            return None
        lengths = [self._padder.lengths(example.layout)]
        padded = self._padder.padded([example], self._padding.length_of(found, lengths))
        return cast_rows(padded, found.casts)

    @contextlib.contextmanager
    def on_a_scratch_copy(self, target: Target | None) -> Iterator[None]:
        """Meanwhile passes run on a throw-away copy, and leave no trace in the model."""
        with self.pipeline.device_lock:
            scratch = Scratch(self.forward.call_for(target))
        self._scratch_call = scratch.root
        try:
            with Watch(scratch.shared) if self.found.watched else contextlib.nullcontext():
                yield
        finally:
            self._scratch_call = None

    # ---- Sessions

    def _step(self, parts: list[Rows], rows: int, steps: list[Any], run: Run) -> Flight:
        """Runs the batch with its sessions' states, which `_output` gathers and deals out."""
        target = parts[0].layout.target or Target()
        states = self._states = States(steps, target.axis, self._device)
        try:
            flight = run(parts, rows)
            size = self.size_for(rows) if self.fixed_sizes else rows
            if size > 1 and target not in self._checked_axes and not target.reads:
                if states.may_be_confused(size):
                    flight = flight.result()
                    other_rows = parts[0].slice(0, 1).repeated(2 if size != 2 else 3)
                    self._check_axis(other_rows, steps[0], states)
                clear_if_full(self._checked_axes)
                self._checked_axes.add(target)
            if self.grapher and run == self._launch and not target.reads:
                self.grapher.note_a_step(parts[0], states, self.found, flight.layout)
            return flight
        except (RuntimeError, ValueError, IndexError, TypeError):  # as a wrong shape or place gives
            self._advice = f"\n{states.advice()}"
            raise
        finally:
            self._states = None

    def _check_axis(self, rows: Rows, step: Any, states: States) -> None:
        """Tries another number of rows, and raises if the session's `axis` only fitted by chance.

        Two sessions of a two-layer LSTM would pass with axis=0, and get each other's layers.
        """
        (outcome,) = self.trials.run(Setup(watched=self.found.watched, step=step), rows)
        if isinstance(outcome, Exception):
            raise outcome
        if outcome.state_shapes() != states.new_shapes:
            raise ValueError("the new state has another axis that grows with the number of rows")

    # ---- Passes outside the pipeline

    def _run_alone(self, request: Request | None, parts: list[Rows], rows: int) -> Output:
        if request and request.first and (self.found.rules.alone or self.known.stateful):
            raise Refused(NOT_IN_PARTS)
        is_whole = request and request.rows.count == rows and not request.first
        as_it_is = bool(is_whole and request and request.batched)
        if self.found.split_error and not as_it_is:
            raise ValueError(self.found.split_error)
        if self.grapher and not self.known.stateful:
            self.grapher.look_for_overwrites(parts, self._states)
        return self._run_eagerly(parts[0], as_it_is)

    def _run_eagerly(self, rows: Rows, as_it_is: bool = False) -> Output:
        """Runs the rows without filler, in memory that the model may keep.

        With `as_it_is`, the output need not have a batch axis.
        """
        start = perf_counter()
        with self.pipeline.device_lock:
            inputs = self.forward.inputs_from(rows)
            output = self._output(rows.layout, inputs, rows.count, self._states)
            if self._options.ragged:
                count = len(output) if rows.layout.whole else rows.count
                layout, found = self._flattened(output, count)
            else:
                layout, found = flatten_lone_output(output, rows, self.found.squeezed, as_it_is)
            arrays = [x if type(x) is np.ndarray else tensors.read(x)[1] for x in found]
        result = Rows.copied(layout, arrays, len(arrays[0]), self._pool)
        return Output(result, 0, perf_counter() - start, 0)

    def _empty_result(self, layout: Layout) -> Output:
        """The result of no rows still has the structure and shapes of one."""
        errors = []
        for each in sorted(
            readings_without_rows(layout), key=lambda x: not self.known.of(x).accepted
        ):
            try:
                return self._result_like(each)
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _result_like(self, layout: Layout) -> Output:
        found = self.found = self.known.of(layout)
        seen = (x.slice(0, 1) for x in found.samples.values() if x.layout is layout)
        row = self.examples.get(layout.code) or next(seen, None) or Rows.blank(layout)
        if not found.accepted:
            self._adapter.refit(found, [row])
        row = cast_rows(self._adapter.padded_if_needed(found, row), found.casts)
        with self.on_a_scratch_copy(layout.target):
            output = self._run_eagerly(row)
        output.rows = output.rows.slice(0, 0)
        return output

    # ---- Passes in the pipeline

    def within_memory(self, parts: list[Rows], rows: int) -> Flight:
        """Launches the rows, in smaller parts if so many have run out of memory, now or before."""
        layout = parts[0].layout
        limit = self.row_limits.limit(layout) if self.row_limits.limits else None
        if limit is not None and rows > limit:
            return self._run_in_parts(Rows.joined(parts), limit)
        try:
            if self.profiling:
                with torch.profiler.record_function(f"prefetch: batch of {rows}"):
                    return self._launch(parts, rows)
            return self._launch(parts, rows)
        except Exception as error:
            if rows < 2 or not is_out_of_memory(error):
                raise
        # The retry is outside the handler, whose traceback would keep the failed pass's memory.
        self.pipeline.drain()
        before = copy.deepcopy(self.row_limits)
        self.row_limits.ran_out(layout, rows)
        try:
            return self._run_in_parts(Rows.joined(parts), self.row_limits.limits[layout.code])
        except Exception as error:
            if is_out_of_memory(error):  # even for one row, so the size was not at fault
                self.row_limits = before
            raise

    def _launch(self, parts: list[Rows], rows: int) -> Flight:
        """Fills the batch to its size with copies of its last row, which is a valid input."""
        size = self.size_for(rows) if self.fixed_sizes else rows
        if size > rows:
            last = next(part for part in reversed(parts) if part.count)
            parts = [*parts, last.slice(last.count - 1, last.count).repeated(size - rows)]
        return (self.grapher or self.pipeline).launch(parts, rows, size, self._states)

    def size_for(self, rows: int) -> int:
        return min(round_up(rows), self._options.max_batch)

    def _sizes_for(self, layout: Layout) -> list[int]:
        """Those at which its batches run, as far as memory is known to allow."""
        most = self.row_limits.limits.get(layout.code, self._options.max_batch)
        return sorted({x for x in map(self.size_for, range(1, most + 1)) if x <= most})

    def _run_in_parts(self, rows: Rows, limit: int) -> Output:
        parts = rows.split([*range(0, rows.count, limit), rows.count])
        outputs = [self.within_memory([part], part.count).result() for part in parts]
        results = at_one_width([output.rows for output in outputs])
        if len({each.layout.code for each in results}) > 1:
            raise ValueError("the output's structure or shapes depend on the size of the batch")
        return Output(
            Rows.joined(results),
            sum(output.upload for output in outputs),
            sum(output.compute for output in outputs),
            sum(output.download for output in outputs),
        )

    def _pass(
        self, layout: Layout, inputs: list[Any], size: int, states: States | None
    ) -> tuple[Layout, list[Any]]:
        """What the pipeline calls, once the inputs are on the device."""
        if states is None:
            output = self.forward.output(layout, inputs, size, None, self._scratch_call)
        elif layout.target and layout.target.reads:
            return flatten_output(states.rows_first(size), size)
        else:
            output = self._output(layout, inputs, size, states)
        if self._options.ragged or (size == 1 and self.found.squeezed):
            return self._flattened(output, size)
        return flatten_output(output, size)

    def _output(self, layout: Layout, inputs: list[Any], size: int, states: States | None) -> Any:
        output = self.forward.output(layout, inputs, size, states, self._scratch_call)
        if states:
            output, state = output
            states.keep(state, size)
        return output

    def _flattened(self, output: Any, size: int) -> tuple[Layout, list[Any]]:
        if self._options.ragged:
            packed, matrix = pack_ragged(output, size)
            return packed, [torch.from_numpy(matrix)]
        return check_batch_axis(*output_leaves(output), size, self.found.squeezed)

    def diagnose(self, error: BaseException) -> Fault:
        """Returns the fault for a failed launch: the batch's own, or the end of the device."""
        advice, self._advice = self._advice, ""
        try:
            self.pipeline.drain()
        except BrokenError as broken:
            return Fault.of(broken)
        if isinstance(error, Refused):
            return error.fault
        if isinstance(error, MisalignedError):  # callers should not see a private class
            error = ValueError(*error.args).with_traceback(error.__traceback__)
        fault = Fault.of_model(error)
        return msgspec.structs.replace(fault, message=fault.message + advice)

    def close(self) -> None:
        """Also works if `load` has failed, or was never called."""
        if "forward" in vars(self):
            self.forward.model.close()
        for name in (
            "forward",
            "grapher",
            "trials",
            "known",
            "found",
            "_padding",
            "_adapter",
            "_checks",
            "_warn",
        ):
            vars(self).pop(name, None)
        self.pipeline.close()
        del self.pipeline  # which refers back to this object


class RowLimits:
    """How many rows of each layout fit in memory, learnt from passes that ran out of it."""

    def __init__(self) -> None:
        self.limits: dict[bytes, int] = {}  # by layout code
        self._probe_after = self._passes_left = _FIRST_PROBE
        self._probing = False

    def ran_out(self, layout: Layout, rows: int) -> None:
        clear_if_full(self.limits)
        self.limits[layout.code] = (rows + 1) // 2
        if self._probing:
            self._probing = False
            self._probe_after *= 2
        self._passes_left = self._probe_after

    def limit(self, layout: Layout) -> int | None:
        """Call it once per batch. Ever more rarely, it allows twice the rows, as a probe."""
        if layout.code in self.limits:
            self._passes_left -= 1
            if self._passes_left <= 0:
                self._probing, self._passes_left = True, self._probe_after
                self.limits[layout.code] *= 2
        return self.limits.get(layout.code)
