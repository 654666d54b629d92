"""What `stats()` returns."""

import msgspec

STAGES = ("queue", "upload", "compute", "download", "total")


class Latency(msgspec.Struct, frozen=True):
    """How long calls have spent in one stage. The percentiles are of the last 2,048 batches.

    Attributes:
        p50: The median, in seconds. Like the others, it is 0 before the first batch.
        p90: The 90th percentile, in seconds.
        p99: The 99th percentile, in seconds.
        sum: The seconds of all calls since the engine started.
        count: The number of those calls. One that is cut counts once for each of its batches.
    """

    p50: float = 0.0
    p90: float = 0.0
    p99: float = 0.0
    sum: float = 0.0
    count: int = 0

    def __repr__(self) -> str:
        percentiles = f"p50={self.p50:.3g}, p90={self.p90:.3g}, p99={self.p99:.3g}"
        return f"Latency({percentiles}, sum={self.sum:.3g}, count={self.count})"


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """An engine's counters and latencies at one moment, as `stats()` returns them.

    Counts are in rows, over all clients, since the engine started. They leave out warm-up, the
    checks, and the filler rows that round a batch up to a compiled or graphed size. So
    `rows / batches` is the mean batch size, and `hits / requests` the cache's hit rate.
    """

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
    """By stage: "queue", "upload", "compute", "download" and "total". The first and the last
    include the wait for room under `max_pending`."""
    waiting: int = 0
    """Rows of the asking process that wait for room under `max_pending`."""
    running_for: float = 0.0
    """Seconds for which the oldest unfinished pass has run, or 0 if none is running."""
    failed_passes: int = 0
    """Passes in which the model raised. A failed batch is split and run again, and each part that
    fails counts too."""
    refused: int = 0
    """Rows of the calls that got `OverloadedError`. They count in `requests` too."""
