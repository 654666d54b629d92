"""Which replica gets which rows, and what follows when one dies. Plain state: no Ray, no thread.

Rows that were in flight when a replica died go to another. Those that have seen two deaths run
with no others of this process beside them, so that a further death can be blamed on them.
"""

import itertools
from collections import deque
from collections.abc import Sequence

import msgspec
import xxhash

from prefetch._data.errors import Fault
from prefetch._data.messages import (
    DIRECT,
    HINT,
    TOKEN_SIZE,
    Cancel,
    Part,
    Promote,
    Release,
    Reply,
    Request,
    ToEngine,
)
from prefetch._data.rules import NOT_IN_PARTS

_SUSPECT_AFTER = 2  # deaths
_GUILTY_AFTER = 4
_KILLER = Fault(
    "ModelError", f"a replica died {_GUILTY_AFTER} times while it had this sample", "ActorDiedError"
)


class _Progress(msgspec.Struct, eq=False):
    request: Request
    shares: list["_Share"] = []
    parts: list[Part] = []
    open: bool = True


class _Share(msgspec.Struct, eq=False):
    """A request's rows, or those of them that go to one replica."""

    progress: _Progress
    places: Sequence[int]
    home: int | None  # the replica that their keys belong to
    deaths: int = 0
    id: int = -1
    route: "Route | None" = None


class Route:
    """One replica, as this process sees it."""

    def __init__(self) -> None:
        self.up = True
        self.outbox: list[ToEngine] = []
        self.shares: dict[int, _Share] = {}
        self.rows = 0
        self.sessions = 0
        self.reserved = False  # for suspects


