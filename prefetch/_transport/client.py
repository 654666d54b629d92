"""The channel over a socket.

One I/O thread sends what callers have posted, receives the replies, and pings a named address. A
stream, and a blocking call that is the process's only one, go round that thread by a lane.
"""

import contextlib
import errno
import logging
import math
import os
import select
import socket
import threading
import time
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec

from prefetch._calls.channel import Channel, Lane
from prefetch._calls.waiters import wake
from prefetch._data.errors import Fault, warn_from_thread
from prefetch._data.messages import HINT, Info, Reply, Request
from prefetch._data.stats import Stats
from prefetch._system import process
from prefetch._system.pool import Pool
from prefetch._system.threads import Thread, let_a_waiting_thread_run, off_main_thread
from prefetch._transport import frames, handshake
from prefetch._transport.address import Address
from prefetch._transport.endpoint import Endpoint
from prefetch._transport.frames import PING_EVERY, SILENCE
from prefetch._transport.handshake import VersionPage
from prefetch._transport.lane import ClientLanes
from prefetch._transport.round_trip import RoundTrip
from prefetch._transport.sockets import Disconnected, Waker, hang_up, tune

_FAULT = attrgetter("fault")
_MOST_IN_A_FRAME = 256  # messages
_RAISE_LIMIT = "raise the limit on open files (ulimit -n) or use fewer clients, then make a new one"
_log = logging.getLogger("prefetch")


class ConnectInfo(msgspec.Struct, frozen=True):
    """All that it takes to reach an engine's server."""

    address: Address
    key: bytes
    info: Info | None = None  # only at the private address of `Engine.client`
    context: Any = None  # for TLS

    def __repr__(self) -> str:
        return f"ConnectInfo({self.address})"

    def connect(self, patience: float = math.inf) -> "SocketChannel":
        """At a named address it blocks for the handshake, and raises `OSError` if that fails.

        At the private one it returns at once, so that a first call's time-out covers the handshake.
        """
        if self.info is None:
            sock, page = handshake.dial(self.address, self.key, self.context, patience)
            with contextlib.ExitStack() as undo:
                undo.callback(sock.close)
                undo.callback(page.close if page else bool)
                channel = NamedChannel(self, sock, page, handshake.welcome_on(sock))
                undo.pop_all()
            return channel
        try:
            return SocketChannel(self, self.info)
        except OSError as error:
            raise _no_descriptor(error).exception() from error


def _no_descriptor(error: Any) -> Fault:
    return Fault.broken(f"could not connect: {error.strerror}; {_RAISE_LIMIT}")


