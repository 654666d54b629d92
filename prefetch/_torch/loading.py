"""Loads an update into a module, in place, so that graphs and compiled code see it."""

import contextlib
import copy
import io
import pickle
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from torch import nn

from prefetch._data import fitting, weights
from prefetch._data.errors import BrokenError
from prefetch._data.fitting import Entry
from prefetch._data.layout import STORAGE, Array
from prefetch._data.messages import Learner, Replay, Update
from prefetch._data.weights import Weight, open_pickle, packed_shape, unpack_state
from prefetch._system import program
from prefetch._torch import ambient, modes, tensors
from prefetch._torch.copying import Redirection, deep_copy
from prefetch._torch.description import Description, Node, unwrapped
from prefetch._torch.grafting import Code, Graft
from prefetch._torch.holders import memory_of
from prefetch._torch.model import Model
from prefetch._torch.snapshots import LocalLearner

_TIED = (
    "the update has different values for {}, which are one weight in the engine's model. Start the "
    "engine from a model like the learner."
)
_MERGES = (
    "this model changes {} with its mode, and a state dict does not say which mode it was taken "
    "in. Pass the module itself."
)
_FROZEN = "a frozen TorchScript module has its weights in its code, and needs a new engine"
_OLD_CLIENT = (
    "this client is too old to send a module's attributes; upgrade it, or pass a state dict"
)
_OTHER_GLOBALS = (
    "the learner's program has other values than the engine's for {}. A client can't set globals "
    "or class attributes: keep them in the module's own attributes, or pass a state dict."
)
_QUANTISATION = "torch.ao.quantization."
_decode = msgspec.msgpack.Decoder(dict[str, Node]).decode


def entries_of(module: nn.Module, state: dict[str, Any] | None = None) -> dict[str, Entry]:
    entries, owners = {}, module.named_modules()
    observers = {x for x, owner in owners if type(owner).__module__.startswith(_QUANTISATION)}
    for name, value in (module.state_dict() if state is None else state).items():
        # Quantisation's statistics take the shape of what they load.
        is_a_statistic = name.rpartition(".")[0] in observers and torch.is_tensor(value)
        if nn.parameter.is_lazy(value) or is_a_statistic:
            entry = Entry("dense", None)
        elif weights.is_dense(name, value):
            entry = Entry("dense", tuple(value.shape))
        else:
            entry = Entry("packed", packed_shape(name, value))
        entries[weights.plain_name(name)] = entry
    return entries


def load(model: Model, update: Update) -> bool:
    """Returns whether more than numbers and weights have changed.

    Raises `ValueError` before anything has changed, or else `BrokenError`.
    """
    earlier = update.earlier if type(update) is Replay else ()
    restructured = [load(model, each) for each in earlier]
    module, key, device = model.updatable(), model.options.key, model.device
    if isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training"):
        raise ValueError(_FROZEN)
    if isinstance(learner := update.learner, list):
        raise ValueError(_OLD_CLIENT)
    own = module.state_dict()
    update = fitting.fitted(entries_of(module, own), update)
    names = {weights.plain_name(name): name for name in own}
    given = {names[name]: _as_tensor(value) for name, value in update.weights.items()}
    if untied := _untied(own, given):
        raise ValueError(_TIED.format(fitting.listed(map(weights.plain_name, untied))))
    dense = list(given)
    given |= {names[n]: unpack_state(n, x, key, device) for n, x in update.packed.items()}

    # A factory may have made the engine's model in half precision, and its dtype attributes too.
    same_precision = all(given[name].dtype == own[name].dtype for name in dense)
    takeover = _Takeover(model, learner, update.strict, same_precision) if learner else None
    rederives = not (learner and update.strict) and modes.acts_on_its_mode(module)
    merging = modes.weights_that_follow_the_mode(module) if rederives and not learner else set()
    if merged := merging & given.keys():
        raise ValueError(_MERGES.format(fitting.listed(map(weights.plain_name, merged))))
    # A buffer that the model has rebound under inference mode can be changed only there.
    inference = any(tensors.is_dense(x) and x.is_inference() for x in own.values())
    try:
        with (
            torch.inference_mode() if inference else contextlib.nullcontext(),
            modes.in_training_mode(module) if rederives else contextlib.nullcontext(),
        ):
            if takeover:
                takeover.apply()
            module.load_state_dict(_completed(own, given), strict=False)
        modes.put_in_eval_mode(module)
    except Exception as error:
        raise BrokenError(f"an update failed halfway, so the weights are mixed: {error}") from error
    return any(restructured) or bool(takeover and takeover.restructures)


