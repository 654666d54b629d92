"""What an inference thread does next, while updates wait."""

from prefetch._core.scheduler import Scheduler
from prefetch._core.state import Perform, RunBatch, State
from prefetch._data.messages import Command, Update
from tests.logic.support import request_for

UPDATE = Command(-1, Update(False, {}))


def state_with(*messages):
    state = State(Scheduler(1, 16, 0), 1, replicas=1)
    state.receive([("peer", message, 0.0) for message in messages], 0.0, None)
    return state


def test_one_update_after_another_starves_no_call():
    state, steps = state_with(request_for([1]), request_for([2]), UPDATE, UPDATE, UPDATE), []
    for _ in range(5):
        steps.append(step := state.next_action(0, 0.0, 0))
        if isinstance(step, Perform):
            assert state.performed(0, step)
    assert list(map(type, steps)) == [Perform, RunBatch, Perform, RunBatch, Perform]


def test_a_full_pipeline_starves_no_update():
    assert state_with(request_for([1])).batch_ahead(1, 0.0)
    assert not state_with(request_for([1]), UPDATE).batch_ahead(1, 0.0)
