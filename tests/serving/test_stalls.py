"""A peer that only stalls loses no session and no frozen handle."""

import concurrent.futures
import contextlib
import gc
import itertools
import os
import signal
import time

import pytest

import prefetch
from benchmarks.relay import Relay
from tests.internals import has_open_calls, lone, override
from tests.serving.test_surviving import away, back
from tests.support import (
    SECRET,
    Probe,
    linux_only,
    output_of,
    python,
    sample,
    until,
    weights,
)

TCP = "tcp://127.0.0.1:0"
METHODS = {"step": lambda model, x, total: (model(total + x), total + x)}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    override(monkeypatch, seconds_of_silence=1.5)


@contextlib.contextmanager
def serving(address):
    code = """
        import sys, prefetch
        from tests.serving.test_stalls import METHODS
        from tests.support import SECRET, Counted
        methods = METHODS | {"copies": Counted.copies, "plan": lambda _, x: x[:, None] + 0}
        engine = prefetch.Engine(Counted(), methods=methods, device="cpu", threads=1)
        print(engine.serve(sys.argv[1], secret=SECRET, allow_update=True).address, flush=True)
        sys.stdin.read()
    """
    with python(code, address, stdin=-1) as process:
        yield process, process.stdout.readline().strip()
        process.kill()


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def once_it_works(call):
    def attempt():
        with contextlib.suppress(prefetch.BrokenError):
            return [call()]

    return until(attempt)[0]


