"""A slow chunking policy swings up a pendulum in real time, blocking and prefetched.

The world does not wait: on a tick with no action, the last torque stays on. Half of each tick goes
to other pure-Python work, as on a real robot. Needs the `rl` extra.

For a policy in another program:

    cd examples
    prefetch serve pendulum:served --listen /tmp/pendulum &
    python control.py --connect /tmp/pendulum
"""

import argparse
import dataclasses
import ssl
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from pendulum import HORIZON, TICK, trained_policy

import prefetch

SHOVE_EVERY = 500  # ticks


@dataclasses.dataclass
class Run:
    """What happened, by tick."""

    asked: list[int] = dataclasses.field(default_factory=list)  # a chunk
    in_hand: dict[int, int] = dataclasses.field(default_factory=dict)  # missed ticks are absent
    ticks: int = 0
    waits: int = 0  # steps after the first that had no action in hand
    total_reward: float = 0.0

    @property
    def missed(self) -> list[int]:
        return [tick for tick in range(self.ticks) if tick not in self.in_hand]


class Blocking:
    """The usual loop: play `steps` actions of a chunk, then ask for the next and wait."""

    def __init__(self, engine: prefetch.Handle, prepare: Any, steps: int = HORIZON) -> None:
        self.engine, self.prepare, self.steps = engine, prepare, steps
        self.actions: list[np.ndarray] = []
        self.remaining = self.waits = 0

    def step(self, obs: np.ndarray) -> np.ndarray:
        if not self.actions:
            self.waits += 1
            self.actions = list(self.engine.infer(self.prepare(obs))[: self.steps])
        self.remaining = len(self.actions) - 1
        return self.actions.pop(0)


def control(make_queue: Callable[..., Any], ticks: int) -> Run:
    world: Any = gymnasium.make("Pendulum-v1").unwrapped
    world.dt = TICK
    obs, _ = world.reset(seed=1)
    run = Run()

    def note_request(obs: np.ndarray, *_: object) -> np.ndarray:
        run.asked.append(run.ticks)
        return obs

    def advance(torque: np.ndarray) -> np.ndarray:
        run.ticks += 1
        if run.ticks % SHOVE_EVERY == 0:
            world.state[1] += 2
        obs, reward, *_ = world.step(torque)
        run.total_reward += float(reward)
        return np.asarray(obs)

    actions = make_queue(prepare=note_request)
    action = last = actions.step(obs)
    start = time.perf_counter()  # the episode begins with its first action
    while run.ticks < ticks:
        if time.perf_counter() - start > (run.ticks + 1) * TICK:
            advance(last)
            continue
        run.in_hand[run.ticks] = actions.remaining + 1
        obs, last = advance(action), action
        busy_until = min(time.perf_counter() + TICK / 2, start + run.ticks * TICK)
        while time.perf_counter() < busy_until:
            pass
        time.sleep(max(0, start + run.ticks * TICK - time.perf_counter()))
        action = actions.step(obs)
    run.waits = actions.waits - 1
    return run


def draw(runs: dict[str, Run], path: Path, ticks: int = 200) -> None:
    figure = Figure((9, 4.4), layout="constrained")
    for axes, (name, run) in zip(figure.subplots(2, sharex=True), runs.items(), strict=True):
        held = np.array([run.in_hand.get(tick, 0) for tick in range(run.ticks)])
        arrivals = np.flatnonzero(np.diff(held) > 0) + 1
        spans = [
            (a * TICK, (b - a - 0.5) * TICK) for a, b in zip(run.asked[1:], arrivals, strict=False)
        ]
        axes.stairs(held, np.arange(run.ticks + 1) * TICK, fill=True, label="actions in hand")
        axes.broken_barh(spans, (33, 3), color="tab:orange", linewidth=0, label="inference")
        missed = [(tick * TICK, TICK) for tick in run.missed]
        axes.broken_barh(missed, (0, 31), color="tab:red", linewidth=0, label="missed ticks")
        axes.set(xlim=(0, min(ticks, run.ticks) * TICK), ylim=(0, 38), ylabel="actions")
        axes.set_title(name, loc="left")
    axes.set_xlabel("seconds")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    figure.savefig(path, dpi=100)


def own(latency: float) -> prefetch.Engine:
    torch.set_num_threads(1)
    policy = trained_policy(latency)
    return prefetch.Engine(policy, example=np.zeros(3), device="cpu", threads=1, isolate=True)


def served(address: str, certificate: str | None) -> prefetch.Client:
    tls = ssl.create_default_context(cafile=certificate) if certificate else None
    return prefetch.connect(address, ssl=tls, wait=60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ticks", type=int, default=750)
    parser.add_argument("--latency", type=float, default=0.1, help="seconds for each chunk")
    parser.add_argument("--png", type=Path, default=Path("control.png"))
    parser.add_argument("--connect", metavar="ADDRESS", help="play against a served engine")
    parser.add_argument("--cert", help="its certificate, if it is on another machine")
    given = parser.parse_args()
    with served(given.connect, given.cert) if given.connect else own(given.latency) as e:
        runs = {"blocking": control(partial(Blocking, e), given.ticks)}
        runs["prefetched"] = control(e.chunks, given.ticks)
    for name, run in runs.items():
        print(
            f"{name:>10}: {run.waits} steps waited, {len(run.missed)} of {run.ticks} ticks missed, "
            f"return {run.total_reward:.0f}"
        )
    draw(runs, given.png)
    print(f"drew {given.png}")


if __name__ == "__main__":
    main()
