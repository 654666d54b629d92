"""Works out which attributes a pass can read, from the names in its bytecode.

An update leaves the others out, since a learner may also hold an optimiser or a replay buffer.
There are two searches, which err in opposite directions. `reach_of` finds all that a pass may read,
so that an update misses nothing. `own_code` finds only the code that a pass surely runs, so that no
update is refused over a global that only training reads.
"""

import dis
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from prefetch._data.layout import clear_if_full
from prefetch._torch.model import program
from prefetch._torch.model.references import cells_of, names_in

_ANY = "*"  # among names: the program's own code asks for an attribute whose name it is given
_ALWAYS = frozenset(["forward", "train", "eval"])
# Python calls every other special method without naming it.
_NOT_IN_A_PASS = frozenset(
    f"__{name}__"
    for name in (
        *("init", "new", "post_init", "init_subclass", "del", "repr", "str", "dir"),
        *("getstate", "setstate", "reduce", "reduce_ex", "copy", "deepcopy"),
    )
)
_COMMON_METHODS = frozenset([*dir(torch.Tensor), *dir(dict), *dir(list)])
# Their helpers read no attribute of a model's, and there are thousands of them.
_NOT_FOLLOWED = frozenset(["torch", "numpy", "prefetch", *sys.stdlib_module_names])


class Reach(NamedTuple):
    """The names in all the code that a pass may run."""

    names: frozenset[str]
    prefixes: tuple[str, ...] = ()  # of names that it builds, as in `getattr(self, f"mask_{n}")`
    assigned: frozenset[str] = frozenset()  # the attributes that it sets
    texts: frozenset[str] = frozenset()  # its strings, which it may pass to `hasattr`

    def includes(self, name: str) -> bool:
        return _ANY in self.names or name in self.names or name.startswith(self.prefixes)

    def may_do_without(self, name: str) -> bool:
        """Whether a pass may cope with this attribute's absence, by a test or by setting it."""
        return name in self.assigned or name in self.texts


_known: dict[object, Reach] = {}


def reach_of(classes: Iterable[type], callables: Iterable[Any], names: Iterable[str]) -> Reach:
    """The reach of a pass that may call the callables, and the named methods of these classes."""
    callables = list(callables)
    while inner := [x for x in callables if type(x) in (functools.partial, types.MethodType)]:
        callables = [x for x in callables if not any(x is each for each in inner)]
        for each in inner:
            is_partial = type(each) is functools.partial
            callables += [each.func, *each.args] if is_partial else [each.__func__, each.__self__]
    functions = [x for x in callables if type(x) is types.FunctionType]
    objects = [type(x) for x in callables if _is_followed(type(x))]
    classes, names = {*classes, *objects}, _ALWAYS.union(names)
    # The key holds no class or function itself, since one of those may keep a learner alive.
    key = (
        frozenset((id(kind), kind.__qualname__) for kind in classes),
        frozenset(function.__code__ for function in functions),
        names,
    )
    if (known := _known.get(key)) is None:
        clear_if_full(_known, 64)
        known = _known[key] = _search(classes, functions, set(names))
    return known


def own_code(
    classes: Iterable[type], callables: Iterable[Any], reach: Reach
) -> tuple[set[type], list[Any]]:
    """The program's own classes and functions, among those that such a pass surely names.

    So `x.log()` does not lead to an agent's own `log`, though `self.log()` does.
    """
    names = reach.names - _COMMON_METHODS - {_ANY, "train", "eval"}
    owners: set[type] = set()
    functions: list[Any] = []
    seen: dict[int, Any] = {}
    unread = deque[Any](base for kind in classes for base in kind.__mro__)
    unread += _functions_among(callables)
    while unread:
        if id(value := unread.popleft()) in seen:
            continue
        seen[id(value)] = value
        if not isinstance(value, (type, types.FunctionType)):
            unread += _called_by(value)
        elif isinstance(value, type) and program.is_its_own(value.__module__):
            owners.add(value)
            unread += _members({value}, Reach(names, reach.prefixes))
        elif isinstance(value, types.FunctionType) and program.is_its_own(value.__module__):
            functions.append(value)
            unread += [*_called_by(value), *_members(owners, Reach(_named_on_self(value.__code__)))]
        elif type(value) is types.FunctionType:  # a library's decorator, such as `no_grad`
            unread += _functions_among(cells_of(value).values())
    return owners, functions


