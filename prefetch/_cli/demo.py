"""`prefetch demo`: one model and one pure-Python consumer, put together in several ways."""

import contextlib
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

import prefetch
from prefetch._cli import workload
from prefetch._data.layout import Array
from prefetch._system.process import has_unix_sockets

BATCH = 8
CAPACITY = 4 * BATCH  # a stream's default
_CONSUMER_WEIGHT = 1.5  # the consumer's time for a row, divided by the model's
_TURN = 0.4  # seconds of the consumer's work in one variant's turn

Way = Callable[[list[Array]], Iterator[Array]]  # from samples to their results


class Run(msgspec.Struct):
    """One variant's figures, so far."""

    name: str
    results: int = 0
    seconds: float = 0.0
    results_per_second: float = 0.0
    seconds_waiting: float = 0.0
    share_of_ideal: float = 0.0
    ready: int | None = None  # results in the stream's cache, where there is one
    same_results: bool = True


def run(arguments: Namespace) -> int:
    """Returns the exit code, which is 1 if a variant gave other results than the model."""
    console = Console(highlight=False, markup=False)
    if console.is_terminal and not arguments.json:
        console.print("A convolutional model feeds a pure-Python consumer, in several ways.")
        # No refresh thread: it would take the GIL from what is being measured.
        with Live(console=console, auto_refresh=False, transient=True) as live:

            def draw(runs: list[Run]) -> None:
                live.update(_table(console, runs, live=True), refresh=True)

            runs = _measure(arguments.seconds, draw)
    else:
        runs = _measure(arguments.seconds, lambda _: None)
    same = all(each.same_results for each in runs)
    if arguments.json:
        print_json({"same_results": same, "variants": runs})
    else:
        console.print(_table(console, runs, live=False))
        console.print(_verdict(runs), soft_wrap=True)
    return 0 if same else 1


def _measure(seconds: float, on_progress: Callable[[list[Run]], object]) -> list[Run]:
    """Compares each variant with the ideal, which is the consumer with every result in hand.

    A shared machine's speed drifts, so the variants and the ideal take short turns.
    """
    torch.set_num_threads(1)
    model, example = workload.tower()
    batch = np.random.default_rng(0).random((BATCH, *example.shape), np.float32)
    steps = workload.steps_beside(model, batch, _CONSUMER_WEIGHT)

    def forward(samples: list[Array]) -> Array:
        with torch.no_grad():
            output: Array = model(torch.from_numpy(np.stack(samples))).numpy()
        return output

    def on_a_new_thread(samples: list[Array]) -> Array:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(forward, samples).result()

    def by_hand(call: Callable[[list[Array]], Array]) -> Way:
        return lambda x: (y for at in range(0, len(x), BATCH) for y in call(x[at : at + BATCH]))

    options: dict[str, Any] = {
        "example": example,
        "device": "cpu",
        "threads": 1,
        "max_batch": BATCH,
    }
    engines = {"engine": options}
    if has_unix_sockets():
        engines["isolated engine"] = options | {"isolate": True}
    runs = [Run(name) for name in ("inline", "thread per call", *engines)]
    on_progress(runs[:1])
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", ".*waiting for the GIL")  # the table shows it
        ways = [by_hand(forward), by_hand(on_a_new_thread)]
        for arguments in engines.values():
            ways += [stack.enter_context(prefetch.Engine(model, **arguments)).stream]
        expected, ideal = list(forward(list(batch))), Run("ideal")
        _take_a_turn(ideal, iter(expected), expected, steps)
        batches = max(2, round(min(seconds, _TURN) / ideal.seconds))
        while ideal.seconds < seconds or not runs[0].results:
            _take_a_turn(ideal, iter(expected * batches), expected * batches, steps)
            for each, way in zip(runs, ways, strict=True):
                _take_a_turn(each, way(list(batch) * batches), expected * batches, steps)
                for other in runs:
                    share = other.results_per_second / ideal.results_per_second
                    other.share_of_ideal = min(1.0, share)
                on_progress([x for x in runs if x.results])  # drawing is not timed
    return runs


def _take_a_turn(run: Run, results: Iterator[Array], expected: list[Array], steps: int) -> None:
    """A turn starts with nothing computed ahead, so it is timed from its first result on."""
    got, start = [next(results)], time.perf_counter()
    for index in range(1, len(expected)):
        workload.work(steps)
        if index == len(expected) // 2 and isinstance(results, prefetch.Stream):
            run.ready = results.ready
        asked = time.perf_counter()
        got.append(next(results))
        run.seconds_waiting += time.perf_counter() - asked
    workload.work(steps)
    run.seconds += time.perf_counter() - start
    run.results += len(got)
    run.results_per_second = run.results / run.seconds
    run.same_results &= bool(np.allclose(got, expected, atol=1e-4))


def _table(console: Console, runs: list[Run], live: bool) -> Table:
    table = new_table(console, "variant", "results/s", "waited", "share of ideal")
    if live:
        table.add_column("cache")
    for run in runs:
        cells: list[str | ProgressBar] = ["starting", "", ""]
        if run.results:
            rate, waited = f"{run.results_per_second:,.0f}", f"{run.seconds_waiting:.2f} s"
            cells = [rate, waited, f"{run.share_of_ideal:.2f}"]
        if live and run.ready is not None:
            cells.append(ProgressBar(CAPACITY, run.ready, width=20))
        table.add_row(run.name, *cells)
    return table


def _verdict(runs: list[Run]) -> str:
    if wrong := [run.name for run in runs if not run.same_results]:
        return f"The results differ from the model's own: {', '.join(wrong)}."
    lacking = "" if has_unix_sockets() else ", but needs Unix sockets, which this system lacks"
    return (
        "All gave the same results. The ideal is a consumer that never waits.\n"
        "The engine computes ahead while the consumer works, but the two share the GIL. "
        f"isolate=True gives the model a process of its own{lacking}.\n"
        "In-process is right for callers that mostly wait, or run NumPy, torch or I/O, and for "
        "models with long operators, as here."
    )


# ---- Output that `tune` prints in the same way


def new_table(console: Console, first: str, *figures: str) -> Table:
    """Returns a table with these headings. It has no rules unless it goes to a terminal."""
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False)
    table.add_column(first)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value).decode()))
