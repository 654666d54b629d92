"""What many clients cost the engine's process, and that a slow `serve` holds none of them up."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import prefetch
from tests.serving.test_addresses import LOOPBACK, new_contexts
from tests.support import PATIENCE, SECRET, linux_only, sample, until

CLIENTS = 12


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def widen(x):
    """Returns as many numbers as the sample says."""
    return x[:, :1].repeat(1, int(x[0, 0]))


@contextlib.contextmanager
def crowd(address, **options):
    """Connects the clients, each of which has had one small result."""
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(prefetch.connect(address, **options)) for _ in range(CLIENTS)
        ]
        for client in clients:
            client.infer(sample(1))
            client.stats()
        yield clients


def test_threads_do_not_grow_with_clients_that_had_large_results(path):
    with prefetch.Engine(widen, device="cpu") as engine, engine.serve(path), crowd(path) as clients:
        before = set(threading.enumerate())
        for client in clients:
            assert len(client.infer(sample(40_000))) == 40_000
        assert len(set(threading.enumerate()) - before) <= 2


@linux_only
def test_descriptors_do_not_grow_with_clients_that_had_large_results(path):
    with prefetch.Engine(widen, device="cpu") as engine, engine.serve(path), crowd(path) as clients:
        before = descriptors()
        for client in clients:
            for width in 40_000, 80_000, 160_000, 320_000:
                assert len(client.infer(sample(width))) == width
        until(lambda: descriptors() < before + CLIENTS)


def test_tls_connections_take_no_more_threads_than_plain_ones(engine):
    def threads_for_a_crowd(serving, connecting):
        with engine.serve(LOOPBACK, secret=SECRET, ssl=serving) as server:
            before = set(threading.enumerate())
            with crowd(server.address, secret=SECRET, ssl=connecting):
                return len(set(threading.enumerate()) - before)

    # The clients are in this process too, and each has a thread of its own with or without TLS.
    assert threads_for_a_crowd(*new_contexts()) <= threads_for_a_crowd(None, None) + 2


def test_a_slow_look_up_in_serve_holds_up_no_call_and_no_new_client(engine, path, monkeypatch):
    def slow_look_up(*arguments, **options):
        looking_up.set()
        found.wait()
        return getaddrinfo(*arguments, **options)

    def call_as_a_new_client():
        with prefetch.connect(path) as client:
            return client.infer(sample(2))[0]

    looking_up, found, getaddrinfo = threading.Event(), threading.Event(), socket.getaddrinfo
    engine.serve(path)
    monkeypatch.setattr(socket, "getaddrinfo", slow_look_up)
    with ThreadPoolExecutor(2) as pool:
        serving = pool.submit(engine.serve, LOOPBACK, secret=SECRET)
        try:
            assert looking_up.wait(PATIENCE)
            assert pool.submit(call_as_a_new_client).result(PATIENCE) == 2
            assert engine.infer(sample(3), timeout=PATIENCE)[0] == 3
        finally:
            found.set()
        serving.result(PATIENCE).close()
