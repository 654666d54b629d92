"""When a batch leaves. Plain state: the core's lock guards it, and the time is passed in.

Taking whatever is queued splits callers in a closed loop into two groups that take turns, and a
fixed delay taxes a lone caller. So a batch waits only for the callers that were just answered,
only as far as they came back last time, and only for half a pass plus the time to wake them.
"""

import math

_WAKE_TIME = 50e-6  # for each caller
_RETRY_EVERY = 64  # batches, after which callers that stayed away are expected again


class Pacer:
    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        self._share = 1.0  # of answered callers, those that come straight back
        self._rounds = 0
        self._answered = 0
        self._expected = 0
        self.arrived = 0  # requests since the last batch was answered
        self._rows_each = 1
        self._deadline = 0.0

    def answered(self, callers: int, rows: int, pass_time: float, now: float) -> None:
        self._rounds += 1
        if self._rounds % _RETRY_EVERY == 0:
            self._share = 1.0
        self._answered = callers
        self._expected = int(callers * self._share)
        self.arrived = 0
        self._rows_each = max(1, rows // max(callers, 1))
        self._deadline = now + pass_time / 2 + _WAKE_TIME * self._expected

    def patience(self, waiting_rows: int, now: float, asleep: int = 0) -> tuple[int, float] | None:
        """How many more requests to wait for, and for how many seconds; or `None` to go now.

        `asleep` counts the answered callers that are known not to have been woken yet.
        """
        missing = self._expected - self.arrived
        if missing <= 0 or (missing == 1 and not waiting_rows):
            return None
        if asleep:
            self._deadline = max(self._deadline, now + 2 * _WAKE_TIME * (asleep + 2))
        fitting = math.floor((self._max_batch - waiting_rows) / self._rows_each)
        if fitting > 0 and now < self._deadline:
            return min(missing, fitting), self._deadline - now
        if fitting > 0:
            self._share = self.arrived / self._answered
        self._expected = 0
        return None
