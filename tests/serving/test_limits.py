"""A connection's limits. A client refuses what is past them before it copies or sends any of it."""

import contextlib
import gc
import signal
import tracemalloc

import numpy as np
import pytest
import torch

import prefetch
from tests.internals import (
    make_copies_traceable,
    override,
    record_frame_sizes,
    record_sent_requests,
)
from tests.serving import wire
from tests.support import (
    HAS_GIL,
    SECRET,
    Probe,
    linux_only,
    output_of,
    python,
    sample,
    until,
    weights,
)

MIB = 1 << 20


def view(size, *rows):
    """An array of about so many bytes, which takes none."""
    return np.broadcast_to(np.float32(0), (*rows, size // 4 // int(np.prod(rows))))


def tensor(size):
    """NumPy can't share a bfloat16 that needs a gradient, so reading it is more than a look."""
    return torch.zeros((), dtype=torch.bfloat16, requires_grad=True).expand(size // 2)


class Summing(Probe):
    def forward(self, x):
        return x.reshape(len(x), -1)[:, :1] * self.scale

    def step(self, x, state):
        return self(x), state


@pytest.fixture
def connected(monkeypatch):
    """Starts an engine, and returns a client of it."""
    with contextlib.ExitStack() as stack:

        def connect(address="tcp://127.0.0.1:0", allow_update=False, limits=None, **options):
            override(monkeypatch, **limits or {})
            engine = prefetch.Engine(Summing(), device="cpu", methods=["step"], **options)
            server = stack.enter_context(engine).serve(
                address, secret=SECRET, allow_update=allow_update
            )
            client = prefetch.connect(server.address, secret=SECRET, reconnect=False)
            return stack.enter_context(client)

        yield connect


@pytest.fixture
def refused(monkeypatch):
    """Checks that a block raises, having sent no large frame, and copied under `most` bytes."""
    frames = record_frame_sizes(monkeypatch)
    make_copies_traceable(monkeypatch)

    @contextlib.contextmanager
    def refused(error, text, most=MIB):
        frames.clear()
        tracemalloc.start()
        try:
            with pytest.raises(error, match=text):
                yield
            assert tracemalloc.get_traced_memory()[1] < most
        finally:
            tracemalloc.stop()
        assert max(frames, default=0) < 1000

    return refused


CALLS = {
    "infer": lambda client, size: client.infer(view(size)),
    "a tensor": lambda client, size: client.infer(tensor(size)),
    "a list": lambda client, size: client.infer([[0.0] * 1024] * (size // 8192)),
    "several leaves": lambda client, size: client.infer({x: view(size // 2) for x in "ab"}),
    "submit": lambda client, size: client.submit(view(size)),
    "batched": lambda client, size: client.infer(view(size, 64), batched=True),
    "infer_many": lambda client, size: client.infer_many([sample(1), view(size)]),
    "a hint": lambda client, size: client.prefetch(view(size)),
    "a stream": lambda client, size: next(client.stream([view(size)])),
    "a generator": lambda client, size: next(client.stream(view(size) for _ in range(1))),
    "chunks": lambda client, size: client.chunks().step(view(size)),
    "a proxy": lambda client, size: client.proxy()(view(size)),
    "a state": lambda client, size: client.method("step").session(view(size)),
    "a step": lambda client, size: client.method("step").session(sample(0)).step(view(size)),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_past_the_limit_is_neither_copied_nor_sent(connected, refused, call):
    client = connected(cache="1MiB", limits={"bytes_in_a_frame": 65 * MIB})
    # Without a GIL, each thread that a stream starts allocates tables of its own.
    most = MIB if HAS_GIL or call not in ("a stream", "a generator") else 64 * MIB
    with refused(prefetch.InputError, "than the 67,108,864 that a served engine takes", most):
        CALLS[call](client, 66 * MIB)
    assert client.infer(sample(1))[0] == 1


def test_a_call_just_within_the_limit_is_answered(connected, monkeypatch):
    client, frames = (
        connected(limits={"bytes_in_a_frame": 2 * MIB}),
        record_frame_sizes(monkeypatch),
    )
    assert client.infer(view(MIB))[0] == 0 and MIB < max(frames) <= 2 * MIB
    with pytest.raises(prefetch.InputError, match="larger than"):
        client.infer(view(MIB + 4))


def test_cache_keys_count_towards_a_call(connected, refused):
    client = connected(cache="1MiB", limits={"bytes_in_a_frame": 2 * MIB})
    with refused(prefetch.InputError, "larger than"):
        client.infer(view(MIB // 2, MIB // 8), batched=True)


def test_a_first_step_counts_its_state(connected, refused):
    client = connected(limits={"bytes_in_a_frame": 2 * MIB})
    session = client.method("step").session(view(MIB * 3 // 4))
    with refused(prefetch.InputError, "with its session's state", most=4 * MIB):
        session.step(view(MIB * 3 // 4))
    assert session.step(sample(1))[0] == 1 and session.step(view(MIB * 3 // 4))[0] == 0


@pytest.mark.parametrize("cache", [0, "1MiB"])
def test_samples_that_each_fit_are_joined_only_as_far_as_the_limit(connected, monkeypatch, cache):
    limits = {"bytes_in_a_frame": 2 * MIB, "bytes_in_a_frame_of_several_messages": MIB}
    client = connected(cache=cache, limits=limits)
    samples = [sample(value, 25_000) for value in range(64)]
    requests = record_sent_requests(monkeypatch)
    for results in client.infer_many(samples), client.stream(samples), client.stream(iter(samples)):
        assert [y[0] for y in results] == list(range(64))
    assert max(requests) == 10


@linux_only
def test_shared_memory_takes_no_room_in_a_frame(connected, path):
    limits = {"bytes_in_a_frame_with_updates": 2 * MIB}
    client = connected(path, allow_update=True, limits=limits)
    assert client.infer(view(4 * MIB))[0] == 0
    assert client.update(weights(2) | {"other": view(4 * MIB)}, strict=False) == 1


def test_a_batched_state_may_be_larger_than_one_call(connected):
    limits = {"bytes_in_a_frame": 2 * MIB, "bytes_in_a_frame_of_several_messages": MIB}
    steps = connected(max_batch=2, limits=limits).method("step")
    assert steps.session(view(3 * MIB, 8), batched=True).step(view(32, 8)).shape == (8, 1)


def learner_with(table):
    learner = Summing()
    learner.register_buffer("reshape", table, persistent=False)  # a name that `forward` has
    return learner


@pytest.mark.parametrize("send", [prefetch.Client.update, prefetch.Client.frozen])
def test_weights_past_the_limit_are_neither_copied_nor_sent(connected, refused, send):
    client, closed = connected(allow_update=True), connected()
    send(client, Summing())  # so that all its imports are done
    many = {f"layer{n}": view(2 << 30) for n in range(32)}
    with refused(prefetch.InputError, "this update needs 68,7"):
        send(client, many)
    for large in view(4 << 30), tensor(4 << 30):
        with refused(prefetch.InputError, "'scale' has 4,294,967,296 bytes"):
            send(client, {"scale": large})
    with refused(prefetch.InputError, "'reshape' has 4,294,967,296 bytes"):
        send(client, learner_with(tensor(4 << 30).detach()))
    with refused(PermissionError, "allow_update"):
        send(closed, many)
    assert client.infer(sample(1))[0] == 1


def test_one_session_too_many_is_neither_copied_nor_sent(connected, refused):
    steps = connected(max_batch=2, limits={"sessions_per_connection": 3}).method("step")
    held, late = steps.session(sample(0)), steps.session(view(2 * MIB))
    held.step(sample(1))
    wide = steps.session(view(2 * MIB, 6), batched=True)
    with refused(RuntimeError, "at most 3 sessions"):
        wide.step(view(24, 6))
    (narrow := steps.session(view(16, 4), batched=True)).step(view(16, 4))
    with refused(RuntimeError, "at most 3 sessions"):
        steps.session(view(2 * MIB))
    with refused(RuntimeError, "at most 3 sessions"):
        late.step(view(2 * MIB))
    narrow.close()
    held.close()
    assert wide.step(view(24, 6)).shape == (6, 1)


def test_one_frozen_handle_too_many_is_neither_copied_nor_sent(connected, refused):
    def another():
        with contextlib.suppress(RuntimeError):
            return gc.collect() >= 0 and client.frozen()

    client = connected(allow_update=True, limits={"frozen_handles_per_connection": 2})
    with pytest.raises(ValueError) as kept:  # One that fails takes no room, even while it is kept.
        client.frozen({1: 2})
    held = [client.frozen(), client.frozen(weights(2))]
    with refused(RuntimeError, "at most 2 frozen handles"):
        client.frozen({"scale": view(2 * MIB)})
    del held[0], kept
    assert until(another).infer(sample(1))[0] == 1


def test_the_engine_holds_other_clients_to_the_counts(server, monkeypatch):
    override(monkeypatch, sessions_per_connection=1, frozen_handles_per_connection=1)

    def step(token):
        request = wire.request(1, 1)
        return [*request, None, 0, False, token + bytes(8) + b"\1" + bytes(7), request[2]]

    with wire.enter(server.address)[0] as sock:
        for message in step, lambda token: ["Command", 1, ["Freeze", token[::-1]]]:
            for name in b"a", b"b":
                sock.sendall(wire.frame(message(name + bytes(15))))
                fault = wire.next_reply(sock)[4]
                assert ("at most 1" in str(fault)) == (name == b"b")


SLEEPER = """
import sys, numpy as np, prefetch
client, values = prefetch.connect(sys.argv[1], secret=sys.argv[2]), eval(sys.argv[3])
futures = [client.submit(np.full(2, value, np.float32)) for value in values]
print(all((future.result() == value).all() for value, future in zip(values, futures)))
"""


@pytest.mark.parametrize("values", ["range(400)", "[7] * 400"], ids=["distinct", "joined"])
@pytest.mark.parametrize("is_tcp", [True, False], ids=["tcp", "path"])
def test_a_client_that_stops_reading_costs_no_more_than_its_limit(
    monkeypatch, gate, path, is_tcp, values
):
    """Its results would take 100 MiB. Up to 8 MiB may fit in a socket, beside the limit."""
    override(monkeypatch, bytes_of_unread_replies=4 * MIB)
    frames = record_frame_sizes(monkeypatch)

    def widen(model, x):
        return model(x)[:, :1].expand(-1, MIB // 16) + 0

    with prefetch.Engine(Probe(gate), forward=widen, max_batch=4, cache="1MiB") as engine:
        server = engine.serve("tcp://127.0.0.1:0" if is_tcp else path, secret=SECRET)
        gate.occupy(engine)
        with python(SLEEPER, server.address, SECRET, values) as sleeper:
            try:
                until(lambda: engine.stats().pending == 401)
                sleeper.send_signal(signal.SIGSTOP)
                gate.open()
                for value in range(2000, 2100):  # as many passes as the sleeper's calls would take
                    assert engine.infer(sample(value))[0] == value
                assert len(gate.seen) - 101 < 80 and sum(frames) < 20 * MIB
            finally:
                sleeper.send_signal(signal.SIGCONT)
            assert output_of(sleeper) == "True\n"
