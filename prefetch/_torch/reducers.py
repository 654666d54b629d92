"""How to pickle the kinds of model that refuse it, or that would come back changed."""

import contextlib
import copy
import io
import operator
import sys
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from prefetch._data.weights import module_of
from prefetch._torch import holders
from prefetch._torch.holders import BOOKKEEPING, GENERATED

_SCRIPTED = torch.jit.ScriptModule, torch.jit.ScriptFunction
_TRANSFORMERS = "transformers.modeling_utils"


class Reducers:
    def __init__(self, model: Any) -> None:
        parts = () if (module := module_of(model)) is None else holders.parts_of(module)
        self._holders = holders.Holders(part for _, part in parts)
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
        if holders.is_weak(value):
            return holders.weak_like(value), (holders.target_of(value),)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, _SCRIPTED):
            # Torch 2.16 can still make a script function, but has no public `save` or `load`.
            torch.jit._serialization.save(value, file := io.BytesIO())
            hooks = holders.python_hooks(value) if isinstance(value, nn.Module) else {}
            return _scripted, (file.getvalue(),), hooks or None, None, None, holders.add_hooks
        if kind is nn.parallel.DistributedDataParallel:
            return object.__new__, (nn.DataParallel,), holders.without_its_process_group(value)
        if kind is torch.ScriptMethod:
            return getattr, (torch.jit._recursive.wrap_cpp_module(value.owner), value.name)
        if issubclass(kind, torch.fx.GraphModule):
            return self._graph_module(value)
        if kind.__name__ == "GuardsFn" and _is_exports(kind):  # its check, without dynamo around it
            check = holders.cells_of(value.forward).get("func", value.forward)
            return nn.Module, (), vars(value) | {"forward": check, GENERATED: ""}
        if issubclass(kind, nn.Module) and parametrize.is_parametrized(value):
            original: Any = parametrize.type_before_parametrizations(value)
            state = original.__getstate__(value)
            return object.__new__, (original,), state, None, None, _parametrize
        if (base := self._pretrained) and issubclass(kind, base):
            return _registered, (kind, base, value.config), value.__getstate__()
        return None

    def _function(self, function: Any) -> Any:
        if (compiled := holders.compiled_parts(function)) and "<locals>" in _place_of(function):
            return operator.call, compiled
        named = list(holders.globals_of(function).values())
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
