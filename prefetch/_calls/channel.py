"""A process's way to one engine, wherever that runs.

A caller only posts: it appends a message and a waiter to the inbox, and sleeps until the waiter has
the reply. Giving up is another post. A subclass has the thread that empties the inbox, which is the
inference thread itself in this process, and an I/O thread for a socket or for Ray.
"""

import abc
import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any, Protocol

import msgspec

from prefetch._calls.admission import NEVER, OpenCalls
from prefetch._calls.waiters import (
    Notifier,
    RelayedWaiter,
    ThreadWaiter,
    Ticket,
    Waiter,
    checkpoint,
)
from prefetch._calls.waiting_room import RoomQuery
from prefetch._data import classes
from prefetch._data import weights as state_dicts
from prefetch._data.encode import Encoder
from prefetch._data.errors import BrokenError, ClosedError, Fault
from prefetch._data.limits import Quota
from prefetch._data.messages import (
    Cancel,
    Command,
    GetStats,
    Info,
    Operation,
    Release,
    Reply,
    Request,
    ToEngine,
)
from prefetch._data.stats import Stats
from prefetch._system import process
from prefetch._system.gil import Launches
from prefetch._system.pool import Pool
from prefetch._system.service import InOrder, Task, service
from prefetch._system.threads import off_main_thread

# Seconds that `stats` waits inside the model, where a finalizer may be holding the core's lock.
_STATS_INSIDE = 10.0
_BRIEFLY = 0.3  # seconds to wait for threads that the user's callbacks or sources may hold up
_CATCHING_UP = 0.05  # the most seconds that a call which has timed out waits for the inbox's owner


class Watcher(Protocol):
    """Hears of the engine on a thread of the library's, so it must not block."""

    def updated(self) -> None:
        """The version has changed."""

    def ended(self) -> None:
        """The channel takes no more calls, at least for now. It may hear this more than once."""


class Lane(Protocol):
    """A stream's own way to the engine, from which its readers take the replies themselves."""

    def send(self, request: Request, ticket: Ticket) -> bool:
        """Returns whether the request fits."""

    def promote(self, number: int) -> bool:
        """Marks a request as direct. Returns whether it is in this lane."""

    def collect(self) -> int | None:
        """Gives tickets their replies. Returns how many, or `None` if the engine has left."""

    def on_the_next_reply(self, notify: Callable[[], None]) -> None: ...

    def close(self, reuse: bool) -> None:
        """Cancels its requests. With `reuse`, an idle lane is kept for the next stream."""


class VersionCell(Protocol):
    """Its one item is the newest version that this process knows. Streams read it for each row."""

    def __getitem__(self, index: int, /) -> int: ...


