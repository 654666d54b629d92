"""An engine's named address."""

import os
import socket
import threading
import warnings
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from prefetch._calls.dispatcher import Dispatcher
from prefetch._data import validate
from prefetch._system import process
from prefetch._system.threads import off_main_thread, refuse_green_threads

if TYPE_CHECKING:
    from prefetch._transport.acceptor import Terms
    from prefetch._transport.places import Listening, Place
    from prefetch._transport.tls import TlsListener

NEEDS_UNIX = "needs Unix sockets, which this platform lacks; only the in-process engine works here"
_IN_THE_CLEAR = (
    "prefetch: {} is served without ssl=, so whoever is on the way can read and change the traffic."
)


class Host(Protocol):
    """The engine's server, in whichever process that is."""

    def add_listener(self, listener: socket.socket, terms: "Terms") -> None:
        """It takes the socket over."""

    def remove_listener(self, name: bytes) -> None: ...


def checked_place(address: Any, context: Any, serving: bool) -> "Place":
    if not hasattr(socket, "AF_UNIX"):
        raise RuntimeError(f"serving {NEEDS_UNIX}")
    refuse_green_threads(sockets=True)
    import ssl

    from prefetch._transport.places import Place

    place = Place.parsed(address)
    if context is None:
        return place
    if not isinstance(context, ssl.SSLContext):
        raise TypeError(f"ssl must be an ssl.SSLContext, got {type(context).__name__}")
    if place.is_local:
        raise ValueError("ssl is for a tcp:// address; a path never leaves this machine")
    if context.protocol == (ssl.PROTOCOL_TLS_CLIENT if serving else ssl.PROTOCOL_TLS_SERVER):
        purpose = "CLIENT_AUTH" if serving else "SERVER_AUTH"
        raise ValueError(f"ssl is the other side's; use create_default_context(Purpose.{purpose})")
    return place


class ServedAddress:
    """The sockets behind a `Server`. They serve on when that is dropped, until the engine ends."""

    _open: ClassVar[set["ServedAddress"]] = set()

    def __init__(self, address: Any, secret: Any, context: Any, allow_update: bool) -> None:
        self.place = place = checked_place(address, context, serving=True)
        from prefetch._transport.acceptor import Terms

        key, allowed = place.key_for(secret, True), validate.flag("allow_update", allow_update)
        self._terms = Terms(os.urandom(8), key, place.is_local, guests=True, allow_update=allowed)
        self._context = context
        self._lock = threading.Lock()  # never taken on the main thread
        self._host: Host | None = None
        self._tls: TlsListener | None = None
        self._inner: Listening | None = None

    @property
    def is_open(self) -> bool:
        return self in self._open

    def open(self, host: Host, dispatcher: Dispatcher) -> None:
        try:
            if not (off_main_thread(self._listen, host, dispatcher) or self._context):
                warnings.warn(_IN_THE_CLEAR.format(self.place), RuntimeWarning, stacklevel=3)
            dispatcher.check()
        except BaseException:
            off_main_thread(self.close)
            raise

    def _listen(self, host: Host, dispatcher: Dispatcher) -> bool:
        """Whether only this machine can reach it."""
        from prefetch._transport.places import Listening, Place
        from prefetch._transport.tls import TlsListener

        with self._lock:
            with process.no_fork:
                process.fork_aware.add(self)
                outer = self._inner = Listening(self.place)
                if self._context:
                    self._inner = Listening(Place.private())
                    self._tls = TlsListener(outer.socket, self._context, self._inner.place.name)
            self.place, self._host = outer.place, host
            self._open.add(self)
            host.add_listener(self._inner.socket, self._terms)
            dispatcher.watch(self)
        return outer.is_private

    def close(self) -> None:
        with self._lock:
            host, self._host = self._host, None
            self.ended()
            if self._tls:
                self._tls.join()
            if host:
                host.remove_listener(self._terms.name)

    def updated(self) -> None:
        pass

    def ended(self) -> None:
        """The engine's server closes its listeners by itself, once it has said goodbye."""
        self._open.discard(self)
        if self._inner:
            self._inner.remove_its_file()
        if self._tls:
            self._tls.stop()

    def _after_fork(self) -> None:
        if self._inner:
            self._inner.socket.close()
        self._open.discard(self)
        self._lock, self._host, self._tls, self._inner = threading.Lock(), None, None, None
