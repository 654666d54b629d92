"""An engine's decisions under load, on a clock that the test moves."""

import heapq
import itertools
import math
import random
from collections import Counter

import msgspec
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from prefetch._core.pacer import Pacer
from prefetch._core.scheduler import Scheduler
from prefetch._core.state import RunBatch, State
from prefetch._data.layout import Leaf, layout_of
from prefetch._data.messages import Cancel
from prefetch._data.rows import Rows
from prefetch._data.tree import LEAF
from tests.logic.support import LAYOUTS, answer, request_for

PASS = 0.05  # seconds, for any batch
SEEDS = st.integers(0, 10_000)
few = settings(max_examples=12, phases=[Phase.generate])  # A seed does not shrink.


class Call(msgspec.Struct, eq=False):
    at: float
    peer: object = "peer"
    timeout: float | None = None  # of which the engine knows
    patience: float = math.inf  # of which it does not
    rows: int = 1
    layout: object = LAYOUTS[0]
    outcome: str | None = None
    ended: float = math.inf


def arrivals(seed, load, max_batch, passes=100, rows=1, peers=1, **fields):
    """Calls at random times, whose rows are `load` times what the engine can compute."""
    draw, count = random.Random(seed), round(load * max_batch * passes / rows)
    times = sorted(draw.uniform(0, passes * PASS) for _ in range(count))
    fields.setdefault("peer", None)
    return [
        Call(at, rows=rows, **fields | {"peer": fields["peer"] or draw.randrange(peers)})
        for at in times
    ]


class Simulation:
    """Plays the calls to a `State` as an engine's threads would, and notes how each has ended."""

    def __init__(self, calls, max_batch, earlier=(), is_paced=True):
        self.scheduler = Scheduler(max_batch, 1 << 20, 0)
        self.state = State(self.scheduler, max_batch, replicas=1)
        if not is_paced:
            self.state.pacer = Pacer(0)
        self.state.deadlines.passes += earlier
        self.now, self.started, self.served = 0.0, None, []
        self._calls, self._events, self._numbers = {}, [], itertools.count()
        for call in calls:
            self._at(call.at, self._arrive, call)
        while self._events:
            self.now, _, act, argument = heapq.heappop(self._events)
            act(argument)
            if self.started is None and not (self._events and self._events[0][0] == self.now):
                self._act()
            self._collect()
        assert all(call.outcome for call in calls)
        assert not self.scheduler.stats().pending and not self.state.deadlines.waiting

    def _at(self, time, act, argument=None):
        heapq.heappush(self._events, (time, next(self._numbers), act, argument))

    def _arrive(self, call):
        request = request_for(range(call.rows), timeout=call.timeout, made_at=self.now)
        request = msgspec.structs.replace(
            request, rows=Rows(call.layout, call.rows, request.rows.leaves)
        )
        self._calls[request.id] = call
        self.state.receive([(call.peer, request, self.now)], self.now, self.started)
        if (patience := min(call.patience, call.timeout or math.inf)) < math.inf:
            self._at(self.now + patience, self._give_up, request.id)

    def _give_up(self, number):
        if not (call := self._calls[number]).outcome:
            call.outcome, call.ended = "late", self.now
            self.state.receive([(call.peer, Cancel(number), 0.0)], self.now, self.started)

    def _act(self):
        action = self.state.next_action(0, self.now, 0)
        if type(action) is RunBatch:
            self.started = self.now
            self._at(self.now + PASS, self._finish, action.batch)
        elif action.seconds is not None:
            self._at(self.now + action.seconds + 1e-9, bool)

    def _finish(self, batch):
        rows = sum(item.rows.count for item in batch)
        self.state.deadlines.passes.append(
            (batch[0].rows.layout, False, rows, self.started, self.now)
        )
        self.scheduler.finish(batch, answer(range(rows), 0))
        self.state.pacer.answered(len(batch), rows, PASS, self.now)
        self.started = None

    def _collect(self):
        for reply in itertools.chain.from_iterable(self.scheduler.replies.values()):
            call = self._calls[reply.id]
            if reply.rows or reply.fault:
                assert not call.outcome
                call.outcome, call.ended = "refused" if reply.fault else "answered", self.now
                assert reply.rows or reply.fault.retry_after > 0
                self.served += [call] if reply.rows else []
        self.scheduler.replies.clear()


