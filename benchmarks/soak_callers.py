"""The callers of soak.py: what one process does to its engines or clients, and what it checks."""

import contextlib
import gc
import itertools
import random
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

import anyio
import numpy as np

import prefetch

OUTCOMES = "right", "failed as due", "cancelled", "timed out", "interrupted", "wrong", "hung"
PATIENCE = 60  # seconds, after which a call counts as hung
WAYS = (  # a thread each
    *("blocking", "in_rows", "with_futures", "streaming", "on_asyncio", "on_trio"),
    *("large", "littering", "stepping", "freezing"),
)
PARTS = len(WAYS) + 1  # of a tally; the last is the main thread's
_TASKS = 64  # on each event loop


class Interruption(BaseException):
    pass


class Caller:
    """One thread, and its own part of the tally."""

    def __init__(self, handles: list[Any], seed: str, tally: Any, part: int, stop: Any) -> None:
        self._handles, self._random, self._stop = handles, random.Random(seed), stop
        self._tally, self._first = tally, part * len(OUTCOMES)

    def _count(self, outcome: str) -> None:
        self._tally[self._first + OUTCOMES.index(outcome)] += 1

    def _rounds(self) -> Iterator[Any]:
        while not self._stop.value:
            yield self._random.choice(self._handles)

    def _sample(self) -> np.ndarray:
        """A few are poisoned, and many are popular enough to be hits or to be joined."""
        chance = self._random.random()
        value = -1 if chance < 0.001 else self._random.randrange(50 if chance < 0.3 else 2**24)
        return np.array([value, value % 7], np.float32)

    def _patience(self) -> float:
        return self._random.random() / 200 if self._random.random() < 0.03 else PATIENCE

    def _check(self, x: np.ndarray, y: np.ndarray, oldest: int, version: int | None = None) -> None:
        *echo, first, second = y.tolist()
        fresh = first == second >= oldest and version in (None, first)
        self._count("right" if echo == x.tolist() and x[0] >= 0 and fresh else "wrong")

    @contextlib.contextmanager
    def _ending(self, x: np.ndarray, patience: float = PATIENCE) -> Iterator[None]:
        try:
            yield
        except prefetch.ModelError:
            self._count("failed as due" if x.min() < 0 else "wrong")
        except CancelledError:
            self._count("cancelled")
        except TimeoutError:
            self._count("hung" if patience == PATIENCE else "timed out")

    def blocking(self) -> None:
        for handle in self._rounds():
            x, patience, oldest = self._sample(), self._patience(), handle.version
            handle.prefetch(self._sample())
            with self._ending(x, patience):
                self._check(x, handle.infer(x, timeout=patience), oldest)

    def in_rows(self) -> None:
        for handle in self._rounds():
            x = np.stack([self._sample() for _ in range(self._random.choice([2, 30, 100]))])
            oldest = handle.version
            with self._ending(x):
                y = handle.infer(x, batched=True, timeout=PATIENCE)
                one_version = len(x) > 64 or np.ptp(y[:, 2:]) == 0
                right = np.array_equal(y[:, :2], x) and y[:, 2:].min() >= oldest and one_version
                self._count("right" if right else "wrong")
            time.sleep(0.01)  # or these few calls would take most of the rows

    def with_futures(self) -> None:
        for handle in self._rounds():
            oldest, samples = handle.version, [self._sample() for _ in range(40)]
            futures = [handle.submit(x) for x in samples]
            for future in self._random.sample(futures, 4):
                future.cancel()
            for x, future in zip(samples, futures, strict=True):
                with self._ending(x):
                    self._check(x, future.result(PATIENCE), oldest, future.version)

    def streaming(self) -> None:
        for handle in self._rounds():
            samples = [self._sample() for _ in range(200)]
            with handle.stream(samples, capacity=64, max_staleness=0) as stream:
                for x in samples[: self._random.randrange(150, 201)]:
                    oldest = handle.version
                    with self._ending(x):
                        self._check(x, stream.get(PATIENCE), oldest)

    def large(self) -> None:
        """Samples and results that travel in shared memory."""
        for handle in self._rounds():
            x = np.tile(self._sample(), self._random.choice([20_000, 70_000, 300_000]))
            patience, oldest = self._patience(), handle.version
            with self._ending(x, patience):
                y = handle.infer(x, timeout=patience if patience < PATIENCE else None)
                right = np.array_equal(y[:-2], x) and y[-1] == y[-2] >= oldest
                self._count("right" if right else "wrong")
            time.sleep(0.05)

    def littering(self) -> None:
        """Leaves open streams in cycles, for the collector to end on any thread."""

        def episode(handle: Any, x: np.ndarray, cycle: list[Any]) -> Iterator[Any]:
            with handle.stream(itertools.repeat(x), capacity=4) as stream:
                yield from stream

        for number, handle in enumerate(self._rounds()):
            x, oldest, cycle = self._sample(), handle.version, list[Any]()
            cycle.append(episode(handle, x, cycle))
            with self._ending(x):
                self._check(x, next(cycle[0]), oldest)
            if number % 4 == 0:
                gc.collect()
            time.sleep(0.2)

    def stepping(self) -> None:
        """Only a step that returns may count. Half of the sessions are dropped unclosed."""
        for handle in self._rounds():
            session, steps = handle.method("count").session(0), 0
            for _ in range(50):
                x, patience, oldest = self._sample(), self._patience(), handle.version
                reset = self._random.random() < 0.05
                with self._ending(x, patience):
                    y, counted = session.step(x, reset=reset, timeout=patience)
                    steps = 1 if reset else steps + 1
                    self._check(x, y if counted == steps else -y - 1, oldest, session.version)
            if self._random.random() < 0.5:
                session.close()

    def freezing(self) -> None:
        for handle in self._rounds():
            with handle.frozen() as frozen:
                for _ in range(10):
                    samples = [self._sample() for _ in range(4)]
                    with self._ending(np.stack(samples)):
                        found = frozen.method("forward").infer_many(samples, timeout=PATIENCE)
                        for x, y in zip(samples, found, strict=True):
                            self._check(x, y, 0, frozen.version)
                    with self._ending(x := self._sample()):
                        self._check(x, frozen.proxy()(x), 0, frozen.version)

    def under_signals(self, seconds: float) -> None:
        """On the main thread. The handler uses an engine, and then raises."""

        def handler(number: int, frame: Any) -> None:
            self._random.choice(self._handles).stats()
            raise Interruption

        signal.signal(signal.SIGALRM, handler)
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self._stop.value:
            try:
                signal.setitimer(signal.ITIMER_REAL, self._random.uniform(1e-5, 0.02))
                self._call_until(time.monotonic() + 1)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except Interruption:
                self._count("interrupted")

    def _call_until(self, end: float) -> None:
        """Not for ever: Python drops what a handler raises inside a finalizer."""
        while time.monotonic() < end:
            handle, x = self._random.choice(self._handles), self._sample()
            oldest = handle.version
            with self._ending(x):
                self._check(x, handle.infer(x), oldest)
                self._check(x, handle.submit(x).result(PATIENCE), oldest)
                with handle.stream([x]) as stream:
                    self._check(x, stream.get(PATIENCE), oldest)

    def briefly(self) -> None:
        """For a forked child."""
        for handle in self._handles * 3:
            x, oldest = self._sample(), handle.version
            with self._ending(x):
                self._check(x, handle.infer(x, timeout=PATIENCE), oldest)

    async def _task(self) -> None:
        for handle in self._rounds():
            x, patience, oldest = self._sample(), self._patience(), handle.version
            deadline = (
                anyio.fail_after(patience) if patience < PATIENCE else contextlib.nullcontext()
            )
            with self._ending(x, patience), deadline:  # `Soak.finish` sees a task that hangs
                self._check(x, await handle.ainfer(x), oldest)

    async def _tasks(self) -> None:
        async with anyio.create_task_group() as group:
            for _ in range(_TASKS):
                group.start_soon(self._task)

    def on_asyncio(self) -> None:
        anyio.run(self._tasks)

    def on_trio(self) -> None:
        anyio.run(self._tasks, backend="trio")

    def live(self, way: str) -> None:
        try:
            getattr(self, way)()
        except BaseException:
            traceback.print_exc()
            self._count("wrong")


def run(handles: list[Any], seed: int, tally: Any, stop: Any) -> None:
    gc.freeze()  # so that a full collection is quick
    threads = []
    for part, way in enumerate(WAYS):
        caller = Caller(handles, f"{seed} {way}", tally, part, stop)
        threads.append(threading.Thread(target=caller.live, args=(way,), daemon=True))
        threads[-1].start()
    if threading.current_thread() is threading.main_thread():
        Caller(handles, f"{seed} main", tally, len(WAYS), stop).under_signals(float("inf"))
    for thread in threads:
        thread.join()
