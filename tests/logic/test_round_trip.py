"""A client tells the engine how much of each time-out the link takes."""

import itertools

from prefetch._core.scheduler import Scheduler
from prefetch._core.state import State
from prefetch._data.messages import Cancel, Reply
from prefetch._transport.round_trip import RoundTrip
from tests.logic.support import request_for


def test_calls_without_a_time_out_send_no_probe():
    request = request_for([1])
    assert RoundTrip(itertools.count().__next__).stamped([request], 0.0) == [request]


def test_the_quickest_of_several_probes_counts():
    link, told = RoundTrip(itertools.count(-9).__next__), []
    for now, seconds in enumerate([0.75, 0.25, 0.5, 0.5]):
        probe, request = link.stamped([request_for([1], timeout=1.0)], now)
        assert type(probe) is Cancel and len(link.stamped([request], now)) == 1
        told.append(request.round_trip)
        link.note([Reply(probe.id)], now + seconds)
    assert told == [0, 0, 0.25, 0.25]


def test_the_engine_leaves_that_much_time():
    state = State(scheduler := Scheduler(1, 16, 0), 1, replicas=1)
    near, far = [request_for([1], timeout=1.0, round_trip=seconds) for seconds in (0.0, 0.5)]
    state.receive([("peer", request, 1.0) for request in (far, near)], 1.0, busy_since=0.5)
    assert [item.request for item in state.next_action(0, 1.5, 0).batch] == [near]
    assert scheduler.stats().refused == 1
