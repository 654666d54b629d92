"""The listening sockets, and the connections that have yet to prove that they hold the key.

All of it runs under the server's lock. Nothing here blocks, so a silent peer holds up nobody.
"""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Callable

import msgspec

from prefetch._system import process
from prefetch._transport import handshake, sockets
from prefetch._transport.handshake import VersionPage


class ListenerConfig(msgspec.Struct, frozen=True):
    """What holds for the clients that come in by one listening socket."""

    name: bytes  # by which the listener is removed
    key: bytes
    local: bool = True  # they can share memory
    guests: bool = False  # they came by a named address, and not by the owner's invitation
    allow_update: bool = True

    def __repr__(self) -> str:
        return f"ListenerConfig({self.name!r})"


class _Unauthenticated(msgspec.Struct):
    config: ListenerConfig
    greeting: bytes
    deadline: float
    answer: bytes = b""


class Acceptor:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        page: VersionPage,
        admit: Callable[[socket.socket, ListenerConfig], None],
    ) -> None:
        self._selector, self._page, self._admit = selector, page, admit
        self._listeners: dict[socket.socket, ListenerConfig] = {}
        self.unauthenticated: dict[socket.socket, _Unauthenticated] = {}  # the oldest first
        self._spare = socket.socket(socket.AF_UNIX)  # makes room to turn a client away

    def open(self, listener: socket.socket, config: ListenerConfig) -> None:
        listener.setblocking(False)
        self._listeners[listener] = config
        self._selector.register(listener, selectors.EVENT_READ)

    def shut(self, is_meant: Callable[[ListenerConfig], bool]) -> None:
        for sock in [sock for sock, config in self._listeners.items() if is_meant(config)]:
            self._selector.unregister(sock)
            del self._listeners[sock]
            sock.close()
        for sock in [sock for sock, each in self.unauthenticated.items() if is_meant(each.config)]:
            self._dismiss(sock)

    def attend_to(self, sock: object) -> None:
        if isinstance(sock, socket.socket) and sock in self._listeners:
            with process.no_fork:
                self._accept(sock)
        elif isinstance(sock, socket.socket) and sock in self.unauthenticated:
            self._examine(sock)

    def dismiss_the_late(self, now: float) -> None:
        for sock in [sock for sock, each in self.unauthenticated.items() if each.deadline < now]:
            self._dismiss(sock)

    def close(self) -> None:
        for sock in self._spare, *self._listeners, *self.unauthenticated:
            sock.close()
        self._listeners, self.unauthenticated = {}, {}

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            self._turn_one_away(listener)
            return
        if len(self.unauthenticated) >= sockets.MOST_HANDSHAKES:
            self._dismiss(next(iter(self.unauthenticated)), handshake.BUSY_VERDICT)
        sock.setblocking(False)
        config = self._listeners[listener]
        greeting = handshake.greeting(config.key)
        deadline = time.monotonic() + sockets.PATIENCE
        self.unauthenticated[sock] = _Unauthenticated(config, greeting, deadline)
        self._selector.register(sock, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # gone already, which the next read finds out
            sockets.tune(sock)
            sock.send(greeting)

    def _turn_one_away(self, listener: socket.socket) -> None:
        """Out of descriptors. The oldest peer in a handshake makes way, or the newcomer is told."""
        if self.unauthenticated:
            self._dismiss(next(iter(self.unauthenticated)), handshake.BUSY_VERDICT)
            return
        self._spare.close()
        try:
            with listener.accept()[0] as sock:
                sock.send(handshake.BUSY_GREETING)
        except OSError:  # another thread has taken the room
            time.sleep(0.01)
        with contextlib.suppress(OSError):
            self._spare = socket.socket(socket.AF_UNIX)

    def _examine(self, sock: socket.socket) -> None:
        peer, config = self.unauthenticated[sock], self.unauthenticated[sock].config
        try:
            peer.answer += (more := sock.recv(handshake.ANSWER.size - len(peer.answer)))
            if not (more and handshake.may_become_an_answer(peer.answer)):
                return self._dismiss(sock)
            if len(peer.answer) < handshake.ANSWER.size:
                return None
            is_in, verdict = handshake.verdict(config.key, peer.greeting, peer.answer)
            if not is_in:
                return self._dismiss(sock, verdict)
            if config.local:
                socket.send_fds(sock, [verdict], [self._page.file.fileno()])
            else:
                sock.send(verdict)
            self._admit(sock, config)
        except BlockingIOError:
            return None
        except OSError as error:
            busy = error.errno == errno.ETOOMANYREFS
            return self._dismiss(sock, handshake.BUSY_VERDICT if busy else b"")
        del self.unauthenticated[sock]
        return None

    def _dismiss(self, sock: socket.socket, verdict: bytes = b"") -> None:
        self._selector.unregister(sock)
        with contextlib.suppress(OSError):
            sock.send(verdict)
        sock.close()
        del self.unauthenticated[sock]
