"""Each side proves that it holds the secret before anything is decoded.

The engine sends a challenge; the client sends its own challenge and its proof; the engine sends its
proof, and with it a page of shared memory that always holds the current version.
"""

import contextlib
import errno
import hashlib
import hmac
import mmap
import os
import secrets
import socket
import struct
import tempfile
from collections.abc import Callable

from prefetch._system.memory import has_memfd, memfd

SIZE = 32  # of a secret, a challenge and a proof
BUSY = bytes(SIZE)  # in place of a challenge or a proof
_VERSION = struct.Struct("Q")
_SOCKET_BUFFER = 4 << 20  # the system may grant less


def challenge() -> bytes:
    return secrets.token_bytes(SIZE)


def _proof(secret: bytes, role: bytes, engines: bytes, clients: bytes) -> bytes:
    """Not HMAC, which runs in OpenSSL: a fork in the middle would leave that one's locks held."""
    return hashlib.blake2b(role + engines + clients, key=secret, digest_size=SIZE).digest()


class VersionPage:
    """Lets a client read the version without asking. Having no name, it leaves nothing behind."""

    def __init__(self, descriptor: int | None = None) -> None:
        """A new page, or the one behind `descriptor`, which this takes over."""
        if descriptor is None:
            if has_memfd():
                descriptor = memfd("prefetch-version")
            else:
                with tempfile.TemporaryFile() as file:
                    descriptor = os.dup(file.fileno())
            os.ftruncate(descriptor, _VERSION.size)
        self.file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 (see `close`)
        self._memory = mmap.mmap(descriptor, _VERSION.size)
        self._last = 0

    def read(self) -> int:
        try:
            return int(_VERSION.unpack_from(self._memory)[0])
        except (TypeError, ValueError):  # closed
            return self._last

    def write(self, version: int) -> None:
        self._memory[:] = _VERSION.pack(version)

    def close(self) -> None:
        self._last = self.read()
        self._memory.close()
        self.file.close()


def widen_buffer(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)


def admit(
    sock: socket.socket, secret: bytes, ours: bytes, answer: bytes, page: VersionPage
) -> bool:
    """The engine's side, once the client's `answer` to the challenge `ours` is whole."""
    theirs, proof = answer[:SIZE], answer[SIZE:]
    if not hmac.compare_digest(proof, _proof(secret, b"client", ours, theirs)):
        return False
    socket.send_fds(sock, [_proof(secret, b"engine", ours, theirs)], [page.file.fileno()])
    return True


def connect(
    sock: socket.socket, path: str, secret: bytes, given_up: Callable[[], bool] = bool
) -> VersionPage:
    """The client's side. Blocks; raises `OSError` if the peer is not the engine."""
    widen_buffer(sock)
    sock.connect(path)
    if given_up():  # before there was a connection to shut down
        raise ConnectionAbortedError
    theirs, ours = sock.recv(SIZE, socket.MSG_WAITALL), challenge()
    with contextlib.suppress(ConnectionError):  # it may have said why
        sock.sendall(ours + _proof(secret, b"client", theirs, ours))
    proof, descriptors, _, _ = (
        (BUSY, [], 0, 0) if theirs == BUSY else socket.recv_fds(sock, SIZE, 1)
    )
    if proof == BUSY:
        raise OSError(errno.EBUSY, "the engine's process has no file descriptor to spare")
    if hmac.compare_digest(proof, _proof(secret, b"engine", theirs, ours)):
        if not descriptors:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        os.set_inheritable(descriptors[0], False)
        return VersionPage(descriptors[0])
    for descriptor in descriptors:
        os.close(descriptor)
    raise ConnectionRefusedError("the handshake failed")
