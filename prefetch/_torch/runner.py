"""A replica as its worker sees it: it is loaded, and performs operations between two batches."""

import functools
import logging
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from prefetch._data.errors import BrokenError
from prefetch._data.messages import (
    Freeze,
    GetShapes,
    Operation,
    Release,
    StartProfile,
    StopProfile,
    Update,
    Warmup,
)
from prefetch._data.options import Options
from prefetch._data.rows import Rows
from prefetch._system.pool import Pool
from prefetch._torch import loading, modes, slot
from prefetch._torch.batches import Batches
from prefetch._torch.capture import take_workspace
from prefetch._torch.compiler import Compiled
from prefetch._torch.cuda import CudaPipeline
from prefetch._torch.device_guard import make_safe_to_leave
from prefetch._torch.frozen import FrozenModels
from prefetch._torch.model import Model
from prefetch._torch.outputs import Output
from prefetch._torch.placement import usable_device
from prefetch._torch.profiler import Profiler
from prefetch._torch.tables import Tables
from prefetch._torch.threads import limit_this_thread

_log = logging.getLogger("prefetch")
_GRAPHS_DROPPED = (
    "prefetch: an update changed state that the CUDA graphs hold and that can't be refilled in "
    "place, so the model runs eagerly until the next warmup()."
)


