"""`prefetch tune`: finds the engine options that suit a model, within a time budget.

Each trial starts an engine and measures it under one of two loads: many callers, or one stream that
sweeps a source.
"""

import asyncio
import contextlib
import os
import statistics
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

import prefetch
from prefetch._cli import flags, workload
from prefetch._cli.demo import new_table, print_json
from prefetch._cli.flags import UsageError, one_line
from prefetch._data import leaves
from prefetch._data import tree as trees

_BATCH_SIZES = (64, 16, 256, 4)  # the default first
_WORKERS = (2, 4, 8, 16)
_WORTH_IT = 1.05  # a change from the best so far has to gain this much, to beat the noise
_LONG_SWEEP = 2**20  # elements; the source has a length, as a user's does, and outlasts any trial


# ---- The two loads


class Measured(NamedTuple):
    results_per_second: float
    p50: float
    p99: float
    answers: list[Any]  # the results for the job's example


async def _call_in_loops(
    handle: prefetch.Handle, example: Any, count: int, work: int, seconds: float
) -> Measured:
    """Runs `count` callers. Each does `work` steps of Python on a result, and then asks again."""
    latencies: list[float] = []
    start = time.perf_counter()

    async def caller() -> Any:
        while True:
            asked = time.perf_counter()
            answer = await handle.ainfer(example)
            latencies.append(time.perf_counter() - asked)
            workload.work(work)
            if time.perf_counter() - start > seconds:
                return answer

    answers = await asyncio.gather(*(caller() for _ in range(count)))
    rate = len(latencies) / (time.perf_counter() - start)
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return Measured(rate, percentiles[49], percentiles[98], answers)


class Sweep(NamedTuple):
    """The load of one stream, which goes through the user's elements again and again."""

    elements: list[Any]
    prepare: Any

    def rate(
        self, handle: prefetch.Handle, workers: int, batch: int, work: int, seconds: float
    ) -> float:
        """Returns results a second, over whole batches. The wait for the first is not timed."""
        source = self.elements * (_LONG_SWEEP // len(self.elements))
        rate = start = 0.0
        with handle.stream(source, prepare=self.prepare, workers=workers) as stream:
            for item in stream.items():
                if isinstance(item.error, prefetch.Error):
                    raise item.error
                if item.error:
                    raise UsageError(f"prepare failed on {item.input!r}: {one_line(item.error)}")
                if not item.index:
                    start = time.perf_counter()
                elif item.index % batch == 0:
                    rate = item.index / (took := time.perf_counter() - start)
                    if took > seconds and item.index > 4 * batch:  # more than was computed ahead
                        break
                workload.work(work)
        return rate


# ---- The search


class Trial(msgspec.Struct):
    """The outcome of one set of options. `--json` prints these fields."""

    options: dict[str, Any]
    results_per_second: float = 0.0
    p50: float = 0.0  # a call's latency under that load, in seconds
    p99: float = 0.0
    agrees: bool = True  # whether its answers are those of the first trial
    problem: str | None = None  # the error, if it failed


class Job(msgspec.Struct, frozen=True):
    """What is measured, whatever the options."""

    model: Any
    example: Any
    needs: dict[str, Any] = {}  # the engine's options that no trial changes
    method: str | None = None
    sweep: Sweep | None = None  # or else many callers
    work: float = 0.0  # seconds of Python for each result

    def engine_options(self, tried: dict[str, Any]) -> dict[str, Any]:
        """A trial's `workers` is left out, since that is an option of the stream."""
        methods = {"methods": [self.method]} if self.method else {}
        return self.needs | methods | {name: x for name, x in tried.items() if name != "workers"}

    def lines(self, tried: dict[str, Any]) -> dict[str, str]:
        """Returns code for the user to paste. `example=` would not warm a method up."""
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
    ) -> Measured:
        job, batch = self._job, options["max_batch"]
        if job.sweep is None:
            return asyncio.run(_call_in_loops(handle, job.example, 2 * batch, self._steps, seconds))
        rate = job.sweep.rate(handle, options.get("workers", 1), batch, self._steps, seconds)
        latency = handle.stats().latency["total"]
        answers = handle.infer_many([job.example] * batch)
        return Measured(rate, latency.p50, latency.p99, answers)

    def _repeatable_leaves(self, handle: prefetch.Handle) -> list[Any]:
        """Returns the example's answer, with `None` for each leaf that is drawn at random."""
        first, *others = (list(_leaves(handle.infer(self._job.example))) for _ in range(8))
        return [
            leaf if all(_same(leaf, other[index]) for other in others) else None
            for index, leaf in enumerate(first)
        ]


