"""One client as the server sees it. Only the holder of the server's lock reads or flushes."""

import resource
import socket
from collections.abc import Callable

import msgspec

from prefetch._core.core import Core
from prefetch._data.messages import Reply, Request
from prefetch._system.pool import Pool
from prefetch._transport import frames
from prefetch._transport.endpoint import Endpoint
from prefetch._transport.sockets import Disconnected

_MOST_UNREAD = 64 << 20  # bytes of replies, beyond which a client's next requests are left unread
_MOST_READS = 16  # from one client before the others get a turn

Notify = Callable[["Connection"], None]


class Connection:
    def __init__(
        self, sock: socket.socket, core: Core, on_backlog: Notify, on_return: Notify
    ) -> None:
        self.wants_updates, self.wants_logs = True, False
        self._core = core
        self._pool = Pool(shared=True)  # its own, since a client can write to all of it
        self.endpoint = Endpoint(
            sock,
            frames.TO_ENGINE,
            self._pool,
            lambda _: on_backlog(self),
            lambda _: on_return(self),
        )
        self.endpoint.flush()

    @property
    def overloaded(self) -> bool:
        return self.endpoint.unsent > _MOST_UNREAD

    def read(self) -> None:
        """Hits are answered at once. Raises `Disconnected` or `ProtocolError`."""
        core = self._core
        for _ in range(_MOST_READS):
            messages, more = self.endpoint.receive()
            hits = []
            for message in messages:
                if type(message) is frames.Subscribe:
                    self.wants_updates, self.wants_logs = message.updates, message.logs
                    if not message.updates and _descriptors_are_scarce(self.endpoint.socket):
                        raise Disconnected  # a shortcut, which its client can do without
                elif type(message) is Request and message.keys and (hit := core.answer(message)):
                    hits.append(hit)
                else:
                    core.post(self, message)
            if hits:
                self.deliver(hits)
            if not more:
                return

    def deliver(self, replies: list[Reply]) -> None:
        try:
            self.endpoint.send(replies, True)
        except msgspec.EncodeError:
            for reply in replies:
                self.endpoint.send([frames.sendable(reply)], True)

    def tell(self, message: object) -> None:
        self.endpoint.send([message], urgent=True)

    def close(self) -> None:
        self._pool.close()
        self.endpoint.close()
        self._core.post(self, None)


def _descriptors_are_scarce(newest: socket.socket) -> bool:
    """The system gives out the lowest free number."""
    return 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4 * newest.fileno()
