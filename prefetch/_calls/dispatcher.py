"""One process's open calls: admits requests up to `max_pending`, and hands replies to waiters.

There is no lock. Each step is one atomic change of a table, and whoever pops a request's id from
`_open` ends it. A request enters `_open` before its room is checked, so that two callers can't take
the same room. Only the housekeeper's thread admits the requests that had to be held.

Streams keep to `max_pending` by themselves, each on its own, so that they never take a call's room.
"""

import contextlib
import itertools
import sys
import weakref
from collections import deque
from threading import get_ident
from time import perf_counter
from typing import Any, Protocol

import msgspec

from prefetch._calls import threads
from prefetch._calls.channel import Channel, Lane
from prefetch._calls.trace import Waits
from prefetch._calls.waiters import RelayedWaiter, Signal, ThreadWaiter, Ticket, Waiter, wake
from prefetch._data import classes
from prefetch._data.encode import Encoder
from prefetch._data.errors import BrokenError, ClosedError, Fault
from prefetch._data.messages import (
    Cancel,
    Command,
    GetStats,
    Operation,
    Release,
    Reply,
    Request,
)
from prefetch._data.stats import Stats
from prefetch._system import process
from prefetch._system.threads import off_main_thread


class Watcher(Protocol):
    def updated(self) -> None: ...

    def ended(self) -> None: ...


class _Held(msgspec.Struct):
    request: Request
    waiter: Waiter
    admitted: Signal | None
    since: float


_NOBODY = Ticket(-1, Signal())  # holds the room of a call that reads its own reply
_STATS_INSIDE = 10.0  # seconds; a finalizer may hold the model's thread under the core's lock


