"""Deadlines, and the order of calls while there are too many."""

import asyncio
import concurrent.futures
import pickle
import time

import anyio
import numpy as np
import pytest
import torch

import prefetch
from tests.support import PATIENCE, Probe, sample, until

PASS = 0.1  # seconds


def with_slow_passes(start, gate, **options):
    """Returns an engine that has seen its passes take `PASS`, and is now held in one."""
    engine = start(Probe(gate), max_batch=1, **options)
    for _ in range(2):
        future = gate.occupy(engine)
        time.sleep(PASS)
        gate.open()
        future.result()
    gate.occupy(engine)
    return engine


@pytest.mark.conformance
@pytest.mark.anyio
async def test_calls_that_would_be_late_are_refused_without_waiting_for_a_pass(start, gate):
    engine, errors, answers = with_slow_passes(start, gate), {}, {}

    async def ask(value):
        try:
            answers[value] = (await engine.ainfer(sample(value), timeout=40 * PASS))[0]
        except prefetch.OverloadedError as error:
            errors[value] = error

    async with anyio.create_task_group() as tasks:
        for value in range(60):
            tasks.start_soon(ask, value)
        while len(errors) + engine.stats().pending < 61:
            await anyio.sleep(0.005)
        gate.open()
    assert len(errors) >= 20 and answers and answers == {n: n for n in range(60) if n not in errors}
    assert all(PASS < error.retry_after < PATIENCE for error in errors.values())
    assert errors.keys().isdisjoint(gate.seen) and engine.stats().refused == len(errors)


def test_each_kind_of_call_can_be_refused(start, gate):
    methods = {"step": lambda model, x, total: (total + x, total + x)}
    engine = with_slow_passes(start, gate, methods=methods)
    many = [sample(n) for n in range(30)]
    calls = [
        lambda: engine.infer_many(many, timeout=10 * PASS),
        lambda: engine.infer_many([*many, sample(1, 3)], timeout=10 * PASS),
        lambda: engine.infer(np.stack(many), batched=True, timeout=10 * PASS),
        lambda: asyncio.run(engine.ainfer_many(many, timeout=10 * PASS)),
    ]
    for call in calls:
        with pytest.raises(prefetch.OverloadedError, match=r"^the engine .* timeout of 1 s"):
            call()
    until(lambda: engine.stats().pending == 1)
    assert engine.stats().refused == 4 * 30 and set(gate.seen) == {1000}


@pytest.mark.anyio
@pytest.mark.quick_on("in-process")
async def test_a_step_that_is_refused_has_not_advanced(start, gate):
    engine = start(Probe(gate), max_batch=1, methods={"add": lambda m, x, h: (m(x), h + x)})
    session, x = engine.method("add").session(np.zeros((50, 1)), batched=True), np.ones((50, 1))
    gate.shut()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        other = engine.method("add").session(np.zeros((4, 1)), batched=True)
        pool.submit(other.step, x[:4])
        for _ in range(3):
            gate.wait_for_pass()
            time.sleep(PASS)
            gate.let_one_through()
        gate.wait_for_pass()
        try:
            with pytest.raises(prefetch.OverloadedError):
                await session.astep(x, timeout=10 * PASS)
            with pytest.raises(prefetch.OverloadedError):
                session.step(x, timeout=10 * PASS)
        finally:
            gate.open()
    session.step(x)
    assert (session.state == 1).all()


@pytest.mark.anyio
@pytest.mark.quick_on("in-process")
async def test_an_idle_engine_refuses_nothing(start, gate):
    engine = with_slow_passes(start, gate, methods={"step": lambda model, x, h: (model(x), h)})
    session = engine.method("step").session(sample(0))
    calls = [
        lambda: engine.ainfer(sample(1), timeout=PASS / 2),
        lambda: engine.ainfer_many([sample(2)], timeout=PASS / 2),
        lambda: engine.ainfer_many([sample(2), sample(2), sample(2, 3)], timeout=PASS / 2),
        lambda: session.astep(sample(3), timeout=PASS / 2),
    ]
    for call in calls:
        gate.open()
        until(lambda: not ((stats := engine.stats()).running_for or stats.pending))
        gate.shut()
        with pytest.raises(TimeoutError, match=r"no result within 0\.05 s") as caught:
            await call()
        assert not isinstance(caught.value, prefetch.OverloadedError)
    assert engine.stats().refused == 0


@pytest.mark.anyio
async def test_a_task_that_times_out_keeps_its_call_from_the_model(start, gate):
    engine = start(Probe(gate))
    first = gate.occupy(engine)
    with pytest.raises(TimeoutError):
        await engine.ainfer(sample(1), timeout=0.01)
    until(lambda: engine.stats().pending == 1)
    gate.open()
    assert (await engine.ainfer(sample(2), timeout=PATIENCE))[0] == 2
    assert first.result()[0] == 1000 and gate.seen == [1000, 2]


@pytest.mark.conformance
def test_a_call_whose_time_runs_out_while_it_waits_for_room_is_refused(start, gate):
    engine = start(Probe(gate), max_pending=1)
    gate.occupy(engine)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(engine.infer, sample(1), timeout=0.5)
        until(lambda: engine.stats().waiting or call.done())
        assert call.exception().retry_after == 0.5
    until(lambda: engine.stats().refused == 1)


