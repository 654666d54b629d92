"""Long-lived threads for the user's own code: stream sources and futures' callbacks."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

from prefetch._values.locks import new_lock
from prefetch._values.process import this_thread

_MOST_PARKED = 32
_log = logging.getLogger("prefetch")

Task = Callable[[], object]


class Helpers:
    """A thread that finishes a task parks, and takes the next. `_lock` guards every field."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._threads: set[threading.Thread] = set()
        self._parked: list[queue.SimpleQueue[Task | None]] = []
        self._closed = False
        self._callbacks: deque[Task] = deque()
        self._calling_back = False

    def run(self, task: Task) -> None:
        with self._lock:
            mailbox = self._parked.pop() if self._parked else None
        if mailbox is None:
            mailbox = queue.SimpleQueue()
            thread = threading.Thread(
                target=self._live, args=(mailbox,), name="prefetch-helper", daemon=True
            )
            thread.start()
            with self._lock:
                self._threads = {other for other in self._threads if other.is_alive()} | {thread}
        mailbox.put(task)

    def call_back(self, callback: Task) -> None:
        """Callbacks run one after another, in order, and hold up nothing but each other."""
        with self._lock:
            self._callbacks.append(callback)
            idle, self._calling_back = not self._calling_back, True
        if idle:
            try:
                self.run(self._run_callbacks)
            except RuntimeError:  # no new threads: the interpreter is exiting
                self._run_callbacks()

    def release(self) -> None:
        """Let the parked threads end, and the busy ones when they are done."""
        with self._lock:
            self._closed = True
            parked, self._parked = self._parked, []
        for mailbox in parked:
            mailbox.put(None)

    def join(self, patience: float = 0.3) -> None:
        """Waits only briefly: a source may block for ever."""
        deadline = time.monotonic() + patience
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _live(self, mailbox: queue.SimpleQueue[Task | None]) -> None:
        while task := mailbox.get():
            task()
            del task
            with self._lock:
                if self._closed or len(self._parked) >= _MOST_PARKED:
                    return
                self._parked.append(mailbox)

    def _run_callbacks(self) -> None:
        outer, this_thread.inside = this_thread.inside, "a future's callback"
        while True:
            with self._lock:
                self._calling_back = bool(self._callbacks)
                if not self._calling_back:
                    break
                callback = self._callbacks.popleft()
            try:
                callback()
            except BaseException:
                _log.exception("a future's callback raised")
        this_thread.inside = outer
