"""The callers' waits, and their place in the inference thread's trace."""

import gzip
import os
import threading
import time
from pathlib import Path
from typing import Any

import msgspec

from prefetch._values.port import Job


class Waits:
    def __init__(self) -> None:
        self._begun: dict[Job, tuple[int, int]] = {}
        self._ended: list[tuple[int, int, int, int]] = []

    def begin(self, job: Job) -> None:
        self._begun[job] = threading.get_native_id(), time.time_ns()

    def end(self, jobs: list[Job]) -> None:
        now = time.time_ns()
        for job in jobs:
            if begun := self._begun.pop(job, None):
                self._ended.append((*begun, now, job.rows))

    def events(self, base: int) -> list[dict[str, Any]]:
        """Waits that overlap on one thread, as tasks' and streams' do, go on rows of their own."""
        events, pid = [], os.getpid()
        busy_until: dict[int, int] = {}
        for index, (thread, start, end, rows) in enumerate(sorted(self._ended)):
            event = {"name": "prefetch: wait", "cat": "prefetch", "pid": pid, "tid": thread}
            begin = event | {"ts": (start - base) / 1000, "args": {"rows": rows}}
            if start >= busy_until.get(thread, 0):
                busy_until[thread] = end
                events.append(begin | {"ph": "X", "dur": (end - start) / 1000})
            else:
                events.append(begin | {"ph": "b", "id": index})
                events.append(event | {"ph": "e", "id": index, "ts": (end - base) / 1000})
        return events


def write(path: Path, torch_trace: Path, waits: Waits) -> None:
    """An engine that ended during the profile left no trace of its own."""
    text = torch_trace.read_bytes() if torch_trace.exists() else b'{"traceEvents": []}'
    fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    base = msgspec.json.decode(fields.get("baseTimeNanoseconds", b"0"), type=int)
    events = msgspec.json.decode(fields["traceEvents"], type=list[msgspec.Raw])
    trace: dict[str, Any] = {**fields, "traceEvents": [*events, *waits.events(base)]}
    trace["traceName"] = path.name
    data = msgspec.json.encode(trace)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
