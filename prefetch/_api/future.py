"""What `submit` returns."""

import concurrent.futures
import functools
import logging
from collections.abc import Callable, Generator, Sequence
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from threading import get_ident
from typing import Any, ClassVar, Self

import msgspec

from prefetch._calls.binding import Binding
from prefetch._calls.waiters import Notifier, ThreadWaiter, checkpoint, wake
from prefetch._data.decode import ResultFormat, outcome_of
from prefetch._data.messages import Reply
from prefetch._system import process
from prefetch._system.process import refuse_to_block, this_thread
from prefetch._system.service import InOrder
from prefetch._system.signals import Condition, reraise_interruption

_log = logging.getLogger("prefetch")


class _Waiter(msgspec.Struct, eq=False):
    """Settling a future takes locks that its users hold too, so the engine never does it."""

    future: "Future"
    group: InOrder
    reply: Reply | None = None
    takes_room: ClassVar[bool] = True

    def wake_all(self, waiters: Sequence["_Waiter"]) -> None:
        unattended = []
        for waiter in waiters:
            future = waiter.future
            future._reply = waiter.reply
            if future._blocked:  # that thread will settle it, a wake-up sooner
                wake(list(future._blocked.copy()))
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

    _done_callbacks: list[Callable[[Any], object]]

    def __init__(self, binding: Binding, number: int, form: ResultFormat, owner: object) -> None:
        super().__init__()
        self._condition = Condition()
        self.version = None
        self._reply: Reply | None = None  # until it is settled
        self._blocked: set[ThreadWaiter] = set()
        self._untold: list[Any] = []  # the waiters of `wait` and `as_completed`, as it ended
        self._channel, self._number, self._form = binding.channel, number, form
        self._frozen_at = binding.weights.version if binding.weights else None
        self._owner = owner  # keeps the engine open until it ends

    def _waiter(self) -> _Waiter:
        return _Waiter(self, self._channel.futures)

    # ---- Its end

    def _settle(self) -> None:
        """From its reply, if that is here. Two threads may do this at once."""
        if (reply := self._reply) is not None:
            result, error = outcome_of(reply, self._form)
            version = reply.version if self._frozen_at is None else self._frozen_at
            self._end(FINISHED, result, error, None if error else version)
            self._reply = None  # only once it is done

    def _end(
        self, state: str, result: Any, error: BaseException | None, version: int | None = None
    ) -> bool:
        """Whether it was still open. The base class's way would not survive Ctrl-C."""
        try:
            with self._condition:
                if self._state not in (PENDING, RUNNING):
                    return False
                self._result, self._exception, self.version = result, error, version
                self._state, self._untold = state, self._waiters[:]
            self._owner = None
            if self._untold or self._done_callbacks or self._blocked:
                if get_ident() == process.main_thread:
                    self._channel.futures.call(self._announce)
                else:
                    self._announce()
        except BaseException:
            self._channel.futures.call(self._announce)
            raise
        return True

    def _announce(self) -> None:
        with self._condition:
            if self._state in (PENDING, RUNNING):
                return
            callbacks, self._done_callbacks = self._done_callbacks, []
            waiters, self._untold = self._untold, []
            for waiter in waiters:
                if self._state != FINISHED:
                    waiter.add_cancelled(self)
                elif self._exception is None:
                    waiter.add_result(self)
                else:
                    waiter.add_exception(self)
        wake(list(self._blocked.copy()))
        for callback in callbacks:
            callback(self)

    def cancel(self) -> bool:
        """Cancels the call unless it has ended, and returns whether it is cancelled.

        If the call still waits, the model never sees it.
        """
        self._end(CANCELLED_AND_NOTIFIED, None, None)
        if cancelled := self.cancelled():
            self._channel.cancel(self._number)
        return cancelled

    def _invoke_callbacks(self) -> None:
        """For whoever sets its result from outside."""
        self._announce()

    # ---- Waiting

    def result(self, timeout: float | None = None) -> Any:
        """Returns the result, or raises the call's error.

        After `timeout` seconds it raises `TimeoutError`, and the call goes on.
        """
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Returns the call's error, or `None`. It waits as `result` does."""
        self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout: float | None) -> None:
        """Raises `TimeoutError` unless it has ended."""
        if self._state not in (PENDING, RUNNING):
            return
        waiter = ThreadWaiter()
        try:
            if timeout is None or timeout > 0:
                self._check_wait()
                self._blocked.add(waiter)
                if self._reply is None and not self.done():  # in this order: see `_settle`
                    waiter.wait(timeout)
                self._blocked.discard(waiter)
            self._settle()
        except BaseException:
            self._blocked.discard(waiter)
            if self._reply and not self._channel.forked:
                self._channel.futures.call(self._settle)
            raise
        if not self.done():
            raise TimeoutError

    def _check_wait(self) -> None:
        if (this_thread.inside or self._channel.forked) and not self.done():
            refuse_to_block()
            self._channel.check()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Calls `fn(future)` when the call ends, on a thread that holds up only other callbacks.

        If it has ended already, this thread calls `fn` at once. What `fn` raises is logged.
        """

        def call(_: object) -> None:
            self._channel.callbacks.call(lambda: fn(self))

        if self._call_at_end(call):
            return
        try:
            fn(self)
        except Exception as error:  # The base class would swallow a signal handler's too.
            reraise_interruption(error)
            _log.exception("a future's callback raised")

    def _call_at_end(self, callback: Callable[[Any], object]) -> bool:
        """Whether it is still to end."""
        with self._condition:
            if is_open := self._state in (PENDING, RUNNING):
                self._done_callbacks.append(callback)
            return is_open

    def __await__(self) -> Generator[Any, None, Any]:
        self._check_wait()
        try:
            yield from checkpoint().__await__()
            done = Notifier()
            if self._call_at_end(done.notify):
                yield from done.auntil(lambda: self.done() or None).__await__()
            return self.result()
        except BaseException:
            self.cancel()
            raise
