"""Each side proves that it holds the key before anything is decoded. See docs/protocol.md.

On this machine, the engine's proof brings a page of shared memory that always holds the version.
"""

import contextlib
import errno
import hashlib
import hmac
import secrets
import socket
import struct
from typing import Final

from prefetch._transport.version_page import VersionPage

VERSION: Final = 2  # of the protocol. An engine serves every version up to its own.
SIZE: Final = 32  # of a key, a challenge and a proof
NO_KEY: Final = bytes(SIZE)  # where the file's permissions say who may come in

_MAGIC: Final = b"prefetch"
_GREETING = struct.Struct(f"<8sHB{SIZE}s")  # the magic, the version, a status and a challenge
ANSWER = struct.Struct(f"<8sH{SIZE}s{SIZE}s")  # the magic, the version, a challenge and a proof
_VERDICT = struct.Struct(f"<B{SIZE}s")  # a status and a proof
_OK, _KEYLESS, _BUSY, _WRONG_KEY, _WRONG_VERSION = range(5)
BUSY_GREETING: Final = _GREETING.pack(_MAGIC, VERSION, _BUSY, b"")
BUSY_VERDICT: Final = _VERDICT.pack(_BUSY, b"")
_SOCKET_BUFFER = 4 << 20  # the system may grant less


class MismatchError(ConnectionError):
    """The peer speaks another protocol, so trying again is in vain."""


def challenge() -> bytes:
    return secrets.token_bytes(SIZE)


def key_from(secret: bytes) -> bytes:
    return hashlib.blake2b(secret, digest_size=SIZE, person=_MAGIC).digest()


def _proof(key: bytes, role: bytes, greeting: bytes, answer: bytes) -> bytes:
    """Not HMAC, which runs in OpenSSL: a fork in the middle would leave that one's locks held."""
    said = role + greeting + answer[: ANSWER.size - SIZE]
    return hashlib.blake2b(said, key=key, digest_size=SIZE).digest()


def tune(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in "TCP_KEEPIDLE", "TCP_KEEPINTVL":  # soon enough to keep a router's mapping
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), 10)


# ---- The engine's side


def greeting(key: bytes) -> bytes:
    return _GREETING.pack(_MAGIC, VERSION, _KEYLESS if key == NO_KEY else _OK, challenge())


def may_become_an_answer(start: bytes) -> bool:
    return _MAGIC.startswith(start[: len(_MAGIC)])


def verdict(key: bytes, greeted: bytes, answer: bytes) -> tuple[bool, bytes]:
    """Whether the client is in, and what to tell it."""
    _, version, _, proof = ANSWER.unpack(answer)
    if not 1 <= version <= VERSION:
        return False, _VERDICT.pack(_WRONG_VERSION, b"")
    if not hmac.compare_digest(proof, _proof(key, b"client", greeted, answer)):
        return False, _VERDICT.pack(_WRONG_KEY, b"")
    return True, _VERDICT.pack(_OK, _proof(key, b"engine", greeted, answer))


# ---- The client's side


def prove(sock: socket.socket, key: bytes, local: bool) -> VersionPage | None:
    """On a connected socket. Blocks; raises `OSError` if the peer is not the engine."""
    greeted = exactly(sock, _GREETING.size)
    magic, theirs, status, _ = _GREETING.unpack(greeted)
    if magic != _MAGIC:
        raise MismatchError("what answers there is no prefetch engine")
    key = NO_KEY if local and status == _KEYLESS else key
    answer = ANSWER.pack(_MAGIC, VERSION, challenge(), b"")[:-SIZE]
    with contextlib.suppress(ConnectionError):  # it may have said why
        sock.sendall(answer + _proof(key, b"client", greeted, answer))
    said, page = (BUSY_VERDICT, None) if status == _BUSY else _read_verdict(sock, local)
    with contextlib.ExitStack() as undo:
        if page:
            undo.callback(page.close)
        status, proof = _VERDICT.unpack(said)
        if status == _BUSY:
            raise OSError(errno.EBUSY, "the engine's process has no file descriptor to spare")
        if status == _WRONG_VERSION:
            raise MismatchError(
                f"this client speaks version {VERSION} of the protocol, and the engine version "
                f"{theirs}; upgrade prefetch where the engine runs"
            )
        if status != _OK or not hmac.compare_digest(proof, _proof(key, b"engine", greeted, answer)):
            raise PermissionError("the secret is not the engine's")
        if local and page is None:
            raise OSError(errno.EMFILE, "Too many open files")
        undo.pop_all()
    return page


def _read_verdict(sock: socket.socket, local: bool) -> tuple[bytes, VersionPage | None]:
    start, descriptors = socket.recv_fds(sock, 1, 1)[:2] if local else (b"", [])
    page = VersionPage(descriptors[0]) if descriptors else None
    return start + exactly(sock, _VERDICT.size - len(start)), page


def exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the engine hung up")
        data += more
    return data
