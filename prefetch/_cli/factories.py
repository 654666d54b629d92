"""Finds the user's `package.module:factory`, and calls it."""

import importlib
import itertools
import os
import sys
from typing import Any

_ENOUGH_ELEMENTS = 1024


class UsageError(Exception):
    """Its text is one line for the user."""


def load(target: str) -> tuple[Any, Any]:
    """A model and its example."""
    made = _call(target)
    if not (_is_pair(made) and callable(made[0])):
        raise UsageError(f"{target}() must return (model, example), got {_kind_of(made)}")
    return made[0], made[1]


def load_sweep(target: str) -> tuple[list[Any], Any]:
    """The first elements of a source, and their `prepare`."""
    made = _call(target)
    if not (_is_pair(made) and callable(made[1])):
        raise UsageError(f"{target}() must return (source, prepare), got {_kind_of(made)}")
    try:
        elements = list(itertools.islice(made[0], _ENOUGH_ELEMENTS))
    except Exception as error:
        raise UsageError(f"{target}()'s source can't be read: {one_line(error)}") from error
    if not elements:
        raise UsageError(f"{target}()'s source is empty")
    return elements, made[1]


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _kind_of(made: Any) -> str:
    """A pair's parts are named, since one of them is what is wrong."""
    if _is_pair(made):
        return f"({type(made[0]).__name__}, {type(made[1]).__name__})"
    return type(made).__name__


def _call(target: str) -> Any:
    module_name, _, name = target.partition(":")
    if not module_name or not name:
        raise UsageError(f"expected package.module:factory, got {target!r}")
    if module_name.endswith(".py") or os.sep in module_name:
        dotted = module_name.removesuffix(".py").replace(os.sep, ".").strip(".")
        raise UsageError(f"expected a module's name, not a path: try {dotted}:{name}")
    sys.path.insert(0, os.getcwd())
    try:
        factory: Any = importlib.import_module(module_name)
    except Exception as error:
        raise UsageError(f"can't import {module_name}: {one_line(error)}") from error
    try:
        for part in name.split("."):
            factory = getattr(factory, part)
    except AttributeError:
        raise UsageError(f"{module_name} has no {name!r}") from None
    try:
        return factory()
    except Exception as error:
        raise UsageError(f"{target}() failed: {one_line(error)}") from error


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
