"""A served engine on loopback, beside `client()`, a websocket server and a gRPC server.

Each server has a process of its own, as has each client.
"""

import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import callers
import harness
import models
import numpy as np
import serving_rivals as rivals
import torch
from callers import Work
from harness import Contest, Measure
from relay import Relay
from torch import nn

import prefetch

SECRET = "for a benchmark on loopback"
TICK, DELAY, HORIZON = 0.02, 0.02, 16
Call = Callable[[Any], Any]
Start = Callable[[Any], Any]  # serves a model, and returns where


class Robot(nn.Module):
    """Two cameras and the joints, to a chunk. Cheap, so that the transport is what counts."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(2 * 3 * 14 * 14 + 14, HORIZON * 7)

    def forward(self, x: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        images = [x[name][:, ::16, ::16].flatten(1) / 255 for name in ("top", "wrist")]
        actions = self.head(torch.cat([*images, x["joints"]], 1))
        return {"actions": actions.unflatten(1, (HORIZON, 7))}


def robots(count: int) -> Work:
    image = np.zeros((224, 224, 3), np.uint8)
    return Work(Robot(), {"top": image, "wrist": image, "joints": np.zeros(14, np.float32)}, count)


@contextlib.contextmanager
def elsewhere(start: Start, model: Any) -> Iterator[Any]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with harness.forked(lambda: (sender.send(start(model)), threading.Event().wait())[1]):
        yield receiver.recv()


def ours(kind: str, model: Any, kept: list[Any] = []) -> Any:  # noqa: B006
    kept.append(engine := prefetch.Engine(model, device="cpu", threads=1))
    if kind == "client":
        return engine.client()
    address = "tcp://127.0.0.1:0" if kind == "tcp" else kind
    return engine.serve(address, secret=SECRET).address


def our_caller(where: Any) -> Call:
    connected = functools.cache(lambda: prefetch.connect(where, secret=SECRET).infer)
    return (lambda x: connected()(x)) if isinstance(where, str) else lambda x: where.infer(x)


def rate(work: Work, start: Start, caller: Callable[[Any], Call], seconds: float) -> float:
    """Calls a second; for one client, by its median round trip."""
    with elsewhere(start, work.model) as where:
        if work.callers > 1:
            return callers.processes(work, lambda _: caller(where), seconds)
        call, times = partial(caller(where), work.inputs[0]), []
        for _ in range(50):
            work.check(0, call())
        end = time.perf_counter() + seconds
        while (before := time.perf_counter()) < end:
            call()
            times.append(time.perf_counter() - before)
        return 1 / statistics.median(times)


def by_a_path(work: Work, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return rate(work, partial(ours, f"{folder}/engine"), our_caller, seconds)


def over_tcp(name: str, work: Work, target: float) -> Contest:
    def setting(server: Any, batching: bool, caller: Any) -> Measure:
        return partial(rate, work, partial(server, batching=batching), caller)

    ways = {"a pass a call": False, "batching": True}
    websocket = {
        k: setting(rivals.websocket_server, x, rivals.websocket_caller) for k, x in ways.items()
    }
    grpc = {
        f"{way}, {kind}": setting(
            rivals.grpc_server, x, partial(rivals.grpc_caller, streaming=kind == "streaming")
        )
        for way, x in ways.items()
        for kind in ("unary", "streaming")
    }
    contestants = {"prefetch": partial(rate, work, partial(ours, "tcp"), our_caller)}
    contestants |= {"websocket": websocket, "gRPC": grpc}
    bare = partial(rivals.bare_server, work.example)
    contestants["bare sockets"] = partial(rate, work, bare, rivals.bare_caller)
    return Contest(name, "calls/s", contestants, "prefetch", ["websocket", "gRPC"], target)


def through_a_delay(seconds: float) -> harness.Outcome:
    """The share of a 50 Hz loop's ticks that had their action in time."""
    work, ticks, missed = robots(1), round(10 * seconds / TICK), 0
    with (
        elsewhere(partial(ours, "tcp"), work.model) as address,
        elsewhere(lambda _: Relay(address, DELAY).address, None) as slow,
        prefetch.connect(slow, secret=SECRET) as robot,
    ):
        actions = robot.chunks()
        actions.step(work.inputs[0])
        start = time.perf_counter()
        for tick in range(1, ticks + 1):
            time.sleep(max(0, start + tick * TICK - time.perf_counter()))
            actions.step(work.inputs[tick % 2])
            missed += time.perf_counter() > start + (tick + 1) * TICK
    return 1 - missed / ticks, {"ticks": ticks, "missed": missed, "waited": actions.waits - 1}


def contests() -> Iterator[Contest]:
    kinds = {
        "one robot": robots(1),
        "16 robots": robots(16),
        "16 clients of tiny": Work(*models.tiny(), 16),
    }
    for name, work in kinds.items():
        invited = partial(rate, work, partial(ours, "client"), our_caller)
        yield harness.pair(
            f"a path, {name}", "calls/s", partial(by_a_path, work), "client()", invited, 1
        )
    for name, work in kinds.items():
        yield over_tcp(f"TCP, {name}", work, 1 if work.callers == 1 else 3)
    yield Contest(
        "50 Hz, 20 ms each way", "on time", {"prefetch": through_a_delay}, "prefetch", [], 1
    )


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=5, seconds=1)
