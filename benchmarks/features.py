"""What the engine's features gain and cost: handles, compiling, scale and the switch interval."""

import compileall
import itertools
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import callers
import harness
import models
import numpy as np
import torch
from callers import Work, bare_loop, repeated
from calls import ours
from harness import Contest, Outcome, pair
from torch import nn

import prefetch
from prefetch._cli import workload
from prefetch._system import gil

OPTIONS: dict[str, Any] = {"device": "cpu", "threads": 1}


# ---- Handles and sessions

STATE = 16_000  # floats: 64 kB
Call = Callable[[Any], Any]
WAYS: dict[str, Callable[[prefetch.Engine], Call]] = {
    "method": lambda engine: engine.method("forward").infer,
    "proxy": lambda engine: engine.proxy(),
    "proxy with a constant": lambda engine: partial(engine.proxy().flagged, flag=True),
    "frozen": lambda engine: engine.frozen().infer,
}


def flagged(model: nn.Module, x: torch.Tensor, flag: bool) -> Any:
    return model(x)


def one_caller(work: Work, way: Callable[[prefetch.Engine], Call], seconds: float) -> float:
    methods = {"forward": lambda model, x: model(x), "flagged": flagged}
    with prefetch.Engine(work.model, methods=methods, **OPTIONS) as engine:
        call = partial(way(engine), work.inputs[0])
        engine.update(work.model)  # so that a frozen handle runs its copy
        work.check(0, call())
        return repeated(call, 1, seconds)


def sixty_four(work: Work, as_list: bool, seconds: float) -> float:
    with prefetch.Engine(work.model, **OPTIONS) as engine:
        call = partial(engine.infer_many, work.inputs)
        if not as_list:
            call = partial(engine.infer, np.stack(work.inputs), batched=True)
        work.check(63, call()[63])
        return repeated(call, 64, seconds)


class Recurrent(nn.Module):
    """`tiny`, with a large state that is cheap to advance: it counts the steps."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.body(x), state + 1


def in_a_session(client: prefetch.Client) -> Call:
    sessions: list[prefetch.Session] = []  # made in the actor's own process

    def step(x: Any) -> Any:
        if not sessions:
            sessions.append(client.session(np.zeros(STATE, np.float32)))
        return sessions[0].step(x)

    return step


def by_hand(client: prefetch.Client) -> Call:
    state = np.zeros(STATE, np.float32)

    def step(x: Any) -> Any:
        nonlocal state
        y, state = client.infer(prefetch.args(x, state))
        return y

    return step


def stateless(work: Work, seconds: float) -> float:
    """The most that a session could do."""
    with prefetch.Engine(work.model, **OPTIONS) as engine:
        client = engine.client()
        return callers.processes(work, lambda _: client.infer, seconds)


def stepping(work: Work, way: Callable[[prefetch.Client], Call], seconds: float) -> float:
    with prefetch.Engine(Recurrent(work.model), **OPTIONS) as engine:
        client = engine.client()
        return callers.processes(work, lambda _: way(client), seconds)


def frozen_memory() -> str:
    """The process's growth, in copies of the weights."""

    def resident() -> float:
        time.sleep(9)  # until the update's own memory has been given back
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / model.weight.nbytes

    model = nn.Linear(5000, 5000)
    with prefetch.Engine(model, **OPTIONS) as engine:
        engine.update(model)
        before = resident()
        handles = [engine.frozen() for _ in range(100)]
        unused = resident() - before
        engine.update(model)
        held = resident() - before
        handles.clear()
        closed = resident() - before
    return (
        f"100 frozen handles hold {unused:.2f} copies of the weights before an update, "
        f"{held:.2f} after one, and {closed:.2f} once they are gone"
    )


