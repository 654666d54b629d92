"""Replicas on a local Ray cluster, against one Ray actor call for each request."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import callers
import from_examples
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

    with local_ray() as ray:
        actor = ray.remote(Actor).remote(work.model)
        ray.get(actor.call.remote(work.example))
        return callers.tasks(work, actor.call.remote, seconds)


def contests() -> Iterator[Contest]:
    from_examples.load("local_ray").confine()
    work = Work(*models.tiny(), 256)
    ours, theirs = partial(on_replicas, work, 1), partial(actor_calls, work)
    yield harness.pair("Ray, tiny, 256 tasks", "calls/s", ours, "actor calls", theirs, 5)
    work = Work(*models.flat_cost(0.02), 256)
    sizes: dict[str, Any] = {
        name: partial(on_replicas, work, count, max_batch=32)
        for count, name in enumerate(["one replica", "two replicas"], 1)
    }
    yield Contest("Ray, a model that waits", "calls/s", sizes, "two replicas", ["one replica"], 1.8)


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=3, seconds=3)
