"""The one narrow interface between a process's callers and an engine, wherever that runs."""

import abc
from collections.abc import Callable
from typing import Any, Protocol

from prefetch._data import weights as state_dicts
from prefetch._data.errors import Fault
from prefetch._data.messages import Info, Reply, Request, ToEngine
from prefetch._data.stats import Stats
from prefetch._system.pool import Pool


class Receiver(Protocol):
    """A channel calls these on its own threads. None of them blocks."""

    @property
    def unhurried(self) -> bool:
        """Whether all open requests are streams' that no reader waits for."""

    def deliver(self, replies: list[Reply]) -> None: ...

    def updated(self) -> None:
        """The version has changed."""

    def ended(self, fault: Fault) -> None:
        """No more replies will come."""


class Channel(abc.ABC):
    """Safe on any thread. Only `exchange` and `close` wait for the model."""

    info: Info
    pool: Pool | None = None  # where callers put large samples
    shares_the_gil = False  # with the model
    # Where there is one: posts a process's only request and waits for the reply; or returns `None`.
    exchange: Callable[[Request], Reply | None] | None = None

    @property
    @abc.abstractmethod
    def version(self) -> int: ...

    @abc.abstractmethod
    def open(self, receiver: Receiver) -> None:
        """Once, before any message."""

    @abc.abstractmethod
    def post(self, message: ToEngine, urgent: bool = False) -> None:
        """An urgent message is worth a system call of its own; others may ride together."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Begin to close. Takes no lock, so that a finalizer may call it."""

    @abc.abstractmethod
    def close(self, timeout: float | None = None) -> None:
        """Fail what waits. Wait so long for the batch in flight, and for the channel's threads."""

    def fresh_version(self) -> int | None:
        """`None` where the engine must be asked, since `version` lags by the way from there."""
        return self.version

    def recall(self, keys: list[bytes]) -> Reply | None:
        """The reply from the cache, if this thread can have it at once."""
        return None

    def receive_soon(self) -> None:  # noqa: B027 (most channels never wait to be asked)
        """Don't count on `assist` for the replies that have come."""

    def assist(self, receive: bool) -> None:  # noqa: B027
        """A feeder takes in replies as it needs them, which spares another thread's wake-ups."""

    def snapshot(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Private copies, in the form in which an `Update` carries them."""
        return {name: state_dicts.copied(name, x, self.pool) for name, x in weights.items()}

    def last_stats(self) -> Stats | None:
        """For the engine's owner, once the engine has closed."""
        return None


class Invitation(Protocol):
    """What a client holds: picklable, and enough to reach the engine from another process."""

    @property
    def info(self) -> Info: ...

    def connect(self) -> Channel:
        """Returns at once; if the engine is gone, the channel ends with the reason."""