def share_of_capacity(calls, max_batch, passes=100):
    in_time = [x for x in calls if x.outcome == "answered" and x.ended <= passes * PASS]
    return sum(call.rows for call in in_time) / (max_batch * passes)


@few
@given(
    SEEDS,
    st.sampled_from([2, 5]),
    st.sampled_from([1, 4, 8]),
    st.sampled_from([4, 6, 20]),
    st.sampled_from([1, 3, 40]),
)
def test_known_deadlines_keep_the_capacity_useful(seed, load, max_batch, passes, peers):
    calls = arrivals(seed, load, max_batch, peers=peers, timeout=passes * PASS)
    simulation = Simulation(calls, max_batch)
    outcomes = Counter(call.outcome for call in calls)
    assert share_of_capacity(calls, max_batch) >= 0.9
    assert outcomes["late"] <= 3 * max_batch * load  # only while the first passes are measured
    assert simulation.scheduler.stats().refused == outcomes["refused"]


@few
@given(SEEDS, st.sampled_from([2, 5]), st.sampled_from([1, 10, 40, 300]))
def test_answers_leave_time_for_a_slow_link(seed, load, peers):
    Simulation(calls := arrivals(seed, load, 8, peers=peers, timeout=10 * PASS), 8)
    assert share_of_capacity([x for x in calls if x.ended - x.at < 7 * PASS], 8) >= 0.85


@few
@given(SEEDS, st.sampled_from([2, 5]), st.sampled_from([1, 3]))
def test_most_refusals_come_at_once(seed, load, peers):
    Simulation(calls := arrivals(seed, load, 8, peers=peers, timeout=10 * PASS), 8)
    waits = [call.ended - call.at for call in calls if call.outcome == "refused"]
    assert waits.count(0) > 0.8 * len(waits) > 0


@few
@given(SEEDS, st.sampled_from([2, 5]), st.sampled_from([1, 10]), st.booleans())
def test_calls_of_several_batches_do_not_all_end_up_late(seed, load, peers, is_known):
    limit = {"timeout" if is_known else "patience": 20 * PASS}
    Simulation(calls := arrivals(seed, load, 4, 400, rows=16, peers=peers, **limit), 4)
    assert share_of_capacity(calls, 4, 400) >= (0.9 if is_known else 0.8)


def test_passes_that_were_slow_do_not_keep_a_shape_out():
    """Its passes took a second each, and another shape now keeps the engine busy."""
    busy = [Call(n * PASS / 2, "other", layout=LAYOUTS[1]) for n in range(40)]
    calls = [Call(n * 4.1 * PASS, timeout=4 * PASS) for n in range(1, 5)]
    Simulation(busy + calls, 1, earlier=[(LAYOUTS[0], False, 1, -1.0, 0.0)] * 3)
    assert all(call.outcome == "answered" for call in calls)


@few
@given(SEEDS)
def test_callers_that_give_up_do_not_push_another_peer_back(seed):
    calls = [Call(20 * PASS, "patient") for _ in range(10)]
    Simulation(arrivals(seed, 5, 4, peers=7, patience=20 * PASS) + calls, 4)
    assert max(call.ended - call.at for call in calls) <= 22 * PASS


@few
@given(SEEDS, st.sampled_from([1, 4, 8]), st.floats(0.1, 1.5), st.integers(3, 40))
def test_nothing_is_refused_unless_a_call_would_be_late(seed, max_batch, load, passes):
    """The same calls without time-outs show how long each takes, if no batch waits for callers."""
    Simulation(free := arrivals(seed, load, max_batch, passes), max_batch, is_paced=False)
    timeout = max([PASS, *(call.ended - call.at for call in free)]) / 0.9 + 1e-6
    calls = arrivals(seed, load, max_batch, passes, timeout=timeout)
    Simulation(calls, max_batch, is_paced=False)
    assert all(call.outcome == "answered" for call in calls)


@few
@given(st.floats(1e-4, 1), st.integers(1, 30))
def test_an_idle_engine_refuses_nothing(timeout, rows):
    calls = [Call(10.0 * n, timeout=timeout, rows=rows) for n in range(6)]
    assert Simulation(calls, 4).scheduler.stats().refused == 0


def test_a_batch_does_not_wait_for_more_callers_if_that_would_make_one_late():
    crowd, hurried = [Call(1.0) for _ in range(4)], Call(1.001 + PASS, timeout=1.2 * PASS)
    Simulation([*crowd, hurried], 8, earlier=[(LAYOUTS[0], False, 1, 0.0, PASS)] * 2)
    assert hurried.outcome == "answered"


