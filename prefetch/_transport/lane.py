"""A lane: a few slots of shared memory, and a socket on which one byte names a slot.

It lets a stream's reader, or a lone blocking caller, hand a request to an engine on this machine
and take the reply, with no thread in between. That is safe even on the main thread: a byte can't
be torn by a signal, and the system call that carries it orders the memory on any processor.

A slot holds one message at a time: the request, and then the reply. A lane belongs to a connection,
which takes whatever fits no slot. docs/protocol.md has the format. This file has the client's end.
"""

import contextlib
import ctypes
import math
import mmap
import select
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec

from prefetch._calls.waiters import Notifier, Ticket, wake
from prefetch._data.errors import Fault
from prefetch._data.messages import Reply, Request
from prefetch._system import process
from prefetch._system.memory import Segment
from prefetch._system.pool import LARGE
from prefetch._system.signals import SIGNAL_DELAY, is_interruption
from prefetch._system.threads import off_main_thread
from prefetch._transport import frames
from prefetch._transport.sharing import Lender
from prefetch._transport.sockets import (
    NO_SIGNAL,
    Disconnected,
    hang_up,
    receive_at_once,
    send_bytes,
)

MOST_SLOTS = 64
# Bytes of rows. Beyond it, the copies that a loan saves are worth more than a saved wake-up.
LARGEST_SLOT = 4 << 20
# Added to a slot's number. A client says by it that a reader now waits for the request there, and
# the engine that the reply has gone over the connection.
PROMOTED = ELSEWHERE = MOST_SLOTS
RETURNED = 2 * MOST_SLOTS  # added by the engine if it has let go of the request's loans
BYTES = [bytes([value]) for value in range(256)]
LENGTH = struct.Struct("<I")  # of the message, at the start of its slot

_SLICE = int(1000 * SIGNAL_DELAY)  # milliseconds of one poll
T = TypeVar("T")
_decode_reply = frames.decoder(Reply)


class Plan(msgspec.Struct, frozen=True, array_like=True):
    slots: Annotated[int, msgspec.Meta(ge=1, le=MOST_SLOTS)]
    slot_size: Annotated[int, msgspec.Meta(ge=mmap.PAGESIZE, le=2 * LARGEST_SLOT)]
    for_calls: bool = False  # and not for a stream


_FOR_CALLS = Plan(slots=1, slot_size=LARGE, for_calls=True)


def slots_in(segment: Segment, plan: Plan) -> list[memoryview]:
    memory, size = segment.block(0, plan.slots * plan.slot_size).data, plan.slot_size
    return [memory[start : start + size] for start in range(0, len(memory), size)]


def write(slot: memoryview, message: Request | Reply) -> int:
    """Returns the bytes that the message takes, or 0 if it has no rows or does not fit."""
    rows = message.rows
    if rows is None or rows.count * rows.layout.row_bytes >= len(slot):
        return 0
    data = bytearray()
    try:
        frames.encode_without_blocks(message, data)
    except AttributeError:
        data = frames.encode(message)
    if (end := LENGTH.size + len(data)) > len(slot):
        return 0
    LENGTH.pack_into(slot, 0, len(data))
    slot[LENGTH.size : end] = data
    return end


def _new_lane(plan: Plan, sock: socket.socket) -> list[memoryview]:
    """Makes the memory, and writes the plan for the engine to find. Returns the slots."""
    segment = Segment.shared(plan.slot_size, plan.slots)
    socket.send_fds(sock, [msgspec.msgpack.encode(plan)], [segment.descriptor])
    segment.close_descriptor()
    sock.setblocking(False)
    return slots_in(segment, plan)


