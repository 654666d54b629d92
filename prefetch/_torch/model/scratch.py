"""A throw-away copy of a model, for the passes that nobody has asked for.

Such a pass must not change what a later call gets. So the copy has its own attributes, closures,
buffers and arrays. It shares the parameters and whatever else is large; `Watch` undoes a write to
those tensors.
"""

import collections
import contextlib
import copy
import copyreg
import functools
import sys
import types
from typing import Any

import numpy as np
import torch
from torch import nn

from prefetch._torch import tensors
from prefetch._torch.model import program, references
from prefetch._torch.model.copying import Globals, Live, deep_copy
from prefetch._torch.model.watch import GENERATORS, state_of
from prefetch._torch.tensors import memory_of

_LARGEST_TENSOR, _LARGEST_ARRAY = 1 << 20, 16 << 20  # bytes
# A closure can lead to a whole program: its replay buffer, its search tree, its environments.
_MOST_ITEMS, _MOST_OBJECTS, _DEEPEST = 1000, 10_000, 100
_ATOMS = frozenset([type(None), bool, int, float, str, bytes, torch.dtype, torch.device, range])
_SIGNALS = frozenset(["Event", "Condition", "Semaphore", "Barrier", "Queue", "SimpleQueue"])
_SHARED_PACKAGES = frozenset(["prefetch", "numpy", *sys.stdlib_module_names])
_slot_names: Any = vars(copyreg)["_slotnames"]


