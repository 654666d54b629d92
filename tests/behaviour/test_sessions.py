"""A step that returns has advanced the state exactly once, and one that raises has not."""

import concurrent.futures
import gc
import pickle
import weakref

import anyio
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import prefetch
from tests.support import RAISE, Counted, Probe, rows, sample, until, weights


class Summing(Probe):
    """Its state is the sum of its outputs so far, which it changes in place."""

    def forward(self, x, state, sign=1):
        state += sign * super().forward(x)
        return state.clone(), state


class Tracked(nn.Module):
    """Says how many of the states that it has been given, or their sources, are alive."""

    def forward(self, x, state):
        return x, state + 1

    def alive(self, x):
        gc.collect()
        kept = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (1, 1234)]
        return x * 0 + len(kept)


@pytest.mark.conformance
def test_steps_resets_and_the_state(start):
    engine = start(Summing(), cache="1MB")
    with engine.session(sample(10)) as session:
        assert session.version is None and session.state.tolist() == [10, 10]
        assert [session.step(sample(1))[0] for _ in range(5)] == [11, 12, 13, 14, 15]
        engine.update(weights(2))
        assert (session.step(sample(1))[0], session.version) == (17, 1)
        session.state[:] = 0
        assert_array_equal(session.state, sample(17))
        assert session.step(sample(1), reset=np.True_)[0] == 12
        assert session.step(prefetch.args(sample(1), sign=-1), reset=False)[0] == 10
        assert engine.stats().cache_bytes == 0
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(session)
    for use in lambda: session.step(sample(1)), lambda: session.state:
        with pytest.raises(prefetch.ClosedError, match="session was closed"):
            use()


@pytest.mark.parametrize("max_batch", [2, 64])
def test_a_batched_session_resets_by_mask(start, max_batch):
    session = start(Summing(), max_batch=max_batch).session(rows(10, 20, 30), batched=True)
    assert_array_equal(session.step(rows(1, 2, 3)), rows(11, 22, 33))
    assert_array_equal(session.step(rows(1, 2, 3), reset=[0, 1, 1]), rows(12, 22, 33))
    with pytest.raises(prefetch.ModelError):
        session.step(rows(1, 2, RAISE), reset=True)
    with pytest.raises(prefetch.InputError, match="2 rows, but the state has 3"):
        session.step(rows(1, 2))
    with pytest.raises(ValueError, match="one bool for each of 3"):
        session.step(rows(1, 2, 3), reset=[True])
    assert_array_equal(session.state, rows(12, 22, 33))
    assert_array_equal(session.step(rows(1, 2, 3), reset=True), rows(11, 22, 33))


def test_sessions_share_a_batch_and_one_that_fails_advances_no_other_twice(start, gate):
    engine = start(Summing(gate), check=False)
    sessions = [engine.session(sample(10 * n)) for n in range(5)]
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        gate.shut()
        steps = [pool.submit(sessions[0].step, sample(1))]
        gate.wait_for_pass()
        steps += [pool.submit(x.step, sample(n)) for x, n in zip(sessions[1:], [1, RAISE, 1, 1])]  # noqa: B905
        until(lambda: engine.stats().pending == 5)
        with pytest.raises(RuntimeError, match="one step at a time"):
            sessions[0].step(sample(1))
        gate.open()
        assert [bool(step.exception()) for step in steps] == [False, False, True, False, False]
    assert len(gate.batches[1]) == 4
    assert [session.step(sample(0))[0] for session in sessions] == [1, 11, 20, 31, 41]


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_step_whose_reply_is_lost_has_not_happened(start, gate, earlier):
    engine = start(Summing(gate))
    session = engine.session(sample(0))
    for _ in range(earlier):
        session.step(sample(1))
    gate.shut()
    while len(gate.batches) == earlier:  # until one times out inside the model
        with pytest.raises(TimeoutError):
            session.step(sample(100), timeout=0.2)
    gate.open()
    until(lambda: engine.stats().rows > earlier)
    assert session.state[0] == earlier and session.step(sample(1))[0] == earlier + 1


