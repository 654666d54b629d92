"""What every kind of engine adds to the shared calls: it starts the model, and ends it."""

import warnings
import weakref
from typing import Any, NoReturn

from prefetch._api.dispatcher import Dispatcher
from prefetch._api.front import Front
from prefetch._values.errors import Fault
from prefetch._values.port import Port, Warmup
from prefetch._values.process import refuse_to_block


class Owner(Front):
    _dispatcher: Dispatcher

    def _own(self, port: Port, example: Any) -> None:
        self._dispatcher = Dispatcher(port)
        weakref.finalize(self, stop, self._dispatcher).atexit = False
        if example is not None:
            try:
                self._warm_up(example, stacklevel=4)
            except BaseException as error:
                port.stop()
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
        job = self._dispatcher.encode(x, False)
        for message in self._request(Warmup(job.layout.code, bytes(job.data))).result() or ():
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)

    def close(self) -> None:
        """Wait for the batch in flight, fail what waits with `ClosedError`, and release threads and
        buffers. Idempotent.
        """
        self._dispatcher.close(Fault.closed())

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Engine can't be pickled or copied; send engine.client() instead")


def stop(dispatcher: Dispatcher) -> None:
    if not dispatcher.forked:
        dispatcher.port.stop()
