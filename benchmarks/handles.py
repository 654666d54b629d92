"""What methods, proxies, frozen handles, `infer_many` and sessions cost, in time and memory."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import callers
import harness
import models
import numpy as np
import torch
from callers import Work, repeated
from harness import Contest, pair
from torch import nn

import prefetch

OPTIONS: dict[str, Any] = {"device": "cpu", "threads": 1}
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


def contests() -> Iterator[Contest]:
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


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=11, seconds=0.5)
    if not harness.arguments(__doc__, 0, 0).only:
        print(frozen_memory())