@few
@given(SEEDS, st.sampled_from([1, 60]), st.sampled_from([8, 40]))
def test_short_deadlines_are_not_starved_by_long_ones(seed, peers, passes):
    long = arrivals(seed, 4, 8, peers=peers, timeout=passes * PASS)
    short = arrivals(seed + 1, 0.25, 8, timeout=4 * PASS)
    Simulation(long + short, 8)
    assert sum(call.outcome == "answered" for call in short) >= 0.9 * len(short)
    assert share_of_capacity(long + short, 8) >= 0.9


@few
@given(
    SEEDS,
    st.sampled_from([2, 5]),
    st.sampled_from([1, 4, 8]),
    st.sampled_from([4, 10]),
    st.sampled_from([1, 3, 100]),
)
def test_unknown_deadlines_keep_most_of_it_useful(seed, load, max_batch, passes, peers):
    Simulation(
        calls := arrivals(seed, load, max_batch, peers=peers, patience=passes * PASS), max_batch
    )
    assert share_of_capacity(calls, max_batch) >= 0.8


@few
@given(SEEDS, st.sampled_from([1, 4]), st.sampled_from([1, 100]), st.booleans())
def test_a_caller_with_no_time_out_is_never_starved(seed, max_batch, peers, is_known):
    limit = {"timeout" if is_known else "patience": 6 * PASS}
    hasty = arrivals(seed, 5, max_batch, peers=peers, **limit)
    patient = [Call(n * 10 * PASS, peer=0) for n in range(10)]
    Simulation(hasty + patient, max_batch)
    assert max(call.ended - call.at for call in patient) < 30 * PASS


@few
@given(SEEDS, st.sampled_from([1, 4]))
def test_a_peer_whose_callers_stay_keeps_its_order(seed, max_batch):
    staying = arrivals(seed, 2, max_batch, 40, peer="patient")
    others = arrivals(seed, 3, max_batch, 40, patience=5 * PASS)
    served = Simulation(staying + others, max_batch).served
    assert [call for call in served if call.peer == "patient"] == staying


def test_cancelling_many_calls_at_once_leaves_the_order_as_it_is():
    calls = [Call(0.0, patience=2.5 * PASS if n % 2 else math.inf) for n in range(4, 24)]
    later = [Call(2.6 * PASS + n / 1000) for n in range(5)]
    served = Simulation(calls + later, 1).served
    assert served[-15:] == [call for call in calls + later if call.outcome == "answered"][-15:]


@pytest.mark.parametrize("shapes", [1, 30])
@pytest.mark.parametrize("rows", [1, 3, 8, 20])
@pytest.mark.parametrize("floods", [1, 3])
def test_a_call_waits_a_few_passes_beside_floods(floods, rows, shapes):
    layouts = [layout_of(LEAF, (Leaf("int64", (1,) * n),)) for n in range(shapes)]
    flood = [Call(0.0, n % floods, rows=rows, layout=layouts[n // 3 % shapes]) for n in range(300)]
    polite = [Call(7.3 * PASS * n, "polite", layout=layouts[-1]) for n in range(1, 5)]
    Simulation(flood + polite, 8)
    assert max(call.ended - call.at for call in polite) <= (floods + 2) * PASS


def test_calls_whose_time_seemed_ample_are_still_refused_before_it_is_up():
    quick = [(LAYOUTS[1], False, 1, -1e-6, 0.0)]
    Simulation(
        calls := [Call(1 + n * 1e-9, timeout=10 * PASS) for n in range(30)], 1, earlier=quick
    )
    assert Counter(call.outcome for call in calls).keys() == {"answered", "refused"}


def test_a_long_call_on_an_idle_engine_is_not_refused_after_a_quick_pass():
    quick = [(LAYOUTS[1], False, 1, -1e-6, 0.0)]
    Simulation([call := Call(1.0, timeout=21 * PASS, rows=20)], 1, earlier=quick)
    assert call.outcome == "answered"


@few
@given(SEEDS, st.sampled_from([1, 40, 200]))
def test_short_deadlines_get_their_turns_from_any_number_of_peers(seed, peers):
    short = arrivals(seed, 3, 1, peers=peers, timeout=4 * PASS)
    Simulation(short + arrivals(seed + 1, 3, 1, peer="long", timeout=100 * PASS), 1)
    assert share_of_capacity(short, 1) >= 0.35
