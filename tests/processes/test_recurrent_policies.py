"""64 sessions of two-layer policies, with resets, against the model itself."""

import concurrent.futures
import multiprocessing

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import prefetch
from tests.support import slow

STEPS = 12


class Policy(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.memory, self.head = kind(3, 4, num_layers=2), nn.Linear(4, 2)

    def forward(self, x, state):
        y, state = self.memory(x[None], state)
        return self.head(y[0]), state


def episode(kind, seed):
    """An initial state, and each step's input and reset."""
    draw = np.random.default_rng(seed)
    h, c = draw.normal(size=(2, 2, 4)).astype(np.float32)
    inputs = draw.normal(size=(STEPS, 3)).astype(np.float32)
    return (h, c) if kind is nn.LSTM else h, inputs, draw.random(STEPS) < 0.2


def play(handle, initial, inputs, resets):
    with handle.session(initial, axis=1) as session:
        return [session.step(x, reset=reset) for x, reset in zip(inputs, resets, strict=True)]


def on_threads(handle, episodes):
    with concurrent.futures.ThreadPoolExecutor(len(episodes)) as pool:
        return list(pool.map(lambda each: play(handle, *each), episodes))


def in_processes(handle, episodes):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        halves = pool.starmap(on_threads, [(handle, episodes[:32]), (handle, episodes[32:])])
    return halves[0] + halves[1]


@torch.no_grad()
def direct(model, initial, inputs, resets):
    first = torch.utils._pytree.tree_map(lambda x: torch.from_numpy(x)[:, None], initial)
    state, outputs = first, []
    for x, reset in zip(inputs, resets, strict=True):
        y, state = model(torch.from_numpy(x)[None], first if reset else state)
        outputs.append(y[0].numpy())
    return outputs


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("way", [on_threads, slow(in_processes)])
def test_each_session_follows_the_model(kind, way):
    model, episodes = Policy(kind), [episode(kind, seed) for seed in range(64)]
    with prefetch.Engine(model, device="cpu") as engine:
        found = way(engine if way is on_threads else engine.client(), episodes)
        assert engine.stats().batches < engine.stats().rows == 64 * STEPS
    assert_allclose(found, [direct(model, *each) for each in episodes], atol=1e-5)
