"""`aclose`, `with` and `async with`, for whatever has a `close`."""

import abc
from collections.abc import Callable
from typing import Any, Self


async def shielded(function: Callable[..., object], *arguments: Any) -> None:
    import anyio.to_thread

    with anyio.CancelScope(shield=True):
        await anyio.to_thread.run_sync(function, *arguments, limiter=anyio.CapacityLimiter(1))


class ClosedByWith(abc.ABC):
    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Closing(ClosedByWith):
    """For a `close` that may block, and so must stay off an event loop."""

    async def aclose(self) -> None:
        """`close` for asyncio and trio. It finishes even in a task that is being cancelled."""
        await shielded(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
