"""Which replica gets which rows, and what follows when one dies. Plain state: no Ray, no thread.

A request with cache keys is divided into *shares*, one for each replica that owns some of its keys.
Any other request is a single share.

A share that was in flight when its replica died goes to another. After two deaths it is a
*suspect*, and runs with nothing else of this process beside it, so that a further death can be
blamed on it.
"""

import itertools
import operator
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
_KILLS_REPLICAS = Fault(
    "ModelError", f"a replica died {_GUILTY_AFTER} times while it had this sample", "ActorDiedError"
)
_ROWS = operator.attrgetter("rows")


class _Call(msgspec.Struct, eq=False):
    """A caller's request, until it has its reply or is cancelled."""

    request: Request
    shares: list["_Share"] = []
    parts: list[Part] = []  # its finished rows, one each and in no order, if it was divided
    open: bool = True  # once false, its shares are skipped wherever they still wait


class _Share(msgspec.Struct, eq=False):
    """A request's rows, or those of them that go to one replica."""

    call: _Call
    indices: Sequence[int]  # of its rows in the request
    home: int | None  # the replica that their keys belong to
    deaths: int = 0
    id: int = -1  # of the request that carries it, which is new for each try
    route: "Route | None" = None  # while it is in flight


class Route:
    """One replica, as this process sees it."""

    def __init__(self) -> None:
        self.up = True
        self.outbox: list[ToEngine] = []  # for the channel to take and send
        self.shares: dict[int, _Share] = {}  # those in flight, by id
        self.rows = 0  # in those shares
        self.sessions = 0
        self.reserved = False  # for suspects, so it gets nothing else


