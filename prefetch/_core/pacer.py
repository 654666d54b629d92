"""Decides whether a partial batch waits for more callers. The time is passed in, and never read.

Callers often run in a closed loop: each calls again as soon as it has its answer. Taking whatever
is queued would split them into two groups that alternate, each with half a batch. A fixed delay
would mend that, but a lone caller would pay it on every call. So a batch waits only for the callers
that were just answered, only for the share of them that came back last time, and only for half a
pass plus the time that it takes to wake them.
"""

import math

# The seconds that it takes to wake one caller.
_WAKE_TIME = 50e-6
# After so many batches, callers that had stayed away are expected again.
_RETRY_EVERY = 64


class Pacer:
    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        # The share of the answered callers that come straight back.
        self._share = 1.0
        self._rounds = 0
        self._answered = 0
        self._expected = 0
        self.arrived = 0  # requests since the last batch was answered
        self._rows_each = 1
        self._deadline = 0.0

    def answered(self, callers: int, rows: int, pass_time: float, now: float) -> None:
        """Notes that a batch has been answered, and begins to expect its callers back."""
        self._rounds += 1
        if self._rounds % _RETRY_EVERY == 0:
            self._share = 1.0
        self._answered = callers
        self._expected = int(callers * self._share)
        self.arrived = 0
        self._rows_each = max(1, rows // max(callers, 1))
        self._deadline = now + pass_time / 2 + _WAKE_TIME * self._expected

    def how_long_to_wait(
        self, waiting_rows: int, now: float, asleep: int = 0
    ) -> tuple[int, float] | None:
        """Returns how many more requests to wait for and for how many seconds, or `None` to go now.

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
            # The time ran out with room to spare, so expect fewer callers next time.
            self._share = self.arrived / self._answered
        self._expected = 0
        return None
