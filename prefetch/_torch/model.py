"""One replica of the user's model: its private copy, its weights and its forward pass."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prefetch._data import leaves, weights
from prefetch._data.errors import BrokenError
from prefetch._data.layout import FLOATS, STORAGE, Array
from prefetch._data.options import Options
from prefetch._data.tree import Unusable
from prefetch._data.weights import Weight
from prefetch._system.pool import LARGE, Pool
from prefetch._torch import tensors


class Model:
    def __init__(self, model: Any, options: Options, device: torch.device, adopt: bool) -> None:
        if not adopt and weights.module_of(model) is not None:
            model = _private_copy(model)
        self._module = weights.module_of(model)
        if self._module is not None:
            self._module.eval().to(device)
        forward = options.forward
        self.call: Callable[[Any], Any] = model
        if forward is not None:
            self.call = lambda batch: forward(model, batch)
        self.floats = self._first_float() if options.dtype == "auto" else options.dtype

    def _first_float(self) -> str:
        parameters = () if self._module is None else self._module.parameters()
        names = (tensors.NAMES.get(parameter.dtype) for parameter in parameters)
        return next((name for name in names if name in FLOATS), "float32")

    @property
    def shapes(self) -> weights.Shapes | None:
        if self._module is None:
            return None
        state = self._module.state_dict().items()
        lazy = nn.parameter.is_lazy
        return {
            weights.plain_name(name): tuple(value.shape)
            for name, value in state
            if torch.is_tensor(value) and not lazy(value)
        }

    def load(self, copies: dict[str, Any], strict: bool) -> None:
        """Copies in place, so that graphs and compiled code see the new values."""
        given = {name: _as_tensor(value) for name, value in copies.items()}
        weights.check_fit(self.shapes, {name: tuple(x.shape) for name, x in given.items()}, strict)
        module: Any = self._module
        own = module.state_dict()
        names = {weights.plain_name(name): name for name in own if torch.is_tensor(own[name])}
        state = copy.copy(own)  # keeps the metadata that some modules' loaders read
        state.update({names[name]: value for name, value in given.items() if name in names})
        for name in names.keys() - given.keys():
            del state[names[name]]  # or a tied weight's old value could follow its new one
        try:
            module.load_state_dict(state, strict=False)
        except Exception as error:
            raise BrokenError(
                f"an update failed halfway, so the weights are mixed: {error}"
            ) from error


def _as_tensor(weight: torch.Tensor | Weight) -> torch.Tensor:
    if not isinstance(weight, Weight):
        return weight
    array: Array = np.ndarray(weight.shape, STORAGE[weight.dtype], weight.data)
    return tensors.wrap(np.require(array, requirements=["ALIGNED", "WRITEABLE"]), weight.dtype)


class _DetachingCopies(TorchFunctionMode):
    """`deepcopy` refuses the non-leaf tensors that a policy keeps from its last training step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _private_copy(model: Any) -> Any:
    try:
        with _DetachingCopies():
            private = copy.deepcopy(model)
    except (TypeError, copy.Error) as error:
        raise TypeError(f"the model can't be copied ({error}); copy=False adopts it") from error
    if (module := weights.module_of(private)) is not None:
        module.zero_grad(set_to_none=True)
    return private


# ---- On the caller's thread, whose current CUDA stream may still be writing the weights


def await_callers_writes(model: Any) -> None:
    if not torch.cuda.is_initialized():
        return
    if (module := weights.module_of(model)) is None:
        tensors.settle([torch.device("cuda")])
    else:
        state: Iterator[torch.Tensor] = itertools.chain(module.parameters(), module.buffers())
        tensors.settle(tensor.device for tensor in state)


def snapshot(given: dict[str, Any], pool: Pool) -> dict[str, Any]:
    """Finished private copies, on the devices where the weights are."""
    copies = {name: _copy_of(name, value, pool) for name, value in given.items()}
    tensors.settle(each.device for each in copies.values() if isinstance(each, torch.Tensor))
    return copies


def _copy_of(name: str, value: Any, pool: Pool) -> torch.Tensor | Weight:
    if not leaves.is_tensor(value):
        return weights.copied(name, value, pool)
    try:
        tensors.check(value)
    except Unusable as problem:
        raise ValueError(problem.describe(repr(name))) from None
    plain = type(value) in (torch.Tensor, nn.Parameter) and value.dtype in tensors.NAMES
    if plain and value.is_cpu and value.nbytes >= LARGE:
        return weights.copied(name, value, pool)
    return torch.clone(value.detach())
