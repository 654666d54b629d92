"""After `update(learner)`, an engine answers as the learner does, or has refused it whole."""

import decimal
import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import prefetch
from tests import zoo
from tests.support import Probe, either, needs_torchscript, sample, weights

pytestmark = [
    pytest.mark.filterwarnings("error:prefetch. (?!.*GIL)"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantiz.*:UserWarning"),
]
X = zoo.batch(0)


def check(engine, model):
    zoo.assert_same(engine.infer(torch.from_numpy(X), batched=True), zoo.answer(model, X))


@pytest.fixture(scope="module")
def process_group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


FORMS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "DDP's state dict": lambda model: nn.parallel.DistributedDataParallel(model).state_dict(),
    "DataParallel": nn.DataParallel,
    "compiled DataParallel": lambda model: torch.compile(nn.DataParallel(model)),
    "TensorDict": TensorDict.from_module,
    "flat TensorDict": lambda model: TensorDict.from_module(model).flatten_keys(),
    "TensorDictParams": lambda model: TensorDict.from_module(model, as_module=True),
    "arrays": lambda model: {name: x.numpy() for name, x in model.state_dict().items()},
}


def test_every_form_of_weights_loads(start, process_group):
    engine = start(zoo.build("batch_norm", 0))
    for seed, form in enumerate(FORMS.values(), 1):
        learner = zoo.build("batch_norm", seed)
        assert engine.update(form(learner)) == seed
        check(engine, learner)


def test_a_wrapped_model_takes_a_bare_learner_and_keeps_its_own_module_names():
    def make():
        return nn.Sequential(nn.ModuleDict({"module": nn.Linear(4, 4)}))

    forward = lambda model, x: model.module[0]["module"](x)  # noqa: E731
    with prefetch.Engine(nn.DataParallel(make()), forward=forward, device="cpu") as engine:
        engine.update(learner := make())
        check(engine, learner[0]["module"])


def test_a_lazy_model_takes_its_shapes_from_the_first_update(start):
    engine = start(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()))
    with pytest.raises(ValueError, match="lazy and has no values yet"):
        engine.update(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()))
    engine.update(learner := zoo.build("lazy", 1))
    with pytest.raises(ValueError, match="has shape"):
        engine.update({"0.weight": torch.ones(4, 5)}, strict=False)
    check(engine, learner)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.lstm(x.reshape(-1, 2, 2))[0])


@pytest.mark.parametrize("kinds", [{nn.Linear}, {nn.Linear, nn.LSTM}], ids=["linear", "lstm"])
def test_dynamic_quantisation(start, kinds):
    make = lambda: torch.ao.quantization.quantize_dynamic(Recurrent(), kinds)  # noqa: E731
    engine = start(model := make())
    check(engine, model)
    with pytest.raises(ValueError, match="don't fit"):
        engine.update(Recurrent())
    start.engines[0].update(learner := make())
    check(engine, learner)


class Stateful(nn.Module):
    state = 1

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    def forward(self, x):
        return x * float(self.state)


def test_only_the_owner_may_send_state_that_is_not_plain(start):
    start(Stateful())
    owner, learner = start.engines[0], Stateful()
    learner.state = decimal.Decimal(3)
    with owner.client() as client:
        with pytest.raises(ValueError, match=r"'_extra_state' holds a Decimal"):
            client.update(learner)
        assert (owner.update(learner), client.infer(1.0)) == (1, 3)
        learner.state = np.float32(5)
        assert (client.update(learner), client.infer(1.0)) == (2, 5)
    learner.state = threading.Lock()
    with pytest.raises(ValueError, match="'_extra_state' can't be copied"):
        owner.update(learner)


@needs_torchscript
def test_a_frozen_script_takes_no_update(start):
    freeze = lambda: torch.jit.freeze(torch.jit.script(zoo.mlp().eval()))  # noqa: E731
    engine = start(freeze())
    with pytest.raises(ValueError, match="needs a new engine"):
        engine.update(freeze())
    assert engine.version == 0


