"""A batch's way through one replica: its checks, its padding and casts, its size and its memory."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import msgspec
import torch

from prefetch._data import casting, padding, ragged
from prefetch._data import tree as trees
from prefetch._data.errors import BrokenError, Fault, Refused
from prefetch._data.layout import Layout, Target, round_up
from prefetch._data.memo import make_room
from prefetch._data.options import Options
from prefetch._data.padding import Cuts, Lengths, Padder
from prefetch._data.rows import Rows
from prefetch._data.rules import ALONE, NOT_IN_PARTS, Replan
from prefetch._system.pool import Pool
from prefetch._torch import memory, outputs, tensors
from prefetch._torch.checks import Checks, Findings, Piece
from prefetch._torch.cuda import CudaPipeline
from prefetch._torch.forward import Call, Forward
from prefetch._torch.host import HostPipeline
from prefetch._torch.model import Model
from prefetch._torch.outputs import Finishing, Flight, MisalignedError, Output
from prefetch._torch.scratch import Scratch
from prefetch._torch.states import States
from prefetch._torch.trials import Setup, Trials
from prefetch._torch.watch import Watch

Steps = list[Any] | None  # one for each part, if the parts belong to sessions


class Batches:
    # Set by `load`, once the pipeline has set up the thread's stream.
    forward: Forward
    trials: Trials
    checks: Checks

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
        self.fixed_shapes = options.compile is not None or (
            options.cuda_graphs and device.type == "cuda"
        )
        self.examples: dict[bytes, Rows] = {}  # a row of each warmed-up layout
        self.row_limits = memory.RowLimits()
        self.profiling = False
        self.padder = Padder(options.pad, options.pads_left)
        self.found = Findings()  # of the batch in hand
        self._states: States | None = None  # of the batch in hand, if it has sessions
        self._stand_in: Call | None = None  # for the model, while nobody has asked for its passes
        self._advice = ""  # for the error of a step
        self._settled: set[Target | None] = set()  # sessions whose axis has proved right

    def load(self, model: Model, warn: Callable[[str], None]) -> None:
        self.forward = Forward(model, self._options)
        self.trials = Trials(self.forward, self.pipeline.device_lock, self._options.ragged)
        self.checks = Checks(self.forward, self.trials, self.padder, self._options, warn)

    def launch(self, parts: list[Rows], rows: int, batch: Sequence[Piece]) -> Flight:
        """Raises `Replan`, or else what the model raises: pass that to `diagnose`."""
        first, layout, checks = batch[0], parts[0].layout, self.checks
        steps = [piece.session_step for piece in batch] if first.session_step else None
        if not rows:
            return self._nothing(parts)
        if steps and layout.target and layout.target.reads:
            self.found = Findings()
            return self._step(parts, rows, steps, self.within_memory)
        found = checks.cleared.get(layout)
        if found is None or (found.witness is not None and checks.needs_company(batch)):
            found = checks.clear(batch)
        self.found = found
        run = functools.partial(self._alone, first) if first.alone else None
        try:
            if found.casts or steps or run or self._options.pad is not None:
                return self._adapted(parts, rows, steps, run)
            return self.within_memory(parts, rows)
        except Replan:
            raise
        except MisalignedError:
            may_take_it = len(batch) == 1 or any(x.request and x.request.batched for x in batch)
            if first.alone or steps or not may_take_it:
                raise
            raise Replan(ALONE, lasting=False) from None  # a batched call gets it as it is
        except Exception as error:
            may_refit = len(batch) == 1 or not found.fitted or self._options.pad is not None
            if not may_refit or memory.is_exhausted(error) or isinstance(error, Refused):
                raise
            self.pipeline.drain()
            if not checks.refit(found, parts, first.session_step):
                raise
        self._advice = ""
        return self._adapted(parts, rows, steps, run)

    # ---- Padding and casts

    def _adapted(self, parts: list[Rows], rows: int, steps: Steps, alone: Any) -> Flight:
        found, run = self.found, alone or self.within_memory
        lengths = (
            [self.padder.lengths(part.layout) for part in parts]
            if self._options.pad is not None
            else [()]
        )
        padded = self.lengths_for(lengths, bool(alone))
        filled = {
            own: part
            for own, part in zip(lengths, parts, strict=False)
            if own != padded and part.count
        }
        step = steps[0] if steps else None
        cuts = {
            own: self.checks.cuts_for(found, filled[own], padded, step) for own in sorted(filled)
        }
        inputs = (
            [self.padder.padded(parts, padded)] if any(own != padded for own in lengths) else parts
        )
        if found.casts:
            inputs = [casting.applied(Rows.joined(inputs), found.casts)]
        flight = self._step(inputs, rows, steps, run) if steps else run(inputs, rows)
        if not cuts or flight.layout.whole:
            return flight
        try:
            known = {
                own: self._cuts(x, flight.layout, parts[0].layout, padded)
                for own, x in cuts.items()
            }
        except Exception:
            flight.result()  # which frees its slot
            raise
        return Finishing(flight, functools.partial(self._unpadded, parts, lengths, known))

    def lengths_for(self, lengths: list[Lengths], alone: bool) -> Lengths:
        """As little filler as the device and the model allow."""
        found, options = self.found, self._options
        longest = tuple(map(max, zip(*lengths, strict=True)))
        if alone or found.rules.unpadded:
            return padding.usual(longest) if longest in found.refused_lengths else longest
        # Without the checks, what `unpad` leaves in must not depend on the other calls.
        if (
            self.fixed_shapes
            or found.refused_lengths
            or not (options.check or options.unpad is True)
        ):
            return padding.usual(longest)
        is_mixed = self._device.type == "cuda" and len(set(lengths)) > 1
        return tuple(map(round_up, longest)) if is_mixed else longest

    def _cuts(self, learnt: Cuts | None, output: Layout, asked: Layout, padded: Lengths) -> Cuts:
        if learnt is not None and padding.cuts_fit(learnt, output, padded):
            return learnt
        if learnt is not None and not (self.found.rules.unpadded or self.found.rules.alone):
            raise self.checks.forbid_padding(self.found, asked)
        return padding.cuts_by_name(self._options.unpad, output, padded, not self._options.methods)

    def _unpadded(
        self, parts: list[Rows], lengths: list[Lengths], cuts: dict[Lengths, Cuts], output: Output
    ) -> Output:
        shares = output.rows.split([0, *itertools.accumulate(part.count for part in parts)])
        output.each = [
            self.padder.cut(share, cuts[own], own) if any(cuts.get(own, ())) else share
            for share, own in zip(shares, lengths, strict=True)
        ]
        return output

    # ---- Sessions

    def _step(
        self,
        parts: list[Rows],
        rows: int,
        steps: list[Any],
        run: Callable[[list[Rows], int], Flight],
    ) -> Flight:
        """Never in parts: after running out of memory, the scheduler halves it by session."""
        layout = parts[0].layout
        target = layout.target or Target()
        states = self._states = States(steps, target.axis, self._device)
        try:
            flight = (
                self._launch(layout, parts, rows) if run == self.within_memory else run(parts, rows)
            )
            size = self.size_for(rows) if self.fixed_sizes else rows
            if target not in self._settled and states.may_be_confused(size) and not target.reads:
                flight = flight.result()
                self._settle_axis(parts[0].slice(0, 1).repeated(2 if size != 2 else 3), steps[0])
                make_room(self._settled)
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

    def _alone(self, piece: Piece, parts: list[Rows], rows: int) -> Output:
        """A call as it is: without filler rows, and in memory that the model may keep."""
        request, found = piece.request, self.found
        as_it_is = bool(
            request and request.batched and request.rows.count == rows and not request.first
        )
        if request and request.first and (found.rules.alone or self.checks.stateful):
            raise Refused(NOT_IN_PARTS)
        if found.complaint and not as_it_is:
            raise ValueError(found.complaint)
        return self.eagerly(parts[0], as_it_is)

    def eagerly(self, rows: Rows, as_it_is: bool = False) -> Output:
        start, count = perf_counter(), rows.count
        with self.pipeline.device_lock:
            inputs = self.forward.inputs_from(rows)
            output = self._output(rows.layout, inputs, count)
            if self._options.ragged:
                count = len(output) if rows.layout.whole else count
                layout, found = self._flattened(output, count)
            else:
                tree, found = outputs.leaves_of(output)
                # A number can't be another call's, so it is this one's with or without a batch axis.
                numbers = {
                    x
                    for x, leaf in zip(trees.paths(tree), found, strict=True)
                    if not (leaf.ndim or as_it_is)
                }
                try:
                    layout, found = outputs.aligned(
                        tree, found, count, self.found.squeezed | numbers
                    )
                except MisalignedError:
                    if not as_it_is:
                        raise
                    (layout, found), count = outputs.whole(tree, found), 1
            arrays = [tensors.read(tensor)[1] for tensor in found]
        return Output(Rows.copied(layout, arrays, count, self._pool), 0, perf_counter() - start, 0)

    def _nothing(self, parts: list[Rows]) -> Output:
        """The result of no rows still has the structure and shapes of one."""
        layout = parts[0].layout
        row = self.examples.get(layout.code) or Rows(layout, 1, tuple(map(bytes, layout.sizes)))
        found = self.found = self.checks.findings_for(layout)
        if not found.fitted:
            self.checks.refit(found, [row], None)
        with self.on_a_scratch_copy(layout.target):
            output = self._adapted([row], 1, None, lambda parts, _: self.eagerly(parts[0])).result()
        output.rows, output.each = (output.each or [output.rows])[0].slice(0, 0), None
        return output

    @contextlib.contextmanager
    def on_a_scratch_copy(self, target: Target | None) -> Iterator[None]:
        scratch = Scratch(self.forward.call_for(target))
        with (
            self.standing_in(scratch.root),
            Watch(scratch.shared) if self.found.watched else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def standing_in(self, call: Call) -> Iterator[None]:
        self._stand_in = call
        try:
            yield
        finally:
            self._stand_in = None

    # ---- Passes in the pipeline

    def within_memory(self, parts: list[Rows], rows: int) -> Flight:
        layout = parts[0].layout
        limit = self.row_limits.limit(layout) if self.row_limits.limits else None
        if limit is not None and rows > limit:
            return self._in_parts(Rows.joined(parts), limit)
        try:
            if self.profiling:
                with torch.profiler.record_function(f"prefetch: batch of {rows}"):
                    return self._launch(layout, parts, rows)
            return self._launch(layout, parts, rows)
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

    def _launch(self, layout: Layout, parts: list[Rows], rows: int) -> Flight:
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
        results = ragged.evened([output.rows for output in outputs])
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
            packed, matrix = ragged.pack(output, size)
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
        for name in "forward", "trials", "checks", "found":
            vars(self).pop(name, None)
        self.pipeline.close()
        del self.pipeline  # which refers back to this object
