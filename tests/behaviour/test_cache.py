import concurrent.futures

import anyio
import numpy as np
import pytest

import prefetch
from tests import support
from tests.support import PATIENCE, Probe, rows, sample, until


def test_a_hit_does_not_wait_for_the_model(start, gate):
    engine = start(Probe(gate), cache="1MiB")
    engine.infer(rows(1, 2), batched=True)[:] = 99
    gate.occupy(engine)
    engine.infer(sample(1), timeout=PATIENCE)[:] = 99
    assert engine.submit(sample(1)).result(PATIENCE)[0] == 1
    assert engine.infer(rows(2, 1), batched=True, timeout=PATIENCE)[:, 0].tolist() == [2, 1]
    stats = engine.stats()
    assert (stats.requests, stats.hits, stats.rows) == (7, 4, 2) and stats.cache_bytes > 0


def test_what_is_part_of_the_key(start):
    engine = start(lambda x: x, cache="1MiB")
    zeros = np.zeros(4, np.int32)
    alike = [zeros, zeros.reshape(2, 2), zeros.view(np.float32), {"a": zeros}, {"b": zeros}]
    alike += [(zeros,), [zeros], np.zeros(999), np.r_[np.zeros(998), 1]]
    for x in alike * 2:
        engine.infer(x)
    assert engine.stats().rows == engine.stats().hits == len(alike)

    keys = [1, "1", b"1", "x" * 999, b"x" * 999, 2**80]
    assert [engine.infer(value, key=key) for value, key in enumerate(keys)] == list(range(6))
    assert engine.infer(np.arange(10, 16), batched=True, key=keys).tolist() == list(range(6))
    assert engine.infer(77, key=np.int64(1)) == 0
    with pytest.raises(ValueError, match="one key per row"):
        engine.infer([1, 2], batched=True, key=[1])
    with pytest.raises(TypeError, match="one key per row"):
        engine.infer([1, 2], batched=True, key="ab")


@pytest.mark.conformance
def test_equal_requests_are_computed_once_and_cancelling_one_spares_the_rest(start, gate):
    engine = start(Probe(gate), cache="1MiB")
    gate.occupy(engine)
    futures = [engine.submit(sample(value)) for value in (1, 1, 1, 1000, 2, 2)]
    until(lambda: engine.stats().joined == 4)
    for index in 0, 4, 5:
        futures[index].cancel()
    until(lambda: engine.stats().pending == 4)
    gate.open()
    assert [future.result()[0] for future in futures[1:4]] == [1, 1, 1000]
    assert gate.seen == [1000, 1]


def test_errors_are_not_cached_and_streams_bypass_the_cache(start, gate):
    engine = start(Probe(gate), cache="1MiB")
    for _ in range(2):
        with pytest.raises(prefetch.ModelError):
            engine.infer(sample(support.RAISE))
    engine.infer(sample(1))
    list(engine.stream([sample(1)]))
    assert gate.seen == [support.RAISE, support.RAISE, 1, 1]


def test_hints(start, gate):
    engine = start(Probe(gate), cache="1MiB", max_batch=1)
    gate.occupy(engine)
    engine.prefetch(rows(1, 2, support.RAISE, 3), batched=True)
    promoted, cancelled = engine.submit(sample(3)), engine.submit(sample(2))
    until(lambda: engine.stats().joined == 2)
    cancelled.cancel()
    until(lambda: engine.stats().pending == 5)
    gate.open()
    until(lambda: engine.stats().pending == 0)
    assert gate.seen[:2] == [1000, 3] and promoted.result()[0] == 3
    assert [engine.infer(sample(value))[0] for value in (1, 1, 2)] == [1, 1, 2]
    stats = engine.stats()
    assert (stats.hints, stats.hints_used, stats.hits, stats.rows) == (4, 2, 3, 4)


def test_a_busy_engine_drops_hints(start, gate):
    engine = start(Probe(gate), cache="1MiB", max_pending=8)
    gate.occupy(engine)
    for value in range(5000):
        engine.prefetch(sample(value))
    until(lambda: engine.stats().pending > 1)
    assert engine.stats().pending <= 8


def test_hints_need_a_cache(start):
    with pytest.raises(ValueError, match=r"stream\(data\).*cache="):
        start(Probe()).prefetch(sample(1))


def test_update(start):
    engine = start(Probe(), cache="1MiB")
    assert engine.infer(sample(3))[0] == 3 and engine.version == 0
    new = support.weights(2, 1)
    assert engine.update(new) == engine.version == engine.stats().version == 1
    new["scale"].fill_(50)
    future = engine.submit(sample(3))
    assert future.result()[0] == 7 and future.version == 1

    for bad, strict, text in [
        ({"scale": np.float32(9)}, True, "'shift' is missing"),
        (support.weights(9) | {"extra": np.ones(1)}, True, "'extra' is not in the model"),
        (support.weights(9) | {"shift": np.ones(2)}, False, r"'shift' has shape \(2,\)"),
        ({"typo": np.float32(9)}, False, "'typo' is not in the model"),
        (support.weights(9) | {"shift": "text"}, True, "'shift' is a str"),
    ]:
        with pytest.raises(ValueError, match=text):
            engine.update(bad, strict=strict)
    assert engine.infer(sample(4))[0] == 9 and engine.version == 1

    assert engine.update({"_orig_mod.shift": np.float64(0)}, strict=False) == 2
    assert engine.infer(sample(3))[0] == 6
    assert engine.update(Probe()) == 3 and engine.infer(sample(3))[0] == 3


@pytest.mark.anyio
async def test_aupdate(start):
    engine = start(Probe())
    assert await engine.aupdate(support.weights(2)) == 1
    assert (await engine.ainfer(sample(3)))[0] == 6


@pytest.mark.anyio
async def test_aupdate_has_its_snapshot_before_another_task_runs(start, gate):
    engine, learner = start(Probe(gate)), support.weights(2, 1)

    async def optimiser_step():
        learner["scale"] += 100
        learner["shift"] += 100
        gate.open()

    gate.occupy(engine)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(optimiser_step)
        await engine.aupdate(learner)
    assert (await engine.ainfer(sample(3)))[0] == 7


def test_update_needs_a_module(start):
    with pytest.raises(TypeError, match=r"nn\.Module"):
        start(lambda x: x).update({})


def test_a_result_in_flight_during_an_update_answers_no_later_call(start, gate):
    engine = start(Probe(gate), cache="1MiB")
    old = gate.occupy(engine, 5)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        updating = pool.submit(engine.update, support.weights(2, 100))
        assert not concurrent.futures.wait([updating], 0.05).done
        gate.open()
    assert (old.result()[0], old.version) == (5, 0)
    assert engine.infer(sample(5))[0] == 110


@pytest.mark.conformance
def test_no_call_mixes_versions_under_constant_updates(start):
    engine = start(Probe(), cache="1MiB", max_batch=4)

    def learn():
        for version in range(1, 60):
            engine.update(support.weights(1, 100 * version))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        learning, random = pool.submit(learn), np.random.default_rng(0)
        while not learning.done():
            floor, asked = engine.version, [rows(*random.integers(0, 12, 3)) for _ in range(4)]
            for x, future in [(x, engine.submit(x, batched=True)) for x in asked]:
                np.testing.assert_array_equal(future.result(), x + 100 * future.version)
                assert future.version >= floor
        learning.result()
