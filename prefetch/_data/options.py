"""An engine's arguments, checked."""

import numbers
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import msgspec

from prefetch._data import checks
from prefetch._data.layout import FLOATS
from prefetch._data.weights import module_of

_MOST_HINTS = 65_536  # rows, under a size: a small one's bookkeeping outweighs its bytes


class Options(msgspec.Struct, frozen=True, kw_only=True):
    copy: bool
    forward: Callable[[Any, Any], Any] | None
    devices: tuple[str, ...]
    max_batch: int
    max_pending: int
    pending_bytes: int  # in its place, unless 0
    cache: int
    isolate: bool
    seed: int | None
    dtype: str | None
    autocast: str | None
    compile: dict[str, Any] | None
    cuda_graphs: bool
    pad: float | int | dict[str, float | int] | None
    unpad: bool | tuple[str, ...]
    threads: int | None
    factory: Callable[[], Any] | None
    ragged: bool
    methods: dict[str, str | Callable[..., Any]]  # a path in the model, or a function
    pads_left: bool
    key: bytes  # seals the pickles in the owner's updates
    check: bool
    # In another process: the views and traced twins that pickling has parted from the weights, and
    # the digest of the code that an update would send if nothing has changed.
    twins: tuple[Any, ...] = ()
    code_digest: bytes = b""
    processes: int = 1  # that each have a replica

    @classmethod
    def checked(cls, model: Any, **given: Any) -> Self:
        checks.hook("factory", factory := given["factory"])
        if factory is None:
            check_model("model", model)
        elif model is not None:
            raise TypeError("give a model or a factory, not both")
        elif module_of(factory) is factory:
            raise TypeError("factory must be a function that returns the model, got a module")
        checks.hook("forward", given["forward"])
        seed, threads, dtype = given["seed"], given["threads"], given["dtype"]
        options = cls(
            copy=checks.flag("copy", given["copy"]),
            forward=given["forward"],
            devices=_devices(given["device"]),
            max_batch=checks.count("max_batch", given["max_batch"]),
            **_pending(given["max_pending"]),
            cache=checks.size("cache", 0 if given["cache"] is None else given["cache"]),
            isolate=checks.flag("isolate", given["isolate"]),
            seed=None if seed is None else checks.count("seed", seed, least=0),
            dtype="auto" if dtype == "auto" else _float_name("dtype", dtype, FLOATS),
            autocast=_float_name("autocast", given["autocast"], FLOATS[:2]),
            compile=_compile(given["compile"]),
            cuda_graphs=checks.flag("cuda_graphs", given["cuda_graphs"]),
            pad=_pad(given["pad"]),
            unpad=_unpad(given["unpad"]),
            threads=None if threads is None else checks.count("threads", threads),
            factory=factory,
            ragged=checks.flag("ragged", given["ragged"]),
            methods=_methods(given["methods"]),
            pads_left=_pads_left(given["pad_side"]),
            key=os.urandom(32),
            check=checks.flag("check", given["check"]),
        )
        if options.isolate and not options.copy:
            raise ValueError("copy=False can't go with isolate=True, which sends a copy")
        if options.seed is not None and not options.isolate:
            raise ValueError("seed needs isolate=True, since a process has one random generator")
        if options.unpad and options.pad is None:
            raise ValueError("unpad needs pad")
        if options.unpad and options.ragged:
            raise ValueError("unpad can't go with ragged=True; cut each element in the model")
        return options

    @property
    def floats_on_the_way(self) -> str | None:
        """What callers cast to. NumPy has no bfloat16, and "auto" is the engine's to decide."""
        return {"auto": None, "bfloat16": "float32"}.get(self.dtype or "auto", self.dtype)

    def fixes_shapes(self, device: str) -> bool:
        """Whether passes on a device of this type run code that was made for their very shapes."""
        return self.compile is not None or (self.cuda_graphs and device == "cuda")

    def functions(self) -> dict[str, Any]:
        """By the method's name. The model's own call has none."""
        return {"": self.forward} | self.methods

    def summary(self, model: Any) -> str:
        model = self.factory or model
        parts = [
            getattr(model, "__qualname__", type(model).__name__),
            f"max_batch={self.max_batch}",
        ]
        if self.devices != ("auto",):
            parts.append(f"on {'+'.join(self.devices)}")
        if self.cache:
            parts.append(f"cache={self.cache:_}")
        return ", ".join(parts)


