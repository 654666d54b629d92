"""A chunking policy for Gymnasium's Pendulum, trained in seconds, for control.py."""

import time

import numpy as np
import torch
from torch import nn

HORIZON = 30
TICK = 0.02  # seconds, both simulated and real


def controller(angle: np.ndarray, speed: np.ndarray) -> np.ndarray:
    """Pumps in energy until the pendulum is near the top, and then holds it there."""
    energy = speed**2 / 2 + 15 * (np.cos(angle) - 1)
    holding = -12 * np.sin(angle) - 2.5 * speed
    return np.clip(np.where(np.cos(angle) > 0.9, holding, -0.5 * energy * speed), -2, 2)


def demonstrations(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Observations, and the controller's next actions from each."""
    random = np.random.default_rng(0)
    nearness = random.choice([1.0, 0.2, 0.04], count)  # most of an episode is spent at the top
    angle, speed = random.uniform(-1, 1, (2, count)) * [[np.pi], [8]] * nearness
    obs, actions = np.stack([np.cos(angle), np.sin(angle), speed], 1), []
    for _ in range(HORIZON):
        actions.append(controller(angle, speed))
        speed = np.clip(speed + (15 * np.sin(angle) + 3 * actions[-1]) * TICK, -8, 8)
        angle = angle + speed * TICK
    return torch.tensor(obs).float(), torch.tensor(np.stack(actions, 1)[..., None]).float()


class Policy(nn.Module):
    """From (batch, 3) observations to (batch, HORIZON, 1) torques."""

    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(3, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU()
        self.layers = nn.Sequential(*layers, nn.Linear(128, HORIZON))
        self.latency = 0.0

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        # As slow as a real policy, and in the same way: through operator after operator.
        until = time.thread_time() + self.latency
        while time.thread_time() < until:
            torch.ones(400, 400) @ torch.ones(400, 400)
        return self.layers(obs * obs.new_tensor([2, 4, 0.7]))[..., None]


def trained_policy(latency: float, steps: int = 3000) -> Policy:
    torch.manual_seed(0)
    policy, (obs, actions) = Policy(), demonstrations(50_000)
    optimizer = torch.optim.Adam(policy.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for chosen in torch.randint(len(obs), (steps, 256)):
        optimizer.zero_grad()
        nn.functional.l1_loss(policy(obs[chosen]), actions[chosen]).backward()
        optimizer.step()
        schedule.step()
    policy.latency = latency
    return policy


def served() -> tuple[Policy, np.ndarray]:
    """For `prefetch serve`."""
    torch.set_num_threads(1)
    return trained_policy(0.1), np.zeros(3)
