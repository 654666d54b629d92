import concurrent.futures
import ctypes
import itertools
import os
import signal
import threading

import anyio
import numpy as np
import pytest
import torch

import prefetch
from tests import zoo
from tests.internals import registry_pid, sessions_on_ray
from tests.support import DIE, PATIENCE, RAISE, Counted, Probe, rows, sample, slow, until, weights

pytestmark = [pytest.mark.ray, pytest.mark.timeout(300)]


@pytest.fixture
def engine_on(cluster, gate):
    import ray

    from prefetch.ray import Engine

    engines = []

    def start(model, **options):
        engines.append(Engine(model, device="cpu", **options))
        return engines[-1]

    yield start
    gate.open()
    for engine in engines:
        engine.close()
    # Until Ray gives a removed node up, it would place the next test's actors there.
    until(lambda: sum(n["Alive"] for n in ray.nodes()) == len(cluster.list_all_nodes()), 120)


def pids(gate):
    return {pid for pid, _ in gate.threads}


def test_a_node_is_removed_under_load_and_nothing_is_lost(cluster, engine_on, gate):
    nodes = [cluster.add_node(num_cpus=1, resources={"model": 1}) for _ in range(2)]
    engine = engine_on(Probe(gate), replicas=2, actor_options={"resources": {"model": 1}})
    engine.update(weights(2))
    stop = threading.Event()

    def call(caller):
        for value in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(caller, 16)):
            assert engine.infer(sample(value), timeout=120)[0] == 2 * value

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        callers = [pool.submit(call, caller) for caller in range(16)]
        try:
            until(lambda: len(pids(gate)) == 2 and len(gate.seen) > 500)
            gate.shut()
            engine.submit(sample(0))
            gate.wait_for_pass(2)  # so that the node takes calls with it
            cluster.remove_node(nodes[1], allow_graceful=False)
            gate.open()
            enough = len(gate.seen) + 500
            until(lambda: len(gate.seen) > enough, patience=120)
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None] * 16
    assert engine.update(weights(3)) == 2 and engine.infer(sample(1))[0] == 3
    assert engine.stats().version == 2
    engine.close()
    cluster.remove_node(nodes[0])


@pytest.mark.parametrize("lost", ["process", slow("node")])
def test_an_engine_starts_though_a_loading_replica_loses_its(cluster, engine_on, gate, lost):
    def build():
        probe(torch.ones(1, 1))  # stops at the gate
        return Probe()

    probe, where = Probe(gate), {"resources": {"spare": 1}} if lost == "node" else {}
    node = where and cluster.add_node(num_cpus=1, **where)
    gate.shut()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        starting = pool.submit(engine_on, None, factory=build, actor_options=where)
        gate.wait_for_pass()
        if node:
            cluster.remove_node(node, allow_graceful=False)
            node = cluster.add_node(num_cpus=1, **where)
        else:
            os.kill(gate.pid, signal.SIGKILL)
        gate.open()
        with starting.result() as engine:
            assert (engine.infer(sample(3))[0], len(pids(gate))) == (3, 2)
    if node:
        cluster.remove_node(node)


def test_a_model_that_kills_every_replica_as_it_loads_is_an_error(engine_on):
    with pytest.raises(prefetch.BrokenError, match="failed to start"):
        engine_on(None, factory=lambda: os._exit(9))


def test_a_replica_restarts_with_the_current_weights(engine_on, gate):
    engine = engine_on(Probe(gate))
    engine.update(weights(2, 1))
    engine.update({"shift": np.float32(5)}, strict=False)
    future = gate.occupy(engine, 10)
    os.kill(gate.pid, signal.SIGKILL)
    gate.open()
    assert (future.result(PATIENCE * 3)[0], future.version, len(pids(gate))) == (25, 2, 2)
    assert engine.update(weights(4)) == 3 and engine.infer(sample(1))[0] == 4


