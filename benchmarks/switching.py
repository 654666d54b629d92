"""What the short switch interval gains an in-process engine, and what it costs other threads.

Each work runs with the interval as the engine sets it, and with that switched off, in turns.
"""

import math
import statistics
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial

import models
import numpy as np
import torch

import prefetch
from prefetch._cli import workload
from prefetch._system import gil

SECONDS, ROUNDS = 1.5, 5
Figures = dict[str, float]


def rates(loops: dict[str, list[Callable[[], object]]]) -> Figures:
    """Turns a second of each group of loops, all of which run at once on threads of their own."""
    end, turns = time.perf_counter() + SECONDS, {name: list[int]() for name in loops}

    def repeat(name: str, step: Callable[[], object]) -> None:
        torch.get_num_threads()  # a new thread obeys `set_num_threads` only from this call on
        count = 0
        while time.perf_counter() < end:
            step()
            count += 1
        turns[name].append(count)

    threads = [threading.Thread(target=repeat, args=(x, step)) for x in loops for step in loops[x]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return {name: sum(counts) / SECONDS for name, counts in turns.items()}


def chunks(engine: prefetch.Engine, example: np.ndarray) -> Figures:
    """A loop that asks for a chunk at every chance, and runs a millisecond of Python each step."""
    actions, steps = engine.chunks(refill_at=7, on_empty="hold"), workload.steps_for(1e-3)
    before = engine.stats().rows
    figures = rates({"steps/s": [lambda: (actions.step(example), workload.work(steps))]})
    return {"chunks/s": (engine.stats().rows - before) / SECONDS} | figures


def actors(engine: prefetch.Engine, example: np.ndarray) -> Figures:
    """Eight actors, and a learner that spends about half of its time in Python."""
    learner, _ = models.tiny()
    optimizer, batch = torch.optim.SGD(learner.parameters(), 0.01), torch.rand(256, 20)
    steps = workload.steps_for(1e-3)

    def learn() -> None:
        workload.work(steps)
        optimizer.zero_grad()
        learner(batch).square().mean().backward()
        optimizer.step()

    return rates({"calls/s": [partial(engine.infer, example)] * 8, "learner steps/s": [learn]})


def bystanders(engine: prefetch.Engine, example: np.ndarray) -> Figures:
    """Two threads of pure Python that have nothing to do with the engine, beside a caller."""
    busy = partial(workload.work, 10_000)
    return rates({"calls/s": [partial(engine.infer, example)], "bystander turns/s": [busy] * 2})


def main() -> None:
    warnings.simplefilter("ignore")
    model, example = models.board()
    enough = gil._LOSS  # to make the engine shorten the interval
    print("| work | figure | usual interval | short interval |\n| --- | --- | --: | --: |")
    for work in chunks, actors, bystanders:
        runs: dict[float, list[Figures]] = {math.inf: [], enough: []}
        for _ in range(ROUNDS):
            for loss, figures in runs.items():
                gil._LOSS = loss
                with prefetch.Engine(model, example=example, device="cpu", threads=1) as engine:
                    figures.append(work(engine, example))
        for name in runs[enough][0]:
            cells = [f"{statistics.median(x[name] for x in each):,.0f}" for each in runs.values()]
            print(f"| {work.__name__} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