class Runner:
    def __init__(
        self, model: Any, options: Options, index: int, pool: Pool, warn: Callable[[str], None]
    ) -> None:
        limit_this_thread(options.threads, len(options.devices))
        torch.set_grad_enabled(False)
        self._options = options
        self._index = index
        self._device = device = usable_device(options.devices[index])
        self._batches = batches = Batches(options, device, pool, warn)
        try:
            adopt = index == 0 and (options.isolate or not options.copy)
            if options.factory and options.seed is not None:
                _seed(options.seed)
            with batches.pipeline.device_lock:
                self.model = batches.model = Model(model, options, device, adopt)
            batches.pipeline.drain()  # the caller may train on as soon as the constructor returns
            batches.frozen = FrozenModels(self.model, functools.partial(_load, options.key, device))
            for name, method in batches.methods.items() if options.compile is not None else ():
                arguments = options.compile or {}
                method.compiled = Compiled(self.model.calls[name], arguments, options.max_batch)
            make_safe_to_leave()  # the user's model may be a compiled one, too
        except BaseException:
            batches.close()
            raise
        if options.seed is not None:
            _seed(options.seed)
        self.launch, self.diagnose = batches.launch, batches.diagnose
        self.depth = batches.pipeline.depth
        self.floats = "float32" if self.model.floats == "bfloat16" else self.model.floats
        self._profiler: Profiler | None = None
        self._warmup_compilations = 0

    @property
    def recompiles(self) -> int:
        compiled = self._batches.methods[""].compiled  # it counts for the whole thread
        return compiled.compilations - self._warmup_compilations if compiled else 0

    def perform(self, op: Operation | Release, version: int) -> Any:
        match op:
            case Update() | Freeze():
                try:
                    return self._update(op) if isinstance(op, Update) else self._freeze(op, version)
                finally:
                    self._batches.pipeline.drain()  # the snapshot is freed next, on another stream
            case Release():
                with self._batches.pipeline.device_lock:
                    self._batches.frozen.release(op.tokens)
            case Warmup():
                return self._warm_up(op.row.singles()[0])
            case GetShapes():
                return loading.entries_of(self.model.updatable())
            case StartProfile():
                self._stop_profile(None)  # one whose end a Ctrl-C has cut short
                if self._index == 0:
                    many = len(self._options.devices) > 1
                    self._profiler = Profiler(self._device.type == "cuda", all_threads=many)
                self._batches.profiling = True
            case StopProfile():
                self._stop_profile(op.path)
        return None

    def _freeze(self, freeze: Freeze, version: int) -> list[str]:
        with self._batches.pipeline.device_lock:
            return self._batches.frozen.hold(freeze, version)

    def _update(self, update: Update) -> list[str]:
        """Returns warnings."""
        module, pipeline = self.model.updatable(), self._batches.pipeline
        graphed = isinstance(pipeline, CudaPipeline) and pipeline.has_graphs()
        compiled = [x.compiled for x in self._batches.methods.values() if x.compiled]
        with pipeline.device_lock:
            warnings = self._batches.frozen.part_from_the_live_model(not update.already_loaded)
        if update.already_loaded:
            refilled = not modes.acts_on_its_mode(module)
        else:
            tables = Tables(module) if graphed or compiled else None
            with pipeline.device_lock:
                more, changed = loading.load(module, update, self._options.key, self._device)
            warnings += more
            refilled = tables is None or tables.refill(self._derive, pipeline.device_lock)
            refilled &= not changed
        for each in () if refilled else compiled:
            each.forget_sizes()
        if isinstance(pipeline, CudaPipeline) and graphed and not refilled:
            pipeline.drop_graphs()
            warnings.append(_GRAPHS_DROPPED)
        return warnings

    def _derive(self) -> None:
        for row in self._batches.examples.values():
            self._batches.probe(row)

    def _stop_profile(self, path: str | None) -> None:
        profiler, self._profiler, self._batches.profiling = self._profiler, None, False
        if profiler:
            profiler.stop(path)

    def _warm_up(self, row: Rows) -> list[str]:
        """Returns warnings."""
        batches, layout, before = self._batches, row.layout, self.recompiles
        pipeline, compiled = batches.pipeline, batches.method_of(layout.target).compiled
        batches.examples.setdefault(layout.code, row)
        if compiled:
            compiled.warm(layout)
        try:
            if isinstance(pipeline, CudaPipeline) and self._options.cuda_graphs:
                take_workspace()  # cut from a pass's block later, it would keep all of that block
            outputs = self._run_every_size(row)
            batches.marked(outputs[1], [row])
            if not isinstance(pipeline, CudaPipeline) or self._options.ragged:
                return []
            if compiled and compiled.records_graphs:
                with pipeline.device_lock.exclusive():
                    for _ in range(2):  # torch records on a later run than the one that compiles
                        self._run_every_size(row)
            elif self._options.cuda_graphs and not slot.CAN_GRAPH:
                return ["prefetch: cuda_graphs needs torch 2.11, so the model runs eagerly."]
            elif self._options.cuda_graphs and not pipeline.has_graphs(layout):
                most = batches.row_limits.limits.get(layout.code, self._options.max_batch)
                return pipeline.capture(row, {n: outputs[n] for n in outputs if n <= most})
            return []
        except BaseException as error:
            raise self.diagnose(error).exception() from None
        finally:
            self._warmup_compilations += self.recompiles - before

    def _run_every_size(self, row: Rows) -> dict[int, Output]:
        largest = self._options.max_batch
        sizes = {1, min(2, largest), max(1, largest // 4), largest}
        if self._batches.fixed_sizes:
            sizes = {self._batches.size_for(rows) for rows in range(1, largest + 1)}
        outputs = {}
        # Torch's CUDA allocator can split a cached block for a smaller pass, but not grow one.
        for size in sorted(sizes, reverse=self._device.type == "cuda"):
            start = time.monotonic()
            outputs[size] = self._batches.within_memory([row] * size, size).result()
            took = time.monotonic() - start
            message = "warm-up on %s: batch size %d took %.1f s (%d of %d)"
            level = logging.INFO if took > 0.5 else logging.DEBUG
            _log.log(level, message, self._device, size, took, len(outputs), len(sizes))
        return outputs

    def close(self) -> None:
        self._stop_profile(None)
        del self.model
        self._batches.close()


def _load(key: bytes, device: torch.device, model: Model, update: Update) -> list[str]:
    """Into a new copy, so that a failure breaks nothing."""
    try:
        return loading.load(model.updatable(), update, key, device).warnings
    except BrokenError as error:
        raise ValueError(f"the weights can't be loaded: {error.__cause__}") from None


def _seed(seed: int) -> None:
    """Only in a process of the engine's own."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
