"""An engine's named address, and what `serve` returns."""

import os
import socket
import threading
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from prefetch._calls.channel import Channel
from prefetch._data import validate
from prefetch._system import process
from prefetch._system.process import ClosedByWith
from prefetch._system.signals import reraise_interruption
from prefetch._system.threads import off_main_thread, refuse_green_threads

if TYPE_CHECKING:  # The transport needs POSIX, so it is imported only when it is used.
    from prefetch._transport.acceptor import ListenerConfig
    from prefetch._transport.address import Address, Listening
    from prefetch._transport.tls import TlsListener

NEEDS_UNIX = "needs Unix sockets, which this platform lacks; only the in-process engine works here"
_IN_THE_CLEAR = (
    "{} {}, so whoever is on the way could read and change the traffic; pass ssl= a context, or "
    "ssl=False if the network is encrypted already (for prefetch serve, --cert or --plaintext)"
)


class Host(Protocol):
    """The engine's server, in whichever process that is."""

    def add_listener(self, listener: socket.socket, config: "ListenerConfig") -> None:
        """It takes the socket over."""

    def remove_listener(self, name: bytes) -> None: ...

    def drain(self) -> None:
        """Begins to close the engine, which first answers what it has accepted from its guests."""


def checked_address(address: Any, context: Any, serving: bool) -> "Address":
    """Parses an address, and raises if it, the context and the platform don't go together."""
    if not hasattr(socket, "AF_UNIX"):
        raise RuntimeError(f"serving {NEEDS_UNIX}")
    refuse_green_threads(sockets=True)
    import ssl

    from prefetch._transport.address import Address

    parsed = Address.parsed(address)
    if context is None:
        parsed = parsed._replace(loopback_only=True)
        try:
            parsed.routes()
        except OSError as error:
            reraise_interruption(error)
            is_unknown = isinstance(error, socket.gaierror)
            why = "does not resolve, and may be" if is_unknown else "is"
            raise ValueError(_IN_THE_CLEAR.format(parsed, f"{why} beyond loopback")) from None
    if context is None or context is False:
        return parsed
    if not isinstance(context, ssl.SSLContext):
        raise TypeError(f"ssl must be an ssl.SSLContext or False, got {type(context).__name__}")
    if parsed.is_local:
        raise ValueError("ssl is for a tcp:// address; a path never leaves this machine")
    if context.protocol == (ssl.PROTOCOL_TLS_CLIENT if serving else ssl.PROTOCOL_TLS_SERVER):
        purpose = "CLIENT_AUTH" if serving else "SERVER_AUTH"
        raise ValueError(f"ssl is the other side's; use create_default_context(Purpose.{purpose})")
    return parsed


class ServedAddress:
    """The sockets behind a `Server`. They serve on when that is dropped, until the engine ends."""

    _open: ClassVar[set["ServedAddress"]] = set()

    def __init__(self, address: Any, secret: Any, context: Any, allow_update: bool) -> None:
        """Only checks its arguments."""
        self.address = address = checked_address(address, context, serving=True)
        from prefetch._transport.acceptor import ListenerConfig

        self._config = ListenerConfig(
            name=os.urandom(8),
            key=address.key_for(secret, serving=True),
            local=address.is_local,
            guests=True,
            allow_update=validate.flag("allow_update", allow_update),
        )
        self._context = context
        self._after_fork()

    def _after_fork(self) -> None:
        self._open.discard(self)
        self._lock = threading.Lock()  # The main thread never takes it.
        self._host: Host | None = None
        self._tls: TlsListener | None = None
        self._inner: Listening | None = None  # the engine's own socket, behind any TLS

    @property
    def is_open(self) -> bool:
        return self in self._open

    def open(self, host: Host, channel: Channel) -> None:
        try:
            off_main_thread(self._listen, host, channel)
            channel.check()
        except BaseException:
            off_main_thread(self.close)
            raise

    def _listen(self, host: Host, channel: Channel) -> None:
        from prefetch._transport.address import Address, Listening

        with self._lock:
            process.fork_aware.add(self)
            outer = self._inner = Listening(self.address)
            if self._context:
                from prefetch._transport.tls import TlsListener

                self._inner = Listening(Address.private())
                self._tls = TlsListener(outer.socket, self._context, self._inner.address.name)
            self.address, self._host = outer.address, host
            self._open.add(self)
            host.add_listener(self._inner.socket, self._config)
            channel.watch(self)

    def close(self) -> None:
        with self._lock:
            host, self._host = self._host, None
            self.ended()
            if self._tls:
                self._tls.join()
            if host:
                host.remove_listener(self._config.name)

    def updated(self) -> None:
        pass

    def ended(self) -> None:
        """The engine's server closes its listeners by itself, once it has said goodbye."""
        self._open.discard(self)
        if self._inner:
            self._inner.remove_its_file()
        if self._tls:
            self._tls.stop()


class Server(ClosedByWith):
    """Lets other programs `connect` to an engine. Made by `Engine.serve`.

    It is a context manager. Otherwise it serves until its engine closes, even if it is dropped.
    """

    def __init__(self, served: ServedAddress, owner: object) -> None:
        self._served, self._owner = served, owner  # It keeps the engine open.

    @property
    def address(self) -> str:
        """What to give `connect`. It has the real port, where 0 was asked for."""
        return str(self._served.address)

    def close(self) -> None:
        """Stops listening, and ends the connections that came this way. The engine goes on."""
        off_main_thread(self._served.close)
        self._owner = None

    def __repr__(self) -> str:
        return f"<prefetch.Server at {self.address}{'' if self._served.is_open else ', closed'}>"
