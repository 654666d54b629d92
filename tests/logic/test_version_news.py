"""A client on TCP whose request for the version overtakes the engine's word of an update."""

import concurrent.futures
import threading

import prefetch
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
