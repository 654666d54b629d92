"""What the benchmarks share: their command line, and how a contest is run and reported.

A contest's contestants take turns for several rounds, so that a machine whose speed drifts treats
them alike. Its table has each one's median and range, and the ratio of ours to the best rival.
"""

import argparse
import contextlib
import gc
import importlib
import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

Outcome = tuple[float, dict[str, float]]  # a figure where more is better, and further ones by name
Measure = Callable[[float], float | Outcome]  # given the seconds to run for
Entry = Measure | dict[str, Measure]
Runner = Callable[[Measure, float], Outcome]


class Contest(msgspec.Struct):
    """`ours` is compared with the best of `against`; other contestants are only reported.

    A contestant given as a dict has settings to choose from, and runs with its best.
    """

    work: str
    unit: str
    contestants: dict[str, Entry]
    ours: str
    against: list[str]
    target: float | None = None


def pair(
    work: str, unit: str, ours: Entry, rival: str, theirs: Entry, target: float | None
) -> Contest:
    """Returns a contest of prefetch and one rival."""
    return Contest(work, unit, {"prefetch": ours, rival: theirs}, "prefetch", [rival], target)


class Score(msgspec.Struct):
    median: float
    low: float
    high: float
    setting: str = ""
    details: dict[str, float] = {}


class Result(msgspec.Struct):
    work: str
    unit: str
    scores: dict[str, Score]
    ours: str
    rival: str | None
    ratio: float
    target: float | None


def in_this_process(measure: Measure, seconds: float) -> Outcome:
    figure = measure(seconds)
    return figure if isinstance(figure, tuple) else (figure, {})


def in_a_child(measure: Measure, seconds: float) -> Outcome:
    """Measures in a process of its own, so that no contestant's threads outlive its turn."""
    if not hasattr(os, "fork"):
        raise SystemExit("the benchmarks need fork")
    receiver, sender = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    gc.collect()  # or the full collection that importing torch made due lands in somebody's turn
    if not (pid := os.fork()):
        try:
            sender.send(in_this_process(measure, seconds))
        except BaseException:
            traceback.print_exc()
            sender.send(None)
        finally:
            os._exit(0)
    sender.close()
    outcome = receiver.recv()
    os.waitpid(pid, 0)
    if outcome is None:
        raise SystemExit("a contestant failed, or gave a wrong answer")
    return outcome


@contextlib.contextmanager
def forked(serve: Callable[[], None]) -> Iterator[None]:
    """Runs it in a child process, which is killed on the way out."""
    child = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    child.start()
    try:
        yield
    finally:
        child.kill()
        child.join()


def run_contest(contest: Contest, rounds: int, seconds: float, run: Runner) -> Result:
    chosen: dict[str, tuple[str, Measure]] = {}
    for name, entry in contest.contestants.items():
        if isinstance(entry, dict):
            chosen[name] = max(entry.items(), key=lambda item: run(item[1], seconds / 2)[0])
        else:
            chosen[name] = "", entry
    runs: dict[str, list[Outcome]] = {name: [] for name in chosen}
    for turn in range(rounds):
        for name in reversed(chosen) if turn % 2 else chosen:
            runs[name].append(run(chosen[name][1], seconds))
    scores = {}
    for name, outcomes in runs.items():
        figures = [figure for figure, _ in outcomes]
        details = {key: statistics.median(d[key] for _, d in outcomes) for key in outcomes[0][1]}
        middle = statistics.median(figures)
        scores[name] = Score(middle, min(figures), max(figures), chosen[name][0], details)
    rival = max(contest.against, key=lambda name: scores[name].median, default=None)
    ratio = scores[contest.ours].median / (scores[rival].median if rival else 1)
    return Result(contest.work, contest.unit, scores, contest.ours, rival, ratio, contest.target)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def verdict(result: Result) -> str:
    if result.target is None:
        return ""
    return f"{result.target:g}, {'met' if result.ratio >= result.target else 'missed'}"


def table(result: Result) -> str:
    lines = [f"| {result.work} | {result.unit} | range | |", "| --- | --: | --: | --- |"]
    for name, score in result.scores.items():
        notes = [score.setting, *(f"{key} {number(x)}" for key, x in score.details.items())]
        if name == result.ours and result.rival:
            notes.insert(0, f"**{result.ratio:.2f}** of {result.rival}")
        if name == result.ours and result.target is not None:
            notes.insert(bool(result.rival), f"target {verdict(result)}")
        spread = f"{number(score.low)} to {number(score.high)}"
        lines.append(
            f"| {name} | {number(score.median)} | {spread} | {'; '.join(filter(None, notes))} |"
        )
    return "\n".join(lines)


def load_example(name: str) -> Any:
    """Imports a module of examples/, for a benchmark that measures the example's own code."""
    sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
    return importlib.import_module(name)


def choose(about: str | None, parts: dict[str, Callable[[], None]]) -> None:
    """Runs the part of a script that its first argument names. That part reads the others."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("part", choices=parts)
    part = parser.parse_args(sys.argv[1:2]).part
    del sys.argv[1]
    parts[part]()


def arguments(about: str | None, rounds: int, seconds: float) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("only", nargs="*", help="run only the work whose name has one of these")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--seconds", type=float, default=seconds, help="for each turn")
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser.parse_args()


def main(
    about: str | None,
    contests: Callable[[], Iterable[Contest]],
    rounds: int = 5,
    seconds: float = 1.0,
    run: Runner = in_a_child,
) -> None:
    """Runs the contests that the command line selects. `rounds` and `seconds` are its defaults."""
    options = arguments(about, rounds, seconds)
    torch.set_num_threads(1)  # for every contestant that does not set its own number
    results = []
    for contest in contests():
        if not options.only or any(word in contest.work for word in options.only):
            results.append(run_contest(contest, options.rounds, options.seconds, run))
            print(table(results[-1]), end="\n\n", flush=True)
    if options.json:
        options.json.write_bytes(msgspec.json.encode(results))
