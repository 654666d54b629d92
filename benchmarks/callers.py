"""Closed loops of threads, tasks and processes. Each returns calls a second, and checks answers."""

import asyncio
import multiprocessing
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from models import direct, inputs_like

_WARM_UP = 0.2  # seconds


class Work:
    """A model, and two inputs for each caller with their right answers."""

    def __init__(self, model: Any, example: Any, callers: int) -> None:
        self.model, self.example, self.callers = model, example, callers
        self.inputs = inputs_like(example, 2 * callers)
        self._expected = direct(model, self.inputs)

    def check(self, index: int, answer: Any) -> None:
        expected = self._expected[index]
        for key in expected if isinstance(expected, dict) else [...]:
            np.testing.assert_allclose(answer[key], expected[key], atol=1e-4)

    def loop(self, caller: int, call: Callable[[Any], Any], start: float, end: float) -> int:
        """Counts the calls that end between `start` and `end`, and checks the last two."""
        first, second = self.inputs[2 * caller : 2 * caller + 2]
        count = 0
        while True:
            answers = call(first), call(second)
            now = time.monotonic()
            if now > end:
                break
            count += 2 * (now > start)
        for offset, answer in enumerate(answers):
            self.check(2 * caller + offset, answer)
        return count

    async def aloop(
        self, caller: int, call: Callable[[Any], Awaitable[Any]], start: float, end: float
    ) -> int:
        first, second = self.inputs[2 * caller : 2 * caller + 2]
        count = 0
        while True:
            answers = await call(first), await call(second)
            now = time.monotonic()
            if now > end:
                break
            count += 2 * (now > start)
        for offset, answer in enumerate(answers):
            self.check(2 * caller + offset, answer)
        return count


def repeated(call: Callable[[], Any], rows: int, seconds: float) -> float:
    """Rows a second. The clock is read once in 20 calls, since a call may cost little more."""
    for _ in range(20):
        call()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(20):
            call()
        count += 20 * rows
    return count / elapsed


def bare_loop(model: Any, inputs: list[np.ndarray], seconds: float) -> float:
    batch = torch.from_numpy(np.stack(inputs[:64]))
    with torch.no_grad():
        return repeated(partial(model, batch), 64, seconds)


def _window(seconds: float, lead: float = _WARM_UP) -> tuple[float, float]:
    start = time.monotonic() + lead
    return start, start + seconds


def threads(work: Work, call_for: Callable[[int], Callable[[Any], Any]], seconds: float) -> float:
    calls = [call_for(caller) for caller in range(work.callers)]
    counts: list[int] = []
    window: list[float] = []
    together = threading.Barrier(work.callers, lambda: window.extend(_window(seconds)))

    def run(caller: int) -> None:
        together.wait()
        counts.append(work.loop(caller, calls[caller], *window))

    running = [threading.Thread(target=run, args=(caller,)) for caller in range(work.callers)]
    for thread in running:
        thread.start()
    for thread in running:
        thread.join()
    if len(counts) < work.callers:
        raise RuntimeError("a caller failed")
    return sum(counts) / seconds


def tasks(work: Work, call: Callable[[Any], Awaitable[Any]], seconds: float) -> float:
    async def run() -> list[int]:
        window = _window(seconds)
        return await asyncio.gather(*(work.aloop(i, call, *window) for i in range(work.callers)))

    return sum(asyncio.run(run())) / seconds


def trio_tasks(work: Work, call: Callable[[Any], Awaitable[Any]], seconds: float) -> float:
    import trio

    counts: list[int] = []

    async def one(caller: int, window: tuple[float, float]) -> None:
        counts.append(await work.aloop(caller, call, *window))

    async def run() -> None:
        window = _window(seconds)
        async with trio.open_nursery() as nursery:
            for caller in range(work.callers):
                nursery.start_soon(one, caller, window)

    trio.run(run)
    return sum(counts) / seconds


def processes(work: Work, call_for: Callable[[int], Callable[[Any], Any]], seconds: float) -> float:
    context = multiprocessing.get_context("fork")
    counts = context.Queue()
    window = _window(seconds, lead=1.0)
    forked = context.Event()  # a fork beside a server's first pass can inherit one of torch's locks

    def run(caller: int, call: Callable[[Any], Any]) -> None:
        forked.wait()
        counts.put(work.loop(caller, call, *window))

    running = [context.Process(target=run, args=(i, call_for(i))) for i in range(work.callers)]
    for process in running:
        process.start()
    forked.set()
    try:
        return sum(counts.get(timeout=seconds + 30) for _ in running) / seconds
    finally:
        for process in running:
            process.kill()
            process.join()
