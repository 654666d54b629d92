"""Finds the user's `package.module:factory`, and calls it."""

import importlib
import os
import sys
from typing import Any


class UsageError(Exception):
    """Its text is one line for the user."""


def load(target: str) -> tuple[Any, Any]:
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
        made = factory()
    except Exception as error:
        raise UsageError(f"{target}() failed: {one_line(error)}") from error
    if not (isinstance(made, (tuple, list)) and len(made) == 2 and callable(made[0])):
        raise UsageError(f"{target}() must return (model, example), got {type(made).__name__}")
    return made[0], made[1]


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
