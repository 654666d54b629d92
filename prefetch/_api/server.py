"""An engine's named address, and what `serve` returns."""

import os
import socket
import threading
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from prefetch._api.handle import Handle
from prefetch._calls.binding import Binding
from prefetch._calls.channel import Channel
from prefetch._data import validate
from prefetch._system import process
from prefetch._system.process import ClosedByWith, has_unix_sockets
from prefetch._system.signals import reraise_interruption
from prefetch._system.threads import off_main_thread, refuse_green_threads

if TYPE_CHECKING:  # The transport needs POSIX, so it is imported only when it is used.
    from prefetch._transport.acceptor import ListenerConfig
    from prefetch._transport.address import Address, Listening
    from prefetch._transport.openpi import OpenpiServer
    from prefetch._transport.tls import TlsListener

NEEDS_UNIX = "needs Unix sockets, which this platform lacks; only the in-process engine works here"
_IN_THE_CLEAR = (
    "{} {}, so whoever is on the way could read and change the traffic; pass ssl= a context, "
    "with wss:// for ws://, or ssl=False if the network is encrypted already (for prefetch serve, "
    "--cert or --plaintext)"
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
    if not has_unix_sockets():
        raise RuntimeError(f"serving {NEEDS_UNIX}")
    refuse_green_threads(sockets=True)
    import ssl

    from prefetch._transport.address import Address

    parsed = Address.parsed(address)
    if parsed.is_websocket and not serving:
        raise ValueError(f"{parsed} is for openpi-client; connect needs a path, or tcp://host:port")
    if parsed.is_websocket and (parsed.scheme == "wss") != bool(context):
        raise ValueError(f"wss:// goes with ssl= or --cert, and ws:// without; got {parsed}")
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
        raise ValueError("ssl is for a tcp:// or wss:// address; a path never leaves this machine")
    if context.protocol == (ssl.PROTOCOL_TLS_CLIENT if serving else ssl.PROTOCOL_TLS_SERVER):
        purpose = "CLIENT_AUTH" if serving else "SERVER_AUTH"
        raise ValueError(f"ssl is the other side's; use create_default_context(Purpose.{purpose})")
    return parsed


class _Caller(Handle):
    """Makes the robots' calls. The engine itself would never close when its user dropped it."""

    def __init__(self, channel: Channel) -> None:
        self._binding = Binding(channel)

    def _connect(self) -> Binding:
        assert self._binding
        return self._binding


class ServedAddress:
    """The sockets behind a `Server`. They serve on when that is dropped, until the engine ends."""

    _open: ClassVar[set["ServedAddress"]] = set()

    def __init__(
        self, address: Any, secret: Any, context: Any, allow_update: bool, metadata: Any = None
    ) -> None:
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
        if address.is_websocket:
            if allow_update:
                raise ValueError(
                    "openpi's protocol has no updates; serve a second address for them"
                )
            from prefetch._data.openpi import greeting
            from prefetch._transport.openpi import OpenpiServer  # It raises without the extra.

            first = greeting({} if metadata is None else metadata)
            self._serve_robots = partial(OpenpiServer, context or None, self._config.key, first)
        elif metadata is not None:
            raise ValueError("metadata is for openpi's clients, at a ws:// or wss:// address")
        self._after_fork()

    def _after_fork(self) -> None:
        self._open.discard(self)
        self._lock = threading.Lock()  # The main thread never takes it.
        self._host: Host | None = None
        self._tls: TlsListener | None = None
        self._robots: OpenpiServer | None = None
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
            self.address = outer.address
            self._open.add(self)
            if self.address.is_websocket:
                self._robots = self._serve_robots(outer.socket, _Caller(channel).ainfer)
            else:
                if self._context:
                    from prefetch._transport.tls import TlsListener

                    self._inner = Listening(Address.private())
                    self._tls = TlsListener(outer.socket, self._context, self._inner.address.name)
                self._host = host
                host.add_listener(self._inner.socket, self._config)
            channel.watch(self)

    def close(self) -> None:
        with self._lock:
            host, self._host = self._host, None
            self.ended()
            if self._tls:
                self._tls.join()
            if self._robots:
                self._robots.close()
            if host:
                host.remove_listener(self._config.name)

    def drain(self, timeout: float) -> None:
        """Gives up the address. Robots are no guests of the engine's, so it waits for them here."""
        self.ended()
        if self._robots:
            self._robots.join(timeout)

    def updated(self) -> None:
        pass

    def ended(self) -> None:
        """The engine's server closes its listeners by itself, once it has said goodbye."""
        self._open.discard(self)
        if self._inner:
            self._inner.remove_its_file()
        if self._tls:
            self._tls.stop()
        if self._robots:
            self._robots.stop()


class Server(ClosedByWith):
    """Lets other programs `connect` to an engine. Made by `Engine.serve`.

    It is a context manager. Otherwise it serves until its engine closes, even if it is dropped.
    """

    def __init__(self, served: ServedAddress, owner: object) -> None:
        self._served, self._owner = served, owner  # It keeps the engine open.

    @property
    def address(self) -> str:
        """What to give a client. It has the real port, where 0 was asked for."""
        return str(self._served.address)

    def close(self) -> None:
        """Stops listening, and ends the connections that came this way. The engine goes on."""
        off_main_thread(self._served.close)
        self._owner = None

    def __repr__(self) -> str:
        return f"<prefetch.Server at {self.address}{'' if self._served.is_open else ', closed'}>"
