import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import prefetch
from tests.internals import is_on_the_short_path, lone
from tests.support import (
    PATIENCE,
    Probe,
    output_of,
    python,
    sample,
    shared_files,
    slow,
    until,
    weights,
)

# Forking beside threads is the very thing under test.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(params=[False, slow(True)], ids=["in-process", "isolated"])
def engine(request, gate):
    with prefetch.Engine(Probe(gate), cache="8MiB", isolate=request.param) as engine:
        yield engine
        gate.open()


def with_client(client, code):
    """A script that has `client` and `np`."""
    start = "import pickle, sys, numpy as np; client = pickle.loads(bytes.fromhex(sys.argv[1]))\n"
    return python(start + code, pickle.dumps(client).hex())


def actor(client, results):
    answers = [client.infer(sample(value))[0] for value in range(20)]
    results.put((answers, [y[0] for y in client.stream(map(sample, [1, 2]))], client.version))


@pytest.mark.parametrize("method", ["fork", slow("spawn")])
def test_many_processes_share_one_client_and_one_cache(engine, method):
    context, client = multiprocessing.get_context(method), engine.client()
    assert client.update(weights(2)) == 1  # so that a fork inherits a live connection
    results = context.Queue()
    actors = [context.Process(target=actor, args=(client, results)) for _ in range(3)]
    for process in actors:
        process.start()
    for _ in actors:
        assert results.get(timeout=PATIENCE) == (list(range(0, 40, 2)), [2, 4], 1)
    for process in actors:
        process.join()
    assert client.stats().rows == 20 + 3 * 2 and client.infer(sample(3))[0] == 6


def test_a_numpy_client_never_imports_torch(engine):
    code = """
client.update({"scale": np.float32(3), "shift": np.float32(0)})
print(client.infer(np.ones(2))[0], client.stats().version, "torch" in sys.modules)
"""
    assert output_of(with_client(engine.client(), code)).split() == ["3.0", "1", "False"]


def test_a_killed_client_costs_the_others_nothing(engine, gate):
    first = gate.occupy(engine)
    code = "client.submit(np.full(2, 7.0)); client.infer(np.full(2, 8.0))"
    with with_client(engine.client(), code) as doomed:
        until(lambda: engine.stats().pending == 3)
        shared = engine.submit(sample(8))
        until(lambda: engine.stats().pending == 4)
        doomed.kill()
    until(lambda: engine.stats().pending == 2)
    gate.open()
    assert (first.result()[0], shared.result()[0], gate.seen) == (1000, 8, [1000, 8])


def test_a_client_that_stops_reading_holds_up_nobody(engine, gate):
    gate.occupy(engine)
    code = """
futures = [client.submit(np.full(150_000, value, np.float32)) for value in range(200)]
print(all((future.result() == value).all() for value, future in enumerate(futures)))
"""
    with with_client(engine.client(), code) as sleeper:
        try:
            until(lambda: engine.stats().pending == 201)
            sleeper.send_signal(signal.SIGSTOP)
            gate.open()
            until(lambda: engine.stats().pending <= 101)  # the calls that are beyond its 64 MiB
            assert engine.client().infer(sample(5))[0] == 5
        finally:
            sleeper.send_signal(signal.SIGCONT)
        assert output_of(sleeper) == "True\n"


def test_camera_sized_samples_need_no_shared_memory(engine):
    before = shared_files()
    frames = np.random.default_rng(0).random((120, 3, 224, 224), np.float32)
    with engine.client() as client:
        np.testing.assert_array_equal(list(client.stream(frames)), frames)
        np.testing.assert_array_equal(client.infer(frames, batched=True), frames)
        assert shared_files() <= before


WAIT_FOR_THE_END = """
import prefetch
for _ in range(2):
    try:
        client.infer(np.ones(2))
    except prefetch.Error as error:
        print(type(error).__name__)
"""


