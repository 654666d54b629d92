"""What code needs in order to survive a signal handler, such as the one that raises Ctrl-C.

Handlers run on the main thread, after any call and at any loop's turn, and they may raise. So on
that thread, a change that must be whole is a single call of a builtin, or a run of statements with
no call in it. Whatever needs more than that is left to another thread.
"""

import _thread
import atexit
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import starmap
from operator import attrgetter, call
from typing import Any

import msgspec

# Python does not notice a signal that lands just as a wait begins. So the main thread waits in
# slices, of this many seconds.
SIGNAL_DELAY = 0.1


def is_interruption(error: BaseException) -> bool:
    """Whether it is Ctrl-C or the like, or came from a signal handler.

    A handler is known by its argument, which is the frame that it interrupted.
    """
    if not isinstance(error, Exception):
        return True
    outer = error.__traceback__
    while outer and (inner := outer.tb_next):
        for value in inner.tb_frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is outer.tb_frame for argument in arguments):
                return True
        outer = inner
    return False


def reraise_interruption(error: BaseException) -> None:
    """For an `except` clause that could catch a signal handler's `TimeoutError` or the like."""
    if is_interruption(error):
        raise error


# ---- Waking a thread

# Returns a lock that is already held. It runs no Python code, since every call makes a bell.
_new_held_lock = filter(_thread.LockType.acquire, iter(_thread.allocate_lock, None)).__next__


class Bell(msgspec.Struct, eq=False):
    """Wakes one thread. Any thread may ring it at any point, and a `wait` uses up all rings.

    A `SimpleQueue` can't serve for that. Before Python 3.13, if its thread is held up past the
    deadline, by the system or by a signal handler, it takes the negative time left as "for ever".
    """

    lock: _thread.LockType = msgspec.field(default_factory=_new_held_lock)  # free once it has rung

    def ring(self) -> None:
        if self.lock.locked():
            try:
                self.lock.release()
            except RuntimeError as error:  # Another thread has just rung it.
                reraise_interruption(error)

    def ring_as_a_builtin(self) -> Callable[[], object]:
        """Returns `ring` for `when_collected`: it releases the lock if that is held."""
        choose: Any = {True: self.lock.release, False: bool}.__getitem__
        return map(call, map(choose, iter(self.lock.locked, None))).__next__

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it was rung in time."""
        return self.lock.acquire(True, -1 if timeout is None else max(0, timeout))


# ---- Finalizers

# The weak references are kept here, since one that is itself collected never runs its callback.
_finalizers: dict[object, object] = {}
atexit.register(_finalizers.clear)


def when_collected(
    value: object, *builtins: Callable[[], object], registry: dict[object, object] = _finalizers
) -> Callable[[], object]:
    """Calls the builtins in turn once the value is gone. Returns a function that calls that off.

    `weakref.finalize` won't do. It runs Python code, and a Ctrl-C that lands there is lost.
    Clearing a `registry` calls off all that was entered in it.
    """
    forget = partial(registry.pop, key := object(), None)
    # One `next` of this makes all the calls from C, with no Python frame for a signal to land in.
    steps = zip(*[starmap(call, [(step,)]) for step in (*builtins, forget)], strict=True)
    registry[key] = weakref.ref(value, partial(next, steps))
    return forget


# ---- Locks that a user's thread may take


class _GuardedLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 can raise between a builtin `__enter__` and its block, which leaks the lock.

    It does not look for signals as a Python function returns, so this `__enter__` is safe.
    """

    def __enter__(self: Any) -> None:  # type: ignore[override]
        depth = self._recursion_count()
        try:
            self.acquire()
        except BaseException:
            if self._recursion_count() > depth:
                self.release()
            raise


new_reentrant_lock: Callable[[], AbstractContextManager[Any, None]] = (
    _GuardedLock if sys.version_info >= (3, 14) else threading.RLock
)


class Condition(threading.Condition):
    """`with` goes straight to the lock, since Ctrl-C in a Python `__exit__` would leave it held."""

    def __init__(self) -> None:
        super().__init__(new_reentrant_lock())  # type: ignore[arg-type]

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))
