"""A user's thread only posts, so wherever it stands still, everybody else goes on."""

import concurrent.futures
import itertools
import sys
from pathlib import Path

import pytest

import prefetch
from tests.support import PATIENCE, Probe, sample, until, weights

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
