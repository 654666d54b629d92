"""Many tasks on one engine: each request has a deadline, and the weights change on the way."""

import argparse
import collections
import time

import anyio
import numpy as np
from torch import nn

import prefetch

FEATURES = 32


def scorer() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 5), nn.Softmax(1))


async def handle(engine: prefetch.Engine, request: object) -> dict[str, object]:
    """What a web framework's handler would do."""
    try:
        with anyio.fail_after(1.0):  # a request that is given up never reaches the model
            scores = await engine.ainfer(request)
    except TimeoutError:
        return {"status": 504}
    except (prefetch.InputError, prefetch.ModelError) as error:
        return {"status": 400, "error": str(error)}
    return {"status": 200, "label": int(scores.argmax())}


async def serve(users: int, requests: int) -> None:
    statuses: collections.Counter[object] = collections.Counter()

    async def user(seed: int) -> None:
        inputs: list[object] = np.random.default_rng(seed).random((requests, FEATURES)).tolist()
        if seed == 0:
            inputs[:2] = "not numbers", [0.0] * 3  # these two fail, and no others with them
        for request in inputs:
            statuses[(await handle(engine, request))["status"]] += 1

    async with prefetch.Engine(scorer(), example=np.zeros(FEATURES)) as engine:
        start = time.perf_counter()
        async with anyio.create_task_group() as group:
            for seed in range(users):
                group.start_soon(user, seed)
            await engine.aupdate(scorer())
        rate, stats = statuses.total() / (time.perf_counter() - start), engine.stats()
    print(f"statuses: {dict(sorted(statuses.items(), key=str))}")
    print(f"{rate:,.0f} requests/s, {stats.rows / stats.batches:.0f} to a batch")
    print(f"p99 in the engine {stats.latency['total'].p99 * 1000:.1f} ms, version {stats.version}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--requests", type=int, default=200, help="from each user")
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    arguments = parser.parse_args()
    anyio.run(serve, arguments.users, arguments.requests, backend=arguments.backend)
