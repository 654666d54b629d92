"""Updates of models whose graphs hold more than their weights."""

import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from tests.cuda.support import (
    GRAPHED,
    MAX_BATCH,
    Tagged,
    distinct,
    gpu_only,
    prove_graphs,
    schedules,
    standin,
)
from tests.support import is_a_check

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:prefetch")]
passes = []


def note_a_pass(x):
    """Weights of zero are checked again after an update, and those passes are not the graphs'."""
    if not is_a_check():
        passes.append(len(x))


class Tabled(Tagged):
    """Keeps a copy of its weight while it is in eval mode."""

    table = None

    def train(self, mode=True):
        self.table = None
        return super().train(mode)

    def forward(self, x):
        note_a_pass(x)
        if self.table is None:
            self.table = self.tag.clone()
        return {"x": x.clone(), "tag": self.table[: len(x)].clone()}


class Choosing(Tagged):
    """Its extra state decides which kernels run."""

    echoes = False

    def get_extra_state(self):
        return self.echoes

    def set_extra_state(self, state):
        self.echoes = state

    def forward(self, x):
        note_a_pass(x)
        return (x if self.echoes else self.tag[: len(x)]).clone()


def tied(*arguments):
    model = Tagged(*arguments)
    model.twin = model.tag
    return model


def test_a_table_is_refilled_in_place_and_the_graphs_stay():
    with prefetch.Engine(Tabled(), **GRAPHED) as engine:
        prove_graphs(engine)
        for seed in schedules():
            engine.update(Tabled(seed + 1))
            passes.clear()
            result = engine.infer(distinct(seed, 3), batched=True)
            assert_array_equal(result["tag"], torch.full((3, 2), seed + 1))
            assert not passes


def test_state_that_is_baked_in_runs_eagerly_until_the_next_warmup():
    learner = Choosing()
    with prefetch.Engine(learner, **GRAPHED) as engine:
        engine.update(learner)
        learner.echoes = True
        with pytest.warns(RuntimeWarning, match="eagerly until the next warmup"):
            engine.update(learner)
        assert_array_equal(engine.infer(distinct(0, 3), batched=True), distinct(0, 3))
        engine.warmup(GRAPHED["example"])
        prove_graphs(engine)
        passes.clear()
        assert_array_equal(engine.infer(distinct(1, 3), batched=True), distinct(1, 3))
        assert not passes


@pytest.mark.parametrize("isolate", [False, True])
def test_tied_weights_load_from_the_device(isolate, monkeypatch):
    if standin:  # which can't compare
        monkeypatch.setattr(torch, "equal", lambda one, other: one.tolist() == other.tolist())
    with prefetch.Engine(tied(), isolate=isolate, **GRAPHED) as engine:
        for seed in schedules():
            engine.update(tied(seed + 1, "cuda"))
            result = engine.infer(distinct(seed, 3), batched=True)
            assert_array_equal(result["tag"], torch.full((3, 2), seed + 1))


@gpu_only
def test_two_values_on_the_device_for_one_tied_weight_are_refused():
    learner = Tagged(1, "cuda")
    learner.twin = Tagged(2, "cuda").tag
    with (
        prefetch.Engine(tied(), **GRAPHED) as engine,
        pytest.raises(ValueError, match="different values for 'tag', 'twin'"),
    ):
        engine.update(learner)


def test_ragged_results_leave_the_device():
    def model(x):
        return [row[: place + 1].clone() for place, row in enumerate(x)]

    with prefetch.Engine(model, ragged=True, check=False, **GRAPHED) as engine:
        for seed in schedules():
            results = engine.infer(inputs := distinct(seed, 3), batched=True)
            assert [row.tolist() for row in results] == [
                inputs[n, : n + 1].tolist() for n in range(3)
            ]


def test_a_call_whose_output_has_no_batch_axis_runs_whole_and_without_filler():
    with pytest.warns(RuntimeWarning, match="runs alone"):
        engine = prefetch.Engine(lambda x: x[None].cpu().repeat(2, 1, 1).to("cuda"), **GRAPHED)
    with engine:
        for seed in schedules():
            inputs = distinct(seed, 5 + 4 * seed)
            assert_array_equal(engine.infer(inputs, batched=True), [inputs, inputs])
        with pytest.raises(prefetch.ModelError, match="movedim"):
            engine.infer(inputs[0])


class Offset(Tagged):
    """A graph has its `row` built in, and holds its plain `table` by address."""

    row, steps = 0, 0

    def __init__(self, tag=0.0):
        super().__init__()
        self.table = (tag + torch.arange(3.0))[:, None].repeat(1, MAX_BATCH).to("cuda")

    def forward(self, x):
        note_a_pass(x)
        self.last_input = x.clone()
        return {"x": x.clone(), "tag": self.table[self.row, : len(x)].clone()}


@pytest.mark.parametrize("isolate", [False, True])
def test_graphs_never_answer_with_an_attributes_old_value(isolate):
    learner, inputs = Offset(), distinct(0, 3)
    with prefetch.Engine(learner, isolate=isolate, **GRAPHED) as engine:
        prove_graphs(engine)
        for seed in schedules():  # none of which the graphs have built in
            learner = Offset(seed + 1)
            learner(torch.ones(5, 4).to("cuda"))
            learner.steps = seed
            engine.update(learner)
            passes.clear()
            assert (engine.infer(inputs, batched=True)["tag"] == seed + 1).all() and not passes
        learner.row = 2
        with pytest.warns(RuntimeWarning, match="changed 'row', which the CUDA graphs"):
            engine.update(learner)
        assert_array_equal(engine.infer(inputs, batched=True)["tag"], [seed + 3] * 3)
