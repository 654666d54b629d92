"""Signal handlers and finalizers, at every moment of every call."""

import asyncio
import contextlib
import gc
import itertools
from functools import partial

import numpy as np
import pytest
import trio

import prefetch
from tests.internals import has_open_calls
from tests.moments import moments
from tests.support import PATIENCE, Probe, rows, sample, slow, until, weights

VALUES = itertools.count(1)  # no sample comes twice, unless a call means it to
OPTIONS = {"cache": "1MiB", "max_pending": 4, "max_batch": 2}


def infer(handle, x):
    assert handle.infer(sample(x))[0, 0] == x


def infer_in_time(handle, x):
    assert handle.infer(sample(x), timeout=PATIENCE)[0, 0] == x


def infer_twice(handle, x):
    assert [handle.infer(sample(x), key=x)[0, 0] for _ in range(2)] == [x, x]


def infer_rows(handle, x):
    assert handle.infer(rows(x, x + 0.5), batched=True)[:, 0, 0].tolist() == [x, x + 0.5]


def infer_large(handle, x):
    assert handle.infer(sample(x, 40_000))[0, -1] == x


def submit(handle, x):
    future = handle.submit(sample(x))
    future.add_done_callback(id)
    assert future.result(PATIENCE)[0, 0] == x


def cancel(handle, x):
    future = handle.submit(sample(x))
    assert future.cancel() or future.result()[0, 0] == x


def hint(handle, x):
    handle.prefetch(sample(x))


def stream(handle, x):
    with handle.stream(rows(x, x + 0.5), capacity=1) as results:
        assert [y[0, 0] for y in results] == [x, x + 0.5]


def chunks(handle, x):
    actions = handle.chunks(refill_at=0)
    assert actions.step(sample(x))[0] == x
    actions.reset()


def many(handle, x):
    assert [y[0, 0] for y in handle.infer_many([sample(x), sample(x, 3)])] == [x, x]


def frozen(handle, x):
    with handle.frozen() as old:
        assert old.proxy()(sample(x))[0, 0] == x


def update(handle, _):
    assert handle.version < handle.update(weights(1)) <= handle.version


def stats(handle, _):
    assert handle.stats().version >= 0


async def awaited_calls(handle, x):
    assert (await handle.ainfer(sample(x)))[0, 0] == x
    assert await handle.aupdate(weights(1))
    async with handle.stream([sample(x + 0.5)]) as results:
        assert (await results.aget())[0, 0] == x + 0.5


def run_on_asyncio(function, *arguments):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            loop.run_until_complete(task := loop.create_task(function(*arguments)))
        finally:
            task.cancel()
            loop.run_until_complete(asyncio.gather(task, return_exceptions=True))


def on_asyncio(handle, x):
    run_on_asyncio(awaited_calls, handle, x)


def on_trio(handle, x):
    trio.run(awaited_calls, handle, x)


CALLS = [infer, infer_in_time, infer_twice, infer_rows, infer_large, submit, cancel, hint]
CALLS += [many, frozen, stream, chunks, update, stats, on_asyncio, on_trio]
FEW_QUICK = [call if call in (infer, submit, stream, update) else slow(call) for call in CALLS]
ROWS = {infer_rows: 2, many: 2, stream: 2, on_asyncio: 2, on_trio: 2}


@pytest.fixture(scope="module")
def handle(start_once):
    return start_once(Probe(horizon=3), **OPTIONS)


def raising(error):
    def handler(number, frame):
        raise error

    return handler


def assert_at_rest(handle, where):
    x = next(VALUES)
    assert handle.infer(sample(x), timeout=PATIENCE).flat[0] == x, where
    until(lambda: handle.stats().pending == 0 and not has_open_calls(handle))


# Python's own code takes the last two for a socket's time-out, or for a loop that has closed.
@pytest.mark.quick_on("in-process")
@pytest.mark.parametrize("kind", [KeyboardInterrupt, slow(TimeoutError), slow(RuntimeError)])
@pytest.mark.parametrize("call", [*CALLS[:-2], slow(on_asyncio), slow(on_trio)])
def test_what_a_handler_raises_reaches_the_caller_and_harms_nothing(handle, call, kind):
    call(handle, next(VALUES))
    assert_at_rest(handle, "before")
    for moment in moments():
        before, error, x = handle.stats().rows, kind("from the handler"), next(VALUES)
        try:
            moment.run(lambda x=x: call(handle, x), raising(error))
        except kind as caught:
            assert caught is error, moment.where
            error.__traceback__ = caught = None
        else:
            assert moment.where is None, f"swallowed at {moment.where}"
        assert_at_rest(handle, moment.where)
        assert handle.stats().rows - before <= ROWS.get(call, 1) + 1, f"twice at {moment.where}"


