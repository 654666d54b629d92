"""Acts on each message, and decides what an inference thread does next.

An operation, such as an update, is a barrier: each replica finishes its batches, performs the
operation, and takes no batch until all have. So a batch never meets two versions of the weights.
This is plain state under the core's lock.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

from prefetch._calls.admission import Posted
from prefetch._core.deadlines import Deadlines
from prefetch._core.items import BatchItem, Peer, RequestKey
from prefetch._core.pacer import Pacer
from prefetch._core.scheduler import Scheduler
from prefetch._core.sessions import SessionTable
from prefetch._data.classes import Identity
from prefetch._data.errors import Fault
from prefetch._data.layout import KeyOrder, Layout, clear_if_full
from prefetch._data.messages import (
    Cancel,
    Command,
    Freeze,
    GetStats,
    Operation,
    Pause,
    Promote,
    Release,
    Reply,
    Request,
    ToEngine,
    Update,
    Warmup,
)
from prefetch._data.rows import Rows
from prefetch._data.rules import Replan


class RunBatch(msgspec.Struct, gc=False):
    """Tells a worker to run this batch."""

    batch: list[BatchItem]


class Perform(msgspec.Struct, eq=False):
    """Tells a worker to perform an operation. All workers get the same object, and fill it in."""

    request_key: RequestKey
    operation: Operation | Release
    # The replicas that have yet to perform it.
    waiting: set[int]
    value: Any = None
    fault: Fault | None = None


class Sleep(msgspec.Struct, frozen=True, gc=False):
    """Tells a worker to sleep until so many messages have come, or so many seconds have passed."""

    messages: int = 1
    seconds: float | None = None


_UNTIL_A_MESSAGE = Sleep()
_OVERTAKEN = Fault("RuntimeError", "this client has made a later update, by a newer connection")


class _Nobody:
    """The peer of an operation that the engine starts by itself, whose reply nobody reads."""

    def deliver(self, replies: list[Reply]) -> None:
        pass


class _Examples:
    """The shapes that have been warmed up, which show what a sample without a batch axis is."""

    def __init__(self) -> None:
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()

    def add(self, layout: Layout) -> None:
        self._shapes.add(tuple([leaf.shape for leaf in layout.leaves]))

    def check_not_a_batch(self, layout: Layout) -> Fault | None:
        """Returns a fault if what a proxy sent as one sample looks like a batch of an example.

        That is an easy mistake, since code that was written for the model passes it batches.
        """
        shapes = tuple([leaf.shape for leaf in layout.leaves])
        if shapes in self._shapes or tuple([x[1:] for x in shapes]) not in self._shapes:
            return None
        return Fault(
            "InputError",
            f"the sample {layout} looks like a batch of the example, but this proxy adds a batch "
            "axis; use proxy(batched=True), or warmup() this shape if it is one sample",
        )


class State:
    """Everything that the workers' next actions depend on."""

    def __init__(self, scheduler: Scheduler, max_batch: int, replicas: int) -> None:
        self.scheduler = scheduler
        # With several replicas no batch waits, which a pacer with no room for rows brings about.
        self.pacer = Pacer(max_batch if replicas == 1 else 0)
        self.deadlines = Deadlines(scheduler, max_batch)
        self.barriers: deque[Perform] = deque()
        self.stats_requests: list[RequestKey] = []
        # The classes in the owner's examples.
        self.allowed_classes: frozenset[Identity] = frozenset()
        self._max_batch, self._replicas = max_batch, replicas
        self._key_order = KeyOrder()
        self._sessions = SessionTable(self._ordered)
        self._examples = _Examples()
        self._updated_by: dict[bytes, int] = {}  # each client's newest connection, but its first
        # A batch runs between two operations, so that a series of updates can't starve the calls.
        self._batch_owed = False

    def receive(self, posted: Iterable[Posted], now: float, busy_since: float | None) -> None:
        """Acts on messages in order. Neighbouring ordinary requests are admitted together.

        `busy_since` is the start of the running pass, or `None` if a replica is free.
        """
        ordinary: list[Any] = []
        for entry in posted:
            message = entry[1]
            if type(message) is Request:
                self.pacer.arrived += 1
                if not (
                    message.step
                    or message.waited
                    or message.by_proxy
                    or message.rows.layout.has_keys
                ) and (
                    message.timeout is None or self.deadlines.defers(message, entry[2], busy_since)
                ):
                    ordinary.append(entry)
                    continue
            if ordinary:
                self.scheduler.admit_all(ordinary)
                ordinary = []
            if type(message) is Request:
                self._admit(entry[0], message, sent := entry[2] - message.waited)
                if message.timeout is not None:
                    self.deadlines.judge((entry[0], message.id), message, sent, now, busy_since)
            else:
                self._act_on(entry[0], message, now)
        if ordinary:
            self.scheduler.admit_all(ordinary)

    def _admit(self, peer: Peer, request: Request, sent: float) -> None:
        """Admits a request that needs more than a place in a queue."""
        if (rows := request.rows).layout.has_keys:
            request = self._with_ordered_keys(request, rows)
        if request.by_proxy and (fault := self._examples.check_not_a_batch(rows.layout)):
            self.reply((peer, request.id), fault=fault)
        elif request.step is None:
            self.scheduler.admit(peer, request, sent)
        else:
            self._admit_step(peer, request, request.step, sent)

    def _act_on(self, peer: Peer, message: ToEngine | Pause | None, now: float) -> None:
        scheduler = self.scheduler
        match message:
            case Cancel(number, refused):
                scheduler.cancel((peer, number), now)
                scheduler.count_refused(refused)
                self.reply((peer, number))
            case Pause(True):
                scheduler.pause(peer)
            case Pause(False):
                scheduler.resume(peer)
            case Promote(numbers):
                for number in numbers:
                    scheduler.promote((peer, number))
            case Command(number, GetStats()):
                self.stats_requests.append((peer, number))
            case Command(number, Update(), (client, connection)) if self._is_old(
                client, connection
            ):
                self.reply((peer, number), fault=_OVERTAKEN)
            case Command(number, operation):
                if type(operation) is Warmup:
                    operation = Warmup(self._ordered(operation.row))
                    self._examples.add(operation.row.layout)
                    self.allowed_classes |= operation.row.layout.classes
                elif type(operation) is Freeze:
                    self._sessions.set_owner(peer, operation.token)
                self._add_barrier((peer, number), operation)
            case Release(tokens):
                self._release(tokens)
            case None:  # The peer has gone.
                scheduler.cancel_all(peer)
                self._release(self._sessions.owned_by(peer))

    def _is_old(self, client: bytes, connection: int) -> bool:
        """Notes an update. Returns whether that client has updated by a newer connection already.

        An update that failed in a silence may still be on its way, and must not undo a later one.
        """
        newest = self._updated_by.get(client, 0)
        if connection > newest:
            clear_if_full(self._updated_by, most=1 << 16)
            self._updated_by[client] = connection
        return connection < newest

    def _admit_step(self, peer: Peer, request: Request, step: bytes, sent: float) -> None:
        if isinstance(session_step := self._sessions.begin(peer, request, step), Fault):
            self.reply((peer, request.id), fault=session_step)
        else:
            self.scheduler.admit(peer, request, sent, session_step)

    def _add_barrier(self, request_key: RequestKey, operation: Operation | Release) -> None:
        self.barriers.append(Perform(request_key, operation, set(range(self._replicas))))

    def _release(self, tokens: list[bytes]) -> None:
        if frozen := self._sessions.release(tokens):
            self._add_barrier((_Nobody(), 0), Release(frozen))

    def _with_ordered_keys(self, request: Request, rows: Rows) -> Request:
        ordered = self._ordered(rows)
        return request if ordered is rows else msgspec.structs.replace(request, rows=ordered)

    def _ordered(self, rows: Rows) -> Rows:
        """Puts dicts' keys in one order, so that samples that differ only in it share batches."""
        layout = self._key_order.applied(rows.layout)
        return rows if layout is rows.layout else Rows(layout, rows.count, rows.leaves)

    def reply(self, request_key: RequestKey, value: Any = None, fault: Fault | None = None) -> None:
        self.scheduler.replies[request_key[0]].append(
            Reply(request_key[1], fault=fault, value=value)
        )

    def next_action(
        self, replica: int, now: float, asleep: int, first_is_idle: bool = False
    ) -> RunBatch | Perform | Sleep:
        """Returns the next action of a replica with nothing in flight.

        `asleep` counts the answered callers that are known not to have been woken yet.
        """
        scheduler, barriers = self.scheduler, self.barriers
        # A model that keeps state must run on one replica only. The checks may never notice that
        # state in a lone caller's single rows, so the others take only what the first is too busy
        # for.
        if replica and (scheduler.in_order or first_is_idle):
            return barriers[0] if barriers and replica in barriers[0].waiting else _UNTIL_A_MESSAGE
        queues, go_by = scheduler.queues, math.inf
        if now >= self.deadlines.review_at or now < queues.patience.runs_out_until:
            go_by = self._shed_load(now)
        owed, self._batch_owed = self._batch_owed, False
        if barriers:
            if owed and (batch := scheduler.plan(now)):
                return RunBatch(batch)
            return barriers[0] if replica in barriers[0].waiting else _UNTIL_A_MESSAGE
        if not scheduler.retries:
            may_wait = queues.rows < self._max_batch and now < go_by
            if may_wait and (wait := self.pacer.how_long_to_wait(queues.rows, now, asleep)):
                return Sleep(wait[0], min(wait[1], go_by - now))
            if not queues.item_count:
                return _UNTIL_A_MESSAGE
        return RunBatch(batch) if (batch := scheduler.plan(now)) else _UNTIL_A_MESSAGE

    def batch_ahead(self, rows: int, now: float) -> list[BatchItem]:
        """Returns a batch to launch behind those in flight, if at least `rows` rows wait."""
        scheduler = self.scheduler
        if now >= self.deadlines.review_at or now < scheduler.queues.patience.runs_out_until:
            self._shed_load(now)
        may_go = not (self.barriers or scheduler.in_order) and scheduler.queues.rows >= rows
        return scheduler.plan(now) if may_go else []

    def _shed_load(self, now: float) -> float:
        """Keeps the next batch for calls that can still be in time. Returns when it must start."""
        go_by = self.deadlines.drop_the_late(now)
        self.scheduler.queues.arrange(now)
        return go_by

    def replan(self, batch: list[BatchItem], reason: Replan) -> None:
        """Takes back a batch that a replica refused, as `Scheduler.replan` does."""
        was_in_order = self.scheduler.in_order
        self.scheduler.replan(batch, reason.rules, reason.lasting)
        if self.scheduler.in_order and not was_in_order and self._replicas > 1:
            # Another replica may hold an earlier call. A barrier that does nothing waits for it.
            self._add_barrier((_Nobody(), 0), Release([]))

    def performed(self, replica: int, barrier: Perform) -> bool:
        """Notes that a replica has performed the operation, and returns whether it was the last."""
        barrier.waiting.discard(replica)
        if barrier.waiting or not self.barriers or self.barriers[0] is not barrier:
            return False
        self.barriers.popleft()
        # Freeing weights takes no time, and a pass after each would hold up the next update.
        self._batch_owed = type(barrier.operation) is not Release
        return True

    def refuse_all(self, fault: Fault) -> None:
        """Fails every request and operation that waits."""
        self.scheduler.abort_waiting(fault)
        while self.barriers:
            self.reply(self.barriers.popleft().request_key, fault=fault)
