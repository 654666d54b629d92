import pytest

import prefetch
from tests.support import SECRET, Probe


@pytest.fixture(autouse=True)
def no_secret_from_outside(monkeypatch):
    monkeypatch.delenv("PREFETCH_SECRET", raising=False)


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "engine"  # a socket's path must be short


@pytest.fixture
def engine(gate):
    with prefetch.Engine(Probe(gate), device="cpu", methods=["forward"]) as engine:
        yield engine
        gate.open()


@pytest.fixture
def server(engine):
    return engine.serve("tcp://127.0.0.1:0", secret=SECRET)


@pytest.fixture
def client(server):
    with prefetch.connect(server.address, secret=SECRET) as client:
        yield client
