"""An action queue's `history` and `on_empty`."""

import random

import numpy as np
import pytest
import torch

import prefetch
from tests.support import Probe, rows, sample, until


@pytest.fixture(scope="module")
def echo(start_once):
    """Each of a chunk's three actions is the sample itself."""
    return start_once(lambda x: torch.stack([x] * 3, 1))


def test_history_has_every_step_and_not_only_those_that_refill(echo):
    actions, obs, got = echo.chunks(history=3, refill_at=0), np.zeros(1), []
    for obs[0] in range(1, 8):  # in one array, as environments give them
        got.append(actions.step(obs)[:, 0].tolist())
    assert got[::3] == [[1, 1, 1], [2, 3, 4], [5, 6, 7]]
    actions.reset()
    assert actions.step(obs * 2)[:, 0].tolist() == [14, 14, 14]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_each_environment_has_a_history_of_its_own(echo, kind):
    def prepare(obs, *_):
        assert obs.tolist() == [episode[-4:] for episode in episodes]
        assert type(obs) is type(kind(0))
        return obs

    draw, episodes = random.Random(0), [[], [], []]
    actions = echo.chunks(history=4, batched=True, prepare=prepare)
    for step in range(60):
        mask = [not step or draw.random() < 0.15 for _ in episodes]
        actions.reset(mask)
        obs = [10 * step + place for place in range(3)]
        episodes = [[x] * 4 if m else [*e, x] for x, m, e in zip(obs, mask, episodes, strict=True)]
        action = actions.step(kind(obs))
        assert all(action[i].tolist() == [obs[i]] * 4 for i in range(3) if mask[i])


def test_prepare_gets_the_structure_with_text_and_constants_as_they_are(echo):
    def prepare(obs, *_):
        seen.append(obs)
        return sample(0)

    seen = []
    actions = echo.chunks(history=2, refill_at=3, delay=0, prepare=prepare)
    for step in range(2):
        actions.step(prefetch.args({"task": f"t{step}", "arm": ([step, 5], step)}, fast=True))
    (obs,), named = seen[-1].positional, seen[-1].named
    assert (list(obs), obs["task"], named) == (["task", "arm"], "t1", {"fast": True})
    assert [x.tolist() for x in obs["arm"]] == [[[0, 5], [1, 5]], [0, 1]]


def test_history_keeps_images_and_refuses_what_it_cannot_keep(echo):
    image = pytest.importorskip("PIL.Image").new("L", (1, 1), 7)
    assert echo.chunks(history=2).step(image).tolist() == [[[7]], [[7]]]
    with pytest.raises(prefetch.InputError, match=r"can't keep obs\['q'\], which is a object"):
        echo.chunks(history=2, prepare=pytest.fail).step({"q": object()})
    with pytest.raises(prefetch.InputError, match=r"obs\[1\] has the shape \(3,\)"):
        echo.chunks(history=2, batched=True).step((np.ones(2), np.ones(3)))


def test_history_counts_the_steps_that_count(start, gate):
    def prepare(obs, *_):
        if obs[-1] == 13:
            raise KeyError
        seen.append(obs.tolist())
        return sample(0)

    seen = []
    actions = start(Probe(gate, horizon=1)).chunks(history=4, prepare=prepare)
    actions.step(1)
    with pytest.raises(KeyError):
        actions.step(13)
    with pytest.raises(prefetch.InputError, match=r"obs was \(\) and is \(2,\)"):
        actions.step([1, 2])
    gate.shut()
    with pytest.raises(TimeoutError):
        actions.step(2, timeout=0)
    gate.open()
    actions.step(3)
    assert seen[-1] == [1, 1, 2, 3]


@pytest.mark.parametrize(
    ("on_empty", "expected"), [("hold", [10, 10, 10]), (lambda last: last / 2, [5, 2.5, 1.25])]
)
def test_a_step_without_an_action_does_not_wait(start, gate, on_empty, expected):
    actions = start(Probe(gate, horizon=5)).chunks(refill_at=0, on_empty=on_empty)
    for _ in range(5):
        actions.step(sample(6))[:] = 99  # the caller's to change
    gate.shut()
    assert [actions.step(sample(100))[0] for _ in range(3)] == expected
    assert (actions.waits, actions.version) == (4, 0)
    gate.open()
    until(lambda: actions.remaining)
    assert actions.step(sample(0))[0] == 103
    gate.shut()
    actions.reset()
    with pytest.raises(TimeoutError):
        actions.step(sample(0), timeout=0.01)


def test_only_the_environments_without_an_action_are_held(start, gate):
    actions = start(Probe(gate, horizon=3)).chunks(refill_at=0, batched=True, on_empty="hold")
    actions.step(rows(0, 0))
    actions.reset([False, True])
    assert actions.step(rows(0, 50))[:, 0].tolist() == [1, 50]
    gate.shut()
    got = [actions.step(rows(0, 0))[:, 0].tolist() for _ in range(3)]
    assert got == [[2, 51], [2, 52], [2, 52]]


def test_a_chunk_that_misses_its_delay_holds_up_no_step(start, gate):
    actions = start(Probe(gate, horizon=4)).chunks(refill_at=3, delay=1, on_empty="hold")
    actions.step(sample(0))
    gate.shut()
    assert ([actions.step(sample(0))[0] for _ in range(4)], actions.waits) == ([1, 2, 3, 3], 4)


def test_a_stand_in_that_is_no_action_is_refused(start, gate):
    answers = [0, [1, 2, 3]]
    actions = start(Probe(gate, horizon=1)).chunks(on_empty=lambda _: answers.pop())
    actions.step(sample(7))
    gate.shut()
    with pytest.raises(ValueError, match="on_empty must return an action"):
        actions.step(sample(0))
    assert actions.step(sample(0)).tolist() == [0, 0]


@pytest.mark.parametrize("option", [{"history": 0}, {"on_empty": "zero"}, {"on_empty": None}])
def test_bad_arguments(echo, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        echo.chunks(**option)
