"""Every decision about jobs, as plain state changes: no thread, no torch, no clock.

Guarantees:
- An admitted job that is not cancelled appears in `ended` exactly once. Hints never do.
- A job of at most `max_batch` rows gets all its rows from one version.
- A keyed row is computed once, however many jobs want it, and only while one does or it is hinted.

The caller must finish or fail every planned batch before it calls `next_version`. That is what
keeps old results out of the cache, and away from later calls.
"""

from collections import deque
from collections.abc import Iterable

import msgspec

from prefetch._core.cache import Cache, Entry
from prefetch._core.lanes import Lanes
from prefetch._values.errors import Fault
from prefetch._values.layout import Bytes, Layout
from prefetch._values.port import DIRECT, HINT, Job
from prefetch._values.stats import Stats


class _Assembly(msgspec.Struct, eq=False):
    """The progress of a job that is computed in pieces, being keyed or larger than a batch."""

    job: Job
    parts: list[Bytes]  # by first row
    pieces: dict[int, "_Piece"] = {}  # the unfinished ones, by first row
    fed: int = 0  # rows handed to pieces so far
    done: int = 0
    newest: int = 0  # version; the job holds the oldest


class _Piece(Job):
    """Rows that the scheduler queues for assemblies: one keyed row, or up to a batch's worth."""

    key: bytes | None = None
    wanted: dict[tuple[_Assembly, int], None] = {}  # noqa: RUF012 (msgspec copies it)
    hinted: bool = False


