"""PPO on CartPole: actors in processes of their own, and a learner that calls `update`.

The actors never stop for the learner, so one rollout can span several versions of the policy. Each
step therefore keeps the log-probability and the version that its action came from.
Needs the `rl` extra.
"""

import argparse
import collections
import multiprocessing
import sys
import time
from multiprocessing.queues import Queue
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from torch import nn

import prefetch

ENVIRONMENTS, STEPS = 16, 64  # for each actor, and in each rollout
DISCOUNT, SMOOTHING, CLIP = 0.99, 0.95, 0.2
OLDEST_USED = 4  # updates; older steps are left out of the loss


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (2, 1)
        )

    def act(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs = self.actor(obs).log_softmax(1)
        action = torch.multinomial(log_probs.exp(), 1)
        return action[:, 0], log_probs.gather(1, action)[:, 0]


class Rollout(NamedTuple):
    """Arrays of (steps, environments, ...)."""

    obs: np.ndarray
    action: np.ndarray
    log_prob: np.ndarray
    version: np.ndarray
    next_obs: np.ndarray
    fell: np.ndarray
    ended: np.ndarray


def run_actor(client: prefetch.Client, seed: int, out: "Queue[tuple[Rollout, list[int]]]") -> None:
    envs = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS)
    obs, _ = envs.reset(seed=seed)
    scores, ended = np.zeros(ENVIRONMENTS), np.zeros(ENVIRONMENTS, bool)
    while True:
        steps, returns = [], []
        for _ in range(STEPS):
            future = client.submit(obs, batched=True)
            action, log_prob = future.result()
            # The step after an episode's end only resets it; an ancient version leaves it out.
            version = np.where(ended, -sys.maxsize // 2, future.version or 0)
            next_obs, reward, fell, timed_out, _ = envs.step(action)
            ended, scores = fell | timed_out, scores + reward
            steps.append((obs, action, log_prob, version, next_obs, fell, ended))
            returns += scores[ended].tolist()
            scores[ended], obs = 0, next_obs
        out.put((Rollout(*map(np.stack, zip(*steps, strict=True))), returns))


def learn(policy: Policy, optimizer: torch.optim.Optimizer, rollout: Rollout, version: int) -> None:
    obs, action, old_log_prob, made_by, next_obs, fell, ended = map(torch.from_numpy, rollout)
    with torch.no_grad():
        value = policy.critic(obs)[..., 0]
        reward = 10 * (1 - DISCOUNT)  # scaled, so that values stay below 10
        advantage = reward + DISCOUNT * policy.critic(next_obs)[..., 0] * ~fell - value
        for step in reversed(range(STEPS - 1)):
            advantage[step] += DISCOUNT * SMOOTHING * ~ended[step] * advantage[step + 1]
    fresh = version - made_by <= OLDEST_USED
    columns = [x[fresh] for x in (obs, action, old_log_prob, advantage, value + advantage)]
    for _ in range(4 if fresh.sum() > 64 else 0):
        for chosen in torch.randperm(len(columns[0])).chunk(4):
            x, taken, old, gain, target = (column[chosen] for column in columns)
            ratio = (policy.actor(x).log_softmax(1).gather(1, taken[:, None])[:, 0] - old).exp()
            gain = (gain - gain.mean()) / (gain.std() + 1e-8)
            clipped = torch.min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
            loss = nn.functional.mse_loss(policy.critic(x)[:, 0], target) - clipped.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--goal", type=float, default=475, help="the mean of 100 episodes' returns")
    parser.add_argument("--seconds", type=float, default=300, help="when to give up")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.manual_seed(given.seed)
    torch.set_num_threads(1)
    start, policy = time.monotonic(), Policy()
    optimizer = torch.optim.Adam(policy.parameters(), 5e-4)
    recent = collections.deque([0.0] * 100, maxlen=100)
    context = multiprocessing.get_context("spawn")
    rollouts = context.Queue(1)

    # The learner runs mostly Python, so the model gets a process of its own.
    with prefetch.Engine(policy.act, example=np.zeros(4), isolate=True, seed=given.seed) as engine:
        seeds = range(100 * given.seed, 100 * given.seed + given.actors)
        jobs = [(engine.client(), seed, rollouts) for seed in seeds]
        actors = [context.Process(target=run_actor, args=job, daemon=True) for job in jobs]
        for actor in actors:
            actor.start()
        try:
            while np.mean(recent) < given.goal and time.monotonic() - start < given.seconds:
                rollout, returns = rollouts.get(timeout=120)
                recent.extend(returns)
                learn(policy, optimizer, rollout, engine.version)
                if engine.update(policy) % 25 == 0:
                    print(f"version {engine.version}: mean return {np.mean(recent):.0f}")
        finally:
            for actor in actors:
                actor.terminate()
        steps, took = engine.stats().rows, time.monotonic() - start
    print(f"mean return {np.mean(recent):.0f} after {steps:,} steps and {took:.0f} s")
    sys.exit(None if np.mean(recent) >= given.goal else "the goal was not reached")


if __name__ == "__main__":
    main()
