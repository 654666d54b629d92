"""The channel to a named address. It takes a long silence for the end of its connection."""

import errno
import os
import socket
import ssl
import struct
import time
from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._data.errors import Fault
from prefetch._system import process
from prefetch._system.threads import Thread
from prefetch._transport import frames, guests, handshake
from prefetch._transport.client import SocketChannel
from prefetch._transport.frames import PING_EVERY, SILENCE
from prefetch._transport.places import Place
from prefetch._transport.tls import Tunnel
from prefetch._transport.version_page import VersionPage

_LONGEST_WELCOME = 1 << 20
_CREDENTIALS = struct.Struct("iII")  # Linux's: a process, its user and its group


class Destination(msgspec.Struct, frozen=True):
    place: Place
    key: bytes
    context: ssl.SSLContext | None

    def __repr__(self) -> str:
        return f"Destination({self.place})"

    def dial(self) -> "NamedChannel":
        """Blocks. Raises `OSError`."""
        *earlier, last = [_Route(self, *each) for each in self.place.routes()]
        for route in earlier:
            try:
                return NamedChannel(route)
            except (PermissionError, handshake.MismatchError, ssl.SSLError):
                raise
            except OSError:
                continue
        return NamedChannel(last)


class _Route(msgspec.Struct):
    to: Destination
    family: int
    address: Any
    far_end: socket.socket | None = None  # the tunnel's, of the newest socket
    pings = True

    @property
    def local(self) -> bool:
        return self.to.place.is_local

    def new_socket(self) -> socket.socket:
        if self.to.context is None:
            return socket.socket(self.family)
        near, self.far_end = socket.socketpair()
        return near

    def enter(self, sock: socket.socket, _: Callable[[], bool] = bool) -> VersionPage | None:
        handshake.tune(sock)
        if self.to.context and self.far_end:
            tunnel = self._open_tunnel(self.to.context, self.far_end)
            try:
                return handshake.prove(sock, self.to.key, local=False)
            except ConnectionResetError as error:
                raise tunnel.alert or error from None
        sock.connect(self.address)
        if self.local and _user_behind(sock, self.address) != os.geteuid():
            raise PermissionError("it belongs to another user")
        return handshake.prove(sock, self.to.key, self.local)

    def _open_tunnel(self, context: ssl.SSLContext, plain: socket.socket) -> Tunnel:
        try:
            with process.no_fork, socket.socket(self.family) as sock:
                handshake.tune(sock)
                secure = context.wrap_socket(sock, server_hostname=self.to.place.name)
                tunnel = Tunnel(secure, plain)
        except BaseException:
            plain.close()
            raise
        try:
            secure.settimeout(SILENCE)
            secure.connect(self.address)
            Thread("prefetch-tunnel", tunnel.run).start()
        except BaseException:
            secure.close()
            plain.close()
            raise
        return tunnel


def _user_behind(sock: socket.socket, path: str) -> int:
    if not hasattr(socket, "SO_PEERCRED"):
        return os.lstat(path).st_uid
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


class NamedChannel(SocketChannel):
    """It is connected once it is made."""

    def __init__(self, route: _Route) -> None:
        super().__init__(route, with_shortcut=route.to.context is None)
        self._place, sock = route.to.place, self._endpoint.socket
        try:
            sock.settimeout(SILENCE)
            self._page = route.enter(sock)
            welcome = _welcome_on(sock)
        except BaseException:
            self._release()
            raise
        self.info = msgspec.structs.replace(welcome.info, key_scope=os.urandom(16))
        self.version_cell = self._page.cell if self._page else [welcome.version]
        self._allow_update = welcome.allow_update
        self._pinged, self._unanswered = time.monotonic(), 0

    def fresh_version(self) -> int | None:
        return self.version_cell[0] if self._page else None

    def snapshot(self, weights: dict[str, Any]) -> dict[str, Any]:
        if not self._allow_update:
            raise guests.NO_UPDATES.exception()
        return super().snapshot(weights)

    def _enter(self) -> bool:
        return True

    def _await(self, timeout: float | None) -> bool:
        """Pings are counted, not seconds, since this process may be the one that has stalled."""
        if ready := super()._await(PING_EVERY):
            self._unanswered = 0
        elif self._unanswered * PING_EVERY >= SILENCE:
            self._fail(Fault.broken(f"{self._place} has been silent for {SILENCE:g} s"))
        if (now := time.monotonic()) >= self._pinged + PING_EVERY:
            self._pinged, self._unanswered = now, self._unanswered + 1
            self._endpoint.send([], urgent=True)
        return ready

    def _why_gone(self, connected: bool) -> Fault:
        if self._stopped:
            return Fault.closed("client")
        return Fault.broken(f"the connection to {self._place} was lost")


def _welcome_on(sock: socket.socket) -> frames.Welcome:
    size = int.from_bytes(handshake.exactly(sock, 8), "little")
    try:
        data = handshake.exactly(sock, size) if size <= _LONGEST_WELCOME else b""
        return msgspec.msgpack.decode(data, type=tuple[frames.Welcome])[0]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OSError(errno.EPROTO, f"its first message is malformed: {error}") from None
