"""The settings that a pass reads from outside its module: plain globals, and class attributes.

They belong to the program in which the model runs, so a client may not set them. Its update brings
their digests instead, and is refused if the engine's differ.
"""

import types
from collections.abc import Iterator
from typing import Any

import xxhash

from prefetch._system import program
from prefetch._torch import holders, reach
from prefetch._torch.description import Description

_DEEPEST = 4  # as in `config.TRAINING["policy"].temperature`


def digests(description: Description) -> dict[str, str]:
    """By a name that an error can show, such as "SCALE in Net.forward"."""
    reached, found = description.reach(), dict[str, Any]()
    classes, functions = reach.own_code(
        description.classes().values(), description.others.values(), reached
    )
    for kind in classes:
        found |= dict(_settings(kind.__name__, kind, reached.names - reached.assigned))
    # What a pass assigns is its state, in which two copies of a model are bound to differ.
    assigned = {x for each in functions for x in holders.globals_in(each.__code__, "STORE_GLOBAL")}
    for function in functions:
        code, scope = function.__code__, function.__globals__
        names = holders.names_in(code) - reached.assigned
        for name in (holders.globals_in(code) - assigned) & scope.keys():
            for path, value in _settings(name, scope[name], names):
                is_a_log = type(value) is list and "append" in names
                if not is_a_log:
                    found[f"{path} in {code.co_qualname}"] = value
    return {path: xxhash.xxh3_64_hexdigest(ascii(value).encode()) for path, value in found.items()}


def differing(own: Description, theirs: dict[str, str]) -> list[str]:
    mine = digests(own) if theirs else {}
    return [path for path in mine.keys() & theirs.keys() if mine[path] != theirs[path]]


def _settings(
    path: str, value: Any, names: holders.Names, depth: int = _DEEPEST
) -> Iterator[tuple[str, Any]]:
    """The value if it is plain, or else those of its attributes or string keys that are named."""
    if type(value) is dict and all(type(key) is str for key in value):
        entries = value
    elif type(value) is types.ModuleType:
        entries = vars(value) if program.is_its_own(value.__name__) else {}
    elif program.holds_settings(value):
        entries = getattr(value, "__dict__", {})
    else:
        entries = {}
        if program.is_plain(value) and not path.lower().endswith("device"):  # each has its own
            yield path, value
    for name in names & entries.keys() if depth else ():
        if not name.startswith("__"):
            yield from _settings(f"{path}.{name}", entries[name], names, depth - 1)