class Channel(abc.ABC):
    """Safe on any thread, and after a Ctrl-C at any point."""

    version_cell: VersionCell = (0,)
    version_expires = math.inf  # by `time.monotonic`; from then on, reading the cell may block
    has_lanes = False
    shares_the_gil = False  # with the model
    launches: Launches | None = None  # of a model on a GPU that shares the GIL
    silence: Fault | None = None  # the one `fault` that passes, if the engine is heard again
    origin: tuple[bytes, int] | None = None  # as in `Command`, for a client that may reconnect
    # Whether its client has a newer connection, so that this stays only for its `users`.
    is_replaced = False

    def __init__(self, info: Info, pool: Pool | None, calls: OpenCalls | None = None) -> None:
        """`pool` is where callers put large samples."""
        classes.forget()
        self.info, self.pool = info, pool
        self.calls = calls or OpenCalls(info.max_pending, info.pending_bytes)
        self.encoder = Encoder(info, pool)
        self.sessions = Quota("sessions", info.most_sessions)
        self.frozen = Quota("frozen handles", info.most_frozen)
        self.next_id = itertools.count().__next__
        self.service = service
        self.fault: Fault | None = None  # While it is set, no request is accepted.
        self.forked = False
        self.last_stats: Stats | None = None  # for the engine's owner, once the engine has closed
        self.users: process.WeakGroup[object] = process.WeakGroup()  # its bindings and leases
        self._watchers: process.WeakGroup[Watcher] = process.WeakGroup()
        self._finalizers: dict[object, object] = {}
        # Settling a future takes locks that its users hold too, so it must not hold up anyone else.
        self.futures = InOrder(inside=process.LIBRARY_THREAD)
        self.callbacks = InOrder(inside="a future's callback")

    def open(self) -> None:
        """Starts the channel. It takes several steps, so it must not run on the main thread."""
        process.fork_aware.add(self)
        process.exit_aware.add(self)
        service.retain(self)
        try:
            self._start()
            # If its thread were still starting, the first pass would take it for a busy one.
            service.catch_up(_BRIEFLY)
        except BaseException:
            service.release(self)
            raise

    # ---- What each kind of channel has

    @abc.abstractmethod
    def _start(self) -> None:
        """From now on it empties the inbox, and in the end it calls `ended`."""

    @abc.abstractmethod
    def _wake(self) -> None:
        """The inbox has as many requests as its owner is waiting for. This must not block."""

    def _wake_at_once(self) -> None:
        """The inbox has something that must not wait for a pass to end."""
        self._wake()

    @abc.abstractmethod
    def stop(self) -> None:
        """Begins to close, without waiting or taking a lock."""

    @abc.abstractmethod
    def _join(self, timeout: float | None) -> None:
        """Stops, and waits for the channel's threads; but for a pass only up to `timeout`."""

    def let_it_leave(self) -> None:
        """For a caller that goes on computing, and would keep the GIL from a sending thread."""
        return None

    def hurry(self, timeout: float) -> None:
        """A request with this time-out has been posted. It must not lie unseen for long."""
        return None

    def open_lane(self, slots: int, may_make_one: bool) -> Lane | None:
        return None

    def fresh_version(self) -> int | None:
        """Returns `None` where the engine must be asked, since news of an update takes a while."""
        return self.version_cell[0]

    def version_within(self, timeout: float) -> int:
        """What the cell says. Raises `TimeoutError` if reading it blocks for too long."""
        return self.version_cell[0]

    def known_version(self) -> int:
        """The last version heard of. It never blocks."""
        return self.version_cell[0]

    def recall(self, keys: list[bytes]) -> Reply | None:
        """The reply from the cache, if this thread can have it at once."""
        return None

    def snapshot(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Private copies of the weights, in the form in which an `Update` carries them."""
        return {name: state_dicts.copied(name, x, self.pool) for name, x in weights.items()}

    # ---- Posting

    def check(self) -> None:
        """Raises the reason why the channel takes no more calls, if there is one."""
        if self.fault:
            raise self.fault.exception()

    def post(self, message: ToEngine | RoomQuery, waiter: Waiter | None = None) -> None:
        """Never blocks. The waiter gets exactly one reply, unless its request is cancelled."""
        calls = self.calls
        try:
            if type(message) is not Request:
                calls.inbox.append((waiter, message, 0.0))
                return self._attend()
            if calls.waits and waiter:
                calls.waits.begin(message.id, message.rows.count)
            calls.inbox.append((waiter, message, perf_counter()))
            if message.rows.count > 1 or calls.by_bytes:
                calls.heaviest = max(calls.weight_of(message), calls.heaviest)
            if self.fault:
                self._attend()
            elif len(calls.inbox) >= (wake_at := calls.wake_at)[0]:
                self._wake()
                wake_at[0] = NEVER  # Only now, so that others wake it if this thread stalls above.
        except BaseException:  # After Ctrl-C, the message must not lie there unseen.
            self._attend()
            raise

    def _attend(self) -> None:
        if self.forked:  # The threads and the sockets are the parent's.
            return
        if not self.calls.final_fault:
            self._wake_at_once()
        elif self.calls.inbox:  # Its owner has gone.
            service.call(self.calls.refuse_late)

    def cancel(self, number: int) -> None:
        """Says that nobody waits for this request any more. It may have ended, or never begun."""
        if not self.calls.final_fault:
            self.post(Cancel(number))

    def hint(self, request: Request) -> None:
        """Nobody waits for a hint, so those beyond `max_pending` are dropped, not held."""
        calls = self.calls
        if calls.hinted_rows < self.info.room_for(request.rows):
            calls.hinted_rows += request.rows.count or 1
            self.post(request)
        else:
            self._attend()

    def release(self, tokens: list[bytes]) -> None:
        """Frees sessions and frozen weights."""
        if self.fault in (None, self.silence):
            self.post(Release(tokens))
        for quota in self.sessions, self.frozen:  # Only now, so that the engine has room first.
            quota.tokens.difference_update(tokens)

    # ---- Posting and waiting

    def call(self, request: Request) -> Reply:
        """Blocks for the reply. On `TimeoutError` or any other error, the request is cancelled."""
        waiter = ThreadWaiter() if get_ident() == process.main_thread else RelayedWaiter()
        try:
            self.post(request, waiter)
            if (timeout := request.timeout) is not None:
                self.hurry(timeout)
            if waiter.wait(timeout) and waiter.reply:
                return waiter.reply
            raise self.timed_out([request])
        except BaseException as error:
            waiter.give_up()
            self.cancel(request.id)
            self._wait_if_behind(error)
            raise

    def _wait_if_behind(self, error: BaseException) -> None:
        """A cancelled request keeps its sample until the inbox's owner has seen it.

        A loop of calls that time out at once never sleeps, so it could outrun the owner and hold
        many times `max_pending`.
        """
        if isinstance(error, TimeoutError) and self.calls.is_behind():
            self.post(query := RoomQuery(self.next_id(), withdraws=False))
            query.seen.wait(_CATCHING_UP)

    def timed_out(self, requests: Sequence[Request]) -> Exception:
        """Returns the error of a call whose time has run out. Its caller has yet to cancel it.

        One that is still waiting for room has been kept from its pass by the calls ahead of it.
        """
        timeout = requests[0].timeout or 0.0
        held = self.calls.held_up_by_others(requests)
        for request in held:
            self.post(Cancel(request.id, refused=request.rows.count))
        if held:
            return Fault.overloaded(timeout, retry_after=timeout).exception()
        return TimeoutError(f"no result within {timeout:g} s")

    def call_all(self, messages: Sequence[Request | Reply], timeout: float | None) -> list[Reply]:
        """Blocks for a reply to each request. A reply in a request's place is taken as it is."""
        only = messages[0] if len(messages) == 1 else None
        if type(only) is Request and not process.this_thread.inside:
            return [self.call(only if timeout is None else only.within(timeout))]
        group = _CallGroup(self, messages, timeout)
        try:
            group.post()
            return group.arrived.until(group.replies, timeout, group.timed_out)
        except BaseException as error:
            group.cancel()
            self._wait_if_behind(error)
            raise

    async def acall_all(
        self, messages: Sequence[Request | Reply], timeout: float | None
    ) -> list[Reply]:
        await checkpoint()
        group = _CallGroup(self, messages, timeout)
        try:
            group.post()
            return await group.arrived.auntil(group.replies, timeout, group.timed_out)
        except GeneratorExit:  # The task is being collected with its loop, on whichever thread.
            raise
        except BaseException:
            group.cancel()
            raise

    def submit(self, request: Request, waiter: Waiter, timeout: float | None) -> None:
        """Posts the request, and blocks only until it has found room under `max_pending`."""
        calls = self.calls
        was_idle, surely_fits = calls.is_idle(), calls.surely_fits(calls.weight_of(request))
        try:
            self.post(request, waiter)
            if not surely_fits:
                self._wait_for_room(request.id, timeout)
            elif was_idle:  # Later ones can share a frame, since the engine has work.
                self.let_it_leave()
        except BaseException:
            self.cancel(request.id)
            raise

    def _wait_for_room(self, number: int, timeout: float | None) -> None:
        """The inbox's owner decides, so that a request that times out here surely never runs."""
        query = self._ask_for_room(RoomQuery(number, withdraws=timeout == 0))
        if query.is_held and not query.withdraws:
            process.refuse_to_block()
            if not query.left.wait(timeout):
                query = self._ask_for_room(RoomQuery(number, withdraws=True))
        if query.is_held:
            raise TimeoutError(f"timed out after {timeout:g} s")
        self.check()

    def _ask_for_room(self, query: RoomQuery) -> RoomQuery:
        self.post(query)
        self._wait_for_the_channel(query.seen)
        return query

    def _wait_for_the_channel(self, waiter: ThreadWaiter) -> None:
        """For an answer that needs no pass, so that even the model may wait for it."""
        inside = process.this_thread.inside
        if inside == process.LIBRARY_THREAD:
            process.refuse_to_block()
        if not waiter.wait(_STATS_INSIDE if inside else None):
            process.refuse_to_block()

    def command(self, operation: Operation) -> Ticket:
        """Starts an operation, which the engine performs between two batches."""
        self.check()
        ticket = Ticket(self.next_id(), Notifier())
        self.post(Command(ticket.id, operation, self.origin), ticket)
        return ticket

    def stats(self) -> Stats:
        """Works inside the model too, and for the owner of a closed engine."""
        if self.forked:
            self.check()
        waiter = ThreadWaiter()
        if not (self.calls.final_fault or sys.is_finalizing()):
            self.post(Command(self.next_id(), GetStats()), waiter)
            self._wait_for_the_channel(waiter)
        reply = waiter.reply or Reply(0, fault=self.fault or Fault.closed())
        stats: Stats = (reply.fault and self.last_stats) or reply.outcome()
        return msgspec.structs.replace(stats, waiting=self.calls.room.rows)

    def version(self) -> int:
        if (version := self.fresh_version()) is not None:
            return version
        if not (self.fault or process.this_thread.inside):
            with contextlib.suppress(BrokenError, ClosedError):
                return self.stats().version
        return self.version_cell[0]

    # ---- Work that lasts as long as the channel

    def watch(self, watcher: Watcher) -> None:
        """The watcher is held weakly."""
        self._watchers.add(watcher)

    def when_collected(self, value: object, task: Task) -> Task:
        """Runs the task on the service thread once the value is gone, unless the channel has ended.

        Returns a function that calls that off.
        """
        return service.when_collected(value, task, self._finalizers)

    # ---- The engine's news

    def updated(self) -> None:
        for watcher in self._watchers.members():
            watcher.updated()

    def replace(self) -> None:
        """Its client has a newer connection, of whose updates the streams here would hear late."""
        self.is_replaced = True
        for watcher in self._watchers.members():
            watcher.ended()

    def ended(self, fault: Fault) -> None:
        """No more replies will come."""
        self.calls.end(self._refuse_more(fault))
        self._finalizers.clear()
        service.release(self)

    # ---- Closing

    def close(self, fault: Fault, timeout: float | None = None) -> None:
        """Fails what waits with the fault, and returns once the channel's threads have ended."""
        if self.forked:
            return
        if process.may_wait_for_threads():
            off_main_thread(self._close, fault, timeout)
        else:
            self._refuse_more(fault)
            self.stop()

    def _close(self, fault: Fault, timeout: float | None) -> None:
        self._refuse_more(fault)
        self._join(timeout)
        self.futures.catch_up(_BRIEFLY)
        self.callbacks.catch_up(_BRIEFLY)
        service.catch_up(_BRIEFLY)

    def at_exit(self) -> None:
        self._refuse_more(Fault.closed())
        self._finalizers.clear()

    def _refuse_more(self, fault: Fault) -> Fault:
        """Returns the first fault, which is the one that callers get."""
        fault = self.fault = self.fault or fault
        self._attend()
        for watcher in self._watchers.members():
            watcher.ended()
        return fault

    def _after_fork(self) -> None:
        self.forked = True
        self.fault = self.fault or Fault.broken(
            "an Engine, or a stream or future from before a fork, can't be used after it; "
            "give engine.client() to other processes"
        )


class _CallGroup:
    """Several requests whose caller wants all the replies or none."""

    def __init__(
        self, channel: Channel, messages: Sequence[Request | Reply], timeout: float | None
    ) -> None:
        self.arrived = Notifier()
        self._channel, self._timeout = channel, timeout
        self._requests = [each for each in messages if isinstance(each, Request)]
        if timeout is not None:
            timed = partial(msgspec.structs.replace, timeout=timeout, made_at=perf_counter())
            self._requests = list(map(timed, self._requests))
        self._tickets = [
            Ticket(each.id, self.arrived, each if isinstance(each, Reply) else None)
            for each in messages
        ]
        self._open = [ticket for ticket in self._tickets if ticket.reply is None]

    def post(self) -> None:
        if self._requests:
            process.refuse_to_block()
        for request, ticket in zip(self._requests, self._open, strict=True):
            self._channel.post(request, ticket)
        if self._timeout is not None:
            self._channel.hurry(self._timeout)

    def replies(self) -> list[Reply] | None:
        """Raises as soon as one is refused, since the others' passes would then be wasted."""
        if self._timeout is not None:
            for reply in [ticket.reply for ticket in self._open]:
                if reply and reply.fault and reply.fault.is_refusal:
                    raise reply.fault.exception()
        while self._open and self._open[-1].reply:
            self._open.pop()
        return None if self._open else [each.reply for each in self._tickets if each.reply]

    def timed_out(self) -> Exception:
        return self._channel.timed_out(self._requests)

    def cancel(self) -> None:
        for ticket in self._open:
            self._channel.cancel(ticket.id)
