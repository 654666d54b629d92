"""Replicas on a local Ray cluster, against an actor that batches calls and one that does not."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import callers
import harness
import models
import numpy as np
import torch
from callers import Work
from harness import Contest


@contextlib.contextmanager
def local_ray() -> Iterator[Any]:
    import ray

    ray.init(address="local", include_dashboard=False, logging_level="ERROR")
    try:
        yield ray
    finally:
        ray.shutdown()


def on_replicas(work: Work, replicas: int, seconds: float, **options: Any) -> float:
    from prefetch.ray import Engine

    options |= {"example": work.example, "replicas": replicas, "device": "cpu", "threads": 1}
    with local_ray(), Engine(work.model, **options) as engine:
        return callers.tasks(work, engine.ainfer, seconds)


def actor_calls(work: Work, seconds: float) -> float:
    class Actor:
        def __init__(self, model: Any) -> None:
            torch.set_num_threads(1)
            self.model = model

        def call(self, x: np.ndarray) -> np.ndarray:
            with torch.no_grad():
                return self.model(torch.tensor(x)[None])[0].numpy()

    return on_actor(Actor, work, seconds)


def batching_actor(work: Work, patience: float, seconds: float) -> float:
    class Actor:
        def __init__(self, model: Any) -> None:
            torch.set_num_threads(1)
            self.model = model
            self.waiting: list[tuple[np.ndarray, asyncio.Future[Any]]] = []

        async def call(self, x: np.ndarray) -> np.ndarray:
            loop = asyncio.get_running_loop()
            if not self.waiting:
                loop.call_later(patience, self.run)
            self.waiting.append((x, future := loop.create_future()))
            if len(self.waiting) == 64:
                self.run()
            return await future

        def run(self) -> None:
            waiting, self.waiting = self.waiting, []
            if waiting:
                with torch.no_grad():
                    results = self.model(torch.from_numpy(np.stack([x for x, _ in waiting])))
                for (_, future), result in zip(waiting, results.numpy(), strict=True):
                    future.set_result(result)

    return on_actor(Actor, work, seconds)


def on_actor(kind: type, work: Work, seconds: float) -> float:
    with local_ray() as ray:
        actor = ray.remote(kind).remote(work.model)
        ray.get(actor.call.remote(work.example))
        return callers.tasks(work, actor.call.remote, seconds)


def contests() -> Iterator[Contest]:
    harness.load_example("local_ray").confine()
    work = Work(*models.tiny(), 256)
    rivals: dict[str, Any] = {
        "actor calls": partial(actor_calls, work),
        "a batching actor": {
            f"waits {ms} ms": partial(batching_actor, work, ms / 1000) for ms in (1, 10)
        },
    }
    contestants = {"prefetch": partial(on_replicas, work, 1)} | rivals
    yield Contest("Ray, tiny, 256 tasks", "calls/s", contestants, "prefetch", list(rivals), 5)
    work = Work(*models.flat_cost(0.02), 256)
    sizes: dict[str, Any] = {
        name: partial(on_replicas, work, count, max_batch=32)
        for count, name in enumerate(["one replica", "two replicas"], 1)
    }
    yield Contest("Ray, a model that waits", "calls/s", sizes, "two replicas", ["one replica"], 1.8)


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=3, seconds=3)
