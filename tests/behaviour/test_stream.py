import concurrent.futures
import gc
import itertools
import threading

import anyio
import numpy as np
import pytest

import prefetch
from tests import support
from tests.internals import busy_stream_threads
from tests.support import PATIENCE, Probe, rows, sample, until


@pytest.fixture(scope="module")
def engine(start_once):
    return start_once(Probe(), max_batch=4)


class Counting:
    def __init__(self):
        self.taken = 0
        self.threads = set()

    def __iter__(self):
        while True:
            self.threads.add(threading.current_thread())
            self.taken += 1
            yield sample(self.taken - 1)


def test_fills_to_capacity_and_tops_up(engine):
    source = Counting()
    with engine.stream(source) as stream:
        until(lambda: stream.ready == 16)
        assert source.taken == 16
        assert [stream.get()[0] for _ in range(4)] == [0, 1, 2, 3]
        until(lambda: stream.ready == 16)
        assert source.taken == 20 and stream.waits == 0 and "16/16 ready" in repr(stream)
    assert len(source.threads) == 1 and threading.current_thread() not in source.threads
    with pytest.raises(prefetch.ClosedError):
        stream.get()


@pytest.mark.parametrize("capacity", [1, 3, None])
def test_many_consumers_get_each_result_once(engine, capacity):
    stream = engine.stream(range(200), prepare=sample, capacity=capacity)
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        parts = list(pool.map(lambda _: [y[0] for y in stream], range(5)))
    assert sorted(itertools.chain(*parts)) == list(range(200))
    assert all(part == sorted(part) for part in parts)
    with pytest.raises(prefetch.EndOfStream):
        stream.get()


def test_batched(engine):
    batches = [rows(1, 2), rows(*range(11)), rows(5)[:0]]
    assert [y.tolist() for y in engine.stream(batches, batched=True)] == [
        x.tolist() for x in batches
    ]


def troubled():
    yield from [1, support.RAISE, "bad", None, StopIteration, 2]
    raise OSError("the disk is gone")


def prepare(element):
    if element is StopIteration:
        raise StopIteration
    return element if element is None else sample(element)


def test_failures_come_in_their_place(engine):
    stream = engine.stream(troubled(), prepare=prepare)
    assert next(stream)[0] == 1
    for error in prefetch.ModelError, ValueError, prefetch.InputError, RuntimeError:
        with pytest.raises(error):
            next(stream)
    assert next(stream)[0] == 2
    with pytest.raises(OSError, match="disk"):
        next(stream)
    assert list(stream) == []


def test_items(engine):
    elements = [(1, "one"), (support.RAISE, "bad"), ("x", "worse")]
    good, bad, worse = engine.stream(elements, prepare=lambda pair: sample(pair[0])).items()
    assert (good.index, good.output[0], good.version, good.error) == (0, 1, 0, None)
    assert good.input is elements[0] and bad.output is None and worse.index == 2
    assert isinstance(bad.error, prefetch.ModelError) and isinstance(worse.error, ValueError)


def test_a_blocked_source_holds_back_nothing(engine):
    release = threading.Event()

    def source():
        yield sample(1)
        release.wait()

    stream = engine.stream(source())
    assert stream.get(PATIENCE)[0] == 1
    waits = stream.waits
    with pytest.raises(TimeoutError):
        stream.get(0.01)
    assert stream.waits == waits + 1 and stream.wait_time >= 0.01
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reader = pool.submit(stream.get)
        stream.close()
        assert isinstance(reader.exception(PATIENCE), prefetch.ClosedError)
    release.set()


def test_a_stream_that_nothing_refers_to_closes_itself(engine):
    released = threading.Event()

    def source():
        try:
            yield from Counting()
        finally:
            released.set()

    items = engine.stream(source()).items()
    gc.collect()
    assert [next(items).index for _ in range(40)] == list(range(40))
    del items
    until(released.is_set)  # without a GIL, the source's maker has to be awake to free it


@pytest.mark.quick_on("in-process")
def test_the_thread_count_stays_flat(start):
    engine = start(Probe(), max_batch=4)

    def read_once(source):
        with engine.stream(source, capacity=1) as stream:
            stream.get()
        until(lambda: not busy_stream_threads(engine))  # `close` does not wait for the feeder

    read_once(Counting())  # A client starts its own threads on first use.
    before, sources = threading.active_count(), [Counting() for _ in range(1000)]
    for source in sources:
        read_once(source)
    assert threading.active_count() <= before + 4
    assert len(set.union(*(source.threads for source in sources))) <= before + 4


