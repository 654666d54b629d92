"""The callers' waits, and their place in the inference thread's trace."""

import gzip
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec


class Waits:
    def __init__(self) -> None:
        self._begun: dict[int, tuple[int, int, int]] = {}  # by the request's id
        self._ended: list[tuple[int, int, int, int]] = []

    def begin(self, number: int, rows: int) -> None:
        self._begun[number] = threading.get_native_id(), time.time_ns(), rows

    def end(self, numbers: Iterable[int]) -> None:
        now = time.time_ns()
        for number in numbers:
            if begun := self._begun.pop(number, None):
                thread, start, rows = begun
                self._ended.append((thread, start, now, rows))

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
