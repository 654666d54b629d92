"""Runs the benchmarks one after another, and writes their tables, their JSON and a chart."""

import argparse
import subprocess
import sys
from pathlib import Path

import harness
import msgspec
from harness import Result
from matplotlib.figure import Figure

HERE = Path(__file__).parent
CONTESTS = [
    "calls",
    "handles",
    "serving",
    "overload",
    "ceilings",
    "main_job",
    "sweeps",
    "search",
    "compiled",
    "text",
    "scaling",
    "cluster",
]
TABLES = ["eviction", "chunks", "switching"]
CHARTED = [f"{name}, a Python consumer" for name in ("tower", "board", "board-16", "tiny")]


def run(name: str, out: Path) -> None:
    command = [sys.executable, str(HERE / f"{name}.py")]
    command += ["--json", str(out / f"{name}.json")] if name in CONTESTS else []
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script,
        (out / f"{name}.md").open("w") as tables,
    ):
        for line in script.stdout or ():
            print(line, end="", flush=True)
            tables.write(line)
    if script.returncode:
        sys.exit(f"{name}.py failed")


def summary(results: list[Result]) -> str:
    lines = ["| work | figure | against | target |", "| --- | --: | --- | --- |"]
    for result in results:
        if result.target is not None:
            cells = (
                f"{result.ratio:.2f} | {result.rival or 'the ideal'} | {harness.verdict(result)}"
            )
            lines.append(f"| {result.work} | {cells} |")
    return "\n".join(lines) + "\n"


def chart(results: list[Result], path: Path) -> None:
    figure = Figure((11, 5.6), layout="constrained")
    for place, result in enumerate(results, 1):
        axes = figure.add_subplot(2, 2, place)
        names = sorted(result.scores, key=lambda name: result.scores[name].median)
        scores = [result.scores[name] for name in names]
        bars = axes.barh(
            names,
            [score.median for score in scores],
            xerr=[[s.median - s.low for s in scores], [s.high - s.median for s in scores]],
            color=["tab:blue" if name.startswith("prefetch") else "silver" for name in names],
            error_kw={"linewidth": 0.8},
        )
        axes.bar_label(bars, [harness.number(round(s.median, 2)) for s in scores], padding=3)
        axes.set_title(f"{result.work}: {result.unit}", loc="right", fontsize=10, weight="bold")
        axes.set(xlim=(0, 1.25 * max(score.high for score in scores)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(CONTESTS + TABLES)}")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    given = parser.parse_args()
    if unknown := set(given.names) - {*CONTESTS, *TABLES}:
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.names or CONTESTS + TABLES:
        run(name, given.out)

    files = filter(Path.exists, (given.out / f"{name}.json" for name in CONTESTS))
    results = [
        r for file in files for r in msgspec.json.decode(file.read_bytes(), type=list[Result])
    ]
    (given.out / "summary.md").write_text(summary(results))
    if charted := [result for work in CHARTED for result in results if result.work == work]:
        chart(charted, given.out / "chart.png")
    print(f"{summary(results)}\nwritten to {given.out}")


if __name__ == "__main__":
    main()
