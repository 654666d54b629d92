"""The system calls on a connected socket that does not block.

Python's own give up the GIL, which a busy thread then keeps for a whole switch interval. These
calls can't block, so they go through ctypes, which keeps the GIL.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import socket
import sys
import termios
from collections.abc import Callable
from functools import partial

MOST_HANDSHAKES = 256  # at once for one listener, beyond which the oldest makes way
PATIENCE = 10.0  # seconds that a listener gives a client for a handshake
_SOCKET_BUFFER = 4 << 20  # The system may grant less.
# A probe every 10 s keeps a router's mapping, and five unanswered ones end the connection. The
# peer's kernel answers them even while its process stalls. `TCP_USER_TIMEOUT` is not set, since it
# would also end a stalled peer whose buffer is full. `TCP_KEEPALIVE` is macOS's `TCP_KEEPIDLE`.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 5}
NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_CONTROL_HEADER = socket.CMSG_LEN(0)
_ONE_DESCRIPTOR = socket.CMSG_LEN(ctypes.sizeof(ctypes.c_int))
_MOST_UNDER_THE_GIL = _BUFFER = 256 << 10
_MOST_IN_A_WRITE = 64 << 20  # bytes; macOS refuses a write of 2 GiB, where Linux takes a part
_TRY_AGAIN = errno.EAGAIN, errno.EINTR, errno.ENOBUFS

_libc = ctypes.PyDLL(None, use_errno=True)
# With no `argtypes`, ctypes converts ints and bytes without a further call, which is much quicker.
send_bytes, _receive_bytes, _receive_message = _libc.send, _libc.recv, _libc.recvmsg


class _Header(ctypes.Structure):
    """Linux's `msghdr`, followed by the one `iovec` and the control message that it points to."""

    _fields_ = [
        *((name, ctypes.c_size_t) for name in ("name", "name_size", "vectors", "vector_count")),
        *((name, ctypes.c_size_t) for name in ("control", "control_size", "flags")),
        *((name, ctypes.c_size_t) for name in ("buffer", "buffer_size")),
        ("control_header", ctypes.c_char * _CONTROL_HEADER),
        ("descriptor", ctypes.c_int),
    ]


class Disconnected(Exception):
    """The peer has hung up, or this end was closed."""


def tune(sock: socket.socket) -> None:
    """Sets the options of a new connection."""
    if sock.family == socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEP_ALIVE.items():
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def receive_at_once(sock: socket.socket, buffer: "ctypes.Array[ctypes.c_char]") -> bytes:
    """Returns what the socket has for now. Raises `Disconnected` at its end."""
    if not (count := _receive_bytes(sock.fileno(), buffer, len(buffer), 0)):
        raise Disconnected
    return buffer.raw[: count if count > 0 else _nothing_yet()]


def has_unread(sock: socket.socket) -> bool:
    """Whether the peer has yet to read some of what was written to this Unix socket, on Linux."""
    return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))


def hang_up(sock: socket.socket) -> None:
    """Unlike closing, this reaches the peer even if a forked child has the socket too."""
    try:
        sock.shutdown(socket.SHUT_RDWR)
    except OSError as error:
        if error.errno is None:  # It came from a signal handler, as a `TimeoutError` may.
            raise


class Waker:
    """Wakes a thread that sleeps on sockets, if this is among them."""

    def __init__(self) -> None:
        self._near, self._far = socket.socketpair()
        self._near.setblocking(False)
        self._far.setblocking(False)
        self._buffer = ctypes.create_string_buffer(256)
        # ctypes reads this as it makes the call, so a late ring never hits a reused descriptor.
        self._target = ctypes.c_int(self._far.fileno())
        # It is a builtin, so a finalizer may call it, and Ctrl-C can't come before its effect.
        self.ring: Callable[[], object] = partial(send_bytes, self._target, b"!", 1, NO_SIGNAL)

    def fileno(self) -> int:
        return self._near.fileno()

    def silence(self) -> None:
        _receive_bytes(self._near.fileno(), self._buffer, len(self._buffer), 0)

    def close(self) -> None:
        self._target.value = -1
        self._near.close()
        self._far.close()


class SocketIO:
    """One thread at a time may read, and one may write."""

    def __init__(self, sock: socket.socket, on_descriptor: Callable[[int], None]) -> None:
        self._socket = sock
        self._on_descriptor = on_descriptor
        memory = mmap.mmap(-1, _BUFFER, access=mmap.ACCESS_COPY)
        self._buffer = memoryview(memory)
        self._header = header = _Header(vector_count=1, buffer_size=_BUFFER)
        header.buffer = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        header.vectors = ctypes.addressof(header) + _Header.buffer.offset
        header.control = ctypes.addressof(header) + _Header.control_header.offset
        self._pointer = ctypes.byref(header)
        self.read = self._read if sys.platform == "linux" else self._read_in_python

    def write(self, data: bytes | memoryview) -> int:
        """Returns the count of bytes that the socket took, or raises `OSError`."""
        try:
            if type(data) is not bytes or len(data) > _MOST_UNDER_THE_GIL:
                return self._socket.send(memoryview(data)[:_MOST_IN_A_WRITE], NO_SIGNAL)
            if (sent := send_bytes(self._socket.fileno(), data, len(data), NO_SIGNAL)) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return int(sent)
        except OSError as error:
            if error.errno not in _TRY_AGAIN:
                raise
            return 0

    def write_descriptor(self, byte: bytes | memoryview, descriptor: int) -> int:
        """Like `write`, for one byte that takes a descriptor along."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, bytes(ctypes.c_int(descriptor))
        try:
            return self._socket.sendmsg([byte], [rights], NO_SIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
        return self.write(byte)  # The peer will say that it lacks the memory.

    def _read(self) -> tuple[memoryview, bool]:
        """Returns what has come, which is good until the next read, and whether more may be there.

        Raises `Disconnected`.
        """
        header = self._header
        header.control_size = _ONE_DESCRIPTOR
        count = _receive_message(self._socket.fileno(), self._pointer, _CLOSE_ON_EXEC)
        if count <= 0:
            if not count:
                raise Disconnected
            return self._buffer[: _nothing_yet()], False
        if header.control_size:
            self._on_descriptor(header.descriptor)
            return self._buffer[:count], True
        return self._buffer[:count], count == _BUFFER

    def _read_in_python(self) -> tuple[memoryview, bool]:
        """For other systems, whose `msghdr` is laid out differently."""
        try:
            count, control, _, _ = self._socket.recvmsg_into(
                [self._buffer], _ONE_DESCRIPTOR, _CLOSE_ON_EXEC
            )
        except BlockingIOError:
            return self._buffer[:0], False
        except OSError:
            raise Disconnected from None
        if not count:
            raise Disconnected
        if control and control[0][2]:
            self._on_descriptor(int.from_bytes(control[0][2], sys.byteorder))
        return self._buffer[:count], bool(control) or count == _BUFFER


def _nothing_yet() -> int:
    if ctypes.get_errno() not in _TRY_AGAIN:
        raise Disconnected
    return 0
