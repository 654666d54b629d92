"""An engine's options: what each accepts, and the plain value that it becomes."""

import numbers
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Self, get_type_hints

import msgspec

from prefetch._data import validate
from prefetch._data.layout import FLOATS
from prefetch._data.weights import module_of

# Where `max_pending` is a size, this limits the rows as well, since a small row's bookkeeping takes
# more memory than its bytes do.
_MOST_PENDING_ROWS = 65_536


def check_model(name: str, model: Any) -> Any:
    """Returns the model, or raises `TypeError` if it is none."""
    if not callable(model):
        raise TypeError(f"{name} must be a module or a callable, got {type(model).__name__}")
    if isinstance(model, type):
        raise TypeError(f"{name} must be an instance, got the class {model.__name__}")
    return model


# ---- Validators of single options, in the manner of `validate`


def _seed(name: str, value: Any) -> int | None:
    return None if value is None else validate.count(name, value, least=0)


def _threads(name: str, value: Any) -> int | None:
    return None if value is None else validate.count(name, value)


def _cache(name: str, value: Any) -> int:
    return 0 if value is None else validate.size(name, value)


def _dtype(name: str, value: Any) -> str | None:
    return "auto" if value == "auto" else _float_name(name, value, FLOATS)


def _float_name(
    name: str, dtype: Any, allowed: tuple[str, ...] = ("float16", "bfloat16")
) -> str | None:
    if dtype is None:
        return None
    spelled = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if spelled not in allowed:
        choices = ", ".join(f"torch.{each}" for each in allowed)
        raise ValueError(f"{name} must be None or one of {choices}; got {dtype!r}")
    return spelled


def _compile(name: str, value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if value not in (True, False, None):
        raise TypeError(f"{name} must be a bool or a dict of torch.compile's, got {value!r}")
    return {} if value else None


def _methods(name: str, value: Any) -> dict[str, str | Callable[..., Any]]:
    expected = f"{name} must be names of the model's methods, or map names to f(model, ...)"
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Collection) or not all(isinstance(x, str) and x for x in names):
        raise TypeError(f"{expected}; got {value!r}")
    if not isinstance(value, Mapping):
        return {each: each for each in names}
    if not all(map(callable, value.values())):
        raise TypeError(f"{expected}; got {value!r}")
    return dict(value)


def _pad(name: str, value: Any) -> float | int | dict[str, float | int] | None:
    def fill(number: Any) -> float | int:
        if not isinstance(number, numbers.Real):
            raise TypeError(f"{name} must be a number, or a dict of them by leaf; got {value!r}")
        return int(number) if isinstance(number, numbers.Integral) else float(number)

    if isinstance(value, Mapping) and value:
        return {str(leaf): fill(number) for leaf, number in value.items()}
    return None if value is None else fill(value)


def _unpad(name: str, value: Any) -> bool | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return (value,)
    if not isinstance(value, (list, tuple, set, frozenset)):
        raise TypeError(f"{name} must be a bool or the names of output leaves, got {value!r}")
    return tuple(dict.fromkeys(map(str, value)))


def _devices(device: Any) -> tuple[str, ...]:
    devices = device if isinstance(device, (list, tuple)) else [device]
    if not devices:
        raise ValueError("device must name at least one device, got an empty list")
    return tuple(f"cuda:{each}" if type(each) is int else str(each) for each in devices)


