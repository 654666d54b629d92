"""From what a user gives `update` to the message that carries it."""

import importlib
import pickle
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import xxhash

from prefetch._calls.dispatcher import Dispatcher
from prefetch._data import validate
from prefetch._data import weights as state_dicts
from prefetch._data.messages import Learner, Reply, Update
from prefetch._data.options import Options
from prefetch._data.rows import to_msgpack
from prefetch._data.weights import pack_state, seal_pickle
from prefetch._system import program

if TYPE_CHECKING:
    from prefetch._transport.pickling import PickledModel


class Owner:
    """What only an engine's owner can put in an update: code, and whatever else is no data."""

    def __init__(self, model: Any, options: Options) -> None:
        self.key, self.is_local = options.key, not options.isolate
        self._functions = {} if self.is_local else options.functions()
        module = state_dicts.module_of(model)
        self._first = None if module is None else weakref.ref(module)

    def code_of(self, description: Any) -> bytes:
        """For another process. The functions may refer to the first model, or to this learner."""
        from prefetch._transport.pickling import pack_code

        learner, names = description.objects[""], description.parts
        if (first := self._first and self._first()) is not None and first is not learner:
            names = _torch("description").parts_of(first) | names
        others = {x: description.others[x] for x, text in description.texts.items() if " " in text}
        return pack_code((description.portable_classes(), others, self._functions), learner, names)

    def pack(self, model: Any, options: Options) -> "PickledModel":
        """With a digest by which the engine can tell that an update has left the code as it was."""
        from prefetch._transport.pickling import pack

        pickled, first = pack(model, options), self._first and self._first()
        if first is None or not (options.cuda_graphs or options.compile is not None):
            return pickled
        names = _torch("reach").entry_names(model, self._functions.values())
        code = self.code_of(_torch("description").Description(first, names))
        return pickled._replace(code_digest=xxhash.xxh3_128_digest(code))


def _torch(name: str) -> Any:
    """Only whoever has a module needs torch."""
    return importlib.import_module(f"prefetch._torch.{name}")


def snapshot(dispatcher: Dispatcher, weights: Any, strict: bool, owner: Owner | None) -> Update:
    strict, state = validate.flag("strict", strict), state_dicts.named(weights)
    dispatcher.check()
    dense = {name: x for name, x in state.items() if state_dicts.is_dense(name, x)}
    key = owner.key if owner else None
    packed = {name: pack_state(name, x, key) for name, x in state.items() if name not in dense}
    is_a_module = state_dicts.module_of(weights) is weights and not hasattr(weights, "flatten_keys")
    learner = _learner(dispatcher, weights, owner) if is_a_module else None
    return Update(strict, dispatcher.channel.snapshot(dense), packed, learner)


def _learner(dispatcher: Dispatcher, module: Any, owner: Owner | None) -> Learner:
    description = _torch("description").Description(module, dispatcher.info.entry_names)
    nodes = bytes(to_msgpack(description.nodes))
    tensors = dispatcher.channel.snapshot(description.tensors)
    if owner is None:
        return Learner(nodes, tensors, ambient=_torch("ambient").digests(description))
    if owner.is_local:
        return Learner(nodes, tensors, objects=_torch("snapshots").local_learner(description))
    code = seal_pickle(owner.code_of(description), owner.key)
    return Learner(nodes, tensors, code, seal_pickle(pickle.dumps(program.settings()), owner.key))


def version_from(reply: Reply, stacklevel: int = 3) -> int:
    """Shows its warnings, as those of the user's line."""
    for message in reply.outcome() or ():
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    return reply.version
