"""Drives LeRobot's ACT and Diffusion policies, unmodified, through `chunks`.

They are small and have random weights here; `from_pretrained` gives real ones. Needs the `lerobot`
extra, which limits the version of torch.
"""

import argparse
import functools
import time
from typing import Any

import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.modeling_act import ACTConfig, ACTPolicy
from lerobot.policies.diffusion.modeling_diffusion import DiffusionConfig, DiffusionPolicy
from lerobot.policies.factory import make_pre_post_processors

import prefetch

JOINTS, SIDE = 6, 96
STATE, CAMERAS = "observation.state", ["observation.images.top", "observation.images.wrist"]
Batch = dict[str, torch.Tensor]


def random_policy(kind: str) -> Any:
    torch.manual_seed(0)
    cameras = {name: PolicyFeature(FeatureType.VISUAL, (3, SIDE, SIDE)) for name in CAMERAS}
    common: dict[str, Any] = {
        "input_features": {STATE: PolicyFeature(FeatureType.STATE, (JOINTS,)), **cameras},
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (JOINTS,))},
        "pretrained_backbone_weights": None,
        "device": "cuda" if torch.cuda.is_available() else "cpu",
    }
    if kind == "act":
        return ACTPolicy(ACTConfig(**common, dim_model=128, dim_feedforward=512))
    sizes = {"horizon": 64, "n_action_steps": 48, "down_dims": (64, 128), "num_inference_steps": 5}
    return DiffusionPolicy(DiffusionConfig(**common, **sizes, noise_scheduler_type="DDIM"))


def processors_for(policy: Any) -> tuple[Any, Any]:
    """They normalise observations and actions, here by made-up statistics."""
    joints = {"mean": 0.5, "std": 2.0, "min": -3.0, "max": 4.0}
    stats = {
        key: {k: torch.full((JOINTS,), x) for k, x in joints.items()} for key in (STATE, "action")
    }
    colours = {"mean": torch.full((3, 1, 1), 0.45), "std": torch.full((3, 1, 1), 0.25)}
    stats |= dict.fromkeys(CAMERAS, colours)
    return make_pre_post_processors(policy.config, dataset_stats=stats)


def next_chunk(before: Any, after: Any, policy: Any, batch: Batch) -> torch.Tensor:
    """Cameras travel as bytes, a quarter of their floats, and are turned into those here."""
    cameras = list(policy.config.image_features)
    batch = before(batch | {name: batch[name].movedim(-1, -3) / 255 for name in cameras})
    if not isinstance(policy, DiffusionPolicy):
        return after(policy.predict_action_chunk(batch))
    # Its `predict_action_chunk` reads a history of the policy's own, which robots can't share.
    batch["observation.images"] = torch.stack([batch[name] for name in cameras], -4)
    return after(policy.diffusion.generate_actions(batch))


def engine_for(policy: Any, **options: Any) -> prefetch.Engine:
    forward = functools.partial(next_chunk, *processors_for(policy))
    return prefetch.Engine(policy, forward=forward, **options)


def history_of(policy: Any) -> int | None:
    return policy.config.n_obs_steps if isinstance(policy, DiffusionPolicy) else None


def observe(step: int) -> dict[str, np.ndarray]:
    """In place of a robot's sensors."""
    random = np.random.default_rng(step)
    cameras = {name: random.integers(0, 256, (SIDE, SIDE, 3), np.uint8) for name in CAMERAS}
    return {STATE: np.sin(step / 20 + np.arange(JOINTS, dtype=np.float32)), **cameras}


def drive(kind: str, steps: int, rate: float) -> None:
    policy = random_policy(kind)
    with engine_for(policy, isolate=True) as engine:
        actions = engine.chunks(refill_at=0.8, history=history_of(policy), on_empty="hold")
        action, start = actions.step(observe(0)), time.perf_counter()
        for step in range(1, steps):
            time.sleep(max(0, start + step / rate - time.perf_counter()))
            action = actions.step(observe(step))
        print(
            f"{kind}: {steps} actions of {len(action)} joints from {engine.stats().rows} chunks, "
            f"{actions.waits - 1} of them held"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rate", type=float, default=30, help="steps a second (default: 30)")
    given = parser.parse_args()
    for kind in "act", "diffusion":
        drive(kind, given.steps, given.rate)


if __name__ == "__main__":
    main()