class ClientLanes:
    """A connection's lanes. Whoever takes one has it alone, until it is closed or given back."""

    def __init__(self, wake: Callable[[], object], lender: Lender) -> None:
        """`wake` has the I/O thread send the sockets in `for_the_engine`."""
        self.for_the_engine: deque[socket.socket] = deque()
        self.tickets: dict[int, Ticket] = {}  # by id, for replies that come over the connection
        self.for_calls: list[CallLane] = []  # the one for calls, while nobody has it
        self.spare: list[StreamLane] = []  # the last one that a stream has left, for the next
        self.lender, self.is_closed = lender, False
        self.silence: Fault | None = None  # what a waiting call raises, while the engine is silent
        self._wake = wake
        self._sockets: process.WeakGroup[socket.socket] = process.WeakGroup()
        self._call_lane: Callable[[], CallLane | None] = lambda: None  # a weak reference
        self._making = threading.Lock()  # held while that lane is being made
        self._poller: select.epoll | None = select.epoll()
        self.descriptor = self._poller.fileno()  # readable when a watched lane has a reply
        self._watched: dict[int, Callable[[], None]] = {}

    def for_a_stream(self, slots: int, may_make_one: bool) -> "StreamLane | None":
        plan = Plan(min(slots, MOST_SLOTS), LARGEST_SLOT + mmap.PAGESIZE)
        with contextlib.suppress(IndexError):
            if (lane := self.spare.pop()).plan.slots >= plan.slots:
                return lane
            lane.close(reuse=False)
        return off_main_thread(self._new, StreamLane, plan) if may_make_one else None

    def keep_one_for_calls(self) -> None:
        if not self._has_one_for_calls():
            off_main_thread(self._new_for_calls)

    def _has_one_for_calls(self) -> bool:
        return bool((lane := self._call_lane()) and lane.socket.fileno() >= 0)

    def _new_for_calls(self) -> None:
        """Several callers may ask at once, and so may one whose last wait Ctrl-C has cut short.

        There must never be two such lanes, since a caller that gives one back drops the other.
        """
        if not self._making.acquire(blocking=False):
            return
        try:
            if not self._has_one_for_calls() and (lane := self._new(CallLane, _FOR_CALLS)):
                self._call_lane = weakref.ref(lane)
                self.for_calls.append(lane)
        finally:
            self._making.release()
        if self.is_closed:
            self.close_the_idle()

    def _new(self, kind: Callable[[Plan, socket.socket, "ClientLanes"], T], plan: Plan) -> T | None:
        """Returns `None` if descriptors or memory are short. The connection does the job then."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            with process.no_fork:
                near, far = map(undo.enter_context, socket.socketpair())
                self._sockets.add(near)
                process.closed_by_fork.add(near)
                process.closed_by_fork.add(far)
            lane = kind(plan, near, self)
            self.for_the_engine.append(far)
            if not self.is_closed:  # Otherwise nobody is left to send or to close that end.
                self._wake()
                undo.pop_all()
                return lane
        return None

    # ---- Waking a stream's readers

    def watch(self, sock: socket.socket, notify: Callable[[], None]) -> None:
        """Has the I/O thread notify just once, since each of its wake-ups takes the GIL."""
        self._watched[sock.fileno()] = notify
        if poller := self._poller:
            with contextlib.suppress(FileExistsError):
                poller.register(sock, select.EPOLLIN)

    def forget(self, descriptor: int) -> None:
        if descriptor in self._watched:
            self._unregister(descriptor)
            del self._watched[descriptor]

    def _unregister(self, descriptor: int) -> None:
        if poller := self._poller:
            with contextlib.suppress(OSError):
                poller.unregister(descriptor)

    def notify(self) -> None:
        assert self._poller  # The I/O thread calls this, and closes the lanes only afterwards.
        for descriptor, _ in self._poller.poll(0):
            self._unregister(descriptor)
            if notify := self._watched.get(descriptor):
                notify()

    def fail_the_waiting(self, silence: Fault) -> None:
        """Each caller then closes its own lane, as after a time-out."""
        self.silence = silence
        wake(list(self.tickets.copy().values()))

    # ---- The end

    def close(self) -> None:
        """A lane in use is only hung up. Its user can still read a last reply, and closes it."""
        # A reader may be in a call on the poller, which uses the descriptor without the GIL. So
        # the poller is only dropped, and Python closes it once no such call is left.
        self.is_closed, self._poller = True, None
        for sock in self._sockets.members():
            hang_up(sock)
        for sock in self.for_the_engine.copy():
            sock.close()
        wake(list(self.tickets.copy().values()))
        self.close_the_idle()

    def close_the_idle(self) -> None:
        for idle in self.for_calls, self.spare:
            with contextlib.suppress(IndexError):
                while True:
                    idle.pop().socket.close()

    def after_fork(self) -> None:
        self.is_closed, self._poller = True, None


class CallLane:
    """For one blocking call at a time. Its user closes it if a call is cut short.

    Actors take turns on the cores, so each call runs on cold caches, and every line here counts.
    """

    def __init__(self, plan: Plan, sock: socket.socket, lanes: ClientLanes) -> None:
        self.socket, self._lender, self._tickets = sock, lanes.lender, lanes.tickets
        self._lanes = lanes
        (slot,) = _new_lane(plan, sock)
        self._slot, self._body = slot, slot[LENGTH.size :]
        self._ticket = Ticket(-1, Notifier())  # for a reply that comes over the connection
        # It waits in a poll. In the read itself, it would also wake when the engine took its byte.
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def exchange(self, request: Request) -> Reply | None:
        """Blocks for the reply. Returns `None`, having sent nothing, if the request does not fit.

        Raises `TimeoutError`, `BrokenError` if the engine is silent, or `Disconnected` if it has
        refused the lane or has ended.
        """
        is_sent, timeout = False, request.timeout
        loans: list[int] = []
        try:
            data, unknown_memory = self._lender.encode(request, loans)
            if unknown_memory or (size := len(data)) > len(self._body):
                self._lender.take_back(loans)
                return None
            LENGTH.pack_into(self._slot, 0, size)
            self._body[:size] = data
            self._ticket.id = request.id
            self._tickets[request.id], is_sent = self._ticket, True
            self.socket.send(b"\0", NO_SIGNAL)
            if timeout is not None or not self._readable.poll(_SLICE):
                self._wait(timeout)
            news = self.socket.recv(1)
        except BaseException as error:
            if not is_sent:
                self._lender.take_back(loans)
            if not isinstance(error, ConnectionError) or is_interruption(error):
                raise
            news = b""
        if not news or news[0] & RETURNED:
            self._lender.take_back(loans)
        if not news:
            raise Disconnected
        if news[0] & ELSEWHERE:
            return self._wait_for_the_connection(request)
        del self._tickets[request.id]
        reply: Reply = _decode_reply(self._body[: LENGTH.unpack_from(self._slot)[0]])
        return reply

    def _wait(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while deadline - time.monotonic() > SIGNAL_DELAY:
            if self._readable.poll(_SLICE):
                return
            if silence := self._lanes.silence:
                raise silence.exception()
        if not self._readable.poll(max(0, 1000 * (deadline - time.monotonic()))):
            raise TimeoutError(f"no result within {timeout:g} s")

    def _wait_for_the_connection(self, request: Request) -> Reply:
        ticket, lanes, timeout = self._ticket, self._lanes, request.timeout
        if timeout:
            timeout = max(0.0, request.made_at + timeout - time.perf_counter())
        outcome = ticket.group.until(
            lambda: ticket.reply or lanes.silence or lanes.is_closed or None, timeout
        )
        if type(outcome) is Fault:
            raise outcome.exception()
        reply, ticket.reply = ticket.reply, None  # Otherwise its memory would stay lent.
        if reply is None:
            raise Disconnected
        return reply

    def close(self) -> None:
        """Cancels its request."""
        self._tickets.pop(self._ticket.id, None)
        hang_up(self.socket)
        self.socket.close()


class StreamLane:
    """One thread at a time uses it, and closes it if Ctrl-C has cut one of its calls short."""

    def __init__(self, plan: Plan, sock: socket.socket, lanes: ClientLanes) -> None:
        self.plan, self.socket, self._lanes = plan, sock, lanes
        self._slots = _new_lane(plan, sock)
        self._idle = list(range(plan.slots))
        self._busy: dict[int, Ticket] = {}  # by slot
        self._largest = 0  # bytes of the messages so far, whose pages the slots keep
        self._news = ctypes.create_string_buffer(MOST_SLOTS)

    def send(self, request: Request, ticket: Ticket) -> bool:
        if not (self._idle and (size := write(self._slots[self._idle[-1]], request))):
            return False
        number, self._largest = self._idle.pop(), max(size, self._largest)
        self._busy[number] = self._lanes.tickets[request.id] = ticket
        send_bytes(self.socket.fileno(), BYTES[number], 1, NO_SIGNAL)
        return True

    def promote(self, number: int) -> bool:
        for slot, ticket in self._busy.items():
            if ticket.id == number:
                send_bytes(self.socket.fileno(), BYTES[slot + PROMOTED], 1, NO_SIGNAL)
                return True
        return False

    def collect(self) -> int | None:
        if not self._busy:
            return 0
        try:
            news = receive_at_once(self.socket, self._news)
        except Disconnected:
            return None
        for byte in news:
            number = byte % MOST_SLOTS
            if not byte & ELSEWHERE:
                slot, ticket = self._slots[number], self._busy[number]
                (size,) = LENGTH.unpack_from(slot)
                ticket.reply = _decode_reply(slot[LENGTH.size : LENGTH.size + size])
                self._lanes.tickets.pop(ticket.id, None)
                self._largest = max(size, self._largest)
            del self._busy[number]
            self._idle.append(number)
        return len(news)

    def on_the_next_reply(self, notify: Callable[[], None]) -> None:
        if self._busy:
            self._lanes.watch(self.socket, notify)

    def close(self, reuse: bool) -> None:
        lanes = self._lanes
        if (descriptor := self.socket.fileno()) < 0:
            return
        lanes.forget(descriptor)
        is_small = self._largest * self.plan.slots <= LARGEST_SLOT
        if reuse and is_small and not (self._busy or lanes.spare):
            lanes.spare.append(self)
            if lanes.is_closed:
                lanes.close_the_idle()
            return
        for ticket in self._busy.values():
            lanes.tickets.pop(ticket.id, None)
        hang_up(self.socket)
        self.socket.close()
