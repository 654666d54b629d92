"""Memory and descriptors, each in a script of its own."""

import textwrap

import pytest

from tests.support import HAS_GIL, either, linux_only, output_of, script

pytestmark = [linux_only, pytest.mark.slow]

MEASURES = """
import gc, resource, threading, tracemalloc
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
def allow(megabytes, pid=0):
    used = int(open(f"/proc/{pid or 'self'}/statm").read().split()[0]) * 4096
    resource.prlimit(pid, resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))
def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
        return "answered"
    except Exception as error:
        return type(error).__name__
"""


def words_of(code, isolate=False):
    return output_of(script(MEASURES + textwrap.dedent(code), isolate)).split()


@either
def test_hints_are_bounded_in_rows_during_a_long_pass(isolate):
    code = """
        engine = prefetch.Engine(
            lambda x: time.sleep(1000), cache="1MiB", max_pending=256, isolate=isolate
        )
        x = np.random.rand(256, 4096).astype(np.float32)
        engine.submit(x[0])
        before = resident()
        for number in range(200):
            x[:, 0] = number
            engine.prefetch(x, batched=True)
        print((resident() - before) // x.nbytes)
    """
    assert int(words_of(code, isolate)[0]) <= 6


def test_results_of_many_shapes_stay_within_the_cache():
    code = """
        def graphs(counts):
            for nodes in counts:
                for edges in range(1, 100):
                    yield {"nodes": np.zeros(nodes, "i1"), "edges": np.zeros(edges, "i1")}
        engine = prefetch.Engine(lambda graph: graph, cache=%r)
        sum(1 for _ in engine.stream(graphs(range(1, 25))))  # fills every table but the cache
        before = resident()
        for nodes in range(1, 80):
            [future.result() for future in list(map(engine.submit, graphs([nodes])))]
        print(engine.stats().cache_bytes, resident() - before)
    """
    counted, grown = map(int, words_of(code % "4MB"))
    if not HAS_GIL:  # whose allocator takes 5 MB more for these calls even without a cache
        grown -= int(words_of(code % None)[1])
    assert 3.9e6 < counted <= 4e6 and grown < 6e6


@pytest.mark.parametrize("pad", [None, {"0": 0}])
def test_a_sample_past_the_limit_is_refused_before_any_copy(pad):
    code = f"""
        engine = prefetch.Engine(lambda x: x[0], pad={pad})
        doubles = np.broadcast_to(np.zeros(1000), (200_000, 1000))
        halves = torch.zeros(1000, dtype=torch.bfloat16).expand(200_000, 1000)
        allow(500)
        for leaf in doubles, halves, [[0.0] * 1000] * 100_000:
            print(outcome(engine.infer, (leaf,) * 12, batched=True))
    """
    assert words_of(code) == ["InputError"] * 3


@pytest.mark.parametrize("short", ["the engine", "the caller"])
@either
def test_a_result_too_large_for_memory_fails_alone(isolate, short):
    code = f"""
        def model(x):
            return x.expand(-1, 250_000) + os.getpid()
        engine = prefetch.Engine(model, isolate=isolate, max_batch=16, dtype="float32")
        pid = int(engine.infer(np.zeros(1))[0])
        allow(450, pid if {short == "the engine"} else 0)
        print(outcome(engine.infer, np.zeros((300, 1)), batched=True))
        print(engine.infer(np.ones(1))[-1] - pid, engine.stats().pending)
    """
    unmappable = isolate and short == "the caller"
    assert words_of(code, isolate) == ["RuntimeError" if unmappable else "MemoryError", "1.0", "0"]


@pytest.mark.parametrize("short", ["the engine", "the caller"])
def test_out_of_descriptors_each_client_gets_an_answer_or_the_cause(short):
    code = f"""
        engine = prefetch.Engine(lambda x: x + os.getpid(), isolate=True)
        pid = int(engine.infer(0))
        clients = [engine.client() for _ in range(60)]
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.prlimit(pid if {short == "the engine"} else 0, resource.RLIMIT_NOFILE, (40, hard))
        outcomes = set()
        for client in clients:
            try:
                outcomes.add(str(client.infer(1, timeout=20) - pid))
            except prefetch.BrokenError as error:
                outcomes.add("told" if "ulimit -n" in str(error) else repr(error))
        for client in clients:
            client.close()
        print(*sorted(outcomes), engine.infer(2) - pid)
    """
    assert words_of(code) == ["1", "told", "2"]
