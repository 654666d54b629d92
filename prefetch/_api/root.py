"""What engines and clients have beyond the calls of every handle."""

import abc
from typing import Any

from prefetch._api import updates
from prefetch._api.handle import Handle
from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.loops import checkpoint
from prefetch._data.messages import Reply
from prefetch._system.closing import Closing
from prefetch._system.process import refuse_to_block


class Root(Handle, Closing):
    _dispatcher: Dispatcher | None = None

    @abc.abstractmethod
    def close(self) -> None:
        """Fail what waits with `ClosedError`, and release threads and buffers. Idempotent."""

    def update(self, weights: Any, *, strict: bool = True) -> int:
        """Load a module, state dict or `TensorDict`, whole or not at all. Returns the new version.

        Calls made after it returns see only the new weights. `strict=False` lets either side have
        names that the other lacks, but never allows a wrong shape.
        """
        refuse_to_block()
        dispatcher = self._dispatcher or self._connect().dispatcher
        ticket = dispatcher.command(updates.snapshot(dispatcher, weights, strict, self._ownership))
        return self._updated(dispatcher, ticket.group.until(lambda: ticket.reply))

    async def aupdate(self, weights: Any, *, strict: bool = True) -> int:
        """`update` for asyncio and trio. Cancelling it ends the wait, not the update."""
        refuse_to_block()
        dispatcher = self._dispatcher or (await self._aconnect()).dispatcher
        ticket = dispatcher.command(updates.snapshot(dispatcher, weights, strict, self._ownership))
        await checkpoint()
        return self._updated(dispatcher, await ticket.group.auntil(lambda: ticket.reply))

    def _updated(self, dispatcher: Dispatcher, reply: Reply) -> int:
        """Concludes an update that went through this dispatcher."""
        return updates.version_from(reply, stacklevel=4)
