"""A client's second connection, on which one blocked caller at a time sends and receives by itself.

That saves waking the receiving thread, which is much of what a lone caller's call costs. After any
trouble the shortcut is shut, and the main connection takes the request.
"""

import contextlib
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from prefetch._data.layout import Layout
from prefetch._data.messages import Reply, Request
from prefetch._data.rows import Rows
from prefetch._system.pool import LARGE, Pool
from prefetch._system.signals import SIGNAL_DELAY
from prefetch._transport import frames
from prefetch._transport.endpoint import Endpoint, Wake
from prefetch._transport.sockets import Disconnected
from prefetch._transport.templates import FrameTemplate
from prefetch._transport.version_page import VersionPage

_LAST_REPLY = 1.0  # seconds for a caller to finish reading from an engine that has ended
_LARGEST_SAMPLE = 16 << 20  # bytes; the last one may stay lent until the next call
_HANDSHAKE = 2.0  # seconds; an engine that is out of descriptors never answers
_SLICE = int(SIGNAL_DELAY * 1000)  # milliseconds of one poll
_PING = frames.framed(frames.encode([]))


class Route(Protocol):
    """A way to an engine's server."""

    @property
    def local(self) -> bool:
        """Whether memory can be shared."""

    @property
    def pings(self) -> bool:
        """Whether the engine answers them."""

    def new_socket(self) -> socket.socket: ...

    def enter(
        self, sock: socket.socket, given_up: Callable[[], bool] = ..., /
    ) -> VersionPage | None:
        """Connects, and shakes hands. Raises `OSError`."""


class _Routine(NamedTuple):
    """The frames of a call that a client keeps repeating, with its reply's layout and version."""

    request: FrameTemplate
    reply: FrameTemplate
    layout: Layout
    version: int


