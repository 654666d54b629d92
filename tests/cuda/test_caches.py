"""Graphs of models that keep a tensor for the shape of their input, as rotary embeddings do."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import GRAPHED, MAX_BATCH, Counted, distinct, prove_graphs, schedules

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:prefetch")]


def read(table, x):
    """Its temporaries take any memory that a table has left, and fill that with the input."""
    temporaries = [x.clone() for _ in range(4)]  # noqa: F841
    return table[: len(x)].clone()


class ByLength(Counted):
    table = None

    def forward(self, x):
        self.note_a_pass()
        if self.table is None or self.table.shape[1] != x.shape[1]:
            self.table = torch.full((MAX_BATCH, x.shape[1]), float(x.shape[1]), device=x.device)
        return read(self.table, x)


def in_a_closure():
    module = ByLength()
    return lambda x: module(x)


def in_a_cache_of_one():
    @functools.lru_cache(1)
    def table(length):
        return torch.full((MAX_BATCH, length), float(length), device="cuda")

    def model(x):
        Counted.note_a_pass()
        return read(table(x.shape[1]), x)

    return model


@pytest.mark.parametrize("make", [ByLength, in_a_closure, in_a_cache_of_one])
def test_a_graph_keeps_the_table_of_its_own_length(make):
    with prefetch.Engine(make(), **GRAPHED) as engine:
        engine.warmup(np.ones(5, np.float32))
        for width in 4, 5:
            prove_graphs(engine, width)
        for seed in schedules():
            for width in 6, 4, 3, 5:
                with Counted.passes() as passes:
                    assert (engine.infer(distinct(seed, 3, width), batched=True) == width).all()
                assert bool(passes) == (width not in (4, 5))


class ByBatch(Counted):
    """Derives a table from its weight for the size of the batch."""

    table = None

    def __init__(self, value=7.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((MAX_BATCH, 4), float(value)))

    def train(self, mode=True):
        self.table = None
        return super().train(mode)

    def forward(self, x):
        self.note_a_pass()
        if self.table is None or len(self.table) != len(x):
            self.table = None
            self.table = self.weight[: len(x)].clone()
        return read(self.table, x)


@pytest.mark.parametrize("as_update", [lambda x: x, lambda x: x.state_dict()])
def test_each_sizes_graph_has_a_table_of_its_own_that_follows_updates(as_update):
    with prefetch.Engine(ByBatch(0.5), **GRAPHED) as engine:
        prove_graphs(engine)
        for seed in schedules():
            with Counted.passes() as passes:
                for rows in np.random.default_rng(seed).permutation(MAX_BATCH) + 1:
                    assert (engine.infer(distinct(seed, rows), batched=True) == seed + 0.5).all()
            assert not passes
            engine.update(as_update(ByBatch(seed + 1.5)))


class Refilling(torch.nn.Module):
    """Keeps one buffer, and fills it anew for each length."""

    def __init__(self, floats, length=None):
        super().__init__()
        self.length = length
        self.register_buffer("table", torch.full((floats,), 4.0 if length else 0.0), False)

    def forward(self, x):
        if self.length != x.shape[1]:
            self.length = x.shape[1]
            self.table.data.fill_(self.length)  # which torch does not count as a write
        return self.table[: len(x)].clone()


@pytest.mark.parametrize("length", [None, 4])
@pytest.mark.parametrize("floats", [MAX_BATCH, 1 << 19])  # The checks share only a large tensor.
@pytest.mark.parametrize("warm_up", [False, True])
def test_graphs_are_dropped_once_their_table_is_overwritten(floats, length, warm_up):
    with (
        pytest.warns(RuntimeWarning, match="overwritten a tensor"),
        prefetch.Engine(Refilling(floats, length), **GRAPHED) as engine,
    ):
        answers = [engine.infer(GRAPHED["example"])]
        if warm_up:
            engine.warmup(np.ones(6, np.float32))
        answers += [engine.infer(distinct(0, 1, width)[0]) for width in (4, 6, 4, 6)]
    assert answers == [4, 4, 6, 4, 6]


def test_a_write_by_the_owner_during_a_pass_costs_no_graph():
    class Adopted(Counted):
        def __init__(self):
            super().__init__()
            self.register_buffer("epsilon", torch.ones(MAX_BATCH, device="cuda"))

        def forward(self, x):
            self.note_a_pass()
            if x.shape[1] == 6:
                pool.submit(lambda: model.epsilon.fill_(0.5)).result()
            return self.epsilon[: len(x)].clone()

    model = Adopted()
    with ThreadPoolExecutor() as pool, prefetch.Engine(model, copy=False, **GRAPHED) as engine:
        prove_graphs(engine)
        engine.infer(distinct(0, 1, 6)[0])
        with Counted.passes() as passes:
            assert engine.infer(distinct(0, 1)[0]) == 0.5
        assert not passes


def test_a_table_that_is_cached_outside_the_module_is_never_stale():
    @functools.cache
    def table(module):
        return module.weight.clone()

    class Memoised(ByBatch):
        def train(self, mode=True):
            table.cache_clear()
            return super().train(mode)

        def forward(self, x):
            return read(table(self), x)

    with prefetch.Engine(Memoised(1), **GRAPHED) as engine:
        with pytest.warns(RuntimeWarning, match="cached outside the module"):
            engine.update(Memoised(2).state_dict())
        assert (engine.infer(distinct(0, 3), batched=True) == 2).all()


def test_a_cache_that_each_pass_outgrows_is_not_graphed():
    @functools.lru_cache(1)
    def table(length):
        return torch.full((MAX_BATCH, length), float(length), device="cuda")

    def model(x):
        return [read(table(length), x) for length in (4, 9, 4)]

    with pytest.warns(RuntimeWarning, match="the one before it has made"):
        engine = prefetch.Engine(model, **GRAPHED)
    with engine:
        assert [x[0] for x in engine.infer(distinct(0, 1)[0])] == [4, 9, 4]


def test_a_model_that_its_user_has_compiled_keeps_its_graphs():
    def model(x):
        Counted.note_a_pass()
        return compiled(x).clone()

    compiled = torch.compile(lambda x: x.clone(), backend="aot_eager")
    with prefetch.Engine(model, **GRAPHED) as engine:
        prove_graphs(engine)
        with Counted.passes() as passes:
            assert_array_equal(engine.infer(distinct(0, 11), batched=True), distinct(0, 11))
        assert not passes


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("wrong", [{0}, {1}, {2}, {0, 1, 2}], ids=str)
def test_graphs_that_disagree_with_each_other_are_not_taken_for_random(wrong, check):
    def model(x):
        if not torch.cuda.is_current_stream_capturing():
            return x.clone()
        captures.append(slot := len(captures) % 3)
        return torch.full_like(x, 100.0 + slot) if slot in wrong else x.clone()

    captures = []
    with pytest.warns(RuntimeWarning, match="differs from the eager result on the example"):
        engine = prefetch.Engine(model, check=check, **GRAPHED)
    with engine:
        assert_array_equal(engine.infer(distinct(0, 40), batched=True), distinct(0, 40))
