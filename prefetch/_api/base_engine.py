"""What every kind of engine adds to the shared calls: it starts the model, and ends it."""

import contextlib
import os
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from prefetch._api.handle import Handle
from prefetch._calls import trace
from prefetch._calls.channel import Channel
from prefetch._calls.dispatcher import Dispatcher
from prefetch._data.errors import Fault
from prefetch._data.messages import StartProfile, StopProfile, Warmup
from prefetch._system.process import refuse_to_block

_profiling = threading.Lock()


class BaseEngine(Handle):
    _dispatcher: Dispatcher
    _summary: str

    def _start(self, channel: Channel, example: Any) -> None:
        self._dispatcher = Dispatcher(channel)
        weakref.finalize(self, stop, self._dispatcher).atexit = False
        if example is not None:
            try:
                self._warm_up(example, stacklevel=4)
            except BaseException as error:
                channel.stop()
                if isinstance(error, Exception):  # after Ctrl-C, don't wait for a compilation
                    self.close()
                raise

    def _connect(self) -> Dispatcher:
        return self._dispatcher

    def warmup(self, x: Any) -> None:
        """Warm up for the sample `x`'s shapes, as `example` does. Other calls wait meanwhile."""
        self._warm_up(x, stacklevel=3)

    def _warm_up(self, x: Any, stacklevel: int) -> None:
        refuse_to_block()
        row, _ = self._dispatcher.encode(x, False)
        for message in self._dispatcher.perform(Warmup(row)) or ():
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)

    @contextlib.contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Write a Chrome JSON trace of this process's waits, the batches and the model's operators.

        Perfetto opens it. One profile at a time per process, else `RuntimeError`.
        """
        refuse_to_block()
        dispatcher, target = self._dispatcher, Path(path).absolute()
        if not _profiling.acquire(blocking=False):
            raise RuntimeError("another profile is running in this process")
        try:
            target.touch()  # a path that can't be written should fail now, not after the run
            with tempfile.TemporaryDirectory() as folder:
                operators = Path(folder, "operators.json")
                dispatcher.perform(StartProfile())
                dispatcher.waits = waits = trace.Waits()
                try:
                    yield
                finally:
                    dispatcher.waits = None
                    if not dispatcher.fault:
                        dispatcher.perform(StopProfile(str(operators)))
                    trace.write(target, operators, waits)
        finally:
            _profiling.release()

    def close(self) -> None:
        """Wait for the batch in flight, fail what waits with `ClosedError`, and release threads and
        buffers. Idempotent.
        """
        self._dispatcher.close(Fault.closed())

    def __repr__(self) -> str:
        fault = self._dispatcher.fault
        state = fault.type.removesuffix("Error").lower() if fault else f"version {self.version}"
        return f"<prefetch.Engine {self._summary}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Engine can't be pickled or copied; send engine.client() instead")


def stop(dispatcher: Dispatcher) -> None:
    if not dispatcher.forked:
        dispatcher.channel.stop()