def _rows_and_bytes(max_pending: Any) -> tuple[int, int]:
    if not isinstance(max_pending, str):
        return validate.count("max_pending", max_pending), 0
    has_unit = any(map(str.isalpha, max_pending))  # without one, it could mean rows or bytes
    if not has_unit or not (size := validate.size("max_pending", max_pending)):
        raise ValueError(
            f'max_pending must be an int of rows, or a size such as "1GiB"; got {max_pending!r}'
        )
    return _MOST_PENDING_ROWS, size


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments of `prefetch.Engine`, which documents them and has their defaults."""

    # Each of these is the argument of the same name, after the validator in its annotation.
    factory: Annotated[Callable[[], Any] | None, validate.hook]
    forward: Annotated[Callable[[Any, Any], Any] | None, validate.hook]
    copy: Annotated[bool, validate.flag]
    max_batch: Annotated[int, validate.count]
    cache: Annotated[int, _cache]
    isolate: Annotated[bool, validate.flag]
    seed: Annotated[int | None, _seed]
    dtype: Annotated[str | None, _dtype]
    autocast: Annotated[str | None, _float_name]
    compile: Annotated[dict[str, Any] | None, _compile]
    cuda_graphs: Annotated[bool, validate.flag]
    pad: Annotated[float | int | dict[str, float | int] | None, _pad]
    unpad: Annotated[bool | tuple[str, ...], _unpad]
    threads: Annotated[int | None, _threads]
    ragged: Annotated[bool, validate.flag]
    methods: Annotated[dict[str, str | Callable[..., Any]], _methods]  # a path, or a function
    check: Annotated[bool, validate.flag]

    # These come from `device`, `max_pending` and `pad_side`.
    devices: tuple[str, ...]
    max_pending: int  # rows
    pending_bytes: int  # unless it is 0, this bounds calls, and `max_pending` bounds only hints
    pads_left: bool

    # The library sets the rest.
    key: bytes  # seals the pickles in the owner's updates
    processes: int = 1  # how many processes have a replica
    # Only in a process that got the model as a pickle: the views and traced twins that pickling has
    # parted from the weights, and the digest of the code that an unchanged learner would send.
    twins: tuple[Any, ...] = ()
    code_digest: bytes = b""

    @classmethod
    def checked(cls, model: Any, **given: Any) -> Self:
        """Validates an engine's arguments, all of which must be given. It ignores other names.

        Raises:
            TypeError, ValueError: An argument is bad, or two of them don't go together.
        """
        if (factory := given["factory"]) is None:
            check_model("model", model)
        elif model is not None:
            raise TypeError("give a model or a factory, not both")
        elif module_of(factory) is factory:
            raise TypeError("factory must be a function that returns the model, got a module")
        if (side := given["pad_side"]) not in ("left", "right"):
            raise ValueError(f'pad_side must be "left" or "right", got {side!r}')
        max_pending, pending_bytes = _rows_and_bytes(given["max_pending"])
        options = cls(
            **{name: validator(name, given[name]) for name, validator in _VALIDATORS.items()},
            devices=_devices(given["device"]),
            max_pending=max_pending,
            pending_bytes=pending_bytes,
            pads_left=bool(side == "left"),
            key=os.urandom(32),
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
        """The dtype to which callers cast floating leaves, if any.

        NumPy has no bfloat16, so the engine makes that cast. With "auto" it makes all of them.
        """
        return {"auto": None, "bfloat16": "float32"}.get(self.dtype or "auto", self.dtype)

    def fixes_shapes(self, device: str) -> bool:
        """Whether passes on a device of this type run code that was made for their very shapes."""
        return self.compile is not None or (self.cuda_graphs and device == "cuda")

    def functions(self) -> dict[str, Any]:
        """The model's entry points by name. Its own call has the empty name."""
        return {"": self.forward} | self.methods

    def summary(self, model: Any) -> str:
        """The model and the main options, for an engine's `repr`."""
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


_VALIDATORS = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}


def on_gpu(devices: tuple[str, ...], index: int) -> tuple[str, ...]:
    """Puts this GPU in the place of each device that leaves the choice open."""
    return tuple(f"cuda:{index}" if name in ("auto", "cuda") else name for name in devices)


def on_current_gpu(options: Options) -> Options:
    """Settles on the caller's current GPU now, since torch keeps a current one for each thread."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return options
    return msgspec.structs.replace(options, devices=on_gpu(options.devices, cuda.current_device()))
