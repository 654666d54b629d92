"""Refuses the calls that would miss their time-outs, so that the passes go to those that won't.

A call is judged twice: as it comes, by the line ahead of it, and before each pass, by the time that
it has left. Every estimate errs on the short side, since a call that is wrongly let in can still be
dropped later, while a wrong refusal is final. This is plain state under the core's lock. The time
is passed in, and never read.
"""

import heapq
import itertools
import math
from collections import deque

from prefetch._core.items import Line, RequestKey
from prefetch._core.scheduler import Scheduler
from prefetch._data.errors import Fault
from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.messages import Request

_USABLE = 0.9  # of a time-out. The rest is for the reply to reach its caller.
_PASSES_KEPT = 3  # for each shape
# Seconds after which a pass's time is forgotten. Refused calls are not timed, so an estimate that
# is too high would otherwise stand for ever.
_FORGOTTEN_AFTER = 10.0
_AMPLE = 8  # A time-out is ample if it is so many times the time for all the rows that wait.
_LEAST_RETRY = 1e-3  # seconds

# Passes that take about as long for as many rows: their layout, and whether they run alone.
_Shape = tuple[Layout, bool]
# The time by which a pass must end, a number that breaks ties, the request and its time-out, and
# whether it came to an idle engine.
_Waiting = tuple[float, int, RequestKey, float, bool]


def _due(request: Request, sent: float) -> float:
    """Returns the time by which the request's last pass must end."""
    return sent + _USABLE * (request.timeout or 0.0) - request.round_trip


