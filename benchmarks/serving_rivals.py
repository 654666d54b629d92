"""Two usual ways to serve a policy: a websocket with msgpack, and gRPC with pickle.

Each server runs the model for every call or batches what has gathered, and serves on a thread of
its own. Each returns what makes a caller, which connects at its first call.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import pickle
import queue
import selectors
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgpack
import numpy as np
import torch
from models import direct
from rivals import MAX_BATCH, ByHand

Call = Callable[[Any], Any]
_GRPC = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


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
