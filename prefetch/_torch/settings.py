"""Torch's process-wide settings, for a model that runs in another process."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]

_UNKNOWN = object()
_FUNCTIONS = {
    "get_default_dtype": "set_default_dtype",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    "backends.cuda.fp16_bf16_reduction_math_sdp_allowed": (
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp"
    ),
} | {
    f"backends.cuda.{kind}_sdp_enabled": f"backends.cuda.enable_{kind}_sdp"
    for kind in ("flash", "mem_efficient", "math", "cudnn")
}
# A general setting comes before the particular ones, which it changes.
_ATTRIBUTES = [
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"backends.cuda.matmul.allow_{x}_reduced_precision_reduction" for x in ("fp16", "bf16")),
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cudnn.benchmark_limit",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.quantized.engine",
    "backends.fp32_precision",
    *(f"backends.{x}.fp32_precision" for x in ("cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"backends.mkldnn{x}.fp32_precision" for x in ("", ".matmul", ".conv", ".rnn")),
    "utils.deterministic.fill_uninitialized_memory",
    "distributions.Distribution._validate_args",
]


def read() -> dict[str, Any]:
    values = {name: _present(get) for name, (get, _) in _settings().items()}
    return {name: value for name, value in values.items() if value is not _UNKNOWN}


def apply(values: dict[str, Any]) -> None:
    """Only what differs, since some settings are slow or warn."""
    for name, (get, put) in _settings().items():
        if name in values and _present(get) not in (values[name], _UNKNOWN):
            put(values[name])


def _present(get: Callable[[], Any]) -> Any:
    # This torch may lack it, or refuse the older question once the newer setting is in use.
    with contextlib.suppress(AttributeError, RuntimeError):
        return get()
    return _UNKNOWN


def _at(path: str) -> Any:
    return operator.attrgetter(path)(torch)


def _call(path: str, *arguments: Any) -> Any:
    return _at(path)(*arguments)


def _assign(path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(_at(owner), name, value)


def _settings() -> dict[str, _Setting]:
    partial = functools.partial
    return {
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        **{get: (partial(_call, get), partial(_call, put)) for get, put in _FUNCTIONS.items()},
        **{path: (partial(_at, path), partial(_assign, path)) for path in _ATTRIBUTES},
    }
