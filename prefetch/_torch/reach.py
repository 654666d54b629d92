"""Which attributes a pass can read: those that its code names.

An update leaves the others out, since a learner may also hold an optimiser or a replay buffer.
"""

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from prefetch._data.memo import make_room
from prefetch._torch.holders import cells_of, names_in

_ALWAYS = frozenset(["forward", "train", "eval"])
# Python calls every other special method without naming it.
_NOT_IN_A_PASS = frozenset(
    f"__{name}__"
    for name in (
        *("init", "new", "post_init", "init_subclass", "del", "repr", "str", "dir"),
        *("getstate", "setstate", "reduce", "reduce_ex", "copy", "deepcopy"),
    )
)
# Their helpers read no attribute of a model's, and there are thousands of them.
_NOT_FOLLOWED = frozenset(["torch", "numpy", "prefetch", *sys.stdlib_module_names])


class Reach(NamedTuple):
    names: frozenset[str]
    assigned: frozenset[str]
    texts: frozenset[str]  # its strings, by which it may ask whether there is such an attribute
    prefixes: tuple[str, ...]  # as in `getattr(self, f"mask_{n}")`

    def includes(self, name: str) -> bool:
        return name in self.names or name.startswith(self.prefixes)

    def may_do_without(self, name: str) -> bool:
        return name in self.assigned or name in self.texts


_known: dict[object, Reach] = {}


def reach_of(classes: Iterable[type], functions: Iterable[Any], names: Iterable[str]) -> Reach:
    """Of a pass that may run the functions, and the methods of these classes that are named."""
    classes, functions, names = set(classes), list(functions), _ALWAYS.union(names)
    # Not by the classes and functions themselves, which may keep a learner alive.
    key = (
        frozenset((id(kind), kind.__qualname__) for kind in classes),
        frozenset(function.__code__ for function in functions),
        names,
    )
    if (known := _known.get(key)) is None:
        make_room(_known, 64)
        known = _known[key] = _search(classes, functions, set(names))
    return known


def _search(classes: set[type], unread: list[Any], names: set[str]) -> Reach:
    seen: dict[int, Any] = {}
    assigned: set[str] = set()
    texts: set[str] = set()
    prefixes: set[str] = set()
    while unread := unread + [x for x in _members(classes, names) if id(x) not in seen]:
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
    return Reach(frozenset(names), frozenset(assigned), frozenset(texts), tuple(prefixes))


def _members(classes: set[type], names: set[str]) -> Iterator[Any]:
    for owner in {base for kind in classes for base in kind.__mro__} - {nn.Module, object}:
        for name, member in list(vars(owner).items()):
            is_special = name.startswith("__") and name.endswith("__")
            if name not in _NOT_IN_A_PASS and (is_special or name in names):
                yield from _functions_among([member])


def _called_by(value: Any) -> list[Any]:
    if isinstance(value, property):
        return list(_functions_among([value.fget]))
    if type(value) is not types.FunctionType:
        inner = [getattr(value, name, None) for name in ("func", "__func__")]
        return list(_functions_among(inner))
    found = list(cells_of(value).values())
    if _is_followed(value):
        names, scope = names_in(value.__code__), value.__globals__
        named = [scope[name] for name in names if name in scope]
        modules = [vars(x) for x in named if type(x) is types.ModuleType]
        found += named + [module[name] for module in modules for name in names if name in module]
    helpers = [x for x in found if issubclass(type(x), type) and _is_followed(x)]
    return [*_functions_among(found), *helpers]


def _is_followed(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _NOT_FOLLOWED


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


def entry_names(model: Any, entries: Iterable[Any]) -> tuple[str, ...]:
    """The names in `forward` and `methods`, with which a learner in any process begins."""
    entries = [model, *entries]
    names = {name for entry in entries if isinstance(entry, str) for name in entry.split(".")}
    objects = [x for x in entries[1:] if callable(x) and not issubclass(type(x), _WRAPPERS)]
    owners = [x.__self__ for x in entries[1:] if isinstance(x, types.MethodType)]
    classes = set(map(type, objects + owners))
    return tuple(sorted(_search(classes, list(_functions_among(entries)), names).names))
