"""A lane that the engine refuses, whose rules a client breaks, or whose engine closes."""

import errno
import itertools
import os
import select
import threading

import pytest
from msgspec.structs import replace

import prefetch
from prefetch._transport import engine_lanes, lane
from tests.logic.support import request_for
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
    monkeypatch.setattr(engine_lanes, "slots_in", refuse)
    assert values(client.stream(rows(*range(60))), 60) == list(range(60))
    assert len(refusals) == 1


@pytest.mark.parametrize("trouble", ["no such slot", "no message", "too few bytes"])
def test_a_lane_whose_rules_are_broken_ends_and_the_stream_goes_on(client, trouble):
    stream = client.stream(rows(*range(60)))
    assert values(stream, 20) == list(range(20))
    until(lambda: stream.ready == 8)
    own = stream._sender._lane
    number = own._idle[0]
    request = request_for([1, 2])
    lane.write(own._slots[number], replace(request, rows=replace(request.rows, count=3)))
    if trouble == "no message":
        own._slots[number][lane.LENGTH.size] = 0xC1
    own.socket.send(bytes([63 if trouble == "no such slot" else number]))
    assert [y[0] for y in itertools.islice(stream, 50)] == list(range(20, 60))
    assert own.socket.fileno() < 0


def test_the_engine_may_close_while_a_reader_asks_to_hear_of_its_lane(monkeypatch):
    real, targets = select.epoll, []

    class SlowPoller:
        """Python takes the descriptor, lets other threads run, and only then calls the system."""

        def __init__(self):
            self._poller = real()

        def __getattr__(self, name):
            return getattr(self._poller, name)

        def register(self, sock, events):
            descriptor = self._poller.fileno()
            if threading.current_thread() is threading.main_thread():
                engine.close()
                receiver.join(PATIENCE)
                targets.append(os.readlink(f"/proc/self/fd/{descriptor}"))
            self._poller.register(sock, events)

    monkeypatch.setattr(select, "epoll", SlowPoller)
    with prefetch.Engine(Probe(), max_batch=2, device="cpu") as engine, engine.client() as client:
        stream = client.stream(rows(*range(2000)))
        receiver = stream._buffer.channel._thread
        with pytest.raises(prefetch.ClosedError):
            list(stream)
    assert targets == ["anon_inode:[eventpoll]"]


def test_an_error_that_follows_from_closing_is_reported_as_the_closing(monkeypatch):
    def close_and_fail(*_):
        engine.close()
        until(lambda: channel.fault)
        monkeypatch.setattr(channel.service, "call", id)  # it may be slower than a reader
        raise OSError(errno.EBADF, "Bad file descriptor")

    with prefetch.Engine(Probe(), max_batch=2, device="cpu") as engine, engine.client() as client:
        stream = client.stream(rows(*range(2000)))
        channel = stream._buffer.channel
        until(lambda: stream.ready == 8)
        monkeypatch.setattr(lane.StreamLane, "on_the_next_reply", close_and_fail)
        with pytest.raises(prefetch.ClosedError):
            list(stream)
