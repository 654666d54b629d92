"""A link's outgoing messages, in order, without ever blocking the caller.

Beside a busy Python thread every system call costs its thread a switch interval. So messages
gather, and a thread of their own sends all that have gathered in one call. `_lock` guards the
fields; while `_busy` is set, only that thread writes to the socket.
"""

import contextlib
import itertools
import queue
import socket
import threading
from collections import deque

from prefetch._remote import wire
from prefetch._values.layout import Bytes

_MOST_BUFFERS = 1024  # in one system call
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_AT_ONCE = socket.MSG_DONTWAIT | NO_SIGNAL


class Sender:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._lock = threading.Lock()
        self._busy = False
        self._rest: Bytes = b""  # of a frame that the socket would not take at once
        self._messages: wire.Messages = []
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._open = False
        self._thread = threading.Thread(target=self._live, name="prefetch-send", daemon=True)

    @property
    def backlog(self) -> int:
        return len(self._messages)

    def start(self) -> None:
        """Messages given before this have waited for the handshake."""
        self._thread.start()
        self._open = True

    def send(self, message: wire.Message, urgent: bool = False) -> None:
        """An urgent message that is small, and has none before it, is written by its caller."""
        with self._lock:
            if not self._busy:
                if urgent and self._open and len(getattr(message, "data", b"")) < wire.SMALL:
                    self._write_at_once(wire.frames([message])[0])
                    return
                self._busy = True
                self._bell.put(True)
            self._messages.append(message)

    def _write_at_once(self, frame: Bytes) -> None:
        try:
            sent = self._socket.send(frame, _AT_ONCE) if len(frame) <= wire.SMALL else 0
        except OSError:  # full; or gone, which the link's reader finds out
            sent = 0
        if sent < len(frame):
            self._rest, self._busy = frame[sent:], True
            self._bell.put(True)

    def stop(self) -> None:
        """After the socket has been shut down."""
        self._bell.put(False)
        if self._open:
            self._thread.join()
        with self._lock:
            self._open, self._messages = False, []

    def _live(self) -> None:
        with contextlib.suppress(OSError):  # the link's reader finds out why
            while self._bell.get():
                while buffers := self._take():
                    sent = 0
                    while unsent := drop_sent(buffers, sent):
                        sent = self._socket.sendmsg(unsent, (), NO_SIGNAL)

    def _take(self) -> deque[Bytes | memoryview]:
        with self._lock:
            rest, messages = self._rest, self._messages
            self._rest, self._messages, self._busy = b"", [], bool(rest or messages)
        return deque(filter(None, [rest, *wire.frames(messages)]))


def drop_sent(buffers: deque[Bytes | memoryview], sent: int) -> list[Bytes | memoryview]:
    """Remove the first `sent` bytes, and return the buffers for the next system call."""
    while sent and sent >= len(buffers[0]):
        sent -= len(buffers.popleft())
    if sent:
        buffers[0] = memoryview(buffers[0])[sent:]
    return list(itertools.islice(buffers, _MOST_BUFFERS))
