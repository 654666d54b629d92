"""One end of a connection, the client's or the engine's.

Any thread may `send`, which never waits. What the socket does not take at once goes to the outbox,
for the one thread that calls `flush`. Whoever may leave a frame half written holds `_writing`. The
main thread never does, since a signal handler could stop it there: it writes a frame whole or not.
"""

import contextlib
import os
import socket
import stat
import threading
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any, cast

import msgspec

from prefetch._data.errors import Fault
from prefetch._data.messages import Reply
from prefetch._system import process
from prefetch._system.memory import Segment
from prefetch._system.pool import Pool
from prefetch._system.signals import reraise_interruption
from prefetch._transport import frames
from prefetch._transport.frames import Coming, Dropped, Messages, ProtocolError, Returned, Unmapped
from prefetch._transport.sharing import Borrower, Lender
from prefetch._transport.sockets import Disconnected, SocketIO

_MOST_IN_A_FRAME = 256  # messages
_PATIENCE = 0.1  # seconds for a sender that a finalizer may be holding up
_UNMAPPED = Fault(
    "RuntimeError",
    "this call's shared memory could not be mapped, for lack of file descriptors or address "
    "space; later calls go over the socket",
)

_TOO_LONG = "this call is larger than the {:,} bytes that a served engine takes at once"

_FOR_THE_ENDPOINT = Returned, Unmapped, Coming, Dropped

Wake = Callable[[Any], object]


class _Frame(msgspec.Struct):
    data: bytes | memoryview  # what is still to be written
    attached: list[Any]  # segments and sockets, whose descriptors go with its first bytes


