"""Reading a learner's state, on the caller's thread.

The settings that a pass reads from outside its module: globals, and class attributes.

They belong to the program in which the model runs, so a client may not set them. Its update brings
their digests instead, and is refused if the engine's differ.
"""

import dis
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from prefetch._data import leaves, weights
from prefetch._data.tree import Unusable
from prefetch._data.weights import Weight
from prefetch._system.pool import LARGE, Pool
from prefetch._system.signals import reraise_interruption
from prefetch._torch import tensors
from prefetch._torch.model import program, reach, references
from prefetch._torch.model.copying import deep_copy
from prefetch._torch.model.description import Description, summary
from prefetch._torch.model.graft import Code

_BEYOND_PLAIN = enum.Enum, np.ndarray, torch.Tensor
_MUTATORS = "append", "extend", "update", "setdefault"
_DEEPEST = 4  # as in `config.TRAINING["policy"].temperature`


class LocalLearner(NamedTuple):
    """What an engine in the same process gets of a learner, beside its description."""

    parts: list[tuple[str, Any]]  # with their paths; its closures must be led away from these
    code: Code


def snapshot(given: dict[str, Any], pool: Pool) -> dict[str, Any]:
    """Finished private copies, on the devices where the weights are."""
    copies = {name: _copy_of(name, value, pool) for name, value in given.items()}
    tensors.settle(each.device for each in copies.values() if isinstance(each, torch.Tensor))
    return copies


def _copy_of(name: str, value: Any, pool: Pool) -> torch.Tensor | Weight:
    if not leaves.is_tensor(value):
        return weights.copied(name, value, pool)
    try:
        tensors.check(value)
    except Unusable as problem:
        raise ValueError(problem.describe(repr(name))) from None
    plain = type(value) in (torch.Tensor, nn.Parameter) and value.dtype in tensors.NAMES
    if plain and value.is_cpu and value.nbytes >= LARGE:
        return weights.copied(name, value, pool)
    return torch.clone(value.detach())


def local_learner(description: Description) -> LocalLearner:
    parts = [(x, description.objects[x]) for x in description.parts.values()]
    parts += description.modules.items()
    others, memo = {}, {id(part): part for _, part in parts}
    for path, value in description.others.items():
        try:
            others[path] = deep_copy(value, memo.copy())
        except Exception as error:  # such as a lock, of which the engine keeps its own
            reraise_interruption(error)
    return LocalLearner(parts, Code(description.portable_classes(), others))


def digest_globals(description: Description) -> dict[str, str]:
    """By a name that an error can show, such as "SCALE in Net.forward"."""
    reached, found = description.reach(), dict[str, Any]()
    classes, functions = reach.own_code(
        description.classes().values(), description.others.values(), reached
    )
    names = frozenset[str]().union(*[references.names_in(x.__code__) for x in functions])
    # What a pass changes is its state or its log, in which two copies are bound to differ.
    names -= reached.assigned
    changed = {name for function in functions for name in _changed_globals(function.__code__)}
    for kind in classes:
        found |= dict(_settings(kind.__name__, kind, reached.names - reached.assigned))
    for function in functions:
        code, scope = function.__code__, function.__globals__
        for name in (references.globals_in(code) - changed) & scope.keys():
            found |= {
                f"{path} in {code.co_qualname}": x
                for path, x in _settings(name, scope[name], names)
            }
    return {path: summary(value, description.parts) for path, value in found.items()}


def differing_globals(own: Description, theirs: dict[str, str]) -> list[str]:
    mine = digest_globals(own) if theirs else {}
    return [path for path in mine.keys() & theirs.keys() if mine[path] != theirs[path]]


def _settings(
    path: str, value: Any, names: references.Names, depth: int = _DEEPEST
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
def _changed_globals(code: types.CodeType) -> references.Names:
    """As by `STEP = ...`, `LOG.append(...)`, `CACHE[size] = ...` or `STATS["calls"] += 1`."""
    steps = list(dis.get_instructions(code))
    return references.globals_in(code, "STORE_GLOBAL") | {
        first.argval
        for first, second, third in zip(steps, steps[1:], steps[2:], strict=False)
        if first.opname == "LOAD_GLOBAL"
        if second.argval in _MUTATORS
        or third.opname == "STORE_SUBSCR"
        or (third.opname, third.arg) == ("COPY", 2)
    }