@needs_torchscript
def test_a_script_takes_the_attributes_of_its_eager_twin_but_no_other_layers(start):
    engine = start(torch.jit.script(zoo.build("tempered", 0)))
    for seed, form in (1, torch.jit.script), (2, lambda x: x):
        engine.update(form(learner := zoo.build("tempered", seed)))
        check(engine, learner)
    learner.inner[1] = nn.ReLU()
    for form in torch.jit.script, lambda x: x:
        with pytest.raises(ValueError, match="a ReLU where the model has a Tanh"):
            engine.update(form(learner))


def test_an_update_with_none_of_the_models_names_is_refused(start):
    with pytest.raises(ValueError, match=r"'actor.scale' is not in the model"):
        start(Probe()).update({"actor.scale": torch.ones(())}, strict=False)


def test_a_part_of_tied_weights_loads():
    with prefetch.Engine(model := zoo.build("tied", 0)) as engine:
        nn.init.normal_(model[0].weight)
        engine.update({"0.weight": model[0].weight}, strict=False)
        check(engine, model)


def test_two_values_for_one_tied_weight_are_refused(start):
    engine = start(zoo.build("tied", 0))
    diverged = zoo.build("tied", 1)
    diverged[0].weight.data[0, 0] = torch.nan
    engine.update(diverged)  # though NaN differs from itself
    untied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    untied[1].weight.data.copy_(untied[0].weight)
    engine.update(untied)
    check(engine, untied)
    untied[1].weight.data[3, 3] += 1
    with pytest.raises(ValueError, match=r"different values for '0.weight', '1.weight', which"):
        engine.update(untied)
    assert engine.version == 2


def test_a_module_is_adopted_by_one_engine_at_a_time():
    model = nn.Sequential(Probe())
    with prefetch.Engine(model, copy=False):
        for again in model, model[0]:
            with pytest.raises(ValueError, match="another engine has adopted"):
                prefetch.Engine(again, copy=False)
        prefetch.Engine(model).close()
    with prefetch.Engine(model, copy=False) as engine:
        assert engine.infer(sample(1))[0] == 1


def test_a_model_that_is_its_own_copy_is_refused():
    class Sealed(Probe):
        def __deepcopy__(self, memo):
            return self

    with pytest.raises(TypeError, match=r"returns the model itself.*factory="):
        prefetch.Engine(Sealed())


@either
def test_a_forward_that_holds_the_learner_runs_the_copy(isolate):
    learner = Probe()
    with prefetch.Engine(learner, forward=lambda _, x: learner(x), isolate=isolate) as engine:
        learner.load_state_dict(weights(2))
        assert engine.infer(sample(1))[0] == 1
        engine.update(weights(3))
        assert engine.infer(sample(1))[0] == 3 and learner.scale == 2


@pytest.mark.parametrize("wrap", [nn.Sequential, nn.DataParallel])
def test_each_part_loads_in_its_own_mode(wrap):
    with prefetch.Engine(wrap(zoo.build("merged_in_eval", 0)), device="cpu") as engine:
        engine.update(learner := wrap(zoo.build("merged_in_eval", 1).eval()))
        check(engine, learner)


def test_a_state_dict_is_refused_only_for_weights_that_change_with_the_mode():
    with prefetch.Engine(zoo.build("table_in_eval", 0), device="cpu") as engine:
        check(engine, zoo.build("table_in_eval", 0))
        engine.update((learner := zoo.build("table_in_eval", 1)).state_dict())
        check(engine, learner)
    with prefetch.Engine(model := zoo.build("merged_in_eval", 0), device="cpu") as engine:
        with pytest.raises(ValueError, match=r"changes 'weight' with its mode.*module itself"):
            engine.update(zoo.build("merged_in_eval", 1).state_dict())
        check(engine, model)
        nn.init.normal_(model.low)
        engine.update({"low": model.low}, strict=False)
        check(engine, model)
