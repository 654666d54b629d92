"""A throw-away copy of a model, for the passes that nobody has asked for.

Such a pass must not change what a later call gets. So the copy has its own attributes, closures,
buffers and arrays. It shares the parameters and whatever else is large; `Watch` undoes a write to
those tensors.
"""

import collections
import contextlib
import copy
import copyreg
import sys
import types
from typing import Any

import numpy as np
import torch
from torch import nn

from prefetch._data import tensors
from prefetch._system import compat
from prefetch._torch.model import program, references
from prefetch._torch.model.copying import Globals, Live, copy_function, deep_copy
from prefetch._torch.model.program import package_of
from prefetch._torch.model.watch import GENERATORS, generator_state
from prefetch._torch.tensors import memory_of

_LARGEST_TENSOR, _LARGEST_ARRAY = 1 << 20, 16 << 20  # bytes
# A closure can lead to a whole program: its replay buffer, its search tree, its environments.
_MOST_ITEMS, _MOST_OBJECTS, _DEEPEST = 1000, 10_000, 100
_ATOMS = frozenset([type(None), bool, int, float, str, bytes, torch.dtype, torch.device, range])
_SYNCHRONISERS = frozenset(["Event", "Condition", "Semaphore", "Barrier", "Queue", "SimpleQueue"])
_MUTABLE = list, dict, torch.Tensor  # whose builtin methods, such as `log.append`, follow the copy
_SHARED_PACKAGES = frozenset(["prefetch", "numpy", *sys.stdlib_module_names])
_slot_names: Any = vars(copyreg)["_slotnames"]


class Scratch:
    """A copy of a value, in `root`, with notes on what the copying has met.

    It is not a `ModelCopy`, which duplicates the weights and shares everything outside the module.
    This one shares the weights, and duplicates what closures and globals hold, where state may
    hide.
    """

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
        self._originals: list[Any] = []  # so that their ids are not reused
        self._objects = self._depth = 0
        self.root = self._copied(value)

    def has_drawn(self) -> bool:
        """Whether a pass has drawn from a NumPy or Python generator that the model holds."""
        return any(generator_state(generator) != state for generator, state in self._generators)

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
        if kind is types.BuiltinMethodType and not isinstance(value.__self__, _MUTABLE):
            return value
        if references.wrapped_by(value):
            return references.rewrapped(value, self._copied)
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
        """The copy is seeded anew, so that its noise is not taken for a lasting difference."""
        if generator is np.random.mtrand._rand:
            return generator
        made = (
            np.random.default_rng() if type(generator) is np.random.Generator else type(generator)()
        )
        self._generators.append((made, generator_state(made)))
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
        if compiled := compat.compiled_parts(function):
            # The eager original takes its place, since a copy would be compiled anew.
            self.has_compiled_parts = True
            return self._copied(compiled[1])
        code, scope = function.__code__, function.__globals__
        variables, named = references.cells_of(function), _own_globals(function)
        writes = named is not None and references.globals_in(code, "STORE_GLOBAL")
        if not (variables or named or writes or function.__defaults__):
            return function
        held = variables | (named or {})
        if any(map(_is_a_synchroniser, held.values())):
            # It talks to another thread through its variables, so only code and tensors are copied.
            held, named = {k: x for k, x in held.items() if callable(x) or torch.is_tensor(x)}, None
        elif named is not None:
            scope = self._made.setdefault(id(scope), Globals(scope))
        # Functions that share a variable go on sharing it.
        cells = {
            name: self._made.setdefault(id(cell), types.CellType())
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
            if name in held
        }
        made = copy_function(
            function, self._copied, self._made, cells=cells, scope=scope, named=named or {}
        )
        vars(made).update(vars(function))
        return made

    def _object(self, value: Any) -> Any:
        kind, is_a_module = type(value), isinstance(value, nn.Module)
        has_state = references.has_attributes(value) or hasattr(kind, "__slots__")
        if not has_state or isinstance(value, (type, types.ModuleType)):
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
                or _is_never_copied(kind)
                or any(map(_is_a_synchroniser, held))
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
    """The globals that it names. A library's function gives `None`: its globals are not state."""
    if not program.is_its_own(str(function.__globals__.get("__name__"))):
        return None
    scope, named = function.__globals__, {}
    for name in references.globals_in(function.__code__):
        with contextlib.suppress(KeyError):  # a builtin
            if not isinstance(value := scope[name], (type, types.ModuleType)):
                named[name] = value
    return named


def _is_never_copied(kind: type) -> bool:
    """Whether its objects are a library's machinery, own a resource, or are an enum's members."""
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return False
    if references.is_torch_machinery(kind) or package_of(kind.__module__) in _SHARED_PACKAGES:
        return True
    return hasattr(kind, "__del__") or hasattr(kind, "_member_map_")


def _is_a_synchroniser(value: Any) -> bool:
    """What holds one waits for another thread, and a copy of it would wait for ever."""
    kind = type(value)
    return kind.__name__ in _SYNCHRONISERS and package_of(kind.__module__) in _SHARED_PACKAGES
