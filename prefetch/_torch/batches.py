"""A batch's way through one replica: its size, its memory, and the checks of its output."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from prefetch._data import ragged
from prefetch._data.errors import BrokenError, Fault
from prefetch._data.layout import Layout, round_up
from prefetch._data.options import Options
from prefetch._data.rows import Rows
from prefetch._system.pool import Pool
from prefetch._torch import memory, outputs, tensors
from prefetch._torch.axes import Axes, MisalignedError
from prefetch._torch.compiler import Compiled
from prefetch._torch.cuda import CudaPipeline
from prefetch._torch.host import HostPipeline
from prefetch._torch.lengths import Lengths
from prefetch._torch.model import Model
from prefetch._torch.outputs import Flight, Output, Relabelled


class Batches:
    model: Model  # loaded once the pipeline has set up the thread's stream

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
        self.compiled: Compiled | None = None
        # cuDNN plans, compiled code and graphs all belong to a batch size, so these use only a few.
        self.fixed_sizes = device.type == "cuda" or options.compile is not None
        self.examples: dict[bytes, Rows] = {}  # a row of each warmed-up layout
        self.row_limits = memory.RowLimits()
        self.profiling = False
        self._axes = Axes(options.max_batch)
        self._lengths = Lengths(options.pad, warn) if options.unpad is True else None

    def launch(self, parts: list[Rows], rows: int) -> Flight:
        """`parts` share a layout. Raises what the model raises: pass that to `diagnose`."""
        flight = self.within_memory(parts, rows)
        return self.marked(flight, parts) if self._lengths else flight

    def marked(self, flight: Flight, parts: list[Rows]) -> Flight:
        if not self._lengths:
            return flight
        return Relabelled(flight, self._lengths.marked(flight.layout, parts, self.probe))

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
        if self._axes.doubt is None:
            return flight
        output, batch = flight.result(), Rows.joined(parts)
        self._axes.settle(
            lambda n: self.probe(batch.slice(0, min(n, size)).repeated(n).slice(0, n))
        )
        return output

    def probe(self, rows: Rows) -> Layout | Exception:
        """An eager pass outside the pipeline, for the layout of its output alone."""
        with self.pipeline.turns:
            try:
                pairs = zip(rows.arrays(), rows.layout.leaves, strict=True)
                inputs = [tensors.wrap(x.copy(), leaf.dtype).to(self._device) for x, leaf in pairs]
                output = self._output_for(rows.layout, inputs, rows.count, None)
                return outputs.flatten(output, rows.count)[0]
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
        output = self._output_for(layout, inputs, size, self.compiled)
        if self._options.ragged:
            packed, matrix = ragged.pack(output, size)
            return packed, [torch.from_numpy(matrix)]
        try:
            found = outputs.flatten(output, size)
        except MisalignedError as error:
            self._axes.refused(error)
            raise
        self._axes.note(found[0], size)
        return found

    def _output_for(
        self, layout: Layout, inputs: list[torch.Tensor], size: int, compiled: Compiled | None
    ) -> Any:
        if self.model.floats == "bfloat16":  # callers have made every cast that NumPy can make
            inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
        batch = inputs[0] if layout.bare else layout.build(inputs)
        call: Any = self.model.call
        if compiled:
            call = functools.partial(compiled, layout=layout, inputs=inputs, size=size)
        try:
            if self._options.autocast is None:
                return call(batch)
            dtype = tensors.DTYPES[self._options.autocast]
            # A cached cast would outlive an update, and be baked into a graph.
            with torch.autocast(self._device.type, dtype, cache_enabled=False):
                return call(batch)
        finally:
            if torch.is_grad_enabled():  # the model switched it on, and not off again
                torch.set_grad_enabled(False)

    def diagnose(self, error: BaseException) -> Fault:
        """Whether a failed launch was the batch's fault, or the end of the device."""
        try:
            self.pipeline.drain()
        except BrokenError as fatal:
            return Fault.of(fatal)
        if isinstance(error, MisalignedError):  # a private class
            error = ValueError(*error.args).with_traceback(error.__traceback__)
        return Fault.of_model(error)

    def close(self) -> None:
        vars(self).pop("model", None)
        self.compiled = None
        self.pipeline.close()
        del self.pipeline  # which refers back to this object