@pytest.mark.slow
@pytest.mark.parametrize("reconnect", [True, False])
@pytest.mark.parametrize("kind", ["tcp", "path"])
def test_an_engine_stalls(kind, reconnect, path):
    with (
        serving(path if kind == "path" else TCP) as (process, address),
        prefetch.connect(address, secret=SECRET, reconnect=reconnect) as client,
        prefetch.connect(address, secret=SECRET, reconnect=reconnect) as alone,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        sessions = [each.method("step").session(sample(0)) for each in (client, lone(alone))]
        assert [each.step(sample(1))[0] for each in sessions * 2] == [1, 1, 2, 2]
        frozen, dropped = client.frozen(), client.frozen(weights(3))
        client.update(weights(2))
        assert client.proxy().copies(sample(0))[0] == 3
        stream = client.stream(map(sample, itertools.count()))
        with stopped(process):
            waits = [pool.submit(each.step, sample(100)) for each in sessions]
            waits += [pool.submit(client.stats), pool.submit(list, stream)]
            waits.append(client.submit(sample(1, 3_000_000)))
            for error in [each.exception() for each in waits]:
                assert isinstance(error, prefetch.BrokenError) and "silent" in str(error)
            for refused in client.stats, lambda: frozen.infer(sample(1)):
                with pytest.raises(prefetch.BrokenError, match="silent"):
                    refused()
            dropped.close()
        for session in sessions:
            assert once_it_works(lambda: session.step(sample(1)))[0] == 6  # noqa: B023
        assert (frozen.infer(sample(1))[0], client.infer(sample(1))[0]) == (1, 2)
        until(lambda: client.proxy().copies(sample(0))[0] == 2)
        until(lambda: not has_open_calls(client))
        with pytest.raises(prefetch.BrokenError, match="silent"):
            stream.get()


@pytest.mark.slow
def test_an_action_queue_asks_again_after_a_stall():
    with serving(TCP) as (process, address), prefetch.connect(address, secret=SECRET) as client:
        actions = client.method("plan").chunks()
        with stopped(process):
            with pytest.raises(TimeoutError):
                actions.step(sample(1), timeout=0)
            away(client)
        back(client)
        assert actions.step(sample(2))[0] == 2


@pytest.mark.slow
def test_an_engine_that_dies_in_its_stall_takes_the_sessions_along():
    with serving(TCP) as (process, address), prefetch.connect(address, secret=SECRET) as client:
        session = client.method("step").session(sample(0))
        session.step(sample(1))
        with stopped(process):
            away(client)
            process.kill()
        with serving(address):
            back(client)
            assert client.infer(sample(1))[0] == 1
            with pytest.raises(prefetch.BrokenError, match=r"was lost|can't connect"):
                session.step(sample(1))


@pytest.mark.slow
@pytest.mark.parametrize("end", ["dropped", "closed"])
def test_a_new_connection_leaves_the_old_one_to_its_sessions(end, threads_as_before):
    with (
        prefetch.Engine(Probe(), methods=METHODS, device="cpu") as engine,
        Relay(engine.serve(TCP, secret=SECRET).address) as relay,
    ):
        client = prefetch.connect(relay.address, secret=SECRET)
        old, unused = [client.method("step").session(sample(0)) for _ in range(2)]
        assert old.step(sample(1))[0] == 1
        (link,) = relay.links
        link.loses_replies = True
        until(lambda: len(relay.links) > 1)
        back(client)
        assert client.infer(sample(1))[0] == 1
        with pytest.raises(prefetch.BrokenError, match="silent"):
            old.step(sample(1))
        link.loses_replies = False
        assert once_it_works(lambda: old.step(sample(1)))[0] == 2
        assert unused.step(sample(1))[0] == 1
        if end == "closed":
            client.close()
            with pytest.raises(prefetch.ClosedError):
                old.step(sample(1))
        else:
            old = unused = None
            gc.collect()
        until(link.writers[1].is_closing)
        client.close()
    threads_as_before()


@pytest.mark.slow
@linux_only
def test_a_client_stalls_with_a_full_buffer_for_longer_than_keep_alive_takes(gate, monkeypatch):
    override(monkeypatch, keep_alive={"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 1})
    code = """
        import sys, numpy as np, prefetch
        client = prefetch.connect(sys.argv[1], secret=sys.argv[2])
        session = client.method("sum").session(np.zeros(2))
        print(session.step(np.ones(2))[0])
        print(client.infer(np.full(8_000_000, 7, np.float32))[-1], session.step(np.ones(2))[0])
    """
    methods = {"sum": lambda _, x, total: (total + x, total + x)}
    gate.shut()
    with (
        prefetch.Engine(Probe(gate), methods=methods, device="cpu", check=False) as engine,
        python(code, engine.serve(TCP, secret=SECRET).address, SECRET) as process,
    ):
        gate.wait_for_pass()
        with stopped(process):
            gate.open()
            time.sleep(4)  # The stall is what is tested.
        assert output_of(process).split() == ["1.0", "7.0", "2.0"]


@pytest.mark.slow
def test_what_was_left_on_the_old_connection_does_not_outlive_a_later_update():
    with (
        prefetch.Engine(Probe(horizon=4), device="cpu") as engine,
        Relay(engine.serve(TCP, secret=SECRET, allow_update=True).address) as relay,
        prefetch.connect(relay.address, secret=SECRET) as client,
    ):
        frozen, actions, (link,) = client.frozen(), client.chunks(), relay.links
        link.holds_requests = True
        with pytest.raises(prefetch.BrokenError, match="silent"):
            client.update(weights(2))
        assert once_it_works(lambda: client.update(weights(3))) == 1
        link.holds_requests = False
        assert once_it_works(lambda: frozen.infer(sample(1)))[0, 0] == 1
        assert (client.infer(sample(1))[0, 0], engine.version) == (3, 1)
        assert actions.step(sample(1234.5))[0] == 3 * 1234.5
        assert sample(1234.5).tobytes() not in link.sent  # It has moved to the new connection.


@pytest.mark.slow
def test_a_connection_that_comes_back_during_a_dial_stays_the_only_one():
    """A stream on one connection would hear late of an update by the other."""
    with (
        prefetch.Engine(Probe(), device="cpu") as engine,
        Relay(engine.serve(TCP, secret=SECRET, allow_update=True).address) as relay,
        prefetch.connect(relay.address, secret=SECRET) as client,
    ):
        (old,) = relay.links
        old.holds_requests = relay.holds_requests = True
        until(lambda: len(relay.links) > 1 and relay.links[-1].sent)
        old.holds_requests, new = False, relay.links[-1]
        back(client)
        stream = client.stream(itertools.repeat(sample(1)), capacity=4)
        new.holds_requests = False
        until(new.writers[1].is_closing)
        client.update(weights(2))
        assert stream.get()[0] == 2
