"""Warm-up: runs an example at each batch size, to compile code and capture graphs before any call.

Graphs and compiled code build in what the model held at that time. This file also finds out, after
each update, whether they are still right.
"""

import contextlib
import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from prefetch._data import fitting, tensors
from prefetch._data.errors import BrokenError, ModelError
from prefetch._data.flight import Output
from prefetch._data.layout import Target, layout_of
from prefetch._data.options import Options
from prefetch._data.rows import Rows
from prefetch._system import compat
from prefetch._torch.cuda.graphs import allocate_cublas_workspace
from prefetch._torch.cuda.pipeline import CudaPipeline
from prefetch._torch.model.description import SCALARS, Description, fingerprint
from prefetch._torch.model.graft import Code, Graft
from prefetch._torch.model.replica import Model
from prefetch._torch.model.scratch import Scratch
from prefetch._torch.run.batch import BatchLauncher

_log = logging.getLogger("prefetch")
_CODE = "forward= or methods="  # stands for those among the names of what an update has changed
_BUILT_IN = (
    "prefetch: an update changed {}, which {}. Keep what changes in a buffer of a fixed shape."
)
_GRAPHS_DROPPED = "the CUDA graphs have built in, so the model runs eagerly until the next warmup()"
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
        self._cuda = self._pipeline if isinstance(self._pipeline, CudaPipeline) else None
        self._warmed: dict[bytes, Rows] = {}  # by layout, the examples as they ran: padded and cast
        self._baked: list[Baked] = []
        self.compilations = 0  # that warm-ups have caused

    def warm_up(self, row: Rows) -> None:
        """The example of a module without `forward` is for whichever of its methods take it."""
        layout, methods = row.layout, self._options.methods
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
            # This fails if the state that one batch size has left does not fit the next.
            with contextlib.suppress(RuntimeError), _rewinding(self._forward.model):
                self._warm_up_the_model(row)
                return
            self._pipeline.drain()
        self._run_every_size(row, on_a_copy=True)

    def _warm_up_the_model(self, row: Rows) -> None:
        layout, options = row.layout, self._options
        compiled = self._forward.compiled.get(layout.target.method if layout.target else "")
        cuda = None if options.ragged else self._cuda  # a ragged output is packed on the host
        wants_graphs = bool(cuda and options.cuda_graphs)
        if compiled:
            compiled.warm(layout)
        if wants_graphs:
            # Cut from a pass's freed block later, the workspace would keep all of that block.
            allocate_cublas_workspace()
        outputs = self._run_every_size(row)
        if layout.texts and (compiled or wants_graphs):
            self._warn(_TAKES_TEXT)
            return
        if wants_graphs and outputs[1].layout.texts:
            self._warn(_RETURNS_TEXT)
            wants_graphs = False
        if not (compiled or wants_graphs):
            return
        # This runs an eager pass, which after the capture would need memory of its own.
        self._warmed[layout.code] = row
        baked = Baked(self._forward.model, self._run_eagerly)
        if cuda and compiled and compiled.records_graphs:
            with cuda.device_lock.exclusive():
                for _ in range(2):  # torch records on a later run than the one that compiles
                    self._run_every_size(row)
        elif wants_graphs and not compat.CAN_GRAPH:
            self._warn("prefetch: cuda_graphs needs torch 2.11, so the model runs eagerly.")
        elif cuda and wants_graphs and not cuda.has_graphs(layout):
            most = self._batches.row_limits.limits.get(layout.code, options.max_batch)
            cuda.capture(row, {size: output for size, output in outputs.items() if size <= most})
        if compiled or (cuda and cuda.has_graphs(layout)):
            self._baked.append(baked)

    def _run_every_size(self, row: Rows, on_a_copy: bool = False) -> dict[int, Output]:
        largest = self._options.max_batch
        sizes = {1, min(2, largest), max(1, largest // 4), largest}
        if self._batches.fixed_sizes:
            sizes = {self._batches.size_for(rows) for rows in range(1, largest + 1)}
        outputs = {}
        # Torch's CUDA allocator can split a cached block for a smaller pass, but not grow one.
        for size in sorted(sizes, reverse=self._device.type == "cuda"):
            start = time.monotonic()
            scratch = self._batches.on_a_scratch_copy(row.layout.target)
            with scratch if on_a_copy else contextlib.nullcontext():
                outputs[size] = self._batches.within_memory([row] * size, size).result()
            took = time.monotonic() - start
            message = "warm-up on %s: batch size %d took %.1f s (%d of %d)"
            level = logging.INFO if took > 0.5 else logging.DEBUG
            _log.log(level, message, self._device, size, took, len(outputs), len(sizes))
        return outputs

    def refresh(self, had_code: bool) -> None:
        """After an update, brings what was built in up to date, or else drops the graphs and warns.

        `had_code` says whether the model had a digest of its code before the update.
        """
        try:
            refills = [x.refill(self._run_eagerly, self._pipeline.device_lock) for x in self._baked]
        except BrokenError:
            raise
        except Exception:  # the model fails now, and the next call will show why
            refills = [["the model"]]
        if not (changed := sorted({name.strip() for names in refills for name in names})):
            return
        why = _COMPILED_AGAIN
        if self._cuda and self._cuda.has_graphs():
            self._cuda.drop_graphs()
            why = _GRAPHS_DROPPED
        self._baked.clear()
        if changed == [_CODE] and not had_code:
            # A factory's model gets its code with its first update, which is no cause to warn.
            for row in list(self._batches.examples.values()):
                self._warm_up_one_kind(row)
        else:
            self._warn(_BUILT_IN.format(fitting.listed(changed), why))

    def _run_eagerly(self) -> None:
        """Runs each example once, so that the model rebuilds the caches that it has dropped."""
        if self._batches.known.stateful:
            return
        for row in self._warmed.values():
            with self._pipeline.device_lock:
                inputs = self._forward.inputs_from(row)
                call = self._forward.call_for(row.layout.target)
                self._forward.output(row.layout, inputs, row.count, eager=call)


class Baked:
    """What graphs and compiled code have taken from a model for good, and an update may change.

    A graph holds each tensor by its address, and has every number built in.
    """

    def __init__(self, model: Model, run: Callable[[], object]) -> None:
        """`run` makes an eager pass.

        What that pass replaces, such as a policy's last distribution, is only left over from it. It
        is no input of the next pass, so changes to it are ignored.
        """
        self._model = model
        before = _contents(model)
        run()
        self._held = _contents(model)
        self._leftovers = {x for x, value in self._held.items() if _differ(before.get(x), value)}
        # Their closures may hold tensors that a graph reads, so they must outlive an update.
        self._calls = model.calls

    def refill(self, run: Callable[[], object], lock: AbstractContextManager[None]) -> list[str]:
        """After an update, copies each replaced tensor's new values into the old one.

        Returns the names of what has changed in any other way.
        """
        now = _contents(self._model)
        if self._changed(now):  # the model may derive it again
            run()
            now = _contents(self._model)
        if changed := self._changed(now):
            return changed
        with lock, torch.inference_mode():  # which may write to any tensor
            for path, old in self._held.items():
                if torch.is_tensor(old) and path not in self._leftovers and now[path] is not old:
                    if 0 not in old.stride():
                        old.copy_(now[path])
                    elif not torch.equal(old, now[path]):  # an expanded one can't be written to
                        changed.append(path)
        return changed

    def _changed(self, now: dict[str, Any]) -> list[str]:
        paths = (self._held.keys() | now.keys()) - self._leftovers
        return sorted(x for x in paths if _form(self._held.get(x)) != _form(now.get(x)))


def _differ(one: Any, other: Any) -> bool:
    return one is not other if torch.is_tensor(one) or torch.is_tensor(other) else one != other


def _form(value: Any) -> Any:
    return (value.shape, value.dtype, value.device) if torch.is_tensor(value) else value


def _contents(model: Model) -> dict[str, Any]:
    """All that a pass can read, by path: the tensors on the device, and a text for the rest.

    An attribute, its node and its tensor have one path, so trailing spaces keep their keys apart.
    """
    found: dict[str, Any] = {_CODE: model.code_digest}
    if model.module is None:
        return found
    description = Description(model.module, model.entry_names)
    reach, objects = description.reach(), description.objects
    classes = description.classes()
    found |= {path: objects[path] for path in description.state}
    for path, node in description.nodes.items():
        slots = {key.rpartition(".")[2]: value for key, value in node.slots.items()}
        bases = classes[path].__mro__[:-1] if path in classes else ()
        for base in [x for x in bases if not x.__module__.startswith("torch.")]:
            slots = {key: x for key, x in vars(base).items() if type(x) in SCALARS} | slots
        for key, value in slots.items():
            if key.startswith("_forward_") or reach.includes(key) or node.code:
                found[f"{path}.{key}".lstrip(".")] = repr(value)
        found[f"{path or 'the model'} "] = node.kind, repr(node.items)
    for path, value in description.tensors.items():
        is_by_address = torch.is_tensor(value) and value.device.type == model.device.type
        found[f"{path}  "] = value if is_by_address else fingerprint(value, {})
    return found


class _Restoration(Graft):
    def _tensor(self, tensor: Any, form: str, old: Any) -> Any:
        """Puts back the very same tensor, which the owner of an adopted module may hold too."""
        return tensor


@contextlib.contextmanager
def _rewinding(model: Model) -> Iterator[None]:
    """Afterwards the module's buffers and attributes are as they were before."""
    if (module := model.module) is None:
        yield
        return
    before = Description(module, model.entry_names)
    buffers = [(owner, owner._buffers.copy()) for owner in module.modules() if _is_eager(owner)]
    held = filter(_can_be_written, [*before.tensors.values(), *module.buffers()])
    saved = [(x, x.clone() if torch.is_tensor(x) else copy.copy(x)) for x in held]
    try:
        yield
    finally:
        now, code = Description(module, model.entry_names), Code(before.classes(), before.others)
        _Restoration(now, before.nodes, before.tensors, code, model.device, alike=True).apply()
        for owner, own in buffers:
            owner._buffers.update(own)
        with torch.inference_mode():  # which may write to any tensor
            for original, values in saved:
                if original.shape == values.shape:
                    original[...] = values


def _is_eager(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _can_be_written(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.flags.writeable)
    return tensors.is_dense(value) and 0 not in value.stride()
