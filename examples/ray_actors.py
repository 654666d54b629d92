"""Ray actors play CartPole with a policy that runs on two replicas, while the driver improves it.

The search is a plain hill climb, to keep the example short. Needs the `ray` and `rl` extras.
"""

import argparse
from typing import Any

import gymnasium
import numpy as np
import torch
from local_ray import confine

import prefetch


class Player:
    def __init__(self, client: prefetch.Client, seed: int) -> None:
        self.client, self.seed = client, seed

    def play(self, steps: int) -> float:
        """How long the pole stays up, on average over 16 episodes."""
        envs = gymnasium.make_vec("CartPole-v1", 16)
        obs, _ = envs.reset(seed=self.seed)
        standing, total = np.ones(16, bool), 0
        for _ in range(steps):
            obs, _, fell, _, _ = envs.step(self.client.infer(obs, batched=True))
            total += int(standing.sum())
            standing &= ~fell
            if not standing.any():
                break
        return total / 16


def act(policy: torch.nn.Module, obs: torch.Tensor) -> Any:
    return (policy(obs)[:, 0] > 0).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=200, help="in an episode, at most")
    given = parser.parse_args()

    confine()  # on a real cluster, drop this and call ray.init() as you always do
    import ray

    import prefetch.ray

    ray.init(address="local", include_dashboard=False)
    random, best, best_score = np.random.default_rng(0), np.zeros((1, 4)), 0.0
    policy = torch.nn.Linear(4, 1, bias=False)
    # With GPUs: actor_options={"num_gpus": 1}.
    with prefetch.ray.Engine(policy, forward=act, example=np.zeros(4), replicas=2) as engine:
        remote: Any = ray.remote(Player)
        players = [remote.remote(engine.client(), seed) for seed in range(2)]
        for _ in range(given.rounds):
            candidate = best + random.normal(size=best.shape)
            version = engine.update({"weight": candidate})
            score = float(np.mean(ray.get([p.play.remote(given.steps) for p in players])))
            if score > best_score:
                best, best_score = candidate, score
                print(f"version {version}: the pole stays up for {score:.0f} steps")
        print(f"{engine.stats().rows:,} steps on 2 replicas, version {engine.version}")


if __name__ == "__main__":
    main()
