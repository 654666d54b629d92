"""`Probe(horizon=H)` answers the observation x with the actions x, x + 1, ... x + H - 1."""

import numpy as np
import pytest
import torch

import prefetch
from tests import support
from tests.support import Probe, rows, sample, until


@pytest.fixture(scope="module")
def engine(start_once):
    return start_once(Probe(horizon=8), cache="1MiB")


def play(actions, steps, first=0):
    """Observations of 100 times the step, so that an action shows its chunk and its row."""
    return [int(actions.step(sample(100 * t))[0]) for t in range(first, first + steps)]


def test_row_i_of_a_chunk_is_for_step_t_plus_i(engine):
    for refill_at in "auto", 0, 3, 0.5, 1.0, 20:
        actions = engine.chunks(refill_at=refill_at)
        for step, action in enumerate(play(actions, 50)):
            assert action // 100 + action % 100 == step
        assert actions.version == 0


def test_delay_makes_runs_repeat(engine):
    for _ in range(3):
        got = play(engine.chunks(refill_at=4, delay=2), 12)
        assert got == [0, 1, 2, 3, 4, 5, 402, 403, 404, 405, 802, 803]
    assert play(engine.chunks(refill_at=6, delay=0), 5) == [0, 1, 200, 201, 400]


def test_blend(engine):
    assert play(engine.chunks(refill_at=4, delay=2, blend=0.5), 9)[5:] == [5, 204, 205, 404]
    added = engine.chunks(refill_at=4, delay=2, blend=lambda old, new: old + new)
    assert play(added, 9)[5:] == [5, 408, 410, 404]


def test_prepare_sees_what_remains_and_runs_only_on_a_refill(engine):
    calls = []

    def prepare(obs, remaining, delay):
        calls.append((None if remaining is None else remaining[:, 0].tolist(), delay))
        return obs

    play(engine.chunks(refill_at=3, delay=2, prepare=prepare), 7)
    assert calls == [(None, 0), ([5, 6, 7], 2)]


def test_an_error_in_a_hook_raises_once_and_loses_nothing(engine):
    failures = [ZeroDivisionError()]

    def blend(old, new):
        if failures:
            raise failures.pop()
        return new

    actions = engine.chunks(refill_at=6, delay=1, blend=blend)
    assert play(actions, 3) == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        actions.step(sample(300))
    with pytest.raises(prefetch.InputError):
        actions.step(b"bytes")
    assert play(actions, 2, first=3) == [3, 301]


def test_a_failed_chunk_raises_once_and_the_next_step_asks_again(engine):
    actions = engine.chunks(refill_at=7, delay=1)
    assert [actions.step(sample(x))[0] for x in (0, support.RAISE)] == [0, 1]
    with pytest.raises(prefetch.ModelError):
        actions.step(sample(200))
    assert play(actions, 2, first=2) == [2, 201]


def test_a_masked_reset_leaves_the_others_their_actions_and_delay(engine):
    actions, got = engine.chunks(refill_at=4, delay=2, batched=True), []
    for t in range(8):
        if t == 5:
            actions.reset([False, True])
        got.append(actions.step(rows(100 * t, 100 * t))[:, 0].tolist())
    assert got[4:] == [[4, 4], [5, 500], [402, 501], [403, 502]]
    with pytest.raises(ValueError, match="each of 2 environments"):
        actions.reset([True])


def test_an_unchanged_observation_does_not_hold_back_the_refill(engine):
    actions = engine.chunks(refill_at=4, delay=1)
    assert [actions.step(sample(0))[0] for _ in range(10)] == [0, 1, 2, 3, 4, 1, 2, 3, 4, 1]
    assert engine.stats().hits == 0


@pytest.mark.anyio
async def test_astep(engine):
    actions = engine.chunks(refill_at=4, delay=2)
    got = [await actions.astep(torch.full((2,), 100.0 * t)) for t in range(7)]
    assert torch.stack(got)[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 402]


def test_bad_arguments(engine):
    for options in {"refill_at": 1, "delay": 2}, {"refill_at": 1.5}, {"blend": 2}, {"delay": -1}:
        with pytest.raises(ValueError, match=next(iter(options))):
            engine.chunks(**options)
    for options in {"delay": 5}, {"refill_at": 0.25, "delay": 3}:
        with pytest.raises(ValueError, match="delay"):
            engine.chunks(**options).step(sample(0))


