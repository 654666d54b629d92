"""From what a user gives `update` to the message that carries it."""

import importlib
import warnings
from typing import Any

from prefetch._calls.dispatcher import Dispatcher
from prefetch._data import checks, packing
from prefetch._data import weights as state_dicts
from prefetch._data.messages import Reply, Update


def snapshot(dispatcher: Dispatcher, weights: Any, strict: bool, key: bytes | None) -> Update:
    strict, state = checks.flag("strict", strict), state_dicts.named(weights)
    dispatcher.check()
    dense = {name: x for name, x in state.items() if state_dicts.is_dense(name, x)}
    packed = {name: packing.pack(name, x, key) for name, x in state.items() if name not in dense}
    learner = None
    if state_dicts.module_of(weights) is weights and not hasattr(weights, "flatten_keys"):
        snapshots = importlib.import_module("prefetch._torch.snapshots")
        learner, buffers = snapshots.beyond_its_state(weights, dense)
        dense = buffers | dense
    return Update(strict, dispatcher.channel.snapshot(dense), packed, learner)


def version_from(reply: Reply, stacklevel: int = 3) -> int:
    """Shows its warnings, as those of the user's line."""
    for message in reply.outcome() or ():
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    return reply.version
