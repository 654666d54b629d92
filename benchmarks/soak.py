"""Threads, tasks and processes on two engines, under all that disturbs a long job.

Every answer is checked against its input and its version. Exits with 1 if a call is lost, wrong or
hung, or if memory, threads, descriptors or mappings grow. Needs Linux, for /proc.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import soak_callers
import torch
from soak_callers import OUTCOMES, PARTS, PATIENCE, Caller

import prefetch

PROCESSES = 3
# One reading of resident memory can be 20 MB off, and the first few rise while the allocator's
# arenas fill. With five readings in each quarter, the medians show neither.
FEWEST_READINGS = 20
SLACK = {"MB": 30, "threads": 8, "descriptors": 8, "mappings": 40}  # clients come and go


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
        self._here = threading.Thread(target=soak_callers.run, args=self._job(engines), daemon=True)
        self._here.start()
        self._processes = [self._start_process() for _ in range(PROCESSES)]
        self._main = Caller(engines, "main", self._tallies[0], PARTS - 1, self._stop)
        self._forks_tally, self.problems = self._job([])[2], list[str]()

    def _job(self, handles: list[Any]) -> tuple[Any, ...]:
        self._tallies.append(self._context.RawArray("q", PARTS * len(OUTCOMES)))
        return handles, next(self._seeds), self._tallies[-1], self._stop

    def _start_process(self) -> Any:
        job = self._job([engine.client() for engine in self.engines])
        process = self._context.Process(target=soak_callers.run, args=job, daemon=True)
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
        problems += [f"{name} grew"] * bool(late > early + slack)
    if problems:
        sys.exit("; ".join(problems))
    print("none lost, wrong or hung; pending is back at 0")


if __name__ == "__main__":
    main()
