"""One replica as its inference thread sees it.

The thread creates a `Runner`, which loads the model. It then calls `launch` for each batch, and
`perform` for each operation, such as an update, between two batches.
"""

import functools
import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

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
from prefetch._system import compat
from prefetch._system.pool import Pool
from prefetch._system.process import after_fork, usable_cores
from prefetch._torch.model.replica import Model, await_callers_writes
from prefetch._torch.model.update import entries_of, load_update
from prefetch._torch.run.batch import BatchLauncher
from prefetch._torch.run.compile import Compiled
from prefetch._torch.run.warmup import Warmer
from prefetch._torch.tensors import usable_device

_threads_lock = threading.Lock()
after_fork(lambda: _threads_lock._at_fork_reinit())  # type: ignore[attr-defined]


class Runner:
    """Everything here runs on the replica's own inference thread.

    Attributes:
        launch: Starts a batch: see `BatchLauncher.launch`.
        diagnose: Turns what `launch` has raised into the fault that its callers get.
        depth: How many batches may be in flight at once.
        entry_names: The names that `forward=` and `methods=` use, for a learner's description.
    """

    def __init__(
        self, model: Any, options: Options, index: int, pool: Pool, warn: Callable[[str], None]
    ) -> None:
        """Loads replica number `index`. `warn` must drop a warning whose first line it has seen."""
        _limit_threads(options.threads, len(options.devices))
        torch.set_grad_enabled(False)
        self._options = options
        self._index = index
        self._device = device = usable_device(options.devices[index])
        self._warn_listeners = warn
        self._warnings: list[str] | None = None  # while an operation's caller waits to show them
        self._batches = batches = BatchLauncher(options, device, pool, self._warn)
        try:
            adopt = index == 0 and (options.isolate or not options.copy)
            if options.factory and options.seed is not None:
                _seed(options.seed)
            with batches.pipeline.device_lock:
                batches.load(Model(model, options, device, adopt))
            batches.pipeline.drain()  # the caller may train on as soon as the constructor returns
            self._forward = forward = batches.forward
            if options.compile is not None:
                for name in forward.model.calls:
                    forward.compiled[name] = Compiled(options.compile, options.max_batch)
            compat.keep_device_guard_alive()  # always, since the model itself may be compiled
        except BaseException:
            batches.close()
            raise
        if options.seed is not None:
            _seed(options.seed)
        self.launch, self.diagnose = batches.launch, batches.diagnose
        self.depth = batches.pipeline.depth
        self.entry_names = forward.model.entry_names
        self._warmer = Warmer(batches, options, device, self._warn)
        self._profiler: torch.profiler.profile | None = None

    @property
    def recompiles(self) -> int:
        """How often the model has been compiled outside a warm-up."""
        if self._options.compile is None:
            return 0
        return compat.compilations.count - self._warmer.compilations

    def perform(self, op: Operation | Release, version: int) -> Any:
        """Carries out an operation while no batch is in flight, and returns its reply's value.

        `version` is that of the present weights. An update or a warm-up returns its warnings.
        """
        pipeline, frozen = self._batches.pipeline, self._forward.frozen
        match op:
            case Update():
                try:
                    return self._warnings_of(self._update, op)
                finally:
                    pipeline.drain()  # the snapshot is freed next, on another stream
            case Freeze():
                try:
                    with pipeline.device_lock:
                        frozen.add(op, version)
                finally:
                    pipeline.drain()
            case Release():
                with pipeline.device_lock:
                    frozen.release(op.tokens)
                # The present weights may be frozen again, and then need no second check.
                wanted = frozen.names() | {Freeze.name_of_version(version)}
                self._batches.known.forget_frozen_weights(but=wanted)
            case Warmup():
                return self._warnings_of(self._warmer.warm_up, op.row.singles()[0])
            case GetShapes():
                return entries_of(self._forward.model.updatable())
            case StartProfile():
                self._stop_profile(None)  # one whose end a Ctrl-C has cut short
                self._start_profile()
            case StopProfile():
                self._stop_profile(op.path)
        return None

    def _update(self, update: Update) -> None:
        forward, known = self._forward, self._batches.known
        forward.model.updatable()
        had_code = bool(forward.model.code_digest)
        with self._batches.pipeline.device_lock:
            if warning := forward.frozen.detach_from_live_model():
                self._warn(warning)
            restructured = load_update(forward.model, update)
        known.forget_frozen_weights(but=forward.frozen.names())
        known.note_update(restructured)
        for compiled in forward.compiled.values():
            compiled.forget_sizes()
        self._warmer.refresh(had_code)

    def _warn(self, message: str) -> None:
        if self._warnings is None:
            self._warn_listeners(message)
        else:
            self._warnings.append(message)

    def _warnings_of(self, work: Callable[[Any], None], argument: Any) -> list[str]:
        """Does the work, and keeps its warnings for the caller, who shows them at its own line."""
        self._warnings = warnings = list[str]()
        try:
            work(argument)
        finally:
            self._warnings = None
        return warnings

    def _start_profile(self) -> None:
        """A second profiler would crash the process, so the first replica's records them all."""
        if self._index == 0:
            if compat.is_profiling():
                raise RuntimeError("torch's profiler is already running in the engine's process")
            activities = [torch.profiler.ProfilerActivity.CPU]
            if self._device.type == "cuda":
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            config = compat.profiler_config(all_threads=len(self._options.devices) > 1)
            profiler = torch.profiler.profile(activities=activities, experimental_config=config)
            profiler.start()
            self._profiler = profiler
        self._batches.profiling = True

    def _stop_profile(self, path: str | None) -> None:
        profiler, self._profiler, self._batches.profiling = self._profiler, None, False
        if profiler is not None:
            profiler.stop()
            if path is not None:
                profiler.export_chrome_trace(path)

    def close(self) -> None:
        """Lets go of the model first, so that closing the pipeline frees the model's memory too."""
        self._stop_profile(None)
        del self._forward, self._warmer
        self._batches.close()


def _seed(seed: int) -> None:
    """Seeds the global generators. `seed=` is only allowed in a process of the engine's own."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _limit_threads(threads: int | None, replicas: int) -> None:
    """Sets torch's number of CPU threads for this thread, and leaves everyone else's as it was.

    By default the replicas share half the cores, and the callers get the rest.
    """
    with _threads_lock:
        default = torch.get_num_threads()  # also makes the setting below stick to this thread
        threads = threads or max(1, min(default, usable_cores() // 2) // replicas)
        if threads != default:
            torch.set_num_threads(threads)
            # That also changed the default for new threads, which only another thread can undo.
            restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
            restorer.start()
            restorer.join()


def loader(model: Any, options: Options) -> Callable[[int, Pool, Callable[[str], None]], Runner]:
    """Returns what an inference thread calls to load its replica. Call it on the owner's thread."""
    await_callers_writes(model)
    return functools.partial(Runner, model, options)