class Deadlines:
    def __init__(self, scheduler: Scheduler, max_batch: int) -> None:
        # The core appends each finished pass: its layout, whether it ran alone, its rows, and its
        # start and end. They are looked at only once a call has a time-out.
        self.passes: deque[tuple[Layout, bool, int, float, float]] = deque(maxlen=64)
        # A heap for each shape. The entry of a call that has left stays until it is on top.
        self.waiting: dict[_Shape, list[_Waiting]] = {}
        self.review_at = math.inf  # From this time on, `drop_the_late` has something to do.
        self._judged: set[RequestKey] = set()  # those in the heaps
        self._deferred_until = math.inf
        self._deferred_rows = 0  # since the last pass
        self._last_pass: tuple[Layout, bool, int, float, float] | None = None
        self._scheduler, self._max_batch = scheduler, max_batch
        self._recent: dict[_Shape, deque[tuple[int, float, float]]] = {}  # rows, seconds and end
        self._numbers = itertools.count()
        self._came_when_idle = 0.0  # the `made_at` of the last call that did

    def defers(self, request: Request, sent: float, busy_since: float | None) -> bool:
        """Returns whether a request has so much time that it need not be judged yet.

        That is the usual case, and judging costs more than the rest of the engine's work on a call.
        Those that are still there after a quarter of their time are taken up then.
        """
        if self.passes and self.passes[-1] is not self._last_pass:
            self._last_pass, self._deferred_rows = self.passes[-1], 0
        queues, timeout = self._scheduler.queues, request.timeout or 0.0
        if not self._last_pass or sent < queues.refuses_until:
            return False
        _, alone, _, start, end = self._last_pass
        self._deferred_rows += request.rows.count
        passes = 2 + (queues.rows + self._deferred_rows) / (1 if alone else self._max_batch)
        if _AMPLE * (passes * (end - start) + request.round_trip) >= timeout:
            return False
        rows = queues.rows + self._deferred_rows
        if not busy_since and rows <= max(self._max_batch, request.rows.count):
            self._came_when_idle = request.made_at
        if (until := sent + timeout / 4) < self._deferred_until:
            self._deferred_until, self.review_at = until, min(until, self.review_at)
        return True

    def judge(
        self, key: RequestKey, request: Request, sent: float, now: float, busy_since: float | None
    ) -> None:
        """Refuses a request that has just been admitted, unless it can be in time.

        `busy_since` is the start of the running pass, or `None` if a replica is free.
        """
        scheduler, timeout, rows = self._scheduler, request.timeout or 0.0, request.rows
        if (line := scheduler.line_of(key)) is None:
            return
        queues, shape = scheduler.queues, self._shape_of(rows.layout, alone=not line.form)
        is_idle = not busy_since and queues.rows <= max(self._max_batch, rows.count)
        if is_idle := is_idle or 0 < request.made_at == self._came_when_idle:
            self._came_when_idle = request.made_at
        # A call that has joined another's row is not at the back, so the line says nothing of it.
        elif (last := scheduler.last_item_of(key)) is next(reversed(line.items)):
            turns, wait = self._wait_in(line, shape, now)
            if busy_since and queues.last_taken and scheduler.window == 1:
                layout, alone, count = queues.last_taken
                seconds = self._pass_time(self._shape_of(layout, alone), count, now)
                wait += max(0.0, busy_since + seconds - now)
            count = min(line.rows, self._max_batch) if line.form else last.rows.count
            # A line that stays full serves no more calls for being long. It only leaves each less
            # time to spare. So once it has overflowed it is kept short, until it next empties.
            limit = _due(request, sent)
            if line.has_refused and line.grade.timeout and turns > scheduler.passes_left(key):
                limit = min(limit, sent + (line.grade.timeout - request.round_trip) / 2)
            if now + wait + self._own_pass(shape, count, timeout, now) > limit:
                return self._refuse(key, line, timeout, wait, now)
        self._watch(key, request, sent, shape, is_idle)

    def _watch(
        self, key: RequestKey, request: Request, sent: float, shape: _Shape, came_when_idle: bool
    ) -> None:
        entry = _due(request, sent), next(self._numbers), key, request.timeout or 0, came_when_idle
        heapq.heappush(self.waiting.setdefault(shape, []), entry)
        self._judged.add(key)
        self.review_at = -math.inf

    def drop_the_late(self, now: float) -> float:
        """Refuses the calls that would be answered too late, even if their passes began now.

        Returns the time beyond which a partial batch must not wait for more callers.
        """
        scheduler, go_by = self._scheduler, math.inf
        if now >= self._deferred_until:
            self._deferred_until = math.inf
            for key, request, sent in scheduler.with_time_outs():
                if key not in self._judged and (line := scheduler.line_of(key)):
                    shape = self._shape_of(request.rows.layout, alone=not line.form)
                    came_when_idle = 0 < request.made_at == self._came_when_idle
                    self._watch(key, request, sent, shape, came_when_idle)
        for shape, heap in list(self.waiting.items()):
            rows = None
            while heap:
                due, _, key, timeout, came_when_idle = heap[0]
                if line := scheduler.line_of(key):
                    if not line.form:
                        rows = scheduler.last_item_of(key).rows.count
                    elif rows is None:
                        rows = min(scheduler.queues.rows_like(line), self._max_batch)
                    seconds = self._own_pass(shape, rows, timeout, now)
                    seconds *= max(1, scheduler.passes_left(key) // scheduler.window)
                    go_by = min(go_by, due - 2 * self._longest_pass(shape))
                    if now + seconds <= due:
                        break
                    if not came_when_idle:
                        wait = self._wait_in(line, shape, now)[1] + seconds
                        self._refuse(key, line, timeout, wait, now)
                heapq.heappop(heap)
                self._judged.discard(key)
            if not heap:
                del self.waiting[shape]
        self.review_at = -math.inf if self.waiting else self._deferred_until
        return go_by

    def _refuse(self, key: RequestKey, line: Line, timeout: float, wait: float, now: float) -> None:
        queues, line.has_refused = self._scheduler.queues, True
        queues.refuses_until = max(queues.refuses_until, now + timeout)
        self._scheduler.refuse(key, Fault.overloaded(timeout, max(wait, _LEAST_RETRY)))

    # ---- Estimates

    def _wait_in(self, line: Line, shape: _Shape, now: float) -> tuple[int, float]:
        """Returns how many turns the line needs before its last row's, and for how many seconds."""
        window = self._scheduler.window
        if not line.form:  # Its items may be of any shape that runs alone, and of any size.
            self._learn()
            times = [self._pass_time(x, line.rows // len(line.items), now) for x in self._alone()]
            turns = len(line.items) - 1
            return turns, turns * min(filter(None, times), default=0.0) / window
        rows = min(line.rows, self._max_batch)
        seconds = self._pass_time(shape, rows, now) / window
        if len(line.turns) > 2:
            # Its own turns show how fast it moves, with all that it has to share the engine with.
            rows = max([rows for _, rows in line.turns])
            seconds = min([end - start for (start, _), (end, _) in itertools.pairwise(line.turns)])
        turns = max(0, line.rows - 1) // max(1, rows)
        return turns, turns * seconds

    def _alone(self) -> list[_Shape]:
        """Returns the last few shapes that have run alone."""
        return [shape for shape in itertools.islice(reversed(self._recent), 8) if shape[1]]

    def _own_pass(self, shape: _Shape, rows: int, timeout: float, now: float) -> float:
        """Returns the seconds to allow for a call's own pass.

        If that alone would make it late, the queue is not to blame. So it is tried, as it would be
        on an idle engine, which also shows whether the model is still that slow.
        """
        seconds = self._pass_time(shape, rows, now)
        return seconds if seconds < _USABLE * timeout else 0.0

    def _longest_pass(self, shape: _Shape) -> float:
        """Returns the seconds of the slowest of its last passes. Going early does no harm."""
        return max([seconds for _, seconds, _ in self._recent.get(shape, ())], default=0.0)

    def _pass_time(self, shape: _Shape, rows: int, now: float) -> float:
        """Returns the fewest seconds that such a pass is likely to take.

        More rows are never quicker, and fewer are at best quicker in proportion. One pass shows
        nothing, since the first may also check the model, or compile it.
        """
        if self.passes:
            self._learn()
        recent = self._recent.get(shape)
        if not recent or len(recent) < 2:
            return 0.0
        if now > recent[-1][2] + max(_FORGOTTEN_AFTER, 2 * recent[-1][1]):
            return 0.0
        return min([seconds * rows / max(rows, had, 1) for had, seconds, _ in recent])

    def _learn(self) -> None:
        clear_if_full(self._recent)
        if self.passes:
            self._last_pass, self._deferred_rows = self.passes[-1], 0
        while self.passes:
            layout, alone, rows, start, end = self.passes.popleft()
            shape = self._shape_of(layout, alone)
            self._recent[shape] = recent = self._recent.pop(shape, deque(maxlen=_PASSES_KEPT))
            recent.append((rows, end - start, end))

    def _shape_of(self, layout: Layout, alone: bool) -> _Shape:
        group = self._scheduler.queues.group
        return group(layout) if group and not alone else layout, alone
