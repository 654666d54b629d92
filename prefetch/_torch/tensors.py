"""Tensors as they enter and leave the library, on the caller's thread. Imported on first need."""

from collections.abc import Iterable

import torch

from prefetch._data.layout import STORAGE, Array
from prefetch._data.tree import Unusable
from prefetch._system.signals import reraise_interruption

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in STORAGE}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def check(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unusable("is a sparse, nested or quantized tensor; expected a dense one")
    if tensor.is_meta:
        raise Unusable("is a meta tensor, which has no values")


def in_known_dtype(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in NAMES:
        return tensor
    if tensor.is_floating_point():
        return tensor.float()
    raise Unusable(f"is a tensor of {tensor.dtype}, which is not supported")


def read(tensor: torch.Tensor) -> tuple[str, Array]:
    try:
        return NAMES[tensor.dtype], tensor.numpy()
    except (KeyError, RuntimeError, TypeError) as error:  # not a CPU tensor that NumPy can share
        reraise_interruption(error)
        check(tensor)
    tensor = in_known_dtype(tensor)
    name = NAMES[tensor.dtype]
    if tensor.is_cuda:
        # The copy would wait for the caller's stream too, but by spinning. It does not go to pinned
        # memory, since freeing that after a fatal CUDA error aborts the process.
        settle([tensor.device])
        tensor = tensor.detach().cpu()
    if name == "bfloat16":
        tensor = tensor.detach().view(torch.int16)
    return name, tensor.numpy(force=True)


def wrap(array: Array, name: str | None = None) -> torch.Tensor:
    """A tensor on `array`'s memory that a training step can use, whatever mode the caller is in."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return wrap(array, name)
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if name == "bfloat16" else tensor


def settle(devices: Iterable[torch.device]) -> None:
    """Sleep until this thread's current stream on each CUDA device has done what it was given."""
    for device in set(devices):
        if device.type == "cuda":
            event = torch.cuda.Event(blocking=True)
            event.record(torch.cuda.current_stream(device))
            event.synchronize()