def test_a_restarted_replica_has_the_frozen_weights_and_says_that_a_session_is_lost(
    engine_on, gate
):
    engine = engine_on(Probe(gate), methods={"sum": lambda m, x, state: (m(x) + state,) * 2})
    handles = [engine.frozen()]
    engine.update(weights(2))
    handles += [engine.frozen(), engine.frozen(weights(7))]
    engine.update(weights(3))
    handles += [engine.frozen(), engine]
    session, unused = (engine.method("sum").session(sample(0)) for _ in range(2))
    assert session.step(sample(1))[0] == 3
    os.kill(gate.pid, signal.SIGKILL)
    assert [handle.infer(sample(1))[0] for handle in handles] == [1, 2, 7, 3, 3]
    for reset in False, True:
        with pytest.raises(prefetch.BrokenError, match="state was lost"):
            session.step(sample(1), reset=reset)
    engine.update(weights(4))
    assert [handle.infer(sample(1))[0] for handle in handles] == [1, 2, 7, 3, 4]
    assert unused.step(sample(1))[0] == 4
    session.state = sample(3)
    assert [session.step(sample(1), reset=reset)[0] for reset in (False, True)] == [7, 4]


def test_sessions_spread_over_the_replicas_and_stay_there(engine_on, gate):
    engine = engine_on(Probe(gate), replicas=2, forward=lambda m, x, state: (m(x) + state,) * 2)
    sessions = [engine.session(sample(0)) for _ in range(4)]
    for total in 1, 2, 3:
        assert [session.step(sample(1))[0] for session in sessions] == [total] * 4
    assert len(pids(gate)) == 2


def test_infer_many_names_a_failure_among_keys_of_two_homes(engine_on):
    engine = engine_on(Probe(), replicas=2, cache="1MiB")
    with pytest.raises(prefetch.ModelError, match="at index 9"):
        engine.infer_many(rows(*range(9), RAISE, *range(9, 20)))
    assert [y[0] for y in engine.infer_many(rows(*range(30)))] == list(range(30))


class Summing(Counted):
    def add(self, x, state):
        return (self(x) + state,) * 2


class Holder:
    """Keeps a session and a frozen handle, as an actor."""

    def __init__(self, client):
        self.client = client
        self.frozen = client.frozen({"scale": np.float32(2), "shift": np.float32(0)})
        self.start_over()

    def start_over(self):
        self.session = self.client.method("add").session(np.zeros(2, np.float32))

    def use(self):
        x = np.ones(2, np.float32)
        return self.session.step(x)[0], self.frozen.infer(x)[0]

    def pid(self):
        return os.getpid()

    def hold_the_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)

    def close(self):
        self.client.close()


@pytest.fixture
def holding(engine_on, gate):
    """Starts an engine, and a `Holder` on it that has taken one step."""
    import ray

    def start(**options):
        engine = engine_on(Summing(gate), methods=["copies", "add"])
        holder = ray.remote(num_cpus=0, **options)(Holder).remote(engine.client())
        assert ray.get(holder.use.remote()) == (1, 2)
        return engine, holder

    return start


@pytest.mark.parametrize("end", ["closes", "is killed", slow("loses its node")])
def test_a_clients_sessions_and_frozen_weights_are_freed_when_it(cluster, holding, end):
    import ray

    def held():
        return engine.proxy().copies([0]), sessions_on_ray(engine)

    node = cluster.add_node(num_cpus=0, resources={"own": 1}) if end == "loses its node" else None
    engine, holder = holding(resources={"own": 1} if node else {})
    own, session = engine.frozen(weights(3)), engine.method("add").session(sample(0))
    session.step(sample(1))
    assert held() == (3, 2)
    if node:
        cluster.remove_node(node, allow_graceful=False)
    elif end == "closes":
        ray.get(holder.close.remote())
    else:
        os.kill(ray.get(holder.pid.remote()), signal.SIGKILL)
    until(lambda: held() == (2, 1), patience=120 if node else PATIENCE)
    assert (own.infer(sample(1))[0], session.step(sample(1))[0]) == (3, 2)


# Nothing announces that no timer will run out, so the long case waits out any of a minute.
@pytest.mark.parametrize("seconds", [2, slow(80)])
def test_a_client_that_stands_still_loses_nothing(holding, seconds):
    import ray

    (_, busy), (_, stopped) = holding(), holding()
    os.kill(pid := ray.get(stopped.pid.remote()), signal.SIGSTOP)
    try:
        ray.get(busy.hold_the_gil.remote(seconds))
    finally:
        os.kill(pid, signal.SIGCONT)
    assert ray.get([busy.use.remote(), stopped.use.remote()]) == [(2, 2), (2, 2)]


