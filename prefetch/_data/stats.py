"""What `stats()` returns."""

import msgspec

STAGES = ("queue", "upload", "compute", "download", "total")


class Latency(msgspec.Struct, frozen=True):
    """Percentiles of one stage in seconds, over the calls of the most recent batches."""

    p50: float = 0.0
    p90: float = 0.0
    p99: float = 0.0

    def __repr__(self) -> str:
        return f"Latency(p50={self.p50:.3g}, p90={self.p90:.3g}, p99={self.p99:.3g})"


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """An engine's counters, over all its clients. Warm-up and filler rows are not counted."""

    requests: int = 0
    """Rows asked for by calls, streams and chunks."""
    rows: int = 0
    """Rows computed."""
    hits: int = 0
    """Rows answered from the cache, used hints among them."""
    joined: int = 0
    """Rows that shared the computation of an equal row, waiting or running."""
    hints: int = 0
    """Rows given to `prefetch`."""
    hints_used: int = 0
    """Rows computed for a hint alone, and later hit."""
    pending: int = 0
    """Rows waiting or running."""
    batches: int = 0
    """Batches computed."""
    cache_bytes: int = 0
    """The memory that the cache takes, keys and bookkeeping included."""
    version: int = 0
    """The number of updates so far."""
    recompiles: int = 0
    """Compilations outside warm-up."""
    latency: dict[str, Latency] = {}
    """By stage: "queue", "upload", "compute", "download" and "total". They count waits for room."""
    waiting: int = 0
    """Rows of the asking process that wait for room under `max_pending`."""
    running_for: float = 0.0
    """Seconds in the oldest unfinished pass, else 0."""
    failed_passes: int = 0
    """Passes in which the model raised, those of a split batch's parts among them."""
