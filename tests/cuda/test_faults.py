import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import (
    GRAPHED,
    MAX_BATCH,
    distinct,
    echo,
    prove_graphs,
    schedules,
    standin,
    standin_only,
)
from tests.internals import refuse_memory_for_results
from tests.support import output_of, python

pytestmark = pytest.mark.cuda


def test_a_failed_pass_spoils_no_other():
    passes = []

    def model(x):
        passes.append(len(x))
        if len(passes) % 3 == 0 and len(x) > 1:
            raise KeyError("before anything has waited for the upload")
        return x.clone()

    with prefetch.Engine(model, max_batch=MAX_BATCH) as engine:
        for seed in schedules():
            inputs = distinct(seed, 100)
            assert_array_equal(list(engine.stream(inputs, capacity=100)), inputs)


@pytest.mark.parametrize("error", [KeyError, torch.OutOfMemoryError])
def test_what_a_failed_pass_has_queued_still_reads_its_own_input(error):
    kept = []

    def model(x):
        kept.append(x.clone())
        if len(kept) == 1:
            raise error
        return x.clone()

    for seed in schedules():
        kept.clear()
        inputs = distinct(seed, 10)  # a retry with five of them fills a sixth row
        with prefetch.Engine(model, max_batch=10) as engine:
            engine.submit(inputs, batched=True).exception()
            engine.infer(-inputs, batched=True)
        assert_array_equal(kept[0].cpu(), inputs)


@standin_only
def test_out_of_memory_splits_the_batch_and_is_remembered():
    too_large = []

    def model(x):
        if len(x) > 2:
            too_large.append(len(x))
            standin.fail_allocations(2)
            torch.empty(1 << 30, device="cuda")
        return x.clone()

    for seed in schedules():
        too_large.clear()
        with prefetch.Engine(model, max_batch=MAX_BATCH) as engine:
            inputs = distinct(seed, 80)
            assert_array_equal(engine.infer(inputs, batched=True), inputs)
        assert too_large == [8, 4]


@pytest.mark.parametrize("graphs", [False, True])
def test_results_that_find_no_memory_cost_no_slot(monkeypatch, graphs):
    with prefetch.Engine(echo, **GRAPHED | {"cuda_graphs": graphs}) as engine:
        prove_graphs(engine)
        with monkeypatch.context() as patch:
            refuse_memory_for_results(patch)
            for _ in range(5):
                with pytest.raises(MemoryError):
                    engine.infer(distinct(0, 1)[0])
        assert_array_equal(engine.infer(distinct(1, 40), batched=True), distinct(1, 40))


STICKY = """
    import sys, numpy as np, torch, prefetch
    from tests.cuda.support import standin

    passes = []

    def model(x):
        passes.append(len(x))
        if x.shape[1] == 3 and standin:
            standin.device_assert()
        elif x.shape[1] == 3:
            x = x[torch.full((len(x),), 10**6, device="cuda")]
        return x.clone()

    isolate, seed = sys.argv[1] == "isolated", int(sys.argv[2])
    if standin:
        standin.set_seed(seed)
    engine = prefetch.Engine(model, max_batch=4, isolate=isolate)
    assert engine.infer(np.ones(2))[0] == 1
    futures = [engine.submit(np.ones((40, 3)), batched=True)]
    try:
        futures += [engine.submit(np.ones(3)) for _ in range(20)]
    except prefetch.BrokenError:
        pass
    assert all(isinstance(future.exception(30), prefetch.BrokenError) for future in futures)
    assert len(passes) <= 4, "it was retried"
    try:
        engine.infer(np.ones(2))
    except prefetch.BrokenError as error:
        print(error)
    engine.close()
"""


@pytest.mark.parametrize(
    ("where", "seed"), [("here", 0), ("here", 1), ("here", 2), ("isolated", 1)]
)
def test_a_sticky_error_breaks_the_engine_and_aborts_nothing(where, seed):
    assert "fatal CUDA error" in output_of(python(STICKY, where, seed))


PENDING_ERROR = """
    import sys, numpy as np, torch, prefetch
    from tests.cuda.support import Tagged, queue_device_assert

    with prefetch.Engine(Tagged(), example=np.ones(4), max_batch=2, cuda_graphs=True) as engine:
        sample = torch.ones(4, device="cuda")
        engine.infer(sample)
        queue_device_assert()
        try:
            if sys.argv[1] == "sample":
                engine.infer(sample)
            else:
                torch.cuda.synchronize()
        except RuntimeError as error:
            print("device-side assert" in str(error))
        print(type(engine.submit(np.ones(10_000)).exception(30)).__name__)
"""


@pytest.mark.parametrize("found_by", ["sample", "learner"])
def test_the_callers_own_sticky_error_aborts_nothing(found_by):
    assert output_of(python(PENDING_ERROR, found_by)).split() == ["True", "BrokenError"]


EXIT = """
    import sys, threading, time, numpy as np, torch, prefetch
    from tests.cuda.support import standin

    launched = threading.Event()

    def model(x):
        if standin:
            standin.set_seed(0)
            standin.slow_waits(1.5)
        else:
            torch.cuda._sleep(3 * 10**9)
        launched.set()
        return x

    class SlowExit:
        # Keeps the interpreter finalizing until the device has woken the thread.

        def __del__(self, sleep=time.sleep):
            sleep(2)

    engine = prefetch.Engine(model)
    engine.submit(np.ones(4))
    launched.wait()
    sys.modules["slow exit"] = SlowExit()
    print("exiting")
"""


def test_a_program_exits_while_the_thread_sleeps_on_the_device():
    assert output_of(python(EXIT)) == "exiting\n"
