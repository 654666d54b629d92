"""Whatever happens to the link or the engine, each call ends with its own answer or an error."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import pickle
import socket
import threading

import pytest

import prefetch
from benchmarks.relay import Relay
from tests.internals import lone
from tests.serving import wire
from tests.support import SECRET, Counted, Probe, linux_only, python, sample, slow, until, weights


def back(client):
    until(lambda: "reconnecting" not in repr(client))


def away(client):
    until(lambda: "reconnecting" in repr(client))


@pytest.fixture
def relay(server):
    with Relay(server.address) as relay:
        yield relay


@pytest.fixture
def far(relay):
    with prefetch.connect(relay.address, secret=SECRET) as client:
        yield lone(client)


@contextlib.contextmanager
def serving(address):
    code = f"""
        import sys, torch, prefetch
        engine = prefetch.Engine(lambda x: x + 1, device="cpu", threads=1)
        print(engine.serve(sys.argv[1], secret={SECRET!r}).address, flush=True)
        sys.stdin.read()
    """
    with python(code, address, stdin=-1) as process:
        yield process.stdout.readline().strip()
        process.kill()


@pytest.mark.parametrize("kind", ["tcp", slow("path")])
def test_the_engine_is_killed_and_restarted_under_load(kind, path):
    right, broken, done = [0] * 4, [0] * 4, threading.Event()

    def call(caller):
        ways = [
            client.infer,
            lambda x: client.submit(x).result(),
            lambda x: next(iter(client.stream([x]))),
        ]
        for value, way in zip(itertools.count(caller, 4), itertools.cycle(ways)):
            if done.is_set():
                return
            try:
                assert way(sample(value, 50_000 if caller == 0 else 2))[-1] == value + 1
                right[caller] += 1
            except prefetch.BrokenError:
                broken[caller] += 1
                done.wait(0.01)

    with concurrent.futures.ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        with serving(path if kind == "path" else "tcp://127.0.0.1:0") as address:
            client = prefetch.connect(address, secret=SECRET)
            callers = list(map(pool.submit, [call] * 4, range(4)))
            until(lambda: min(right) > 20)
        until(lambda: all(broken))
        with serving(address):
            before = max(right)
            until(lambda: min(right) > before + 20)
    client.close()
    assert [caller.result() for caller in callers] == [None] * 4


@pytest.mark.slow
def test_a_pulled_cable_ends_every_kind_of_wait_and_then_it_works_again(far, relay):
    relay.pulled = True
    waits = [lambda: far.infer(sample(1)), far.stats, lambda: far.infer(sample(1, 3_000_000))]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        errors = [each.exception() for each in list(map(pool.submit, waits))]
    assert all(isinstance(each, prefetch.BrokenError) and "silent" in str(each) for each in errors)
    with pytest.raises(prefetch.BrokenError):
        far.submit(sample(1))
    relay.pulled = False
    back(far)
    assert far.infer(sample(2))[0] == 2


@pytest.mark.slow
def test_a_link_that_loses_one_direction_counts_as_lost(far, relay):
    relay.links[0].loses_requests = True
    assert isinstance(far.submit(sample(1)).exception(), prefetch.BrokenError)


@pytest.mark.slow
def test_a_long_pass_is_not_taken_for_silence(far, relay, gate):
    links = len(relay.links)
    gate.shut()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(far.infer, sample(1))
        until(lambda: all(link.sent.count(wire.frame()) > 13 for link in relay.links))
        gate.open()
        assert call.result()[0] == 1
    assert (len(relay.links), gate.batches) == (links, [[1]])


def test_what_a_client_held_is_freed_when_its_connection_ends(gate):
    with prefetch.Engine(Counted(gate), methods=["copies"], device="cpu") as engine:
        address = engine.serve("tcp://127.0.0.1:0", secret=SECRET).address
        with wire.enter(address)[0] as sock:
            sock.sendall(wire.frame(["Command", 1, ["Freeze", bytes(16)]]))
            wire.next_reply(sock)
            engine.update(weights(2))
            assert engine.proxy().copies(sample(0))[0] == 2
        until(lambda: engine.proxy().copies(sample(0))[0] == 1)


@linux_only
def test_the_system_is_told_to_end_a_vanished_clients_connection_in_a_minute(server, monkeypatch):
    accepted, accept = [], socket.socket.accept
    monkeypatch.setattr(
        socket.socket, "accept", lambda x: accepted.append(accept(x)) or accepted[-1]
    )
    with wire.enter(server.address)[0]:
        sock = accepted[0][0]
        idle, interval, count, limit = [
            sock.getsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"))
            for name in ("KEEPIDLE", "KEEPINTVL", "KEEPCNT", "USER_TIMEOUT")
        ]
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert (idle + interval * count, limit) == (60, 0)


def test_a_client_that_dies_in_mid_frame_or_stops_reading_holds_up_nobody(server, client, engine):
    with wire.enter(server.address)[0] as dying:
        dying.sendall(wire.frame(wire.request(1, 1))[:-3])
        assert client.infer(sample(2))[0] == 2
    with wire.enter(server.address)[0] as deaf, contextlib.suppress(TimeoutError):
        deaf.settimeout(1)
        message = wire.request(0, 1)
        message[2] = [
            message[2][0].replace(b"\x91\x02", b"\x91\xce\x00\x10\x00\x00"),
            1,
            [bytes(4 << 20)],
        ]
        for message[1] in range(1000):
            deaf.sendall(wire.frame(message))
            assert client.infer(sample(3))[0] == 3
    assert 16 < message[1] < 200
    until(lambda: engine.stats().pending == 0)


def test_what_was_held_breaks_with_its_connection_and_the_rest_comes_back(far, relay):
    method, proxy, frozen = far.method("forward"), far.proxy(), far.frozen()
    stream, session = far.stream(map(sample, itertools.count())), far.session(sample(0))
    assert method.infer(sample(1))[0] == proxy(sample(1))[0] == stream.get()[0] + 1 == 1
    links = len(relay.links)
    relay.cut()
    until(lambda: len(relay.links) > links)
    back(far)
    assert method.infer(sample(2))[0] == proxy(sample(2))[0] == 2
    for lost in (
        lambda: list(stream),
        lambda: session.step(sample(1)),
        lambda: frozen.infer(sample(1)),
        lambda: frozen.method("forward").infer(sample(1)),
    ):
        with pytest.raises(prefetch.BrokenError, match="was lost"):
            lost()


def test_setting_its_state_revives_a_session_after_a_restart(path):
    def engine():
        return prefetch.Engine(Probe(), methods={"sum": lambda _, x, state: (x + state,) * 2})

    with engine() as first, first.serve(path):
        client = prefetch.connect(path)
        session = client.method("sum").session(sample(10))
        session.step(sample(1))
        saved = session.state
    away(client)
    with pytest.raises(prefetch.BrokenError):
        session.state = saved
    with engine() as second, second.serve(path), client:
        back(client)
        with pytest.raises(prefetch.BrokenError):
            session.step(sample(1))
        session.state = saved
        assert session.step(sample(1))[0] == 12
        assert session.step(sample(1), reset=True)[0] == 11


def test_a_new_engine_at_the_address_is_taken_as_it_is(path):
    with prefetch.Engine(Probe(), device="cpu") as first, first.serve(path):
        client = prefetch.connect(path)
        pickled = pickle.dumps(client.frozen())
        first.update(weights(2))
    away(client)
    with pytest.raises(prefetch.BrokenError):
        client.infer(sample(1))
    with (
        prefetch.Engine(Probe().double(), pad=7, check=False, device="cpu") as second,
        second.serve(path),
        second.frozen(),
    ):
        back(client)
        assert (client.infer(sample(1)).tolist(), client.version) == ([1, 1] + [7] * 14, 0)
        with pytest.raises(prefetch.BrokenError, match="restarted"):
            pickle.loads(pickled).infer(sample(1))
    away(client)
    client.close()
    with pytest.raises(prefetch.ClosedError, match="client was closed"):
        client.infer(sample(1))


def test_methods_are_those_of_the_engine_that_is_there_now(path):
    with prefetch.Engine(Probe(), methods={"old": Probe.forward}) as first, first.serve(path):
        old = (client := prefetch.connect(path)).method("old")
    away(client)
    with prefetch.Engine(Probe(), methods={"new": Probe.forward}) as second, second.serve(path):
        back(client)
        assert old.method("new").infer(sample(1))[0] == 1
        with pytest.raises(ValueError, match=r"no method 'old'; its methods= are \['new'\]"):
            old.infer(sample(1))
    client.close()


def test_the_first_async_call_in_a_process_connects_off_the_loop(far, relay):
    async def main():
        call = asyncio.create_task(copy.ainfer(sample(1)))
        await asyncio.to_thread(until, lambda: len(relay.links) > links)
        assert not call.done()
        relay.cut()
        with pytest.raises(prefetch.BrokenError, match="can't connect"):
            await call

    copy, relay.pulled = pickle.loads(pickle.dumps(far.method("forward"))), True
    links = len(relay.links)
    asyncio.run(main())


def test_without_reconnect_it_stays_broken(relay, threads_as_before):
    client = prefetch.connect(relay.address, secret=SECRET, reconnect=False)
    relay.cut()
    threads_as_before()
    with pytest.raises(prefetch.BrokenError, match="was lost"):
        client.infer(sample(1))


def test_a_dropped_client_stops_trying(server, threads_as_before):
    client = prefetch.connect(server.address, secret=SECRET)
    server.close()
    away(client)
    del client
    threads_as_before()


@pytest.mark.parametrize("delay", [None, 2])
def test_an_action_queue_plays_on_and_refills_once_the_engine_is_back(path, gate, delay):
    with prefetch.Engine(Probe(gate, horizon=10), device="cpu") as engine:
        with engine.serve(path):
            actions = (client := prefetch.connect(path)).chunks(refill_at=9, delay=delay)
            assert actions.step(sample(0))[0] == 0
            gate.shut()
            assert actions.step(sample(50))[0] == 1
            gate.wait_for_pass()
        away(client)
        gate.open()
        assert [actions.step(sample(50))[0] for _ in range(8)] == list(range(2, 10))
        with pytest.raises(prefetch.BrokenError):
            actions.step(sample(50))
        with engine.serve(path), client:
            back(client)
            assert actions.step(sample(100))[0] == 100
        with pytest.raises(prefetch.ClosedError):
            actions.step(sample(100))


def test_a_chunk_that_was_lost_is_asked_for_again_once_the_engine_is_back(path, gate):
    with prefetch.Engine(Probe(gate, horizon=10), device="cpu") as engine:
        with engine.serve(path):
            actions = (client := prefetch.connect(path)).chunks()
            gate.shut()
            with pytest.raises(TimeoutError):
                actions.step(sample(0), timeout=0)
        away(client)
        gate.open()
        with engine.serve(path), client:
            back(client)
            assert actions.step(sample(100))[0] == 100


def test_a_queue_that_holds_goes_on_while_the_engine_is_away(path):
    with prefetch.Engine(Probe(horizon=2), device="cpu") as engine:
        with engine.serve(path):
            actions = (client := prefetch.connect(path)).chunks(refill_at=0, on_empty="hold")
            actions.step(sample(0))
        away(client)
        assert ([actions.step(sample(50))[0] for _ in range(3)], actions.waits) == ([1, 1, 1], 3)
        actions.reset()
        with client, pytest.raises(prefetch.BrokenError):
            actions.step(sample(50))
