"""What an inference thread does next. Plain state: the core's lock guards it.

Operations are barriers: each replica lands its batches, performs the operation, and takes no batch
until all have. So a batch never meets two versions.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

from prefetch._calls.admission import Posted
from prefetch._core import latency
from prefetch._core.holdings import Holdings
from prefetch._core.pacer import Pacer
from prefetch._core.pieces import Asker, Peer, Piece
from prefetch._core.scheduler import Scheduler
from prefetch._data.classes import Identity
from prefetch._data.errors import Fault
from prefetch._data.layout import KeyOrder, Layout
from prefetch._data.messages import (
    Cancel,
    Command,
    Freeze,
    GetStats,
    Operation,
    Promote,
    Release,
    Reply,
    Request,
    ToEngine,
    Warmup,
)
from prefetch._data.rows import Rows
from prefetch._data.rules import Replan


class Run(msgspec.Struct, gc=False):
    batch: list[Piece]


class Perform(msgspec.Struct, eq=False):
    asker: Asker
    operation: Operation | Release
    waiting: set[int]  # the replicas that have yet to
    value: Any = None
    fault: Fault | None = None


class Sleep(msgspec.Struct, frozen=True, gc=False):
    """Until so many messages have come, or so many seconds have passed."""

    messages: int = 1
    seconds: float | None = None


_UNTIL_NEWS = Sleep()


class _Nobody:
    def deliver(self, replies: list[Reply]) -> None:
        pass


class _Examples:
    """The shapes that have been warmed up, which show what a sample without a batch axis is."""

    def __init__(self) -> None:
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()

    def add(self, layout: Layout) -> None:
        self._shapes.add(tuple([leaf.shape for leaf in layout.leaves]))

    def misread(self, layout: Layout) -> Fault | None:
        """Code that was written for the model passes its proxy a batch."""
        shapes = tuple([leaf.shape for leaf in layout.leaves])
        if shapes in self._shapes or tuple([x[1:] for x in shapes]) not in self._shapes:
            return None
        return Fault(
            "InputError",
            f"the sample {layout} looks like a batch of the example, but this proxy adds a batch "
            "axis; use proxy(batched=True), or warmup() this shape if it is one sample",
        )


class State:
    def __init__(self, scheduler: Scheduler, max_batch: int, replicas: int) -> None:
        self.scheduler = scheduler
        self.pacer = Pacer(max_batch if replicas == 1 else 0)
        self.barriers: deque[Perform] = deque()
        self.latencies: deque[latency.Sample] = deque(maxlen=latency.WINDOW)
        self.stats_askers: list[Asker] = []
        self.allowed_classes: frozenset[Identity] = (
            frozenset()
        )  # the classes in the owner's examples
        self._max_batch, self._replicas = max_batch, replicas
        self._key_order = KeyOrder()
        self._holdings = Holdings()
        self._examples = _Examples()
        self._batch_owed = False  # so that one update after another can't starve the calls

    def receive(self, posted: Iterable[Posted]) -> None:
        """Acts on messages in their order. A run of ordinary requests is admitted in one go."""
        run: list[Any] = []
        for entry in posted:
            message = entry[1]
            if type(message) is Request:
                self.pacer.arrived += 1
                if not (
                    message.step
                    or message.waited
                    or message.by_proxy
                    or message.rows.layout.has_keys
                ):
                    run.append(entry)
                    continue
            if run:
                self.scheduler.admit_all(run)
                run = []
            if type(message) is Request:
                self._admit(entry[0], message, entry[2] - message.waited)
            else:
                self._act_on(entry[0], message)
        if run:
            self.scheduler.admit_all(run)

    def _admit(self, peer: Peer, request: Request, sent: float) -> None:
        if (rows := request.rows).layout.has_keys:
            request = self._in_order(request, rows)
        if request.by_proxy and (fault := self._examples.misread(rows.layout)):
            self.reply((peer, request.id), fault=fault)
        elif request.step is None:
            self.scheduler.admit(peer, request, sent)
        else:
            self._admit_step(peer, request, request.step, sent)

    def _act_on(self, peer: Peer, message: ToEngine | None) -> None:
        scheduler = self.scheduler
        match message:
            case Cancel(number):
                scheduler.cancel((peer, number))
                self.reply((peer, number))
            case Promote(numbers):
                for number in numbers:
                    scheduler.promote((peer, number))
            case Command(number, GetStats()):
                self.stats_askers.append((peer, number))
            case Command(number, operation):
                if type(operation) is Warmup:
                    operation = Warmup(self._ordered(operation.row))
                    self._examples.add(operation.row.layout)
                    self.allowed_classes |= operation.row.layout.classes
                elif type(operation) is Freeze:
                    self._holdings.hold(peer, operation.token)
                self._add_barrier((peer, number), operation)
            case Release(tokens):
                self._release(tokens)
            case None:  # The peer has gone.
                scheduler.cancel_all(peer)
                self._release(self._holdings.held_by(peer))

    def _admit_step(self, peer: Peer, request: Request, step: bytes, sent: float) -> None:
        if request.initial:
            request = msgspec.structs.replace(request, initial=self._ordered(request.initial))
        if isinstance(session_step := self._holdings.begin(peer, request, step), Fault):
            self.reply((peer, request.id), fault=session_step)
        else:
            self.scheduler.admit(peer, request, sent, session_step)

    def _add_barrier(self, asker: Asker, operation: Operation | Release) -> None:
        self.barriers.append(Perform(asker, operation, set(range(self._replicas))))

    def _release(self, tokens: list[bytes]) -> None:
        if frozen := self._holdings.release(tokens):
            self._add_barrier((_Nobody(), 0), Release(frozen))

    def _in_order(self, request: Request, rows: Rows) -> Request:
        ordered = self._ordered(rows)
        return request if ordered is rows else msgspec.structs.replace(request, rows=ordered)

    def _ordered(self, rows: Rows) -> Rows:
        layout = self._key_order.applied(rows.layout)
        return rows if layout is rows.layout else Rows(layout, rows.count, rows.leaves)

    def reply(self, asker: Asker, value: Any = None, fault: Fault | None = None) -> None:
        self.scheduler.replies[asker[0]].append(Reply(asker[1], fault=fault, value=value))

    def next_step(
        self, replica: int, now: float, asleep: int, first_is_idle: bool = False
    ) -> Run | Perform | Sleep:
        """For a replica with nothing in flight. `asleep` is as for `Pacer.patience`."""
        scheduler, barriers = self.scheduler, self.barriers
        # Only one replica can have the model's state. A lone caller's single rows may never show
        # that it has any, so the others take only what the first is too busy for.
        if replica and (scheduler.in_order or first_is_idle):
            return barriers[0] if barriers and replica in barriers[0].waiting else _UNTIL_NEWS
        owed, self._batch_owed = self._batch_owed, False
        if barriers:
            if owed and (batch := scheduler.plan()):
                return Run(batch)
            return barriers[0] if replica in barriers[0].waiting else _UNTIL_NEWS
        queues = scheduler.queues
        if not scheduler.retries:
            has_room = queues.rows < self._max_batch
            if has_room and (patience := self.pacer.patience(queues.rows, now, asleep)):
                return Sleep(*patience)
            if not queues.pieces:
                return _UNTIL_NEWS
        return Run(batch) if (batch := scheduler.plan()) else _UNTIL_NEWS

    def batch_ahead(self, rows: int) -> list[Piece]:
        """A batch to stage behind those in flight, if it would be no smaller than the last."""
        scheduler = self.scheduler
        may_go = not (self.barriers or scheduler.in_order) and scheduler.queues.rows >= rows
        return scheduler.plan() if may_go else []

    def replan(self, batch: list[Piece], reason: Replan) -> None:
        was_in_order = self.scheduler.in_order
        self.scheduler.replan(batch, reason.rules, reason.lasting)
        if self.scheduler.in_order and not was_in_order and self._replicas > 1:
            # Another replica may hold an earlier call. A barrier that does nothing waits for it.
            self._add_barrier((_Nobody(), 0), Release([]))

    def performed(self, replica: int, step: Perform) -> bool:
        """Whether this replica was the last, so that the operation is over."""
        step.waiting.discard(replica)
        if step.waiting or not self.barriers or self.barriers[0] is not step:
            return False
        self.barriers.popleft()
        # Freeing weights takes no time, and a pass after each would hold up the next update.
        self._batch_owed = type(step.operation) is not Release
        return True

    def refuse_all(self, fault: Fault) -> None:
        self.scheduler.abort_waiting(fault)
        while self.barriers:
            self.reply(self.barriers.popleft().asker, fault=fault)
