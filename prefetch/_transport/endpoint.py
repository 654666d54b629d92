"""One end of a connection, the client's or the engine's. Only the library's threads use it.

`send` never waits for the peer. What the socket does not take at once stays in the outbox, for the
I/O thread to `flush` when there is room.
"""

import os
import socket
import stat
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._data.errors import Fault
from prefetch._data.messages import Reply
from prefetch._system.memory import Segment
from prefetch._system.pool import Pool
from prefetch._transport import frames
from prefetch._transport.frames import Coming, Dropped, Messages, ProtocolError, Returned, Unmapped
from prefetch._transport.sharing import Borrower, Lender
from prefetch._transport.sockets import SocketIO, hang_up, has_unread

_UNMAPPED = Fault(
    "RuntimeError",
    "this call's shared memory could not be mapped, for lack of file descriptors or address "
    "space; later calls go over the socket",
)
_TOO_LONG = "this call is larger than the {:,} bytes that a served engine takes at once"
_FOR_THE_ENDPOINT = Returned, Unmapped, Coming, Dropped


class _Frame(msgspec.Struct):
    data: bytes | memoryview  # what is still to be written
    attached: list[Any]  # segments and sockets, whose descriptors go with its first bytes


class Endpoint:
    def __init__(
        self,
        sock: socket.socket,
        pool: Pool,
        on_backlog: Callable[[], object],
        on_return: Callable[[Any], object],
        on_lane: Callable[[socket.socket], None] | None = None,
        longest_frame: int = frames.MAX_FRAME,
        largest_layout: int = frames.MAX_FRAME,
    ) -> None:
        """`on_backlog` asks for a `flush`, and `on_return` for a `return_loans`.

        Only the engine's end has `on_lane`, which takes over the socket of a new lane.
        """
        self.socket = sock
        self.unsent = 0  # bytes in the outbox
        self.lately_lent = 0  # bytes, since the peer was last seen to have read everything
        self.is_connected = True  # A client clears it for the handshake, and frames then wait.
        self.write_error: OSError | None = None  # why it has hung up, if the peer is not the cause
        self._on_backlog, self._on_lane = on_backlog, on_lane
        self.lender, self.borrower = Lender(pool), Borrower(on_return)
        self._io = SocketIO(sock, self._accept)
        expected = frames.TO_ENGINE if on_lane else frames.FROM_ENGINE
        decode = frames.decoder(expected, self.borrower.borrow, largest_layout)
        self._splitter = frames.Splitter(decode, longest_frame)
        self._coming: int | None = None  # the id in the peer's last huge frame
        self._writing = threading.Lock()  # guards the rest, and is never held for a wait
        self._outbox: deque[_Frame] = deque()
        self._can_write = True

    @property
    def loans(self) -> int:
        """How many blocks the peer may still read."""
        return len(self.lender.lent)

    def unread(self) -> int:
        """Returns the bytes that are kept here only because the peer has not read them.

        A loan takes a few bytes in the socket, which can so hold gigabytes' worth. Those that the
        peer has read don't count, since it may keep them for as long as it likes.
        """
        with self._writing:
            if self.lately_lent and self._can_write and (self._outbox or has_unread(self.socket)):
                still_lent = sum(map(len, self.lender.lent.copy().values()))
                self.lately_lent = min(self.lately_lent, still_lent)
            else:
                self.lately_lent = 0
            return self.unsent + self.lately_lent

    # ---- Writing, from any of the library's threads

    def send(self, messages: Messages, lane: socket.socket | None = None) -> None:
        """Sends one frame. With no messages it is a ping, which may take a lane's socket along."""
        data, segments, lent = self._encode(messages)
        frame = _Frame(data, [lane] if lane else segments)
        with self._writing:
            self._outbox.append(frame)
            self.unsent += len(data)
            self.lately_lent += lent
            if len(self._outbox) == 1:  # Otherwise the socket is full, and a flush is asked for.
                self._write_out()
            is_stuck = self._outbox and self._outbox[-1] is frame
        if is_stuck:
            self._on_backlog()

    def return_loans(self) -> None:
        """Gives back those that no frame has carried back meanwhile."""
        if self.borrower.returned:
            self.send([])

    def flush(self) -> bool:
        """Returns whether the outbox is empty now."""
        with self._writing:
            self._write_out()
            return not self._outbox

    def _write_out(self) -> None:
        try:
            while self._can_write and self.is_connected and self._outbox:
                frame = self._outbox[0]
                sent = self._attach(frame) if frame.attached else self._io.write(frame.data)
                self.unsent -= sent
                if sent == len(frame.data):
                    self._outbox.popleft()
                elif sent:
                    frame.data = memoryview(frame.data)[sent:]
                else:
                    return
        except ConnectionError:  # The reader finds that out too, after the peer's last words.
            self._can_write = False
        except OSError as error:  # Nothing can follow half a frame, so the reader must see an end.
            self._can_write, self.write_error = False, error.with_traceback(None)
            hang_up(self.socket)
        if not self._can_write:
            self._drop_the_outbox()

    def _attach(self, frame: _Frame) -> int:
        """Writes the frame's next byte with a descriptor, unless the peer has that already."""
        last, byte, offered = frame.attached[-1], frame.data[:1], self.lender.offered
        is_known = isinstance(last, Segment) and last.inode in offered
        sent = self._io.write(byte) if is_known else self._io.write_descriptor(byte, last.fileno())
        if sent:
            frame.attached.pop()
            if isinstance(last, socket.socket):
                last.close()
            else:
                offered.add(last.inode)
                if self._on_lane:  # An engine with many clients can't spare descriptors for each.
                    last.close_descriptor()
        return sent

    def _drop_the_outbox(self) -> None:
        for frame in self._outbox:
            for each in frame.attached:
                if isinstance(each, socket.socket):
                    each.close()
        self._outbox.clear()
        self.unsent = 0

    def _encode(self, messages: Messages) -> tuple[bytes, list[Segment], int]:
        """Returns one frame, or more if it would be huge; the segments that the peer lacks; and
        the bytes that it lends."""
        if self.borrower.returned:
            messages = [Returned(self.borrower.take_returned()), *messages]
        loans: list[int] = []
        try:
            body, segments = self.lender.encode(messages, loans)
            if len(body) < frames.HUGE:
                lent = sum([len(self.lender.lent.get(n, b"")) for n in loans]) if loans else 0
                return frames.framed(body), segments, lent
            del body
        except MemoryError:
            pass
        self.lender.take_back(loans)
        return frames.framed_apart(messages), [], 0

    # ---- Reading, by one thread at a time

    def receive(self) -> tuple[Messages, bool]:
        """Returns one read's messages, and whether more may be there.

        Raises `Disconnected` or `ProtocolError`.
        """
        data, more = self._io.read()
        messages = self._splitter.feed(data)
        for message in messages:
            if type(message) in _FOR_THE_ENDPOINT or not frames.is_sound(message):
                return [kept for each in messages if (kept := self._examined(each))], more
        return messages, more

    def _accept(self, descriptor: int) -> None:
        if self._on_lane and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            self._on_lane(socket.socket(fileno=descriptor))
        else:
            self.borrower.accept(descriptor)

    def _examined(self, message: Any) -> Any:
        """Returns the message, or `None` if it was for the endpoint itself."""
        if type(message) is Returned:
            self.lender.take_back(message.loans)
        elif type(message) is Unmapped:
            self.lender.peer_can_map = False
        elif type(message) is Coming:
            self._coming = message.id
        elif type(message) is Dropped:
            if self._coming is None:
                raise ProtocolError("a huge frame that was not announced")
            number, self._coming = self._coming, None
            if message.limit:
                return self._refuse(number, Fault("InputError", _TOO_LONG.format(message.limit)))
            return self._refuse(number, Fault.too_large("sample" if self._on_lane else "result"))
        elif frames.is_sound(message):
            return message
        elif not self.borrower.missed:
            raise ProtocolError("a message's sizes don't agree")
        else:
            self.send([Unmapped()])
            return self._refuse(message.id, _UNMAPPED)
        return None

    def _refuse(self, number: int, fault: Fault) -> Reply | None:
        """The engine sends a refusal, and a client takes it for the engine's reply."""
        refusal = Reply(number, fault=fault)
        if not self._on_lane:
            return refusal
        self.send([refusal])
        return None

    def close(self) -> None:
        """Call it once the reading is over, and the pool is closed."""
        hang_up(self.socket)
        with self._writing:  # Otherwise a sender could hit a reused descriptor.
            self._can_write = False
            self._drop_the_outbox()
            self.socket.close()
        self.lender.close()
        self.borrower.close()
