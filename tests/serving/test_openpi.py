"""openpi's websocket protocol, with the unmodified `openpi-client` as the robot."""

import collections
import contextlib
import dataclasses
import gc
import http.client
import logging
import os
import signal
import socket
import ssl
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import msgpack
import numpy as np
import pytest
import torch
import trustme
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets import ConnectionClosed, InvalidStatus

import prefetch
from tests.internals import override
from tests.serving.test_programs import FACTORY, running
from tests.support import (
    DIE,
    PATIENCE,
    RAISE,
    SECRET,
    Probe,
    either,
    output_of,
    python,
    sample,
    script,
    until,
    weights,
)

WS = "ws://127.0.0.1:0"
# The client opens its connection in a way that later versions of websockets warn of.
pytestmark = pytest.mark.filterwarnings("ignore:connect.. must be used:DeprecationWarning")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def robot():
    """Returns a function that connects one. The client has no `close` of its own."""
    with contextlib.ExitStack() as stack:

        def connect(address, api_key=SECRET):
            policy = WebsocketClientPolicy(address, api_key=api_key)
            stack.callback(policy._ws.close)
            return policy

        yield connect


@pytest.fixture
def pool(gate):
    with ThreadPoolExecutor(8) as pool:
        yield pool
        gate.open()


@pytest.fixture
def address(engine):
    return engine.serve(WS, secret=SECRET).address


def act(policy, value):
    return policy.infer(sample(value))["actions"][0]


def place_of(address):
    return urlsplit(address).hostname, urlsplit(address).port


def status(address, path="/healthz", **headers):
    """Returns `None` if nothing answers there."""
    with contextlib.closing(http.client.HTTPConnection(*place_of(address), PATIENCE)) as link:
        try:
            link.request("GET", path, headers=headers)
            return link.getresponse().status
        except ConnectionError:
            return None


def bare_robot(address):
    """Returns the socket of a websocket that reads nothing after its handshake."""
    sock = socket.create_connection(place_of(address), PATIENCE)
    sock.sendall(
        b"GET / HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
        b"Authorization: Api-Key %s\r\n\r\n" % SECRET.encode()
    )
    assert sock.recv(12) == b"HTTP/1.1 101"
    return sock


def header(size):
    """That of a binary frame, with a mask that changes nothing."""
    return struct.pack(">BBQI", 0x82, 0xFF, size, 0)


