"""A session's state may change its shapes, be left as it was by a step, and be set."""

import asyncio
import concurrent.futures
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import prefetch
from tests.behaviour.test_sessions import Summing, Tracked
from tests.support import RAISE, Probe, rows, sample, until


class Growing(Probe):
    """Its state lists its outputs so far along the axis `time`, and it returns their sum."""

    def __init__(self, gate=None, time=1):
        super().__init__(gate)
        self.time = time

    def forward(self, x, past):
        past = torch.cat([past, super().forward(x).unsqueeze(self.time)], self.time)
        return past.sum(self.time), past


def past(*values):
    return np.array([sample(value) for value in values], np.float32).reshape(-1, 2)


# ---- Shapes that change


@pytest.mark.conformance
def test_a_state_grows_from_nothing_and_is_reset(start):
    session = start(Growing()).session(past())
    assert session.state.shape == (0, 2)
    assert [session.step(sample(n))[0] for n in (1, 2, 3)] == [1, 3, 6]
    with pytest.raises(prefetch.ModelError):
        session.step(sample(RAISE), reset=True)
    assert_array_equal(session.state, past(1, 2, 3))
    assert session.step(sample(5), reset=True)[0] == 5
    assert_array_equal(session.state, past(5))


def test_steps_share_a_batch_only_if_their_states_have_one_shape(start, gate):
    engine = start(Growing(gate), check=False)
    sessions = [engine.session(x) for x in (past(), past(), past(10), past(), past(), past(1, 2))]
    for grown in sessions[1], sessions[4]:
        grown.step(sample(20))
    gate.shut()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        steps = [pool.submit(sessions[0].step, sample(0))]
        gate.wait_for_pass()
        for n in range(1, 6):
            steps.append(pool.submit(sessions[n].step, sample(n), reset=n == 4))
            until(lambda n=n: engine.stats().pending == n + 1)
        gate.open()
        assert [step.result()[0] for step in steps] == [0, 21, 12, 3, 4, 8]
    assert gate.batches[3:] == [[1, 2], [3, 4], [5]] and not engine.stats().failed_passes


@pytest.mark.parametrize("max_batch", [2, 64])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_batched_state_that_has_grown_is_reset_whole_or_not_at_all(axis, max_batch):
    empty, x = np.moveaxis(np.zeros((3, 0, 2), np.float32), 0, axis), rows(1, 2, 3)
    with prefetch.Engine(Growing(time=1 - axis), max_batch=max_batch, device="cpu") as engine:
        session = engine.session(empty, batched=True, axis=axis)
        assert_array_equal(session.step(x, reset=[1, 0, 0]), x)
        for length in range(2, 6):
            assert_array_equal(session.step(x), length * x)
            session.state = saved = session.state  # At one length, either axis fits the rows.
            assert_array_equal(saved, np.stack([x] * length, 1 - axis))
        for mask in [1, 0, 0], [1, 1, 0]:  # The second resets one shard whole.
            with pytest.raises(ValueError, match=r"only some rows.*\(5, 2\).*\(0, 2\)"):
                session.step(x, reset=mask)
        assert_array_equal(session.step(x, reset=[0, 0, 0]), 6 * x)
        assert_array_equal(session.step(x, reset=[1, 1, 1]), x)


def test_a_step_that_timed_out_has_not_grown_the_state(start, gate):
    engine = start(Growing(gate))
    session = engine.session(past(1))
    session.step(sample(2))
    gate.shut()
    while len(gate.batches) == 1:  # until one times out inside the model
        with pytest.raises(TimeoutError):
            session.step(sample(100), timeout=0.2)
    gate.open()
    assert session.step(sample(3))[0] == 6
    assert_array_equal(session.state, past(1, 2, 3))


def test_the_model_is_checked_once_for_all_lengths():
    def model(x, state):
        passes.append(len(x))
        return x + state.sum(1), torch.cat([state, x[:, None]], 1)

    passes, x = [], rows(1, 2, 3)
    with prefetch.Engine(model, device="cpu") as engine:
        session = engine.session(np.zeros((3, 0, 2)), batched=True)
        for _ in range(5):
            session.step(x)
        passes.clear()
        for length in range(40):
            session.step(x / 2**length)
            engine.session(np.zeros((3, length, 2)), batched=True).step(x)
    assert passes == [3] * 80


def test_a_new_state_whose_rows_are_in_their_place_only_by_chance_is_refused():
    def model(x, state):
        return x, torch.stack([x[:, 0], x[:, 1]])

    with prefetch.Engine(model, check=False, device="cpu") as engine:
        session = engine.session(np.zeros((2, 5)), batched=True)
        with pytest.raises(prefetch.ModelError, match="rows at axis 0"):
            session.step(rows(1, 2))