def test_every_client_learns_that_the_engine_died(gate):
    with prefetch.Engine(Probe(gate), isolate=True) as engine:
        own, stream, client = gate.occupy(engine), engine.stream([1.0]), engine.client()
        waiting = [with_client(client, WAIT_FOR_THE_END) for _ in range(2)]
        until(lambda: engine.stats().pending == 4)
        os.kill(gate.pid, signal.SIGKILL)
        assert [output_of(each).split() for each in waiting] == [["BrokenError"] * 2] * 2
        for call in own.result, stream.get, engine.stats, client.stats, engine.client:
            with pytest.raises(prefetch.BrokenError):
                call()
        assert "signal 9" in str(own.exception())


def test_every_client_learns_that_the_engine_closed(engine, gate):
    gate.occupy(engine)
    waiting = with_client(engine.client(), WAIT_FOR_THE_END)
    until(lambda: engine.stats().pending == 2)
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(engine.close)
        try:
            assert output_of(waiting).split() == ["ClosedError"] * 2 and not closing.done()
        finally:
            gate.open()


def test_an_engine_cannot_be_pickled(engine):
    with pytest.raises(TypeError, match=r"client\(\)"):
        pickle.dumps(engine)


@pytest.mark.slow
def test_a_lone_call_gets_its_large_answer_though_the_engine_closes(gate):
    with prefetch.Engine(Probe(gate), isolate=True) as engine, ThreadPoolExecutor(2) as pool:
        gate.shut()
        call = pool.submit(lone(engine).infer, sample(7, 5_000_000))
        gate.wait_for_pass()
        refused = engine.submit(sample(1))
        until(lambda: engine.stats().pending == 2)
        closing = pool.submit(engine.close)
        assert isinstance(refused.exception(PATIENCE), prefetch.ClosedError)
        gate.open()
        assert (call.result() == 7).all() and closing.result() is None


def test_closing_a_client_ends_its_lone_call_and_withdraws_it(engine, gate):
    first, client = gate.occupy(engine), lone(engine.client())
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.infer, sample(7))
        until(lambda: engine.stats().pending == 2)
        client.close()
        assert isinstance(call.exception(PATIENCE), prefetch.ClosedError)
    until(lambda: engine.stats().pending == 1)
    gate.open()
    assert first.result()[0] == 1000 and gate.seen == [1000]


def test_ctrl_c_at_any_moment_of_a_lone_call_gives_no_later_call_its_answer(engine):
    code = """
import copy, gc, random, signal
gc.disable()  # Python swallows a Ctrl-C that lands in `threading`'s callback for a collected thread
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
def call_until_interrupted(value):
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 3e-3))
    while True:
        fresh.infer([float(value)])
for value in range(0, 300, 2):
    with copy.copy(client) as fresh:
        fresh.stats()
        try:
            call_until_interrupted(value)
        except KeyboardInterrupt:
            assert fresh.infer([value + 1.0]) == value + 1
print("done")
"""
    assert output_of(with_client(engine.client(), code)) == "done\n"


@pytest.mark.parametrize("cache", [0, "1MiB"])
def test_a_lone_caller_that_repeats_itself_still_sees_every_change(cache):
    def forward(model, x):
        y = {"y": model(x["a"]), "n": x["n"]}
        if x["n"][0] == 30:
            raise KeyError
        return y | {"y": y["y"].repeat(1, 50_000 if x["n"][0] == 20 else 1)}

    with prefetch.Engine(Probe(), forward=forward, cache=cache) as engine:
        client, scale = lone(engine.client()), 1
        for n in range(50):
            x = {"a": sample(n, 3 if n == 40 else 2), "n": np.int16(n)}
            if n in (10, 11, 12):
                engine.update(weights(scale := n))
            if n == 30:
                with pytest.raises(prefetch.ModelError):
                    client.infer(x, key=n)
                continue
            got = client.infer(x, key=n)
            assert got["n"] == n and set(got["y"]) == {n * scale}
            assert len(got["y"]) == {20: 100_000, 40: 3}.get(n, 2)
        assert is_on_the_short_path(client)
