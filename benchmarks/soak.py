"""Threads, tasks and processes on two engines, under all that disturbs a long job.

Every answer is checked against its input and its version. Exits with 1 if a call is lost, wrong or
hung, or if memory, threads, descriptors or mappings grow. Needs Linux, for /proc.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import torch

import prefetch

OUTCOMES = "right", "failed as due", "cancelled", "timed out", "interrupted", "wrong", "hung"
PATIENCE = 60  # seconds, after which a call counts as hung
WAYS = (  # a thread each
    *("blocking", "in_rows", "with_futures", "streaming", "on_asyncio", "on_trio"),
    *("large", "littering", "stepping", "freezing"),
)
PARTS = len(WAYS) + 1  # of a tally; the last is the main thread's
_TASKS = 64  # on each event loop
PROCESSES = 3
# One reading of resident memory can be 20 MB off, and the first few rise while the allocator's
# arenas fill. With five readings in each quarter, the medians show neither.
FEWEST_READINGS = 20
SLACK = {"MB": 30, "threads": 8, "descriptors": 8, "mappings": 40}  # clients come and go


# ---- What each process does to its engines or clients, and what it checks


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


def run_callers(handles: list[Any], seed: int, tally: Any, stop: Any) -> None:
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


# ---- The engines, the disturbances and the verdict


class Stamping(torch.nn.Module):
    """Returns each row with two weights, which both hold the version."""

    def __init__(self, version: int = 0) -> None:
        super().__init__()
        self.first = torch.nn.Parameter(torch.full((1, 1), float(version)))
        self.second = torch.nn.Parameter(torch.full((1, 1), float(version)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.min() < 0:
            raise ValueError("a poisoned row")
        return torch.cat([x, self.first.expand(len(x), 1), self.second.expand(len(x), 1)], 1)

    def count(self, x: torch.Tensor, state: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """For sessions: also the number of steps so far."""
        return (self(x), state + 1), state + 1


def footprint(pids: list[int]) -> dict[str, int]:
    folders = [Path("/proc", str(pid)) for pid in pids]
    pages = sum(int((folder / "statm").read_text().split()[1]) for folder in folders)
    return {
        "MB": pages * os.sysconf("SC_PAGE_SIZE") // 10**6,
        "threads": sum(len(os.listdir(folder / "task")) for folder in folders),
        "descriptors": sum(len(os.listdir(folder / "fd")) for folder in folders),
        "mappings": sum((folder / "maps").read_text().count("\n") for folder in folders),
    }


class Soak:
    def __init__(self, engines: list[prefetch.Engine]) -> None:
        self.engines, self.kills = engines, 0
        self._context: Any = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["anyio", "prefetch", "torch", "trio"])
        self._stop = self._context.RawValue("b")  # no lock, which a killed process could hold
        self._seeds = itertools.count()
        self._tallies: list[Any] = []
        self._here = threading.Thread(target=run_callers, args=self._job(engines), daemon=True)
        self._here.start()
        self._processes = [self._start_process() for _ in range(PROCESSES)]
        self._main = Caller(engines, "main", self._tallies[0], PARTS - 1, self._stop)
        self._forks_tally, self.problems = self._job([])[2], list[str]()

    def _job(self, handles: list[Any]) -> tuple[Any, ...]:
        self._tallies.append(self._context.RawArray("q", PARTS * len(OUTCOMES)))
        return handles, next(self._seeds), self._tallies[-1], self._stop

    def _start_process(self) -> Any:
        job = self._job([engine.client() for engine in self.engines])
        process = self._context.Process(target=run_callers, args=job, daemon=True)
        process.start()
        return process

    def counts(self) -> dict[str, int]:
        totals = np.concatenate(self._tallies).reshape(-1, len(OUTCOMES)).sum(0)
        return dict(zip(OUTCOMES, totals.tolist(), strict=True))

    def disturb(self) -> None:
        """For a second or two: signals and ten updates of each engine, a fork, and a kill."""
        for engine in self.engines * 10:
            engine.update(Stamping(engine.version + 1))
            self._main.under_signals(0.05)
        self._fork()
        victim = self._processes.pop()  # the others live through the whole run
        victim.kill()
        victim.join()
        victim.close()
        self.kills += 1
        self._processes.append(self._start_process())

    def _fork(self) -> None:
        clients = [engine.client() for engine in self.engines]
        caller = Caller(clients, f"fork {self.kills}", self._forks_tally, 0, self._stop)
        child = multiprocessing.get_context("fork").Process(target=caller.briefly, daemon=True)
        child.start()
        child.join(PATIENCE)
        if child.exitcode == 0:
            child.close()
        else:
            self.problems.append("a forked child hung or crashed")

    def finish(self) -> list[str]:
        self._stop.value = True
        callers = [self._here, *self._processes]
        for caller in callers:
            caller.join(PATIENCE)
        problems = self.problems + ["a caller hangs" for caller in callers if caller.is_alive()]
        problems += ["a client crashed" for process in self._processes if process.exitcode]
        deadline = time.monotonic() + PATIENCE
        while (pending := sum(engine.stats().pending for engine in self.engines)) > 0:
            if time.monotonic() > deadline:
                return [*problems, f"{pending} rows are still pending"]
            time.sleep(0.05)
        return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="at least")
    parser.add_argument("--calls", type=int, default=20_000_000, help="at least")
    given = parser.parse_args()
    warnings.filterwarnings("ignore", ".*waiting for the GIL|.*use of fork")
    options: dict[str, Any] = {"device": "cpu", "cache": "1MiB", "max_pending": 256}
    options["methods"] = ["forward", "count"]
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(prefetch.Engine(Stamping(), isolate=isolate, **options))
            for isolate in (False, True)
        ]
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        watched = [os.getpid(), *map(int, children)]
        soak, start = Soak(engines), time.monotonic()
        footprints: list[dict[str, int]] = []
        while (
            len(footprints) < FEWEST_READINGS
            or time.monotonic() - start < given.seconds
            or sum(soak.counts().values()) < given.calls
        ):
            soak.disturb()
            footprints.append(footprint(watched))
            if soak.counts()["wrong"] or soak.counts()["hung"] or soak.problems:
                break
        took, problems = time.monotonic() - start, soak.finish()

    counts = soak.counts()
    print(f"{sum(counts.values()):,} calls in {took:.0f} s:", end=" ")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
    updates = sum(engine.stats().version for engine in engines)
    print(f"{updates:,} updates, {soak.kills} forks and as many clients killed")
    problems += [f"{counts[bad]} {bad}" for bad in ("wrong", "hung") if counts[bad]]
    for name, slack in SLACK.items():
        quarters = np.array_split(np.repeat([each[name] for each in footprints], 4), 4)
        early, late = np.median(quarters[1]), np.median(quarters[3])
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        if late > early + slack:
            problems.append(f"{name} grew")
    if problems:
        sys.exit("; ".join(problems))
    print("none lost, wrong or hung; pending is back at 0")


if __name__ == "__main__":
    main()
