"""The least that a batching thread can do: no checks, errors, cancelling, versions or limits.

It is no rival. It shows how much of a target this machine leaves within reach of any library.
"""

import asyncio
import queue
import threading
from typing import Any

import callers
import numpy as np
import torch
from callers import Work
from rivals import gather


class Sketch:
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


def on_threads(work: Work, seconds: float) -> float:
    sketch = Sketch(work)
    return callers.threads(work, lambda _: sketch.call, seconds)


def on_tasks(work: Work, seconds: float) -> float:
    return callers.tasks(work, Sketch(work).acall, seconds)
