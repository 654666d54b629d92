"""Large samples, results and weights, which each side reads in the other's memory."""

import gc
import os
import pickle
import signal
import socket
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.internals import (
    before_each_cpu_batch,
    override,
    record_frame_sizes,
    shared_memory,
    starve_the_inbox,
)
from tests.support import (
    HAS_GIL,
    PATIENCE,
    Probe,
    linux_only,
    output_of,
    python,
    sample,
    until,
    weights,
)

pytestmark = linux_only
WIDTH = 550_000  # enough for the model to read a row in place
either = pytest.mark.parametrize("remote", [False, True], ids=["in-process", "client"])


def large(value):
    return sample(value, WIDTH)


@pytest.fixture
def sent(monkeypatch):
    return record_frame_sizes(monkeypatch)


def mapped():
    if not HAS_GIL:
        gc.collect()  # an object is freed by the thread that made it, which may be asleep
    return Path("/proc/self/maps").read_text().count("/memfd:prefetch (deleted)")


def shared_bytes(handle):
    """What the pages of a handle's pool take."""
    return sum(os.fstat(descriptor).st_blocks * 512 for descriptor in shared_memory(handle))


@pytest.mark.parametrize("cache", [0, "16MiB"])
def test_samples_and_results_cross_by_reference(sent, cache):
    images = np.random.default_rng(0).integers(0, 255, (5, 3, 300, 300), np.uint8)
    structured = {"camera": images[:, ::-1], "on": np.arange(5) > 1, "gain": np.arange(5.0)}
    with (
        prefetch.Engine(lambda x: x, max_batch=3, cache=cache) as engine,
        engine.client() as client,
    ):
        np.testing.assert_equal(client.infer(structured, batched=True), structured)
        assert_array_equal(list(client.stream(images)), images)
        assert_array_equal(client.infer(large(3).astype(">f8")), large(3))
        assert max(sent) < 4096
        np.testing.assert_equal(client.infer(structured, batched=True), structured)


def test_weights_cross_by_reference(sent):
    x, learner = np.ones(500, np.float32), torch.nn.Linear(500, 500)
    with prefetch.Engine(torch.nn.Linear(500, 500)) as engine, engine.client() as client:
        for _ in range(2):
            learner.reset_parameters()
            client.update(learner)
            expected = learner(torch.from_numpy(x)).detach()
            np.testing.assert_allclose(client.infer(x), expected, atol=1e-5)
    assert max(sent) < 4096


@either
def test_the_pool_is_reused_and_shrinks_after_a_burst(remote, gate, monkeypatch):
    override(monkeypatch, seconds_until_idle_memory_is_freed=0.05)
    with prefetch.Engine(Probe(gate)) as engine, engine.client() if remote else engine as handle:
        gate.occupy(engine)
        futures = [handle.submit(large(value)) for value in range(40)]
        assert shared_bytes(handle) >= 40 * 4 * WIDTH
        gate.open()
        assert [future.result()[-1] for future in futures] == list(range(40))
        until(lambda: shared_bytes(handle) == 0)


@either
def test_a_model_may_keep_its_input(remote):
    kept = []
    with (
        prefetch.Engine(lambda x: kept.append(x) or x[:, 0], device="cpu") as engine,
        engine.client() if remote else engine as handle,
    ):
        assert [handle.infer(large(value)) for value in range(20)] == list(range(20))
    assert [x.unique().tolist() for x in kept] == [[value] for value in range(20)]


@either
@pytest.mark.parametrize("change", [lambda x: x.add_(1), lambda x: x.numpy().__iadd__(1)])
def test_a_model_may_change_its_input_though_it_runs_again(remote, change):
    def forward(model, x):
        change(x)
        if len(x) > 1:
            raise torch.OutOfMemoryError
        return model(x[:, -2:])

    x = np.stack([large(1), large(2)])
    with (
        prefetch.Engine(Probe(), forward=forward, device="cpu") as engine,
        engine.client() if remote else engine as handle,
    ):
        assert handle.infer(x, batched=True)[:, 0].tolist() == [2, 3]
        stream = handle.stream(x, max_staleness=0)
        until(lambda: stream.ready == 2)
        handle.infer(large(50))
        handle.update(weights(2))
        assert [y[0] for y in stream] == [4, 6]


def test_a_cancelled_sample_is_not_overwritten_while_the_engine_may_read_it(monkeypatch):
    planned, go, seen = threading.Event(), threading.Event(), []

    def pause():
        planned.set()
        go.wait(PATIENCE)

    def model(x):
        seen.append(x[0, 0].item())
        return x

    with prefetch.Engine(model) as engine, engine.client() as client:
        before_each_cpu_batch(monkeypatch, pause)
        future = client.submit(large(1))
        assert planned.wait(PATIENCE) and future.cancel()
        until(lambda: client.stats().pending == 0)
        later = [client.submit(large(value)) for value in (2, 2, 2)]
        go.set()
        assert [future.result()[-1] for future in later] == [2, 2, 2]
    assert seen[0] == 1


