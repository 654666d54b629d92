"""Serves openpi's websocket protocol, on a thread with an event loop of its own.

To the engine, each robot is one more asyncio task of the process that called `serve`.
"""

import asyncio
import hmac
import logging
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from time import perf_counter
from typing import Any

from prefetch._calls.waiters import call_on_loop
from prefetch._data import openpi as codec
from prefetch._data.errors import InputError, ModelError
from prefetch._system import process
from prefetch._system.threads import Thread
from prefetch._transport.address import NO_KEY, key_of
from prefetch._transport.connection import LONGEST_FRAME
from prefetch._transport.sockets import MOST_HANDSHAKES, PATIENCE, hang_up, tune

try:
    from websockets import CloseCode, ConnectionClosed, Request, Response
    from websockets.asyncio.server import ServerConnection, serve
except ImportError as error:
    raise ImportError(
        'a ws:// or wss:// address needs websockets: pip install "torch-prefetch[openpi]"'
    ) from error

_FAREWELL = 1.0  # seconds for slow robots to read their last answers
_log = logging.getLogger("prefetch")
# websockets would log a traceback for each stranger at the port, and for debugging, each key.
_UNHEARD = logging.Logger("websockets", logging.CRITICAL + 1)


class _Listener(socket.socket):
    """asyncio accepts through this, which is the one place that sees each socket from its start."""

    def __init__(self, bound: socket.socket) -> None:
        with process.no_fork:
            super().__init__(fileno=bound.detach())
            process.closed_by_fork.add(self)
        self.in_handshake: list[socket.socket] = []  # the oldest first

    def accept(self) -> tuple[socket.socket, Any]:
        with process.no_fork:
            sock, peer = super().accept()
            process.closed_by_fork.add(sock)
        tune(sock)
        self.in_handshake = [each for each in (*self.in_handshake, sock) if each.fileno() >= 0]
        self.dismiss(keep=MOST_HANDSHAKES)
        return sock, peer

    def admit(self, descriptor: int) -> None:
        self.in_handshake = [each for each in self.in_handshake if each.fileno() != descriptor]

    def dismiss(self, keep: int) -> None:
        while len(self.in_handshake) > keep:
            hang_up(self.in_handshake.pop(0))


