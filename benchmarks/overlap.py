"""How busy the inference thread keeps a mock device, on which each pass takes a fixed time.

The mock has three slots, as the CUDA pipeline has, and runs its passes one after another while the
thread goes on. It shows how well the thread overlaps its callers with passes, and nothing of a GPU.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import harness
import numpy as np
from harness import Contest

import prefetch
from prefetch._data.flight import Output
from prefetch._data.rows import Rows

BATCH = 64


class Flight:
    def __init__(self, output: Output, end: float) -> None:
        self.layout, self._output, self._end = output.layout, output, end

    def done(self) -> bool:
        return time.perf_counter() >= self._end

    def result(self) -> Output:
        if (left := self._end - time.perf_counter()) > 0:
            time.sleep(left)
        return self._output


class Device:
    """Stands in for a replica. It gives each row back as it came."""

    depth, entry_names, recompiles = 3, (), 0

    def __init__(self, seconds: float) -> None:
        self._seconds, self._free_at = seconds, 0.0

    def launch(self, parts: list[Rows], *_: Any) -> Flight:
        self._free_at = max(self._free_at, time.perf_counter()) + self._seconds
        return Flight(Output(Rows.joined(parts), 0.0, self._seconds, 0.0), self._free_at)

    def close(self) -> None:
        pass


def busy_share(callers: int, pass_time: float, seconds: float) -> float:
    """Each caller sends a full batch as soon as it has the answer to its last."""

    def call(number: int) -> None:
        batch = np.full((BATCH, 20), number, np.float32)
        while time.perf_counter() - start < seconds:
            answer = engine.infer(batch, batched=True)
        np.testing.assert_array_equal(answer, batch)

    loader = mock.patch("prefetch._torch.run.runner.loader", return_value=lambda *_: device)
    device = Device(pass_time)
    with loader, prefetch.Engine(abs, device="cpu", max_batch=BATCH) as engine:
        start = time.perf_counter()
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(call, range(callers)))
        return engine.stats().batches * pass_time / (time.perf_counter() - start)


def contests() -> Iterator[Contest]:
    for micros in 150, 700, 2000, 10_000:
        ways: dict[str, Any] = {
            f"{callers} callers": partial(busy_share, callers, micros / 1e6) for callers in (2, 4)
        }
        yield Contest(f"a mock pass of {micros} µs", "share busy", ways, "2 callers", [], 0.97)


if __name__ == "__main__":
    harness.main(__doc__, contests)
