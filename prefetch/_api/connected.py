"""A client of a named address, which connects again when its connection is lost."""

import contextlib
import errno
import os
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any

from prefetch._api import updates
from prefetch._api.base_engine import stop
from prefetch._api.client import Client
from prefetch._api.serving import checked_place
from prefetch._calls.binding import Binding
from prefetch._calls.dispatcher import Dispatcher
from prefetch._data import validate
from prefetch._data.errors import BrokenError, Fault
from prefetch._data.messages import Info, Reply
from prefetch._system.finalizers import on_a_thread, when_collected
from prefetch._system.threads import Thread, off_main_thread

if TYPE_CHECKING:
    import ssl

    from prefetch._transport.dialing import Destination

_PAUSES = 0.05, 0.5  # seconds between two tries: the first, and the longest
_TRIES_WHEN_BUSY = 5  # a crowd in the handshake pushes out whoever is slowest
_UPDATE_LOST = (
    "the engine has been restarted, and has lost this client's last update; call update() again"
)


def connect(
    address: str | os.PathLike[str],
    *,
    secret: str | bytes | None = None,
    ssl: "ssl.SSLContext | None" = None,
    wait: float | None = 0,
    reconnect: bool = True,
) -> Client:
    """A `Client` of the engine that serves `address`: a path, or "tcp://host:port".

    Args:
        secret: By default `PREFETCH_SECRET`. A wrong one is a `PermissionError`.
        ssl: A client's context, for an engine that serves with one.
        wait: Seconds to keep trying for an engine that is not there yet; then `BrokenError`.
        reconnect: Keep trying in the background once the connection is lost, or silent for 5 s.
            Calls raise `BrokenError` until it is back.
    """
    place = checked_place(address, ssl, serving=False)
    from prefetch._transport.dialing import Destination
    from prefetch._transport.handshake import MismatchError

    if place.port == 0:
        raise ValueError("port 0 is for serving; connect to the Server's own address")
    to = Destination(place, place.key_for(secret, serving=False), ssl)
    client = ConnectedClient(to, validate.flag("reconnect", reconnect))
    patience, start = validate.seconds(wait, "wait"), time.monotonic()
    pause, crowded = _PAUSES[0], 0
    while True:
        try:
            off_main_thread(client._dial)
            return client
        except OSError as error:
            if type(error) is PermissionError:
                raise PermissionError(_why_not(to, error)) from None
            crowded += error.errno == errno.EBUSY
            hopeless = isinstance(error, MismatchError) or _is_from_tls(error)
            late = patience is not None and time.monotonic() >= start + patience
            if hopeless or (
                late and not (error.errno == errno.EBUSY and crowded < _TRIES_WHEN_BUSY)
            ):
                raise BrokenError(_why_not(to, error)) from error
        time.sleep(pause)
        pause = min(2 * pause, _PAUSES[1])


def _is_from_tls(error: OSError) -> bool:
    import ssl

    return type(error) in (ssl.SSLError, ssl.SSLCertVerificationError)


def _why_not(to: "Destination", error: Exception) -> str:
    why = getattr(error, "strerror", None) or str(error)
    if isinstance(error, TimeoutError) and not (to.context or to.place.is_local):
        why += " (an engine that serves with ssl= needs it here too)"
    elif getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
        why += " (the engine may be serving without ssl=)"
    return f"can't connect to {to.place}: {why}"


