"""A module beyond its state dict, as plain data: its submodules, attributes and helper objects.

A description has a node for each module, object and container, under its path from the root. What
a node holds is a scalar, or a list that starts with a tag:

    ["node", path]          another node
    ["state", path]         a parameter or a persistent buffer, which the state dict carries
    ["tensor", path, ...]   any other tensor or array, whose values travel beside the description
    ["other", path, text]   what is not data, such as a function. Equal texts mean equal values.
    ["kept"]                what the engine keeps its own of: see `_is_the_engines_own`
    ["unread"]              what no pass can read, and is too large to take along anyway

and the tags of `_value` for tuples, weak references, methods, dtypes and large ints.
"""

import collections
import functools
import io
import sys
import types
from collections.abc import Iterable
from typing import Any

import cloudpickle
import msgspec
import numpy as np
import torch
import xxhash
from torch import nn

from prefetch._data import tensors
from prefetch._data.layout import STORAGE
from prefetch._system import compat
from prefetch._system.signals import reraise_interruption
from prefetch._torch.model import references
from prefetch._torch.model.program import package_of
from prefetch._torch.model.reach import Reach, reach_of
from prefetch._torch.model.watch import GENERATORS

KEPT, UNREAD = ["kept"], ["unread"]
SCALARS = frozenset([type(None), bool, int, float, str, bytes])
CONTAINERS = {x.__name__: x for x in (list, set, dict, collections.OrderedDict, collections.deque)}
HOOKS = tuple(name for name in sorted(references.MODULE_INTERNALS) if name.startswith("_forward_"))
SCRIPT = "script"

_SMALL_BYTES, _SMALL_ITEMS, _SMALL_DEPTH = 1 << 16, 256, 3
_NO_ATTRIBUTES = references.MODULE_INTERNALS - {"training"} | {compat.COMPILED_CALL}


class Node(msgspec.Struct, array_like=True):
    kind: str  # its class's name
    slots: dict[str, Any] = {}  # its attributes; "_buffers.mean" is one in a module's table
    items: list[Any] = []  # of a container; a dict's keys and values take turns
    code: str = ""  # of a module that is generated code: `SCRIPT`, or that code's digest