def test_the_results_of_a_client_that_stands_still_do_not_pile_up(engine_on, gate):
    import ray

    @ray.remote(num_cpus=0)
    class Sleeper:
        def ask(self, client):
            self.futures = [client.submit(sample(value)) for value in range(200)]
            return os.getpid()

        def answers(self):
            return [future.result()[0] for future in self.futures]

    def widen(model, x):  # to 1 MiB a row
        return model(x)[:, :1].expand(-1, 1 << 18) + 0

    engine, sleeper = engine_on(Probe(gate), forward=widen, max_batch=2), Sleeper.remote()
    gate.occupy(engine)
    pid = ray.get(sleeper.ask.remote(engine.client()))
    until(lambda: engine.stats().pending == 201)
    os.kill(pid, signal.SIGSTOP)
    try:
        gate.open()
        for _ in range(100):  # as many passes as the sleeper's calls would take
            engine.infer(sample(1000))
        assert len(set(gate.seen)) < 100
    finally:
        os.kill(pid, signal.SIGCONT)
    assert ray.get(sleeper.answers.remote()) == list(range(200))


def test_a_replica_that_restarted_unnoticed_still_frees_a_dead_clients_session(holding, gate):
    import ray

    engine, holder = holding()
    ray.get([holder.use.remote() for _ in range(3)])
    os.kill(gate.pid, signal.SIGKILL)
    assert engine.infer(sample(1))[0] == 1
    with pytest.raises(prefetch.BrokenError, match="state was lost"):
        ray.get(holder.use.remote())
    ray.get(holder.start_over.remote())
    assert (ray.get(holder.use.remote()), sessions_on_ray(engine)) == ((1, 2), 1)
    ray.kill(holder)
    until(lambda: not sessions_on_ray(engine))


def test_a_sample_that_kills_replicas_fails_alone(engine_on):
    engine = engine_on(Probe(), replicas=2)
    futures = [engine.submit(sample(value)) for value in (1, 2, DIE, 3, 4)]
    with pytest.raises(prefetch.ModelError, match="died 4 times"):
        futures.pop(2).result()
    assert [future.result()[0] for future in futures] == [1, 2, 3, 4]


def test_with_no_replica_left_the_engine_is_broken(engine_on):
    engine = engine_on(Probe(), actor_options={"max_restarts": 0})
    for value in DIE, 1:
        with pytest.raises(prefetch.BrokenError, match="no replica is left"):
            engine.infer(sample(value))


def test_each_key_has_one_home_so_the_caches_add_up(engine_on, gate):
    engine = engine_on(Probe(gate), replicas=2, cache="1MiB")
    inputs = rows(*range(100))
    np.testing.assert_array_equal(engine.infer(inputs, batched=True), inputs)
    with engine.client() as client:
        np.testing.assert_array_equal(list(map(client.infer, inputs)), inputs)
    assert (engine.stats().rows, engine.stats().hits, len(pids(gate))) == (100, 100, 2)


def test_a_client_works_in_tasks_and_actors(engine_on):
    import ray

    @ray.remote(num_cpus=0)
    def task(client, value):
        return client.infer([value])[0]

    @ray.remote(num_cpus=0)
    class Learner:
        async def train(self, client):
            await client.aupdate({"scale": np.float32(7), "shift": np.float32(0)})
            return (await client.ainfer([1.0]))[0]

    engine = engine_on(Probe(), replicas=2)
    client = engine.client()
    assert ray.get([task.remote(client, float(value)) for value in range(4)]) == [0, 1, 2, 3]
    assert ray.get(Learner.remote().train.remote(client)) == 7 and engine.version == 1
    engine.close()
    with pytest.raises(prefetch.ClosedError):
        ray.get(task.remote(client, 1.0))


def test_a_scrape_adds_up_the_replicas_and_outlasts_a_stuck_one(engine_on, gate):
    import prometheus_client

    from prefetch.prometheus import Collector

    engine, registry = engine_on(Probe(gate), replicas=2), prometheus_client.CollectorRegistry()
    registry.register(Collector(engine))
    gate.shut()
    futures = [engine.submit(sample(value)) for value in range(2)]
    gate.wait_for_pass(2)
    gate.open()
    concurrent.futures.wait(futures)
    calls = "prefetch_latency_seconds_count", {"stage": "total"}
    assert until(lambda: registry.get_sample_value(*calls)) == 2
    os.kill(gate.pid, signal.SIGSTOP)
    try:
        assert registry.get_sample_value("prefetch_up") == 0
    finally:
        os.kill(gate.pid, signal.SIGCONT)
    until(lambda: registry.get_sample_value("prefetch_up"))


