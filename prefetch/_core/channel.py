"""The channel to an engine in this process."""

import functools
from typing import Any

from prefetch._calls.channel import Channel, Receiver
from prefetch._core.core import Core
from prefetch._data.errors import Fault, warn_from_thread
from prefetch._data.messages import ToEngine
from prefetch._data.stats import Stats
from prefetch._system.pool import Pool
from prefetch._system.process import HAS_GIL
from prefetch._torch.model.update import snapshot


class LocalChannel(Channel):
    pool: Pool
    shares_the_gil = HAS_GIL

    def __init__(self, core: Core) -> None:
        self.info = core.info
        self.pool = Pool(shared=True)  # only shared blocks can be lent to the model uncopied
        self.version_cell = core.version_cell
        self.launches = core.launches if HAS_GIL else None
        self._core = core

    def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        # Straight to the core, which spares each request a Python call.
        vars(self).update(
            post=functools.partial(self._core.post, receiver), recall=self._core.recall
        )
        self._core.listen(self)

    def post(self, message: ToEngine, urgent: bool = False) -> None:
        self._core.post(self._receiver, message)

    def snapshot(self, weights: dict[str, Any]) -> dict[str, Any]:
        return snapshot(weights, self.pool)

    def last_stats(self) -> Stats | None:
        return self._core.last_stats

    def stop(self) -> None:
        self._core.stop()

    def close(self, timeout: float | None = None) -> None:
        self._core.close(timeout)

    def updated(self) -> None:
        self._receiver.updated()

    def warned(self, message: str) -> None:
        warn_from_thread(message)

    def ended(self, fault: Fault) -> None:
        self._receiver.ended(fault)
        self.pool.close()
