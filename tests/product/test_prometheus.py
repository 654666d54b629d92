import urllib.request

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

import prefetch
from prefetch.prometheus import Collector
from tests.support import Probe, sample, weights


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
    assert found["prefetch_latency_seconds", "probe", "0.99", "total"] == stats.latency["total"].p99


def test_a_closed_client_leaves_other_metrics_served(registry, scrape):
    prometheus_client.Gauge("other", "Another metric.", registry=registry).set(7)
    with prefetch.Engine(Probe(), device="cpu") as engine, engine.client() as client:
        registry.register(Collector(client))
    assert scrape() == {("other",): 7}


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
        registry.unregister(first)
        assert registry.get_sample_value("prefetch_rows_total", {"model": "two"}) == 1
