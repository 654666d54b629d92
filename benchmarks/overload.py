"""The share of an engine's capacity that is answered in time, at three times that many requests."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial

import from_examples
import harness
import numpy as np
import torch
from harness import Contest

import prefetch

example = from_examples.load("admission")
Admission, Overloaded = example.Admission, example.Overloaded

MAX_BATCH, DEADLINE, OVERLOAD = 8, 0.3, 3


def pass_time(rows: int) -> float:
    return 0.02 + 0.005 * rows


def model(x: torch.Tensor) -> torch.Tensor:
    time.sleep(pass_time(len(x)))
    return x


class DeadlineAlone(Admission):
    def expected_wait(self) -> float:
        return 0.0


async def answered_in_time(
    recipe: type[Admission], workers: int, seconds: float
) -> harness.Outcome:
    capacity, counts = MAX_BATCH / pass_time(MAX_BATCH), {"in time": 0, "refused": 0, "late": 0}

    async def request(admission: Admission, number: int) -> None:
        try:
            if await admission.infer(number) != number:
                raise AssertionError("a wrong answer")
            counts["in time"] += time.monotonic() < start + seconds
        except Overloaded:
            counts["refused"] += 1
        except TimeoutError:
            counts["late"] += 1

    with prefetch.Engine(model, max_batch=MAX_BATCH, device="cpu", isolate=True) as engine:
        admissions = [recipe(engine.client(), DEADLINE, MAX_BATCH) for _ in range(workers)]
        watchers = [asyncio.create_task(each.watch()) for each in admissions]
        random, start = np.random.default_rng(0), time.monotonic()
        arrivals = np.sort(random.uniform(0, seconds, round(OVERLOAD * capacity * seconds)))
        async with asyncio.TaskGroup() as requests:
            for number, arrival in enumerate(arrivals):
                await asyncio.sleep(start + arrival - time.monotonic())
                requests.create_task(request(admissions[random.integers(workers)], number))
        for watcher in watchers:
            watcher.cancel()
    return counts.pop("in time") / (capacity * seconds), dict(counts)


def measure(recipe: type[Admission], workers: int, seconds: float) -> harness.Outcome:
    return asyncio.run(answered_in_time(recipe, workers, seconds))


def contests() -> Iterator[Contest]:
    for workers in 1, 4:
        recipes = {"refusing early": Admission, "a deadline alone": DeadlineAlone}
        contestants = {name: partial(measure, x, workers) for name, x in recipes.items()}
        yield Contest(
            f"overload on {workers} workers", "of capacity", contestants, "refusing early", [], 0.9
        )


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=3, seconds=5)
