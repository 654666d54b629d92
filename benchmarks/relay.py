"""A link on loopback that can be slow, be cut, or swallow everything as a pulled cable does."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Self
from urllib.parse import urlsplit


class Relay:
    def __init__(self, to: str, delay: float = 0.0) -> None:
        """`delay` is in seconds, each way."""
        self.to, self.delay = to, delay
        self.links: list[Link] = []
        self.pulled = False  # for every link, new ones too
        self.holds_requests = False  # for new links, until each is told to let them go
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._join, "127.0.0.1", 0)
        )
        self.address = f"tcp://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def cut(self) -> None:
        for link in self.links:
            self._loop.call_soon_threadsafe(link.cut)

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.links.append(link := Link([writer], self.holds_requests))
        with contextlib.suppress(OSError, asyncio.CancelledError):
            answers, asks = await asyncio.open_connection("127.0.0.1", urlsplit(self.to).port)
            link.writers.append(asks)
            await asyncio.gather(
                self._carry(reader, asks, link.sent, lambda: link.loses_requests, link),
                self._carry(answers, writer, link.received, lambda: link.loses_replies),
            )
        link.cut()

    async def _carry(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        log: bytearray,
        lost: Callable[[], bool],
        may_hold: "Link | None" = None,
    ) -> None:
        on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def take() -> None:
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 20):
                    log.extend(data[: (1 << 16) - len(log)])
                    if not (self.pulled or lost()):
                        on_the_way.put_nowait((time.monotonic() + self.delay, data))
            on_the_way.put_nowait((0, b""))

        async def give() -> None:
            while (parcel := await on_the_way.get())[1]:
                await asyncio.sleep(parcel[0] - time.monotonic())
                while may_hold and may_hold.holds_requests:
                    await asyncio.sleep(0.005)
                writer.write(parcel[1])
            if not (self.pulled or lost()):
                writer.close()

        await asyncio.gather(take(), give())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        async def end() -> None:
            self._server.close()
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Link:
    """One connection, with the first bytes of each direction."""

    def __init__(self, writers: list[asyncio.StreamWriter], holds_requests: bool) -> None:
        self.writers, self.holds_requests = writers, holds_requests
        self.sent, self.received = bytearray(), bytearray()
        self.loses_requests = self.loses_replies = False

    def cut(self) -> None:
        for writer in self.writers:
            writer.transport.abort()
