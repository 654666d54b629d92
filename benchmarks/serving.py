"""A served engine on loopback, beside `client()`, a websocket server and a gRPC server.

Each server has a process of its own, as has each client. A rival's server runs the model for every
call, or batches what has gathered. It serves on a thread, and returns where its callers find it.
A caller connects at its first call, which is after the fork.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import multiprocessing
import pickle
import queue
import selectors
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import callers
import harness
import models
import msgpack
import numpy as np
import torch
from callers import Work
from calls import MAX_BATCH, ByHand
from harness import Contest, Measure
from models import direct
from relay import Relay
from torch import nn

import prefetch

SECRET = "for a benchmark on loopback"
TICK, DELAY, HORIZON = 0.02, 0.02, 16
Call = Callable[[Any], Any]
Start = Callable[[Any], Any]  # serves a model, and returns where
_GRPC = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


# ---- The rivals: a websocket with msgpack, gRPC with pickle, and bare sockets


def _packed(value: Any) -> bytes:
    return msgpack.packb(value, default=lambda x: {b"": [x.dtype.str, x.shape, x.data.cast("B")]})


def _unpacked(data: Any) -> Any:
    def array(x: dict[Any, Any]) -> Any:
        return np.ndarray(x[b""][1], x[b""][0], x[b""][2]) if b"" in x else x

    return msgpack.unpackb(data, object_hook=array)


def websocket_server(model: Any, batching: bool) -> int:
    from websockets.asyncio.server import serve

    logging.getLogger("websockets").setLevel(logging.CRITICAL)  # callers are killed in the end
    waiting: list[tuple[Any, asyncio.Future[Any]]] = []
    ports: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run_a_batch() -> None:
        samples, futures = zip(*waiting[:MAX_BATCH], strict=True)
        del waiting[:MAX_BATCH]
        for future, result in zip(futures, direct(model, list(samples)), strict=True):
            future.set_result(result)

    async def answer(link: Any) -> None:
        loop = asyncio.get_running_loop()
        async for message in link:
            if not batching:
                await link.send(_packed(direct(model, [_unpacked(message)])[0]))
                continue
            if len(waiting) % MAX_BATCH == 0:
                loop.call_soon(run_a_batch)
            waiting.append((_unpacked(message), future := loop.create_future()))
            await link.send(_packed(await future))

    async def live() -> None:
        async with serve(answer, "127.0.0.1", 0, compression=None, max_size=None) as server:
            ports.put(server.sockets[0].getsockname()[1])
            await server.serve_forever()

    threading.Thread(target=asyncio.run, args=[live()], daemon=True).start()
    return ports.get()


def websocket_caller(port: int) -> Call:
    from websockets.sync.client import connect

    address, options = f"ws://127.0.0.1:{port}", {"compression": None, "max_size": None}
    link = functools.cache(lambda: connect(address, proxy=None, **options).__enter__())

    def call(x: Any) -> Any:
        link().send(_packed(x))
        return _unpacked(link().recv())

    return call


def grpc_server(model: Any, batching: bool) -> int:
    import grpc

    infer = ByHand(model).call if batching else lambda x: direct(model, [x])[0]
    dumps = functools.partial(pickle.dumps, protocol=5)

    def answer(requests: Any, _: Any) -> Any:
        return map(infer, requests)

    handlers = {
        "once": grpc.unary_unary_rpc_method_handler(lambda x, _: infer(x), pickle.loads, dumps),
        "ever": grpc.stream_stream_rpc_method_handler(answer, pickle.loads, dumps),
    }
    server = grpc.server(ThreadPoolExecutor(32), options=_GRPC)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("policy", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    threading.Thread(target=server.wait_for_termination, daemon=True).start()
    return int(port)


def grpc_caller(port: int, streaming: bool) -> Call:
    @functools.cache
    def connected() -> Call:
        import grpc  # only here, since it does not survive a fork

        channel = grpc.insecure_channel(f"127.0.0.1:{port}", _GRPC)
        codec = functools.partial(pickle.dumps, protocol=5), pickle.loads
        if not streaming:
            return channel.unary_unary("/policy/once", *codec)
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        replies = channel.stream_stream("/policy/ever", *codec)(
            requests.get() for _ in itertools.count()
        )
        return lambda x: (requests.put(x), next(replies), channel)[1]

    return lambda x: connected()(x)


def bare_server(example: Any, model: Any) -> tuple[int, Any]:
    """No rival, but a limit: fixed bytes, read straight into their place, with no checks."""
    listener, waiting = socket.create_server(("127.0.0.1", 0)), selectors.DefaultSelector()
    waiting.register(listener, selectors.EVENT_READ)
    fields = [(name, x.dtype, x.shape) for name, x in _by_name(example).items()]
    rows = np.zeros(MAX_BATCH, fields)

    def live() -> None:
        while True:
            ready: list[Any] = [key.fileobj for key, _ in waiting.select()]
            if listener in ready:
                waiting.register(_hurried(listener.accept()[0]), selectors.EVENT_READ)
                continue
            for index, sock in enumerate(ready):
                sock.recv_into(rows[index : index + 1].view(np.uint8), 0, socket.MSG_WAITALL)
            batch = {name: torch.from_numpy(rows[name][: len(ready)]) for name, *_ in fields}
            with torch.inference_mode():
                (answers,) = _by_name(model(batch.get("x", batch))).values()
            for sock, answer in zip(ready, answers.numpy(), strict=True):
                with contextlib.suppress(OSError):  # callers are killed in the end
                    sock.sendall(answer)

    threading.Thread(target=live, daemon=True).start()
    return listener.getsockname()[1], direct(model, [example])[0]


def bare_caller(where: tuple[int, Any]) -> Call:
    port, example = where
    sock = functools.cache(lambda: _hurried(socket.create_connection(("127.0.0.1", port))))
    ((name, like),) = _by_name(example).items()

    def call(x: Any) -> Any:
        sock().sendmsg(_by_name(x).values())
        sock().recv_into(answer := np.empty_like(like), 0, socket.MSG_WAITALL)
        return answer if name == "x" else {name: answer}

    return call


def _by_name(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"x": value}


def _hurried(sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


# ---- The contests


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
    websocket = {k: setting(websocket_server, x, websocket_caller) for k, x in ways.items()}
    grpc = {
        f"{way}, {kind}": setting(
            grpc_server, x, partial(grpc_caller, streaming=kind == "streaming")
        )
        for way, x in ways.items()
        for kind in ("unary", "streaming")
    }
    contestants = {"prefetch": partial(rate, work, partial(ours, "tcp"), our_caller)}
    contestants |= {"websocket": websocket, "gRPC": grpc}
    bare = partial(bare_server, work.example)
    contestants["bare sockets"] = partial(rate, work, bare, bare_caller)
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