class Endpoint:
    def __init__(
        self,
        sock: socket.socket,
        expects: Any,
        pool: Pool,
        on_backlog: Wake,
        on_return: Wake,
        blocking: bool = False,
        limits: tuple[int, int] = (frames.MAX_FRAME, frames.MAX_FRAME),
        on_lane: Callable[[socket.socket], None] | None = None,
    ) -> None:
        """`on_backlog` asks for a `flush`, and `on_return` for a `return_loans`.

        Nothing is written before the first `flush`, so messages can wait for a handshake. The
        `limits` are the bytes of a frame that it takes, and of a layout.
        """
        self.socket = sock
        self.outbox: deque[Any] = deque()  # frames, and messages that are still to be encoded
        self._serves = expects is frames.TO_ENGINE
        self._on_backlog, self._on_lane = on_backlog, on_lane
        self._lender, self._borrower = Lender(pool), Borrower(on_return)
        self.io = SocketIO(sock, blocking, self._accept)
        self._splitter = frames.Splitter(
            frames.decoder(expects, self._borrower.borrow, limits[1]), limits[0]
        )
        self._writing = threading.Lock()
        self._flushing = True  # while set, only `flush` writes: a frame may be half written
        self._in_hand: _Frame | None = None
        self._queued: dict[int, int] = {}  # bytes, by the thread that queued them
        self._flushed = 0
        self._coming: int | None = None  # the id in the peer's last huge frame
        self._hung_up = self._closed = False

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
    def loans(self) -> int:
        """How many blocks the peer may still read."""
        return len(self._lender.lent)

    @property
    def unsent(self) -> int:
        """The bytes of urgent messages that the socket has not taken yet."""
        return sum(self._queued.copy().values()) - self._flushed

    # ---- Writing

    def send(self, messages: Messages, urgent: bool) -> None:
        """Urgent messages are encoded and written by this thread; others share a later frame."""
        if self._closed:
            return
        if urgent and get_ident() != process.main_thread:
            done = self._write_or_queue(_Frame(*self._encode(messages)))
        elif not (done := urgent and not self.outbox and self._write_whole(messages)):
            self.outbox.extend(messages)
        if not done:
            self._on_backlog(self)

    def hand_over(self, sock: socket.socket) -> None:
        """Give the peer its end of a lane, with a ping. Not on the main thread."""
        self._count(frame := _Frame(frames.framed(frames.encode([])), [sock]))
        self.outbox.append(frame)
        with contextlib.suppress(Disconnected):  # which the reader finds out too
            if not self.flush():
                self._on_backlog(self)

    def _write_whole(self, messages: Messages) -> bool:
        if not self.io.writes_whole:
            return False
        loans: list[int] = []
        outcome: list[int] = []
        try:
            body, segments = self._lender.encode(messages, loans)
            if not segments:
                self.io.write_whole(frames.framed(body), outcome)
        finally:
            written = outcome != [] and outcome[0] > 0
            if loans and not written:
                self._lender.take_back(loans)
        return written

    def _write_or_queue(self, frame: _Frame) -> bool:
        """Whether all is written."""
        if not (frame.attached or self.outbox) and self._writing.acquire(False):
            try:
                if not self._flushing:
                    self.io.allow_whole_writes(False)
                    if (sent := self.io.write(frame.data)) == len(frame.data):
                        self.io.allow_whole_writes(True)
                        return True
                    frame.data = memoryview(frame.data)[sent:]
                    self._count(frame)
                    self._in_hand, self._flushing = frame, True
                    return False
            except Disconnected:  # which the reader finds out too
                return True
            finally:
                self._writing.release()
        self._count(frame)
        self.outbox.append(frame)
        return False

    def _count(self, frame: _Frame) -> None:
        self._queued[get_ident()] = self._queued.get(get_ident(), 0) + len(frame.data)

    def return_loans(self) -> None:
        """Those that no frame has carried back meanwhile."""
        if self._borrower.returned:
            self.send([], urgent=True)

    def flush(self) -> bool:
        """Whether all is written. Raises `Disconnected`."""
        if not self._writing.acquire(timeout=_PATIENCE):
            if self._hung_up:
                raise Disconnected
            return False
        try:
            self._flushing = True
            self.io.allow_whole_writes(False)
            while frame := self._in_hand or self._next_frame():
                self._in_hand = frame
                if not self._write_some(frame):
                    return False
                if not frame.data:
                    self._in_hand = None
            self._flushing = False
            self.io.allow_whole_writes(True)
            return True
        finally:
            self._writing.release()

    def _write_some(self, frame: _Frame) -> int:
        if not frame.attached:
            sent = self.io.write(frame.data)
        elif sent := self.io.write_descriptor(frame.data[:1], frame.attached[-1].fileno()):
            if isinstance(last := frame.attached.pop(), Segment):
                self._lender.offered.add(last.inode)
            else:
                last.close()
        self._flushed += sent
        frame.data = memoryview(frame.data)[sent:]
        return sent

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
        """One frame, or more if it would be huge."""
        if self._borrower.returned:
            messages = [Returned(self._borrower.settle()), *messages]
        loans: list[int] = []
        try:
            body, segments = self._lender.encode(messages, loans)
            if len(body) < frames.HUGE:
                return frames.framed(body), segments
            del body
        except MemoryError:
            pass
        self._lender.take_back(loans)
        return frames.framed_apart(messages), []

    # ---- Reading, by one thread at a time

    def receive(self) -> tuple[Messages, bool]:
        """One read's messages, and whether more may be there.

        Raises `Disconnected` or `ProtocolError`.
        """
        data, more = self.io.read()
        return self.messages_in(data), more

    def _accept(self, descriptor: int) -> None:
        if self._on_lane and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            self._on_lane(socket.socket(fileno=descriptor))
        else:
            self._borrower.accept(descriptor)

    def messages_in(self, data: memoryview) -> Messages:
        messages = self._splitter.feed(data)
        for message in messages:
            if type(message) in _FOR_THE_ENDPOINT or not frames.is_sound(message):
                return [kept for each in messages if (kept := self._examined(each))]
        return messages

    def _examined(self, message: Any) -> Any:
        """The message, or `None` if it was for the endpoint itself."""
        if type(message) is Returned:
            self._lender.take_back(message.loans)
        elif type(message) is Unmapped:
            self._lender.willing = False
        elif type(message) is Coming:
            self._coming = message.id
        elif type(message) is Dropped:
            if self._coming is None:
                raise ProtocolError("a huge frame that was not announced")
            number, self._coming = self._coming, None
            what = "sample" if self._serves else "result"
            fault = Fault("InputError", _TOO_LONG.format(message.limit))
            return self._refuse(
                Reply(number, fault=fault if message.limit else Fault.too_large(what))
            )
        elif frames.is_sound(message):
            return message
        elif not self._borrower.missed:
            raise ProtocolError("a message's sizes don't agree")
        else:
            self.send([Unmapped()], urgent=True)
            return self._refuse(Reply(message.id, fault=_UNMAPPED))
        return None

    def _refuse(self, refusal: Reply) -> Reply | None:
        if not self._serves:
            return refusal
        self.send([refusal], urgent=True)
        return None

    # ---- The end

    def hang_up(self) -> None:
        self._hung_up = True
        try:
            self.socket.shutdown(socket.SHUT_RDWR)
        except OSError as error:
            reraise_interruption(error)

    def close(self) -> None:
        """Once its reading and flushing are over, and its pool is closed."""
        self._closed = True
        self.hang_up()
        if self._writing.acquire(timeout=_PATIENCE):  # or a sender could hit a reused descriptor
            self._flushing = True
            self.io.allow_whole_writes(False)
            self.socket.close()
            self._writing.release()
        for frame in [self._in_hand, *self.outbox.copy()]:
            for each in frame.attached if type(frame) is _Frame else ():
                if isinstance(each, socket.socket):
                    each.close()
        self.outbox.clear()
        self._in_hand = None
        self._lender.close()
        self._borrower.close()
