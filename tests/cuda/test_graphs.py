import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import (
    GRAPHED,
    MAX_BATCH,
    WIDE,
    distinct,
    echo,
    graphs_must_hold,
    prove_graphs,
    schedules,
    standin,
    standin_only,
)
from tests.internals import override
from tests.support import output_of, python

pytestmark = [pytest.mark.cuda, graphs_must_hold]


def test_warmed_up_shapes_replay_and_others_run_eagerly():
    widths = []

    def model(x):
        widths.append(x.shape[1])
        return x.clone()

    with prefetch.Engine(model, **GRAPHED) as engine:
        engine.warmup(np.ones(6, np.float32))
        prove_graphs(engine, 4)
        prove_graphs(engine, 6)
        widths.clear()
        for seed in schedules():
            calls = [distinct(seed, rows, width) for rows in range(1, 9) for width in (4, 5, 6)]
            futures = [engine.submit(inputs, batched=True) for inputs in calls]
            for inputs, future in zip(calls, futures, strict=True):
                assert_array_equal(future.result(), inputs)
    assert set(widths) == {5}


def test_an_older_torch_runs_eagerly_on_plain_events(monkeypatch):
    def as_in_2_7(enable_timing=False, blocking=False):
        return event(enable_timing, blocking)

    event = torch.cuda.Event
    override(monkeypatch, can_capture_graphs=False)
    monkeypatch.setattr(torch.cuda, "Event", as_in_2_7)
    with pytest.warns(RuntimeWarning, match=r"needs torch 2\.11"):
        engine = prefetch.Engine(echo, **GRAPHED)
    with engine:
        for seed in schedules():
            assert_array_equal(list(engine.stream(distinct(seed, 40))), distinct(seed, 40))


PRERELEASE = """
    import warnings, torch
    torch.__version__ = type(torch.__version__)("2.11.0a0+eb65b36914.nv26.02")
    import prefetch
    from tests.cuda.support import GRAPHED, Counted, distinct, prove_graphs

    def model(x):
        Counted.note_a_pass()
        return x.clone()

    warnings.filterwarnings("error", "prefetch")
    with prefetch.Engine(model, **GRAPHED) as engine:
        prove_graphs(engine)
        with Counted.passes() as passes:
            print(engine.infer(distinct(0, 1)[0])[0])
    print(len(passes))
"""


def test_a_prerelease_as_in_nvidias_containers_has_graphs():
    assert output_of(python(PRERELEASE)).split() == ["10000.0", "0"]


@pytest.mark.parametrize(
    "draw",
    [lambda: random.random(), lambda: np.random.rand(), lambda: torch.rand(()).item()],
    ids=["random", "numpy", "torch"],
)
def test_a_model_that_seldom_explores_by_a_draw_on_the_host_is_not_graphed(draw):
    def model(x):
        return torch.zeros_like(x) if draw() < 1e-9 else x.clone()

    with pytest.warns(RuntimeWarning, match="draws random numbers on the CPU"):
        prefetch.Engine(model, **GRAPHED).close()


def waits_for_the_device(x):
    return x.cpu().to(x.device)


def invalidated(x):
    if torch.cuda.is_current_stream_capturing():
        standin.invalidate_capture()
    return x.clone()


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(
    "model",
    [waits_for_the_device, lambda x: x.cpu(), pytest.param(invalidated, marks=standin_only)],
)
def test_a_failed_capture_warns_once_and_leaves_a_working_engine(model, isolate):
    with pytest.warns(RuntimeWarning, match="capture failed, so the model runs eagerly") as caught:
        engine = prefetch.Engine(model, isolate=isolate, **GRAPHED)
        engine.warmup(np.ones(6, np.float32))
    assert len([each for each in caught if "prefetch" in str(each.message)]) == 1
    with engine:
        for seed in schedules():
            assert_array_equal(engine.infer(distinct(seed, 20), batched=True), distinct(seed, 20))
    torch.rand(1, device="cuda")  # torch 2.11 leaves its generator broken, unless that is mended
    with prefetch.Engine(echo, **GRAPHED) as engine:
        assert_array_equal(engine.infer(distinct(0, 3), batched=True), distinct(0, 3))


def frozen_from(rows):
    def model(x):
        frozen = len(x) >= rows and torch.cuda.is_current_stream_capturing()
        return torch.ones_like(x) if frozen else x.clone()

    return model


