import gc
import os
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import GRAPHED, MAX_BATCH, distinct, graphs_must_hold
from tests.support import output_of, python

pytestmark = [pytest.mark.cuda, graphs_must_hold]
MIB = 1 << 20
LARGEST_PASS = 256 * MIB
KEEPS_WORKSPACES = torch.__version__ < "2.15" or os.getenv("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"


def hungry(x):
    torch.empty(len(x), LARGEST_PASS // MAX_BATCH, dtype=torch.uint8, device="cuda")
    return x.clone()


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize("width", [4, 40_000])
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("check", [False, True])
def test_an_engine_reserves_little_more_than_its_largest_pass(graphs, width, check):
    options = GRAPHED | {"cuda_graphs": graphs, "example": np.ones(width, np.float32)}
    prefetch.Engine(torch.clone, **options).close()  # cuBLAS's workspaces are the process's
    before = reserved()
    torch.cuda.reset_peak_memory_stats()
    with prefetch.Engine(hungry, check=check, **options) as engine:
        for rows in range(1, MAX_BATCH + 1):
            engine.infer(distinct(0, rows, width), batched=True)
        peak = torch.cuda.max_memory_reserved() - before
    # On these, what `capture_begin` allocates for itself adds the allocator's smallest segment.
    adds_one = "2.12" <= torch.__version__ < "2.14" or torch.__version__ >= "2.16"
    torchs_own = 2 * MIB if graphs and adds_one else 0
    # Beside the graphs' own memory, the checks run two rows eagerly, and not just one.
    second_row = LARGEST_PASS // MAX_BATCH if graphs and check else 0
    assert LARGEST_PASS <= peak <= 1.3 * LARGEST_PASS + torchs_own + second_row
    assert torch.cuda.memory_reserved() == before


@pytest.fixture
def allow():
    def allow(size):
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((reserved() + size) / total)

    yield allow
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("passes", [4, 1.6, 0.9])  # at 0.9, a full batch has to be split
def test_graphs_are_captured_where_memory_is_short(allow, passes):
    eager = []

    def model(x):
        eager.append(len(x))
        return hungry(x)

    allow(passes * LARGEST_PASS)
    with prefetch.Engine(model, **GRAPHED) as engine:
        engine.infer(distinct(1, 1)[0])
        eager.clear()
        assert_array_equal(engine.infer(distinct(0, 16), batched=True), distinct(0, 16))
    assert eager == []


def waits_for_the_device(model, x):
    hungry(x)
    return model(x.cpu().to(x.device))


@pytest.mark.parametrize("options", [{"cuda_graphs": False}, {}, {"forward": waits_for_the_device}])
def test_twelve_closed_engines_leave_what_one_does(options):
    left = []
    for _ in range(12):
        # On the stand-in a layer gives garbage, so its graphs may be refused.
        with warnings.catch_warnings(action="ignore"):
            prefetch.Engine(torch.nn.Linear(4, 64), **GRAPHED | options).close()
        left.append(reserved())
    assert max(left) <= left[0] + 2 * MIB  # the allocator's smallest segment


CLOSED_ENGINE = """
    import torch, prefetch
    from tests.cuda.support import GRAPHED, echo

    prefetch.Engine(echo, **GRAPHED).close()
    print(torch.cuda.memory_reserved())
"""


@pytest.mark.skipif(KEEPS_WORKSPACES, reason="torch keeps cuBLAS's workspaces")
def test_the_first_engine_leaves_nothing_where_torch_keeps_no_workspace():
    assert output_of(python(CLOSED_ENGINE)) == "0\n"


@pytest.mark.skipif(not KEEPS_WORKSPACES, reason="each matrix product has a workspace of its own")
def test_graphs_keep_their_workspace_when_torch_drops_all():
    def workspaces():
        return {
            block["address"]
            for segment in torch.cuda.memory_snapshot()
            for block in segment["blocks"]
            if block["state"] == "active_allocated" and segment["stream"] in streams
        }

    def model(x):
        if torch.cuda.is_current_stream_capturing():
            streams.add(torch.cuda.current_stream().cuda_stream)
        torch.nn.functional.linear(x @ weight, weight, weight[0])
        return x.clone()

    streams, weight = set(), torch.ones(4, 4, device="cuda")
    with prefetch.Engine(model, **GRAPHED) as engine:
        before = workspaces()
        torch._C._cuda_clearCublasWorkspaces()  # as every `reduce-overhead` recording does
        torch.cuda.empty_cache()
        dropped = before - workspaces()
        private = [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] != (0, 0)]
        assert dropped
        for address in dropped:
            assert any(0 <= address - each["address"] < each["total_size"] for each in private)
        assert_array_equal(engine.infer(distinct(0, 3), batched=True), distinct(0, 3))


PINNED = """
    import numpy as np, torch, prefetch

    def pinned():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"] >> 20

    torch.cuda.init()
    for graphs in False, True:
        example = np.ones(1 << 20, np.uint8)
        with prefetch.Engine(torch.clone, example=example, max_batch=8, cuda_graphs=graphs):
            print(pinned())
        print(pinned())
"""


def test_slots_pin_no_more_than_their_batches_and_only_until_they_close():
    # Three slots have 8 MiB each for the samples, and as much for the results.
    assert output_of(python(PINNED)).split() == ["48", "0", "48", "0"]
