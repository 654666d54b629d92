"""What replicas need to know of devices and their memory.

The conversions between tensors and arrays are in `_data/tensors.py`, since clients use them too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from prefetch._data.layout import Layout
from prefetch._torch.states import States

_OUT_OF_MEMORY_TEXTS = (
    "out of memory",
    "can't allocate memory",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",
    "unable to find an engine",  # no cuDNN plan found room for its workspace
    "CUBLAS_STATUS_NOT_INITIALIZED",  # there was no room for a handle
)


# One pass as a pipeline sees it: from the inputs' layout, their leaves, the batch's size and its
# sessions' states to the output's layout and leaves. Leaves are tensors, but text enters as a list
# and leaves as an array.
RunPass = Callable[[Layout, list[Any], int, States | None], tuple[Layout, list[Any]]]


def usable_device(name: str) -> torch.device:
    """Returns the device of that name, with an index if it is a CUDA device.

    Raises `ValueError` if it can't be used here.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"torch sees {torch.cuda.device_count()} CUDA devices")
        if device.type != "cuda":
            torch.zeros(1, device=device).cpu()
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device {name!r} can't be used: {reason}") from None
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def memory_of(value: Any) -> int:
    """The address of a plain tensor's storage, which all its views share. Anything else has 0."""
    if type(value) not in (torch.Tensor, nn.Parameter) or value.layout is not torch.strided:
        return 0
    return int(value.untyped_storage().data_ptr())


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(
        sign in str(error) for sign in _OUT_OF_MEMORY_TEXTS
    )
