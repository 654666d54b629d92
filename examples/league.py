"""League self-play with a recurrent policy, at Nim in the dark.

Players take one or two stones in turn, and whoever takes the last wins. They see the pile only at
the start, so the policy has to count. A learner updates the engine, while actors in other processes
play it against `frozen()` versions of itself. Each side's memory stays with the engine.
"""

import argparse
import collections
import multiprocessing
import random
import sys
import time
from multiprocessing.queues import Queue
from typing import Any

import numpy as np
import torch
from torch import nn

import prefetch

GAMES, MOST_STONES, MEMORY = 128, 8, 64
SIGHT = MOST_STONES + 5  # the first pile, and each side's last take
FREEZE_EVERY, LEAGUE = 20, 8  # versions; opponents

Move = tuple[torch.Tensor, torch.Tensor]  # the stones taken, and the chance of taking that many


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory, self.head = nn.GRU(SIGHT, MEMORY), nn.Linear(MEMORY, 3)

    def act(self, sight: torch.Tensor, state: torch.Tensor) -> tuple[Move, torch.Tensor]:
        thought, state = self.memory(sight[None], state)
        chances = self.head(thought[0])[:, :2].softmax(1)
        choice = torch.multinomial(chances, 1)
        return (1 + choice[:, 0], chances.gather(1, choice)[:, 0]), state


def play(sides: list[prefetch.Session], me: int) -> tuple[np.ndarray, ...]:
    """`GAMES` games side by side. Returns my sights, moves and piles at each turn, and if I won."""
    first_pile = np.random.randint(3, MOST_STONES + 1, GAMES)
    pile, won, turns = first_pile.copy(), np.zeros(GAMES, bool), []
    takes = [np.zeros(GAMES, int), np.zeros(GAMES, int)]
    for turn in range(MOST_STONES):
        side = turn % 2
        shown = np.eye(MOST_STONES + 1)[first_pile] * (turn < 2)
        sight = np.hstack([shown, np.eye(3)[takes[side], 1:], np.eye(3)[takes[1 - side], 1:]])
        takes[side], chance = sides[side].step(sight)
        if side == me:
            turns.append((sight.astype(np.float32), takes[side], chance, pile))
            won |= (pile > 0) & (pile <= takes[side])
        pile = pile - takes[side]
    return *map(np.stack, zip(*turns, strict=True)), won


def run_actor(client: prefetch.Client, out: "Queue[Any]") -> None:
    league = collections.deque([client.frozen()], LEAGUE)  # one that drops out frees its weights
    blank = np.zeros((GAMES, 1, MEMORY), np.float32)
    while True:
        if client.version >= league[-1].version + FREEZE_EVERY:
            league.append(client.frozen())
        with (
            client.session(blank, batched=True, axis=1) as learner,
            random.choice(league).session(blank, batched=True, axis=1) as opponent,
        ):
            me = random.randrange(2)
            out.put(play([opponent, learner] if me else [learner, opponent], me))


def learn(policy: Policy, optimizer: torch.optim.Optimizer, games: tuple[np.ndarray, ...]) -> float:
    """Returns the share of won positions in which the policy prefers the winning move."""
    sight, take, chance, pile, won = map(torch.from_numpy, games)
    logits, value = policy.head(policy.memory(sight)[0]).split(2, 2)
    choice = torch.distributions.Categorical(logits=logits)
    gain = 2.0 * won - 1 - value[..., 0]
    # Games arrive a few updates late. Without PPO's clip, the learner may never settle.
    ratio = choice.log_prob(take - 1).exp() / chance
    credit = torch.minimum(ratio * gain.detach(), ratio.clamp(0.8, 1.2) * gain.detach())
    loss = gain**2 / 2 - credit - 0.3 * choice.entropy()
    optimizer.zero_grad()
    loss[pile > 0].mean().backward()
    optimizer.step()
    return (1 + logits.argmax(2) == pile % 3)[(pile > 1) & (pile % 3 > 0)].float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--goal", type=float, default=0.95, help="the share of right moves")
    parser.add_argument("--seconds", type=float, default=300, help="when to give up")
    given = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    start, policy = time.monotonic(), Policy()
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    recent = collections.deque([0.5] * 20, maxlen=20)
    context = multiprocessing.get_context("spawn")
    finished = context.Queue(1)

    with prefetch.Engine(policy.act, isolate=True, max_batch=2 * GAMES) as engine:
        job = engine.client(), finished
        actors = [context.Process(target=run_actor, args=job) for _ in range(given.actors)]
        for actor in actors:
            actor.start()
        try:
            while np.mean(recent) < given.goal and time.monotonic() - start < given.seconds:
                recent.append(learn(policy, optimizer, finished.get(timeout=120)))
                if engine.update(policy) % 50 == 0:
                    print(f"version {engine.version}: {np.mean(recent):.0%} right moves")
        finally:
            for actor in actors:
                actor.terminate()
        version, took = engine.version, time.monotonic() - start
    print(f"{np.mean(recent):.0%} right moves after {version} updates and {took:.0f} s")
    sys.exit(None if np.mean(recent) >= given.goal else "the goal was not reached")


if __name__ == "__main__":
    main()
