"""A batch's way through one replica: its checks, its padding and casts, its size and its memory."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import msgspec
import torch

from prefetch._data.errors import BrokenError, Fault, Refused
from prefetch._data.layout import Layout, Target, clear_if_full, round_up
from prefetch._data.messages import Request
from prefetch._data.options import Options
from prefetch._data.padding import Padder
from prefetch._data.rows import Rows, at_one_width, cast_rows, pack_ragged
from prefetch._data.rules import ALONE, NOT_IN_PARTS, Replan
from prefetch._system.pool import Pool
from prefetch._torch import memory, outputs, tensors
from prefetch._torch.adapting import Adapter
from prefetch._torch.checks import Checks, Piece
from prefetch._torch.cuda import CudaPipeline
from prefetch._torch.findings import Findings, Knowledge, Setup
from prefetch._torch.forward import Call, Forward
from prefetch._torch.host import HostPipeline
from prefetch._torch.model import Model
from prefetch._torch.outputs import Flight, MisalignedError, Output
from prefetch._torch.padded import Padding
from prefetch._torch.scratch import Scratch
from prefetch._torch.states import States
from prefetch._torch.trials import Trials
from prefetch._torch.watch import Watch

Run = Callable[[list[Rows], int], Flight]


class Batches:
    def __init__(self, options: Options, device: torch.device, pool: Pool) -> None:
        """`pool` is for gathered inputs and for results."""
        self._options, self._device, self._pool = options, device, pool
        self.pipeline: HostPipeline | CudaPipeline
        if device.type == "cuda":
            self.pipeline = CudaPipeline(device, self._pass, options.max_batch, pool)
        else:
            self.pipeline = HostPipeline(device, self._pass, pool)
        # cuDNN plans, compiled code and graphs all belong to a batch size, so these use only a few.
        self.fixed_sizes = device.type == "cuda" or options.compile is not None
        self.examples: dict[bytes, Rows] = {}  # a row of each warmed-up layout
        self.row_limits = memory.RowLimits()
        self.profiling = False
        self.found = Findings()  # of the batch in hand
        self._states: States | None = None  # of the batch in hand, if it has sessions
        self._stand_in: Call | None = None  # for the model, while nobody has asked for its passes
        self._advice = ""  # for the error of a step
        self._settled: set[Target | None] = set()  # sessions whose axis has proved right

    def load(self, model: Model, warn: Callable[[str], None]) -> None:
        """Once the pipeline has set up the thread's stream."""
        options = self._options
        self.forward = forward = Forward(model, options)
        self.known = known = Knowledge(options.dtype, warn)
        self.trials = trials = Trials(forward, self.pipeline.device_lock, options.ragged)
        self._padder = padder = Padder(options.pad, options.pads_left)
        self._padding = Padding(known, trials, padder, options, self._device.type)
        self._adapter = Adapter(forward, trials, padder, casts=options.dtype == "auto")
        self._checks = Checks(known, trials, self._adapter, padder, options)

    def launch(self, parts: list[Rows], rows: int, batch: Sequence[Piece]) -> Flight:
        """Raises `Replan`, or else what the model raises: pass that to `diagnose`."""
        first, layout = batch[0], parts[0].layout
        steps = [piece.session_step for piece in batch] if first.session_step else None
        if not rows:
            return self._nothing(layout)
        if steps and layout.target and layout.target.reads:
            self.found = Findings()
            return self._step(parts, rows, steps, self._launch)
        found, checks = self.known.cleared.get(layout), self._checks
        if found is None or (found.witness and checks.is_overdue(found.witness, batch, parts)):
            if self.known.stateful and not self.forward.frozen.are_apart:
                with self.pipeline.device_lock:
                    self.forward.frozen.keep_apart()
            found = checks.clear(batch)
        self.found, flight = found, None
        is_plain = not (found.casts or steps or first.alone or self._options.pad is not None)
        try:
            if is_plain:
                flight = self.within_memory(parts, rows)
            else:
                flight = self._adapted(batch, parts, rows)
        except Exception as error:
            if not self._has_another_way(error, batch, parts):
                raise
        flight = flight or self._adapted(batch, parts, rows)
        if not found.fitted and self._options.check:
            checks.ran_unexamined(found, layout)
        return flight

    def _has_another_way(self, error: Exception, batch: Sequence[Piece], parts: list[Rows]) -> bool:
        """After a pass has failed. It may also hand the batch back."""
        first, found = batch[0], self.found
        if isinstance(error, MisalignedError):
            may_take_it = len(batch) == 1 or any(x.request and x.request.batched for x in batch)
            if may_take_it and not (first.alone or first.session_step):
                self.pipeline.drain()
                raise Replan(ALONE, lasting=False) from None  # a batched call gets it as it is
            return False
        if isinstance(error, (Replan, Refused, BrokenError)) or memory.is_exhausted(error):
            return False
        # A bad sample is the likelier cause, so this waits until halving has left it alone.
        is_worth_it = len(batch) == 1 or not found.fitted or self._options.pad is not None
        if self.known.stateful or not is_worth_it:
            return False
        self.pipeline.drain()
        with found.trying(first.session_step):
            if found_one := self._adapter.refit(found, parts):
                self._advice = ""
        return found_one

    def _adapted(self, batch: Sequence[Piece], parts: list[Rows], rows: int) -> Flight:
        first = batch[0]
        steps = [piece.session_step for piece in batch] if first.session_step else None
        # A step is never run in parts: after running out of memory, the scheduler halves it.
        run: Run = self._launch if steps else self.within_memory
        if first.alone:
            run = functools.partial(self._alone, first.request)
        if steps:
            run = functools.partial(self._step, steps=steps, run=run)

        def cast_and_run(joined: Rows) -> Flight:
            return run([cast_rows(joined, self.found.casts)], rows)

        if self._options.pad is None:
            return cast_and_run(Rows.joined(parts)) if self.found.casts else run(parts, rows)
        with self.found.trying(first.session_step):
            return self._padding.launch(self.found, parts, first.alone, cast_and_run)

    # ---- Warm-up

    def prepared(self, example: Rows) -> Rows | None:
        """The example as it will run, after all the checks that it allows.

        `None` says that such calls run alone, so that those passes are all their warm-up.
        """
        found = self.found = self.known.of(example.layout)
        with contextlib.suppress(Replan):
            if not self._options.check:
                self._adapter.refit(found, [example])
            elif self._checks.examine_an_example(found, example):
                self._padding.examine_an_example(found, example)
            else:  # so the model itself raises its error
                self._eagerly(cast_rows(example, found.casts))
                self._checks.ran_unexamined(found, example.layout)
        self.examples.setdefault(example.layout.code, example)
        if self._device.type == "cuda" and self._options.check:
            with self.pipeline.device_lock:  # the largest pass could not use the small ones' blocks
                torch.cuda.empty_cache()
        if self.known.stateful or not found.rules.shares_batches:
            return None
        lengths = [self._padder.lengths(example.layout)]
        padded = self._padder.padded([example], self._padding.length_of(found, lengths, False))
        return cast_rows(padded, found.casts)

    @contextlib.contextmanager
    def on_a_scratch_copy(self, target: Target | None) -> Iterator[None]:
        with self.pipeline.device_lock:
            scratch = Scratch(self.forward.call_for(target))
        self._stand_in = scratch.root
        try:
            with Watch(scratch.shared) if self.found.watched else contextlib.nullcontext():
                yield
        finally:
            self._stand_in = None

    # ---- Sessions

    def _step(self, parts: list[Rows], rows: int, steps: list[Any], run: Run) -> Flight:
        target = parts[0].layout.target or Target()
        states = self._states = States(steps, target.axis, self._device)
        try:
            flight = run(parts, rows)
            size = self.size_for(rows) if self.fixed_sizes else rows
            if target not in self._settled and states.may_be_confused(size) and not target.reads:
                flight = flight.result()
                self._settle_axis(parts[0].slice(0, 1).repeated(2 if size != 2 else 3), steps[0])
                clear_if_full(self._settled)
                self._settled.add(target)
            return flight
        except (RuntimeError, ValueError, IndexError, TypeError):  # as a wrong shape or place gives
            self._advice = f"\n{states.advice()}"
            raise
        finally:
            self._states = None

    def _settle_axis(self, rows: Rows, step: Any) -> None:
        """Two sessions of a two-layer LSTM would pass with axis=0, and get each other's layers."""
        (outcome,) = self.trials.run(Setup(watched=self.found.watched, step=step), rows)
        if isinstance(outcome, Exception):
            raise outcome

    # ---- Passes outside the pipeline

    def _alone(self, request: Request | None, parts: list[Rows], rows: int) -> Output:
        if request and request.first and (self.found.rules.alone or self.known.stateful):
            raise Refused(NOT_IN_PARTS)
        is_whole = request and request.rows.count == rows and not request.first
        as_it_is = bool(is_whole and request and request.batched)
        if self.found.complaint and not as_it_is:
            raise ValueError(self.found.complaint)
        return self._eagerly(parts[0], as_it_is)

    def _eagerly(self, rows: Rows, as_it_is: bool = False) -> Output:
        """Without filler rows, and in memory that the model may keep."""
        start = perf_counter()
        with self.pipeline.device_lock:
            output = self._output(rows.layout, self.forward.inputs_from(rows), rows.count)
            if self._options.ragged:
                count = len(output) if rows.layout.whole else rows.count
                layout, found = self._flattened(output, count)
            else:
                layout, found = outputs.of_one_call(output, rows, self.found.squeezed, as_it_is)
            arrays = [tensors.read(tensor)[1] for tensor in found]
        result = Rows.copied(layout, arrays, len(arrays[0]), self._pool)
        return Output(result, 0, perf_counter() - start, 0)

    def _nothing(self, layout: Layout) -> Output:
        """The result of no rows still has the structure and shapes of one."""
        row = self.examples.get(layout.code) or Rows(layout, 1, tuple(map(bytes, layout.sizes)))
        found = self.found = self.known.of(layout)
        if not found.fitted:
            self._adapter.refit(found, [row])
        row = cast_rows(self._adapter.padded_if_needed(found, row), found.casts)
        with self.on_a_scratch_copy(layout.target):
            output = self._eagerly(row)
        output.rows = output.rows.slice(0, 0)
        return output

    # ---- Passes in the pipeline

    def within_memory(self, parts: list[Rows], rows: int) -> Flight:
        layout = parts[0].layout
        limit = self.row_limits.limit(layout) if self.row_limits.limits else None
        if limit is not None and rows > limit:
            return self._in_parts(Rows.joined(parts), limit)
        try:
            if self.profiling:
                with torch.profiler.record_function(f"prefetch: batch of {rows}"):
                    return self._launch(parts, rows)
            return self._launch(parts, rows)
        except Exception as error:
            if rows < 2 or not memory.is_exhausted(error):
                raise
        # Outside the handler, whose traceback would keep the failed pass's memory alive.
        self.pipeline.drain()
        before = copy.deepcopy(self.row_limits)
        self.row_limits.ran_out(layout, rows)
        try:
            return self._in_parts(Rows.joined(parts), self.row_limits.limits[layout.code])
        except Exception as error:
            if memory.is_exhausted(error):  # by one sample, so the batch's size was not at fault
                self.row_limits = before
            raise

    def _launch(self, parts: list[Rows], rows: int) -> Flight:
        size = self.size_for(rows) if self.fixed_sizes else rows
        if size > rows:
            last = next(part for part in reversed(parts) if part.count)
            parts = [*parts, last.slice(last.count - 1, last.count).repeated(size - rows)]
        return self.pipeline.launch(parts, rows, size)

    def size_for(self, rows: int) -> int:
        return min(round_up(rows), self._options.max_batch)

    def _in_parts(self, rows: Rows, limit: int) -> Output:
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
        self, layout: Layout, inputs: list[torch.Tensor], size: int
    ) -> tuple[Layout, list[torch.Tensor]]:
        if self._states is None:
            output = self.forward.output(layout, inputs, size, None, self._stand_in)
        elif layout.target and layout.target.reads:
            return outputs.flatten(self._states.rows_first(size), size)
        else:
            output = self._output(layout, inputs, size)
        if self._options.ragged or (size == 1 and self.found.squeezed):
            return self._flattened(output, size)
        return outputs.flatten(output, size)

    def _output(self, layout: Layout, inputs: list[torch.Tensor], size: int) -> Any:
        output = self.forward.output(layout, inputs, size, self._states, self._stand_in)
        if self._states:
            output, state = output
            self._states.keep(state, size)
        return output

    def _flattened(self, output: Any, size: int) -> tuple[Layout, list[torch.Tensor]]:
        if self._options.ragged:
            packed, matrix = pack_ragged(output, size)
            return packed, [torch.from_numpy(matrix)]
        return outputs.aligned(*outputs.leaves_of(output), size, self.found.squeezed)

    def diagnose(self, error: BaseException) -> Fault:
        """Whether a failed launch was the batch's fault, or the end of the device."""
        advice, self._advice = self._advice, ""
        try:
            self.pipeline.drain()
        except BrokenError as fatal:
            return Fault.of(fatal)
        if isinstance(error, Refused):
            return error.fault
        if isinstance(error, MisalignedError):  # a private class
            error = ValueError(*error.args).with_traceback(error.__traceback__)
        fault = Fault.of_model(error)
        return msgspec.structs.replace(fault, message=fault.message + advice)

    def close(self) -> None:
        if "forward" in vars(self):
            self.forward.model.close()
        for name in "forward", "trials", "known", "found", "_padding", "_adapter", "_checks":
            vars(self).pop(name, None)
        self.pipeline.close()
        del self.pipeline  # which refers back to this object