def test_a_call_that_waits_for_room_behind_itself_is_not_refused(start, gate):
    engine = start(Probe(gate), max_pending=1)
    gate.shut()
    with pytest.raises(TimeoutError, match="no result"):
        engine.infer_many([sample(n) for n in range(3)], timeout=0.1)


@pytest.mark.anyio
@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
async def test_a_bad_time_out_is_named(timeout):
    with prefetch.Engine(lambda x, state=None: x, device="cpu") as engine:
        for call in engine.ainfer, engine.ainfer_many, engine.session(0.0).astep:
            with pytest.raises((ValueError, TypeError), match="timeout"):
                await call([1.0], timeout=timeout)


def test_the_error_is_a_time_out_and_can_be_pickled():
    error = pickle.loads(pickle.dumps(prefetch.OverloadedError("too many", 0.25)))
    assert isinstance(error, TimeoutError) and isinstance(error, prefetch.Error)
    assert (str(error), error.retry_after) == ("too many", 0.25)


@pytest.mark.parametrize("max_pending", [4096, 1], ids=["in the queue", "waiting for room"])
@pytest.mark.quick_on("in-process")
def test_while_callers_give_up_the_newest_goes_first(start, gate, max_pending):
    engine = start(Probe(gate), max_batch=1, max_pending=max_pending)
    first = gate.occupy(engine)

    async def post(*values):
        before = (stats := engine.stats()).pending + stats.waiting
        tasks = [asyncio.create_task(engine.ainfer(sample(value))) for value in values]
        await asyncio.sleep(0)
        until(lambda: (x := engine.stats()).pending + x.waiting == before + len(values))
        return tasks

    async def give_up(task):
        before = (stats := engine.stats()).pending + stats.waiting
        task.cancel()
        await asyncio.wait([task])
        until(lambda: (x := engine.stats()).pending + x.waiting < before)

    async def main():
        (second,) = await post(1001)
        gate.let_one_through()
        until(lambda: first.done() and gate.seen[-1] == 1001)
        tasks = await post(1, 2, 3, 4)
        await asyncio.sleep(0.5)  # the callers' patience
        await give_up(tasks[0])
        gate.let_one_through()
        until(lambda: gate.seen[-1] == 2)
        for task in tasks[1:]:
            await give_up(task)
        newer = await post(5, 6, 7)
        gate.open()
        await asyncio.gather(second, *newer)

    asyncio.run(main())
    assert gate.seen[-3:] != [5, 6, 7] and gate.seen.index(7) < gate.seen.index(6)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("shape", [2, (1, 2)], ids=["the same kind", "another kind"])
async def test_a_short_deadline_does_not_wait_for_room_behind_long_ones(start, gate, shape):
    engine = start(Probe(gate), max_batch=1, max_pending=1)
    gate.occupy(engine)
    calls = [engine.ainfer(sample(n), timeout=9 * PATIENCE) for n in range(9)]
    answers = asyncio.gather(*calls, engine.ainfer(sample(9, shape), timeout=PATIENCE))
    await asyncio.sleep(0)
    until(lambda: engine.stats().waiting == 10)
    gate.open()
    assert [y.flat[0] for y in await answers] == list(range(10)) and gate.seen.index(9) <= 2


class Counting(Probe):
    def __init__(self, gate):
        super().__init__(gate)
        self.register_buffer("calls", torch.zeros(()))

    def count(self, x):
        self.calls += 1
        return x * 0 + self.calls


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.filterwarnings("ignore:prefetch")
async def test_a_method_that_keeps_state_gets_its_calls_in_order(start, gate):
    engine = start(Counting(gate), methods=["count"], max_pending=2)
    gate.occupy(engine)
    count, x = engine.method("count"), np.zeros((2, 1))
    answers = asyncio.gather(
        *[count.ainfer(x, batched=True, timeout=PATIENCE * (1 + n // 5)) for n in range(10)]
    )
    await asyncio.sleep(0)
    until(lambda: engine.stats().waiting == 20)
    gate.open()
    assert [y[0, 0] for y in await answers] == list(range(1, 11))


def test_clients_take_turns(gate):
    with prefetch.Engine(Probe(gate), max_batch=4, device="cpu") as engine:
        greedy, polite = engine.client(), engine.client()
        gate.occupy(engine)
        flood = [greedy.submit(sample(1, 2 + n % 5)) for n in range(100)]
        until(lambda: engine.stats().pending == 101)
        call = polite.submit(sample(7, 9))
        until(lambda: engine.stats().pending == 102)
        gate.open()
        assert call.result()[0] == 7 and all(future.result()[0] == 1 for future in flood)
    assert gate.batches.index([7]) <= 2


@pytest.mark.slow
def test_a_call_with_little_time_ends_the_wait_for_more_callers(start, gate):
    """After this pass the engine would wait 0.6 s for its three callers to come back."""
    engine = start(Probe(gate))
    first, calls = gate.occupy(engine), [engine.submit(sample(n)) for n in range(2)]
    time.sleep(0.4)
    gate.let_one_through()
    first.result()
    calls.append(engine.submit(sample(2)))  # Callers do come back, as the engine now sees.
    until(lambda: len(gate.seen) > 1)
    time.sleep(1.2)
    gate.open()
    concurrent.futures.wait(calls)
    assert asyncio.run(engine.ainfer(sample(5), timeout=0.45))[0] == 5
