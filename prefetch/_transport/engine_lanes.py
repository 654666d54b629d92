"""The engine's ends of the lanes.

The inference threads listen to them directly. A thread in between would cost each request a second
wake-up, which on a busy machine takes a core from the callers. The exception is a call that the
cache may answer. That must not wait for a pass, so the server's thread reads its lane.
"""

import ctypes
import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from select import POLLIN
from time import perf_counter
from typing import Any, Protocol

import msgspec

from prefetch._calls.admission import Posted
from prefetch._core.items import Peer
from prefetch._data.errors import Fault
from prefetch._data.messages import Cancel, Promote, Reply, Request
from prefetch._system import process
from prefetch._system.memory import Segment
from prefetch._system.signals import Bell
from prefetch._transport import frames
from prefetch._transport.lane import (
    BYTES,
    ELSEWHERE,
    LENGTH,
    MOST_SLOTS,
    PROMOTED,
    RETURNED,
    Plan,
    slots_in,
    write,
)
from prefetch._transport.sharing import Borrower
from prefetch._transport.sockets import (
    NO_SIGNAL,
    Disconnected,
    Waker,
    hang_up,
    receive_at_once,
    send_bytes,
)

Screen = Callable[[Any], Any] | None  # gives what to post in a guest's message's place
_LONGEST_PLAN = 256  # bytes
_TIMESPEC = struct.Struct("ll")
_WAKER_IS_READY = 3  # the index of its events that came, in `_Sleeper.either`


class Connection(Protocol):
    """What a lane belongs to. It takes the replies that fit no slot."""

    def deliver(self, replies: list[Reply], lane: Peer | None = None) -> None: ...


class EngineLane:
    """To the core it is a peer, whose requests end with it."""

    def __init__(
        self,
        sock: socket.socket,
        connection: Connection,
        borrower: Borrower,
        screen: Screen,
        largest_layout: int,
    ) -> None:
        """Raises `OSError` or `ValueError` if the lane can't be had."""
        self.socket, self.connection, self._screen = sock, connection, screen
        sock.setblocking(False)
        description, descriptors, _, _ = socket.recv_fds(sock, _LONGEST_PLAN, 1)
        try:
            (descriptor,) = descriptors
            segment = Segment.behind(descriptor)
        finally:
            for each in descriptors:
                os.close(each)
        self.plan = plan = msgspec.msgpack.decode(description, type=Plan)
        if plan.slots * plan.slot_size > segment.size:
            raise ValueError("a lane's slots lie outside its memory")
        self._slots = slots_in(segment, plan)
        self._decode = frames.decoder(Request, borrower.borrow, largest_layout)
        self._borrower = borrower
        self._news = ctypes.create_string_buffer(2 * MOST_SLOTS)
        self._open: dict[int, int] = {}  # the slots of the requests, by their ids
        self.refusal: Fault | None = None  # for each new request, once the engine takes no more
        self._closing = threading.Lock()  # so that no reply goes to a reused descriptor

    def receive(self, posted: list[Posted], last_look: float, now: float) -> None:
        """Raises `Disconnected` once the client has closed it, and more if it breaks the rules."""
        for byte in receive_at_once(self.socket, self._news):
            if byte >= PROMOTED:
                numbers = [n for n, slot in self._open.copy().items() if slot == byte - PROMOTED]
                posted.append((self, Promote(numbers), now))
                continue
            slot = self._slots[byte]
            (size,) = LENGTH.unpack_from(slot)
            # It decodes a copy, since the client could change the slot meanwhile.
            request = self._decode(slot[LENGTH.size : LENGTH.size + size].tobytes())
            # A session is held by whoever brings its initial state, and must outlast a lane.
            if request.initial or len(self._open) >= self.plan.slots:
                raise Disconnected
            if not frames.is_sound(request):
                raise Disconnected
            self._open[request.id] = byte
            if self.refusal:
                self.deliver([Reply(request.id, fault=self.refusal)])
                continue
            # It may have lain here for a whole pass, which counts against its time-out. The client
            # is on this machine, but a container can shift its clock, so that is not trusted far.
            sent = min(now, max(last_look, request.made_at)) if request.timeout else now
            posted.append((self, self._screen(request) if self._screen else request, sent))

    def deliver(self, replies: list[Reply]) -> None:
        news = b""
        for reply in replies:
            if (number := self._open.pop(reply.id, None)) is None:  # The lane has been closed.
                continue
            try:
                fits = write(self._slots[number], reply)
            except MemoryError:
                fits = 0
            if not fits:
                self.connection.deliver([reply], self)
                number += ELSEWHERE
            # The connection returns loans too, but so late that a caller would need many blocks.
            if self._borrower.debts and not self._borrower.holds_any():
                number += RETURNED
            news += BYTES[number]
        with self._closing:
            send_bytes(self.socket.fileno(), news, len(news), NO_SIGNAL)

    def hang_up(self) -> None:
        with self._closing:
            hang_up(self.socket)

    def close(self) -> list[Posted]:
        """Returns the cancellations of its requests."""
        with self._closing:
            hang_up(self.socket)
            self.socket.close()
        numbers, self._open = list(self._open), {}
        return [(self, Cancel(number), 0.0) for number in numbers]


