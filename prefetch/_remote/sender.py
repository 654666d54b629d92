"""A link's outgoing frames, in order, without ever blocking the caller.

Beside a busy Python thread every system call costs its thread a switch interval. So frames gather
in `_buffers`, and a thread of their own sends all that have gathered in one call. A buffer stays
in `_buffers` until it is sent; `_lock` makes "nothing is queued, so write directly" one step.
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
        self._buffers: deque[Bytes | memoryview] = deque()
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._open = False
        self._thread = threading.Thread(target=self._live, name="prefetch-send", daemon=True)

    @property
    def backlog(self) -> int:
        return len(self._buffers)

    def start(self) -> None:
        """Frames given before this have waited for the handshake."""
        self._thread.start()
        self._open = True

    def send(self, frame: tuple[Bytes, ...], urgent: bool) -> None:
        with self._lock:
            idle = not self._buffers
            if idle and urgent and self._open and len(frame) == 1 and len(frame[0]) <= wire.SMALL:
                try:
                    sent = self._socket.send(frame[0], _AT_ONCE)
                except OSError:  # full; or gone, which the link's reader finds out
                    sent = 0
                if sent == len(frame[0]):
                    return
                frame = (frame[0][sent:],)
            if idle:
                self._bell.put(True)  # first, so that Ctrl-C can't strand the frame
            self._buffers.extend(frame)

    def stop(self) -> None:
        """After the socket has been shut down."""
        self._bell.put(False)
        if self._open:
            self._thread.join()
        with self._lock:
            self._open = False
            self._buffers = deque(maxlen=0)

    def _live(self) -> None:
        with contextlib.suppress(OSError):  # the link's reader finds out why
            while self._bell.get():
                sent = 0
                while buffers := self._unsent(sent):
                    sent = self._socket.sendmsg(buffers, (), NO_SIGNAL)

    def _unsent(self, sent: int) -> list[Bytes | memoryview]:
        with self._lock:
            return drop_sent(self._buffers, sent)


def drop_sent(buffers: deque[Bytes | memoryview], sent: int) -> list[Bytes | memoryview]:
    """Remove the first `sent` bytes, and return the buffers for the next system call."""
    while sent and sent >= len(buffers[0]):
        sent -= len(buffers.popleft())
    if sent:
        buffers[0] = memoryview(buffers[0])[sent:]
    return list(itertools.islice(buffers, _MOST_BUFFERS))
