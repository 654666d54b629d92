"""A capture beside a learner, and beside other engines."""

import concurrent.futures
import contextlib
import threading

import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import GRAPHED, distinct, echo, graphs_must_hold, prove_graphs
from tests.internals import an_engine_waits_for_the_device, override
from tests.support import PATIENCE, until

pytestmark = [pytest.mark.cuda, graphs_must_hold]


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield pool


class Interrupted:
    """Echoes. In its first captures, it has another thread do something, and waits for that."""

    def __init__(self, pool, action, times):
        self.pool, self.action, self.times = pool, action, times
        self.passes = 0

    def __call__(self, x):
        self.passes += 1
        if self.times and torch.cuda.is_current_stream_capturing():
            self.times -= 1
            self.pool.submit(self.action).exception(PATIENCE)
        return x.clone()


def assert_replays(engine, model):
    prove_graphs(engine)
    before = model.passes
    assert_array_equal(engine.infer(distinct(0, 21), batched=True), distinct(0, 21))
    assert model.passes == before


def test_a_spoiled_capture_is_tried_again(pool):
    model = Interrupted(pool, torch.cuda.synchronize, times=2)
    with prefetch.Engine(model, **GRAPHED) as engine:
        assert model.times == 0
        assert_replays(engine, model)
    torch.rand(1, device="cuda")


def test_after_too_many_spoiled_captures_a_later_warmup_succeeds(pool, monkeypatch):
    override(monkeypatch, seconds_between_tries_at_a_capture=(0, 0))
    model = Interrupted(pool, torch.cuda.synchronize, times=3)
    with pytest.warns(RuntimeWarning, match=r"synchronize\(\).*warmup\(\).*isolate=True"):
        engine = prefetch.Engine(model, **GRAPHED)
    with engine:
        assert_array_equal(engine.infer(distinct(0, 3), batched=True), distinct(0, 3))
        engine.warmup(GRAPHED["example"])
        assert_replays(engine, model)


def test_a_spoiled_capture_harms_no_earlier_graph_that_samples(pool):
    def sampler(x):
        torch.rand_like(x)
        return model(x)

    model = Interrupted(pool, torch.cuda.synchronize, times=0)
    with prefetch.Engine(sampler, **GRAPHED) as engine:
        model.times = 1
        engine.warmup(distinct(0, 1, 6)[0])
        assert_replays(engine, model)


def test_captures_and_replays_leave_the_learners_generator_as_it_was():
    def model(x):
        if torch.cuda.is_current_stream_capturing():
            torch.rand_like(x)
        return x.clone()

    torch.rand(5, device="cuda")
    before = torch.cuda.get_rng_state()
    with prefetch.Engine(model, **GRAPHED) as engine:
        engine.infer(distinct(0, 20), batched=True)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_another_engine_waits_out_a_capture(pool):
    def sampler(x):
        torch.rand_like(x)
        return x.clone()

    def call_meanwhile():
        futures.append(other.submit(distinct(0, 3), batched=True))
        until(lambda: futures[0].done() or an_engine_waits_for_the_device())

    futures = []
    with prefetch.Engine(sampler) as other:
        model = Interrupted(pool, call_meanwhile, times=1)
        with prefetch.Engine(model, **GRAPHED) as engine:
            assert_replays(engine, model)
        assert_array_equal(futures[0].result(), distinct(0, 3))
        assert other.stats().batches == 1


@contextlib.contextmanager
def an_engine_inside_a_pass():
    inside, go = threading.Event(), threading.Event()

    def model(x):
        inside.set()
        go.wait(PATIENCE)
        return x.clone()

    with prefetch.Engine(model) as engine:
        engine.submit(distinct(0, 1)[0])
        assert inside.wait(PATIENCE)
        try:
            yield go
        finally:
            go.set()


def test_a_capture_waits_for_a_slow_engine_and_holds_up_no_third(pool, monkeypatch):
    override(monkeypatch, seconds_that_a_capture_holds_up_others=0.01)
    model = Interrupted(pool, None, times=0)
    with prefetch.Engine(echo) as third, an_engine_inside_a_pass() as go:
        starting = pool.submit(prefetch.Engine, model, **GRAPHED)
        until(lambda: an_engine_waits_for_the_device() or starting.done())
        assert_array_equal(third.infer(distinct(0, 3), batched=True, timeout=10), distinct(0, 3))
        assert not starting.done()
        go.set()
        with starting.result(PATIENCE) as engine:
            assert_replays(engine, model)


def test_a_capture_gives_up_on_an_engine_that_hangs(monkeypatch):
    override(monkeypatch, seconds_that_a_capture_holds_up_others=0.01)
    override(monkeypatch, seconds_that_a_capture_waits_for_a_pass=0.01)
    with an_engine_inside_a_pass():
        with pytest.warns(RuntimeWarning, match="another engine's pass"):
            engine = prefetch.Engine(echo, **GRAPHED)
        with engine:
            assert_array_equal(engine.infer(distinct(0, 3), batched=True), distinct(0, 3))
