"""One replica of the user's model: where it comes from, and its forward pass."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from prefetch._data import weights
from prefetch._data.layout import FLOATS
from prefetch._data.options import Options, check_model
from prefetch._torch import loading, tensors
from prefetch._torch.copying import Copy

_SHARED = (
    "the engine's copy of the model still reaches the original through {}, so it runs the live "
    "weights and can't be updated. Reach the module through `self` there, or pass factory= or "
    "copy=False."
)


class Model:
    def __init__(self, model: Any, options: Options, device: torch.device, adopt: bool) -> None:
        forward = options.forward
        self.warnings: list[str] = []
        self._copy: Copy | None = None
        if options.factory:
            with torch.enable_grad():
                model = check_model("what factory() returns", options.factory())
        elif not adopt and weights.module_of(model) is not None:
            self._copy = Copy(model, forward)
            model, forward = self._copy.model, self._copy.forward
            self.warnings += [f"prefetch: {self._leak}"] if self._leak else []
        self.module: nn.Module | None = weights.module_of(model)
        if self.module is not None:
            loading.set_mode(self.module, False)
            self.module.to(device)
        self.call: Callable[[Any], Any] = model
        if forward is not None:
            self.call = lambda batch: forward(model, batch)
        self.floats = self._first_float() if options.dtype == "auto" else options.dtype
        # The ids of the weights, where another engine may have adopted them too.
        self.adopted = frozenset(() if self._copy else map(id, _state_of(self.module)))

    @property
    def _leak(self) -> str | None:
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


def _state_of(module: nn.Module | None) -> Iterator[torch.Tensor]:
    return iter(()) if module is None else itertools.chain(module.parameters(), module.buffers())


def await_callers_writes(model: Any) -> None:
    """On the caller's thread, whose current CUDA stream may still be writing the weights."""
    if torch.cuda.is_initialized():
        module = weights.module_of(model)
        devices = (tensor.device for tensor in _state_of(module))
        tensors.settle([torch.device("cuda")] if module is None else devices)
