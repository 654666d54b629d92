"""A replica as its worker sees it: launch a batch, or perform a control operation."""

import logging
import random
import time
from typing import Any

import numpy as np
import torch

from prefetch._device import memory, outputs
from prefetch._device.compiler import Compiled, make_safe_to_leave
from prefetch._device.cuda import CudaPipeline
from prefetch._device.host import HostPipeline
from prefetch._device.model import Model
from prefetch._device.outputs import Flight, Output
from prefetch._device.profiler import Profiler
from prefetch._device.threads import limit_this_thread
from prefetch._values import tensors
from prefetch._values.errors import BrokenError, Fault
from prefetch._values.layout import Bytes, Layout, layout_from
from prefetch._values.options import Options
from prefetch._values.padding import round_up
from prefetch._values.port import GetShapes, Op, StartProfile, StopProfile, Update, Warmup

_log = logging.getLogger("prefetch")


class Runner:
    def __init__(self, model: Any, options: Options, index: int) -> None:
        limit_this_thread(options.threads, len(options.devices))
        torch.set_grad_enabled(False)
        self._options = options
        self._index = index
        self._device = device = _usable_device(options.devices[index])
        self._pipeline: HostPipeline | CudaPipeline
        if device.type == "cuda":
            self._pipeline = CudaPipeline(device, self._forward, options.max_batch)
        else:
            self._pipeline = HostPipeline(device, self._forward)
        try:
            adopt = index == 0 and (options.isolate or not options.copy)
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
        self._captures = options.cuda_graphs and not (
            self._compiled and self._compiled.records_graphs
        )
        self._memory = memory.RowLimits()
        self._profiler: Profiler | None = None
        self._profiling = False
        self._warmup_compilations = 0

    @property
    def recompiles(self) -> int:
        return self._compiled.compilations - self._warmup_compilations if self._compiled else 0

    # ---- Batches

    def launch(self, layout: Layout, parts: list[Bytes], rows: int) -> Flight:
        """Raises what the model raises: pass that to `diagnose`."""
        limit = self._memory.limit(layout) if self._memory.limits else None
        if limit is not None and rows > limit:
            return self._in_parts(layout, b"".join(parts), rows, limit)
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
        return self._in_parts(layout, b"".join(parts), rows, self._memory.limits[layout])

    def _launch(self, layout: Layout, parts: list[Bytes], rows: int) -> Flight:
        size = self._size_for(rows) if self._fixed_sizes else rows
        if not rows:  # the result of no rows still has the structure and shapes of one
            size, parts = 1, [bytes(layout.row_bytes)]
        elif size > rows:
            last = next((part for part in reversed(parts) if part), b"")
            parts = [*parts, last[len(last) - layout.row_bytes :] * (size - rows)]
        return self._pipeline.launch(layout, parts, rows, size)

    def _size_for(self, rows: int) -> int:
        return min(round_up(rows), self._options.max_batch)

    def _in_parts(self, layout: Layout, data: bytes, rows: int, limit: int) -> Output:
        size = layout.row_bytes
        parts = [
            self.launch(
                layout, [data[row * size : (row + limit) * size]], min(limit, rows - row)
            ).result()
            for row in range(0, rows, limit)
        ]
        if len({part.layout.code for part in parts}) > 1:
            raise ValueError("the output's structure or shapes depend on the size of the batch")
        return Output(
            parts[0].layout,
            b"".join([part.data for part in parts]),
            sum(part.upload for part in parts),
            sum(part.compute for part in parts),
            sum(part.download for part in parts),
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

    def perform(self, op: Op) -> Any:
        match op:
            case Update():
                try:
                    self._model.load(op.weights, op.strict)
                finally:
                    self._pipeline.drain()  # the snapshot is freed next, on another stream
            case Warmup():
                return self._warm_up(layout_from(op.layout), op.row)
            case GetShapes():
                return self._model.shapes
            case StartProfile():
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

    def _warm_up(self, layout: Layout, row: bytes) -> list[str]:
        largest = self._options.max_batch
        sizes = {1, min(2, largest), max(1, largest // 4), largest}
        if self._fixed_sizes:
            sizes = {self._size_for(rows) for rows in range(1, largest + 1)}
        passes, before = 1, self.recompiles
        if self._compiled:
            self._compiled.warm(layout)
            passes = 3 if self._compiled.records_graphs else 1  # it records on a later run
        try:
            for done, size in enumerate(sorted(sizes), 1):
                start = time.monotonic()
                for _ in range(passes):
                    self.launch(layout, [row * size], size).result()
                took = time.monotonic() - start
                message = "warm-up on %s: batch size %d took %.1f s (%d of %d)"
                level = logging.INFO if took > 0.5 else logging.DEBUG
                _log.log(level, message, self._device, size, took, done, len(sizes))
            return self._capture(layout, row, sorted(sizes, reverse=True))
        except BaseException as error:
            raise self.diagnose(error).exception() from None
        finally:
            self._warmup_compilations += self.recompiles - before

    def _capture(self, layout: Layout, row: bytes, sizes: list[int]) -> list[str]:
        """Largest first, so that the others fit in its part of the pool. Returns warnings."""
        if not self._captures or not isinstance(self._pipeline, CudaPipeline):
            return []
        try:
            for size in sizes:
                self._pipeline.graphs.capture(layout, row, size)
        except Exception as error:
            cause = error.__context__ or error
            reason = f"{type(cause).__name__}: {str(cause).partition(chr(10))[0]}"
        else:
            return []
        self._captures = False
        self._pipeline.drain()
        self._pipeline.graphs.clear()
        return [f"prefetch: CUDA graph capture failed, so the model runs eagerly. {reason}"]

    def close(self) -> None:
        self._stop_profile(None)
        self._pipeline.close()
        del self._pipeline, self._model, self._compiled  # the pipeline refers back to this runner


def _usable_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"torch sees {torch.cuda.device_count()} CUDA devices")
        if device.type != "cuda":
            torch.zeros(1, device=device).cpu()
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device {name!r} can't be used: {reason}") from None
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _seed(seed: int) -> None:
    """Only in a process of the engine's own."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
