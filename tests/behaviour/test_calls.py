import concurrent.futures
import queue
import threading

import anyio
import numpy as np
import pytest

import prefetch
from tests.support import PATIENCE, Probe, rows, sample, until


@pytest.mark.conformance
def test_callers_share_batches_on_one_thread(start, gate):
    engine = start(Probe(gate), max_batch=8, example=sample(0))
    assert {len(batch) for batch in gate.batches} == {1, 2, 8}
    assert engine.stats().rows == engine.stats().batches == 0
    gate.batches.clear()

    gate.occupy(engine)
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        results = pool.map(engine.infer, map(sample, range(16)))
        until(lambda: engine.stats().pending == 17)
        gate.open()
        assert [result[0] for result in results] == list(range(16))
    assert list(map(len, gate.batches)) == [1, 8, 8]
    assert len(gate.threads) == 1
    stats = engine.stats()
    assert (stats.requests, stats.rows, stats.batches, stats.pending) == (17, 17, 3, 0)
    assert set(stats.latency) == {"queue", "upload", "compute", "download", "total"}
    assert 0 < stats.latency["compute"].p50 <= stats.latency["total"].p99


@pytest.mark.conformance
def test_a_model_that_fails_on_its_example_raises_at_once(start):
    with pytest.raises(prefetch.ModelError, match="KeyError"):
        start(Probe(), example=sample(-1))


@pytest.mark.conformance
def test_direct_calls_then_streams_then_hints(start, gate):
    engine = start(Probe(gate), max_batch=2, cache="1MiB")
    gate.occupy(engine)
    engine.prefetch(rows(30, 31), batched=True)
    stream = engine.stream(rows(20, 21, 22))
    until(lambda: engine.stats().pending == 6)
    future = engine.submit(rows(10, 11), batched=True)
    until(lambda: engine.stats().pending == 8)
    gate.open()
    until(lambda: engine.stats().pending == 0)
    assert gate.batches == [[1000], [10, 11], [20, 21], [22, 30], [31]]
    assert future.result().shape == (2, 2) and len(list(stream)) == 3


def test_a_large_call_takes_turns(start, gate):
    engine = start(Probe(gate), max_batch=2)
    gate.shut()
    wide = np.stack([sample(n, 3) for n in range(8)])  # a square output would cost a pass more
    large = engine.submit(wide, batched=True)
    gate.wait_for_pass()
    small = engine.submit(sample(50))
    until(lambda: engine.stats().pending == 9)
    gate.open()
    np.testing.assert_array_equal(large.result(), wide)
    assert small.result()[0] == 50 and gate.batches[1] == [50]


def test_max_pending(start, gate):
    engine = start(Probe(gate), max_pending=3)
    futures = [gate.occupy(engine), engine.submit(sample(1)), engine.submit(sample(2))]
    with pytest.raises(TimeoutError):
        engine.submit(sample(3), timeout=0.01)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        large = pool.submit(engine.infer, rows(*range(10, 20)), batched=True)
        until(lambda: engine.stats().waiting == 10)
        assert futures.pop().cancel()
        until(lambda: engine.stats().pending == 2)
        assert engine.stats().waiting == 10  # larger than the limit, so it goes only alone
        gate.open()
        assert len(large.result()) == 10
    assert gate.batches == [[1000], [1], list(range(10, 20))]


@pytest.mark.conformance
def test_timed_out_and_cancelled_calls_never_reach_the_model(start, gate):
    engine = start(Probe(gate))
    gate.occupy(engine)
    for value in range(1000):
        with pytest.raises(TimeoutError):
            engine.infer(sample(value), timeout=0)
    future = engine.submit(sample(7))
    assert future.cancel() and future.cancelled()
    assert concurrent.futures.wait([future], PATIENCE).done == {future}
    if start.channel == "ray":  # a cancellation takes a round trip there
        engine.submit(sample(2000))
        until(lambda: engine.stats().pending == 2)
    else:  # the question follows the cancellations, which may still be on the socket
        assert engine.stats().pending == 1
    gate.open()
    assert engine.infer(sample(2000))[0] == 2000
    assert set(gate.seen) == {1000, 2000}