def handle_contests() -> Iterator[Contest]:
    work = Work(*models.tiny(), 1)
    plain = partial(one_caller, work, lambda engine: engine.infer)
    for name, way in WAYS.items():
        yield pair(name, "calls/s", partial(one_caller, work, way), "infer", plain, 0.87)
    many = partial(sixty_four, Work(*models.tiny(), 32))
    yield pair("infer_many", "rows/s", partial(many, True), "batched", partial(many, False), 0.5)
    for count in 1, 4, 16:
        work = Work(*models.tiny(), count)
        ours, theirs = partial(stepping, work, in_a_session), partial(stepping, work, by_hand)
        yield pair(f"sessions in {count} processes", "steps/s", ours, "by hand", theirs, 2)
        limit = partial(stateless, work)
        yield pair(f"no state in {count} processes", "steps/s", limit, "by hand", theirs, None)


def handles() -> None:
    """What methods, proxies, frozen handles, `infer_many` and sessions cost."""
    harness.main(handles.__doc__, handle_contests, rounds=11, seconds=0.5)
    if not harness.arguments(None, 0, 0).only:
        print(frozen_memory())


# ---- torch.compile

_SLICES = 8  # eager and compiled take turns, so that drift hits both


def gain(rates: list[tuple[float, float]]) -> Outcome:
    eager, compiled = np.mean(rates, 0).tolist()
    return compiled / eager, {"eager rows/s": eager, "compiled rows/s": compiled}


def start_board(work: Work, compile: bool) -> prefetch.Engine:
    return prefetch.Engine(work.model, example=work.example, compile=compile, **OPTIONS)


def through_engine(work: Work, seconds: float) -> Outcome:
    with start_board(work, False) as eager, start_board(work, True) as compiled:
        rate = partial(callers.tasks, work, seconds=seconds / _SLICES)
        rates = [(rate(eager.ainfer), rate(compiled.ainfer)) for _ in range(_SLICES)]
        if compiled.stats().recompiles:
            raise AssertionError("it recompiled")
    return gain(rates)


def bare(work: Work, seconds: float) -> Outcome:
    forms: list[Any] = [work.model, torch.compile(work.model, dynamic=False)]
    rate = partial(bare_loop, inputs=work.inputs, seconds=seconds / _SLICES)
    return gain([(rate(forms[0]), rate(forms[1])) for _ in range(_SLICES)])


def starts_a_minute(work: Work, cold: bool, _: float) -> Outcome:
    with tempfile.TemporaryDirectory() as empty:
        if cold:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        began = time.perf_counter()
        with start_board(work, True):
            took = time.perf_counter() - began
    return 60 / took, {"seconds": took}


def compile_contests() -> Iterator[Contest]:
    work = Work(*models.board(), 256)
    ours, theirs = partial(through_engine, work), partial(bare, work)
    yield harness.pair("board, compiled over eager", "gain", ours, "bare loop", theirs, 0.9)
    warm, cold = partial(starts_a_minute, work, False), partial(starts_a_minute, work, True)
    starts: dict[str, Any] = {"warm cache": warm, "cold cache": cold}
    yield Contest("board, a compiled start", "starts/min", starts, "warm cache", ["cold cache"])


def compiling() -> None:
    """What torch.compile gains through the engine, against what it gains for the bare model."""
    harness.main(compiling.__doc__, compile_contests, rounds=3, seconds=4)


# ---- Scale and rest

WITHIN = round(1 / 1.5, 3)  # of the usual rate
_ENTRY_BYTES = 588  # a row of `tiny` with its key, its result and the bookkeeping


def start_tiny(**options: Any) -> tuple[prefetch.Engine, Any]:
    model, example = models.tiny()
    return prefetch.Engine(model, example=example, **OPTIONS, **options), example


def with_pending(rows: int, seconds: float) -> float:
    """Holds `rows` calls open: each round submits them all, and then collects them."""
    engine, x = start_tiny(max_pending=rows)
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        futures = deque(engine.submit(x) for _ in range(rows))
        while futures:
            futures.popleft().result()
        count += rows
    return count / elapsed


