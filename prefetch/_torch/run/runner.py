"""A replica as its worker sees it: it is loaded, and performs operations between two batches.

Torch's CPU threads for one inference thread, leaving everyone else's as they were.

Torch's profiler, started and stopped on an inference thread.
"""

import contextlib
import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity

from prefetch._data import fitting
from prefetch._data.errors import BrokenError, ModelError
from prefetch._data.layout import Target, layout_of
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
from prefetch._system.process import after_fork
from prefetch._torch import compat
from prefetch._torch.compat import make_safe_to_leave
from prefetch._torch.cuda.graphs import take_workspace
from prefetch._torch.cuda.pipeline import CudaPipeline
from prefetch._torch.flight import Output
from prefetch._torch.model.replica import Model
from prefetch._torch.model.scratch import Scratch
from prefetch._torch.model.update import entries_of, load_update
from prefetch._torch.run.batch import Batches
from prefetch._torch.run.compile import Compiled
from prefetch._torch.run.warmup import CODE, Baked, rewinding
from prefetch._torch.tensors import usable_device

_log = logging.getLogger("prefetch")
_BUILT_IN = (
    "prefetch: an update changed {}, which {}. Keep what changes in a buffer of a fixed shape."
)
_GRAPHS_DROPPED = "the CUDA graphs have built in, so the model runs eagerly until the next warmup()"
_COMPILED_AGAIN = "compiled code has built in, so that may be compiled again"
_threads_lock = threading.Lock()
after_fork(lambda: _threads_lock._at_fork_reinit())  # type: ignore[attr-defined]


