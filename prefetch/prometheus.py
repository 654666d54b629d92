"""An engine's `stats()` for Prometheus. Needs the `prometheus` extra."""

import itertools
import logging
import math
import threading
import time
import weakref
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

from prefetch._api.handle import Handle
from prefetch._data.stats import STAGES, Latency, Stats
from prefetch._system.threads import Thread

__all__ = ["Collector"]

_PATIENCE = 2.0  # seconds for which a scrape waits, well within Prometheus's default of 10
_log = logging.getLogger("prefetch")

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
    "refused": ("refused", "Rows refused because they would have been late."),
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

    Each scrape asks the engine anew, and waits at most 2 s. For one that is stuck, closed, broken
    or out of reach, `prefetch_up` is 0 and its stats are left out. Collectors with different labels
    can share a registry.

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
        self._question: _Question | None = None
        self._asking = threading.Lock()

    def describe(self) -> list[_core.Metric]:
        """Returns the names that this collector claims in a registry. It never asks the engine."""
        registration = _Registration(self)
        metrics = self._metrics_of(Stats(latency=dict.fromkeys(STAGES, Latency())), 0.0)
        names = {sample.name for metric in metrics for sample in metric.samples}
        return [_core.Metric(_Claim(name, registration), "", "unknown") for name in sorted(names)]

    def collect(self) -> Iterator[_core.Metric]:
        """Returns the metrics as they stand now.

        A metric may appear only once in a scrape, so a registry's first collector speaks for all.
        """
        everyone = _neighbours_of(self)
        if self is not everyone[0]:
            return iter(())
        start, merged = time.monotonic(), dict[str, _core.Metric]()
        questions = {collector: collector._ask() for collector in everyone}
        for collector, question in questions.items():
            question.join(max(0, start + _PATIENCE - time.monotonic()))
            seconds = (question.ended or time.monotonic()) - start
            for metric in collector._metrics_of(question.stats, max(0, seconds)):
                if (first := merged.setdefault(metric.name, metric)) is not metric:
                    first.samples += metric.samples
        return iter(merged.values())

    def _ask(self) -> "_Question":
        """Scrapes share a question that is still open, so a stuck engine costs just one thread."""
        with self._asking:
            if not (self._question and self._question.is_alive()):
                self._question = _Question(self._engine)
                self._question.start()
            return self._question

    def _metrics_of(self, stats: Stats | None, seconds: float) -> Iterator[_core.Metric]:
        yield self._metric("up", "Whether the engine answered.", "gauge", stats is not None)
        yield self._metric("scrape_duration_seconds", "Wait for its answer.", "gauge", seconds)
        if stats is None:
            return
        for table, kind in (_COUNTERS, "counter"), (_GAUGES, "gauge"):
            for field, (name, text) in table.items():
                yield self._metric(name, text, kind, getattr(stats, field))
        metric = _core.Metric("prefetch_latency_seconds", "Calls' time in each stage.", "summary")
        for stage, latency in stats.latency.items():
            labels = self._labels | {"stage": stage}
            quantiles = {"0.5": latency.p50, "0.9": latency.p90, "0.99": latency.p99}
            for quantile, value in quantiles.items():
                known = value if stats.batches else math.nan
                metric.add_sample(metric.name, labels | {"quantile": quantile}, known)
            metric.add_sample(f"{metric.name}_sum", labels, latency.sum)
            metric.add_sample(f"{metric.name}_count", labels, latency.count)
        yield metric

    def _metric(self, name: str, text: str, kind: str, value: float) -> _core.Metric:
        metric = _core.Metric(f"prefetch_{name}", text, kind)
        suffix = "_total" if kind == "counter" else ""
        metric.add_sample(metric.name + suffix, self._labels, float(value))
        return metric


class _Question(Thread):
    """One call of `stats`, on a thread of its own, since it takes no time-out."""

    def __init__(self, engine: _HasStats) -> None:
        super().__init__("prefetch-helper", lambda: self._put_to(engine), inside=None)
        self.stats: Stats | None = None
        self.ended: float | None = None

    def _put_to(self, engine: _HasStats) -> None:
        try:
            stats = engine.stats()
            # An engine that has closed or broken still gives its owner its last stats.
            if isinstance(engine, Handle) and (binding := engine._root._binding):
                binding.check()
            self.stats = stats
        except Exception as error:  # The rest of the scrape must go on, whatever the cause.
            _log.warning("a scrape got no stats: %r", error)
        self.ended = time.monotonic()


# ---- Several collectors in one registry
#
# A registry refuses a name that it has already, and never tells a collector who is asking. But it
# does compare each new name with those that it has, and keeps it until it is unregistered. So the
# names themselves can let other collectors in, and note that they have met.


_numbers = itertools.count()
_registrations: "weakref.WeakValueDictionary[int, _Registration]" = weakref.WeakValueDictionary()


class _Registration:
    """A collector's place in one registry. It lasts as long as that registry keeps its claims."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.number = next(_numbers)
        self.registry = self.number  # is known by the lowest number that has been in it
        _registrations[self.number] = self

    def clashes_with(self, other: "_Registration") -> bool:
        """Notes that the two share a registry, unless that must refuse the newer for its labels."""
        if self.collector._labels == other.collector._labels:
            _registrations.pop(max(self.number, other.number), None)
            return True
        self.registry = other.registry = min(self.registry, other.registry)
        return False


def _neighbours_of(collector: Collector) -> list[Collector]:
    """Returns it and the others that are in just the same registries, the oldest first."""
    registries: dict[Collector, set[int]] = {}
    for reference in _registrations.valuerefs():
        if each := reference():
            registries.setdefault(each.collector, set()).add(each.registry)
    own = registries.get(collector)
    return [each for each in registries if registries[each] == own] or [collector]


class _Claim(str):
    """A metric's name. Two collectors' claims to it are equal only if their labels are too."""

    registration: _Registration

    def __new__(cls, name: str, registration: _Registration) -> "_Claim":
        claim = super().__new__(cls, name)
        claim.registration = registration
        return claim

    def __eq__(self, other: object) -> bool:
        if str.__eq__(self, other) is not True:
            return False
        if isinstance(other, _Claim) and other.registration is not self.registration:
            return self.registration.clashes_with(other.registration)
        return True

    __hash__ = str.__hash__
