"""What the library itself costs, beside a sketch or one memory copy. Linux only.

Most contests use a model that costs the host nothing, as a CUDA graph nearly does. The sketches
are limits, not rivals. Each turn does a fixed amount of work, so `--seconds` has no effect.
"""

import asyncio
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import ceiling_sketches as sketches
import harness
import models
import numpy as np
import torch
from ceiling_sketches import BATCH
from harness import Contest

import prefetch
from prefetch._cli import workload

BOARD, IMAGE = (3, 6, 7), (3, 224, 224)
Turn = Callable[[], float]
Turns = Iterator[tuple[Turn, Turn]]  # ours and the limit's, once, while their engines are open


def free(x: Any) -> torch.Tensor:
    first = next(iter(x.values())) if isinstance(x, dict) else x
    return torch.zeros(len(first), 8)


def waits(x: Any) -> torch.Tensor:
    """Leaves the host alone for 300 µs, whatever its batch."""
    time.sleep(300e-6)
    return free(x)


def engine_for(model: Any, example: Any, batch: int = BATCH, **options: Any) -> prefetch.Engine:
    options |= {"example": example, "max_batch": batch, "device": "cpu", "threads": 1}
    return prefetch.Engine(model, **options)


def rate(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def draining(count: int, results: Callable[[], Iterable[Any]]) -> Turn:
    def drain() -> None:
        for _ in results():
            pass

    return partial(rate, count, drain)


def boards() -> Callable[[int], Iterator[np.ndarray]]:
    samples = list(np.random.default_rng(0).random((1024, *BOARD), "f4"))
    return lambda count: itertools.islice(itertools.cycle(samples), count)


def stream(isolate: bool, batches: int = 300) -> Turns:
    """Small rows, one by one, against the ring."""
    source, count, example = boards(), batches * BATCH, np.zeros(BOARD, "f4")
    with sketches.ring(free, example) as ring, engine_for(free, example, isolate=isolate) as engine:
        yield (
            draining(count, lambda: engine.stream(source(count))),
            draining(count, lambda: ring(source(count), batches)),
        )


def main_job(batch: int = 16, batches: int = 100) -> Turns:
    """A real model, and a pure-Python consumer that needs 1.5 times its time, against the ring."""
    (model, example), source, count = models.board(), boards(), batch * batches
    steps = workload.steps_beside(model, np.stack(list(source(batch))), 1.5)

    def consuming(results: Callable[[], Iterable[Any]]) -> Turn:
        return draining(count, lambda: (workload.work(steps) for _ in results()))

    with (
        sketches.ring(model, example, batch, depth=16) as ring,
        engine_for(model, example, batch, isolate=True) as engine,
    ):
        yield (
            consuming(lambda: engine.stream(source(count), capacity=16 * batch)),
            consuming(lambda: ring(source(count), batches)),
        )


def images(
    isolate: bool, wrap: Callable[[Any], Any] = lambda x: x, batches: int = 16, equal: bool = True
) -> Turns:
    """Full batches of large rows, against copying them once.

    While all rows are equal the checks can't finish, so the engine also reads every batch.
    """
    batch = np.ones((BATCH, *IMAGE), "f4")
    if not equal:
        np.random.default_rng(0).random(dtype="f4", out=batch)
    target, source = batch.copy(), [wrap(batch)] * batches
    with engine_for(free, wrap(batch[0]), isolate=isolate) as engine:
        yield (
            draining(batches * BATCH, lambda: engine.stream(source, batched=True)),
            draining(batches * BATCH, lambda: (np.copyto(target, batch) for _ in source)),
        )


def actors(count: int, call: Callable[[int], object]) -> float:
    """Calls a second of closed-loop processes."""
    fork = multiprocessing.get_context("fork")
    calls, stop = fork.RawArray("q", count * 8), fork.RawValue("b", 0)  # a cache line each

    def loop(index: int) -> None:
        while not stop.value:
            call(index)
            calls[index * 8] += 1

    running = [fork.Process(target=loop, args=(index,), daemon=True) for index in range(count)]
    for process in running:
        process.start()
    time.sleep(0.5)
    before, start = sum(calls[::8]), time.perf_counter()
    time.sleep(0.7)
    result = (sum(calls[::8]) - before) / (time.perf_counter() - start)
    stop.value = 1
    for process in running:
        process.join(0.2)
        process.kill()
    return result


def processes(count: int, shape: tuple[int, ...]) -> Turns:
    """One blocking call at a time from each actor, against the slots."""
    sample = np.ones(shape, "f4")
    slots = sketches.slots(waits, sample, count)
    with engine_for(waits, sample) as engine:
        client = engine.client()
        yield partial(actors, count, lambda _: client.infer(sample)), partial(actors, count, slots)


def tasks(count: int = 256, calls: int = 60) -> Turns:
    """Closed-loop asyncio tasks, against a thread that wakes the loop once per batch."""
    sample = np.ones(20, "f4")

    async def crowd(call: Callable[[Any], Any]) -> None:
        async def caller() -> None:
            for _ in range(calls):
                await call(sample)

        await asyncio.gather(*(caller() for _ in range(count)))

    def calling(call: Callable[[Any], Any]) -> Turn:
        return partial(rate, count * calls, lambda: asyncio.run(crowd(call)))

    with engine_for(free, sample) as engine:
        yield calling(engine.ainfer), calling(sketches.futures(free, sample.shape))


def misses(calls: int = 200) -> Turns:
    """Batched calls of rows never seen before: with the cache on, against the cache off."""
    random, example = np.random.default_rng(0), np.ones(BOARD, "f4")

    def calling(engine: prefetch.Engine) -> float:
        batches = random.random((calls, BATCH, *BOARD), "f4")
        return draining(calls * BATCH, lambda: (engine.infer(x, batched=True) for x in batches))()

    with engine_for(free, example, cache="8MiB") as cached, engine_for(free, example) as plain:
        yield partial(calling, cached), partial(calling, plain)


def update(isolate: bool, layers: int = 25) -> Turns:
    """100 MB of weights, against copying them once."""
    learner, twin = (
        torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(layers))) for _ in range(2)
    )
    with engine_for(learner, np.ones(1000), isolate=isolate) as engine:
        engine.update(learner)
        yield (
            partial(rate, 4 * layers, lambda: engine.update(learner)),
            partial(rate, 4 * layers, lambda: twin.load_state_dict(learner.state_dict())),
        )


