"""Parses the command line, and runs the command that it names.

`demo` and `tune` import torch, which takes seconds, so they are imported only once the arguments
are known to be good. That is why their flags are here.
"""

import argparse
import math
import os
import sys

import prefetch
from prefetch._cli import flags, serve


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number that is not negative, got {text!r}")


def _duration(text: str) -> float:
    if not _amount(text):
        raise argparse.ArgumentTypeError("expected more than 0 seconds")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prefetch", description="One warm inference thread that keeps results ready."
    )
    parser.add_argument("--version", action="version", version=f"prefetch {prefetch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "compare ways to feed a pure-Python consumer from a model"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--seconds", type=_duration, default=2.0, help="for each way (default: 2)")

    about = "find the engine options that suit your model"
    tune = commands.add_parser("tune", help=about, description=about)
    about = "serve a model to prefetch.connect, or to openpi's clients"
    serving = commands.add_parser("serve", help=about, description=about)
    serve.add_arguments(serving)
    for command in tune, serving:
        command.add_argument(
            "factory", help="package.module:factory, which returns (model, example)"
        )
    tune.add_argument(
        "--budget",
        type=_duration,
        default=30.0,
        metavar="SECONDS",
        help="no trial starts after this long (default: 30)",
    )
    tune.add_argument(
        "--work",
        type=_amount,
        default=0.0,
        metavar="MS",
        help="milliseconds of Python that your program spends on each result (default: 0)",
    )
    tune.add_argument("--compile", action="store_true", help="also try torch.compile")
    tune.add_argument("--cuda-graphs", action="store_true", help="also try CUDA graphs")
    tune.add_argument("--try-autocast", action="store_true", help="also try bfloat16 and float16")
    tune.add_argument("--method", metavar="NAME", help="measure this method of the model")
    tune.add_argument(
        "--sweep",
        metavar="FACTORY",
        help="measure a stream and its workers: package.module:factory returns (source, prepare)",
    )
    flags.add_options(tune, flags.MODEL_OPTIONS)
    for command in demo, tune:
        command.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser


def main() -> int:
    """Returns the exit code. For Ctrl-C and a closed pipe, those are the ones that shells use."""
    arguments = _parser().parse_args()
    try:
        if arguments.command == "serve":
            return serve.run(arguments)
        from prefetch._cli import demo, tune

        code = demo.run(arguments) if arguments.command == "demo" else tune.run(arguments)
        sys.stdout.flush()  # so that a closed pipe shows here, and not at exit
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would report the same error there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code