def test_callers_that_give_up_strand_nobody(start):
    engine = start(Probe(), max_pending=16)

    def call(value):
        for attempt in range(100):
            try:
                timeout = attempt * 2e-5 if value % 2 else PATIENCE
                assert engine.infer(sample(value), timeout=timeout)[0] == value
            except TimeoutError:
                assert value % 2

    with concurrent.futures.ThreadPoolExecutor(24) as pool:
        list(pool.map(call, range(24)))
    until(lambda: engine.stats().pending == 0)


@pytest.mark.anyio
async def test_async_calls(start, gate):
    engine = start(Probe(gate), max_pending=20)
    results = {}

    async def call(value):
        results[value] = (await engine.ainfer(sample(value)))[0]

    gate.occupy(engine)
    async with anyio.create_task_group() as doomed:
        for value in range(100, 150):
            doomed.start_soon(call, value)
        await anyio.wait_all_tasks_blocked()
        until(lambda: engine.stats().pending == 20)
        doomed.cancel_scope.cancel()
    future = engine.submit(sample(150))
    with anyio.move_on_after(0):
        await future
    assert future.cancelled()
    until(lambda: engine.stats().pending == 1)
    gate.open()

    async with anyio.create_task_group() as tasks:
        for value in range(100):
            tasks.start_soon(call, value)
    assert results == {value: value for value in range(100)}
    assert (await engine.submit(sample(5)))[0] == 5
    assert not set(gate.seen) & set(range(100, 151))
    async with engine:
        pass
    with pytest.raises(prefetch.ClosedError):
        await engine.ainfer(sample(1))


def test_callbacks_hold_up_nobody_and_may_not_block_on_the_engine(start, gate):
    engine = start(Probe(gate))
    first = gate.occupy(engine)
    outcomes, release = queue.SimpleQueue(), threading.Event()

    def call_the_engine(_):
        for call in engine.infer, engine.submit:
            try:
                outcomes.put(call(sample(2)))
            except RuntimeError as error:
                outcomes.put(error)
        release.wait()

    def leave(_):
        raise SystemExit

    first.add_done_callback(leave)
    first.add_done_callback(call_the_engine)
    gate.open()
    assert "future's callback" in str(outcomes.get(timeout=PATIENCE))
    assert outcomes.get(timeout=PATIENCE).result()[0] == 2
    assert engine.infer(sample(3))[0] == 3 and first.version == 0
    release.set()


@pytest.mark.conformance
def test_close_finishes_the_batch_in_flight_and_fails_the_rest(start, gate):
    handle = start(Probe(gate), max_pending=2)
    running = gate.occupy(handle)
    waiting = handle.submit(sample(1))
    until(lambda: handle.stats().pending == 2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        held = pool.submit(handle.infer, sample(2))
        closers = [pool.submit(start.engines[0].close) for _ in range(2)]
        assert isinstance(waiting.exception(PATIENCE), prefetch.ClosedError)
        assert isinstance(held.exception(PATIENCE), prefetch.ClosedError)
        assert not any(closer.done() for closer in closers)
        gate.open()
    assert running.result()[0] == 1000 and gate.seen == [1000]
    with pytest.raises(prefetch.ClosedError):
        handle.infer(sample(1))
    for call in lambda: handle.stream([]), handle.chunks, lambda: handle.update({}):
        with pytest.raises(prefetch.ClosedError):
            call()
    assert start.engines[0].stats().rows == 1


def test_pad_and_unpad(start):
    def model(batch):
        kept = batch["ids"] * batch["mask"]
        return {"tokens": kept * 2, "sum": kept.sum(1)}

    engine = start(model, pad={"ids": 9, "mask": 0}, unpad=["tokens"], cache="1MiB")
    texts = [np.arange(length) for length in (0, 1, 3, 16, 17, 100)]
    futures = [engine.submit({"ids": ids, "mask": np.ones_like(ids)}) for ids in texts]
    for ids, future in zip(texts, futures, strict=True):
        assert future.result()["tokens"].tolist() == (2 * ids).tolist()
        assert future.result()["sum"] == ids.sum()
    both = engine.infer({"ids": [[1, 2], [3, 4]], "mask": [[1, 1], [1, 0]]}, batched=True)
    assert both["tokens"].tolist() == [[2, 4], [6, 0]]
    with pytest.raises(prefetch.InputError, match="mask"):
        engine.infer({"ids": [1]})
