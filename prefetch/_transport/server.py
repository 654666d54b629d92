"""Serves a core to other processes, on one I/O thread that lives as long as the core.

`_lock` guards the selector's registrations, and is held for all reading. An inference thread writes
its replies itself, and may read between two passes, but it never has to wait for this thread.
"""

import logging
import selectors
import socket
import threading
import time
from collections import deque

from prefetch._core.core import Core
from prefetch._data.errors import Fault
from prefetch._data.messages import Request
from prefetch._system import process
from prefetch._system.threads import Thread
from prefetch._transport import frames, handshake
from prefetch._transport.acceptor import Acceptor, ListenerConfig
from prefetch._transport.address import Address, Listening
from prefetch._transport.client import ConnectInfo
from prefetch._transport.connection import Connection
from prefetch._transport.drain import LOOK_EVERY, Drain
from prefetch._transport.engine_lanes import EngineLane, EngineLanes
from prefetch._transport.frames import GOING_AWAY
from prefetch._transport.handshake import VersionPage
from prefetch._transport.sockets import Disconnected, Waker

_RETURN_WITHIN = 0.02  # seconds for which a client's memory may stay lent in vain
_CATCH_UP = 0.01  # seconds that an inference thread waits for a read that is under way
_FAREWELL = 1.0  # seconds for slow clients to read their last answers
_SWEEP_EVERY = 1.0  # seconds, while any handshake could be overdue
_log = logging.getLogger("prefetch")


