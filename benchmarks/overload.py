"""The share of an engine's capacity that is answered in time, when far more than that is asked.

Calls arrive at random times that do not depend on the answers, as a service's requests do. The
model sleeps, so its capacity is known, and does not depend on the machine.
"""

import asyncio
import contextlib
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import anyio
import harness
import numpy as np
import torch
from harness import Contest, Outcome
from relay import Relay

import prefetch

FEATURES = 4
Call = Callable[[prefetch.Handle, Any, float], Awaitable[Any]]


class Setting(NamedTuple):
    load: float  # as a multiple of the capacity
    timeouts: tuple[float, ...] = (0.3,)  # each call draws one
    clients: int = 0  # over TCP; with none, the engine is in the callers' process
    max_batch: int = 8
    max_pending: int = 4096
    seconds_a_pass: float = 0.02
    seconds_a_row: float = 0.005
    round_trip: float = 0.0  # seconds that a relay adds

    def pass_time(self, rows: int) -> float:
        return self.seconds_a_pass + self.seconds_a_row * rows

    def model(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(self.pass_time(len(x)))
        return x


def with_timeout(engine: prefetch.Handle, x: Any, seconds: float) -> Awaitable[Any]:
    return engine.ainfer(x, timeout=seconds)


def with_wait_for(engine: prefetch.Handle, x: Any, seconds: float) -> Awaitable[Any]:
    return asyncio.wait_for(engine.ainfer(x), seconds)


async def in_a_cancel_scope(engine: prefetch.Handle, x: Any, seconds: float) -> Any:
    with anyio.fail_after(seconds):
        return await engine.ainfer(x)


@contextlib.contextmanager
def handles_for(setting: Setting) -> Iterator[list[prefetch.Handle]]:
    options: dict[str, Any] = {"max_batch": setting.max_batch, "max_pending": setting.max_pending}
    with contextlib.ExitStack() as stack:
        engine = prefetch.Engine(
            setting.model, device="cpu", isolate=setting.clients > 0, **options
        )
        stack.enter_context(engine)
        # The checks run at the first batch. This is over by the time that a service is overloaded.
        engine.infer_many(np.eye(2, FEATURES, dtype=np.float32))
        if not setting.clients:
            yield [engine]
            return
        address = engine.serve("tcp://127.0.0.1:0", secret=(secret := secrets.token_hex())).address
        if setting.round_trip:
            address = stack.enter_context(Relay(address, setting.round_trip / 2)).address
        connect = partial(prefetch.connect, address, secret=secret)
        yield [stack.enter_context(connect()) for _ in range(setting.clients)]


async def offer(
    call: Call, setting: Setting, handles: list[prefetch.Handle], seconds: float
) -> Outcome:
    capacity = setting.max_batch / setting.pass_time(setting.max_batch)
    random = np.random.default_rng(0)
    arrivals = np.sort(random.uniform(0, seconds, round(setting.load * capacity * seconds)))
    timeouts = random.choice(setting.timeouts, len(arrivals)).tolist()
    senders = random.integers(len(handles), size=len(arrivals)).tolist()
    samples = np.arange(len(arrivals), dtype=np.float32)[:, None].repeat(FEATURES, axis=1)
    in_time: Counter[float] = Counter()
    refusals: list[float] = []
    late = 0

    async def request(number: int, due: float) -> None:
        nonlocal late
        timeout = timeouts[number]
        try:
            if (await call(handles[senders[number]], samples[number], timeout))[0] != number:
                raise AssertionError("a wrong answer")
        except prefetch.OverloadedError:
            refusals.append(time.monotonic() - due)
        except TimeoutError:
            late += 1
        else:
            # The time counts from the arrival, so an event loop that lags makes answers late too.
            now = time.monotonic()
            late += now > due + timeout
            in_time[timeout] += now <= min(due + timeout, start + seconds)

    start = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        for number, arrival in enumerate(arrivals.tolist()):
            if (pause := start + arrival - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            requests.create_task(request(number, start + arrival))
    details: dict[str, float] = {"late": late}
    if refusals:
        details |= {"refused": len(refusals), "after ms": 1e3 * statistics.median(refusals)}
    if len(setting.timeouts) > 1:
        details["share of the shortest"] = in_time[min(setting.timeouts)] / in_time.total()
    return in_time.total() / (capacity * seconds), details


def measure(call: Call, setting: Setting, seconds: float) -> Outcome:
    with handles_for(setting) as handles:
        return asyncio.run(offer(call, setting, handles, seconds))


SETTINGS = {
    "2x, in-process": Setting(2),
    "5x, in-process": Setting(5),
    "2x, TCP": Setting(2, clients=1),
    "5x, TCP": Setting(5, clients=1),
    "5x, 100 clients": Setting(5, clients=100),
    "5x, a slow link": Setting(5, clients=1, round_trip=0.12),
    "5x, two time-outs": Setting(5, timeouts=(0.2, 2.0), clients=1),
    "5x, max_pending=16": Setting(5, clients=1, max_pending=16),
    "2x, a quick model": Setting(2, (0.1,), 1, 32, seconds_a_pass=0.005, seconds_a_row=1e-4),
}


def contests() -> Iterator[Contest]:
    for name, setting in SETTINGS.items():
        told = {"timeout=": partial(measure, with_timeout, setting)}
        yield Contest(
            f"overload with timeout=, {name}", "of capacity", {**told}, "timeout=", [], 0.9
        )
        untold = {"wait_for": with_wait_for, "a cancel scope": in_a_cancel_scope}
        ways: dict[str, Any] = {way: partial(measure, x, setting) for way, x in untold.items()}
        yield Contest(f"overload with wait_for, {name}", "of capacity", ways, "wait_for", [], 0.8)


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=3, seconds=5)
