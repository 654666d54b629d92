"""Sessions' steps as graphs."""

import concurrent.futures

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import prefetch
from tests.cuda.support import (
    MAX_BATCH,
    WIDE,
    Counted,
    distinct,
    gpu_only,
    schedules,
    standin,
    standin_only,
)
from tests.processes.test_recurrent_policies import Policy, direct, episode, on_threads

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:prefetch")]
OPTIONS = {"max_batch": MAX_BATCH, "cuda_graphs": True}


@pytest.fixture(autouse=True)
def cat_by_copies(monkeypatch):
    """States are joined with `cat`, whose kernel does nothing on the stand-in."""

    def cat(parts, axis=0):
        if not parts[0].is_cuda:
            return plain(parts, axis)
        sizes = [len(part) for part in parts]
        whole = parts[0].new_empty((sum(sizes), *parts[0].shape[1:]))
        for target, part in zip(whole.split(sizes), parts, strict=True):
            target.copy_(part)
        return whole

    plain = torch.cat
    if standin:
        monkeypatch.setattr(torch, "cat", cat)


class Delay(Counted):
    """Answers with the sample of two steps before, and a row of its weight."""

    flipped = False

    def __init__(self, tag=0.5):
        super().__init__()
        self.tag = torch.nn.Parameter(torch.full((MAX_BATCH,), float(tag)))

    def forward(self, x, state):
        self.note_a_pass()
        older, newer = state
        return (newer if self.flipped else older, self.tag[: len(x)].clone()), (newer, x)


class Played:
    """A session of `Delay`, and what its state must be."""

    def __init__(self, handle, rows, width=4):
        self.shape = rows, width
        self.initial = self.state = distinct(-2, *self.shape), distinct(-3, *self.shape)
        self.session = handle.session(self.initial, batched=True)

    def step(self, seed, reset=False, advance=True):
        older, newer = self.initial if reset else self.state
        x = distinct(seed, *self.shape)
        y, tag = self.session.step(x, reset=reset, advance=advance)
        assert_array_equal(y, older)
        self.state = (newer, x) if advance else self.state
        return tag[0]

    def warm(self):
        for seed in 100, 101, 102:
            self.step(seed)
        return self


@pytest.mark.parametrize("width", [4, WIDE])
def test_steps_replay_at_every_size_and_each_session_keeps_its_own_state(width):
    with prefetch.Engine(Delay(), **OPTIONS) as engine:
        Played(engine, 2, width).warm()
        sessions = [Played(engine, rows, width) for rows in (1, 2, 3, 5, 8, 8)]
        with Counted.passes() as passes:
            for seed in schedules():
                for n, each in enumerate(sessions * 3):
                    each.step(20 * seed + n, reset=n == 7, advance=n != 9)
        assert not passes
        for each in sessions:
            assert_array_equal(each.session.state, each.state)


def test_sessions_that_share_a_replay_keep_their_own_states():
    def play(n):
        for step in range(10):
            sessions[n].step(10 * n + step)

    with (
        prefetch.Engine(Delay(), **OPTIONS) as engine,
        concurrent.futures.ThreadPoolExecutor(9) as pool,
    ):
        sessions = [Played(engine, 1 + n % 3).warm() for n in range(9)]
        before = engine.stats().batches
        with Counted.passes() as passes:
            steps = sum(10 * len(list(pool.map(play, range(9)))) for _ in schedules())
        assert not passes and engine.stats().batches - before < steps


def test_a_session_of_several_batches_is_captured_while_others_are_in_flight():
    with prefetch.Engine(Delay(), **OPTIONS) as engine:
        played = Played(engine, 5 * MAX_BATCH).warm()
        with Counted.passes() as passes:
            for seed in schedules():
                played.step(seed)
        assert not passes


def test_steps_follow_updates_and_frozen_weights_stay():
    with prefetch.Engine(Delay(), **OPTIONS) as engine, engine.frozen() as frozen:
        played, old = Played(engine, 4).warm(), Played(frozen, 4).warm()
        for seed in schedules():
            engine.update(Delay(seed + 1))
            with Counted.passes() as passes:
                assert played.step(seed) == seed + 1
            assert not passes
            assert old.step(seed) == 0.5


