"""A lane: a few slots of shared memory, and a socket on which one byte names a slot.

It lets a reader hand a batch to an engine on this machine and take the results, with no thread in
between and nothing to encode. The layouts are agreed once. A byte can't be torn by a signal, and
the system call that carries it orders the memory on any processor.

A lane belongs to a connection. A request that fits no slot, and a reply that does not fit its slot,
go over that connection as usual. docs/protocol.md has the format.
"""

import contextlib
import itertools
import mmap
import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from prefetch._calls.waiters import Ticket
from prefetch._data.layout import Layout, layout_from
from prefetch._data.messages import DIRECT, STREAM, Promote, Reply, Request, ToEngine
from prefetch._data.rows import Rows
from prefetch._system.memory import Segment
from prefetch._transport.sockets import Disconnected, send_at_once

MOST_SLOTS = 64
LARGEST_SLOT = 4 << 20  # bytes; beyond it, a loan's saved copy is worth more than a saved wake-up
_LONGEST_PLAN = 16 << 10  # bytes, which the socket takes whole
_HEADER = struct.Struct("<QQQ")  # the request's id and its count of rows; the reply's version
# Added to a slot's number. From the client: a new request, and one that a reader waits for.
_NEW, _URGENT = 64, 128
_ELSEWHERE = 128  # from the engine: the reply has gone over the connection
_BYTES = [bytes([value]) for value in range(256)]


class Plan(msgspec.Struct, frozen=True, array_like=True):
    sample: bytes  # a layout's code
    result: bytes
    rows: Annotated[int, msgspec.Meta(ge=1, le=LARGEST_SLOT)]  # in a slot
    slots: Annotated[int, msgspec.Meta(ge=1, le=MOST_SLOTS)]
    independent: bool

    def bounds(self) -> list[int]:
        """Where each part of a slot begins: its header, and the samples' and results' leaves."""
        sizes = [*layout_from(self.sample).sizes, *layout_from(self.result).sizes]
        return [0, *itertools.accumulate([_HEADER.size, *(size * self.rows for size in sizes)])]


class _Slot:
    def __init__(self, number: int, plan: Plan, memory: memoryview) -> None:
        bounds = plan.bounds()
        own = memory[number * bounds[-1] :]
        self.header, *leaves = (own[start:stop] for start, stop in itertools.pairwise(bounds))
        count = len(layout_from(plan.sample).sizes)
        self.number, self.samples, self.results = number, leaves[:count], leaves[count:]


def _slots_in(segment: Segment, plan: Plan) -> list[_Slot]:
    memory = segment.block(0, plan.slots * plan.bounds()[-1]).data
    return [_Slot(number, plan, memory) for number in range(plan.slots)]


def _write(views: list[memoryview], rows: Rows) -> None:
    for view, leaf in zip(views, rows.leaves):  # noqa: B905 (a keyword doubles the cost)
        view[: len(leaf)] = leaf  # type: ignore[assignment]


def _read(views: list[memoryview], layout: Layout, count: int) -> Rows:
    leaves = []
    for view, size in zip(views, layout.sizes):  # noqa: B905
        leaves.append(view[: size * count].tobytes())
    return Rows(layout, count, tuple(leaves))


class LaneWatch:
    """Opens a connection's lanes, and lets its receiving thread wake the readers that wait.

    That thread hears of a lane only once each time that it is asked to, since every wake-up takes
    the GIL from the readers.
    """

    def __init__(self) -> None:
        self._poller = select.epoll()
        self.fileno, self.close = self._poller.fileno, self._poller.close
        self._notify: dict[int, Callable[[], None]] = {}

    def open(
        self, plan: Plan, hand_over: Callable[[socket.socket], None], notify: Callable[[], None]
    ) -> "ClientLane | None":
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as undo:
            near, far = map(undo.enter_context, socket.socketpair())
            lane = ClientLane(plan, near, self)
            self._notify[near.fileno()] = notify
            self._poller.register(near, select.EPOLLONESHOT)
            hand_over(far)
            undo.pop_all()
            return lane
        return None

    def watch(self, sock: socket.socket) -> None:
        self._poller.modify(sock, select.EPOLLIN | select.EPOLLONESHOT)

    def forget(self, sock: socket.socket) -> None:
        if self._notify.pop(sock.fileno(), None) and not self._poller.closed:
            self._poller.unregister(sock)

    def notify(self) -> None:
        for descriptor, _ in self._poller.poll(0):
            if notify := self._notify.get(descriptor):
                notify()