def test_counters_do_not_fall_when_a_replica_restarts(engine_on, gate):
    engine = engine_on(Probe(gate), cache="1MiB")
    engine.infer(rows(1, 2, 3), batched=True)
    before = engine.stats()
    os.kill(gate.pid, signal.SIGKILL)
    engine.infer(sample(1))
    engine.update(weights(2))
    after = engine.stats()
    assert (after.rows, after.latency["total"].count) == (4, before.latency["total"].count + 1)
    assert after.version == 1 and after.cache_bytes < before.cache_bytes


def test_bad_arguments(engine_on):
    with pytest.raises(TypeError, match="max_bacth"):
        engine_on(Probe(), max_bacth=3)
    with pytest.raises(ValueError, match="replicas"):
        engine_on(Probe(), replicas=0)
    with pytest.raises(ValueError, match="num_gpu"):
        engine_on(Probe(), actor_options={"num_gpu": 1})


@pytest.mark.parametrize("awaited", [False, True])
def test_a_stalled_registry_does_not_hold_a_read_that_has_a_time_out(engine_on, awaited):
    async def read_briefly():
        with anyio.fail_after(0.05):
            return await stream.aget()

    engine = engine_on(Probe())
    stream, pid = engine.stream(map(sample, itertools.count())), registry_pid(engine)
    got = [stream.get(PATIENCE)[0]]
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError):
            while True:  # the registry's last answer holds for a moment
                got.append((anyio.run(read_briefly) if awaited else stream.get(0.05))[0])
    finally:
        os.kill(pid, signal.SIGCONT)
    got += [stream.get(PATIENCE)[0] for _ in range(5)]
    assert got == list(range(len(got)))


def test_a_call_that_mixes_its_rows_is_not_shared_out_among_the_replicas(engine_on):
    def centred(x):
        return x - x.mean(0)

    engine = engine_on(centred, replicas=2, cache="1MB")
    for count in 2, 2, 3, 9:
        x = np.random.default_rng(count).random((count, 2))
        np.testing.assert_allclose(engine.infer(x, batched=True), centred(x))


def test_replicas_refuse_a_model_that_keeps_state(engine_on):
    engine = engine_on(zoo.UNRULY["running_mean"](), replicas=2)
    with pytest.raises(RuntimeError, match="pass replicas=1"):
        engine.infer(sample(1))


def test_a_replica_restarts_with_the_attributes_of_earlier_updates(engine_on, gate):
    engine, learner = engine_on(Probe(gate)), Probe(gate)
    learner.register_forward_hook(lambda _, x, y: -y)
    engine.update(learner)
    learner.horizon = 2
    with engine.client() as client:
        client.update(learner)
    engine.update(weights(3))
    future = gate.occupy(engine, 1)
    os.kill(gate.pid, signal.SIGKILL)
    gate.open()
    assert future.result(PATIENCE * 3).tolist() == [[-3, -3], [-4, -4]]


@pytest.mark.parametrize(
    ("options", "threads"),
    [({}, 8), slow({"num_cpus": 3}, 3), slow({"threads": 2}, 2)],
    ids=str,
)
def test_replicas_share_half_of_their_nodes_cores(cluster, engine_on, options, threads):
    class OnSixteenCores:
        def __init__(self):
            self.owner = os.getpid()

        def __setstate__(self, state):
            if os.getpid() != state["owner"]:
                os.sched_getaffinity = lambda _: range(16)

        def __call__(self, x):
            return torch.full((len(x),), torch.get_num_threads())

    node = cluster.add_node(num_cpus=16, resources={"wide": 2})
    actor = {"resources": {"wide": 1}} | {x: options[x] for x in options.keys() & {"num_cpus"}}
    own = {x: options[x] for x in options.keys() - {"num_cpus"}}
    try:
        with engine_on(OnSixteenCores(), actor_options=actor, **own) as engine:
            assert engine.infer(0) == threads
    finally:
        cluster.remove_node(node)
