"""What the commands print: live on a terminal, plain text otherwise."""

from rich import box
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table

from prefetch._cli import demo, tune


def _table(console: Console, first: str, *figures: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False)
    table.add_column(first)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def demo_table(console: Console, runs: list[demo.Run], live: bool) -> Table:
    table = _table(console, "variant", "results/s", "waited", "share of ideal")
    if live:
        table.add_column("cache")
    for run in runs:
        figures = f"{run.results_per_second:,.0f}", f"{run.seconds_waiting:.2f} s"
        cells = [*figures, f"{run.share_of_ideal:.2f}"] if run.results else ["starting", "", ""]
        fill = "" if run.ready is None else ProgressBar(demo.CAPACITY, run.ready, width=20)
        table.add_row(run.name, *cells, *([fill] if live else []))
    return table


def demo_verdict(runs: list[demo.Run]) -> str:
    if wrong := [run.name for run in runs if not run.same_results]:
        return f"The results differ from the model's own: {', '.join(wrong)}."
    return (
        "All four gave the same results. The ideal is a consumer that never waits.\n"
        "The engine computes ahead while the consumer works, but the two share the GIL. "
        "isolate=True gives the model a process of its own.\n"
        "In-process is right for callers that mostly wait, or run NumPy, torch or I/O, and for "
        "models with long operators, as here."
    )


def tune_table(console: Console, report: tune.Report) -> Table:
    table = _table(console, "options", "results/s", "p50 ms", "p99 ms", "answers")
    for trial in report.trials:
        figures = ["-", "-", "-", "failed"]
        if not trial.problem:
            latencies = (f"{1000 * seconds:.2f}" for seconds in (trial.p50, trial.p99))
            verdict = "agree" if trial.agrees else "DIFFER"
            figures = [f"{trial.results_per_second:,.0f}", *latencies, verdict]
        style = "bold green" if trial is report.best else None
        table.add_row(tune.spell(trial.options), *figures, style=style)
    return table


def tune_notes(report: tune.Report) -> str:
    notes = [f"{tune.spell(t.options)} failed: {t.problem}" for t in report.trials if t.problem]
    if report.skipped:
        skipped = "; ".join(map(tune.spell, report.skipped))
        notes.append(f"Not tried, for lack of time: {skipped}. Raise --budget.")
    return "\n".join([*notes, "", *report.lines.values()])
