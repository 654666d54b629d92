"""A stream while the weights change."""

import concurrent.futures
import itertools
import random
import threading

import pytest

from tests.support import Probe, rows, sample, until, weights

READS = [next, lambda stream: stream.get(), lambda stream: next(stream.items()).output]


@pytest.fixture(scope="module")
def engine(start_once):
    return start_once(Probe())


def source_of(kind, count):
    return rows(*range(count)) if kind == "in hand" else map(sample, range(count))


@pytest.mark.parametrize("kind", ["in hand", "an iterator"])
def test_no_result_is_older_than_the_last_update(engine, kind):
    draw, shift = random.Random(0), 0
    engine.update(weights(1))
    with engine.stream(source_of(kind, 1500)) as stream:
        until(lambda: stream.ready == 256)
        for index in range(1500):
            if index == 1 or draw.random() < 0.01:
                engine.update(weights(1, shift := shift + 10_000))
            assert draw.choice([next, next, *READS])(stream)[0] == index + shift


def test_a_client_on_this_machine_sees_its_owners_update_at_once(start_once, engine):
    owner = start_once.engines[0]
    with owner.client() as client, client.stream(rows(*[0] * 2000)) as stream:
        for shift in range(10):
            owner.update(weights(1, shift))
            assert {y[0] for y in itertools.islice(stream, 100)} == {shift}


def test_another_programs_update_is_computed_again_with_nobody_reading(start_once, engine):
    before = engine.stats().rows
    with engine.stream(rows(*[0] * 500)) as stream:
        until(lambda: stream.ready == 256)
        start_once.engines[0].update(weights(1, 77))
        until(lambda: engine.stats().rows == before + 512)
        assert stream.get()[0] == 77


@pytest.mark.parametrize("kind", ["in hand", "an iterator"])
@pytest.mark.parametrize("period", [1, 10])
def test_frequent_updates_waste_few_rows(engine, kind, period):
    engine.update(weights(1))
    before, count = engine.stats().rows, 600 if period == 10 else 200
    with engine.stream(source_of(kind, 2000), capacity=256 if period == 10 else 16) as stream:
        for index in range(count):
            if index and not index % period:
                engine.update(weights(1))
            assert next(stream)[0] == index
    assert engine.stats().rows - before <= 4 * count


def test_it_looks_ahead_in_full_again_once_updates_have_stopped(engine):
    with engine.stream(rows(*range(1000))) as stream:
        for _ in range(4):
            engine.update(weights(1))
            stream.get()
        until(lambda: stream.ready == 252)


def test_readers_get_each_element_once_under_ceaseless_updates(engine):
    def update():
        while not done.is_set():
            engine.update(weights(1))

    def read(_):
        versions, items = [], []
        while versions.append(engine.version) or (item := next(stream.items(), None)):
            assert item.version >= versions[-1] and item.output[0] == item.index
            items.append(item.index)
        return items

    engine.update(weights(1))
    stream, done = engine.stream(rows(*range(300))), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        updating = pool.submit(update)
        try:
            parts = list(pool.map(read, range(3)))
        finally:
            done.set()
    assert sorted(itertools.chain(*parts)) == list(range(300)) and not updating.exception()