def test_a_flag_that_an_update_changes_is_not_built_in():
    learner = Delay()
    with prefetch.Engine(learner, **OPTIONS) as engine:
        played = Played(engine, 4).warm()
        learner.flipped = True
        with pytest.warns(RuntimeWarning, match="changed 'flipped', which the CUDA graphs"):
            engine.update(learner)
        assert_array_equal(played.session.step(distinct(0, 4))[0], played.state[1])


@standin_only
def test_a_step_is_one_graph_between_copies_of_its_state():
    with prefetch.Engine(Delay(), **OPTIONS) as engine:
        played = Played(engine, 4).warm()
        standin.reset_counters()
        for seed in range(10):
            played.step(seed)
        counts = standin.counters()
    # Each of the state's two leaves is gathered, loaded and kept.
    assert (counts.graph_launches, counts.device_copies) == (10, 60)
    assert counts.pageable_copies == counts.stream_syncs == counts.device_syncs == 0
    assert counts.streams_used == 1


def test_an_isolated_engine_graphs_its_steps_too():
    def model(x, state):
        return torch.full_like(x, torch.cuda.is_current_stream_capturing()), state

    # Only a replay can differ from the eager result.
    with (
        pytest.warns(RuntimeWarning, match="A replay differs"),
        prefetch.Engine(model, isolate=True, **OPTIONS) as engine,
    ):
        session = engine.session(np.zeros(4, np.float32))
        assert not np.any([session.step(x) for x in distinct(0, 4)])


@pytest.mark.parametrize("ignored", [0, 1], ids=["sample", "state"])
def test_a_graph_that_ignores_an_input_is_not_trusted(ignored):
    def model(*inputs):
        own = list(inputs)
        if torch.cuda.is_current_stream_capturing():
            own[ignored] = torch.ones_like(own[ignored])
        return own[1].clone(), own[0].clone()

    ones = np.ones((1, 4), np.float32)
    inputs = np.concatenate([ones, ones, ones, distinct(0, 4)])
    with (
        pytest.warns(RuntimeWarning, match="on a second input"),
        prefetch.Engine(model, **OPTIONS) as engine,
    ):
        session = engine.session(distinct(-2, 1)[0])
        assert_array_equal([session.step(x) for x in inputs][1:], inputs[:-1])


def test_a_state_that_grows_runs_eagerly_beside_one_that_does_not():
    def model(x, state):
        Counted.note_a_pass()
        return state.clone(), x.clone()

    with prefetch.Engine(model, **OPTIONS) as engine:
        session = engine.session(last := distinct(-1, 1, 1)[0])
        for seed, length in enumerate([2, 3, 3, 3, 3, 3, 4, 3, 3]):
            with Counted.passes() as passes:
                assert_array_equal(session.step(x := distinct(seed, 1, length)[0]), last)
            assert bool(passes) == (seed not in (4, 5, 8))
            last = x


def test_a_capture_leaves_no_trace_in_a_model_that_counts_its_passes():
    class Counting(Delay):
        count = 0

        def forward(self, x, state):
            self.count += 1
            return super().forward(x, state)

    with prefetch.Engine(model := Counting(), copy=False, **OPTIONS) as engine:
        played = Played(engine, 4)
        played.step(0), played.step(1)
    assert model.count == 2


def test_a_large_state_is_not_graphed():
    def model(x, state):
        Counted.note_a_pass()
        return x.clone(), state

    with prefetch.Engine(model, **OPTIONS) as engine, Counted.passes() as passes:
        session = engine.session(np.zeros(9 << 20, np.uint8))
        assert_array_equal([session.step(x) for x in distinct(0, 4)], distinct(0, 4))
    assert len(passes) == 4


@gpu_only
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_graphed_sessions_that_share_batches_follow_the_model(kind, recwarn):
    model, episodes = Policy(kind), [episode(kind, seed) for seed in range(64)]
    with prefetch.Engine(model, cuda_graphs=True) as engine:
        found = on_threads(engine, episodes)
    assert_allclose(found, [direct(model, *each) for each in episodes], atol=5e-3)
    # A step's warning comes on the engine's thread, where it could not fail this test.
    assert [x.message for x in recwarn if "prefetch: CUDA graph" in str(x.message)] == []