@pytest.mark.parametrize("option", [{"capacity": 0}, {"prepare": 1}, {"max_staleness": -1}])
def test_bad_arguments(engine, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        engine.stream([], **option)
    with pytest.raises(TypeError, match="not iterable"):
        engine.stream(5)


@pytest.mark.anyio
async def test_async_source_and_consumers(engine):
    async def source():
        for value in range(100):
            yield value

    stream, got = engine.stream(source(), prepare=sample, capacity=3), []
    with pytest.raises(RuntimeError, match="async for"):
        stream.get()

    async def consume():
        async for item in stream.items():
            got.append(item.output[0])

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(consume)
    assert got == list(range(100))
    assert [y[0] async for y in engine.stream(rows(1, 2))] == [1, 2]


@pytest.mark.anyio
async def test_cancelling_a_read_loses_nothing_and_closing_cancels_the_source(engine):
    release, cancelled = anyio.Event(), anyio.Event()

    async def source():
        await release.wait()
        yield sample(1)
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async with engine.stream(source()) as stream:
        with anyio.move_on_after(0.01):
            await stream.aget()
        release.set()
        assert (await stream.aget())[0] == 1
    await cancelled.wait()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_stream_outlives_the_loop_of_its_source_with_an_error(engine, backend):
    async def source():
        yield await anyio.sleep_forever()

    async def open_it():
        return engine.stream(source())

    with pytest.raises(prefetch.ClosedError, match="loop ended"):
        anyio.run(open_it, backend=backend).get(PATIENCE)


def test_a_waiting_reader_counts_as_direct_for_one_batch(start, gate):
    engine = start(Probe(gate), max_batch=2)
    gate.occupy(engine)
    idle = engine.stream(rows(10, 11))
    until(lambda: engine.stats().pending == 3)
    read = engine.stream(rows(20, 21, 22, 23))
    until(lambda: engine.stats().pending == 7)
    with pytest.raises(TimeoutError):
        read.get(0)
    engine.submit(rows(30, 31), batched=True)
    until(lambda: engine.stats().pending == 9)
    gate.open()
    until(lambda: idle.ready == 2 and read.ready == 4)
    assert gate.batches[1:] == [[20, 21], [30, 31], [10, 11], [22, 23]]


@pytest.mark.conformance
def test_max_staleness(start):
    engine = start(Probe())
    streams = {n: engine.stream(rows(1, 2), max_staleness=n) for n in (None, 0, 1)}
    until(lambda: all(stream.ready == 2 for stream in streams.values()))
    for shift, expected in (10, [(1, 0), (11, 1), (1, 0)]), (20, [(2, 0), (22, 2), (22, 2)]):
        engine.update(support.weights(1, shift))
        until(lambda: all(stream.ready for stream in streams.values()))  # with nobody reading
        items = [next(stream.items()) for stream in streams.values()]
        assert [(item.output[0], item.version) for item in items] == expected


def test_closing_the_engine_wakes_a_reader(start):
    handle, never = start(Probe()), threading.Event()
    stream = handle.stream(iter(never.wait, True))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reader = pool.submit(stream.get)
        start.engines[0].close()
        assert isinstance(reader.exception(PATIENCE), prefetch.ClosedError)
    never.set()


def test_a_source_that_stalls_strands_nothing_that_it_gave(start):
    go_on = threading.Event()

    def source():
        yield from map(sample, range(22))
        go_on.wait()

    with start(Probe(), max_batch=4).stream(source(), capacity=16) as stream:
        for first in 0, 4:  # a whole burst follows, and then one that the source cuts short
            until(lambda: stream.ready == 16)
            assert [stream.get()[0] for _ in range(4)] == list(range(first, first + 4))
        until(lambda: stream.ready == 14)
        go_on.set()
        assert [y[0] for y in stream] == list(range(8, 22))


@pytest.mark.parametrize("max_staleness", [0, None])
def test_a_bad_element_fails_alone_in_a_run_that_meets_an_update(start, gate, max_staleness):
    engine = start(Probe(gate), max_batch=8, check=False)
    gate.occupy(engine)
    values = [1, 2, support.RAISE, 4, 5, 6, 7, 8]
    stream = engine.stream(map(sample, values), max_staleness=max_staleness)
    direct = engine.submit(sample(50))
    until(lambda: engine.stats().pending == 10)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(engine.update, support.weights(1, 100))
        gate.open()
    items = list(stream.items())
    assert [bool(item.error) for item in items] == [value < 0 for value in values]
    assert all(x.error or x.output[0] == x.input[0] + 100 * x.version for x in items)
    assert direct.result()[0] % 100 == 50
    if max_staleness is None:
        assert engine.stats().requests == 10
    else:  # The update may have come after some passes, whose results were then computed again.
        assert all(x.error or x.version == 1 for x in items)


def test_a_direct_call_goes_before_any_number_of_unread_streams(start, gate):
    engine = start(Probe(gate), max_batch=1, max_pending=3)
    gate.occupy(start.engines[0].client())
    streams = [engine.stream(rows(1, 2, 3)) for _ in range(20)]
    until(lambda: engine.stats().pending == 61)
    direct = engine.submit(sample(4), timeout=PATIENCE)
    until(lambda: engine.stats().pending == 62)
    gate.open()
    assert direct.result()[0] == 4 and gate.batches[1] == [4]
    assert all([y[0] for y in stream] == [1, 2, 3] for stream in streams)


@pytest.mark.parametrize("batched", [False, True])
def test_a_stream_keeps_to_max_pending_and_still_fills(start, gate, batched):
    engine, source = start(Probe(gate), max_batch=2, max_pending=4), rows(*range(60))
    gate.shut()
    stream = engine.stream(
        np.split(source, 30) if batched else source, capacity=20, batched=batched
    )
    until(lambda: engine.stats().pending == 4)
    assert (stream.ready, engine.stats().requests) == (0, 4)
    gate.open()
    for rows_ahead in 40 if batched else 20, 60 if batched else 30:
        until(lambda ahead=rows_ahead: engine.stats().rows == ahead)  # with nobody reading
        assert len(list(itertools.islice(stream, 10))) == 10
