"""The package's imports go one way. They are read from the source, so that lazy ones count too."""

import ast
import functools
import graphlib
import importlib.util

import pytest

from tests.support import ROOT, output_of, python

# What each package stands directly on. It may import those, and whatever they may import.
BELOW = {
    "public": ["_cli"],  # `prefetch` itself, and the modules beside its `__init__.py`
    "_cli": ["_api"],
    "_api": ["_stream", "_chunks", "_ray"],
    "_stream": ["_core", "_torch"],
    "_chunks": ["_core", "_torch"],
    "_ray": ["_transport"],
    "_transport": ["_core", "_torch"],
    "_core": ["_calls"],
    "_calls": ["_data"],
    "_torch": ["_data"],
    "_data": ["_system"],
    "_system": [],
}


def names_imported_by(source, package):
    """Yields the dotted names that the source imports, anywhere in it and by any means."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name("import_module" | "__import__"),
                args=[ast.Constant(str(name)), *_],
            ):
                yield importlib.util.resolve_name(name, package)


@functools.cache
def import_graph():
    """Maps each of the package's modules to those of them that it imports."""
    names = {}
    for path in (ROOT / "prefetch").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        names[module] = list(names_imported_by(path.read_text(), ".".join(parts[:-1])))

    def module_of(name):
        while name and name not in names:
            name = name.rpartition(".")[0]
        return name

    return {module: set(map(module_of, own)) - {""} for module, own in names.items()}


def package_of(module):
    name = module.removeprefix("prefetch.").partition(".")[0]
    return name if name.startswith("_") and name != "__main__" else "public"


def within_reach_of(package):
    return {package}.union(*map(within_reach_of, BELOW[package]))


@pytest.mark.parametrize(
    "source",
    [
        "import prefetch._core.core",
        "from prefetch._core import core",
        "from .._core import core",
        "def later():\n    from prefetch._core import core",
        "if TYPE_CHECKING:\n    from prefetch._core import core",
        "importlib.import_module('prefetch._core.core')",
    ],
)
def test_every_way_to_import_is_seen(source):
    assert list(names_imported_by(source, "prefetch._data")) == ["prefetch._core.core"]


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(import_graph()).prepare()  # Its `CycleError` names the circle.


def test_packages_import_only_those_below_them():
    upwards = [
        f"{module} imports {other}"
        for module, imported in import_graph().items()
        for other in imported
        if package_of(other) not in within_reach_of(package_of(module))
        and (package_of(module), other) != ("_cli", "prefetch")  # Commands use the public names.
    ]
    assert upwards == []


def test_the_core_does_not_import_torch():
    core = [module for module in import_graph() if package_of(module) == "_core"]
    script = f"import sys, {', '.join(core)}; print('torch' in sys.modules)"
    assert output_of(python(script)).strip() == "False"