class Shortcut:
    def __init__(self, route: Route | None, pool: Pool, wake: Wake) -> None:
        """Without a route it never opens. `wake` asks for a `return_loans`, and a look at
        `replaceable`.
        """
        self._route = route
        self.open = False
        self.replaceable = False  # Ctrl-C has shut it
        # Ids on the main connection. A call that overtook its own hint would be computed alone.
        self.last_hint = self.last_answered = -1
        self._wake = wake
        self._kind: object = None  # of the last request
        self._outcome: object = None
        self._routine: _Routine | None = None
        sock = route.new_socket() if route else socket.socket(socket.AF_UNIX)
        no_backlog = id  # does nothing, since whoever sends here also flushes
        self.endpoint = Endpoint(sock, frames.FROM_ENGINE, pool, no_backlog, wake, blocking=True)
        # A lock, whose holder is under the key 0. Releasing it is no call, so Ctrl-C can't stop it.
        self._users: dict[int, object] = {}
        self._finished = False
        # A thread that slept in the read itself would also wake when the engine took its request.
        self._readable = select.poll()

    def connect(self) -> None:
        if (route := self._route) is None:
            return
        sock = self.endpoint.socket
        with contextlib.suppress(OSError, Disconnected):
            sock.settimeout(_HANDSHAKE)
            if page := route.enter(sock):
                page.close()
            sock.settimeout(None)
            if route.pings:
                patience = struct.pack("ll", int(frames.SILENCE), 0)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
            self._readable.register(sock, select.POLLIN)
            self.endpoint.send([frames.Subscribe(updates=False, logs=False)], urgent=False)
            self.open = self.endpoint.flush()

    def exchange(self, request: Request) -> Reply | None:
        """Every request here has the id 0."""
        rows, keys = request.rows, [request.step] if request.step else request.keys
        flags = request.independent, request.batched, request.by_proxy
        kind = rows.layout, rows.count, flags, list(map(len, keys)) if keys else None
        # A session lasts as long as the connection that brought its initial state.
        if rows.count * rows.layout.row_bytes > _LARGEST_SAMPLE or request.initial or request.first:
            return None
        if not self.open or self.last_hint > self.last_answered:
            return None
        endpoint, users = self.endpoint, self._users
        try:
            if users.setdefault(0, request) is not request or not self.open:
                return None
            self.open = False  # until the reply is read, so that no later call can get it
            routine = self._routine if kind == self._kind else None
            if routine:
                endpoint.io.write_all(routine.request.fill([*rows.leaves, *(keys or ())]))
            else:
                endpoint.send([replace(request, id=0)], False)
                if not endpoint.flush():
                    raise Disconnected
            if not self._readable.poll(_SLICE):
                self._wait()
            data, _ = endpoint.io.read()
            if routine and (leaves := routine.reply.blanks_of(data)):
                reply = Reply(0, Rows(routine.layout, rows.count, leaves), routine.version)
            else:
                reply = self._decoded(data)
                self._learn(kind, request, reply)
            self.open = True
            return reply
        except Disconnected:
            endpoint.hang_up()
            return None
        except BaseException:
            if users.get(0) is request and not self.open:
                endpoint.hang_up()  # which cancels the request
                self.replaceable = not endpoint.loans  # the engine may still be reading those
                self._wake(True)
            raise
        finally:
            if 0 in users and users[0] is request:
                del users[0]
                if self._finished:
                    endpoint.close()

    def return_loans(self) -> None:
        if self.open and self.endpoint.owes_loans and self._users.setdefault(0, self) is self:
            with contextlib.suppress(Disconnected):
                self.endpoint.return_loans()
                self.endpoint.flush()
            del self._users[0]

    def _decoded(self, data: memoryview) -> Reply:
        messages = self.endpoint.messages_in(data)
        replies = [message for message in messages if type(message) is Reply]
        while not replies:
            self._wait()
            replies = [each for each in self.endpoint.receive()[0] if type(each) is Reply]
        return replies[0]

    def _wait(self) -> None:
        """Until there is something to read. This connection alone may be lost, as in a router."""
        pinged, unanswered = time.monotonic(), 0
        while not (self._readable.poll(_SLICE) or self._finished):
            if self._route and self._route.pings and time.monotonic() > pinged + frames.PING_EVERY:
                if unanswered * frames.PING_EVERY >= frames.SILENCE:
                    raise Disconnected
                self.endpoint.io.write_all(_PING)
                pinged, unanswered = time.monotonic(), unanswered + 1

    def _learn(self, kind: object, request: Request, reply: Reply) -> None:
        """Only from the second of two calls alike, since that takes longer than a call."""
        asked, answer = request.rows, reply.rows
        keys = [request.step] if request.step else request.keys or []
        outcome = answer and (answer.layout, reply.version)
        repeated = (kind, outcome) == (self._kind, self._outcome)
        self._kind, self._outcome, self._routine = kind, outcome, None
        if not (repeated and answer) or self.endpoint.inside_a_frame:
            return
        sent, received = list(map(len, [*asked.leaves, *keys])), list(map(len, answer.leaves))
        if min(sent + received) == 0 or max(sum(sent), sum(received)) >= LARGE:
            return
        leaves = len(asked.leaves)

        def build_request(blanks: list[bytes]) -> Request:
            rows = Rows(asked.layout, asked.count, tuple(blanks[:leaves]))
            if request.step:
                return replace(request, id=0, rows=rows, step=blanks[-1])
            return replace(request, id=0, rows=rows, keys=blanks[leaves:] or None)

        def build_reply(blanks: list[bytes]) -> Reply:
            return Reply(0, Rows(answer.layout, answer.count, tuple(blanks)), reply.version)

        templates = FrameTemplate(build_request, sent), FrameTemplate(build_reply, received)
        self._routine = _Routine(*templates, answer.layout, reply.version)

    def finish(self) -> None:
        """Let a caller read the reply that may be on its way, and take no other."""
        deadline = time.monotonic() + _LAST_REPLY
        while self._users.setdefault(0, self) is not self and time.monotonic() < deadline:
            time.sleep(0.001)
        self._finished = True
        self.endpoint.hang_up()

    def close(self) -> None:
        """A caller that a signal handler holds up has yet to read its reply, and then closes it."""
        if self._users.setdefault(0, self) is self:
            self.endpoint.close()
