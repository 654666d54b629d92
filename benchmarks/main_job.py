"""The job that the library exists for: a pure-Python consumer drains results computed ahead of it.

A figure is the consumer's rate as a share of the ideal, its rate with every result in hand. A
shared machine's speed drifts, so it is the median of short rounds, each between two timings of the
ideal. A round starts with nothing computed ahead, and its set-up counts. The engines get no option
but the batch size and one torch thread. The sketches have no checks, errors or versions.
"""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import queue
import statistics
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import harness
import models
import numpy as np
import torch
from ceilings import shared
from harness import Contest

import prefetch
from prefetch._cli import workload

AHEAD = 4  # batches that each contestant may hold, as a stream does by default
ROUND = 0.5  # seconds of the consumer's work
PR_SET_TIMERSLACK = 29
Results = Callable[[list[Any]], Iterable[Any]]  # for these samples
Started = contextlib.AbstractContextManager[Results]

# A model, the batch size, and the consumer's weight: its time for a row over the model's.
JOBS = {
    "tower": (models.tower, 8, 1.5),
    "board": (models.board, 64, 1.5),
    "board-16": (models.board, 16, 1.5),
    "tiny": (models.tiny, 64, 10),
    "dicts": (models.two_headed, 64, 10),
}


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


class Job:
    def __init__(self, make: Callable[[], tuple[Any, Any]], size: int, weight: float) -> None:
        (self.model, self.example), self.size = make(), size
        self.batch = models.inputs_like(self.example, size)
        a_pass = statistics.median(timed(partial(self.run, self.batch)) for _ in range(15))
        self.steps = workload.steps_for(weight * a_pass / size)
        self.samples = self.batch * max(30, round(ROUND / a_pass / weight))

    def run(self, batch: list[Any]) -> list[Any]:
        return models.direct(self.model, batch)

    def batches(self, samples: list[Any]) -> Iterator[list[Any]]:
        return (samples[first : first + self.size] for first in range(0, len(samples), self.size))

    def consume(self, results: Results, samples: list[Any]) -> None:
        for _ in results(samples):
            workload.work(self.steps)

    def share(self, way: Callable[["Job"], Started], seconds: float) -> float:
        ideal = partial(timed, partial(self.consume, iter, self.samples[::4]))
        with way(self) as results:
            got, expected = list(results(self.batch * 8)), self.run(self.batch) * 8
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
            shares, before = [], ideal()
            for _ in range(max(1, round(seconds / ROUND))):
                taken, after = timed(partial(self.consume, results, self.samples)), ideal()
                shares.append(2 * (before + after) / taken)
                before = after
        return statistics.median(shares)


# ---- In one process


def rows_of(batches: Results) -> Started:
    return contextlib.nullcontext(lambda samples: itertools.chain.from_iterable(batches(samples)))


def inline(job: Job) -> Started:
    return rows_of(lambda samples: map(job.run, job.batches(samples)))


def thread(job: Job, interval: float | None = None) -> Started:
    """With `interval`, whoever wants the GIL during a pass asks for it that soon."""
    usual = sys.getswitchinterval()

    def serve(samples: list[Any], ready: queue.Queue[Any]) -> None:
        ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, 1, 0, 0, 0)
        for batch in job.batches(samples):
            sys.setswitchinterval(interval or usual)
            rows = job.run(batch)
            sys.setswitchinterval(usual)
            ready.put(rows)

    def batches(samples: list[Any]) -> Iterator[Any]:
        ready: queue.Queue[Any] = queue.Queue(AHEAD)
        threading.Thread(target=serve, args=(samples, ready), daemon=True).start()
        return (ready.get() for _ in range(0, len(samples), job.size))

    return rows_of(batches)


def torchdata(job: Job) -> Started:
    from torchdata import nodes

    return rows_of(
        lambda x: nodes.Prefetcher(nodes.IterableWrapper(map(job.run, job.batches(x))), AHEAD)
    )


def spdl(job: Job) -> Started:
    from spdl.pipeline import PipelineBuilder

    def batches(samples: list[Any]) -> Iterator[Any]:
        stages = PipelineBuilder().add_source(job.batches(samples)).pipe(job.run).add_sink(AHEAD)
        pipeline = stages.build(num_threads=1)
        with pipeline.auto_stop():
            yield from pipeline

    return rows_of(batches)


