import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import MAX_BATCH, distinct, echo, schedules, standin, standin_only

pytestmark = pytest.mark.cuda
OPTIONS = {"max_batch": MAX_BATCH, "example": np.ones(4, np.float32), "cuda_graphs": True}


def test_warmed_up_shapes_replay_and_others_run_eagerly():
    widths = []

    def model(x):
        widths.append(x.shape[1])
        return x.clone()

    with prefetch.Engine(model, **OPTIONS) as engine:
        engine.warmup(np.ones(6, np.float32))
        widths.clear()
        for seed in schedules():
            calls = [distinct(seed, rows, width) for rows in range(1, 9) for width in (4, 5, 6)]
            futures = [engine.submit(inputs, batched=True) for inputs in calls]
            for inputs, future in zip(calls, futures, strict=True):
                assert_array_equal(future.result(), inputs)
    assert set(widths) == {5}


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
        engine = prefetch.Engine(model, isolate=isolate, **OPTIONS)
        engine.warmup(np.ones(6, np.float32))
    assert len([each for each in caught if "prefetch" in str(each.message)]) == 1
    with engine:
        for seed in schedules():
            assert_array_equal(engine.infer(distinct(seed, 20), batched=True), distinct(seed, 20))
    torch.rand(1, device="cuda")  # torch 2.11 leaves its generator broken, unless that is mended
    with prefetch.Engine(echo, **OPTIONS) as engine:
        assert_array_equal(engine.infer(distinct(0, 3), batched=True), distinct(0, 3))


def test_a_graph_that_froze_its_input_is_not_trusted():
    def model(x):
        return torch.ones_like(x) if torch.cuda.is_current_stream_capturing() else x.clone()

    with pytest.warns(RuntimeWarning, match="differs from the eager result"):
        engine = prefetch.Engine(model, **OPTIONS)
    with engine:
        assert_array_equal(engine.infer(distinct(0, 3), batched=True), distinct(0, 3))


def test_an_engine_captures_while_another_serves():
    with prefetch.Engine(echo, **OPTIONS) as first:
        for seed in schedules():
            inputs = distinct(seed, 400)
            busy = first.submit(inputs, batched=True)
            with prefetch.Engine(echo, **OPTIONS) as second:
                assert_array_equal(second.infer(inputs[:9], batched=True), inputs[:9])
            assert_array_equal(busy.result(), inputs)
