"""An engine's `stats()` for Prometheus. Needs the `prometheus` extra."""

import contextlib
import math
import sys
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
    "failed_passes": ("failed_passes", "Passes in which the model raised."),
    "recompiles": ("recompiles", "Compilations outside warm-up."),
}
_GAUGES = {
    "pending": ("pending_rows", "Rows waiting or running."),
    "waiting": ("waiting_rows", "Rows of this process that wait for room."),
    "running_for": ("running_seconds", "Time in the oldest unfinished pass."),
    "cache_bytes": ("cache_bytes", "Memory that the cache takes."),
    "version": ("weights_version", "Weight updates so far."),
}


class _HasStats(Protocol):
    def stats(self) -> Stats: ...


class Collector(_registry.Collector):
    """Exposes an engine's `stats()` as Prometheus metrics, whose names start with `prefetch_`.

        prometheus_client.REGISTRY.register(Collector(engine, labels={"model": "policy"}))

    Each scrape asks the engine anew. One that is closed, broken or out of reach gives no samples,
    and the rest of the scrape goes on. Collectors with different labels can share a registry.

    Args:
        engine: An engine, a client, or anything else whose `stats()` returns a `Stats`.
        labels: Added to every sample, to tell engines apart.

    Raises:
        TypeError: `engine` has no `stats` method.
    """

    def __init__(self, engine: _HasStats, *, labels: Mapping[str, str] | None = None) -> None:
        if not callable(getattr(engine, "stats", None)):
            raise TypeError(f"expected an engine or a client, got {type(engine).__name__}")
        self._engine = engine
        self._labels = dict(labels or {})

    def describe(self) -> list[_core.Metric]:
        """Returns the metrics whose names this collector claims in a registry.

        A registry refuses a name that is claimed already. So only its first collector claims the
        real names, and each claims a name made of its labels, which makes equal labels collide.
        """
        own = _core.Metric("prefetch", "", "unknown")
        own.name += str(sorted(self._labels.items()))
        return [own] if _registered() else [own, *self._metrics_of(Stats())]

    def collect(self) -> Iterator[_core.Metric]:
        """Returns the metrics as they stand now.

        A metric may appear only once in a scrape, so a registry's first collector speaks for all.
        """
        everyone = collectors if self in (collectors := _registered()) else [self]
        if self is not everyone[0]:
            return iter(())
        merged: dict[str, _core.Metric] = {}
        for collector in everyone:
            # Where one can't be asked, the others' metrics should still be served.
            with contextlib.suppress(ClosedError, BrokenError):
                for metric in collector._metrics_of(collector._engine.stats()):
                    if (first := merged.setdefault(metric.name, metric)) is not metric:
                        first.samples += metric.samples
        return iter(merged.values())

    def _metrics_of(self, stats: Stats) -> Iterator[_core.Metric]:
        for table, kind, suffix in (_COUNTERS, "counter", "_total"), (_GAUGES, "gauge", ""):
            for field, (name, text) in table.items():
                metric = _core.Metric(f"prefetch_{name}", text, kind)
                metric.add_sample(metric.name + suffix, self._labels, getattr(stats, field))
                yield metric
        metric = _core.Metric("prefetch_latency_seconds", "Recent time in each stage.", "summary")
        for stage, latency in stats.latency.items():
            quantiles = {"0.5": latency.p50, "0.9": latency.p90, "0.99": latency.p99}
            for quantile, value in quantiles.items():
                labels = self._labels | {"stage": stage, "quantile": quantile}
                metric.add_sample(metric.name, labels, value if stats.batches else math.nan)
        yield metric


def _registered() -> list[Collector]:
    """Returns our collectors in the registry that has called `describe` or `collect`.

    A registry does not tell a collector who is asking, so it is looked for on the stack: as `self`
    in one of the two nearest frames, or behind a view that filters by name.
    """
    frame = sys._getframe(1).f_back
    for _ in range(2):
        caller = frame and frame.f_locals.get("self")
        if table := getattr(getattr(caller, "_registry", caller), "_collector_to_names", None):
            return [each for each in table.copy() if isinstance(each, Collector)]
        frame = frame and frame.f_back
    return []
