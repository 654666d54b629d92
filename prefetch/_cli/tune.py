"""`prefetch tune`: finds the engine options that suit a model, within a time budget."""

import asyncio
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

import prefetch
from prefetch._cli import loads, workload
from prefetch._cli.factories import UsageError, one_line
from prefetch._data import leaves
from prefetch._data import tree as trees

_BATCH_SIZES = (64, 16, 256, 4)  # the default first
_WORKERS = (2, 4, 8, 16)
_WORTH_IT = 1.05  # a change from the best so far has to gain this much, to beat the noise


class Trial(msgspec.Struct):
    options: dict[str, Any]
    results_per_second: float = 0.0
    p50: float = 0.0  # a call's latency under that load, in seconds
    p99: float = 0.0
    agrees: bool = True
    problem: str | None = None


class Job(msgspec.Struct, frozen=True):
    """What is measured, whatever the options."""

    model: Any
    example: Any
    needs: dict[str, Any] = {}  # the engine's options that no trial changes
    method: str | None = None
    sweep: loads.Sweep | None = None  # or else many callers
    work: float = 0.0  # seconds of Python for each result

    def engine_options(self, tried: dict[str, Any]) -> dict[str, Any]:
        methods = {"methods": [self.method]} if self.method else {}
        return self.needs | methods | {name: x for name, x in tried.items() if name != "workers"}

    def lines(self, tried: dict[str, Any]) -> dict[str, str]:
        """To paste. The example warms up only the model's own call."""
        example = "" if self.method else "example=example, "
        lines = {"line": f"prefetch.Engine(model, {example}{spell(self.engine_options(tried))})"}
        handle = f"engine.method({self.method!r})" if self.method else "engine"
        if self.method:
            lines["warmup"] = f"engine.warmup(example, method={self.method!r})"
        if self.sweep:
            workers = tried.get("workers", 1)
            lines["stream"] = f"{handle}.stream(source, prepare=prepare, workers={workers})"
        return lines


class Report(msgspec.Struct):
    trials: list[Trial] = []
    best: Trial | None = None
    skipped: list[dict[str, Any]] = []  # for lack of time
    lines: dict[str, str] = {}


def spell(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


class Tuner:
    """Changes one option at a time, and keeps a change that is faster and gives the same answer."""

    def __init__(self, job: Job, budget: float, extras: list[dict[str, Any]]) -> None:
        self._job, self._budget = job, budget
        self._steps = workload.steps_for(job.work) if job.work else 0
        cores = os.cpu_count() or 1
        threads = sorted({1, max(1, cores // 4), cores} - {max(1, cores // 2)})
        workers = [count for count in _WORKERS if job.sweep and count <= 2 * cores]
        self.changes: list[dict[str, Any]] = [
            {"max_batch": _BATCH_SIZES[0]},
            *({"workers": count} for count in workers),  # early, or `prepare` hides all else
            *({"max_batch": size} for size in _BATCH_SIZES[1:]),
            {"isolate": True},
            *({"threads": count} for count in threads),
            *extras,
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
            where = "its example or the sweep" if self._job.sweep else "its example"
            raise UsageError(f"the model fails on {where}: {report.trials[0].problem}")
        report.lines = self._job.lines(report.best.options)
        return report

    def _try(self, options: dict[str, Any], seconds: float) -> Trial:
        job = self._job
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*waiting for the GIL")
                with prefetch.Engine(job.model, **job.engine_options(options)) as engine:
                    engine.warmup(job.example, method=job.method)
                    handle = engine.method(job.method) if job.method else engine
                    if self._reference is None:
                        self._reference = self._repeatable_leaves(handle)
                    rate, p50, p99, answers = self._measure(handle, options, seconds)
            agrees = all(all(map(_same, self._reference, _leaves(x))) for x in answers)
        except (prefetch.Error, TypeError, ValueError) as error:
            return Trial(options, problem=one_line(error))
        return Trial(options, rate, p50, p99, agrees)

    def _measure(
        self, handle: prefetch.Handle, options: dict[str, Any], seconds: float
    ) -> loads.Measured:
        job, batch = self._job, options["max_batch"]
        if job.sweep is None:
            return asyncio.run(loads.callers(handle, job.example, 2 * batch, self._steps, seconds))
        rate = job.sweep.rate(handle, options.get("workers", 1), batch, self._steps, seconds)
        latency = handle.stats().latency["total"]
        answers = handle.infer_many([job.example] * batch)
        return loads.Measured(rate, latency.p50, latency.p99, answers)

    def _repeatable_leaves(self, handle: prefetch.Handle) -> list[Any]:
        """The example's answer, with `None` for the leaves that the model draws at random."""
        first, *others = (list(_leaves(handle.infer(self._job.example))) for _ in range(8))
        return [
            leaf if all(_same(leaf, other[index]) for other in others) else None
            for index, leaf in enumerate(first)
        ]


def _leaves(result: Any) -> Iterator[Any]:
    for leaf in trees.flatten(result, sample=True)[1]:
        dtype, array = leaves.inspect(leaf, "float64")
        yield array.astype(dtype)


def _same(expected: Any, got: Any) -> bool:
    if expected is None:
        return True
    return expected.shape == got.shape and np.allclose(got, expected, 1e-2, 1e-3, equal_nan=True)
