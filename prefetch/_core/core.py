"""An engine's threads, and the loop that they run: receive, schedule, run, reply.

Each replica of the model has a `Worker`, whose `_serve` is that loop. The workers share one `Core`,
which receives messages, asks `State` what to do next, and delivers the replies.

Messages come three ways: from this process's callers through `Core.calls`, from a server or a Ray
actor through `Core.post`, and over shared-memory lanes. None of those takes a lock. `Core._lock`
guards the state, and only the engine's own threads take it: the workers between passes, and the
control thread for what must not wait for a pass. Peers and listeners are always called outside it.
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
from prefetch._core.flights import Flights, InFlight
from prefetch._core.items import BatchItem, Peer
from prefetch._core.latency import Latencies
from prefetch._core.scheduler import Replies, Scheduler
from prefetch._core.state import Perform, RunBatch, Sleep, State
from prefetch._data.classes import Identity
from prefetch._data.errors import BrokenError, Fault, warn_from_thread
from prefetch._data.flight import LoadRunner, Output, Runner
from prefetch._data.messages import (
    DIRECT,
    HINT,
    Command,
    Freeze,
    GetStats,
    Info,
    Pause,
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
# An idle thread gets this many seconds to end, however short the time-out of `close` is.
_GRACE = 0.25
# A refusal that waits for the end of a pass still counts as prompt, if that takes no more than this
# share of the call's time-out, or no more than these seconds.
_PROMPT_SHARE, _PROMPT = 0.02, 2e-3
_log = logging.getLogger("prefetch")

T = TypeVar("T")


class Listener(Protocol):
    """A channel or a server that passes the engine's events on to its callers."""

    def updated(self) -> None:
        """An update has changed the version."""

    def warned(self, message: str) -> None:
        """There is a warning to show to the engine's owner."""

    def ended(self, fault: Fault) -> None:
        """The engine has replied to all that it took in, and does no more."""


class Lanes(Protocol):
    """Shared-memory queues of requests, which the workers read without another thread's help."""

    @property
    def open(self) -> Sized:
        """The lanes by which requests can come now."""

    def receive(self) -> list[Posted]:
        """Returns the messages that have come, without blocking."""

    def wait(self, replica: int, bell: Bell, seconds: float | None) -> None:
        """Blocks until a message comes, `wake` is called or the time is up.

        It returns at once if the bell has rung already.
        """

    def wake(self) -> None:
        """Ends every `wait` that is in progress."""