def with_cache(entries: int, turnover: int, seconds: float) -> Outcome:
    """After `turnover` times its capacity in unique keys; half the timed rows are hits."""
    engine, x = start_tiny(cache=entries * _ENTRY_BYTES)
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
    engine, x = start_tiny(cache="1MiB")
    stream = engine.stream(itertools.repeat(x))
    engine.client().infer(x), stream.get(), time.sleep(0.5)
    before = time.process_time()
    time.sleep(seconds)
    return 1000 * (time.process_time() - before) / seconds


def import_time(name: str, _: float) -> float:
    compileall.compile_dir(prefetch.__path__[0], quiet=1)  # as installing does
    code = f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def scaling_contests() -> Iterator[Contest]:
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


def scaling() -> None:
    """A call's cost at ten times the usual callers, open calls and cache entries; and at rest."""
    harness.main(scaling.__doc__, scaling_contests, rounds=3)


# ---- The switch interval


def rates(loops: dict[str, list[Callable[[], object]]], seconds: float) -> dict[str, float]:
    """Turns a second of each group of loops, all of which run at once on threads of their own."""
    end, turns = time.perf_counter() + seconds, {name: list[int]() for name in loops}

    def repeat(name: str, step: Callable[[], object]) -> None:
        torch.get_num_threads()  # see `models.direct`
        count = 0
        while time.perf_counter() < end:
            step()
            count += 1
        turns[name].append(count)

    threads = [threading.Thread(target=repeat, args=(x, step)) for x in loops for step in loops[x]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return {name: sum(counts) / seconds for name, counts in turns.items()}


def chunks(engine: prefetch.Engine, example: np.ndarray, seconds: float) -> Outcome:
    """A loop that asks for a chunk at every chance, and runs a millisecond of Python each step."""
    actions, steps = engine.chunks(refill_at=7, on_empty="hold"), workload.steps_for(1e-3)
    before = engine.stats().rows
    figures = rates({"steps/s": [lambda: (actions.step(example), workload.work(steps))]}, seconds)
    return (engine.stats().rows - before) / seconds, figures


def actors(engine: prefetch.Engine, example: np.ndarray, seconds: float) -> Outcome:
    """Eight actors, and a learner that spends about half of its time in Python."""
    learner, _ = models.tiny()
    optimizer, batch = torch.optim.SGD(learner.parameters(), 0.01), torch.rand(256, 20)
    steps = workload.steps_for(1e-3)

    def learn() -> None:
        workload.work(steps)
        optimizer.zero_grad()
        learner(batch).square().mean().backward()
        optimizer.step()

    call = partial(engine.infer, example)
    figures = rates({"calls/s": [call] * 8, "learner steps/s": [learn]}, seconds)
    return figures.pop("calls/s"), figures


def bystanders(engine: prefetch.Engine, example: np.ndarray, seconds: float) -> Outcome:
    """Two threads of pure Python that have nothing to do with the engine, beside a caller."""
    call, busy = partial(engine.infer, example), partial(workload.work, 10_000)
    figures = rates({"calls/s": [call], "bystander turns/s": [busy] * 2}, seconds)
    return figures.pop("calls/s"), figures


def switching_contests() -> Iterator[Contest]:
    model, example = models.board()

    def measure(work: Any, loss: float, seconds: float) -> Outcome:
        gil._LOSS = loss  # the engine shortens the interval once it loses this much to the GIL
        with prefetch.Engine(model, example=example, **OPTIONS) as engine:
            return work(engine, example, seconds)

    losses = {"usual interval": math.inf, "short interval": gil._LOSS}
    for work, unit in (chunks, "chunks/s"), (actors, "calls/s"), (bystanders, "calls/s"):
        ways: dict[str, Any] = {name: partial(measure, work, x) for name, x in losses.items()}
        yield Contest(work.__name__, unit, ways, "short interval", ["usual interval"])


def switching() -> None:
    """What the short switch interval gains an in-process engine, and costs other threads."""
    warnings.simplefilter("ignore")
    harness.main(switching.__doc__, switching_contests, seconds=1.5, run=harness.in_this_process)


if __name__ == "__main__":
    parts = {"handles": handles, "compile": compiling, "scaling": scaling, "switching": switching}
    harness.choose(__doc__, parts)
