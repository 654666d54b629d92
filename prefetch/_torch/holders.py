"""Finds what leads to a module's parts by a way that `deepcopy` and pickle don't follow."""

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

Names = frozenset[str]  # the attributes that some code can ask for

REDIRECTED = "_prefetch_redirected"  # in a view's class: the attributes that it does not share
_MOST_ITEMS = 256  # of one container: a replay buffer holds no module
_MOST_STEPS = 20_000
_ALWAYS = frozenset(["__call__", "__getattr__", "__getitem__", "__wrapped__"])


class Holders:
    def __init__(self, parts: Iterable[Any], ends: Callable[[Any], bool] = lambda _: False) -> None:
        """The search does not go on through a value that `ends`."""
        self._parts = {id(part): part for part in parts}
        self._memory = {memory_of(part) for part in self._parts.values()} - {0}
        self._ends = ends

    def holds(self, value: Any, names: Names = frozenset()) -> bool:
        seen: set[tuple[int, Names]] = set()
        steps = deque([(value, names)])
        while steps and len(seen) < _MOST_STEPS:
            value, names = steps.popleft()
            if id(value) in self._parts or memory_of(value) in self._memory:
                return True
            if (id(value), names) not in seen and not self._ends(value):
                seen.add((id(value), names))
                names = names_through(value, names)
                steps.extend((held, names) for held in _held_by(value, names))
        return False


def parts_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return itertools.chain(
        module.named_modules(), module.named_parameters(), module.named_buffers()
    )


def memory_of(value: Any) -> int:
    """What views of one tensor have in common; else 0."""
    if type(value) not in (torch.Tensor, nn.Parameter) or value.layout is not torch.strided:
        return 0
    return int(value.untyped_storage().data_ptr())


def names_through(value: Any, names: Names) -> Names:
    """Those with which to look at what the value holds."""
    kind = type(value)
    if kind is types.FunctionType:
        return names | _names_in(value.__code__)
    if kind is types.MethodType or kind is functools.partial:
        return names_through(value.__func__ if kind is types.MethodType else value.func, names)
    if not has_attributes(value):
        return names
    found, unread = set(names | _ALWAYS), [*names, *_ALWAYS]
    while unread:
        member = inspect.getattr_static(kind, unread.pop(), None)
        member = member.fget if isinstance(member, property) else member
        if isinstance(member, types.FunctionType):
            unread += _names_in(member.__code__) - found
            found.update(unread)
    return frozenset(found)


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> Names:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    texts = [each for each in code.co_consts if isinstance(each, str)]  # for `getattr`
    return frozenset([*code.co_names, *texts]).union(*inner)


def _held_by(value: Any, names: Names) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        defaults = value.__defaults__, value.__kwdefaults__
        return [*cells_of(value).values(), *defaults, vars(value), *globals_of(value).values()]
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is types.BuiltinMethodType:
        return [value.__self__]
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if is_weak(value):
        return [target_of(value)]
    if issubclass(kind, (dict, list, tuple, set, frozenset)):
        items = value.values() if issubclass(kind, dict) else value
        return list(itertools.islice(items, _MOST_ITEMS))
    return attributes_of(value, names).values()


def cells_of(function: Any) -> dict[str, Any]:
    """Those that are filled, by name."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def globals_of(function: Any) -> dict[str, Any]:
    """Those that it names, but for other modules' functions."""
    scope = function.__globals__
    if str(scope.get("__name__")).partition(".")[0] == "torch":
        return {}
    named = {name: scope[name] for name in _names_in(function.__code__) if name in scope}
    return {
        name: value
        for name, value in named.items()
        if type(value) is not types.FunctionType
        or value.__closure__
        or value.__globals__.get("__name__") == scope.get("__name__")
    }


def has_attributes(value: Any) -> bool:
    kind = type(value)
    return bool(kind.__dictoffset__) and not issubclass(
        kind, (type, types.ModuleType, torch.Tensor)
    )


def attributes_of(value: Any, names: Names) -> dict[str, Any]:
    if not has_attributes(value):
        return {}
    own = vars(value) | vars(type(value)).get(REDIRECTED, {})
    found = {name: own[name] for name in names if name in own}
    for table in ("_modules", "_parameters", "_buffers") if isinstance(value, nn.Module) else ():
        if type(own.get(table)) is dict:
            found |= {table: own[table], **own[table]}
    return found


def is_weak(value: Any) -> bool:
    return issubclass(type(value), (weakref.ref, *weakref.ProxyTypes))


def target_of(weak: Any) -> Any:
    if issubclass(type(weak), weakref.ref):
        return weak()
    try:
        return weak.__repr__.__self__
    except ReferenceError:
        return None


def weak_like(weak: Any) -> Callable[[Any], Any]:
    """What makes such a reference."""
    if type(weak) in weakref.ProxyTypes:
        return weakref.proxy
    return weakref.WeakMethod if type(weak) is weakref.WeakMethod else weakref.ref


def compiled_parts(function: Any) -> tuple[Callable[[Any], Any], Any] | None:
    """For what `torch.compile` and its like return: the decorator, and the function inside."""
    if "_torchdynamo_orig_callable" not in vars(function):
        return None
    cells = cells_of(function)
    return (cells["self"], cells["fn"]) if cells.keys() >= {"self", "fn"} else None
