"""The code of the programs in examples/, measured: search, control and text.

Each part imports its example, and the libraries that it needs, only when it runs.
"""

import argparse
import heapq
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import harness
import models
import numpy as np
import torch
from harness import Contest, Outcome, load_example

import prefetch

# ---- Search

MANY, SINGLE = (64, 50, 3), (1, 800, 2)  # games, simulations a move, moves


def search_contests() -> Iterator[Contest]:
    mcts, (model, example) = load_example("mcts"), models.board()

    def direct(size: tuple[int, int, int]) -> tuple[list[list[int]], float]:
        return mcts.play_all(mcts.Evaluator(mcts.called_directly(model)), *size, threads=False)

    def on_engine(size: Any, moves: list[Any], hints: bool, isolate: bool, _: float) -> Outcome:
        options: dict[str, Any] = {"device": "cpu", "threads": 1, "cache": "256MiB"}
        with prefetch.Engine(model, example=example, isolate=isolate, **options) as engine:
            evaluator = mcts.HintingEvaluator(engine) if hints else mcts.Evaluator(engine.infer)
            played, rate = mcts.play_all(evaluator, *size, threads=True)
            stats = engine.stats()
        if sum(a != b for a, b in zip(played, moves, strict=True)) > len(moves) // 20:
            raise AssertionError("more moves differ than ties within rounding explain")
        details = {"mean batch": stats.rows / stats.batches, "rows": stats.rows}
        return rate, details | {"passes waited for": mcts.passes_waited_for(stats)}

    def called_directly(_: float) -> Outcome:
        network = mcts.called_directly(model)
        passes = []
        model.register_forward_hook(lambda *_: passes.append(1))
        rate = mcts.play_all(mcts.Evaluator(network), *SINGLE, threads=False)[1]
        return rate, {"passes waited for": len(passes)}

    def per_pass(measure: Callable[[float], Outcome], seconds: float) -> Outcome:
        rate, details = measure(seconds)
        simulations = SINGLE[1] * SINGLE[2]
        return simulations / details["passes waited for"], details | {"simulations/s": rate}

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


def search() -> None:
    """The search of examples/mcts.py on an engine, against direct calls behind an LRU cache."""
    harness.main(search.__doc__, search_contests, rounds=3)


# ---- Eviction

SEARCHES = {"64 games": (64, 100, 8), "one game": (1, 800, 16)}  # games, simulations, moves
SHARES = 0.02, 0.1, 0.3  # of the distinct positions that fit in the cache


def record(size: tuple[int, int, int]) -> list[bytes]:
    mcts, (model, example) = load_example("mcts"), models.board()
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


def eviction() -> None:
    """Replays the positions that examples/mcts.py asks for against eviction policies."""
    argparse.ArgumentParser(description=eviction.__doc__).parse_args()
    torch.set_num_threads(1)
    print(f"| trace | positions that fit | {' | '.join(POLICIES)} |")
    print("| --- | --: |" + " --: |" * len(POLICIES))
    for name, size in SEARCHES.items():
        trace = record(size)
        for share in SHARES:
            room = int(share * len(set(trace)))
            rates = [f"{policy(trace, room) / len(trace):.1%}" for policy in POLICIES.values()]
            print(f"| {name}, {len(trace):,} calls | {share:.0%} | {' | '.join(rates)} |")


# ---- Control


def control() -> None:
    """The loop of examples/control.py at 50 Hz, with 100 ms of inference and 30 actions a chunk."""
    parser = argparse.ArgumentParser(description=control.__doc__)
    parser.add_argument("--ticks", type=int, default=3000)
    ticks = parser.parse_args().ticks
    example = load_example("control")
    torch.set_num_threads(1)
    start = partial(prefetch.Engine, example.trained_policy(0.1), example=np.zeros(3), threads=1)
    print("| loop | steps that waited | missed ticks | return |\n| --- | --: | --: | --: |")
    with start(device="cpu", isolate=True) as isolated, start(device="cpu") as in_process:
        loops = {
            "`isolate=True`": isolated.chunks,
            "in-process": in_process.chunks,
            "`isolate=True`, `refill_at=10`": partial(isolated.chunks, refill_at=10),
        }
        for steps in 30, 15, 6:
            name = f"blocking, a new chunk every {steps} steps"
            loops[name] = partial(example.Blocking, in_process, steps=steps)
        for name, make_queue in loops.items():
            run = example.control(make_queue, ticks)
            figures = f"{run.waits:,} | {len(run.missed):,} | {run.total_reward:,.0f}"
            print(f"| {name} | {figures} |", flush=True)