@pytest.mark.quick_on("in-process")
def test_a_stream_that_is_not_read_after_ctrl_c_computes_nothing_twice(handle):
    for moment in moments():
        before, x = handle.stats().rows, next(VALUES)
        with handle.stream(rows(x, x + 0.5), capacity=1) as results:
            with contextlib.suppress(KeyboardInterrupt):
                moment.run(partial(list, results), raising(KeyboardInterrupt))
            infer(handle, next(VALUES))  # the library's threads get their turn meanwhile
        assert_at_rest(handle, moment.where)
        assert handle.stats().rows - before <= 2 + 2, moment.where


async def awaited_step(session):
    await session.astep(100)


@pytest.mark.quick_on("in-process")
@pytest.mark.parametrize(
    "step",
    [lambda s: s.step(100), partial(run_on_asyncio, awaited_step), partial(trio.run, awaited_step)],
    ids=["blocking", "asyncio", "trio"],
)
@pytest.mark.parametrize("first", [False, True])
def test_an_interrupted_step_has_not_advanced_the_state(start_once, first, step):
    engine = start_once(lambda x, state: (state + x, state + x))
    session, total = engine.session(0), 0
    for moment in moments():
        if first:
            session, total = engine.session(0), 0
        with contextlib.suppress(KeyboardInterrupt):
            moment.run(lambda s=session: step(s), raising(KeyboardInterrupt))
            total += 100
        total += 1
        assert session.step(1, timeout=PATIENCE) == total, moment.where


def test_an_interrupted_setting_of_the_state_is_whole_or_absent():
    with prefetch.Engine(lambda x, state: (state + x, state + x), device="cpu") as engine:
        session, total = engine.session(0), 0
        for moment in moments():
            with contextlib.suppress(KeyboardInterrupt):
                moment.run(partial(setattr, session, "state", -total), raising(KeyboardInterrupt))
            before, total = total, int(session.step(1, timeout=PATIENCE))
            assert total in (1 + before, 1 - before), moment.where


@pytest.mark.quick_on("in-process")
@pytest.mark.parametrize("call", FEW_QUICK)
def test_a_handler_may_use_the_engine(handle, call):
    def handler(number, frame):
        for nested in stats, update, stream, infer:
            nested(handle, next(VALUES))

    for moment in moments():
        moment.run(lambda: call(handle, next(VALUES)), handler)
    assert_at_rest(handle, "after")


@pytest.mark.parametrize("through_a_client", [False, slow(True)])
@pytest.mark.parametrize("call", [*FEW_QUICK, lambda handle, _: handle.close()])
def test_a_handler_may_close_the_engine(call, through_a_client):
    for moment in moments():
        with prefetch.Engine(Probe(horizon=3), device="cpu", **OPTIONS) as engine:
            handle = engine.client() if through_a_client else engine
            with contextlib.suppress(prefetch.ClosedError):
                moment.run(lambda h=handle: call(h, next(VALUES)), lambda *_: engine.close())
            if moment.where:
                assert engine.stats().pending == 0
                with pytest.raises(prefetch.ClosedError):
                    handle.infer(sample(0), timeout=PATIENCE)


@pytest.mark.quick_on("in-process", "client", "ray")
@pytest.mark.parametrize(
    "read", [next, lambda s: s.get(PATIENCE), lambda s: next(s.items()).output]
)
@pytest.mark.parametrize("in_hand", [False, True])
def test_an_interrupted_read_loses_no_element(handle, read, in_hand):
    source = rows(*range(5000)) if in_hand else map(sample, itertools.count())
    with handle.stream(source, capacity=3) as results:
        got = []
        for moment in moments():
            for _ in range(3):  # at each place in a run
                with contextlib.suppress(KeyboardInterrupt):
                    got.append(moment.run(lambda: read(results), raising(KeyboardInterrupt)))
                got.append(results.get(PATIENCE))
        assert [y[0, 0] for y in got] == list(range(len(got)))


@pytest.mark.quick_on("in-process", "client", "ray")
@pytest.mark.parametrize("read", [lambda s: [next(s)[0, 0]], lambda s: next(s.items()).output[0]])
def test_a_read_that_an_update_interrupts_gives_no_other_elements_result(handle, read):
    def handler(number, frame):
        handle.update(weights(1))
        raise KeyboardInterrupt

    with handle.stream(rows(*range(5000))) as results:
        got = []
        for moment in moments():
            for _ in range(2):  # at each place in a batch
                with contextlib.suppress(KeyboardInterrupt):
                    got.append(moment.run(lambda: read(results), handler)[0])
                got += [read(results)[0] for _ in range(2 - len(got) % 2)]
            got.append(read(results)[0])
        assert got == list(range(len(got)))
    assert_at_rest(handle, "after")


