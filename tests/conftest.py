import gc
import os
import signal
import threading

# Idle OpenMP threads would spin, and take the cores from other tests. Torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import hypothesis
import pytest

import prefetch
from tests.support import ROOT, SECRET, Gate, until

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# For child processes, which load the tests' models by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))

# A shell starts a background job with SIGINT ignored. The programs that the tests interrupt would
# inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Marks of the tests that run apart. A test's first one here counts.
APART = ["ray", "cuda", "lerobot", "install"]
CHANNELS = ["in-process", "isolated", "client", "tcp", pytest.param("ray", marks=pytest.mark.ray)]


def pytest_addoption(parser):
    parser.addoption("--only", choices=APART, help="run the tests with this mark, and no others")


def is_slow_on_its_channel(item):
    """Isolated or on Ray, `start` costs a process for each test, and that process imports torch."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if channels := item.get_closest_marker("quick_on"):
        return parameters.get("start", parameters.get("start_once")) not in channels.args
    if parameters.get("start") == "ray":
        return not item.get_closest_marker("conformance")
    return parameters.get("start") == "isolated"


@pytest.hookimpl(tryfirst=True)  # so that `-m` sees the marks that this adds
def pytest_collection_modifyitems(config, items):
    def group(item):
        return next(filter(item.get_closest_marker, APART), None)

    items[:] = [item for item in items if group(item) == config.getoption("--only")]
    for item in filter(is_slow_on_its_channel, items):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Many tests run a full collection. This spares each of those the objects of every import.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def cluster():
    from examples.local_ray import confine

    confine()
    import ray
    from ray.cluster_utils import Cluster

    nodes = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False}
    )
    ray.init(address=nodes.address, log_to_driver=False)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.close()


@pytest.fixture
def threads_as_before():
    """Waits until the threads that the test has started are gone."""
    before = set(threading.enumerate())
    return lambda: until(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)


class Starter:
    """Starts an engine behind one kind of channel, and returns what a user would call."""

    def __init__(self, request):
        self.channel = request.param
        self.engines = []
        self._handles = []
        if self.channel == "ray":
            request.getfixturevalue("cluster")

    def __call__(self, model, **options):
        options.setdefault("device", "cpu")
        if self.channel == "ray":
            from prefetch.ray import Engine

            engine = Engine(model, **options)
        else:
            engine = prefetch.Engine(model, isolate=self.channel == "isolated", **options)
        self.engines.append(engine)
        if self.channel == "tcp":
            server = engine.serve("tcp://127.0.0.1:0", secret=SECRET, allow_update=True)
            self._handles.append(prefetch.connect(server.address, secret=SECRET, reconnect=False))
        else:
            self._handles.append(engine.client() if self.channel == "client" else engine)
        return self._handles[-1]

    def close(self):
        for handle in self._handles + self.engines:
            handle.close()


@pytest.fixture(params=CHANNELS)
def start(request, gate):
    starter = Starter(request)
    yield starter
    gate.open()
    starter.close()


@pytest.fixture(scope="module", params=CHANNELS)
def start_once(request):
    starter = Starter(request)
    yield starter
    starter.close()
