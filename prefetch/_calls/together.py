"""Waiting for several requests at once. A reply in a request's place is taken as it is."""

from collections.abc import Sequence

from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.loops import checkpoint
from prefetch._calls.waiters import Signal, Ticket
from prefetch._data.messages import Reply, Request
from prefetch._system.process import refuse_to_block, this_thread

Messages = Sequence[Request | Reply]


def call_all(dispatcher: Dispatcher, messages: Messages, timeout: float | None) -> list[Reply]:
    if len(messages) == 1 and type(only := messages[0]) is Request and not this_thread.inside:
        return [dispatcher.call(only, timeout)]
    calls = _Calls(dispatcher, messages)
    try:
        calls.send()
        return calls.arrived.until(calls.replies, timeout)
    except BaseException:
        calls.abandon()
        raise


async def acall_all(dispatcher: Dispatcher, messages: Messages) -> list[Reply]:
    await checkpoint()
    calls = _Calls(dispatcher, messages)
    try:
        calls.send()
        return await calls.arrived.auntil(calls.replies)
    except GeneratorExit:  # collected with its loop, on any thread and at any point
        raise
    except BaseException:
        calls.abandon()
        raise


class _Calls:
    def __init__(self, dispatcher: Dispatcher, messages: Messages) -> None:
        self.arrived = Signal()
        self._dispatcher = dispatcher
        self._requests = [each for each in messages if isinstance(each, Request)]
        self._tickets = [
            Ticket(each.id, self.arrived, each if isinstance(each, Reply) else None)
            for each in messages
        ]
        self._open = [ticket for ticket in self._tickets if ticket.reply is None]

    def send(self) -> None:
        if self._requests:
            refuse_to_block()
        for request, ticket in zip(self._requests, self._open, strict=True):
            self._dispatcher.send(request, ticket, request is self._requests[-1])

    def replies(self) -> list[Reply] | None:
        while self._open and self._open[-1].reply:
            self._open.pop()
        return None if self._open else [each.reply for each in self._tickets if each.reply]

    def abandon(self) -> None:
        for ticket in self._open:
            self._dispatcher.abandon(ticket.id)
