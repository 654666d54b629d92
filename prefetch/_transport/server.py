"""Serves a core to other processes, on one I/O thread that lives as long as the core.

`_lock` guards the selector's registrations, and is held for all reading and flushing.
"""

import contextlib
import errno
import logging
import os
import secrets
import selectors
import socket
import sys
import tempfile
import threading
import time
from collections import deque

from prefetch._core.core import Core
from prefetch._data.errors import Fault
from prefetch._system import process
from prefetch._system.threads import Thread
from prefetch._transport import frames, handshake
from prefetch._transport.client import Address
from prefetch._transport.connection import Connection
from prefetch._transport.sockets import Disconnected

_MOST_UNAUTHENTICATED = 256  # connections; the oldest makes way
_RETURN_WITHIN = 0.02  # seconds for which a client's memory may stay lent in vain
_FAREWELL = 1.0  # seconds for slow clients to read their last answers
_log = logging.getLogger("prefetch")


class Server:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._lock = threading.Lock()
        self._page = handshake.VersionPage()
        self._page_lock = threading.Lock()
        self._unauthenticated: dict[socket.socket, tuple[bytes, bytearray]] = {}
        self._connections: dict[socket.socket, Connection] = {}
        self._backlogged: deque[Connection] = deque()
        self._owing: set[Connection] = set()  # with loans to return
        self._return_at: float | None = None
        self._fault: Fault | None = None

        # On Linux the name is abstract, so that not even SIGKILL leaves a file behind.
        name = f"prefetch-{secrets.token_hex(12)}"
        path = f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
        self.invitation = Address(path, handshake.challenge(), core.info)
        with process.no_fork:
            self._listener = socket.socket(socket.AF_UNIX)
            self._spare = socket.socket(socket.AF_UNIX)  # makes room to turn a client away
            self._woken, self._waker = socket.socketpair()
            self._selector = selectors.DefaultSelector()
            process.fork_aware.add(self)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        for sock in self._listener, self._woken, self._waker:
            sock.setblocking(False)
        for sock in self._listener, self._woken:
            self._selector.register(sock, selectors.EVENT_READ)

        core.listen(self)
        core.before_batch = self._catch_up
        self.updated()
        self._thread = Thread("prefetch-server", self._live)
        self._thread.start()

    def join(self) -> None:
        """Returns when the core has ended, and the clients have been told."""
        self._thread.join()

    def forward_log(self, level: int, text: str) -> None:
        self._tell_the_owner(frames.Log(level, text))

    def _tell_the_owner(self, message: object) -> None:
        for connection in list(self._connections.values()):
            if connection.wants_logs and not connection.overloaded:
                connection.tell(message)

    # ---- The core's news

    def warned(self, message: str) -> None:
        self._tell_the_owner(frames.Warned(message))

    def updated(self) -> None:
        with self._page_lock:
            if not self._fault:
                self._page.write(self._core.version)
        for connection in list(self._connections.values()):
            # It's only a nudge: the page has the version.
            if connection.wants_updates and not connection.endpoint.backlogged:
                connection.tell(frames.Updated())

    def ended(self, fault: Fault) -> None:
        with self._page_lock:
            self._fault = fault
        self._wake()

    def _catch_up(self) -> None:
        """Before the next batch is planned, read the cancellations that have already been sent."""
        with self._lock:
            if not self._fault:
                self._handle(self._selector.select(0))

    # ---- The I/O thread

    def _live(self) -> None:
        try:
            while not self._fault:
                due = self._return_at
                events = self._selector.select(due and due - time.monotonic())
                with self._lock:
                    self._handle(events)
                    if self._woken in [key.fileobj for key, _ in events]:
                        self._after_a_wake()
                if due and due <= time.monotonic():
                    self._return_loans()
            with self._lock:
                self._say_goodbye(self._fault)
        finally:
            with self._lock, self._page_lock:
                self._fault = self._fault or Fault.broken("the server failed")
                self._release()
            if not self.invitation.path.startswith("\0"):
                os.unlink(self.invitation.path)

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # full, so it will wake anyway; or closed
            self._waker.send(b"!")

    def _note_backlog(self, connection: Connection) -> None:
        self._backlogged.append(connection)
        self._wake()

    def _note_return(self, connection: Connection) -> None:
        """Most loans go back with a reply, so the others can wait for a few more to gather."""
        self._owing.add(connection)
        if self._return_at is None:
            self._return_at = time.monotonic() + _RETURN_WITHIN
            self._wake()

    def _after_a_wake(self) -> None:
        self._woken.recv(4096)
        while self._backlogged:
            self._watch(self._backlogged.popleft())

    def _return_loans(self) -> None:
        self._return_at = None
        while self._owing:
            self._owing.pop().endpoint.return_loans()

    def _handle(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        """An event may be out of date: the other reader can have handled it."""
        for key, mask in events:
            if key.data is not None:
                if key.fileobj in self._connections:
                    self._serve(key.data, mask)
            elif key.fileobj is self._listener:
                with process.no_fork:
                    self._accept()
            elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._unauthenticated:
                self._examine(key.fileobj)

    def _serve(self, connection: Connection, mask: int) -> None:
        try:
            if mask & selectors.EVENT_WRITE:
                connection.endpoint.flush()
                self._watch(connection)
            if mask & selectors.EVENT_READ:
                connection.read()
        except Exception as error:
            if not isinstance(error, Disconnected):
                _log.warning("dropped a client: %s: %s", type(error).__name__, error)
            self._selector.unregister(connection.endpoint.socket)
            del self._connections[connection.endpoint.socket]
            connection.close()

    def _watch(self, connection: Connection) -> None:
        if connection.endpoint.socket in self._connections:
            events = selectors.EVENT_WRITE if connection.endpoint.backlogged else 0
            if not (events and connection.overloaded):
                events |= selectors.EVENT_READ
            self._selector.modify(connection.endpoint.socket, events, connection)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            self._turn_one_away()
            return
        if len(self._unauthenticated) >= _MOST_UNAUTHENTICATED:
            self._dismiss(next(iter(self._unauthenticated)), busy=True)
        sock.setblocking(False)
        self._unauthenticated[sock] = handshake.challenge(), bytearray()
        self._selector.register(sock, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # gone already, which the next read finds out
            handshake.widen_buffer(sock)
            sock.send(self._unauthenticated[sock][0])

    def _turn_one_away(self) -> None:
        """Out of descriptors. The oldest stranger makes way, or else the newcomer is told."""
        if self._unauthenticated:
            self._dismiss(next(iter(self._unauthenticated)), busy=True)
            return
        self._spare.close()
        try:
            with self._listener.accept()[0] as sock:
                sock.send(handshake.BUSY)
        except OSError:  # another thread has taken the room
            time.sleep(0.01)
        with contextlib.suppress(OSError):
            self._spare = socket.socket(socket.AF_UNIX)

    def _examine(self, sock: socket.socket) -> None:
        challenge, answer = self._unauthenticated[sock]
        try:
            received = sock.recv(2 * handshake.SIZE - len(answer))
            answer += received
            if received and len(answer) < 2 * handshake.SIZE:
                return
            secret = self.invitation.secret
            if handshake.admit(sock, secret, challenge, bytes(answer), self._page):
                connection = Connection(sock, self._core, self._note_backlog, self._note_return)
                self._connections[sock] = connection
                del self._unauthenticated[sock]
                self._watch(connection)
                return
        except BlockingIOError:
            return
        except OSError as error:
            return self._dismiss(sock, busy=error.errno == errno.ETOOMANYREFS)
        self._dismiss(sock)

    def _dismiss(self, sock: socket.socket, busy: bool = False) -> None:
        self._selector.unregister(sock)
        if busy:
            with contextlib.suppress(OSError):
                sock.send(handshake.BUSY)
        sock.close()
        del self._unauthenticated[sock]

    def _say_goodbye(self, fault: Fault) -> None:
        goodbye = frames.Goodbye(fault, self._core.last_stats)
        with selectors.DefaultSelector() as slow:
            for sock, connection in self._connections.items():
                connection.tell(goodbye)
                slow.register(sock, selectors.EVENT_WRITE, connection.endpoint)
            deadline = time.monotonic() + _FAREWELL
            while slow.get_map() and (left := deadline - time.monotonic()) > 0:
                for key, _ in slow.select(left):
                    with contextlib.suppress(Disconnected):
                        if not key.data.flush():
                            continue
                    slow.unregister(key.fileobj)
        for connection in self._connections.values():
            connection.close()

    def _release(self) -> None:
        for sock in (
            self._listener,
            self._spare,
            self._woken,
            self._waker,
            *self._unauthenticated,
            *self._connections,
        ):
            sock.close()
        self._selector.close()
        self._page.close()
        self._connections = {}
        self._owing.clear()

    def _after_fork(self) -> None:
        self._release()  # or clients would not see the engine's process die
