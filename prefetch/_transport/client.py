"""The channel over a socket.

One thread connects and then receives; another sends what callers could not write at once.
"""

import contextlib
import errno
import logging
import queue
import select
import socket
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._calls.channel import Channel, Receiver
from prefetch._data.errors import Fault, warn_from_thread
from prefetch._data.messages import HINT, Info, Reply, Request, ToEngine
from prefetch._data.stats import Stats
from prefetch._system import process
from prefetch._system.pool import Pool
from prefetch._system.threads import Thread, off_main_thread
from prefetch._transport import frames, handshake
from prefetch._transport.endpoint import Endpoint
from prefetch._transport.lane import ClientLanes
from prefetch._transport.shortcut import Route, Shortcut
from prefetch._transport.sockets import Disconnected
from prefetch._transport.version_page import VersionPage

_RAISE_LIMIT = "raise the limit on open files (ulimit -n) or use fewer clients, then make a new one"
_log = logging.getLogger("prefetch")


class LocalInvitation(msgspec.Struct, frozen=True):
    """What `Engine.client` hands to other processes of this machine."""

    path: str
    secret: bytes
    info: Info
    local = True
    pings = False

    def new_socket(self) -> socket.socket:
        return socket.socket(socket.AF_UNIX)

    def enter(self, sock: socket.socket, given_up: Callable[[], bool] = bool) -> VersionPage | None:
        handshake.tune(sock)
        sock.connect(self.path)
        if given_up():  # before there was a connection to shut down
            raise ConnectionAbortedError
        return handshake.prove(sock, self.secret, local=True)

    def connect(self) -> "SocketChannel":
        try:
            return SocketChannel(self, self.info)
        except OSError as error:
            raise _no_descriptor(error).exception() from error

    def __repr__(self) -> str:
        return f"LocalInvitation({self.path!r})"


def _no_descriptor(error: OSError) -> Fault:
    return Fault.broken(f"could not connect: {error.strerror}; {_RAISE_LIMIT}")


