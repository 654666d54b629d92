"""A model and its options as plain data, for a process that the engine itself starts.

Pickled as they are, CUDA tensors would open a context on the learner's GPU, whichever device the
replica is meant for. So a module's state is loaded where the replica runs. Other tensors, such as a
closure's, stay where their owner put them, as they do in an engine in this process.

A program that only passes a factory may never import torch, so this file must load without it.
"""

import contextlib
import functools
import importlib
import io
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import msgspec

from prefetch._data.options import Options
from prefetch._system.signals import reraise_interruption
from prefetch._torch.model import program

_IMPORTS_ITSELF = (
    "this process loads a model for an engine, and a module that it had to import for that starts "
    "another such engine. Define the model or the factory in a module that starts none."
)

# The modules that were halfway through their import when they started an engine. Importing one in
# the engine's process would start another engine there, and so on without end.
_starters: set[str] = set()
_loading = False


class PickledModel(NamedTuple):
    data: bytes
    devices: tuple[str, ...]  # the options' own, which decide how the rest is read
    tied_to_a_gpu: bool  # by tensors that stay where they are
    settings: bytes  # torch's, pickled
    paths: list[str]  # where the program imports from
    globals: bytes  # the program's own, pickled
    code_digest: bytes = b""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, model: Any, names: Mapping[int, str] = {}) -> None:
        """`names` has, by id, what the other process has already."""
        super().__init__(file)
        self._names = names
        self.by_value: list[ModuleType] = []  # registered with cloudpickle, for this pickle alone
        self._examined = set(cloudpickle.list_registry_pickle_by_value())
        self._homes: dict[int, str] = {}  # by id, the globals that go by name
        self.reducers = None
        if "torch" in sys.modules:
            from prefetch._torch.model.reducers import Reducers

            self.reducers = Reducers(model)
        for name in _starters.copy():
            if (module := sys.modules.get(name)) and name not in self._examined:
                self._send_by_value(module)

    def __enter__(self) -> "_Pickler":
        return self

    def __exit__(self, *_: object) -> None:
        for module in self.by_value:
            cloudpickle.unregister_pickle_by_value(module)

    def reducer_override(self, obj: Any) -> Any:
        if self.reducers and (reduced := self.reducers.reduce(obj)):
            return reduced
        if home := self._homes.get(id(obj)):
            return pkgutil.resolve_name, (home,)
        if isinstance(obj, (type, FunctionType, ModuleType)):
            self._examine(obj.__name__ if isinstance(obj, ModuleType) else obj.__module__)
        if isinstance(obj, FunctionType) and "<" in obj.__qualname__:
            self._note_homes(obj)
        # Pickle would look for it by name, in a script that the other process does not run.
        if isinstance(obj, functools._lru_cache_wrapper) and self._goes_by_value(obj.__module__):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if type(obj) is functools.cached_property:  # which has a lock, before Python 3.12
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        # Cloudpickle refuses modules that have a class of their own, such as `torch.backends`.
        special = isinstance(obj, ModuleType) and type(obj) is not ModuleType
        if special and sys.modules.get(name := obj.__name__) is obj:
            return importlib.import_module, (name,)
        return super().reducer_override(obj)

    def _examine(self, name: str | None) -> None:
        """Code that was loaded by path can't be imported there, so it goes along."""
        if (package := program.package_of(name)) in self._examined:
            return
        self._examined.add(package)
        module = sys.modules.get(package)
        if module and package != "__main__" and not _can_be_imported(package, module):
            self._send_by_value(module)

    def _goes_by_value(self, name: str) -> bool:
        self._examine(name)
        listed = cloudpickle.list_registry_pickle_by_value()
        return name == "__main__" or name in listed or program.package_of(name) in listed

    def _send_by_value(self, module: ModuleType) -> None:
        self._examined.add(module.__name__)
        cloudpickle.register_pickle_by_value(module)
        self.by_value.append(module)

    def _note_homes(self, function: FunctionType) -> None:
        """Notes the globals of a closure that can't be pickled, such as a lock.

        A closure takes its globals along. For these, it uses those of the same module in the other
        process.
        """
        scope = function.__globals__
        if not self._goes_by_value(home := scope.get("__name__", "__main__")):
            for name in scope.keys() & function.__code__.co_names:
                value = scope[name]
                if not (callable(value) or isinstance(value, ModuleType) or _can_be_pickled(value)):
                    self._homes[id(value)] = f"{home}:{name}"

    def persistent_id(self, obj: Any) -> str | bytes | None:
        """Returns a part's name, or the contents of CUDA memory that holds a module's state."""
        if id(obj) in self._names:
            return self._names[id(obj)]
        if self.reducers and type(obj).__module__ == "torch.storage":
            return self.reducers.movable_storage(obj)
        return None


