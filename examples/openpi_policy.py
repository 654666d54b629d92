"""Serves a small policy to openpi's clients, such as those of openpi_robots.py, until Ctrl-C.

The policy tokenises its prompts in `forward`, so robots with different tasks share a batch. It
learns for a second before it serves. Needs the `openpi` extra.
"""

import argparse
import contextlib
import os
import re
import threading
import zlib
from typing import Any

import numpy as np
import torch
from openpi_robots import SIDE, new_task
from torch import nn
from torch.utils.data import default_collate

import prefetch

HORIZON = 8  # actions in a chunk
VOCABULARY = 1024


def tokens_of(prompt: str) -> list[int]:
    return [zlib.crc32(word.encode()) % VOCABULARY for word in re.findall(r"\w+", prompt.lower())]


class Policy(nn.Module):
    """The prompt chooses a colour, and the robot heads for where the image has it."""

    def __init__(self) -> None:
        super().__init__()
        self.colour = nn.EmbeddingBag(VOCABULARY, 3, mode="sum")
        nn.init.zeros_(self.colour.weight)
        self.register_buffer("places", torch.cartesian_prod(*[torch.arange(float(SIDE))] * 2))

    def goal(self, batch: dict[str, Any]) -> torch.Tensor:
        device = self.places.device
        tokens = [tokens_of(prompt) for prompt in batch["prompt"]]  # one string for each row
        joined = torch.tensor([x for row in tokens for x in row], dtype=torch.long, device=device)
        starts = torch.tensor([0, *map(len, tokens[:-1])], device=device).cumsum(0)
        likeness = batch["image"].flatten(1, 2) / 255 @ self.colour(joined, starts)[..., None]
        return likeness.squeeze(2).softmax(1) @ self.places

    def forward(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        step = ((self.goal(batch) - batch["state"]) / HORIZON).clamp(-0.5, 0.5)
        return {"actions": step[:, None].expand(-1, HORIZON, -1)}


def trained() -> Policy:
    policy, random = Policy(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(policy.parameters(), 0.3)
    for _ in range(150):
        batch, goals = default_collate([new_task(random) for _ in range(32)])
        optimizer.zero_grad()
        nn.functional.l1_loss(policy.goal(batch), goals).backward()
        optimizer.step()
    return policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listen", default="ws://127.0.0.1:8000")
    address = parser.parse_args().listen
    example, _ = new_task(np.random.default_rng())
    with prefetch.Engine(trained(), example=example) as engine:
        secret = os.environ.get("PREFETCH_SECRET") or False  # Without one, any robot may come.
        server = engine.serve(address, secret=secret, metadata={"horizon": HORIZON})
        with contextlib.suppress(KeyboardInterrupt):
            print(f"serving at {server.address}", flush=True)
            threading.Event().wait()
        stats = engine.stats()
    print(f"{stats.rows:,} observations in {stats.batches:,} batches")


if __name__ == "__main__":
    main()
