"""Wakes a batch's blocked callers a few at a time, each waking the next.

Woken all at once, they would find the GIL taken and go back to sleep, so every call would pay for
two wake-ups instead of one. A caller must call `pass_on` however its wait ends, and clear
`job.relayed` first if it gives up.
"""

import sys
from collections import deque

from prefetch._values.port import Job

_AT_ONCE = 3 if getattr(sys, "_is_gil_enabled", lambda: True)() else sys.maxsize


class Relay(deque[Job]):
    def start(self) -> None:
        for _ in range(min(_AT_ONCE, len(self))):
            self.pass_on()

    def pass_on(self) -> None:
        try:
            # Python checks for Ctrl-C neither as `for` takes an item nor before a builtin's call.
            for job in iter(self.popleft, None):
                if job.relayed and job.wake:
                    job.wake(None)
                    return
        except IndexError:
            pass
