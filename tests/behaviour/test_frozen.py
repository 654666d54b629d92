"""Handles that no update changes."""

import pickle
import threading
import tracemalloc

import pytest
import torch

import prefetch
from tests import zoo
from tests.support import Counted, Probe, is_a_check, sample, until, weights


def copies(engine):
    return engine.method("copies").infer(0)


@pytest.mark.conformance
def test_it_keeps_its_weights_and_version_through_every_kind_of_call(start):
    engine = start(Probe(horizon=2), cache="1MB")
    engine.update(weights(2))
    with engine.frozen() as frozen:
        for scale in 2, 3, 4:
            assert frozen.version == 1
            future = frozen.submit(sample(1), key="k")
            assert (future.result()[0, 0], future.version) == (2, 1)
            assert engine.infer(sample(1), key="k")[0, 0] == scale
            (item,) = frozen.stream([sample(2)], max_staleness=0).items()
            assert (item.output[0, 0], item.version) == (4, 1)
            actions = frozen.chunks()
            assert (actions.step(sample(3))[0], actions.version) == (6, 1)
            frozen.prefetch(sample(5))
            assert frozen.infer_many([sample(5)])[0][0, 0] == frozen.proxy()(sample(5))[0, 0] == 10
            engine.update(weights(scale + 1))


def test_given_weights_are_checked_and_leave_the_engine_alone(start):
    engine = start(Probe(), cache="1MB")
    with pytest.raises(ValueError, match="'shift' is missing"):
        engine.frozen({"scale": torch.ones(())})
    first, second = engine.frozen(weights(5)), engine.frozen(weights(7))
    assert [x.infer(sample(1), key=0)[0] for x in (first, second, engine)] == [5, 7, 1]
    engine.update(weights(2))
    again = first.frozen()
    first.close()
    assert (again.infer(sample(1))[0], again.version, engine.version) == (5, 0, 1)


def test_handles_on_the_same_weights_share_batches_but_no_keys(start, gate):
    engine = start(Probe(gate), cache="1MB")
    handles = [engine.frozen() for _ in range(3)]
    engine.update(weights(2))
    gate.occupy(engine)
    futures = [handle.submit(sample(n), key="k") for n, handle in enumerate(handles)]
    until(lambda: engine.stats().pending == 4)
    gate.open()
    assert [future.result()[0] for future in futures] == [0, 1, 2]
    assert sorted(gate.batches[-1]) == [0, 1, 2]


def test_one_copy_is_made_at_an_update_and_freed_with_the_last_handle(start, gate):
    engine = start(Counted(gate), methods=["copies"])
    handles = [engine.frozen() for _ in range(100)]
    assert copies(engine) == 1
    engine.update(weights(2))
    engine.update(weights(3))
    for handle in handles[1:]:
        handle.close()
    assert copies(engine) == 2 and handles[0].infer(sample(1))[0] == 1
    del handles
    until(lambda: copies(engine) == 1)


def test_a_closed_handle_says_so_wherever_it_has_gone(start):
    start(Probe(), methods=["forward"])
    with start.engines[0].client() as client:
        frozen = client.frozen(weights(2))
        method, far = frozen.method("forward"), pickle.loads(pickle.dumps(frozen))
        endless = far.stream(iter(lambda: 1.0, None), capacity=2)
        frozen.close()
        frozen.close()
        for use in frozen.infer, method.submit, frozen.stream, frozen.session, frozen.frozen:
            with pytest.raises(prefetch.ClosedError, match="frozen handle was closed"):
                use([1.0])
        with pytest.raises(prefetch.ClosedError, match="frozen handle was closed"):
            list(endless.items())
        assert client.infer(sample(1))[0] == 1


def test_a_clients_end_frees_its_copies(start, gate):
    engine = start(Counted(gate), methods=["copies"])
    with start.engines[0].client() as client:
        frozen = client.frozen(weights(2))
        assert copies(engine) == 2 and frozen.version == 0
    until(lambda: copies(engine) == 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", zoo.KINDS)
def test_every_kind_of_model_freezes(name):
    x = zoo.batch(0)
    with prefetch.Engine(zoo.build(name, 0), device="cpu") as engine:
        handles = [engine.frozen(), engine.frozen(zoo.build(name, 1)), engine]
        engine.infer(x, batched=True)
        engine.update(zoo.build(name, 2))
        for seed, handle in enumerate(handles):
            got = handle.infer(torch.from_numpy(x), batched=True)
            zoo.assert_same(got, zoo.answer(zoo.build(name, seed), x))


def test_weights_that_can_not_be_copied_break_their_handle_and_not_the_update():
    model = Probe()
    model.lock = threading.Lock()
    with prefetch.Engine(factory=lambda: model) as engine, engine.frozen() as frozen:
        with pytest.warns(RuntimeWarning, match="could not be copied"):
            engine.update(weights(2))
        with pytest.raises(prefetch.BrokenError, match="could not be copied"):
            frozen.infer(sample(1))
        assert engine.infer(sample(1))[0] == 2


def test_every_replica_freezes(gate):
    with prefetch.Engine(Probe(gate), device=["cpu", "cpu"]) as engine, engine.frozen() as frozen:
        engine.update(weights(2))
        futures = [gate.occupy(frozen, 1), frozen.submit(sample(2))]
        gate.wait_for_pass(2)
        gate.open()
        assert [future.result()[0] for future in futures] == [1, 2]


def test_an_adopted_module_that_is_trained_in_place_leaves_each_handle_as_it_was():
    model, handles = Probe(), []
    with prefetch.Engine(model, copy=False, device="cpu") as engine:
        for _ in range(2):
            handles.append(engine.frozen())
            model.scale.data += 1
        engine.update(model)
        assert [each.infer(sample(1))[0] for each in (*handles, engine)] == [1, 2, 3]


@pytest.mark.parametrize("methods", [[], ["forward"]])
@pytest.mark.parametrize("order", ["close, update", "update, close", "given weights"])
def test_a_closed_handle_leaves_no_sample_behind(order, methods):
    x = sample(1, 25_000)

    def one_round(engine, scale):
        with engine.frozen(weights(scale) if order == "given weights" else None) as frozen:
            frozen.infer(x)
            if order == "update, close":
                engine.update(weights(scale))
        if order == "close, update":
            engine.update(weights(scale))

    with prefetch.Engine(Probe(), device="cpu", methods=methods) as engine:
        one_round(engine, 2)
        tracemalloc.start()
        try:
            for scale in range(3, 43):
                one_round(engine, scale)
            engine.infer(x)
            assert tracemalloc.get_traced_memory()[0] < 15 * x.nbytes
        finally:
            tracemalloc.stop()


def test_the_present_weights_are_checked_for_the_first_handle_only(monkeypatch):
    passes = []
    monkeypatch.setattr(Probe, "note", lambda _: passes.append(is_a_check()), raising=False)
    with prefetch.Engine(Probe(), forward=lambda net, x: net.note() or net(x)) as engine:
        for _ in range(3):
            passes.clear()
            with engine.frozen() as frozen:
                frozen.infer(sample(1))
    assert passes == [False]
