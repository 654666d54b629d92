"""A batch's way through one replica: its size, its memory, and the checks of its output."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch

from prefetch._data import ragged
from prefetch._data.arguments import Args
from prefetch._data.errors import BrokenError, Fault, Refused
from prefetch._data.layout import Layout, Target, round_up
from prefetch._data.memo import make_room
from prefetch._data.options import Options
from prefetch._data.rows import Rows
from prefetch._system.pool import Pool
from prefetch._torch import memory, outputs, tensors
from prefetch._torch.axes import Axes, MisalignedError
from prefetch._torch.compiler import Compiled
from prefetch._torch.cuda import CudaPipeline
from prefetch._torch.frozen import FrozenModels
from prefetch._torch.host import HostPipeline
from prefetch._torch.lengths import Lengths
from prefetch._torch.model import Model
from prefetch._torch.outputs import Flight, Output, Relabelled
from prefetch._torch.states import States


class Method(msgspec.Struct):
    """What is known of one of the model's entry points."""

    axes: Axes
    lengths: Lengths | None
    compiled: Compiled | None = None


class Batches:
    # Loaded once the pipeline has set up the thread's stream.
    model: Model
    frozen: FrozenModels

    def __init__(
        self, options: Options, device: torch.device, pool: Pool, warn: Callable[[str], None]
    ) -> None:
        """`pool` is for gathered inputs and for results."""
        self._options, self._device = options, device
        self.pipeline: HostPipeline | CudaPipeline
        if device.type == "cuda":
            self.pipeline = CudaPipeline(device, self._forward, options.max_batch, pool)
        else:
            self.pipeline = HostPipeline(device, self._forward, pool)
        # cuDNN plans, compiled code and graphs all belong to a batch size, so these use only a few.
        self.fixed_sizes = device.type == "cuda" or options.compile is not None
        self.examples: dict[bytes, Rows] = {}  # a row of each warmed-up layout
        self.row_limits = memory.RowLimits()
        self.profiling = False
        lengths = functools.partial(
            Lengths, options.pad, options.pads_left, device.type == "cpu", warn
        )
        self.methods = {
            name: Method(Axes(options.max_batch), lengths() if options.unpad is True else None)
            for name in ("", *options.methods)
        }
        self._method = self.methods[""]  # of the batch in hand
        self._states: States | None = None  # of the batch in hand, if it has sessions
        self._advice = ""  # for the error of a step
        self._settled: set[Target | None] = set()  # sessions whose axis has proved right

    def launch(self, parts: list[Rows], rows: int, steps: list[Any] | None) -> Flight:
        """`parts` share a layout. Raises what the model raises: pass that to `diagnose`.

        `steps` has one for each part, if the parts belong to sessions.
        """
        target = parts[0].layout.target
        self._method = self.method_of(target) if target else self.methods[""]
        if target and target.state:
            return self._step(parts, rows, steps or [], target)
        flight = self.within_memory(parts, rows)
        return self.marked(flight, parts) if self._method.lengths else flight

    def method_of(self, target: Target | None) -> Method:
        """It becomes the one in hand."""
        if (method := self.methods.get(target.method if target else "")) is None:
            raise Refused(Fault("ValueError", f"the engine has no such method: {target}"))
        self._method = method
        return method

    def _step(self, parts: list[Rows], rows: int, steps: list[Any], target: Target) -> Flight:
        """Never in parts: after running out of memory, the scheduler halves it by session."""
        states = self._states = States(
            steps, target.axis, self._device, self.model.floats == "bfloat16"
        )
        try:
            flight = self._launch(parts[0].layout, parts, rows)
            size = self.size_for(rows) if self.fixed_sizes else rows
            if target not in self._settled and states.may_be_confused(size) and not target.reads:
                flight = flight.result()
                self._settle_axis(parts, size, target)
            return flight if target.reads else self.marked(flight, parts)
        except (RuntimeError, ValueError, IndexError, TypeError):  # as a wrong shape or place gives
            self._advice = f"\n{states.advice()}"
            raise
        finally:
            self._states = None

    def _settle_axis(self, parts: list[Rows], size: int, target: Target) -> None:
        """Two sessions of a two-layer LSTM would pass with axis=0, and get each other's layers."""
        other = 2 if size != 2 else 3
        outcome = self.probe(parts[0].slice(0, 1).repeated(other))
        if isinstance(outcome, Exception):
            raise outcome
        make_room(self._settled)
        self._settled.add(target)

    def marked(self, flight: Flight, parts: list[Rows]) -> Flight:
        if not (lengths := self._method.lengths):
            return flight
        return Relabelled(flight, lengths.marked(flight.layout, parts, self.probe))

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
        if not rows:  # the result of no rows still has the structure and shapes of one
            zeros = Rows(layout, 1, tuple(map(bytes, layout.sizes)))
            size, parts = 1, [self.examples.get(layout.code) or zeros]
        elif size > rows:
            last = next(part for part in reversed(parts) if part.count)
            parts = [*parts, last.slice(last.count - 1, last.count).repeated(size - rows)]
        flight = self.pipeline.launch(parts, rows, size)
        if (axes := self._method.axes).doubt is None:
            return flight
        output, batch = flight.result(), Rows.joined(parts)
        axes.settle(lambda n: self.probe(batch.slice(0, min(n, size)).repeated(n).slice(0, n)))
        return output

    def probe(self, rows: Rows) -> Layout | Exception:
        """An eager pass outside the pipeline, for the layout of its output alone."""
        with self.pipeline.device_lock:
            try:
                pairs = zip(rows.arrays(), rows.layout.leaves, strict=True)
                inputs = [tensors.wrap(x.copy(), leaf.dtype).to(self._device) for x, leaf in pairs]
                output = self._output_for(rows.layout, inputs, rows.count, probing=True)
                flatten = ragged.pack if self._options.ragged else outputs.flatten
                return flatten(output, rows.count)[0]
            except Exception as error:
                return error.with_traceback(None)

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

    def _forward(
        self, layout: Layout, inputs: list[torch.Tensor], size: int
    ) -> tuple[Layout, list[torch.Tensor]]:
        output, axes = self._output_for(layout, inputs, size), self._method.axes
        if (target := layout.target) and target.reads:
            return outputs.flatten(output, size)
        if self._options.ragged:
            packed, matrix = ragged.pack(output, size)
            return packed, [torch.from_numpy(matrix)]
        try:
            found = outputs.flatten(output, size)
        except MisalignedError as error:
            axes.refused(error)
            raise
        if (layout, found[0], size) != axes.cleared:
            axes.note(layout, found[0], size)
        return found

    def _output_for(
        self, layout: Layout, inputs: list[torch.Tensor], size: int, probing: bool = False
    ) -> Any:
        if self.model.floats == "bfloat16":  # callers have made every cast that NumPy can make
            inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
        positional, named = (inputs, {}) if layout.bare else layout.arguments(inputs)
        if (target := layout.target) is None:
            call = self.model.calls[""]
        else:
            model = self.frozen.model(target.weights) if target.weights else self.model
            call = model.calls[target.method]
            if states := self._states:
                if target.reads:
                    return states.rows_first(size)
                output = self._call(call, (*positional, states.gathered(size)), named)
                y, state = states.split(output, size)
                if not probing:
                    states.keep(state, size)
                return y
        eager = probing or (target and target.weights)
        if (compiled := self._method.compiled) and not eager and compiled.takes(layout):
            return self._call(compiled, (Args(tuple(positional), named), layout, inputs, size), {})
        return self._call(call, positional, named)

    def _call(self, call: Callable[..., Any], positional: Sequence[Any], named: Any) -> Any:
        try:
            if self._options.autocast is None:
                return call(*positional, **named)
            dtype = tensors.DTYPES[self._options.autocast]
            # A cached cast would outlive an update, and be baked into a graph.
            with torch.autocast(self._device.type, dtype, cache_enabled=False):
                return call(*positional, **named)
        finally:
            if torch.is_grad_enabled():  # the model switched it on, and not off again
                torch.set_grad_enabled(False)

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
        for name in "model", "frozen", "methods", "_method":
            vars(self).pop(name, None)
        self.pipeline.close()
        del self.pipeline  # which refers back to this object
