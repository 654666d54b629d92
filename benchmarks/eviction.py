"""Replays the positions that examples/mcts.py asks for against eviction policies."""

import heapq
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import from_examples
import models

import prefetch

mcts = from_examples.load("mcts")
SEARCHES = {"64 games": (64, 100, 8), "one game": (1, 800, 16)}  # games, simulations, moves
SHARES = 0.02, 0.1, 0.3  # of the distinct positions that fit in the cache


def record(size: tuple[int, int, int]) -> list[bytes]:
    model, example = models.board()
    trace = []
    with prefetch.Engine(model, example=example, cache="1GiB") as engine:

        def network(x: Any) -> Any:
            trace.append(x.tobytes())
            return engine.infer(x)

        mcts.play_all(mcts.Evaluator(network), *size, threads=True)
    return trace


def lru(trace: list[bytes], room: int) -> int:
    kept: OrderedDict[bytes, None] = OrderedDict()
    hits = 0
    for key in trace:
        hits += key in kept
        kept[key] = None
        kept.move_to_end(key)
        if len(kept) > room:
            kept.popitem(last=False)
    return hits


def segmented_lru(trace: list[bytes], room: int, protected_share: float) -> int:
    """Scan-resistant: keys that were used twice are safe from those that were used once."""
    probation: OrderedDict[bytes, None] = OrderedDict()
    protected: OrderedDict[bytes, None] = OrderedDict()
    hits = 0
    for key in trace:
        if key in probation or key in protected:
            hits += 1
            probation.pop(key, None)
            protected[key] = None
            protected.move_to_end(key)
            if len(protected) > room * protected_share:
                probation[protected.popitem(last=False)[0]] = None
        else:
            probation[key] = None
            if len(probation) + len(protected) > room:
                probation.popitem(last=False)
    return hits


def clairvoyant(trace: list[bytes], room: int) -> int:
    """Evicts the key whose next use is furthest away, which no policy can beat."""
    next_use, later = [0] * len(trace), {}
    for now in reversed(range(len(trace))):
        next_use[now], later[trace[now]] = later.get(trace[now], len(trace)), now
    kept: set[bytes] = set()
    furthest: list[tuple[int, bytes]] = []  # outdated entries lie in the past, so never on top
    hits = 0
    for key, when in zip(trace, next_use, strict=True):
        hits += key in kept
        kept.add(key)
        heapq.heappush(furthest, (-when, key))
        if len(kept) > room:
            kept.remove(heapq.heappop(furthest)[1])
    return hits


POLICIES: dict[str, Callable[[list[bytes], int], int]] = {
    "LRU": lru,
    "segmented LRU, 20% protected": lambda trace, room: segmented_lru(trace, room, 0.2),
    "segmented LRU, 80% protected": lambda trace, room: segmented_lru(trace, room, 0.8),
    "clairvoyant": clairvoyant,
}


def main() -> None:
    print(f"| trace | positions that fit | {' | '.join(POLICIES)} |")
    print("| --- | --: |" + " --: |" * len(POLICIES))
    for name, size in SEARCHES.items():
        trace = record(size)
        for share in SHARES:
            room = int(share * len(set(trace)))
            rates = [f"{policy(trace, room) / len(trace):.1%}" for policy in POLICIES.values()]
            print(f"| {name}, {len(trace):,} calls | {share:.0%} | {' | '.join(rates)} |")


if __name__ == "__main__":
    main()
