"""A blocking call that is its client's only one, and so takes the short path to the engine."""

import os

import pytest

from tests.internals import (
    is_on_the_short_path,
    lone,
    override,
    record_sent_requests,
    refuse_short_paths,
)
from tests.processes.test_shared_memory import mapped, shared_bytes
from tests.support import PATIENCE, Probe, linux_only, sample, until

pytestmark = [linux_only, pytest.mark.parametrize("start", ["client"], indirect=True)]
with_and_without_a_cache = pytest.mark.parametrize("cache", [0, "16MiB"])
LARGE = 150_000  # the width of a sample of 600 kB


@pytest.fixture
def general(monkeypatch):
    """Gains an item for each request that does not take the short path."""
    return record_sent_requests(monkeypatch)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@with_and_without_a_cache
@pytest.mark.parametrize(
    ("width", "options"),
    [(2, {"timeout": PATIENCE}), (2, {"key": "k"}), (LARGE, {})],
    ids=["timeout", "key", "600 kB"],
)
def test_it_takes_the_short_path(start, general, cache, width, options):
    client = start(Probe(), cache=cache)
    client.infer(sample(0, width))  # The first large sample shows the engine the client's memory.
    lone(client)
    general.clear()
    for _ in range(3):
        assert client.infer(sample(1, width), **options).tolist() == [1] * width
    assert general == [] and is_on_the_short_path(client)


def test_a_sessions_later_steps_take_the_short_path(start, general):
    client = start(lambda x, total: (total + x, total + x))
    session = client.session(sample(0))
    session.step(sample(1))
    lone(client)
    general.clear()
    assert [session.step(sample(1))[0] for _ in range(3)] == [2, 3, 4]
    assert session.step(sample(1), reset=True, timeout=PATIENCE)[0] == 1
    assert general == [] and is_on_the_short_path(client)


@with_and_without_a_cache
def test_one_that_times_out_while_it_waits_never_reaches_the_model(start, gate, general, cache):
    client = lone(start(Probe(gate), cache=cache))
    gate.occupy(start.engines[0])
    with pytest.raises(TimeoutError):
        client.infer(sample(7), timeout=0.01)
    assert general == []
    until(lambda: client.stats().pending == 1)
    gate.open()
    assert [client.infer(sample(value))[0] for value in (8, 9)] == [8, 9]
    assert gate.seen == [1000, 8, 9] and is_on_the_short_path(client)


def test_the_answer_to_one_that_times_out_in_its_pass_goes_to_no_later_call(start, gate, general):
    def has_timed_out_in_its_pass():
        with pytest.raises(TimeoutError):
            lone(client).infer(sample(7), timeout=0.02)
        return gate.seen

    client = start(Probe(gate))
    gate.shut()
    until(has_timed_out_in_its_pass)
    assert general == []
    gate.open()
    start.engines[0].infer(sample(1))  # The late answer has been sent by then.
    assert [client.infer(sample(value))[0] for value in (8, 9)] == [8, 9]


@with_and_without_a_cache
def test_large_ones_that_time_out_leak_nothing(start, gate, general, cache, monkeypatch):
    override(monkeypatch, seconds_until_idle_memory_is_freed=0.02)
    client = start(Probe(gate), cache=cache)
    client.infer(sample(1, LARGE))
    lone(client)
    descriptors_before, mapped_before = descriptors(), mapped()
    gate.occupy(start.engines[0])
    general.clear()
    for value in range(2, 22):
        with pytest.raises(TimeoutError):
            lone(client).infer(sample(value, LARGE), timeout=0.001)
    assert general == []
    until(lambda: client.stats().pending == 1)
    gate.open()
    assert client.infer(sample(22))[0] == 22 and gate.seen == [1, 1000, 22]
    until(lambda: shared_bytes(client) == 0)
    until(lambda: descriptors() <= descriptors_before and mapped() <= mapped_before)


@pytest.mark.parametrize("key", [None, "k"])
def test_a_cache_hit_is_answered_while_a_pass_is_held(start, gate, general, key):
    client = lone(start(Probe(gate), cache="1MiB"))
    client.infer(sample(1), key=key)
    running = gate.occupy(start.engines[0])
    assert client.infer(sample(1), key=key, timeout=PATIENCE)[0] == 1
    assert general == [] and client.stats().hits == 1 and not running.done()


def test_a_caller_whose_short_path_is_refused_still_gets_its_answers(start, gate, monkeypatch):
    refusals = refuse_short_paths(monkeypatch)
    client, values = lone(start(Probe(gate))), list(range(10))
    assert [client.infer(sample(value), timeout=PATIENCE)[0] for value in values] == values
    assert gate.seen == values and len(refusals) == 1