class Scratch:
    def __init__(self, value: Any, foreign: set[int] | None = None) -> None:
        """Memory that is `foreign` stays where it is, so that a pass can be seen to read it."""
        self.shared: set[int] = set()  # the memory of tensors
        self.values: list[Any] = []  # the copied tensors and arrays, and the numeric attributes
        self.memory: set[int] = set()  # of all the original's tensors, and of their arrays
        self.has_compiled_parts = False
        self.views_foreign_memory = False  # through an array, which no dispatch mode sees
        self._generators: list[tuple[Any, bytes]] = []
        self._foreign = foreign or set()
        self._made: dict[int, Any] = {}
        self._originals: list[Any] = []  # so that their ids stay theirs
        self._objects = self._depth = 0
        self.root = self._copied(value)

    def has_drawn(self) -> bool:
        """From a generator that the model holds."""
        return any(state_of(generator) != state for generator, state in self._generators)

    def _copied(self, value: Any) -> Any:
        if type(value) in _ATOMS or self._depth > _DEEPEST:
            return value
        if id(value) not in self._made:
            self._originals.append(value)
            self._depth += 1
            try:
                self._made[id(value)] = self._new(value)
            finally:
                self._depth -= 1
        return self._made[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, (dict, list, set, collections.deque)):
            return self._container(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if issubclass(kind, tuple):
            items = list(map(self._copied, value[:_MOST_ITEMS]))
            is_same = all(x is y for x, y in zip(items, value, strict=False))
            return value if is_same else tuple.__new__(kind, [*items, *value[_MOST_ITEMS:]])
        if kind is np.ndarray:
            return self._array(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return kind(self._copied(value.__func__), self._copied(value.__self__))
        if kind is types.BuiltinMethodType and isinstance(
            value.__self__, (list, dict, torch.Tensor)
        ):
            return getattr(self._copied(value.__self__), value.__name__)
        if kind is functools.partial:
            parts = map(self._copied, [value.func, value.args, value.keywords])
            function, positional, named = parts
            return kind(function, *positional, **named)
        if references.is_weak(value):
            target = references.target_of(value)
            return value if target is None else references.weak_like(value)(self._copied(target))
        if kind in GENERATORS:
            return self._generator(value)
        if issubclass(kind, torch.jit.ScriptModule):
            return self._script(value)
        return self._object(value)

    def _container(self, value: Any) -> Any:
        if isinstance(value, Live):
            made: Any = dict(value.items()) if isinstance(value, dict) else list(value)  # type: ignore[call-overload]
        elif type(value) in (dict, collections.OrderedDict, list, set):
            made = value.copy()
        elif type(value).__module__ == "collections":
            made = copy.copy(value)
        else:
            return value
        self._made[id(value)] = made
        if made and len(made) <= _MOST_ITEMS and not isinstance(made, set):
            for key, item in list(made.items() if isinstance(made, dict) else enumerate(made)):
                if isinstance(key, nn.Module):  # as a hook's table by module
                    made[self._copied(key)] = self._copied(item)
                elif type(item) not in _ATOMS:
                    made[key] = self._copied(item)
        return made

    def _tensor(self, tensor: Any) -> Any:
        if nn.parameter.is_lazy(tensor):
            return deep_copy(tensor, {})
        self.memory.add(memory_of(tensor))
        is_plain = type(tensor) is torch.Tensor and tensors.is_dense(tensor)
        if is_plain and tensor.nbytes <= _LARGEST_TENSOR and memory_of(tensor) not in self._foreign:
            self.values.append(made := tensor.detach().clone())
            return made
        self.shared.add(memory_of(tensor))
        if type(tensor) is nn.Parameter:  # an object of its own, for a pass that assigns `.data`
            made = nn.Parameter(tensor.detach(), tensor.requires_grad)
            vars(made).update(vars(tensor))
            return made
        return tensor

    def _array(self, array: Any) -> Any:
        owner = array
        while type(owner) is np.ndarray:
            owner = owner.base
        self.memory.add(memory_of(owner))
        self.views_foreign_memory |= memory_of(owner) in self._foreign
        if array.nbytes > _LARGEST_ARRAY:
            return array
        self.values.append(made := array.copy())
        return made

    def _generator(self, generator: Any) -> Any:
        """Seeded anew, so that its noise is not taken for a difference between two passes."""
        if generator is np.random.mtrand._rand:
            return generator
        made = (
            np.random.default_rng() if type(generator) is np.random.Generator else type(generator)()
        )
        self._generators.append((made, state_of(made)))
        return made

    def _script(self, module: Any) -> Any:
        """TorchScript keeps its attributes where only `deepcopy` reaches them."""
        if not self._foreign.isdisjoint(map(memory_of, module.parameters())):
            return module
        self.has_compiled_parts = True
        made = self._made[id(module)] = copy.deepcopy(module)
        hooks = references.python_hooks(module)
        references.add_hooks(made, {place: self._copied(table) for place, table in hooks.items()})
        self.values += made.buffers()
        return made

    def _function(self, function: Any) -> Any:
        """A compiled one gives way to its original, since the copy would be compiled anew."""
        if compiled := references.compiled_parts(function):
            self.has_compiled_parts = True
            return self._copied(compiled[1])
        cells, named = references.cells_of(function), _own_globals(function)
        writes = named is not None and references.globals_in(function.__code__, "STORE_GLOBAL")
        if not (cells or named or writes or function.__defaults__):
            return function
        code, scope = function.__code__, function.__globals__
        held = cells | (named or {})
        if any(map(_is_a_signal, held.values())):  # the rest is how it talks to another thread
            held = {name: x for name, x in held.items() if callable(x) or torch.is_tensor(x)}
        elif named is not None:
            scope = self._made.setdefault(id(scope), Globals(scope))
        old_cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # Functions that share a variable go on sharing it.
        own = {
            x: self._made.setdefault(id(cell), types.CellType())
            for x, cell in old_cells.items()
            if x in held
        }
        closure: Any = tuple(own.get(name, cell) for name, cell in old_cells.items())
        made = self._made[id(function)] = types.FunctionType(
            code, scope, function.__name__, None, closure
        )
        made.__defaults__ = self._copied(function.__defaults__)
        made.__kwdefaults__ = self._copied(function.__kwdefaults__)
        vars(made).update(vars(function))
        for name, cell in own.items():
            cell.cell_contents = self._copied(cells[name])
        if named and scope is not function.__globals__:
            scope.update({name: self._copied(value) for name, value in named.items()})
        return made

    def _object(self, value: Any) -> Any:
        kind, is_a_module = type(value), isinstance(value, nn.Module)
        if not (references.has_attributes(value) or hasattr(kind, "__slots__")) or isinstance(
            value, (type, types.ModuleType)
        ):
            return value
        attributes = dict(getattr(value, "__dict__", {}))
        if references.REDIRECTED in vars(kind):  # a view, whose class leads to the engine's copy
            attributes |= vars(kind)[references.REDIRECTED]
            kind = next(base for base in kind.__mro__ if references.REDIRECTED not in vars(base))
            kind = types.SimpleNamespace if kind is object else kind
        slots = {name: getattr(value, name) for name in _slot_names(kind) if hasattr(value, name)}
        if not is_a_module:
            self._objects += 1
            held = [*attributes.values(), *slots.values()]
            if (
                not held
                or self._objects > _MOST_OBJECTS
                or _stays_shared(kind)
                or any(map(_is_a_signal, held))
            ):
                return value
        try:
            made = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        except TypeError:  # it is partly in C
            return value
        self._made[id(value)] = made
        if attributes:
            vars(made).update(attributes)  # first, since a cycle may lead back and look at it
        for name, item in attributes.items():
            if type(item) in (int, float):
                self.values.append(item)
            elif type(item) not in _ATOMS:
                vars(made)[name] = self._copied(item)
        for name, item in slots.items():
            object.__setattr__(made, name, self._copied(item))
        return made


def _own_globals(function: Any) -> dict[str, Any] | None:
    """Those that it names; or `None` if it is a library's, whose globals are no model's state."""
    if not program.is_its_own(str(function.__globals__.get("__name__"))):
        return None
    scope, named = function.__globals__, {}
    for name in references.globals_in(function.__code__):
        with contextlib.suppress(KeyError):  # a builtin
            if not isinstance(value := scope[name], (type, types.ModuleType)):
                named[name] = value
    return named


def _stays_shared(kind: type) -> bool:
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return False
    package = kind.__module__.partition(".")[0]
    if package == "torch" and not kind.__module__.startswith(("torch.nn", "torch.distributions")):
        return True
    return package in _SHARED_PACKAGES or hasattr(kind, "__del__") or hasattr(kind, "_member_map_")


def _is_a_signal(value: Any) -> bool:
    """What holds one waits for another thread, and a copy of it would wait for ever."""
    return (
        type(value).__name__ in _SIGNALS
        and type(value).__module__.partition(".")[0] in _SHARED_PACKAGES
    )