class Router:
    def __init__(self, replicas: int, max_batch: int) -> None:
        self.routes = [Route() for _ in range(replicas)]
        self.replies: list[Reply] = []  # for the channel to take and deliver
        self.open: dict[int, _Call] = {}  # by the request's id
        self._max_batch = max_batch
        self._ids = itertools.count()
        self._waiting: deque[_Share] = deque()
        self._suspects: deque[_Share] = deque()
        self._sessions: dict[bytes, Route] = {}  # by token

    def add(self, request: Request) -> None:
        homes: dict[int, list[int]] = {}
        for index, key in enumerate(request.keys or ()):
            homes.setdefault(xxhash.xxh3_64_intdigest(key) % len(self.routes), []).append(index)
        call = _Call(request)
        shares = [_Share(call, indices, home) for home, indices in homes.items()]
        if request.priority == HINT:
            # A hint gets no reply, and is of use only in the cache that will be asked for its keys.
            for home, share in zip(homes, shares, strict=True):
                if self.routes[home].up:
                    self.routes[home].outbox.append(self._request_for(share))
            return
        call.shares = shares or [_Share(call, range(request.rows.count), home=None)]
        self.open[request.id] = call
        if not request.step or request.initial:
            self._waiting.extend(call.shares)
        elif route := self._sessions.get(request.step[:TOKEN_SIZE]):
            self._assign(route, call.shares[0])
        else:
            self._end(Reply(request.id, fault=Fault.lost_session()))

    def cancel(self, number: int) -> None:
        if call := self.open.pop(number, None):
            shares, call.shares, call.open = call.shares, [], False
            for share in shares:
                if route := share.route:
                    self._unassign(route, share)
                    route.outbox.append(Cancel(share.id))

    def withdraw(self, cancel: Cancel) -> None:
        """Acts on a caller's `Cancel`, and replies to it as a replica would."""
        self.cancel(cancel.id)
        self.replies.append(Reply(cancel.id))
        if cancel.refused and (route := next((each for each in self.routes if each.up), None)):
            route.outbox.append(Cancel(next(self._ids), cancel.refused))

    def promote(self, number: int) -> None:
        if call := self.open.get(number):
            call.request = msgspec.structs.replace(call.request, priority=DIRECT)
            for share in call.shares:
                if share.route:
                    share.route.outbox.append(Promote([share.id]))

    def release(self, tokens: list[bytes]) -> list[bytes]:
        """Frees the sessions among the tokens, and returns the others, for the registry."""
        others = []
        for token in tokens:
            if route := self._sessions.pop(token, None):
                route.sessions -= 1
                route.outbox.append(Release([token]))
            else:
                others.append(token)
        return others

    def dispatch(self) -> None:
        """Puts whatever can go now in the routes' outboxes."""
        up = [route for route in self.routes if route.up]
        while self._suspects and not self._suspects[0].call.open:
            self._suspects.popleft()
        for route in up:
            route.reserved = route.reserved and bool(route.shares or self._suspects)
        if self._suspects and up:
            quarantine = next((route for route in up if route.reserved), up[-1])
            quarantine.reserved = True
            if not quarantine.shares:  # it first finishes what it has
                self._assign(quarantine, self._suspects.popleft())
        free = [route for route in up if not route.reserved]
        while free and self._waiting:
            share = self._waiting.popleft()
            if not share.call.open:
                continue
            if share.call.request.step:
                self._assign(min(free, key=lambda route: route.sessions), share)
            elif share.home is None:
                self._assign(min(free, key=_ROWS), share)
            else:
                home = self.routes[share.home]
                self._assign(home if home in free else free[share.home % len(free)], share)

    def answered(self, route: Route, replies: list[Reply]) -> None:
        for reply in replies:
            if share := route.shares.get(reply.id):
                self._unassign(route, share)
                self._record(share, reply)

    def died(self, route: Route, had_them: bool = True) -> None:
        """Without `had_them`, it died before the shares in flight came, so none is to blame."""
        route.up, route.reserved, route.outbox, route.sessions = False, False, [], 0
        self._sessions = {token: x for token, x in self._sessions.items() if x is not route}
        for share in list(route.shares.values()):
            self._unassign(route, share)
            share.deaths += had_them
            if share.call.request.step and not share.call.request.initial:
                self._record(share, Reply(share.id, fault=Fault.lost_session()))
            elif share.deaths >= _GUILTY_AFTER:
                self._record(share, Reply(share.id, fault=_KILLS_REPLICAS))
            elif share.deaths >= _SUSPECT_AFTER:
                self._suspects.extend(_one_sample_each(share))
            else:
                self._waiting.append(share)

    def _request_for(self, share: _Share) -> Request:
        request, share.id = share.call.request, next(self._ids)
        rows, keys = request.rows, request.keys
        if len(share.indices) < rows.count:
            rows, keys = rows.chosen(share.indices), keys and [keys[n] for n in share.indices]
            if not request.independent and request.priority != HINT:
                # The checks compare a call's rows with its first, which this share may lack.
                request = msgspec.structs.replace(request, first=request.rows.slice(0, 1))
        return msgspec.structs.replace(request, id=share.id, rows=rows, keys=keys)

    def _assign(self, route: Route, share: _Share) -> None:
        if step := share.call.request.step:  # a session stays where it began
            route.sessions += (token := step[:TOKEN_SIZE]) not in self._sessions
            route = self._sessions.setdefault(token, route)
        route.outbox.append(self._request_for(share))
        route.shares[share.id], share.route = share, route
        route.rows += len(share.indices)

    def _unassign(self, route: Route, share: _Share) -> None:
        if route.shares.pop(share.id, None):
            route.rows -= len(share.indices)
        share.route = None

    def _record(self, share: _Share, reply: Reply) -> None:
        """Takes a share's outcome, and ends its request if that is now decided."""
        call, indices = share.call, share.indices
        request = call.request
        if not call.open:
            return
        if reply.fault == NOT_IN_PARTS and request.keys:
            self._add_again_whole(request)
            return
        fault = reply.fault
        fails_all = fault and (fault.ends_handle or fault.is_refusal or not request.independent)
        if fails_all or len(indices) == request.rows.count:
            self._end(msgspec.structs.replace(reply, id=request.id))
            return
        call.parts += _single_rows(reply, indices)
        if len(call.parts) < request.rows.count:
            return
        if request.rows.count <= self._max_batch and request.mixes_versions(call.parts):
            self._add_again_whole(request)
        else:
            self._end(Reply.assembled(request, call.parts))

    def _add_again_whole(self, request: Request) -> None:
        """Sends all the rows to one replica, past the cache.

        That is for a model that needs a call's rows together, or if an update came between shares.
        """
        self.cancel(request.id)
        self.add(msgspec.structs.replace(request, keys=None))

    def _end(self, reply: Reply) -> None:
        self.cancel(reply.id)
        self.replies.append(reply)


def _one_sample_each(share: _Share) -> list[_Share]:
    """Divides a stream's share, so that only the guilty sample fails."""
    call = share.call
    if not call.request.independent or len(share.indices) < 2:
        return [share]
    singles = [_Share(call, [index], share.home, share.deaths) for index in share.indices]
    call.shares += singles
    return singles


def _single_rows(reply: Reply, indices: Sequence[int]) -> list[Part]:
    """Cuts a share's reply into rows, since they need not be neighbours in the request."""
    parts = reply.parts or [Part(0, reply.rows, reply.version, reply.fault)]
    stops = [*(part.first for part in parts[1:]), len(indices)]
    singles = []
    for part, stop in zip(parts, stops, strict=True):
        own = indices[part.first : stop]
        rows = part.rows.split(range(len(own) + 1)) if part.rows else [None] * len(own)
        for index, row in zip(own, rows, strict=True):
            singles.append(Part(index, row, part.version, part.fault))
    return singles
