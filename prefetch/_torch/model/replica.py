"""One replica of the user's model: where it comes from, its entry points, and its mode."""

import contextlib
import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from prefetch._data import tensors, weights
from prefetch._data.layout import FLOATS
from prefetch._data.options import Options, check_model
from prefetch._system.process import after_fork
from prefetch._torch.model import reach
from prefetch._torch.model.copying import ModelCopy
from prefetch._torch.model.description import unwrapped
from prefetch._torch.model.references import is_a_method_by_name
from prefetch._torch.model.scratch import Scratch
from prefetch._torch.model.watch import Watch
from prefetch._torch.tensors import memory_of

_ADOPTED_TWICE = (
    "another engine has adopted this module's weights, and an update of one would change the "
    "other's in the middle of a pass. Give one engine several `methods`, or leave copy=True."
)

_adopters: "weakref.WeakKeyDictionary[Model, frozenset[int]]" = weakref.WeakKeyDictionary()
_adopting = threading.Lock()
after_fork(_adopters.clear)


class Model:
    """A copy of the user's model, or the model itself, or what a factory has built.

    `calls` has what to call for each method's name, and under "" for a plain call.
    """

    def __init__(self, model: Any, options: Options, device: torch.device, adopt: bool) -> None:
        """With `adopt`, the model itself is used, and not a copy."""
        self.options, self.device = options, device
        self.code_digest = options.code_digest
        self.is_frozen = False
        self._copy: ModelCopy | None = None
        # The learner's tensors, which no pass may read: it changes them while the engine works.
        self._foreign: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.mark_foreign(weakref.ref(x) for twin in options.twins for x in _tensors_of(twin))
        entries = options.functions()
        if options.factory:
            with torch.enable_grad():
                model = check_model("what factory() returns", options.factory())
        self.entry_names = reach.entry_names(model, entries.values())
        if not (adopt or options.factory) and weights.module_of(model) is not None:
            self._copy = ModelCopy(model, entries)
            model, entries = self._copy.model, self._copy.functions
            self.mark_foreign(self._copy.originals)
        self._model = model
        self.module: nn.Module | None = weights.module_of(model)
        # A method is looked up again after an update, which may have replaced its class.
        self._method = (
            model.__name__ if is_a_method_by_name(model) and self.module is not None else None
        )
        self.take_functions(entries, self.code_digest)
        if self.module is not None:
            if not options.copy and not self._copy and not options.factory:
                self._adopt()
            try:
                put_in_eval_mode(self.module)
                self.module.to(device)
            except BaseException:
                self.close()
                raise
        self.floats = self._first_float()

    def take_functions(self, entries: dict[str, Any], digest: bytes) -> None:
        """Binds `forward=`, whose name is "", and the `methods=` to the model."""
        if self._method:
            self._model = getattr(self.module, self._method)
        self.calls = {name: _call_of(self._model, entry) for name, entry in entries.items()}
        self.entries, self.code_digest = entries, digest

    def refresh_containers(self) -> None:
        """Brings up to date the configs and pools through which a pass reaches the module."""
        if self._copy:
            self._copy.refresh()

    @property
    def is_a_copy(self) -> bool:
        """Whether the engine has copied the module here, so that nobody else has its tensors."""
        return self._copy is not None

    @property
    def has_a_call_of_its_own(self) -> bool:
        """False for a module without `forward`, of which only methods can be called."""
        if self.entries[""] is not None or self._model is not self.module:
            return True
        forward = getattr(self._model, "forward", None)
        return getattr(forward, "__func__", None) is not nn.Module.forward

    def _adopt(self) -> None:
        own = frozenset(map(id, [self.module, *_tensors_of(self.module)]))
        with _adopting:
            if not all(map(own.isdisjoint, _adopters.values())):
                raise ValueError(_ADOPTED_TWICE)
            _adopters[self] = own

    def close(self) -> None:
        with _adopting:
            _adopters.pop(self, None)

    def mark_foreign(self, references: Iterable[weakref.ref[torch.Tensor]]) -> None:
        for reference in references:
            if (tensor := reference()) is not None:
                self._foreign[id(tensor)] = tensor

    def foreign_memory(self) -> set[int]:
        """The addresses of the learner's tensors, which no pass may read."""
        own = set(map(memory_of, _tensors_of(self.module)))
        return set(map(memory_of, self._foreign.values())) - own - {0}

    def has_zero_weights(self) -> bool:
        """Whether some weight ends in zeros. The checks can't see a branch that starts at zero."""
        named = () if self.module is None else self.module.named_parameters()
        weights = [x for name, x in named if "bias" not in name and tensors.is_dense(x)]
        return any(x.numel() and not x.detach().reshape(-1)[-64:].cpu().any() for x in weights)

    def copied(self) -> "Model":
        """A copy for a frozen handle, with the weights as they are now."""
        methods = {name: self.entries[name] for name in self.options.methods}
        options = replace(self.options, factory=None, forward=self.entries[""], methods=methods)
        made = Model(self._model, options, self.device, adopt=False)
        made.mark_foreign(map(weakref.ref, self._foreign.values()))
        made.is_frozen, made.code_digest = True, self.code_digest
        made.entry_names = self.entry_names
        return made

    def _first_float(self) -> str:
        parameters = () if self.module is None else self.module.parameters()
        names = (tensors.NAMES.get(parameter.dtype) for parameter in parameters)
        return next((name for name in names if name in FLOATS), "float32")

    def updatable(self) -> nn.Module:
        if self.module is None:
            raise TypeError("update needs an engine on an nn.Module, or on a method of one")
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


def _tensors_of(value: nn.Module | torch.Tensor | None) -> Iterator[torch.Tensor]:
    if isinstance(value, nn.Module):
        return itertools.chain(value.parameters(), value.buffers())
    return iter(() if value is None else [value])


def await_callers_writes(model: Any) -> None:
    """Waits for the calling thread's CUDA streams, which may still be writing the weights."""
    if torch.cuda.is_initialized():
        module = weights.module_of(model)
        devices = (tensor.device for tensor in _tensors_of(module))
        tensors.wait_for_devices([torch.device("cuda")] if module is None else devices)


def put_in_eval_mode(module: nn.Module) -> None:
    """A module that is in eval mode already keeps its layers' modes, such as a live dropout."""
    if getattr(unwrapped(module), "training", True):
        _set_mode(module, False)


def overrides_train_or_eval(module: nn.Module) -> bool:
    kinds = {type(each) for each in module.modules()}
    return any(x.train is not nn.Module.train or x.eval is not nn.Module.eval for x in kinds)


def weights_changed_by_mode(module: nn.Module) -> set[str]:
    """The names of the weights that `train()` changes, as LoRA does when it unmerges."""
    scratch = Scratch(module)
    with Watch(scratch.shared) as watch:
        _set_mode(scratch.root, True)
    return {name for name, x in module.named_parameters() if memory_of(x) in watch.written}


@contextlib.contextmanager
def reset_eval_caches(module: nn.Module) -> Iterator[None]:
    """Keeps the module in training mode meanwhile, and then restores each layer's mode.

    In training mode a module drops what it has derived from its weights, and `eval()` derives it
    anew.
    """
    modes = [(each, getattr(each, "training", False)) for each in module.modules()]
    _set_mode(module, True)
    yield
    _set_mode(module, False)
    for each, training in modes:
        each.training = training


def _set_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train() if training else module.eval()
    except NotImplementedError:  # an exported module keeps the mode that it was exported in
        module.training = training
        for child in module.children():
            _set_mode(child, training)
