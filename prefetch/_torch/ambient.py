"""The settings that a pass reads from outside its module: globals, and class attributes.

They belong to the program in which the model runs, so a client may not set them. Its update brings
their digests instead, and is refused if the engine's differ.
"""

import dis
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from prefetch._system import program
from prefetch._torch import holders, reach
from prefetch._torch.description import Description, summary

_BEYOND_PLAIN = enum.Enum, np.ndarray, torch.Tensor
_MUTATORS = "append", "extend", "update", "setdefault"
_DEEPEST = 4  # as in `config.TRAINING["policy"].temperature`


def digests(description: Description) -> dict[str, str]:
    """By a name that an error can show, such as "SCALE in Net.forward"."""
    reached, found = description.reach(), dict[str, Any]()
    classes, functions = reach.own_code(
        description.classes().values(), description.others.values(), reached
    )
    names = frozenset[str]().union(*[holders.names_in(x.__code__) for x in functions])
    # What a pass changes is its state or its log, in which two copies are bound to differ.
    names -= reached.assigned
    changed = {name for function in functions for name in _changed_globals(function.__code__)}
    for kind in classes:
        found |= dict(_settings(kind.__name__, kind, reached.names - reached.assigned))
    for function in functions:
        code, scope = function.__code__, function.__globals__
        for name in (holders.globals_in(code) - changed) & scope.keys():
            found |= {
                f"{path} in {code.co_qualname}": x
                for path, x in _settings(name, scope[name], names)
            }
    return {path: summary(value, description.parts) for path, value in found.items()}


def differing(own: Description, theirs: dict[str, str]) -> list[str]:
    mine = digests(own) if theirs else {}
    return [path for path in mine.keys() & theirs.keys() if mine[path] != theirs[path]]


def _settings(
    path: str, value: Any, names: holders.Names, depth: int = _DEEPEST
) -> Iterator[tuple[str, Any]]:
    """The value if it is plain, or else those of its attributes or string keys that are named."""
    if issubclass(type(value), np.generic):  # such as a float that has been through `np.exp`
        value = value.item()
    if type(value) is dict and not names.isdisjoint(value):
        entries = value
    elif type(value) is types.ModuleType:
        entries = vars(value) if program.is_its_own(value.__name__) else {}
    elif program.holds_settings(value):
        entries = getattr(value, "__dict__", {})
    else:
        entries = {}
        is_a_setting = program.is_plain(value) or issubclass(type(value), _BEYOND_PLAIN)
        if is_a_setting and not path.lower().endswith("device"):  # each process has its own
            yield path, value
    for name in names & entries.keys() if depth else ():
        if not name.startswith("__"):
            yield from _settings(f"{path}.{name}", entries[name], names, depth - 1)


@functools.lru_cache(1024)
def _changed_globals(code: types.CodeType) -> holders.Names:
    """As by `STEP = ...`, `LOG.append(...)`, `CACHE[size] = ...` or `STATS["calls"] += 1`."""
    steps = list(dis.get_instructions(code))
    return holders.globals_in(code, "STORE_GLOBAL") | {
        first.argval
        for first, second, third in zip(steps, steps[1:], steps[2:], strict=False)
        if first.opname == "LOAD_GLOBAL"
        if second.argval in _MUTATORS
        or third.opname == "STORE_SUBSCR"
        or (third.opname, third.arg) == ("COPY", 2)
    }
