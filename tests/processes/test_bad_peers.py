"""Peers that lack the secret or break the protocol, on the socket of the test's own engine."""

import contextlib
import os
import socket
import struct

import msgspec
import pytest

import prefetch
from prefetch._data.layout import Target, layout_of
from prefetch._data.messages import STEP, Command, Update
from prefetch._data.rows import Rows
from prefetch._data.weights import Weight
from prefetch._system.memory import Segment, memfd
from prefetch._transport import frames, handshake
from prefetch._transport.sharing import LOAN
from tests.logic.support import LAYOUTS, request_for
from tests.support import PATIENCE, Probe, linux_only, sample

CALL = request_for([0])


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
    sock.connect(client._invitation.path)
    return sock


def read_to_the_end(sock):
    sock.settimeout(PATIENCE)
    received = b""
    with contextlib.suppress(ConnectionError):
        while chunk := sock.recv(4096):
            received += chunk
    return received


def test_without_the_secret_nothing_is_decoded(client, monkeypatch):
    decoded, feed = [], frames.Splitter.feed
    monkeypatch.setattr(
        frames.Splitter, "feed", lambda *fed: decoded.append(bytes(fed[1])) or feed(*fed)
    )
    with connect(client) as sock:
        sock.sendall(b"prefetch\1\0".ljust(handshake.ANSWER.size) + frame_of(CALL))
        assert len(read_to_the_end(sock)) <= len(handshake.BUSY_GREETING + handshake.BUSY_VERDICT)
    guess = msgspec.structs.replace(client._invitation, secret=bytes(handshake.SIZE))
    with pytest.raises(prefetch.BrokenError):
        prefetch.Client(guess).infer(sample(3))
    assert b"Request" not in b"".join(decoded)
    assert client._invitation.secret.hex() not in repr(client._invitation)


def test_silent_connections_keep_nobody_out(client):
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(client))
        assert stack.enter_context(prefetch.Client(client._invitation)).stats().rows == 1


def frame_of(message, **changes):
    return frames.framed(frames.encode([msgspec.structs.replace(message, **changes)]))


def admitted(client):
    sock, address = socket.socket(socket.AF_UNIX), client._invitation
    address.enter(sock).close()
    return sock


BAD_FRAMES = {
    "garbage": frames.framed(b"\xc1\xc1\xc1"),
    "oversized": struct.pack("<Q", 2**60),
    "rows": frame_of(CALL, rows=Rows(LAYOUTS[0], 2, (bytes(8),))),
    "leaves": frame_of(CALL, rows=Rows(LAYOUTS[0], 1, ("8 letter",))),
    "layout": frame_of(CALL, rows=Rows(b"nonsense", 1, (bytes(8),))),
    "keys": frame_of(CALL, keys=[b"a", b"b"]),
    "priority": frame_of(CALL, priority=7),
    "weight": frame_of(Command(1, Update(False, {"scale": Weight("float32", (5,), b"")}))),
    "direction": frame_of(frames.Updated()),
    "loan": frame_of(CALL, rows=Rows(LAYOUTS[0], 1, (msgspec.msgpack.Ext(0, b"short"),))),
}


@pytest.mark.parametrize("name", BAD_FRAMES)
def test_a_bad_frame_ends_that_connection_alone(client, name):
    with admitted(client) as sock:
        sock.sendall(BAD_FRAMES[name])
        assert read_to_the_end(sock) == b""


@linux_only
@pytest.mark.parametrize(("sealed", "start"), [(False, 0), (True, 4092)])
def test_memory_that_could_crash_the_engine_is_refused(client, sealed, start):
    segment = Segment.shared(4096, 1)
    descriptor = os.dup(segment.descriptor) if sealed else memfd("may shrink")
    os.ftruncate(descriptor, 4096)
    loan = msgspec.msgpack.Ext(0, LOAN.pack(0, os.fstat(descriptor).st_ino, 4096, start, 8))
    with admitted(client) as sock:
        socket.send_fds(sock, [frame_of(CALL, rows=Rows(LAYOUTS[0], 1, (loan,)))], [descriptor])
        assert read_to_the_end(sock) == b""
    os.close(descriptor)


@pytest.mark.parametrize(
    ("target", "step", "admitted_rows", "message"),
    [
        (Target("act"), None, 1, f"the engine has no such method: {Target('act')}"),
        (
            Target(weights=b"none"),
            None,
            1,
            "the frozen handle was closed, or its maker dropped it or has gone",
        ),
        (
            Target(state=b"any"),
            STEP.pack(b"none", 1, 2),
            0,
            "the session's state was lost with its replica; start a new session",
        ),
    ],
)
def test_a_request_for_what_the_engine_lacks_is_refused(client, target, step, message):
    layout = layout_of(CALL.rows.layout.tree, CALL.rows.layout.leaves, target)
    with admitted(client) as sock:
        sock.sendall(frame_of(CALL, rows=Rows(layout, 1, CALL.rows.leaves), step=step))
        (reply,) = frames.Splitter(frames.decoder(frames.FROM_ENGINE)).feed(sock.recv(4096))
    assert reply.fault.message == message
