"""Stage latencies in bounded memory."""

from collections.abc import Sequence

import numpy as np

from prefetch._data.stats import STAGES, Latency

WINDOW = 2048  # batches

# For one batch: its number of calls, then the seconds that one of them spent in each stage.
Sample = tuple[int, float, float, float, float, float]


def percentiles(samples: Sequence[Sample]) -> dict[str, Latency]:
    if not samples:
        return dict.fromkeys(STAGES, Latency())
    calls, *columns = np.array(samples).T
    latency = {}
    for stage, seconds in zip(STAGES, columns, strict=True):
        order = seconds.argsort()
        places = calls[order].cumsum().searchsorted(np.array([0.5, 0.9, 0.99]) * calls.sum())
        latency[stage] = Latency(*seconds[order][places].tolist())
    return latency
