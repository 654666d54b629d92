"""What `submit` returns."""

import concurrent.futures
import functools
from collections.abc import Callable, Generator
from typing import Any, Self

import msgspec

from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.loops import checkpoint
from prefetch._calls.threads import SerialThread
from prefetch._calls.waiters import Signal, ThreadWaiter, wake
from prefetch._data.messages import Reply
from prefetch._data.results import result_of
from prefetch._data.samples import Form
from prefetch._system.locks import Condition
from prefetch._system.process import refuse_to_block, this_thread


class _Waiter(msgspec.Struct, eq=False):
    """Settling a future takes locks that its users hold too, so the engine never does it."""

    future: "Future"
    group: SerialThread
    reply: Reply | None = None

    def wake_all(self, waiters: list["_Waiter"]) -> None:
        unattended = []
        for waiter in waiters:
            future = waiter.future
            future._reply = waiter.reply
            if future._blocked:  # that thread will settle it, a wake-up sooner
                wake(future._blocked.copy())
            else:
                unattended.append(future)
        if unattended:
            self.group.call(functools.partial(_settle_all, unattended))


def _settle_all(futures: list["Future"]) -> None:
    for future in futures:
        future._settle()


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
        self._reply: Reply | None = None  # until it is settled
        self._blocked: set[ThreadWaiter] = set()
        self._dispatcher, self._form = dispatcher, form
        self._call: tuple[int, object] | None = number, owner  # keeps the engine open meanwhile

    def _waiter(self) -> _Waiter:
        return _Waiter(self, self._dispatcher.futures)

    def _settle(self) -> None:
        """From its reply, if that is here. Two threads may do this at once."""
        if (reply := self._reply) is None:
            return
        try:
            try:
                result = result_of(reply, self._form, self._dispatcher.info)
            except Exception as error:
                self.set_exception(error)
            else:
                self.version = reply.version
                self.set_result(result)
            self._call = None
        except concurrent.futures.InvalidStateError:  # cancelled or settled meanwhile
            self.version = None if self.cancelled() else self.version
        self._reply = None  # only once it is done

    def cancel(self) -> bool:
        """Cancel the call, unless it has ended. If it still waits, the model never sees it."""
        cancelled = super().cancel()
        with self._condition:
            call, self._call = self._call, None
        if cancelled and call:
            self.set_running_or_notify_cancel()  # `wait` and `as_completed` listen for this
            self._dispatcher.abandon(call[0])
        wake(self._blocked.copy())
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
        if self._call and (timeout is None or timeout > 0):
            self._check_wait()
            waiter = ThreadWaiter()
            try:
                self._blocked.add(waiter)
                if self._reply is None and not self.done():  # in this order: see `_settle`
                    waiter.wait(timeout)
            finally:
                self._blocked.discard(waiter)
                self._settle()
        elif self._reply:
            self._settle()

    def _check_wait(self) -> None:
        if (this_thread.inside or self._dispatcher.forked) and not self.done():
            refuse_to_block()
            self._dispatcher.check()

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
            done = Signal()
            super().add_done_callback(done.notify)
            yield from done.auntil(lambda: self.done() or None).__await__()
            return self.result()
        except BaseException:
            self.cancel()
            raise
