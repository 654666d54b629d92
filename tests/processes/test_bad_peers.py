"""Peers that lack the secret or break the protocol, on the socket of the test's own engine."""

import contextlib
import copy
import os
import pickle
import socket
import struct

import msgspec
import pytest

import prefetch
from tests.internals import loan, private_address, record_decoded_bytes
from tests.serving import wire
from tests.support import PATIENCE, Probe, linux_only, sample

CALL = wire.request(1, 5)
LAYOUT = CALL[2][0]  # of rows that have 8 bytes


@pytest.fixture
def admitted_rows():
    """Of the bad peer's: those that reach the scheduler."""
    return 0


@pytest.fixture
def client(admitted_rows):
    with prefetch.Engine(Probe()) as engine, engine.client() as client:
        assert client.infer(sample(1))[0] == 1
        yield client
        assert client.infer(sample(2))[0] == 2
        stats = client.stats()
        assert (stats.requests, stats.rows, client.version) == (2 + admitted_rows, 2, 0)


def connect(client):
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(private_address(client)[0])
    sock.settimeout(PATIENCE)
    return sock


def admitted(client):
    wire.shake_hands(sock := connect(client), private_address(client)[1])
    return sock


def test_the_call_that_these_tests_spoil_is_a_good_one():
    with prefetch.Engine(Probe()) as engine, engine.client() as client, admitted(client) as sock:
        sock.sendall(wire.frame(CALL))
        assert wire.next_reply(sock)[2][1:] == CALL[2][1:]


def test_without_the_secret_nothing_is_decoded(client, monkeypatch):
    decoded, key = record_decoded_bytes(monkeypatch), private_address(client)[1]
    with connect(client) as sock:
        sock.sendall(b"prefetch\1\0".ljust(74) + wire.frame(CALL))
        assert len(wire.read_to_the_end(sock)) <= 43 + 33  # a greeting and a verdict
    guess = pickle.loads(pickle.dumps(client).replace(key, bytes(len(key))))
    with pytest.raises(prefetch.BrokenError):
        guess.infer(sample(3))
    assert b"Request" not in b"".join(decoded)
    shown = repr(client) + repr(vars(client))
    assert key.hex() not in shown and repr(key) not in shown


def test_silent_connections_keep_nobody_out(client):
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(client))
        assert stack.enter_context(copy.copy(client)).stats().rows == 1


def frame_with(leaf, count=1, layout=LAYOUT):
    return wire.frame(["Request", 1, [layout, count, [leaf]]])


BAD_FRAMES = {
    "garbage": struct.pack("<Q", 3) + b"\xc1\xc1\xc1",
    "oversized": struct.pack("<Q", 2**60),
    "rows": frame_with(bytes(8), count=2),
    "leaves": frame_with("8 letter"),
    "layout": frame_with(bytes(8), layout=b"nonsense"),
    "keys": wire.frame([*CALL, [b"a", b"b"]]),
    "priority": wire.frame([*CALL, None, 7]),
    "weight": wire.frame(["Command", 1, ["Update", False, {"scale": ["float32", [5], b""]}]]),
    "direction": wire.frame(["Updated"]),
    "loan": frame_with(msgspec.msgpack.Ext(0, b"short")),
}


@pytest.mark.parametrize("name", BAD_FRAMES)
def test_a_bad_frame_ends_that_connection_alone(client, name):
    with admitted(client) as sock:
        sock.sendall(BAD_FRAMES[name])
        assert b"Reply" not in wire.read_to_the_end(sock)


@linux_only
@pytest.mark.parametrize(("sealed", "start"), [(False, 0), (True, 4092)])
def test_memory_that_could_crash_the_engine_is_refused(client, sealed, start):
    descriptor, leaf = loan(start, 8, sealed)
    with admitted(client) as sock:
        socket.send_fds(sock, [frame_with(leaf)], [descriptor])
        assert b"Reply" not in wire.read_to_the_end(sock)
    os.close(descriptor)


@pytest.mark.parametrize(
    ("target", "step", "admitted_rows", "message"),
    [
        (["act"], None, 1, "the engine has no such method"),
        (
            ["", b"none"],
            None,
            1,
            "the frozen handle was closed, or its maker dropped it or has gone",
        ),
        (
            ["", b"", b"any"],
            struct.pack("<16sQQ", b"none", 1, 2),
            0,
            "the session's state was lost with its replica; start a new session",
        ),
    ],
    ids=["method", "frozen weights", "session"],
)
def test_a_request_for_what_the_engine_lacks_is_refused(client, target, step, message):
    with admitted(client) as sock:
        sock.sendall(wire.frame(wire.request(1, 5, more=[None, 0, False, step], target=target)))
        assert wire.next_reply(sock)[4][1].startswith(message)