@pytest.mark.quick_on("in-process", "client", "ray")
def test_a_handler_that_reads_the_interrupted_stream_never_hangs(handle):
    def handler(number, frame):
        with contextlib.suppress(RuntimeError):
            got.extend(results.get(PATIENCE)[0, 0] for _ in range(3))

    with handle.stream(rows(*range(5000)), capacity=1) as results:
        got = []
        for moment in moments():
            got.append(moment.run(results.get, handler)[0, 0])
        assert sorted(got) == list(range(len(got)))


@pytest.mark.quick_on("in-process", "client", "ray")
def test_an_interrupted_step_leaves_the_next_actions_right(handle):
    for moment in moments():
        actions = handle.chunks(refill_at=1, delay=1)
        played = [actions.step(sample(step))[0] for step in range(2)]
        with contextlib.suppress(KeyboardInterrupt):
            moment.run(lambda a=actions: a.step(sample(2)), raising(KeyboardInterrupt))
        actions.step(sample(3), PATIENCE)
        actions.reset()
        played += [actions.step(sample(step), PATIENCE)[0] for step in range(10, 15)]
        assert played == [0, 1, 10, 11, 12, 13, 14], moment.where
    del actions
    assert_at_rest(handle, "after")


def test_an_interrupted_cancel_loses_no_other_call(start, gate):
    handle = start(Probe(gate))
    for moment in moments():
        first = gate.occupy(handle)
        mine, theirs = handle.submit(sample(1)), handle.submit(sample(2))
        with contextlib.suppress(KeyboardInterrupt):
            moment.run(mine.cancel, raising(KeyboardInterrupt))
        gate.open()
        assert (first.result(PATIENCE)[0], theirs.result(PATIENCE)[0]) == (1000, 2), moment.where
        assert mine.cancelled() or mine.result(PATIENCE)[0] == 1
        until(lambda: not has_open_calls(handle))


def test_an_interrupted_wait_for_room_takes_none(start, gate):
    handle = start(Probe(gate), max_pending=1)
    first = gate.occupy(handle)
    for call in handle.infer, handle.submit:
        for moment in moments():
            with pytest.raises((KeyboardInterrupt, TimeoutError)):
                moment.run(lambda c=call: c(sample(1), timeout=0.001), raising(KeyboardInterrupt))
    gate.open()
    assert first.result(PATIENCE)[0] == 1000
    assert_at_rest(handle, "after")


@pytest.mark.slow
def test_an_interrupted_start_warmup_or_close_leaves_no_thread(threads_as_before):
    def whole_life():
        with prefetch.Engine(Probe(), device="cpu", example=sample(0), max_batch=1) as engine:
            engine.warmup(sample(0, 3))
            with engine.client() as client:
                client.stats()

    whole_life()
    for moment in moments():
        with contextlib.suppress(KeyboardInterrupt):
            moment.run(whole_life, raising(KeyboardInterrupt))
            assert moment.where is None, f"swallowed at {moment.where}"
    assert threads_as_before()


def test_an_interrupted_profile_leaves_room_for_the_next(tmp_path):
    def profile():
        with engine.profile(tmp_path / "trace.json"):
            pass

    with prefetch.Engine(Probe(), device="cpu") as engine:
        for moment in moments():
            with contextlib.suppress(KeyboardInterrupt):
                moment.run(profile, raising(KeyboardInterrupt))
            gc.collect(0)
            profile()
            assert engine.infer(sample(1), timeout=PATIENCE)[0] == 1


@pytest.mark.quick_on("in-process")
def test_the_collector_may_finalize_streams_and_clients_on_any_thread(start):
    class Episode:
        def __init__(self):
            self.results = self.run()  # a cycle, so only the collector ends it
            self.client = start.channel != "ray" and start.engines[0].client()

        def run(self):
            with handle.stream(map(sample, itertools.count()), capacity=4) as results:
                yield from results

        def __del__(self):
            if self.client:
                self.client.close()

    handle, thresholds = start(Probe()), gc.get_threshold()
    gc.collect()
    gc.freeze()  # what earlier tests have imported, so that a full collection is quick
    try:
        for round_number in range(150):
            gc.set_threshold(1 + round_number % 50, 1, 1)
            episode = Episode()
            assert np.array_equal([next(episode.results)[0] for _ in range(9)], range(9))
            assert not episode.client or episode.client.infer(sample(1))[0] == 1
    finally:
        gc.set_threshold(*thresholds)
    del episode
    gc.collect()
    until(lambda: handle.stats().pending == 0 and not has_open_calls(handle))