def _cached(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _can_be_pickled(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        reraise_interruption(error)
        return False
    return True


def _can_be_imported(name: str, module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if file is None and not hasattr(module, "__path__"):
        return name in sys.builtin_module_names or getattr(module, "__spec__", None) is not None
    found = filter(None, (finder.find_spec(name, None) for finder in sys.meta_path))
    if (spec := next(found, None)) is None:
        return not str(file).endswith(".py") and file is not None  # compiled code can't go along
    return (
        not (file and spec.has_location) or Path(str(spec.origin)).resolve() == Path(file).resolve()
    )


def _modules_being_imported() -> set[str]:
    """The modules whose top-level code is running on this thread."""
    frames = [
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"
    ]
    names = {str(frame.f_globals.get("__name__")) for frame in frames}
    return {name for name in names if name in sys.modules and name != "__main__"}


def pack(model: Any, options: Options) -> PickledModel:
    """Pickles a model with its options and settings. Raises `TypeError` if it can't be sent."""
    if (importing := _modules_being_imported()) and _loading:
        raise RuntimeError(_IMPORTS_ITSELF)
    _starters.update(importing)
    file = io.BytesIO()
    with _Pickler(file, model) as pickler:
        try:
            reducers = pickler.reducers
            pickler.dump((model, options))
            # A module that is imported there builds a model of its own, which this replaces.
            homes = program.own_globals(reducers.is_a_part) if reducers else {}
            pickler.dump((homes, list(reducers.twins) if reducers else []))
        except Exception as error:
            reraise_interruption(error)
            what = "factory" if options.factory else "model"
            fix = "Pass factory=, a function that builds it there from what can be pickled."
            message = f"the {what} can't be sent to another process: {error}. {fix}"
            raise TypeError(message) from error
    settings = {}
    if "torch" in sys.modules:
        from prefetch._torch.model.reducers import read_settings

        settings = read_settings()
    paths = [str(Path(path).absolute()) for path in sys.path]
    return PickledModel(
        file.getvalue(),
        options.devices,
        bool(reducers and reducers.tied_to_a_gpu),
        pickle.dumps(settings),
        paths,
        pickle.dumps(program.settings()),
    )


def pack_code(code: Any, learner: Any, names: Mapping[int, str]) -> bytes:
    """Pickles an update's classes and functions, which refer to the model's parts by `names`."""
    file = io.BytesIO()
    with _Pickler(file, learner, names) as pickler:
        try:
            pickler.dump(code)
        except Exception as error:
            reraise_interruption(error)
            raise ValueError(
                f"the module, or what `forward` or `methods` refer to, can't be sent to another "
                f"process: {error}. Pass its state_dict() to load the weights alone."
            ) from error
    return file.getvalue()


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Put this around all that an engine's process does to get its model."""
    global _loading
    _loading = True
    try:
        yield
    finally:
        _loading = False


def unpack(pickled: PickledModel) -> tuple[Any, Options]:
    """Loads what `pack` has made, and gives this process the sender's paths and settings."""
    import torch

    from prefetch._torch.model.reducers import apply_settings
    from prefetch._torch.tensors import usable_device

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: bytes) -> Any:
            name = pickled.devices[0]  # any other kind may need imports that are still to come
            device = usable_device(name) if name.startswith(("auto", "cuda")) else "cpu"
            return torch.load(io.BytesIO(saved), device, weights_only=False)

    sys.path += [path for path in pickled.paths if path not in sys.path]
    apply_settings(pickle.loads(pickled.settings))
    try:
        unpickler = Unpickler(io.BytesIO(pickled.data))
        model, options = unpickler.load()
        homes, twins = unpickler.load()
    except Exception as error:
        error.add_note("If the model can't be unpickled here, pass factory= to build it here.")
        raise
    program.follow(pickle.loads(pickled.globals))
    program.assign(homes)
    return model, msgspec.structs.replace(
        options, devices=pickled.devices, twins=tuple(twins), code_digest=pickled.code_digest
    )
