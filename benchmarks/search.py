"""The search of examples/mcts.py on an engine, against the model called directly behind an LRU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import from_examples
import harness
import models
from harness import Contest, Outcome

import prefetch

mcts = from_examples.load("mcts")
MODEL, EXAMPLE = models.board()
MANY, SINGLE = (64, 50, 3), (1, 800, 2)  # games, simulations a move, moves


def direct(size: tuple[int, int, int]) -> tuple[list[list[int]], float]:
    return mcts.play_all(mcts.Evaluator(mcts.called_directly(MODEL)), *size, threads=False)


def on_engine(size: Any, moves: list[list[int]], hints: bool, isolate: bool, _: float) -> Outcome:
    options: dict[str, Any] = {"device": "cpu", "threads": 1, "cache": "256MiB"}
    with prefetch.Engine(MODEL, example=EXAMPLE, isolate=isolate, **options) as engine:
        evaluator = mcts.HintingEvaluator(engine) if hints else mcts.Evaluator(engine.infer)
        played, rate = mcts.play_all(evaluator, *size, threads=True)
        stats = engine.stats()
    if sum(a != b for a, b in zip(played, moves, strict=True)) > len(moves) // 20:
        raise AssertionError("more moves differ than ties within rounding explain")
    details = {"mean batch": stats.rows / stats.batches, "rows": stats.rows}
    return rate, details | {"passes waited for": mcts.passes_waited_for(stats)}


def called_directly(_: float) -> Outcome:
    network = mcts.called_directly(MODEL)
    passes = []
    MODEL.register_forward_hook(lambda *_: passes.append(1))
    rate = mcts.play_all(mcts.Evaluator(network), *SINGLE, threads=False)[1]
    return rate, {"passes waited for": len(passes)}


def per_pass(measure: Callable[[float], Outcome], seconds: float) -> Outcome:
    rate, details = measure(seconds)
    return SINGLE[1] * SINGLE[2] / details["passes waited for"], details | {"simulations/s": rate}


def contests() -> Iterator[Contest]:
    many = partial(on_engine, MANY, direct(MANY)[0], False)
    contestants: dict[str, Any] = {
        "prefetch": partial(many, False),
        "prefetch, isolated": partial(many, True),
        "direct": lambda _: direct(MANY)[1],
    }
    yield Contest("search, 64 games", "simulations/s", contestants, "prefetch", ["direct"], 2.5)

    single = partial(on_engine, SINGLE, direct(SINGLE)[0])
    contestants = {
        "hints": partial(per_pass, partial(single, True, False)),
        "hints, isolated": partial(per_pass, partial(single, True, True)),
        "no hints": partial(per_pass, partial(single, False, False)),
        "direct": partial(per_pass, called_directly),
    }
    unit = "simulations per pass waited for"
    yield Contest("a single search", unit, contestants, "hints", ["no hints"], 5)


if __name__ == "__main__":
    harness.main(__doc__, contests, rounds=3)