def test_a_client_that_scribbles_harms_only_its_own_call(gate):
    with prefetch.Engine(Probe(gate)) as engine, engine.client() as good, engine.client() as bad:
        gate.occupy(engine)
        futures = [client.submit(large(7)) for client in (good, bad, good)]
        until(lambda: engine.stats().pending == 4)
        for descriptor in shared_memory(bad):
            os.pwrite(descriptor, bytes(os.fstat(descriptor).st_size), 0)
            with pytest.raises(PermissionError):
                os.ftruncate(descriptor, 0)
        gate.open()
        assert [set(future.result()) for future in futures] == [{7}, {0}, {7}]


@pytest.mark.slow
def test_calls_that_time_out_on_a_stopped_engine_stay_within_max_pending(gate):
    with prefetch.Engine(Probe(gate), isolate=True, max_pending=4) as engine:
        engine.infer(sample(1))
        os.kill(gate.pid, signal.SIGSTOP)
        try:
            for _ in range(100):
                with pytest.raises(TimeoutError):
                    engine.infer(large(2), timeout=0)
            assert shared_bytes(engine) < 10 * 4 * WIDTH
        finally:
            os.kill(gate.pid, signal.SIGCONT)
        assert engine.infer(large(3))[0] == 3


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_calls_that_time_out_faster_than_they_are_sent_do_not_pile_up(gate, count, monkeypatch):
    with prefetch.Engine(Probe(gate), isolate=True, max_pending=4) as engine:
        engine.infer(sample(1))
        os.kill(gate.pid, signal.SIGSTOP)
        try:
            with monkeypatch.context() as patch:
                starve_the_inbox(patch)
                for _ in range(100):
                    with pytest.raises(TimeoutError):
                        engine.infer_many([large(2), sample(2)][:count], timeout=0)
            assert shared_bytes(engine) < 10 * 4 * WIDTH
        finally:
            os.kill(gate.pid, signal.SIGCONT)
        assert engine.infer(large(3))[0] == 3


def test_calls_that_time_out_during_the_handshake_do_not_pile_up(monkeypatch):
    go, prove = threading.Event(), socket.socket.sendall
    with prefetch.Engine(Probe(), max_pending=4, device="cpu") as engine, engine.client() as client:
        monkeypatch.setattr(socket.socket, "sendall", lambda *x: go.wait(PATIENCE) and prove(*x))
        for _ in range(100):
            with pytest.raises(TimeoutError):
                client.infer(large(2), timeout=1e-3)
        with pytest.raises(TimeoutError):
            client.submit(large(2), timeout=1e-3)
        assert shared_bytes(client) < 50 * 4 * WIDTH
        go.set()
        assert client.infer(large(3), timeout=PATIENCE)[0] == 3


def test_a_python_built_without_memfd_shares_memory_too(sent, monkeypatch):
    for name in "os.memfd_create", "fcntl.F_ADD_SEALS", "fcntl.F_GET_SEALS":
        monkeypatch.delattr(name, raising=False)
    with prefetch.Engine(torch.neg) as engine, engine.client() as client:
        assert client.infer(large(2))[-1] == -2
    assert max(sent) < 4096


def test_without_memfd_they_go_over_the_socket(sent, monkeypatch):
    override(monkeypatch, has_shared_memory=lambda: False)
    with prefetch.Engine(torch.neg) as engine, engine.client() as client:
        assert [client.infer(large(value))[-1] for value in range(3)] == [0, -1, -2]
        assert [y[-1] for y in client.stream(map(large, range(30)))] == list(range(0, -30, -1))
    assert max(sent) > 4 * WIDTH


def test_a_client_that_dies_leaves_no_mapping():
    code = """
        import os, pickle, sys, numpy as np
        client = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(*(client.infer(np.full(100_000, value))[-1] for value in range(5)), flush=True)
        sys.stdin.read()
    """

    with prefetch.Engine(torch.neg) as engine:
        before = mapped()
        with python(code, pickle.dumps(engine.client()).hex(), stdin=subprocess.PIPE) as process:
            assert process.stdout.readline().split() == ["0", "-1", "-2", "-3", "-4"]
            assert mapped() > before
            process.kill()
        until(lambda: mapped() <= before)


@pytest.mark.slow
def test_a_forked_child_shares_no_samples_with_its_parent():
    code = """
        import os, numpy as np, prefetch
        kept = []
        engine = prefetch.Engine(lambda x: kept.append(x) or x, device="cpu")
        client = engine.client()
        for handle in engine, client:
            for size in 100_000, 1_000_000:
                handle.infer(np.ones(size))
        if not os.fork():
            for x in kept:
                x.numpy()[:] = 7
            os._exit(0)
        print(os.wait()[1], max(x.max().item() for x in kept))
    """
    assert output_of(python(code)) == "0 1.0\n"
