"""Which replica gets which rows, and what follows when one dies. Plain state: no Ray, no thread.

A job that was in flight when a replica died goes to another. One that has seen two deaths runs
with no other job of this process beside it, so that further deaths can be laid at its door.
"""

import itertools
from collections import deque

import msgspec
import xxhash

from prefetch._remote import wire
from prefetch._values.errors import Fault
from prefetch._values.layout import Bytes, layout_from
from prefetch._values.port import DIRECT, HINT, Job

_SUSPECT_AFTER = 2  # deaths
_GUILTY_AFTER = 4
_KILLER = Fault(
    "ModelError", f"a replica died {_GUILTY_AFTER} times while it had this sample", "ActorDiedError"
)


class _Part(msgspec.Struct, eq=False):
    """A job, or those of its rows whose keys belong to one replica."""

    job: Job
    rows: list[int] | None  # `None` for all
    home: int | None
    id: int = -1
    route: "Route | None" = None
    deaths: int = 0


class _Progress(msgspec.Struct):
    parts: list[_Part]
    records: dict[int, Bytes] = {}  # by row
    newest: int = 0


class Route:
    """One replica, as this process sees it."""

    def __init__(self) -> None:
        self.up = True
        self.outbox: wire.Messages = []
        self.parts: dict[int, _Part] = {}
        self.rows = 0
        self.reserved = False  # for suspects


class Router:
    def __init__(self, replicas: int, max_batch: int) -> None:
        self.routes = [Route() for _ in range(replicas)]
        self.ended: list[Job] = []  # for the caller to take and deliver
        self.jobs: dict[Job, _Progress] = {}
        self._max_batch = max_batch
        self._ids = itertools.count()
        self._waiting: deque[_Part] = deque()
        self._suspects: deque[_Part] = deque()

    def add(self, job: Job) -> None:
        homes: dict[int, list[int]] = {}
        for row, key in enumerate(job.keys or ()):
            homes.setdefault(xxhash.xxh3_64_intdigest(key) % len(self.routes), []).append(row)
        parts = [_Part(job, rows if len(homes) > 1 else None, home) for home, rows in homes.items()]
        parts = parts or [_Part(job, None, None)]
        if job.priority != HINT:
            self.jobs[job] = _Progress(parts)
            self._waiting.extend(parts)
            return
        for part in parts:
            if part.home is not None and self.routes[part.home].up:
                self.routes[part.home].outbox.append(self._call(part))

    def cancel(self, job: Job) -> None:
        progress = self.jobs.pop(job, None)
        for part in progress.parts if progress else ():
            if route := part.route:
                self._release(route, part)
                route.outbox.append(wire.Cancel(part.id))

    def promote(self, job: Job) -> None:
        job.priority = DIRECT
        for part in self.jobs[job].parts if job in self.jobs else ():
            if part.route:
                part.route.outbox.append(wire.Promote([part.id]))

    def dispatch(self) -> None:
        """Put whatever can go now in the routes' outboxes."""
        up = [route for route in self.routes if route.up]
        while self._suspects and self._suspects[0].job not in self.jobs:
            self._suspects.popleft()
        for route in up:
            route.reserved = route.reserved and bool(route.parts or self._suspects)
        if self._suspects and up:
            dock = next((route for route in up if route.reserved), up[-1])
            dock.reserved = True
            if not dock.parts:
                self._assign(dock, self._suspects.popleft())
        free = [route for route in up if not route.reserved]
        while free and self._waiting:
            part = self._waiting.popleft()
            if part.job not in self.jobs:
                continue
            if part.home is None:
                self._assign(min(free, key=_load), part)
            else:
                home = self.routes[part.home]
                self._assign(home if home in free else free[part.home % len(free)], part)

    def answered(self, route: Route, messages: wire.Messages) -> None:
        for message in messages:
            if (part := route.parts.get(message.id)) is None:
                continue
            self._release(route, part)
            if type(message) is wire.Failure:
                self.fail(part.job, message.fault)
            else:
                self._place(part, message)

    def died(self, route: Route) -> None:
        route.up, route.reserved, route.outbox = False, False, []
        for part in list(route.parts.values()):
            self._release(route, part)
            part.deaths += 1
            if part.deaths >= _GUILTY_AFTER:
                self.fail(part.job, _KILLER)
            else:
                (self._suspects if part.deaths >= _SUSPECT_AFTER else self._waiting).append(part)

    def fail(self, job: Job, fault: Fault) -> None:
        if job in self.jobs:
            self.cancel(job)
            job.output, job.fault = None, fault
            self.ended.append(job)

    def _call(self, part: _Part) -> wire.Call:
        job, size = part.job, part.job.layout.row_bytes
        rows, keys, data = job.rows, job.keys, job.data
        if part.rows is not None and keys is not None:
            rows, keys = len(part.rows), [keys[row] for row in part.rows]
            data = b"".join([data[row * size : (row + 1) * size] for row in part.rows])
        part.id = next(self._ids)
        return wire.Call(part.id, job.layout.code, rows, job.priority, keys, data)

    def _assign(self, route: Route, part: _Part) -> None:
        route.outbox.append(self._call(part))
        route.parts[part.id], part.route = part, route
        route.rows += part.job.rows if part.rows is None else len(part.rows)

    def _release(self, route: Route, part: _Part) -> None:
        if route.parts.pop(part.id, None):
            route.rows -= part.job.rows if part.rows is None else len(part.rows)
        part.route = None

    def _place(self, part: _Part, answer: wire.Answer) -> None:
        job, output, data = part.job, layout_from(answer.layout), answer.data
        if job.output is None:
            job.output, job.version = output, answer.version
        elif job.output.code != output.code:
            self.fail(job, Fault.changed_output(job.output, output))
            return
        if part.rows is not None:
            progress, size = self.jobs[job], output.row_bytes
            job.version = min(job.version, answer.version)
            progress.newest = max(progress.newest, answer.version)
            for place, row in enumerate(part.rows):
                progress.records[row] = data[place * size : (place + 1) * size]
            if len(progress.records) < job.rows:
                return
            if job.rows <= self._max_batch and job.version != progress.newest:
                job.keys = job.output = None  # an update came between its parts: once more, whole
                self.add(job)
                return
            data = b"".join([progress.records[row] for row in range(job.rows)])
        job.result = data
        del self.jobs[job]
        self.ended.append(job)


def _load(route: Route) -> int:
    return route.rows
