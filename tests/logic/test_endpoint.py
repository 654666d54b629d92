"""What an endpoint does when its socket takes only a part of a frame, or fails."""

import errno
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import prefetch
from prefetch._data.messages import Release
from prefetch._system.pool import Pool
from prefetch._transport.endpoint import Endpoint
from prefetch._transport.sockets import SocketIO
from tests.support import PATIENCE, Probe, sample


@given(st.lists(st.integers(0, 40), min_size=1), st.lists(st.binary(max_size=30), max_size=8))
def test_frames_arrive_whole_and_in_order_however_little_a_write_takes(sizes, tokens):
    near, far = socket.socketpair()
    with near, far:
        far.setblocking(False)
        sender, receiver = Endpoint(near, Pool(), bool, id), Endpoint(far, Pool(), bool, id, id)
        sender._io.write = lambda data: near.send(data[: sizes.pop() if sizes else None])
        for token in tokens:
            sender.send([Release([token])])
        while not sender.flush():
            assert sender.unsent
        assert receiver.receive()[0] == [Release([token]) for token in tokens]
        assert sender.unsent == 0


@pytest.mark.parametrize("thread", ["prefetch-io", "prefetch-inference-0"])
def test_a_write_that_fails_ends_the_calls_with_its_cause(monkeypatch, caplog, thread):
    def failing(io, data):
        if threading.current_thread().name == thread:
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(io, data)

    write = SocketIO.write
    with prefetch.Engine(Probe(), device="cpu") as engine, engine.client() as client:
        client.stats()
        monkeypatch.setattr(SocketIO, "write", failing)
        error = client.submit(sample(1)).exception(PATIENCE)
        assert isinstance(error, prefetch.BrokenError) and engine.infer(sample(2))[0] == 2
    assert "Invalid argument" in str(error) + caplog.text