class SocketChannel(Channel):
    """To an engine's private address."""

    pool: Pool

    def __init__(self, to: ConnectInfo, info: Info, sock: socket.socket | None = None) -> None:
        super().__init__(info, Pool(shared=to.address.is_local))
        self._to = to
        with process.no_fork, contextlib.ExitStack() as undo:
            sock = sock or undo.enter_context(socket.socket(socket.AF_UNIX))
            self._waker = undo.enter_context(contextlib.closing(Waker()))
            # A weak reference calls this back with itself, which `next` takes as its default.
            on_return = partial(next, iter(self._waker.ring, None))
            self._endpoint = Endpoint(sock, self.pool, on_backlog=bool, on_return=on_return)
            lender = self._endpoint.lender
            self._lanes = ClientLanes(self._waker.ring, lender) if self.pool.shared else None
            process.closed_by_fork.add(sock)
            process.closed_by_fork.add(self._waker)
            undo.pop_all()
        self.has_lanes = self._lane_is_welcome = self._lanes is not None
        self._has_hinted = False  # since the last call that took the connection
        self._page: VersionPage | None = None
        self._round_trip = None if to.address.is_local else RoundTrip(self.next_id)
        self._connected = threading.Event()  # or it has failed to
        self._stopped = False
        self._end: Fault | None = None  # ends the I/O thread's loop
        self._thread = Thread("prefetch-io", self._run)

    # ---- For callers

    def _start(self) -> None:
        if not self._connected.is_set():
            self._endpoint.is_connected = False
            Thread("prefetch-helper", self._shake_hands).start()
        self._thread.start()

    def _wake(self) -> None:
        self._waker.ring()

    def let_it_leave(self) -> None:
        let_a_waiting_thread_run()

    def hint(self, request: Request) -> None:
        self._has_hinted = True
        super().hint(request)

    def open_lane(self, slots: int, may_make_one: bool) -> Lane | None:
        return self._lanes.for_a_stream(slots, may_make_one) if self._lanes else None

    def fresh_version(self) -> int | None:
        if self._page is None:
            off_main_thread(self._connected.wait)
        if self._page is None:
            raise (self._end or Fault.closed("client")).exception()
        return self.version_cell[0]

    def stop(self) -> None:
        self._stopped = True
        hang_up(self._endpoint.socket)

    def _join(self, timeout: float | None) -> None:
        self.stop()
        if self._thread.ident and threading.current_thread() is not self._thread:
            self._thread.join()

    def _after_fork(self) -> None:
        super()._after_fork()
        if self._lanes:
            self._lanes.after_fork()
        self._connected = threading.Event()
        self._connected.set()

    # ---- A lone blocking call

    def call(self, request: Request) -> Reply:
        """Waking the I/O thread twice would be much of a lone call's cost, so it takes a lane.

        It must not overtake this process's other messages. One that overtook its own hint, for
        instance, would be computed alone.
        """
        calls, lanes, lane = self.calls, self._lanes, None
        try:
            if (
                lanes
                and lanes.for_calls
                and not (self._has_hinted or calls.waits or request.initial)
            ):
                lane = lanes.for_calls.pop()
                calls.reserved = calls.weight_of(request)
                reply = lane.exchange(request) if calls.is_idle() else None
                # There is no call among these, so Ctrl-C finds the lane either given back or not.
                calls.reserved, lanes.for_calls[:], lane = 0, (lane,), None
                if calls.held:
                    self._waker.ring()
                if lanes.is_closed:
                    lanes.close_the_idle()
                if reply:
                    return reply
        except BaseException as error:
            if lane:
                calls.reserved = 0
                self._waker.ring()
                lane.close()
            if isinstance(error, Disconnected):  # The connection has the answer, or the reason.
                self._lane_is_welcome = False
            elif lane or not isinstance(error, IndexError):  # Or another thread has just taken it.
                raise
        self._has_hinted = False
        reply = super().call(request)
        # Only an engine that has answered gets a new lane, or they would pile up on a stopped one.
        if lanes and self._lane_is_welcome and calls.is_idle() and not self.fault:
            lanes.keep_one_for_calls()
        return reply

    # ---- The I/O thread

    def _run(self) -> None:
        try:
            self._serve()
        except Disconnected:
            cause = self._endpoint.write_error
            why = "a message to the engine could not be sent"
            self._end = self._end or (Fault.broken(why, cause) if cause else self._why_gone(True))
        except BaseException as error:
            self._end = self._end or Fault.broken("the connection to the engine failed", error)
        assert self._end
        if not self._connected.is_set():  # The handshake is still using the socket.
            hang_up(self._endpoint.socket)
            self._connected.wait()
        self.ended(self._end)
        self._release()

    def _shake_hands(self) -> None:
        """On a helper thread, since the inbox must be emptied even while the engine is stopped."""
        sock = self._endpoint.socket
        try:
            tune(sock)
            sock.connect(self._to.address.name)
            if self._stopped:  # That came before there was a connection to shut down.
                raise ConnectionAbortedError
            self._page = page = handshake.prove(sock, self._to.key, local=True)
            assert page
            self.version_cell = page.cell
            sock.setblocking(False)
            self._endpoint.is_connected = True
        except Exception as error:
            is_short = getattr(error, "errno", 0) in (errno.EMFILE, errno.ENFILE, errno.EBUSY)
            fault = _no_descriptor(error) if is_short else self._why_gone(was_connected=False)
            self._end = self._end or fault
        finally:
            self._connected.set()
            self._waker.ring()

    def _serve(self) -> None:
        calls, endpoint, lanes, sleep = self.calls, self._endpoint, self._lanes, select.poll()
        connection, waker = endpoint.socket.fileno(), self._waker.fileno()
        for descriptor in [waker, lanes.descriptor] if lanes else [waker]:
            sleep.register(descriptor, select.POLLIN)
        while not self._end:
            calls.wake_at = [1]
            while lanes and lanes.for_the_engine:
                endpoint.send([], lane=lanes.for_the_engine.popleft())
            if calls.inbox or calls.held:
                self._send_what_was_posted()
            endpoint.return_loans()
            if endpoint.is_connected:
                room = select.POLLOUT if endpoint.unsent else 0
                sleep.register(connection, select.POLLIN | room)
            for descriptor, events in self._poll(sleep):
                if descriptor == waker:
                    self._waker.silence()
                elif lanes and descriptor == lanes.descriptor:
                    lanes.notify()
                elif events == select.POLLOUT:
                    endpoint.flush()
                else:
                    self._read()

    def _poll(self, sleep: "select.poll") -> list[tuple[int, int]]:
        return sleep.poll()

    def _send_what_was_posted(self) -> None:
        messages = [each for _, each, _ in self.calls.take(self.fault) if not self._is_excess(each)]
        if self._round_trip:
            messages = self._round_trip.stamped(messages, time.monotonic())
        for start in range(0, len(messages), _MOST_IN_A_FRAME):
            self._endpoint.send(messages[start : start + _MOST_IN_A_FRAME])

    def _is_excess(self, message: object) -> bool:
        """Whether it is a hint, and the engine has yet to read `max_pending` such rows."""
        if type(message) is not Request or message.priority != HINT:
            return False
        rows, endpoint = message.rows, self._endpoint
        unread = rows.count * max(endpoint.unsent / max(1, rows.size()), endpoint.loans)
        return unread >= self.info.room_for(rows)

    def _read(self) -> None:
        """One read at a time, so that a flood of replies can't hold back what is to be sent."""
        if self._endpoint.unsent:
            self._endpoint.flush()
        messages, _ = self._endpoint.receive()
        replies = [message for message in messages if type(message) is Reply]
        if not self._page:
            # First, so that streams never see an older version than a caller has. The stats, from
            # which a caller gets it, may overtake the engine's word of an update.
            news = [each.version for each in messages if type(each) is frames.Updated]
            news += [each.value.version for each in replies if type(each.value) is Stats]
            self.version_cell = [max([self.version_cell[0], *news])]
        if replies:
            self._deliver(replies)
        if len(replies) < len(messages):
            for message in messages:
                self._act_on(message)

    def _deliver(self, replies: list[Reply]) -> None:
        self.calls.deliver(replies)
        if self._round_trip and self._round_trip.probe is not None:
            self._round_trip.note(replies, time.monotonic())
        if self._lanes and self._lanes.tickets:
            for reply in replies:
                if ticket := self._lanes.tickets.pop(reply.id, None):
                    ticket.reply = reply
                    wake([ticket])

    def _act_on(self, message: object) -> None:
        match message:
            case frames.Updated():
                self.updated()
            case frames.Log(level, text):
                _log.log(level, "%s", text)
            case frames.Warned(text):
                warn_from_thread(text)
            case frames.Goodbye(fault, stats):
                self._heard_last_stats(stats)
                self._end = self._end or fault

    def _heard_last_stats(self, stats: Stats | None) -> None:
        """Only the engine's owner may have its stats once it has closed."""

    def _why_gone(self, was_connected: bool) -> Fault:
        if self._stopped:
            return Fault.closed("client")
        if was_connected:
            return Fault.broken("the engine's process died, or dropped the connection")
        return Fault.gone("no engine answers: it was closed, or its process died")

    def _release(self) -> None:
        self.pool.close()
        self._endpoint.close()
        self._waker.close()
        if self._lanes:
            self._lanes.close()
        if self._page:
            self._page.close()


