"""Methods, constants, frozen weights and sessions on the device."""

import concurrent.futures

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import prefetch
from tests.cuda.support import GRAPHED, Tagged, distinct, gpu_only, graphs_must_hold, schedules
from tests.processes.test_recurrent_policies import Policy, direct, episode, on_threads

pytestmark = [pytest.mark.cuda, graphs_must_hold]


def test_each_method_and_constant_has_graphs_of_its_own():
    passes = []

    def choose(_, first, second, which):
        passes.append(which)
        return (second if which else first).clone()

    with prefetch.Engine(Tagged(), methods={"choose": choose}, **GRAPHED) as engine:
        for which in 0, 1:
            for x in distinct(-1, 2):
                engine.warmup(prefetch.args(x, -x, which), method="choose")
        passes.clear()
        for seed in schedules():
            x = distinct(seed, 3)
            for which in 0, 1, 2:
                assert_array_equal(
                    engine.proxy(batched=True).choose(x, -x, which), -x if which else x
                )
    assert set(passes) == {2}


def test_frozen_weights_outlive_updates_beside_graphs():
    with prefetch.Engine(Tagged(1), **GRAPHED) as engine:
        handles = [engine.frozen(Tagged(0, "cuda"))]
        for seed in schedules():
            handles.append(engine.frozen())
            engine.update(Tagged(seed + 2))
            futures = [handle.submit(distinct(seed, 1)[0]) for handle in [*handles, engine]]
            assert [future.result()["tag"][0] for future in futures] == list(range(seed + 3))


def test_a_state_stays_on_the_device():
    def delay(x, state):
        assert state.is_cuda
        return state.clone(), x.clone()

    with prefetch.Engine(delay) as engine:
        last = distinct(-1, 4)
        session = engine.session(last, batched=True)
        for seed in schedules():
            assert_array_equal(session.step(x := distinct(seed, 4)), last)
            assert_array_equal(session.state, last := x)


def test_a_state_follows_its_session_from_one_replica_to_another():
    def play(seed):
        session, inputs = engine.session(np.zeros(4)), distinct(seed, 10)
        assert_array_equal([session.step(x) for x in inputs][1:], inputs[:-1])

    devices = ["cuda:0", f"cuda:{torch.cuda.device_count() - 1}"]
    with (
        prefetch.Engine(lambda x, s: (s.clone(), x.clone()), device=devices, max_batch=1) as engine,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        for seed in schedules():
            assert len(list(pool.map(play, range(4 * seed, 4 * seed + 4)))) == 4


@gpu_only
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_sessions_that_share_batches_follow_the_model(kind):
    model, episodes = Policy(kind), [episode(kind, seed) for seed in range(64)]
    with prefetch.Engine(model) as engine:
        found = on_threads(engine, episodes)
    assert_allclose(found, [direct(model, *each) for each in episodes], atol=5e-3)


def test_text_stays_on_the_host_and_is_not_graphed():
    def model(obs):
        assert obs["x"].is_cuda
        return obs["x"].clone(), [text.upper() for text in obs["text"]]

    example = {"text": "a", "x": np.ones(4, np.float32)}
    with pytest.warns(RuntimeWarning, match="neither compiled nor graphed"):
        engine = prefetch.Engine(model, **GRAPHED | {"example": example})
    with engine:
        for seed in schedules():
            x, texts = distinct(seed, 21), ["t" * (seed + n) for n in range(21)]
            values, shouted = engine.infer({"text": texts, "x": x}, batched=True)
            assert_array_equal(values, x)
            assert shouted == [text.upper() for text in texts]


def test_a_sample_or_a_result_may_be_nothing_but_text():
    with prefetch.Engine(lambda texts: [text[::-1] for text in texts], device="cuda") as engine:
        assert engine.infer_many(["ab", "", "cde"]) == ["ba", "", "edc"]

    def spell(x):
        return [str(row[0]) for row in x.tolist()]

    with pytest.warns(RuntimeWarning, match="returns text is not graphed"):
        engine = prefetch.Engine(spell, **GRAPHED)
    with engine:
        assert engine.infer(distinct(0, 3), batched=True) == ["10000.0", "10004.0", "10008.0"]
