"""A handle on an engine for other processes."""

import threading
from typing import Any

from prefetch._api.base_engine import stop
from prefetch._api.root import Root
from prefetch._calls.binding import Binding
from prefetch._calls.channel import Invitation
from prefetch._calls.dispatcher import Dispatcher
from prefetch._data.errors import Fault
from prefetch._system import process
from prefetch._system.finalizers import on_a_thread, when_collected
from prefetch._system.threads import off_main_thread, refuse_green_threads


class Client(Root):
    """An engine's calls from another process. Made by `Engine.client` or `connect`.

    It is picklable, survives a fork, and holds a secret. Each process connects on first use. With
    NumPy samples it never imports torch.
    """

    def __init__(self, invitation: Invitation, owner: object = None) -> None:
        self._invitation, self._info = invitation, invitation.info
        self._owner = owner  # keeps the engine open, in the engine's own process
        self._closed = False
        self._after_fork()

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # never taken on the main thread
        self._dispatcher = self._binding = None
        process.fork_aware.add(self)

    def _connect(self) -> Binding:
        refuse_green_threads(sockets=True)
        return off_main_thread(self._connect_once)

    def _connect_once(self) -> Binding:
        with self._lock:
            if self._binding is None:
                if self._closed:
                    raise Fault.closed("client").exception()
                self._dispatcher = Dispatcher(self._invitation.connect())
                when_collected(self, on_a_thread(stop, self._dispatcher))
                if self._closed:  # meanwhile
                    self._dispatcher.close(Fault.closed("client"))
                self._binding = Binding(self._dispatcher)
            return self._binding

    def close(self) -> None:
        """End this process's connection, and fail its waiting calls. The engine goes on."""
        self._closed = True
        if self._dispatcher:
            self._dispatcher.close(Fault.closed("client"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._invitation,)

    def __repr__(self) -> str:
        ended = self._closed or (self._dispatcher and self._dispatcher.fault)
        state = "closed" if ended else "connected" if self._dispatcher else "not connected yet"
        return f"<prefetch.Client {state}>"
