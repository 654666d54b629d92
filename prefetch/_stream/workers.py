"""Threads that prepare a stream's elements side by side, and add them to its buffer in order."""

import threading
from _queue import SimpleQueue
from collections.abc import Callable
from typing import Any

from prefetch._stream.batcher import Batcher, Outcome
from prefetch._stream.buffer import Buffer


class Workers:
    """Only the feeder puts elements. Whoever ends the oldest job adds all that are ready."""

    def __init__(self, buffer: Buffer, batcher: Batcher, make: Callable[[Any], Outcome]) -> None:
        self._buffer, self._batcher, self._make = buffer, batcher, make
        self._jobs: SimpleQueue[tuple[int, Any] | None] = SimpleQueue()
        self._adding = threading.Lock()  # guards the rest; no reader takes it
        self._prepared: dict[int, tuple[Any, Outcome]] = {}
        self._put = self._added = 0
        self._then: Callable[[], object] | None = None
        buffer.channel.watch(self)

    def start(self, count: int) -> None:
        for _ in range(count):
            self._buffer.channel.service.run_in_pool(self._work)

    def put(self, element: Any) -> None:
        self._then, number = None, self._put
        self._put += 1
        self._jobs.put((number, element))

    def when_done(self, then: Callable[[], object]) -> None:
        """Once all elements so far are in the buffer, unless more are put by then."""
        with self._adding:
            self._then = then
            self._follow_up()

    def stop(self) -> None:
        """Takes no lock, so that a finalizer may call it."""
        self._jobs.put(None)

    def updated(self) -> None:
        pass

    def ended(self) -> None:
        self.stop()

    def _work(self) -> None:
        try:
            while self._do(self._jobs.get()):
                pass
        except Exception as error:
            self._buffer.fail(error)
        self.stop()  # for the next worker

    def _do(self, job: tuple[int, Any] | None) -> bool:
        if job is None or self._buffer.stopped:
            return False
        outcome = self._make(job[1])
        with self._adding:
            self._prepared[job[0]] = job[1], outcome
            while ready := self._prepared.pop(self._added, None):
                self._batcher.add(*ready)
                self._added += 1
            self._follow_up()
        return True

    def _follow_up(self) -> None:
        if self._added == self._put and (then := self._then):
            self._then = None
            then()
