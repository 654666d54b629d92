"""The warnings for a loop that acts on old plans. Each chunk takes a set number of steps."""

import types

import pytest

import prefetch
from prefetch._chunks import queue
from tests.support import HAS_GIL, Probe, sample, slow, until

HORIZON = 20


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, used=0.0)
    clock.perf_counter, clock.thread_time = lambda: clock.now, lambda: clock.used
    monkeypatch.setattr(queue, "time", clock)
    return clock


def advice_after(gate, clock, recwarn, takes, busy=0, isolate=False, **options):
    with prefetch.Engine(Probe(gate, horizon=HORIZON), device="cpu", isolate=isolate) as engine:
        actions, asked = engine.chunks(**options), None
        actions.step(sample(0))
        gate.shut()
        for step in range(1, 250):
            if asked and actions._timeline.now == asked.start + takes:
                gate.let_one_through()
                until(lambda asked=asked: asked.call.ticket.reply)
            clock.now, clock.used = clock.now + 100, clock.used + 100 * busy
            actions.step(sample(step))
            (asked,) = actions._timeline.requests or [None]
        gate.open()
    return [str(each.message) for each in recwarn if each.filename == __file__]


@pytest.mark.parametrize(
    ("loop", "fix"),
    [
        ({"takes": 2}, None),
        ({"takes": 11, "on_empty": "hold", "delay": 3}, "longer chunks"),
        ({"takes": 4, "busy": 0.5}, "isolate=True" if HAS_GIL else None),
        slow({"takes": 4, "busy": 0.5, "isolate": True}, None),
        ({"takes": 1, "busy": 1}, None),
        ({"takes": 11, "on_empty": "hold"}, "longer chunks"),
    ],
)
def test_it_warns_once_and_names_the_fix(gate, clock, recwarn, loop, fix):
    advice = advice_after(gate, clock, recwarn, **loop)
    assert [fix in text for text in advice] == [True] if fix else not advice
