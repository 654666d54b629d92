"""The engine's ends of the lanes.

The inference threads listen to them directly. A thread in between would cost each batch a second
wake-up, which on a busy machine takes a core from the consumer.
"""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

import msgspec

from prefetch._core.core import Core
from prefetch._core.pieces import Peer
from prefetch._core.state import Posted
from prefetch._data.layout import layout_from
from prefetch._data.messages import STREAM, Promote, Reply, Request
from prefetch._system import process
from prefetch._system.memory import Segment
from prefetch._transport.lane import (
    ELSEWHERE,
    HEADER,
    LARGEST_SLOT,
    LONGEST_PLAN,
    MOST_SLOTS,
    NEW,
    URGENT,
    Plan,
    Slot,
    read,
    slots_in,
    write,
)
from prefetch._transport.sockets import Disconnected, send_at_once

Screen = Callable[[Any], Any] | None  # gives what to post in a guest's message's place


class Lanes:
    """The server's thread adds lanes. They are read, and closed, under the core's lock."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._lanes: dict[int, EngineLane] = {}  # by their sockets' descriptors
        self._poller: Any = None  # made with the first lane, as the bells are
        self._bells: list[_SocketBell] = []  # one for each inference thread

    def add(self, sock: socket.socket, connection: Peer, screen: Screen) -> None:
        try:
            with process.no_fork:
                self._poller = self._poller or select.epoll()
                while len(self._bells) < self._core.replicas:
                    self._bells.append(_SocketBell(self._poller))
            self._lanes[sock.fileno()] = EngineLane(sock, connection, screen)
            self._poller.register(sock, select.EPOLLIN)
        except (OSError, ValueError):
            self._lanes.pop(sock.fileno(), None)
            sock.close()
        else:
            self._core.listen_to(self)

    def hang_up(self, connection: Peer) -> None:
        for lane in self._lanes.copy().values():
            if lane.connection is connection:
                lane.hang_up()

    def close(self) -> None:
        """Once the core has ended, or in a forked child."""
        lanes, self._lanes = self._lanes, {}
        sockets = [lane.socket for lane in lanes.values()]
        for each in filter(None, list[Any]([*sockets, *self._bells, self._poller])):
            each.close()

    # ---- For the core

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def receive(self) -> list[Posted]:
        posted: list[Posted] = []
        for descriptor, _ in self._poller.poll(0):
            lane = self._lanes[descriptor]
            try:
                lane.receive(posted)
            except (Disconnected, MemoryError):
                del self._lanes[descriptor]
                self._poller.unregister(descriptor)
                lane.close()
                posted.append((lane, None, 0.0))
        return posted

    def wait(self, replica: int, is_woken: Callable[[], bool]) -> None:
        self._bells[replica].wait(is_woken)

    def wake(self) -> None:
        for bell in self._bells:
            if bell.awaited:
                bell.ring()


class _SocketBell:
    """Wakes an inference thread that sleeps on the lanes, for whatever else it has to do."""

    def __init__(self, lanes: Any) -> None:
        self.awaited = False
        self._near, self._far = socket.socketpair()
        self._far.setblocking(False)
        self._either = select.poll()
        for each in lanes, self._near:
            self._either.register(each, select.POLLIN)

    def wait(self, is_woken: Callable[[], bool]) -> None:
        self.awaited = True  # first, so that whoever comes after the check rings
        if not is_woken() and (self._near.fileno(), select.POLLIN) in self._either.poll():
            self._near.recv(4096)
        self.awaited = False

    def ring(self) -> None:
        send_at_once(self._far, b"!")

    def close(self) -> None:
        self._near.close()
        self._far.close()


class EngineLane:
    """To the core it is a peer, whose requests end with it."""

    def __init__(self, sock: socket.socket, connection: Peer, screen: Screen) -> None:
        """Raises `OSError` or `ValueError` if the lane can't be had."""
        self.socket, self.connection, self._screen = sock, connection, screen
        sock.setblocking(False)
        description, descriptors, _, _ = socket.recv_fds(sock, LONGEST_PLAN, 1)
        try:
            (descriptor,) = descriptors
            segment = Segment.behind(descriptor)
        finally:
            for each in descriptors:
                os.close(each)
        self._plan = plan = msgspec.msgpack.decode(description, type=Plan)
        if not plan.slots * plan.bounds()[-1] <= min(segment.size, MOST_SLOTS * LARGEST_SLOT):
            raise ValueError("a lane's slots lie outside its memory")
        self._sample, self._slots = layout_from(plan.sample), slots_in(segment, plan)
        self._open: dict[int, Slot] = {}  # by the request's id
        self._closing = threading.Lock()  # so that no reply goes to a reused descriptor

    def receive(self, posted: list[Posted]) -> None:
        """Raises `Disconnected` once the client has closed it, or has broken its rules."""
        plan, now = self._plan, perf_counter()
        try:
            news = self.socket.recv(2 * MOST_SLOTS)
        except BlockingIOError:
            return
        except OSError:
            news = b""
        if not news or max(byte % MOST_SLOTS for byte in news) >= plan.slots:
            raise Disconnected
        for byte in news:
            slot = self._slots[byte % MOST_SLOTS]
            number, count, _ = HEADER.unpack(slot.header)
            if not byte & NEW:
                posted.append((self, Promote([number]), now))
                continue
            if count > plan.rows or len(self._open) >= plan.slots:
                raise Disconnected
            self._open[number] = slot
            rows, priority = read(slot.samples, self._sample, count), STREAM - byte // URGENT
            request = Request(
                number,
                rows,
                None,
                priority,
                plan.independent,
                batched=not plan.independent,
                ahead=True,
            )
            posted.append((self, self._screen(request) if self._screen else request, now))

    def deliver(self, replies: list[Reply]) -> None:
        news = bytearray()
        for reply in replies:
            slot, rows = self._open.pop(reply.id, None), reply.rows
            if slot is None:  # the client has used an id twice
                continue
            if rows and rows.layout.code == self._plan.result:
                HEADER.pack_into(slot.header, 0, reply.id, rows.count, reply.version)
                write(slot.results, rows)
                news.append(slot.number)
            else:
                self.connection.deliver([reply])
                news.append(slot.number + ELSEWHERE)
        with self._closing:
            send_at_once(self.socket, bytes(news))

    def hang_up(self) -> None:
        with self._closing, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self.socket.close()