class ConnectedClient(Client):
    """Each connection has a dispatcher of its own. A broken one stays until there is a new one."""

    def __init__(self, to: "Destination", reconnect: bool, info: Info | None = None) -> None:
        self._to, self._reconnect, self._closed = to, reconnect, False
        self._updated_run: bytes | None = None  # the identity of the engine that it last updated
        if info:
            self._info = info
        self._after_fork()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._absence: Fault | None = None  # why this process has had no connection yet
        self._redialing = threading.Lock()  # held by the thread, and never waited for
        self._unwatch: Any = None

    @property
    def _reconnects(self) -> bool:
        return self._reconnect and not self._closed

    async def _aconnect(self) -> Binding:
        """Dialing can take seconds, which an event loop can't spare."""
        from anyio import to_thread

        return await to_thread.run_sync(self._connect, abandon_on_cancel=True)

    def _connect_once(self) -> Binding:
        """In a process that has got this client by a fork or a pickle."""
        with self._lock:
            if self._closed:
                raise Fault.closed("client").exception()
            if not (self._dispatcher or self._absence):
                try:
                    self._dial()
                except OSError as error:
                    self._absence = Fault.broken(_why_not(self._to, error))
                    self._keep_trying()
            if self._binding is None and self._dispatcher:
                raise BrokenError(_UPDATE_LOST)
            if self._binding is None:
                raise (self._absence or Fault.closed("client")).exception()
            return self._binding

    def _dial(self) -> None:
        dispatcher = Dispatcher(self._to.dial())
        if self._unwatch:
            self._unwatch()
        self._unwatch = when_collected(self, on_a_thread(stop, dispatcher))
        has_its_weights = self._updated_run in (None, dispatcher.info.identity)
        # Made first, so that Ctrl-C leaves all three set or none. Only calls need it.
        binding = Binding(dispatcher) if has_its_weights else None
        self._info, self._dispatcher, self._binding = dispatcher.info, dispatcher, binding
        self._watcher = watcher = _Watcher(self)
        dispatcher.watch(watcher)
        if self._closed:  # meanwhile
            dispatcher.close(Fault.closed("client"))
        watcher.ended()

    def _updated(self, dispatcher: Dispatcher, reply: Reply) -> int:
        if not reply.fault:
            self._updated_run = dispatcher.info.identity
            if self._dispatcher is dispatcher:
                self._binding = self._binding or Binding(dispatcher)
            elif self._info.identity != self._updated_run:  # it has been restarted since
                self._binding = None
        return updates.version_from(reply, stacklevel=4)

    @property
    def _is_away(self) -> bool:
        fault = self._dispatcher.fault if self._dispatcher else self._absence
        return self._reconnects and fault is not None and fault.type != "ClosedError"

    def _keep_trying(self) -> None:
        if self._is_away and not self._redialing.locked():
            client = weakref.ref(self)
            Thread("prefetch-reconnect", lambda: _redial(client)).start_soon()

    def _try_again(self) -> bool:
        """Whether it is still away."""
        if not self._redialing.acquire(blocking=False):
            return False
        try:
            if self._is_away:
                self._dial()
        except (OSError, RuntimeError) as error:  # the latter is a want of threads
            self._absence = Fault.broken(f"{_why_not(self._to, error)}; still trying")
            if self._dispatcher and self._is_away:
                self._dispatcher.fault = self._absence
        finally:
            self._redialing.release()
        return self._is_away

    def close(self) -> None:
        super().close()
        if self._dispatcher and not self._dispatcher.forked:
            self._dispatcher.fault = Fault.closed("client")

    def __reduce__(self) -> tuple[Any, ...]:
        if self._to.context:
            raise TypeError("a client with ssl= can't be pickled; call connect() in each process")
        return ConnectedClient, (self._to, self._reconnect, self._info)

    def __repr__(self) -> str:
        state = "reconnecting>" if self._is_away else super().__repr__().partition(" ")[2]
        return f"<prefetch.Client of {self._to.place}, {state}"


class _Watcher:
    def __init__(self, client: ConnectedClient) -> None:
        self._client = weakref.ref(client)

    def updated(self) -> None:
        pass

    def ended(self) -> None:
        if client := self._client():
            with contextlib.suppress(RuntimeError):  # the program is exiting
                client._keep_trying()


def _redial(reference: weakref.ref[ConnectedClient]) -> None:
    pause = _PAUSES[0]
    while True:
        time.sleep(pause)
        if not ((client := reference()) and client._try_again()):
            return
        del client
        pause = min(2 * pause, _PAUSES[1])
