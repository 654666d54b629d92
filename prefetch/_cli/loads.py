"""The two loads under which `prefetch tune` measures an engine: many callers, or one sweep."""

import asyncio
import statistics
import time
from typing import Any, NamedTuple

import prefetch
from prefetch._cli import workload
from prefetch._cli.factories import UsageError, one_line

_LONG_SWEEP = 2**20  # elements; it has a length, as a user's does, and outlasts any trial


class Measured(NamedTuple):
    results_per_second: float
    p50: float
    p99: float
    answers: list[Any]  # to the example


async def callers(
    handle: prefetch.Handle, example: Any, count: int, work: int, seconds: float
) -> Measured:
    """In a closed loop. Each does `work` steps of Python on each result."""
    latencies: list[float] = []
    start = time.perf_counter()

    async def caller() -> Any:
        while True:
            asked = time.perf_counter()
            answer = await handle.ainfer(example)
            latencies.append(time.perf_counter() - asked)
            workload.work(work)
            if time.perf_counter() - start > seconds:
                return answer

    answers = await asyncio.gather(*(caller() for _ in range(count)))
    rate = len(latencies) / (time.perf_counter() - start)
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return Measured(rate, percentiles[49], percentiles[98], answers)


class Sweep(NamedTuple):
    elements: list[Any]
    prepare: Any

    def rate(
        self, handle: prefetch.Handle, workers: int, batch: int, work: int, seconds: float
    ) -> float:
        """Over whole batches, after the first: it has waited for the pipeline to fill."""
        source = self.elements * (_LONG_SWEEP // len(self.elements))
        rate = start = 0.0
        with handle.stream(source, prepare=self.prepare, workers=workers) as stream:
            for item in stream.items():
                if isinstance(item.error, prefetch.Error):
                    raise item.error
                if item.error:
                    raise UsageError(f"prepare failed on {item.input!r}: {one_line(item.error)}")
                if not item.index:
                    start = time.perf_counter()
                elif item.index % batch == 0:
                    rate = item.index / (took := time.perf_counter() - start)
                    if took > seconds and item.index > 4 * batch:  # more than was computed ahead
                        break
                workload.work(work)
        return rate
