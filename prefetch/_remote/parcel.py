"""A model and its options as bytes, for a process that the engine itself starts."""

import importlib
import io
import sys
from types import ModuleType
from typing import Any

import cloudpickle

from prefetch._values.options import Options


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """Cloudpickle refuses modules that have a class of their own, such as `torch.backends`."""
        special = isinstance(obj, ModuleType) and type(obj) is not ModuleType
        if special and sys.modules.get(name := obj.__name__) is obj:
            return importlib.import_module, (name,)
        return super().reducer_override(obj)


def pack(model: Any, options: Options) -> bytes:
    parcel = io.BytesIO()
    try:
        _Pickler(parcel).dump((model, options))
    except Exception as error:
        raise TypeError(f"the model can't be sent to another process: {error}") from error
    return parcel.getvalue()
