"""Refuses a request at once if it would miss its deadline, for async_service.py.

A deadline alone collapses under overload: the engine works on the oldest, which then expire.
"""

import math
import time
from typing import Any

import anyio
import anyio.to_thread

import prefetch


class Overloaded(Exception):
    pass


class Admission:
    def __init__(self, engine: prefetch.Handle, deadline: float, max_batch: int) -> None:
        self.engine, self.deadline, self.max_batch = engine, deadline, max_batch
        self.stats, self.heard = prefetch.Stats(), -math.inf
        self._in_flight = self._others = 0  # rows: this process's, and the rest

    async def watch(self, every: float = 0.05) -> None:
        """Run it as a task. `stats()` blocks, so requests read the last one."""
        thread = anyio.CapacityLimiter(1)
        while True:
            try:
                stats = await anyio.to_thread.run_sync(
                    self.engine.stats, limiter=thread, abandon_on_cancel=True
                )
            except (prefetch.BrokenError, prefetch.ClosedError):
                pass
            else:
                self._others = max(0, stats.pending + stats.waiting - self._in_flight)
                self.stats, self.heard = stats, time.monotonic()
            await anyio.sleep(every)

    def expected_wait(self) -> float:
        """For the pass that runs, and those of the rows ahead. An idle engine is always tried."""
        stages = [
            self.stats.latency.get(x, prefetch.Latency()) for x in ("upload", "compute", "download")
        ]
        one_pass = max(sum(stage.p90 for stage in stages), self.stats.running_for)
        ahead = self._others + self._in_flight
        return one_pass * (1 + (ahead + 1) / self.max_batch) if ahead else 0.0

    async def infer(self, x: Any) -> Any:
        """Or raises `Overloaded`, or `TimeoutError`."""
        if self.expected_wait() > 0.8 * self.deadline:
            raise Overloaded
        self._in_flight += 1
        try:
            with anyio.fail_after(self.deadline):  # one that is given up never reaches the model
                return await self.engine.ainfer(x)
        finally:
            self._in_flight -= 1
