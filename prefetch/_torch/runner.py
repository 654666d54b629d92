"""A replica as its worker sees it: launch a batch, or perform a control operation."""

import logging
import random
import time
from typing import Any

import numpy as np
import torch

from prefetch._data.errors import BrokenError, Fault
from prefetch._data.layout import Layout
from prefetch._data.messages import GetShapes, Operation, StartProfile, StopProfile, Update, Warmup
from prefetch._data.options import Options
from prefetch._data.padding import round_up
from prefetch._data.rows import Rows
from prefetch._system.pool import Pool
from prefetch._torch import memory, outputs, tensors
from prefetch._torch.capture import take_workspace
from prefetch._torch.compiler import Compiled, make_safe_to_leave
from prefetch._torch.cuda import CudaPipeline
from prefetch._torch.host import HostPipeline
from prefetch._torch.model import Model
from prefetch._torch.outputs import Flight, Output
from prefetch._torch.placement import usable_device
from prefetch._torch.profiler import Profiler
from prefetch._torch.threads import limit_this_thread

_log = logging.getLogger("prefetch")


class Runner:
    def __init__(self, model: Any, options: Options, index: int, pool: Pool) -> None:
        """`pool` is for gathered inputs and for results."""
        limit_this_thread(options.threads, len(options.devices))
        torch.set_grad_enabled(False)
        self._options = options
        self._index = index
        self._device = device = usable_device(options.devices[index])
        self._pipeline: HostPipeline | CudaPipeline
        if device.type == "cuda":
            self._pipeline = CudaPipeline(device, self._forward, options.max_batch, pool)
        else:
            self._pipeline = HostPipeline(device, self._forward, pool)
        try:
            adopt = index == 0 and (options.isolate or not options.copy)
            with self._pipeline.turns:
                self._model = Model(model, options, device, adopt)
            self._pipeline.drain()  # the caller may train on as soon as the constructor returns
            self._compiled = None
            if options.compile is not None:
                self._compiled = Compiled(self._model.call, options.compile, options.max_batch)
            make_safe_to_leave()  # the user's model may be a compiled one, too
        except BaseException:
            self._pipeline.close()
            raise
        if options.seed is not None:
            _seed(options.seed)
        self.depth = self._pipeline.depth
        self.floats = "float32" if self._model.floats == "bfloat16" else self._model.floats
        # cuDNN plans, compiled code and graphs all belong to a batch size, so these use only a few.
        self._fixed_sizes = device.type == "cuda" or self._compiled is not None
        self._torch_records = bool(self._compiled and self._compiled.records_graphs)
        self._examples: dict[bytes, Rows] = {}  # a row of each warmed-up layout
        self._memory = memory.RowLimits()
        self._profiler: Profiler | None = None
        self._profiling = False
        self._warmup_compilations = 0

    @property
    def recompiles(self) -> int:
        return self._compiled.compilations - self._warmup_compilations if self._compiled else 0

    # ---- Batches

    def launch(self, parts: list[Rows], rows: int) -> Flight:
        """`parts` share a layout. Raises what the model raises: pass that to `diagnose`."""
        layout = parts[0].layout
        limit = self._memory.limit(layout) if self._memory.limits else None
        if limit is not None and rows > limit:
            return self._in_parts(Rows.joined(parts), limit)
        try:
            if self._profiling:
                with torch.profiler.record_function(f"prefetch: batch of {rows}"):
                    return self._launch(layout, parts, rows)
            return self._launch(layout, parts, rows)
        except Exception as error:
            if rows < 2 or not memory.is_exhausted(error):
                raise
        # Outside the handler, whose traceback would keep the failed pass's memory alive.
        self._pipeline.drain()
        self._memory.ran_out(layout, rows)
        return self._in_parts(Rows.joined(parts), self._memory.limits[layout.code])

    def _launch(self, layout: Layout, parts: list[Rows], rows: int) -> Flight:
        size = self._size_for(rows) if self._fixed_sizes else rows
        if not rows:  # the result of no rows still has the structure and shapes of one
            zeros = Rows(layout, 1, tuple(map(bytes, layout.sizes)))
            size, parts = 1, [self._examples.get(layout.code) or zeros]
        elif size > rows:
            last = next(part for part in reversed(parts) if part.count)
            parts = [*parts, last.slice(last.count - 1, last.count).repeated(size - rows)]
        return self._pipeline.launch(parts, rows, size)

    def _size_for(self, rows: int) -> int:
        return min(round_up(rows), self._options.max_batch)

    def _in_parts(self, rows: Rows, limit: int) -> Output:
        parts = rows.split([*range(0, rows.count, limit), rows.count])
        outputs = [self.launch([part], part.count).result() for part in parts]
        if len({output.rows.layout.code for output in outputs}) > 1:
            raise ValueError("the output's structure or shapes depend on the size of the batch")
        return Output(
            Rows.joined([output.rows for output in outputs]),
            sum(output.upload for output in outputs),
            sum(output.compute for output in outputs),
            sum(output.download for output in outputs),
        )

    def _forward(
        self, layout: Layout, inputs: list[torch.Tensor], size: int
    ) -> tuple[Layout, list[torch.Tensor]]:
        try:
            if self._options.autocast is None:
                output = self._call(layout, inputs, size)
            else:
                dtype = tensors.DTYPES[self._options.autocast]
                # A cached cast would outlive an update, and be baked into a graph.
                with torch.autocast(self._device.type, dtype, cache_enabled=False):
                    output = self._call(layout, inputs, size)
        finally:
            if torch.is_grad_enabled():  # the model switched it on, and not off again
                torch.set_grad_enabled(False)
        return outputs.flatten(output, size)

    def _call(self, layout: Layout, inputs: list[torch.Tensor], size: int) -> Any:
        if self._model.floats == "bfloat16":  # callers have made every cast that NumPy can make
            inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
        batch = inputs[0] if layout.bare else layout.build(inputs)
        if self._compiled is None:
            return self._model.call(batch)
        return self._compiled(batch, layout, inputs, size)

    def diagnose(self, error: BaseException) -> Fault:
        """Whether a failed launch was the batch's fault, or the end of the device."""
        try:
            self._pipeline.drain()
        except BrokenError as fatal:
            return Fault.of(fatal)
        return Fault.of_model(error)

    # ---- Between batches

    def perform(self, op: Operation) -> Any:
        match op:
            case Update():
                try:
                    with self._pipeline.turns:
                        self._model.load(op.weights, op.strict)
                finally:
                    self._pipeline.drain()  # the snapshot is freed next, on another stream
            case Warmup():
                return self._warm_up(op.row.singles()[0])
            case GetShapes():
                return self._model.shapes
            case StartProfile():
                self._stop_profile(None)  # one whose end a Ctrl-C has cut short
                if self._index == 0:
                    many = len(self._options.devices) > 1
                    self._profiler = Profiler(self._device.type == "cuda", all_threads=many)
                self._profiling = True
            case StopProfile():
                self._stop_profile(op.path)
        return None

    def _stop_profile(self, path: str | None) -> None:
        profiler, self._profiler, self._profiling = self._profiler, None, False
        if profiler:
            profiler.stop(path)

    def _warm_up(self, row: Rows) -> list[str]:
        """Returns warnings."""
        pipeline, layout, before = self._pipeline, row.layout, self.recompiles
        self._examples.setdefault(layout.code, row)
        if self._compiled:
            self._compiled.warm(layout)
        try:
            if isinstance(pipeline, CudaPipeline) and self._options.cuda_graphs:
                take_workspace()  # cut from a pass's block later, it would keep all of that block
            outputs = self._run_every_size(row)
            if not isinstance(pipeline, CudaPipeline):
                return []
            if self._torch_records:
                with pipeline.turns.alone():
                    for _ in range(2):  # torch records on a later run than the one that compiles
                        self._run_every_size(row)
            elif self._options.cuda_graphs and not pipeline.has_graphs(layout):
                most = self._memory.limits.get(layout.code, self._options.max_batch)
                return pipeline.capture(row, {n: outputs[n] for n in outputs if n <= most})
            return []
        except BaseException as error:
            raise self.diagnose(error).exception() from None
        finally:
            self._warmup_compilations += self.recompiles - before

    def _run_every_size(self, row: Rows) -> dict[int, Output]:
        largest = self._options.max_batch
        sizes = {1, min(2, largest), max(1, largest // 4), largest}
        if self._fixed_sizes:
            sizes = {self._size_for(rows) for rows in range(1, largest + 1)}
        outputs = {}
        # Torch's CUDA allocator can split a cached block for a smaller pass, but not grow one.
        for size in sorted(sizes, reverse=self._device.type == "cuda"):
            start = time.monotonic()
            outputs[size] = self.launch([row] * size, size).result()
            took = time.monotonic() - start
            message = "warm-up on %s: batch size %d took %.1f s (%d of %d)"
            level = logging.INFO if took > 0.5 else logging.DEBUG
            _log.log(level, message, self._device, size, took, len(outputs), len(sizes))
        return outputs

    def close(self) -> None:
        self._stop_profile(None)
        del self._model, self._compiled
        self._pipeline.close()
        del self._pipeline  # which refers back to this runner


def _seed(seed: int) -> None:
    """Only in a process of the engine's own."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
