"""An engine's `stats()` for Prometheus. Needs the `prometheus` extra."""

from collections.abc import Iterator, Mapping
from typing import Protocol

try:
    from prometheus_client import core as _core
    from prometheus_client import registry as _registry
except ImportError as _error:
    raise ImportError(
        "prefetch.prometheus needs prometheus_client, which comes with the extra 'prometheus': "
        'pip install ".[prometheus]" in a clone of torch-prefetch'
    ) from _error

from prefetch._data.errors import BrokenError, ClosedError
from prefetch._data.stats import Stats

__all__ = ["Collector"]

# By field of `Stats`: the metric's name and its help.
_COUNTERS = {
    "requests": ("requests", "Rows asked for."),
    "rows": ("rows", "Rows computed."),
    "hits": ("hits", "Rows answered from the cache."),
    "joined": ("joined", "Rows that shared the computation of an equal row."),
    "hints": ("hints", "Rows hinted."),
    "hints_used": ("hints_used", "Rows computed for a hint, and later hit."),
    "batches": ("batches", "Batches computed."),
    "recompiles": ("recompiles", "Compilations outside warm-up."),
}
_GAUGES = {
    "pending": ("pending_rows", "Rows waiting or running."),
    "cache_bytes": ("cache_bytes", "Memory that the cache takes."),
    "version": ("weights_version", "Weight updates so far."),
}


class _HasStats(Protocol):
    def stats(self) -> Stats: ...


class Collector(_registry.Collector):
    """Register it with `prometheus_client.REGISTRY.register(Collector(engine))`.

    `labels` go on every sample, to tell engines apart. An engine that can't be asked gives none.
    """

    def __init__(self, engine: _HasStats, *, labels: Mapping[str, str] | None = None) -> None:
        if not callable(getattr(engine, "stats", None)):
            raise TypeError(f"expected an engine or a client, got {type(engine).__name__}")
        self._engine = engine
        self._labels = dict(labels or {})

    def collect(self) -> Iterator[_core.Metric]:
        """The metrics as they stand now."""
        try:
            stats = self._engine.stats()
        except (ClosedError, BrokenError):  # other collectors' metrics should still be served
            return
        for table, kind, suffix in (_COUNTERS, "counter", "_total"), (_GAUGES, "gauge", ""):
            for field, (name, text) in table.items():
                metric = _core.Metric(f"prefetch_{name}", text, kind)
                metric.add_sample(metric.name + suffix, self._labels, getattr(stats, field))
                yield metric
        metric = _core.Metric("prefetch_latency_seconds", "Recent time in each stage.", "summary")
        for stage, latency in stats.latency.items():
            for quantile, value in (
                ("0.5", latency.p50),
                ("0.9", latency.p90),
                ("0.99", latency.p99),
            ):
                labels = self._labels | {"stage": stage, "quantile": quantile}
                metric.add_sample(metric.name, labels, value)
        yield metric
