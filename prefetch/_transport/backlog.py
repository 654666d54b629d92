"""Bounds the memory that a client costs the engine while it does not read its replies.

Once a client is too far behind, the engine pauses its calls, so that no more results are computed.
That leaves the replies that are under way, and those that need no pass. They wait here as they are,
since encoding would copy a cached row for each call that has asked for it.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from prefetch._core.items import Peer
from prefetch._data.messages import Pause, Reply
from prefetch._transport import frames
from prefetch._transport.endpoint import Endpoint

MOST_UNREAD = 64 << 20  # bytes


def bytes_in(messages: list[Any]) -> int:
    """Returns the bytes of the results in these messages."""
    size = 0
    for message in messages:
        if type(message) is Reply:
            for part in message.parts or (message,):
                if rows := part.rows:
                    size += rows.size() if rows.layout.texts else rows.count * rows.layout.row_bytes
    return size


class Backlog:
    """Any of the library's threads may use it."""

    def __init__(
        self,
        endpoint: Endpoint,
        post: Callable[[Peer, Pause | None], None],
        remind: Callable[[], object],
    ) -> None:
        """`remind` asks for a `catch_up` soon, where the socket would give no sign of progress."""
        self.paused: set[Peer] = set()  # the connection, and its lanes
        self._endpoint, self._post, self._remind = endpoint, post, remind
        self._waiting: deque[Any] = deque()
        self._is_closed = False
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def send(self, messages: list[Any], peer: Peer) -> None:
        """Sends them after all earlier ones. If the client is behind, it pauses the peer."""
        endpoint = self._endpoint
        at_most = endpoint.unsent + endpoint.lately_lent + bytes_in(messages)
        if at_most < MOST_UNREAD and not self.paused:
            return self._send_now(messages)
        with self._lock:
            if self._is_closed:
                return
            self._waiting.extend(messages)
            if self._send_what_fits() >= MOST_UNREAD and peer not in self.paused:
                self.paused.add(peer)
                self._post(peer, Pause(True))
        self.catch_up()

    def catch_up(self) -> None:
        """Sends more if the client has read some, and lets its calls go on if it has read most."""
        with self._lock:
            if not self.paused:
                return
            if self._send_what_fits() < MOST_UNREAD // 2:
                while self.paused:
                    self._post(self.paused.pop(), Pause(False))
            elif not self._endpoint.unsent:
                self._remind()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._waiting.clear()
            paused, self.paused = self.paused, set()
        for peer in paused:
            self._post(peer, None)

    def _send_what_fits(self) -> int:
        """Returns the bytes that are unread then. Below the limit, nothing is left waiting."""
        while (unread := self._endpoint.unread()) < MOST_UNREAD and self._waiting:
            # A frame is copied as it is made, so each is kept well below the limit.
            frame, size = [], 0
            while self._waiting and size < min(MOST_UNREAD - unread, MOST_UNREAD // 8):
                frame.append(self._waiting.popleft())
                size += bytes_in(frame[-1:])
            self._send_now(frame)
        return unread

    def _send_now(self, messages: list[Any]) -> None:
        try:
            self._endpoint.send(messages)
        except msgspec.EncodeError:
            for message in messages:
                self._endpoint.send([frames.sendable(message)])
