"""One process's open calls: which may go to the engine now, and who waits for each reply.

Callers only append to `inbox`, which is one step that no signal handler can split. The rest is
plain state that belongs to the channel's own threads. They `take` what has been posted, and
`deliver` the replies. The lock is among those threads, and no caller ever takes it.

`max_pending` bounds the weight of the calls that are with the engine, in rows or in bytes. A call
that finds no room is held in the `WaitingRoom`. One that is larger than the limit is admitted
alone. Streams keep to the limit by themselves, each on its own, so they never take a call's room.
"""

import sys
import threading
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import msgspec

from prefetch._calls.trace import Waits
from prefetch._calls.waiters import Waiter, wake
from prefetch._calls.waiting_room import Held, RoomQuery, WaitingRoom
from prefetch._data.errors import Fault
from prefetch._data.layout import Layout
from prefetch._data.messages import Cancel, Command, Pause, Reply, Request, ToEngine

NEVER = sys.maxsize  # as `wake_at`

# A message on its way to the engine, with who gets its reply, and the time at which it was posted.
Posted = tuple[Any, ToEngine | Pause | None, float]


class OpenCalls:
    def __init__(self, max_pending: int, pending_bytes: int = 0) -> None:
        self.inbox: deque[tuple[Waiter | None, Any, float]] = deque()
        # The length of the inbox at which a caller wakes the owner, and then sets this to `NEVER`.
        # The owner makes a new list before each sleep, so a caller that is late disarms an old one.
        self.wake_at = [NEVER]
        self.heaviest = 1  # No request in the inbox has a greater weight.
        self.hinted_rows = 0  # in the inbox, roughly
        self.reserved = 0  # the weight of a call that has gone round the inbox, by a lane
        self.waits: Waits | None = None  # while profiling
        self.limit = pending_bytes or max_pending
        self.load = 0  # the weight of the calls that are with the engine
        self.room = WaitingRoom()
        self.held = self.room.held
        self.final_fault: Fault | None = None  # why no more replies will come
        self.by_bytes = pending_bytes > 0
        # By id, with their weights, and the layouts of those that are requests.
        self._open: dict[int, tuple[Waiter, int, Layout | None]] = {}
        # Cancelled calls count until the engine confirms that it has let go of them. Otherwise
        # those that time out on an engine that has stopped would pile up without bound.
        self._withdrawn: dict[int, int] = {}
        self._withdrawn_load = 0
        self._lock = threading.Lock()

    # ---- For callers, who only read

    def weight_of(self, request: Request) -> int:
        rows = request.rows
        return (rows.size() if self.by_bytes else rows.count) or 1

    def is_idle(self) -> bool:
        """Whether nothing is on its way, and nobody waits. An entry leaves the inbox last."""
        return not (self.inbox or self._open or self.held or self._withdrawn)

    def held_up_by_others(self, requests: Sequence[Request]) -> list[Request]:
        """Returns those of one call's requests that wait for room, unless that call is alone."""
        held = [request for request in requests if request.id in self.held]
        own = len(held) + sum([request.id in self._open for request in requests])
        return held if self.reserved or len(self._open) + len(self.held) > own else []

    def surely_fits(self, weight: int) -> bool:
        """Whether a call would be admitted at once. If not, only the owner can tell."""
        unseen = len(self.inbox) * self.heaviest
        if self.held or self._withdrawn_load + unseen > self.limit:
            return False
        load = unseen + self.load + self.reserved
        return not load or load + weight <= self.limit

    def is_behind(self) -> bool:
        """Whether there may be no room, and the inbox has a request that its owner has not seen."""
        return not self.surely_fits(0) and any(
            type(message) is Request for _, message, _ in self.inbox.copy()
        )

    # ---- For the channel's threads

    def take(self, fault: Fault | None) -> list[Posted]:
        """Empties the inbox, and returns what is to go to the engine now.

        With a `fault`, the channel is closing, so requests get that in place of being sent.
        """
        inbox, calls = self.inbox, self._open
        admitted: list[Posted] = []
        woken: list[Waiter] = []
        with self._lock:
            if self.final_fault:
                return admitted
            self.hinted_rows = 0
            entries = inbox.copy()
            for waiter, message, posted in entries:
                if type(message) is not Request or waiter is None:
                    if self._note(waiter, message, woken):
                        admitted.append((self, message, posted))
                    continue
                weight, rows = 0, message.rows
                if waiter.takes_room:
                    weight = self.weight_of(message) if self.by_bytes else rows.count or 1
                    is_crowded = self.held or self._withdrawn or self.reserved
                    if is_crowded or fault or self.load + weight > self.limit:
                        self.room.add(Held(waiter, message, posted, weight))
                        self._admit_held(fault, admitted, woken)
                        continue
                    self.load += weight
                calls[message.id] = waiter, weight, rows.layout
                admitted.append((self, message, posted))
            if self.held:
                self._admit_held(fault, admitted, woken)
            # They leave only now, so that a caller always finds them in one place or the other.
            for _ in entries:
                inbox.popleft()
            if not inbox:
                self.heaviest = 1
        if woken:
            wake(woken)
        return admitted

    def deliver(self, replies: list[Reply]) -> None:
        """Hands each reply to its waiter. The owner must `take` again if any call is held."""
        pop, waiters, freed = self._open.pop, [], 0
        with self._lock:
            is_crowded = self.held or self.room.let_in
            for reply in replies:
                if call := pop(reply.id, None):
                    waiter, weight, layout = call
                    if is_crowded or reply.in_order:
                        self.room.learn_from(reply, layout, perf_counter())
                    waiters.append(waiter)
                    freed += weight
                    waiter.reply = reply
                else:
                    self._withdrawn_load -= self._withdrawn.pop(reply.id, 0)
            self.load -= freed
        if waits := self.waits:
            waits.end(reply.id for reply in replies)
        if len(waiters) == 1:
            waiters[0].wake_all(waiters)
        else:
            wake(waiters)

    def end(self, fault: Fault) -> None:
        """Fails every call, since no more replies will come."""
        self.take(fault)
        with self._lock:
            self.final_fault = fault
            numbers = [*self._open, *self._withdrawn]
        self.deliver([Reply(number, fault=fault) for number in numbers])
        self.refuse_late()

    def abandon(self, fault: Fault) -> list[Cancel]:
        """Fails the calls that are with the engine, and returns the cancellations to send it."""
        woken: list[Waiter] = []
        with self._lock:
            cancels = list(map(Cancel, self._open))
            for cancel in cancels:
                woken.append(waiter := self._open[cancel.id][0])
                self._note(None, cancel, woken)
                waiter.reply = Reply(cancel.id, fault=fault)
        wake(woken)
        return cancels

    def refuse_late(self) -> None:
        """Fails what was posted as the channel ended, or afterwards."""
        with self._lock:
            late = [self.inbox.popleft() for _ in range(len(self.inbox))]
        for waiter, message, _ in late:
            if type(message) is RoomQuery:
                wake(_answered(message))
            elif waiter:
                waiter.reply = Reply(message.id, fault=self.final_fault)
                wake([waiter])

    def _note(self, waiter: Waiter | None, message: object, woken: list[Waiter]) -> bool:
        """For anything but a call's request. Returns whether the engine has to hear of it."""
        match message:
            case Command(number) if waiter:
                self._open[number] = waiter, 0, None
            case Cancel(number, refused):
                self.room.give_up(number, perf_counter())
                if not (call := self._open.pop(number, None)):
                    return refused > 0
                self._withdrawn[number] = weight = call[1]
                self.load, self._withdrawn_load = self.load - weight, self._withdrawn_load + weight
            case RoomQuery(number):
                if held := self.held.get(number):
                    held.query = message
                    if message.withdraws:
                        self.room.remove(number)
                woken += [message.seen] if held else _answered(message)
                return False
        return True

    def _admit_held(self, fault: Fault | None, admitted: list[Posted], woken: list[Waiter]) -> None:
        while self.held:
            held = self.room.next_call(now := perf_counter())
            request, load = held.request, self.load + self.reserved
            if fault:
                held.waiter.reply = Reply(request.id, fault=fault)
                woken.append(held.waiter)
                self.room.remove(request.id)
            elif self._withdrawn_load > self.limit or (load and load + held.weight > self.limit):
                return
            else:
                self._open[request.id] = held.waiter, held.weight, request.rows.layout
                self.load += held.weight
                self.room.admit(held)
                waited = now - held.posted
                admitted.append((self, msgspec.structs.replace(request, waited=waited), now))
            if held.query:
                woken += _answered(held.query)


def _answered(query: RoomQuery) -> list[Waiter]:
    """Notes that the request waits for room no more, and returns who is to be woken."""
    query.is_held = False
    return [query.seen, query.left]
