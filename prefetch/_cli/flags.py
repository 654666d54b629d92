"""What the commands share: the engine's options as flags, and the user's factories."""

import argparse
import importlib
import itertools
import os
import sys
from collections.abc import Collection
from typing import Any

_ENOUGH_ELEMENTS = 1024  # of a sweep's source, which may be endless


class UsageError(Exception):
    """The command can't do what was asked. The text is one line for the user."""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


# ---- The options of `Engine`


def _rows_or_size(text: str) -> int | str:
    return int(text) if text.strip().replace("_", "").isdecimal() else text


def _fill(text: str) -> tuple[str | None, float]:
    name, named, number = text.rpartition("=")
    try:
        value = int(number) if number.lstrip("+-").isdecimal() else float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected FILL or NAME=FILL, got {text!r}") from None
    return name if named else None, value


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


_SWITCH: dict[str, Any] = {"action": "store_true"}
_LIST: dict[str, Any] = {"action": "extend", "type": _names, "metavar": "NAME"}
# The arguments of `add_argument` for each. A flag that is not given leaves the engine's default.
ENGINE_OPTIONS: dict[str, dict[str, Any]] = {
    "device": _LIST | {"nargs": "+", "help": "several make a replica each"},
    "max_batch": {"type": int, "metavar": "ROWS"},
    "max_pending": {"type": _rows_or_size, "metavar": "ROWS|SIZE", "help": "for each client"},
    "cache": {"metavar": "SIZE"},
    "copy": {"action": argparse.BooleanOptionalAction, "help": "by default, only with --isolate"},
    "isolate": _SWITCH,
    "seed": {"type": int},
    "dtype": {"help": "auto, none, or one such as float16"},
    "autocast": {"metavar": "DTYPE"},
    "compile": _SWITCH,
    "cuda_graphs": _SWITCH,
    "pad": {"action": "extend", "nargs": "+", "type": _fill, "metavar": "[NAME=]FILL"},
    "pad_side": {"choices": ["left", "right"]},
    "unpad": _LIST | {"nargs": "*", "help": "without names, all that have the padded length"},
    "ragged": _SWITCH,
    "methods": _LIST | {"nargs": "+"},
    "threads": {"type": int},
    "check": {"action": argparse.BooleanOptionalAction, "help": "on by default"},
}
# These say what the model needs, and so are not for `tune` to change.
MODEL_OPTIONS = "device", "dtype", "autocast", "pad", "pad_side", "unpad", "ragged"


def add_options(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    group = parser.add_argument_group("the engine's options, as for prefetch.Engine")
    for name in names:
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, default=argparse.SUPPRESS, **ENGINE_OPTIONS[name])


def read_options(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """Returns those of the named options that were given, as arguments for `Engine`."""
    options = {name: value for name, value in vars(arguments).items() if name in names}
    for name in options.keys() & {"device", "unpad", "methods"}:
        options[name] = [each for listed in options[name] for each in listed]
    if options.get("unpad") == []:
        options["unpad"] = True
    if "device" in options:
        options["device"] = [int(x) if x.isdecimal() else x for x in options["device"]]
    if options.get("dtype", "").lower() == "none":
        options["dtype"] = None
    if fills := dict(options.get("pad", ())):
        if None in fills and len(options["pad"]) > 1:
            raise UsageError("--pad takes one FILL, or NAME=FILL for each leaf")
        options["pad"] = fills.get(None, fills)
    return options


# ---- Factories, which the user names as `package.module:factory`


def load_model(target: str) -> tuple[Any, Any]:
    """Calls the factory that `target` names, and returns its model and example."""
    made = _call(target)
    if not (_is_pair(made) and callable(made[0])):
        raise UsageError(f"{target}() must return (model, example), got {_kind_of(made)}")
    return made[0], made[1]


def load_sweep(target: str) -> tuple[list[Any], Any]:
    """Calls the factory that `target` names, and returns its first elements and its `prepare`."""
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
    """Names the type. For a pair it names both parts, since one of them is wrong."""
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