class Router:
    def __init__(self, replicas: int, max_batch: int) -> None:
        self.routes = [Route() for _ in range(replicas)]
        self.replies: list[Reply] = []  # for the caller to take and deliver
        self.open: dict[int, _Progress] = {}  # by the request's id
        self._max_batch = max_batch
        self._ids = itertools.count()
        self._waiting: deque[_Share] = deque()
        self._suspects: deque[_Share] = deque()
        self._sessions: dict[bytes, Route] = {}  # by token

    def add(self, request: Request) -> None:
        homes: dict[int, list[int]] = {}
        for place, key in enumerate(request.keys or ()):
            homes.setdefault(xxhash.xxh3_64_intdigest(key) % len(self.routes), []).append(place)
        progress = _Progress(request)
        shares = [_Share(progress, places, home) for home, places in homes.items()]
        if request.priority != HINT:
            progress.shares = shares or [_Share(progress, range(request.rows.count), None)]
            self.open[request.id] = progress
            if not request.step or request.initial:
                self._waiting.extend(progress.shares)
            elif route := self._sessions.get(request.step[:TOKEN_SIZE]):
                self._assign(route, progress.shares[0])
            else:
                self._end(Reply(request.id, fault=Fault.lost_session()))
            return
        for share in shares:
            if share.home is not None and self.routes[share.home].up:
                self.routes[share.home].outbox.append(self._request_for(share))

    def cancel(self, number: int) -> None:
        if progress := self.open.pop(number, None):
            shares, progress.shares, progress.open = progress.shares, [], False
            for share in shares:
                if route := share.route:
                    self._release(route, share)
                    route.outbox.append(Cancel(share.id))

    def promote(self, number: int) -> None:
        if progress := self.open.get(number):
            progress.request = msgspec.structs.replace(progress.request, priority=DIRECT)
            for share in progress.shares:
                if share.route:
                    share.route.outbox.append(Promote([share.id]))

    def release(self, tokens: list[bytes]) -> list[bytes]:
        """Returns those that are no sessions."""
        others = []
        for token in tokens:
            if route := self._sessions.pop(token, None):
                route.sessions -= 1
                route.outbox.append(Release([token]))
            else:
                others.append(token)
        return others

    def dispatch(self) -> None:
        """Put whatever can go now in the routes' outboxes."""
        up = [route for route in self.routes if route.up]
        while self._suspects and not self._suspects[0].progress.open:
            self._suspects.popleft()
        for route in up:
            route.reserved = route.reserved and bool(route.shares or self._suspects)
        if self._suspects and up:
            apart = next((route for route in up if route.reserved), up[-1])
            apart.reserved = True
            if not apart.shares:
                self._assign(apart, self._suspects.popleft())
        free = [route for route in up if not route.reserved]
        while free and self._waiting:
            share = self._waiting.popleft()
            if not share.progress.open:
                continue
            if share.progress.request.step:
                self._assign(min(free, key=lambda route: route.sessions), share)
            elif share.home is None:
                self._assign(min(free, key=_load), share)
            else:
                home = self.routes[share.home]
                self._assign(home if home in free else free[share.home % len(free)], share)

    def answered(self, route: Route, replies: list[Reply]) -> None:
        for reply in replies:
            if share := route.shares.get(reply.id):
                self._release(route, share)
                self._place(share, reply)

    def died(self, route: Route) -> None:
        route.up, route.reserved, route.outbox, route.sessions = False, False, [], 0
        self._sessions = {token: x for token, x in self._sessions.items() if x is not route}
        for share in list(route.shares.values()):
            self._release(route, share)
            share.deaths += 1
            if share.progress.request.step and not share.progress.request.initial:
                self._place(share, Reply(share.id, fault=Fault.lost_session()))
            elif share.deaths >= _GUILTY_AFTER:
                self._place(share, Reply(share.id, fault=_KILLER))
            elif share.deaths >= _SUSPECT_AFTER:
                self._suspects.extend(_one_sample_each(share))
            else:
                self._waiting.append(share)

    def _request_for(self, share: _Share) -> Request:
        request, share.id = share.progress.request, next(self._ids)
        rows, keys = request.rows, request.keys
        if len(share.places) < rows.count:
            rows, keys = rows.chosen(share.places), keys and [keys[n] for n in share.places]
            if not request.independent and request.priority != HINT:
                request = msgspec.structs.replace(request, first=request.rows.slice(0, 1))
        return msgspec.structs.replace(request, id=share.id, rows=rows, keys=keys)

    def _assign(self, route: Route, share: _Share) -> None:
        if step := share.progress.request.step:  # a session stays where it began
            route.sessions += (token := step[:TOKEN_SIZE]) not in self._sessions
            route = self._sessions.setdefault(token, route)
        route.outbox.append(self._request_for(share))
        route.shares[share.id], share.route = share, route
        route.rows += len(share.places)

    def _release(self, route: Route, share: _Share) -> None:
        if route.shares.pop(share.id, None):
            route.rows -= len(share.places)
        share.route = None

    def _place(self, share: _Share, reply: Reply) -> None:
        progress, places = share.progress, share.places
        request = progress.request
        if not progress.open:
            return
        if reply.fault == NOT_IN_PARTS and request.keys:
            self._add_again_whole(request)
            return
        fails_all = reply.fault and (reply.fault.ends_handle or not request.independent)
        if fails_all or len(places) == request.rows.count:
            self._end(msgspec.structs.replace(reply, id=request.id))
            return
        parts = reply.parts or [Part(0, reply.rows, reply.version, reply.fault)]
        for part, stop in zip(
            parts, [*(each.first for each in parts[1:]), len(places)], strict=True
        ):
            own = places[part.first : stop]
            singles = part.rows.split(range(len(own) + 1)) if part.rows else [None] * len(own)
            for place, row in zip(own, singles, strict=True):
                progress.parts.append(Part(place, row, part.version, part.fault))
        if len(progress.parts) < request.rows.count:
            return
        if request.rows.count <= self._max_batch and request.mixes_versions(progress.parts):
            self._add_again_whole(request)
        else:
            self._end(Reply.assembled(request, progress.parts))

    def _add_again_whole(self, request: Request) -> None:
        self.cancel(request.id)
        self.add(msgspec.structs.replace(request, keys=None))

    def _end(self, reply: Reply) -> None:
        self.cancel(reply.id)
        self.replies.append(reply)


def _one_sample_each(share: _Share) -> list[_Share]:
    progress = share.progress
    if not progress.request.independent or len(share.places) < 2:
        return [share]
    singles = [_Share(progress, [place], share.home, share.deaths) for place in share.places]
    progress.shares += singles
    return singles


def _load(route: Route) -> int:
    return route.rows
