"""How long calls have spent in each stage, for `stats()`. Plain state under the core's lock."""

from collections import deque
from operator import attrgetter
from typing import Self

import numpy as np

from prefetch._core.items import BatchItem
from prefetch._data.flight import Output
from prefetch._data.stats import STAGES, Latency

_WINDOW = 2048  # the number of recent batches that the percentiles cover
_SENT = attrgetter("sent")

# A number of calls, and then seconds for each stage.
_Times = tuple[int, float, float, float, float, float]


class Latencies:
    def __init__(self) -> None:
        self._samples: deque[_Times] = deque(maxlen=_WINDOW)  # one call's times for each batch
        self._totals: _Times = 0, 0.0, 0.0, 0.0, 0.0, 0.0

    def add(self, batch: list[BatchItem], output: Output, started: float, now: float) -> None:
        calls, all_sent = len(batch), sum(map(_SENT, batch))
        # One call, picked by the clock as if at random, stands for the batch in the percentiles.
        sent = batch[int(now * 1e6) % calls].sent
        upload, compute, download = output.upload, output.compute, output.download
        self._samples.append((calls, started - sent, upload, compute, download, now - sent))
        count, all_queue, all_upload, all_compute, all_download, all_total = self._totals
        self._totals = (
            count + calls,
            all_queue + (calls * started - all_sent),
            all_upload + calls * upload,
            all_compute + calls * compute,
            all_download + calls * download,
            all_total + (calls * now - all_sent),
        )

    def copy(self) -> Self:
        """Lets the slow `by_stage` run outside the lock."""
        copy = type(self)()
        copy._samples, copy._totals = self._samples.copy(), self._totals
        return copy

    def by_stage(self) -> dict[str, Latency]:
        """Returns each stage's totals and percentiles, which weight batches by their calls."""
        if not self._samples:
            return dict.fromkeys(STAGES, Latency())
        calls, *columns = np.array(self._samples).T
        latency, (count, *totals) = {}, self._totals
        for stage, seconds, total in zip(STAGES, columns, totals, strict=True):
            order = seconds.argsort()
            places = calls[order].cumsum().searchsorted(np.array([0.5, 0.9, 0.99]) * calls.sum())
            p50, p90, p99 = seconds[order][places].tolist()
            latency[stage] = Latency(p50, p90, p99, total, count)
        return latency
