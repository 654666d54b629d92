"""An engine: its inbox, its state, and the threads that act on them.

Messages come three ways: from this process's callers through `calls`, from a server or a Ray actor
through `post`, and over lanes. None of those takes a lock. `_lock` guards the state, and only the
engine's own threads take it: the inference threads between passes, and the control thread for what
must not wait for a pass. Peers and listeners are always called outside it.
"""

import contextlib
import itertools
import logging
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence, Sized
from operator import attrgetter
from time import perf_counter, process_time, thread_time
from typing import Protocol, TypeVar

import msgspec

from prefetch._calls.admission import NEVER, OpenCalls, Posted
from prefetch._calls.waiters import relay
from prefetch._core import latency
from prefetch._core.pieces import Peer, Piece
from prefetch._core.scheduler import Replies, Scheduler
from prefetch._core.state import Perform, Run, Sleep, State
from prefetch._data.classes import Identity
from prefetch._data.errors import BrokenError, Fault, warn_from_thread
from prefetch._data.flight import Flight, LoadRunner, Output, Runner
from prefetch._data.messages import (
    DIRECT,
    HINT,
    Command,
    Freeze,
    GetStats,
    Info,
    Promote,
    Reply,
    Request,
    ToEngine,
    Update,
    Warmup,
)
from prefetch._data.options import Options
from prefetch._data.padding import Padder
from prefetch._data.rules import Replan
from prefetch._data.stats import Stats
from prefetch._system import process
from prefetch._system.gil import GilWatch, Launches
from prefetch._system.pool import Pool
from prefetch._system.signals import Bell
from prefetch._system.threads import Thread, off_main_thread

_MOST_UNCOUNTED_HITS = 4096
_LONG_PASS = 1e-3  # seconds; after one, an extra system call costs nothing that matters
_ROWS, _COUNT = attrgetter("rows"), attrgetter("count")
_LAST_CHANCE = 0.25  # seconds for an idle thread to end, whatever the time-out
_log = logging.getLogger("prefetch")

T = TypeVar("T")


class Listener(Protocol):
    def updated(self) -> None:
        """The version has changed."""

    def warned(self, message: str) -> None:
        """For the engine's owner."""

    def ended(self, fault: Fault) -> None:
        """The engine has replied to all that it took in, and does no more."""


class Lanes(Protocol):
    """Requests that the inference threads fetch for themselves, in place of being posted."""

    @property
    def open(self) -> Sized:
        """The lanes by which any can come."""

    def receive(self) -> list[Posted]:
        """What has come. It does not block."""

    def wait(self, replica: int, bell: Bell, seconds: float | None) -> None:
        """Blocks until something has come, or until `wake`; but not if the bell has rung."""

    def wake(self) -> None: ...


