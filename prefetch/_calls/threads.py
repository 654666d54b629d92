"""Long-lived threads for the work that neither callers nor the engine may do.

Handing them work takes no lock, so it is safe on any thread, and after a Ctrl-C at any point.
"""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from prefetch._system.process import this_thread

_MOST_PARKED = 32
_log = logging.getLogger("prefetch")

Task = Callable[[], object]


class ThreadPool:
    """Each task has a thread to itself. One that finishes its task parks, and takes the next."""

    def __init__(self, name: str) -> None:
        self.threads: set[threading.Thread] = set()
        self._name = name
        self._parked: deque[queue.SimpleQueue[Task | None]] = deque()
        self._released = False

    def run(self, task: Task) -> None:
        try:
            mailbox = self._parked.pop()
        except IndexError:
            mailbox = queue.SimpleQueue()
            thread = threading.Thread(
                target=self._live, args=(mailbox,), name=self._name, daemon=True
            )
            thread.start()
            self.threads.add(thread)
        mailbox.put(task)

    def release(self) -> None:
        """Let the parked threads end, and the busy ones when they are done."""
        self._released = True
        with contextlib.suppress(IndexError):
            while True:
                self._parked.pop().put(None)

    def _live(self, mailbox: queue.SimpleQueue[Task | None]) -> None:
        while task := mailbox.get():
            task()
            del task
            if len(self._parked) >= _MOST_PARKED:
                break
            self._parked.append(mailbox)
            if self._released:
                self.release()
        self.threads.discard(threading.current_thread())


class SerialThread:
    """Runs tasks one after another, in order. It starts on first need."""

    def __init__(self, name: str, inside: str | None = None) -> None:
        """With `inside`, tasks may not block on an engine."""
        self.threads: set[threading.Thread] = set()
        self._name, self._inside = name, inside
        self._tasks: dict[Task, None] = {}
        self._timers: dict[Task, float] = {}
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running = threading.Lock()  # held by the thread, and never waited for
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
        self._wakes.put(None)

    def _wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)
        if not self._running.locked():
            thread = threading.Thread(target=self._live, name=self._name, daemon=True)
            try:
                thread.start()
                self.threads = {other for other in self.threads if other.is_alive()} | {thread}
            except RuntimeError:  # no new threads: the interpreter is exiting
                self._run_tasks()

    def _live(self) -> None:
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
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=due and max(0, due - time.monotonic()))
        for task, due in self._timers.copy().items():
            if due <= time.monotonic():
                del self._timers[task]
                self._tasks[task] = None

    def _run_tasks(self) -> None:
        outer, this_thread.inside = this_thread.inside, self._inside
        for task in self._tasks.copy():
            try:
                if self._tasks.pop(task, False) is None:
                    task()
            except BaseException:
                _log.exception("%s raised", self._inside or f"a task of {self._name}")
        this_thread.inside = outer


def join(owners: Iterable[ThreadPool | SerialThread], patience: float) -> None:
    """Waits only briefly: a source or a callback may block for ever."""
    deadline = time.monotonic() + patience
    for owner in owners:
        for thread in owner.threads.copy() - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))
