"""The timers that decide how long a stream's partial batch waits. No channel affects them."""

import queue
import threading

import pytest

import prefetch
from prefetch._stream import batcher
from tests.support import PATIENCE, Probe, sample, until


@pytest.fixture
def engine(gate):
    with prefetch.Engine(Probe(gate), max_batch=4, device="cpu") as engine:
        yield engine


def lengthen(monkeypatch, *holds):
    for name in holds or ("_BRIEFLY", "_STALL", "_LONGEST"):
        monkeypatch.setattr(batcher, name, 1000)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_source_with_a_length_is_held_for_full_batches(engine, gate, monkeypatch, workers):
    def prepare(element):
        """Each comes only while the reader waits, and after the service has had its turn."""
        until(lambda: stream and stream._buffer.readers)
        service.call((done := threading.Event()).set)
        return done.wait() and sample(element)

    lengthen(monkeypatch, "_STALL", "_LONGEST")
    monkeypatch.setattr(batcher, "_BRIEFLY", 0)
    stream = None
    service = engine.stats() and engine._channel.service
    stream = engine.stream(range(11), prepare=prepare, workers=workers)
    assert [y[0] for y in stream] == list(range(11)) and list(map(len, gate.batches)) == [4, 4, 3]


@pytest.mark.parametrize("limit", ["_STALL", "_LONGEST", "timeout"])
def test_even_a_source_with_a_length_is_not_held_for_ever(engine, monkeypatch, limit):
    lengthen(monkeypatch, *{"_STALL", "_LONGEST"} - {limit})
    release = threading.Event()
    stream = engine.stream([0, 1], prepare=lambda x: sample(x and release.wait()))
    assert stream.get(PATIENCE if limit == "timeout" else None)[0] == 0
    release.set()


def test_elements_that_cannot_be_joined_end_the_stream_with_an_error(engine, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(batcher.Rows, "stacked", out_of_memory)
    source = queue.SimpleQueue()
    source.put(1)  # a partial batch, which the service sends
    with pytest.raises(prefetch.BrokenError, match="MemoryError"):
        engine.stream(iter(source.get, None)).get(PATIENCE)
    source.put(None)


@pytest.mark.parametrize("reader_waits", [False, True])
def test_a_live_source_is_held_briefly_unless_readers_have_enough(
    engine, monkeypatch, reader_waits
):
    def source():
        until(lambda: not reader_waits or (stream and stream._buffer.readers))
        yield sample(1)
        release.wait()

    lengthen(monkeypatch, "_STALL", "_LONGEST")
    release, stream = threading.Event(), None
    stream = engine.stream(source())
    until(lambda: reader_waits or stream.ready)
    assert stream.get()[0] == 1
    release.set()


@pytest.mark.parametrize("sized", [False, True])
def test_a_source_that_awaits_its_own_results_is_soon_held_no_more(engine, monkeypatch, sized):
    def prepare(_):
        until(lambda: stream and stream._buffer.readers and not answers.empty())
        return answers.get() + 1

    answers, stream = queue.SimpleQueue(), None
    answers.put(sample(0))
    stream = engine.stream(range(10) if sized else iter(range(10)), prepare=prepare)
    for expected in range(1, 11):
        answers.put(answer := stream.get())
        assert answer[0] == expected
        lengthen(monkeypatch)


def test_a_streams_burst_is_one_request(monkeypatch):
    monkeypatch.setattr("prefetch._stream.batcher._STALL", PATIENCE)
    monkeypatch.setattr("prefetch._stream.batcher._BRIEFLY", PATIENCE)
    with prefetch.Engine(Probe(), max_batch=8, device="cpu") as engine:
        channel, counts = engine._channel, []
        post = channel.post
        channel.post = lambda request, to: counts.append(request.rows.count) or post(request, to)
        stream = engine.stream(map(sample, range(20)))
        until(lambda: stream.ready == 20)
        assert counts == [8, 8, 4] and [y[0] for y in stream] == list(range(20))
