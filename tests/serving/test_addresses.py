"""Paths, TCP, secrets and TLS, as users set them up."""

import contextlib
import ctypes
import errno
import functools
import logging
import os
import pickle
import socket
import ssl
import stat
import threading
import traceback

import numpy as np
import pytest
import trustme
from numpy.testing import assert_array_equal

import prefetch
from benchmarks.relay import Relay
from tests.internals import override
from tests.serving import wire
from tests.support import SECRET, Probe, either, output_of, python, sample, slow, until, weights

LOOPBACK = "tcp://127.0.0.1:0"


@either
def test_a_path_serves_its_user_and_goes_with_its_server(isolate, path, threads_as_before):
    with prefetch.Engine(Probe(), device="cpu", isolate=isolate) as engine:
        with engine.serve(path) as server, prefetch.connect(path, reconnect=False) as client:
            assert server.address == str(path) and stat.S_IMODE(path.stat().st_mode) == 0o600
            assert (engine.update(weights(2)), client.version) == (1, 1)
            assert_array_equal(client.infer(sample(1, 100_000)), sample(2, 100_000))
            with pytest.raises(OSError, match="live engine"):
                engine.serve(path)
            server.close()
            with pytest.raises(prefetch.BrokenError):
                client.infer(sample(1))
        assert not path.exists() and engine.infer(sample(1))[0] == 2
        engine.serve(path)  # dropped, it serves on
        with prefetch.connect(path) as client:
            assert client.infer(sample(1))[0] == 2
    assert not path.exists()
    threads_as_before()


def test_a_dead_engines_path_is_taken_over_and_a_file_is_not(engine, path):
    path.write_text("notes")
    with pytest.raises(FileExistsError, match="other than a socket"):
        engine.serve(path)
    assert path.read_text() == "notes"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with engine.serve(path), prefetch.connect(path) as client:
        assert client.infer(sample(1))[0] == 1


