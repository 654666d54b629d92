"""The replicas' replies to a control operation, as one engine's."""

import json
from pathlib import Path
from typing import Any

import msgspec

from prefetch._data.messages import GetStats, Operation, StopProfile, Warmup
from prefetch._data.stats import STAGES, Latency, Stats


def merge(op: Operation, replies: Any) -> Any:
    match op:
        case GetStats():
            return _sum(replies)
        case Warmup():
            return list({warning for warnings in replies for warning in warnings or ()})
        case StopProfile(path):
            if traces := [json.loads(trace) for trace in replies if trace]:
                events = [event for trace in traces for event in trace["traceEvents"]]
                Path(path).write_text(json.dumps(traces[0] | {"traceEvents": events}))
            return None
    return replies


def _sum(replicas: list[Stats]) -> Stats:
    """Counters add up. Percentiles don't, so each is the slowest replica's."""
    counters = set(Stats.__struct_fields__) - {"version", "latency", "running_for"}
    totals: dict[str, Any] = {name: sum(getattr(s, name) for s in replicas) for name in counters}
    latency = {}
    for stage in STAGES:
        rows = [msgspec.structs.astuple(stats.latency[stage]) for stats in replicas]
        latency[stage] = Latency(*map(max, zip(*rows, strict=True)))
    totals["running_for"] = max(stats.running_for for stats in replicas)
    return Stats(**totals, version=min(stats.version for stats in replicas), latency=latency)
