"""A stream's `workers`, `start` and length, and how its batches fill."""

import gc
import itertools
import queue
import random
import threading

import anyio
import pytest
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.internals import busy_stream_threads, override
from tests.support import PATIENCE, Probe, sample, until


@pytest.fixture(scope="module")
def engine(start_once):
    return start_once(Probe(), max_batch=4)


def values(stream):
    return [y[0] for y in stream]


async def later(elements):
    for element in elements:
        yield element


# ---- Workers


def test_workers_prepare_side_by_side_and_keep_order_and_capacity(engine):
    together, first_may_end = threading.Barrier(3, timeout=PATIENCE), threading.Event()
    prepared, threads = [], set()

    def prepare(element):
        threads.add(threading.current_thread())
        if element < 3:
            together.wait()
        if element == 0:
            first_may_end.wait()
        prepared.append(element)
        return sample(element)

    source = itertools.count()
    with engine.stream(source, prepare=prepare, workers=3, capacity=10) as stream:
        until(lambda: len(prepared) == 9)
        assert (stream.ready, repr(source)) == (0, "count(10)")
        first_may_end.set()
        until(lambda: stream.ready == 10)
        assert values(itertools.islice(stream, 100)) == list(range(100))
    assert len(threads) == 3


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_options_gives_each_element_in_its_place(engine, seed):
    def prepare(element):
        if element in bad:
            raise KeyError(element)
        return sample(element, 2 + (element in wide))

    def failing():
        yield from range(length)
        raise OSError

    draw = random.Random(seed)
    for _ in range(8):
        length, start = draw.randrange(40), draw.choice([0, 0, 3, 50])
        bad, wide = ({x for x in range(length) if draw.random() < 0.1} for _ in range(2))
        options = {"workers": draw.choice([1, 2, 7]), "capacity": draw.choice([1, 3, 6, None])}
        source = draw.choice([range(length), failing()])
        items = engine.stream(source, prepare=prepare, start=start, **options).items()
        for index in range(start, length):
            assert type(source) is not range or len(items) == length - index
            item = next(items)
            assert item.index == item.input == index
            assert item.error.args == (index,) if index in bad else item.output[0] == index
        with pytest.raises(StopIteration if type(source) is range else OSError):
            next(items)


@pytest.mark.parametrize("ending", ["end", "close", "drop", "engine"])
def test_workers_go_with_their_stream_though_its_source_is_blocked(start, ending):
    def source():
        yield 1
        release.wait()

    handle, release = start(Probe()), threading.Event()
    stream = handle.stream(source(), prepare=sample, workers=4)
    assert stream.get()[0] == 1
    until(lambda: busy_stream_threads(handle) >= 5)
    {"end": release.set, "close": stream.close, "engine": handle.close}.get(ending, bool)()
    if ending == "drop":
        del stream
        gc.collect()
    until(lambda: busy_stream_threads(handle) == (ending != "end"))
    release.set()


@pytest.mark.anyio
async def test_an_async_source_is_skipped_and_prepared_off_the_loop(engine):
    def prepare(element):
        assert threading.current_thread() is not threading.main_thread()
        return sample(element)

    stream = engine.stream(later(range(30)), prepare=prepare, workers=2, start=7, capacity=5)
    assert [(x.index, x.output[0]) async for x in stream.items()] == [(i, i) for i in range(7, 30)]


# ---- Start and length


def test_what_is_skipped_is_neither_prepared_nor_loaded(engine):
    class Data(Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            loaded.append(index)
            return range(9)[index]

    def prepare(element):
        prepared.append(element)
        return sample(element)

    loaded, prepared = [], []
    for source in Data(), iter(range(9)):
        assert values(engine.stream(source, prepare=prepare, start=7)) == [7, 8]
    assert (loaded, prepared) == ([7, 8, 9], [7, 8] * 2)


def test_closing_ends_an_endless_skip(engine):
    def source():
        try:
            yield from itertools.count()
        finally:
            ended.set()

    ended, endless = threading.Event(), source()
    next(endless)
    engine.stream(endless, start=10**18).close()
    del endless
    until(ended.is_set)


def test_length(engine):
    class Unknown(IterableDataset):
        def __iter__(self):
            return iter([sample(1)])

    stream = engine.stream(range(5), prepare=sample, start=1)
    assert [len(stream), *(len(stream.items()) for _ in stream)] == [4, 3, 2, 1, 0]
    assert stream and stream.items()
    for source in iter([sample(1)]), DataLoader(Unknown()):
        stream = engine.stream(source)
        for unsized in stream, stream.items():
            with pytest.raises(TypeError, match="no length"):
                len(unsized)
        assert stream and stream.items() and len(list(stream)) == 1
    assert engine.stream(range(10**30), prepare=sample).get()[0] == 0


@pytest.mark.parametrize("option", [{"workers": 0}, {"workers": 1.5}, {"start": -1}])
def test_bad_arguments(engine, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        engine.stream([], **option)


# ---- Filling


@pytest.mark.parametrize("workers", [1, 2])
def test_a_list_fills_its_batches(start, gate, monkeypatch, workers):
    def prepare(element):
        until(lambda: engine.stats().pending == 0)  # so whatever was sent too early runs alone
        return sample(element)

    override(monkeypatch, seconds_to_fill_a_batch=1000)
    engine = start(Probe(gate), max_batch=4)
    stream = engine.stream(range(11), prepare=prepare, workers=workers)
    assert values(stream) == list(range(11)) and list(map(len, gate.batches)) == [4, 4, 3]


@pytest.mark.parametrize("sized", [False, True])
def test_a_source_may_wait_for_its_own_results(engine, sized):
    answers = queue.SimpleQueue()
    answers.put(sample(0))
    source = range(10) if sized else iter(range(10))
    stream = engine.stream(source, prepare=lambda _: answers.get() + 1)
    for expected in range(1, 11):
        answers.put(answer := stream.get())
        assert answer[0] == expected


@pytest.mark.anyio
async def test_an_async_source_fills_batches(start, gate, monkeypatch):
    override(monkeypatch, seconds_to_fill_a_batch=1000)
    engine = start(Probe(gate), max_batch=4)
    with engine.stream(later(range(100)), prepare=sample, capacity=4) as stream:
        await anyio.to_thread.run_sync(until, lambda: stream.ready == 4)
    assert gate.batches == [[0, 1, 2, 3]]
