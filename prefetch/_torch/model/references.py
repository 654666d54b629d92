"""Finds references to a module's parts that `deepcopy` and pickle don't follow.

A hook may close over the module, a lambda may name it as a global, and a helper may hold a weak
reference to it. In a copy all of those would still lead to the original. This file has the search
for them, and the helpers with which the copiers look inside functions and wrappers.
"""

import dis
import functools
import inspect
import itertools
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from prefetch._torch.model import program
from prefetch._torch.tensors import memory_of

Names = frozenset[str]  # the attributes that some code can ask for

MODULE_INTERNALS = frozenset(vars(nn.Module()))  # the attributes that every module has
REDIRECTED = "_prefetch_redirected"  # in a view's class: the attributes that it does not share
GENERATED = "_prefetch_code"  # of an exported module that has travelled as a plain one
_MOST_ITEMS = 256  # of one container: a replay buffer holds no module
_MOST_STEPS = 20_000
# Python or torch calls these methods, though no code names them.
_ALWAYS = frozenset(["__call__", "__getattr__", "__getitem__", "__wrapped__", "forward"])


class ReferenceFinder:
    """Tells whether a value leads to one of a module's parts, or to a view of its tensors."""

    def __init__(self, parts: Iterable[Any], ends: Callable[[Any], bool] = lambda _: False) -> None:
        """`parts` are the submodules and tensors. The search stops at any value that `ends`."""
        self._given, self._ends = parts, ends

    # These two are computed on first need, since most updates have nothing to search.
    @functools.cached_property
    def _parts(self) -> dict[int, Any]:
        return {id(part): part for part in self._given}

    @functools.cached_property
    def _memory(self) -> set[int]:
        return set(map(memory_of, self._parts.values())) - {0}

    def is_a_part(self, value: Any) -> bool:
        return id(value) in self._parts

    def leads_to_module(self, value: Any, names: Names = frozenset()) -> bool:
        """Searches breadth first, and gives up after a fixed number of steps.

        Of an object's attributes it follows only the `names`, and those that code on the way names.
        So a closure over a large trainer does not lead to everything in that trainer.
        """
        seen: dict[tuple[int, Names], Any] = {}  # with the value, so that its id is not reused
        steps = deque([(value, names)])
        while steps and len(seen) < _MOST_STEPS:
            value, names = steps.popleft()
            if id(value) in self._parts or memory_of(value) in self._memory:
                return True
            if not ((id(value), names) in seen or self._ends(value)):
                seen[id(value), names] = value
                names = names_through(value, names)
                steps.extend((held, names) for held in _held_by(value, names))
        return False


def parts_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return itertools.chain(
        module.named_modules(), module.named_parameters(), module.named_buffers()
    )


def names_through(value: Any, names: Names) -> Names:
    """Adds the attribute names that the value's own code, or its named methods, can ask for."""
    kind = type(value)
    if kind is types.FunctionType:
        return names | names_in(value.__code__)
    if kind is types.MethodType or kind is functools.partial:
        return names_through(value.__func__ if kind is types.MethodType else value.func, names)
    if not has_attributes(value):
        return names
    found, unread = set(names | _ALWAYS), [*names, *_ALWAYS]
    while unread:
        member = inspect.getattr_static(kind, unread.pop(), None)
        member = member.fget if isinstance(member, property) else member
        if isinstance(member, types.FunctionType):
            unread += names_in(member.__code__) - found
            found.update(unread)
    return frozenset(found)


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> Names:
    """The attributes, globals and strings that the code names, with the code nested in it."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    texts = [each for each in code.co_consts if isinstance(each, str)]  # for `getattr`
    return frozenset([*code.co_names, *texts]).union(*inner)


@functools.lru_cache(1024)
def globals_in(code: types.CodeType, operation: str = "LOAD_GLOBAL") -> Names:
    """The globals that the code reads, or with "STORE_GLOBAL" those that it assigns."""
    inner = [globals_in(x, operation) for x in code.co_consts if isinstance(x, types.CodeType)]
    own = [each.argval for each in dis.get_instructions(code) if each.opname == operation]
    return frozenset(own).union(*inner)


def _held_by(value: Any, names: Names) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        defaults = value.__defaults__, value.__kwdefaults__
        return [*cells_of(value).values(), *defaults, vars(value), *globals_of(value).values()]
    if wrapped := wrapped_by(value):
        return wrapped
    if issubclass(kind, (dict, list, tuple, set, frozenset, deque)):
        items = value.values() if issubclass(kind, dict) else value
        return list(itertools.islice(items, _MOST_ITEMS))
    if issubclass(kind, torch.jit.ScriptModule):
        return [part for _, part in parts_of(value)]
    return attributes_of(value, names).values()


def wrapped_by(value: Any) -> list[Any]:
    """What a bound method, a partial or a weak reference is made of. Other values have nothing."""
    kind = type(value)
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if kind is types.BuiltinMethodType:
        return [value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    return [target_of(value)] if is_weak(value) else []


def rewrapped(wrapper: Any, convert: Callable[[Any], Any]) -> Any:
    """A wrapper of the same kind around what `convert` makes of each thing in `wrapped_by`."""
    kind, parts = type(wrapper), list(map(convert, wrapped_by(wrapper)))
    if kind is types.MethodType:
        return kind(*parts)
    if kind is types.BuiltinMethodType:
        return getattr(parts[0], wrapper.__name__)
    if kind is functools.partial:
        return kind(parts[0], *parts[1], **parts[2])
    return wrapper if parts[0] is None else weak_like(wrapper)(parts[0])


def cells_of(function: Any) -> dict[str, Any]:
    """The values of the variables that the function closes over, by name, if they are set."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def globals_of(function: Any) -> dict[str, Any]:
    """The globals that the function names, without plain functions from other modules."""
    scope = function.__globals__
    if program.package_of(scope.get("__name__")) == "torch":
        return {}
    named = {name: scope[name] for name in globals_in(function.__code__) if name in scope}
    return {
        name: value
        for name, value in named.items()
        if type(value) is not types.FunctionType
        or value.__closure__
        or value.__globals__.get("__name__") == scope.get("__name__")
    }