def _named_on_self(code: types.CodeType) -> frozenset[str]:
    pairs = itertools.pairwise(dis.get_instructions(code))
    return frozenset(
        second.argval
        for first, second in pairs
        if first.argval == "self" and second.argval in code.co_names
    )


def _search(classes: set[type], unread: list[Any], names: set[str]) -> Reach:
    """Reads functions, and then the methods that they name, until no new one turns up."""
    seen: dict[int, Any] = {}
    assigned: set[str] = set()
    texts: set[str] = set()
    prefixes: set[str] = set()
    while True:
        reach = Reach(frozenset(names), tuple(prefixes), frozenset(assigned), frozenset(texts))
        unread += [x for x in _members(classes, reach) if id(x) not in seen]
        if not unread:
            return reach
        while unread:
            if id(value := unread.pop()) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, type):
                classes.add(value)
                continue
            unread += _called_by(value)
            if type(value) is types.FunctionType:
                names |= names_in(value.__code__)
                own_assigned, own_texts = _assigned_and_texts(value.__code__)
                assigned |= own_assigned
                texts |= own_texts
                if "getattr" in names_in(value.__code__):
                    prefixes |= {text for text in own_texts if text.isidentifier() and text != "_"}
                    if program.is_its_own(value.__module__) and _asks_by_a_variable(value.__code__):
                        names.add(_ANY)


def _members(classes: set[type], reach: Reach) -> Iterator[Any]:
    """The methods of these classes that are within reach, or that Python calls by itself."""
    for owner in {base for kind in classes for base in kind.__mro__} - {nn.Module, object}:
        for name, member in list(vars(owner).items()):
            is_special = name.startswith("__") and name.endswith("__")
            if name not in _NOT_IN_A_PASS and (is_special or reach.includes(name)):
                yield from _functions_among([member])


def _called_by(value: Any) -> list[Any]:
    """The functions and classes that a function names, or that a wrapper holds."""
    if isinstance(value, property):
        return list(_functions_among([value.fget]))
    if type(value) is not types.FunctionType:
        inner = [getattr(value, name, None) for name in ("func", "__func__")]
        return list(_functions_among(inner))
    found = [*cells_of(value).values(), *(value.__defaults__ or ())]
    if _is_followed(value):
        names, scope = names_in(value.__code__), value.__globals__
        named = [scope[name] for name in names if name in scope]
        modules = [vars(x) for x in named if type(x) is types.ModuleType]
        found += named + [module[name] for module in modules for name in names if name in module]
    helpers = [x for x in found if issubclass(type(x), type) and _is_followed(x)]
    return [*_functions_among(found), *helpers]


def _is_followed(code: Any) -> bool:
    return program.package_of(code.__module__) not in _NOT_FOLLOWED


_WRAPPERS = (
    *(types.FunctionType, types.MethodType, staticmethod, classmethod, property),
    *(functools.partial, functools.partialmethod, functools.cached_property),
)


def _functions_among(values: Iterable[Any]) -> Iterator[Any]:
    return (value for value in values if issubclass(type(value), _WRAPPERS))


@functools.lru_cache(4096)
def _assigned_and_texts(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    assigned = {x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR"}
    texts = {x for x in code.co_consts if isinstance(x, str)}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more = _assigned_and_texts(inner)
            assigned, texts = assigned | more[0], texts | more[1]
    return frozenset(assigned), frozenset(texts)


def _asks_by_a_variable(code: types.CodeType) -> bool:
    """Whether it calls `getattr` with a name that does not start with a constant."""
    steps = list(dis.get_instructions(code))
    for place in [n for n, step in enumerate(steps) if step.argval == "getattr"]:
        call = itertools.takewhile(lambda step: "CALL" not in step.opname, steps[place:])
        if not any(step.opname == "LOAD_CONST" and type(step.argval) is str for step in call):
            return True
    inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return any(map(_asks_by_a_variable, inner))


def entry_names(model: Any, entries: Iterable[Any]) -> tuple[str, ...]:
    """The names that `forward=` and `methods=` use.

    The engine tells its clients these, so that a learner in any process starts its search from
    them.
    """
    entries = list(entries)
    names = {name for entry in entries if isinstance(entry, str) for name in entry.split(".")}
    # The model's own class is searched with the learner's others.
    own = [model.__func__] if isinstance(model, types.MethodType) else []
    names |= {function.__name__ for function in own if hasattr(function, "__name__")}
    return tuple(sorted(reach_of((), [*own, *filter(callable, entries)], names).names))