# ---- Text

WORDS = "the a robot game tree move finds plays opens every best next small red door today".split()  # noqa: SIM905


class Texts:
    """Sentences of 4 to 14 words, tokenized ahead for both sides."""

    def __init__(self) -> None:
        import transformers

        self.example = load_example("embed_text")
        transformers.logging.disable_progress_bar()
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.example.MODEL)
        self.model = transformers.AutoModel.from_pretrained(self.example.MODEL)
        random = np.random.default_rng(0)
        texts = [" ".join(random.choice(WORDS, length)) for length in random.integers(4, 15, 128)]
        self.samples = [{k: np.array(v) for k, v in tokenizer(text).items()} for text in texts]
        self.expected = list(map(self.direct, self.samples))

    def direct(self, sample: dict[str, np.ndarray]) -> np.ndarray:
        torch.get_num_threads()  # see `models.direct`
        with torch.no_grad():
            batch = {name: torch.from_numpy(ids)[None] for name, ids in sample.items()}
            return self.example.embed(self.model, batch)[0].numpy()

    def together(self, samples: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        """In one pass, padded to the longest."""
        torch.get_num_threads()
        longest = max(len(sample["input_ids"]) for sample in samples)
        batch = {name: np.zeros((len(samples), longest), np.int64) for name in samples[0]}
        for row, sample in enumerate(samples):
            for name, ids in sample.items():
                batch[name][row, : len(ids)] = ids
        with torch.no_grad():
            tensors = {name: torch.from_numpy(ids) for name, ids in batch.items()}
            return list(self.example.embed(self.model, tensors).numpy())

    def load(self, call: Callable[[Any], Any], threads: int, seconds: float) -> Outcome:
        start = time.perf_counter() + 0.5

        def caller(index: int) -> list[float]:
            latencies = []
            while (asked := time.perf_counter()) < start + seconds:
                index = (index + threads) % len(self.samples)
                answer = call(self.samples[index])
                if start < (now := time.perf_counter()) < start + seconds:
                    latencies.append(now - asked)
                if abs(answer - self.expected[index]).max() > 1e-4:
                    raise AssertionError("a wrong answer")
            return latencies

        with ThreadPoolExecutor(threads) as pool:
            latencies = np.concatenate(list(pool.map(caller, range(threads)))) * 1000
        percentiles = {f"p{p} ms": float(np.percentile(latencies, p)) for p in (50, 90, 99)}
        return len(latencies) / seconds, percentiles


def texts_directly(texts: Texts, callers: int, torch_threads: int, seconds: float) -> Outcome:
    torch.set_num_threads(torch_threads)
    return texts.load(texts.direct, callers, seconds)


def texts_on_batched(
    texts: Texts, callers: int, torch_threads: int, timeout: float, seconds: float
) -> Outcome:
    import batched

    torch.set_num_threads(torch_threads)
    call = batched.dynamically(batch_size=callers, timeout_ms=timeout)(texts.together)
    return texts.load(call, callers, seconds)


def texts_on_engine(texts: Texts, callers: int, torch_threads: int, seconds: float) -> Outcome:
    options: dict[str, Any] = {
        "forward": texts.example.embed,
        "pad": dict.fromkeys(texts.samples[0], 0),
    }
    options |= {"example": texts.samples[0], "device": "cpu", "threads": torch_threads}
    with prefetch.Engine(texts.model, **options) as engine:
        return texts.load(engine.infer, callers, seconds)


def text_contests() -> Iterator[Contest]:
    texts = Texts()
    for callers, target in (5, 1.2), (32, 3):
        ours, theirs = (
            {f"torch threads {count}": partial(way, texts, callers, count) for count in (1, 2)}
            for way in (texts_on_engine, texts_directly)
        )
        batching = {
            f"torch threads {count}, timeout {ms} ms": partial(
                texts_on_batched, texts, callers, count, ms
            )
            for count in (1, 2)
            for ms in (0.1, 1.0, 5.0)
        }
        contestants: dict[str, Any] = {"prefetch": ours, "batched": batching, "direct": theirs}
        work = f"MiniLM, {callers} threads"
        yield Contest(work, "calls/s", contestants, "prefetch", ["batched", "direct"], target)


def text() -> None:
    """MiniLM on short texts from many threads, against `batched` and against direct calls."""
    harness.main(text.__doc__, text_contests, seconds=3)


if __name__ == "__main__":
    parts = search, eviction, control, text
    harness.choose(__doc__, {part.__name__: part for part in parts})
