from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from prefetch._core.cache import Entry, cost
from prefetch._core.scheduler import Scheduler
from prefetch._values.errors import Fault
from prefetch._values.port import DIRECT, HINT, STREAM
from tests.logic.support import ANSWER, LAYOUTS, answer, job_of, values_in

MAX_BATCH = 4
POISON = 0
FAULT = Fault("ModelError", "poison")
VALUES = st.lists(st.integers(0, 11), max_size=10)
ENTRY = cost(bytes(17), Entry(ANSWER, bytes(16), 0, False))


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(window=st.integers(1, 3), entries=st.sampled_from([1, 5, 100]))
    def start(self, window, entries):
        self.scheduler = Scheduler(MAX_BATCH, 16, entries * ENTRY)
        self.scheduler.window = window
        self.open = {}  # by job, the version at its admission
        self.hinted = set()
        self.flights = []
        self.requested = 0

    @rule(
        values=VALUES,
        layout=st.sampled_from(LAYOUTS),
        keyed=st.booleans(),
        priority=st.sampled_from([DIRECT, STREAM]),
    )
    def submit(self, values, layout, keyed, priority):
        job = job_of(values, layout, keyed, priority=priority)
        self.requested += job.rows
        self.open[job] = self.scheduler.version
        if self.scheduler.recall(job):
            self.check_outcome(job)
        else:
            self.scheduler.admit([job])

    @rule(values=VALUES, layout=st.sampled_from(LAYOUTS))
    def hint(self, values, layout):
        self.hinted |= {(layout, value) for value in values}
        self.scheduler.admit([job_of(values, layout, keyed=True, priority=HINT)])

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        job = data.draw(st.sampled_from(list(self.open)))
        del self.open[job]
        self.scheduler.cancel(job)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def promote(self, data):
        self.scheduler.promote(data.draw(st.sampled_from(list(self.open))))

    @precondition(lambda self: len(self.flights) < 3)
    @rule()
    def launch(self):
        if not (batch := self.scheduler.plan()):
            return
        self.flights.append(batch)
        assert sum(job.rows for job in batch) <= MAX_BATCH
        assert len({job.layout for job in batch}) == 1
        wanted = self.hinted | {(j.layout, v) for j in self.open for v in values_in(j.data)}
        assert {(j.layout, v) for j in batch for v in values_in(j.data)} <= wanted
        keys = [job.key for flight in self.flights for job in flight if getattr(job, "key", None)]
        assert len(keys) == len(set(keys)), "one key is computed twice at once"

    @precondition(lambda self: self.flights)
    @rule(which=st.integers(0, 2))
    def land(self, which):
        batch = self.flights.pop(which % len(self.flights))
        values = [value for job in batch for value in values_in(job.data)]
        if POISON in values:
            self.scheduler.fail(batch, FAULT)
        else:
            self.scheduler.finish(batch, ANSWER, answer(values, self.scheduler.version))
        self.collect()

    @rule()
    def update(self):
        while self.flights:
            self.land(0)
        self.scheduler.next_version()

    @rule()
    def close(self):
        closed = Fault.closed()
        while self.flights:
            self.scheduler.abort(self.flights.pop(), closed)
        self.scheduler.abort_waiting(closed)
        assert {job.fault for job in self.scheduler.ended} <= {closed}
        assert sorted(map(id, self.scheduler.ended)) == sorted(map(id, self.open))
        self.open, self.scheduler.ended = {}, []

    def collect(self):
        while self.scheduler.ended:
            self.check_outcome(self.scheduler.ended.pop())

    def check_outcome(self, job):
        admitted_at = self.open.pop(job)  # so it ends once, and never after a cancellation
        asked = values_in(job.data)
        if POISON in asked:
            assert (job.fault, job.output) == (FAULT, None)
            return
        assert job.fault is None and values_in(job.result)[::2] == asked
        versions = set(values_in(job.result)[1::2]) or {job.version}
        assert job.version == min(versions) >= admitted_at
        assert len(versions) == 1 or job.rows > MAX_BATCH

    @invariant()
    def the_books_balance(self):
        self.collect()
        stats, cache = self.scheduler.stats(), self.scheduler.cache
        assert stats.requests == self.requested
        assert stats.pending >= sum(job.rows for job in self.open)
        assert stats.hints_used <= min(stats.hints, stats.hits)
        assert stats.cache_bytes == len(cache.entries) * ENTRY <= cache.capacity
        for key, entry in cache.entries.items():
            assert values_in(entry.data) == [key[-1], stats.version]

    def teardown(self):
        for _ in range(1000):
            self.launch()
            if not self.flights:
                break
            self.land(0)
        assert not self.open and self.scheduler.stats().pending == 0
        assert self.scheduler.lanes.rows == self.scheduler.lanes.jobs == 0


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=150, stateful_step_count=60)
