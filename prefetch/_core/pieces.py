"""The scheduler's notes on requests: the pieces that it queues, and who wants their rows."""

import itertools
from collections.abc import Sequence
from typing import Final, Protocol

import msgspec

from prefetch._core.holdings import SessionStep
from prefetch._data.messages import Part, Reply, Request
from prefetch._data.rows import Rows

NOT_QUEUED: Final = -1


class Peer(Protocol):
    """One process's callers, as the engine sees them."""

    def deliver(self, replies: list[Reply]) -> None:
        """Called on a thread of the library's, with no lock held. It must not block."""


Asker = tuple[Peer, int]  # with the id of its message


class Assembly(msgspec.Struct, eq=False):
    """The progress of a request whose rows may be computed apart."""

    asker: Asker
    request: Request
    priority: int
    sent: float
    parts: list[Part] = []  # the finished rows, in no order
    pieces: dict["Piece", None] = {}  # those that hold its unfinished rows
    fed: int = 0  # rows handed to pieces so far
    done: int = 0
    open: bool = True
    one_by_one: bool = False  # each of its rows has a pass of its own


class Claim(msgspec.Struct, eq=False):
    """A piece's rows from `start` on are the assembly's rows `places`."""

    assembly: Assembly
    start: int
    places: Sequence[int]


class Piece(msgspec.Struct, eq=False, gc=False):
    """At most a batch's worth of rows. It is one asker's whole request, or else it has claims.

    The garbage collector does not see pieces, so whoever ends one must drop its claims.
    """

    rows: Rows
    priority: int
    sent: float
    request: Request | None = None  # that it was made for, unless that is a hint
    asker: Asker | None = None
    divisible: bool = False
    claims: dict[Assembly, list[Claim]] | None = None
    keys: list[bytes] | None = None
    queue: int = NOT_QUEUED  # the priority under which it waits
    session_step: SessionStep | None = None
    alone: bool = False  # it shares its batch with no other

    def add(self, claim: Claim) -> None:
        self.claims = self.claims or {}
        self.claims.setdefault(claim.assembly, []).append(claim)
        claim.assembly.pieces[self] = None

    def take_claims(self) -> list[Claim]:
        """Unties it from the requests that want its rows."""
        claims, taken, self.claims = self.claims or {}, [], None
        for assembly, own in claims.items():
            assembly.pieces.pop(self, None)
            taken += own
        return taken

    def unclaimed_keys(self) -> list[bytes]:
        """The keys of the rows that no request wants."""
        keys, claimed = self.keys or [], set[int]()
        for claim in itertools.chain.from_iterable((self.claims or {}).values()):
            if len(claim.places) == len(keys):
                return []
            claimed.update(range(claim.start, claim.start + len(claim.places)))
        return [key for row, key in enumerate(keys) if row not in claimed]

    def divided(self, bounds: Sequence[int]) -> list["Piece"]:
        """New pieces, between each bound and the next, which take over its claims."""
        pieces, claims = [], self.take_claims()
        spans = itertools.pairwise(bounds)
        for (start, stop), rows in zip(spans, self.rows.split(bounds), strict=True):
            keys = self.keys and self.keys[start:stop]
            piece = Piece(rows, self.priority, self.sent, self.request, divisible=True, keys=keys)
            for claim in claims:
                if places := claim.places[max(start - claim.start, 0) : max(stop - claim.start, 0)]:
                    piece.add(Claim(claim.assembly, max(claim.start - start, 0), places))
            pieces.append(piece)
        return pieces
