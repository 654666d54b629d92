"""Rows a second on a CUDA device, beside the limit: the model looping on data already there.

Everyone else takes batches from host memory, and gets the results back there. On the stand-in
runtime this runs in a short form, checks no values, and its figures mean nothing.
"""

import contextlib
import copy
import itertools
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import harness
import models
import numpy as np
import torch
from harness import Contest, pair
from models import ON_STANDIN, gpu_forward
from torch.utils.data import DataLoader, Dataset

import prefetch

BATCH = 2 if ON_STANDIN else 64
CALLERS = 4
NETWORKS = {"U-Net": models.unet, "board": models.board, "ResNet-50": models.resnet50}
WAYS: dict[str, dict[str, Any]] = {
    "prefetch, eager": {},
    "prefetch, graphed": {"cuda_graphs": True},
    "prefetch, graphed and isolated": {"cuda_graphs": True, "isolate": True},
}
Results = Callable[[], Iterator[np.ndarray]]
Pass = Callable[[torch.Tensor], torch.Tensor]


# ---- The rivals: what a user would write to feed a GPU without this library


class Graphed:
    """The model as a CUDA graph, for batches like `batch`."""

    def __init__(self, model: Pass, batch: np.ndarray) -> None:
        self.input = torch.from_numpy(batch).cuda()
        gpu_forward(model, self.input)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = gpu_forward(model, self.input)

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        self.input.copy_(batch, non_blocking=True)
        self.graph.replay()
        return self.output


class _Batches(Dataset):
    def __init__(self, batches: np.ndarray) -> None:
        self.batches = batches

    def __getitem__(self, index: int) -> np.ndarray:
        return self.batches[index]


def loaded(run: Pass, batches: np.ndarray, workers: int) -> Iterator[np.ndarray]:
    """A DataLoader with `pin_memory`, on ready batches so that it has nothing to collate."""
    order = itertools.cycle(range(len(batches)))
    loader = DataLoader(
        _Batches(batches), None, sampler=order, num_workers=workers, pin_memory=True
    )
    for batch in loader:
        yield run(batch).cpu().numpy()


class _Stage:
    def __init__(self, model: torch.nn.Module, batch: np.ndarray) -> None:
        self.model = Graphed(model, batch)
        self.input = self.model.input.cpu().pin_memory()
        self.output = self.model.output.cpu().pin_memory()
        self.input_array, self.output_array = self.input.numpy(), self.output.numpy()
        self.uploaded, self.computed, self.done = (torch.cuda.Event() for _ in range(3))


