"""How an engine gets the GIL from busy threads: by a short switch interval, or from a reader."""

import contextlib
import os
import sys
import threading
import time
import warnings

import pytest

import prefetch
from tests.support import HAS_GIL, PATIENCE, until

pytestmark = [
    pytest.mark.skipif(not HAS_GIL, reason="there is no GIL to wait for"),
    pytest.mark.filterwarnings("ignore:.*waiting for the GIL", "ignore:.*use of fork"),
]
USERS = 0.003001  # which Python would make 3,000 µs if it were simply set again


@pytest.fixture(autouse=True)
def usual():
    before = sys.getswitchinterval()
    sys.setswitchinterval(USERS + 0.5e-6)
    yield sys.getswitchinterval()
    sys.setswitchinterval(before)


@contextlib.contextmanager
def a_busy_thread():
    def spin():
        while not done.is_set():
            pass

    done = threading.Event()
    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Model:
    """Gives up the GIL as an operator does. Once the interval is short, it calls `then`."""

    def __init__(self, then=lambda: None):
        self.then, self.saw = then, None

    def __call__(self, x):
        time.sleep(0.001)
        self.saw = sys.getswitchinterval()
        if self.saw < USERS / 2:
            self.then()
        return x

    def until_short(self, engine):
        until(lambda: engine.infer(0) == 0 and self.saw < USERS / 2)


def test_it_is_short_only_during_passes_and_only_beside_a_busy_thread(usual):
    with prefetch.Engine(model := Model()) as engine:
        for _ in range(20):
            engine.infer(0)
            assert model.saw == usual
        with a_busy_thread():
            model.until_short(engine)
            until(lambda: sys.getswitchinterval() == usual)
        until(lambda: engine.infer(0) == 0 and model.saw == usual)


def test_it_stays_short_for_longer_once_a_busy_thread_has_come_straight_back(usual):
    with prefetch.Engine(model := Model()) as engine:
        with a_busy_thread():
            model.until_short(engine)
        until(lambda: engine.infer(0) == 0 and model.saw == usual)
        with a_busy_thread():
            model.until_short(engine)
        for _ in range(100):
            engine.infer(0)
            assert model.saw < usual


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_it_is_put_back_after_an_error(usual, error):
    def fail():
        raise error

    with prefetch.Engine(model := Model(fail)) as engine, a_busy_thread():
        with pytest.raises(prefetch.ModelError):
            model.until_short(engine)
        until(lambda: sys.getswitchinterval() == usual)


def test_a_value_that_the_user_sets_meanwhile_stays():
    model = Model(lambda: sys.setswitchinterval(0.002))
    with prefetch.Engine(model) as engine, a_busy_thread():
        model.until_short(engine)
    assert sys.getswitchinterval() == pytest.approx(0.002)


def test_the_last_of_several_engines_puts_it_back_and_so_does_a_fork(usual):
    def hold():
        holding.set()
        assert release.wait(PATIENCE)

    holding, release = threading.Event(), threading.Event()
    slow, quick = Model(hold), Model()
    with prefetch.Engine(slow) as first, prefetch.Engine(quick) as second, a_busy_thread():
        (caller := threading.Thread(target=slow.until_short, args=(first,))).start()
        assert holding.wait(PATIENCE)
        for _ in range(10):
            quick.until_short(second)
        second.close()
        assert sys.getswitchinterval() < USERS / 2
        if not (child := os.fork()):
            os._exit(sys.getswitchinterval() != usual)
        release.set()
        caller.join()
        assert os.waitpid(child, 0)[1] == 0
    assert sys.getswitchinterval() == usual


def test_a_stream_that_keeps_waiting_for_an_idle_engine_warns():
    sys.setswitchinterval(0.1)  # far longer than the stream's four batches last
    with (
        warnings.catch_warnings(record=True) as caught,
        prefetch.Engine(lambda x: time.sleep(0.001) or x, max_batch=4) as engine,
    ):
        warnings.simplefilter("always")
        deadline, stream = time.monotonic() + PATIENCE, engine.stream(range(10**9))
        while not caught and time.monotonic() < deadline:
            stream.get(PATIENCE)  # with a time-out, it keeps the GIL until it has to wait
            ends = time.thread_time() + 0.001
            while time.thread_time() < ends:
                pass
    assert "isolate=True" in str(caught[0].message)


@pytest.mark.parametrize("source", [list, iter])
def test_a_busy_reader_lets_its_stream_be_topped_up_before_it_runs_dry(source):
    def work_without_letting_go_of_the_gil():
        end = time.perf_counter() + 0.001
        while time.perf_counter() < end:
            pass

    def is_topped_up_without_a_wait():
        with engine.stream(source(range(100)), capacity=8) as stream:
            until(lambda: stream.ready == 8)
            before = len(passes)
            for _ in range(7):
                work_without_letting_go_of_the_gil()
                next(stream)
            return len(passes) > before and stream.waits == 0

    passes = []
    sys.setswitchinterval(PATIENCE)  # so that no thread can take the GIL by force
    with prefetch.Engine(lambda x: passes.append(len(x)) or x, max_batch=2) as engine:
        until(is_topped_up_without_a_wait)