def all_from(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


# ---- Calls


@either
def test_robots_share_batches_and_see_updates(isolate, gate, robot, pool):
    with prefetch.Engine(Probe(gate), device="cpu", isolate=isolate) as engine:
        address = engine.serve(WS, secret=SECRET).address
        robots = [robot(address) for _ in range(4)]
        gate.occupy(engine)
        calls = [pool.submit(act, each, n) for n, each in enumerate(robots)]
        until(lambda: engine.stats().pending == 5)
        assert status(address) == 200 and robots[0]._ws.ping().wait(PATIENCE)
        gate.open()
        assert [call.result() for call in calls] == [0, 1, 2, 3]
        assert sorted(gate.batches[-1]) == [0, 1, 2, 3] and engine.stats().rows == 5
        engine.update(weights(10))
        assert act(robots[0], 2) == 20


def test_the_server_speaks_first_and_times_each_call(engine, address, robot):
    policy = robot(address)
    assert policy.get_server_metadata() == {}
    first, second = [policy.infer(sample(1)) for _ in range(2)]
    assert list(first) == ["actions", "server_timing"]
    assert list(first["server_timing"]) == ["infer_ms"]
    assert second["server_timing"]["prev_total_ms"] >= first["server_timing"]["infer_ms"] > 0
    metadata = {"pose": np.arange(3.0), "arm": {"joints": (1, 2), "hz": np.float32(50)}}
    told = robot(engine.serve(WS, secret=SECRET, metadata=metadata).address).get_server_metadata()
    np.testing.assert_equal(told, metadata | {"arm": {"joints": [1, 2], "hz": 50}})


def test_an_observation_reaches_the_model_as_a_sample_would(robot):
    observation = {
        "images": {"top": np.full((224, 224, 3), 7, np.uint8), "wrist": None},
        "joints": np.arange(4, dtype=">f4")[::2],
        "nothing": np.zeros((0, 3)),
        "plain": {"list": [[1.5, 2.0]], "int": 3, "float": 0.5, "flag": True},
        "scalar": np.int16(4),
    }
    with prefetch.Engine(lambda x: x, device="cpu") as engine:
        result = robot(engine.serve(WS, secret=SECRET).address).infer(observation)
        del result["server_timing"]
        assert msgpack_numpy.packb(result) == msgpack_numpy.packb(engine.infer(observation))


def test_robots_with_different_prompts_share_a_batch(gate, robot, pool):
    def forward(model, batch):
        return {"y": model(batch["state"]), "said": [text.upper() for text in batch["prompt"]]}

    prompts = [
        "",
        "öffne die Tür 🚪",
        np.str_("wave"),
        np.array("pour " * 999),
        np.array("é", ">U3"),
    ]
    with prefetch.Engine(Probe(gate), forward=forward, device="cpu") as engine:
        address = engine.serve(WS, secret=SECRET).address
        gate.shut()
        engine.submit({"state": sample(9), "prompt": "wait"})
        gate.wait_for_pass()
        observations = [{"state": sample(n), "prompt": text} for n, text in enumerate(prompts)]
        calls = [pool.submit(robot(address).infer, each) for each in observations]
        until(lambda: engine.stats().pending == 6)
        gate.open()
        assert [call.result()["said"] for call in calls] == [str(x).upper() for x in prompts]
        assert sorted(gate.batches[-1]) == [0, 1, 2, 3, 4]


@dataclasses.dataclass
class Plan:
    moves: torch.Tensor


Pair = collections.namedtuple("Pair", "moves value")
RESULTS = {
    "tuple": (lambda x: (x, x.sum(1)), {"actions": [[1, 1], 2]}),
    "named tuple": (lambda x: Pair(x, None), {"actions": [[1, 1], None]}),
    "dataclass": (lambda x: Plan(x), {"actions": {"moves": [1, 1]}}),
    "scalar": (lambda x: x.sum(1).long(), {"actions": 2}),
    "complex": (lambda x: x.sum(1) * 1j, {"actions": 2j}),
    "bfloat16": (lambda x: {"y": x.bfloat16()}, {"y": [1, 1]}),
    "its own timing": (lambda x: {"y": x, "server_timing": x}, {"y": [1, 1]}),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_any_result_goes_out_as_a_map(kind, robot):
    model, expected = RESULTS[kind]
    with prefetch.Engine(model, device="cpu") as engine:
        result = robot(engine.serve(WS, secret=SECRET).address).infer(sample(1))
    assert list(result.pop("server_timing")) == ["infer_ms"]
    np.testing.assert_equal(result, expected)


def test_an_error_is_one_frame_of_text_and_the_robot_goes_on(address, robot, caplog):
    policy = robot(address)
    with pytest.raises(RuntimeError, match=r"\nModelError: .*KeyError: 'a bad sample'$"):
        act(policy, RAISE)
    assert "support.py" in caplog.text  # The traceback stays with the server.
    with pytest.raises(RuntimeError, match=r"InputError: sample\['x'\] is a ragged list"):
        policy.infer({"x": [[1], [1, 2]]})
    objects = {b"__ndarray__": True, b"data": b"\1" * 8, b"dtype": "|O", b"shape": [1]}
    with pytest.raises(RuntimeError, match=r"observation\['x'\] can't be read: its dtype"):
        policy.infer({"x": objects})
    for frame in "text", b"\xc1", b"", msgpack.packb(None), msgpack.packb([b"\xff"]):
        policy._ws.send(frame)
        assert policy._ws.recv().startswith("InputError: ")
    assert act(policy, 3) == 3


# ---- Who gets in


def test_the_secret_is_the_api_key(engine, address, robot, monkeypatch):
    for key in None, "wrong", SECRET + "x", SECRET[:-1]:
        with pytest.raises(InvalidStatus, match="401"):
            robot(address, key)
    assert status(address, "/", Authorization=f"Bearer {SECRET}") == 401
    assert status(address, "/", Authorization="Api-Key \xff") == 401
    monkeypatch.setenv("PREFETCH_SECRET", f"{SECRET}, again\n")
    assert act(robot(engine.serve(WS).address, f"{SECRET}, again"), 1) == 1
    for_all = engine.serve(WS, secret=False).address
    assert act(robot(for_all, None), 2) == act(robot(for_all, "any"), 2) == 2
    for path in "/", "/healthz":
        assert status(for_all, path, Origin="http://localhost") == 403


@pytest.mark.parametrize(
    ("address", "options", "why"),
    [
        (WS, {"secret": None}, "needs a secret.*secret=False"),
        (WS, {"secret": "short"}, "at least 16"),
        (WS, {"secret": "é" * 16}, "printable ASCII"),
        (WS, {"allow_update": True}, "no updates"),
        (WS, {"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)}, "wss:// goes with ssl="),
        (WS, {"metadata": [1]}, "must be a mapping"),
        (WS, {"metadata": {"x": torch.ones(1)}}, "metadata can't be sent.*Tensor"),
        (WS, {"metadata": {"x": np.array([None])}}, "metadata can't be sent.*object"),
        ("wss://127.0.0.1:0", {}, "wss:// goes with ssl="),
        ("wss://127.0.0.1:0", {"ssl": False}, "wss:// goes with ssl="),
        ("ws://0.0.0.0:0", {}, "beyond loopback"),
        ("ws://127.0.0.1", {}, "ws://host:port"),
        ("tcp://127.0.0.1:0", {"secret": False}, "only for ws://"),
        ("engine", {"secret": False}, "only for ws://"),
        ("tcp://127.0.0.1:0", {"metadata": {}}, "metadata is for openpi"),
    ],
)
def test_arguments_that_do_not_go_together(engine, address, options, why):
    with pytest.raises((ValueError, TypeError), match=why):
        engine.serve(address, **{"secret": SECRET} | options)


def test_connect_names_the_right_client(address):
    with pytest.raises(ValueError, match="is for openpi-client"):
        prefetch.connect(address, secret=SECRET)


def test_tls(engine, robot, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with engine.serve("wss://127.0.0.1:0", secret=SECRET, ssl=context) as server:
        silent = socket.create_connection(place_of(server.address), PATIENCE)
        with pytest.raises(ssl.SSLCertVerificationError):
            robot(server.address)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert act(policy := robot(server.address), 5) == 5
        assert not policy._ws.socket.session.has_ticket  # One would now and then hang this client.
    with silent:
        assert all_from(silent) == b""


def test_ipv6(engine, robot):
    try:
        server = engine.serve("ws://[::1]:0", secret=SECRET)
    except OSError:
        pytest.skip("this machine has no IPv6")
    assert server.address.startswith("ws://[::1]:") and act(robot(server.address), 1) == 1


@pytest.mark.slow
def test_bad_peers_harm_nobody_and_leave_no_noise(engine, address, robot, caplog):
    caplog.set_level(logging.INFO)
    policy = robot(address)
    with bare_robot(address) as oversized:
        oversized.sendall(header(2**30 + 1))
        assert b"exceeds limit of 1073741824 bytes" in all_from(oversized)
    with bare_robot(address) as unmasked:
        unmasked.sendall(b"\x82\x01\x00")
        assert b"incorrect masking" in all_from(unmasked)
    with socket.create_connection(place_of(address), PATIENCE) as stranger:
        stranger.sendall(b"hello\r\n\r\n")
        all_from(stranger)
    with bare_robot(address) as deaf:
        frame = msgpack_numpy.packb(sample(1, 4_000_000))  # more than the sockets can hold
        deaf.sendall(header(len(frame)) + frame)
        until(lambda: engine.stats().rows)
        assert act(policy, 2) == 2
        engine.close()
    assert [record for record in caplog.records if record.name != "root"] == []


@pytest.mark.parametrize(
    "limit", [{"seconds_for_a_robots_handshake": 0.5}, {"robots_in_a_handshake": 2}], ids=str
)
def test_a_silent_peer_makes_way(limit, engine, robot, monkeypatch):
    override(monkeypatch, **{"seconds_for_a_robots_handshake": 1000} | limit)
    address = engine.serve(WS, secret=SECRET).address
    policy = robot(address)
    with contextlib.ExitStack() as stack:
        oldest, *_ = [
            stack.enter_context(socket.create_connection(place_of(address), PATIENCE))
            for _ in range(3)
        ]
        assert all_from(oldest) == b""
        assert act(policy, 1) == act(robot(address), 1) == 1


# ---- Endings


def test_a_robot_that_leaves_takes_its_call_back(engine, gate, address, robot):
    gate.occupy(engine)
    (policy := robot(address))._ws.send(msgpack_numpy.packb(sample(7)))
    until(lambda: engine.stats().pending == 2)
    policy._ws.close()
    until(lambda: engine.stats().pending == 1)
    gate.open()
    assert act(robot(address), 1) == 1 and 7 not in gate.seen


def test_closing_the_server_ends_its_connections_and_frees_the_port(engine, gate, robot, pool):
    with engine.serve(WS, secret=SECRET) as server:
        idle, held = robot(server.address), gate.occupy(engine)
        waiting = pool.submit(act, robot(server.address), 7)
        until(lambda: engine.stats().pending == 2)
    for call in waiting.result, lambda: act(idle, 1):
        with pytest.raises(ConnectionClosed, match="the server has stopped"):
            call()
    assert "closed" in repr(server) and status(server.address) is None
    until(lambda: engine.stats().pending == 1)
    gate.open()
    assert held.result()[0] == 1000
    assert act(robot(engine.serve(server.address, secret=SECRET).address), 2) == 2


@either
def test_closing_the_engine_answers_the_pass_and_fails_the_rest(isolate, gate, robot, pool):
    with prefetch.Engine(Probe(gate), device="cpu", isolate=isolate) as engine:
        address = engine.serve(WS, secret=SECRET).address
        gate.shut()
        in_the_pass = pool.submit(act, robot(address), 1)
        gate.wait_for_pass()
        waiting = pool.submit(act, robot(address), 2)
        until(lambda: engine.stats().pending == 2)
        closing = pool.submit(engine.close)
        until(lambda: status(address) is None)
        assert "ClosedError: the engine was closed" in str(waiting.exception())
        gate.open()
        assert in_the_pass.result() == 1 and closing.result() is None


@pytest.mark.slow
def test_whoever_dials_just_as_the_engine_closes_is_not_left_waiting(gate, robot, pool):
    def dial_until_refused(address):
        while status(address):
            pass

    for _ in range(40):
        with prefetch.Engine(Probe(gate), device="cpu", check=False) as engine:
            address = engine.serve(WS, secret=SECRET).address
            gate.shut()
            try:
                pool.submit(act, robot(address), 1)  # which keeps the server from ending
                gate.wait_for_pass()
                dialers = [pool.submit(dial_until_refused, address) for _ in range(5)]
                assert status(address) == 200
                pool.submit(engine.close)
                assert [dialer.result(5) for dialer in dialers] == [None] * 5
            finally:
                gate.open()


@pytest.mark.slow
def test_a_broken_engine_says_so_and_is_not_healthy(robot):
    with prefetch.Engine(Probe(), device="cpu", isolate=True) as engine:
        address = engine.serve(WS, secret=SECRET).address
        with pytest.raises(RuntimeError, match="BrokenError"):
            act(robot(address), DIE)
        until(lambda: status(address) is None)


@pytest.mark.slow
def test_a_frozen_robot_that_is_owed_nothing_is_not_waited_for():
    with (
        running(
            "-m", "prefetch", "serve", FACTORY, "--listen", WS, PREFETCH_SECRET=SECRET
        ) as process,
        bare_robot(process.stdout.readline().split()[-1]),
    ):
        process.terminate()
        assert process.wait(8) == 0  # which is less than its 10 s of grace


def test_it_outlives_its_server_object_but_not_its_engine(robot, threads_as_before):
    engine = prefetch.Engine(Probe(), device="cpu")
    address = engine.serve(WS, secret=SECRET).address
    gc.collect()
    assert act(robot(address), 1) == 1
    del engine
    threads_as_before()
    assert status(address) is None


@pytest.mark.slow
@either
def test_a_fork_keeps_no_socket_and_the_program_exits_without_close(isolate, robot):
    code = f"""
        engine = prefetch.Engine(torch.nn.ReLU(), device="cpu", isolate=isolate)
        print(engine.serve({WS!r}, secret=False).address, flush=True)
        input()
        if not os.fork():
            import gc; del engine; gc.collect()
            print("forked", flush=True)
            os.read(int(sys.argv[1]), 1)
            sys.exit()
        input()
    """
    reader, writer = os.pipe()
    with script(code, isolate, reader, stdin=-1, pass_fds=[reader]) as process:
        with open(reader), open(writer, "w"):  # The child lives until this ends.
            policy = robot(address := process.stdout.readline().strip())
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "forked\n" and act(policy, 3) == 3
            print(file=process.stdin, flush=True)
            assert process.wait(PATIENCE) == 0 and status(address) is None
            with pytest.raises(ConnectionClosed):
                act(policy, 1)
        assert "Traceback" not in process.stderr.read()


# ---- The command, and the extra


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--isolate"]], ids=str)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_the_command_ends_as_it_does_for_tcp(number, flags, gate, robot, pool):
    command = "serve", "tests.serving.test_stopping:gated", "--listen", WS, "--no-secret", *flags
    with running("-m", "prefetch", *command, GATE=gate.address) as process:
        address = process.stdout.readline().split()[-1]
        idle, waiting = robot(address, None), robot(address, None)._ws
        gate.shut()
        in_the_pass = pool.submit(act, robot(address, None), 1)
        gate.wait_for_pass()
        waiting.send(msgpack_numpy.packb(sample(2)))
        assert waiting.ping().wait(PATIENCE) and status(address) == 200  # So it has been read.
        process.send_signal(number)
        until(lambda: status(address) is None)
        with pytest.raises(ConnectionClosed, match="going away"):
            act(idle, 9)
        if number == signal.SIGINT:
            assert waiting.recv().startswith("ClosedError")
        gate.open()
        if number == signal.SIGTERM:
            assert msgpack_numpy.unpackb(waiting.recv())["actions"][0] == 2
        assert in_the_pass.result() == 1 and 9 not in gate.seen
        assert process.wait(PATIENCE) == (0 if number == signal.SIGTERM else 130)


@pytest.mark.slow
def test_after_sigterm_it_waits_for_a_robot_to_read_its_answer():
    command = "serve", FACTORY, "--listen", WS
    with (
        running("-m", "prefetch", *command, PREFETCH_SECRET=SECRET) as process,
        bare_robot(process.stdout.readline().split()[-1]) as slow,
    ):
        frame = msgpack_numpy.packb(large := sample(1, 8_000_000))
        slow.sendall(header(len(frame)) + frame)
        until(lambda: b"actions" in slow.recv(1000, socket.MSG_PEEK))
        process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        with slow.makefile("rb") as answer:
            assert len(answer.read(large.nbytes)) == large.nbytes
    assert process.returncode == 0


def test_without_the_extra_only_this_address_fails_and_before_the_model_loads():
    code = f"""
        import runpy, sys
        sys.modules["websockets"] = None
        sys.stderr, sys.argv[1:] = sys.stdout, "serve {FACTORY} --listen {WS} --no-secret".split()
        try:
            runpy.run_module("prefetch", run_name="__main__")
        except SystemExit as end:
            print(end.code, "torch" in sys.modules)
    """
    assert output_of(python(code)).endswith('pip install "torch-prefetch[openpi]"\n2 False\n')