def test_filler_does_not_get_into_a_growing_state(gate):
    def model(probe, x, state):
        return probe(x).sum(1), torch.cat([state, x], 1)

    engine = prefetch.Engine(Probe(gate), forward=model, pad=0, device="cpu")
    with engine, concurrent.futures.ThreadPoolExecutor(3) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that only equal lengths share a batch
        sessions = [engine.session(np.zeros(0)) for _ in range(3)]
        gate.shut()
        steps = [pool.submit(sessions[0].step, np.ones(1))]
        gate.wait_for_pass()
        steps += [pool.submit(sessions[n].step, np.ones(n + 1)) for n in (1, 2)]
        until(lambda: engine.stats().pending == 3)
        gate.open()
        assert [step.result() for step in steps] == [1, 2, 3]
        assert [len(session.state) for session in sessions] == [1, 2, 3]


# ---- Steps that do not advance


@pytest.mark.conformance
def test_a_step_may_leave_the_state_as_it_was(start):
    session = start(Summing()).session(sample(10))
    assert [session.step(sample(1), advance=False)[0] for _ in range(2)] == [11, 11]
    assert session.state[0] == 10 and session.step(sample(2))[0] == 12
    assert session.step(sample(1), advance=False)[0] == 13
    assert session.step(sample(1), advance=False, reset=True)[0] == 11
    with pytest.raises(prefetch.ModelError):
        session.step(sample(RAISE), advance=False)
    with pytest.raises(TypeError, match="advance"):
        session.step(sample(1), advance="no")
    assert session.state[0] == 12 and session.step(sample(1))[0] == 13


@pytest.mark.anyio
async def test_an_async_step_may_leave_the_state_as_it_was():
    with prefetch.Engine(Growing(), device="cpu") as engine, engine.session(past(1)) as session:
        results = [await session.astep(sample(2), advance=x) for x in (False, True, False, True)]
        assert [result[0] for result in results] == [3, 3, 5, 5]


# ---- Setting the state


@pytest.mark.conformance
def test_a_state_that_is_set_is_gone_on_from_and_a_reset_goes_back_to_the_initial_one(start):
    session = start(Growing()).session(past(100))
    session.state = saved = past(1, 2)
    saved[:] = 0
    assert_array_equal(session.state, past(1, 2))
    assert session.step(sample(3), advance=False)[0] == session.step(sample(3))[0] == 6
    saved = session.state
    assert session.step(sample(4))[0] == 10
    session.state = saved
    with pytest.raises(prefetch.ModelError):
        session.step(sample(RAISE))
    assert session.step(sample(5))[0] == 11
    assert session.step(sample(1), reset=True)[0] == 101
    session.close()
    with pytest.raises(prefetch.ClosedError):
        session.state = saved


@pytest.mark.parametrize("max_batch", [2, 64])
def test_a_mask_resets_some_rows_of_a_state_that_was_just_set(start, max_batch):
    session = start(Summing(), max_batch=max_batch).session(rows(10, 20, 30), batched=True)
    session.state = rows(1, 2, 3)
    assert_array_equal(session.step(rows(1, 1, 1), reset=[0, 1, 1]), rows(2, 21, 31))


def test_a_state_that_does_not_fit_is_not_set(gate):
    def model(probe, x, state):
        return probe(x) + state["h"], state

    with prefetch.Engine(Probe(gate), forward=model, device="cpu") as engine:
        session = engine.session({"h": rows(1, 2, 3)}, batched=True)
        session.step(rows(0, 0, 0))
        for state, message in [
            (None, "state holds no array"),
            ({"c": rows(1, 2, 3)}, "needs the structure"),
            ({"h": np.zeros(3)}, "number of axes"),
            ({"h": rows(1, 2)}, "the session has 3 rows"),
        ]:
            with pytest.raises(prefetch.InputError, match=message):
                session.state = state
        gate.shut()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            step = pool.submit(session.step, rows(0, 0, 0))
            gate.wait_for_pass()
            with pytest.raises(RuntimeError, match="one step at a time"):
                session.state = {"h": rows(4, 5, 6)}
            gate.open()
            assert_array_equal(step.result(), rows(1, 2, 3))


