"""Rows a second on a CUDA device, beside the limit: the model looping on data already there.

Four threads each send full batches from host memory, and get their results back there. On the
stand-in runtime this runs in a short form, checks no values, and its figures mean nothing.
"""

import contextlib
import copy
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import gpu_models
import harness
import models
import numpy as np
import torch
from harness import Contest

import prefetch

ON_STANDIN = "CUDA_STANDIN" in os.environ
BATCH = 2 if ON_STANDIN else 64
CALLERS = 4


def forward(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    if ON_STANDIN:
        torch.backends.cudnn.enabled = False  # here, to reach an isolated engine's process too
    return model(batch)


class Job:
    def __init__(self, model: torch.nn.Module, example: np.ndarray) -> None:
        self.model = copy.deepcopy(model).cuda()
        scale = 255 if example.dtype == np.uint8 else 1
        noise = np.random.default_rng(0).random((CALLERS, BATCH, *example.shape), np.float32)
        self.batches = (scale * noise).astype(example.dtype)
        self.expected = list(map(self.call, self.batches))

    def call(self, batch: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return forward(self.model, torch.from_numpy(batch).cuda()).cpu().numpy()

    def on_a_new_thread(self, batch: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self.call, batch).result()

    def rate(self, call: Callable[[np.ndarray], np.ndarray], seconds: float) -> float:
        def caller(batch: np.ndarray, expected: np.ndarray) -> tuple[int, float]:
            answer, rows = call(batch), BATCH
            while (elapsed := time.perf_counter() - start) < seconds:
                answer, rows = call(batch), rows + BATCH
            if not ON_STANDIN:
                np.testing.assert_allclose(answer, expected, atol=1e-2 * abs(expected).max())
            return rows, elapsed

        start = time.perf_counter()
        with ThreadPoolExecutor(CALLERS) as pool:
            rows, elapsed = zip(*pool.map(caller, self.batches, self.expected), strict=True)
        return sum(rows) / max(elapsed)

    @torch.no_grad()
    def limit(self, graphed: bool, seconds: float) -> float:
        batch = torch.from_numpy(self.batches[0]).cuda()
        step: Callable[[], Any] = partial(forward, self.model, batch)
        step()
        if graphed:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            step = graph.replay
        torch.cuda.synchronize()
        rows, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            for _ in range(1 if ON_STANDIN else 20):
                step()
                rows += BATCH
            torch.cuda.synchronize()
        return rows / (time.perf_counter() - start)


def contests() -> Iterator[Contest]:
    networks = {"U-Net": gpu_models.unet, "board": models.board, "ResNet-50": gpu_models.resnet50}
    ways: dict[str, dict[str, Any]] = {
        "prefetch, eager": {},
        "prefetch, graphed": {"cuda_graphs": True},
        "prefetch, graphed and isolated": {"cuda_graphs": True, "isolate": True},
    }
    for name, network in networks.items():
        model, example = network()
        job = Job(model, example)
        with contextlib.ExitStack() as stack:
            thread = stack.enter_context(ThreadPoolExecutor(1))
            contestants: dict[str, Any] = {
                "limit": {"eager": partial(job.limit, False), "graphed": partial(job.limit, True)},
                "thread per call": partial(job.rate, job.on_a_new_thread),
                "by hand": partial(job.rate, partial(on_thread, thread, job.call)),
            }
            for way, options in ways.items():
                options = options | {"forward": forward, "example": example, "max_batch": BATCH}
                engine = stack.enter_context(prefetch.Engine(model, device="cuda", **options))
                contestants[way] = partial(job.rate, partial(engine.infer, batched=True))
            yield Contest(name, "rows/s", contestants, "prefetch, graphed", ["limit"], 0.95)


def on_thread(thread: ThreadPoolExecutor, call: Callable[[Any], Any], batch: Any) -> Any:
    return thread.submit(call, batch).result()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device, or tests/cuda-standin/run")
    print(
        "NOT A GPU" if ON_STANDIN else torch.cuda.get_device_name(), f"torch {torch.__version__}\n"
    )
    rounds, seconds = (1, 0.01) if ON_STANDIN else (5, 1.0)
    harness.main(__doc__, contests, rounds, seconds, harness.here)  # CUDA does not survive a fork
