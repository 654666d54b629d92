"""The library's threads: how they start, are waited for, and end with the program."""

import _thread
import ctypes
import select
import sys
import threading
import time
import types
from _thread import get_ident, start_new_thread
from collections.abc import Callable
from typing import Any, TypeVar

from prefetch._system import process
from prefetch._system.signals import SIGNAL_DELAY, Bell, reraise_interruption

T = TypeVar("T")


class Thread(threading.Thread):
    """A daemon. Its `start` and `join` survive Ctrl-C and signal handlers, unlike its base's."""

    def __init__(
        self, name: str, target: Callable[[], object], inside: str | None = process.LIBRARY_THREAD
    ) -> None:
        """With `inside`, it may not block on an engine."""
        super().__init__(target=target, name=name, daemon=True)
        self._inside = inside

    def run(self) -> None:
        process.this_thread.inside = self._inside
        super().run()

    def start(self) -> None:
        off_main_thread(super().start)

    def start_soon(self) -> None:
        """In one step that waits for nothing, so a finalizer may call it. Raises `RuntimeError`."""
        start_new_thread(self._start_or_run, ())

    def _start_or_run(self) -> None:
        try:
            refuse_green_threads()
            super().start()
        except RuntimeError:
            self.run()

    def join(self, timeout: float | None = None) -> None:
        off_main_thread(super().join, timeout)

    def end_for_exit(self) -> None:
        """A daemon thread that is still inside torch when the interpreter ends would abort it."""
        if (ident := self.ident) is None or not self.is_alive():
            return
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(ident), ctypes.py_object(SystemExit)
        )
        # An operator runs to its end, and so does a wait for the device, which would wake inside
        # torch. A thread that sleeps or waits for anything else can be left behind.
        while self.is_alive() and (self._uses_the_cpu(ident) or _awaits_device(ident)):
            pass

    def _uses_the_cpu(self, ident: int) -> bool:
        """Watches the thread for a moment, or until it ends."""
        try:
            clock = time.pthread_getcpuclockid(ident)
            before = time.clock_gettime(clock)
            self.join(0.3)
            return time.clock_gettime(clock) - before > 0.01
        except (AttributeError, OSError):  # this platform has no such clock, or the thread is gone
            self.join(2)
            return False


def _awaits_device(ident: int) -> bool:
    frame = sys._current_frames().get(ident)
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.cuda")


def off_main_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call it off the main thread, so that no signal handler can come between its steps.

    Ctrl-C ends only the wait for it.
    """
    if get_ident() != process.main_thread or sys.is_finalizing():
        return function(*arguments)
    done, outcomes = Bell(), list[tuple[Any, BaseException | None]]()
    try:
        start_new_thread(_report, (done, outcomes, [function, *arguments]))
    except RuntimeError as refusal:  # the program is exiting, or may have no more threads
        reraise_interruption(refusal)
        return function(*arguments)
    while not done.wait(SIGNAL_DELAY):
        pass
    value, error = outcomes.pop()
    if error:
        raise error
    return value  # type: ignore[no-any-return]


def _report(done: Bell, outcomes: list[Any], call: list[Any]) -> None:
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = call[0](*call[1:]), None
    except BaseException as error:
        outcome = None, error
    call.clear()  # so that the caller's objects end when the caller lets go of them
    # Before 3.13, `current_thread()` here would list this thread for ever.
    threading._active.pop(get_ident(), None)  # type: ignore[attr-defined]
    outcomes.append(outcome)
    done.ring()


def refuse_green_threads(sockets: bool = False) -> None:
    """With `sockets`, for a channel whose threads share them."""
    needed = [_thread.get_ident, *([select.select] if sockets else [])]
    if not all(isinstance(function, types.BuiltinFunctionType) for function in needed):
        raise RuntimeError(
            "prefetch needs real threads and sockets, but gevent or eventlet has patched them. Run "
            "gunicorn with --worker-class gthread. Or, for an in-process engine, patch with "
            "gevent.monkey.patch_all(thread=False, queue=False)"
        )


def let_a_waiting_thread_run() -> None:
    """Gives up the GIL for a moment. The system adds enough to it for a thread to wake up.

    Otherwise a thread that this one has just woken would wait for a whole switch interval.
    """
    if process.HAS_GIL:
        time.sleep(10e-6)
