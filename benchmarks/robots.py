"""openpi's clients at a ws:// address, beside a server that answers one at a time, like openpi's.

The server has a process of its own, as has each robot. The model sleeps for 50 ms whatever the
batch's size, as a host does while a GPU runs a large policy.
"""

import asyncio
import logging
import multiprocessing
import os
import queue
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
import torch
from harness import Contest
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from serving import Start, elsewhere
from torch.utils.data import default_collate
from websockets.asyncio.server import serve

import prefetch

PASS, HORIZON = 0.05, 50
LEAD = 1.5  # seconds for the robots to start, and for the engine's checks


def policy(batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Each part of an observation shows in its actions, so that a robot can check them."""
    time.sleep(PASS)
    lengths = torch.tensor([len(prompt) for prompt in batch["prompt"]])
    seen = lengths + batch["image"][:, -1, -1, -1] + batch["wrist_image"][:, -1, -1, -1]
    return {"actions": (batch["state"] + seen[:, None])[:, None].expand(-1, HORIZON, -1)}


def ours(model: Any, kept: list[Any] = []) -> str:  # noqa: B006
    kept.append(engine := prefetch.Engine(model, device="cpu"))
    return engine.serve("ws://127.0.0.1:0", secret=False).address


def one_at_a_time(model: Any) -> str:
    logging.getLogger("websockets").setLevel(logging.CRITICAL)  # Robots leave without a goodbye.
    ports: queue.SimpleQueue[int] = queue.SimpleQueue()

    async def answer(link: Any) -> None:
        await link.send(msgpack_numpy.packb({}))
        async for frame in link:
            observation = msgpack_numpy.unpackb(frame)
            batch = {k: x if k == "prompt" else x.copy() for k, x in observation.items()}
            actions = model(default_collate([batch]))["actions"][0].numpy()
            await link.send(msgpack_numpy.packb({"actions": actions}))

    async def live() -> None:
        async with serve(answer, "127.0.0.1", 0, compression=None, max_size=None) as server:
            ports.put(server.sockets[0].getsockname()[1])
            await server.serve_forever()

    threading.Thread(target=asyncio.run, args=[live()], daemon=True).start()
    return f"ws://127.0.0.1:{ports.get()}"


def robot(address: str, start: float, end: float, number: int) -> float:
    """Calls a second, from its first answer after `start` to its last."""
    random = np.random.default_rng(number)
    image, wrist = random.integers(0, 256, (2, 224, 224, 3), np.uint8)
    prompt = "put the bowl on the plate" + ", and again" * number
    seen = len(prompt) + int(image[-1, -1, -1]) + int(wrist[-1, -1, -1])
    client, times = WebsocketClientPolicy(address), []
    while len(times) < 2 or times[-1] < end:
        state = random.random(8, np.float32)
        observation = {"image": image, "wrist_image": wrist, "state": state, "prompt": prompt}
        if not (client.infer(observation)["actions"] == state + seen).all():
            raise AssertionError("a wrong answer")
        if (now := time.monotonic()) > start:
            times.append(now)
    return (len(times) - 1) / (times[-1] - times[0])


def rate(server: Start, count: int, seconds: float) -> float:
    with elsewhere(server, policy) as address:
        start = time.monotonic() + LEAD
        with multiprocessing.get_context("fork").Pool(count) as pool:
            return sum(pool.map(partial(robot, address, start, start + seconds), range(count), 1))


def contests() -> Iterator[Contest]:
    for name, count, target in ("one robot", 1, 0.95), ("8 robots", 8, 5):
        prefetched, theirs = [partial(rate, server, count) for server in (ours, one_at_a_time)]
        yield harness.pair(
            f"openpi, {name}", "calls/s", prefetched, "one at a time", theirs, target
        )


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    harness.main(__doc__, contests, rounds=5, seconds=3)
