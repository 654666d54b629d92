"""An update from end to end, and the older weights that frozen handles still use.

The caller's thread reads the learner. The inference thread then loads what it has read in place, so
that graphs and compiled code see it.

The globals and class attributes that a pass reads belong to the program in which the model runs, so
a client may not set them. Its update brings their fingerprints instead, and is refused if the
engine's differ.
"""

import contextlib
import copy
import dis
import enum
import functools
import gc
import io
import pickle
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from torch import nn

from prefetch._data import fitting, leaves, tensors, weights
from prefetch._data.errors import BrokenError, Fault, Refused
from prefetch._data.fitting import Entry
from prefetch._data.layout import STORAGE, Array
from prefetch._data.messages import Freeze, Learner, Replay, Update
from prefetch._data.tree import UnsupportedValue
from prefetch._data.weights import Weight, open_pickle, packed_shape, unpack_state
from prefetch._system import compat
from prefetch._system.pool import LARGE, Pool
from prefetch._system.signals import reraise_interruption
from prefetch._torch.model import program, reach, references
from prefetch._torch.model.copying import Redirection, deep_copy
from prefetch._torch.model.description import Description, Node, fingerprint, unwrapped
from prefetch._torch.model.graft import Code, Graft
from prefetch._torch.model.replica import (
    Model,
    overrides_train_or_eval,
    put_in_eval_mode,
    reset_eval_caches,
    weights_changed_by_mode,
)
from prefetch._torch.tensors import memory_of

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
_OTHER_SETTINGS = enum.Enum, np.ndarray, torch.Tensor
_MUTATORS = "append", "extend", "update", "setdefault"
_DEEPEST = 4  # as in `config.TRAINING["policy"].temperature`
_QUANTISATION = "torch.ao.quantization."
_decode = msgspec.msgpack.Decoder(dict[str, Node]).decode
_UNCOPIED = "the frozen weights could not be copied before they changed, and are lost"
_SHARED_STATE = Fault(
    "ValueError",
    "the model keeps state, which two frozen() handles of one version would share; make each with "
    "frozen(module)",
)


# ---- Reading the learner, on the caller's thread


class LocalLearner(NamedTuple):
    """What an engine in the same process gets of a learner, beside its description."""

    parts: list[tuple[str, Any]]  # with their paths; its closures must be led away from these
    code: Code


def snapshot(given: dict[str, Any], pool: Pool) -> dict[str, Any]:
    """Returns finished private copies of the weights, on the devices where they are."""
    copies = {name: _copy_weight(name, value, pool) for name, value in given.items()}
    tensors.wait_for_devices(
        each.device for each in copies.values() if isinstance(each, torch.Tensor)
    )
    return copies


def _copy_weight(name: str, value: Any, pool: Pool) -> torch.Tensor | Weight:
    if not leaves.is_tensor(value):
        return weights.copied(name, value, pool)
    try:
        tensors.check(value)
    except UnsupportedValue as problem:
        raise ValueError(problem.describe(repr(name))) from None
    plain = type(value) in (torch.Tensor, nn.Parameter) and value.dtype in tensors.NAMES
    if plain and value.is_cpu and value.nbytes >= LARGE:
        return weights.copied(name, value, pool)
    return torch.clone(value.detach())


def local_learner(description: Description) -> LocalLearner:
    """Copies the learner's functions and the like now, since it may change them at any time."""
    parts = [(x, description.objects[x]) for x in description.parts.values()]
    parts += description.modules.items()
    others, memo = {}, {id(part): part for _, part in parts}
    for path, value in description.others.items():
        try:
            others[path] = deep_copy(value, memo.copy())
        except Exception as error:  # such as a lock, of which the engine keeps its own
            reraise_interruption(error)
    return LocalLearner(parts, Code(description.portable_classes(), others))


def digest_globals(description: Description) -> dict[str, str]:
    """Fingerprints of the settings that a pass reads from outside its module.

    Each has a name that an error can show, such as "SCALE in Net.forward".
    """
    reached, found = description.reach(), dict[str, Any]()
    classes, functions = reach.own_code(
        description.classes().values(), description.others.values(), reached
    )
    names = frozenset[str]().union(*[references.names_in(x.__code__) for x in functions])
    # What a pass changes is its state or its log, in which two copies are bound to differ.
    names -= reached.assigned
    changed = {name for function in functions for name in _changed_globals(function.__code__)}
    for kind in classes:
        found |= dict(_settings_in(kind.__name__, kind, reached.names - reached.assigned))
    for function in functions:
        code, scope = function.__code__, function.__globals__
        for name in (references.globals_in(code) - changed) & scope.keys():
            found |= {
                f"{path} in {code.co_qualname}": x
                for path, x in _settings_in(name, scope[name], names)
            }
    return {path: fingerprint(value, description.parts) for path, value in found.items()}