@pytest.mark.anyio
async def test_a_cancelled_step_has_not_happened(start, gate):
    session = start(Summing(gate)).session(sample(0))
    assert (await session.astep(sample(1)))[0] == 1
    gate.shut()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.astep, sample(100))
        await anyio.to_thread.run_sync(gate.wait_for_pass)
        tasks.cancel_scope.cancel()
    gate.open()
    assert (await session.astep(sample(1)))[0] == 2


def test_a_session_of_a_frozen_method(start):
    engine = start(Summing(), methods={"twice": lambda model, x, state: model(2 * x, state)})
    session = engine.frozen().method("twice").session(torch.zeros(2))
    engine.update(weights(5))
    assert [session.step(sample(1))[0] for _ in range(2)] == [2, 4] and session.version == 0
    assert torch.equal(session.state, torch.full((2,), 4.0))


def test_a_session_that_is_closed_dropped_or_left_holds_nothing(start):
    engine = start(Tracked(), methods=["alive"])
    client = start.engines[0].client()
    sessions = [handle.session(np.zeros(1234)) for handle in (engine, engine, client)]
    for _ in range(10):
        for n in range(3):
            sessions[n].step(0)
    alive = engine.proxy().alive
    assert alive([0]) == 9  # each has its initial state, the last step's, and the one before
    for left, end in (6, sessions[0].close), (3, lambda: sessions.pop(1)), (0, client.close):
        end()
        until(lambda left=left: alive([0]) == left)


def test_a_session_keeps_its_engine_open():
    engine = prefetch.Engine(Summing())
    session, gone = engine.session(sample(0)), weakref.ref(engine)
    del engine
    assert session.step(sample(1))[0] == 1
    session.close()
    until(lambda: gone() is None)


def test_the_state_moves_between_replicas(gate):
    engine = prefetch.Engine(Summing(gate), device=["cpu", "cpu"])
    with engine, concurrent.futures.ThreadPoolExecutor(2) as pool:
        sessions = [engine.session(sample(0)) for _ in range(2)]
        for total in range(1, 21):
            gate.shut()
            steps = []
            for session in sessions:  # the second finds the first replica busy
                steps.append(pool.submit(session.step, sample(1)))
                gate.wait_for_pass(len(steps))
            gate.open()
            assert [step.result()[0] for step in steps] == [total, total]
            sessions.reverse()
    assert len(gate.threads) == 2


# ---- Shapes


class Lstm(nn.LSTM):
    def __init__(self):
        super().__init__(2, 3, num_layers=2)

    def forward(self, x, state):
        y, state = super().forward(x[None], tuple(state))
        return y[0], state


@pytest.mark.parametrize("given_axis", [0, 1])
def test_a_batched_state_may_have_its_rows_first_or_where_the_model_sees_them(given_axis):
    model, state, x = Lstm(), [torch.randn(2, 5, 3), torch.randn(2, 5, 3)], torch.randn(5, 2)
    with prefetch.Engine(model, max_batch=3) as engine, torch.no_grad():
        session = engine.session([h.movedim(1, given_axis) for h in state], batched=True, axis=1)
        y, state = model(x, state)
        assert_allclose(session.step(x), y, atol=1e-6)
        assert_allclose(session.state[1], state[1].movedim(1, given_axis), atol=1e-6)


def test_two_rows_of_two_layers_are_not_taken_for_each_other():
    state, x = [np.ones((2, 2, 3)).cumsum(0)] * 2, rows(1, 2)
    with prefetch.Engine(Lstm(), device="cpu") as engine:
        with pytest.raises(prefetch.ModelError, match=r"as \(rows, 2, 3\).*axis="):
            engine.session(state, batched=True).step(x)
        with pytest.raises(ValueError, match=r"either could be.*movedim\(0, 1\)"):
            engine.session(state, batched=True, axis=1).step(x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x, state: x, r"must return \(y, state\); got a Tensor. forward="),
        (lambda x, state: (x, x, state), "got a tuple of 3"),
        (lambda x, state: (x, state["h"]), r"must be like the old, but it is one tensor\. forward"),
        (lambda x, state: (x, {"c": state["h"]}), r"named \['c'\]"),
        (lambda x, state: (x, {"h": state["h"][:, 0]}), r"as many axes.*has leaves \[\(1,\)\]"),
        (lambda x, state: (x, {"h": state["h"].T}), r"rows at axis 0, but it has leaves \[\(2, 1"),
        (lambda x, state: (x @ torch.ones(3), state), r"as \(rows, 2\).*Check the initial state"),
    ],
)
def test_a_model_that_does_not_fit_its_state(model, message):
    with (
        prefetch.Engine(model, device="cpu") as engine,
        pytest.raises(prefetch.ModelError, match=message),
    ):
        engine.session({"h": sample(0)}).step(sample(1))


