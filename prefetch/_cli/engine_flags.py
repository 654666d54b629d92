"""The options of `Engine`, as flags of a command."""

import argparse
from collections.abc import Collection
from typing import Any

from prefetch._cli.factories import UsageError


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
ALL: dict[str, dict[str, Any]] = {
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
# Those that say what the model needs, and so are not for `tune` to change.
OF_THE_MODEL = "device", "dtype", "autocast", "pad", "pad_side", "unpad", "ragged"


def add(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    group = parser.add_argument_group("the engine's options, as for prefetch.Engine")
    for name in names:
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **ALL[name])


def read(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """Those that were given."""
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
