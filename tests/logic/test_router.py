from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from prefetch._ray.router import Router
from prefetch._remote import wire
from tests.logic.support import ANSWER, answer, job_of, values_in

REPLICAS = 3
KILLER = 99


def serve(router, route, version=0):
    """Answer all that the replica has, or die of it."""
    calls = [message for message in route.outbox if type(message) is wire.Call]
    route.outbox = []
    if any(KILLER in values_in(call.data) for call in calls):
        router.died(route)
        return
    answers = [
        wire.Answer(call.id, ANSWER.code, version, answer(values_in(call.data), version))
        for call in calls
    ]
    router.answered(route, answers)


def run_dry(router):
    for _ in range(500):
        for route in router.routes:
            route.up = True
        router.dispatch()
        for route in router.routes:
            serve(router, route)
        if not router.jobs:
            return


class RouterMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.router = Router(REPLICAS, max_batch=4)
        self.open = {}  # by job, the deaths that there have been since its start
        self.version = 0

    @rule(values=st.lists(st.integers(0, 20), max_size=7), keyed=st.booleans())
    def submit(self, values, keyed):
        job = job_of(values, keyed=keyed)
        self.open[job] = 0
        self.router.add(job)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        job = data.draw(st.sampled_from(list(self.open)))
        del self.open[job]
        self.router.cancel(job)

    @rule(index=st.integers(0, REPLICAS - 1), event=st.sampled_from(["answer", "update", "die"]))
    def replica(self, index, event):
        route = self.router.routes[index]
        self.version += event == "update"
        if not route.up:
            route.up = True
        elif event == "die":
            self.router.died(route)
            self.open = {job: deaths + 1 for job, deaths in self.open.items()}
        else:
            serve(self.router, route, self.version)

    @invariant()
    def ended_jobs_are_right(self):
        self.router.dispatch()
        while self.router.ended:
            job = self.router.ended.pop()
            deaths = self.open.pop(job)
            if job.fault:
                assert deaths >= 4
                continue
            assert values_in(job.result)[::2] == values_in(job.data)
            versions = set(values_in(job.result)[1::2]) or {job.version}
            assert job.version == min(versions) and (len(versions) == 1 or job.rows > 4)

    def teardown(self):
        run_dry(self.router)
        self.ended_jobs_are_right()
        assert not self.open and not any(route.rows for route in self.router.routes)


TestRouter = RouterMachine.TestCase
TestRouter.settings = settings(stateful_step_count=40)


def test_a_killer_fails_alone():
    router = Router(REPLICAS, max_batch=4)
    jobs = [job_of([value]) for value in [*range(10), KILLER, *range(10)]]
    for job in jobs:
        router.add(job)
    run_dry(router)
    assert len(router.ended) == len(jobs)
    assert [job for job in jobs if job.fault] == [jobs[10]]


def test_work_without_keys_goes_to_the_least_loaded():
    router = Router(REPLICAS, max_batch=4)
    for values in [1, 2, 3, 4], *([value] for value in range(8)):
        router.add(job_of(values))
    router.dispatch()
    assert [route.rows for route in router.routes] == [4, 4, 4]
