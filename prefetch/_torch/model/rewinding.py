"""Undoes what warm-up passes have done to a model that changes itself."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from prefetch._data import tensors
from prefetch._torch.model.description import Description
from prefetch._torch.model.graft import Code, Graft
from prefetch._torch.model.replica import Model
from prefetch._torch.tensors import memory_of


class _Restoration(Graft):
    def _tensor(self, tensor: Any, form: str, old: Any) -> Any:
        """Puts back the very same tensor, which the owner of an adopted module may hold too."""
        return tensor


@contextlib.contextmanager
def rewinding(model: Model) -> Iterator[set[int]]:
    """Afterwards the module's buffers and attributes are as they were before.

    The set that it yields then has the address of each tensor on a GPU that had to be changed back.
    """
    written = set[int]()
    if (module := model.module) is None:
        yield written
        return
    before = Description(module, model.entry_names)
    buffers = [(owner, owner._buffers.copy()) for owner in module.modules() if _is_eager(owner)]
    held = filter(_can_be_written, [*before.tensors.values(), *module.buffers()])
    saved = [(x, x.clone() if torch.is_tensor(x) else copy.copy(x)) for x in held]
    try:
        yield written
    finally:
        now, code = Description(module, model.entry_names), Code(before.classes(), before.others)
        _Restoration(now, before.nodes, before.tensors, code, model.device, alike=True).apply()
        for owner, own in buffers:
            owner._buffers.update(own)
        with torch.inference_mode():  # which may write to any tensor
            for original, values in saved:
                if original.shape == values.shape:
                    is_on_a_gpu = torch.is_tensor(original) and original.is_cuda
                    if is_on_a_gpu and not tensors.are_equal(original.cpu(), values.cpu()):
                        written.add(memory_of(original))
                    original[...] = values


def _is_eager(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _can_be_written(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.flags.writeable)
    return tensors.is_dense(value) and 0 not in value.stride()
