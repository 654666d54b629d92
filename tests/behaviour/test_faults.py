import asyncio
import pickle

import numpy as np
import pytest
import torch

import prefetch
from tests import support
from tests.support import PATIENCE, Probe, rows, sample, until


@pytest.mark.conformance
def test_one_bad_sample_fails_alone_and_cheaply(start, gate):
    engine = start(Probe(gate))
    engine.infer(rows(1, 2), batched=True)  # for the checks
    for poison, kind, text in [
        (support.RAISE, "KeyError", "a bad sample"),
        (support.EXIT, "SystemExit", "3"),
        (support.UNPICKLABLE, "Unpicklable", "holds a lock"),
        (support.WRONG_ROWS, "ValueError", "has 2 rows; expected 1"),
    ]:
        gate.occupy(engine)
        values = [*range(40), poison, *range(40, 63)]
        futures = {value: engine.submit(sample(value)) for value in values}
        until(lambda: engine.stats().pending == 65)
        gate.batches.clear()
        gate.open()
        error = futures.pop(poison).exception(PATIENCE)
        assert isinstance(error, prefetch.ModelError)
        assert error.kind == kind and text in error.message and kind in error.traceback
        assert kind in str(error) and text in str(error)
        assert all(future.result()[0] == value for value, future in futures.items())
        assert len(gate.batches) == 1 + 2 * 6 + (poison == support.WRONG_ROWS)


def test_a_model_that_always_raises_costs_under_two_passes_a_call(start, gate):
    engine = start(Probe(gate))
    engine.infer(rows(1, 2), batched=True)  # for the checks
    gate.occupy(engine)
    futures = [engine.submit(sample(support.RAISE)) for _ in range(20)]
    until(lambda: engine.stats().pending == 21)
    gate.open()
    assert len({id(future.exception(PATIENCE)) for future in futures}) == 20
    assert len(gate.batches) == 2 + 39


def test_an_output_may_change_between_calls_but_not_within_one(start):
    engine = start(Probe(), max_batch=2, check=False)
    assert set(engine.infer(sample(support.OTHER_STRUCTURE))) == {"y"}
    with pytest.raises(prefetch.ModelError, match="changed within one call"):
        engine.infer(rows(1, 2, support.OTHER_STRUCTURE), batched=True)
    assert engine.infer(sample(1))[0] == 1


def test_unusable_outputs_are_named(start):
    outputs = [None, {"a": b"bytes"}, torch.ones(3), [torch.ones(1), object()]]
    engine = start(torch.nn.Identity(), forward=lambda _, which: outputs[which[0]])
    texts = ["no array", r"output\['a'\] is a bytes", "has 3 rows", r"output\[1\]"]
    for which, text in enumerate(texts):
        with pytest.raises(prefetch.ModelError, match=text):
            engine.infer(which)


class Cramped(Probe):
    def forward(self, x):
        y = super().forward(x)
        if len(x) > 10 or x.max() > 500:
            raise torch.OutOfMemoryError("out of memory")
        return y


def test_out_of_memory_splits_the_batch_and_is_remembered(start, gate):
    engine = start(Cramped(gate))
    x = rows(*range(64))
    np.testing.assert_array_equal(engine.infer(x, batched=True), x)
    gate.batches.clear()
    np.testing.assert_array_equal(engine.infer(x, batched=True), x)
    assert list(map(len, gate.batches)) == [8] * 8
    with pytest.raises(prefetch.ModelError, match="OutOfMemoryError"):
        engine.infer(sample(501))


def test_a_stalled_or_closed_loop_harms_nobody(start, gate):
    engine = start(Probe(gate))
    gate.occupy(engine)
    stalled, closed = asyncio.new_event_loop(), asyncio.new_event_loop()
    tasks = [loop.create_task(engine.ainfer(sample(1))) for loop in (stalled, closed)]
    for loop in stalled, closed:
        loop.run_until_complete(asyncio.sleep(0))
    closed.close()
    gate.open()
    assert asyncio.run(engine.ainfer(sample(2)))[0] == 2
    assert stalled.run_until_complete(tasks[0])[0] == 1
    stalled.close()
    until(lambda: engine.stats().pending == 0)


def test_a_task_that_exits_leaves_the_others_their_results(start, gate):
    engine = start(Probe(gate))

    async def leave():
        await engine.ainfer(sample(1))
        raise SystemExit

    gate.occupy(engine)
    loop = asyncio.new_event_loop()
    first, second = loop.create_task(leave()), loop.create_task(engine.ainfer(sample(2)))
    loop.run_until_complete(asyncio.sleep(0))
    until(lambda: engine.stats().pending == 3)
    gate.open()
    with pytest.raises(SystemExit):
        loop.run_forever()
    assert isinstance(first.exception(), SystemExit) and loop.run_until_complete(second)[0] == 2
    loop.close()


class Recursive(torch.nn.Module):
    def forward(self, x):
        with pickle.loads(x[0].numpy().tobytes()) as client:
            return client.infer(1)


def test_the_model_may_not_wait_for_its_own_engine(start):
    engine = start(Recursive())
    client = np.frombuffer(pickle.dumps(start.engines[0].client()), np.uint8)
    with pytest.raises(prefetch.ModelError, match=r"RuntimeError: .* inside the model"):
        engine.infer(client, timeout=PATIENCE)
