"""A pure-Python consumer drains a model's results: what share of the ideal does it reach?

The ideal is the same consumer with every result in hand, timed just before and just after each
turn. The share compares how much of the wall clock went to the consumer's own work, by its CPU
time, so it does not move with the machine's speed. "By rate" compares results a second instead:
that also counts cores that slow each other down, and drift.
"""

import contextlib
import itertools
import queue
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import models
import numpy as np
from harness import Contest

import prefetch
from prefetch._cli import workload

BATCH = 16
AHEAD = 256  # results that each prefetcher may hold
Results = contextlib.AbstractContextManager[Iterator[Any]]


class Job:
    def __init__(self, model: Any, example: np.ndarray, weight: float) -> None:
        """`weight` is the consumer's time for a row, over the model's."""
        self.model, self.example = model, example
        self.inputs = models.inputs_like(example, 8 * BATCH)
        self.expected = models.direct(model, self.inputs)
        self.steps = workload.steps_beside(model, np.stack(self.inputs[:BATCH]), weight)

    def batches(self) -> Iterator[list[np.ndarray]]:
        starts = itertools.cycle(range(0, len(self.inputs), BATCH))
        return (self.inputs[start : start + BATCH] for start in starts)

    def outputs(self) -> Iterator[list[np.ndarray]]:
        return map(partial(models.direct, self.model), self.batches())

    def consume(self, results: Iterator[Any], seconds: float) -> np.ndarray:
        """The share of the time that went to work, and the results a second."""
        got, working, start = [], 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            got.append(next(results))
            before = time.thread_time()
            workload.work(self.steps)
            working += time.thread_time() - before
        wanted = list(itertools.islice(itertools.cycle(self.expected), len(got)))
        np.testing.assert_allclose(got, wanted, atol=1e-4)
        return np.array([working, len(got)]) / elapsed

    def share(self, way: Callable[["Job"], Results], seconds: float) -> harness.Outcome:
        before = self.consume(itertools.cycle(self.expected), seconds / 4)
        with way(self) as results:
            during = self.consume(results, seconds)
        after = self.consume(itertools.cycle(self.expected), seconds / 4)
        by_time, by_rate = (2 * during / (before + after)).tolist()
        return by_time, {"by rate": by_rate}


@contextlib.contextmanager
def inline(job: Job) -> Iterator[Iterator[Any]]:
    yield itertools.chain.from_iterable(job.outputs())


@contextlib.contextmanager
def thread_and_queue(job: Job) -> Iterator[Iterator[Any]]:
    ready: queue.Queue[Any] = queue.Queue(AHEAD // BATCH)
    stop = threading.Event()

    def fill() -> None:
        for batch in itertools.takewhile(lambda _: not stop.is_set(), job.outputs()):
            ready.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    yield itertools.chain.from_iterable(iter(ready.get, None))
    stop.set()


@contextlib.contextmanager
def torchdata(job: Job) -> Iterator[Iterator[Any]]:
    from torchdata import nodes

    node = nodes.Prefetcher(nodes.IterableWrapper(job.outputs()), prefetch_factor=AHEAD // BATCH)
    yield itertools.chain.from_iterable(node)
    node._it._shutdown()


@contextlib.contextmanager
def spdl(job: Job) -> Iterator[Iterator[Any]]:
    from spdl.pipeline import PipelineBuilder

    stages = PipelineBuilder().add_source(job.batches()).pipe(partial(models.direct, job.model))
    pipeline = stages.add_sink(AHEAD // BATCH).build(num_threads=1)
    with pipeline.auto_stop():
        yield itertools.chain.from_iterable(pipeline)


@contextlib.contextmanager
def engine(job: Job, isolate: bool, capacity: int = AHEAD) -> Iterator[Iterator[Any]]:
    warnings.filterwarnings("ignore", ".*waiting for the GIL")
    options: dict[str, Any] = {"device": "cpu", "threads": 1, "max_batch": BATCH}
    with prefetch.Engine(job.model, example=job.example, isolate=isolate, **options) as running:
        yield running.stream(itertools.cycle(job.inputs), capacity=capacity)


def contest(name: str, job: Job, ways: dict[str, Any], target: float | None) -> Contest:
    """The first of the ways is ours."""
    contestants: dict[str, Any] = {key: partial(job.share, way) for key, way in ways.items()}
    return Contest(name, "share of the ideal", contestants, next(iter(ways)), [], target)


def contests() -> Iterator[Contest]:
    isolated = {"prefetch, isolated": partial(engine, isolate=True)}
    in_process = {"prefetch, in-process": partial(engine, isolate=False)}
    plain = {"inline": inline, "thread and queue": thread_and_queue}
    job = Job(*models.board(), 1.25)
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        yield contest("board, a Python consumer, free-threaded", job, in_process | plain, 0.9)
        return
    others = {"torchdata": torchdata, "SPDL": spdl}
    yield contest("board, a Python consumer", job, isolated | in_process | plain | others, 0.95)
    for name, weight in ("board", 0.5), ("board", 4), ("tiny", 10), ("tiny", 100):
        job = Job(*getattr(models, name)(), weight)
        yield contest(f"{name}, consumer weight {weight}", job, isolated | {"inline": inline}, None)


if __name__ == "__main__":
    harness.main(__doc__, contests, seconds=2)
