"""Who goes into the next batch. Plain state: the core's lock guards it."""

from collections import deque
from collections.abc import Callable, Sequence

from prefetch._core.pieces import NOT_QUEUED, Piece
from prefetch._data.layout import Layout

Divide = Callable[[Piece, Sequence[int]], list[Piece]]


class ReadyQueues:
    """Waiting pieces, in one queue per priority and layout. Those that run alone are under `None`.

    Within a priority the layouts take turns. A piece that leaves early is only marked, through
    `piece.queue`; its entry is dropped when it reaches the front, or by a sweep.
    """

    def __init__(self, max_batch: int, group: Callable[[Layout], Layout] | None = None) -> None:
        """`group` gives one layout for all those that may share a batch."""
        self._group = group
        self.rows = 0
        self.pieces = 0
        self._max_batch = max_batch
        self._stale = 0
        self._queues: list[dict[Layout | None, deque[Piece]]] = [{}, {}, {}]

    def add(self, pieces: list[Piece]) -> None:
        group, queues, count = self._group, self._queues, 0
        for piece in pieces:
            rows = piece.rows
            priority = piece.queue = piece.priority
            count += rows.count
            key = None if piece.alone else group(rows.layout) if group else rows.layout
            if (queue := queues[priority].get(key)) is None:
                queue = queues[priority][key] = deque()
            queue.append(piece)
        self.rows += count
        self.pieces += len(pieces)

    def remove(self, piece: Piece) -> bool:
        """Whether the piece was waiting."""
        if piece.queue == NOT_QUEUED:
            return False
        piece.queue = NOT_QUEUED
        self.rows -= piece.rows.count
        self.pieces -= 1
        self._stale += 1
        if self._stale > self.pieces:
            self._sweep()
        return True

    def move(self, piece: Piece, priority: int) -> None:
        if piece.priority != priority:
            piece.priority = priority
            if self.remove(piece):
                self.add([piece])

    def take(self, divide: Divide) -> list[Piece]:
        """The most urgent pieces of one layout, with less urgent ones in the spare rows."""
        first = self._next_piece()
        batch: list[Piece] = []
        if first is None:
            return batch
        layout, front = first
        if layout is None:
            queues = self._queues[front.queue]
            queues[None] = queues.pop(None)
            self.remove(front)
            return [front]
        room = self._max_batch
        for priority, queues in enumerate(self._queues):
            queue = queues.get(layout)
            if queue is None:
                continue
            before = len(batch)
            while queue:
                piece = queue[0]
                if piece.queue != priority:
                    self._stale -= 1
                elif piece.rows.count <= room:
                    piece.queue = NOT_QUEUED
                    room -= piece.rows.count
                    batch.append(piece)
                else:
                    if room and piece.divisible:
                        head, queue[0] = divide(piece, [0, room, piece.rows.count])
                        piece.queue, queue[0].queue, room = NOT_QUEUED, priority, 0
                        self.pieces += 1
                        batch.append(head)
                    break
                queue.popleft()
            if not queue:
                del queues[layout]
            elif len(batch) > before:
                queues[layout] = queues.pop(layout)
        self.rows -= self._max_batch - room
        self.pieces -= len(batch)
        return batch

    def _next_piece(self) -> tuple[Layout | None, Piece] | None:
        """With the key of its queue."""
        for priority, queues in enumerate(self._queues):
            while queues:
                layout = next(iter(queues))
                queue = queues[layout]
                while queue and queue[0].queue != priority:
                    queue.popleft()
                    self._stale -= 1
                if queue:
                    return layout, queue[0]
                del queues[layout]
        return None

    def _sweep(self) -> None:
        for priority, queues in enumerate(self._queues):
            for layout, queue in list(queues.items()):
                # A piece that left a queue and came back has two entries there.
                queues[layout] = deque(dict.fromkeys(x for x in queue if x.queue == priority))
                if not queues[layout]:
                    del queues[layout]
        self._stale = 0