class SocketChannel(Channel):
    pool: Pool

    def __init__(self, route: Route, info: Info | None = None, with_shortcut: bool = True) -> None:
        if info:
            self.info = info
        self.pool = Pool(shared=route.local)
        self._route, self._with_shortcut = route, with_shortcut
        self._to_send: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with process.no_fork:
            sock, wake = route.new_socket(), self._to_send.put
            self._endpoint = Endpoint(sock, frames.FROM_ENGINE, self.pool, self._wake_sender, wake)
            self._new_shortcut()
            self._lanes = ClientLanes(self._endpoint.hand_over) if self.pool.shared else None
            process.fork_aware.add(self)
        self._page: VersionPage | None = None
        self.open_lane = self._lanes.open if self._lanes else None
        self._connected = threading.Event()  # or failed to
        self._readable = select.poll()
        self._stopped = False
        self._fault: Fault | None = None
        self._final_stats: Stats | None = None
        self._sender = Thread("prefetch-send", self._send)
        self._thread = Thread("prefetch-receive", self._live)

    def _new_shortcut(self) -> None:
        with process.no_fork:
            self._shortcut = Shortcut(
                self._route if self._with_shortcut else None, self.pool, self._to_send.put
            )
        self.exchange = self._shortcut.exchange

    # ---- The channel

    def fresh_version(self) -> int | None:
        if self._page is None:
            off_main_thread(self._connected.wait)
        if self._page is None:
            raise (self._fault or Fault.closed("client")).exception()
        return self.version_cell[0]

    def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._thread.start()

    def post(self, message: ToEngine, urgent: bool = False) -> None:
        if type(message) is Request and message.priority == HINT:
            unread = max(len(self._endpoint.outbox), self._endpoint.loans)
            if unread * message.rows.count >= self.info.room_for(message.rows.layout):
                return
            self._shortcut.last_hint = message.id
        self._endpoint.send([message], urgent)

    def stop(self) -> None:
        self._stopped = True
        self._endpoint.hang_up()
        self._shortcut.endpoint.hang_up()

    def close(self, timeout: float | None = None) -> None:
        self.stop()
        if threading.current_thread() not in (self._thread, self._sender):
            self._thread.join()

    def _wake_sender(self, _: object) -> None:
        if self._to_send.empty():
            self._to_send.put(True)

    def _after_fork(self) -> None:
        self._endpoint.socket.close()  # or the engine would not see this process die
        self._shortcut.endpoint.socket.close()
        if self._lanes:
            self._lanes.close()
        self._connected = threading.Event()
        self._connected.set()

    # ---- The sending thread

    def _send(self) -> None:
        endpoint, writable = self._endpoint, select.poll()
        writable.register(endpoint.socket, select.POLLOUT)
        try:
            while self._to_send.get() is not None:
                endpoint.return_loans()
                self._shortcut.return_loans()
                while not endpoint.flush():
                    writable.poll()
                if self._shortcut.replaceable and not self._fault:
                    self._replace_shortcut()
        except Disconnected:  # the receiving thread finds out why
            pass
        except BaseException as error:
            self._fail(Fault.broken("a message to the engine could not be sent", error))

    def _replace_shortcut(self) -> None:
        old = self._shortcut
        old.replaceable = False
        old.endpoint.close()
        with contextlib.suppress(OSError):
            self._new_shortcut()
            self._shortcut.last_hint = old.last_hint
            self._shortcut.last_answered = old.last_answered
            self._shortcut.connect()

    # ---- The receiving thread

    def _live(self) -> None:
        try:
            if self._connect():
                self._receive()
        except BaseException as error:
            self._fail(Fault.broken("the connection to the engine failed", error))
        fault = self._fault = self._fault or self._why_gone(connected=False)
        self._connected.set()
        self._receiver.ended(fault)
        self._endpoint.hang_up()
        self._to_send.put(None)
        if self._sender.ident:
            self._sender.join()
        self._release()

    def _enter(self) -> bool:
        try:
            self._page = self._route.enter(self._endpoint.socket, lambda: self._stopped)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.EBUSY):
                self._fault = _no_descriptor(error)
            return False
        if self._page:
            self.version_cell = self._page.cell
        return True

    def _connect(self) -> bool:
        if not self._enter():
            return False
        self._endpoint.socket.setblocking(False)
        self._wake_sender(None)
        self._sender.start()
        self._connected.set()
        self._shortcut.connect()
        return True

    def _receive(self) -> None:
        self._readable.register(self._endpoint.socket, select.POLLIN)
        if self._lanes:
            self._readable.register(self._lanes.descriptor, select.POLLIN)
        while not self._fault:
            if self._await(None):
                self._read()

    def _await(self, timeout: float | None) -> bool:
        """Whether the connection has something to read."""
        ready = [descriptor for descriptor, _ in self._readable.poll(timeout and 1000 * timeout)]
        if self._lanes and self._lanes.descriptor in ready:
            self._lanes.notify()
        return self._endpoint.socket.fileno() in ready

    def _read(self) -> None:
        try:
            more = True
            while more and not self._fault:
                messages, more = self._endpoint.receive()
                if messages:
                    self._handle(messages)
        except Disconnected:
            self._fail(self._fault or self._why_gone(connected=True))
        except Exception as error:
            self._fail(Fault.broken("the connection to the engine failed", error))

    def _handle(self, messages: frames.Messages) -> None:
        replies = [message for message in messages if type(message) is Reply]
        if not self._page:
            # First, so that streams never see an older version than a caller has. The stats, from
            # which a caller gets it, may overtake the engine's word of an update.
            news = [each.version for each in messages if type(each) is frames.Updated]
            news += [each.value.version for each in replies if type(each.value) is Stats]
            self.version_cell = [max([self.version_cell[0], *news])]
        if replies:
            self._shortcut.last_answered = max(self._shortcut.last_answered, replies[-1].id)
            self._receiver.deliver(replies)
        for message in messages if len(replies) < len(messages) else ():
            match message:
                case frames.Updated():
                    self._receiver.updated()
                case frames.Log(level, text):
                    _log.log(level, "%s", text)
                case frames.Warned(text):
                    warn_from_thread(text)
                case frames.Goodbye(fault, stats):
                    self._final_stats = stats
                    self._fail(fault)

    def _fail(self, fault: Fault) -> None:
        self._fault = self._fault or fault
        self._endpoint.hang_up()

    def _why_gone(self, connected: bool) -> Fault:
        if self._stopped:
            return Fault.closed("client")
        if connected:
            return Fault.broken("the engine's process died, or dropped the connection")
        return Fault.gone("no engine answers: it was closed, or its process died")

    def _release(self) -> None:
        self._shortcut.finish()
        self.pool.close()
        self._endpoint.close()
        self._shortcut.close()
        for each in filter(None, [self._page, self._lanes]):
            each.close()
