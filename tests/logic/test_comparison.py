"""Which graphs pass for the eager model, given only the answers of each."""

import numpy as np
import pytest

from prefetch._torch.cuda.comparison import Comparison

SIZES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64


def accepts(eager, replay, may_draw):
    """Each function gives the values of so many rows. Every size has three graphs."""

    def run(size, replays):
        return [("float32", np.float32((replay if replays else eager)(size)))]

    comparison = Comparison(run, may_draw)
    return all(map(comparison.matches, 3 * SIZES)) and all(
        comparison.matches(x, True) for x in SIZES
    )


@pytest.mark.parametrize("chance", [1e-4, 1e-3, 0.01, 0.1, 0.5, 1])
@pytest.mark.parametrize("actions", [2, 1000])
def test_a_graph_that_explores_as_its_model_does_is_accepted(chance, actions):
    def explore(size):
        return random.integers(actions, size=size) * (random.random(size) < chance)

    random = np.random.default_rng(0)
    assert all(accepts(explore, explore, may_draw=True) for _ in range(5))


@pytest.mark.parametrize("may_draw", [False, True])
def test_a_graph_that_repeats_one_draw_is_refused(may_draw):
    random = np.random.default_rng(0)
    assert not accepts(random.random, lambda size: np.full(size, 0.5), may_draw)


@pytest.mark.parametrize("may_draw", [False, True])
def test_replays_that_vary_do_not_make_a_model_random(may_draw):
    assert not accepts(np.ones, np.random.default_rng(0).random, may_draw)


def test_a_graph_that_is_only_sometimes_wrong_is_refused_for_a_model_that_does_not_draw():
    random = np.random.default_rng(0)
    assert not accepts(np.ones, lambda size: np.ones(size) * (random.random() < 0.8), False)
