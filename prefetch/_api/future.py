"""What `submit` returns."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any, Self

import msgspec

from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.loops import checkpoint
from prefetch._calls.threads import SerialThread
from prefetch._calls.waiters import Signal
from prefetch._data.messages import Reply
from prefetch._data.results import result_of
from prefetch._data.samples import Form
from prefetch._system.locks import Condition
from prefetch._system.process import refuse_to_block, this_thread


class _Waiter(msgspec.Struct, eq=False):
    """Settling a future takes locks that its users hold too, so a thread of its own does it."""

    future: "Future"
    group: SerialThread
    reply: Reply | None = None

    def wake_all(self, waiters: list["_Waiter"]) -> None:
        self.group.call(functools.partial(_settle_all, waiters))


def _settle_all(waiters: list[_Waiter]) -> None:
    for waiter in waiters:
        if waiter.reply:
            waiter.future._settle(waiter.reply)


class Future(concurrent.futures.Future[Any]):
    """A `concurrent.futures.Future` that can also be awaited, on asyncio or trio.

    It can be cancelled until its result arrives; cancelling a task that awaits it does that too.
    """

    version: int | None
    """The version of the weights that gave the result; `None` until there is one."""

    def __init__(self, dispatcher: Dispatcher, number: int, form: Form, owner: object) -> None:
        super().__init__()
        self._condition = Condition()
        self.version = None
        self._done: Signal | None = None
        self._dispatcher, self._form = dispatcher, form
        self._call: tuple[int, object] | None = number, owner  # keeps the engine open meanwhile

    def _waiter(self) -> _Waiter:
        return _Waiter(self, self._dispatcher.futures)

    def _settle(self, reply: Reply) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # cancelled meanwhile
            try:
                result = result_of(reply, self._form, self._dispatcher.info)
            except Exception as error:
                self.set_exception(error)
            else:
                self.version = reply.version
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
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """The call's error, or `None`; waits up to `timeout` seconds for it to end."""
        self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout: float | None) -> None:
        if (timeout is None or timeout > 0) and not self.done():
            self._check_wait()
            self._signal().until(lambda: self.done() or None, timeout)

    def _check_wait(self) -> None:
        if (this_thread.inside or self._dispatcher.forked) and not self.done():
            refuse_to_block()
            self._dispatcher.check()

    def _signal(self) -> Signal:
        """Told when the future is done."""
        if self._done is None:
            signal = Signal()
            super().add_done_callback(signal.notify)
            self._done = signal
        return self._done

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Call `fn(future)` when the call ends, on a thread that holds up only other callbacks."""

        def call(_: object) -> None:
            self._dispatcher.callbacks.call(lambda: fn(self))

        if self.done():
            super().add_done_callback(fn)  # type: ignore[arg-type]
        else:
            super().add_done_callback(call)

    def __await__(self) -> Generator[Any, None, Any]:
        self._check_wait()
        try:
            yield from checkpoint().__await__()
            yield from self._signal().auntil(lambda: self.done() or None).__await__()
            return self.result()
        except BaseException:
            self.cancel()
            raise
