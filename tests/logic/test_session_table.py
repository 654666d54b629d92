"""Sessions and leases as plain state."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefetch._core.sessions import SessionStep, SessionTable
from prefetch._data.messages import STEP, Freeze, Update
from tests.logic.support import request_for

TOKEN, PEER = b"t" * 16, object()


@given(st.lists(st.sampled_from(["returns", "is abandoned", "is delayed", "a late one comes"])))
def test_only_steps_that_return_count_whatever_comes_late(events):
    table, late, base, returned = SessionTable(), [], 0, ()

    def run(base, serial):
        request = request_for([0], initial=None if base else request_for([0]).rows)
        step = table.begin(PEER, request, STEP.pack(TOKEN, base, serial))
        if isinstance(step, SessionStep):
            step.after.tensors = (*(step.before.tensors or ()), serial)
            return step.after.tensors
        return None

    for serial, event in enumerate([*events, "returns"], 1):
        if event == "is delayed":
            late.append((base, serial))
        elif event == "a late one comes":
            run(*late.pop(0)) if late else None
        else:
            assert run(base, serial) == (*returned, serial)
            if event == "returns":
                base, returned = serial, (*returned, serial)


def test_a_peers_end_releases_its_own_and_names_the_frozen():
    table, other = SessionTable(), object()
    table.begin(PEER, request_for([0], initial=request_for([0]).rows), STEP.pack(TOKEN, 0, 1))
    table.set_owner(PEER, b"mine")
    table.set_owner(other, b"theirs")
    assert table.release(table.owned_by(PEER)) == [b"mine"]
    assert table.begin(PEER, request_for([0]), STEP.pack(TOKEN, 1, 2)).type == "Lost"
    assert table.release([b"mine", b"theirs"]) == [b"theirs"]


def test_weights_are_kept_for_a_restart_until_their_last_handle_is_released():
    pytest.importorskip("ray")
    from prefetch._ray.registry import FrozenHandles

    handles, first, second = FrozenHandles(), Update(False, {}), Update(True, {})
    name = Freeze.name_of_version(3)
    handles.add(b"a", "one client", name, first)
    handles.add(b"b", "another", name, second)
    assert handles.to_restore(3) == [Freeze(b"a", name), Freeze(b"b", name)]
    handles.release(handles.held_by("one client"))
    assert handles.to_restore(4) == [Freeze(b"b", name, first)]
    handles.release([b"b"])
    handles.add(b"c", "another", name, None)
    assert handles.to_restore(4) == []