def has_attributes(value: Any) -> bool:
    """Whether it is an ordinary object with a `__dict__`."""
    kind = type(value)
    is_special = issubclass(kind, (type, types.ModuleType, torch.Tensor))
    return bool(kind.__dictoffset__) and not is_special


def is_torch_machinery(kind: type) -> bool:
    """Whether the class is torch's own, and is neither a layer nor a distribution."""
    is_model_part = kind.__module__.startswith(("torch.nn", "torch.distributions"))
    return program.package_of(kind.__module__) == "torch" and not is_model_part


def attributes_of(value: Any, names: Names) -> dict[str, Any]:
    """Its attributes of these names. A module also gives all its children and tensors."""
    if not has_attributes(value):
        return {}
    own = vars(value) | vars(type(value)).get(REDIRECTED, {})
    found = {name: own[name] for name in names if name in own}
    for table in ("_modules", "_parameters", "_buffers") if isinstance(value, nn.Module) else ():
        if type(own.get(table)) is dict:
            found |= {table: own[table], **own[table]}
    return found


def python_hooks(module: nn.Module) -> dict[tuple[str, str], dict[int, Any]]:
    """The forward hooks of the module's TorchScript parts, which a copy or a pickle loses.

    They are keyed by the names of the part and of its table, as `add_hooks` takes them.
    """
    return {
        (name, table): hooks
        for name, part in module.named_modules()
        if isinstance(part, torch.jit.ScriptModule)
        for table in MODULE_INTERNALS
        if table.startswith("_forward_")
        if (own := vars(part).get(table))
        if (hooks := {n: x for n, x in own.items() if type(x) is not torch.jit.ScriptFunction})
    }


def add_hooks(module: nn.Module, hooks: dict[tuple[str, str], dict[int, Any]]) -> None:
    parts = dict(module.named_modules())
    for (name, table), own in hooks.items():
        vars(parts[name])[table].update(own)


def without_its_process_group(ddp: nn.Module) -> dict[str, Any]:
    """The state of a `DataParallel` on no devices, which only calls the module inside.

    It stands in for DDP, whose passes would wait for the learner's other processes.
    """
    return {name: x for name, x in vars(ddp).items() if name in MODULE_INTERNALS} | {
        "device_ids": []
    }


def is_a_method_by_name(value: Any) -> bool:
    """Whether it is a bound method that its object's class gives for its name."""
    if type(value) is not types.MethodType:
        return False
    return getattr(type(value.__self__), getattr(value, "__name__", ""), None) is value.__func__


def is_weak(value: Any) -> bool:
    return issubclass(type(value), (weakref.ref, *weakref.ProxyTypes))


def target_of(weak: Any) -> Any:
    """What a weak reference or proxy refers to, or `None` if that is gone."""
    if issubclass(type(weak), weakref.ref):
        return weak()
    try:
        return weak.__repr__.__self__
    except ReferenceError:
        return None


def weak_like(weak: Any) -> Callable[[Any], Any]:
    """The function that makes weak references of the same kind."""
    if type(weak) in weakref.ProxyTypes:
        return weakref.proxy
    return weakref.WeakMethod if type(weak) is weakref.WeakMethod else weakref.ref
