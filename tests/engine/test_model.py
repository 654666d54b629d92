"""How an engine holds and runs its model."""

import concurrent.futures
import itertools
import os
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import prefetch
from tests.internals import override
from tests.support import HAS_GIL, PATIENCE, Counted, Probe, either, sample, until, weights

X = np.linspace(-1, 1, 4, dtype=np.float32)


def direct(model, x=X):
    with torch.no_grad():
        return model(torch.from_numpy(x)[None])[0].numpy()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.last = self.layers(torch.ones(1, 4))  # a non-leaf tensor, which deepcopy refuses

    def act(self, x):
        return self.layers(x)


@either
def test_a_bound_method_runs_on_a_private_copy_in_eval_mode(isolate):
    policy = Policy()
    with prefetch.Engine(policy.act, isolate=isolate) as engine:
        assert policy.training and policy.last.grad_fn
        expected = direct(policy.eval().act)
        nn.init.zeros_(policy.layers[0].weight)
        assert_allclose(engine.infer(X), expected, atol=1e-6)
        engine.update(policy)
        assert_allclose(engine.infer(X), direct(policy.act), atol=1e-6)


def test_copy_false_adopts_the_module():
    model = Probe()
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="copy=False"):
        prefetch.Engine(model)
    with pytest.raises(TypeError, match="can't be sent"):
        prefetch.Engine(model, isolate=True)
    with prefetch.Engine(model, copy=False) as engine:
        engine.update(weights(3))
    assert model.scale == 3 and not model.training


@pytest.mark.parametrize(
    ("own", "option", "seen"),
    [
        (torch.float64, "auto", torch.float16),
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float64, torch.float64),
        (torch.float32, None, torch.float16),
    ],
)
def test_dtype(own, option, seen):
    batches = []

    def forward(model, batch):
        batches.append(batch)
        return batch[0]

    with prefetch.Engine(nn.Linear(1, 1).to(own), forward=forward, dtype=option) as engine:
        assert engine.infer((np.float16(1.5), np.uint8(2))) == 1.5
    assert [leaf.dtype for leaf in batches[0]] == [seen, torch.uint8]


def test_autocast_sees_new_weights():
    model = nn.Linear(4, 4)
    with prefetch.Engine(model, autocast=torch.bfloat16, example=X) as engine:
        for _ in range(3):
            assert engine.infer(torch.from_numpy(X)).dtype == torch.bfloat16
            assert_allclose(engine.infer(X), direct(model), atol=0.05)
            nn.init.normal_(model.weight)
            engine.update(model)


@pytest.mark.slow
def test_a_seed_makes_runs_repeat_and_leaves_this_process_alone():
    state, draws = torch.get_rng_state(), []
    for seed in 5, 5, 6:
        with prefetch.Engine(torch.rand_like, isolate=True, seed=seed, example=X) as engine:
            draws.append(engine.infer(X).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(state, torch.get_rng_state())


def test_threads_are_set_for_the_inference_thread_alone():
    def on_a_new_thread():
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.get_num_threads).result()

    before = torch.get_num_threads(), on_a_new_thread()
    with prefetch.Engine(lambda x: x * 0 + torch.get_num_threads(), threads=3) as engine:
        assert engine.infer(0) == 3
        assert (torch.get_num_threads(), on_a_new_thread()) == before
        assert engine.infer(0) == 3 and torch.is_grad_enabled()


@either
def test_replicas_share_the_queue_the_cache_and_every_update(gate, isolate):
    options = {"device": ["cpu", "cpu"], "cache": "1MiB", "isolate": isolate}
    with prefetch.Engine(Probe(gate), **options) as engine:
        for version in 1, 2, 3:
            assert engine.update(weights(version)) == version
            futures = [gate.occupy(engine, 1), engine.submit(sample(2))]
            gate.wait_for_pass(2)
            gate.open()
            assert [future.result()[0] for future in futures] == [version, 2 * version]
            assert engine.infer(sample(1))[0] == version
        assert len(gate.threads) == 2 and engine.stats().hits == 3


