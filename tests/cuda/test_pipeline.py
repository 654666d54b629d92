import concurrent.futures
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import (
    MAX_BATCH,
    SCHEDULES,
    WIDE,
    Tagged,
    distinct,
    echo,
    graphs_must_hold,
    prove_graphs,
    schedules,
    standin,
    standin_only,
    two_devices,
    written_late,
)
from tests.internals import override
from tests.support import HAS_GIL, PATIENCE

pytestmark = [pytest.mark.cuda, graphs_must_hold]
EXAMPLE = np.zeros(4, np.float32)


@pytest.fixture(params=["eager", "graphs"])
def options(request):
    return {"max_batch": MAX_BATCH, "example": EXAMPLE, "cuda_graphs": request.param == "graphs"}


def test_every_row_of_a_stream_is_its_own(options):
    with prefetch.Engine(echo, **options) as engine:
        for seed in schedules():
            inputs = distinct(seed, 203)
            assert_array_equal(list(engine.stream(inputs, capacity=64)), inputs)
            assert_array_equal(engine.infer(inputs + 1000, batched=True), inputs + 1000)
        assert engine.stats().rows == SCHEDULES * 2 * 203


@pytest.mark.skipif(not HAS_GIL, reason="readers stand back only for the GIL")
@pytest.mark.parametrize("patient", [True, False])
def test_a_reader_lets_a_launch_through_but_waits_for_no_long_one(monkeypatch, patient):
    def model(x):
        if len(x) == 1:
            launching.set()
            assert may_end.wait(PATIENCE)
            order.append("launched")
        return x.clone()

    launching, may_end, order, inputs = threading.Event(), threading.Event(), [], distinct(0, 4)
    override(monkeypatch, seconds_that_readers_stand_back=1000 if patient else 0.01)
    with (
        prefetch.Engine(model, check=False) as engine,  # whose single row would stop at the gate
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        stream = engine.stream(inputs)
        assert_array_equal(next(stream), inputs[0])
        call = engine.submit(EXAMPLE)
        assert launching.wait(PATIENCE)
        reader = pool.submit(lambda: order.append(next(stream).tolist()))
        assert bool(concurrent.futures.wait([reader], 0.1 if patient else PATIENCE).done) != patient
        if patient:
            assert_array_equal(stream.get(0), inputs[1])  # a time-out bounds the wait
        may_end.set()
        reader.result(PATIENCE), call.result(PATIENCE)
    assert order == (
        ["launched", inputs[2].tolist()] if patient else [inputs[1].tolist(), "launched"]
    )


def test_callers_with_different_shapes_share_the_slots(options):
    def call(inputs):
        assert_array_equal([engine.infer(row) for row in inputs], inputs)

    with (
        prefetch.Engine(echo, **options) as engine,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        for seed in schedules():
            list(pool.map(call, [distinct(seed, 9, width) for width in (1, 4, 4, 4, 300 + seed)]))


def test_structures_of_mixed_dtypes(options):
    def sample(value):
        return {"on": value % 2 == 0, "pixels": np.full((3, 5), value, np.uint8), "at": (value, [])}

    def model(batch):
        return batch["on"].clone(), batch["pixels"].clone(), batch["at"][0].clone()

    with prefetch.Engine(model, **options | {"example": sample(0)}) as engine:
        for seed in schedules():
            values = range(seed * 12, seed * 12 + 12)
            for value, (on, pixels, at) in zip(
                values, engine.stream(map(sample, values)), strict=True
            ):
                assert (on, at) == (value % 2 == 0, value)
                assert_array_equal(pixels, sample(value)["pixels"])


def test_large_structures_from_several_calls(options):
    def sample(seed, rows):
        return {"wide": distinct(seed, rows, WIDE), "on": np.arange(rows) % 2 == 0}

    example = {"wide": np.ones(WIDE, np.float32), "on": True}
    with prefetch.Engine(lambda batch: batch, **options | {"example": example}) as engine:
        for seed in schedules():
            calls = [sample(seed + rows, rows) for rows in (2, 1, 2, 0, 3, 1, 5)]
            futures = [engine.submit(call, batched=True) for call in calls]
            for call, future in zip(calls, futures, strict=True):
                np.testing.assert_equal(future.result(), call)


def test_a_model_may_return_its_input_or_values_on_the_cpu():
    with prefetch.Engine(lambda x: (x, x.cpu(), x.cpu().numpy()), max_batch=MAX_BATCH) as engine:
        for seed in schedules():
            inputs = distinct(seed, 50)
            assert_array_equal(engine.infer(inputs, batched=True), [inputs] * 3)
            assert engine.infer(inputs[:0], batched=True)[0].shape == (0, 4)


def test_samples_on_the_callers_own_stream(options):
    with prefetch.Engine(echo, **options) as engine, torch.cuda.stream(torch.cuda.Stream()):
        for seed in schedules():
            values = distinct(seed, 5)
            sample = written_late(values)
            future = engine.submit(sample, batched=True)
            sample.fill_(-1)
            assert future.result().is_cpu and not future.result().is_pinned()
            assert_array_equal(future.result(), values)


def test_a_model_on_the_callers_own_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        model = Tagged(device="cuda").requires_grad_(False)
        for seed in schedules():
            model.tag.fill_(seed + 1)
            with prefetch.Engine(model, max_batch=MAX_BATCH) as engine:
                model.tag.fill_(-1)
                torch.cuda.current_stream().synchronize()
                assert engine.infer(EXAMPLE)["tag"][0] == seed + 1


@pytest.mark.parametrize("isolate", [False, True])
def test_weights_on_the_learners_own_stream(options, isolate):
    with (
        prefetch.Engine(Tagged(), isolate=isolate, **options) as engine,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        for seed in schedules():
            inputs = distinct(seed, 40)
            stream = engine.stream(inputs)
            tag = written_late(np.full((MAX_BATCH, 2), seed + 1, np.float32))
            assert engine.update({"tag": tag}) == seed + 1
            # The learner goes on, in whatever memory the update has let go of.
            for tensor in tag, *(torch.empty_like(tag) for _ in range(3)):
                tensor.fill_(-1)
            torch.cuda.current_stream().synchronize()
            assert engine.infer(EXAMPLE)["tag"][0] == seed + 1
            for item in stream.items():
                assert item.output["tag"][0] == item.version
                assert_array_equal(item.output["x"], item.input)


@two_devices
def test_two_devices_share_the_queue_and_every_update():
    both, seen = threading.Barrier(2), set()

    def forward(model, x):
        seen.add((x.device.index, model.tag.device.index, torch.cuda.current_device()))
        both.wait(30)
        return model(x)

    with prefetch.Engine(Tagged(), forward=forward, device=[0, 1], max_batch=1) as engine:
        for seed in schedules():
            engine.update(Tagged(seed + 1))
            inputs = distinct(seed, 2)
            result = engine.infer(inputs, batched=True)
            assert_array_equal(result["x"], inputs)
            assert (result["tag"] == seed + 1).all()
    assert seen == {(0, 0, 0), (1, 1, 1)}


@standin_only
def test_a_warm_engine_neither_stalls_nor_allocates(options):
    with prefetch.Engine(echo, **options) as engine:
        prove_graphs(engine)
        standin.reset_counters()
        for seed in schedules():
            list(engine.stream(distinct(seed, 100 + seed)))
        counts, batches = standin.counters(), engine.stats().batches
    assert counts.device_syncs == counts.stream_syncs == counts.pageable_copies == 0
    assert counts.pinned_allocations == counts.device_allocations == 0
    graphed = options["cuda_graphs"]  # and so small that the graphs make the copies
    assert counts.pinned_copies == (0 if graphed else 2 * batches)
    assert counts.graph_launches == batches * graphed
    assert (counts.streams_used, counts.launching_threads) == (1, 1)


@standin_only
def test_large_batches_keep_their_copies_on_streams_of_their_own(options):
    with prefetch.Engine(echo, **options | {"example": np.ones(WIDE, np.float32)}) as engine:
        prove_graphs(engine, WIDE)
        standin.reset_counters()
        engine.infer(distinct(0, 5 * MAX_BATCH, WIDE), batched=True)
        counts = standin.counters()
    launches, copies = (5, 0) if options["cuda_graphs"] else (0, 10)
    assert (counts.graph_launches, counts.device_copies) == (launches, copies)
    assert (counts.pinned_copies, counts.streams_used) == (10, 3)


@standin_only
def test_a_batch_is_launched_before_the_last_has_landed():
    standin.set_seed(0)
    rows_done = []

    def model(x):
        rows_done.append(engine.stats().rows)
        return x.clone()

    with prefetch.Engine(model, max_batch=MAX_BATCH) as engine:
        engine.infer(distinct(0, 3 * MAX_BATCH), batched=True)
    assert rows_done == [0, 0, 0]


@standin_only
def test_ten_thousand_shapes_take_the_buffers_of_the_largest():
    with prefetch.Engine(echo, max_batch=MAX_BATCH, example=np.zeros(10_000, np.int8)) as engine:
        standin.reset_counters()
        inputs = (np.full(width, width % 100, np.int8) for width in range(1, 10_001))
        for item in engine.stream(inputs).items():
            assert_array_equal(item.output, item.input)
        assert standin.counters().pinned_allocations == 0


def test_stage_latencies_come_from_the_device(options):
    with prefetch.Engine(echo, **options) as engine:
        list(engine.stream(distinct(0, 1000)))
        latency = engine.stats().latency
    assert all(0 <= latency[stage].p50 <= latency["total"].p99 for stage in latency)
    assert latency["compute"].p99 > 0


@standin_only
def test_short_passes_are_seldom_timed(options, capfd):
    with prefetch.Engine(echo, **options) as engine:
        prove_graphs(engine)
        engine.infer(distinct(0, 4 * MAX_BATCH), batched=True)
        standin.set_log(True)
        try:
            engine.infer(distinct(0, 64 * MAX_BATCH), batched=True)
        finally:
            standin.set_log(False)
    log = capfd.readouterr().err
    # Each batch records its end. A timed one also records the start and end of each stage.
    stages, timed = (1 if options["cuda_graphs"] else 3), log.count("cudaEventElapsedTime")
    assert 0 < timed <= 6 * stages
    assert log.count("cudaEventRecord") == 64 + 2 * timed


def test_a_device_that_is_not_there():
    with pytest.raises(ValueError, match="torch sees"):
        prefetch.Engine(echo, device="cuda:99")


@pytest.mark.filterwarnings("error:prefetch")
def test_padded_batches_in_flight_are_cut_back_to_their_own_lengths(options):
    with prefetch.Engine(echo, pad=0, **options) as engine:
        for seed in schedules():
            texts = [row[: 1 + n % 20] for n, row in enumerate(distinct(seed, 60, 20))]
            for got, text in zip(engine.infer_many(texts), texts, strict=True):
                assert_array_equal(got, text)
        assert engine.stats().batches < engine.stats().rows / 2
