"""The second connection, on which a lone blocking caller does its own I/O."""

import pytest

import prefetch
from benchmarks.relay import Relay
from tests.internals import lone
from tests.support import PATIENCE, SECRET, Probe, sample


def test_a_client_whose_second_connection_is_never_accepted_still_works(monkeypatch):
    monkeypatch.setattr("prefetch._transport.shortcut._HANDSHAKE", 0.01)
    with prefetch.Engine(Probe()) as engine, engine.client() as client:
        server, acceptor = engine._server, engine._server._acceptor
        accept, acceptor._accept = (
            acceptor._accept,
            lambda terms: server._connections or accept(terms),
        )
        assert [client.infer(sample(n), timeout=PATIENCE)[0] for n in range(3)] == [0, 1, 2]


@pytest.mark.slow
def test_a_lone_callers_own_connection_may_be_lost_alone():
    with (
        prefetch.Engine(Probe(), device="cpu") as engine,
        Relay(engine.serve("tcp://127.0.0.1:0", secret=SECRET).address) as relay,
        prefetch.connect(relay.address, secret=SECRET) as client,
    ):
        lone(client)
        relay.links[1].loses_replies = True
        assert client.infer(sample(1))[0] == 1