class EngineLanes:
    """The server's thread adds lanes. One thread at a time receives from them, and closes them."""

    def __init__(self, listeners: int) -> None:
        """`listeners` is the count of inference threads that will `wait`. Raises `OSError`."""
        self.open: dict[int, EngineLane] = {}  # by their sockets' descriptors
        self._last_look = 0.0
        # Python's own polls count whole milliseconds, which is longer than many a pass.
        self._ppoll = ctypes.CDLL(None).ppoll
        with process.no_fork:
            self._poller = select.epoll()
            self._sleepers = [_Sleeper(self._poller) for _ in range(listeners)]

    def fileno(self) -> int:
        """It is readable when there is something to receive."""
        return self._poller.fileno()

    def add(self, lane: EngineLane) -> None:
        self.open[lane.socket.fileno()] = lane
        try:
            self._poller.register(lane.socket, select.EPOLLIN)
        except OSError:
            del self.open[lane.socket.fileno()]
            raise

    def hang_up(self, connection: Connection) -> None:
        for lane in self.open.copy().values():
            if lane.connection is connection:
                lane.hang_up()

    def refuse_more(self, fault: Fault) -> None:
        for lane in self.open.copy().values():
            lane.refusal = fault

    def close(self) -> None:
        """Call it once the core has ended, or in a forked child, so it only closes descriptors."""
        lanes, self.open = self.open, {}
        for lane in lanes.values():
            lane.socket.close()
        for sleeper in self._sleepers:
            sleeper.waker.close()
        self._poller.close()

    def receive(self) -> list[Posted]:
        posted: list[Posted] = []
        last_look, now = self._last_look, perf_counter()
        self._last_look = now
        for descriptor, events in self._poller.poll(0, len(self.open) + 1):
            lane = self.open[descriptor]
            try:
                if events & select.EPOLLHUP:
                    # Its unread requests must not reach the model, but their loans must go back.
                    lane.receive([], now, now)
                    raise Disconnected
                lane.receive(posted, last_look, now)
            except Exception:  # It has been closed, or its client has broken the rules.
                del self.open[descriptor]
                self._poller.unregister(descriptor)
                posted += lane.close()
        return posted

    def wait(self, replica: int, bell: Bell, seconds: float | None) -> None:
        sleeper = self._sleepers[replica]
        sleeper.is_asleep = True  # First, so that whoever comes after the check rings.
        if bell.lock.locked():
            timeout = None if seconds is None else _TIMESPEC.pack(0, int(min(seconds, 0.9) * 1e9))
            if (
                self._ppoll(sleeper.either, 2, timeout, None) > 0
                and sleeper.either[_WAKER_IS_READY]
            ):
                sleeper.waker.silence()
        sleeper.is_asleep = False

    def wake(self) -> None:
        for sleeper in self._sleepers:
            if sleeper.is_asleep:
                sleeper.waker.ring()


class _Sleeper:
    """An inference thread sleeps on the lanes, and on a waker for whatever else it has to do."""

    def __init__(self, lanes: Any) -> None:
        self.is_asleep = False
        self.waker = Waker()
        # Two of the system's `pollfd`: a descriptor, the events to wait for, and those that came.
        polled = struct.pack("=ihhihh", self.waker.fileno(), POLLIN, 0, lanes.fileno(), POLLIN, 0)
        self.either = (ctypes.c_short * 8).from_buffer_copy(polled)
