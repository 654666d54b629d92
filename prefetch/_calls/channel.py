"""The one narrow interface between a process's callers and an engine, wherever that runs."""

import abc
import math
from collections.abc import Callable
from typing import Any, Protocol

from prefetch._calls.waiters import Ticket
from prefetch._data import weights as state_dicts
from prefetch._data.errors import Fault
from prefetch._data.layout import Layout
from prefetch._data.messages import Info, Reply, Request, ToEngine
from prefetch._data.stats import Stats
from prefetch._system.gil import Launches
from prefetch._system.pool import Pool


class Receiver(Protocol):
    """A channel calls these on its own threads. None of them blocks."""

    def deliver(self, replies: list[Reply]) -> None: ...

    def updated(self) -> None:
        """The version has changed."""

    def ended(self, fault: Fault) -> None:
        """No more replies will come."""


class Lane(Protocol):
    """A stream's own way to the engine, from which its readers take the replies themselves."""

    def send(self, request: Request, ticket: Ticket) -> bool:
        """Whether the request fits. Its reply may still come by the channel."""

    def promote(self, number: int) -> bool:
        """Whether that request is in the lane."""

    def collect(self) -> list[Ticket] | None:
        """The tickets that have now got their replies; or `None` if the engine has left it."""

    def on_the_next_reply(self, notify: Callable[[], None]) -> None: ...

    def close(self, reuse: bool) -> None: ...


# From the layouts of the samples and of their results, the rows in a slot, the count of slots, and
# whether the rows are independent. Without the results' layout, only an old lane can be had again.
OpenLane = Callable[[Layout, Layout | None, int, int, bool], Lane | None]


class VersionCell(Protocol):
    """Its one item is the newest version that this process knows. Streams read it for each row."""

    def __getitem__(self, index: int, /) -> int: ...


class Channel(abc.ABC):
    """Safe on any thread. Only `exchange` and `close` wait for the model."""

    info: Info
    pool: Pool | None = None  # where callers put large samples
    version_cell: VersionCell = (0,)
    version_expires = math.inf  # by `time.monotonic`; from then on, reading the cell may block
    open_lane: OpenLane | None = None
    shares_the_gil = False  # with the model
    launches: Launches | None = None  # of a model on a GPU that shares the GIL
    # Where there is one: posts a process's only request and waits for the reply; or returns `None`.
    exchange: Callable[[Request], Reply | None] | None = None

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
        """`None` where the engine must be asked, since the cell lags by the way from there."""
        return self.version_cell[0]

    def version_within(self, timeout: float) -> int:
        """What the cell says. Raises `TimeoutError` if reading it blocks for too long."""
        return self.version_cell[0]

    def recall(self, keys: list[bytes]) -> Reply | None:
        """The reply from the cache, if this thread can have it at once."""
        return None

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
