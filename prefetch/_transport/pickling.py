"""A model and its options as plain data, for a process that the engine itself starts.

Pickled as they are, CUDA tensors would open a context on the learner's GPU, whichever device the
replica is meant for. So a module's state is loaded where the replica runs. Other tensors, such as
a closure's, stay where their owner put them, as they do in an engine in this process.
"""

import importlib
import io
import itertools
import pickle
import sys
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import msgspec

from prefetch._data import weights
from prefetch._data.options import Options
from prefetch._system.signals import reraise_interruption


class PickledModel(NamedTuple):
    data: bytes
    devices: tuple[str, ...]  # the options' own, which decide how the rest is read
    tied_to_a_gpu: bool  # by tensors that stay where they are


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, model: Any) -> None:
        super().__init__(file)
        self.tied_to_a_gpu = False
        self._state = _cuda_memory_of(model)

    def reducer_override(self, obj: Any) -> Any:
        """Cloudpickle refuses modules that have a class of their own, such as `torch.backends`."""
        special = isinstance(obj, ModuleType) and type(obj) is not ModuleType
        if special and sys.modules.get(name := obj.__name__) is obj:
            return importlib.import_module, (name,)
        return super().reducer_override(obj)

    def persistent_id(self, obj: Any) -> bytes | None:
        """The contents of CUDA memory that holds a module's state."""
        if type(obj).__module__ != "torch.storage":
            return None
        memory = getattr(obj, "_untyped_storage", obj)
        if not getattr(memory, "is_cuda", False):
            return None
        if memory._cdata not in self._state:
            self.tied_to_a_gpu = True
            return None
        saved = io.BytesIO()
        sys.modules["torch"].save(obj, saved, _use_new_zipfile_serialization=False)
        return saved.getvalue()


def _cuda_memory_of(model: Any) -> set[int]:
    if (module := weights.module_of(model)) is None:
        return set()
    torch = sys.modules["torch"]
    return {
        tensor.untyped_storage()._cdata
        for tensor in itertools.chain(module.parameters(), module.buffers())
        if tensor.is_cuda and not tensor.is_sparse and not torch.nn.parameter.is_lazy(tensor)
    }


def pack(model: Any, options: Options) -> PickledModel:
    file = io.BytesIO()
    pickler = _Pickler(file, model)
    try:
        pickler.dump((model, options))
    except Exception as error:
        reraise_interruption(error)
        raise TypeError(f"the model can't be sent to another process: {error}") from error
    return PickledModel(file.getvalue(), options.devices, pickler.tied_to_a_gpu)


def unpack(pickled: PickledModel) -> tuple[Any, Options]:
    import torch

    from prefetch._torch.placement import usable_device

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: bytes) -> Any:
            name = pickled.devices[0]  # any other kind may need imports that are still to come
            device = usable_device(name) if name.startswith(("auto", "cuda")) else "cpu"
            return torch.load(io.BytesIO(saved), device, weights_only=False)

    model, options = Unpickler(io.BytesIO(pickled.data)).load()
    return model, msgspec.structs.replace(options, devices=pickled.devices)