class Pipeline:
    """One thread, three graphs, pinned buffers, and streams for the copies. Its waits spin."""

    def __init__(self, model: torch.nn.Module, batch: np.ndarray) -> None:
        self._stages = [_Stage(model, batch) for _ in range(3)]
        self._upload, self._download = torch.cuda.Stream(), torch.cuda.Stream()

    def __call__(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        torch.cuda.synchronize()
        compute, flying = torch.cuda.current_stream(), deque[_Stage]()
        for stage, batch in zip(itertools.cycle(self._stages), batches):
            if len(flying) == len(self._stages):
                flying.popleft().done.synchronize()
                yield stage.output_array.copy()
            np.copyto(stage.input_array, batch)
            torch.cuda.set_stream(self._upload)
            stage.model.input.copy_(stage.input, non_blocking=True)
            stage.uploaded.record(self._upload)
            torch.cuda.set_stream(compute)
            stage.uploaded.wait(compute)
            stage.model.graph.replay()
            stage.computed.record(compute)
            torch.cuda.set_stream(self._download)
            stage.computed.wait(self._download)
            stage.output.copy_(stage.model.output, non_blocking=True)
            stage.done.record(self._download)
            torch.cuda.set_stream(compute)
            flying.append(stage)
        for stage in flying:
            stage.done.synchronize()
            yield stage.output_array.copy()


# ---- The contests


class Job:
    def __init__(self, model: torch.nn.Module, example: np.ndarray) -> None:
        self.model = copy.deepcopy(model).cuda()
        scale = 255 if example.dtype == np.uint8 else 1
        noise = np.random.default_rng(0).random((CALLERS, BATCH, *example.shape), np.float32)
        self.batches = (scale * noise).astype(example.dtype)
        self.expected = np.array(list(map(self.call, self.batches)))
        self.graphed = Graphed(self.model, self.batches[0])
        self.pipeline = Pipeline(self.model, self.batches[0])

    def eager(self, batch: torch.Tensor) -> torch.Tensor:
        return gpu_forward(self.model, batch.cuda(non_blocking=True))

    def call(self, batch: np.ndarray) -> np.ndarray:
        return self.eager(torch.from_numpy(batch)).cpu().numpy()

    def on_a_new_thread(self, batch: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(1) as thread:
            return on_thread(thread, self.call, batch)

    def check(self, answer: np.ndarray, expected: np.ndarray) -> None:
        if not ON_STANDIN:
            np.testing.assert_allclose(answer, expected, atol=1e-2 * abs(self.expected).max())

    def callers(
        self, call: Callable[[np.ndarray], np.ndarray], seconds: float, count: int = CALLERS
    ) -> float:
        """So many threads, each with one batch at a time."""

        def caller(batch: np.ndarray, expected: np.ndarray) -> tuple[int, float]:
            answer, rows = call(batch), BATCH
            while (elapsed := time.perf_counter() - start) < seconds:
                answer, rows = call(batch), rows + BATCH
            self.check(answer, expected)
            return rows, elapsed

        start = time.perf_counter()
        with ThreadPoolExecutor(CALLERS) as pool:
            rows, elapsed = zip(*pool.map(caller, self.batches[:count], self.expected), strict=True)
        return sum(rows) / max(elapsed)

    def sweep(self, results: Results, seconds: float, steps: int = 0) -> float:
        """One loop over the batches in turn, with `steps` of Python for each row.

        The clock starts after some batches, so that nobody's start or head start counts.
        """
        with contextlib.closing(results()) as answers:
            start = 0.0
            for count, answer in enumerate(answers, -2 * CALLERS):
                spin(steps * BATCH)
                if count == 0:
                    start = time.perf_counter()
                elif count > 0 and (elapsed := time.perf_counter() - start) >= seconds:
                    self.check(answer, self.expected[count % CALLERS])
                    break
        torch.cuda.synchronize()
        return count * BATCH / elapsed

    def streamed(self, engine: prefetch.Engine, capacity: int = 8) -> Results:
        return lambda: engine.stream(itertools.cycle(self.batches), batched=True, capacity=capacity)

    def by_hand(self) -> Iterator[np.ndarray]:
        return self.pipeline(itertools.cycle(self.batches))

    def one_by_one(self, call: Callable[[np.ndarray], np.ndarray], seconds: float) -> float:
        rows, expected = self.batches[0], self.expected[0]
        call(rows[0])
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not calls:
            answer, calls = call(rows[calls % BATCH]), calls + 1
        self.check(answer, expected[(calls - 1) % BATCH])
        return calls / elapsed

    def limit(self, graphed: bool, seconds: float) -> float:
        step = self.graphed.graph.replay if graphed else partial(self.eager, self.graphed.input)
        torch.cuda.synchronize()
        rows, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            for _ in range(1 if ON_STANDIN else 20):
                step()
                rows += BATCH
            torch.cuda.synchronize()
        return rows / (time.perf_counter() - start)


def on_thread(thread: ThreadPoolExecutor, call: Callable[[Any], Any], batch: Any) -> Any:
    return thread.submit(call, batch).result()


def spin(steps: int) -> None:
    total = 0
    for step in range(steps):
        total += step


def throughput(name: str, job: Job, engines: dict[str, prefetch.Engine]) -> Iterator[Contest]:
    with ThreadPoolExecutor(1) as thread:
        contestants: dict[str, Any] = {
            "limit": {"eager": partial(job.limit, False), "graphed": partial(job.limit, True)},
            "thread per call": partial(job.callers, job.on_a_new_thread),
            "by hand": partial(job.callers, partial(on_thread, thread, job.call)),
            "DataLoader": {
                f"graphed, {n} workers": partial(
                    job.sweep, partial(loaded, job.graphed, job.batches, n)
                )
                for n in ([0] if ON_STANDIN else [0, 2, 4])
            },
            "pipeline by hand": partial(job.sweep, job.by_hand),
        }
        for way, engine in engines.items():
            contestants[way] = partial(job.callers, partial(engine.infer, batched=True))
            contestants[f"{way}, a stream"] = partial(job.sweep, job.streamed(engine))
        yield Contest(name, "rows/s", contestants, "prefetch, graphed", ["limit"], 0.95)
        for count in 2, CALLERS:
            callers, work = partial(job.callers, count=count), f"{name}, {count} callers"
            graphed, eager = (
                partial(callers, partial(engines[f"prefetch, {way}"].infer, batched=True))
                for way in ("graphed", "eager")
            )
            pipeline = contestants["pipeline by hand"]
            yield pair(f"{work}, graphed", "rows/s", graphed, "pipeline by hand", pipeline, 0.97)
            by_hand = partial(callers, partial(on_thread, thread, job.call))
            yield pair(f"{work}, eager", "rows/s", eager, "thread by hand", by_hand, 1.0)


def one_caller(name: str, job: Job, engines: dict[str, prefetch.Engine]) -> Contest:
    graphed = Graphed(job.model, job.batches[0][:1])
    calls: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "direct, eager": lambda row: job.call(row[None])[0],
        "direct, graphed": lambda row: graphed(torch.from_numpy(row[None])).cpu().numpy()[0],
    }
    calls |= {way: engine.infer for way, engine in engines.items()}
    contestants: dict[str, Any] = {way: partial(job.one_by_one, calls[way]) for way in calls}
    work = f"{name}, one caller of single rows"
    return Contest(work, "calls/s", contestants, "prefetch, graphed", ["direct, graphed"], 0.8)


def beside_a_learner(name: str, job: Job, engines: dict[str, prefetch.Engine]) -> Contest:
    """Another thread keeps the default stream full. Only a copy's graphs and isolation avoid it."""

    def learn(stop: threading.Event) -> int:
        matrix, steps = torch.ones((8, 8) if ON_STANDIN else (4096, 4096), device="cuda"), 0
        while not stop.is_set():
            for _ in range(4):
                matrix @ matrix
            torch.cuda.current_stream().synchronize()
            steps += 1
        return steps

    def measure(call: Callable[[np.ndarray], np.ndarray], seconds: float) -> harness.Outcome:
        with ThreadPoolExecutor(1) as thread:
            start, learner = time.perf_counter(), thread.submit(learn, stop := threading.Event())
            try:
                calls = job.one_by_one(call, seconds)
            finally:
                stop.set()
        return calls, {"learner's steps/s": learner.result() / (time.perf_counter() - start)}

    calls = {"direct, eager": lambda row: job.call(row[None])[0]}
    calls |= {way: engine.infer for way, engine in engines.items()}
    contestants: dict[str, Any] = {way: partial(measure, call) for way, call in calls.items()}
    work = f"{name}, one caller beside a learner"
    return Contest(work, "calls/s", contestants, "prefetch, eager", ["direct, eager"])


def recurrent() -> Iterator[Contest]:
    """One vector of environments steps a recurrent policy. By hand, its state stays in a graph."""
    model, example, initial = models.recurrent()
    batch, states = np.array(models.inputs_like(example, BATCH)), np.array([initial] * BATCH)
    model, inputs, state = model.cuda(), torch.from_numpy(batch).cuda(), torch.tensor(states).cuda()

    def step(x: torch.Tensor) -> torch.Tensor:
        output, new = model(x, state)
        state.copy_(new)
        return output

    def steps(call: Callable[[np.ndarray], Any], seconds: float) -> float:
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not count:
            answer, count = call(batch), count + 1
        # Under a constant input, this policy's state soon comes to rest.
        if count > 100 and not ON_STANDIN:
            np.testing.assert_allclose(answer, at_rest, atol=1e-2)
        return count / elapsed

    with torch.no_grad():
        at_rest = [step(inputs) for _ in range(200)][-1].cpu().numpy()
    graphed = Graphed(step, batch)
    calls = {"direct, graphed": lambda x: graphed(torch.from_numpy(x)).cpu().numpy()}
    with contextlib.ExitStack() as stack:
        for way, options in WAYS.items():
            engine = stack.enter_context(prefetch.Engine(model, max_batch=BATCH, **options))
            calls[way] = engine.session(states, batched=True).step
            # The first steps capture. An error on the engine's thread would not end the benchmark.
            with warnings.catch_warnings(record=True, action="always") as caught:
                for scale in range(3):
                    calls[way](scale * batch)
            refusals = [x.message for x in caught if "prefetch: CUDA graph" in str(x.message)]
            assert ON_STANDIN or not refusals, refusals
        contestants: dict[str, Any] = {way: partial(steps, call) for way, call in calls.items()}
        work = f"a recurrent policy, a session of {BATCH} rows"
        yield Contest(work, "steps/s", contestants, "prefetch, graphed", ["direct, graphed"])


def busy_consumer(name: str, job: Job, engines: dict[str, prefetch.Engine], micros: int) -> Contest:
    start = time.perf_counter()
    spin(1_000_000)
    steps = int(micros / (time.perf_counter() - start))

    def in_hand() -> Iterator[np.ndarray]:
        yield from itertools.cycle(job.expected)

    ways = {"ideal": in_hand, "pipeline by hand": job.by_hand}
    ways |= {way: job.streamed(engine) for way, engine in engines.items()}
    contestants: dict[str, Any] = {way: partial(job.sweep, ways[way], steps=steps) for way in ways}
    work = f"{name}, a busy consumer at {micros} µs a row"
    return Contest(work, "rows/s", contestants, "prefetch, graphed", ["ideal"], 0.95)


@contextlib.contextmanager
def started(name: str, model: torch.nn.Module, job: Job) -> Iterator[dict[str, prefetch.Engine]]:
    """An engine of each kind. Prints what each took to start."""
    batch = torch.from_numpy(job.batches[0])
    with torch.cuda.stream(torch.cuda.Stream()):  # which has no cached memory to hide a pass in
        job.eager(batch[:1])
        one_pass, _ = memory_of(lambda: job.eager(batch).cpu())
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    print(f"{name} has {weights >> 20} MiB of weights. One pass reserves {one_pass >> 20} MiB.\n")
    with contextlib.ExitStack() as stack:
        engines = {}
        for way, options in WAYS.items():
            options = options | {"forward": gpu_forward, "example": job.batches[0][0]}
            start = time.perf_counter()
            size, engine = memory_of(partial(prefetch.Engine, model, max_batch=BATCH, **options))
            engines[way] = stack.enter_context(engine)
            took = time.perf_counter() - start
            memory = "" if "isolate" in options else f", reserves {size >> 20} MiB"
            print(f"- {way}: starts in {took:.1f} s{memory}")
            engine.infer(job.batches[1], batched=True)
        print()
        yield engines


def memory_of(work: Callable[[], Any]) -> tuple[int, Any]:
    """The most device memory that it reserves, and its result."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_reserved(), work()
    return torch.cuda.max_memory_reserved() - before, result


def contests() -> Iterator[Contest]:
    for name, network in NETWORKS.items():
        model, example = network()
        job = Job(model, example)
        with started(name, model, job) as engines:
            yield from throughput(name, job, engines)
            if name == "board":
                yield one_caller(name, job, engines)
                yield from (busy_consumer(name, job, engines, micros) for micros in (25, 250))
                yield beside_a_learner(name, job, engines)
    yield from recurrent()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device, or tests/cuda-standin/run")
    print(
        "NOT A GPU" if ON_STANDIN else torch.cuda.get_device_name(), f"torch {torch.__version__}\n"
    )
    # Without kernels, a graph can't match the eager model. With them, it must.
    warnings.filterwarnings("ignore" if ON_STANDIN else "error", "prefetch: (CUDA graph|the model)")
    warnings.filterwarnings("ignore", "prefetch: the inference thread lost")
    rounds, seconds = (1, 0.01) if ON_STANDIN else (5, 0.3)
    # CUDA does not survive a fork, so the turns share this process.
    harness.main(__doc__, contests, rounds, seconds, harness.in_this_process)