class Scheduler:
    def __init__(self, max_batch: int, max_pending: int, cache: int) -> None:
        self.version = 0
        self.window = 1  # how many batches' worth of one large job may be queued or running
        self.cache = Cache(cache)
        self.lanes = Lanes(max_batch)
        self.ended: list[Job] = []  # for the caller to take and deliver
        self.retries: deque[list[Job]] = deque()  # the halves of failed batches
        self._max_batch = max_batch
        self._max_pending = max_pending
        self._keyed: dict[bytes, _Piece] = {}  # waiting or running
        self._pending = self._rows = self._batches = 0
        self._requests = self._hits = self._joined = self._hints = self._recalled = 0

    def stats(self) -> Stats:
        return Stats(
            requests=self._requests + self._recalled,
            rows=self._rows,
            hits=self._hits + self._recalled,
            joined=self._joined,
            hints=self._hints,
            hints_used=self.cache.hints_used,
            pending=self._pending + sum(not piece.wanted for piece in self._keyed.values()),
            batches=self._batches,
            cache_bytes=self.cache.size,
            version=self.version,
        )

    # ---- What callers ask for

    def recall(self, job: Job) -> bool:
        """Answer a job that has not been admitted, if the cache has all its rows."""
        keys = job.keys
        if not keys:
            return False
        if job.rows == 1:
            entry = self.cache.use(keys[0])
            if entry is None:
                return False
            job.result = entry.data
        else:
            found = list(filter(None, map(self.cache.entries.get, keys)))
            if len(found) < job.rows or len({each.layout.code for each in found}) > 1:
                return False
            for key in keys:
                self.cache.use(key)
            entry = found[0]
            job.result = b"".join([each.data for each in found])
        job.output = entry.layout
        job.version = entry.version
        self._recalled += job.rows
        return True

    def admit(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.priority == HINT:
                self._hint(job)
                continue
            job.active = True
            self._requests += job.rows
            self._pending += job.rows
            if job.keys or job.rows > self._max_batch:
                job.note = _Assembly(job, [b""] * job.rows)
                self._advance(job.note)
            else:
                self.lanes.add(job)

    def cancel(self, job: Job) -> None:
        if job.active:
            self._retire(job)

    def promote(self, job: Job) -> None:
        if job.active:
            self.lanes.move(job, DIRECT)
            for piece in job.note.pieces.values() if job.note else ():
                self.lanes.move(piece, DIRECT)

    def next_version(self) -> object:
        """Returns what the cache held, for the caller to free outside its lock."""
        self.version += 1
        return self.cache.clear()

    # ---- Batches

    def plan(self) -> list[Job]:
        """The next batch, all of one layout; empty if nothing waits."""
        while self.retries:
            if batch := self._still_wanted(self.retries.popleft()):
                return batch
        return self.lanes.take()

    def finish(self, batch: list[Job], output: Layout, data: Bytes) -> None:
        """`data` holds one record for each row of the batch, in order."""
        size, version, ended = output.row_bytes, self.version, self.ended
        row = 0
        for job in batch:
            part = data[row * size : (row + job.rows) * size]
            row += job.rows
            if type(job) is _Piece:
                self._finish_piece(job, output, part)
            elif job.active:
                job.active = False
                job.output = output
                job.result = part
                job.version = version
                self._pending -= job.rows
                ended.append(job)
        self._rows += row
        self._batches += 1

    def fail(self, batch: list[Job], fault: Fault) -> None:
        """The model failed. Halve the batch until the job at fault is alone."""
        if len(batch) == 1:
            self.abort(batch, fault)
        else:
            middle = len(batch) // 2
            self.retries.extendleft([batch[middle:], batch[:middle]])

    def abort(self, batch: list[Job], fault: Fault) -> None:
        for job in batch:
            if isinstance(job, _Piece):
                self._forget(job)
                for assembly, _ in list(job.wanted):
                    self._end(assembly.job, fault)
            else:
                self._end(job, fault)

    def abort_waiting(self, fault: Fault) -> None:
        while batch := self.plan():
            self.abort(batch, fault)

    def _still_wanted(self, batch: list[Job]) -> list[Job]:
        for job in batch:
            if isinstance(job, _Piece) and not job.wanted and not job.hinted:
                self._forget(job)
        return [job for job in batch if job.active]

    # ---- Jobs in pieces

    def _hint(self, job: Job) -> None:
        self._hints += job.rows
        for row, key in enumerate(job.keys or ()):
            if key in self._keyed:
                self._keyed[key].hinted = True
            elif key not in self.cache.entries:
                if max(self._pending, len(self._keyed)) >= self._max_pending:
                    return
                self._queue_piece(job, row, 1, key).hinted = True

    def _queue_piece(self, job: Job, row: int, rows: int, key: bytes | None) -> _Piece:
        size = job.layout.row_bytes
        data = job.data[row * size : (row + rows) * size]
        piece = _Piece(
            job.layout, data, rows, priority=job.priority, sent=job.sent, active=True, key=key
        )
        if key is not None:
            self._keyed[key] = piece
        self.lanes.add(piece)
        return piece

    def _advance(self, assembly: _Assembly) -> None:
        """Queue a batch's worth at a time, so that others get turns; end the job once whole."""
        job, step = assembly.job, self._max_batch
        ahead = (self.window - 1) * step
        while job.active and assembly.fed < job.rows and assembly.fed - assembly.done <= ahead:
            first, assembly.fed = assembly.fed, min(assembly.fed + step, job.rows)
            if job.keys:
                for row in range(first, assembly.fed):
                    if job.active:
                        self._want_key(assembly, row, job.keys[row])
            else:
                _want(assembly, first, self._queue_piece(job, first, assembly.fed - first, None))
        if job.active and assembly.done == job.rows:
            if job.rows <= step and job.version != assembly.newest:
                # An update came between its rows. As one piece, that can't happen again.
                job.keys = job.note = job.output = None
                self.lanes.add(job)
            else:
                job.result = b"".join(assembly.parts)
                self._end(job, None)

    def _want_key(self, assembly: _Assembly, row: int, key: bytes) -> None:
        if entry := self.cache.use(key):
            self._hits += 1
            self._place(assembly, row, 1, entry.layout, entry.data)
        elif piece := self._keyed.get(key):
            self._joined += 1
            self.lanes.move(piece, min(piece.priority, assembly.job.priority))
            _want(assembly, row, piece)
        else:
            _want(assembly, row, self._queue_piece(assembly.job, row, 1, key))

    def _finish_piece(self, piece: _Piece, output: Layout, data: Bytes) -> None:
        self._forget(piece)
        if piece.key is not None:
            unasked = piece.hinted and not piece.wanted
            self.cache.put(piece.key, Entry(output, bytes(data), self.version, unasked))
        for assembly, row in list(piece.wanted):
            if assembly.job.active:
                del assembly.pieces[row]
                self._place(assembly, row, piece.rows, output, data)
                self._advance(assembly)

    def _place(self, assembly: _Assembly, row: int, rows: int, output: Layout, data: Bytes) -> None:
        job = assembly.job
        if job.output is None:
            job.output, job.version = output, self.version
        elif job.output.code != output.code:
            self._end(job, Fault.changed_output(job.output, output))
            return
        assembly.parts[row] = data
        assembly.done += rows
        assembly.newest = self.version

    def _forget(self, piece: _Piece) -> None:
        piece.active = False
        if piece.key is not None:
            del self._keyed[piece.key]

    # ---- Endings

    def _end(self, job: Job, fault: Fault | None) -> None:
        if job.active:
            if fault is not None:
                job.output, job.fault = None, fault
            self._retire(job)
            self.ended.append(job)

    def _retire(self, job: Job) -> None:
        job.active = False
        self._pending -= job.rows
        assembly, job.note = job.note, None
        if assembly is None:
            self.lanes.remove(job)
            return
        for row, piece in assembly.pieces.items():
            del piece.wanted[assembly, row]
            if piece.wanted:
                continue
            if piece.hinted:
                self.lanes.move(piece, HINT)
            elif self.lanes.remove(piece):
                self._forget(piece)


def _want(assembly: _Assembly, row: int, piece: _Piece) -> None:
    piece.wanted[assembly, row] = None
    assembly.pieces[row] = piece
