"""The cost of a call at ten times the usual callers, open calls and cache entries; and at rest."""

import compileall
import itertools
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import callers
import harness
import models
from callers import Work
from calls import ours
from harness import Contest

import prefetch

WITHIN = round(1 / 1.5, 3)  # of the usual rate
_ENTRY_BYTES = 588  # a row of `tiny` with its key, its result and the bookkeeping


def start(**options: Any) -> tuple[prefetch.Engine, Any]:
    model, example = models.tiny()
    return prefetch.Engine(model, example=example, device="cpu", threads=1, **options), example


def with_pending(rows: int, seconds: float) -> float:
    """Holds `rows` calls open: each round submits them all, and then collects them."""
    engine, x = start(max_pending=rows)
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        futures = deque(engine.submit(x) for _ in range(rows))
        while futures:
            futures.popleft().result()
        count += rows
    return count / elapsed


def with_cache(entries: int, turnover: int, seconds: float) -> harness.Outcome:
    """After `turnover` times its capacity in unique keys; half the timed rows are hits."""
    engine, x = start(cache=entries * _ENTRY_BYTES)
    batch, firsts = x[None].repeat(64, 0), itertools.count(0, 64)

    def call(step: int) -> None:
        first = next(firsts) // step
        engine.infer(batch, batched=True, key=range(first, first + 64))

    for _ in range(entries * turnover // 64):
        call(1)
    firsts = itertools.count(2 * next(firsts), 64)
    return callers.repeated(partial(call, 2), 64, seconds), {"MB": engine.stats().cache_bytes / 1e6}


def tenfold(name: str, usual: harness.Measure, more: harness.Measure) -> Contest:
    return Contest(name, "rows/s", {"more": more, "usual": usual}, "more", ["usual"], WITHIN)


def at_rest(seconds: float) -> float:
    engine, x = start(cache="1MiB")
    stream = engine.stream(itertools.repeat(x))
    engine.client().infer(x), stream.get(), time.sleep(0.5)
    before = time.process_time()
    time.sleep(seconds)
    return 1000 * (time.process_time() - before) / seconds


def import_time(name: str, _: float) -> float:
    compileall.compile_dir(prefetch.__path__[0], quiet=1)  # as installing does
    code = f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def contests() -> Iterator[Contest]:
    for kind, usual in ("tasks", 256), ("threads", 64):
        few, many = (partial(ours, Work(*models.tiny(), n), kind) for n in (usual, 10 * usual))
        yield tenfold(f"{10 * usual:,} {kind} against {usual}", few, many)
    few, many = partial(with_pending, 4096), partial(with_pending, 40_960)
    yield tenfold("40,960 open calls against 4,096", few, many)
    few, many = partial(with_cache, 50_000, 1), partial(with_cache, 500_000, 1)
    yield tenfold("500,000 cache entries against 50,000", few, many)
    few, many = partial(with_cache, 5000, 1), partial(with_cache, 5000, 100)
    yield tenfold("a cache after 100 times its capacity, against once", few, many)
    idle: dict[str, Any] = {"in-process": at_rest}
    yield Contest("an idle engine, client and stream", "ms of CPU a second", idle, "in-process", [])
    imports: dict[str, Any] = {name: partial(import_time, name) for name in ("prefetch", "numpy")}
    yield Contest("an import", "seconds", imports, "prefetch", [])


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=3)
