"""NumPy's and Python's random generators, whose draws no dispatch mode sees."""

import contextlib
import pickle
import random
import sys
import types
from typing import Any, Self

import numpy as np

GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_SHARED = np.random.mtrand._rand, random._inst


class GeneratorWatch:
    """Notes each generator that this thread's Python code names, as that code is called.

    Other threads draw from a program's generators too. So one counts only if it has moved, and the
    pass has named it.
    """

    def __init__(self) -> None:
        self._states: dict[Any, bytes] = {}
        self._seen: set[types.CodeType] = set()

    def __enter__(self) -> Self:
        self._profile = sys.getprofile()
        sys.setprofile(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._profile)

    def have_moved(self) -> bool:
        return any(state_of(generator) != state for generator, state in self._states.items())

    def _note(self, frame: types.FrameType, event: str, _: object) -> None:
        if event != "call" or frame.f_code in self._seen:
            return
        self._seen.add(frame.f_code)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "prefetch"):
            for generator in _named_in(frame):
                self._states.setdefault(generator, state_of(generator))


def _named_in(frame: types.FrameType) -> list[Any]:
    """As a global or an argument, or as an attribute of one: `rng`, `utils.rng`, `self.rng`."""
    names = frame.f_code.co_names
    values: list[Any] = list(map(frame.f_globals.get, names))
    # Before Python 3.13, locals that were read are written back afterwards. For a closure, that
    # would undo what another thread has assigned to its variables meanwhile.
    if set(frame.f_code.co_freevars) <= {"__class__"}:
        values += frame.f_locals.values()
    tables = [table for value in values for table in _attributes_of(value)]
    values += [table[name] for table in tables for name in names if name in table]
    # After `from random import choice`, the name is a method of the shared generator.
    values += [getattr(x, "__self__", None) for x in values if type(x).__name__.endswith("method")]
    found = [x for x in values if type(x) in GENERATORS]
    names_a_module = any(x is np.random or x is random for x in values) or "random" in names
    return [*found, *_SHARED] if names_a_module else found


def _attributes_of(value: Any) -> list[Any]:
    """Not by `getattr`, which would run a property, or make a lazy module import itself."""
    kind = value if issubclass(type(value), type) else type(value)
    tables = list(map(vars, kind.__mro__[:-1]))
    with contextlib.suppress(AttributeError):
        tables.append(object.__getattribute__(value, "__dict__"))
    return tables


def state_of(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.getstate())
