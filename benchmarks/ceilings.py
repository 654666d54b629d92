"""What the library itself costs, beside a sketch or one memory copy. Linux only.

Most contests use a model that costs the host nothing, as a CUDA graph nearly does. The sketches
are limits, not rivals. Each turn does a fixed amount of work, so `--seconds` has no effect.
"""

import asyncio
import contextlib
import itertools
import mmap
import multiprocessing
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import harness
import models
import numpy as np
import torch
from harness import Contest

import prefetch
from prefetch._cli import workload

BATCH = 64
Model = Callable[[Any], torch.Tensor]
RingStream = Callable[[Iterator[np.ndarray], int], Iterator[np.ndarray]]
BOARD, IMAGE = (3, 6, 7), (3, 224, 224)
Turn = Callable[[], float]
Turns = Iterator[tuple[Turn, Turn]]  # ours and the limit's, once, while their engines are open


# ---- The sketches: the least that could move rows to a model and back


def shared(shape: tuple[int, ...], dtype: Any = "f4") -> np.ndarray:
    return np.ndarray(shape, dtype, mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize))


@contextlib.contextmanager
def ring(
    model: Model, example: np.ndarray, batch: int = BATCH, depth: int = 4
) -> Iterator[RingStream]:
    """Batches in shared memory, a model in another process, and one byte per batch each way.

    One feeder thread fills the ring. Readers take results straight from it.
    """
    inputs = shared((depth, batch, *example.shape), example.dtype)
    with torch.no_grad():
        outputs = shared((depth, *model(torch.from_numpy(inputs[0])).shape))
    (asked, ask), (answered, answer) = os.pipe(), os.pipe()

    def serve() -> None:
        torch.set_grad_enabled(False)
        while slot := os.read(asked, 1):
            outputs[slot[0]] = model(torch.from_numpy(inputs[slot[0]])).numpy()
            os.write(answer, slot)

    def stream(source: Iterator[np.ndarray], batches: int) -> Iterator[np.ndarray]:
        idle: queue.SimpleQueue[int] = queue.SimpleQueue()

        def feed() -> None:
            for _ in range(batches):
                slot = idle.get()
                for row, sample in zip(inputs[slot], source, strict=False):
                    row[...] = sample
                os.write(ask, bytes([slot]))

        for slot in range(depth):
            idle.put(slot)
        threading.Thread(target=feed, daemon=True).start()
        for _ in range(batches):
            slot = os.read(answered, 1)[0]
            for row in outputs[slot]:
                yield row.copy()
            idle.put(slot)

    with harness.forked(serve):
        yield stream


def slots(model: Model, example: np.ndarray, count: int) -> Callable[[int], np.ndarray]:
    """A shared slot per actor, one pipe that all write to, and one gather and scatter per batch."""
    inputs, outputs = shared((count, *example.shape), example.dtype), shared((count, 8))
    asked, ask = os.pipe()
    answers = [os.eventfd(0) for _ in range(count)]

    def serve() -> None:
        while indices := np.frombuffer(os.read(asked, 2 * BATCH), "u2").tolist():
            outputs[indices] = model(torch.from_numpy(inputs[indices])).numpy()
            for index in indices:
                os.eventfd_write(answers[index], 1)

    def call(index: int) -> np.ndarray:
        inputs[index] = example
        os.write(ask, index.to_bytes(2, "little"))
        os.eventfd_read(answers[index])
        return outputs[index].copy()

    threading.Thread(target=serve, daemon=True).start()
    return call


def futures(model: Model, shape: tuple[int, ...]) -> Callable[[np.ndarray], asyncio.Future[Any]]:
    """A thread that wakes the event loop once per batch."""
    inbox: queue.SimpleQueue[tuple[bytes, asyncio.Future[Any]]] = queue.SimpleQueue()

    def resolve(requests: list[tuple[bytes, asyncio.Future[Any]]], rows: np.ndarray) -> None:
        for (_, future), row in zip(requests, rows, strict=True):
            future.set_result(row.copy())

    def serve() -> None:
        while requests := [inbox.get()]:
            requests += [inbox.get() for _ in range(min(BATCH - 1, inbox.qsize()))]
            joined = bytearray().join([data for data, _ in requests])
            rows = model(torch.from_numpy(np.ndarray((len(requests), *shape), "f4", joined)))
            requests[0][1].get_loop().call_soon_threadsafe(resolve, requests, rows.numpy())

    def call(x: np.ndarray) -> asyncio.Future[Any]:
        inbox.put((x.tobytes(), future := asyncio.get_running_loop().create_future()))
        return future

    threading.Thread(target=serve, daemon=True).start()
    return call


# ---- The contests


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
    with ring(free, example) as sketch, engine_for(free, example, isolate=isolate) as engine:
        yield (
            draining(count, lambda: engine.stream(source(count))),
            draining(count, lambda: sketch(source(count), batches)),
        )


def main_job(batch: int = 16, batches: int = 100) -> Turns:
    """A real model, and a pure-Python consumer that needs 1.5 times its time, against the ring."""
    (model, example), source, count = models.board(), boards(), batch * batches
    steps = workload.steps_beside(model, np.stack(list(source(batch))), 1.5)

    def consuming(results: Callable[[], Iterable[Any]]) -> Turn:
        return draining(count, lambda: (workload.work(steps) for _ in results()))

    with (
        ring(model, example, batch, depth=16) as sketch,
        engine_for(model, example, batch, isolate=True) as engine,
    ):
        yield (
            consuming(lambda: engine.stream(source(count), capacity=16 * batch)),
            consuming(lambda: sketch(source(count), batches)),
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
    call = slots(waits, sample, count)
    with engine_for(waits, sample) as engine:
        client = engine.client()
        yield partial(actors, count, lambda _: client.infer(sample)), partial(actors, count, call)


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
        yield calling(engine.ainfer), calling(futures(free, sample.shape))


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
    harness.main(__doc__, contests, rounds=11, run=harness.in_this_process)
