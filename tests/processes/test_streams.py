"""Long streams from another process, whose batches go through shared memory."""

import concurrent.futures
import itertools
import os
import signal

import numpy as np
import pytest

import prefetch
from tests import support
from tests.internals import has_open_calls, override, record_sent_requests
from tests.support import PATIENCE, Probe, linux_only, rows, sample, until

pytestmark = linux_only


@pytest.fixture
def engine(gate):
    with prefetch.Engine(Probe(gate), max_batch=2, device="cpu") as engine:
        yield engine
        gate.open()


def under_way(client, gate, source):
    """A stream that has left the general path, and holds eight results."""
    stream = client.stream(source)
    assert [y[0] for y in itertools.islice(stream, 20)] == list(range(20))
    until(lambda: stream.ready == 8)
    gate.shut()
    return stream


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"a": x, "b": x[:1].astype(int)}])
def test_only_a_first_streams_first_batches_take_the_general_path(monkeypatch, kind, wrap):
    sent, samples = record_sent_requests(monkeypatch), [wrap(sample(n)) for n in range(203)]
    override(monkeypatch, seconds_to_fill_a_batch=1000)
    with prefetch.Engine(lambda x: x, max_batch=4) as engine, engine.client() as client:
        for _ in range(3):
            with client.stream(kind(samples)) as stream:
                np.testing.assert_equal(list(stream), samples)
            until(lambda: not has_open_calls(client))
    assert sent == [4] * 4


def test_odd_samples_and_odd_results_come_in_their_place(engine):
    values = list(range(60))
    values[30], values[41] = support.RAISE, support.OTHER_STRUCTURE
    samples = [sample(value, 3 if value == 50 else 2) for value in values]
    with engine.client() as client:
        items = list(client.stream(samples).items())
    assert [x.index for x in items if x.error] == [30]
    assert [x.index for x in items if isinstance(x.output, dict)] == [40, 41]
    for item in items[:30] + items[31:40] + items[42:]:
        assert item.output.tolist() == item.input.tolist()


def test_the_batch_that_a_reader_waits_for_counts_as_direct(engine, gate):
    with engine.client() as client, concurrent.futures.ThreadPoolExecutor() as pool:
        stream = under_way(client, gate, rows(*range(100)))
        gate.occupy(engine)
        other = engine.stream(rows(500, 501))
        until(lambda: engine.stats().pending == 3)
        assert len(list(itertools.islice(stream, 8))) == 8
        with pytest.raises(TimeoutError):
            stream.get(0)
        until(lambda: engine.stats().pending == 11)
        reader, passes = pool.submit(stream.get), len(gate.batches)
        gate.open()
        assert reader.result(PATIENCE)[0] == 28 and other.get()[0] == 500
        assert gate.batches[passes : passes + 2] == [[28, 29], [500, 501]]


@pytest.mark.parametrize("what", ["stream", "client"])
def test_closing_withdraws_what_has_not_been_computed(engine, gate, what):
    with engine.client() as client:
        stream = under_way(client, gate, rows(*range(100)))
        gate.occupy(engine)
        assert len(list(itertools.islice(stream, 8))) == 8
        until(lambda: engine.stats().pending == 9)
        {"stream": stream, "client": client}[what].close()
        until(lambda: engine.stats().pending == 1)


def test_an_update_withdraws_what_is_sent_again(engine, gate):
    with engine.client() as client:
        stream = under_way(client, gate, rows(*range(100)))
        gate.occupy(engine)
        assert len(list(itertools.islice(stream, 6))) == 6
        until(lambda: engine.stats().pending == 7)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            update = pool.submit(engine.update, support.weights(1, 1000))
            while not concurrent.futures.wait([update], 0.05).done:
                gate.let_one_through()
        asked = until(lambda: (stats := engine.stats()).requests > 36 and stats)
        until(lambda: engine.stats().pending <= 8 + 2)  # with the pass that is held
        gate.open()
        assert [y[0] for y in stream] == list(range(1026, 1100)) and asked.version == 1


@pytest.mark.slow
def test_a_reader_learns_that_the_engines_process_has_died(gate):
    with prefetch.Engine(Probe(gate), max_batch=2, device="cpu", isolate=True) as engine:
        stream = under_way(engine, gate, rows(*range(100)))
        assert len(list(itertools.islice(stream, 8))) == 8
        with concurrent.futures.ThreadPoolExecutor() as pool:
            reader = pool.submit(stream.get)
            os.kill(gate.pid, signal.SIGKILL)
            assert isinstance(reader.exception(PATIENCE), prefetch.BrokenError)


def test_many_streams_leave_no_descriptors_behind():
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    def read(width):
        with client.stream([sample(1, width)] * 100) as stream:
            assert len(list(itertools.islice(stream, 50 + 50 * (width % 2)))) >= 50

    with prefetch.Engine(Probe(), max_batch=2) as engine, engine.client() as client:
        read(1)
        before = descriptors()
        for width in range(2, 40):
            read(width)
        until(lambda: descriptors() <= before + 2)
