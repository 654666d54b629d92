"""Closing and dropping handles, ending futures, and what is left afterwards."""

import asyncio
import contextlib
import threading

import anyio
import pytest
import trio

import prefetch
from tests.internals import override
from tests.support import (
    PATIENCE,
    Counted,
    Probe,
    either,
    linux_only,
    output_of,
    sample,
    script,
    until,
    weights,
)

engine_or_client = pytest.mark.parametrize("start", ["in-process", "client"], indirect=True)


# ---- A cancelled `aclose`


def cancelled_by_asyncio(handle):
    async def main():
        task = asyncio.create_task(handle.aclose())
        await asyncio.sleep(0)  # The task runs up to its first wait.
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())


def timed_out_by_asyncio(handle):
    async def main():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0), handle:
                pass

    asyncio.run(main())


def cancelled_by_trio(handle):
    async def main():
        with trio.CancelScope() as scope:
            scope.cancel()
            await handle.aclose()

    trio.run(main)


def timed_out_by_trio(handle):
    async def main():
        with trio.move_on_after(0):
            async with handle:
                pass

    trio.run(main)


@engine_or_client
@pytest.mark.parametrize(
    "close", [cancelled_by_asyncio, timed_out_by_asyncio, cancelled_by_trio, timed_out_by_trio]
)
def test_aclose_closes_though_it_is_cancelled(start, close):
    handle = start(Probe())
    assert handle.infer(sample(1))[0] == 1
    close(handle)
    with pytest.raises(prefetch.ClosedError):
        handle.infer(sample(2))


@pytest.mark.anyio
async def test_a_cancelled_aclose_still_waits_for_the_batch_in_flight(gate):
    async def close():
        with anyio.move_on_after(0):
            await engine.aclose()
        returned.set()

    returned = anyio.Event()
    with prefetch.Engine(Probe(gate), device="cpu") as engine:
        running = gate.occupy(engine)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(close)
            await anyio.wait_all_tasks_blocked()
            returned_early = returned.is_set()
            gate.open()
        assert not returned_early and running.result(PATIENCE)[0] == 1000


# ---- Closing or dropping many things at once


def stepped_session(handle):
    session = handle.session(sample(0))
    session.step(sample(1))
    return session


def finished_stream(handle):
    stream = handle.stream([sample(1)])
    assert len(list(stream)) == 1
    return stream


def frozen_handle(handle):
    return handle.frozen()


def echo(*arguments):
    """Serves both calls and the steps of sessions."""
    return arguments


def thread_count(status):
    """It makes one system call, so that short-lived threads have little time to end unseen."""
    status.seek(0)
    return int(status.read(1 << 16).partition(b"Threads:")[2].split()[0])


@contextlib.contextmanager
def no_thread_can_start():
    usual = threading.stack_size(1 << 60)
    try:
        yield
    finally:
        threading.stack_size(usual)


@linux_only
@engine_or_client
@pytest.mark.parametrize("make", [stepped_session, finished_stream, frozen_handle])
def test_dropping_many_starts_no_threads(start, make):
    handle = start(echo)
    held = [make(handle) for _ in range(50)]
    with open("/proc/self/status", "rb", buffering=0) as status:
        before = thread_count(status)
        held.clear()
        assert thread_count(status) <= before


@linux_only
@pytest.mark.parametrize("start", ["tcp"], indirect=True)
@pytest.mark.parametrize("make", [stepped_session, frozen_handle])
def test_what_is_dropped_is_freed_though_no_thread_can_start(start, make, monkeypatch):
    def all_places_are_free():
        with contextlib.suppress(RuntimeError):
            return [make(client) for _ in range(20)]

    override(monkeypatch, sessions_per_connection=20, frozen_handles_per_connection=20)
    client = start(echo)
    held = all_places_are_free()
    with pytest.raises(RuntimeError, match="at most 20"):
        make(client)
    with no_thread_can_start():
        held.clear()
    until(all_places_are_free)


@linux_only
@engine_or_client
def test_dropped_streams_let_go_of_their_weights_though_no_thread_can_start(start):
    handle = start(Counted(), methods=["copies"])
    copies = handle.method("copies")
    before = copies.infer(0)
    streams = [handle.frozen(weights(n)).stream([sample(1)] * 10, capacity=2) for n in range(10)]
    until(lambda: all(stream.ready == 2 for stream in streams))
    assert copies.infer(0) == before + 10
    with no_thread_can_start():
        streams.clear()
    until(lambda: copies.infer(0) == before)


@engine_or_client
def test_closing_many_frozen_handles_does_not_delay_an_update(start, gate):
    async def update_behind_the_held_pass():
        updating = asyncio.create_task(handle.aupdate(weights(2)))
        await asyncio.sleep(0)  # The task sends the update.
        handle.stats()  # The engine has received it by then.
        gate.open()
        await updating

    handle = start(Probe(gate), max_batch=1, max_pending=64)
    frozen = [handle.frozen() for _ in range(20)]
    gate.occupy(handle)
    waiting = [handle.submit(sample(1)) for _ in range(20)]
    for each in frozen:
        each.close()
    asyncio.run(update_behind_the_held_pass())
    passes_before_the_update = sum(future.result(PATIENCE)[0] == 1 for future in waiting)
    assert passes_before_the_update <= 2


# ---- Callbacks


@engine_or_client
def test_a_callback_on_a_finished_future_runs_at_once_and_its_error_is_logged(start, caplog):
    def fail(future):
        calls.append((future, threading.current_thread()))
        raise KeyError("from the callback")

    calls, future = [], start(Probe()).submit(sample(1))
    future.result(PATIENCE)
    future.add_done_callback(fail)
    assert calls == [(future, threading.current_thread())]
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("prefetch", "ERROR")
    assert record.exc_info[1].args == ("from the callback",)


# ---- The end of a program


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_a_program_exits_cleanly_just_after_many_sessions_end(ending):
    code = """
        engine = prefetch.Engine(torch.nn.GRU(4, 16, batch_first=True), device="cpu")
        sessions = [engine.session(np.zeros((1, 16)), axis=1) for _ in range(5000)]
        for session in sessions:
            session.step(np.zeros((1, 4)))
        if sys.argv[1] == "close":
            for session in sessions:
                session.close()
        print(len(sessions))
        sessions.clear()
    """
    assert output_of(script(code, False, ending)) == "5000\n"


@pytest.mark.slow
@either
def test_no_thread_is_left_once_the_last_engine_is_closed(isolate):
    code = """
        import threading
        from tests.support import PATIENCE, SECRET, sample, until

        def use(handle):
            called = threading.Event()
            handle.submit(sample(1, 100_000)).add_done_callback(lambda _: called.set())
            assert called.wait(PATIENCE)
            stream = handle.stream(iter(lambda: 1.0, None), prepare=sample, workers=2)
            stream.get(PATIENCE)
            return stream, handle.frozen()

        first = prefetch.Engine(torch.nn.Identity(), device="cpu")
        last = prefetch.Engine(torch.nn.Identity(), device="cpu", isolate=isolate)
        address = last.serve("tcp://127.0.0.1:0", secret=SECRET).address
        clients = [last.client(), prefetch.connect(address, secret=SECRET)]
        still_held = [use(handle) for handle in (first, last, *clients)]
        for handle in *clients, first, last:
            handle.close()
        until(lambda: threading.enumerate() == [threading.main_thread()])
    """
    output_of(script(code, isolate))
