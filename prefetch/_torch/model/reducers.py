"""The part of sending a model to another process that needs torch.

`Reducers` pickles the kinds of model that refuse it, or that would come back changed. The rest of
this file carries torch's process-wide settings, which change a model's answers too.
"""

import contextlib
import copy
import operator
import sys
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from prefetch._data.weights import module_of
from prefetch._system import compat
from prefetch._torch.model import references
from prefetch._torch.model.copying import copy_function
from prefetch._torch.model.references import GENERATED, MODULE_INTERNALS

_SCRIPTED = torch.jit.ScriptModule, torch.jit.ScriptFunction
_TRANSFORMERS = "transformers.modeling_utils"

_UNKNOWN = object()
# The settings, by their paths in torch: first each getter with its setter, and then attributes.
_SETTERS = {
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "get_default_dtype": "set_default_dtype",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    "backends.cuda.fp16_bf16_reduction_math_sdp_allowed": (
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp"
    ),
} | {
    f"backends.cuda.{kind}_sdp_enabled": f"backends.cuda.enable_{kind}_sdp"
    for kind in ("flash", "mem_efficient", "math", "cudnn")
}
# A general setting comes before the particular ones, which it changes.
_ATTRIBUTES = [
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"backends.cuda.matmul.allow_{x}_reduced_precision_reduction" for x in ("fp16", "bf16")),
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cudnn.benchmark_limit",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.quantized.engine",
    "backends.fp32_precision",
    *(f"backends.{x}.fp32_precision" for x in ("cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"backends.mkldnn{x}.fp32_precision" for x in ("", ".matmul", ".conv", ".rnn")),
    "utils.deterministic.fill_uninitialized_memory",
    compat.VALIDATE_ARGS,
]


class Reducers:
    def __init__(self, model: Any) -> None:
        parts = () if (module := module_of(model)) is None else references.parts_of(module)
        self._finder = references.ReferenceFinder(part for _, part in parts)
        self.is_a_part = self._finder.is_a_part
        self.twins: list[Any] = []  # what shares the module's memory here, and will not there
        self._pretrained = getattr(sys.modules.get(_TRANSFORMERS), "PreTrainedModel", None)
        self._clones: dict[Any, Any] = {}
        self._exported: set[nn.Module] = set()
        self._cuda_state = _cuda_storages_of(module)
        self.tied_to_a_gpu = False  # by tensors that are not the module's state

    def movable_storage(self, storage: Any) -> bytes | None:
        """The contents of a CUDA storage that holds the module's state; else `None`."""
        if (identity := compat.cuda_storage_id(storage)) is None:
            return None
        if identity in self._cuda_state:
            return compat.storage_to_bytes(storage)
        self.tied_to_a_gpu = True
        return None

    def reduce(self, value: Any) -> Any:
        """Returns what `__reduce__` should, or `None` where cloudpickle does right by itself."""
        kind = type(value)
        may_share = issubclass(kind, (torch.Tensor, torch.jit.ScriptModule))
        if may_share and not self.is_a_part(value) and self._finder.leads_to_module(value):
            self.twins.append(value)
        if references.is_weak(value):
            return references.weak_like(value), (references.target_of(value),)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, _SCRIPTED):
            saved = compat.script_to_bytes(value)
            hooks = references.python_hooks(value) if isinstance(value, nn.Module) else {}
            return (
                compat.script_from_bytes,
                (saved,),
                hooks or None,
                None,
                None,
                references.add_hooks,
            )
        if kind is nn.parallel.DistributedDataParallel:
            return object.__new__, (nn.DataParallel,), references.without_its_process_group(value)
        if kind is torch.ScriptMethod:
            return getattr, (compat.owner_of_script_method(value), value.name)
        if issubclass(kind, torch.fx.GraphModule):
            return self._graph_module(value)
        # The input check of an exported module travels without dynamo's wrapper around it.
        if kind.__name__ == "GuardsFn" and _is_from_export(kind):
            check = references.cells_of(value.forward).get("func", value.forward)
            return nn.Module, (), vars(value) | {"forward": check, GENERATED: ""}
        if issubclass(kind, nn.Module) and parametrize.is_parametrized(value):
            original: Any = parametrize.type_before_parametrizations(value)
            state = original.__getstate__(value)
            return object.__new__, (original,), state, None, None, compat.restore_parametrizations
        if (base := self._pretrained) and issubclass(kind, base):
            return _registered, (kind, base, value.config), value.__getstate__()
        return None

    def _function(self, function: Any) -> Any:
        compiled = compat.compiled_parts(function)
        if compiled and "<locals>" in function.__code__.co_qualname:
            return operator.call, compiled
        named = references.globals_of(function).values()
        if function in self._clones.values() or not any(map(self._finder.leads_to_module, named)):
            return None
        # Imported by its name, it would find another model among its globals. A clone can't be
        # found by name, so cloudpickle sends it by value, with the globals that it uses.
        if function not in self._clones:
            self._clones[function] = copy_function(
                function, lambda x: x, {}, cells={}, scope=function.__globals__, named={}
            )
        return operator.getitem, ([self._clones[function]], 0)

    def _graph_module(self, module: Any) -> Any:
        """An exported module goes as its code and state: its own way would trace it again."""
        if "range_constraints" in vars(module):
            self._exported.update(module.modules())
        if module not in self._exported:
            return None
        state = {
            name: value
            for name, value in vars(module).items()
            if name in (*MODULE_INTERNALS, *compat.EXPORT_SPECS) or torch.is_tensor(value)
        }
        for hooks in "_forward_pre_hooks", "_forward_hooks":  # export's own need its graph
            state[hooks] = OrderedDict(x for x in state[hooks].items() if not _is_from_export(x[1]))
        state |= {"forward": types.MethodType(type(module).forward, module), GENERATED: module.code}
        return nn.Module, (), state


def _is_from_export(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torch.export.")


def _cuda_storages_of(module: nn.Module | None) -> set[int | None]:
    state = () if module is None else [*module.parameters(), *module.buffers()]
    return {
        compat.cuda_storage_id(tensor.untyped_storage())
        for tensor in state
        if tensor.is_cuda and not tensor.is_sparse and not nn.parameter.is_lazy(tensor)
    }


def _registered(kind: Any, base: Any, config: Any) -> Any:
    """Transformers gives `hidden_states` only for classes that were built in this process."""
    with contextlib.suppress(Exception):
        base.__init__(object.__new__(kind), copy.deepcopy(config))
    return object.__new__(kind)


def read_settings() -> dict[str, Any]:
    """The settings that this torch has, by path, in the order in which to apply them."""
    values = {path: _current(path) for path in [*_SETTERS, *_ATTRIBUTES]}
    return {path: value for path, value in values.items() if value is not _UNKNOWN}


def apply_settings(values: dict[str, Any]) -> None:
    """Sets only those that differ, since setting some is slow or warns."""
    for path, value in values.items():
        if _current(path) in (value, _UNKNOWN):
            continue
        if path in _SETTERS:
            operator.attrgetter(_SETTERS[path])(torch)(value)
        else:
            owner, _, name = path.rpartition(".")
            setattr(operator.attrgetter(owner)(torch), name, value)


def _current(path: str) -> Any:
    # This torch may lack the setting, or refuse an older getter once its successor is in use.
    with contextlib.suppress(AttributeError, RuntimeError):
        found = operator.attrgetter(path)(torch)
        return found() if path in _SETTERS else found
    return _UNKNOWN
