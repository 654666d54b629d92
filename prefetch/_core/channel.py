"""The channel to an engine in this process.

It needs no thread to carry messages, since the engine's own threads empty the callers' inbox.
"""

from collections.abc import Callable
from typing import Any

from prefetch._calls.channel import Channel
from prefetch._calls.waiters import Waiter
from prefetch._calls.waiting_room import RoomQuery
from prefetch._core.core import Core
from prefetch._data.errors import Fault, warn_from_thread
from prefetch._data.messages import Command, Reply, Request, ToEngine
from prefetch._system.pool import Pool
from prefetch._system.process import HAS_GIL, this_thread

Snapshot = Callable[[dict[str, Any], Pool], dict[str, Any]]


class LocalChannel(Channel):
    pool: Pool
    shares_the_gil = HAS_GIL

    def __init__(self, core: Core, snapshot: Snapshot) -> None:
        """`snapshot` copies weights on their own device. It is passed in because it needs torch."""
        # The pool is shared because only its shared blocks can be lent to the model without a copy.
        super().__init__(core.info, Pool(shared=True), core.calls)
        self.version_cell = core.version_cell
        self.launches = core.launches if HAS_GIL else None
        self._core, self._snapshot = core, snapshot

    def _start(self) -> None:
        self._core.listen(self)

    def _wake(self) -> None:
        self._core.wake_workers()

    def _wake_at_once(self) -> None:
        self._core.call_control()

    def hurry(self, timeout: float) -> None:
        if self._core.must_hurry(timeout):
            self._core.call_control()

    def stop(self) -> None:
        self._core.stop()

    def _join(self, timeout: float | None) -> None:
        self._core.close(timeout)

    def recall(self, keys: list[bytes]) -> Reply | None:
        return self._core.recall(keys)

    def snapshot(self, weights: dict[str, Any]) -> dict[str, Any]:
        return self._snapshot(weights, self.pool)

    def warned(self, message: str) -> None:
        warn_from_thread(message)

    def ended(self, fault: Fault) -> None:
        self.last_stats = self._core.last_stats
        super().ended(fault)
        self.pool.close()


class DeviceChannel(LocalChannel):
    """For a model on a GPU, where a call must come after the work that its caller has queued."""

    def __init__(self, core: Core, snapshot: Snapshot, follow: Callable[[], None]) -> None:
        """`follow` has the device's later passes wait for the calling thread's work."""
        super().__init__(core, snapshot)
        self._follow = follow

    def post(self, message: ToEngine | RoomQuery, waiter: Waiter | None = None) -> None:
        # Finalizers post the other messages from anywhere, even from the middle of a capture.
        if type(message) in (Request, Command) and not (self.fault or this_thread.inside):
            self._follow()
        super().post(message, waiter)
