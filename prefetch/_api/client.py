"""A handle on an engine for other processes, which may connect again when it has lost that."""

import contextlib
import errno
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, Protocol

from prefetch._api.handle import RootHandle
from prefetch._api.server import checked_address
from prefetch._calls.binding import Binding
from prefetch._calls.channel import Channel
from prefetch._data import validate
from prefetch._data.errors import BrokenError, Fault
from prefetch._data.messages import Info, Reply
from prefetch._system import process
from prefetch._system.service import Task
from prefetch._system.threads import Thread, off_main_thread, refuse_green_threads

if TYPE_CHECKING:
    import ssl

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5  # seconds between two tries
_SHORTEST_TRY = 0.5  # seconds of silence that a try sits out, however little of `wait` is left
_TRIES_WHEN_BUSY = 5  # A crowd in the handshake pushes out whoever is slowest.
_UPDATE_LOST = (
    "the engine has been restarted, and has lost this client's last update; call update() again"
)


class Connector(Protocol):
    """What a client holds. It is enough to reach the engine from another process."""

    @property
    def info(self) -> Info | None:
        """`None` at a named address, where whichever engine answers has its own."""

    def connect(self) -> Channel:
        """Only at a named address does it block, or raise `OSError`."""


class Client(RootHandle):
    """An engine's calls from another process. Made by `Engine.client` or `prefetch.connect`.

    It can be pickled, survives a fork, and holds a secret. Each process connects on first use.
    With NumPy samples it never imports torch. It is a context manager, sync and async.
    """

    def __init__(
        self, to: Connector, reconnect: bool = False, info: Info | None = None, owner: object = None
    ) -> None:
        self._to: Any = to
        self._is_named, self._reconnect, self._closed = to.info is None, reconnect, False
        self._owner = owner  # keeps the engine open, in the engine's own process
        self._updated_run: bytes | None = None  # the identity of the engine that it last updated
        if known := info or to.info:
            self._info = known
        self._after_fork()

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # The main thread never takes it.
        self._redialing = threading.Lock()  # held by whoever tries again, and never waited for
        # Each connection has a channel of its own. A broken one stays until there is a new one.
        self._channel = self._binding = None
        # Those before it too. One that was only silent may come back, for the sessions that it has.
        self._channels: process.WeakGroup[Channel] = process.WeakGroup()
        self._origins = zip(itertools.repeat(os.urandom(16)), itertools.count())
        self._absence: Fault | None = None  # why the last try to connect has failed
        self._cancel_finalizer: Task = bool
        process.fork_aware.add(self)

    # ---- Connecting

    def _connect(self) -> Binding:
        refuse_green_threads(sockets=True)
        return off_main_thread(self._connect_once)

    async def _aconnect(self) -> Binding:
        if not self._is_named:
            return self._connect()
        from anyio import to_thread  # Dialing can take seconds, which an event loop can't spare.

        return await to_thread.run_sync(self._connect, abandon_on_cancel=True)

    def _connect_once(self) -> Binding:
        with self._lock:
            if self._closed:
                raise Fault.closed("client").exception()
            if not (self._channel or self._absence):
                try:
                    self._dial()
                except OSError as error:
                    self._absence = Fault.broken(self._why_not(error))
                    self._keep_trying()
            if self._binding:
                return self._binding
            if self._channel:
                raise BrokenError(_UPDATE_LOST)
            raise (self._absence or Fault.closed("client")).exception()

    def _dial(self, *patience: float) -> None:
        """Only a named address takes a `patience`, in seconds."""
        channel = self._to.connect(*patience)
        channel.origin = next(self._origins)
        channel.open()
        if (older := self._channel) and not older.fault:  # It has been heard from meanwhile.
            channel.close(Fault.closed("client"))
            return
        self._cancel_finalizer()
        self._cancel_finalizer = channel.when_collected(self, channel.stop)
        has_its_weights = self._updated_run in (None, channel.info.identity)
        binding = Binding(channel) if has_its_weights else None
        self._channels.add(channel)
        self._info, self._channel, self._binding = channel.info, channel, binding
        if older:
            older.replace()
        self._redialer = _Redialer(self)
        channel.watch(self._redialer)
        if self._closed:  # That came meanwhile.
            channel.close(Fault.closed("client"))
        self._keep_trying()  # It may have ended before it was watched.

    def _why_not(self, error: Exception) -> str:
        why, address = getattr(error, "strerror", None) or str(error), self._to.address
        if isinstance(error, TimeoutError) and not (self._to.context or address.is_local):
            why += " (an engine that serves with ssl= needs it here too)"
        elif getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
            why += " (the engine may be serving without ssl=)"
        return f"can't connect to {address}: {why or 'timed out'}"

    def _note_update(self, channel: Channel, reply: Reply) -> None:
        if not reply.fault:
            self._updated_run = channel.info.identity
            if self._channel is channel:
                self._binding = self._binding or Binding(channel)
            elif self._info.identity != self._updated_run:  # It has been restarted since.
                self._binding = None

    # ---- Connecting again

    @property
    def _reconnects(self) -> bool:
        return self._reconnect and not self._closed

    @property
    def _is_away(self) -> bool:
        fault = self._channel.fault if self._channel else self._absence
        return self._reconnects and fault is not None and fault.type != "ClosedError"

    def _keep_trying(self) -> None:
        if self._is_away and not self._redialing.locked():
            with contextlib.suppress(RuntimeError):  # The program is exiting.
                Thread("prefetch-io", _Redialer(self).run).start_soon()

    def _try_again(self) -> bool:
        """Returns whether it is still away, and no other thread is trying."""
        if not self._redialing.acquire(blocking=False):
            return False
        try:
            if self._is_away:
                self._dial()
        except (OSError, RuntimeError) as error:  # The latter is a want of threads.
            self._absence = Fault.broken(f"{self._why_not(error)}; still trying")
            if self._channel and self._channel.calls.final_fault and self._is_away:
                self._channel.fault = self._absence
        finally:
            self._redialing.release()
        return self._is_away

    # ---- The end

    def close(self) -> None:
        """Ends this process's connection, and fails its waiting calls with `ClosedError`.

        The engine goes on. It is idempotent.
        """
        self._closed = True
        for channel in self._channels.members():
            if channel is self._channel or not channel.calls.final_fault:
                channel.close(Fault.closed("client"))
                channel.fault = Fault.closed("client")  # even if it had broken before

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_named and self._to.context:
            raise TypeError("a client with ssl= can't be pickled; call connect() in each process")
        return Client, (self._to, self._reconnect, self._info)

    def __repr__(self) -> str:
        if self._is_away:
            state = "reconnecting"
        elif self._closed or (self._channel and self._channel.fault):
            state = "closed"
        else:
            state = "connected" if self._channel else "not connected yet"
        where = f"of {self._to.address}, " if self._is_named else ""
        return f"<prefetch.Client {where}{state}>"


