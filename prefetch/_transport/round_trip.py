"""Measures a link's round trip, so that the engine can leave that much of each call's time-out.

The engine replies to a `Cancel` at once, even to one for an id that it has never seen. Such a probe
goes along with calls that have a time-out. This is plain state, and the time is passed in.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from prefetch._data.messages import Cancel, Reply, Request

_PROBE_EVERY = 0.5  # seconds
_FEWEST, _MOST = 2, 8  # measurements. The least counts, since a busy engine only adds to them.


class RoundTrip:
    def __init__(self, next_id: Callable[[], int]) -> None:
        self.probe: int | None = None  # the id of the one that is on its way
        self._next_id = next_id
        self._sent_at = -math.inf
        self._seconds: deque[float] = deque(maxlen=_MOST)

    def stamped(self, messages: list[Any], now: float) -> list[Any]:
        """Returns the messages to send in the place of these."""
        timed = [n for n, each in enumerate(messages) if type(each) is Request and each.timeout]
        if not timed:
            return messages
        is_known = len(self._seconds) >= _FEWEST
        seconds = min(self._seconds) if is_known else 0.0
        for place in timed:
            messages[place] = replace(messages[place], round_trip=seconds)
        if self.probe is None and (not is_known or now > self._sent_at + _PROBE_EVERY):
            self.probe, self._sent_at = self._next_id(), now
            return [Cancel(self.probe), *messages]
        return messages

    def note(self, replies: list[Reply], now: float) -> None:
        if any(reply.id == self.probe for reply in replies):
            self.probe = None
            self._seconds.append(now - self._sent_at)