def test_nothing_of_the_last_episode_comes_out_after_a_reset(start, gate):
    actions = start(Probe(gate, horizon=8)).chunks(refill_at=7)
    play(actions, 1)
    gate.shut()
    play(actions, 1, first=1)
    gate.wait_for_pass()
    actions.reset()
    assert actions.remaining == 0
    gate.open()
    assert actions.step(sample(5000))[0] == 5000


def test_time_outs_count_as_steps_but_a_slow_first_chunk_is_played_whole(start, gate):
    actions = start(Probe(gate, horizon=4)).chunks(refill_at=0)
    for first, expected in (0, [0, 1, 2, 3]), (4, [402, 403]):
        gate.shut()
        for t in first, first + 1:
            with pytest.raises(TimeoutError):
                actions.step(sample(100 * t), timeout=0.001)
        gate.open()
        until(lambda expected=expected: actions.remaining == len(expected))
        assert play(actions, len(expected), first=9) == expected
    assert gate.seen == [0, 400] and actions.waits == 4


def test_queues_share_batches(start, gate):
    engine = start(Probe(gate, horizon=8))
    queues = [engine.chunks(refill_at=7) for _ in range(5)]
    for actions in queues:
        play(actions, 1)
    gate.occupy(engine)
    assert [play(actions, 1) for actions in queues] == [[1]] * 5
    until(lambda: engine.stats().pending == 6)
    gate.open()
    until(lambda: all(actions.remaining == 7 for actions in queues))
    assert len(gate.batches[-1]) == 5


def test_a_model_may_take_gradients_and_return_structure(start):
    def guided(x):
        with torch.enable_grad():
            x.requires_grad_()
            (slope,) = torch.autograd.grad((x**2).sum(), x)
        return {"arm": slope, "grip": slope.long()}

    engine = start(guided)
    actions = engine.chunks(refill_at=0)
    assert [actions.step(np.float32([1, 2])) for _ in range(2)] == [
        {"arm": 2, "grip": 2},
        {"arm": 4, "grip": 4},
    ]
    with pytest.raises(prefetch.ModelError, match="no horizon axis"):
        engine.chunks().step(1.0)


def with_a_value(x):
    plan = x[:, None] + torch.arange(8)[:, None]
    return {"value": x[:, 0], "none": None, "plans": ({"arm": plan, "grip": -plan}, plan[:, :3])}


@pytest.mark.conformance
def test_select_names_the_part_that_is_the_chunk(start):
    engine = start(with_a_value)
    actions = engine.chunks(select="plans.0.arm", refill_at=7)
    assert play(actions, 2) == [0, 1]
    until(lambda: actions.remaining == 7)
    action = engine.chunks(select="plans.0", batched=True).step(rows(1, 2))
    assert {name: x[:, 0].tolist() for name, x in action.items()} == {
        "arm": [1, 2],
        "grip": [-1, -2],
    }
    for select, end in (None, "select="), ("value", "least 1"), ("plans", "least 1"):
        with pytest.raises(prefetch.ModelError, match=f"no horizon axis.*{end}$"):
            engine.chunks(select=select).step(sample(0))
    with pytest.raises(ValueError, match=r"select='plan' names no part.*'plans.0.grip', 'plans.1'"):
        engine.chunks(select="plan").step(sample(0))
    with pytest.raises(TypeError, match="select must be a name"):
        engine.chunks(select=0)


def test_select_needs_an_output_with_parts(engine):
    with pytest.raises(ValueError, match="one array, so leave select out"):
        engine.chunks(select="actions").step(sample(0))


@pytest.mark.filterwarnings("ignore:prefetch. the model has an output without the batch")
def test_select_passes_over_a_leaf_that_has_no_batch_axis():
    def model(x):
        return x[:, None] + torch.arange(8)[:, None], torch.ones(5, 8), x.mean()

    with prefetch.Engine(model, device="cpu") as engine:
        actions = engine.chunks(select="0", batched=True, refill_at=0)
        assert [actions.step(rows(1, 2))[:, 0].tolist() for _ in range(2)] == [[1, 2], [2, 3]]
        for select in None, "1", "2":
            with pytest.raises(prefetch.ModelError, match=r"every leaf as \(batch, H"):
                engine.chunks(select=select, batched=True).step(rows(1, 2))
