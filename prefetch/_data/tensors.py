"""Converts tensors to the arrays and plain data in which they travel, and back.

This is the only file in `_data` that imports torch. The others reach it through `leaves.tensors()`,
once they have met a tensor, so that a client with NumPy samples never imports torch.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from prefetch._data.layout import STORAGE, Array
from prefetch._data.tree import UnsupportedValue
from prefetch._system import compat
from prefetch._system.signals import reraise_interruption

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in STORAGE}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


def check(tensor: torch.Tensor) -> None:
    """Raises `UnsupportedValue` unless the tensor is dense and has values."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedValue("is a sparse, nested or quantized tensor; expected a dense one")
    if tensor.is_meta:
        raise UnsupportedValue("is a meta tensor, which has no values")


def is_dense(value: Any) -> bool:
    """Whether it is a tensor with plain values."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    special = value.is_nested or value.is_quantized or value.is_meta
    return value.layout is torch.strided and not special


def in_known_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """Returns it in a dtype that rows can hold. Rare floats, such as float8, are widened."""
    if tensor.dtype in NAMES:
        return tensor
    if tensor.is_floating_point():
        return tensor.float()
    raise UnsupportedValue(f"is a tensor of {tensor.dtype}, which is not supported")


def read(tensor: torch.Tensor) -> tuple[str, Array]:
    """Returns its dtype's name, and its values on the host. A bfloat16 comes as its bits."""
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
        wait_for_devices([tensor.device])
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


def cast(values: list[torch.Tensor], names: Sequence[str]) -> list[torch.Tensor]:
    """Casts each tensor to the dtype of that name. An empty name leaves its tensor as it is."""
    if not names:
        return values
    return [x.to(DTYPES[name]) if name else x for x, name in zip(values, names, strict=False)]


def taken_apart(value: Any) -> list[Any] | None:
    """Splits a dtype or a tensor into plain data and smaller tensors, or returns `None`."""
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if is_dense(value):
        return ["dense", *read(value), value.is_cpu]
    if value.is_sparse:
        value = value.coalesce()
        return ["sparse", value.indices(), value.values(), list(value.shape)]
    if not value.is_quantized or value.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        return None
    if value.qscheme() is torch.per_tensor_affine:
        return ["per tensor", value.int_repr(), value.q_scale(), value.q_zero_point()]
    scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
    return ["per channel", value.int_repr(), scales, zeros, value.q_per_channel_axis()]


def put_together(parts: list[Any], device: torch.device) -> Any:
    """Undoes `taken_apart`. The parts may come from a client, so they are checked."""
    match parts:
        case ["dtype", name] if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case ["dense", name, array, on_cpu]:
            return wrap(array, name).to("cpu" if on_cpu else device)
        case ["sparse", indices, values, shape]:
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case ["per tensor", *rest]:
            return compat.quantized_tensor(*rest, per_channel=False)
        case ["per channel", ints, scales, zeros, axis] if (
            scales.shape == zeros.shape == (ints.shape[axis],)
        ):
            return compat.quantized_tensor(ints, scales, zeros, axis, per_channel=True)
    raise ValueError("it is no tensor or dtype")


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether they have the same dtype, shape and values. NaN counts as equal to NaN."""
    if one.dtype != other.dtype or one.shape != other.shape:
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def wait_for_stream(stream: torch.cuda.Stream) -> None:
    """Sleeps until the stream has done its work. `stream.synchronize()` would spin instead."""
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    event.synchronize()


def wait_for_devices(devices: Iterable[torch.device]) -> None:
    """Waits for this thread's current stream on each of the devices that are CUDA's."""
    for device in set(devices):
        if device.type == "cuda":
            wait_for_stream(torch.cuda.current_stream(device))