class Runner:
    def __init__(
        self, model: Any, options: Options, index: int, pool: Pool, warn: Callable[[str], None]
    ) -> None:
        limit_this_thread(options.threads, len(options.devices))
        torch.set_grad_enabled(False)
        self._options = options
        self._index = index
        self._device = device = usable_device(options.devices[index])
        self._batches = batches = Batches(options, device, pool)
        self._warn = warn
        self._warnings: list[str] | None = None  # while an operation's caller waits to show them
        try:
            adopt = index == 0 and (options.isolate or not options.copy)
            if options.factory and options.seed is not None:
                _seed(options.seed)
            with batches.pipeline.device_lock:
                batches.load(Model(model, options, device, adopt), self._warn_someone)
            batches.pipeline.drain()  # the caller may train on as soon as the constructor returns
            self._forward = forward = batches.forward
            if options.compile is not None:
                for name in forward.model.calls:
                    forward.compiled[name] = Compiled(options.compile, options.max_batch)
            make_safe_to_leave()  # the user's model may be a compiled one, too
        except BaseException:
            batches.close()
            raise
        if options.seed is not None:
            _seed(options.seed)
        self.launch, self.diagnose = batches.launch, batches.diagnose
        self.depth = batches.pipeline.depth
        self.entry_names = forward.model.entry_names
        self._warmed: dict[bytes, Rows] = {}  # as they ran: padded and cast
        self._baked: list[Baked] = []
        self._profiler: Profiler | None = None
        self._warmup_compilations = 0

    def _warn_someone(self, message: str) -> None:
        if self._warnings is None:
            self._warn(message)
        else:
            self._warnings.append(message)

    @property
    def recompiles(self) -> int:
        compiled = self._forward.compiled.get("")  # it counts for the whole thread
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
                    self._forward.frozen.release(op.tokens)
                # The present weights may be frozen again, and then need no second check.
                wanted = self._forward.frozen.names() | {Freeze.name_of_version(version)}
                self._batches.known.forget_frozen_weights(but=wanted)
            case Warmup():
                self._warnings = warnings = list[str]()
                try:
                    return self._warm_up_each(op.row.singles()[0]) + warnings
                finally:
                    self._warnings = None
            case GetShapes():
                return entries_of(self._forward.model.updatable())
            case StartProfile():
                self._stop_profile(None)  # one whose end a Ctrl-C has cut short
                if self._index == 0:
                    many = len(self._options.devices) > 1
                    self._profiler = Profiler(self._device.type == "cuda", all_threads=many)
                self._batches.profiling = True
            case StopProfile():
                self._stop_profile(op.path)
        return None

    def _freeze(self, freeze: Freeze, version: int) -> None:
        with self._batches.pipeline.device_lock:
            self._forward.frozen.hold(freeze, version)

    def _update(self, update: Update) -> list[str]:
        """Returns warnings."""
        model, pipeline = self._forward.model, self._batches.pipeline
        model.updatable()
        had_code = bool(model.code_digest)
        with pipeline.device_lock:
            warnings = self._forward.frozen.part_from_the_live_model()
            restructured = load_update(model, update)
        self._batches.known.forget_frozen_weights(but=self._forward.frozen.names())
        self._batches.known.updated(restructured)
        for compiled in self._forward.compiled.values():
            compiled.forget_sizes()
        try:
            refills = [x.refill(self._run_eagerly, pipeline.device_lock) for x in self._baked]
        except BrokenError:
            raise
        except Exception:  # the next call shows why
            refills = [["the model"]]
        if not (changed := sorted({name.strip() for names in refills for name in names})):
            return warnings
        is_graphed = self._drop_graphs()
        if changed == [CODE] and not had_code:  # a factory's model gets it with its first update
            for row in list(self._batches.examples.values()):
                warnings += self._warm_up(row)
            return warnings
        why = _GRAPHS_DROPPED if is_graphed else _COMPILED_AGAIN
        return [*warnings, _BUILT_IN.format(fitting.listed(changed), why)]

    def _drop_graphs(self) -> bool:
        """Whether there were any."""
        pipeline = self._batches.pipeline
        if is_graphed := isinstance(pipeline, CudaPipeline) and pipeline.has_graphs():
            pipeline.drop_graphs()
        self._baked.clear()
        return is_graphed

    def _run_eagerly(self) -> None:
        """So that the model derives again what it has dropped."""
        batches = self._batches
        for row in () if batches.known.stateful else self._warmed.values():
            with batches.pipeline.device_lock:
                inputs = self._forward.inputs_from(row)
                call = self._forward.call_for(row.layout.target)
                self._forward.output(row.layout, inputs, row.count, eager=call)

    def _stop_profile(self, path: str | None) -> None:
        profiler, self._profiler, self._batches.profiling = self._profiler, None, False
        if profiler:
            profiler.stop(path)

    def _warm_up_each(self, row: Rows) -> list[str]:
        """The example of a module without `forward` is for whichever of its methods take it."""
        layout, methods = row.layout, self._options.methods
        if layout.target or not methods or self._forward.model.has_a_call_of_its_own:
            return self._warm_up(row)
        warnings, errors = [], []
        for name in methods:
            own = layout_of(layout.tree, layout.leaves, Target(name))
            try:
                warnings += self._warm_up(Rows(own, 1, row.leaves))
            except ModelError as error:
                errors.append(error)
        if len(errors) == len(methods):
            raise errors[0]
        return warnings

    def _warm_up(self, example: Rows) -> list[str]:
        """Returns warnings."""
        batches, before = self._batches, self.recompiles
        try:
            if (row := batches.prepared(example)) is None:
                return []
            if not (self._options.check and batches.trials.is_restless(batches.found, row)):
                return self._warm_up_the_model(row)
            with batches.pipeline.device_lock:
                is_compiled = Scratch(self._forward.call_for(row.layout.target)).has_compiled_parts
            if is_compiled or self._options.fixes_shapes(self._device.type):  # which a copy is not
                # It fails if what one size has left does not fit the next.
                with contextlib.suppress(RuntimeError), rewinding(self._forward.model):
                    return self._warm_up_the_model(row)
                batches.pipeline.drain()
            self._run_every_size(row, on_a_copy=True)
            return []
        except BaseException as error:
            raise self.diagnose(error).exception() from None
        finally:
            self._warmup_compilations += self.recompiles - before

    def _warm_up_the_model(self, row: Rows) -> list[str]:
        batches, layout, pipeline = self._batches, row.layout, self._batches.pipeline
        compiled = self._forward.compiled.get(layout.target.method if layout.target else "")
        graphs = (
            pipeline if isinstance(pipeline, CudaPipeline) and not self._options.ragged else None
        )
        warnings = []
        if compiled:
            compiled.warm(layout)
        if graphs and self._options.cuda_graphs:
            take_workspace()  # cut from a pass's block later, it would keep all of that block
        outputs, baked = self._run_every_size(row), None
        if compiled or (graphs and self._options.cuda_graphs):
            # Before the capture, after which an eager pass would need memory of its own.
            self._warmed[layout.code] = row
            baked = Baked(self._forward.model, self._run_eagerly)
        if graphs and compiled and compiled.records_graphs:
            with graphs.device_lock.exclusive():
                for _ in range(2):  # torch records on a later run than the one that compiles
                    self._run_every_size(row)
        elif graphs and self._options.cuda_graphs and not compat.CAN_GRAPH:
            warnings = ["prefetch: cuda_graphs needs torch 2.11, so the model runs eagerly."]
        elif graphs and self._options.cuda_graphs and not graphs.has_graphs(layout):
            most = batches.row_limits.limits.get(layout.code, self._options.max_batch)
            warnings = graphs.capture(row, {n: outputs[n] for n in outputs if n <= most})
        if baked and (compiled or (graphs and graphs.has_graphs(layout))):
            self._baked.append(baked)
        return warnings

    def _run_every_size(self, row: Rows, on_a_copy: bool = False) -> dict[int, Output]:
        largest = self._options.max_batch
        sizes = {1, min(2, largest), max(1, largest // 4), largest}
        if self._batches.fixed_sizes:
            sizes = {self._batches.size_for(rows) for rows in range(1, largest + 1)}
        outputs = {}
        # Torch's CUDA allocator can split a cached block for a smaller pass, but not grow one.
        for size in sorted(sizes, reverse=self._device.type == "cuda"):
            start = time.monotonic()
            copy = self._batches.on_a_scratch_copy(row.layout.target)
            with copy if on_a_copy else contextlib.nullcontext():
                outputs[size] = self._batches.within_memory([row] * size, size).result()
            took = time.monotonic() - start
            message = "warm-up on %s: batch size %d took %.1f s (%d of %d)"
            level = logging.INFO if took > 0.5 else logging.DEBUG
            _log.log(level, message, self._device, size, took, len(outputs), len(sizes))
        return outputs

    def close(self) -> None:
        self._stop_profile(None)
        del self._forward
        self._baked.clear()
        self._batches.close()


def _seed(seed: int) -> None:
    """Only in a process of the engine's own."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def limit_this_thread(threads: int | None, replicas: int) -> None:
    """By default the replicas share half the cores, and the consumers get the rest."""
    with _threads_lock:
        default = torch.get_num_threads()  # also makes the setting below stick to this thread
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = threads or max(1, min(default, (cores or 1) // 2) // replicas)
        if threads != default:
            torch.set_num_threads(threads)
            # That also changed the default for new threads, which only another thread can undo.
            restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
            restorer.start()
            restorer.join()


class Profiler:
    def __init__(self, cuda: bool, all_threads: bool) -> None:
        # A second profiler in the process would crash it.
        if torch.autograd.profiler._is_profiler_enabled:
            raise RuntimeError("torch's profiler is already running in the engine's process")
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if cuda else [])]
        config = torch._C._profiler._ExperimentalConfig(profile_all_threads=all_threads)
        self._profile = torch.profiler.profile(activities=activities, experimental_config=config)
        self._profile.start()

    def stop(self, path: str | None) -> None:
        self._profile.stop()
        if path is not None:
            self._profile.export_chrome_trace(path)
