"""Calls a second from threads, tasks and processes, against other ways to batch them."""

import asyncio
import multiprocessing
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import callers
import harness
import models
import numpy as np
import torch
from callers import Work, bare_loop, repeated
from harness import Contest, Measure, pair
from models import direct

import prefetch

UNIT = "calls/s"
BY_HAND = "by hand"
SKETCH = "bare sketch"
MAX_BATCH = 64
_TIMEOUTS_MS = (0.01, 0.1, 1.0)  # that `batched` may choose from


# ---- The rivals, each with the settings that it may choose from


def gather(source: Any) -> list[Any]:
    """Waits for one item, and adds whatever else is queued, up to a batch."""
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


# ---- The sketch


class Sketch:
    """The least that a batching thread can do: no checks, errors, cancelling, versions or limits.

    It is no rival. It shows how much of a target this machine leaves within reach of any library.
    """

    def __init__(self, work: Work) -> None:
        self._requests: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        threading.Thread(target=self._serve, args=(work,), daemon=True).start()

    def _serve(self, work: Work) -> None:
        torch.get_num_threads()  # see `models.direct`
        torch.set_grad_enabled(False)
        while True:
            requests = gather(self._requests)
            records = bytearray().join([request[0] for request in requests])
            batch = np.ndarray((len(requests), *work.example.shape), np.float32, records)
            rows = work.model(torch.from_numpy(batch)).numpy()
            if self._loop:
                self._loop.call_soon_threadsafe(_resolve, requests, rows)
                continue
            for request, row in zip(requests, rows, strict=True):
                request[0] = row
                request[1].release()

    def call(self, x: np.ndarray) -> np.ndarray:
        request: list[Any] = [x.tobytes(), threading.Lock()]
        request[1].acquire()
        self._requests.put(request)
        request[1].acquire()
        return request[0]

    def acall(self, x: np.ndarray) -> asyncio.Future[np.ndarray]:
        self._loop = self._loop or asyncio.get_running_loop()
        future = self._loop.create_future()
        self._requests.put([x.tobytes(), future])
        return future


def _resolve(requests: list[list[Any]], rows: np.ndarray) -> None:
    for request, row in zip(requests, rows, strict=True):
        request[1].set_result(row)


def sketch_threads(work: Work, seconds: float) -> float:
    sketch = Sketch(work)
    return callers.threads(work, lambda _: sketch.call, seconds)


def sketch_tasks(work: Work, seconds: float) -> float:
    return callers.tasks(work, Sketch(work).acall, seconds)


# ---- The contests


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
        BY_HAND: partial(by_hand_threads, work),
        "batched": batched_settings(work, on_tasks=False),
    }
    if isinstance(work.example, np.ndarray):
        contestants["TorchRL"] = torchrl_settings(work, "threads")
        call = partial(one_call, work.model)
        contestants["direct"] = partial(callers.threads, work, lambda _: call)
    against = [name for name in contestants if name != "prefetch"]
    if work.callers == 1:
        against.remove("direct")  # it uses no thread, and wins: see docs/performance.md
    contestants["prefetch, isolated"] = partial(ours, work, "threads", isolate=True)
    if isinstance(work.example, np.ndarray):
        contestants[SKETCH] = partial(sketch_threads, work)
    return Contest(name, UNIT, contestants, "prefetch", against, target)


def on_tasks(name: str, work: Work, target: float | None) -> Contest:
    contestants: dict[str, Any] = {
        "prefetch": partial(ours, work, "tasks"),
        BY_HAND: partial(by_hand_tasks, work),
        "batched": batched_settings(work, on_tasks=True),
    }
    if isinstance(work.example, np.ndarray):
        contestants["TorchRL"] = torchrl_settings(work, "tasks")
        call = partial(asyncio.to_thread, one_call, work.model)
        contestants["to_thread"] = partial(callers.tasks, work, call)
    against = [name for name in contestants if name != "prefetch"]
    contestants["prefetch, isolated"] = partial(ours, work, "tasks", isolate=True)
    contestants["prefetch, trio"] = partial(ours, work, "trio_tasks")
    if isinstance(work.example, np.ndarray):
        contestants[SKETCH] = partial(sketch_tasks, work)
    return Contest(name, UNIT, contestants, "prefetch", against, target)


def on_processes(name: str, work: Work, target: float) -> Contest:
    contestants: dict[str, Any] = {
        "prefetch": partial(ours, work, "processes"),
        "TorchRL": torchrl_settings(work, "processes"),
        BY_HAND: partial(by_hand_processes, work),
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
    theirs = partial(with_two_threads, partial(by_hand_threads, work))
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
    directly = partial(repeated, partial(one_call, work.model, work.inputs[0]), 1)
    yield pair("tiny, a cache hit", UNIT, mine, "direct", directly, 12)

    for count in 1, 2, 8, 32:
        work = Work(*models.flat_cost(), count)
        mine, greedy = partial(ours, work, "threads"), partial(by_hand_threads, work)
        name = f"flat cost, {count} closed-loop {'callers' if count > 1 else 'caller'}"
        yield pair(name, UNIT, mine, BY_HAND, greedy, 1.4 if count > 1 else 1)


if __name__ == "__main__":
    harness.main(__doc__, contests)
