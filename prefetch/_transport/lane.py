"""A lane: a few slots of shared memory, and a socket on which one byte names a slot.

It lets a reader hand a batch to an engine on this machine and take the results, with no thread in
between and nothing to encode. The layouts are agreed once. A byte can't be torn by a signal, and
the system call that carries it orders the memory on any processor.

A lane belongs to a connection. A request that fits no slot, and a reply that does not fit its slot,
go over that connection as usual. docs/protocol.md has the format.
"""

import contextlib
import ctypes
import itertools
import mmap
import select
import socket
import struct
from collections.abc import Callable
from typing import Annotated

import msgspec

from prefetch._calls.waiters import Ticket
from prefetch._data.layout import Layout, layout_from
from prefetch._data.messages import DIRECT, Reply, Request
from prefetch._data.rows import Rows
from prefetch._system.memory import Segment
from prefetch._system.threads import off_main_thread
from prefetch._transport.sockets import Disconnected, receive_at_once, send_at_once

MOST_SLOTS = 64
LARGEST_SLOT = 4 << 20  # bytes; beyond it, a loan's saved copy is worth more than a saved wake-up
LONGEST_PLAN = 16 << 10  # bytes, which the socket takes whole
HEADER = struct.Struct("<QQQ")  # the request's id and its count of rows; the reply's version
# Added to a slot's number. From the client: a new request, and one that a reader waits for.
NEW, URGENT = 64, 128
ELSEWHERE = 128  # from the engine: the reply has gone over the connection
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
        return [0, *itertools.accumulate([HEADER.size, *(size * self.rows for size in sizes)])]


class Slot:
    def __init__(self, number: int, plan: Plan, memory: memoryview) -> None:
        bounds = plan.bounds()
        own = memory[number * bounds[-1] :]
        self.header, *leaves = (own[start:stop] for start, stop in itertools.pairwise(bounds))
        count = len(layout_from(plan.sample).sizes)
        self.number, self.samples, self.results = number, leaves[:count], leaves[count:]


def slots_in(segment: Segment, plan: Plan) -> list[Slot]:
    memory = segment.block(0, plan.slots * plan.bounds()[-1]).data
    return [Slot(number, plan, memory) for number in range(plan.slots)]


def write(views: list[memoryview], rows: Rows) -> None:
    for view, leaf in zip(views, rows.leaves):  # noqa: B905 (a keyword doubles the cost)
        view[: len(leaf)] = leaf  # type: ignore[assignment]


def read(views: list[memoryview], layout: Layout, count: int) -> Rows:
    leaves = []
    for view, size in zip(views, layout.sizes):  # noqa: B905
        leaves.append(view[: size * count].tobytes())
    return Rows(layout, count, tuple(leaves))


class ClientLanes:
    """A connection's lanes. Through this, its receiving thread wakes the readers that wait.

    That thread hears of a lane only once each time that it is asked to, since every wake-up takes
    the GIL from the readers.
    """

    def __init__(self, hand_over: Callable[[socket.socket], None]) -> None:
        self._hand_over = hand_over
        self._poller: select.epoll | None = select.epoll()
        self.descriptor = self._poller.fileno()  # readable when a watched lane has a reply
        self._watched: dict[int, Callable[[], None]] = {}
        self.spare: list[ClientLane] = []  # the last one that a stream has left, for the next

    def open(
        self, sample: Layout, result: Layout | None, rows: int, slots: int, independent: bool
    ) -> "ClientLane | None":
        slots = min(slots, MOST_SLOTS)
        with contextlib.suppress(IndexError):
            lane = self.spare.pop()
            code = result.code if result else lane.plan.result
            if lane.plan == Plan(sample.code, code, rows, slots, independent):
                return lane
            lane.close(reuse=False)
        if result is None or not rows:
            return None
        return off_main_thread(self._new, Plan(sample.code, result.code, rows, slots, independent))

    def _new(self, plan: Plan) -> "ClientLane | None":
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as undo:
            near, far = map(undo.enter_context, socket.socketpair())
            lane = ClientLane(plan, near, self)
            self._hand_over(far)
            undo.pop_all()
            return lane
        return None

    def watch(self, sock: socket.socket, notify: Callable[[], None]) -> None:
        self._watched[sock.fileno()] = notify
        if poller := self._poller:
            with contextlib.suppress(FileExistsError):
                poller.register(sock, select.EPOLLIN)

    def forget(self, descriptor: int) -> None:
        self._unwatch(descriptor)
        self._watched.pop(descriptor, None)

    def _unwatch(self, descriptor: int) -> None:
        if poller := self._poller:
            with contextlib.suppress(OSError):
                poller.unregister(descriptor)

    def notify(self) -> None:
        assert self._poller  # the receiving thread calls this, and closes it only afterwards
        for descriptor, _ in self._poller.poll(0):
            self._unwatch(descriptor)
            if notify := self._watched.get(descriptor):
                notify()

    def close(self) -> None:
        # A reader may be in a call on the poller, which uses the descriptor without the GIL. So
        # the poller is only dropped, and Python closes it once no such call is left.
        self._poller = None
        while self.spare:
            self.spare.pop().socket.close()


