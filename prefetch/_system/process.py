"""What the whole process shares: which threads must not block, and what fork and exit do."""

import abc
import ctypes
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

T = TypeVar("T")
HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()


class _Thread(threading.local):
    inside: str | None = None  # "the model", "a future's callback" or `LIBRARY_THREAD`


# What error messages call such a thread: by the only code of a user's that can run on it.
LIBRARY_THREAD = "a finalizer or a log handler on a thread of the library's"
this_thread = _Thread()
main_thread = threading.main_thread().ident  # the only one that runs signal handlers


def refuse_to_block() -> None:
    """Raises `RuntimeError` on a thread that the engine may need in order to answer."""
    if this_thread.inside:
        raise RuntimeError(
            f"a blocking engine call from inside {this_thread.inside} could wait for itself; "
            "use submit() and don't wait for the future there"
        )


def may_wait_for_threads() -> bool:
    """Not where they may need this one, nor once the interpreter has frozen them."""
    return this_thread.inside != LIBRARY_THREAD and not sys.is_finalizing()


def keep_forever(value: object) -> None:
    """Not even the interpreter's exit will destroy it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """In the child, where only the forking thread lives and any lock may be held for good."""


class ClosedByWith(abc.ABC):
    """Makes a context manager of whatever has a `close`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Closable(Protocol):
    def close(self) -> None: ...


class ExitAware(Protocol):
    def at_exit(self) -> None: ...


class WeakGroup(Generic[T]):
    """Not a `WeakSet`, whose callback is Python code: that swallows a Ctrl-C that lands in it."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def members(self) -> list[T]:
        return [member for each in self._references.copy() if (member := each()) is not None]

    def take_all(self) -> list[T]:
        members, self._references = self.members(), set()
        return members


fork_aware: WeakGroup[ForkAware] = WeakGroup()
exit_aware: WeakGroup[ExitAware] = WeakGroup()
# Sockets and the like. A child that kept one open would keep the peer from seeing its parent die.
closed_by_fork: WeakGroup[Closable] = WeakGroup()


def after_fork(function: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


# It is held from the making of a socket until a fork would close that, and never for a wait.
no_fork = threading.RLock()


def _after_fork() -> None:
    global main_thread
    main_thread = threading.get_ident()
    exit_aware.take_all()
    for each in closed_by_fork.take_all():
        each.close()
    for member in fork_aware.take_all():
        member._after_fork()


def close_everything() -> None:
    """The service calls this as the program exits, before it ends its own threads."""
    while members := exit_aware.take_all():
        for member in members:
            member.at_exit()


after_fork(_after_fork)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire,
        after_in_parent=no_fork.release,
        after_in_child=no_fork._at_fork_reinit,  # type: ignore[attr-defined]
    )


def has_unix_sockets() -> bool:
    """Isolation, clients and servers need them, and Python has none on Windows."""
    return hasattr(socket, "AF_UNIX")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