def differing_globals(own: Description, theirs: dict[str, str]) -> list[str]:
    """The names of the settings that both programs have, with different values."""
    mine = digest_globals(own) if theirs else {}
    return [path for path in mine.keys() & theirs.keys() if mine[path] != theirs[path]]


def _settings_in(
    path: str, value: Any, names: references.Names, depth: int = _DEEPEST
) -> Iterator[tuple[str, Any]]:
    """Yields the value if it is plain, or else its attributes and string keys that code names."""
    if issubclass(type(value), np.generic):  # such as a float that has been through `np.exp`
        value = value.item()
    if type(value) is dict and not names.isdisjoint(value):
        entries = value
    elif type(value) is types.ModuleType:
        entries = vars(value) if program.is_its_own(value.__name__) else {}
    elif program.holds_settings(value):
        entries = getattr(value, "__dict__", {})
    else:
        entries = {}
        is_a_setting = program.is_plain(value) or issubclass(type(value), _OTHER_SETTINGS)
        if is_a_setting and not path.lower().endswith("device"):  # each process has its own
            yield path, value
    for name in names & entries.keys():
        if depth and not name.startswith("__"):
            yield from _settings_in(f"{path}.{name}", entries[name], names, depth - 1)


@functools.lru_cache(1024)
def _changed_globals(code: types.CodeType) -> references.Names:
    """The globals that the code changes.

    It finds `STEP = ...`, `LOG.append(...)`, `CACHE[size] = ...` and `STATS["calls"] += 1`.
    """
    steps = list(dis.get_instructions(code))
    return references.globals_in(code, "STORE_GLOBAL") | {
        first.argval
        for first, second, third in zip(steps, steps[1:], steps[2:], strict=False)
        if first.opname == "LOAD_GLOBAL"
        if second.argval in _MUTATORS
        or third.opname == "STORE_SUBSCR"
        or (third.opname, third.arg) == ("COPY", 2)
    }


# ---- Loading, on the inference thread


def entries_of(module: nn.Module, state: dict[str, Any] | None = None) -> dict[str, Entry]:
    """The kind and shape of each entry in the module's state dict, which an update must fit."""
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


def load_update(model: Model, update: Update) -> bool:
    """Loads an update, and returns whether more than numbers and weights have changed.

    Raises:
        ValueError: The update does not fit, and nothing has changed.
        BrokenError: It has failed halfway.
    """
    earlier = update.earlier if type(update) is Replay else ()
    restructured = [load_update(model, each) for each in earlier]
    module, key, device = model.updatable(), model.options.key, model.device
    if compat.is_frozen_script(module):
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
    attributes = (
        _AttributeUpdate(model, learner, update.strict, same_precision) if learner else None
    )
    resets_caches = not (learner and update.strict) and overrides_train_or_eval(module)
    merging = weights_changed_by_mode(module) if resets_caches and not learner else set()
    if merged := merging & given.keys():
        raise ValueError(_MERGES.format(fitting.listed(map(weights.plain_name, merged))))
    # A buffer that the model has rebound under inference mode can be changed only there.
    inference = any(tensors.is_dense(x) and x.is_inference() for x in own.values())
    try:
        with (
            torch.inference_mode() if inference else contextlib.nullcontext(),
            reset_eval_caches(module) if resets_caches else contextlib.nullcontext(),
        ):
            if attributes:
                attributes.apply()
            module.load_state_dict(_completed(own, given), strict=False)
        put_in_eval_mode(module)
    except Exception as error:
        raise BrokenError(f"an update failed halfway, so the weights are mixed: {error}") from error
    return any(restructured) or bool(attributes and attributes.restructures)


