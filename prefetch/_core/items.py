"""The records of the work that waits for a pass.

The unit of work is a `BatchItem`. Most requests are exactly one. A request that is larger than a
batch, or has keys, gets a `RequestProgress` instead, and its rows are computed in any number of
items. `RowMapping`s then say which rows of an item belong to which request. Requests with the same
key share a row, so one item may serve many. All this is plain state under the core's lock.

Items belong to **flows**, which take turns, so that no flood holds up the others. A flow is one
peer's calls with about the same time-out, and about the same number of passes each.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from prefetch._core.sessions import SessionStep
from prefetch._data.messages import Part, Reply, Request
from prefetch._data.rows import Rows


class Peer(Protocol):
    """One process's callers, as the engine sees them."""

    def deliver(self, replies: list[Reply]) -> None:
        """Called on a thread of the library's, with no lock held. It must not block."""


# Names a request or a command: the peer that sent it, and the id that it has there.
RequestKey = tuple[Peer, int]


class Grade(NamedTuple):
    """What the calls of one flow have in common. Under overload, grades share the engine evenly."""

    timeout: float | None = None  # rounded down
    size: int = 0  # the bits in the number of passes that a call needs after its first


class GradedFlow(NamedTuple):
    """Names a flow. One of the usual grade is named by its peer alone, which is quicker."""

    peer: Peer
    grade: Grade


# `None` is the flow of hints, of rows that several flows want, and of a model that keeps state.
Flow = Peer | GradedFlow | None


class RequestProgress(msgspec.Struct, eq=False):
    """The progress of a request whose rows may be computed apart."""

    request_key: RequestKey
    request: Request
    priority: int
    sent: float
    flow: Flow
    parts: list[Part] = []  # the finished rows, in no order
    items: dict["BatchItem", None] = {}  # those that hold its unfinished rows
    fed: int = 0  # rows handed to items so far
    done: int = 0
    open: bool = True
    has_run: bool = False  # whether a pass has been spent on it
    one_by_one: bool = False  # each of its rows has a pass of its own


class RowMapping(msgspec.Struct, eq=False):
    """Says that an item's rows from `start` on are the rows `places` of a request."""

    progress: RequestProgress
    start: int
    places: Sequence[int]


class BatchItem(msgspec.Struct, eq=False, gc=False):
    """At most a batch's worth of rows, which go into a batch together.

    Either it is a whole request and has a `request_key`, or it has `mappings`. Those form a cycle
    with it, and for speed the garbage collector does not see items. So whoever ends an item must
    call `take_mappings`.
    """

    rows: Rows
    priority: int
    sent: float
    flow: Flow
    # The request that it was made for, unless that is a hint.
    request: Request | None = None
    request_key: RequestKey | None = None
    # Whether its rows may be cut apart, to fill a batch or to find the one that fails.
    divisible: bool = False
    mappings: dict[RequestProgress, list[RowMapping]] | None = None
    keys: list[bytes] | None = None
    line: "Line | None" = None  # where it waits, if it does
    session_step: SessionStep | None = None
    alone: bool = False  # it shares its batch with no other

    def add(self, mapping: RowMapping) -> None:
        self.mappings = self.mappings or {}
        self.mappings.setdefault(mapping.progress, []).append(mapping)
        mapping.progress.items[self] = None

    def take_mappings(self) -> list[RowMapping]:
        """Detaches the item from the requests that want its rows, and returns the mappings."""
        mappings, taken, self.mappings = self.mappings or {}, [], None
        for progress, own in mappings.items():
            progress.items.pop(self, None)
            taken += own
        return taken

    def is_begun(self) -> bool:
        """Whether it continues a large request, whose earlier passes would be wasted without it."""
        return bool(self.mappings) and next(iter(self.mappings or ())).has_run

    def unwanted_keys(self) -> list[bytes]:
        """Returns the keys of the rows that no request wants."""
        keys = self.keys or []
        wanted: set[int] = set()
        for mapping in itertools.chain.from_iterable((self.mappings or {}).values()):
            if len(mapping.places) == len(keys):
                return []
            wanted.update(range(mapping.start, mapping.start + len(mapping.places)))
        return [key for row, key in enumerate(keys) if row not in wanted]

    def divided(self, bounds: Sequence[int]) -> list["BatchItem"]:
        """Returns new items, from each bound to the next, which take over the mappings."""
        items, mappings = [], self.take_mappings()
        spans = itertools.pairwise(bounds)
        for (start, stop), rows in zip(spans, self.rows.split(bounds), strict=True):
            keys = self.keys and self.keys[start:stop]
            item = BatchItem(
                rows, self.priority, self.sent, self.flow, self.request, divisible=True, keys=keys
            )
            for mapping in mappings:
                if places := mapping.places[
                    max(start - mapping.start, 0) : max(stop - mapping.start, 0)
                ]:
                    item.add(RowMapping(mapping.progress, max(mapping.start - start, 0), places))
            items.append(item)
        return items


class Line(msgspec.Struct, eq=False):
    """The waiting items of one priority, flow and form, oldest first. It ends when it empties."""

    flow: Flow
    # What items must have in common to share a batch: their layout, and for a session's step also
    # the shapes of its state. It is `None` for the items that must run alone.
    form: Hashable
    items: OrderedDict[BatchItem, None]
    grade: Grade
    rows: int = 0
    served: int = 0  # items so far
    # The times of its last few turns, each with the rows that it then gave to the batch.
    turns: tuple[tuple[float, int], ...] = ()
    has_refused: bool = False  # whether a call was refused for the wait in this line