def in_a_dict(x: np.ndarray) -> dict[str, np.ndarray]:
    return {"camera": x, "gain": x[..., 0, 0, :2]}


# By name: the turns, their unit, and the share of the limit to reach.
CONTESTS: dict[str, tuple[Callable[[], Turns], str, float]] = {
    "main-job": (main_job, "rows/s", 0.97),
    "stream": (partial(stream, False), "rows/s", 0.5),
    "stream-isolated": (partial(stream, True), "rows/s", 0.5),
    "images": (partial(images, False), "rows/s", 0.6),
    "images-isolated": (partial(images, True), "rows/s", 0.6),
    "images-in-a-dict": (partial(images, True, in_a_dict), "rows/s", 0.6),
    "images-that-differ": (partial(images, False, equal=False), "rows/s", 0.6),
    "processes": (partial(processes, 32, (20,)), "calls/s", 0.6),
    "processes-images": (partial(processes, 4, IMAGE), "calls/s", 0.8),
    "tasks": (tasks, "calls/s", 0.7),
    "misses": (misses, "rows/s", 0.35),
    "update": (partial(update, False), "MB/s", 0.45),
    "update-isolated": (partial(update, True), "MB/s", 0.4),
}


def contests() -> Iterator[Contest]:
    for name, (turns, unit, target) in CONTESTS.items():
        for both in turns():
            ours, limit = (lambda _, turn=turn: turn() for turn in both)
            yield harness.pair(name, unit, ours, "limit", limit, target)


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=11, run=harness.here)
