"""Warm-up: runs an example at each batch size, to compile code and capture graphs before any call.

Graphs and compiled code build in what the model held at that time. So after each update they are
brought up to date, or given up.
"""

import contextlib
import logging
import time
from collections.abc import Callable

import torch

from prefetch._data import fitting
from prefetch._data.errors import BrokenError, ModelError
from prefetch._data.layout import Layout, Target, layout_of
from prefetch._data.options import Options
from prefetch._data.rows import Rows
from prefetch._system import compat
from prefetch._torch.cuda.graphs import allocate_cublas_workspace
from prefetch._torch.cuda.pipeline import CudaPipeline
from prefetch._torch.model.baked import CODE, Baked
from prefetch._torch.model.rewinding import rewinding
from prefetch._torch.model.scratch import Scratch
from prefetch._torch.run.batch import BatchLauncher
from prefetch._torch.run.graphing import Sample

_log = logging.getLogger("prefetch")
_BUILT_IN = (
    "prefetch: an update changed {}, which {}. Keep what changes in a buffer of a fixed shape."
)
_GRAPHS_DROPPED = "the CUDA graphs have built in, so the model runs eagerly"
_TAKES_TEXT = (
    "prefetch: batches with text are neither compiled nor graphed. Compile the part of the model "
    "that comes after its tokenizer, or tokenize in the callers."
)
_RETURNS_TEXT = "prefetch: a pass that returns text is not graphed. Return the ids instead."
_COMPILED_AGAIN = "compiled code has built in, so that may be compiled again"


