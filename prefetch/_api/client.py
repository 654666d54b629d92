"""A handle on an engine for other processes."""

import weakref
from typing import Any

from prefetch._api.dispatcher import Dispatcher
from prefetch._api.front import Front
from prefetch._api.owner import stop
from prefetch._values import process
from prefetch._values.errors import Fault
from prefetch._values.locks import new_lock
from prefetch._values.port import Invitation


class Client(Front):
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
