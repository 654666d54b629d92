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

from prefetch._core.queues import Line, RequestKey, TimedFlow
from prefetch._core.scheduler import Scheduler
from prefetch._data.errors import Fault
from prefetch._data.layout import Layout, clear_if_full
from prefetch._data.messages import Request

_USABLE = 0.9  # of a time-out. The rest is for the reply to reach its caller.
_PASSES_KEPT = 3  # for each layout
_LEAST_RETRY = 1e-3  # seconds

# The time by which a pass must end, a number that breaks ties, the request and its time-out, and
# whether it came to an idle engine.
_Waiting = tuple[float, int, RequestKey, float, bool]


class Deadlines:
    def __init__(self, scheduler: Scheduler, max_batch: int) -> None:
        # The core appends each finished pass: its layout, whether it ran alone, rows and seconds.
        # They are looked at only once a call has a time-out, so that others pay nothing more.
        self.passes: deque[tuple[Layout, bool, int, float]] = deque(maxlen=64)
        # A heap for each line's layout. The entry of a call that has left stays until it is on top.
        self.waiting: dict[Layout | None, list[_Waiting]] = {}
        self._scheduler, self._max_batch = scheduler, max_batch
        self._recent: dict[Layout | None, deque[tuple[int, float]]] = {}  # rows and seconds
        self._numbers = itertools.count()

    def judge(
        self, key: RequestKey, request: Request, sent: float, now: float, busy_since: float | None
    ) -> None:
        """Refuses a request that has just been admitted, unless it can be in time.

        `busy_since` is the start of the running pass, or `None` if a replica is free.
        """
        scheduler, timeout = self._scheduler, request.timeout or 0.0
        if (line := scheduler.line_of(key)) is None:
            return
        due = sent + _USABLE * timeout
        is_idle = not busy_since and scheduler.queues.rows <= max(
            self._max_batch, request.rows.count
        )
        # A call that has joined another's row is not at the back, so the line says nothing of it.
        if not is_idle and next(reversed(line.items)).request is scheduler.request_of(key):
            layout, rows = scheduler.queues.last_taken
            running = busy_since + self._pass_time(layout, rows) - now if busy_since else 0.0
            turns, wait = self._wait_in(line)
            wait += max(0.0, running) if scheduler.window == 1 else 0.0
            done = now + wait + self._pass_time(line.layout, self._next_rows(line))
            # A line that stays full serves no more calls for being long. It only leaves each less
            # time to spare. So once it has overflowed it is kept short, until it next empties.
            limit = due
            if line.has_refused and turns >= 2 and isinstance(line.flow, TimedFlow):
                limit = sent + line.flow.shortest / 2
            if done > limit:
                return self._refuse(key, line, timeout, wait, now)
        entry = due, next(self._numbers), key, timeout, is_idle
        heapq.heappush(self.waiting.setdefault(line.layout, []), entry)

    def drop_the_late(self, now: float) -> float:
        """Refuses the calls that a pass from now on would answer too late.

        Returns the time beyond which a partial batch must not wait for more callers.
        """
        scheduler, go_by = self._scheduler, math.inf
        for layout, heap in list(self.waiting.items()):
            while heap:
                due, _, key, timeout, came_when_idle = heap[0]
                if line := scheduler.line_of(key):
                    seconds = self._pass_time(layout, self._next_rows(line))
                    go_by = min(go_by, due - 2 * seconds)
                    if now + seconds <= due:
                        break
                    if not came_when_idle:
                        self._refuse(key, line, timeout, self._wait_in(line)[1] + seconds, now)
                heapq.heappop(heap)
            if not heap:
                del self.waiting[layout]
        return go_by

    def _refuse(self, key: RequestKey, line: Line, timeout: float, wait: float, now: float) -> None:
        queues, line.has_refused = self._scheduler.queues, True
        queues.refuses_until = max(queues.refuses_until, now + timeout)
        self._scheduler.refuse(key, Fault.overloaded(timeout, max(wait, _LEAST_RETRY)))

    def _wait_in(self, line: Line) -> tuple[int, float]:
        """Returns how many turns the line needs before its last row's, and for how many seconds.

        Its own last turns show how fast it moves, with all that it has to share the engine with.
        """
        if len(line.turns) > 2:
            rows = max([rows for _, rows in line.turns])
            seconds = min([end - start for (start, _), (end, _) in itertools.pairwise(line.turns)])
        else:
            rows = self._next_rows(line)
            seconds = self._pass_time(line.layout, rows) / self._scheduler.window
        turns = max(0, line.rows - 1) // max(1, rows) if line.layout else len(line.items) - 1
        return turns, turns * seconds

    def _next_rows(self, line: Line) -> int:
        """Returns about how many rows the batch will have that serves this line."""
        if line.layout is None:
            return line.rows // len(line.items)
        return min(self._scheduler.queues.rows, self._max_batch)

    def _pass_time(self, layout: Layout | None, rows: int) -> float:
        """Returns the fewest seconds that such a pass is likely to take.

        More rows are never quicker, and fewer are at best quicker in proportion. One pass shows
        nothing, since the first may also check the model, or compile it.
        """
        if self.passes:
            self._learn()
        if len(recent := self._recent.get(layout, ())) < 2:
            return 0.0
        return min([seconds * rows / max(rows, had, 1) for had, seconds in recent])

    def _learn(self) -> None:
        group = self._scheduler.queues.group
        clear_if_full(self._recent)
        while self.passes:
            layout, alone, rows, seconds = self.passes.popleft()
            key = None if alone else group(layout) if group else layout
            self._recent.setdefault(key, deque(maxlen=_PASSES_KEPT)).append((rows, seconds))