class ClientLane:
    """One thread at a time uses it, and gives it up if Ctrl-C has cut one of its calls short."""

    def __init__(self, plan: Plan, sock: socket.socket, lanes: ClientLanes) -> None:
        self._sample, self._result = layout_from(plan.sample), layout_from(plan.result)
        self.plan, self.socket, self._lanes = plan, sock, lanes
        description, self._size = msgspec.msgpack.encode(plan), plan.slots * plan.bounds()[-1]
        if len(description) > LONGEST_PLAN or plan.bounds()[-1] > LARGEST_SLOT:
            raise ValueError("these rows don't suit a lane")
        segment = Segment.shared(mmap.PAGESIZE, -(-self._size // mmap.PAGESIZE))
        socket.send_fds(sock, [description], [segment.descriptor])
        sock.setblocking(False)
        self._idle = slots_in(segment, plan)
        self._news = ctypes.create_string_buffer(MOST_SLOTS)
        self._busy: dict[int, tuple[Slot, Ticket]] = {}

    def send(self, request: Request, ticket: Ticket) -> bool:
        rows = request.rows
        if not self._idle or rows.count > self.plan.rows or rows.layout.code != self._sample.code:
            return False
        slot = self._idle.pop()
        HEADER.pack_into(slot.header, 0, request.id, rows.count, 0)
        write(slot.samples, rows)
        self._busy[slot.number] = slot, ticket
        urgency = URGENT if request.priority == DIRECT else 0
        send_at_once(self.socket, _BYTES[slot.number + NEW + urgency])
        return True

    def promote(self, number: int) -> bool:
        for slot, ticket in self._busy.values():
            if ticket.id == number:
                send_at_once(self.socket, _BYTES[slot.number + URGENT])
                return True
        return False

    def collect(self) -> list[Ticket] | None:
        if not self._busy:
            return []
        try:
            news = receive_at_once(self.socket, self._news)
        except Disconnected:
            return None
        answered = []
        for byte in news:
            slot, ticket = self._busy.pop(byte % MOST_SLOTS)
            if byte < ELSEWHERE:
                number, count, version = HEADER.unpack(slot.header)
                ticket.reply = Reply(number, read(slot.results, self._result, count), version)
                answered.append(ticket)
            self._idle.append(slot)
        return answered

    def on_the_next_reply(self, notify: Callable[[], None]) -> None:
        if self._busy:
            self._lanes.watch(self.socket, notify)

    def close(self, reuse: bool) -> None:
        if (descriptor := self.socket.fileno()) < 0:
            return
        self._lanes.forget(descriptor)
        if reuse and not (self._busy or self._lanes.spare) and self._size <= LARGEST_SLOT:
            self._lanes.spare.append(self)
        else:
            self.socket.shutdown(socket.SHUT_RDWR)  # a forked child may hold the socket too
            self.socket.close()
