"""The threads that a process's engines and clients share.

The **service thread** runs short tasks that never block: timers, finalizers, and keeping streams
topped up. **Pool threads** run whatever may block or is the user's code: a stream's source and
`prepare`, settling futures, and their callbacks.

Handing them work takes no lock, so it is safe on any thread, and after a Ctrl-C at any point. They
start on first need, and end once no engine or client is left.
"""

import atexit
import contextlib
import logging
import threading
import time
from _queue import SimpleQueue
from _thread import allocate_lock, get_ident
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import call

from prefetch._system import process
from prefetch._system.signals import Bell, reraise_interruption, when_collected
from prefetch._system.threads import Thread

Task = Callable[[], object]

_MOST_PARKED = 32  # pool threads that wait for a next task
_log = logging.getLogger("prefetch")


class Service:
    """There is one for the process. Use `service`, below."""

    def __init__(self) -> None:
        self._reset()
        process.after_fork(self._reset)
        atexit.register(self._at_exit)

    def _reset(self) -> None:
        self.threads: set[Thread] = set()  # of both kinds
        self._stuck: set[Thread] = set()  # those that have been waited for in vain
        self._users: set[object] = set()
        self._tasks: dict[Task, None] = {}
        self._timers: dict[Task, float] = {}
        self._bell = Bell()
        self._running = allocate_lock()  # The service thread holds it, and nobody waits for it.
        # Each new service thread changes `_turn`, so these are the same while one has yet to begin.
        self._turn, self._started_in = object(), object()
        self._pool_tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._parked: set[object] = set()

    def retain(self, user: object) -> None:
        """Keeps the threads alive, and so the finalizers working, until `release`."""
        self._users.add(user)
        self._wake()

    def release(self, user: object) -> None:
        was_a_user = user in self._users
        self._users.discard(user)
        if was_a_user and not self._users:
            self._bell.ring()
            self._pool_tasks.put(None)

    def catch_up(self, patience: float) -> None:
        """Waits for the tasks so far; and after the last `release`, for the threads to end.

        It waits only briefly, since a stream's source or a callback may block for ever.
        """
        deadline, done = time.monotonic() + patience, Bell()
        if self._users or self._running.locked() or self._tasks:
            self.call(done.ring)
            done.wait(patience)
        if not self._users:
            for thread in self.threads.copy() - self._stuck - {threading.current_thread()}:
                thread.join(max(0, deadline - time.monotonic()))
            self._stuck = self.threads.copy()

    def _at_exit(self) -> None:
        """A thread that is still inside torch when the interpreter ends would abort the process."""
        process.close_everything()
        for user in self._users.copy():
            self.release(user)
        self.catch_up(0.3)
        for thread in self.threads.copy():
            thread.end_for_exit()

    @contextlib.contextmanager
    def _listed(self) -> Iterator[None]:
        thread, threads = threading.current_thread(), self.threads
        if isinstance(thread, Thread):
            threads.add(thread)
        try:
            yield
        finally:
            threads.discard(thread)

    # ---- The service thread

    def call(self, task: Task) -> None:
        """Runs tasks in order. One that is waiting already keeps its place, and runs once."""
        self._tasks[task] = None
        self._wake()

    def call_later(self, seconds: float, task: Task) -> None:
        """Replaces the task's earlier timer, if it has one."""
        self._timers[task] = time.monotonic() + seconds
        self._wake()

    def cancel_timer(self, task: Task) -> None:
        self._timers.pop(task, None)

    def when_collected(self, value: object, task: Task, registry: dict[object, object]) -> Task:
        """Runs the task once the value is gone. Returns a function that calls that off.

        The registry's owner must retain the service, and clear the registry when it releases it.
        """
        enqueue = partial(self._tasks.__setitem__, task, None)
        return when_collected(value, enqueue, self._bell.ring_as_a_builtin(), registry=registry)

    def _wake(self) -> None:
        self._bell.ring()
        if not self._running.locked() and (turn := self._turn) is not self._started_in:
            try:
                Thread("prefetch-service", self._serve).start_soon()
                self._started_in = turn
            except RuntimeError as error:  # No thread can start, as when the program exits.
                reraise_interruption(error)
                self._run_tasks()

    def _serve(self) -> None:
        self._turn = object()
        with self._listed():
            # Work that comes just as this lets go of the lock starts no thread, so it looks again.
            while (self._tasks or self._users) and self._running.acquire(blocking=False):
                while self._tasks or self._users:
                    self._run_tasks()
                    if self._users:
                        self._sleep()
                self._running.release()
            for task in self._timers.copy():  # They would keep closed streams alive.
                if not self._users:
                    self.cancel_timer(task)

    def _sleep(self) -> None:
        first = min(self._timers.copy().values(), default=None)
        self._bell.wait(first and first - time.monotonic())
        now = time.monotonic()
        for task, due in self._timers.copy().items():
            if due <= now:
                self._timers.pop(task, None)
                self._tasks[task] = None

    def _run_tasks(self) -> None:
        for task in self._tasks.copy():
            try:
                if self._tasks.pop(task, False) is None:
                    task()
            except BaseException:
                _log.exception("a task on the service thread raised")

    # ---- The pool

    def run_in_pool(self, task: Task) -> None:
        """Gives the task a thread to itself. Raises `RuntimeError` if none can be started."""
        self._pool_tasks.put(task)
        if not self._parked:
            self._add_pool_thread()

    def _add_pool_thread(self) -> None:
        Thread("prefetch-pool", self._work, inside=None).start_soon()

    def _work(self) -> None:
        tasks, parked, token = self._pool_tasks, self._parked, object()
        with self._listed():
            while not tasks.empty() or (self._users and len(parked) < _MOST_PARKED):
                parked.add(token)
                task = tasks.get()
                parked.discard(token)
                if not (parked or tasks.empty()):  # That task's sender counted on this thread.
                    with contextlib.suppress(RuntimeError):
                        self._add_pool_thread()
                if task:
                    task()
                del task
            if not self._users and parked:
                tasks.put(None)  # for the next thread that is parked


service = Service()


class InOrder:
    """Runs tasks one after another, on a pool thread. They hold up only each other."""

    def __init__(self, inside: str) -> None:
        """`inside` is what an error calls that thread, if a task tries to block on an engine."""
        self._inside = inside
        self._tasks: deque[Task] = deque()
        self._busy = (
            allocate_lock()
        )  # held from asking for a thread until that has run out of tasks

    def call(self, task: Task) -> None:
        self._tasks.append(task)
        if get_ident() == process.main_thread:  # where Ctrl-C could leave the lock held for good
            service.call(self._start)
        else:
            self._start()

    def catch_up(self, patience: float) -> None:
        """Waits for the tasks so far, but only briefly, since one may block for ever."""
        if (self._tasks or self._busy.locked()) and not process.this_thread.inside:
            self.call((done := Bell()).ring)
            done.wait(patience)

    def _start(self) -> None:
        if self._tasks and self._busy.acquire(blocking=False):
            run_once = partial(next, map(call, [self._run]), None)
            try:
                service.run_in_pool(run_once)
            except RuntimeError:  # No thread can start, as when the program exits.
                service.call(run_once)

    def _run(self) -> None:
        outside, process.this_thread.inside = process.this_thread.inside, self._inside
        while self._tasks:
            try:
                self._tasks.popleft()()
            except BaseException:
                _log.exception("%s raised", self._inside)
        process.this_thread.inside = outside
        self._busy.release()
        if self._tasks:  # It came just before the release.
            service.call(self._start)
