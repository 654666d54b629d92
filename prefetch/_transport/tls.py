"""TLS, as a thread for each connection that carries bytes between it and a plain socket.

So endpoints keep their own system calls, and a context, which can't be pickled, stays in the
process that made it.
"""

import contextlib
import select
import socket
import ssl
import threading
import time

from prefetch._system import process
from prefetch._system.threads import Thread
from prefetch._transport import acceptor, handshake

_CHUNK = 256 << 10


class Tunnel:
    def __init__(self, secure: ssl.SSLSocket, plain: socket.socket) -> None:
        self._secure, self._plain = secure, plain
        self.alert: ssl.SSLError | None = None  # TLS 1.3 refuses a client after its handshake
        process.fork_aware.add(self)

    def run(self) -> None:
        """Until either side ends. Then it closes both."""
        with self._secure, self._plain, contextlib.suppress(OSError, EOFError):
            try:
                self._carry(self._secure, self._plain)
            except ssl.SSLError as error:
                self.alert = error.with_traceback(None)

    @staticmethod
    def _carry(secure: socket.socket, plain: socket.socket) -> None:
        secure.setblocking(False)
        plain.setblocking(False)
        ways, hung_up = [_Way(secure, plain), _Way(plain, secure)], False
        while True:
            if sum(way.move() for way in ways):
                hung_up = False
                continue
            if hung_up:
                return
            waiting = select.poll()
            for sock in secure, plain:
                waiting.register(sock, sum({way.event for way in ways if way.awaits is sock}))
            hung_up = any(event & (select.POLLHUP | select.POLLERR) for _, event in waiting.poll())

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._secure, socket.SHUT_RDWR)

    def _after_fork(self) -> None:
        self._secure.close()
        self._plain.close()


class _Way:
    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self._source, self._sink = source, sink
        self._unsent = memoryview(b"")
        self.awaits, self.event = source, select.POLLIN

    def move(self) -> bool:
        """Whether any bytes went."""
        try:
            if not self._unsent:
                self.awaits, self.event = self._source, select.POLLIN
                self._unsent = memoryview(self._source.recv(_CHUNK))
                if not self._unsent:
                    raise EOFError
            self.awaits, self.event = self._sink, select.POLLOUT
            self._unsent = self._unsent[self._sink.send(self._unsent) :]
            return True
        except ssl.SSLWantReadError:
            self.event = select.POLLIN
        except ssl.SSLWantWriteError:
            self.event = select.POLLOUT
        except BlockingIOError:
            pass
        return False


class TlsListener:
    """Accepts TLS, and leads each connection to the engine's socket at `path`."""

    def __init__(self, listener: socket.socket, context: ssl.SSLContext, path: str) -> None:
        self._listener, self._context, self._path = listener, context, path
        self._in_handshake: dict[Tunnel, None] = {}  # the oldest first
        self._lock = threading.Lock()
        self._closed = False
        self._woken, self._waker = socket.socketpair()
        process.fork_aware.add(self)
        self._thread = Thread("prefetch-tls", self._live)
        self._thread.start()

    def stop(self) -> None:
        """The tunnels that are open end with the engine's side of them."""
        self._closed = True
        self._waker.close()

    def join(self) -> None:
        self._thread.join()

    def _live(self) -> None:
        self._listener.setblocking(False)
        waiting = select.poll()
        for sock in self._listener, self._woken:
            waiting.register(sock, select.POLLIN)
        with self._listener, self._woken:
            while waiting.poll() and not self._closed:
                try:
                    self._accept()
                except (BlockingIOError, ConnectionError, ssl.SSLError):
                    continue
                except (OSError, RuntimeError):  # out of descriptors or threads
                    self._dismiss(keep=len(self._in_handshake) - 1)
                    time.sleep(0.01)
        self._dismiss(keep=0)

    def _accept(self) -> None:
        with process.no_fork, self._listener.accept()[0] as sock:
            handshake.tune(sock)
            secure = self._context.wrap_socket(sock, True, do_handshake_on_connect=False)
            tunnel = Tunnel(secure, plain := socket.socket(socket.AF_UNIX))
        self._dismiss(keep=acceptor.MOST_UNAUTHENTICATED - 1)
        with self._lock:
            self._in_handshake[tunnel] = None
        Thread("prefetch-tunnel", lambda: self._serve(tunnel, secure, plain)).start()

    def _serve(self, tunnel: Tunnel, secure: ssl.SSLSocket, plain: socket.socket) -> None:
        with secure, plain, contextlib.suppress(OSError):
            try:
                secure.settimeout(acceptor.PATIENCE)
                secure.do_handshake()
            finally:
                with self._lock:
                    self._in_handshake.pop(tunnel, None)
            handshake.tune(plain)
            plain.connect(self._path)
            tunnel.run()

    def _dismiss(self, keep: int) -> None:
        with self._lock:
            while len(self._in_handshake) > max(keep, 0):
                del self._in_handshake[oldest := next(iter(self._in_handshake))]
                oldest.hang_up()

    def _after_fork(self) -> None:
        for sock in self._listener, self._woken, self._waker:
            sock.close()
