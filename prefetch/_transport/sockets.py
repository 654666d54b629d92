"""The system calls on a connected socket.

Python's own give up the GIL, which a busy thread then keeps for a switch interval. So those that
can't block go through ctypes, which keeps it.
"""

import ctypes
import errno
import itertools
import mmap
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from prefetch._system.process import HAS_GIL

_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_CONTROL_HEADER = socket.CMSG_LEN(0)
_ONE_DESCRIPTOR = socket.CMSG_LEN(ctypes.sizeof(ctypes.c_int))
_MOST_UNDER_THE_GIL = _BUFFER = 256 << 10
_WHOLE_OR_NOT = 16 << 10  # a Unix socket on Linux takes all of a frame this small, or none of it

_libc = ctypes.PyDLL(None, use_errno=True)
_send, _receive = _libc.send, _libc.recvmsg
_send.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
_send.restype = ctypes.c_ssize_t
_receive_bytes = _libc.recv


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


def send_at_once(sock: socket.socket, data: bytes) -> None:
    """For a few bytes, on a socket that has room for them. A peer that has gone shows in a read."""
    _send(sock.fileno(), data, len(data), _NO_SIGNAL)


def receive_at_once(sock: socket.socket, buffer: "ctypes.Array[ctypes.c_char]") -> bytes:
    """What a socket that does not block has for now. Raises `Disconnected` at its end."""
    if not (count := _receive_bytes(sock.fileno(), buffer, len(buffer), 0)):
        raise Disconnected
    return buffer.raw[: count if count > 0 else _nothing_yet()]


class SocketIO:
    """One thread at a time may read, and one may write."""

    def __init__(
        self, sock: socket.socket, blocking: bool, on_descriptor: Callable[[int], None]
    ) -> None:
        """`blocking` is the mode that the socket will be in."""
        self._socket = sock
        self._blocking = blocking
        self._on_descriptor = on_descriptor
        self.writes_whole = HAS_GIL and sys.platform == "linux" and sock.family == socket.AF_UNIX
        self._descriptor = sock.fileno() if self.writes_whole else -1
        # The descriptor while `write_whole` is allowed; otherwise -1, which makes its `send` fail.
        self._gate = ctypes.c_int(-1)
        memory = mmap.mmap(-1, _BUFFER, access=mmap.ACCESS_COPY)
        self._buffer = memoryview(memory)
        self._header = header = _Header(vector_count=1, buffer_size=_BUFFER)
        header.buffer = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        header.vectors = ctypes.addressof(header) + _Header.buffer.offset
        header.control = ctypes.addressof(header) + _Header.control_header.offset
        self._pointer = ctypes.byref(header)
        self.read = self._read_in_python if blocking or sys.platform != "linux" else self._read

    def write(self, data: bytes | memoryview) -> int:
        """The count of bytes that the socket took."""
        if not self._blocking and type(data) is bytes and len(data) <= _MOST_UNDER_THE_GIL:
            if (sent := _send(self._socket.fileno(), data, len(data), _NO_SIGNAL)) >= 0:
                return int(sent)
            return _nothing_yet()
        try:
            return self._socket.send(data, _NO_SIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            _disconnect(error)

    def allow_whole_writes(self, allowed: bool) -> None:
        self._gate.value = self._descriptor if allowed else -1

    def write_whole(self, data: bytes, outcome: list[int]) -> None:
        """Needs no lock: the gate is read, and the outcome noted, in one step under the GIL."""
        if len(data) <= _WHOLE_OR_NOT:
            outcome.extend(itertools.starmap(_send, [(self._gate, data, len(data), _NO_SIGNAL)]))

    def write_all(self, data: bytes) -> None:
        """On a blocking socket."""
        try:
            self._socket.sendall(data, _NO_SIGNAL)
        except OSError as error:
            _disconnect(error)

    def write_descriptor(self, byte: bytes | memoryview, descriptor: int) -> int:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, bytes(ctypes.c_int(descriptor))
        try:
            return self._socket.sendmsg([byte], [rights], _NO_SIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                _disconnect(error)
        return self.write(byte)  # the peer will say that it lacks the memory

    def _read(self) -> tuple[memoryview, bool]:
        """What has come, good until the next read; and whether more may be there."""
        header = self._header
        header.control_size = _ONE_DESCRIPTOR
        count = _receive(self._socket.fileno(), self._pointer, _CLOSE_ON_EXEC)
        if count <= 0:
            if not count:
                raise Disconnected
            return self._buffer[: _nothing_yet()], False
        if header.control_size:
            self._on_descriptor(header.descriptor)
            return self._buffer[:count], True
        return self._buffer[:count], count == _BUFFER

    def _read_in_python(self) -> tuple[memoryview, bool]:
        try:
            count, control, _, _ = self._socket.recvmsg_into(
                [self._buffer], _ONE_DESCRIPTOR, _CLOSE_ON_EXEC
            )
        except BlockingIOError:
            return self._buffer[:0], False
        except OSError as error:
            _disconnect(error)
        if not count:
            raise Disconnected
        if control and control[0][2]:
            self._on_descriptor(int.from_bytes(control[0][2], sys.byteorder))
        return self._buffer[:count], bool(control) or count == _BUFFER


def _nothing_yet() -> int:
    if ctypes.get_errno() not in (errno.EAGAIN, errno.EINTR, errno.ENOBUFS):
        raise Disconnected
    return 0


def _disconnect(error: OSError) -> NoReturn:
    """One without a number came from a signal handler, as a `TimeoutError` may."""
    raise error if error.errno is None else Disconnected from None