class SocketServer:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._lock = threading.Lock()
        self._page = VersionPage()
        self._page_lock = threading.Lock()
        self._connections: dict[socket.socket, Connection] = {}
        self._backlogged: deque[Connection] = deque()
        self._owing: set[Connection] = (
            set()
        )  # with loans to return, or loans that they have yet to read
        self._return_at: float | None = None
        self._sweep_at: float | None = None
        self._fault: Fault | None = None
        self._drain: Drain | None = None
        self._lanes: EngineLanes | None = None  # which the inference threads read
        self._cached_lanes: EngineLanes | None = None  # which this server's thread reads

        with process.no_fork:
            self._private = Listening(Address.private())
            self._waker = Waker()
            self._selector = selectors.DefaultSelector()
            self._acceptor = Acceptor(self._selector, self._page, self._admit)
            self._acceptor.open(
                self._private.socket, config := ListenerConfig(b"", handshake.challenge())
            )
            process.fork_aware.add(self)
        self.connect_info = ConnectInfo(self._private.address, config.key, core.info)
        self._selector.register(self._waker, selectors.EVENT_READ)

        core.listen(self)
        core.before_batch = self._catch_up
        self.updated()
        self._thread = Thread("prefetch-server", self._run)
        self._thread.start()

    def add_listener(self, listener: socket.socket, config: ListenerConfig) -> None:
        with self._lock:
            if self._fault:
                listener.close()
            else:
                self._acceptor.open(listener, config)
        self._waker.ring()

    def remove_listener(self, name: bytes) -> None:
        with self._lock:
            self._acceptor.shut(lambda config: config.name == name)
            for connection in [x for x in self._connections.values() if x.config.name == name]:
                connection.tell(frames.Goodbye(Fault.gone("the address is no longer served"), None))
                self._drop(connection)

    def drain(self) -> None:
        """Stops accepting guests and their calls, and closes the engine once they have left.

        It returns at once. The caller bounds the wait, by closing the engine itself.
        """
        Thread("prefetch-helper", self._see_the_guests_off).start()

    def _see_the_guests_off(self) -> None:
        # What has arrived by now counts as accepted, so the lanes and sockets are read first.
        (drain := Drain(self._core)).rows_left()
        with self._lock:
            if self._fault:
                return
            self._acceptor.shut(lambda config: config.guests)
            self._handle(self._selector.select(0))
            for lanes in filter(None, [self._lanes, self._cached_lanes]):
                lanes.refuse_more(GOING_AWAY)
            self._drain = drain
        drain.wait_for_the_answers()
        for guest in self._guests():
            guest.tell(frames.Goodbye(GOING_AWAY, None))
        # A client hangs up when it reads that, which shows that its answers have got there.
        while self._guests():
            time.sleep(LOOK_EVERY)
        self._core.stop()

    def _guests(self) -> list[Connection]:
        return [each for each in list(self._connections.values()) if each.config.guests]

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
                self._page.cell[0] = self._core.version
            connections = list(self._connections.values())
        for connection in connections:
            is_a_nudge = connection.config.local  # whose page has the version
            if connection.wants_updates and not (is_a_nudge and connection.endpoint.unsent):
                connection.tell(frames.Updated(self._core.version))

    def ended(self, fault: Fault) -> None:
        with self._page_lock:
            self._fault = fault
        self._waker.ring()

    def _catch_up(self) -> None:
        """Before the next batch is planned, read the cancellations that have already been sent."""
        # The holder may be in a user's log handler, or wait for a fork, so this gives up soon.
        if self._lock.acquire(timeout=_CATCH_UP):
            try:
                if not self._fault:
                    self._handle([event for event in self._selector.select(0) if event[0].data])
            finally:
                self._lock.release()

    # ---- The I/O thread

    def _run(self) -> None:
        try:
            while not self._fault:
                due = self._return_at
                first = (
                    min(due, self._sweep_at) if due and self._sweep_at else due or self._sweep_at
                )
                events = self._selector.select(first and first - time.monotonic())
                with self._lock:
                    self._handle(events)
                    if self._waker in [key.fileobj for key, _ in events]:
                        self._after_a_wake()
                if due and due <= time.monotonic():
                    self._return_loans()
                if self._sweep_at and self._sweep_at <= time.monotonic():
                    with self._lock:
                        self._sweep()
            with self._lock:
                self._say_goodbye(self._fault)
        finally:
            with self._lock, self._page_lock:
                self._fault = self._fault or Fault.broken("the server failed")
                self._release()
            self._private.remove_its_file()

    def _note_backlog(self, connection: Connection) -> None:
        self._backlogged.append(connection)
        self._waker.ring()

    def _note_return(self, connection: Connection) -> None:
        """Most loans go back with a reply, so the others can wait for a few more to gather."""
        self._owing.add(connection)
        if self._return_at is None:
            self._return_at = time.monotonic() + _RETURN_WITHIN
            self._waker.ring()

    def _after_a_wake(self) -> None:
        self._waker.silence()
        while self._backlogged:
            self._watch(self._backlogged.popleft())

    def _return_loans(self) -> None:
        self._return_at = None
        for connection in self._owing.copy():
            self._owing.discard(connection)
            connection.endpoint.return_loans()
            connection.flush()

    def _handle(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        """An event may be out of date: the other reader can have handled it."""
        for key, mask in events:
            if type(key.data) is EngineLanes:
                self._read_cached_lanes(key.data)
            elif key.data is not None:
                if key.fileobj in self._connections:
                    self._serve(key.data, mask)
            elif key.fileobj is not self._waker:
                self._acceptor.attend_to(key.fileobj)
                if self._sweep_at is None:
                    self._sweep_at = time.monotonic() + _SWEEP_EVERY
                    self._waker.ring()

    def _admit(self, sock: socket.socket, config: ListenerConfig) -> None:
        connection = Connection(
            sock, config, self._core, self._add_lane, self._note_backlog, self._note_return
        )
        with self._page_lock:
            connection.welcome()
            self._connections[sock] = connection
        self._serve(connection, selectors.EVENT_WRITE)

    def _add_lane(self, lane: EngineLane) -> None:
        """Raises `OSError`."""
        if self._drain:
            raise OSError(GOING_AWAY.message)
        if lane.plan.for_calls and self._core.info.cached:
            if self._cached_lanes is None:
                lanes = self._cached_lanes = EngineLanes(listeners=0)
                self._selector.register(lanes, selectors.EVENT_READ, lanes)
            self._cached_lanes.add(lane)
        else:
            self._lanes = self._lanes or EngineLanes(listeners=self._core.replicas)
            self._lanes.add(lane)
            self._core.listen_to(self._lanes)

    def _read_cached_lanes(self, lanes: EngineLanes) -> None:
        for lane, message, _ in lanes.receive():
            if type(message) is Request and (hit := self._core.answer(message)):
                lane.deliver([hit])
            else:
                self._core.post(lane, message)

    def _sweep(self) -> None:
        """Ends handshakes that take too long.

        A connection is never ended for its silence, since its client may only have stalled. If the
        client's machine has gone, TCP's keep-alive ends it.
        """
        now = time.monotonic()
        self._acceptor.dismiss_the_late(now)
        self._sweep_at = now + _SWEEP_EVERY if self._acceptor.unauthenticated else None

    def _serve(self, connection: Connection, mask: int) -> None:
        try:
            if mask & selectors.EVENT_WRITE:
                connection.flush()
                self._watch(connection)
            if mask & selectors.EVENT_READ:
                if self._drain and connection.config.guests:
                    self._drain.read(connection)
                else:
                    connection.read()
        except Exception as error:
            cause = connection.endpoint.write_error or error
            if not isinstance(cause, Disconnected):
                _log.warning("dropped a client: %s: %s", type(cause).__name__, cause)
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        if self._connections.pop(connection.endpoint.socket, None):
            self._selector.unregister(connection.endpoint.socket)
            for lanes in filter(None, [self._lanes, self._cached_lanes]):
                lanes.hang_up(connection)
            connection.close()

    def _watch(self, connection: Connection) -> None:
        if connection.endpoint.socket in self._connections:
            events = selectors.EVENT_WRITE if connection.endpoint.unsent else 0
            if not (events and connection.overloaded):
                events |= selectors.EVENT_READ
            self._selector.modify(connection.endpoint.socket, events, connection)

    def _say_goodbye(self, fault: Fault) -> None:
        goodbye = frames.Goodbye(fault, self._core.last_stats)
        with selectors.DefaultSelector() as slow:
            for sock, connection in self._connections.items():
                lost = frames.Goodbye(Fault.gone(fault.message), None)
                connection.tell(lost if connection.config.guests else goodbye)
                slow.register(sock, selectors.EVENT_WRITE, connection)
            deadline = time.monotonic() + _FAREWELL
            while slow.get_map() and (left := deadline - time.monotonic()) > 0:
                for key, events in slow.select(left):
                    if events & selectors.EVENT_READ:
                        if not _discard_input(key.data.endpoint.socket):
                            slow.unregister(key.fileobj)
                    elif key.data.flush():
                        # Closing TCP with unread input resets it, which loses what is on its way.
                        # So the client, which hangs up when it has read the goodbye, goes first.
                        if key.data.config.local:
                            slow.unregister(key.fileobj)
                        else:
                            slow.modify(key.fileobj, selectors.EVENT_READ, key.data)
        for connection in self._connections.values():
            connection.close()

    def _release(self) -> None:
        self._acceptor.close()
        for sock in self._connections:
            sock.close()
        for lanes in filter(None, [self._lanes, self._cached_lanes]):
            lanes.close()
        self._waker.close()
        self._selector.close()
        self._page.close()
        self._connections = {}
        self._owing.clear()

    def _after_fork(self) -> None:
        self._release()  # or clients would not see the engine's process die


def _discard_input(sock: socket.socket) -> bool:
    """Returns whether more may come."""
    try:
        return bool(sock.recv(1 << 20))
    except OSError as error:
        return isinstance(error, BlockingIOError)