class Worker:
    """An inference thread: the only thread that ever touches its replica of the model."""

    def __init__(self, core: "Core", load: LoadRunner, options: Options, index: int) -> None:
        self.index = index
        # How many batches the replica can have in flight. On a GPU, copies overlap passes.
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
        self._flights = Flights()
        # The batch that is being launched or finished. It is failed too if the thread dies.
        self._current: list[BatchItem] = []
        self.thread = Thread(
            f"prefetch-inference-{index}", lambda: self._main(options, index), inside="the model"
        )

    # ---- The loop

    def _serve(self, runner: Runner) -> None:
        """Runs batches and performs operations until the engine closes."""
        core, flights = self._core, self._flights
        while True:
            if flights:
                # While the device is busy, launch another batch behind the last if enough rows
                # come. Otherwise wait for the oldest batch, and reply to its callers.
                if not (ahead := self._batch_ahead()):
                    self._finish_oldest()
                    continue
                action: RunBatch | Perform | None = RunBatch(ahead)
            else:
                action = core.next_action(self)
            if isinstance(action, RunBatch):
                self._launch(runner, action.batch)
            elif action:
                self._perform(runner, action)
            else:
                return

    def _batch_ahead(self) -> list[BatchItem]:
        """Returns a batch as large as the last, if one comes while there is room for it."""
        core, flights = self._core, self._flights
        while len(flights) < self.depth and not flights[0].flight.done():
            # Smaller batches gain more by sharing the next pass, and other replicas may be idle.
            listens = 2 * flights[-1].rows > core.info.max_batch and core.replicas == 1
            seconds = flights.time_to_listen(perf_counter()) if listens else 0.0
            if (batch := core.batch_ahead(self, flights[-1], seconds)) or not seconds:
                return batch
        return []

    def _launch(self, runner: Runner, batch: list[BatchItem]) -> None:
        """Starts the batch's pass. On a CPU it ends here too."""
        self._current = batch
        started = perf_counter()
        self.running_since = self.running_since or started
        parts = list(map(_ROWS, batch))
        rows = sum(map(_COUNT, parts))
        gil, late = self.gil, 0.0
        # The thread has just woken up. From now on it must not wait long for the GIL, and how late
        # it woke shows whether other threads are keeping the GIL from it.
        if gil.is_needed and not gil.is_short:
            gil.shorten(len(batch))
            if batch[0].divisible and batch[0].priority == DIRECT:
                late = started - batch[0].sent
        clocks = (started, thread_time(), process_time()) if started > gil.next_look else None
        launch = self._core.launches.begin() if runner.depth > 1 else None
        try:
            flight = runner.launch(parts, rows, batch)
        except BaseException as error:
            self.running_since = self._flights[0].started if self._flights else None
            if isinstance(error, Replan):
                self._core.replan(batch, error)
            else:
                self._core.fail(batch, runner.diagnose(error))
            batch.clear()  # an idle thread keeps no samples alive
        else:
            self._flights.append(InFlight(batch, flight, started, rows))
        finally:
            if launch:
                self._core.launches.end(launch)
        if clocks and (share := gil.look(clocks, late, not self._core.gil_warned)):
            self._core.warn_of_the_gil(share)
        self._current = []
        if self._compiles:
            self.recompiles = runner.recompiles

    def _finish_oldest(self) -> None:
        """Waits for the output of the oldest batch in flight, and has the core reply with it."""
        core = self._core
        oldest = self._flights.popleft()
        batch, flight, started = oldest.batch, oldest.flight, oldest.started
        self._current = batch
        output: Output | None
        try:
            if type(flight) is Output:
                output = flight
            else:
                output = flight.result()
                self._flights.note_landing(oldest, output.compute, perf_counter())
        except MemoryError:
            output = None
        self.running_since = self._flights[0].started if self._flights else None
        if output is None:
            core.fail(batch, Fault.too_large("result"))
        else:
            if core.before_batch and perf_counter() - started > _LONG_PASS:
                core.before_batch()
            core.finish(batch, output, started)
        self._current = []

    def _perform(self, runner: Runner, action: Perform) -> None:
        """Performs an operation on this replica, unless it has already failed on another."""
        if action.fault is None:
            try:
                value = runner.perform(action.operation, self._core.version)
                action.value = action.value or value
            except BrokenError:
                raise
            except Exception as error:
                action.fault = Fault.of(error)
        self._core.performed(self, action)

    # ---- The start and the end of the thread

    def start(self) -> None:
        """Returns once the model is loaded, or raises what kept it from loading."""
        self.thread.start()
        if error := off_main_thread(self._loaded.get):
            self.thread.join()
            raise error

    def _main(self, options: Options, index: int) -> None:
        """Loads the replica and serves. If the thread dies, the whole engine fails."""
        try:
            runner = self._load(index, self._core.pool, self._core.warn)
        except BaseException as error:
            self._core.worker_ended(None)
            self._loaded.put(error)
            return
        finally:
            # The loader refers to the user's model, which the engine must not keep alive.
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
            for batch in [self._current, *(each.batch for each in self._flights)]:
                self._core.fail(batch, fault)
        finally:
            if self.gil.is_short:
                self.gil.rest()
            self._core.worker_ended(fault)
            runner.close()
            self._flights.clear()


