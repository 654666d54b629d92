"""`prefetch demo`: one model and one pure-Python consumer, put together in four ways."""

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

BATCH = 8
CAPACITY = 4 * BATCH  # a stream's default
_CONSUMER_WEIGHT = 1.5  # its time for a row, over the model's
_TURN = 0.4  # seconds of the consumer's work

Results = Callable[[list[Array]], Iterator[Array]]  # for these samples


class Run(msgspec.Struct):
    """One variant's figures, so far."""

    name: str
    results: int = 0
    seconds: float = 0.0
    results_per_second: float = 0.0
    seconds_waiting: float = 0.0
    share_of_ideal: float = 0.0
    ready: int | None = None  # results in the stream's cache, where there is one
    same_results: bool = True


def run(seconds: float, on_progress: Callable[[list[Run]], object]) -> list[Run]:
    """A shared machine's speed drifts, so the variants and the ideal take short turns.

    The ideal is the consumer with every result in hand. All shares are of that one rate.
    """
    torch.set_num_threads(1)
    model, example = workload.tower()
    batch = np.random.default_rng(0).random((BATCH, *example.shape), np.float32)
    steps = workload.steps_beside(model, batch, _CONSUMER_WEIGHT)

    def forward(samples: list[Array]) -> Array:
        with torch.no_grad():
            output: Array = model(torch.from_numpy(np.stack(samples))).numpy()
        return output

    def on_a_new_thread(samples: list[Array]) -> Array:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(forward, samples).result()

    def by_hand(call: Callable[[list[Array]], Array]) -> Results:
        return lambda x: (y for at in range(0, len(x), BATCH) for y in call(x[at : at + BATCH]))

    options: dict[str, Any] = {
        "example": example,
        "device": "cpu",
        "threads": 1,
        "max_batch": BATCH,
    }
    runs = [Run(name) for name in ("inline", "thread per call", "engine", "isolated engine")]
    on_progress(runs[:1])
    with (
        warnings.catch_warnings(),
        prefetch.Engine(model, **options) as engine,
        prefetch.Engine(model, isolate=True, **options) as isolated,
    ):
        warnings.filterwarnings("ignore", ".*waiting for the GIL")  # the table shows it
        ways = by_hand(forward), by_hand(on_a_new_thread), engine.stream, isolated.stream
        expected, ideal = list(forward(list(batch))), Run("ideal")
        _take_a_turn(ideal, iter(expected), expected, steps)
        batches = max(2, round(min(seconds, _TURN) / ideal.seconds))
        while ideal.seconds < seconds or not runs[0].results:
            _take_a_turn(ideal, iter(expected * batches), expected * batches, steps)
            for each, way in zip(runs, ways, strict=True):
                _take_a_turn(each, way(list(batch) * batches), expected * batches, steps)
                for other in runs:
                    share = other.results_per_second / ideal.results_per_second
                    other.share_of_ideal = min(1.0, share)
                on_progress([x for x in runs if x.results])  # drawing is not timed
    return runs


def _take_a_turn(run: Run, results: Iterator[Array], expected: list[Array], steps: int) -> None:
    """It starts with nothing computed ahead, and is timed from the first result on."""
    got, start = [next(results)], time.perf_counter()
    for index in range(1, len(expected)):
        workload.work(steps)
        if index == len(expected) // 2 and isinstance(results, prefetch.Stream):
            run.ready = results.ready
        asked = time.perf_counter()
        got.append(next(results))
        run.seconds_waiting += time.perf_counter() - asked
    workload.work(steps)
    run.seconds += time.perf_counter() - start
    run.results += len(got)
    run.results_per_second = run.results / run.seconds
    run.same_results &= bool(np.allclose(got, expected, atol=1e-4))
