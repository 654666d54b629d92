"""One replica of the user's model: where it comes from, and its forward pass."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from prefetch._data import weights
from prefetch._data.layout import FLOATS
from prefetch._data.options import Options, check_model
from prefetch._torch import modes, tensors
from prefetch._torch.copying import Copy

_SHARED = (
    "the engine's copy of the model still reaches the original through {}, so it runs the live "
    "weights and can't be updated. Reach the module through `self` there, or pass factory= or "
    "copy=False."
)
_PARTED = (
    "in another process, {} no longer reaches the model's weights, so the model can't be updated. "
    "Reach the module through `self` there, or pass factory=."
)


class Model:
    def __init__(self, model: Any, options: Options, device: torch.device, adopt: bool) -> None:
        self.warnings: list[str] = []
        self._copy: Copy | None = None
        self._parted = options.leaks
        entries = options.functions()
        if options.factory:
            with torch.enable_grad():
                model = check_model("what factory() returns", options.factory())
        elif not adopt and weights.module_of(model) is not None:
            self._copy = Copy(model, entries)
            model, entries = self._copy.model, self._copy.functions
        self.warnings += [f"prefetch: {self._leak}"] if self._leak else []
        self.module: nn.Module | None = weights.module_of(model)
        if self.module is not None:
            modes.set_mode(self.module, False)
            self.module.to(device)
        # By the method's name; the model's own call has none.
        self.calls = {name: _call_of(model, entry) for name, entry in entries.items()}
        self.floats = self._first_float() if options.dtype == "auto" else options.dtype
        # The ids of the weights, where another engine may have adopted them too.
        self.adopted = frozenset(() if self._copy else map(id, _state_of(self.module)))
        methods = {name: entries[name] for name in options.methods}
        options = replace(options, factory=None, forward=entries[""], methods=methods)
        self._recipe = model, options, device

    def copied(self) -> "Model":
        """With the weights as they are now."""
        made = Model(*self._recipe, adopt=False)
        made.updatable()
        return made

    @property
    def _leak(self) -> str | None:
        if self._parted:
            return _PARTED.format(", ".join(self._parted))
        leaks = self._copy and ", ".join(dict.fromkeys(self._copy.leaks))
        return _SHARED.format(leaks) if leaks else None

    def _first_float(self) -> str:
        parameters = () if self.module is None else self.module.parameters()
        names = (tensors.NAMES.get(parameter.dtype) for parameter in parameters)
        return next((name for name in names if name in FLOATS), "float32")

    def updatable(self) -> nn.Module:
        if self.module is None:
            raise TypeError("update needs an engine on an nn.Module, or on a method of one")
        if self._leak:
            raise RuntimeError(self._leak)
        return self.module


def _call_of(model: Any, entry: Any) -> Callable[..., Any]:
    if entry is None:
        return model  # type: ignore[no-any-return]
    if not isinstance(entry, str):
        return functools.partial(entry, model)
    owner = model if (module := weights.module_of(model)) is None else module
    with contextlib.suppress(AttributeError):
        if callable(method := operator.attrgetter(entry)(owner)):
            return method  # type: ignore[no-any-return]
    raise ValueError(f"methods= names {entry!r}, but {type(owner).__name__} has no such method")


def _state_of(module: nn.Module | None) -> Iterator[torch.Tensor]:
    return iter(()) if module is None else itertools.chain(module.parameters(), module.buffers())


def await_callers_writes(model: Any) -> None:
    """On the caller's thread, whose current CUDA stream may still be writing the weights."""
    if torch.cuda.is_initialized():
        module = weights.module_of(model)
        devices = (tensor.device for tensor in _state_of(module))
        tensors.settle([torch.device("cuda")] if module is None else devices)
