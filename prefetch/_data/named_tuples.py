"""Finds a named tuple's class by its name and fields. Nothing is imported."""

import collections
from typing import Any

Fields = tuple[str | int, ...]
Kind = type[tuple[Any, ...]]

_classes: dict[tuple[str, str, Fields], Kind] = {}
forget = _classes.clear  # at each new engine or client: a notebook defines its classes again


def note(kind: type[Any]) -> None:
    """Of classes with one name, the one that was last seen in use is meant."""
    if fields := getattr(kind, "_fields", None):
        _classes[kind.__module__, kind.__name__, fields] = kind


def build(module: str, name: str, fields: Fields, values: Any) -> tuple[Any, ...]:
    """In the user's own class if this process has it, else in one like it."""
    if (kind := _classes.get(identity := (module, name, fields))) is None:
        kind = _classes[identity] = _newest(*identity) or _look_alike(*identity)
    return tuple.__new__(kind, values)


def _newest(module: str, name: str, fields: Fields) -> Kind | None:
    found, candidates = [], tuple.__subclasses__()
    for kind in candidates:
        if getattr(kind, "_fields", None) == fields:
            candidates.extend(kind.__subclasses__())
            if (kind.__module__, kind.__name__) == (module, name):
                found.append(kind)
    own = [kind for kind in found if not hasattr(kind, "_looks_alike")]
    return (own or found)[-1] if found else None


def _look_alike(module: str, name: str, fields: Fields) -> Kind:
    make: Any = collections.namedtuple
    kind: Any = make(name, [str(field) for field in fields], rename=True, module=module)
    kind.__reduce__ = lambda self: (build, (module, name, fields, tuple(self)))
    kind._looks_alike = True
    return kind  # type: ignore[no-any-return]
