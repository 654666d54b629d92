"""The commands, from parsed arguments to an exit code."""

import contextlib
import sys
from argparse import Namespace
from typing import Any

import msgspec
import torch
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from prefetch._cli import demo, engine_flags, factories, loads, tune, views


def run_demo(arguments: Namespace) -> int:
    console = Console(highlight=False, markup=False)
    if console.is_terminal and not arguments.json:
        console.print("A convolutional model feeds a pure-Python consumer, in four ways.")
        # No refresh thread: it would take the GIL from what is being measured.
        with Live(console=console, auto_refresh=False, transient=True) as live:

            def draw(runs: list[demo.Run]) -> None:
                live.update(views.demo_table(console, runs, live=True), refresh=True)

            runs = demo.run(arguments.seconds, draw)
    else:
        runs = demo.run(arguments.seconds, lambda _: None)
    same = all(run.same_results for run in runs)
    if arguments.json:
        _print_json({"same_results": same, "variants": runs})
    else:
        console.print(views.demo_table(console, runs, live=False))
        console.print(views.demo_verdict(runs), soft_wrap=True)
    return 0 if same else 1


def run_tune(arguments: Namespace) -> int:
    extras: list[dict[str, Any]] = [
        *({"autocast": name} for name in ("bfloat16", "float16") if arguments.try_autocast),
        *({name: True} for name in ("compile", "cuda_graphs") if getattr(arguments, name)),
    ]
    try:
        if arguments.cuda_graphs and not torch.cuda.is_available():
            raise factories.UsageError("--cuda-graphs needs a CUDA device, and torch sees none")
        with contextlib.redirect_stdout(sys.stderr):  # the user's prints must not spoil the JSON
            report = _with_progress(tune.Tuner(_job_of(arguments), arguments.budget, extras))
    except factories.UsageError as error:
        print(f"prefetch tune: {error}", file=sys.stderr)
        return 2
    if arguments.json:
        fields = msgspec.structs.asdict(report)
        lines = fields.pop("lines")
        _print_json(fields | lines)
    else:
        console = Console(highlight=False, markup=False)
        console.print(views.tune_table(console, report))
        console.print(views.tune_notes(report), soft_wrap=True)
    return 0


def _job_of(arguments: Namespace) -> tune.Job:
    needs = engine_flags.read(arguments, engine_flags.OF_THE_MODEL)
    model, example = factories.load(arguments.factory)
    sweep = loads.Sweep(*factories.load_sweep(arguments.sweep)) if arguments.sweep else None
    return tune.Job(model, example, needs, arguments.method, sweep, arguments.work / 1000)


def _with_progress(tuner: tune.Tuner) -> tune.Report:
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
            progress.update(task, completed=done, description=tune.spell(options), refresh=True)

        return tuner.run(show)


def _print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value).decode()))