class NamedChannel(SocketChannel):
    """To an address that `serve` has named.

    After a long silence it fails its calls, and refuses new ones. But the engine may only have
    stalled, and still have its sessions. So the socket stays open, and it goes on if that speaks.
    """

    silence: Fault

    def __init__(
        self, to: ConnectInfo, sock: socket.socket, page: VersionPage | None, hello: frames.Welcome
    ) -> None:
        super().__init__(to, msgspec.structs.replace(hello.info, key_scope=os.urandom(16)), sock)
        sock.setblocking(False)
        self._connected.set()
        self._page = page
        self.version_cell = page.cell if page else [hello.version]
        self._allow_update = hello.allow_update
        self._pinged, self._unanswered = time.monotonic(), 0
        self.silence = Fault.broken(f"{to.address} has been silent for {SILENCE:g} s")

    def fresh_version(self) -> int | None:
        return self.version_cell[0] if self._page else None

    def stats(self) -> Stats:
        self.check()  # Otherwise the questions would pile up for a silent engine.
        return super().stats()

    def snapshot(self, weights: dict[str, Any]) -> dict[str, Any]:
        if not self._allow_update:
            raise frames.NO_UPDATES.exception()
        return super().snapshot(weights)

    def _poll(self, sleep: "select.poll") -> list[tuple[int, int]]:
        """Pings are counted, not seconds, since this process may be the one that has stalled."""
        if self.fault is self.silence and (cancels := self.calls.abandon(self.silence)):
            self._endpoint.send(cancels)
        ready = sleep.poll(1000 * PING_EVERY)
        if dict(ready).get(self._endpoint.socket.fileno(), 0) & select.POLLIN:
            self._unanswered = 0
            if self.fault is self.silence:
                self._go_on()
        elif self._unanswered * PING_EVERY >= SILENCE and self.fault == frames.GOING_AWAY:
            self._end = self.silence
        elif self._unanswered * PING_EVERY >= SILENCE and not self.fault:
            self._refuse_more(self.silence)
            if self._lanes:
                self._lanes.fail_the_waiting(self.silence)
        if (now := time.monotonic()) >= self._pinged + PING_EVERY:
            self._pinged, self._unanswered = now, self._unanswered + 1
            self._endpoint.send([])
            is_unused = self.is_replaced and not self.users.members()
            if is_unused and (self.fault is self.silence or self.calls.is_idle()):
                self._end = self._why_gone(was_connected=True)
        return ready

    def _deliver(self, replies: list[Reply]) -> None:
        # The calls that it has accepted go on, but its successor may be there for the next already.
        if frames.GOING_AWAY in filter(None, map(_FAULT, replies)):
            self._refuse_more(frames.GOING_AWAY)
        super()._deliver(replies)

    def _go_on(self) -> None:
        self._read()  # First, since what has come may be the connection's end.
        if self._lanes:
            self._lanes.silence = None
        if self.fault is self.silence and not self._end:
            self.fault = None

    def _refuse_more(self, fault: Fault) -> Fault:
        if self.fault is self.silence:
            self.fault = fault
        return super()._refuse_more(fault)

    def _why_gone(self, was_connected: bool) -> Fault:
        if self._stopped:
            return Fault.closed("client")
        return Fault.broken(f"the connection to {self._to.address} was lost")
