"""From what a user gives `update` to the message that carries it.

A client may have neither torch nor cloudpickle, so what needs them is imported where it is used.
"""

import pickle
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import xxhash

from prefetch._calls.channel import Channel
from prefetch._data import validate
from prefetch._data import weights as state_dicts
from prefetch._data.messages import Learner, Reply, Update
from prefetch._data.options import Options
from prefetch._data.rows import to_msgpack
from prefetch._data.weights import pack_state, seal_pickle
from prefetch._torch.model import program

if TYPE_CHECKING:
    from prefetch._torch.model.description import Description
    from prefetch._torch.model.pickling import PickledModel


class Owner:
    """What only an engine's owner can put in an update: code, and whatever else is not data."""

    def __init__(self, model: Any, options: Options) -> None:
        self.key, self.is_local = options.key, not options.isolate
        self._functions = {} if self.is_local else options.functions()
        module = state_dicts.module_of(model)
        # The module that the engine began with, for as long as the program keeps it.
        self._first_model = (lambda: None) if module is None else weakref.ref(module)

    def code_of(self, description: "Description") -> bytes:
        """Pickles a learner's classes and functions for the engine's process.

        They may refer to the first model or to this learner. There, both mean the engine's module.
        """
        from prefetch._torch.model.description import Description
        from prefetch._torch.model.pickling import pack_code

        learner, names = description.objects[""], description.parts
        if (first := self._first_model()) is not None and first is not learner:
            names = Description(first, (), parts_only=True).parts | names
        code = description.portable_classes(), description.picklable_others, self._functions
        return pack_code(code, learner, names)

    def pack(self, model: Any, options: Options) -> "PickledModel":
        """Pickles the model for the engine's process.

        With graphs or compiled code it adds a digest, by which the engine can tell that an update
        has left the code as it was.
        """
        from prefetch._torch.model.pickling import pack

        pickled, first = pack(model, options), self._first_model()
        if first is None or not (options.cuda_graphs or options.compile is not None):
            return pickled
        from prefetch._torch.model.description import Description
        from prefetch._torch.model.reach import entry_names

        code = self.code_of(Description(first, entry_names(model, self._functions.values())))
        return pickled._replace(code_digest=xxhash.xxh3_128_digest(code))


def snapshot(channel: Channel, weights: Any, strict: bool, owner: Owner | None) -> Update:
    """Copies a module or a state dict, so that the learner may go on training at once."""
    strict, state = validate.flag("strict", strict), state_dicts.named(weights)
    channel.check()
    dense = {name: x for name, x in state.items() if state_dicts.is_dense(name, x)}
    key = owner.key if owner else None
    packed = {name: pack_state(name, x, key) for name, x in state.items() if name not in dense}
    is_a_module = state_dicts.module_of(weights) is weights and not hasattr(weights, "flatten_keys")
    learner = _learner(channel, weights, owner) if is_a_module else None
    return Update(strict, channel.snapshot(dense), packed, learner)


def _learner(channel: Channel, module: Any, owner: Owner | None) -> Learner:
    """All that a module holds beyond its state dict, as far as this sender may pass it on."""
    from prefetch._torch.model.description import Description
    from prefetch._torch.model.update import digest_globals, local_learner

    description = Description(module, channel.info.entry_names)
    nodes = bytes(to_msgpack(description.nodes))
    tensors = channel.snapshot(description.tensors)
    if owner is None:
        return Learner(nodes, tensors, ambient=digest_globals(description))
    if owner.is_local:
        return Learner(nodes, tensors, objects=local_learner(description))
    code = seal_pickle(owner.code_of(description), owner.key)
    return Learner(nodes, tensors, code, seal_pickle(pickle.dumps(program.settings()), owner.key))


def version_from(reply: Reply, stacklevel: int = 3) -> int:
    """Returns an update's new version, and shows its warnings at the user's line."""
    for message in reply.outcome() or ():
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    return reply.version
