"""The listening sockets, and the connections that have yet to prove that they hold the key.

All of it runs under the server's lock. Nothing here blocks, so a stranger holds up nobody.
"""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Callable

import msgspec

from prefetch._system import process
from prefetch._transport import handshake
from prefetch._transport.version_page import VersionPage

MOST_STRANGERS = 256  # the oldest makes way
PATIENCE = 10.0  # seconds for a handshake


class Door(msgspec.Struct, frozen=True):
    """The terms for those who come in by one listening socket."""

    name: bytes
    key: bytes
    local: bool = True  # they can share memory
    guests: bool = False  # they came by a named address, and not by the owner's invitation
    allow_update: bool = True

    def __repr__(self) -> str:
        return f"Door({self.name!r})"


class _Stranger(msgspec.Struct):
    door: Door
    greeting: bytes
    deadline: float
    answer: bytes = b""


class Lobby:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        page: VersionPage,
        admit: Callable[[socket.socket, Door], None],
    ) -> None:
        self._selector, self._page, self._admit = selector, page, admit
        self._doors: dict[socket.socket, Door] = {}
        self.strangers: dict[socket.socket, _Stranger] = {}  # the oldest first
        self._spare = socket.socket(socket.AF_UNIX)  # makes room to turn a client away

    def open(self, listener: socket.socket, door: Door) -> None:
        listener.setblocking(False)
        self._doors[listener] = door
        self._selector.register(listener, selectors.EVENT_READ)

    def shut(self, name: bytes) -> None:
        for sock in [sock for sock, door in self._doors.items() if door.name == name]:
            self._selector.unregister(sock)
            del self._doors[sock]
            sock.close()
        for sock in [sock for sock, each in self.strangers.items() if each.door.name == name]:
            self._dismiss(sock)

    def attend_to(self, sock: object) -> None:
        if isinstance(sock, socket.socket) and sock in self._doors:
            with process.no_fork:
                self._accept(sock)
        elif isinstance(sock, socket.socket) and sock in self.strangers:
            self._examine(sock)

    def dismiss_the_late(self, now: float) -> None:
        for sock in [sock for sock, each in self.strangers.items() if each.deadline < now]:
            self._dismiss(sock)

    def close(self) -> None:
        for sock in self._spare, *self._doors, *self.strangers:
            sock.close()
        self._doors, self.strangers = {}, {}

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            self._turn_one_away(listener)
            return
        if len(self.strangers) >= MOST_STRANGERS:
            self._dismiss(next(iter(self.strangers)), handshake.BUSY_VERDICT)
        sock.setblocking(False)
        door = self._doors[listener]
        greeting = handshake.greeting(door.key)
        self.strangers[sock] = _Stranger(door, greeting, time.monotonic() + PATIENCE)
        self._selector.register(sock, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # gone already, which the next read finds out
            handshake.tune(sock)
            sock.send(greeting)

    def _turn_one_away(self, listener: socket.socket) -> None:
        """Out of descriptors. The oldest stranger makes way, or else the newcomer is told."""
        if self.strangers:
            self._dismiss(next(iter(self.strangers)), handshake.BUSY_VERDICT)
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
        stranger, door = self.strangers[sock], self.strangers[sock].door
        try:
            stranger.answer += (more := sock.recv(handshake.ANSWER.size - len(stranger.answer)))
            if not (more and handshake.may_become_an_answer(stranger.answer)):
                return self._dismiss(sock)
            if len(stranger.answer) < handshake.ANSWER.size:
                return None
            is_in, verdict = handshake.verdict(door.key, stranger.greeting, stranger.answer)
            if not is_in:
                return self._dismiss(sock, verdict)
            if door.local:
                socket.send_fds(sock, [verdict], [self._page.file.fileno()])
            else:
                sock.send(verdict)
            self._admit(sock, door)
        except BlockingIOError:
            return None
        except OSError as error:
            busy = error.errno == errno.ETOOMANYREFS
            return self._dismiss(sock, handshake.BUSY_VERDICT if busy else b"")
        del self.strangers[sock]
        return None

    def _dismiss(self, sock: socket.socket, verdict: bytes = b"") -> None:
        self._selector.unregister(sock)
        with contextlib.suppress(OSError):
            sock.send(verdict)
        sock.close()
        del self.strangers[sock]
