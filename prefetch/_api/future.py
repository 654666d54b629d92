"""What `submit` returns."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Generator
from typing import Any, Self

from prefetch._api import waiting
from prefetch._api.dispatcher import Dispatcher
from prefetch._values.locks import Condition
from prefetch._values.port import Job
from prefetch._values.process import refuse_to_block, this_thread
from prefetch._values.results import result_of


class Future(concurrent.futures.Future[Any]):
    """A `concurrent.futures.Future` that can also be awaited, on asyncio or trio.

    It can be cancelled until its result arrives; cancelling a task that awaits it does that too.
    """

    version: int | None
    """The version of the weights that gave the result; `None` until there is one."""

    def __init__(self, dispatcher: Dispatcher, job: Job, owner: object) -> None:
        super().__init__()
        self._condition = Condition()  # the inference thread takes it too
        self.version = None
        self._dispatcher = dispatcher
        self._call: tuple[Job, object] | None = job, owner  # keeps the engine open meanwhile

    def _settle(self, job: Job) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # cancelled meanwhile
            try:
                result = result_of(job, self._dispatcher.info)
            except Exception as error:
                self.set_exception(error)
            else:
                self.version = job.version
                self.set_result(result)
        self._call = None

    def cancel(self) -> bool:
        """Cancel the call, unless it has ended. If it still waits, the model never sees it."""
        with self._condition:
            call, self._call = self._call, None
        if call:
            self._dispatcher.abandon(call[0])
        cancelled = super().cancel()
        if cancelled and call:
            self.set_running_or_notify_cancel()  # `wait` and `as_completed` listen for this
        return cancelled

    def result(self, timeout: float | None = None) -> Any:
        """The result; waits up to `timeout` seconds for it."""
        self._check_wait(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """The call's error, or `None`; waits up to `timeout` seconds for it to end."""
        self._check_wait(timeout)
        return super().exception(timeout)

    def _check_wait(self, timeout: float | None) -> None:
        if (this_thread.inside or self._dispatcher.forked) and timeout != 0 and not self.done():
            refuse_to_block()
            self._dispatcher.check()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Call `fn(future)` when the call ends, on a thread that holds up only other callbacks."""

        def call(_: object) -> None:
            self._dispatcher.helpers.call_back(lambda: fn(self))

        if self.done():
            super().add_done_callback(fn)  # type: ignore[arg-type]
        else:
            super().add_done_callback(call)

    def __await__(self) -> Generator[Any, None, Any]:
        self._check_wait(None)
        try:
            return (yield from waiting.finished(self).__await__())
        except BaseException:
            self.cancel()
            raise
