"""`prefetch demo`: one model and one pure-Python consumer, put together in four ways."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
import torch

import prefetch
from prefetch._cli import workload
from prefetch._values.layout import Array

BATCH = 16
CAPACITY = 256
_CONSUMER_WEIGHT = 1.25  # its time for a row, over the model's
_DISTINCT_INPUTS = 1024
_REPORT_EVERY = 0.1  # seconds


class Run(msgspec.Struct):
    """One variant's figures, so far."""

    name: str
    results: int = 0
    results_per_second: float = 0.0
    seconds_waiting: float = 0.0
    share_of_ideal: float = 0.0
    ready: int | None = None  # results in the stream's cache, where there is one
    same_results: bool = True


def run(seconds: float, on_progress: Callable[[list[Run]], object]) -> list[Run]:
    torch.set_num_threads(1)
    model, example = workload.board()
    inputs = np.random.default_rng(0).random((_DISTINCT_INPUTS, *example.shape), np.float32)
    steps = workload.steps_beside(model, inputs[:BATCH], _CONSUMER_WEIGHT)

    def forward(batch: Array) -> Array:
        with torch.no_grad():
            output: Array = model(torch.from_numpy(batch)).numpy()
        return output

    def on_a_new_thread(batch: Array) -> Array:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(forward, batch).result()

    @contextlib.contextmanager
    def by_hand(call: Callable[[Array], Array]) -> Iterator[Iterator[Array]]:
        batches = _repeated(np.split(inputs, len(inputs) // BATCH))
        yield (row for batch in batches for row in call(batch))

    @contextlib.contextmanager
    def on_an_engine(isolate: bool) -> Iterator[Iterator[Array]]:
        options: dict[str, Any] = {"device": "cpu", "threads": 1, "max_batch": BATCH}
        with (
            warnings.catch_warnings(),
            prefetch.Engine(model, example=example, isolate=isolate, **options) as engine,
        ):
            warnings.filterwarnings("ignore", ".*waiting for the GIL")  # the table shows it
            yield engine.stream(_repeated(inputs), capacity=CAPACITY)

    variants = {
        "inline": by_hand(forward),
        "thread per call": by_hand(on_a_new_thread),
        "engine": on_an_engine(isolate=False),
        "isolated engine": on_an_engine(isolate=True),
    }
    expected = forward(inputs)
    runs: list[Run] = []
    for name, variant in variants.items():
        runs.append(Run(name))
        on_progress(runs)
        with variant as results:
            got = _consume(results, steps, seconds, runs[-1], lambda: on_progress(runs))
        wanted = expected[np.arange(len(got)) % len(expected)]
        runs[-1].same_results = bool(np.allclose(got, wanted, atol=1e-4))
    return runs


def _repeated(items: Any) -> Iterator[Array]:
    while True:
        yield from items


def _consume(
    results: Iterator[Array], steps: int, seconds: float, run: Run, report: Callable[[], object]
) -> list[Array]:
    """The ideal is the consumer alone: the CPU time of its own work, and nothing else."""
    got: list[Array] = []
    elapsed = working = 0.0
    while elapsed < seconds:
        start = now = time.perf_counter()
        while now - start < _REPORT_EVERY:
            got.append(next(results))
            run.seconds_waiting += time.perf_counter() - now
            cpu = time.thread_time()
            workload.work(steps)
            working += time.thread_time() - cpu
            now = time.perf_counter()
        elapsed += now - start
        run.results, run.results_per_second = len(got), len(got) / elapsed
        run.share_of_ideal = min(1.0, working / elapsed)
        run.ready = results.ready if isinstance(results, prefetch.Stream) else None
        report()  # drawing is not timed
    return got
