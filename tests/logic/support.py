import itertools

import numpy as np

from prefetch._calls.channel import Channel
from prefetch._data.decode import part_with
from prefetch._data.layout import Leaf, layout_of
from prefetch._data.messages import Cancel, Info, Promote, Reply, Request
from prefetch._data.rows import Rows
from prefetch._data.tree import LEAF

# Two layouts of the same size, whose rows must never share a batch.
LAYOUTS = [layout_of(LEAF, (Leaf("int64", shape),)) for shape in [(), (1,)]]
ANSWER = layout_of(LEAF, (Leaf("int64", (2,)),))  # a row's value, and the version
_ids = itertools.count()


def rows_of(values, layout=LAYOUTS[0]):
    return Rows(layout, len(values), (np.array(values, np.int64).tobytes(),))


def request_for(values, layout=LAYOUTS[0], keyed=False, **fields):
    keys = [layout.digest + bytes([value % 256]) for value in values] if keyed else None
    return Request(next(_ids), rows_of(values, layout), keys, **fields)


def values_in(rows):
    return np.frombuffer(rows.leaves[0], np.int64).tolist()


def answer(values, version):
    return rows_of([(value, version) for value in values], ANSWER)


def outcomes_in(reply, count):
    """For each row, its value and version, or its fault."""
    outcomes = []
    for row in range(count):
        part = part_with(reply, row)
        if not part.fault:
            value, version = np.reshape(values_in(part.rows), (-1, 2))[row - part.first]
            assert part.version == min(values_in(part.rows)[1::2])
        outcomes.append(part.fault or (value, version))
    return outcomes


class ManualChannel(Channel):
    """A channel whose every move the test makes, unless it is `eager` to take what is posted."""

    stop = _join = _start = None

    def __init__(self, max_pending, max_batch=2, eager=True):
        super().__init__(Info(max_batch, max_pending, False, None, None, False), None)
        self.requests, self.cancelled, self.promoted = {}, [], set()
        self.service, self.eager = ManualService(), eager
        self.calls.wake_at = [1]

    def _wake(self):
        if self.eager:
            self.take()

    def take(self):
        self.calls.wake_at = [1]
        for _, message, _ in self.calls.take(self.fault):
            match message:
                case Request():
                    self.requests[message.id] = message
                case Cancel(number):
                    self.requests.pop(number, None)
                    self.cancelled.append(number)
                case Promote(numbers):
                    self.promoted.update(numbers)

    def acknowledge(self):
        numbers, self.cancelled = self.cancelled, []
        self.calls.deliver(list(map(Reply, numbers)))

    @property
    def load(self):
        return sum(request.rows.count for request in self.requests.values())


class ManualService:
    def __init__(self):
        self.tasks = {}
        self.call, self.timers = self.tasks.setdefault, {}

    def call_later(self, _, task):
        self.timers[task] = None

    def work(self, timers=False):
        while timers and self.timers:
            self.call(self.timers.popitem()[0])
        while self.tasks:
            self.tasks.popitem()[0]()