class _AttributeUpdate:
    """All that the model takes over from a learner beside its state dict."""

    def __init__(self, model: Model, learner: Learner, alike: bool, same_precision: bool) -> None:
        """Plans the changes, and makes none yet. Raises `ValueError` if they can't be made."""
        self._model, self._learner = model, learner
        self._functions: dict[str, Any] | None = None
        self._redirection: Redirection | None = None
        self._graft: Graft | None = None
        self._digest = model.code_digest
        self.restructures = False
        own = Description(model.updatable(), model.entry_names)
        if differing := differing_globals(own, learner.ambient):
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
        """Copies the code of a learner in this process, so that it leads to the engine's module."""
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
        """Loads the code from the owner's process, which refers to the module's parts by path."""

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
            model.mark_foreign(self._redirection.finish())
        model.take_functions(self._functions or model.entries, self._digest)
        model.refresh_containers()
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
            if first != name and not tensors.are_equal(given[first], value.to(given[first])):
                found |= {first, name}
    return found


def _completed(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Fills in the rest of the state dict, since some loaders need every name and the metadata."""
    state = copy.copy(own)
    state.update(given)
    if left_out := own.keys() - given.keys():
        written = {memory_of(own[name]) for name in given} - {0}
        for name in left_out:
            if memory_of(own[name]) in written:  # a tied weight's old value would follow its new
                del state[name]
    return state


# ---- Frozen weights


class FrozenModels:
    """The models behind one replica's frozen handles. Handles on the same weights share one.

    Freezing the present weights costs nothing at first: the live model serves until the next
    update. From then on they are a copy of the module, and not tensors swapped in for a pass, which
    also keeps extra state, derived tables and closures right.
    """

    def __init__(self, live: Model) -> None:
        self._live = live
        self._names: dict[bytes, bytes] = {}  # of the weights, by each handle's token
        self._models: dict[bytes, Model | Fault] = {}  # by name
        self._plain_tokens: set[bytes] = set()  # of handles from `frozen()` with no argument
        self.always_copies = False  # the model keeps state, so none may be the live model

    def names(self) -> set[bytes]:
        return set(self._models)

    def model(self, name: bytes) -> Model:
        found = self._models.get(name) or Fault.released("frozen handle")
        if isinstance(found, Fault):
            raise Refused(found)
        return found

    def add(self, freeze: Freeze, version: int) -> None:
        """Gives a new handle its model. `version` is that of the live weights."""
        name, live = freeze.name_at(version), self._live
        if self.always_copies and not freeze.name and name in self._models:
            raise _SHARED_STATE.exception()
        if name not in self._models:
            if freeze.update:
                live.updatable()
                try:
                    load_update(model := _frozen_copy(live), freeze.update)
                except BrokenError as error:  # only the new copy is broken
                    raise ValueError(f"the weights can't be loaded: {error.__cause__}") from None
                self._models[name] = model
            elif name == freeze.token:
                self._models[name] = live if live.module is None else _frozen_copy(live)
            elif name == Freeze.name_of_version(version):
                self._models[name] = _frozen_copy(live) if self.always_copies else live
        self.model(name)
        self._names[freeze.token] = name
        if not freeze.name:
            self._plain_tokens.add(freeze.token)

    def copy_from_now_on(self) -> None:
        """Call this before the next pass of a model that has turned out to keep state."""
        self.always_copies = True
        self.detach_from_live_model()
        names = [self._names[token] for token in self._plain_tokens]
        self._models |= {name: _SHARED_STATE for name in names if names.count(name) > 1}

    def detach_from_live_model(self) -> str | None:
        """Makes a copy for the handles that use the live model, before that changes.

        An update goes ahead even if the copy fails, so this returns a warning then.
        """
        name = next((name for name, model in self._models.items() if model is self._live), None)
        if name is None:
            return None
        try:
            self._models[name] = _frozen_copy(self._live)
            return None
        except BrokenError:
            raise
        except Exception as error:
            why = f"{_UNCOPIED}: {error}"
        self._models[name] = Fault("Lost", why)
        return f"prefetch: {why}"

    def release(self, tokens: list[bytes]) -> None:
        self._plain_tokens.difference_update(tokens)
        names = {self._names.pop(token) for token in tokens if token in self._names}
        freed = [self._models.pop(name) for name in names.difference(self._names.values())]
        modules = [
            weakref.ref(x.module) for x in freed if isinstance(x, Model) and x is not self._live
        ]
        del freed
        # A module that refers to itself would keep its memory until the next collection.
        if any(module() is not None for module in modules):
            gc.collect()


def _frozen_copy(model: Model) -> Model:
    try:
        return model.copied()
    except TypeError as error:  # whose advice is for the start of an engine
        why = error.__cause__ or error
        raise TypeError(f"frozen() needs a model that copy.deepcopy takes: {why}") from None
