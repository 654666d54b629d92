"""Every later engine must serve a client of version 1, and lets nobody else in."""

import contextlib
import random
import socket
import struct
import threading
from pathlib import Path

import msgspec
import pytest

import prefetch
from tests.internals import override, record_decoded_bytes
from tests.serving import wire
from tests.serving.recording import start_an_engine
from tests.support import SECRET, sample

LINES = [
    line.split() for line in Path(__file__).with_name("version-1.txt").read_text().splitlines()
]
SENT, HEARD = ([bytes.fromhex(data) for mark, data in LINES if mark == way] for way in "><")


def messages_in(recorded):
    return [message for frame in recorded for message in msgspec.msgpack.decode(frame[8:])]


def essence(reply):
    """Without what differs from run to run: tracebacks, and times."""
    _, number, rows, version, fault, parts, value = [
        *reply,
        *["", 0, None, 0, None, [], None][len(reply) :],
    ][:7]
    counters = (
        {key: value[key] for key in ("requests", "version")} if type(value) is dict else value
    )
    return number, rows, version, fault and fault[:3], parts, counters


def test_the_recorded_client_gets_the_recorded_answers():
    recorded_welcome, *rest = messages_in(HEARD)
    expected = {message[1]: essence(message) for message in rest if message[0] == "Reply"}
    with start_an_engine() as engine:
        address = engine.serve("tcp://127.0.0.1:0", secret=SECRET, allow_update=True).address
        sock, welcome = wire.enter(address)
        with sock:
            for message in messages_in(SENT):
                sock.sendall(wire.frame(message))
                if message[0] != "Release":
                    assert essence(wire.next_reply(sock)) == expected.pop(message[1])
    assert not expected and len(rest) > 10
    assert welcome[2:4] == recorded_welcome[2:4]
    # That client can do without "warnings", and casts nothing if "floats" is nil.
    changed = {"identity": 0, "warnings": [], "floats": None}
    assert (welcome[1] | changed).items() >= (recorded_welcome[1] | changed).items()


def test_a_client_of_a_later_version_is_told_the_engines(server):
    with wire.dial(server.address) as sock:
        sock.sendall(wire.answer_to(greeting := wire.read(sock, 43), version=7))
        assert (greeting[8:10], wire.read_to_the_end(sock)) == (b"\2\0", b"\4" + bytes(32))


def mutated(generator, data):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 5])):
        place, size = generator.randrange(len(data) or 1), generator.choice([0, 1, 1, 1, 4])
        data[place : place + generator.choice([size, size, 0, 1])] = generator.randbytes(size)
    return bytes(data)


def test_no_changed_or_replayed_handshake_gets_anything_decoded(server, gate, monkeypatch):
    generator, fed = random.Random(0), record_decoded_bytes(monkeypatch)
    earlier = bytes(74)
    for turn in range(300):
        with wire.dial(server.address) as sock:
            right = wire.answer_to(wire.read(sock, 43))
            answer = (mutated(generator, right) if turn % 10 else earlier) + wire.frame(
                wire.request(1, 1)
            )
            if not answer.startswith(earlier := right):
                with contextlib.suppress(OSError):
                    sock.sendall(answer)
                    sock.shutdown(socket.SHUT_WR)
                assert wire.read_to_the_end(sock)[:1] != b"\0"
    assert not (fed or gate.batches)


def test_changed_frames_harm_only_their_own_connection(caplog):
    generator = random.Random(0)
    with start_an_engine() as engine:
        address = engine.serve("tcp://127.0.0.1:0", secret=SECRET).address
        with prefetch.connect(address, secret=SECRET, reconnect=False) as honest:
            for turn in range(1500):
                body = mutated(generator, generator.choice(SENT)[8:])
                with wire.enter(address)[0] as sock, contextlib.suppress(ConnectionError):
                    sock.sendall(
                        struct.pack("<Q", len(body)) + body + wire.frame(wire.request(999, 1))
                    )
                    assert wire.next_reply(sock, 999)[4] is None
                if turn % 50 == 0:
                    assert honest.infer(sample(100 + turn))[0] == 100 + turn
        assert engine.version == 0
    assert {record.getMessage().split(": ")[1] for record in caplog.records} == {"ProtocolError"}


def test_a_crowd_that_stalls_holds_up_nobody_and_is_sent_away(server, client, monkeypatch):
    with contextlib.ExitStack() as stack:
        for number in range(256 + 50):  # more than may shake hands at once
            stack.enter_context(wire.dial(server.address)).sendall(b"prefetch"[: number % 9])
        newcomer = stack.enter_context(prefetch.connect(server.address, secret=SECRET))
        assert newcomer.infer(sample(1))[0] == client.infer(sample(1))[0] == 1
        override(monkeypatch, seconds_for_a_handshake=0.0)
        assert len(wire.read_to_the_end(stack.enter_context(wire.dial(server.address)))) == 43


@pytest.mark.parametrize(
    ("says", "error", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n".ljust(80), prefetch.BrokenError, "no prefetch engine"),
        (b"prefetch\1\0\0" + bytes(32 + 33), PermissionError, "secret"),
        (b"prefetch\1\0\1" + bytes(32 + 33), PermissionError, "secret"),
        (
            b"prefetch\0\0\0" + bytes(32) + b"\4" + bytes(32),
            prefetch.BrokenError,
            r"version 2 .* version 0",
        ),
    ],
    ids=["another server", "no proof", "claims to need no secret", "an older version"],
)
def test_an_impostor_or_an_older_engine_is_refused_at_once(says, error, message):
    def pretend():
        with listener.accept()[0] as sock:
            sock.sendall(says)
            wire.read_to_the_end(sock)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=pretend)).start()
        with pytest.raises(error, match=message):
            address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
            prefetch.connect(address, secret=SECRET, wait=600)
        thread.join()