def test_another_users_path_is_refused(engine, path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with engine.serve(path), pytest.raises(PermissionError, match="another user"):
        prefetch.connect(path)


@either
def test_a_port_is_free_again_with_its_server_and_its_engine(isolate):
    with prefetch.Engine(Probe(), device="cpu", isolate=isolate) as engine:
        server = engine.serve(LOOPBACK, secret=SECRET)
        with server, pytest.raises(OSError, match=f"can't serve at {server.address}"):
            engine.serve(server.address, secret=SECRET)
        assert engine.serve(server.address, secret=SECRET).address == server.address
    with pytest.raises(prefetch.BrokenError, match="refused"):
        prefetch.connect(server.address, secret=SECRET)
    with pytest.raises(prefetch.ClosedError):
        engine.serve(LOOPBACK, secret=SECRET)


@pytest.mark.parametrize(
    "address",
    [
        "localhost:7000",
        ":7000",
        "7000",
        "",
        "tcp://localhost",
        "tcp://:1",
        "http://localhost:1",
        "tcp://localhost:70000",
        "x" * 200,
        7000,
    ],
)
def test_an_address_that_can_not_be_meant(engine, address):
    for use in engine.serve, prefetch.connect:
        with pytest.raises((ValueError, TypeError), match=r"tcp://host:port|at most"):
            use(address, secret=SECRET)


@pytest.mark.parametrize("form", [" tcp://LOCALHOST:{}/\n", "TCP://localhost:{}"])
def test_an_address_as_people_write_it(engine, form):
    host, _, port = engine.serve(form.format(0), secret=SECRET).address.rpartition(":")
    with prefetch.connect(form.format(port), secret=SECRET) as client:
        assert host == "tcp://localhost" and client.infer(sample(1))[0] == 1


def test_an_ipv6_address_keeps_its_brackets():
    with pytest.raises(prefetch.BrokenError, match=r"tcp://\[::1\]:1\b"):
        prefetch.connect("tcp://[::1]:1", secret=SECRET)


def test_secrets(engine, path, monkeypatch):
    with pytest.raises(ValueError, match="PREFETCH_SECRET"):
        engine.serve(LOOPBACK)
    with pytest.raises(ValueError, match="at least 16"):
        engine.serve(LOOPBACK, secret="short")
    monkeypatch.setenv("PREFETCH_SECRET", SECRET)
    address = engine.serve(LOOPBACK).address
    for secret in None, SECRET.encode(), f"{SECRET}\r\n":
        with prefetch.connect(address, secret=secret) as client:
            assert client.infer(sample(1))[0] == 1
    for each in address, engine.serve(path, secret=SECRET).address:
        with pytest.raises(PermissionError, match="secret is not the engine's"):
            prefetch.connect(each, secret=SECRET[::-1], wait=600)


def reprs_within(value, depth=2):
    """What a debugger, or a traceback with its locals, would show of an object."""
    yield repr(value)
    if depth:
        for attribute in getattr(value, "__dict__", {}).values():
            yield from reprs_within(attribute, depth - 1)


def test_the_secret_shows_nowhere(server, caplog):
    caplog.set_level(logging.DEBUG)
    with Relay(server.address) as relay, prefetch.connect(relay.address, secret=SECRET) as client:
        client.infer(sample(1))
        shown = [*reprs_within(client), *reprs_within(server)]
        for address, secret in (
            (server.address, SECRET * 2),
            (f"tcp://me:{SECRET}@localhost:1", SECRET),
        ):
            with pytest.raises((PermissionError, ValueError)) as caught:
                prefetch.connect(address, secret=secret)
            shown += traceback.format_exception(caught.value)
    wire_bytes = b"".join(link.sent + link.received for link in relay.links)
    key = wire.KEY
    assert SECRET not in "".join(shown) + caplog.text and repr(key) not in "".join(shown)
    assert SECRET.encode() not in wire_bytes and key not in wire_bytes


@pytest.fixture
def names(monkeypatch):
    """Stands in for the name service, which is then never asked."""
    known, look_up = {}, socket.getaddrinfo

    def offline(name, port, *_, **__):
        options = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [x for host in known.get(name, [name]) for x in look_up(host, port, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", offline)
    return known


@pytest.fixture
def tried(monkeypatch):
    """The hosts of the TCP sockets that were to be bound or connected. None of them is."""
    hosts = []

    def refusing(real):
        def use(sock, route):
            if sock.family == socket.AF_UNIX:
                return real(sock, route)
            hosts.append(route[0])
            raise OSError(errno.ENETDOWN, "not in a test")

        return use

    for name in "bind", "connect":
        monkeypatch.setattr(socket.socket, name, refusing(getattr(socket.socket, name)))
    return hosts


@pytest.mark.parametrize(
    "host", ["0.0.0.0", "[::]", "192.0.2.1", "[::ffff:192.0.2.1]", "far", "both", "unknown"]
)
def test_beyond_loopback_needs_ssl_before_a_socket_is_opened(engine, names, host, monkeypatch):
    names.update(far=["2001:db8::1"], both=["127.0.0.1", "192.0.2.1"])
    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", None)
        for use in engine.serve, functools.partial(prefetch.connect, wait=None):
            with pytest.raises(ValueError, match=r"beyond loopback.*ssl=False.*--plaintext"):
                use(f"tcp://{host}:7000", secret=SECRET)


@pytest.mark.parametrize(
    ("host", "context"),
    [
        *[(host, None) for host in ("127.8.9.1", "[::1]", "[::ffff:127.0.0.1]", "near")],
        ("192.0.2.1", False),
        ("192.0.2.1", ssl.SSLContext),
    ],
)
def test_loopback_needs_no_ssl_and_beyond_it_either_choice_will_do(
    engine, names, tried, host, context, contexts
):
    names["near"] = ["127.0.1.1"]
    serving, connecting = contexts if context else (context, context)
    with pytest.raises(OSError, match="not in a test"):
        engine.serve(f"tcp://{host}:7000", secret=SECRET, ssl=serving)
    with pytest.raises(prefetch.BrokenError, match="not in a test"):
        prefetch.connect(f"tcp://{host}:7000", secret=SECRET, ssl=connecting)
    assert len(tried) == 2


@pytest.mark.parametrize("context", [None, False])
def test_a_name_that_moves_beyond_loopback_is_held_to_the_choice(server, names, context, request):
    names["moves"] = ["127.0.0.1"]
    address = server.address.replace("127.0.0.1", "moves")
    with prefetch.connect(address, secret=SECRET, ssl=context) as client:
        pickled = pickle.dumps(client)
    tried, names["moves"] = request.getfixturevalue("tried"), ["192.0.2.1"]
    why = "needs ssl=" if context is None else "not in a test"
    with pickle.loads(pickled) as copy, pytest.raises(prefetch.BrokenError, match=why):
        copy.infer(sample(1))
    assert bool(tried) == (context is False)


def test_ssl_is_a_context_or_false(engine, path):
    with pytest.raises(TypeError, match="or False"):
        engine.serve(LOOPBACK, secret=SECRET, ssl=True)
    with engine.serve(path, ssl=False), prefetch.connect(path, ssl=False) as client:
        assert client.infer(sample(1))[0] == 1


@pytest.mark.parametrize("kind", ["plain", slow("tls"), slow("routes"), slow("full"), slow("path")])
def test_a_short_wait_is_not_held_up_by_a_mute_listener(kind, names, contexts, path, monkeypatch):
    override(monkeypatch, seconds_of_silence=600)  # so that a try that sits it out hangs
    names["mute"] = ["127.0.0.1"] * (3 if kind == "routes" else 1)
    with contextlib.ExitStack() as stack:
        if kind == "path":
            stack.enter_context(socket.create_server(address := str(path), family=socket.AF_UNIX))
        else:
            mute = socket.create_server(("127.0.0.1", 0), backlog=0 if kind == "full" else 8)
            address = f"tcp://mute:{stack.enter_context(mute).getsockname()[1]}"
        if kind == "full":
            stack.enter_context(wire.dial(address))
        context = contexts[1] if kind == "tls" else None
        with pytest.raises(prefetch.BrokenError, match="timed out"):
            prefetch.connect(address, secret=SECRET, ssl=context, wait=0.2)


@pytest.mark.slow
def test_the_single_try_of_the_default_gets_over_a_slow_link(server):
    with Relay(server.address, delay=0.6) as relay, prefetch.connect(relay.address, secret=SECRET):
        assert len(relay.links) == 1


def test_wait_outlasts_an_engine_that_is_not_there_yet(engine, path, monkeypatch):
    with pytest.raises(prefetch.BrokenError, match=str(path)):
        prefetch.connect(path, wait=0.1)
    connect, tried = socket.socket.connect, threading.Semaphore(0)
    monkeypatch.setattr(socket.socket, "connect", lambda *to: tried.release() or connect(*to))
    threading.Thread(
        target=lambda: tried.acquire() and tried.acquire() and engine.serve(path)
    ).start()
    with prefetch.connect(path, wait=30) as client:
        assert client.infer(sample(1))[0] == 1


def test_a_client_works_after_a_pickle_and_a_fork(client):
    code = """
        import os, pickle, sys
        method = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(method.infer([1.0]), flush=True)
        if not os.fork():
            print(method.infer([2.0]), flush=True)
            sys.exit()
        os.wait()
        print(method.infer([3.0]), "torch" in sys.modules)
    """
    process = python(code, pickle.dumps(client.method("forward")).hex())
    assert output_of(process).split() == ["[1.]", "[2.]", "[3.]", "False"]


@pytest.mark.slow
def test_a_server_closes_while_an_isolated_pass_holds_the_gil(path):
    def hang(x):
        os.write(os.open(f"{path}.hung", os.O_CREAT | os.O_WRONLY), b"!")
        ctypes.PyDLL(None).pause()

    engine = prefetch.Engine(hang, device="cpu", isolate=True)
    with engine.serve(path):
        call = engine.submit(sample(1))
        until(lambda: os.path.exists(f"{path}.hung"))
    assert not path.exists()
    engine.close(timeout=0)
    assert isinstance(call.exception(), prefetch.ClosedError)


# ---- TLS


@pytest.fixture(scope="module")
def contexts():
    return new_contexts()


def new_contexts():
    authority = trustme.CA()
    serving, connecting = map(
        ssl.create_default_context, [ssl.Purpose.CLIENT_AUTH, ssl.Purpose.SERVER_AUTH]
    )
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(connecting)
    return serving, connecting


@either
def test_tls_hides_calls_of_any_size(isolate, contexts, threads_as_before):
    with prefetch.Engine(Probe(), device="cpu", isolate=isolate) as engine:
        server = engine.serve(LOOPBACK, secret=SECRET, ssl=contexts[0])
        with (
            Relay(server.address) as relay,
            prefetch.connect(relay.address, secret=SECRET, ssl=contexts[1]) as client,
        ):
            inputs = [
                np.random.default_rng(0).random(size, np.float32) for size in (1, 5_000_000) * 3
            ]
            for x, future in zip(inputs, list(map(client.submit, inputs)), strict=True):
                assert_array_equal(future.result(), x)
            assert b"Request" not in relay.links[0].sent
            relay.cut()
            until(lambda: len(relay.links) > 1 and "reconnecting" not in repr(client))
            assert client.infer(sample(1))[0] == 1
            with pytest.raises(TypeError, match="ssl="):
                pickle.dumps(client)
    threads_as_before()


def test_a_crowd_that_stalls_in_tls_holds_up_nobody(engine, contexts):
    address = engine.serve(LOOPBACK, secret=SECRET, ssl=contexts[0]).address
    with contextlib.ExitStack() as stack:
        first, *_ = [stack.enter_context(wire.dial(address)) for _ in range(300)]
        with prefetch.connect(address, secret=SECRET, ssl=contexts[1]) as client:
            assert client.infer(sample(1))[0] == 1
        wire.read_to_the_end(first)


def test_a_missing_client_certificate_is_named(engine):
    serving, connecting = new_contexts()
    serving.verify_mode = ssl.CERT_REQUIRED
    address = engine.serve(LOOPBACK, secret=SECRET, ssl=serving).address
    with pytest.raises(prefetch.BrokenError, match="certificate required"):
        prefetch.connect(address, secret=SECRET, ssl=connecting, wait=30)


@pytest.mark.slow
def test_tls_that_does_not_match_names_the_cause(engine, server, contexts, path):
    secure = engine.serve(LOOPBACK, secret=SECRET, ssl=contexts[0])
    for address, context, message in [
        (secure.address, ssl.create_default_context(), "certificate verify failed"),
        (server.address, contexts[1], "without ssl="),
        (secure.address, None, "needs it here too"),
    ]:
        with pytest.raises(prefetch.BrokenError, match=message):
            prefetch.connect(address, secret=SECRET, ssl=context)
    with pytest.raises(ValueError, match="CLIENT_AUTH"):
        engine.serve(LOOPBACK, secret=SECRET, ssl=contexts[1])
    with pytest.raises(ValueError, match="tcp://"):
        engine.serve(path, ssl=contexts[0])


@pytest.mark.slow
def test_a_tls_client_that_reads_nothing_does_not_outlast_the_engine(contexts, threads_as_before):
    with prefetch.Engine(lambda x: x.repeat(1, 8 << 20), device="cpu", check=False) as engine:
        address = engine.serve(LOOPBACK, secret=SECRET, ssl=contexts[0]).address
        sock = contexts[1].wrap_socket(wire.dial(address), server_hostname="127.0.0.1")
        wire.shake_hands(sock, wire.KEY)
        sock.sendall(wire.frame(wire.request(1, 5)))
        until(lambda: engine.stats().rows == 1)
    with sock:
        threads_as_before()


@pytest.mark.slow
def test_a_forked_child_leaves_its_parents_tls_alone():
    code = f"""
        import gc, os, prefetch
        from tests.serving.test_addresses import new_contexts
        serving, connecting = new_contexts()
        with prefetch.Engine(lambda x: -x, device="cpu") as engine:
            server = engine.serve({LOOPBACK!r}, secret={SECRET!r}, ssl=serving)
            client = prefetch.connect(server.address, secret={SECRET!r}, ssl=connecting)
            if not os.fork():
                gc.collect()
                os._exit(0)
            os.wait()
            print(client.infer(2))
    """
    assert python(code, under=["env", "PYTHONWARNINGS=ignore"]).communicate(timeout=100) == (
        "-2\n",
        "",
    )


def test_a_large_answer_in_flight_reaches_a_client_that_sends_on_as_the_engine_closes(gate):
    def forward(model, x):
        return model(x).repeat(1, 1 << 18)

    engine = prefetch.Engine(Probe(gate), forward=forward, device="cpu", check=False)
    with wire.enter(engine.serve(LOOPBACK, secret=SECRET).address)[0] as sock:
        gate.shut()
        sock.sendall(wire.frame(wire.request(1, 5)))
        gate.wait_for_pass()
        closing = threading.Thread(target=engine.close)
        closing.start()
        until(lambda: "closed" in repr(engine))
        gate.open()
        until(lambda: engine.stats().rows)
        for _ in range(200):
            sock.sendall(wire.frame())
        assert len(wire.next_reply(sock)[2][2][0]) == 2 << 20
    closing.join()