@pytest.mark.parametrize("rows", [1, MAX_BATCH])
def test_a_graph_that_is_wrong_on_the_example_is_not_trusted(rows):
    with pytest.warns(RuntimeWarning, match="differs from the eager result on the example"):
        engine = prefetch.Engine(frozen_from(rows), **GRAPHED | {"example": distinct(0, 1)[0]})
    with engine:
        assert_array_equal(engine.infer(distinct(0, 11), batched=True), distinct(0, 11))


@pytest.mark.parametrize("rows", [1, MAX_BATCH])
def test_a_graph_that_froze_its_input_is_not_trusted(rows):
    inputs = np.concatenate([np.ones((2, 4), np.float32), distinct(0, 9)])
    with prefetch.Engine(frozen_from(rows), **GRAPHED) as engine:
        assert_array_equal(engine.infer(inputs[0]), inputs[0])  # the example proves nothing
        with pytest.warns(RuntimeWarning, match="differs from the eager result on a second input"):
            assert_array_equal(engine.infer(inputs, batched=True), inputs)


def test_a_check_that_runs_out_of_memory_fails_no_call():
    def model(x):
        if short and len(x) > 2:
            raise torch.OutOfMemoryError
        return frozen_from(MAX_BATCH)(x)

    short = False
    with prefetch.Engine(model, **GRAPHED) as engine:
        short = True
        with pytest.warns(RuntimeWarning, match="no memory left to compare"):
            assert_array_equal(engine.infer(distinct(0, 1)[0]), distinct(0, 1)[0])
        assert_array_equal(engine.infer(distinct(0, 8), batched=True), distinct(0, 8))


def test_the_model_sees_only_rows_that_the_user_gave():
    seen = []

    def model(x):
        if not torch.cuda.is_current_stream_capturing():
            seen.extend(map(tuple, x.cpu().tolist()))
        return x.clone()

    example, sample = (0, 3, 7), (0, 2, 9)  # offsets, which must start at 0 and rise
    for graphs in True, False:
        with prefetch.Engine(model, example=np.array(example), cuda_graphs=graphs) as engine:
            assert engine.infer(np.zeros((0, 3), int), batched=True).shape == (0, 3)
            assert_array_equal(engine.infer(np.array(sample)), sample)
    assert set(seen) == {example, sample}


def test_graphs_outlive_the_buffers_of_their_slots():
    with prefetch.Engine(echo, **GRAPHED) as engine:
        for seed in schedules():
            for inputs in distinct(seed, 20, 100 << min(seed, 5)), distinct(seed, 20):
                assert_array_equal(engine.infer(inputs, batched=True), inputs)


def test_large_batches_replay_between_their_copies():
    passes = []

    def model(x):
        passes.append(len(x))
        return x.clone()

    with prefetch.Engine(model, **GRAPHED | {"example": np.ones(WIDE, np.float32)}) as engine:
        prove_graphs(engine, WIDE)
        passes.clear()
        for seed in schedules():
            inputs = distinct(seed, 25 + seed % 3, WIDE)  # the last batch may be a small one
            assert_array_equal(engine.infer(inputs, batched=True), inputs)
    assert passes == []


@pytest.mark.parametrize(
    ("draw", "fix"),
    [
        (lambda x: torch.distributions.Categorical(logits=x).sample(), "validate_args=False"),
        pytest.param(
            lambda x: torch.distributions.Normal(x, x, validate_args=False).sample(),
            "rsample",
            marks=pytest.mark.skipif(torch.__version__ >= "2.14", reason="it no longer waits"),
        ),
    ],
)
def test_a_distribution_that_waits_for_the_device_is_named_with_its_fix(draw, fix):
    torch.distributions.Distribution.set_default_validate_args(True)  # Compiling turns it off.

    def model(x):
        if not standin or torch.cuda.is_current_stream_capturing():  # its checks need kernels
            draw(x)
        return x.clone()

    with pytest.warns(RuntimeWarning, match=rf"test_graphs.py:\d+\).*{fix}"):
        prefetch.Engine(model, **GRAPHED).close()


def test_an_engine_captures_while_another_serves():
    with prefetch.Engine(echo, **GRAPHED) as first:
        for seed in schedules():
            inputs = distinct(seed, 400)
            busy = first.submit(inputs, batched=True)
            with prefetch.Engine(echo, **GRAPHED) as second:
                assert_array_equal(second.infer(inputs[:9], batched=True), inputs[:9])
            assert_array_equal(busy.result(), inputs)
