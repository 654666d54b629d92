"""A lane that the engine refuses, and a client that breaks a lane's rules."""

import itertools

import pytest

import prefetch
from prefetch._transport import lane, lanes
from tests.support import PATIENCE, Probe, linux_only, rows, until

pytestmark = linux_only


@pytest.fixture
def client():
    with prefetch.Engine(Probe(), max_batch=2, device="cpu") as engine, engine.client() as client:
        yield client


def values(stream, count):
    return [stream.get(PATIENCE)[0] for _ in range(count)]


def test_a_stream_whose_lane_is_refused_keeps_to_the_connection(client, monkeypatch):
    def refuse(*_):
        refusals.append(None)
        raise OSError

    refusals = []
    monkeypatch.setattr(lanes, "slots_in", refuse)
    assert values(client.stream(rows(*range(60))), 60) == list(range(60))
    assert len(refusals) == 1


@pytest.mark.parametrize("trouble", ["no such slot", "too many rows"])
def test_a_lane_whose_rules_are_broken_ends_and_the_stream_goes_on(client, trouble):
    stream = client.stream(rows(*range(60)))
    assert values(stream, 20) == list(range(20))
    until(lambda: stream.ready == 8)
    own = stream._sender._lane
    slot = own._idle[0]
    lane.HEADER.pack_into(slot.header, 0, 10**9, 3, 0)
    own.socket.send(bytes([lane.NEW + (63 if trouble == "no such slot" else slot.number)]))
    assert [y[0] for y in itertools.islice(stream, 50)] == list(range(20, 60))
    assert own.socket.fileno() < 0
