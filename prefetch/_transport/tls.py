"""TLS, as tunnels between asyncio's own TLS and plain sockets. One thread runs them all.

So endpoints keep their own system calls. And a context, which can't be pickled, stays in the
process that made it, even if the engine is in another.
"""

import asyncio
import concurrent.futures
import contextlib
import select
import socket
import ssl
import threading
from collections.abc import Coroutine
from typing import Any

from prefetch._system import process
from prefetch._system.threads import Thread
from prefetch._transport.sockets import MOST_HANDSHAKES, PATIENCE, hang_up, tune

_CHUNK = 256 << 10
_FAREWELL = 1.0  # seconds for a peer to read a tunnel's last bytes

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _Loop:
    """An event loop that runs for as long as it has jobs."""

    def __init__(self) -> None:
        self._reset()
        process.after_fork(self._after_fork)

    def _after_fork(self) -> None:
        # If they were collected, the parent's tasks would run their clean-up in the child.
        process.keep_forever((self._loop, self._jobs))
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()  # The main thread never takes it.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._jobs: set[object] = set()  # asyncio keeps only weak references to its tasks

    def run(self, job: Coroutine[Any, Any, None]) -> concurrent.futures.Future[None]:
        with self._lock:
            if self._loop is None:
                loop = asyncio.SelectorEventLoop()
                Thread("prefetch-tls", lambda: self._serve(loop)).start()
                self._loop = loop
            future = asyncio.run_coroutine_threadsafe(job, self._loop)
            self._jobs.add(future)
        future.add_done_callback(self._finished)
        return future

    @staticmethod
    def _serve(loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.closing(loop):
            loop.run_forever()
            loop.run_until_complete(asyncio.sleep(0))  # Transports close their sockets a turn late.

    def _finished(self, future: object) -> None:
        with self._lock:
            self._jobs.discard(future)
            if self._loop and not self._jobs:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._loop = None


_loop = _Loop()


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    while data := await source.read(_CHUNK):
        sink.write(data)
        await sink.drain()


async def _outlast(plain: socket.socket) -> None:
    """Returns soon after its other end has hung up, which a full tunnel would never read."""
    hang_ups = select.poll()
    hang_ups.register(plain, select.POLLHUP)
    while not hang_ups.poll(0):
        await asyncio.sleep(_FAREWELL)
    await asyncio.sleep(_FAREWELL)


async def _tunnel(secure: Streams, plain: socket.socket, errors: list[BaseException]) -> None:
    """Carries bytes both ways until either side ends. `errors` gets the reason, if there is one."""
    writers = [secure[1]]
    try:
        reader, writer = await asyncio.open_connection(sock=plain, limit=_CHUNK)
        writers.append(writer)
        jobs = _carry(secure[0], writer), _carry(reader, secure[1]), _outlast(plain)
        tasks = list(map(asyncio.create_task, jobs))
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        errors += [end for end in ends if isinstance(end, ssl.SSLError)]
    finally:
        for each in writers:
            each.close()
        closings = asyncio.gather(*[each.wait_closed() for each in writers], return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(closings, _FAREWELL)
        for each in writers:
            each.transport.abort()


# ---- The client's side


def wrap(
    sock: socket.socket, context: ssl.SSLContext, host: str, patience: float, alerts: list[Any]
) -> socket.socket:
    """Takes a connected socket over, and returns a plain one that leads through TLS to its peer.

    Blocks for the handshake, and raises `OSError`. TLS 1.3 may refuse a client even after that.
    The plain socket then just ends, and `alerts` has the reason.
    """
    with process.no_fork:
        near, far = socket.socketpair()
        for each in near, far:
            process.closed_by_fork.add(each)
    ready: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def connect() -> None:
        with sock, far:
            try:
                async with asyncio.timeout(patience):
                    secure = await asyncio.open_connection(
                        sock=sock, ssl=context, server_hostname=host, limit=_CHUNK
                    )
            except Exception as error:
                near.close()
                ready.set_exception(error)
                return
            ready.set_result(None)
            await _tunnel(secure, far, alerts)

    _loop.run(connect())
    ready.result()
    return near


# ---- The engine's side


class _ContextWithAlerts:
    """asyncio drops the alert that would tell a client why its handshake fails. This sends it."""

    def __init__(self, context: ssl.SSLContext, sock: socket.socket) -> None:
        self._context, self._socket = context, sock

    def wrap_bio(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, **options: Any) -> Any:
        tls: Any = self._context.wrap_bio(incoming, outgoing, **options)
        do_handshake = tls.do_handshake

        def with_its_alert() -> None:
            try:
                do_handshake()
            except ssl.SSLError as error:
                if not isinstance(error, ssl.SSLWantReadError):
                    with contextlib.suppress(OSError):
                        self._socket.send(outgoing.read())
                raise
            del tls.do_handshake  # which would keep it alive

        tls.do_handshake = with_its_alert
        return tls


class TlsListener:
    """Accepts TLS, and leads each connection to the engine's socket at `path`."""

    def __init__(self, listener: socket.socket, context: ssl.SSLContext, path: str) -> None:
        self._listener, self._context, self._path = listener, context, path
        self._in_handshake: dict[socket.socket, None] = {}  # the oldest first
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        listener.setblocking(False)
        self._job = _loop.run(self._listen())

    def stop(self) -> None:
        """The tunnels that are open end with the engine's side of them."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._stopped.set_result(None)

    def join(self) -> None:
        """Returns once the port is free."""
        self._job.result()

    async def _listen(self) -> None:
        loop, stopped = asyncio.get_running_loop(), asyncio.wrap_future(self._stopped)
        with self._listener:
            while not stopped.done():
                # Not `create_server`, which accepts where a fork could inherit a socket unnoticed.
                readable = loop.create_future()
                loop.add_reader(self._listener, readable.cancel)
                await asyncio.wait([readable, stopped], return_when=asyncio.FIRST_COMPLETED)
                loop.remove_reader(self._listener)
                try:
                    self._accept()
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError:  # No descriptor is left, so the oldest handshake makes way.
                    self._dismiss(keep=len(self._in_handshake) - 1)
                    await asyncio.sleep(0.01)
        self._dismiss(keep=0)

    def _accept(self) -> None:
        with process.no_fork, contextlib.ExitStack() as undo:
            sock = undo.enter_context(self._listener.accept()[0])
            plain = undo.enter_context(socket.socket(socket.AF_UNIX))
            for each in sock, plain:
                process.closed_by_fork.add(each)
                each.setblocking(False)
                tune(each)
            undo.pop_all()
        self._dismiss(keep=MOST_HANDSHAKES - 1)
        self._in_handshake[sock] = None
        _loop.run(self._serve(sock, plain))

    async def _serve(self, sock: socket.socket, plain: socket.socket) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_CHUNK)
        context: Any = _ContextWithAlerts(self._context, sock)
        with sock, plain, contextlib.suppress(OSError):
            try:
                transport, protocol = await loop.connect_accepted_socket(
                    lambda: asyncio.StreamReaderProtocol(reader),
                    sock,
                    ssl=context,
                    ssl_handshake_timeout=PATIENCE,
                )
            finally:
                self._in_handshake.pop(sock, None)
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            plain.connect_ex(self._path)  # If the engine has gone, the tunnel ends at once.
            await _tunnel((reader, writer), plain, [])

    def _dismiss(self, keep: int) -> None:
        while len(self._in_handshake) > max(keep, 0):
            del self._in_handshake[oldest := next(iter(self._in_handshake))]
            hang_up(oldest)
