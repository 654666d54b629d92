"""How to pickle the kinds of model that refuse it, or that would come back changed.

Torch's process-wide settings, for a model that runs in another process.
"""

import contextlib
import copy
import functools
import io
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from prefetch._data.weights import module_of
from prefetch._torch.model import references
from prefetch._torch.model.references import BOOKKEEPING, GENERATED

_SCRIPTED = torch.jit.ScriptModule, torch.jit.ScriptFunction
_TRANSFORMERS = "transformers.modeling_utils"
_Setting = tuple[Callable[[], Any], Callable[[Any], object]]

_UNKNOWN = object()
_FUNCTIONS = {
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
    "distributions.Distribution._validate_args",
]


class Reducers:
    def __init__(self, model: Any) -> None:
        parts = () if (module := module_of(model)) is None else references.parts_of(module)
        self._holders = references.Holders(part for _, part in parts)
        self.is_a_part = self._holders.is_a_part
        self.twins: list[Any] = []  # what shares the module's memory here, and will not there
        self._pretrained = getattr(sys.modules.get(_TRANSFORMERS), "PreTrainedModel", None)
        self._clones: dict[Any, Any] = {}
        self._exported: set[nn.Module] = set()

    def reduce(self, value: Any) -> Any:
        """Or `None`, where cloudpickle does right."""
        kind = type(value)
        may_share = issubclass(kind, (torch.Tensor, torch.jit.ScriptModule))
        if may_share and not self.is_a_part(value) and self._holders.holds(value):
            self.twins.append(value)
        if references.is_weak(value):
            return references.weak_like(value), (references.target_of(value),)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, _SCRIPTED):
            # Torch 2.16 can still make a script function, but has no public `save` or `load`.
            torch.jit._serialization.save(value, file := io.BytesIO())
            hooks = references.python_hooks(value) if isinstance(value, nn.Module) else {}
            return _scripted, (file.getvalue(),), hooks or None, None, None, references.add_hooks
        if kind is nn.parallel.DistributedDataParallel:
            return object.__new__, (nn.DataParallel,), references.without_its_process_group(value)
        if kind is torch.ScriptMethod:
            return getattr, (torch.jit._recursive.wrap_cpp_module(value.owner), value.name)
        if issubclass(kind, torch.fx.GraphModule):
            return self._graph_module(value)
        if kind.__name__ == "GuardsFn" and _is_exports(kind):  # its check, without dynamo around it
            check = references.cells_of(value.forward).get("func", value.forward)
            return nn.Module, (), vars(value) | {"forward": check, GENERATED: ""}
        if issubclass(kind, nn.Module) and parametrize.is_parametrized(value):
            original: Any = parametrize.type_before_parametrizations(value)
            state = original.__getstate__(value)
            return object.__new__, (original,), state, None, None, _parametrize
        if (base := self._pretrained) and issubclass(kind, base):
            return _registered, (kind, base, value.config), value.__getstate__()
        return None

    def _function(self, function: Any) -> Any:
        if (compiled := references.compiled_parts(function)) and "<locals>" in _place_of(function):
            return operator.call, compiled
        named = list(references.globals_of(function).values())
        if function in self._clones.values() or not any(map(self._holders.holds, named)):
            return None
        # Imported by its name, it would find another model among its globals. A clone has no name.
        if function not in self._clones:
            clone = self._clones[function] = types.FunctionType(
                function.__code__, function.__globals__, closure=function.__closure__
            )
            clone.__defaults__ = function.__defaults__
            clone.__kwdefaults__ = function.__kwdefaults__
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
            if name in (*BOOKKEEPING, "_in_spec", "_out_spec") or torch.is_tensor(value)
        }
        for hooks in "_forward_pre_hooks", "_forward_hooks":  # export's own need its graph
            state[hooks] = OrderedDict(x for x in state[hooks].items() if not _is_exports(x[1]))
        state |= {"forward": types.MethodType(type(module).forward, module), GENERATED: module.code}
        return nn.Module, (), state


def _is_exports(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torch.export.")


def _place_of(function: Any) -> str:
    return str(function.__code__.co_qualname)


def _scripted(saved: bytes) -> Any:
    device = None if torch.cuda.is_available() else "cpu"
    return torch.jit._serialization.load(io.BytesIO(saved), device)


def _registered(kind: Any, base: Any, config: Any) -> Any:
    """Transformers gives `hidden_states` only for classes that were built in this process."""
    with contextlib.suppress(Exception):
        base.__init__(object.__new__(kind), copy.deepcopy(config))
    return object.__new__(kind)


def _parametrize(module: Any, state: dict[str, Any]) -> None:
    module.__setstate__(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


def read_settings() -> dict[str, Any]:
    values = {name: _present(get) for name, (get, _) in _settings().items()}
    return {name: value for name, value in values.items() if value is not _UNKNOWN}


def apply_settings(values: dict[str, Any]) -> None:
    """Only what differs, since some settings are slow or warn."""
    for name, (get, put) in _settings().items():
        if name in values and _present(get) not in (values[name], _UNKNOWN):
            put(values[name])


def _present(get: Callable[[], Any]) -> Any:
    # This torch may lack it, or refuse the older question once the newer setting is in use.
    with contextlib.suppress(AttributeError, RuntimeError):
        return get()
    return _UNKNOWN


def _at(path: str) -> Any:
    return operator.attrgetter(path)(torch)


def _call(path: str, *arguments: Any) -> Any:
    return _at(path)(*arguments)


def _assign(path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(_at(owner), name, value)


def _settings() -> dict[str, _Setting]:
    partial = functools.partial
    return {
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        **{get: (partial(_call, get), partial(_call, put)) for get, put in _FUNCTIONS.items()},
        **{path: (partial(_at, path), partial(_assign, path)) for path in _ATTRIBUTES},
    }