class ClientLane:
    """One thread at a time uses it, and gives it up if Ctrl-C has cut one of its calls short."""

    def __init__(self, plan: Plan, sock: socket.socket, watch: LaneWatch) -> None:
        self._sample, self._result = layout_from(plan.sample), layout_from(plan.result)
        self._rows, self._socket, self._watch = plan.rows, sock, watch
        description, size = msgspec.msgpack.encode(plan), plan.slots * plan.bounds()[-1]
        if len(description) > _LONGEST_PLAN or plan.bounds()[-1] > LARGEST_SLOT:
            raise ValueError("these rows don't suit a lane")
        segment = Segment.shared(mmap.PAGESIZE, -(-size // mmap.PAGESIZE))
        socket.send_fds(sock, [description], [segment.descriptor])
        sock.setblocking(False)
        self._idle = _slots_in(segment, plan)
        self._busy: dict[int, tuple[_Slot, Ticket]] = {}

    def send(self, request: Request, ticket: Ticket) -> bool:
        rows = request.rows
        if not self._idle or rows.count > self._rows or rows.layout.code != self._sample.code:
            return False
        slot = self._idle.pop()
        _HEADER.pack_into(slot.header, 0, request.id, rows.count, 0)
        _write(slot.samples, rows)
        self._busy[slot.number] = slot, ticket
        urgency = _URGENT if request.priority == DIRECT else 0
        send_at_once(self._socket, _BYTES[slot.number + _NEW + urgency])
        return True

    def promote(self, number: int) -> bool:
        for slot, ticket in self._busy.values():
            if ticket.id == number:
                send_at_once(self._socket, _BYTES[slot.number + _URGENT])
                return True
        return False

    def collect(self) -> list[Ticket] | None:
        if not self._busy:
            return []
        try:
            news = self._socket.recv(MOST_SLOTS)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        answered = []
        for byte in news:
            slot, ticket = self._busy.pop(byte % MOST_SLOTS)
            if byte < _ELSEWHERE:
                number, count, version = _HEADER.unpack(slot.header)
                ticket.reply = Reply(number, _read(slot.results, self._result, count), version)
                answered.append(ticket)
            self._idle.append(slot)
        return answered if news else None

    def notify_of_the_next_reply(self) -> None:
        if self._busy:
            self._watch.watch(self._socket)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._watch.forget(self._socket)
            self._socket.shutdown(socket.SHUT_RDWR)  # a forked child may hold the socket too
            self._socket.close()


class EngineLane:
    """The server's thread reads it. To the core it is a peer, whose requests end with it."""

    def __init__(self, sock: socket.socket, elsewhere: Callable[[list[Reply]], None]) -> None:
        """Raises `OSError` or `ValueError` if the lane can't be had."""
        self.socket, self._elsewhere = sock, elsewhere
        sock.setblocking(False)
        description, descriptors, _, _ = socket.recv_fds(sock, _LONGEST_PLAN, 1)
        try:
            (descriptor,) = descriptors
            segment = Segment.behind(descriptor)
        finally:
            for each in descriptors:
                os.close(each)
        self._plan = plan = msgspec.msgpack.decode(description, type=Plan)
        if not plan.slots * plan.bounds()[-1] <= min(segment.size, MOST_SLOTS * LARGEST_SLOT):
            raise ValueError("a lane's slots lie outside its memory")
        self._sample, self._slots = layout_from(plan.sample), _slots_in(segment, plan)
        self._open: dict[int, _Slot] = {}  # by the request's id
        self._closing = threading.Lock()  # so that no reply goes to a reused descriptor

    def receive(self) -> list[ToEngine]:
        """Raises `Disconnected` once the client has closed it, or has broken its rules."""
        plan, messages = self._plan, list[Any]()
        try:
            news = self.socket.recv(2 * MOST_SLOTS)
        except BlockingIOError:
            return messages
        except OSError:
            news = b""
        if not news or max(byte % MOST_SLOTS for byte in news) >= plan.slots:
            raise Disconnected
        for byte in news:
            slot = self._slots[byte % MOST_SLOTS]
            number, count, _ = _HEADER.unpack(slot.header)
            if not byte & _NEW:
                messages.append(Promote([number]))
                continue
            if count > plan.rows or len(self._open) >= plan.slots:
                raise Disconnected
            self._open[number] = slot
            rows, priority = _read(slot.samples, self._sample, count), STREAM - byte // _URGENT
            messages.append(Request(number, rows, None, priority, plan.independent))
        return messages

    def deliver(self, replies: list[Reply]) -> None:
        news = bytearray()
        for reply in replies:
            slot, rows = self._open.pop(reply.id, None), reply.rows
            if slot is None:  # the client has used an id twice
                continue
            if rows and rows.layout.code == self._plan.result:
                _HEADER.pack_into(slot.header, 0, reply.id, rows.count, reply.version)
                _write(slot.results, rows)
                news.append(slot.number)
            else:
                self._elsewhere([reply])
                news.append(slot.number + _ELSEWHERE)
        with self._closing:
            send_at_once(self.socket, bytes(news))

    def close(self) -> None:
        with self._closing:
            self.socket.close()