def _leaves(result: Any) -> Iterator[Any]:
    for leaf in trees.flatten(result, sample=True)[1]:
        if isinstance(leaf, str):
            yield np.array(leaf)
        else:
            dtype, array = leaves.inspect(leaf, "float64")
            yield array.astype(dtype)


def _same(expected: Any, got: Any) -> bool:
    if expected is None:
        return True
    if expected.dtype.kind == "U":
        return np.array_equal(got, expected)
    return expected.shape == got.shape and np.allclose(got, expected, 1e-2, 1e-3, equal_nan=True)


# ---- The command


def run(arguments: Namespace) -> int:
    """Returns the exit code, which is 2 if the arguments, the factory or the model are at fault."""
    extras: list[dict[str, Any]] = []
    if arguments.try_autocast:
        extras += [{"autocast": "bfloat16"}, {"autocast": "float16"}]
    extras += [{name: True} for name in ("compile", "cuda_graphs") if getattr(arguments, name)]
    try:
        if arguments.cuda_graphs and not torch.cuda.is_available():
            raise UsageError("--cuda-graphs needs a CUDA device, and torch sees none")
        with contextlib.redirect_stdout(sys.stderr):  # the user's prints must not spoil the JSON
            report = _with_progress(Tuner(_job_of(arguments), arguments.budget, extras))
    except UsageError as error:
        print(f"prefetch tune: {error}", file=sys.stderr)
        return 2
    if arguments.json:
        fields = msgspec.structs.asdict(report)
        lines = fields.pop("lines")
        print_json(fields | lines)
    else:
        console = Console(highlight=False, markup=False)
        console.print(_table(console, report))
        console.print(_notes(report), soft_wrap=True)
    return 0


def _job_of(arguments: Namespace) -> Job:
    needs = flags.read_options(arguments, flags.MODEL_OPTIONS)
    model, example = flags.load_model(arguments.factory)
    sweep = Sweep(*flags.load_sweep(arguments.sweep)) if arguments.sweep else None
    return Job(model, example, needs, arguments.method, sweep, arguments.work / 1000)


def _with_progress(tuner: Tuner) -> Report:
    console = Console(stderr=True)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        TextColumn("{task.description}"),
        console=console,
        transient=True,
        refresh_per_second=1,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(tuner.changes))

        def show(done: int, options: dict[str, Any]) -> None:
            progress.update(task, completed=done, description=spell(options), refresh=True)

        return tuner.run(show)


def _table(console: Console, report: Report) -> Table:
    table = new_table(console, "options", "results/s", "p50 ms", "p99 ms", "answers")
    for trial in report.trials:
        figures = ["-", "-", "-", "failed"]
        if not trial.problem:
            latencies = (f"{1000 * seconds:.2f}" for seconds in (trial.p50, trial.p99))
            verdict = "agree" if trial.agrees else "DIFFER"
            figures = [f"{trial.results_per_second:,.0f}", *latencies, verdict]
        style = "bold green" if trial is report.best else None
        table.add_row(spell(trial.options), *figures, style=style)
    return table


def _notes(report: Report) -> str:
    notes = [f"{spell(t.options)} failed: {t.problem}" for t in report.trials if t.problem]
    if report.skipped:
        skipped = "; ".join(map(spell, report.skipped))
        notes.append(f"Not tried, for lack of time: {skipped}. Raise --budget.")
    return "\n".join([*notes, "", *report.lines.values()])
