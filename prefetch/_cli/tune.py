"""`prefetch tune`: finds the engine options that suit a model, within a time budget."""

import asyncio
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

import prefetch
from prefetch._cli import workload
from prefetch._cli.factories import UsageError, one_line
from prefetch._data import leaves
from prefetch._data import tree as trees

_BATCH_SIZES = (64, 16, 256, 4)  # the default first
_WORTH_IT = 1.05  # a change from the best so far has to gain this much, to beat the noise


class Trial(msgspec.Struct):
    options: dict[str, Any]
    results_per_second: float = 0.0
    p50: float = 0.0  # a call's latency under that load, in seconds
    p99: float = 0.0
    agrees: bool = True
    problem: str | None = None


class Report(msgspec.Struct):
    trials: list[Trial] = []
    best: Trial | None = None
    skipped: list[dict[str, Any]] = []  # for lack of time

    @property
    def line(self) -> str:
        options = self.best.options if self.best else {}
        return f"prefetch.Engine(model, example=example, {spell(options)})"


def spell(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


class Tuner:
    """Changes one option at a time, and keeps a change that is faster and gives the same answer."""

    def __init__(
        self, model: Any, example: Any, budget: float, work: float, extras: list[str]
    ) -> None:
        """`work` is the seconds of Python that the consumer spends on each result."""
        self._model, self._example = model, example
        self._budget = budget
        self._steps = workload.steps_for(work) if work else 0
        cores = os.cpu_count() or 1
        threads = sorted({1, max(1, cores // 4), cores} - {max(1, cores // 2)})
        self.changes: list[dict[str, Any]] = [
            *({"max_batch": size} for size in _BATCH_SIZES),
            {"isolate": True},
            *({"threads": count} for count in threads),
            *({extra: True} for extra in extras),
        ]
        self._reference: list[Any] | None = None

    def run(self, on_trial: Callable[[int, dict[str, Any]], object]) -> Report:
        report, deadline = Report(), time.monotonic() + self._budget
        for done, change in enumerate(self.changes):
            options = (report.best.options if report.best else {}) | change
            left = deadline - time.monotonic()
            if left <= 0 and done:
                report.skipped.append(change)
                continue
            on_trial(done, options)
            # Half of each share is left for starting the engine.
            trial = self._try(options, min(3.0, max(0.05, left / (len(self.changes) - done) / 2)))
            report.trials.append(trial)
            to_beat = report.best.results_per_second * _WORTH_IT if report.best else 0.0
            if trial.agrees and trial.results_per_second > to_beat:
                report.best = trial
        if report.best is None:
            raise UsageError(f"the model fails on its example: {report.trials[0].problem}")
        return report

    def _try(self, options: dict[str, Any], seconds: float) -> Trial:
        trial = Trial(options)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*waiting for the GIL")
                with prefetch.Engine(self._model, example=self._example, **options) as engine:
                    if self._reference is None:
                        self._reference = self._repeatable_leaves(engine)
                    answers = asyncio.run(self._load(engine, trial, seconds))
            trial.agrees = all(all(map(_same, self._reference, _leaves(x))) for x in answers)
        except (prefetch.Error, TypeError, ValueError) as error:
            trial.results_per_second, trial.problem = 0.0, one_line(error)
        return trial

    def _repeatable_leaves(self, engine: prefetch.Engine) -> list[Any]:
        """The example's answer, with `None` for the leaves that the model draws at random."""
        first, *others = (list(_leaves(engine.infer(self._example))) for _ in range(8))
        return [
            leaf if all(_same(leaf, other[index]) for other in others) else None
            for index, leaf in enumerate(first)
        ]

    async def _load(self, engine: prefetch.Engine, trial: Trial, seconds: float) -> list[Any]:
        """Two batches' worth of callers in a closed loop. Returns each one's last answer."""
        latencies: list[float] = []
        start = time.perf_counter()

        async def caller() -> Any:
            while True:
                asked = time.perf_counter()
                answer = await engine.ainfer(self._example)
                latencies.append(time.perf_counter() - asked)
                workload.work(self._steps)
                if time.perf_counter() - start > seconds:
                    return answer

        answers = await asyncio.gather(*(caller() for _ in range(2 * trial.options["max_batch"])))
        trial.results_per_second = len(latencies) / (time.perf_counter() - start)
        percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
        trial.p50, trial.p99 = percentiles[49], percentiles[98]
        return answers


def _leaves(result: Any) -> Iterator[Any]:
    for leaf in trees.flatten(result, sample=True)[1]:
        dtype, array = leaves.inspect(leaf, "float64")
        yield array.astype(dtype)


def _same(expected: Any, got: Any) -> bool:
    if expected is None:
        return True
    return expected.shape == got.shape and np.allclose(got, expected, 1e-2, 1e-3, equal_nan=True)
