"""What every kind of engine adds to the shared calls: it starts the model, and ends it."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from prefetch._api.root import Root
from prefetch._calls import trace
from prefetch._calls.binding import Binding
from prefetch._calls.channel import Channel
from prefetch._calls.dispatcher import Dispatcher
from prefetch._data import validate
from prefetch._data.errors import Fault
from prefetch._data.messages import StartProfile, StopProfile, Warmup
from prefetch._system.closing import shielded
from prefetch._system.finalizers import on_a_thread, when_collected
from prefetch._system.process import refuse_to_block
from prefetch._system.threads import off_main_thread

_profiling: dict[int, object] = {}  # by process, so that a forked child starts without


class BaseEngine(Root):
    _dispatcher: Dispatcher
    _binding: Binding
    _summary: str

    def _start(self, channel: Channel, example: Any) -> None:
        try:
            self._dispatcher = off_main_thread(Dispatcher, channel)
            self._binding, self._info = Binding(self._dispatcher), channel.info
            when_collected(self, on_a_thread(stop, self._dispatcher))
            if example is not None:
                self._warm_up(self._binding, example, stacklevel=4)
        except BaseException as error:
            channel.stop()
            # After Ctrl-C, don't wait for a compilation.
            if isinstance(error, Exception) and "_dispatcher" in vars(self):
                self.close()
            raise

    def _connect(self) -> Binding:
        return self._binding

    def warmup(self, x: Any, *, method: str | None = None) -> None:
        """Warm up for the sample `x`'s shapes, as `example` does. Other calls wait meanwhile."""
        binding = self._binding if method is None else self.method(method)._connect()
        self._warm_up(binding, x, stacklevel=3)

    def _warm_up(self, binding: Binding, x: Any, stacklevel: int) -> None:
        refuse_to_block()
        row, _ = binding.encode(x, False)
        for message in self._dispatcher.perform(Warmup(row)) or ():
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)

    @contextlib.contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Write a Chrome JSON trace of this process's waits, the batches and the model's operators.

        Perfetto opens it. One profile at a time per process, else `RuntimeError`.
        """
        refuse_to_block()
        dispatcher, target = self._dispatcher, Path(path).absolute()
        pid, claim = os.getpid(), object()
        try:
            if _profiling.setdefault(pid, claim) is not claim:
                raise RuntimeError("another profile is running in this process")
            target.touch()  # a path that can't be written should fail now, not after the run
            waits = trace.Waits()
            try:
                dispatcher.perform(StartProfile())
                dispatcher.waits = waits
                yield
            finally:
                dispatcher.waits = None
                off_main_thread(_write_profile, dispatcher, target, waits)
        finally:
            if pid in _profiling and _profiling[pid] is claim:  # no call, so Ctrl-C can't stop it
                del _profiling[pid]

    def close(self, timeout: float | None = None) -> None:
        """Wait for the batch in flight, fail what waits with `ClosedError`, and release threads and
        buffers. Idempotent.

        Past `timeout`, the calls in flight fail too: the model's process is killed, or its thread
        in this one is left behind with a warning.
        """
        self._dispatcher.close(Fault.closed(), validate.seconds(timeout))
        self._after_closing()

    async def aclose(self, timeout: float | None = None) -> None:
        """`close` for asyncio and trio. It finishes even in a task that is being cancelled."""
        await shielded(self.close, timeout)

    def _after_closing(self) -> None:
        pass

    def __repr__(self) -> str:
        fault = self._dispatcher.fault
        state = fault.type.removesuffix("Error").lower() if fault else f"version {self.version}"
        return f"<prefetch.Engine {self._summary}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Engine can't be pickled or copied; send engine.client() instead")


def _write_profile(dispatcher: Dispatcher, target: Path, waits: trace.Waits) -> None:
    with tempfile.TemporaryDirectory() as folder:
        operators = Path(folder, "operators.json")
        if not dispatcher.fault:
            dispatcher.perform(StopProfile(str(operators)))
        trace.write(target, operators, waits)


def stop(dispatcher: Dispatcher) -> None:
    if not dispatcher.forked:
        dispatcher.channel.stop()
