"""What callers and engines say to each other. Every channel carries these same values.

A caller numbers its requests and operations, and never uses a number twice.
"""

from typing import Annotated, Any, Final

import msgspec

from prefetch._data import ragged
from prefetch._data.errors import Fault
from prefetch._data.packing import Packed
from prefetch._data.rows import Rows
from prefetch._data.stats import Stats
from prefetch._data.tree import RAGGED
from prefetch._data.weights import Weight
from prefetch._system.pool import Pool

# Priorities, most urgent first.
DIRECT: Final = 0
STREAM: Final = 1
HINT: Final = 2


class Info(msgspec.Struct, frozen=True):
    """What a caller must know to turn a sample into a request."""

    max_batch: int
    max_pending: int
    cached: bool
    floats: str | None  # the NumPy dtype in which floating leaves travel
    pad: float | int | dict[str, float | int] | None
    unpad: bool | tuple[str, ...]
    warnings: tuple[str, ...] = ()  # from loading the model


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True, omit_defaults=True, gc=False):
    pass


# ---- Operations, which the engine performs between two batches


class Learner(msgspec.Struct, frozen=True, array_like=True):
    """What a module shows beyond its state dict."""

    training: bool
    transient: list[str]  # the non-persistent buffers among the weights
    attributes: dict[str, str]  # digests of the plain tensors; empty for `None`


class Update(Message, frozen=True):
    """Replies with the new version and the warnings to show.

    Within one process, a weight may also be a private tensor.
    """

    strict: bool
    weights: dict[str, Weight]
    packed: dict[str, Packed] = {}
    learner: Learner | None = None
    already_loaded: bool = False  # by another engine that has adopted the same module


class Warmup(Message, frozen=True):
    """Replies with the warnings to show."""

    row: Rows


class GetStats(Message, frozen=True):
    """Replies with a `Stats`, and does not wait for a pass."""


class GetShapes(Message, frozen=True):
    """Replies with the entries of the model's state, by name."""


class StartProfile(Message, frozen=True):
    """Replies with nothing."""


class StopProfile(Message, frozen=True):
    """Writes the inference threads' trace to `path`."""

    path: str


Operation = Update | Warmup | GetStats | GetShapes | StartProfile | StopProfile


# ---- To the engine


class Target(msgspec.Struct, frozen=True, array_like=True):
    """What a request runs on. `None` means the model's own call, its newest weights, no state."""

    method: str | None = None
    weights: int | None = None
    session: int | None = None


class Request(Message, frozen=True):
    """A run of rows to compute. It gets one reply, unless it is a hint."""

    id: int
    rows: Rows
    keys: list[bytes] | None = None  # one per row; `None` bypasses the cache
    priority: Annotated[int, msgspec.Meta(ge=DIRECT, le=HINT)] = DIRECT
    independent: bool = False  # each row is a sample, with a version or a fault of its own
    target: Target | None = None

    def mixes_versions(self, parts: list["Part"]) -> bool:
        """Whether these parts of its reply belong together, but an update came between them."""
        return not self.independent and len({part.version for part in parts}) > 1


class Command(Message, frozen=True):
    """It gets one reply."""

    id: int
    operation: Operation


class Cancel(Message, frozen=True):
    """Keep a request from the model, if it isn't too late. It gets an empty reply with this id."""

    id: int


class Promote(Message, frozen=True):
    """Treat these requests as direct."""

    ids: list[int]


ToEngine = Request | Command | Cancel | Promote


# ---- From the engine


class Part(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The outcome of a request's rows from `first` up to the next part's."""

    first: int
    rows: Rows | None
    version: int = 0
    fault: Fault | None = None


class Reply(Message, frozen=True):
    """Rows and their oldest version, or a fault, or parts, or an operation's value."""

    id: int
    rows: Rows | None = None
    version: int = 0
    fault: Fault | None = None
    parts: tuple[Part, ...] = ()  # in order, for independent rows that fared differently
    value: Stats | list[str] | None = None

    @staticmethod
    def assembled(request: Request, parts: list[Part], pool: Pool | None = None) -> "Reply":
        """From parts in any order, which cover all the request's rows."""
        parts = sorted(parts, key=lambda part: part.first)
        rows = [part.rows for part in parts if part.rows]
        versions = {part.version for part in parts if part.rows}
        other = next((each for each in rows if each.layout.code != rows[0].layout.code), None)
        if request.independent and (other or len(versions) != 1 or len(rows) < len(parts)):
            return Reply(request.id, version=min(versions, default=0), parts=tuple(parts))
        if other and other.layout.tree != RAGGED:
            return Reply(request.id, fault=Fault.changed_output(rows[0].layout, other.layout))
        try:
            whole = Rows.joined(ragged.evened(rows) if other else rows, pool)
            return Reply(request.id, whole, min(versions))
        except MemoryError:
            return Reply(request.id, fault=Fault.too_large("result"))

    def outcome(self) -> Any:
        """An operation's value; or raises its error."""
        if self.fault:
            raise self.fault.exception()
        return self.value
