"""Room by bytes, what `Stats` says of an engine in trouble, and closing one that hangs."""

import time
import warnings

import anyio
import pytest

import prefetch
from tests.support import RAISE, Probe, sample, until


def test_max_pending_as_a_size_bounds_bytes_and_not_rows(start, gate):
    engine = start(Probe(gate), max_pending="1 kB")
    first = gate.occupy(engine)
    small = [engine.submit(sample(n), timeout=0) for n in range(100)]  # 8 bytes each
    with pytest.raises(TimeoutError):
        engine.submit(sample(1, 50), timeout=0.01)
    gate.open()
    assert [each.result()[0] for each in (first, *small)] == [1000, *range(100)]
    assert engine.infer(sample(7, 10_000))[0] == 7
    assert [y[0] for y in engine.stream(sample(n, 100) for n in range(9))] == list(range(9))
    assert max(map(len, gate.batches[-5:])) <= 2


def test_hints_keep_to_a_size(start, gate):
    engine = start(Probe(gate), max_pending="1kB", cache="1MB")
    gate.occupy(engine)
    for value in range(50):
        engine.prefetch(sample(value, 50))
    assert until(lambda: engine.stats().hints and engine.stats()).pending <= 6


@pytest.mark.parametrize("value", ["4096", "0 MB", "much", 1.5])
def test_max_pending_that_is_neither_rows_nor_a_size(value):
    with pytest.raises((ValueError, TypeError), match="max_pending"):
        prefetch.Engine(Probe(), max_pending=value)


@pytest.mark.anyio
async def test_stats_show_waits_for_room_and_a_pass_that_lasts(start, gate):
    engine = start(Probe(gate), max_pending=1)
    gate.occupy(engine)
    async with anyio.create_task_group() as tasks:
        for value in 1, 2:
            tasks.start_soon(engine.ainfer, sample(value))
        await anyio.wait_all_tasks_blocked()
        since, stats = time.perf_counter(), engine.stats()
        assert (stats.waiting, stats.pending) == (2, 1)
        until(lambda: engine.stats().running_for > stats.running_for + 0.2)
        waited = time.perf_counter() - since
        gate.open()
    stats = engine.stats()
    assert (stats.waiting, stats.running_for) == (0, 0)
    assert stats.latency["queue"].p50 > waited


def test_failed_passes_are_counted(start):
    engine = start(Probe())
    with pytest.raises(prefetch.ModelError):
        engine.infer(sample(RAISE))
    engine.infer(sample(1))
    assert (engine.stats().failed_passes, engine.stats().batches) == (1, 1)


@pytest.mark.conformance
def test_close_with_a_timeout_ends_the_calls_of_a_hung_pass(start, gate):
    handle = start(Probe(gate))
    running, waiting = gate.occupy(handle), handle.submit(sample(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start.engines[0].close(timeout=0.05)
        start.engines[0].close()
    assert all(isinstance(each.exception(), prefetch.ClosedError) for each in (running, waiting))
    left_behind = [each for each in caught if "left behind" in str(each.message)]
    assert len(left_behind) == (start.channel not in ("isolated", "ray"))


@pytest.mark.anyio
@pytest.mark.filterwarnings("error::RuntimeWarning")
async def test_an_idle_engine_closes_cleanly_with_no_time_at_all(start, threads_as_before):
    start(Probe())
    await start.engines[0].aclose(timeout=0)
    with pytest.raises(prefetch.ClosedError):
        start.engines[0].infer(sample(1))
