"""Who goes into the next batch. Plain state: the core's lock guards it."""

from collections import deque

from prefetch._values.layout import Layout
from prefetch._values.port import Job

_NOWHERE = -1


class Lanes:
    """Waiting jobs of at most `max_batch` rows, in one queue per priority and layout.

    Within a priority the layouts take turns. A job that leaves early is only marked, through
    `job.lane`; its entry is dropped when it reaches the front, or by a sweep.
    """

    def __init__(self, max_batch: int) -> None:
        self.rows = 0
        self.jobs = 0
        self._max_batch = max_batch
        self._stale = 0
        self._lanes: list[dict[Layout, deque[Job]]] = [{}, {}, {}]

    def add(self, job: Job) -> None:
        job.lane = job.priority
        self.rows += job.rows
        self.jobs += 1
        try:
            self._lanes[job.priority][job.layout].append(job)
        except KeyError:
            self._lanes[job.priority][job.layout] = deque([job])

    def remove(self, job: Job) -> bool:
        """Whether the job was waiting."""
        if job.lane == _NOWHERE:
            return False
        job.lane = _NOWHERE
        self.rows -= job.rows
        self.jobs -= 1
        self._stale += 1
        if self._stale > 64 + self.jobs:
            self._sweep()
        return True

    def move(self, job: Job, priority: int) -> None:
        if job.priority != priority:
            job.priority = priority
            if self.remove(job):
                self.add(job)

    def take(self) -> list[Job]:
        """The most urgent jobs of one layout, with less urgent ones in the spare rows."""
        layout = self._next_layout()
        batch: list[Job] = []
        if layout is None:
            return batch
        room = self._max_batch
        for priority, lanes in enumerate(self._lanes):
            queue = lanes.get(layout)
            if queue is None:
                continue
            before = len(batch)
            while queue:
                job = queue[0]
                if job.lane != priority:
                    self._stale -= 1
                elif job.rows > room:
                    break
                else:
                    job.lane = _NOWHERE
                    room -= job.rows
                    batch.append(job)
                queue.popleft()
            if not queue:
                del lanes[layout]
            elif len(batch) > before:
                lanes[layout] = lanes.pop(layout)
        self.rows -= self._max_batch - room
        self.jobs -= len(batch)
        return batch

    def _next_layout(self) -> Layout | None:
        for priority, lanes in enumerate(self._lanes):
            while lanes:
                layout = next(iter(lanes))
                queue = lanes[layout]
                while queue and queue[0].lane != priority:
                    queue.popleft()
                    self._stale -= 1
                if queue:
                    return layout
                del lanes[layout]
        return None

    def _sweep(self) -> None:
        for priority, lanes in enumerate(self._lanes):
            for layout, queue in list(lanes.items()):
                # A job that left a lane and came back has two entries there.
                lanes[layout] = deque(dict.fromkeys(job for job in queue if job.lane == priority))
                if not lanes[layout]:
                    del lanes[layout]
        self._stale = 0
