"""The least that could move rows to a model and back: no checks, errors, cancelling or versions."""

import asyncio
import contextlib
import mmap
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import harness
import numpy as np
import torch

BATCH = 64
Model = Callable[[Any], torch.Tensor]
RingStream = Callable[[Iterator[np.ndarray], int], Iterator[np.ndarray]]


def shared(shape: tuple[int, ...], dtype: Any = "f4") -> np.ndarray:
    return np.ndarray(shape, dtype, mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize))


@contextlib.contextmanager
def ring(
    model: Model, example: np.ndarray, batch: int = BATCH, depth: int = 4
) -> Iterator[RingStream]:
    """Batches in shared memory, a model in another process, and one byte per batch each way.

    One feeder thread fills the ring. Readers take results straight from it.
    """
    inputs = shared((depth, batch, *example.shape), example.dtype)
    with torch.no_grad():
        outputs = shared((depth, *model(torch.from_numpy(inputs[0])).shape))
    (asked, ask), (answered, answer) = os.pipe(), os.pipe()

    def serve() -> None:
        torch.set_grad_enabled(False)
        while slot := os.read(asked, 1):
            outputs[slot[0]] = model(torch.from_numpy(inputs[slot[0]])).numpy()
            os.write(answer, slot)

    def stream(source: Iterator[np.ndarray], batches: int) -> Iterator[np.ndarray]:
        idle: queue.SimpleQueue[int] = queue.SimpleQueue()

        def feed() -> None:
            for _ in range(batches):
                slot = idle.get()
                for row, sample in zip(inputs[slot], source, strict=False):
                    row[...] = sample
                os.write(ask, bytes([slot]))

        for slot in range(depth):
            idle.put(slot)
        threading.Thread(target=feed, daemon=True).start()
        for _ in range(batches):
            slot = os.read(answered, 1)[0]
            for row in outputs[slot]:
                yield row.copy()
            idle.put(slot)

    with harness.forked(serve):
        yield stream


def slots(model: Model, example: np.ndarray, count: int) -> Callable[[int], np.ndarray]:
    """A shared slot per actor, one pipe that all write to, and one gather and scatter per batch."""
    inputs, outputs = shared((count, *example.shape), example.dtype), shared((count, 8))
    asked, ask = os.pipe()
    answers = [os.eventfd(0) for _ in range(count)]

    def serve() -> None:
        while indices := np.frombuffer(os.read(asked, 2 * BATCH), "u2").tolist():
            outputs[indices] = model(torch.from_numpy(inputs[indices])).numpy()
            for index in indices:
                os.eventfd_write(answers[index], 1)

    def call(index: int) -> np.ndarray:
        inputs[index] = example
        os.write(ask, index.to_bytes(2, "little"))
        os.eventfd_read(answers[index])
        return outputs[index].copy()

    threading.Thread(target=serve, daemon=True).start()
    return call


def futures(model: Model, shape: tuple[int, ...]) -> Callable[[np.ndarray], asyncio.Future[Any]]:
    """A thread that wakes the event loop once per batch."""
    inbox: queue.SimpleQueue[tuple[bytes, asyncio.Future[Any]]] = queue.SimpleQueue()

    def resolve(requests: list[tuple[bytes, asyncio.Future[Any]]], rows: np.ndarray) -> None:
        for (_, future), row in zip(requests, rows, strict=True):
            future.set_result(row.copy())

    def serve() -> None:
        while requests := [inbox.get()]:
            requests += [inbox.get() for _ in range(min(BATCH - 1, inbox.qsize()))]
            joined = bytearray().join([data for data, _ in requests])
            rows = model(torch.from_numpy(np.ndarray((len(requests), *shape), "f4", joined)))
            requests[0][1].get_loop().call_soon_threadsafe(resolve, requests, rows.numpy())

    def call(x: np.ndarray) -> asyncio.Future[Any]:
        inbox.put((x.tobytes(), future := asyncio.get_running_loop().create_future()))
        return future

    threading.Thread(target=serve, daemon=True).start()
    return call