def test_an_update_waits_for_the_slowest_replica(gate):
    with (
        prefetch.Engine(Counted(gate), device=["cpu", "cpu"]) as engine,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        old = gate.occupy(engine, 1)
        update = pool.submit(engine.update, weights(2, 5))
        replicas = [each for each in Counted.alive if each.address == gate.address]
        until(lambda: any(each.shift == 5 for each in replicas))
        assert not concurrent.futures.wait([update], 0.05).done and engine.version == 0
        gate.open()
        assert (update.result(), old.result()[0], old.version) == (1, 1, 0)


def test_inference_mode_in_the_caller_spoils_nothing():
    with torch.inference_mode():
        engine = prefetch.Engine(nn.Linear(4, 4))
        engine.update(model := nn.Linear(4, 4))
        result, expected = engine.infer(torch.from_numpy(X)), direct(model)
    with engine:
        nn.Linear(4, 1)(result).backward()
        assert_allclose(result, expected, atol=1e-6)


@pytest.mark.skipif(not HAS_GIL, reason="there is no GIL to wait for")
def test_an_engine_starved_of_the_gil_warns_once(monkeypatch):
    def hold_the_gil_and_read():
        for _ in range(10):
            sum(range(50_000))  # one call, which no switch interval can cut short
        # A full stream would leave the engine idle, and an idle engine is not starved.
        return len(list(itertools.islice(stream, stream.ready)))

    def model(x):
        """Lets go of the GIL as operators do, but for long enough to lose it on any machine."""
        for _ in range(3):
            time.sleep(2e-4)
        return x

    # On some machines a very short wait ends before the thread sleeps, and can't be measured.
    override(monkeypatch, seconds_of_the_short_switch_interval=100e-6)
    with (
        warnings.catch_warnings(record=True) as caught,
        prefetch.Engine(model, max_batch=1, threads=1) as engine,
    ):
        warnings.simplefilter("always")
        stream = engine.stream(itertools.repeat(X), capacity=1000)
        deadline, reads = time.monotonic() + PATIENCE, 0
        while not caught and time.monotonic() < deadline:
            reads += hold_the_gil_and_read()
        enough = 3 * reads  # for a second warning to have come
        while reads < enough:
            reads += hold_the_gil_and_read()
    (warning,) = caught
    assert "% of its time" in str(warning.message) and "isolate=True" in str(warning.message)


def test_a_model_that_waits_is_not_taken_for_a_starved_one():
    with (
        warnings.catch_warnings(record=True) as caught,
        prefetch.Engine(lambda x: time.sleep(0.005) or x, max_batch=1) as engine,
    ):
        warnings.simplefilter("always")
        assert_array_equal(list(engine.stream(range(150))), range(150))
    assert not caught


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_librarys_own_words_for_out_of_memory_split_the_batch(message):
    def model(x):
        if len(x) > 2:
            raise RuntimeError(message)
        return x

    with prefetch.Engine(model, device="cpu") as engine:
        assert engine.infer(np.arange(8), batched=True).tolist() == list(range(8))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads /proc")
def test_ten_thousand_shapes_do_not_grow_memory():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def pass_over(first):
        shapes = itertools.product(range(first, first + 20), range(1, 26), range(1, 21))
        for shape in shapes:
            assert engine.infer(np.zeros(shape, np.int8)).shape == shape

    with prefetch.Engine(nn.Identity()) as engine:
        pass_over(21)
        before = resident()
        pass_over(1)
        assert resident() - before < 3 << 20


def test_reprs_say_what_matters():
    with prefetch.Engine(Probe(), cache="1MB") as engine:
        engine.update(weights(1))
        stream = engine.stream(range(3), capacity=5)
        until(lambda: stream.ready == 3)
        assert repr(engine) == "<prefetch.Engine Probe, max_batch=64, cache=1_000_000, version 1>"
        assert "3/5 ready" in repr(stream) and "rows=3" in repr(engine.stats())
    assert repr(engine).endswith("closed>")
