"""The timeline against a model that keeps one dict of step -> action for each environment."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from prefetch._chunks.timeline import Schedule, Timeline


def chunk_for(step, horizon, episodes):
    """Each action says which step it is for, which step asked for it, and in which episode."""
    return [np.array([[(step + i, step, e) for i in range(horizon)] for e in episodes], float)]


class Loop:
    """A control loop whose chunks take given numbers of steps, unless a step waits for one."""

    def __init__(self, environments, refill_at, delay, blend, horizon, latencies):
        self.timeline = Timeline.empty(Schedule(refill_at, delay), environments)
        self.blend, self.horizon, self.latencies = blend, horizon, iter(latencies)
        self.episodes = np.zeros(environments, int)
        self.asked, self.waited = [], []

    def step(self):
        timeline, now = self.timeline, self.timeline.now
        while True:
            for request in timeline.requests:
                if (call := request.call).arrival <= now and timeline.accepts(request):
                    timeline = timeline.with_chunk(request, call.chunk, request.start, self.blend)
            if request := timeline.next_request():
                chunk = chunk_for(now, self.horizon, self.episodes)
                call = SimpleNamespace(arrival=now + max(1, next(self.latencies, 1)), chunk=chunk)
                self.asked.append(now)
                timeline = timeline.with_request(replace(request, call=call))
            needed = list(filter(timeline.needs, timeline.requests))
            if not needed:
                (action,), version, self.timeline = timeline.play(pytest.fail)
                assert version == action[:, 1].min() or self.blend != 1
                return action
            self.waited.append(now)
            for request in needed:
                request.call.arrival = now

    def reset(self, mask):
        self.episodes += mask
        self.timeline = self.timeline.restarted(mask)


def simple_model(horizon, refill_at, blend, latencies, steps):
    """For each step, which steps asked for its action, blended."""
    plan, flight, played, latencies = {}, None, [], iter(latencies)
    for now in range(steps):

        def land(start, now=now):
            for step in range(now, start + horizon):
                plan[step] = (1 - blend) * plan[step] + blend * start if step in plan else start

        asked_now = False
        while True:
            if flight and (flight[1] <= now or now not in plan):
                land(flight[0])
                flight = None
            if not flight and (not plan or (len(plan) <= refill_at and not asked_now)):
                flight, asked_now = (now, now + max(1, next(latencies, 1))), True
            if now in plan:
                break
        played.append(plan.pop(now))
    return played


LATENCIES = st.lists(st.integers(0, 14), max_size=30)


@given(st.integers(1, 12), st.integers(0, 12), st.sampled_from([0.0, 0.25, 1.0]), LATENCIES)
def test_one_environment_plays_what_the_simple_model_plays(horizon, refill_at, blend, latencies):
    loop = Loop(1, refill_at, None, blend, horizon, latencies)
    actions = np.array([loop.step()[0] for _ in range(50)])
    assert actions[:, 0] == pytest.approx(range(50))
    assert actions[:, 1] == pytest.approx(simple_model(horizon, refill_at, blend, latencies, 50))


RESETS = st.dictionaries(st.integers(0, 49), st.lists(st.booleans(), min_size=3, max_size=3))


def play(refill_at, delay, blend, horizon, latencies, resets):
    loop, actions = Loop(3, refill_at, delay, blend, horizon, latencies), []
    for step in range(50):
        if step in resets:
            loop.reset(np.array(resets[step]))
        actions.append(loop.step())
        assert actions[-1][:, 0] == pytest.approx([step] * 3)
        assert actions[-1][:, 2] == pytest.approx(loop.episodes)
    return np.array(actions)


@given(st.integers(1, 12), st.sampled_from([None, 0, 3, 0.5, 1.0]), LATENCIES, RESETS)
def test_every_action_is_for_its_step_and_its_episode(horizon, refill_at, latencies, resets):
    actions = play(refill_at, None, 0.5, horizon, latencies, resets)
    assert (actions[..., 0] - actions[..., 1] < horizon).all()


@given(st.integers(0, 5), st.integers(1, 5), LATENCIES, LATENCIES, RESETS)
def test_with_a_delay_the_latencies_make_no_difference(delay, spare, one, other, resets):
    horizon = 2 * delay + spare
    runs = [play(None, delay, 1.0, horizon, each, resets) for each in (one, other)]
    np.testing.assert_array_equal(*runs)


def test_a_latency_spike_leaves_no_mark():
    loop = Loop(1, None, None, 1.0, 30, [4] * 6 + [25] + [4] * 100)
    estimates = []
    for _ in range(600):
        loop.step()
        estimates.append(loop.timeline.expected_delay())
    assert set(estimates) == {None, 4}
    assert len(loop.waited) == 2  # the first chunk, and the spike itself


def test_a_model_that_stays_slower_is_soon_asked_earlier():
    loop = Loop(1, None, None, 1.0, 30, [2] * 6 + [9] * 100)
    for _ in range(600):
        loop.step()
    assert loop.timeline.expected_delay() == 9 and max(loop.waited) < 300


@pytest.mark.parametrize("latency", [1, 5])
def test_auto_asks_once_a_fifth_has_been_played(latency):
    loop = Loop(1, None, None, 1.0, 30, [latency] * 50)
    for _ in range(30):
        loop.step()
    assert loop.asked == [0, 6, 12, 18, 24]
