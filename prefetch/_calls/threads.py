"""Long-lived threads for the work that neither callers nor the engine may do.

Handing them work takes no lock, so it is safe on any thread, and after a Ctrl-C at any point.
"""

import contextlib
import logging
import threading
import time
from _queue import SimpleQueue
from _thread import allocate_lock
from collections.abc import Callable, Iterable, Iterator

from prefetch._system.bell import Bell
from prefetch._system.process import LIBRARY_THREAD
from prefetch._system.signals import reraise_interruption
from prefetch._system.threads import Thread

_MOST_PARKED = 32
_log = logging.getLogger("prefetch")

Task = Callable[[], object]


class ThreadPool:
    """Each task has a thread to itself. One that finishes its task parks, and takes the next."""

    def __init__(self, name: str) -> None:
        self.threads: set[Thread] = set()
        self._name = name
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._parked: set[object] = set()

    def run(self, task: Task) -> None:
        self._tasks.put(task)
        if not self._parked:
            Thread(self._name, self._live, inside=None).start_soon()

    def release(self) -> None:
        """Let the parked threads end, and the busy ones when they are done."""
        self._tasks.put(None)

    def _live(self) -> None:
        with _listed(self.threads):
            token = object()
            while True:
                self._parked.add(token)
                task = self._tasks.get()
                self._parked.discard(token)
                if task is None:
                    return self.release()
                if not (self._parked or self._tasks.empty()):  # its `run` counted on this thread
                    with contextlib.suppress(RuntimeError):
                        Thread(self._name, self._live, inside=None).start_soon()
                task()
                del task
                if len(self._parked) >= _MOST_PARKED and self._tasks.empty():
                    return None


class SerialThread:
    """Runs tasks one after another, in order. It starts on first need."""

    def __init__(self, name: str, inside: str = LIBRARY_THREAD) -> None:
        self.threads: set[Thread] = set()
        self._name, self._inside = name, inside
        self._tasks: dict[Task, None] = {}
        self._timers: dict[Task, float] = {}
        self._bell = Bell()
        self._running = allocate_lock()  # held by the thread, and never waited for
        # Each new thread changes `_turn`. So the two are the same while one has yet to begin.
        self._turn, self._started_in = object(), object()
        self._released = False

    def call(self, task: Task) -> None:
        """A task that is waiting already keeps its place, and runs once."""
        self._tasks[task] = None
        self._wake()

    def call_later(self, seconds: float, task: Task) -> None:
        self._timers[task] = time.monotonic() + seconds
        self._wake()

    def release(self) -> None:
        """From now on the thread ends whenever it has no task, and timers are dropped."""
        self._released = True
        self._bell.ring()

    def _wake(self) -> None:
        self._bell.ring()
        if not self._running.locked() and (turn := self._turn) is not self._started_in:
            try:
                Thread(self._name, self._live, self._inside).start_soon()
                self._started_in = turn
            except RuntimeError as error:  # no new threads: the interpreter is exiting
                reraise_interruption(error)
                self._run_tasks()

    def _live(self) -> None:
        self._turn = object()
        with _listed(self.threads):
            while (self._tasks or not self._released) and self._running.acquire(blocking=False):
                while self._tasks or not self._released:
                    self._run_tasks()
                    self._sleep()
                self._timers.clear()
                self._running.release()

    def _sleep(self) -> None:
        if self._released:
            return
        due = min(self._timers.copy().values(), default=None)
        self._bell.wait(due and due - time.monotonic())
        for task, due in self._timers.copy().items():
            if due <= time.monotonic():
                del self._timers[task]
                self._tasks[task] = None

    def _run_tasks(self) -> None:
        for task in self._tasks.copy():
            try:
                if self._tasks.pop(task, False) is None:
                    task()
            except BaseException:
                _log.exception("%s raised", self._inside)


@contextlib.contextmanager
def _listed(threads: set[Thread]) -> Iterator[None]:
    thread = threading.current_thread()
    if isinstance(thread, Thread):
        threads.add(thread)
    try:
        yield
    finally:
        threads.discard(thread)


def join(owners: Iterable[ThreadPool | SerialThread], patience: float) -> None:
    """Waits only briefly: a source or a callback may block for ever."""
    deadline = time.monotonic() + patience
    for owner in owners:
        for thread in owner.threads.copy() - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))
