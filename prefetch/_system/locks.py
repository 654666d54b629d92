"""Locks for code that may run on the main thread, where Ctrl-C can arrive at any moment."""

import _thread
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any


class _Guarded(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 can raise between a builtin `__enter__` and its block, which leaks the lock.

    It does not look for signals as a Python function returns.
    """

    def __enter__(self: Any) -> None:  # type: ignore[override]
        depth = self._recursion_count()
        try:
            self.acquire()
        except BaseException:
            if self._recursion_count() > depth:
                self.release()
            raise


Factory = Callable[[], AbstractContextManager[Any, None]]
_LEAKS = sys.version_info >= (3, 14)

new_lock: Factory = _Guarded if _LEAKS else threading.Lock
new_reentrant_lock: Factory = _Guarded if _LEAKS else threading.RLock


class Condition(threading.Condition):
    """`with` goes straight to the lock: Ctrl-C in a Python `__exit__` would leave it held."""

    def __init__(self) -> None:
        super().__init__(new_reentrant_lock())  # type: ignore[arg-type]

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))
