"""`prefetch serve`: an engine at a named address, until a signal ends it."""

import argparse
import contextlib
import signal
import ssl
import sys
import time
from typing import Any

import prefetch
from prefetch._api.serving import Opening
from prefetch._cli.factories import UsageError, load, one_line

_LAST_PASS = 10.0  # seconds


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
_OPTIONS: dict[str, dict[str, Any]] = {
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
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "TCP takes its secret from PREFETCH_SECRET, since others can see a command line."
    )
    parser.add_argument(
        "--listen", required=True, metavar="ADDRESS", help="a path, or tcp://host:port"
    )
    parser.add_argument("--allow-update", action="store_true", help="let clients send weights")
    parser.add_argument("--cert", metavar="FILE", help="serve with TLS, and this PEM certificate")
    parser.add_argument("--key", metavar="FILE", help="its private key, unless --cert holds it")
    group = parser.add_argument_group("the engine's options, as for prefetch.Engine")
    for name, how in _OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **how)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name in _OPTIONS}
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
    return {"copy": options.get("isolate", False)} | options


def _context(arguments: argparse.Namespace) -> ssl.SSLContext | None:
    if not arguments.cert:
        if arguments.key:
            raise UsageError("--key needs --cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(arguments.cert, arguments.key)
    except OSError as error:
        files = " and ".join(filter(None, [arguments.cert, arguments.key]))
        raise UsageError(f"no PEM certificate with its key in {files}: {error.strerror}") from None
    return context


def _end(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit(0)


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, _end)
    engine = None
    try:
        options, terms = engine_options(arguments), {"allow_update": arguments.allow_update}
        Opening(arguments.listen, None, context := _context(arguments), **terms)  # checks alone
        with contextlib.redirect_stdout(sys.stderr):  # so that the first line says "ready"
            model, example = load(arguments.factory)
            engine = prefetch.Engine(model, example=example, **options)
        del model
        server = engine.serve(arguments.listen, ssl=context, **terms)
        print(f"serving {arguments.factory} at {server.address}", flush=True)
        while True:
            time.sleep(0.25)
            engine._dispatcher.check()
    except (UsageError, ValueError, TypeError, OSError) as error:
        print(f"prefetch serve: {str(error).partition(chr(10))[0]}", file=sys.stderr)
        return 2
    except prefetch.Error as error:
        print(f"prefetch serve: {one_line(error)}", file=sys.stderr)
        return 1
    finally:
        if engine:
            engine.close(_LAST_PASS)