class Core:
    """What an engine's workers share: the inbox, the state, and the lock over the state."""

    def __init__(self, options: Options, load: LoadRunner) -> None:
        """Returns once each inference thread has called `load` for its replica of the model."""
        self.calls = OpenCalls(options.max_pending, options.pending_bytes)  # of this process
        self.pool = Pool()
        self.last_stats: Stats | None = None  # set when the engine has ended
        # A server sets this to read its sockets after a long pass. Otherwise the next batch could
        # be planned with calls whose cancellations have arrived but have not been read.
        self.before_batch: Callable[[], None] | None = None
        self.replicas = len(options.devices)
        self._lanes: Lanes | None = None
        # The version again, in a list that callers share so that they can read it without a call.
        self.version_cell = [0]
        self.launches = Launches()
        self._inbox: deque[Posted] = deque()
        self._hinted_rows = 0  # in the inbox, roughly
        # The keys that callers have found in the cache, and the scheduler has yet to count.
        self._hits: deque[bytes] = deque()
        self._fault: Fault | None = None  # once set, no new batch starts
        self._lock = threading.Lock()
        padded = None
        if options.pad is not None:
            padded = Padder(options.pad, options.pads_left).usual_layout
        self._scheduler = Scheduler(
            options.max_batch,
            options.max_pending,
            options.cache,
            self.pool,
            options.pending_bytes,
            padded,
        )
        self._state = State(self._scheduler, options.max_batch, len(options.devices))
        self._latencies = Latencies()
        self._last_pass = 0.0  # its seconds
        self._listeners: list[Listener] = []
        self._workers: list[Worker] = []
        self._live_workers = len(options.devices)
        self._close_timed_out = False  # once `close` has timed out, nobody waits for the workers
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
                max_batch=options.max_batch,
                max_pending=options.max_pending,
                cached=options.cache > 0,
                floats=options.floats_on_the_way,
                pad=options.pad,
                unpad=options.unpad,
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

    # ---- Receive: other threads post messages, and the engine takes them in

    def post(self, peer: Peer, message: ToEngine | Pause | None) -> None:
        """Takes a message from a peer in another process. `None` says that the peer has gone.

        Requests wait in the inbox for the next worker. Cancellations and commands must not wait for
        a pass, so they wake the control thread. It is called only on the library's own threads.
        """
        inbox = self._inbox
        if type(message) is not Request:
            needs_control = type(message) is not Promote
        elif message.priority != HINT:
            needs_control = message.timeout is not None and self.must_hurry(message.timeout)
        elif self._hinted_rows < (most := self.info.room_for(message.rows)):
            self._hinted_rows += message.rows.count or 1
            # The scheduler drops the hints that have no room, but only once it has received them.
            needs_control = self._hinted_rows >= most
        else:
            # The inbox is full of hints, so this one is dropped.
            return self.call_control()
        inbox.append((peer, message, perf_counter()))
        if len(inbox) + len(self.calls.inbox) >= (wake_at := self.calls.wake_at)[0]:
            self.wake_workers()
            wake_at[0] = NEVER
        if needs_control or self._fault:
            self.call_control()
            # A `Pause` is posted under a lock that delivering a refusal would need.
            if self.last_stats and type(message) is not Pause:
                self._refuse_late()

    def must_hurry(self, timeout: float) -> bool:
        """Whether a call with this time-out should be judged now, and not with the next batch."""
        if (since := self._workers[-1].running_since) is None:
            # The worker may sleep for half a pass, until enough other callers have come.
            return 4 * self._last_pass > timeout
        return max(perf_counter() - since, self._last_pass) > max(_PROMPT_SHARE * timeout, _PROMPT)

    def answer(self, request: Request) -> Reply | None:
        """Returns the reply to a peer's request if the cache has all its rows, or else `None`."""
        if not request.keys or request.priority == HINT:
            return None
        return self.recall(request.keys, request.id)

    def recall(self, keys: list[bytes], number: int = 0) -> Reply | None:
        """Returns a reply with this id if the cache has all the keys. It takes no lock."""
        cache = self._scheduler.cache
        if (rows := cache.peek(keys)) is None:
            return None
        self._hits.extend(keys)
        if len(self._hits) >= _MOST_UNCOUNTED_HITS:
            self.call_control()
        return Reply(number, rows, cache.version)

    def wake_workers(self, only: Sequence[Worker] = ()) -> None:
        """Wakes the workers in `only`, or by default all of them."""
        for worker in only or self._workers:
            worker.bell.ring()
        if self._lanes is not None:
            self._lanes.wake()

    def call_control(self) -> None:
        """Has the control thread act on what has been posted, without waiting for a pass."""
        if self._control_wakes.empty():
            self._control_wakes.put(None)

    def _receive(self, busy_since: float | None = None) -> None:
        """Hands the state every message that has come, by any way. The lock must be held.

        `busy_since` is the start of a pass that has ended, and during which they came.
        """
        calls, lanes, self._hinted_rows = self.calls, self._lanes, 0
        posted = calls.take(self._fault) if calls.inbox or calls.held else []
        if self._inbox:
            posted += _pop_all(self._inbox)
        # Hits and lanes are read after the inboxes, so that a request for stats finds everything
        # that its caller did before it.
        if self._hits:
            self._scheduler.count_hits(_pop_all(self._hits))
        if lanes and lanes.open and not self.last_stats:
            posted = lanes.receive() + posted
        if posted:
            # The last worker runs only what the first is too busy for.
            busy_since = busy_since or self._workers[-1].running_since
            self._state.receive(posted, perf_counter(), busy_since)

    # ---- Schedule: a worker asks what to do next

    def next_action(self, worker: Worker) -> RunBatch | Perform | None:
        """Waits until there is something to do, for a worker with nothing in flight.

        It returns `None` once the engine is closing.
        """
        scheduler, bell, calls = self._scheduler, worker.bell, self.calls
        while True:
            # Earlier rings are dropped, since the state is about to be read anew. Any message that
            # is posted from here on rings again, so none is missed.
            bell.lock.acquire(False)
            calls.wake_at = [1]
            lanes = self._lanes if self._lanes and self._lanes.open else None
            with self._lock:
                if self._fault:
                    return None
                if calls.inbox or calls.held or self._inbox or self._hits or lanes:
                    self._receive()
                now, first_is_idle = perf_counter(), self._workers[0].running_since is None
                action = self._state.next_action(worker.index, now, len(relay), first_is_idle)
                if type(action) is RunBatch:
                    worker.running_since = now
                elif worker.index and first_is_idle and scheduler.queues.item_count:
                    # An idle first worker gets the work. This thread may have received it, in which
                    # case the first knows nothing of it.
                    self.wake_workers(self._workers[:1])
                replies = self._take_replies() if scheduler.replies else None
            if replies:
                self._deliver(replies)
            if not isinstance(action, Sleep):
                if len(self._workers) == 1:
                    calls.wake_at[0] = NEVER
                else:
                    self.wake_workers()
                return action
            if worker.gil.is_short:
                worker.gil.rest()
            if action.seconds is not None:
                # A partial batch waits for so many more calls. Only the last wakes this thread.
                calls.wake_at = [action.messages]
            self._sleep(worker, action.seconds)

    def batch_ahead(self, worker: Worker, last: InFlight, seconds: float) -> list[BatchItem]:
        """Returns a batch to launch behind the `last`, if as many rows wait.

        If not, it sleeps until they may have come or the seconds are over, and returns no items.
        """
        if seconds:
            worker.bell.lock.acquire(False)  # as in `next_action`
            self.calls.wake_at = [1]
        with self._lock:
            self._receive()
            batch = [] if self._fault else self._state.batch_ahead(last.rows, perf_counter())
            missing = last.rows - self._scheduler.queues.rows
        if seconds:
            if not batch:
                self.calls.wake_at = [max(1, missing * len(last.batch) // last.rows)]
                self._sleep(worker, seconds)
            self.calls.wake_at[0] = NEVER
        return batch

    def _sleep(self, worker: Worker, seconds: float | None) -> None:
        if (lanes := self._lanes) and lanes.open:
            lanes.wait(worker.index, worker.bell, seconds)
        else:
            worker.bell.lock.acquire(True, -1 if seconds is None else seconds)

    # ---- Reply: a worker reports how it went

    def finish(self, batch: list[BatchItem], output: Output, started: float) -> None:
        """Replies to a batch's callers with its output. `started` is when it was launched."""
        state, scheduler, now = self._state, self._scheduler, perf_counter()
        with self._lock:
            # Receive first. Otherwise the pacer would mistake the calls that came during the pass
            # for this batch's callers coming back.
            if self._inbox or self._hits or self.calls.inbox or self._lanes:
                self._receive(started if self.replicas == 1 else None)
            self._last_pass, first = now - started, batch[0]
            timing = first.rows.layout, first.alone, output.rows.count, started, now
            state.deadlines.passes.append(timing)
            self._latencies.add(batch, output, started, now)
            # Callers that have just been refused, or have given up, are not expected back.
            others = sum(map(len, scheduler.replies.values()))
            scheduler.finish(batch, output.rows, output.each)
            replies, scheduler.replies = scheduler.replies, defaultdict(list)
            answered = sum(map(len, replies.values())) - others
            state.pacer.answered(answered, output.rows.count, now - started, now)
        # Drop the samples first, so that the replies can tell clients that their memory is free.
        batch.clear()
        for peer, own in replies.items():
            peer.deliver(own)

    def fail(self, batch: list[BatchItem], fault: Fault) -> None:
        """Handles a failed pass. The batch is retried in halves, unless no retry could succeed."""
        with self._changing_state():
            if fault.ends_engine:
                self._fault = self._fault or fault
            if batch and (fault.type == "BrokenError" or not fault.ends_handle):
                self._scheduler.failed_passes += 1
            if fault.ends_handle:
                self._scheduler.abort(batch, fault)
            else:
                self._scheduler.fail(batch, fault)

    def replan(self, batch: list[BatchItem], reason: Replan) -> None:
        """Takes back a batch that a replica refused to run as it is, and queues its calls anew."""
        with self._changing_state():
            self._state.replan(batch, reason)

    def performed(self, worker: Worker, action: Perform) -> None:
        """Notes that a worker has performed an operation. The last one to do so sends the reply."""
        update = (
            action.operation if isinstance(action.operation, Update) and not action.fault else None
        )
        with self._lock:
            if not self._state.performed(worker.index, action):
                return
            if update:
                # Hits must be counted while the cache that they came from is still there.
                self._receive()
                # The variable keeps the old cache alive, so that it is freed outside the lock.
                evicted = self._scheduler.start_version(self.version + 1)  # noqa: F841
            version = self.version_cell[0] = self.version
        updated = bool(update)
        if isinstance(action.operation, (Update, Freeze, Warmup)) and not action.fault:
            action.value = self._not_yet_shown(action.value or [])
        # Drop the weights first, so that the reply can tell a client that their memory is free.
        action.operation = GetStats()
        del update
        self.wake_workers()
        if updated:
            for listener in self._listeners:
                listener.updated()
        peer, number = action.request_key
        peer.deliver([Reply(number, version=version, fault=action.fault, value=action.value)])

    @contextlib.contextmanager
    def _changing_state(self) -> Iterator[None]:
        """Holds the lock over an up-to-date state, then wakes the workers and sends replies."""
        with self._lock:
            self._receive()
            yield
            if self._fault:
                self._state.refuse_all(self._fault)
            replies = self._take_replies()
        self.wake_workers()
        self._deliver(replies)

    def _take_replies(self) -> Replies:
        replies, self._scheduler.replies = self._scheduler.replies, defaultdict(list)
        return replies

    def _deliver(self, replies: Replies) -> None:
        for peer, own in replies.items():
            peer.deliver(own)
        # These replies may have made room for calls that wait under `max_pending`.
        if self.calls.held and self.calls in replies:
            self.call_control()

    # ---- The control thread

    def _control_loop(self) -> None:
        """Acts on cancellations and requests for stats during passes, and ends the engine."""
        try:
            while self._live_workers and not self._close_timed_out:
                self._control_wakes.get()
                self._catch_up()
        except BaseException as error:
            self._fault = self._fault or Fault.broken("the engine's control thread died", error)
        fault = self._fault = self._fault or Fault.closed()
        self.wake_workers()
        with self._lock:
            # This empties the cache. The variable keeps the old one from being freed under the
            # lock.
            evicted = self._scheduler.start_version(self.version)  # noqa: F841
        self._catch_up()
        with self._lock:
            stats, latencies = self._scheduler.stats(), self._latencies.copy()
        self.last_stats = self._with_worker_stats(stats, latencies)
        self._refuse_late()
        for listener in self._listeners:
            listener.ended(fault)
        for worker in self._workers:
            worker.thread.join(_GRACE)
            while worker.thread.is_alive() and not self._close_timed_out:
                worker.thread.join(_GRACE)
        self._stragglers = [each.thread.name for each in self._workers if each.thread.is_alive()]
        self.pool.close()

    def _catch_up(self) -> None:
        """Receives what has been posted, and answers the requests for stats."""
        state = self._state
        with self._changing_state():
            request_keys, state.stats_requests = state.stats_requests, []
            counted = (self._scheduler.stats(), self._latencies.copy()) if request_keys else None
        if counted:
            stats = self._with_worker_stats(*counted)
            for peer, number in request_keys:
                peer.deliver([Reply(number, value=stats)])

    def _with_worker_stats(self, stats: Stats, latencies: Latencies) -> Stats:
        """Adds to the scheduler's counts what only the workers know. It needs no lock."""
        recompiles = sum(worker.recompiles for worker in self._workers)
        starts = [since for worker in self._workers if (since := worker.running_since)]
        return msgspec.structs.replace(
            stats,
            recompiles=recompiles,
            latency=latencies.by_stage(),
            running_for=perf_counter() - min(starts) if starts else 0.0,
        )

    # ---- Warnings

    def warn(self, message: str) -> None:
        """Passes a warning on to the engine's owner, unless it has been shown before."""
        if self._not_yet_shown([message]):
            for listener in self._listeners:
                listener.warned(message)

    def _not_yet_shown(self, messages: list[str]) -> list[str]:
        """Returns the warnings that are new, and counts them as shown.

        Only first lines are compared, since the rest quotes an error that may differ each time.
        """
        # `setdefault` is atomic, so of two threads with one warning only one finds its own token.
        token = object()
        new = {x: self._warned.setdefault(x.partition("\n")[0], token) is token for x in messages}
        return [message for message, is_new in new.items() if is_new]

    def warn_of_the_gil(self, share: float) -> None:
        """Warns, once, that a worker has lost this share of its time to other threads."""
        with self._lock:
            warned, self.gil_warned = self.gil_warned, True
        if not warned:
            warn_from_thread(
                f"prefetch: the inference thread lost {share:.0%} of its time waiting for the GIL, "
                "which other Python threads hold. Engine(..., isolate=True) puts it out of their "
                "reach."
            )

    # ---- For the transports

    @property
    def version(self) -> int:
        return self._scheduler.cache.version

    @property
    def allowed_classes(self) -> frozenset[Identity]:
        """The classes in the owner's examples, which other programs' samples may use too."""
        return self._state.allowed_classes

    def listen(self, listener: Listener) -> None:
        """Tells the listener of all later events. If the engine is ending, it may hear so twice."""
        self._listeners.append(listener)
        if self.last_stats and self._fault:
            listener.ended(self._fault)

    def listen_to(self, lanes: Lanes) -> None:
        """Has the workers read these lanes from now on."""
        self._lanes = lanes
        self.wake_workers()

    def resume_at(self, version: int) -> None:
        """Sets the version of a restarted replica, which has those weights, before any request."""
        with self._lock:
            self._scheduler.start_version(version)

    # ---- Closing

    @property
    def closing(self) -> bool:
        return self._fault is not None

    def stop(self) -> None:
        """Begins to close the engine, and waits for nothing."""
        self._fault = self._fault or Fault.closed()
        self._control_wakes.put(None)
        self.wake_workers()

    def close(self, timeout: float | None = None) -> None:
        """Fails the calls that wait, and waits up to `timeout` for the batches in flight.

        A worker that is still in the model by then is left behind. See `take_stragglers`.
        """
        self.stop()
        if threading.current_thread() not in [self._control, *(w.thread for w in self._workers)]:
            self._control.join(timeout)
            self._close_timed_out = True
            self._control_wakes.put(None)
            self._control.join()

    def take_stragglers(self) -> list[str]:
        """Returns the names of the workers that `close` has left behind, the first time only."""
        stragglers, self._stragglers = self._stragglers, []
        return stragglers

    def at_exit(self) -> None:
        """Ends the engine's threads before the interpreter shuts down."""
        self.stop()
        for worker in [each for each in self._workers if each.thread.ident]:
            worker.thread.join(0.2)
            worker.thread.end_for_exit()
        self._close_timed_out = True
        self._control_wakes.put(None)
        if self._control.ident:
            # It may be freeing sessions' tensors, and a thread that ends inside torch aborts the
            # process.
            self._control.join(_GRACE)
            self._control.end_for_exit()

    def worker_ended(self, fault: Fault | None) -> None:
        """Notes that a worker is ending, which closes the engine, with its fault if it has one."""
        if fault and not self._fault:
            _log.error("%s", fault.message)
        with self._lock:
            self._fault = self._fault or fault
            self._live_workers -= 1
        self.stop()

    def _refuse_late(self) -> None:
        """Answers the messages that were posted as the engine ended, or later."""
        with contextlib.suppress(IndexError):
            while True:
                peer, message, _ = self._inbox.popleft()
                match message:
                    case Command(number, GetStats()):
                        peer.deliver([Reply(number, value=self.last_stats)])
                    case Command(number) | Request(number):
                        peer.deliver([Reply(number, fault=self._fault)])


def _pop_all(queue: deque[T]) -> list[T]:
    """Pops as many entries as there are now. Other threads may append more meanwhile."""
    return list(itertools.starmap(queue.popleft, [()] * len(queue)))