class Core:
    def __init__(self, options: Options, load: LoadRunner) -> None:
        """Returns once each inference thread has called `load` for its replica of the model."""
        self.calls = OpenCalls(options.max_pending, options.pending_bytes)  # of this process
        self.pool = Pool()
        self.last_stats: Stats | None = None  # set when the engine has ended
        # The server's, so that no batch is planned with calls whose cancellations wait in a socket.
        self.before_batch: Callable[[], None] | None = None
        self.replicas = len(options.devices)
        self._lanes: Lanes | None = None
        self.version_cell = [0]
        self.launches = Launches()
        self._inbox: deque[Posted] = deque()
        self._hinted_rows = 0  # in the inbox, roughly
        self._hits: deque[bytes] = deque()  # keys that the scheduler has yet to count
        self._fault: Fault | None = None  # once set, no new batch starts
        self._lock = threading.Lock()
        padded = (
            None if options.pad is None else Padder(options.pad, options.pads_left).usual_layout
        )
        self._scheduler = Scheduler(
            options.max_batch,
            options.max_pending,
            options.cache,
            self.pool,
            options.pending_bytes,
            padded,
        )
        self._state = State(self._scheduler, options.max_batch, len(options.devices))
        self._listeners: list[Listener] = []
        self._workers: list[Worker] = []
        self._running = len(options.devices)
        self._impatient = False  # once `close` has timed out, nobody waits for the workers
        self._stragglers: list[str] = []
        self.gil_warned = False
        self._warned: dict[str, object] = {}
        self._control_wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._control = Thread("prefetch-control", self._control_loop)

        process.exit_aware.add(self)
        try:
            for index in range(len(options.devices)):
                self._workers.append(Worker(self, load, options, index))
                self._workers[-1].start()
            self._scheduler.window = sum(worker.depth for worker in self._workers)
            self.info = Info(
                options.max_batch,
                options.max_pending,
                options.cache > 0,
                options.floats_on_the_way,
                options.pad,
                options.unpad,
                methods=tuple(options.methods),
                pads_left=options.pads_left,
                adopted=not options.copy,
                pending_bytes=options.pending_bytes,
                identity=os.urandom(8),
                entry_names=self._workers[0].entry_names,
            )
            self._control.start()
        except BaseException:
            self.stop()
            self.pool.close()
            raise

    # ---- From any thread

    @property
    def version(self) -> int:
        return self._scheduler.cache.version

    @property
    def allowed_classes(self) -> frozenset[Identity]:
        return self._state.allowed_classes

    def listen(self, listener: Listener) -> None:
        """It may hear of the end twice."""
        self._listeners.append(listener)
        if self.last_stats and self._fault:
            listener.ended(self._fault)

    def listen_to(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.wake_workers()

    def answer(self, request: Request) -> Reply | None:
        """A peer's request from the cache, if that has all the rows."""
        if not request.keys or request.priority == HINT:
            return None
        return self.recall(request.keys, request.id)

    def recall(self, keys: list[bytes], number: int = 0) -> Reply | None:
        cache = self._scheduler.cache
        if (rows := cache.peek(keys)) is None:
            return None
        self._hits.extend(keys)
        if len(self._hits) >= _MOST_UNCOUNTED_HITS:
            self.call_control()
        return Reply(number, rows, cache.version)

    def post(self, peer: Peer, message: ToEngine | None) -> None:
        """For a peer in another process, on a thread of the library's. `None` says it has gone."""
        inbox = self._inbox
        if type(message) is not Request:
            needs_control = type(message) is not Promote
        elif message.priority != HINT:
            needs_control = False
        elif self._hinted_rows < (most := self.info.room_for(message.rows.layout)):
            self._hinted_rows += message.rows.count or 1
            needs_control = self._hinted_rows >= most  # it drops what has no room
        else:
            return self.call_control()
        inbox.append((peer, message, perf_counter()))
        if len(inbox) + len(self.calls.inbox) >= self.calls.wake_at:
            self.wake_workers()
        if needs_control or self._fault:
            self.call_control()
            if self.last_stats:
                self._refuse_late()

    def stop(self) -> None:
        """Begin to close."""
        self._fault = self._fault or Fault.closed()
        self._control_wakes.put(None)
        self.wake_workers()

    @property
    def closing(self) -> bool:
        return self._fault is not None

    def close(self, timeout: float | None = None) -> None:
        """Fail what waits, and wait for the batch in flight; or past `timeout`, fail that too."""
        self.stop()
        if threading.current_thread() not in [self._control, *(w.thread for w in self._workers)]:
            self._control.join(timeout)
            self._impatient = True
            self._control_wakes.put(None)
            self._control.join()

    def take_stragglers(self) -> list[str]:
        """The names of the inference threads that `close` has left behind, once."""
        stragglers, self._stragglers = self._stragglers, []
        return stragglers

    def at_exit(self) -> None:
        self.stop()
        for worker in [each for each in self._workers if each.thread.ident]:
            worker.thread.join(0.2)
            worker.thread.end_for_exit()
        # It may be freeing sessions' tensors, and to end inside torch would abort the process.
        self._impatient = True
        self._control_wakes.put(None)
        if self._control.ident:
            self._control.join(_LAST_CHANCE)
            self._control.end_for_exit()

    def wake_workers(self, only: Sequence["Worker"] = ()) -> None:
        if not only:
            self.calls.wake_at = NEVER
        for worker in only or self._workers:
            worker.bell.ring()
        if self._lanes is not None:
            self._lanes.wake()

    def call_control(self) -> None:
        """Has the control thread act on what has been posted, without waiting for a pass."""
        if self._control_wakes.empty():
            self._control_wakes.put(None)

    def _refuse_late(self) -> None:
        """For messages that were posted as the engine ended, or after."""
        with contextlib.suppress(IndexError):
            while True:
                peer, message, _ = self._inbox.popleft()
                match message:
                    case Command(number, GetStats()):
                        peer.deliver([Reply(number, value=self.last_stats)])
                    case Command(number) | Request(number):
                        peer.deliver([Reply(number, fault=self._fault)])

    # ---- For the workers

    def next_step(self, worker: "Worker") -> Run | Perform | None:
        """Wait for something to do, for a worker with nothing in flight. `None` means stop."""
        scheduler, bell, calls = self._scheduler, worker.bell, self.calls
        while True:
            bell.lock.acquire(False)  # Earlier rings are dropped, since the state is read anew.
            calls.wake_at = 1
            lanes = self._lanes if self._lanes and self._lanes.open else None
            with self._lock:
                if self._fault:
                    return None
                if calls.inbox or calls.held or self._inbox or self._hits or lanes:
                    self._receive()
                now, first_is_idle = perf_counter(), self._workers[0].running_since is None
                step = self._state.next_step(worker.index, now, len(relay), first_is_idle)
                if type(step) is Run:
                    worker.running_since = now
                elif worker.index and first_is_idle and scheduler.queues.pieces:
                    # This thread may have queued that work itself, unknown to the first.
                    self.wake_workers(self._workers[:1])
                replies = self._take_replies() if scheduler.replies else None
            if replies:
                self._deliver(replies)
            if not isinstance(step, Sleep):
                if len(self._workers) == 1:
                    calls.wake_at = NEVER
                else:
                    self.wake_workers()
                return step
            if worker.gil.is_short:
                worker.gil.rest()
            if step.seconds is not None:
                calls.wake_at = step.messages
            if lanes:
                lanes.wait(worker.index, bell, step.seconds)
            else:
                bell.lock.acquire(True, -1 if step.seconds is None else step.seconds)

    def batch_ahead(self, rows: int) -> list[Piece]:
        with self._lock:
            self._receive()
            return [] if self._fault else self._state.batch_ahead(rows)

    def finish(self, batch: list[Piece], output: Output, started: float) -> None:
        state, scheduler, now = self._state, self._scheduler, perf_counter()
        sent = batch[int(now * 1e6) % len(batch)].sent  # any one call stands for the batch
        stages = started - sent, output.upload, output.compute, output.download, now - sent
        with self._lock:
            # First, or the pacer would take those who came during the pass for its own callers.
            if self._inbox or self._hits or self.calls.inbox or self._lanes:
                self._receive()
            state.latencies.append((len(batch), *stages))
            scheduler.finish(batch, output.rows, output.each)
            replies, scheduler.replies = scheduler.replies, defaultdict(list)
            answered = sum(map(len, replies.values()))
            state.pacer.answered(answered, output.rows.count, now - started, now)
        batch.clear()  # so that the replies can say that the samples' memory is free
        for peer, own in replies.items():
            peer.deliver(own)

    def fail(self, batch: list[Piece], fault: Fault) -> None:
        with self._changing():
            if fault.ends_engine:
                self._fault = self._fault or fault
            if batch and (fault.type == "BrokenError" or not fault.ends_handle):
                self._scheduler.failed_passes += 1
            if fault.ends_handle:
                self._scheduler.abort(batch, fault)
            else:
                self._scheduler.fail(batch, fault)

    def replan(self, batch: list[Piece], reason: Replan) -> None:
        with self._changing():
            self._state.replan(batch, reason)

    def performed(self, worker: "Worker", step: Perform) -> None:
        """The last worker to perform an operation concludes it."""
        update = step.operation if isinstance(step.operation, Update) and not step.fault else None
        with self._lock:
            if not self._state.performed(worker.index, step):
                return
            if update:
                self._receive()  # hits count for the cache that they came from
                evicted = self._scheduler.start_version(self.version + 1)  # noqa: F841 (freed outside)
            version = self.version_cell[0] = self.version
        updated = bool(update)
        if isinstance(step.operation, (Update, Freeze, Warmup)) and not step.fault:
            step.value = self._first_times(step.value or [])
        step.operation = GetStats()  # so that the reply can say that the weights' memory is free
        del update
        self.wake_workers()
        for listener in self._listeners if updated else ():
            listener.updated()
        peer, number = step.asker
        peer.deliver([Reply(number, version=version, fault=step.fault, value=step.value)])

    def warn(self, message: str) -> None:
        for listener in self._listeners if self._first_times([message]) else ():
            listener.warned(message)

    def _first_times(self, messages: list[str]) -> list[str]:
        """Each is shown once, whatever error it quotes after its advice."""
        token = object()
        new = {x: self._warned.setdefault(x.partition("\n")[0], token) is token for x in messages}
        return [message for message, is_new in new.items() if is_new]

    def warn_of_the_gil(self, share: float) -> None:
        with self._lock:
            warned, self.gil_warned = self.gil_warned, True
        if not warned:
            warn_from_thread(
                f"prefetch: the inference thread lost {share:.0%} of its time waiting for the GIL, "
                "which other Python threads hold. Engine(..., isolate=True) puts it out of their "
                "reach."
            )

    def left(self, fault: Fault | None) -> None:
        """A worker's last call. Any fault is the whole engine's."""
        if fault and not self._fault:
            _log.error("%s", fault.message)
        with self._lock:
            self._fault = self._fault or fault
            self._running -= 1
        self.stop()

    def resume_at(self, version: int) -> None:
        """For a restarted replica, before its first request: it has that version's weights."""
        with self._lock:
            self._scheduler.start_version(version)

    # ---- The control thread

    def _control_loop(self) -> None:
        """Cancels, counts, reports and refuses, however long a pass takes."""
        try:
            while self._running and not self._impatient:
                self._control_wakes.get()
                self._catch_up()
        except BaseException as error:
            self._fault = self._fault or Fault.broken("the engine's control thread died", error)
        fault = self._fault = self._fault or Fault.closed()
        self.wake_workers()
        with self._lock:
            evicted = self._scheduler.start_version(self.version)  # noqa: F841 (freed outside)
        self._catch_up()
        with self._lock:
            stats, samples = self._scheduler.stats(), list(self._state.latencies)
        self.last_stats = self._completed(stats, samples)
        self._refuse_late()
        for listener in self._listeners:
            listener.ended(fault)
        for worker in self._workers:
            worker.thread.join(_LAST_CHANCE)
            while worker.thread.is_alive() and not self._impatient:
                worker.thread.join(_LAST_CHANCE)
        self._stragglers = [each.thread.name for each in self._workers if each.thread.is_alive()]
        self.pool.close()

    def _catch_up(self) -> None:
        state = self._state
        with self._changing():
            askers, state.stats_askers = state.stats_askers, []
            counted = (self._scheduler.stats(), list(state.latencies)) if askers else None
        if counted:
            stats = self._completed(*counted)
            for peer, number in askers:
                peer.deliver([Reply(number, value=stats)])

    def _completed(self, stats: Stats, samples: list[latency.Sample]) -> Stats:
        recompiles = sum(worker.recompiles for worker in self._workers)
        starts = [since for worker in self._workers if (since := worker.running_since)]
        return msgspec.structs.replace(
            stats,
            recompiles=recompiles,
            latency=latency.percentiles(samples),
            running_for=perf_counter() - min(starts) if starts else 0.0,
        )

    # ---- Under the lock

    def _receive(self) -> None:
        calls, lanes, self._hinted_rows = self.calls, self._lanes, 0
        posted = calls.take(self._fault) if calls.inbox or calls.held else []
        if self._inbox:
            posted += _pop_all(self._inbox)
        # These are read last, so that a request for stats finds all that came before it.
        if self._hits:
            self._scheduler.count_hits(_pop_all(self._hits))
        if lanes and lanes.open and not self.last_stats:
            posted = lanes.receive() + posted
        if posted:
            self._state.receive(posted)

    def _take_replies(self) -> Replies:
        replies, self._scheduler.replies = self._scheduler.replies, defaultdict(list)
        return replies

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock over an up-to-date state; afterwards, tell everyone concerned."""
        with self._lock:
            self._receive()
            yield
            if self._fault:
                self._state.refuse_all(self._fault)
            replies = self._take_replies()
        self.wake_workers()
        self._deliver(replies)

    def _deliver(self, replies: Replies) -> None:
        for peer, own in replies.items():
            peer.deliver(own)
        if self.calls.held and self.calls in replies:  # There may be room for them now.
            self.call_control()


class Worker:
    """An inference thread: the only thread that ever touches its replica of the model."""

    def __init__(self, core: Core, load: LoadRunner, options: Options, index: int) -> None:
        self.index = index
        self.depth = 1
        self.entry_names: tuple[str, ...] = ()
        self.recompiles = 0
        self._compiles = options.compile is not None
        self.running_since: float | None = None  # the start of its oldest unfinished pass
        self.gil = GilWatch(shared=not options.isolate)
        self._core = core
        self.bell = Bell()
        self._loaded: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._load = load
        self._flights: deque[tuple[list[Piece], Flight, float]] = deque()  # the oldest first
        self._in_hand: list[Piece] = []  # the batch being launched or landed
        self.thread = Thread(
            f"prefetch-inference-{index}", lambda: self._run(options, index), inside="the model"
        )

    def start(self) -> None:
        """Returns once the model is loaded, or raises what kept it from loading."""
        self.thread.start()
        if error := off_main_thread(self._loaded.get):
            self.thread.join()
            raise error

    # ---- On the inference thread

    def _run(self, options: Options, index: int) -> None:
        try:
            runner = self._load(index, self._core.pool, self._core.warn)
        except BaseException as error:
            self._core.left(None)
            self._loaded.put(error)
            return
        finally:
            del self._load
        self.depth, self.entry_names = runner.depth, runner.entry_names
        self._loaded.put(None)
        fault = None
        try:
            self._serve(runner)
        except BaseException as error:
            self.running_since = None
            known = isinstance(error, BrokenError)
            fault = Fault.of(error) if known else Fault.broken("the inference thread died", error)
            for batch in [self._in_hand, *(batch for batch, _, _ in self._flights)]:
                self._core.fail(batch, fault)
        finally:
            if self.gil.is_short:
                self.gil.rest()
            self._core.left(fault)
            runner.close()
            self._flights.clear()

    def _serve(self, runner: Runner) -> None:
        core, flights = self._core, self._flights
        rows = 0
        while True:
            if flights:
                has_room = len(flights) < runner.depth and not flights[0][1].done()
                if not (has_room and (ahead := core.batch_ahead(rows))):
                    self._land()
                    continue
            step = Run(ahead) if flights else core.next_step(self)
            if isinstance(step, Run):
                rows = self._launch(runner, step.batch)
            elif step:
                self._perform(runner, step)
            else:
                return

    def _launch(self, runner: Runner, batch: list[Piece]) -> int:
        self._in_hand = batch
        started = perf_counter()
        self.running_since = self.running_since or started
        parts = list(map(_ROWS, batch))
        rows = sum(map(_COUNT, parts))
        gil, late = self.gil, 0.0
        if gil.is_needed and not gil.is_short:  # it has just woken up
            gil.shorten(len(batch))
            if batch[0].divisible and batch[0].priority == DIRECT:
                late = started - batch[0].sent
        clocks = (started, thread_time(), process_time()) if started > gil.next_look else None
        launch = self._core.launches.begin() if runner.depth > 1 else None
        try:
            flight = runner.launch(parts, rows, batch)
        except BaseException as error:
            self.running_since = self._flights[0][2] if self._flights else None
            if isinstance(error, Replan):
                self._core.replan(batch, error)
            else:
                self._core.fail(batch, runner.diagnose(error))
            batch.clear()  # an idle thread keeps no samples alive
        else:
            self._flights.append((batch, flight, started))
        finally:
            if launch:
                self._core.launches.end(launch)
        if clocks and (share := gil.look(clocks, late, not self._core.gil_warned)):
            self._core.warn_of_the_gil(share)
        self._in_hand = []
        if self._compiles:
            self.recompiles = runner.recompiles
        return rows

    def _land(self) -> None:
        core = self._core
        batch, flight, started = self._flights.popleft()
        self._in_hand = batch
        try:
            output = flight if type(flight) is Output else flight.result()
        except MemoryError:
            output = None
        self.running_since = self._flights[0][2] if self._flights else None
        if output is None:
            core.fail(batch, Fault.too_large("result"))
        else:
            if core.before_batch and perf_counter() - started > _LONG_PASS:
                core.before_batch()
            core.finish(batch, output, started)
        self._in_hand = []

    def _perform(self, runner: Runner, step: Perform) -> None:
        if step.fault is None:
            try:
                value = runner.perform(step.operation, self._core.version)
                step.value = step.value or value
            except BrokenError:
                raise
            except Exception as error:
                step.fault = Fault.of(error)
        self._core.performed(self, step)


def _pop_all(queue: deque[T]) -> list[T]:
    """Other threads may append meanwhile."""
    return list(itertools.starmap(queue.popleft, [()] * len(queue)))
