import os
import pickle
import signal
import threading
import urllib.request

import prometheus_client
import pytest
from prometheus_client.openmetrics import exposition, parser
from prometheus_client.parser import text_string_to_metric_families

import prefetch
from prefetch.prometheus import Collector
from tests.internals import override
from tests.support import SECRET, Probe, sample, until, weights


@pytest.fixture
def registry():
    return prometheus_client.CollectorRegistry()


@pytest.fixture
def scrape(registry):
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1", registry)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        with opener.open(f"http://127.0.0.1:{server.server_port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    yield scrape
    server.shutdown()
    server.server_close()


def test_a_scrape_shows_the_stats(registry, scrape):
    with prefetch.Engine(Probe(), cache="1MiB", device="cpu") as engine:
        registry.register(Collector(engine, labels={"model": "probe"}))
        engine.update(weights(2))
        for value in 1, 1, 2:
            engine.infer(sample(value))
        found, stats = scrape(), engine.stats()
    assert found["prefetch_requests_total", "probe"] == 3
    assert found["prefetch_hits_total", "probe"] == 1
    assert found["prefetch_weights_version", "probe"] == 1
    assert found["prefetch_cache_bytes", "probe"] == stats.cache_bytes > 0
    assert found["prefetch_up", "probe"] == 1
    whole, queue = stats.latency["total"], stats.latency["queue"]
    assert found["prefetch_latency_seconds", "probe", "0.99", "total"] == whole.p99
    assert found["prefetch_latency_seconds_sum", "probe", "total"] == whole.sum > queue.sum > 0
    assert found["prefetch_latency_seconds", "probe", "0.99", "queue"] == queue.p99
    assert found["prefetch_latency_seconds_sum", "probe", "queue"] == queue.sum
    assert found["prefetch_latency_seconds_count", "probe", "queue"] == 2


def test_latency_totals_count_every_call_since_the_start(gate):
    with prefetch.Engine(Probe(gate), device="cpu") as engine:
        futures = [gate.occupy(engine), *(engine.submit(sample(n)) for n in range(5))]
        gate.open()
        assert [future.result()[0] for future in futures] == [1000, *range(5)]
        stats = engine.stats()
    assert (stats.batches, {each.count for each in stats.latency.values()}) == (2, {6})
    with prefetch.Engine(lambda x: x, device="cpu", max_batch=1) as engine:
        sums = [0]
        for count in 2500, 2501:  # more than the percentiles cover
            engine.infer_many([0.0] * (count - engine.stats().rows))
            *stages, whole = engine.stats().latency.values()
            assert whole.count == count and whole.sum >= sum(each.sum for each in stages)
            sums.append(whole.sum)
        assert sums[0] < sums[1] < sums[2]


@pytest.mark.parametrize("is_owner", [False, True], ids=["client", "engine"])
def test_a_closed_handle_leaves_other_metrics_served(registry, scrape, is_owner):
    prometheus_client.Gauge("other", "Another metric.", registry=registry).set(7)
    with prefetch.Engine(Probe(), device="cpu") as engine, engine.client() as client:
        registry.register(Collector(engine if is_owner else client))
    found = scrape()
    assert found.pop(("prefetch_scrape_duration_seconds",)) >= 0
    assert found == {("other",): 7, ("prefetch_up",): 0}


class Stuck:
    """Its `stats` waits until it is let go."""

    def __init__(self):
        self.asked, self.let_go = 0, threading.Event()

    def stats(self):
        self.asked += 1
        self.let_go.wait()
        return prefetch.Stats(rows=7)


def test_scrapes_of_a_stuck_engine_end_and_share_one_question(registry, scrape, monkeypatch):
    registry.register(Collector(stuck := Stuck(), labels={"model": "stuck"}))
    assert not stuck.asked
    with monkeypatch.context() as briefly, prefetch.Engine(Probe(), device="cpu") as engine:
        registry.register(Collector(engine, labels={"model": "well"}))
        override(briefly, seconds_that_a_scrape_waits=0.02)
        scrapes = [scrape() for _ in range(5)]
        until(lambda: scrape()["prefetch_up", "well"])
    assert not any(
        x["prefetch_up", "stuck"] or ("prefetch_rows_total", "stuck") in x for x in scrapes
    )
    assert stuck.asked == 1
    stuck.let_go.set()
    assert scrape()["prefetch_rows_total", "stuck"] == 7


@pytest.mark.slow
def test_a_stopped_process_is_down_for_every_kind_of_handle(registry, scrape, gate):
    def up():
        return [value for key, value in scrape().items() if key[0] == "prefetch_up"]

    with prefetch.Engine(Probe(gate), device="cpu", isolate=True) as engine:
        engine.infer(sample(1))
        address = engine.serve("tcp://127.0.0.1:0", secret=SECRET).address
        guest = prefetch.connect(address, secret=SECRET)
        handles = [engine, engine.client(), guest, pickle.loads(pickle.dumps(guest))]
        os.kill(gate.pid, signal.SIGSTOP)
        try:
            for number, handle in enumerate(handles):
                registry.register(Collector(handle, labels={"handle": str(number)}))
            assert up() == up() == [0] * 4
        finally:
            os.kill(gate.pid, signal.SIGCONT)
        until(lambda: up() == [1] * 4)
        for handle in handles[1:]:
            handle.close()


def test_collectors_register_side_by_side_and_each_metric_appears_once():
    registry = prometheus_client.CollectorRegistry(auto_describe=True)
    with (
        prefetch.Engine(Probe(), device="cpu") as one,
        prefetch.Engine(Probe(), device="cpu") as two,
    ):
        registry.register(first := Collector(one, labels={"model": "one"}))
        registry.register(Collector(two, labels={"model": "two"}))
        with pytest.raises(ValueError, match="Duplicated"):
            registry.register(Collector(one, labels={"model": "two"}))
        two.infer(sample(1))
        text = prometheus_client.generate_latest(registry).decode()
        assert text.count("# TYPE prefetch_rows_total") == 1
        assert 'rows_total{model="one"} 0.0\nprefetch_rows_total{model="two"} 1.0' in text
        assert text.count("NaN") == 15 and one.stats().latency["total"].p50 == 0
        only = registry.restricted_registry(["prefetch_rows_total"])
        assert len(next(only.collect()).samples) == 2
        strict = parser.text_string_to_metric_families(
            exposition.generate_latest(registry).decode()
        )
        assert [len(x.samples) for x in strict if x.name == "prefetch_up"] == [2]
        registry.unregister(first)
        assert registry.get_sample_value("prefetch_rows_total", {"model": "two"}) == 1
        assert [x.labels for x in next(only.collect()).samples] == [{"model": "two"}]


def test_each_registry_shows_just_its_own_collectors():
    def models_in(registry):
        found = [x for metric in registry.collect() for x in metric.samples]
        return "".join(x.labels["model"] for x in found if x.name == "prefetch_up")

    with prefetch.Engine(Probe(), device="cpu") as engine:
        collectors = {name: Collector(engine, labels={"model": name}) for name in "abcde"}
        registries = {x: prometheus_client.CollectorRegistry() for x in ("ab", "b", "cd", "e")}
        for names, registry in registries.items():
            for name in names:
                registry.register(collectors[name])
        assert list(map(models_in, registries.values())) == list(registries)
        assert models_in(Collector(engine, labels={"model": "f"})) == "f"
