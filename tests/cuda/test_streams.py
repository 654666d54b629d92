"""An engine's order with the work that the rest of the program has queued on the device."""

import contextlib

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import (
    GRAPHED,
    MAX_BATCH,
    WIDE,
    Tagged,
    distinct,
    graphs_must_hold,
    prove_graphs,
    schedules,
    standin,
    standin_only,
    written_late,
)
from tests.support import output_of, python

pytestmark = [pytest.mark.cuda, graphs_must_hold]
SHARED = {}  # a tensor that no copy of a module has a copy of


class ReadsAGlobal(torch.nn.Module):
    def forward(self, x):
        return {"tag": SHARED["tag"][: len(x)].clone()}


def call(engine):
    return engine.infer(distinct(0, 1)[0])


def call_frozen(engine):
    with engine.frozen() as handle:
        return call(handle)


WAYS_TO_SHARE = {
    "copy=False": (lambda model: {"model": model, "copy": False}, call),
    "frozen": (lambda model: {"model": model, "copy": False}, call_frozen),
    "closure": (lambda model: {"model": lambda x: model(x)}, call),
    "factory": (lambda model: {"factory": lambda: model}, call),
    "global": (lambda model: {"model": ReadsAGlobal()}, call),
}


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("on_a_side_stream", [False, True])
@pytest.mark.parametrize("way", WAYS_TO_SHARE)
def test_a_call_after_a_step_gets_the_new_weights(way, on_a_side_stream, graphs):
    model, (arguments, ask) = Tagged(0.5, "cuda"), WAYS_TO_SHARE[way]
    SHARED["tag"] = model.tag.detach().clone()
    weights = SHARED["tag"] if way == "global" else model.tag.data
    with (
        prefetch.Engine(**arguments(model), **GRAPHED | {"cuda_graphs": graphs}) as engine,
        torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None),
    ):
        prove_graphs(engine)
        for seed in schedules():
            weights.copy_(written_late(np.full((MAX_BATCH, 2), seed + 1, np.float32)))
            assert ask(engine)["tag"][0] == seed + 1


class OnStreamZero(torch.nn.Module):
    """As an extension is that ignores the current stream."""

    def forward(self, x):
        x = x.clone()
        with torch.cuda.stream(torch.cuda.default_stream()):
            y = x.clone()
        return y.clone()


@pytest.mark.parametrize("width", [4, WIDE])
@pytest.mark.parametrize(("graphs", "check"), [(False, True), (True, True), (True, False)])
def test_a_kernel_on_the_default_stream_stays_in_order(width, graphs, check):
    options = GRAPHED | {"cuda_graphs": graphs, "example": np.ones(width, np.float32)}
    refused = pytest.warns(RuntimeWarning, match="capture failed")
    with (
        refused if graphs else contextlib.nullcontext(),
        prefetch.Engine(OnStreamZero(), check=check, **options) as engine,
    ):
        for value in range(2, 8):
            assert (engine.infer(np.full(width, value, np.float32)) == value).all()
        for seed in schedules():
            inputs = distinct(seed, 30, width)
            assert_array_equal(engine.infer(inputs, batched=True), inputs)


@standin_only
@pytest.mark.parametrize("copy", [False, True])
def test_only_graphs_of_a_copy_do_not_wait_for_the_learner(copy):
    values, landed = torch.ones(4, device="cuda"), torch.zeros(4).pin_memory()
    with prefetch.Engine(Tagged(), copy=copy, **GRAPHED) as engine:
        prove_graphs(engine)
        call(engine)
        standin.set_seed(0)  # under which work runs only once something waits for it
        landed.copy_(values, non_blocking=True)
        call(engine)
        assert landed.any() == (not copy)


def test_replays_and_eager_passes_share_a_buffer_in_order():
    class Buffered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("room", torch.zeros(MAX_BATCH * 6), persistent=False)

        def forward(self, x):
            return self.room[: x.numel()].view(x.shape).copy_(x).clone()

    with prefetch.Engine(Buffered(), **GRAPHED) as engine:
        for seed in schedules():
            calls = [distinct(seed + n, MAX_BATCH, 4 + 2 * (n % 2)) for n in range(30)]
            futures = [engine.submit(inputs, batched=True) for inputs in calls]
            for inputs, future in zip(calls, futures, strict=True):
                assert_array_equal(future.result(), inputs)


MANY_ENGINES = """
    import torch, prefetch
    from tests.cuda.support import GRAPHED, Tagged, distinct

    def forward(model, x):
        if torch.cuda.is_current_stream_capturing():
            streams.add(torch.cuda.current_stream().cuda_stream)
        return model(x)

    streams = set()
    options = GRAPHED | {"max_batch": 1, "forward": forward}
    engines = [prefetch.Engine(Tagged(n), **options) for n in range(16)]
    print(len(streams), *[int(each.infer(distinct(0, 1)[0])["tag"][0]) for each in engines])
"""


def test_sixteen_engines_do_not_end_up_on_one_stream():
    assert list(map(int, output_of(python(MANY_ENGINES)).split())) == [16, *range(16)]


GRAPH_TREES = """
    import sys, numpy as np, torch, prefetch

    def graphed():
        # These are the trees of reduce-overhead, without Triton.
        return torch.compile(lambda x: x.clone(), backend="cudagraphs")

    def learn():
        with torch.no_grad():
            print(graphed()(torch.ones(1, 4, device="cuda")).cpu()[0, 0].item())

    if sys.argv[1] == "the learner":
        learn()
    options = {"compile": {"mode": "reduce-overhead"}} if sys.argv[1] == "compile=" else {}
    with prefetch.Engine(torch.nn.Identity() if options else graphed(), **options) as engine:
        if not options:
            print(engine.infer(np.ones(4, np.float32))[0])
        learn()
"""


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="torch sets up each thread itself")
@pytest.mark.parametrize("first", ["the learner", "the model", "compile="])
def test_reduce_overhead_works_on_both_threads_whichever_comes_first(first):
    assert set(output_of(python(GRAPH_TREES, first)).split()) == {"1.0"}
