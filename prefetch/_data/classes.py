"""Rebuilds named tuples and dataclasses, whose classes travel only as a name and fields.

The class is looked for among those that this process has, and nothing is ever imported. If it is
missing, a look-alike with the same name and fields stands in. The pickle of a look-alike's instance
names `named_tuple` or `dataclass` in this module, so moving them would break saved results.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Fields = tuple[str | int, ...]
Identity = tuple[str, str, Fields]  # a class's module, qualified name and fields

# Before a module's name, this asks for a look-alike even if the real class is there. A server puts
# it there so that a guest can't have instances of arbitrary classes made.
UNTRUSTED = "?"
_classes: dict[Identity, Any] = {}
# Each new engine or client calls this, since a notebook may have defined its classes again.
forget = _classes.clear


def fields_of(kind: type[Any]) -> Fields | None:
    if dataclasses.is_dataclass(kind):
        return tuple([field.name for field in dataclasses.fields(kind)])
    return getattr(kind, "_fields", None)


def attributes_beside(record: Any, fields: Fields) -> list[str]:
    """Lists an instance's attributes that are no fields, but have a default in its class.

    Only fields travel, so the rebuilt instance would silently give that default. Other attributes
    are lost too, but reading those raises, which is at least no wrong answer.
    """
    kind = type(record)
    return [
        name
        for name in getattr(record, "__dict__", ())
        if name not in fields and hasattr(kind, name)
        if not isinstance(getattr(kind, name), functools.cached_property)
    ]


def note(kind: type[Any]) -> None:
    """Records a class that is in use. Of several with one name, the last one seen is meant."""
    if (fields := fields_of(kind)) and not hasattr(kind, "_looks_alike"):
        for name in kind.__qualname__, kind.__name__:  # pickling by value keeps only the second
            _classes[kind.__module__, name, fields] = kind


def named_tuple(module: str, name: str, fields: Fields, values: Iterable[Any]) -> Any:
    """Makes a named tuple of the user's own class, or else of a look-alike."""
    if module.startswith(UNTRUSTED):
        kind = _like_a_tuple(module.lstrip(UNTRUSTED), name, fields)
    elif (kind := _classes.get(identity := (module, name, fields))) is None:
        kind = _classes[identity] = _newest(tuple, identity) or _like_a_tuple(*identity)
    return tuple.__new__(kind, values)


def dataclass(module: str, name: str, fields: Fields, values: Iterable[Any]) -> Any:
    """Makes a dataclass instance of the user's own class, or else of a look-alike.

    Its `__post_init__` has run on these values before, so it does not run again.
    """
    if module.startswith(UNTRUSTED):
        kind = _like_a_dataclass(module.lstrip(UNTRUSTED), name, fields)
    elif (kind := _classes.get(identity := (module, name, fields))) is None:
        kind = _classes[identity] = _newest(object, identity) or _like_a_dataclass(*identity)
    made = object.__new__(kind)
    for field, value in zip(fields, values, strict=True):
        object.__setattr__(made, str(field), value)
    return made


def mapping(module: str, name: str, items: dict[Any, Any]) -> Any:
    """Makes a mapping that is also a dataclass, or leaves a dict if the class is missing."""
    if (identity := (module, name, ())) not in _classes and module in sys.modules:
        _classes[identity] = _newest(object, identity)
    kind = _classes.get(identity)
    return kind(**items) if kind and issubclass(kind, Mapping) else items


def _newest(base: type[Any], identity: Identity) -> Any:
    """Finds the best match among the subclasses of `base`, or `None`. No fields match any."""
    module, name, fields = identity
    found = [
        kind
        for kind in _descendants(base, set())
        if kind.__name__ == _short(name) and kind.__module__ == module
        if (own := fields_of(kind)) and own == (fields or own)
    ]
    real = [kind for kind in found if not hasattr(kind, "_looks_alike")]
    exact = [kind for kind in real if kind.__qualname__ == name]
    return (exact or real or found)[-1] if found else None


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _descendants(base: type[Any], seen: set[int]) -> Iterator[type[Any]]:
    """Yields every subclass of `base`, the older ones first."""
    for kind in type.__subclasses__(base):
        if id(kind) not in seen:
            seen.add(id(kind))
            yield kind
            yield from _descendants(kind, seen)


@functools.lru_cache(1024)
def _like_a_tuple(module: str, name: str, fields: Fields) -> Any:
    make: Any = collections.namedtuple
    kind = make(_short(name), [str(field) for field in fields], rename=True, module=module)
    kind.__reduce__ = lambda self: (named_tuple, (module, name, fields, tuple(self)))
    kind._looks_alike, kind.__qualname__ = True, name
    return kind


@functools.lru_cache(1024)
def _like_a_dataclass(module: str, name: str, fields: Fields) -> Any:
    def reduce(self: Any) -> Any:
        return dataclass, (module, name, fields, [getattr(self, str(field)) for field in fields])

    members = {"__reduce__": reduce, "_looks_alike": True}
    kind = dataclasses.make_dataclass(_short(name), list(map(str, fields)), namespace=members)
    kind.__module__, kind.__qualname__ = module, name
    return kind
