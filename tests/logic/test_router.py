from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from prefetch._data.errors import Fault
from prefetch._data.messages import Reply, Request
from prefetch._ray.router import Router
from tests.logic.support import answer, outcomes_in, request_for, values_in

REPLICAS = 3
KILLER = 99


def serve(router, route, version=0):
    """Answer all that the replica has, or die of it."""
    calls = [message for message in route.outbox if type(message) is Request]
    route.outbox = []
    if any(KILLER in values_in(call.rows) for call in calls):
        router.died(route)
        return
    answers = [Reply(call.id, answer(values_in(call.rows), version), version) for call in calls]
    router.answered(route, answers)


def run_dry(router):
    for _ in range(500):
        for route in router.routes:
            route.up = True
        router.dispatch()
        for route in router.routes:
            serve(router, route)
        if not router.open:
            return


class RouterMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.router = Router(REPLICAS, max_batch=4)
        self.open = {}  # by id, the request and the deaths that there have been since its start
        self.version = 0

    @rule(values=st.lists(st.integers(0, 20), max_size=7), kind=st.sampled_from("dki"))
    def submit(self, values, kind):
        request = request_for(values, keyed=kind == "k", independent=kind == "i")
        self.open[request.id] = request, 0
        self.router.add(request)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        number = data.draw(st.sampled_from(list(self.open)))
        del self.open[number]
        self.router.cancel(number)

    @rule(index=st.integers(0, REPLICAS - 1), event=st.sampled_from(["answer", "update", "die"]))
    def replica(self, index, event):
        route = self.router.routes[index]
        self.version += event == "update"
        if not route.up:
            route.up = True
        elif event == "die":
            self.router.died(route)
            self.open = {n: (request, deaths + 1) for n, (request, deaths) in self.open.items()}
        else:
            serve(self.router, route, self.version)

    @invariant()
    def replies_are_right(self):
        self.router.dispatch()
        while self.router.replies:
            reply = self.router.replies.pop()
            request, deaths = self.open.pop(reply.id)
            asked = values_in(request.rows)
            outcomes = outcomes_in(reply, len(asked))
            if reply.fault or any(isinstance(outcome, Fault) for outcome in outcomes):
                assert deaths >= 4
                continue
            assert [value for value, _ in outcomes] == asked
            versions = {version for _, version in outcomes} or {reply.version}
            assert reply.version == min(versions)
            assert len(versions) == 1 or len(asked) > 4 or request.independent

    def teardown(self):
        run_dry(self.router)
        self.replies_are_right()
        assert not self.open and not any(route.rows for route in self.router.routes)


TestRouter = RouterMachine.TestCase
TestRouter.settings = settings(stateful_step_count=40)


def test_a_killer_fails_alone():
    router = Router(REPLICAS, max_batch=4)
    requests = [request_for([value]) for value in [*range(10), KILLER, *range(10)]]
    for request in requests:
        router.add(request)
    run_dry(router)
    assert len(router.replies) == len(requests)
    assert [reply.id for reply in router.replies if reply.fault] == [requests[10].id]


def test_a_killer_in_a_streams_run_fails_alone():
    router = Router(REPLICAS, max_batch=4)
    router.add(request_for([1, KILLER, 3, 4], independent=True))
    run_dry(router)
    first, killer, *rest = outcomes_in(*router.replies, 4)
    assert [first, *rest] == [(1, 0), (3, 0), (4, 0)] and killer.kind == "ActorDiedError"


def test_work_without_keys_goes_to_the_least_loaded():
    router = Router(REPLICAS, max_batch=4)
    for values in [1, 2, 3, 4], *([value] for value in range(8)):
        router.add(request_for(values))
    router.dispatch()
    assert [route.rows for route in router.routes] == [4, 4, 4]
