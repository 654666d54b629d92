"""An inference thread: the only thread that ever touches its replica of the model."""

import queue
from collections import deque
from operator import attrgetter
from time import perf_counter, process_time, thread_time
from typing import TYPE_CHECKING, Any

from prefetch._core.pieces import Piece
from prefetch._core.state import Perform, Run
from prefetch._data.errors import BrokenError, Fault
from prefetch._data.messages import DIRECT
from prefetch._data.options import Options
from prefetch._data.rules import Replan
from prefetch._system.bell import Bell
from prefetch._system.gil import GilWatch
from prefetch._system.threads import Thread, off_main_thread
from prefetch._torch.flight import Flight, Output
from prefetch._torch.run.runner import Runner

if TYPE_CHECKING:
    from prefetch._core.core import Core

_LONG_PASS = 1e-3  # seconds; after one, an extra system call costs nothing that matters
_ROWS, _COUNT = attrgetter("rows"), attrgetter("count")


class Worker:
    def __init__(self, core: "Core", model: Any, options: Options, index: int) -> None:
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
        self._model = model
        self._flights: deque[tuple[list[Piece], Flight, float]] = deque()  # the oldest first
        self._in_hand: list[Piece] = []  # the batch being launched or landed
        self.thread = Thread(
            f"prefetch-inference-{index}", lambda: self._live(options, index), inside="the model"
        )

    def start(self) -> None:
        """Returns once the model is loaded, or raises what kept it from loading."""
        self.thread.start()
        if error := off_main_thread(self._loaded.get):
            self.thread.join()
            raise error

    # ---- On the inference thread

    def _live(self, options: Options, index: int) -> None:
        try:
            runner = Runner(self._model, options, index, self._core.pool, self._core.warn)
        except BaseException as error:
            self._core.left(None)
            self._loaded.put(error)
            return
        finally:
            self._model = None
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
