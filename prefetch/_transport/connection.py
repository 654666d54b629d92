"""One client as the server sees it. Only the holder of the server's lock reads or flushes."""

import resource
import socket
from collections.abc import Callable
from time import monotonic

import msgspec
from msgspec.structs import replace

from prefetch._core.core import Core
from prefetch._data.messages import Reply, Request
from prefetch._system.pool import Pool
from prefetch._transport import frames, guests
from prefetch._transport.acceptor import Terms
from prefetch._transport.endpoint import Endpoint
from prefetch._transport.lanes import Lanes
from prefetch._transport.sockets import Disconnected

_MOST_UNREAD = 64 << 20  # bytes of replies, beyond which a client's next requests are left unread
_MOST_READS = 16  # from one client before the others get a turn

Notify = Callable[["Connection"], None]


class Connection:
    def __init__(
        self,
        sock: socket.socket,
        terms: Terms,
        core: Core,
        lanes: Lanes,
        on_backlog: Notify,
        on_return: Notify,
    ) -> None:
        self.terms, self._core, self._lanes = terms, core, lanes
        self.wants_updates, self.wants_logs = True, False
        self.heard = self._answered = monotonic()  # kept up for guests only
        self._guest, limits = None, (frames.MAX_FRAME, frames.MAX_FRAME)
        if terms.guests:
            self._guest = guests.Guest(terms.allow_update, lambda: core.vouched_for)
            longest = guests.LONGEST_WITH_UPDATES if terms.allow_update else guests.LONGEST_FRAME
            limits = longest, guests.LARGEST_LAYOUT
        self._pool = Pool(shared=terms.local)  # its own, since a client can write to all of it
        self.endpoint = Endpoint(
            sock,
            frames.TO_ENGINE,
            self._pool,
            lambda _: on_backlog(self),
            lambda _: on_return(self),
            limits=limits,
            on_lane=self._take_a_lane,
        )

    def welcome(self) -> None:
        """Under the lock of the version, and before any news."""
        if self._guest:
            info = replace(self._core.info, largest_layout=guests.LARGEST_LAYOUT)
            self.tell(frames.Welcome(info, self._core.version, self.terms.allow_update))

    @property
    def overloaded(self) -> bool:
        return self.endpoint.unsent > _MOST_UNREAD

    def read(self) -> None:
        """Hits and refusals are answered at once. Raises `Disconnected` or `ProtocolError`."""
        core, guest = self._core, self._guest
        if guest:
            self.heard = now = monotonic()
            if now - self._answered > frames.PING_EVERY / 2:  # a ping may be behind a long frame
                self._answered = now
                self.endpoint.send([], urgent=True)
        for _ in range(_MOST_READS):
            messages, more = self.endpoint.receive()
            hits = []
            for message in map(guest.screened, messages) if guest else messages:
                if type(message) is Reply:
                    hits.append(message)
                elif type(message) is frames.Subscribe:
                    self.wants_updates = message.updates
                    self.wants_logs = message.logs and not guest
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

    def _take_a_lane(self, sock: socket.socket) -> None:
        """A client whose lane is refused sees its end, and keeps to the connection."""
        if _descriptors_are_scarce(sock):
            sock.close()
        else:
            self._lanes.add(sock, self, self._guest.screened if self._guest else None)

    def deliver(self, replies: list[Reply]) -> None:
        if self._guest and self._core.closing:
            replies = list(map(guests.as_lost, replies))
        try:
            self.endpoint.send(replies, True)
        except msgspec.EncodeError:
            for reply in replies:
                self.endpoint.send([frames.sendable(reply)], True)

    def tell(self, message: object) -> None:
        self.endpoint.send([message], urgent=True)

    def close(self) -> None:
        self._lanes.hang_up(self)
        self._pool.close()
        self.endpoint.close()
        self._core.post(self, None)


def _descriptors_are_scarce(newest: socket.socket) -> bool:
    """The system gives out the lowest free number."""
    return 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4 * newest.fileno()