@pytest.mark.parametrize("dtypes", [("float64", "float32"), ("float32", "float64")])
def test_a_state_that_is_set_may_have_other_floats_than_the_initial_one(dtypes):
    gru, x = torch.nn.GRU(2, 4, batch_first=True), torch.randn(3, 1, 2)
    saved = torch.randn(1, 3, 4)
    with prefetch.Engine(gru, device="cpu") as engine, torch.no_grad():
        session = engine.session(np.zeros((1, 3, 4), dtypes[0]), batched=True, axis=1)
        session.state = saved.numpy().astype(dtypes[1])
        saved[:, 1] = 0
        assert_allclose(session.step(x, reset=[0, 1, 0]), gru(x, saved)[0], atol=1e-6)


def test_a_state_that_is_set_reaches_the_model_with_its_keys_in_the_first_order():
    with prefetch.Engine(lambda x, s: (torch.cat(list(s.values()), 1), s), device="cpu") as engine:
        engine.session({"b": [2.0], "a": [1.0]}).step(sample(0))
        session = engine.session({"a": [0.0], "b": [0.0]})
        session.state = {"a": [3.0], "b": [4.0]}
        assert session.step(sample(0)).tolist() == [4, 3]


def test_setting_the_state_frees_the_old_one(start):
    engine = start(Tracked(), methods=["alive"])
    session, alive = engine.session(np.zeros(1234)), engine.proxy().alive
    for _ in range(3):
        session.step(0)
    session.state = np.ones(1234)
    until(lambda: alive([0]) == 0)


def appended(past, x):
    return torch.cat([past, x[:, None]], 1)


def mixing_a_cache(x, past):
    return x + past.mean(0).sum(0), appended(past, x)


def mixing_a_fixed_state(x, h):
    return x + h.mean(0), h + x


def together(sessions, samples):
    """Steps them in one batch."""

    async def main():
        return await asyncio.gather(*map(prefetch.Session.astep, sessions, samples))

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("model", "shape"), [(mixing_a_cache, (0, 3)), (mixing_a_fixed_state, (3,))]
)
def test_rows_that_mix_only_through_their_states_are_found(model, shape):
    steps = torch.arange(24.0).view(4, 2, 3)
    with prefetch.Engine(model, device="cpu") as engine:
        sessions = [engine.session(torch.zeros(shape)) for _ in range(2)]
        with pytest.warns(RuntimeWarning, match="beside other rows"):
            results = [together(sessions, samples) for samples in steps]
    for row in range(2):
        state = torch.zeros(1, *shape)
        for samples, result in zip(steps, results, strict=True):
            y, state = model(samples[row][None], state)
            assert result[row].tolist() == y[0].tolist()


def test_a_state_may_grow_past_its_number_of_rows():
    def model(x, past):
        return x, appended(past, x + torch.arange(4.0)[:, None])  # which takes only four rows

    with prefetch.Engine(model, device="cpu", check=False) as engine:
        session = engine.session(torch.zeros(4, 0, 8), batched=True)
        for _ in range(6):
            session.step(torch.ones(4, 8))
        assert session.state.shape == (4, 6, 8)


def test_a_row_is_never_tried_on_a_state_of_other_sizes():
    def model(index, table):
        return table.gather(1, index[:, None])[:, 0], table

    with prefetch.Engine(model, device="cpu") as engine:
        assert engine.session(np.arange(100.0)).step(90) == 90
        sessions = [engine.session(np.arange(5.0)) for _ in range(4)]
        assert together(sessions, range(4)) == [0, 1, 2, 3]
        assert engine.stats().batches == 2


def test_a_session_that_fails_leaves_the_others_their_precision():
    def forward(_, x, h):
        return h + x, h + x

    with prefetch.Engine(torch.nn.Linear(1, 1), forward=forward, check=False) as engine:
        session = engine.session(np.full(2, 1e9 + 1))
        session.step(np.ones(2))
        with pytest.raises(prefetch.ModelError):
            engine.session(np.zeros(3)).step(np.ones(2))
        assert float(session.step(np.ones(2))[0]) == 1e9 + 3


def test_a_state_that_takes_in_other_sessions_rows_by_broadcasting_is_refused():
    with prefetch.Engine(lambda x, h: (x, h + x), device="cpu", check=False) as engine:
        session = engine.session(np.zeros((2, 1, 5)), batched=True)
        with pytest.raises(prefetch.ModelError, match="grows with the number of rows"):
            session.step(np.ones((2, 5)))


def test_ints_that_are_set_stay_ints_beside_floats():
    with prefetch.Engine(lambda x, h: (h, h), device="cpu") as engine:
        sessions = [engine.session(np.zeros(1)) for _ in range(2)]
        sessions[0].state = np.array([2**53 + 1])
        assert int(together(sessions, [0, 1])[0][0]) == 2**53 + 1