class _Takeover:
    """All that the model takes over from a learner beside its state dict."""

    def __init__(self, model: Model, learner: Learner, alike: bool, same_precision: bool) -> None:
        """Changes nothing yet, and raises `ValueError` if it could not."""
        self._model, self._learner = model, learner
        self._functions: dict[str, Any] | None = None
        self._redirection: Redirection | None = None
        self._graft: Graft | None = None
        self._digest = model.code_digest
        self.restructures = False
        own = Description(model.updatable(), model.entry_names)
        if differing := ambient.differing(own, learner.ambient):
            raise ValueError(_OTHER_GLOBALS.format(fitting.listed(differing)))
        try:
            code = None
            if isinstance(local := learner.objects, LocalLearner):
                if any(part is own.objects[""] for path, part in local.parts if not path):
                    return  # the engine has adopted this very module
                code = self._redirected(local, own)
            elif learner.code:
                code = self._unpickled(open_pickle("code", learner.code, model.options.key), own)
            given = {path: _as_tensor(value) for path, value in learner.tensors.items()}
            nodes = _decode(learner.nodes)
            # Their names may match only because one has a wrapper of the user's own around it.
            alike &= all(path.rpartition(".")[0] in nodes for path in own.state)
            self._graft = Graft(own, nodes, given, code, model.device, alike, same_precision)
        except (ValueError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ValueError(f"the learner's attributes can't be read: {error!r}") from error
        self.restructures = self._graft.restructures
        if self.restructures and code is None:  # so that the owner's next update brings its code
            self._digest = b""

    def _redirected(self, local: LocalLearner, own: Description) -> Code:
        # A wrapper such as DDP has the same path as the module inside it.
        bare = own.objects | own.modules
        pairs = [
            (part, (bare if _is_bare(part) else own.objects)[path])
            for path, part in local.parts
            if path in own.objects
        ]
        twins = {id(part): twin for part, twin in pairs}
        others = local.code.others.copy()
        memo = twins | {id(local.code.others): others}  # so that it is redirected too
        for path, value in others.items():
            # It is a private copy already, and not every copy can be copied again: one of
            # stable-baselines3's `VecNormalize` has lost its environment.
            with contextlib.suppress(RecursionError, AttributeError):
                others[path] = deep_copy(value, memo)
        self._redirection = Redirection(pairs, {n: x for n, x in memo.items() if n not in twins})
        return Code(local.code.classes, others)

    def _unpickled(self, data: bytes, own: Description) -> Code:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, path: str) -> Any:
                return own.objects[path]

        self._digest = xxhash.xxh3_128_digest(data)
        if self._digest == self._model.code_digest:  # new functions would be compiled again
            return Code({}, {})
        classes, others, self._functions = Unpickler(io.BytesIO(data)).load()
        return Code(classes, others)

    def apply(self) -> None:
        model = self._model
        if self._graft:
            self._graft.apply()
        if self._redirection:
            model.leave_alone(self._redirection.finish())
        model.take_functions(self._functions or model.entries, self._digest)
        if (packed := self._learner.globals) and not model.is_frozen:
            program.follow(pickle.loads(open_pickle("globals", packed, model.options.key)))


def _is_bare(part: Any) -> bool:
    return isinstance(part, nn.Module) and unwrapped(part) is part


def _as_tensor(weight: torch.Tensor | Weight) -> torch.Tensor:
    if not isinstance(weight, Weight):
        return weight
    array: Array = np.ndarray(weight.shape, STORAGE[weight.dtype], weight.data)
    return tensors.wrap(np.require(array, requirements=["ALIGNED", "WRITEABLE"]), weight.dtype)


def _untied(own: dict[str, Any], given: dict[str, torch.Tensor]) -> set[str]:
    """The names that are one weight in the module, but are given different values."""
    first_names: dict[object, str] = {}
    found: set[str] = set()
    for name, value in given.items():
        if memory_of(weight := own[name]):
            first = first_names.setdefault((weight.data_ptr(), weight.shape, weight.stride()), name)
            if first != name and not _are_equal(given[first], value):
                found |= {first, name}
    return found


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    other = other.to(one)
    return one.shape == other.shape and (
        torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
    )


def _completed(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Some modules' loaders need every name, and the metadata."""
    state = copy.copy(own)
    state.update(given)
    if left_out := own.keys() - given.keys():
        written = {memory_of(own[name]) for name in given} - {0}
        for name in left_out:
            if memory_of(own[name]) in written:  # a tied weight's old value would follow its new
                del state[name]
    return state
