"""What torch.compile gains through the engine, against what it gains for the bare model."""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import callers
import harness
import models
import numpy as np
import torch
from callers import Work, bare_loop
from harness import Contest, Outcome

import prefetch

_SLICES = 8  # eager and compiled take turns, so that drift hits both


def gain(rates: list[tuple[float, float]]) -> Outcome:
    eager, compiled = np.mean(rates, 0).tolist()
    return compiled / eager, {"eager rows/s": eager, "compiled rows/s": compiled}


def start(work: Work, compile: bool) -> prefetch.Engine:
    return prefetch.Engine(
        work.model, example=work.example, device="cpu", threads=1, compile=compile
    )


def through_engine(work: Work, seconds: float) -> Outcome:
    with start(work, False) as eager, start(work, True) as compiled:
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
        with start(work, True):
            took = time.perf_counter() - began
    return 60 / took, {"seconds": took}


def contests() -> Iterator[Contest]:
    work = Work(*models.board(), 256)
    ours, theirs = partial(through_engine, work), partial(bare, work)
    yield harness.pair("board, compiled over eager", "gain", ours, "bare loop", theirs, 0.9)
    warm, cold = partial(starts_a_minute, work, False), partial(starts_a_minute, work, True)
    starts: dict[str, Any] = {"warm cache": warm, "cold cache": cold}
    yield Contest("board, a compiled start", "starts/min", starts, "warm cache", ["cold cache"])


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=3, seconds=4)
