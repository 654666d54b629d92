"""What callers and engines say to each other. Every channel carries these same values.

A caller numbers its requests and operations, and never uses a number twice.
"""

import struct
from typing import Annotated, Any, Final

import msgspec

from prefetch._data.errors import Fault
from prefetch._data.layout import Layout
from prefetch._data.rows import Rows, at_one_width
from prefetch._data.stats import Stats
from prefetch._data.tree import RAGGED
from prefetch._data.weights import Packed, Weight
from prefetch._system.pool import LARGE, Pool

# Priorities, most urgent first.
DIRECT: Final = 0
STREAM: Final = 1
HINT: Final = 2

TOKEN_SIZE: Final = 16  # random bytes that name a session or a frozen handle
# A session's token, the serial of the step whose state to start from (or 0), and this step's.
STEP: Final = struct.Struct(f"<{TOKEN_SIZE}sQQ")


class Info(msgspec.Struct, frozen=True):
    """What a caller must know to turn a sample into a request."""

    max_batch: int
    max_pending: int
    cached: bool
    floats: str | None  # the NumPy dtype in which floating leaves travel, unless in their own
    pad: float | int | dict[str, float | int] | None
    unpad: (
        bool | tuple[str, ...]
    )  # as `pads_left`, for version 1 of the protocol, whose clients pad
    methods: tuple[str, ...] = ()
    pads_left: bool = False
    adopted: bool = False  # the user has the module too, and may change it with no update
    pending_bytes: int = 0  # unless 0, calls are bounded by this, and only hints by `max_pending`
    identity: bytes = b""  # of this run of the engine
    largest_layout: int = 0  # bytes of its `code`, unless 0
    key_scope: bytes = b""  # of one connection, since other programs number their samples too
    entry_names: tuple[str, ...] = ()  # the attributes that `forward` and `methods` name

    def room_for(self, layout: Layout) -> int:
        return room_for(layout, self.max_pending, self.pending_bytes)

    def samples_per_request(self, layout: Layout) -> int:
        """Large ones go singly: the engine gathers them anyway, so joining is a copy more."""
        return self.room_for(layout) if layout.row_bytes < LARGE else 1


def room_for(layout: Layout, max_pending: int, pending_bytes: int) -> int:
    """How many such rows may be pending."""
    if not pending_bytes:
        return max_pending
    return min(max_pending, max(1, pending_bytes // max(1, layout.row_bytes)))


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True, omit_defaults=True, gc=False):
    pass


# ---- Operations, which the engine performs between two batches


class Learner(msgspec.Struct, frozen=True):
    """What a module holds beyond its state dict. `_torch/model/description.py` has the format."""

    nodes: bytes
    tensors: dict[str, Weight]  # those that the nodes name, and arrays
    code: Packed | None = None  # the owner's pickle of what is no data, for another process
    globals: Packed | None = None  # the program's own, which go with that
    objects: Any = None  # in the engine's own process, what is no data itself
    ambient: dict[str, str] = {}  # a client's digests of the globals that a pass reads


class Update(Message, frozen=True):
    """Replies with the new version and the warnings to show.

    Within one process, a weight may also be a private tensor.
    """

    strict: bool
    weights: dict[str, Weight]
    packed: dict[str, Packed] = {}
    learner: Learner | list[Any] | None = None  # version 1 of the protocol has a list


class Replay(Update, frozen=True):
    """For a replica that has restarted: an update, after those before it that still count."""

    earlier: tuple[Update, ...] = ()


class Freeze(Message, frozen=True):
    """Keep some weights under `name` until `token` is released. Replies as `Update` does.

    They are those that have the name already; or `update`'s; or else the present ones, which are
    copied at once if the name is the token.
    """

    token: bytes
    name: bytes = b""
    update: Update | None = None

    def name_at(self, version: int) -> bytes:
        return self.name or self.name_of_version(version)

    @staticmethod
    def name_of_version(version: int) -> bytes:
        """The name that all handles share which freeze the live model's weights at that version."""
        return b"version %d" % version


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


Operation = Update | Freeze | Warmup | GetStats | GetShapes | StartProfile | StopProfile


# ---- To the engine


class Request(Message, frozen=True):
    """A run of rows to compute. It gets one reply, unless it is a hint."""

    id: int
    rows: Rows
    keys: list[bytes] | None = None  # one per row; `None` bypasses the cache
    priority: Annotated[int, msgspec.Meta(ge=DIRECT, le=HINT)] = DIRECT
    independent: bool = False  # each row is a sample, with a version or a fault of its own
    step: bytes | None = None  # of a session: a `STEP`, and then a byte for each row to reset
    initial: Rows | None = None  # until a session's first step has returned: its state, as one row
    waited: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0  # seconds, for room
    batched: bool = False  # its caller can take an output that has no batch axis
    ahead: bool = False  # out of its turn, or its result may be dropped and asked for again
    by_proxy: bool = False  # an unbatched one, whose caller may have meant a batch
    first: Rows | None = None  # where these rows are only a part of a call: that call's first row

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


class Release(Message, frozen=True):
    """Free these sessions and frozen handles. It gets no reply."""

    tokens: list[bytes]


ToEngine = Request | Command | Cancel | Promote | Release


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
            whole = Rows.joined(at_one_width(rows) if other else rows, pool)
            return Reply(request.id, whole, min(versions))
        except MemoryError:
            return Reply(request.id, fault=Fault.too_large("result"))

    def outcome(self) -> Any:
        """An operation's value; or raises its error."""
        if self.fault:
            raise self.fault.exception()
        return self.value