class Description:
    """Describes a module, and keeps the real objects by their paths.

    Small attributes are described at once. A large one waits until some code of a pass turns out to
    name it.
    """

    def __init__(
        self, module: nn.Module, entry_names: Iterable[str], parts_only: bool = False
    ) -> None:
        """With `parts_only`, it only finds the paths of the submodules and of their state."""
        self.nodes: dict[str, Node] = {}
        self.modules: dict[str, nn.Module] = {}  # the registered ones, inside any wrappers
        self.objects: dict[str, Any] = {}  # all that has a path
        self.tensors: dict[str, Any] = {}  # the tensors and arrays that are not in the state dict
        self.others: dict[str, Any] = {}  # what is not data, such as functions
        self.picklable_others: dict[str, Any] = {}
        self.texts: dict[str, str] = {}  # the others' fingerprints
        self.paths: dict[int, str] = {}  # by id, of the module's parts and of the nodes
        self.state: set[str] = set()  # the paths of parameters and persistent buffers
        self._names = set(entry_names)
        self._unread: list[tuple[dict[str, Any], str, Any, str]] = []
        self._register(module, "")
        self.parts = self.paths.copy()  # the submodules and their state
        if parts_only:
            return
        first = next(module.parameters(), None)
        self._device = None if first is None else first.device
        for path, each in self.modules.items():
            self._describe_module(each, path)
        while self._unread and self._describe_what_is_read():
            pass

    def reach(self) -> Reach:
        # A string attribute may be the name of another attribute, or of a method.
        texts = [x for node in self.nodes.values() for x in node.slots.values() if type(x) is str]
        names = self._names.union(filter(str.isidentifier, texts))
        return reach_of(self.classes().values(), self.others.values(), names)

    def classes(self) -> dict[str, type]:
        """The class of each node that is not a container, by path."""
        kinds = {path: type(self.modules.get(path, self.objects[path])) for path in self.nodes}
        return {path: kind for path, kind in kinds.items() if kind not in CONTAINERS.values()}

    def portable_classes(self) -> dict[str, type]:
        """Leaves out the classes that torch makes for a single graph or parametrized layer.

        Such a class is tied to its one instance, so no other module can use it.
        """
        return {
            path: kind
            for path, kind in self.classes().items()
            if not self.nodes[path].code and kind.__module__ != "torch.nn.utils.parametrize"
        }

    def _describe_what_is_read(self) -> bool:
        """Describes the waiting attributes that a pass can read, and returns whether there were
        any.

        If so, their classes and functions may name yet more.
        """
        reach, waiting, self._unread = self.reach(), self._unread, []
        found = False
        for entry in waiting:
            slots, key, value, path = entry
            if reach.includes(key.rpartition(".")[2]):
                slots[key], found = self._value(value, path), True
            else:
                self._unread.append(entry)
        return found

    # ---- Modules

    def _register(self, module: nn.Module, path: str) -> None:
        """Wrappers have no path of their own, so a learner in DDP matches a bare model."""
        inner = unwrapped(module)
        is_new = id(inner) not in self.paths
        self.paths[id(module)] = self.paths.setdefault(id(inner), path)
        if not is_new:
            return
        self.modules[path], self.objects[path] = inner, module
        transient = getattr(inner, "_non_persistent_buffers_set", ())
        for name, tensor in [*inner._parameters.items(), *inner._buffers.items()]:
            if tensor is not None and name not in transient:
                place = _joined(path, name)
                self.paths.setdefault(id(tensor), place)
                self.objects[place] = tensor
                self.state.add(place)
        for name, child in inner._modules.items():
            if child is not None:
                self._register(child, _joined(path, name))

    def _describe_module(self, module: Any, path: str) -> None:
        node = self.nodes[path] = Node(type(module).__name__)
        if isinstance(module, torch.jit.ScriptModule):
            node.kind, node.code = getattr(module, "original_name", node.kind), SCRIPT
            listed = compat.script_attributes(module).items()
            attributes = {k: x for k, x in listed if type(x) in (*SCALARS, torch.Tensor)}
        else:
            attributes = {k: x for k, x in vars(module).items() if k not in _NO_ATTRIBUTES}
            for table in "_parameters", "_buffers":
                for name, value in getattr(module, table).items():
                    if value is not None and _joined(path, name) not in self.state:
                        attributes[f"{table}.{name}"] = value
            if (code := _generated_code(module)) is not None:
                node.kind, node.code = "generated", xxhash.xxh3_64_hexdigest(code.encode())
                attributes = {k: x for k, x in attributes.items() if torch.is_tensor(x)}
                attributes["training"] = module.training
            else:
                self._describe_tables(module, node, path)
        self._describe_attributes(node, attributes, path)

    def _describe_tables(self, module: nn.Module, node: Node, path: str) -> None:
        if children := module._modules:
            values = [self._value(x, _joined(path, name)) for name, x in children.items()]
            node.slots["_modules"] = list(map(list, zip(children, values, strict=True)))
        tables = {name: hooks for name in HOOKS if (hooks := vars(module).get(name))}
        # A hook's own number only shows how many hooks the process had made before it, so they are
        # numbered anew. Negative numbers can't clash with those of later hooks.
        numbers: dict[int, int] = {}
        for name, hooks in tables.items():
            node.slots[name] = [
                [
                    numbers.setdefault(number, -1 - len(numbers)),
                    self._value(x, f"{path}.{name}[{n}]"),
                ]
                for n, (number, x) in enumerate(hooks.items())
            ]

    def _describe_attributes(self, node: Node, attributes: dict[str, Any], path: str) -> None:
        slots = node.slots
        for key, value in attributes.items():
            if key == "device" and type(value) is str:
                slots[key] = KEPT
            elif type(value) in (bool, float, str) or value is None:
                slots[key] = value
            elif id(value) in self.paths or _is_small(value, _SMALL_DEPTH):
                slots[key] = self._value(value, _joined(path, key.rpartition(".")[2]))
            else:
                slots[key] = UNREAD
                self._unread.append((slots, key, value, _joined(path, key.rpartition(".")[2])))

    # ---- Values

    def _value(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return ["int", hex(value)] if kind is int and abs(value) >> 63 else value
        if (known := self.paths.get(id(value))) is not None:
            return ["state" if known in self.state else "node", known]
        if kind in (tuple, torch.Size):
            return [kind.__name__, *[self._value(x, f"{path}[{n}]") for n, x in enumerate(value)]]
        if references.is_weak(value):
            how = references.weak_like(value).__name__
            return ["weak", how, self._value(references.target_of(value), f"{path}()")]
        if references.is_a_method_by_name(value):
            self._names.add(value.__name__)
            return ["method", value.__name__, self._value(value.__self__, f"{path}.__self__")]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if _is_the_engines_own(value):
            return KEPT
        if form := self._form_of(value):
            self.tensors[path] = self.objects[path] = value
            return ["tensor", path, form]
        if kind in CONTAINERS.values() or _is_a_plain_object(value):
            self._describe_object(value, path)
            return ["node", path]
        self.others[path] = self.objects[path] = value
        self.texts[path], is_picklable = _fingerprint(value, self.parts)
        if is_picklable:
            self.picklable_others[path] = value
        return ["other", path, self.texts[path]]

    def _form_of(self, value: Any) -> str | None:
        """How a tensor or an array is rebuilt from its values, or `None` for any other value."""
        if type(value) is np.ndarray or isinstance(value, np.generic):
            if value.dtype.name not in STORAGE:
                return None
            return "array" if type(value) is np.ndarray else "scalar"
        if type(value) not in (torch.Tensor, nn.Parameter) or not tensors.is_dense(value):
            return None
        if value.dtype not in tensors.NAMES:
            return None
        place = "host" if value.is_cpu and value.device != self._device else "device"
        return f"{place} parameter" if type(value) is nn.Parameter else place

    def _describe_object(self, value: Any, path: str) -> None:
        self.paths[id(value)], self.objects[path] = path, value
        if isinstance(value, nn.Module):
            return self._describe_module(value, path)
        node = self.nodes[path] = Node(type(value).__name__)
        if isinstance(value, dict):
            for n, (key, item) in enumerate(list(value.items())):
                place = f"{path}[{key!r}]" if type(key) is str else f"{path}[{n}]"
                node.items += self._value(key, f"{place}.key"), self._value(item, place)
        elif type(value) in CONTAINERS.values():
            items = sorted(value, key=repr) if type(value) is set else list(value)
            node.items = [self._value(x, f"{path}[{n}]") for n, x in enumerate(items)]
            if type(value) is collections.deque:
                node.slots["maxlen"] = value.maxlen
        else:
            self._describe_attributes(node, vars(value).copy(), path)
        return None


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any of torch's wrappers, such as DDP or that of `torch.compile`."""
    for kind in type(module).__mro__[:-2]:
        if kind.__name__ in compat.WRAPPERS and kind.__module__.startswith("torch."):
            return unwrapped(getattr(module, compat.WRAPPERS[kind.__name__]))
    return module


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _generated_code(module: nn.Module) -> str | None:
    if isinstance(module, torch.fx.GraphModule):
        return module.code
    is_from_export = type(module).__module__.startswith("torch.export")
    return "" if is_from_export else vars(module).get(references.GENERATED)


def _is_small(value: Any, depth: int) -> bool:
    """Whether it is data that costs less to carry than to find out if a pass reads it."""
    if type(value) in SCALARS or type(value) is torch.dtype or _is_the_engines_own(value):
        return True
    if type(value) in (np.ndarray, torch.Tensor) or isinstance(value, np.number):
        is_dense = not torch.is_tensor(value) or tensors.is_dense(value)
        return is_dense and value.nbytes <= _SMALL_BYTES
    if type(value) not in (tuple, list, dict) or len(value) > _SMALL_ITEMS or not depth:
        return False
    items = list(value.values() if type(value) is dict else value)
    if len(items) > 16:  # of arrays, so many are a buffer that has begun to fill
        return all(type(item) in SCALARS for item in items)
    return all(_is_small(item, depth - 1) for item in items)


def _is_the_engines_own(value: Any) -> bool:
    """Whether an update must leave the engine's value as it is.

    The device is the engine's choice. A learner's generator would make the engine repeat its draws
    after each update. Packed weights travel in the state dict, and an optimiser is tied to its own
    parameters.
    """
    return issubclass(
        type(value),
        (torch.device, torch.ScriptObject, torch.optim.Optimizer, torch.Generator, *GENERATORS),
    )


@functools.lru_cache(1024)
def _has_plain_instances(kind: Any) -> bool:
    """Whether an instance is all in its `__dict__`, and nothing of torch's own machinery."""
    if package_of(kind.__module__) in sys.stdlib_module_names:
        return kind.__name__ in ("SimpleNamespace", "Namespace")
    if references.is_torch_machinery(kind):
        return False
    special = "__reduce__", "__reduce_ex__", "__getstate__", "__deepcopy__", "__del__", "__new__"
    bases = kind.__mro__[:-1]
    return not any(
        vars(base).get("__slots__") or vars(base).keys() & special for base in bases
    ) and bool(kind.__dictoffset__)


def _is_a_plain_object(value: Any) -> bool:
    if issubclass(type(value), nn.Module):
        return not issubclass(type(value), (torch.jit.ScriptModule, torch.fx.GraphModule))
    return _has_plain_instances(type(value))  # type: ignore[arg-type]


# ---- Fingerprints of what is not data


def fingerprint(value: Any, parts: dict[int, str]) -> str:
    """A text that is the same in any process for values that behave alike, as far as one can tell.

    `parts` has the paths of the module's parts by id. These count by their paths alone.
    """
    return _fingerprint(value, parts)[0]


def _fingerprint(value: Any, parts: dict[int, str]) -> tuple[str, bool]:
    """Also returns whether the value could be pickled. If not, the text is only its type's name."""
    file = io.BytesIO()
    try:
        _FingerprintPickler(file, parts).dump(value)
    except Exception as error:  # such as a lock, which holds nothing that an answer depends on
        reraise_interruption(error)
        return type(value).__name__, False
    return f"{type(value).__name__} {xxhash.xxh3_64_hexdigest(file.getvalue())}", True


class _FingerprintPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Its pickles are only compared, and never loaded."""

    def __init__(self, file: io.BytesIO, parts: dict[int, str]) -> None:
        super().__init__(file)
        self._parts = parts

    def persistent_id(self, value: Any) -> str | None:
        kind = type(value)
        if id(value) in self._parts or kind is str:  # equal strings may or may not be one object
            return self._parts.get(id(value), ascii(value) if kind is str else "")
        if value is None or kind is torch.device:  # which the engine's `to` may have filled in
            return "no device"
        if issubclass(kind, (type, types.ModuleType)):
            return str(value.__name__)
        if kind in (set, frozenset):  # whose order depends on the process
            return str(sorted(fingerprint(item, self._parts) for item in value))
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, (torch.jit.ScriptFunction, torch.jit.ScriptModule)):
            return str(value.code)
        if kind in (torch.Tensor, nn.Parameter):
            dense = value.detach().to_dense() if not value.is_quantized else value.dequantize()
            data = dense.cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return f"{value.dtype}{value.shape}{xxhash.xxh3_64_hexdigest(data)}"
        return None

    def _function(self, function: Any) -> str:
        """A function counts by its code, and by the numbers and arrays that it closes over.

        An object that it closes over is the program's, such as a logger, and is not followed.
        """
        if compiled := compat.compiled_parts(function):
            return fingerprint(compiled[1], self._parts)
        code = function.__code__
        if not function.__closure__ and "<" not in code.co_qualname:
            return str(code.co_name)
        held = [*references.cells_of(function).values(), *(function.__defaults__ or ())]
        data = [x for x in held if type(x) in (*SCALARS, tuple, np.ndarray, torch.Tensor)]
        constants = [x for x in code.co_consts if type(x) in SCALARS]
        return fingerprint([code.co_code, code.co_names, constants, data], self._parts)
