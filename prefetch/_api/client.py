"""A handle on an engine for other processes."""

import weakref
from typing import Any

from prefetch._api.base_engine import stop
from prefetch._api.handle import Handle
from prefetch._calls.channel import Invitation
from prefetch._calls.dispatcher import Dispatcher
from prefetch._data.errors import Fault
from prefetch._system import process
from prefetch._system.locks import new_lock


class Client(Handle):
    """An engine's calls from any process of this user on this machine. Made by `Engine.client`.

    It is picklable, survives a fork, and holds a secret. Each process connects on first use. With
    NumPy samples it never imports torch.
    """

    def __init__(self, invitation: Invitation, owner: object = None) -> None:
        self._invitation = invitation
        self._owner = owner  # keeps the engine open, in the engine's own process
        self._closed = False
        self._after_fork()

    def _after_fork(self) -> None:
        self._lock = new_lock()
        self._dispatcher = None
        process.fork_aware.add(self)

    def _connect(self) -> Dispatcher:
        with self._lock:
            if self._dispatcher is None:
                if self._closed:
                    raise Fault.closed("client").exception()
                self._dispatcher = Dispatcher(self._invitation.connect())
                weakref.finalize(self, stop, self._dispatcher).atexit = False
            return self._dispatcher

    def close(self) -> None:
        """End this process's connection, and fail its waiting calls. The engine goes on."""
        with self._lock:
            self._closed = True
        if self._dispatcher:
            self._dispatcher.close(Fault.closed("client"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._invitation,)

    def __repr__(self) -> str:
        ended = self._closed or (self._dispatcher and self._dispatcher.fault)
        state = "closed" if ended else "connected" if self._dispatcher else "not connected yet"
        return f"<prefetch.Client {state}>"
