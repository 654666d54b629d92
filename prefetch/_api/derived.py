"""The handles that `method` and `frozen` return."""

from typing import Any

from prefetch._api import updates
from prefetch._api.handle import Handle
from prefetch._calls.binding import Binding
from prefetch._calls.leases import FrozenWeights, Lease
from prefetch._data.messages import Freeze, Info
from prefetch._system import process
from prefetch._system.closing import Closing


class Derived(Handle):
    def __init__(self, root: Handle, method: str, weights: FrozenWeights | None) -> None:
        """`root` is an engine or a client."""
        self._root, self._method, self._weights = root, method, weights
        self._ownership = root._ownership
        self._last: Binding | None = None

    @property
    def _info(self) -> Info:  # type: ignore[override]
        return self._root._info

    @property
    def _reconnects(self) -> bool:
        """Frozen weights go with the connection that holds them."""
        return self._root._reconnects and not self._weights

    def _connect(self) -> Binding:
        dispatcher = (self._root._binding or self._root._connect()).dispatcher
        weights = self._weights
        if (binding := self._last) is None or binding.dispatcher is not dispatcher:
            if weights:
                weights.check_kept_for(dispatcher)
            if self._method:
                _check_method(self._method, dispatcher.info)
            process.fork_aware.add(self)
            binding = self._last = Binding(dispatcher, self._method, weights)
        if not self._reconnects:
            self._binding = binding
        return binding

    async def _aconnect(self) -> Binding:
        if not self._root._binding:
            await self._root._aconnect()
        return self._connect()

    def _after_fork(self) -> None:
        self._binding = self._last = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._root, self._method, self._weights)

    def __repr__(self) -> str:
        said = [f"method {self._method!r}"] * bool(self._method)
        if weights := self._weights:
            said.append("closed" if weights.closed else f"frozen at version {weights.version}")
        return f"<prefetch.Handle {', '.join(said)}>"


class Frozen(Derived, Closing):
    _weights: FrozenWeights

    def close(self) -> None:
        """Free its weights, unless another handle has them. Idempotent, and it does not wait."""
        self._weights.closed = True
        if self._weights.lease:
            self._weights.lease.end()


def _check_method(name: str, info: Info) -> None:
    if name not in info.methods:
        known = list(info.methods)
        raise ValueError(f"the engine has no method {name!r}; its methods= are {known}")


def method_of(handle: Handle, name: str) -> Handle:
    root, _, weights = _origin(handle)
    _check_method(name, root._info)
    return Derived(root, name, weights)


def frozen_of(handle: Handle, given: Any) -> Frozen:
    process.refuse_to_block()
    root, method, older = _origin(handle)
    binding = handle._binding or handle._connect()
    binding.check()
    dispatcher, lease = binding.dispatcher, Lease(binding.dispatcher)
    (token,) = lease.tokens
    if given is None:
        freeze = Freeze(token, older.name if older else token if binding.info.adopted else b"")
    else:
        freeze = Freeze(token, token, updates.snapshot(dispatcher, given, True, handle._ownership))
    try:
        ticket = dispatcher.command(freeze)
        version = updates.version_from(ticket.group.until(lambda: ticket.reply), stacklevel=4)
    except BaseException:
        lease.end()
        raise
    version = older.version if older and given is None else version
    weights = FrozenWeights(freeze.name_at(version), version, token, binding.info.identity, lease)
    frozen = Frozen(root, method, weights)
    frozen._connect()  # while this is the connection that holds it
    return frozen


def _origin(handle: Handle) -> tuple[Handle, str, FrozenWeights | None]:
    if isinstance(handle, Derived):
        return handle._root, handle._method, handle._weights
    return handle, "", None
