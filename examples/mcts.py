"""Connect Four with OpenSpiel's own `MCTSBot`, evaluated on an engine. Needs the `rl` extra.

Many games at once fill each other's batches. A single search has nobody to share with, so it
hints the positions that it may want next. Both play the moves of the model called directly.
"""

import argparse
import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyspiel
import torch
from open_spiel.python.algorithms import mcts

import prefetch
from prefetch._cli.workload import board  # the demo's network, untrained: put your own here

GAME = pyspiel.load_game("connect_four")
Network = Callable[[np.ndarray], np.ndarray]  # planes to seven logits and a value


def planes(state: Any) -> np.ndarray:
    return np.array(state.observation_tensor(0), np.float32).reshape(3, 6, 7)


class Evaluator(mcts.Evaluator):
    def __init__(self, network: Network) -> None:
        self.network = network

    def evaluate(self, state: Any) -> list[float]:
        value = math.tanh(self.network(planes(state))[7])
        return [value, -value]

    def prior(self, state: Any) -> list[tuple[int, float]]:
        logits = self.network(planes(state)).tolist()
        odds = {move: math.exp(logits[move]) for move in state.legal_actions()}
        total = sum(odds.values())
        return [(move, odd / total) for move, odd in odds.items()]


class HintingEvaluator(Evaluator):
    def __init__(self, engine: prefetch.Engine) -> None:
        super().__init__(engine.infer)
        self.engine = engine

    def evaluate(self, state: Any) -> list[float]:
        children = [state.child(move) for move in state.legal_actions()]
        if open_ones := [planes(child) for child in children if not child.is_terminal()]:
            self.engine.prefetch(np.stack(open_ones), batched=True)
        return super().evaluate(state)


def called_directly(model: torch.nn.Module) -> Network:
    @functools.lru_cache(500_000)
    def network(position: bytes) -> np.ndarray:
        with torch.no_grad():
            batch = torch.frombuffer(bytearray(position), dtype=torch.float32).view(1, 3, 6, 7)
            return model(batch)[0].numpy()

    return lambda x: network(x.tobytes())


def play(evaluator: Evaluator, seed: int, simulations: int, moves: int) -> tuple[list[int], int]:
    """The moves after a random opening, and how many simulations they took."""
    random, state, done = np.random.RandomState(seed), GAME.new_initial_state(), 0
    for _ in range(4):
        state.apply_action(random.choice(state.legal_actions()))
    choose = mcts.SearchNode.puct_value
    bot = mcts.MCTSBot(
        GAME, 2, simulations, evaluator, random_state=random, child_selection_fn=choose
    )
    while state.move_number() < 4 + moves and not state.is_terminal():
        root = bot.mcts_search(state)
        done += root.explore_count
        state.apply_action(root.best_child().action)
    return state.history()[4:], done


def play_all(
    evaluator: Evaluator, games: int, simulations: int, moves: int, threads: bool
) -> tuple[list[list[int]], float]:
    """Each game's moves, and the simulations a second."""
    one = functools.partial(play, evaluator, simulations=simulations, moves=moves)
    start = time.perf_counter()
    with ThreadPoolExecutor(games) as pool:
        played, done = zip(*(pool.map if threads else map)(one, range(games)), strict=True)
    return list(played), sum(done) / (time.perf_counter() - start)


def passes_waited_for(stats: prefetch.Stats) -> int:
    """A lone caller waits for one pass for each miss; many callers share passes."""
    return min(stats.requests - stats.hits, stats.batches)


def describe(stats: prefetch.Stats) -> str:
    return (
        f"batch size {stats.rows / stats.batches:.1f}, hit rate {stats.hits / stats.requests:.0%}, "
        f"{passes_waited_for(stats):,} passes waited for"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=64)
    parser.add_argument("--simulations", type=int, default=100, help="for each move")
    parser.add_argument("--moves", type=int, default=4, help="in each game")
    parser.add_argument("--isolate", action="store_true")
    given = parser.parse_args()
    model, example = board()

    def compare(games: int, simulations: int, ways: dict[str, Any]) -> None:
        size = games, simulations, given.moves
        expected, rate = play_all(Evaluator(called_directly(model)), *size, threads=False)
        print(f"{games} at once, {simulations} simulations a move")
        print(f"  direct: {rate:6,.0f} simulations/s")
        for name, evaluator_on in ways.items():
            with prefetch.Engine(
                model, example=example, cache="256MiB", isolate=given.isolate
            ) as e:
                played, rate = play_all(evaluator_on(e), *size, threads=True)
            same = sum(a == b for a, b in zip(played, expected, strict=True))
            print(f"  {name:>6}: {rate:6,.0f} simulations/s, {describe(e.stats())}")
            print(f"          the same moves in {same} of {games} games")

    plain = {"engine": lambda engine: Evaluator(engine.infer)}
    compare(given.games, given.simulations, plain)
    compare(1, 8 * given.simulations, plain | {"hints": HintingEvaluator})


if __name__ == "__main__":
    main()
