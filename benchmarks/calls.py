"""Calls a second from threads, tasks and processes, against the rivals."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any

import callers
import harness
import models
import numpy as np
import rivals
import sketch
import torch
from callers import Work, bare_loop, repeated
from harness import Contest, pair

import prefetch

UNIT = "calls/s"
BY_HAND = "by hand"
SKETCH = "bare sketch"


def ours(work: Work, kind: str, seconds: float, **options: Any) -> harness.Outcome:
    options |= {"device": "cpu", "threads": torch.get_num_threads()}
    with prefetch.Engine(work.model, example=work.example, **options) as engine:
        if kind == "threads":
            rate = callers.threads(work, lambda _: engine.infer, seconds)
        elif kind == "processes":
            client = engine.client()
            rate = callers.processes(work, lambda _: client.infer, seconds)
        else:
            rate = getattr(callers, kind)(work, engine.ainfer, seconds)
        stats = engine.stats()
    return rate, {"mean batch": stats.rows / stats.batches}


def one_call(model: Any, x: np.ndarray) -> np.ndarray:
    torch.get_num_threads()  # see `models.direct`
    with torch.no_grad():
        return model(torch.from_numpy(x)[None])[0].numpy()


def one_caller(work: Work, x: Any, rows: int, seconds: float, **options: Any) -> float:
    with prefetch.Engine(work.model, example=work.example, device="cpu", threads=1, **options) as e:
        call = partial(e.infer, x, batched=True) if rows > 1 else partial(e.infer, x)
        rate = repeated(call, rows, seconds)
        work.check(0, call()[0] if rows > 1 else call())
    return rate


def on_threads(name: str, work: Work, target: float | None) -> Contest:
    contestants: dict[str, Any] = {
        "prefetch": partial(ours, work, "threads"),
        BY_HAND: partial(rivals.by_hand_threads, work),
        "batched": rivals.batched_settings(work, on_tasks=False),
    }
    if isinstance(work.example, np.ndarray):
        contestants["TorchRL"] = rivals.torchrl_settings(work, "threads")
        call = partial(one_call, work.model)
        contestants["direct"] = partial(callers.threads, work, lambda _: call)
    against = [name for name in contestants if name != "prefetch"]
    if work.callers == 1:
        against.remove("direct")  # it uses no thread, and wins: see docs/performance.md
    contestants["prefetch, isolated"] = partial(ours, work, "threads", isolate=True)
    if isinstance(work.example, np.ndarray):
        contestants[SKETCH] = partial(sketch.on_threads, work)
    return Contest(name, UNIT, contestants, "prefetch", against, target)


def on_tasks(name: str, work: Work, target: float | None) -> Contest:
    contestants: dict[str, Any] = {
        "prefetch": partial(ours, work, "tasks"),
        BY_HAND: partial(rivals.by_hand_tasks, work),
        "batched": rivals.batched_settings(work, on_tasks=True),
    }
    if isinstance(work.example, np.ndarray):
        contestants["TorchRL"] = rivals.torchrl_settings(work, "tasks")
        call = partial(asyncio.to_thread, one_call, work.model)
        contestants["to_thread"] = partial(callers.tasks, work, call)
    against = [name for name in contestants if name != "prefetch"]
    contestants["prefetch, isolated"] = partial(ours, work, "tasks", isolate=True)
    contestants["prefetch, trio"] = partial(ours, work, "trio_tasks")
    if isinstance(work.example, np.ndarray):
        contestants[SKETCH] = partial(sketch.on_tasks, work)
    return Contest(name, UNIT, contestants, "prefetch", against, target)


def on_processes(name: str, work: Work, target: float) -> Contest:
    contestants: dict[str, Any] = {
        "prefetch": partial(ours, work, "processes"),
        "TorchRL": rivals.torchrl_settings(work, "processes"),
        BY_HAND: partial(rivals.by_hand_processes, work),
    }
    return Contest(name, UNIT, contestants, "prefetch", ["TorchRL"], target)


def with_two_threads(measure: harness.Measure, seconds: float) -> Any:
    torch.set_num_threads(2)
    return measure(seconds)


def contests() -> Iterator[Contest]:
    yield on_threads("tiny, one blocking caller", Work(*models.tiny(), 1), 1.1)
    yield on_threads("tiny, 64 threads", Work(*models.tiny(), 64), 1.7)
    work = Work(*models.tiny(), 64)
    mine = partial(with_two_threads, partial(ours, work, "threads"))
    theirs = partial(with_two_threads, partial(rivals.by_hand_threads, work))
    yield pair("tiny, 64 threads, two torch threads", UNIT, mine, BY_HAND, theirs, None)
    yield on_tasks("tiny, 256 asyncio tasks", Work(*models.tiny(), 256), 2)
    yield on_threads("dicts, 64 threads", Work(*models.two_headed(), 64), None)
    yield on_tasks("dicts, 256 asyncio tasks", Work(*models.two_headed(), 256), None)
    yield on_processes("tiny, 16 actor processes", Work(*models.tiny(), 16), 5)
    yield on_processes("600 kB samples, 4 actor processes", Work(*models.camera(), 4), 1)

    work = Work(*models.board(), 256)
    mine, bare = partial(ours, work, "tasks"), partial(bare_loop, work.model, work.inputs)
    yield pair("board, 256 tasks", "rows/s", mine, "bare loop", bare, 0.9)

    work = Work(*models.tiny(), 32)
    mine = partial(one_caller, work, np.stack(work.inputs), 64)
    bare = partial(bare_loop, work.model, work.inputs)
    yield pair("tiny, batched=True with 64 rows", "rows/s", mine, "bare loop", bare, 0.5)
    mine = partial(one_caller, work, work.inputs[0], 1, cache="1MiB")
    direct = partial(repeated, partial(one_call, work.model, work.inputs[0]), 1)
    yield pair("tiny, a cache hit", UNIT, mine, "direct", direct, 12)

    for count in 1, 2, 8, 32:
        work = Work(*models.flat_cost(), count)
        mine, greedy = partial(ours, work, "threads"), partial(rivals.by_hand_threads, work)
        name = f"flat cost, {count} closed-loop caller{'s' * (count > 1)}"
        yield pair(name, UNIT, mine, BY_HAND, greedy, 1.4 if count > 1 else 1)


if __name__ == "__main__":
    harness.main(__doc__, contests)
