from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from prefetch._core.cache import cost
from prefetch._core.scheduler import Scheduler
from prefetch._data.errors import Fault
from prefetch._data.messages import DIRECT, HINT, STREAM, Reply
from prefetch._data.rules import IN_ORDER
from tests.logic.support import ANSWER, LAYOUTS, answer, outcomes_in, request_for, values_in

MAX_BATCH = 4
POISON = 0
FAULT = Fault("ModelError", "poison")
VALUES = st.lists(st.integers(0, 11), max_size=10)
ENTRY = cost(17, ANSWER)
PEER = "peer"
PEERS = [PEER, "second", "third"]


def samples_in(rows):
    return {(rows.layout, value) for value in values_in(rows)}


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(window=st.integers(1, 3), entries=st.sampled_from([1, 5, 100]))
    def start(self, window, entries):
        self.scheduler = Scheduler(MAX_BATCH, 16, entries * ENTRY)
        self.scheduler.window = window
        self.open = {}  # by id, the request and the version at its admission
        self.peers = {}  # by id
        self.now = 0.0
        self.hinted = set()
        self.flights = []
        self.requested = 0

    @property
    def version(self):
        return self.scheduler.cache.version

    @rule(
        values=VALUES,
        layout=st.sampled_from(LAYOUTS),
        kind=st.sampled_from(["plain", "keyed", "keyed", "independent"]),
        priority=st.sampled_from([DIRECT, STREAM]),
        peer=st.sampled_from(PEERS),
        timeout=st.sampled_from([None, None, 1.0, 5.0]),
    )
    def submit(self, values, layout, kind, priority, peer, timeout):
        request = request_for(
            values, layout, kind == "keyed", priority=priority, independent=kind == "independent"
        )
        request = request.within(timeout) if timeout else request
        self.peers[request.id] = peer
        self.requested += len(values)
        self.open[request.id] = request, self.version
        if request.keys and (rows := self.scheduler.cache.peek(request.keys)):
            self.scheduler.count_hits(request.keys)
            self.check(Reply(request.id, rows, self.version))
        else:
            self.scheduler.admit(peer, request, self.now)

    @rule(values=VALUES, layout=st.sampled_from(LAYOUTS))
    def hint(self, values, layout):
        self.hinted |= {(layout, value) for value in values}
        self.scheduler.admit(PEER, request_for(values, layout, keyed=True, priority=HINT), 0.0)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        number = data.draw(st.sampled_from(list(self.open)))
        del self.open[number]
        self.scheduler.cancel((self.peers[number], number), self.now)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def promote(self, data):
        number = data.draw(st.sampled_from(list(self.open)))
        self.scheduler.promote((self.peers[number], number))

    @rule(peer=st.sampled_from(PEERS), pause=st.booleans())
    def pause_or_resume(self, peer, pause):
        (self.scheduler.pause if pause else self.scheduler.resume)(peer)

    @precondition(lambda self: len(self.flights) < 3)
    @rule()
    def launch(self):
        self.now += 0.1
        self.scheduler.queues.arrange(self.now)
        if not (batch := self.scheduler.plan(self.now)):
            return
        self.flights.append(batch)
        assert sum(item.rows.count for item in batch) <= MAX_BATCH
        assert len({item.rows.layout for item in batch}) == 1
        wanted = self.hinted.union(*(samples_in(asked.rows) for asked, _ in self.open.values()))
        assert all(samples_in(item.rows) <= wanted for item in batch)
        keys = [key for flight in self.flights for item in flight for key in item.keys or ()]
        assert len(keys) == len(set(keys)), "one key is computed twice at once"

    @precondition(lambda self: self.flights)
    @rule(which=st.integers(0, 2))
    def land(self, which):
        batch = self.flights.pop(which % len(self.flights))
        values = [value for item in batch for value in values_in(item.rows)]
        if POISON in values:
            self.scheduler.fail(batch, FAULT)
        else:
            self.scheduler.finish(batch, answer(values, self.version))
        self.collect()

    @rule()
    def update(self):
        while self.flights:
            self.land(0)
        self.scheduler.start_version(self.version + 1)

    @rule()
    def close(self):
        closed = Fault.closed()
        while self.flights:
            self.scheduler.abort(self.flights.pop(), closed)
        self.scheduler.abort_waiting(closed)
        for reply in self.take_replies():
            if reply.fault == closed:
                del self.open[reply.id]
            else:  # a paused request, whose rows had come into the cache
                assert self.open[reply.id][0].keys
                self.check(reply)
        assert not self.open

    def take_replies(self):
        return [reply for peer in PEERS for reply in self.scheduler.replies.pop(peer, [])]

    def collect(self):
        for reply in self.take_replies():
            self.check(reply)

    def check(self, reply):
        request, admitted_at = self.open.pop(reply.id)  # so it ends once, and never if cancelled
        asked = values_in(request.rows)
        if POISON in asked and not request.independent:
            assert (reply.fault, reply.rows) == (FAULT, None)
            return
        outcomes = outcomes_in(reply, len(asked))
        assert [POISON if outcome == FAULT else outcome[0] for outcome in outcomes] == asked
        if versions := {outcome[1] for outcome in outcomes if outcome != FAULT}:
            assert reply.version == min(versions) >= admitted_at
        if request.independent:
            assert all(len(set(values_in(x.rows)[1::2])) <= 1 for x in [reply] if x.rows)
        else:
            assert not reply.parts and (len(versions) <= 1 or len(asked) > MAX_BATCH)

    @invariant()
    def the_books_balance(self):
        self.collect()
        stats, cache = self.scheduler.stats(), self.scheduler.cache
        assert stats.requests == self.requested
        assert stats.pending >= sum(request.rows.count for request, _ in self.open.values())
        assert stats.hints_used <= min(stats.hints, stats.hits)
        assert stats.cache_bytes == len(cache.entries) * ENTRY <= cache.capacity
        for key, entry in cache.entries.items():
            assert values_in(entry) == [key[-1], stats.version]

    def teardown(self):
        for peer in PEERS:
            self.scheduler.resume(peer)
        self.collect()
        for _ in range(1000):
            self.launch()
            if not self.flights:
                break
            self.land(0)
        assert not self.open and self.scheduler.stats().pending == 0
        assert self.scheduler.queues.rows == self.scheduler.queues.item_count == 0


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=150, stateful_step_count=60)


