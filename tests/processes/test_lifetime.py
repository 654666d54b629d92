"""Start, exit, fork and signals, each in a script of its own."""

import gc
import os
import pickle
import select
import signal
import subprocess
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import prefetch
from tests.support import (
    PATIENCE,
    Probe,
    either,
    is_running,
    linux_only,
    output_of,
    python,
    sample,
    script,
    shared_files,
    until,
)


def test_importing_needs_no_torch_and_starts_nothing():
    code = (
        "import sys, threading, prefetch; print('torch' in sys.modules, threading.active_count())"
    )
    assert output_of(python(code)).split() == ["False", "1"]


@linux_only
@either
@pytest.mark.parametrize("busy", ["x @ x", "time.sleep(1000)"])
@pytest.mark.slow
def test_exit_in_the_middle_of_a_pass(isolate, busy):
    code = f"""
def model(batch):
    x = torch.ones(300, 300)
    print(os.getpid(), flush=True)
    while True:
        {busy}

engine = prefetch.Engine(model, isolate=isolate)
stream, client = engine.stream(iter(lambda: torch.ones(500, 500).sum(), None)), engine.client()
client.submit(1.0)
input()
"""
    with script(code, isolate, stdin=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        assert process.communicate("\n", timeout=30) == ("", "")
    assert process.returncode == 0 and not is_running(pid)


@pytest.mark.slow
def test_exit_while_a_source_and_a_callback_are_inside_torch():
    code = """
import threading
inside = threading.Barrier(3)
def work(*_):
    x = torch.ones(200, 200)
    inside.wait()
    while True:
        torch.tanh(x @ x)
go = threading.Event()
with prefetch.Engine(lambda x: x * go.wait()) as engine:
    engine.submit(1.0).add_done_callback(work)
    go.set()
    stream = engine.stream(map(work, [0]))
    inside.wait()
print("done")
"""
    assert output_of(script(code, False)) == "done\n"


@pytest.mark.slow
@linux_only
def test_an_isolated_model_that_holds_the_gil_ends_with_its_program(tmp_path):
    code = """
fifo = sys.argv[1].encode()
def model(x):
    import ctypes
    ctypes.PyDLL(None).system(b"echo %d; exec cat %s" % (os.getpid(), fifo))
prefetch.Engine(model, isolate=True).infer(1.0)
"""
    os.mkfifo(fifo := tmp_path / "fifo")
    with script(code, True, fifo) as process, open(fifo, "w"):
        pid = int(process.stdout.readline())
        process.kill()
        until(lambda: not is_running(pid))


@pytest.mark.slow
@linux_only
def test_actors_forked_while_others_connect_are_all_answered():
    code = """
import multiprocessing, signal
fork = multiprocessing.get_context("fork")
def actor(client, value):
    signal.alarm(20)
    assert client.infer(value) == -value
for _ in range(25):
    with prefetch.Engine(torch.neg, device="cpu") as engine:
        actors = [fork.Process(target=actor, args=(engine.client(), n)) for n in range(12)]
        for each in actors:
            each.start()
        for each in actors:
            each.join()
            assert each.exitcode == 0
print("done")
"""
    assert output_of(script(code, False)) == "done\n"


@either
@pytest.mark.slow
def test_sigterm_may_close_the_engine_under_a_waiting_call(isolate, gate):
    code = """
import signal, types
from tests.support import Probe
engine = prefetch.Engine(Probe(types.SimpleNamespace(address=sys.argv[1])), isolate=isolate)
def shut_down(*_):
    print(engine.stats().pending, flush=True)
    engine.close()
signal.signal(signal.SIGTERM, shut_down)
if isolate:
    from tests.internals import lone
    lone(engine)  # so that the waiting call reads its own reply
try:
    print(engine.infer([1.0]))
    engine.infer([2.0])
except prefetch.ClosedError:
    print("closed")
"""
    gate.shut()
    with script(code, isolate, gate.address) as process:
        gate.wait_for_pass()
        process.terminate()
        assert process.stdout.readline() == "1\n"
        gate.open()
        assert output_of(process) == "[1.]\nclosed\n"


@pytest.mark.slow
@linux_only
def test_nothing_outlives_a_killed_program_even_with_a_forked_child():
    code = """
engine = prefetch.Engine(lambda x: x * 0 + os.getpid(), isolate=isolate)
pid = engine.client().infer(0)
if not os.fork():
    sys.stdin.read()
    os._exit(0)
print(pid, flush=True)
time.sleep(1000)
"""
    before = shared_files()
    with script(code, True, stdin=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.kill()
        until(lambda: not is_running(pid))
    assert shared_files() <= before


@either
@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_its_exit_ends_nothing(isolate):
    code = """
engine = prefetch.Engine(torch.neg, isolate=isolate)
client, stream = engine.client(), engine.stream(range(1000), capacity=2)
if not os.fork():
    for call in lambda: engine.infer(1), stream.get, engine.stats, engine.client:
        try:
            call()
        except prefetch.BrokenError as error:
            print("fork" in str(error))
    print(client.infer(2))
    engine.close()
    sys.exit()
print(os.wait()[1], engine.infer(3), client.infer(4), sum(stream))
"""
    words = output_of(script(code, isolate)).split()
    assert words == ["True"] * 4 + ["-2", "0", "-3", "-4", "-499500"]


@pytest.mark.slow
@either
def test_after_ctrl_c_the_next_call_gets_its_own_answer(isolate, gate):
    code = """
import signal, types
from tests.support import Probe
signal.signal(signal.SIGINT, signal.default_int_handler)
engine = prefetch.Engine(Probe(types.SimpleNamespace(address=sys.argv[1])), isolate=isolate)
try:
    engine.infer([1.0])
except KeyboardInterrupt:
    print("interrupted", flush=True)
print(engine.infer([2.0]))
"""
    gate.shut()
    with script(code, isolate, gate.address, start_new_session=True) as process:
        gate.wait_for_pass()
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.stdout.readline() == "interrupted\n"
        gate.open()
        assert output_of(process) == "[2.]\n"


@pytest.mark.slow
@linux_only
def test_ctrl_c_just_as_a_wait_begins_is_not_held_back():
    code = """
import signal, threading
os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])  # where the gap is easy to hit
signal.signal(signal.SIGINT, signal.default_int_handler)
raised = threading.Semaphore(0)
def model(x):
    os.kill(os.getpid(), signal.SIGINT)
    if not raised.acquire(timeout=20):
        os._exit(3)
    return x
engine = prefetch.Engine(model)
for _ in range(20):
    try:
        engine.infer(1)
    except KeyboardInterrupt:
        raised.release()
print("done")
"""
    assert output_of(script(code, False)) == "done\n"


@pytest.mark.slow
@either
def test_ctrl_c_at_any_moment_leaks_nothing(isolate):
    code = """
import random, signal
engine = prefetch.Engine(torch.neg, isolate=isolate, max_pending=2, example=0)
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
def call_until_interrupted(value):
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 4e-4))
    while True:
        y = engine.infer(value, timeout=20) if value % 2 else engine.submit(value).result(20)
        assert y == -value
for value in range(3000):
    try:
        call_until_interrupted(value)
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:  # how `Condition.wait` can pass on an interruption
        assert isinstance(error.__context__, KeyboardInterrupt)
print(engine.infer(np.arange(2), batched=True, timeout=20))
"""
    assert output_of(script(code, isolate)) == "[ 0 -1]\n"


@linux_only
def test_callers_that_ask_for_the_short_path_at_once_drop_no_open_socket(monkeypatch):
    """Python would close it with a warning, and lose a Ctrl-C that came while it did so."""

    def poll_after_a_gate():
        if not making.is_set():
            making.set()
            assert go_on.wait(PATIENCE)
        return poll()

    making, go_on, poll = threading.Event(), threading.Event(), select.poll
    with prefetch.Engine(torch.neg, isolate=True) as engine, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(select, "poll", poll_after_a_gate)
        first = pool.submit(engine.infer, 1)
        assert making.wait(PATIENCE)
        assert engine.infer(2) == -2
        go_on.set()
        assert first.result(PATIENCE) == -1
        gc.collect()
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert engine.infer(3) == -3
    assert [str(each.message) for each in caught] == []


def test_a_time_out_holds_when_a_signal_handler_outlasts_it():
    code = """
import signal, threading
held = threading.Event()
engine = prefetch.Engine(lambda x: held.wait() * x)
signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.1))
results, actions = engine.stream([1.0]), engine.chunks()
for wait in (
    lambda timeout: engine.infer(1.0, timeout=timeout),
    lambda timeout: engine.infer_many([1.0], timeout=timeout),
    lambda timeout: actions.step(1.0, timeout),
    engine.submit(1.0).result,
    results.get,
):
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    try:
        wait(0.08)
    except TimeoutError:
        print("timed out")
held.set()
"""
    assert output_of(script(code, False), PATIENCE) == "timed out\n" * 5


@linux_only
@either
def test_an_engine_that_nothing_refers_to_releases_everything(isolate, gate):
    def resources():
        return set(threading.enumerate()), set(os.listdir("/proc/self/fd"))

    gc.collect()
    threads, descriptors = resources()
    engine = prefetch.Engine(Probe(gate), isolate=isolate)
    assert len(list(engine.client().stream([1.0]))) == 1
    future = gate.occupy(engine)
    del engine
    gate.open()
    assert future.result()[0] == 1000
    del future
    until(lambda: gc.collect() >= 0 and resources()[0] <= threads)
    until(lambda: len(resources()[1]) <= len(descriptors))
    assert not isolate or not is_running(gate.pid)


class FailsToLoad(Probe):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def __setstate__(self, state):
        if state["how"] == "dies":
            os._exit(7)
        raise OSError("no such checkpoint")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "words"), [("raises", "(?s)no such checkpoint.*__setstate__"), ("dies", "code 7")]
)
def test_a_child_that_fails_while_it_starts(how, words):
    with pytest.raises(prefetch.BrokenError, match=words):
        prefetch.Engine(FailsToLoad(how), isolate=True, example=sample(0))


