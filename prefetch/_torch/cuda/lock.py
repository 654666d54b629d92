"""The lock by which this process's engines share a device."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

_SHORT_PASS = 1.0  # seconds for which all engines are held up for the sake of a slow one
_LONGEST_PASS = 300.0  # seconds; a compilation counts as a pass


class DeviceLock:
    """Keeps this process's engines off a device while one of them captures graphs on it.

    Beside a capture, another thread's random numbers raise, and its synchronisation spoils the
    capture. This is a readers-writer lock: `with lock:` shares the device, and does not nest. Only
    inference threads use it. `_changed` guards every field.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._one_at_a_time = threading.Lock()
        self._working: set[int] = set()
        self._is_barred: Callable[[int], bool] | None = None

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._is_barred and self._is_barred(thread):
                self._changed.wait()
            self._working.add(thread)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._working.discard(threading.get_ident())
            if self._is_barred:
                self._changed.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """No other thread works meanwhile. Raises `TimeoutError` if one seems to hang."""
        with self._one_at_a_time:
            try:
                with self._changed:
                    self._wait_for_the_others()
                yield
            finally:
                with self._changed:
                    self._bar(None)

    def _wait_for_the_others(self) -> None:
        """Bars all other threads, and waits for their passes to end.

        If some pass is slow, only its thread stays barred while it ends, so that the other engines
        go on.
        """
        slow: frozenset[int] = frozenset()  # it only grows, or two could take turns for ever
        while True:
            self._bar(threading.get_ident().__ne__)
            if self._changed.wait_for(lambda: not self._working, _SHORT_PASS):
                return
            slow |= self._working
            if not self._wait_for_the_slow(slow):
                raise TimeoutError(f"another engine's pass has run for {_LONGEST_PASS:.0f} s")

    def _wait_for_the_slow(self, slow: frozenset[int]) -> bool:
        self._bar(slow.__contains__)
        return self._changed.wait_for(lambda: slow.isdisjoint(self._working), _LONGEST_PASS)

    def _bar(self, is_barred: Callable[[int], bool] | None) -> None:
        self._is_barred = is_barred
        self._changed.notify_all()


_by_device: dict[torch.device, DeviceLock] = {}


def lock_of(device: torch.device) -> DeviceLock:
    return _by_device.setdefault(device, DeviceLock())
