"""What the whole process shares: which threads must not block, and what fork and exit do."""

import atexit
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class _Thread(threading.local):
    inside: str | None = None  # "the model" or "a future's callback"


this_thread = _Thread()
main_thread = threading.main_thread().ident  # the only one that runs signal handlers

# Python does not notice a signal that lands just as a wait begins. So the main thread waits in
# slices, of this many seconds.
SIGNAL_DELAY = 0.1


def refuse_to_block() -> None:
    if this_thread.inside:
        raise RuntimeError(
            f"a blocking engine call from inside {this_thread.inside} could wait for itself; "
            "use submit() and don't wait for the future there"
        )


def keep_forever(value: object) -> None:
    """Not even the interpreter's exit will destroy it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """In the child, where only the forking thread lives and any lock may be held for good."""


class ExitAware(Protocol):
    def at_exit(self) -> None: ...


fork_aware: weakref.WeakSet[ForkAware] = weakref.WeakSet()
exit_aware: weakref.WeakSet[ExitAware] = weakref.WeakSet()


def after_fork(function: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _after_fork() -> None:
    global main_thread
    main_thread = threading.get_ident()
    inherited = list(fork_aware)
    fork_aware.clear()
    exit_aware.clear()
    for member in inherited:
        member._after_fork()


@atexit.register
def _at_exit() -> None:
    while exit_aware:
        exit_aware.pop().at_exit()


after_fork(_after_fork)