def test_a_streams_run_is_cut_to_fill_a_batch():
    scheduler = Scheduler(MAX_BATCH, 16, 0)
    scheduler.admit(PEER, request_for([1, 2, 3, 4], priority=STREAM, independent=True), 0.0)
    scheduler.admit(PEER, request_for([9]), 0.0)
    batches = [[values_in(item.rows) for item in scheduler.plan()] for _ in range(2)]
    assert batches == [[[9], [1, 2, 3]], [[4]]]


def next_batch(scheduler):
    """Plans and finishes it. Returns its values."""
    batch = scheduler.plan()
    values = [value for item in batch for value in values_in(item.rows)]
    scheduler.finish(batch, answer(values, 0))
    return values


def test_a_promotion_holds_for_the_rows_that_are_queued_later():
    scheduler = Scheduler(MAX_BATCH, 16, 0)
    scheduler.admit(PEER, request_for([11, 12, 13, 14], priority=STREAM), 0.0)
    scheduler.admit(PEER, awaited := request_for(range(8), priority=STREAM), 0.0)
    scheduler.promote((PEER, awaited.id))
    assert [next_batch(scheduler)[0] for _ in range(3)] == [0, 4, 11]


def test_hints_are_dropped_while_calls_fill_max_pending():
    scheduler = Scheduler(MAX_BATCH, 2, 100 * ENTRY)
    scheduler.admit(PEER, request_for([1, 2]), 0.0)
    scheduler.admit(PEER, request_for([3], keyed=True, priority=HINT), 0.0)
    assert next_batch(scheduler) == [1, 2] and not scheduler.plan()


def test_layouts_take_turns():
    scheduler = Scheduler(1, 16, 0)
    for value, layout in (1, 0), (2, 0), (3, 0), (11, 1), (12, 1):
        scheduler.admit(PEER, request_for([value], LAYOUTS[layout]), 0.0)
    assert [next_batch(scheduler) for _ in range(5)] == [[1], [11], [2], [12], [3]]


def test_a_paused_peers_requests_take_no_pass_and_keep_their_order():
    scheduler = Scheduler(1, 16, 0)
    for peer, value in (PEER, 1), ("other", 11), (PEER, 2):
        scheduler.admit(peer, request_for([value]), 0.0)
    scheduler.pause(PEER)
    scheduler.admit(PEER, request_for([3]), 0.0)
    assert next_batch(scheduler) == [11] and not scheduler.plan()
    assert scheduler.stats().pending == 3
    scheduler.resume(PEER)
    assert [next_batch(scheduler) for _ in range(3)] == [[1], [2], [3]]


def test_a_row_that_two_peers_want_does_not_wait_behind_the_flood_of_one():
    scheduler = Scheduler(1, 64, 100 * ENTRY)
    for value in range(1, 20):
        scheduler.admit(PEER, request_for([value], keyed=True), 0.0)
    scheduler.admit("other", request_for([19], keyed=True), 0.0)
    assert [19] in [next_batch(scheduler) for _ in range(2)]


def test_large_requests_of_one_size_run_one_after_another():
    scheduler = Scheduler(2, 64, 0)
    for first, rows in (10, 6), (20, 6), (30, 1):
        scheduler.admit(PEER, request_for(range(first, first + rows)), 0.0)
    assert [next_batch(scheduler)[0] for _ in range(7)] == [10, 30, 12, 14, 20, 22, 24]


def test_a_request_that_has_had_only_hits_is_paused():
    scheduler = Scheduler(2, 64, 100 * ENTRY)
    scheduler.admit(PEER, request_for([1], keyed=True), 0.0)
    next_batch(scheduler)
    scheduler.admit(PEER, request_for([1, 2], keyed=True), 0.0)
    scheduler.pause(PEER)
    assert not scheduler.plan()


def test_callers_that_gave_up_earlier_do_not_reorder_a_model_that_keeps_state():
    scheduler = Scheduler(1, 64, 0)
    for batches in range(2):  # Callers of shared rows have left.
        scheduler.queues.note_giving_up([None], 1.0, batches / 10, batches)
    for value in 1, 2, 3:
        scheduler.admit(PEER, request_for([value]), 0.0)
    scheduler.replan(scheduler.plan(), IN_ORDER, lasting=True)
    assert [next_batch(scheduler) for _ in range(3)] == [[1], [2], [3]]
