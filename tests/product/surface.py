"""The public surface, as sorted lines of facts. A release's lines stay true in every later one.

`python tests/product/surface.py`, with a release first on the path, prints that release's lines.
"""

import argparse
import contextlib
import inspect
import runpy
from unittest import mock

import prefetch
import prefetch.prometheus
import prefetch.ray


def parameters(name, function):
    given = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for place, each in enumerate(given):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {each.name} at position {place}"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {each.name} by name"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes any {each.kind.description} argument"
        elif each.default is each.empty:
            yield f"{name} requires {each.name}"
        else:
            yield f"{name} has the default {each.name}={each.default!r}"


def members(name, kind):
    yield name
    for base in kind.__mro__[1:-1]:
        if not base.__module__.startswith(("prefetch._", "msgspec")):
            yield f"{name} derives from {base.__name__}"
    fields = getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", ())
    yield from (f"{name} has the field {field} at {place}" for place, field in enumerate(fields))
    for key, member in inspect.getmembers(kind):
        function = member.fget if isinstance(member, property) else member
        if not (inspect.isfunction(function) and function.__module__.startswith("prefetch")):
            continue
        if key == "__init__" and kind.__name__ not in ("Engine", "Collector", "ModelError"):
            continue  # users get the others from an engine
        if not key.startswith("_") or (key.endswith("__") and key != "__reduce__"):
            asynchronous = "async " * inspect.iscoroutinefunction(function)
            yield f"{name}.{key} is {asynchronous}{type(member).__name__}"
            yield from parameters(f"{name}.{key}", function)


def command_line():
    """The parser of `python -m prefetch`, caught as it is about to read the arguments."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("prefetch")
    return parse.call_args.args[0]


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
            continue
        for flag in action.option_strings or [action.dest]:
            value = "no value" if action.nargs == 0 else "a value"
            yield f"`{parser.prog}` takes {flag} with {value}, by default {action.default!r}"
            if action.required:
                yield f"`{parser.prog}` requires {flag}"


def facts():
    kinds = {f"prefetch.{name}": getattr(prefetch, name) for name in prefetch.__all__}
    kinds["prefetch.ray.Engine"] = prefetch.ray.Engine
    kinds["prefetch.prometheus.Collector"] = prefetch.prometheus.Collector
    found = set(flags(command_line()))
    for name, kind in kinds.items():
        found.update(
            members(name, kind) if inspect.isclass(kind) else [name, *parameters(name, kind)]
        )
    return found


if __name__ == "__main__":
    print("\n".join(sorted(facts())))
