"""A capture beside a learner, and beside other engines."""

import concurrent.futures
import contextlib
import threading

import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from prefetch._torch import device_lock, graphs
from tests.cuda.support import GRAPHED, distinct, echo, graphs_must_hold, prove_graphs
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
    monkeypatch.setattr(graphs, "_PAUSES", (0, 0))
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


def test_a_capture_leaves_the_learners_generator_as_it_was():
    def model(x):
        if torch.cuda.is_current_stream_capturing():
            torch.rand_like(x)
        return x.clone()

    torch.rand(5, device="cuda")
    before = torch.cuda.get_rng_state()
    with prefetch.Engine(model, **GRAPHED) as engine:
        engine.infer(distinct(0, 20), batched=True)
    if torch.__version__ < "2.13":  # later graphs draw from it, each with a state of its own
        assert torch.equal(torch.cuda.get_rng_state(), before)
    assert torch.cuda.initial_seed() == int.from_bytes(before[:8].numpy().tobytes(), "little")


def test_another_engine_waits_out_a_capture(pool):
    def sampler(x):
        torch.rand_like(x)
        return x.clone()

    def call_meanwhile():
        futures.append(other.submit(distinct(0, 3), batched=True))
        gate = device_lock.lock_of(torch.device("cuda", torch.cuda.current_device()))
        until(lambda: futures[0].done() or gate._changed._waiters)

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
    monkeypatch.setattr(device_lock, "_SHORT_PASS", 0.01)
    gate = device_lock.lock_of(torch.device("cuda", torch.cuda.current_device()))
    model = Interrupted(pool, None, times=0)
    with prefetch.Engine(echo) as third, an_engine_inside_a_pass() as go:
        starting = pool.submit(prefetch.Engine, model, **GRAPHED)
        until(lambda: gate._is_barred or starting.done())
        assert_array_equal(third.infer(distinct(0, 3), batched=True, timeout=10), distinct(0, 3))
        assert not starting.done()
        go.set()
        with starting.result(PATIENCE) as engine:
            assert_replays(engine, model)


def test_two_slow_engines_can_not_take_turns_for_ever(pool, monkeypatch):
    monkeypatch.setattr(device_lock, "_SHORT_PASS", 0)
    gate, entered = device_lock.DeviceLock(), [threading.Semaphore(0) for _ in range(2)]
    leave, stop = [threading.Semaphore(0) for _ in range(2)], threading.Event()

    def engine(index):
        while not stop.is_set():
            with gate:
                entered[index].release()
                leave[index].acquire(timeout=PATIENCE)

    def capture():
        with gate.exclusive():
            stop.set()

    pool.submit(engine, 0)
    assert entered[0].acquire(timeout=PATIENCE)
    capturing = pool.submit(capture)
    until(lambda: gate._changed._waiters)
    pool.submit(engine, 1)  # it starts while only the first is barred
    assert entered[1].acquire(timeout=PATIENCE)
    leave[0].release()
    until(lambda: len(gate._working) == 1 and isinstance(gate._is_barred.__self__, frozenset))
    until(lambda: all(map(gate._is_barred, gate._working)))
    leave[1].release()
    try:
        capturing.result(10)
    finally:
        stop.set()
        for semaphore in leave:
            semaphore.release(2)


def test_a_capture_gives_up_on_an_engine_that_hangs(monkeypatch):
    monkeypatch.setattr(device_lock, "_SHORT_PASS", 0.01)
    monkeypatch.setattr(device_lock, "_LONGEST_PASS", 0.01)
    with an_engine_inside_a_pass():
        with pytest.warns(RuntimeWarning, match="another engine's pass"):
            engine = prefetch.Engine(echo, **GRAPHED)
        with engine:
            assert_array_equal(engine.infer(distinct(0, 3), batched=True), distinct(0, 3))