def test_the_advice_for_a_state_with_its_rows_at_either_axis_works():
    def forward(gru, x, state):
        y, new_state = gru(x, state.movedim(0, 1).contiguous())
        return y, new_state.movedim(1, 0)

    gru, x = nn.GRU(4, 3, num_layers=2, batch_first=True), torch.randn(2, 1, 4)
    with prefetch.Engine(gru, forward=forward, device="cpu") as engine, torch.no_grad():
        session = engine.session(state := torch.randn(2, 2, 3), batched=True)
        assert_allclose(session.step(x), gru(x, state.movedim(0, 1).contiguous())[0], atol=1e-6)


def test_a_recurrent_layer_with_an_example_is_told_of_sessions():
    gru, x = torch.nn.GRU(4, 3, num_layers=2, batch_first=True), np.ones((1, 4))
    with pytest.warns(RuntimeWarning, match=r"session, with axis=1"):
        engine = prefetch.Engine(gru, example=x, device="cpu")
    with engine:
        assert engine.session(np.zeros((2, 3)), axis=1).step(x).shape == (1, 3)


def test_a_state_that_can_not_be_used():
    with prefetch.Engine(Summing()) as engine:
        with pytest.raises(prefetch.InputError, match="state holds no array"):
            engine.session(None)
        with pytest.raises(prefetch.InputError, match=r"state\[1\] has 0 axes, too few for axis=1"):
            engine.session((sample(0), 0.0), axis=1)
        with pytest.raises(prefetch.InputError, match="starts with an axis of the rows"):
            engine.session(sample(0), batched=True).step(rows(1, 2, 3))


@pytest.mark.parametrize(
    ("state", "change"),
    [
        ((sample(0), {"a": sample(1), "b": sample(2)}), lambda s: (s[0], {"z": s[0], "b": s[0]})),
        ((sample(0), None), lambda s: s[::-1]),
    ],
)
def test_a_state_may_not_be_rearranged_at_any_depth(state, change):
    engine = prefetch.Engine(lambda x, s: (x, change(s)), device="cpu")
    with engine, pytest.raises(prefetch.ModelError, match="like the old"):
        engine.session(state).step(sample(1))


def test_a_states_keys_reach_the_model_in_the_first_order():
    with prefetch.Engine(lambda x, s: (torch.cat(list(s.values()), 1), s), device="cpu") as engine:
        for state in {"b": [2.0], "a": [1.0]}, {"a": [1.0], "b": [2.0]}:
            assert engine.session(state).step(sample(0)).tolist() == [2, 1]


def test_a_ragged_model_has_sessions_at_every_batch_size():
    def model(x, state):
        return [row[: int(row[0])] for row in x], state + 1

    with prefetch.Engine(model, ragged=True, device="cpu") as engine:
        for count in 1, 2, 3:
            session = engine.session(np.zeros((count, 2)), batched=True)
            assert list(map(len, session.step(rows(2, 1, 0)[:count]))) == [2, 1, 0][:count]


def test_reading_a_state_whose_rows_could_be_on_two_axes_raises():
    with prefetch.Engine(nn.GRU(2, 3, num_layers=2, batch_first=True), device="cpu") as engine:
        session = engine.session(np.zeros((2, 2, 3)), batched=True, axis=1)
        session.step(rows(1, 2)[:, None])
        with pytest.raises(ValueError, match="either could be"):
            _ = session.state


def test_a_closed_session_lets_go_of_its_frozen_weights(gate):
    with prefetch.Engine(Counted(gate), methods=["copies"], device="cpu") as engine:
        with engine.frozen(weights(2)).session(sample(0)) as session:
            assert engine.proxy().copies(sample(0))[0] == 2
        until(lambda: engine.proxy().copies(sample(0))[0] == 1)
        assert "closed" in repr(session)
