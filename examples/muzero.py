"""MuZero-style search: `initial` and `recurrent` are two methods of one engine.

The puzzle is to bring a number to zero. A model learns its rules from random play, and the search
then plans in that model alone. Each wave of leaves is one `infer_many`.
"""

import argparse
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import prefetch

NUMBERS, MOVES, WIDTH = 23, 3, 64
DISCOUNT, UNROLL, WAVE, MOST_MOVES = 0.7, 5, 8, 20
RULES = torch.stack([torch.arange(NUMBERS) * a + b for a, b in [(1, 1), (2, 0), (3, 5)]]) % NUMBERS


class Prediction(NamedTuple):
    hidden: Any
    reward: Any
    value: Any


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.represent, self.embed = nn.Embedding(NUMBERS, WIDTH), nn.Embedding(MOVES, WIDTH)
        self.dynamics = nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, WIDTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2)

    def initial(self, number: torch.Tensor) -> Prediction:
        return self._predict(self.represent(number))

    def recurrent(self, hidden: torch.Tensor, move: torch.Tensor) -> Prediction:
        return self._predict(self.dynamics(hidden + self.embed(move)))

    def _predict(self, hidden: torch.Tensor) -> Prediction:
        hidden = self.norm(hidden)
        return Prediction(hidden, *self.head(hidden).unbind(1))


def train(network: Network, steps: int) -> None:
    """To predict the rewards, and what random play earns from there on."""
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(steps):
        moves, numbers = torch.randint(MOVES, (2 * UNROLL, 128)), [torch.randint(NUMBERS, (128,))]
        for move in moves:
            numbers.append(RULES[move, numbers[-1]])
        rewards = (torch.stack(numbers) == 0).float()
        found, loss = network.initial(numbers[0]), torch.zeros(())
        for step in range(1, UNROLL + 1):
            found = network.recurrent(found.hidden, moves[step - 1])
            value = DISCOUNT ** torch.arange(UNROLL) @ rewards[step + 1 : step + 1 + UNROLL]
            loss += ((found.reward - rewards[step]) ** 2 + (found.value - value) ** 2 / 4).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@dataclasses.dataclass(eq=False)
class Node:
    found: Prediction | None = None
    children: list["Node"] = dataclasses.field(default_factory=list)
    visits: int = 0
    best: float = 0.0  # the return of the best line from the move that leads here


def search(initial: prefetch.Handle, recurrent: prefetch.Handle, number: int, waves: int) -> int:
    root = Node(initial.infer(np.int64(number)))
    for _ in range(waves):
        lines = list({line[-1]: line for line in (descend(root) for _ in range(WAVE))}.values())
        # A move belongs to its row, so it is a NumPy scalar. Python's own int would be a constant.
        leaves = [
            prefetch.args(parent.found.hidden, np.int64(parent.children.index(leaf)))
            for *_, parent, leaf in lines
        ]
        for line, found in zip(lines, recurrent.infer_many(leaves), strict=True):
            line[-1].found = found
            for node in reversed(line):
                known = [child.best for child in node.children if child.found]
                node.best = node.found.reward + DISCOUNT * max([node.found.value, *known])
    return max(range(MOVES), key=lambda move: root.children[move].best)


def descend(node: Node) -> list[Node]:
    """To a leaf. Visits count at once, which spreads a wave over the tree."""
    line = [node]
    while node.found:
        node.children = node.children or [Node() for _ in range(MOVES)]
        reach = math.sqrt(node.visits + 1)
        node = max(node.children, key=lambda child: child.best + reach / (child.visits + 0.1))
        node.visits += 1
        line.append(node)
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--training-steps", type=int, default=600)
    parser.add_argument("--waves", type=int, default=12)
    given = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    network = Network()
    with prefetch.Engine(network, methods=["initial", "recurrent"], cache="64MiB") as engine:
        initial, recurrent = engine.method("initial"), engine.method("recurrent")
        for name, steps in ("untrained", 0), ("trained", given.training_steps):
            train(network, steps)
            engine.update(network)
            moves = 0
            for number in range(1, NUMBERS):
                for _ in range(MOST_MOVES):
                    number = int(RULES[search(initial, recurrent, number, given.waves), number])
                    moves += 1
                    if number == 0:
                        break
            print(f"{name}: {moves / (NUMBERS - 1):.1f} moves to reach zero")
        stats = engine.stats()
    print(f"{stats.requests:,} positions, {stats.hits:,} from the cache, {stats.batches:,} batches")


if __name__ == "__main__":
    main()
