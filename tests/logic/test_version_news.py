"""Word of an engine's version that arrives out of order."""

import concurrent.futures
import threading
from unittest.mock import Mock

import pytest

import prefetch
from prefetch._data.messages import Info
from prefetch._transport.server import SocketServer
from tests.support import PATIENCE, SECRET, Probe, rows, until, weights


def test_a_stream_is_never_older_than_a_version_that_its_client_has_seen(monkeypatch):
    def late(server):
        assert release.wait(PATIENCE)
        updated(server)

    updated, release = SocketServer.updated, threading.Event()
    with (
        prefetch.Engine(Probe(), device="cpu") as engine,
        engine.serve("tcp://127.0.0.1:0", secret=SECRET) as server,
        prefetch.connect(server.address, secret=SECRET) as client,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        stream = client.stream(rows(1, 2))
        until(lambda: stream.ready == 2)
        monkeypatch.setattr(SocketServer, "updated", late)
        pool.submit(engine.update, weights(1, 100))
        try:
            until(lambda: client.version == 1)
            assert stream.ready == 0
        finally:
            release.set()
        assert [y[0] for y in stream] == [101, 102]


@pytest.mark.ray
@pytest.mark.parametrize("ask", [lambda x: x.fresh_version(), lambda x: x.version_cell[0]])
def test_a_late_answer_from_the_registry_does_not_turn_the_version_back(monkeypatch, ask):
    import ray

    from prefetch._ray.channel import RayChannel

    def overtaken(_, timeout=None):
        monkeypatch.setattr(ray, "get", lambda _: 2)
        assert channel.fresh_version() == 2
        return 1

    channel = RayChannel(Mock(replicas=[], info=Info(1, 1, False, None, None, False)), owner=False)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "get", overtaken)
    assert ask(channel) == 2
