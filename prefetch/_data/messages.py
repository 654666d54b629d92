"""What callers and engines say to each other. Every channel carries these same values.

A caller numbers its requests and operations, and never uses a number twice.
"""

import struct
from time import perf_counter
from typing import Annotated, Any, Final

import msgspec

from prefetch._data import text
from prefetch._data.errors import Fault
from prefetch._data.layout import Layout
from prefetch._data.rows import Rows, at_one_width
from prefetch._data.stats import Stats
from prefetch._data.tree import MAX_BYTES, RAGGED
from prefetch._data.weights import Packed, Weight
from prefetch._system.pool import LARGE, Pool

# Priorities, most urgent first.
DIRECT: Final = 0
STREAM: Final = 1
HINT: Final = 2

TOKEN_SIZE: Final = 16  # random bytes that name a session or a frozen handle
KEY_BYTES: Final = 200  # no cache key takes more in a message
# A session's token, the serial of the step whose state to start from (or 0), and this step's.
STEP: Final = struct.Struct(f"<{TOKEN_SIZE}sQQ")


class Info(msgspec.Struct, frozen=True):
    """What a caller must know to turn a sample into a request."""

    max_batch: int
    max_pending: int
    cached: bool
    floats: str | None  # the NumPy dtype in which floating leaves travel, unless in their own
    pad: float | int | dict[str, float | int] | None
    # Like `pads_left`, this is only for version 1 of the protocol, whose clients pad for
    # themselves.
    unpad: bool | tuple[str, ...]
    methods: tuple[str, ...] = ()
    pads_left: bool = False
    # Whether the user has the engine's own module, and so may change it without an update.
    adopted: bool = False
    # Unless it is 0, calls are bounded by these bytes, and only hints by `max_pending`.
    pending_bytes: int = 0
    # Random bytes that tell this engine from one that is started later at the same address.
    identity: bytes = b""
    # The most bytes that a layout's `code` may have, or 0 for no limit.
    largest_layout: int = 0
    # Keeps this connection's cache keys apart, since other programs number their samples too.
    key_scope: bytes = b""
    entry_names: tuple[str, ...] = ()  # the attributes that `forward` and `methods` name
    # A served engine's limits for one connection. With 0 there is none, or the engine is of a
    # release that does not tell them.
    largest_message: int = 0  # the bytes of a call's values and keys, or of an update
    most_sessions: int = 0
    most_frozen: int = 0

    def room_for(self, rows: Rows) -> int:
        return room_for(rows, self.max_pending, self.pending_bytes)

    def samples_per_request(self, layout: Layout) -> int:
        """Returns how many such samples to join into one request.

        Large ones go singly. The engine gathers them anyway, so joining would only add a copy.
        """
        if layout.row_bytes >= LARGE:
            return 1
        most_bytes = min(self.largest_message or MAX_BYTES, MAX_BYTES)
        size = layout.row_bytes + layout.row_texts * text.LONGEST  # at the most
        fitting = most_bytes // (size + KEY_BYTES + layout.row_texts * text.OVERHEAD)
        if self.pending_bytes:
            fitting = min(fitting, self.pending_bytes // max(1, size))
        return min(self.max_pending, max(1, fitting))


def room_for(rows: Rows, max_pending: int, pending_bytes: int) -> int:
    """Returns how many rows like these may be pending."""
    if not pending_bytes:
        return max_pending
    return min(max_pending, max(1, pending_bytes * rows.count // max(1, rows.size())))


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True, omit_defaults=True, gc=False):
    """The base of all messages. They travel as arrays, so the order of fields is the protocol."""

    pass


# ---- Operations, which the engine performs between two batches


class Learner(msgspec.Struct, frozen=True):
    """What a module holds beyond its state dict. `_torch/model/description.py` has the format."""

    nodes: bytes
    tensors: dict[str, Weight]  # those that the nodes name, and arrays
    # For another process, the owner's pickle of the attributes that are not plain data.
    code: Packed | None = None
    # The globals of the owner's program, which that pickle needs.
    globals: Packed | None = None
    # In the engine's own process, those attributes themselves.
    objects: Any = None
    ambient: dict[str, str] = {}  # a client's digests of the globals that a pass reads


class Update(Message, frozen=True):
    """Replaces the model's weights. The reply has the new version and the warnings to show.

    Within one process, a weight may also be a private tensor.
    """

    strict: bool
    weights: dict[str, Weight]
    packed: dict[str, Packed] = {}
    learner: Learner | list[Any] | None = None  # version 1 of the protocol has a list


class Replay(Update, frozen=True):
    """Brings a restarted replica up to date: an update, after the earlier ones that still count."""

    earlier: tuple[Update, ...] = ()


class Freeze(Message, frozen=True):
    """Keeps some weights under `name` until `token` is released. The reply is as for `Update`.

    If some weights have that name already, it keeps those. Otherwise it keeps those of `update`, or
    without one the present ones, which are copied at once if the name is the token.
    """

    token: bytes
    name: bytes = b""
    update: Update | None = None

    def name_at(self, version: int) -> bytes:
        return self.name or self.name_of_version(version)

    @staticmethod
    def name_of_version(version: int) -> bytes:
        """Returns the name that all handles share which freeze the live weights at that version."""
        return b"version %d" % version


class Warmup(Message, frozen=True):
    """Prepares the model for samples like this row. The reply has the warnings to show."""

    row: Rows


class GetStats(Message, frozen=True):
    """Asks for a `Stats`. Unlike the other operations, it does not wait for a pass to end."""


class GetShapes(Message, frozen=True):
    """Asks for the entries of the model's state, by name."""


class StartProfile(Message, frozen=True):
    """Starts to trace the inference threads. The reply is empty."""


class StopProfile(Message, frozen=True):
    """Writes the inference threads' trace to `path`."""

    path: str


Operation = Update | Freeze | Warmup | GetStats | GetShapes | StartProfile | StopProfile


# ---- To the engine

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class Request(Message, frozen=True):
    """Asks for the results of some rows. It gets one reply, unless it is a hint."""

    id: int
    rows: Rows
    keys: list[bytes] | None = None  # one per row; `None` bypasses the cache
    priority: Annotated[int, msgspec.Meta(ge=DIRECT, le=HINT)] = DIRECT
    independent: bool = False  # each row is a sample, with a version or a fault of its own
    # For a step of a session: a `STEP`, and then a byte for each row that says whether to reset it.
    step: bytes | None = None
    # A session's initial state, as one row. It is sent until the first step has returned.
    initial: Rows | None = None
    # The seconds that it has waited for room under `max_pending`, which count in its latency.
    waited: Seconds = 0.0
    batched: bool = False  # its caller can take an output that has no batch axis
    # Whether it is sent before its turn, or its result may be dropped and asked for again. A model
    # that keeps state refuses such a request.
    ahead: bool = False
    # Whether it comes from a proxy that adds a batch axis, whose caller may have passed a batch.
    by_proxy: bool = False
    first: Rows | None = None  # where these rows are only a part of a call: that call's first row
    timeout: Seconds | None = None  # how long its caller waits, if the engine is to know
    # When that time began, by the clock of the caller's machine. One call's requests share it.
    made_at: float = 0.0
    round_trip: Seconds = 0.0  # how much of that time the network takes, there and back

    def within(self, timeout: float) -> "Request":
        """Returns this request with a deadline so many seconds from now."""
        return msgspec.structs.replace(self, timeout=timeout, made_at=perf_counter())

    def mixes_versions(self, parts: list["Part"]) -> bool:
        """Whether these parts of its reply belong together, but an update came between them."""
        return not self.independent and len({part.version for part in parts}) > 1


class Command(Message, frozen=True):
    """Asks for an operation. It gets one reply."""

    id: int
    operation: Operation
    # Random bytes that name a client, and the count of its connections before this one.
    origin: tuple[bytes, int] | None = None


class Cancel(Message, frozen=True):
    """Keeps a request from the model, if it isn't too late. It gets an empty reply with this id."""

    id: int
    # Its rows, if its time ran out while it waited for room. The engine never saw it, and is only
    # to count it as refused.
    refused: Annotated[int, msgspec.Meta(ge=0, le=2**32)] = 0


class Promote(Message, frozen=True):
    """Gives these requests the priority of direct calls. It gets no reply."""

    ids: list[int]


class Release(Message, frozen=True):
    """Frees these sessions and frozen handles. It gets no reply."""

    tokens: list[bytes]


ToEngine = Request | Command | Cancel | Promote | Release


class Pause(msgspec.Struct, frozen=True):
    """A server's word that a peer's requests must wait until it has read its replies, or that they
    need wait no longer. It never travels."""

    is_paused: bool


# ---- From the engine


class Part(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The outcome of a request's rows from `first` up to the next part's."""

    first: int
    rows: Rows | None
    version: int = 0
    fault: Fault | None = None


class Reply(Message, frozen=True):
    """Answers a request or a command.

    It has one of: rows, with the oldest version among them; a fault; parts; an operation's value.
    """

    id: int
    rows: Rows | None = None
    version: int = 0
    fault: Fault | None = None
    parts: tuple[Part, ...] = ()  # in order, for independent rows that fared differently
    value: Stats | list[str] | None = None
    in_order: bool = False  # whether the model keeps state, so that no call may overtake another

    @staticmethod
    def assembled(request: Request, parts: list[Part], pool: Pool | None = None) -> "Reply":
        """Builds a request's reply from parts, in any order, that cover all its rows."""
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
        """Returns an operation's value, or raises its error."""
        if self.fault:
            raise self.fault.exception()
        return self.value
