"""Learns how long callers wait before they give up, where they have told the engine no deadline.

Under overload, a queue that serves the oldest first grows until each call reaches the front just as
its caller leaves. The engine is then always busy, and nobody gets an answer. So while callers are
giving up, the newest go first. A caller that has outlasted all those who left may have no time-out
at all. Such callers get every other place, so that none starves.

This is plain state. The time is passed in, and never read.
"""

import math

_OUTLASTED = 1.25  # times the longest wait of a caller that gave up


def rounded_down(timeout: float | None) -> float | None:
    """Returns one value for time-outs that count as alike, since they differ by under 42%."""
    return timeout and 2 ** (math.floor(2 * math.log2(timeout)) / 2)


class Patience:
    def __init__(self) -> None:
        self.longest = 0.0  # the longest that a caller has lately waited before it gave up
        self.runs_out_until = -math.inf  # Until this time, callers count as giving up.
        self._noted_at = -math.inf
        self._turn = -1

    def gave_up(self, waited: float, now: float, turn: int) -> None:
        """Notes a caller that has left. `turn` goes up whenever others are served.

        It takes departures in two turns to change the order. Callers that leave all at once have
        been cancelled, as the tasks of a group are, and that says nothing of those who stay.
        """
        since = now - self._noted_at
        is_repeated = self.remembers(now) and (turn != self._turn or now < self.runs_out_until)
        # An old record fades, or one long wait would set the bar for ever.
        self.longest = max(waited, self.longest - since / 2)
        self._noted_at, self._turn = now, turn
        if is_repeated:
            self.runs_out_until = now + self.longest

    def remembers(self, now: float) -> bool:
        """Whether a caller has given up lately."""
        return now - self._noted_at < self.longest

    def has_outlasted(self, waited: float) -> bool:
        """Whether a call has waited so long that its caller is not one of those who give up."""
        return waited > _OUTLASTED * self.longest

    def prefers_the_newest(self, oldest_waited: float, now: float, served: int) -> bool:
        """Whether the next place goes to a queue's newest call. It has had `served` places."""
        is_the_oldests_turn = served % 2 == 0 and self.has_outlasted(oldest_waited)
        return now < self.runs_out_until and not is_the_oldests_turn
