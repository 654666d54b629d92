"""A stream's buffer and its dispatcher, on a channel whose every move the test makes."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import prefetch
from prefetch._api.buffer import Buffer
from prefetch._calls.dispatcher import Dispatcher
from prefetch._data.errors import Fault
from prefetch._data.messages import Part, Reply
from prefetch._data.samples import SINGLE
from tests.logic.support import (
    LAYOUTS,
    ManualChannel,
    ManualHousekeeper,
    answer,
    rows_of,
    values_in,
)

RARELY = st.sampled_from([False, False, False, True])


class BufferMachine(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 8),
        max_pending=st.integers(1, 8),
        staleness=st.sampled_from([None, 0, 1]),
    )
    def start(self, capacity, max_pending, staleness):
        self.channel = ManualChannel(max_pending, max_batch=3)
        self.dispatcher = Dispatcher(self.channel)
        self.dispatcher.housekeeper = self.housekeeper = ManualHousekeeper()
        self.buffer = Buffer(self.dispatcher, capacity, False, staleness)
        self.read = 0
        self.unusable, self.poisoned = set(), set()
        self.finished = self.closed = False

    @precondition(lambda self: self.buffer.room() and not (self.finished or self.closed))
    @rule(count=st.integers(1, 4), unusable=RARELY, poisoned=RARELY, other=RARELY, seal=RARELY)
    def feed(self, count, unusable, poisoned, other, seal):
        buffer = self.buffer
        for left in reversed(range(min(count, buffer.room()))):
            element, buffer.taken = buffer.taken, buffer.taken + 1
            if unusable and not left:
                self.unusable.add(element)
                buffer.add_failure(element, ValueError())
            else:
                self.poisoned |= {element} if poisoned and not left else set()
                buffer.add(element, rows_of([element], LAYOUTS[other]), SINGLE)
        if seal:
            buffer.seal()

    @precondition(lambda self: self.channel.requests)
    @rule(which=st.integers(0, 7))
    def compute(self, which):
        requests, version = self.channel.requests, self.channel.version
        request = requests.pop(list(requests)[which % len(requests)])
        parts = [
            Part(row, None, fault=Fault("ModelError", "failed"))
            if value in self.poisoned
            else Part(row, answer([value], version), version)
            for row, value in enumerate(values_in(request.rows))
        ]
        self.dispatcher.deliver([Reply.assembled(request, parts)])

    @rule(refresh=st.booleans())
    def update(self, refresh):
        self.channel.version += 1
        if refresh:
            self.buffer.updated()

    @rule()
    def let_the_housekeeper_work(self):
        self.housekeeper.work()

    @rule(hurry=st.booleans(), interrupted=RARELY)
    def take(self, hurry, interrupted=False):
        buffer, ready = self.buffer, self.buffer.ready()
        take = buffer.find_or_hurry if hurry else buffer.find
        if self.closed or (self.finished and self.read == buffer.taken):
            with pytest.raises(prefetch.ClosedError if self.closed else prefetch.EndOfStream):
                take(buffer.oldest_allowed())
            return
        taken = take(buffer.oldest_allowed())
        assert (taken is not None) == (ready > 0)
        if taken is None:
            return
        run, _, place = taken
        assert run.first + place == run.elements[place] == self.read
        assert bool(run.error) == (self.read in self.unusable)
        if interrupted:
            with pytest.raises(ZeroDivisionError):
                buffer.hand_out(taken, lambda *_: 1 / 0)
            return
        _, output, error = buffer.hand_out(taken, lambda *outcome: outcome)
        assert buffer.hand_out(taken, pytest.fail) is None
        if self.read in self.poisoned:
            assert isinstance(error, prefetch.ModelError)
        elif not run.error:
            value, version = output
            assert value == self.read
            staleness = self.channel.version - version
            assert buffer.max_staleness is None or staleness <= buffer.max_staleness
        self.read += 1

    @precondition(lambda self: self.buffer.taken > 6)
    @rule(close=st.booleans())
    def end(self, close):
        if close:
            self.closed = True
            self.buffer.close()
            self.buffer.discard()
        else:
            self.finished = True
            self.buffer.seal()
            self.buffer.finish(None)

    @invariant()
    def the_bounds_hold(self):
        buffer = self.buffer
        assert self.closed or buffer.room() == buffer.capacity - (buffer.taken - self.read) >= 0
        assert self.channel.load <= (0 if self.closed else self.channel.info.max_pending)
        assert self.dispatcher.idle == (not self.channel.requests)

    def teardown(self):
        for _ in range(0 if self.closed else 4 * (self.buffer.taken - self.read)):
            self.housekeeper.work()
            while self.channel.requests:
                self.compute(0)
            self.take(hurry=True)
        assert self.closed or self.read == self.buffer.taken


TestBuffer = BufferMachine.TestCase
TestBuffer.settings = settings(max_examples=150, stateful_step_count=60)