@pytest.mark.slow
def test_a_model_that_names_torchs_special_modules_can_be_sent():
    def model(x):
        with torch.backends.cudnn.flags(enabled=False):
            return torch.ops.aten.add(x, torch._dynamo.config.recompile_limit * 0 + 1)

    with prefetch.Engine(model, isolate=True) as engine:
        assert engine.infer(1.0) == 2


@pytest.mark.parametrize("package", ["trio", "torch"])
def test_a_package_that_another_thread_is_still_importing(package):
    script = f"""
    import asyncio, pickle, sys, types, prefetch
    sys.modules["{package}"] = types.ModuleType("{package}")
    print(asyncio.run(pickle.loads(bytes.fromhex(sys.argv[1])).ainfer([3.0])))
    """
    with prefetch.Engine(Probe(), device="cpu") as engine:
        assert output_of(python(script, pickle.dumps(engine.client()).hex())) == "[3.]\n"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_isolated_process_leaves_a_signal_to_its_owner_from_its_start(number, monkeypatch):
    children = []

    class Signalled(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.send_signal(number)
            children.append(self)

    monkeypatch.setattr(subprocess, "Popen", Signalled)
    with prefetch.Engine(Probe(), device="cpu", isolate=True) as engine:
        (child,) = children
        child.send_signal(number)
        assert engine.infer(sample(1))[0] == 1
    assert child.returncode == 0


@pytest.mark.slow
def test_sigterm_ends_the_processes_that_an_isolated_model_starts():
    def model(x):
        program = subprocess.Popen(["sleep", "20"])
        program.terminate()
        if not (fork := os.fork()):
            threading.Event().wait(20)
            os._exit(0)
        os.kill(fork, signal.SIGTERM)
        return torch.tensor([[program.wait(), os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])]])

    with prefetch.Engine(model, device="cpu", isolate=True, check=False) as engine:
        assert engine.infer(sample(1)).tolist() == [-signal.SIGTERM] * 2
