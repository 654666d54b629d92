"""`prefetch serve`: an engine at a named address, until a signal ends it."""

import argparse
import contextlib
import math
import signal
import ssl
import sys
import time
from typing import Any, Literal

import prefetch
from prefetch._api.server import ServedAddress
from prefetch._cli import flags
from prefetch._cli.flags import UsageError, one_line

_GRACE = 10.0  # seconds at the end: for the accepted calls after SIGTERM, or else for a last pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The secret comes from PREFETCH_SECRET, since others can see a command line."
    parser.add_argument(
        "--listen",
        required=True,
        metavar="ADDRESS",
        help="a path, tcp://host:port, or for openpi's clients ws://host:port or wss://host:port",
    )
    parser.add_argument(
        "--no-secret", action="store_true", help="serve openpi's clients that send no api_key"
    )
    parser.add_argument("--allow-update", action="store_true", help="let clients send weights")
    parser.add_argument("--cert", metavar="FILE", help="serve with TLS, and this PEM certificate")
    parser.add_argument("--key", metavar="FILE", help="its private key, unless --cert holds it")
    parser.add_argument(
        "--plaintext",
        action="store_true",
        help="serve beyond loopback without TLS, on a network that is encrypted already",
    )
    flags.add_options(parser, flags.ENGINE_OPTIONS)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Nothing else here uses the model, so by default it is copied only where `isolate` must."""
    options = flags.read_options(arguments, flags.ENGINE_OPTIONS)
    return {"copy": options.get("isolate", False)} | options


def _context(arguments: argparse.Namespace) -> ssl.SSLContext | Literal[False] | None:
    if not arguments.cert:
        if arguments.key:
            raise UsageError("--key needs --cert")
        return False if arguments.plaintext else None
    if arguments.plaintext:
        raise UsageError("--cert turns TLS on and --plaintext turns it off; give only one")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(arguments.cert, arguments.key)
    except OSError as error:
        files = " and ".join(filter(None, [arguments.cert, arguments.key]))
        raise UsageError(f"no PEM certificate with its key in {files}: {error.strerror}") from None
    return context


def _end(*_: object) -> None:
    """Handles SIGTERM. A second one is ignored, so that it can't interrupt the closing."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # The model's processes would inherit SIG_IGN.
    raise SystemExit(0)


def _wait_for_its_end(engine: prefetch.Engine, deadline: float) -> None:
    """Raises the reason for that end, unless the deadline comes first."""
    while time.monotonic() < deadline:
        engine._channel.check()
        time.sleep(0.1)


def run(arguments: argparse.Namespace) -> int:
    """Serves until a signal comes. Returns 2 for bad arguments, and 1 if the engine fails."""
    signal.signal(signal.SIGTERM, _end)
    engine, deadline = None, None
    try:
        options, context = engine_options(arguments), _context(arguments)
        terms: dict[str, Any] = {"allow_update": arguments.allow_update}
        terms["secret"] = False if arguments.no_secret else None
        # Only for its checks, so that a bad address fails before the model loads.
        ServedAddress(arguments.listen, context=context, **terms)
        with contextlib.redirect_stdout(sys.stderr):  # so that the first line says "ready"
            model, example = flags.load_model(arguments.factory)
            engine = prefetch.Engine(model, example=example, **options)
        del model  # so that its weights can be freed, if the engine has made a copy
        server = engine.serve(arguments.listen, ssl=context, **terms)
        with contextlib.suppress(SystemExit):
            print(f"serving {arguments.factory} at {server.address}", flush=True)
            _wait_for_its_end(engine, math.inf)
        deadline = time.monotonic() + _GRACE
        engine._drain(_GRACE)
        with contextlib.suppress(prefetch.ClosedError):
            _wait_for_its_end(engine, deadline)
        return 0
    except (UsageError, ValueError, TypeError, OSError, ImportError) as error:
        print(f"prefetch serve: {str(error).partition(chr(10))[0]}", file=sys.stderr)
        return 2
    except prefetch.Error as error:
        print(f"prefetch serve: {one_line(error)}", file=sys.stderr)
        return 1
    finally:
        if engine:
            engine.close(max(0, deadline - time.monotonic()) if deadline else _GRACE)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Python drops its handlers as it exits.