def check_model(name: str, model: Any) -> Any:
    if not callable(model):
        raise TypeError(f"{name} must be a module or a callable, got {type(model).__name__}")
    if isinstance(model, type):
        raise TypeError(f"{name} must be an instance, got the class {model.__name__}")
    return model


def on_gpu(devices: tuple[str, ...], index: int) -> tuple[str, ...]:
    """Those that leave the choice of a GPU open get this one."""
    return tuple(f"cuda:{index}" if name in ("auto", "cuda") else name for name in devices)


def on_current_gpu(options: Options) -> Options:
    """The current device is the calling thread's: the inference thread has one of its own."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return options
    return msgspec.structs.replace(options, devices=on_gpu(options.devices, cuda.current_device()))


def _pending(value: Any) -> dict[str, Any]:
    if not isinstance(value, str):
        return {"max_pending": checks.count("max_pending", value), "pending_bytes": 0}
    if not any(map(str.isalpha, value)) or not (size := checks.size("max_pending", value)):
        raise ValueError(
            f'max_pending must be an int of rows, or a size such as "1GiB"; got {value!r}'
        )
    return {"max_pending": _MOST_HINTS, "pending_bytes": size}


def _devices(device: Any) -> tuple[str, ...]:
    devices = device if isinstance(device, (list, tuple)) else [device]
    if not devices:
        raise ValueError("device must name at least one device, got an empty list")
    return tuple(f"cuda:{each}" if type(each) is int else str(each) for each in devices)


def _float_name(name: str, dtype: Any, allowed: tuple[str, ...]) -> str | None:
    if dtype is None:
        return None
    spelled = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if spelled not in allowed:
        choices = ", ".join(f"torch.{each}" for each in allowed)
        raise ValueError(f"{name} must be None or one of {choices}; got {dtype!r}")
    return spelled


def _compile(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if value not in (True, False, None):
        raise TypeError(f"compile must be a bool or a dict of torch.compile's, got {value!r}")
    return {} if value else None


def _methods(value: Any) -> dict[str, str | Callable[..., Any]]:
    forms = "methods must be names of the model's methods, or map names to f(model, ...)"
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Collection) or not all(isinstance(x, str) and x for x in names):
        raise TypeError(f"{forms}; got {value!r}")
    if not isinstance(value, Mapping):
        return {name: name for name in names}
    if not all(map(callable, value.values())):
        raise TypeError(f"{forms}; got {value!r}")
    return dict(value)


def _pads_left(side: Any) -> bool:
    if side not in ("left", "right"):
        raise ValueError(f'pad_side must be "left" or "right", got {side!r}')
    return bool(side == "left")


def _pad(value: Any) -> float | int | dict[str, float | int] | None:
    def fill(number: Any) -> float | int:
        if not isinstance(number, numbers.Real):
            raise TypeError(f"pad must be a number, or a dict of them by leaf; got {value!r}")
        return int(number) if isinstance(number, numbers.Integral) else float(number)

    if isinstance(value, Mapping) and value:
        return {str(name): fill(number) for name, number in value.items()}
    return None if value is None else fill(value)


def _unpad(value: Any) -> bool | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return (value,)
    if not isinstance(value, (list, tuple, set, frozenset)):
        raise TypeError(f"unpad must be a bool or the names of output leaves, got {value!r}")
    return tuple(dict.fromkeys(map(str, value)))
