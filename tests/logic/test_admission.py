"""Admission, on a channel whose every move the test makes."""

import gc
import itertools
import sys
import weakref
from functools import partial

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from prefetch._calls.waiters import Notifier, Ticket
from prefetch._data.errors import Fault
from prefetch._data.messages import Reply
from tests.logic.support import ManualChannel, request_for


class AdmissionMachine(RuleBasedStateMachine):
    @initialize(limit=st.integers(1, 6))
    def start(self, limit):
        self.limit, self.channel = limit, ManualChannel(limit, eager=False)
        self.tickets, self.rows, self.sure = {}, {}, set()

    @rule(rows=st.sampled_from([0, 1, 1, 1, 2, 7]))
    def post(self, rows):
        request, calls = request_for(range(rows)), self.channel.calls
        self.tickets[request.id], self.rows[request.id] = Ticket(request.id, Notifier()), rows
        if calls.surely_fits(calls.weight_of(request)):
            self.sure.add(request.id)
        self.channel.post(request, self.tickets[request.id])

    @precondition(lambda self: self.channel.requests)
    @rule(which=st.integers(0, 7))
    def reply(self, which):
        number = list(self.channel.requests)[which % len(self.channel.requests)]
        del self.channel.requests[number]
        self.channel.calls.deliver([Reply(number, version=number)])
        if ticket := self.tickets.pop(number, None):
            assert ticket.reply.version == number

    @precondition(lambda self: self.tickets)
    @rule(data=st.data())
    def cancel(self, data):
        self.channel.cancel(self.tickets.pop(data.draw(st.sampled_from(list(self.tickets)))).id)

    @rule(acknowledge=st.booleans())
    def take(self, acknowledge):
        if acknowledge:
            self.channel.acknowledge()
        self.channel.take()
        calls = self.channel.calls
        assert self.channel.requests.keys() <= self.tickets.keys()
        assert self.sure.isdisjoint(calls.held)
        assert calls.room.rows == sum(self.rows[number] for number in calls.held)
        assert all(sent < held for sent in self.channel.requests for held in calls.held)

    @rule(end=st.sampled_from([False] * 9 + [True]))
    def end_and_start_again(self, end):
        if end:
            self.channel.ended(Fault.closed())
            assert all(ticket.reply.fault == Fault.closed() for ticket in self.tickets.values())
            self.start(self.limit)

    @invariant()
    def the_engine_holds_a_bounded_load(self):
        sizes = [request.rows.count for request in self.channel.requests.values()]
        assert sum(sizes) <= max([self.limit, *sizes])
        withdrawn = sum(self.rows[number] for number in set(self.channel.cancelled))
        assert withdrawn <= self.limit + max([self.limit, *self.rows.values()])

    def teardown(self):
        self.take(acknowledge=True)
        for _ in range(len(self.tickets)):
            self.take(acknowledge=True)
            self.reply(0)
        self.take(acknowledge=True)
        assert self.channel.calls.is_idle() and not self.channel.calls.load


TestAdmission = AdmissionMachine.TestCase


def interrupted_at(point, call):
    """Whether the call got as far as that place where Python looks for signals."""
    points = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        gc.disable()  # a finalizer would swallow it
        sys.setprofile(interrupt)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        gc.enable()
    return False


def test_ctrl_c_at_any_point_of_a_cancellation_leaves_all_the_room():
    for point in itertools.count():
        channel = ManualChannel(max_pending=2, eager=False)
        first, second = request_for([1, 2, 3]), request_for([4, 5, 6])
        channel.post(first, Ticket(first.id, Notifier()))
        interrupted = interrupted_at(point, partial(channel.cancel, first.id))
        channel.post(second, Ticket(second.id, Notifier()))
        channel.take()
        if first.id in channel.requests:
            channel.calls.deliver([Reply(first.id)])
        channel.acknowledge()
        channel.take()
        assert second.id in channel.requests
        if not interrupted:
            break
    assert point > 5


def test_collecting_a_channel_runs_no_code_that_could_swallow_ctrl_c():
    gc.collect()
    channel, calls = ManualChannel(max_pending=2), []
    channel.watch(channel)
    channel.cycle, channel = channel, weakref.ref(channel)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    gc.collect()
    sys.setprofile(None)
    assert channel() is None
    assert [code for code in calls if "weakref" in code.co_filename] == []
