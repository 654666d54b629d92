"""Other ways to batch calls to a model, each with the settings that it may choose from."""

import asyncio
import multiprocessing
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import callers
import torch
from callers import Work
from harness import Measure
from models import direct

MAX_BATCH = 64
_TIMEOUTS_MS = (0.01, 0.1, 1.0)


def gather(source: Any) -> list[Any]:
    """Whatever is queued, up to a batch."""
    items = [source.get()]
    try:
        while len(items) < MAX_BATCH:
            items.append(source.get_nowait())
    except queue.Empty:
        pass
    return items


class ByHand:
    """A thread, a queue and a future for each call."""

    def __init__(self, model: Any, run: Callable[[Any, list[Any]], list[Any]] = direct) -> None:
        self._requests: queue.SimpleQueue[tuple[Any, Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=(model, run), daemon=True).start()

    def _serve(self, model: Any, run: Callable[[Any, list[Any]], list[Any]]) -> None:
        while True:
            samples, futures = zip(*gather(self._requests), strict=True)
            for future, result in zip(futures, run(model, list(samples)), strict=True):
                future.set_result(result)

    def submit(self, x: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._requests.put((x, future))
        return future

    def call(self, x: Any) -> Any:
        return self.submit(x).result()


def by_hand_threads(work: Work, seconds: float) -> float:
    server = ByHand(work.model)
    return callers.threads(work, lambda _: server.call, seconds)


def by_hand_tasks(work: Work, seconds: float) -> float:
    server = ByHand(work.model)
    return callers.tasks(work, lambda x: asyncio.wrap_future(server.submit(x)), seconds)


def by_hand_processes(work: Work, seconds: float) -> float:
    context = multiprocessing.get_context("fork")
    requests, replies = context.Queue(), [context.SimpleQueue() for _ in range(work.callers)]

    def serve() -> None:
        while True:
            senders, samples = zip(*gather(requests), strict=True)
            for sender, result in zip(senders, direct(work.model, list(samples)), strict=True):
                replies[sender].put(result)

    def call(caller: int, x: Any) -> Any:
        requests.put((caller, x))
        return replies[caller].get()

    threading.Thread(target=serve, daemon=True).start()
    return callers.processes(work, lambda caller: partial(call, caller), seconds)


def batched_settings(work: Work, on_tasks: bool) -> dict[str, Measure]:
    import batched

    def measure(timeout: float, seconds: float) -> float:
        options = {"batch_size": min(MAX_BATCH, work.callers), "timeout_ms": timeout}
        decorator = batched.aio.dynamically if on_tasks else batched.dynamically
        call = decorator(**options)(lambda samples: direct(work.model, samples))
        if on_tasks:
            return callers.tasks(work, call, seconds)
        return callers.threads(work, lambda _: call, seconds)

    return {f"timeout {timeout} ms": partial(measure, timeout) for timeout in _TIMEOUTS_MS}


def torchrl_settings(work: Work, kind: str) -> dict[str, Measure]:
    """`kind` is "threads", "tasks" or "processes"."""
    from tensordict import TensorDict
    from torchrl.modules import inference_server as torchrl

    def policy(batch: TensorDict) -> TensorDict:
        torch.get_num_threads()  # see `direct`
        with torch.no_grad():
            return TensorDict({"y": work.model(batch["x"])}, batch.batch_size)

    def request(x: Any) -> TensorDict:
        return TensorDict({"x": torch.from_numpy(x)})

    def blocking(transport: Any, _: int) -> Callable[[Any], Any]:
        client = transport.client()
        return lambda x: client(request(x))["y"].numpy()

    def slots() -> Any:
        reply = TensorDict({"y": torch.from_numpy(direct(work.model, [work.example])[0])})
        reply["policy_version"] = torch.zeros((), dtype=torch.long)
        context = multiprocessing.get_context("fork")
        spec = request(work.example)
        return torchrl.ProcessSlotTransport(spec, reply, num_slots=work.callers, ctx=context)

    def measure(make: Callable[[], Any], least: int, seconds: float) -> float:
        transport = make()
        options = {"max_batch_size": MAX_BATCH, "min_batch_size": least, "timeout": 0.002}
        with torchrl.InferenceServer(
            policy, transport, collate_fn=torch.stack, collect_stats=False, **options
        ):
            if kind != "tasks":
                return getattr(callers, kind)(work, partial(blocking, transport), seconds)

            async def call(x: Any) -> Any:
                return (await asyncio.wrap_future(transport.submit(request(x))))["y"].numpy()

            return callers.tasks(work, call, seconds)

    transports: dict[str, Callable[[], Any]] = {"ProcessSlotTransport": slots}
    if kind != "processes":
        transports = {"ThreadingTransport": torchrl.ThreadingTransport}
    if kind == "threads":
        transports["SlotTransport"] = partial(torchrl.SlotTransport, work.callers)
    sizes = sorted({1, min(MAX_BATCH, work.callers // 2 or 1), min(MAX_BATCH, work.callers)})
    return {
        f"{name}, min_batch_size {least}": partial(measure, make, least)
        for name, make in transports.items()
        for least in sizes
    }
