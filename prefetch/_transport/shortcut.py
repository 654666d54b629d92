"""A client's second connection, on which one blocked caller at a time sends and receives by itself.

That saves waking the receiving thread, which is much of what a lone caller's call costs. After any
trouble the shortcut stays shut, and the main connection takes the request.
"""

import contextlib
import socket
import struct
import threading

from prefetch._data.messages import Reply, Request
from prefetch._system import process
from prefetch._system.pool import Pool
from prefetch._transport import frames, handshake
from prefetch._transport.endpoint import Endpoint
from prefetch._transport.sockets import Disconnected

_LAST_REPLY = 1.0  # seconds for a caller to finish reading from an engine that has ended


class Shortcut:
    def __init__(self, pool: Pool) -> None:
        self.open = False
        # Loans go back with the next request, since nobody is here between two calls.
        sock, ignore = socket.socket(socket.AF_UNIX), id
        self.endpoint = Endpoint(sock, frames.FROM_ENGINE, pool, ignore, ignore, blocking=True)
        self._in_use = threading.Lock()

    def connect(self, path: str, secret: bytes) -> None:
        sock = self.endpoint.socket
        with contextlib.suppress(OSError, Disconnected):
            handshake.connect(sock, path, secret).close()
            slices = struct.pack("ll", 0, int(process.SIGNAL_DELAY * 1e6))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, slices)
            self.endpoint.send([frames.Subscribe(updates=False, logs=False)], urgent=True)
            self.open = self.endpoint.flush()

    def exchange(self, request: Request) -> Reply | None:
        if not (self.open and self._in_use.acquire(False)):
            return None
        endpoint = self.endpoint
        try:
            if not self.open:  # the last caller has only just shut it
                return None
            self.open = False  # until the reply is read, so that no later call can get it
            endpoint.send([request], True)
            if endpoint.outbox:
                endpoint.flush()
            while True:
                for message in endpoint.receive()[0]:
                    if type(message) is Reply:
                        self.open = True
                        return message
        except Disconnected:
            return None
        finally:
            if not self.open:
                endpoint.hang_up()  # which cancels the request, after Ctrl-C
            self._in_use.release()

    def finish(self) -> None:
        """Let a caller read the reply that may be on its way, and take no other."""
        self._in_use.acquire(timeout=_LAST_REPLY)
        self.endpoint.hang_up()