# ---- In two


@contextlib.contextmanager
def child(job: Job) -> Iterator[Results]:
    """The strongest thing that a user writes: two queues, which the consumer tops up itself."""
    fork = multiprocessing.get_context("fork")
    asked, answered = fork.SimpleQueue(), fork.Queue()  # with two full pipes, both sides would wait
    keys = list(job.example) if isinstance(job.example, dict) else None

    def serve() -> None:
        torch.set_grad_enabled(False)
        while keys is None:
            answered.put(job.model(torch.from_numpy(asked.get())).numpy())
        while True:
            output = job.model({key: torch.from_numpy(x) for key, x in asked.get().items()})
            answered.put({key: y.numpy() for key, y in output.items()})

    def stack(batch: list[Any]) -> Any:
        return {key: np.stack([x[key] for x in batch]) for key in keys} if keys else np.stack(batch)

    def results(samples: list[Any]) -> Iterator[Any]:
        batches = map(stack, job.batches(samples))
        for batch in itertools.islice(batches, AHEAD):
            asked.put(batch)
        for _ in range(0, len(samples), job.size):
            rows = answered.get()
            for batch in itertools.islice(batches, 1):
                asked.put(batch)
            if keys:
                rows = [
                    dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)
                ]
            yield from rows

    with harness.forked(serve):
        yield results


@contextlib.contextmanager
def ring(job: Job) -> Iterator[Results]:
    """No thread: the consumer fills a slot of shared memory, and a byte goes each way."""
    inputs = shared((AHEAD, job.size, *job.example.shape))
    outputs = shared((AHEAD, job.size, *job.run(job.batch)[0].shape))
    (asked, ask), (answered, answer) = os.pipe(), os.pipe()

    def serve() -> None:
        torch.set_grad_enabled(False)
        while slot := os.read(asked, 1):
            outputs[slot[0]] = job.model(torch.from_numpy(inputs[slot[0]])).numpy()
            os.write(answer, slot)

    def results(samples: list[Any]) -> Iterator[Any]:
        def fill(slot: int) -> None:
            if rows := b"".join(itertools.islice(source, job.size)):
                memoryview(inputs[slot]).cast("B")[:] = rows
                os.write(ask, bytes([slot]))

        source = iter(samples)
        for slot in range(AHEAD):
            fill(slot)
        for _ in range(0, len(samples), job.size):
            slot = os.read(answered, 1)[0]
            rows = outputs[slot].copy()
            fill(slot)
            yield from rows

    with harness.forked(serve):
        yield results


@contextlib.contextmanager
def engine(job: Job, isolate: bool = False, generator: bool = False) -> Iterator[Results]:
    warnings.filterwarnings("ignore", ".*waiting for the GIL")
    options: dict[str, Any] = {"device": "cpu", "threads": 1, "max_batch": job.size}
    with prefetch.Engine(job.model, example=job.example, isolate=isolate, **options) as running:
        yield lambda samples: running.stream((x for x in samples) if generator else samples)


def contests() -> Iterator[Contest]:
    for name, settings in JOBS.items():
        job = Job(*settings)
        ways: dict[str, Any] = {
            "inline": inline,
            "prefetch": engine,
            "thread sketch": partial(thread, interval=5e-6),
            "prefetch, isolated": partial(engine, isolate=True),
            "prefetch, isolated, a generator": partial(engine, isolate=True, generator=True),
            "child by hand": child,
        }
        if name != "dicts":
            ways["ring sketch"] = ring
        if name == "tower":
            ways |= {"thread and queue": thread, "torchdata": torchdata, "SPDL": spdl}
        entries: dict[str, Any] = {who: partial(job.share, way) for who, way in ways.items()}
        work, unit = f"{name}, a Python consumer", "share of the ideal"
        yield Contest(work, unit, entries, "prefetch", ["thread sketch"], 0.92)


if __name__ == "__main__":
    harness.main(__doc__, contests, seconds=1.5)