class OpenpiServer:
    def __init__(
        self,
        context: ssl.SSLContext | None,
        key: bytes,
        greeting: bytes,
        listener: socket.socket,
        infer: Callable[[Any], Awaitable[Any]],
    ) -> None:
        if context and context.protocol == ssl.PROTOCOL_TLS_SERVER:
            # openpi's client reads TLS on one thread while it writes on another, and now and then
            # hangs if a session ticket arrives meanwhile. It never resumes a session anyway.
            context.num_tickets = 0
        self._listener, self._context, self._key = _Listener(listener), context, key
        self._greeting, self._infer = greeting, infer
        self._idle: set[asyncio.Task[None]] = set()  # the tasks of the robots that have no call
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(lambda _, event: _log.debug("%s", event["message"]))
        # These two are set by cancelling them, which may be done twice.
        self._stopped, self._cut = self._loop.create_future(), self._loop.create_future()
        process.fork_aware.add(self)
        self._thread = Thread("prefetch-openpi", self._run, inside=None)
        self._thread.start()

    def stop(self) -> None:
        """Takes no more robots or observations, but answers those that it has. It never blocks."""
        call_on_loop(self._loop, self._stopped.cancel)

    def close(self) -> None:
        """Cancels the calls too, and returns once the port is free."""
        self.stop()
        call_on_loop(self._loop, self._cut.cancel)
        self.join()

    def join(self, timeout: float | None = None) -> None:
        if threading.get_ident() != self._thread.ident:  # A finalizer may run on that thread.
            self._thread.join(timeout)

    def _after_fork(self) -> None:
        # If they were collected, the parent's tasks would run their clean-up in the child.
        process.keep_forever(self)

    # ---- The server's thread

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner, self._listener:
            runner.run(self._listen())

    async def _listen(self) -> None:
        server = await serve(
            self._attend,
            sock=self._listener,
            ssl=self._context,
            process_request=self._screen,
            open_timeout=PATIENCE,
            max_size=LONGEST_FRAME,
            max_queue=1,  # A robot that sends ahead has to wait, as one that does not read has to.
            compression=None,
            ping_interval=None,  # A robot may stall for any time. TCP's keep-alive finds the dead.
            server_header=None,
            logger=_UNHEARD,
        )
        # Not as `backlog`, which is also how often asyncio tries in vain when out of descriptors.
        self._listener.listen(socket.SOMAXCONN)
        await asyncio.wait([self._stopped])
        # websockets would stop listening only later, and leave whoever came meanwhile unanswered.
        server.server.close()
        server.close(close_connections=False)
        self._listener.dismiss(keep=0)
        for talk in self._idle:
            talk.cancel()
        await server.wait_closed()

    def _screen(self, robot: ServerConnection, request: Request) -> Response | None:
        """Answers a request that is not to become a websocket."""
        if "Origin" in request.headers:  # Any page that a user visits could reach loopback.
            return robot.respond(HTTPStatus.FORBIDDEN, "requests from a browser are refused\n")
        if request.path.partition("?")[0] == "/healthz":
            return robot.respond(HTTPStatus.OK, "OK\n")
        kind, _, given = ",".join(request.headers.get_all("Authorization")).partition(" ")
        is_right = hmac.compare_digest(key_of(given.encode(errors="surrogatepass")), self._key)
        if self._key != NO_KEY and not (kind == "Api-Key" and is_right):
            return robot.respond(HTTPStatus.UNAUTHORIZED, "api_key must be the engine's secret\n")
        return None

    async def _attend(self, robot: ServerConnection) -> None:
        """Lasts as long as the connection. A robot that leaves takes its call back."""
        self._listener.admit(robot.transport.get_extra_info("socket").fileno())
        talk, gone = map(asyncio.create_task, [self._talk(robot), robot.wait_closed()])
        await asyncio.wait([talk, gone, self._cut], return_when=asyncio.FIRST_COMPLETED)
        talk.cancel()
        # Closing waits until all has been written, which for a robot that does not read is never.
        bye = asyncio.create_task(robot.close(CloseCode.GOING_AWAY, "the server has stopped"))
        unread = PATIENCE if robot.transport.get_write_buffer_size() else 0
        await asyncio.wait([bye, self._cut], timeout=unread, return_when=asyncio.FIRST_COMPLETED)
        if not (await asyncio.wait([bye], timeout=_FAREWELL))[0]:
            robot.transport.abort()

    async def _talk(self, robot: ServerConnection) -> None:
        task: Any = asyncio.current_task()
        reply: str | bytes = self._greeting
        arrival, timing = 0.0, dict[str, float]()
        try:
            while not self._stopped.done():
                self._idle.add(task)
                await robot.send(reply)
                if arrival:
                    timing["prev_total_ms"] = 1e3 * (perf_counter() - arrival)
                frame = await robot.recv()
                self._idle.discard(task)
                arrival = perf_counter()
                reply = await self._answer(frame, timing)
            async with asyncio.timeout(PATIENCE):
                await robot.send(reply)
        except (ConnectionClosed, TimeoutError):
            pass
        finally:
            self._idle.discard(task)

    async def _answer(self, frame: str | bytes, timing: dict[str, float]) -> str | bytes:
        """Returns text for an error. The client raises that, and may then go on."""
        try:
            if isinstance(frame, str):
                raise InputError("an observation must be a binary frame of MessagePack, not text")
            observation, start = codec.decode(frame), perf_counter()
            result = await self._infer(observation)
            timing["infer_ms"] = 1e3 * (perf_counter() - start)
            result = result if isinstance(result, Mapping) else {"actions": result}
            return codec.encode({**result, "server_timing": timing})
        except Exception as error:
            if isinstance(error, ModelError):  # Nobody else will see its traceback.
                _log.warning("a robot's call failed: %s\n%s", error, error.traceback)
            message = str(error).partition("Traceback (most recent call last)")[0].rstrip()
            return f"{type(error).__name__}: {message}".encode(errors="backslashreplace").decode()
