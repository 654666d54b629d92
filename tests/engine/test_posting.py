"""A user's thread only posts, so wherever it stands still, everybody else goes on."""

import concurrent.futures
import itertools
import sys
from pathlib import Path

import pytest

import prefetch
from tests.internals import is_asleep, lock_of
from tests.moments import moments
from tests.support import PATIENCE, Probe, rows, sample, until, weights

PACKAGE = str(Path(prefetch.__file__).parent)
CALLS = {
    "infer": lambda engine: engine.infer(sample(1)),
    "stats": lambda engine: engine.stats(),
    "update": lambda engine: engine.update(weights(1)),
    "cancel": lambda engine: engine.submit(sample(2)).cancel(),
    "hint": lambda engine: engine.prefetch(sample(3)),
    "stream": lambda engine: list(engine.stream([sample(4)] * 3, capacity=2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_others_are_answered_while_a_caller_stands_at_any_point(name):
    values, answered = itertools.count(100), []

    def stand_still(frame, event, _):
        if frame.f_code.co_filename.startswith(PACKAGE) and len(answered) < 400:
            value = next(values)
            other = pool.submit(lambda: (engine.infer(sample(value))[0], engine.stats()))
            answered.append(other.result(PATIENCE)[0] == value)

    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        prefetch.Engine(Probe(), cache="1MiB", device="cpu") as engine,
    ):
        for _ in range(2):  # the second time, a hit where there can be one
            sys.setprofile(stand_still)
            try:
                CALLS[name](engine)
            finally:
                sys.setprofile(None)
        until(lambda: engine.stats().pending == 0)
    assert len(answered) > 10 and all(answered)


@pytest.mark.parametrize("through_a_client", [False, True])
def test_a_handlers_call_is_answered_wherever_it_interrupts_the_waking_of_an_idle_engine(
    through_a_client,
):
    def handler(number, frame):
        assert handle.submit(sample(2)).result(PATIENCE)[0] == 2

    with prefetch.Engine(Probe(), device="cpu") as engine, engine.client() as client:
        handle = client if through_a_client else engine
        handle.infer(sample(0))
        for moment in moments():
            until(lambda: is_asleep(handle))
            assert moment.run(lambda: handle.submit(sample(1)), handler).result(PATIENCE)[0] == 1


def test_a_future_whose_lock_its_user_holds_keeps_no_other_engine_waiting(gate):
    with prefetch.Engine(Probe(gate), device="cpu") as one, prefetch.Engine(Probe()) as other:
        future = gate.occupy(one)
        with lock_of(future):  # `concurrent.futures.wait` keeps it after a Ctrl-C
            gate.open()
            until(lambda: one.stats().pending == 0)
            later = other.submit(sample(1))
            assert concurrent.futures.wait([later], PATIENCE).done == {later}
        assert future.result(PATIENCE)[0] == 1000


def test_submit_counts_the_rows_of_a_call_that_the_engine_has_yet_to_see(gate):
    with prefetch.Engine(Probe(gate), max_pending=10, device="cpu") as engine:
        gate.occupy(engine)
        actions = engine.chunks(batched=True)
        with pytest.raises(TimeoutError):
            actions.step(rows(*range(9)), timeout=0)  # Its request stays.
        with pytest.raises(TimeoutError):
            engine.submit(sample(1), timeout=0)
        gate.open()


def test_a_submit_that_has_timed_out_never_runs_whenever_room_comes(gate):
    def make_room(number, frame):
        gate.open()
        first.result(PATIENCE)
        until(lambda: engine.stats().pending == 0)

    with prefetch.Engine(Probe(gate), max_pending=1, device="cpu") as engine:
        for value, moment in enumerate(moments()):
            first = gate.occupy(engine)
            try:
                future = moment.run(
                    lambda x=value: engine.submit(sample(x), timeout=1e-4), make_room
                )
            except TimeoutError:
                future = None
            make_room(None, None)
            assert (value in gate.seen) == (future is not None), moment.where
