"""`prefetch demo`: one model and one pure-Python consumer, put together in four ways."""

import contextlib
import itertools
import statistics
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
from prefetch._data.layout import Array

BATCH = 16
CAPACITY = 256
_CONSUMER_WEIGHT = 1.25  # its time for a row, over the model's
_DISTINCT_INPUTS = 1024
_ROUND = 0.3  # seconds of the consumer's work

Results = Callable[[int], Iterator[Array]]  # given their count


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
    def by_hand(call: Callable[[Array], Array]) -> Iterator[Results]:
        batches = np.split(inputs, len(inputs) // BATCH)
        yield lambda _: (row for batch in itertools.cycle(batches) for row in call(batch))

    @contextlib.contextmanager
    def on_an_engine(isolate: bool) -> Iterator[Results]:
        options: dict[str, Any] = {"device": "cpu", "threads": 1, "max_batch": BATCH}
        with (
            warnings.catch_warnings(),
            prefetch.Engine(model, example=example, isolate=isolate, **options) as engine,
        ):
            warnings.filterwarnings("ignore", ".*waiting for the GIL")  # the table shows it
            yield lambda count: engine.stream(
                itertools.islice(itertools.cycle(inputs), count), capacity=CAPACITY
            )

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
            for got in _rounds(results, steps, seconds, runs[-1], lambda: on_progress(runs)):
                wanted = expected[np.arange(len(got)) % len(expected)]
                runs[-1].same_results &= bool(np.allclose(got, wanted, atol=1e-4))
    return runs


def _rounds(
    results: Results, steps: int, seconds: float, run: Run, report: Callable[[], object]
) -> Iterator[list[Array]]:
    """Yields each round's results. The ideal is the consumer with every result in hand.

    A shared machine's speed drifts, so each short round lies between two timings of the ideal. It
    starts with nothing computed ahead, and the figures are the medians of the rounds.
    """

    def ideal(count: int) -> float:
        return _consume(itertools.repeat(np.empty(0), count), count, steps, Run("ideal"))[1]

    before = ideal(4 * BATCH)
    count = BATCH * max(4, round(before * min(seconds, _ROUND) / BATCH))
    rates, shares, elapsed = [], [], 0.0
    while elapsed < seconds:
        got, rate = _consume(results(count), count, steps, run)
        after = ideal(count // 4)
        rates.append(rate)
        shares.append(rate / statistics.harmonic_mean([before, after]))
        before, elapsed = after, elapsed + count / rate
        run.results_per_second = statistics.median(rates)
        run.share_of_ideal = min(1.0, statistics.median(shares))
        report()  # drawing is not timed
        yield got


def _consume(
    results: Iterator[Array], count: int, steps: int, run: Run
) -> tuple[list[Array], float]:
    """With their rate, from the first result on."""
    got, start = [next(results)], time.perf_counter()
    for index in range(1, count):
        workload.work(steps)
        if index == count // 4 and isinstance(results, prefetch.Stream):
            run.ready = results.ready
        asked = time.perf_counter()
        got.append(next(results))
        run.seconds_waiting += time.perf_counter() - asked
    workload.work(steps)
    run.results += count
    return got, count / (time.perf_counter() - start)
