"""Tells the user's program from its libraries, and carries its settings to another process.

The settings are the plain globals of the program's own modules. Another process imports those
modules anew, and so would miss what the program has set since, such as `config.SCALE =
arguments.scale`. This file must load without torch.
"""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Place = tuple[str, str, str]  # a module, a class or an object in it (or ""), and an attribute

_MOST_ITEMS = 1000  # in one value; more is data, and no setting
_DEEPEST = 4
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SCALARS = type(None), bool, int, float, str
# A script's globals travel with its functions. These libraries may be installed from their source.
_ELSEWHERE = "__main__", "__mp_main__", "prefetch", "torch", "numpy"


def settings() -> dict[Place, Any]:
    """The program's plain globals, as they are now.

    Private flags are left out: `_loaded = True` speaks of something that does not go along.
    """
    found = own_globals(is_plain).items()
    return {place: x for place, x in found if not (type(x) is bool and place[2].startswith("_"))}


def package_of(module: object) -> str:
    """The top-level package in a module's name."""
    return str(module).partition(".")[0]


def is_its_own(module: str) -> bool:
    """Whether the module is the program's, and not a library's.

    Code that was pickled by value has no module here, and counts as the program's.
    """
    return (
        module in ("__main__", "__mp_main__")
        or module not in sys.modules
        or module in _own_modules(len(sys.modules))
    )


def own_globals(wanted: Callable[[Any], bool]) -> dict[Place, Any]:
    """The wanted globals of the program's modules, and attributes of their classes and objects."""
    found = {}
    for name in _own_modules(len(sys.modules)):
        scope = dict(getattr(sys.modules.get(name), "__dict__", {}))
        owners = {"": scope}
        for key, value in scope.items():
            is_imported = issubclass(type(value), type) and value.__module__ != name
            if holds_settings(value) and not is_imported:
                owners[key] = dict(getattr(value, "__dict__", {}))
        for key, attributes in owners.items():
            for attribute, value in attributes.items():
                if not attribute.startswith("__") and wanted(value):
                    found[name, key, attribute] = value
    return found


def holds_settings(value: Any) -> bool:
    """Whether it is one of the program's own classes or objects, whose attributes are settings.

    An enumeration or a named tuple has attributes that are its machinery, and a module's own
    travel with the model.
    """
    kind = value if issubclass(type(value), type) else type(value)
    if hasattr(kind, "_member_map_") or issubclass(kind, tuple):
        return False
    if value is kind:
        return is_its_own(kind.__module__)
    is_own = is_its_own(kind.__module__) and not hasattr(kind, "state_dict")
    return is_own or kind.__name__ in ("Namespace", "SimpleNamespace")


@functools.lru_cache(1)
def _own_modules(count: int) -> frozenset[str]:
    """`count` is the number of imported modules, so that the cache lasts until the next import."""
    files = {name: _file_of(module) for name, module in sys.modules.copy().items()}
    return frozenset(
        name
        for name, file in files.items()
        if file.endswith(".py") and package_of(name) not in _ELSEWHERE
        if not file.startswith(_STANDARD_LIBRARY) and not _is_installed(name, file)
    )


def _is_installed(name: str, file: str) -> bool:
    levels = name.count(".") + 1 + file.endswith("__init__.py")
    return "site-packages" in file or _holds_distributions(file.rsplit(os.sep, levels)[0])


@functools.cache
def _holds_distributions(folder: str) -> bool:
    """Pip leaves a `.dist-info` beside each package that it installs, wherever that is."""
    return any(Path(folder).glob("*.dist-info"))


def _file_of(module: Any) -> str:
    """Avoids `getattr`, which would make a lazy module import itself."""
    try:
        return str(object.__getattribute__(module, "__dict__").get("__file__"))
    except AttributeError:
        return ""


def is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether it is a scalar, or a small list, tuple or dict of such values."""
    if type(value) not in (list, tuple, dict):
        return type(value) in _SCALARS
    if not depth or len(value) > _MOST_ITEMS:
        return False
    items = [*value, *value.values()] if type(value) is dict else list(value)
    return all(is_plain(item, depth - 1) for item in items)


def assign(values: dict[Place, Any]) -> dict[Place, Any]:
    """Sets the values whose modules have been imported here, and returns those."""
    assigned = {}
    for (name, key, attribute), value in values.items():
        module = sys.modules.get(name)
        if (owner := vars(module).get(key) if module and key else module) is None:
            continue
        present = vars(owner).get(attribute, ...)
        if not (is_plain(present) and repr(present) == repr(value)):
            put = type.__setattr__ if isinstance(owner, type) else object.__setattr__
            put(owner, attribute, value)  # which a frozen dataclass can't refuse
        assigned[name, key, attribute] = value
    return assigned


_received: dict[Place, str] = {}


def follow(values: dict[Place, Any]) -> None:
    """Assigns the settings that the program has changed since it last sent them.

    The others stay as they are here, where a factory may have set them.
    """
    changed = {place: x for place, x in values.items() if _received.get(place) != repr(x)}
    _received.update({place: repr(x) for place, x in assign(changed).items()})
