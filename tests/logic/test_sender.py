"""A stream on a channel and a service thread whose every move the test makes."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import prefetch
from prefetch._calls.binding import Binding
from prefetch._data.errors import Fault
from prefetch._data.messages import Part, Reply
from prefetch._stream.stream import Stream
from tests.logic.support import ManualChannel, answer, values_in

LENGTH = 40


class StreamMachine(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 12),
        max_pending=st.integers(1, 12),
        staleness=st.sampled_from([None, 0, 1]),
        poisoned=st.sets(st.integers(0, LENGTH), max_size=4),
    )
    def start(self, capacity, max_pending, staleness, poisoned):
        self.channel = ManualChannel(max_pending, max_batch=3)
        options = capacity, False, None, staleness, 1, 0
        self.stream = Stream(Binding(self.channel), None, range(LENGTH), *options)
        self.capacity, self.staleness, self.poisoned = capacity, staleness, poisoned
        self.read, self.closed = 0, False

    @precondition(lambda self: self.channel.requests)
    @rule(which=st.integers(0, 7))
    def compute(self, which):
        requests, (version,) = self.channel.requests, self.channel.version_cell
        request = requests.pop(list(requests)[which % len(requests)])
        values = values_in(request.rows)
        assert max(values) < self.read + self.capacity
        parts = [
            Part(row, None, fault=Fault("ModelError", "failed"))
            if value in self.poisoned
            else Part(row, answer([value], version), version)
            for row, value in enumerate(values)
        ]
        self.channel.calls.deliver([Reply.assembled(request, parts)])

    @rule(heard=st.booleans())
    def update(self, heard):
        self.channel.version_cell = (self.channel.version_cell[0] + 1,)
        if heard:
            self.channel.updated()

    @rule(timers=st.booleans())
    def let_the_service_work(self, timers):
        self.channel.service.work(timers)

    @rule(count=st.integers(1, 5), by_next=st.booleans())
    def take(self, count, by_next):
        for _ in range(count):
            ready = self.stream.ready
            if self.closed or self.read == LENGTH:
                expected = prefetch.ClosedError if self.closed else prefetch.EndOfStream
            elif not ready:
                expected = TimeoutError
            else:
                expected = prefetch.ModelError if self.read in self.poisoned else None
            if expected:
                with pytest.raises(expected):
                    next(self.stream) if ready and by_next else self.stream.get(0)
            else:
                value, version = next(self.stream) if by_next else self.stream.get(0)
                assert value == self.read
                age = self.channel.version_cell[0] - version
                assert self.staleness is None or age <= self.staleness
            self.read += bool(ready)

    @precondition(lambda self: self.read > 12)
    @rule()
    def close(self):
        self.closed = True
        self.stream.close()

    @invariant()
    def the_bounds_hold(self):
        assert self.channel.load <= (0 if self.closed else self.channel.info.max_pending)
        self.channel.acknowledge()
        assert self.channel.calls.is_idle() == (not self.channel.requests)
        assert len(self.stream) == (0 if self.closed else LENGTH - self.read)

    def teardown(self):
        for _ in range(0 if self.closed else 3 * (LENGTH - self.read)):
            self.channel.service.work()
            while self.channel.requests:
                self.compute(0)
            self.take(1, by_next=True)
        assert self.closed or self.read == LENGTH
        self.stream.close()


TestStream = StreamMachine.TestCase
TestStream.settings = settings(max_examples=100, stateful_step_count=60)
