"""One end of a connection, the client's or the engine's.

Any thread may `send`, which never waits for the peer. What the socket does not take at once goes to
the outbox, for the one thread that calls `flush`. While anything is there or being flushed, no
sender writes, so that thread needs no lock. `_sending` only keeps senders from each other.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any, cast

import msgspec

from prefetch._data.errors import Fault
from prefetch._data.messages import Command, Reply, Request
from prefetch._system import process
from prefetch._system.locks import new_reentrant_lock
from prefetch._system.memory import Segment
from prefetch._system.pool import Pool
from prefetch._transport import frames
from prefetch._transport.frames import Messages, ProtocolError, Returned, Unmapped
from prefetch._transport.sharing import Borrower, Lender
from prefetch._transport.sockets import Disconnected, SocketIO

_WHOLE_OR_NOT = 16 << 10  # a socket takes all of a frame this small, or none of it
_MOST_IN_A_FRAME = 256  # messages
_PATIENCE = 0.1  # seconds for a sender that a signal handler may be holding up
_UNMAPPED = Fault(
    "RuntimeError",
    "this call's shared memory could not be mapped, for lack of file descriptors or address "
    "space; later calls go over the socket",
)

Wake = Callable[[Any], object]


class _Frame(msgspec.Struct):
    data: bytes | memoryview  # what is still to be written
    segments: list[Segment]  # whose descriptors go with its first bytes


class Endpoint:
    def __init__(
        self,
        sock: socket.socket,
        expects: Any,
        pool: Pool,
        on_backlog: Wake,
        on_return: Wake,
        blocking: bool = False,
    ) -> None:
        """`on_backlog` asks for a `flush`, and `on_return` for a `return_loans`.

        Nothing is written before the first `flush`, so messages can wait for a handshake.
        """
        self.socket = sock
        self.outbox: deque[Any] = deque()  # frames, and messages that are still to be encoded
        self._on_backlog = on_backlog
        self._lender, self._borrower = Lender(pool), Borrower(on_return)
        self.io = SocketIO(sock, blocking, self._borrower.accept)
        self._splitter = frames.Splitter(frames.decoder(expects, self._borrower.borrow))
        self._sending: Any = new_reentrant_lock()
        self._flushing = True
        self._in_hand: _Frame | None = None
        self._queued = self._flushed = 0  # bytes; the senders count one, and `flush` the other
        self._closed = False

    @property
    def backlogged(self) -> bool:
        return bool(self.outbox) or self._flushing

    @property
    def inside_a_frame(self) -> bool:
        """Whether only the start of the last frame has been read."""
        return bool(self._splitter.rest)

    @property
    def owes_loans(self) -> bool:
        return bool(self._borrower.returned)

    @property
    def unsent(self) -> int:
        """The bytes of urgent messages that the socket has not taken yet."""
        return self._queued - self._flushed

    # ---- Writing

    def send(self, messages: Messages, urgent: bool) -> None:
        """Urgent messages are encoded and written by this thread; others share a later frame."""
        if self._closed:
            return
        if not urgent:
            with self._sending:
                self.outbox += messages
            self._on_backlog(self)
            return
        data, segments = self._encode(messages)
        # Ctrl-C could lose the rest of a frame that the main thread had written in part.
        may_write = len(data) <= _WHOLE_OR_NOT or get_ident() != process.main_thread
        with self._sending:
            sent = 0
            if may_write and not (segments or self.outbox or self._flushing):
                try:
                    if (sent := self.io.write(data)) == len(data):
                        return
                except Disconnected:  # which the reader finds out too
                    return
            self._queued += len(data) - sent
            self.outbox.append(_Frame(memoryview(data)[sent:] if sent else data, segments))
        self._on_backlog(self)

    def return_loans(self) -> None:
        """Those that no frame has carried back meanwhile."""
        if self._borrower.returned and self._sending.acquire(timeout=_PATIENCE):
            try:
                self.send([], urgent=True)
            finally:
                self._sending.release()

    def flush(self) -> bool:
        """Whether all is written. Raises `Disconnected`."""
        self._flushing = True
        while frame := self._in_hand or self._next_frame():
            self._in_hand = frame
            if frame.segments:
                if sent := self.io.write_descriptor(frame.data[:1], frame.segments[-1].descriptor):
                    self._lender.offered.add(frame.segments.pop().inode)
            else:
                sent = self.io.write(frame.data)
            if not sent:
                return False
            self._flushed += sent
            frame.data = memoryview(frame.data)[sent:]
            if not frame.data:
                self._in_hand = None
        self._flushing = False
        return True

    def _next_frame(self) -> _Frame | None:
        if not (outbox := self.outbox):
            return None
        if type(outbox[0]) is _Frame:
            return cast(_Frame, outbox.popleft())
        messages: Messages = []
        while outbox and type(outbox[0]) is not _Frame and len(messages) < _MOST_IN_A_FRAME:
            messages.append(outbox.popleft())
        frame = _Frame(*self._encode(messages))
        self._flushed -= len(frame.data)  # no sender has counted these
        return frame

    def _encode(self, messages: Messages) -> tuple[bytes, list[Segment]]:
        if self._borrower.returned:
            messages = [Returned(self._borrower.settle()), *messages]
        try:
            return frames.framed(frames.encode_without_blocks(messages)), []
        except AttributeError:
            body, segments = self._lender.encode(messages)
        return frames.framed(body), segments

    # ---- Reading, by one thread at a time

    def receive(self) -> tuple[Messages, bool]:
        """One read's messages, and whether more may be there.

        Raises `Disconnected` or `ProtocolError`.
        """
        data, more = self.io.read()
        return self.messages_in(data), more

    def messages_in(self, data: memoryview) -> Messages:
        messages = self._splitter.feed(data)
        for message in messages:
            if type(message) in (Returned, Unmapped) or not frames.is_sound(message):
                return [kept for each in messages if (kept := self._examined(each))]
        return messages

    def _examined(self, message: Any) -> Any:
        """The message, or `None` if it was for the endpoint itself."""
        if type(message) is Returned:
            self._lender.take_back(message.loans)
        elif type(message) is Unmapped:
            self._lender.willing = False
        elif frames.is_sound(message):
            return message
        elif not self._borrower.missed:
            raise ProtocolError("a message's sizes don't agree")
        else:
            refusal = Reply(message.id, fault=_UNMAPPED)
            asked = isinstance(message, (Request, Command))
            self.send([Unmapped(), refusal] if asked else [Unmapped()], urgent=True)
            return None if asked else refusal
        return None

    # ---- The end

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Once its reading and flushing are over, and its pool is closed."""
        self._closed = True
        self.hang_up()
        if self._sending.acquire(timeout=_PATIENCE):  # or a sender could hit a reused descriptor
            self.socket.close()
            self._sending.release()
        self.outbox.clear()
        self._in_hand = None
        self._lender.close()
        self._borrower.close()
