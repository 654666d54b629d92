"""Runs the benchmarks one after another, and writes their tables, their JSON and a chart.

`make bench` starts it, and `make gpu-report` starts it with `--gpu-report`.
"""

import argparse
import os
import platform
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

import harness
import msgspec
import torch
from harness import Result

HERE = Path(__file__).parent
CONTESTS = {
    "calls": "calls.py",
    "handles": "features.py handles",
    "serving": "serving.py",
    "robots": "robots.py",
    "overload": "overload.py",
    "overlap": "overlap.py",
    "ceilings": "ceilings.py",
    "main_job": "main_job.py",
    "sweeps": "sweeps.py",
    "search": "applications.py search",
    "compile": "features.py compile",
    "text": "applications.py text",
    "scaling": "features.py scaling",
    "switching": "features.py switching",
    "cluster": "cluster.py",
}
TABLES = {"eviction": "applications.py eviction", "control": "applications.py control"}  # no JSON
CHARTED = [f"{name}, a Python consumer" for name in ("tower", "board", "board-16", "tiny")]


def run(name: str, out: Path) -> None:
    script_name, *part = (CONTESTS | TABLES)[name].split()
    command = [sys.executable, str(HERE / script_name), *part]
    if name in CONTESTS:
        command += ["--json", str(out / f"{name}.json")]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script,
        (out / f"{name}.md").open("w") as tables,
    ):
        for line in script.stdout or ():
            print(line, end="", flush=True)
            tables.write(line)
    if script.returncode:
        sys.exit(f"{name} failed")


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
    from matplotlib.figure import Figure  # only here, since the GPU's machine may lack it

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


# ---- The GPU report

ROOT = HERE.parent
REPORT = ROOT / "build" / "gpu-report.md"
TESTS = shlex.split(
    "-m pytest tests/cuda --only cuda -n auto --maxprocesses 8 -p no:benchmark -q -rfEs"
)
LIMIT = 230  # seconds for each part, so that the whole ends within eight minutes


def run_part(arguments: list[str]) -> tuple[str, str]:
    """Runs Python with these arguments, and returns its verdict and its output."""
    start = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as part:
        try:
            output, _ = part.communicate(timeout=LIMIT)
        except BaseException as error:
            os.killpg(part.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return f"FAILED: stopped after {LIMIT} s", part.communicate()[0]
    verdict = f"FAILED with exit code {part.returncode}" if part.returncode else "passed"
    return f"{verdict}, in {time.monotonic() - start:.0f} s", output


def gpu_report() -> NoReturn:
    """Runs the CUDA tests and the GPU benchmark, writes one report, and exits."""
    if not torch.cuda.is_available():
        sys.exit(f"{sys.executable} has torch {torch.__version__}, which sees no CUDA device")
    machine = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )
    REPORT.parent.mkdir(exist_ok=True)
    sections, failed = [f"# GPU report\n\n{machine}\n"], False
    print(sections[0], flush=True)
    for name, arguments, fence in ("Tests", TESTS, "```"), ("Benchmark", ["benchmarks/gpu.py"], ""):
        verdict, output = run_part(arguments)
        failed |= verdict.startswith("FAILED")
        sections.append(f"## {name}: {verdict}\n\n{fence}\n{output.strip()}\n{fence}\n")
        print(sections[-1], flush=True)
        REPORT.write_text("\n".join(sections), encoding="utf-8")
    print(f"written to {REPORT.relative_to(ROOT)}")
    sys.exit(failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(CONTESTS | TABLES)}")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--gpu-report", action="store_true", help="run that, and no others")
    given = parser.parse_args()
    if given.gpu_report:
        gpu_report()
    if unknown := set(given.names) - {*CONTESTS, *TABLES}:
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.names or CONTESTS | TABLES:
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
