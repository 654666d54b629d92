"""What a client that holds the secret may do, and how much of it."""

import dataclasses
import pickle
import struct
from typing import NamedTuple

import numpy as np
import pytest

import prefetch
from tests.internals import override
from tests.serving import wire
from tests.support import SECRET, Probe, sample, weights


def test_weights_need_allow_update(engine, server, client):
    for refused in client.update, client.frozen:
        with pytest.raises(PermissionError, match="allow_update=True"):
            refused(weights(2))
    update = ["Update", False, {"scale": ["float32", [], struct.pack("<f", 2)]}]
    with wire.enter(server.address)[0] as sock:
        for operation in update, ["Freeze", bytes(16), b"name", update]:
            sock.sendall(wire.frame(["Command", 1, operation]))
            assert wire.next_reply(sock)[4][0] == "PermissionError"
    assert (client.frozen().infer(sample(1))[0], engine.version) == (1, 0)


def test_no_client_makes_the_engine_write_a_file_or_run_a_pickle(engine, tmp_path):
    class Writing:
        def __reduce__(self):
            return open, (str(tmp_path / "pickled"), "w")

    address = engine.serve("tcp://127.0.0.1:0", secret=SECRET, allow_update=True).address
    packed = {"scale": [pickle.dumps(Writing()), "int", None, bytes(64)]}
    operations = (
        ["StartProfile"],
        ["StopProfile", str(tmp_path / "trace")],
        ["Update", False, {}, packed],
    )
    with wire.enter(address)[0] as sock:
        for operation in operations:
            sock.sendall(wire.frame(["Command", 1, operation]))
            assert wire.next_reply(sock)[4][0] in ("PermissionError", "ValueError")
    assert not list(tmp_path.iterdir())


@dataclasses.dataclass
class Plain:
    x: np.ndarray


class Named(NamedTuple):
    x: np.ndarray


@pytest.mark.parametrize("kind", [Plain, Named])
def test_the_model_gets_a_real_class_only_if_an_example_had_it(kind, path):
    def model(given, *state):
        is_real = [each.x * 0 + (type(each) is kind) for each in (given, *state)]
        return ((given, is_real), *state) if state else (given, is_real)

    with prefetch.Engine(model, device="cpu") as engine, engine.serve(path):
        engine.infer(kind(sample(1)))
        with prefetch.connect(path) as client:
            for real in 0, 1:
                echo, is_real = client.session(kind(sample(0))).step(kind(sample(2)))
                assert (type(echo), echo.x[0]) == (kind, 2)
                assert (
                    is_real[0][0] == is_real[1][0] == client.infer(kind(sample(3)))[1][0][0] == real
                )
                engine.warmup(kind(sample(0)))


def test_sessions_and_frozen_handles_are_limited_by_connection(path, monkeypatch):
    override(monkeypatch, sessions_per_connection=2, frozen_handles_per_connection=2)

    def session_of(client):
        (session := client.session(sample(0))).step(sample(1))
        return session

    with (
        prefetch.Engine(Probe(), forward=lambda _, *x: x, device="cpu") as engine,
        engine.serve(path),
    ):
        for make in session_of, prefetch.Client.frozen:
            with prefetch.connect(path) as client, prefetch.connect(path) as other:
                held = [make(client), make(client), make(other)]
                with pytest.raises(RuntimeError, match="at most 2"):
                    make(client)
                held[0].close()
                make(client)


def test_a_state_can_be_set_at_the_limit_of_sessions(path, monkeypatch):
    override(monkeypatch, sessions_per_connection=1)
    with (
        prefetch.Engine(lambda x, state: (x + state,) * 2, device="cpu") as engine,
        engine.serve(path),
        prefetch.connect(path) as client,
    ):
        session = client.session(sample(0))
        for value in range(20):
            session.state = sample(value)
            assert [session.step(sample(1))[0] for _ in range(2)] == [value + 1, value + 2]


def test_a_frame_beyond_the_limit_is_refused_at_its_first_bytes(server):
    with wire.enter(server.address)[0] as sock:
        sock.sendall(wire.frame(["Coming", 7]) + struct.pack("<Q", 2**30 + 1))
        assert wire.next_reply(sock)[4][:2] == [
            "InputError",
            f"this call is larger than the {2**30:,} bytes that a served engine takes at once",
        ]


def test_a_call_beyond_the_limit_fails_alone(server, monkeypatch):
    override(monkeypatch, bytes_in_a_frame=65 << 20)
    with prefetch.connect(server.address, secret=SECRET, reconnect=False) as client:
        with pytest.raises(prefetch.InputError, match="larger than"):
            client.infer(np.zeros(17 << 20, np.float32))
        assert client.infer(sample(1))[0] == 1


def test_constants_are_limited_on_both_sides(server, client):
    too_long = "x" * (256 << 10)
    with pytest.raises(prefetch.InputError, match="constants"):
        client.infer(prefetch.args(sample(1), too_long))
    with wire.enter(server.address)[0] as sock:
        sock.sendall(wire.frame(wire.request(1, 1, ["leaf", [], [], "", too_long])))
        assert b"Reply" not in wire.read_to_the_end(sock)
