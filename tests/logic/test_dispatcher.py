"""Admission, on a channel and a housekeeper whose every move the test makes."""

import gc
import itertools
import sys
import weakref
from functools import partial

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from prefetch._calls.dispatcher import Dispatcher
from prefetch._calls.waiters import Signal, Ticket
from prefetch._data.errors import Fault
from prefetch._data.messages import Cancel, Reply, Request
from tests.logic.support import ManualChannel, ManualHousekeeper, request_for


class DispatcherMachine(RuleBasedStateMachine):
    @initialize(limit=st.integers(1, 6))
    def start(self, limit):
        self.limit, self.channel = limit, ManualChannel(limit)
        self.dispatcher = Dispatcher(self.channel)
        self.dispatcher.housekeeper = self.housekeeper = ManualHousekeeper()
        self.tickets, self.rows = {}, {}

    @rule(rows=st.sampled_from([0, 1, 1, 1, 2, 7]))
    def send(self, rows):
        request = request_for(range(rows))
        self.tickets[request.id], self.rows[request.id] = Ticket(request.id, Signal()), rows
        self.dispatcher.send(request, self.tickets[request.id])

    @precondition(lambda self: self.channel.requests)
    @rule(which=st.integers(0, 7))
    def reply(self, which):
        number = list(self.channel.requests)[which % len(self.channel.requests)]
        del self.channel.requests[number]
        self.dispatcher.deliver([Reply(number, version=number)])
        assert self.tickets.pop(number).reply.version == number

    @precondition(lambda self: self.tickets)
    @rule(data=st.data())
    def abandon(self, data):
        self.dispatcher.abandon(self.tickets.pop(data.draw(st.sampled_from(list(self.tickets)))).id)

    @rule(acknowledge=st.booleans())
    def let_the_others_work(self, acknowledge):
        if acknowledge:
            self.channel.acknowledge()
        self.housekeeper.work()

    @rule(end=st.sampled_from([False] * 9 + [True]))
    def end_and_start_again(self, end):
        if end:
            self.dispatcher._release_threads = lambda: None
            self.dispatcher.ended(Fault.closed())
            self.housekeeper.work()
            assert all(ticket.reply.fault == Fault.closed() for ticket in self.tickets.values())
            self.start(self.limit)

    @invariant()
    def the_engine_holds_a_bounded_load_that_somebody_wants(self):
        requests = self.channel.requests
        assert requests.keys() <= self.tickets.keys()
        sizes = [request.rows.count for request in requests.values()]
        assert sum(sizes) <= max([self.limit, *sizes])
        withdrawn = sum(self.rows[number] for number in set(self.channel.cancelled))
        assert withdrawn <= self.limit + max([self.limit, *self.rows.values()])

    def teardown(self):
        for _ in range(len(self.tickets)):
            self.let_the_others_work(acknowledge=True)
            self.reply(0)
        assert self.dispatcher.idle


TestDispatcher = DispatcherMachine.TestCase


def test_a_cancellation_that_overtakes_its_request_is_repeated():
    dispatcher = Dispatcher(channel := ManualChannel(max_pending=1))
    dispatcher.housekeeper, post, posted = ManualHousekeeper(), channel.post, []
    first, held = request_for([1]), request_for([2])
    for request in first, held:
        dispatcher.send(request, Ticket(request.id, Signal()))

    def overtaken(message, urgent=False):
        if type(message) is Request and message.id == held.id:
            dispatcher.abandon(held.id)
        posted.append(type(message))
        post(message)

    channel.post = overtaken
    dispatcher.deliver([Reply(first.id)])
    dispatcher.housekeeper.work()
    assert posted == [Cancel, Request, Cancel]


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


@pytest.mark.parametrize("how", ["shortcut", "abandon"])
def test_ctrl_c_at_any_point_leaves_all_the_room(how):
    for point in itertools.count():
        dispatcher = Dispatcher(channel := ManualChannel(max_pending=2))
        dispatcher.housekeeper = ManualHousekeeper()
        channel.exchange = lambda request: Reply(request.id)
        first, second = request_for([1, 2, 3]), request_for([4, 5, 6])
        if how == "abandon":
            dispatcher.send(first, Ticket(first.id, Signal()))
            interrupted = interrupted_at(point, partial(dispatcher.abandon, first.id))
        else:
            interrupted = interrupted_at(point, partial(dispatcher.call, first, None))
        dispatcher.send(second, Ticket(second.id, Signal()))
        if first.id in channel.requests:
            dispatcher.deliver([Reply(first.id)])
        channel.acknowledge()
        dispatcher.housekeeper.work()
        assert second.id in channel.requests
        if not interrupted:
            break
    assert point > 5


def test_collecting_a_dispatcher_runs_no_code_that_could_swallow_ctrl_c():
    gc.collect()
    dispatcher, calls = weakref.ref(Dispatcher(ManualChannel(max_pending=2))), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    gc.collect()
    sys.setprofile(None)
    assert dispatcher() is None
    assert [code for code in calls if "weakref" in code.co_filename] == []
