"""Addresses and secrets as users write them, and listening at an address."""

import contextlib
import errno
import fcntl
import hashlib
import ipaddress
import os
import re
import secrets
import socket
import stat
import sys
import tempfile
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from prefetch._system import process

NO_KEY = bytes(32)  # where a file's permissions say who may come in, or anyone may

_FORMS = 'a path, "tcp://host:port", or "ws://host:port" to serve openpi'
_SCHEMES = "tcp", "ws", "wss"
_SHORTEST_SECRET = 16
_LONGEST_PATH = 107 if sys.platform == "linux" else 103  # bytes


class Address(NamedTuple):
    name: str  # a host, or a path
    port: int | None = None
    loopback_only: bool = False  # as it is without TLS, unless the user has chosen otherwise
    scheme: str = "tcp"  # where there is a port

    @classmethod
    def parsed(cls, address: Any) -> Self:
        if not isinstance(address, (str, os.PathLike)):
            raise TypeError(f"address must be {_FORMS}; got {address!r}")
        text = address.strip() if isinstance(address, str) else os.fsdecode(address)
        if "://" in text:
            with contextlib.suppress(ValueError):
                url = urlsplit(text.rstrip("/"))
                extras = url.path or url.query or url.fragment or "@" in url.netloc
                if url.scheme in _SCHEMES and url.hostname and url.port is not None and not extras:
                    return cls(url.hostname, url.port, scheme=url.scheme)
            raise ValueError(f"address must be {_FORMS}; got {re.sub('//.*@', '//...@', text)!r}")
        if isinstance(address, str) and re.fullmatch(r"([^/]*:)?\d*", text):
            raise ValueError(f"address must be {_FORMS}, with the scheme; got {text!r}")
        path = os.path.abspath(os.path.expanduser(text))
        if len(os.fsencode(path)) > _LONGEST_PATH:
            raise ValueError(
                f"a socket's path may have at most {_LONGEST_PATH} bytes; got {path!r}"
            )
        return cls(path)

    @classmethod
    def private(cls) -> Self:
        """On Linux its name is abstract, so that not even SIGKILL leaves a file behind."""
        name = f"prefetch-{secrets.token_hex(12)}"
        return cls(f"\0{name}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/{name}")

    @property
    def is_local(self) -> bool:
        return self.port is None

    @property
    def is_websocket(self) -> bool:
        return self.scheme != "tcp"

    def __str__(self) -> str:
        host = f"[{self.name}]" if ":" in self.name else self.name
        return self.name if self.is_local else f"{self.scheme}://{host}:{self.port}"

    def routes(self) -> list[tuple[int, Any]]:
        """Each a family and a socket's address. IPv4 first, so that both sides agree.

        A name may lead elsewhere at any time, so each look-up is held to `loopback_only`.
        """
        if self.is_local:
            return [(socket.AF_UNIX, self.name)]
        found = socket.getaddrinfo(self.name, self.port, type=socket.SOCK_STREAM)
        for host in [str(each[4][0]) for each in found]:
            if self.loopback_only and not _is_loopback(host):
                raise OSError(errno.EHOSTUNREACH, f"{host} is beyond loopback, which needs ssl=")
        return sorted([(each[0], each[4]) for each in found], key=lambda route: route[0])

    def key_for(self, secret: Any, serving: bool) -> bytes:
        """A path needs no secret, so its engine doesn't take one from the environment."""
        if secret is False:
            if not self.is_websocket:
                raise ValueError("secret=False, or --no-secret, is only for ws:// and wss://")
            return NO_KEY
        source = "secret" if secret is not None else "PREFETCH_SECRET"
        if secret is None and not (self.is_local and serving):
            secret = os.environ.get(source) or None
        if secret is None and self.is_local:
            return NO_KEY
        if secret is None:
            fix = "pass secret=, or set PREFETCH_SECRET"
            if self.is_websocket:
                fix += "; for robots without an api_key, pass secret=False, or --no-secret"
            raise ValueError(f"{self} needs a secret: {fix}")
        if not isinstance(secret, (str, bytes)):
            raise TypeError(f"secret must be text or bytes, got {type(secret).__name__}")
        data = secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
        if len(secret) < _SHORTEST_SECRET and (source == "secret" or not self.is_local):
            raise ValueError(f"{source} must be at least {_SHORTEST_SECRET} long")
        trimmed = data.strip()  # as a file's last line has an end, and a shell's $(...) has none
        data = trimmed if len(trimmed) >= _SHORTEST_SECRET else data
        if self.is_websocket and not re.fullmatch(rb"[!-~][ -~]*[!-~]", data):
            raise ValueError(f"{source} travels in an HTTP header, so it must be printable ASCII")
        return key_of(data)


def key_of(secret: bytes) -> bytes:
    return hashlib.blake2b(secret, digest_size=len(NO_KEY), person=b"prefetch").digest()


def _is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Listening:
    """A bound socket, and the file that it may have."""

    def __init__(self, address: Address) -> None:
        family, route = address.routes()[0]  # First, since a look-up may take seconds.
        with process.no_fork:
            self.socket = sock = socket.socket(family)
            process.closed_by_fork.add(sock)
        self._file: tuple[int, int] | None = None
        try:
            if not address.is_local:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if address.is_local and not address.name.startswith("\0"):
                self._bind_to_a_file(address.name)
            else:
                sock.bind(route)
                sock.listen(socket.SOMAXCONN)
        except OSError as error:
            sock.close()
            raise type(error)(error.errno, f"can't serve at {address}: {error.strerror}") from None
        self.address = address._replace(port=None if address.is_local else sock.getsockname()[1])

    def _bind_to_a_file(self, path: str) -> None:
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some file systems have no locks
                fcntl.flock(folder, fcntl.LOCK_EX)  # or two engines could both take it over
            if os.path.lexists(path):
                _remove_if_dead(path)
            self.socket.bind(path)
            os.chmod(path, 0o600)  # nobody can connect before it listens
            self.socket.listen(socket.SOMAXCONN)
            self._file = _identity_of(path)
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_UN)  # a fork may have shared it
            os.close(folder)

    def remove_its_file(self) -> None:
        """Unless another engine has taken the path over."""
        own, self._file = self._file, None
        with contextlib.suppress(OSError):
            if own and _identity_of(self.address.name) == own:
                os.unlink(self.address.name)


def _identity_of(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_ino, status.st_mtime_ns


def _remove_if_dead(path: str) -> None:
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise FileExistsError(errno.EEXIST, "something other than a socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "a live engine, or another program, listens there")
    os.unlink(path)