class Dispatcher:
    def __init__(self, channel: Channel) -> None:
        classes.forget()
        self.channel = channel
        self.info = channel.info
        self.encoder = Encoder(channel.info, channel.pool)
        self.next_id = itertools.count().__next__
        self.feeders = threads.ThreadPool("prefetch-feeder")
        self.housekeeper = threads.SerialThread("prefetch-housekeeper")
        self.futures = threads.SerialThread("prefetch-futures")
        self.callbacks = threads.SerialThread("prefetch-callbacks", "a future's callback")
        self.fault: Fault | None = None  # once set, no request is accepted
        self.forked = False
        self.waits: Waits | None = None  # while profiling
        self._limit = channel.info.pending_bytes or channel.info.max_pending
        self._by_bytes = channel.info.pending_bytes > 0
        self._heaviest = 1  # of the requests since one was last alone
        self._open: dict[int, Waiter] = {}
        self._extra_weight: dict[int, int] = {}  # open requests' weights beyond one: rows, or bytes
        self._streamed: dict[int, Waiter] = {}  # the streams' open requests
        self._withdrawn: dict[int, int] = {}  # rows that the engine has yet to let go of
        self._commands: dict[int, Waiter] = {}
        self._held: dict[int, _Held] = {}
        self._turns: deque[int] = deque()  # of the held
        self._watchers: dict[int, weakref.ref[Watcher]] = {}
        self._over = False
        process.fork_aware.add(self)
        process.exit_aware.add(self)
        channel.open(self)

    @property
    def idle(self) -> bool:
        return not (self._open or self._streamed)

    def check(self) -> None:
        if self.fault:
            raise self.fault.exception()

    def watch(self, watcher: Watcher) -> None:
        for number, other in self._watchers.copy().items():
            if other() is None:
                self._watchers.pop(number, None)
        self._watchers[self.next_id()] = weakref.ref(watcher)

    # ---- Requests on their way out

    def call(self, request: Request, timeout: float | None) -> Reply:
        """Blocks for the reply."""
        exchange, number = self.channel.exchange, request.id
        if exchange and timeout is None and not (self._open or self._held or self.waits):
            try:
                if request.rows.count != 1 or self._by_bytes:
                    self._extra_weight[number] = self._weight_of(request) - 1
                self._open[number] = _NOBODY
                reply = exchange(request) if len(self._open) == 1 else None
                self._leave(number)
            except BaseException:  # not `finally`, which a Ctrl-C could cut short
                self._leave(number)
                raise
            if reply:
                return reply
        waiter = ThreadWaiter() if get_ident() == process.main_thread else RelayedWaiter()
        try:
            self.send(request, waiter, True)
            if waiter.wait(timeout) and waiter.reply:
                return waiter.reply
            raise TimeoutError(f"no result within {timeout:g} s")
        except BaseException:
            waiter.give_up()
            self.abandon(number)
            raise

    def send(
        self, request: Request, waiter: Waiter, urgent: bool = False, admitted: Signal | None = None
    ) -> None:
        """Never blocks. A request that finds no room is held, and sent when others have ended."""
        number, rows = request.id, request.rows.count
        if self.waits:
            self.waits.begin(number, rows)
        if self._by_bytes:
            rows = self._weight_of(request)
        if rows != 1:
            self._extra_weight[number] = rows - 1
        self._open[number] = waiter
        if self._held:
            has_room = False
        elif self._extra_weight or self._withdrawn:
            has_room = self._has_room(rows)
        else:
            has_room = len(self._open) <= self._limit
        if self.fault:
            self.deliver([Reply(number, fault=self.fault)])
        elif has_room:
            self.channel.post(request, urgent)
        elif self._leave(number):
            self._held[number] = _Held(request, waiter, admitted, perf_counter())
            self._turns.append(number)
            self.housekeeper.call(self._admit)

    def send_for_a_stream(self, request: Request, ticket: Ticket, lane: Lane | None) -> None:
        """If the engine ends meanwhile, the stream hears of that as a watcher."""
        self._streamed[request.id] = ticket
        if waits := self.waits:
            waits.begin(request.id, request.rows.count)
        if waits or not (lane and lane.send(request, ticket)):
            self.channel.post(request, True)

    def collect(self, lane: Lane) -> list[Ticket] | None:
        for ticket in (answered := lane.collect()) or ():
            self._streamed.pop(ticket.id, None)
        return answered

    def withdraw(self, number: int) -> None:
        """A stream has no more use for this request."""
        if self._streamed.pop(number, None) and not self.fault:
            self.channel.post(Cancel(number), True)

    def is_held(self, number: int) -> bool:
        return number in self._held

    def abandon(self, number: int) -> None:
        """Nobody waits for this request any more."""
        self._held.pop(number, None)
        rows = 1 + self._extra_weight.pop(number, 0)
        if self._open.pop(number, None) is not None and not self.forked:
            try:
                self._withdrawn[number] = rows
                self.channel.post(Cancel(number), True)
            except BaseException:
                self._withdrawn.pop(number, None)
                raise
        if self._held and not self.forked:
            self.housekeeper.call(self._admit)

    def release(self, tokens: list[bytes]) -> None:
        """Sessions and frozen handles."""
        if not self.fault:
            self.channel.post(Release(tokens), True)

    def _weight_of(self, request: Request) -> int:
        rows = request.rows
        weight = max(1, rows.count * rows.layout.row_bytes) if self._by_bytes else rows.count
        self._heaviest = max(weight, self._heaviest if self._open else 1)
        return weight

    def _has_room(self, rows: int) -> bool:
        """For a request that has entered. One that is larger than the limit is admitted alone."""
        if self._withdrawn and sum(self._withdrawn.copy().values()) > self._limit:
            return False
        if self._by_bytes and len(self._open) * self._heaviest <= self._limit:
            return True  # without a sum over what may be very many
        load = len(self._open) + sum(self._extra_weight.copy().values())
        return load <= self._limit or load == rows

    def _leave(self, number: int) -> bool:
        """Whether the request was still open."""
        if self._extra_weight:
            self._extra_weight.pop(number, None)
        was_open = self._open.pop(number, None) is not None
        if self._held:
            self.housekeeper.call(self._admit)
        return was_open

    def _admit(self) -> None:
        """On the housekeeper's thread."""
        while self._turns:
            if (held := self._held.get(self._turns[0])) and not self._admit_one(held):
                return
            self._turns.popleft()

    def _admit_one(self, held: _Held) -> bool:
        """Whether it has left the held."""
        number, rows = held.request.id, self._weight_of(held.request)
        self._extra_weight[number] = rows - 1
        self._open[number] = held.waiter
        fits = self.fault is not None or self._has_room(rows)
        if not fits or self._held.pop(number, None) is None:
            self._open.pop(number, None)
            self._extra_weight.pop(number, None)
            return fits
        if rows == 1:
            self._extra_weight.pop(number, None)
        if self.fault:
            self.deliver([Reply(number, fault=self.fault)])
        else:
            request = msgspec.structs.replace(held.request, waited=perf_counter() - held.since)
            self.channel.post(request)
            if number not in self._open:  # a cancellation may have overtaken it
                self.channel.post(Cancel(number))
        if held.admitted:
            held.admitted.notify()
        return True

    # ---- Operations

    def command(self, operation: Operation) -> Ticket:
        self.check()
        ticket = Ticket(self.next_id(), Signal())
        self._send_command(ticket.id, operation, ticket)
        return ticket

    def perform(self, operation: Operation) -> Any:
        """Blocks for the operation's value."""
        ticket = self.command(operation)
        return ticket.group.until(lambda: ticket.reply).outcome()

    def stats(self) -> Stats:
        """Works inside the model too, and for the owner of a closed engine."""
        if self.forked:
            self.check()
        inside, waiter = process.this_thread.inside, ThreadWaiter()
        if inside == process.LIBRARY_THREAD and not self._over:
            process.refuse_to_block()
        self._send_command(self.next_id(), GetStats(), waiter)
        while (reply := waiter.reply) is None:
            if not waiter.wait(_STATS_INSIDE if inside else None):
                process.refuse_to_block()
        stats: Stats = (reply.fault and self.channel.last_stats()) or reply.outcome()
        waiting = sum([held.request.rows.count for held in self._held.copy().values()])
        return msgspec.structs.replace(stats, waiting=waiting)

    def version(self) -> int:
        if (version := self.channel.fresh_version()) is not None:
            return version
        if not (self.fault or process.this_thread.inside):
            with contextlib.suppress(BrokenError, ClosedError):
                return self.stats().version
        return self.channel.version_cell[0]

    def _send_command(self, number: int, operation: Operation, waiter: Waiter) -> None:
        try:
            self._commands[number] = waiter
            if self._over or sys.is_finalizing():
                self.deliver([Reply(number, fault=self.fault)])
            else:
                self.channel.post(Command(number, operation), True)
        except BaseException:
            self._commands.pop(number, None)
            raise

    # ---- What the channel says

    def deliver(self, replies: list[Reply]) -> None:
        pop, waiters = self._open.pop, []
        for reply in replies:
            waiter = (
                pop(reply.id, None)
                or self._streamed.pop(reply.id, None)
                or self._commands.pop(reply.id, None)
            )
            if waiter is None:
                self._withdrawn.pop(reply.id, None)
            else:
                waiter.reply = reply
                waiters.append(waiter)
        if self._extra_weight:
            for reply in replies:
                self._extra_weight.pop(reply.id, None)
        if waits := self.waits:
            waits.end(reply.id for reply in replies)
        if len(waiters) == 1:
            waiters[0].wake_all(waiters)
        else:
            wake(waiters)
        if self._held:
            self.housekeeper.call(self._admit)

    def updated(self) -> None:
        for watcher in self._living_watchers():
            watcher.updated()

    def ended(self, fault: Fault) -> None:
        self._refuse_more(fault)
        self._over = True
        numbers = [*self._open.copy(), *self._commands.copy()]
        self.deliver([Reply(number, fault=self.fault) for number in numbers])
        self._release_threads()

    # ---- The end

    def close(self, fault: Fault, timeout: float | None = None) -> None:
        if self.forked:
            return
        if process.may_wait_for_threads():
            off_main_thread(self._close, fault, timeout)
        else:
            self._refuse_more(fault)
            self.channel.stop()

    def _close(self, fault: Fault, timeout: float | None) -> None:
        self._refuse_more(fault)
        self.channel.close(timeout)
        self._release_threads()
        threads.join([self.housekeeper, self.futures, self.callbacks, self.feeders], 0.3)

    def at_exit(self) -> None:
        self._refuse_more(Fault.closed())
        self._release_threads()
        threads.join([self.housekeeper, self.futures, self.callbacks], 1)
        threads.join([self.feeders], 0.2)
        for thread in self.feeders.threads | self.callbacks.threads:
            thread.end_for_exit()

    def _refuse_more(self, fault: Fault) -> None:
        self.fault = self.fault or fault
        if self._held:
            self.housekeeper.call(self._admit)
        for watcher in self._living_watchers():
            watcher.ended()

    def _release_threads(self) -> None:
        for owner in self.feeders, self.housekeeper, self.futures, self.callbacks:
            owner.release()

    def _living_watchers(self) -> list[Watcher]:
        return [watcher for each in self._watchers.copy().values() if (watcher := each())]

    def _after_fork(self) -> None:
        self.forked = True
        self.fault = self.fault or Fault.broken(
            "an Engine, or a stream or future from before a fork, can't be used after it; "
            "give engine.client() to other processes"
        )
