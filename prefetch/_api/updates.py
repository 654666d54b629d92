"""From what a user gives `update` to the message that carries it.

A client may have neither torch nor cloudpickle, so what needs them is imported where it is used.
"""

import pickle
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import xxhash
from msgspec.structs import replace

from prefetch._calls.channel import Channel
from prefetch._data import leaves, validate
from prefetch._data import weights as state_dicts
from prefetch._data.errors import InputError
from prefetch._data.messages import Learner, Reply, Update
from prefetch._data.options import Options
from prefetch._data.rows import to_msgpack
from prefetch._data.tree import too_large_to_serve
from prefetch._data.weights import pack_state, seal_pickle
from prefetch._torch.model import program

if TYPE_CHECKING:
    from prefetch._torch.model.description import Description
    from prefetch._torch.model.pickling import PickledModel

_LONGEST_BUFFER = 2**32 - 1  # bytes; MessagePack has no room for a greater length
_HEADER = 128  # bytes for the dtype and the shape of a weight in a message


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
    channel.snapshot({})  # A connection that takes no weights says so before any work is done.
    dense = {name: x for name, x in state.items() if state_dicts.is_dense(name, x)}
    key = owner.key if owner else None
    packed = {name: pack_state(name, x, key) for name, x in state.items() if name not in dense}
    is_a_module = state_dicts.module_of(weights) is weights and not hasattr(weights, "flatten_keys")
    learner, tensors = _learner(channel, weights, owner) if is_a_module else (None, {})
    if channel.pool and not (owner and owner.is_local):  # It will cross a socket.
        sizes = {name: len(entry.data) for name, entry in packed.items()}
        if learner:
            sizes["the module's attributes"] = len(learner.nodes)
            sizes["the module's code"] = len(learner.code.data) if learner.code else 0
        if not channel.pool.shared:  # Otherwise the large weights are no part of the message.
            sizes |= {name: leaves.least_size(x, None) for name, x in (dense | tensors).items()}
        _check_sizes(sizes, channel.info.largest_message)
    if learner:
        learner = replace(learner, tensors=channel.snapshot(tensors))
    return Update(strict, channel.snapshot(dense), packed, learner)


def _check_sizes(sizes: dict[str, int], limit: int) -> None:
    """Raises `InputError` unless buffers of these bytes fit in one message."""
    for name, size in sizes.items():
        if size > _LONGEST_BUFFER:
            raise InputError(
                f"{name!r} has {size:,} bytes, but a socket carries at most {_LONGEST_BUFFER:,} "
                "in one piece; split it"
            )
    total = sum(len(name.encode()) + _HEADER + size for name, size in sizes.items())
    if 0 < limit < total:
        raise InputError(f"this update {too_large_to_serve(total, limit)}")


def _learner(channel: Channel, module: Any, owner: Owner | None) -> tuple[Learner, dict[str, Any]]:
    """All that a module holds beyond its state dict, as far as this sender may pass it on.

    Its tensors come apart from the rest, and are not copied yet.
    """
    from prefetch._torch.model.description import Description
    from prefetch._torch.model.update import digest_globals, local_learner

    description = Description(module, channel.info.entry_names)
    nodes, tensors = bytes(to_msgpack(description.nodes)), description.tensors
    if owner is None:
        return Learner(nodes, {}, ambient=digest_globals(description)), tensors
    if owner.is_local:
        return Learner(nodes, {}, objects=local_learner(description)), tensors
    code = seal_pickle(owner.code_of(description), owner.key)
    settings = seal_pickle(pickle.dumps(program.settings()), owner.key)
    return Learner(nodes, {}, code, settings), tensors


def version_from(reply: Reply, stacklevel: int = 3) -> int:
    """Returns an update's new version, and shows its warnings at the user's line."""
    for message in reply.outcome() or ():
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    return reply.version
