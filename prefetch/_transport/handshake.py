"""Each side proves that it holds the key before anything is decoded. See docs/protocol.md.

On this machine, the engine's proof brings a page of shared memory that always holds the version.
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
from typing import Any, Final

import msgspec

from prefetch._system import process
from prefetch._system.memory import has_memfd, mapped, memfd
from prefetch._transport import frames
from prefetch._transport.address import NO_KEY, Address
from prefetch._transport.sockets import tune

VERSION: Final = 2  # of the protocol. An engine serves every version up to its own.
SIZE: Final = 32  # of a key, a challenge and a proof

_MAGIC: Final = b"prefetch"
_GREETING = struct.Struct(f"<8sHB{SIZE}s")  # the magic, the version, a status and a challenge
ANSWER = struct.Struct(f"<8sH{SIZE}s{SIZE}s")  # the magic, the version, a challenge and a proof
_VERDICT = struct.Struct(f"<B{SIZE}s")  # a status and a proof
_OK, _KEYLESS, _BUSY, _WRONG_KEY, _WRONG_VERSION = range(5)
BUSY_GREETING: Final = _GREETING.pack(_MAGIC, VERSION, _BUSY, b"")
BUSY_VERDICT: Final = _VERDICT.pack(_BUSY, b"")
_LONGEST_WELCOME = 1 << 20
_CREDENTIALS = struct.Struct("iII")  # Linux's: a process, its user and its group


class MismatchError(ConnectionError):
    """The peer speaks another protocol, so trying again is in vain."""


class VersionPage:
    """Lets a client read the version without asking. Having no name, it leaves nothing behind."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Makes a new page, or maps the one behind `descriptor`, which it takes over."""
        if descriptor is None:
            if has_memfd():
                descriptor = memfd("prefetch-version")
            else:
                with tempfile.TemporaryFile() as file:
                    descriptor = os.dup(file.fileno())
            os.ftruncate(descriptor, 8)
        os.set_inheritable(descriptor, False)
        self.file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 (see `close`)
        # Its one item is the version. The mapping holds no descriptor, and lasts as long as this.
        self.cell = memoryview(mapped(descriptor, 8, mmap.MAP_SHARED)).cast("B").cast("Q")

    def close(self) -> None:
        self.file.close()


def challenge() -> bytes:
    return secrets.token_bytes(SIZE)


def _proof(key: bytes, role: bytes, greeting: bytes, answer: bytes) -> bytes:
    """Not HMAC, which runs in OpenSSL: a fork in the middle would leave that one's locks held."""
    said = role + greeting + answer[: ANSWER.size - SIZE]
    return hashlib.blake2b(said, key=key, digest_size=SIZE).digest()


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


def dial(
    address: Address, key: bytes, context: Any, patience: float
) -> tuple[socket.socket, VersionPage | None]:
    """Connects to a named address, through TLS if there is a context. Raises `OSError`.

    The routes share `patience`, which is in seconds. It bounds each silence and not the whole
    handshake, so that a peer that keeps answering over a slow link gets to the end.
    """
    import ssl

    *earlier, last = routes = address.routes()
    patience = min(frames.SILENCE, patience / len(routes))
    for route in earlier:
        try:
            return _dial_route(address, key, context, patience, *route)
        except (PermissionError, MismatchError, ssl.SSLError):
            raise
        except OSError:
            continue
    return _dial_route(address, key, context, patience, *last)


def _dial_route(
    address: Address, key: bytes, context: Any, patience: float, family: int, route: Any
) -> tuple[socket.socket, VersionPage | None]:
    with process.no_fork:
        process.closed_by_fork.add(sock := socket.socket(family))
    alerts: list[OSError] = []
    try:
        tune(sock)
        sock.settimeout(patience)
        sock.connect(route)
        if address.is_local and _user_behind(sock, route) != os.geteuid():
            raise PermissionError("it belongs to another user")
        if context:
            from prefetch._transport import tls  # It imports asyncio, which takes a while.

            sock = tls.wrap(sock, context, address.name, patience, alerts)
            tune(sock)
            sock.settimeout(patience)
        return sock, prove(sock, key, address.is_local)
    except BaseException as error:
        sock.close()
        if alerts and isinstance(error, ConnectionResetError):
            raise alerts[0] from None
        raise


def _user_behind(sock: socket.socket, path: str) -> int:
    if not hasattr(socket, "SO_PEERCRED"):
        return os.lstat(path).st_uid
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def welcome_on(sock: socket.socket) -> frames.Welcome:
    """Reads the first message at a named address. Raises `OSError`."""
    size = int.from_bytes(exactly(sock, 8), "little")
    try:
        data = exactly(sock, size) if size <= _LONGEST_WELCOME else b""
        return msgspec.msgpack.decode(data, type=tuple[frames.Welcome])[0]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OSError(errno.EPROTO, f"its first message is malformed: {error}") from None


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