class Warmer:
    """Warms one replica up with each example, and keeps the result valid across updates."""

    def __init__(
        self,
        batches: BatchLauncher,
        options: Options,
        device: torch.device,
        warn: Callable[[str], None],
    ) -> None:
        self._batches, self._options, self._device, self._warn = batches, options, device, warn
        self._forward, self._pipeline = batches.forward, batches.pipeline
        self._grapher = batches.grapher
        # The examples of compiled code as they ran, padded and cast, and what that has built in.
        self._compiled: dict[bytes, Rows] = {}
        self._baked: list[Baked] = []
        self.compilations = 0  # that warm-ups have caused

    def warm_up(self, row: Rows) -> None:
        """The example of a module without `forward` is for whichever of its methods take it."""
        layout, methods = row.layout, self._options.methods
        if self._grapher:
            self._grapher.capture_steps_again()
        if layout.target or not methods or self._forward.model.has_a_call_of_its_own:
            self._warm_up_one_kind(row)
            return
        errors = []
        for name in methods:
            own = layout_of(layout.tree, layout.leaves, Target(name))
            try:
                self._warm_up_one_kind(Rows(own, 1, row.leaves))
            except ModelError as error:
                errors.append(error)
        if len(errors) == len(methods):
            raise errors[0]

    def _warm_up_one_kind(self, example: Rows) -> None:
        batches, before = self._batches, compat.compilations.count
        try:
            if (row := batches.prepare_example(example)) is None:
                return
            if self._options.check and batches.trials.changes_itself(batches.found, row):
                self._warm_up_without_a_trace(row)
            else:
                self._warm_up_the_model(row)
        except BaseException as error:
            raise batches.diagnose(error).exception() from None
        finally:
            self.compilations += compat.compilations.count - before

    def _warm_up_without_a_trace(self, row: Rows) -> None:
        """For a model whose passes change it, so that its first call finds it as it was given.

        A scratch copy does the warm-up, unless there are compiled code or graphs to make. Those
        belong to the module itself, which then has to run, and is rewound afterwards.
        """
        with self._pipeline.device_lock:
            is_compiled = Scratch(self._forward.call_for(row.layout.target)).has_compiled_parts
        if is_compiled or self._options.fixes_shapes(self._device.type):
            model, grapher = self._forward.model, self._grapher
            rewound = grapher.rewinding() if grapher else rewinding(model)
            # This fails if the state that one batch size has left does not fit the next.
            with contextlib.suppress(RuntimeError), rewound:
                self._warm_up_the_model(row)
                return
            self._pipeline.drain()
        self._run_every_size(row, on_a_copy=True)

    def _warm_up_the_model(self, row: Rows) -> None:
        layout, grapher, pipeline = row.layout, self._grapher, self._pipeline
        compiled = self._forward.compiled.get(layout.target.method if layout.target else "")
        if compiled:
            compiled.warm(layout)
        if grapher:
            # Cut from a pass's freed block later, the workspace would keep all of that block.
            with pipeline.device_lock:
                allocate_cublas_workspace()
        output = self._run_every_size(row)
        if layout.texts and (compiled or grapher):
            self._warn(_TAKES_TEXT)
            return
        if compiled:
            self._compiled[layout.code] = row
            self._baked.append(Baked(self._forward.model, self._run_eagerly))
        if compiled and compiled.records_graphs and isinstance(pipeline, CudaPipeline):
            with pipeline.device_lock.lock.exclusive():
                for _ in range(2):  # torch records on a later run than the one that compiles
                    self._run_every_size(row)
        elif grapher and output.texts:
            self._warn(_RETURNS_TEXT)
        elif grapher:
            grapher.capture(Sample(row, self._batches.found))

    def _run_every_size(self, row: Rows, on_a_copy: bool = False) -> Layout:
        """Returns the output's layout."""
        largest = self._options.max_batch
        sizes = {1, min(2, largest), max(1, largest // 4), largest}
        if self._batches.fixed_sizes:
            sizes = {self._batches.size_for(rows) for rows in range(1, largest + 1)}
        # Torch's CUDA allocator can split a cached block for a smaller pass, but not grow one.
        for done, size in enumerate(sorted(sizes, reverse=self._device.type == "cuda"), 1):
            start = time.monotonic()
            scratch = self._batches.on_a_scratch_copy(row.layout.target)
            with scratch if on_a_copy else contextlib.nullcontext():
                output = self._batches.within_memory([row] * size, size).result()
            took = time.monotonic() - start
            message = "warm-up on %s: batch size %d took %.1f s (%d of %d)"
            level = logging.INFO if took > 0.5 else logging.DEBUG
            _log.log(level, message, self._device, size, took, done, len(sizes))
        return output.layout

    def refresh(self, had_code: bool) -> None:
        """After an update, brings what was built in up to date, or else drops the graphs and warns.

        `had_code` says whether the model had a digest of its code before the update.
        """
        try:
            refills = [x.refill(self._run_eagerly, self._pipeline.device_lock) for x in self._baked]
            refills += [self._grapher.refill()] if self._grapher else []
        except BrokenError:
            raise
        except Exception:  # the model fails now, and the next call will show why
            refills = [["the model"]]
        if not (changed := sorted({name.strip() for names in refills for name in names})):
            return
        why = _COMPILED_AGAIN
        if self._grapher and self._grapher.drop_all():
            # A model that only takes sessions' steps has no call to warm up with.
            why = _GRAPHS_DROPPED + (" until the next warmup()" if self._batches.examples else "")
        self._baked.clear()
        if changed == [CODE] and not had_code:
            # A factory's model gets its code with its first update, which is no cause to warn.
            for row in list(self._batches.examples.values()):
                self._warm_up_one_kind(row)
            if self._grapher:
                self._grapher.capture_steps_again()
        else:
            self._warn(_BUILT_IN.format(fitting.listed(changed), why))

    def _run_eagerly(self) -> None:
        """Runs each example once, so that the model rebuilds the caches that it has dropped."""
        if self._batches.known.stateful:
            return
        for row in self._compiled.values():
            with self._pipeline.device_lock:
                inputs = self._forward.inputs_from(row)
                call = self._forward.call_for(row.layout.target)
                self._forward.output(row.layout, inputs, row.count, eager=call)
