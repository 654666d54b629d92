"""How one thread wakes another that may also stop waiting after a time.

`SimpleQueue.get` can't serve for that. Before Python 3.13, if its thread is held up past the
deadline, by the system or by a signal handler, it takes the negative time left as "for ever".
"""

from _thread import allocate_lock

from prefetch._system.signals import reraise_interruption


class Bell:
    """Any thread may ring it at any point, even from a finalizer. A `wait` uses up all rings."""

    def __init__(self) -> None:
        self._silent = allocate_lock()
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            try:
                self._silent.release()
            except RuntimeError as error:  # another thread has just rung it
                reraise_interruption(error)

    def has_rung(self) -> bool:
        return not self._silent.locked()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it was rung in time."""
        return self._silent.acquire(True, -1 if timeout is None else max(0, timeout))