class _Redialer:
    """Dials while the connection is lost or silent, until it is back or there is a new one.

    It refers to its client weakly, so that one that has been dropped stops trying.
    """

    def __init__(self, client: Client) -> None:
        self._client = weakref.ref(client)

    def updated(self) -> None:
        pass

    def ended(self) -> None:
        if client := self._client():
            client._keep_trying()

    def run(self) -> None:
        for pause in _pauses():
            time.sleep(pause)
            if not ((client := self._client()) and client._try_again()):
                return
            del client


def _pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def connect(
    address: str | os.PathLike[str],
    *,
    secret: str | bytes | None = None,
    ssl: "ssl.SSLContext | Literal[False] | None" = None,
    wait: float | None = 0,
    reconnect: bool = True,
) -> Client:
    """Returns a `Client` of the engine that serves an address.

    Args:
        address: A path, or "tcp://host:port".
        secret: By default, that in `PREFETCH_SECRET`.
        ssl: A client's context, for an engine that serves with one. Beyond loopback it is needed,
            or else `False` for a network that is encrypted already.
        wait: Seconds to keep trying for an engine that is not there yet, or does not answer.
            `None` is for ever. 0 is a single try, which gives up after 5 s of silence.
        reconnect: Keep trying in the background once the connection is lost, or silent for 5 s.
            Calls raise `BrokenError` until it is back. A silent one may come back even without.

    Raises:
        BrokenError: No engine answers there.
        PermissionError: The secret is wrong, or the path is another user's.
        ValueError: The address is beyond loopback, and `ssl` is `None`.
    """
    parsed = checked_address(address, ssl, serving=False)
    from ssl import SSLCertVerificationError, SSLError

    from prefetch._transport.client import ConnectInfo  # It needs POSIX.
    from prefetch._transport.handshake import MismatchError

    if parsed.port == 0:
        raise ValueError("port 0 is for serving; connect to the Server's own address")
    to = ConnectInfo(parsed, parsed.key_for(secret, serving=False), context=ssl)
    client = Client(to, validate.flag("reconnect", reconnect))
    wait = validate.seconds(wait, "wait")
    deadline = time.monotonic() + (math.inf if wait is None else wait)
    pauses, busy_tries = _pauses(), 0
    while True:
        try:
            patience = max(deadline - time.monotonic(), _SHORTEST_TRY) if wait else math.inf
            off_main_thread(client._dial, patience)
            return client
        except OSError as error:
            if type(error) is PermissionError:
                raise PermissionError(client._why_not(error)) from None
            busy_tries += error.errno == errno.EBUSY
            is_crowded = error.errno == errno.EBUSY and busy_tries < _TRIES_WHEN_BUSY
            is_hopeless = type(error) in (MismatchError, SSLError, SSLCertVerificationError)
            if is_hopeless or (time.monotonic() >= deadline and not is_crowded):
                raise BrokenError(client._why_not(error)) from error
        time.sleep(next(pauses))
