"""The calls that wait for room under `max_pending`, and which of them gets it next.

This queue comes before the engine's own, so it would undo the engine's fairness if it always served
the oldest. Here too, lengths of time-out take turns, and the newest goes first while callers are
giving up. But a model that keeps state needs its calls in order, and the engine finds that out only
as it runs them. So calls keep their order among themselves, but for the kinds that the engine has
answered without asking for that.

This is plain state under the lock of `OpenCalls`. The time is passed in, and never read.
"""

from collections import OrderedDict

import msgspec

from prefetch._calls.patience import Patience, rounded_down
from prefetch._calls.waiters import ThreadWaiter, Waiter
from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.messages import Reply, Request


class RoomQuery(msgspec.Struct, eq=False):
    """Asks whether a request that was posted just before has found room."""

    id: int
    withdraws: bool  # whether the request is to be dropped if it has not
    is_held: bool = True
    seen: ThreadWaiter = msgspec.field(default_factory=ThreadWaiter)  # rung once `is_held` is known
    left: ThreadWaiter = msgspec.field(default_factory=ThreadWaiter)  # rung when it stops waiting


class Held(msgspec.Struct):
    waiter: Waiter
    request: Request
    posted: float
    weight: int
    query: RoomQuery | None = None


class WaitingRoom:
    def __init__(self) -> None:
        self.held: OrderedDict[int, Held] = OrderedDict()  # by id, oldest first
        self.rows = 0
        self.let_in: dict[int, float] = {}  # when each was posted that has left and is still open
        # The same calls as in `held`, by their rounded time-outs, in the order of their turns.
        self._lines: dict[float | None, OrderedDict[int, Held]] = {}
        self._served: dict[float | None, int] = {}
        self._patience = Patience()
        self._turns = 0
        self._free_kinds: set[bytes] = set()
        self._in_order = False

    def add(self, held: Held) -> None:
        request = held.request
        line = self._lines.setdefault(rounded_down(request.timeout), OrderedDict())
        self.held[request.id] = line[request.id] = held
        self.rows += request.rows.count

    def remove(self, number: int) -> None:
        if held := self.held.pop(number, None):
            self.rows -= held.request.rows.count
            del self._lines[timeout := rounded_down(held.request.timeout)][number]
            if not self._lines[timeout]:
                del self._lines[timeout]

    def next_call(self, now: float) -> Held:
        """Returns the call whose turn it is. There must be one."""
        timeout, line = next(iter(self._lines.items()))
        held = next(iter(line.values()))
        if self._patience.prefers_the_newest(now - held.posted, now, self._served.get(timeout, 0)):
            held = next(reversed(line.values()))
        if held.request.rows.layout.kind in self._free_kinds:
            return held
        calls = self.held.values()
        return next(x for x in calls if x.request.rows.layout.kind not in self._free_kinds)

    def admit(self, held: Held) -> None:
        """Notes that a call has found room, and passes the turn on."""
        timeout = rounded_down(held.request.timeout)
        self._lines[timeout] = self._lines.pop(timeout)
        self._served[timeout] = self._served.get(timeout, 0) + 1
        self._turns += 1
        self.let_in[held.request.id] = held.posted
        self.remove(held.request.id)

    def give_up(self, number: int, now: float) -> None:
        """Notes that a call is lost. That counts if it waits here, or has waited here."""
        held = self.held.get(number)
        if (posted := held.posted if held else self.let_in.pop(number, None)) is not None:
            self._patience.gave_up(now - posted, now, self._turns)
        self.remove(number)

    def learn_from(self, reply: Reply, layout: Layout | None, now: float) -> None:
        """Notes the reply to an open call, whose rows have that layout."""
        if reply.fault and reply.fault.is_refusal:
            self.give_up(reply.id, now)
        self.let_in.pop(reply.id, None)
        self._in_order = self._in_order or reply.in_order
        if self._in_order:
            self._free_kinds.clear()
        elif reply.rows and layout:
            clear_if_full(self._free_kinds)
            self._free_kinds.add(layout.kind)
