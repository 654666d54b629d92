"""After `update(learner)`, an engine answers as the learner does, or says that it can't."""

import concurrent.futures
import decimal
import threading
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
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


def test_a_plain_tensor_that_differs_warns_once(start):
    model, learner = Probe(), Probe()
    model.mask, learner.mask = torch.ones(2), torch.ones(2)
    engine = start(model)
    engine.update(learner)
    learner.mask[0] = 0
    with pytest.warns(RuntimeWarning, match="'mask', which the learner has with other") as caught:
        assert [engine.update(learner), engine.update(learner)] == [2, 3]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(("theirs", "message"), [(None, "lacks"), (3, "has in another shape")])
def test_a_transient_buffer_that_is_missing_or_resized_warns(theirs, message):
    model, learner = Probe(), Probe()
    model.register_buffer("table", torch.ones(2), persistent=False)
    if theirs:
        learner.register_buffer("table", torch.ones(theirs), persistent=False)
    learner.load_state_dict(weights(3))
    with prefetch.Engine(model) as engine:
        with pytest.warns(RuntimeWarning, match=f"'table', which the learner {message}"):
            engine.update(learner)
        assert_array_equal(engine.infer(sample(1)), sample(3))


@needs_torchscript
def test_an_update_of_a_frozen_script_says_that_it_loads_nothing(start):
    freeze = lambda: torch.jit.freeze(torch.jit.script(zoo.mlp().eval()))  # noqa: E731
    with pytest.warns(RuntimeWarning, match="loads nothing"):
        start(freeze()).update(freeze())


def test_an_update_that_loads_nothing_says_so(start):
    engine = start(Probe())
    with pytest.warns(RuntimeWarning, match="loads nothing"):
        engine.update({}, strict=False)
    with pytest.raises(ValueError, match=r"'actor.scale' is not in the model"):
        engine.update({"actor.scale": torch.ones(())}, strict=False)


def test_a_part_of_tied_weights_loads():
    with prefetch.Engine(model := zoo.build("tied", 0)) as engine:
        nn.init.normal_(model[0].weight)
        engine.update({"0.weight": model[0].weight}, strict=False)
        check(engine, model)


def test_two_values_for_one_tied_weight_are_named(start):
    engine = start(zoo.build("tied", 0))
    diverged = zoo.build("tied", 1)
    diverged[0].weight.data[0, 0] = torch.nan
    engine.update(diverged)  # with no warning, though NaN differs from itself
    untied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    untied[1].weight.data.copy_(untied[0].weight)
    engine.update(untied)
    check(engine, untied)
    untied[1].weight.data[3, 3] += 1
    with pytest.warns(RuntimeWarning, match=r"different values for '0.weight', '1.weight', which"):
        engine.update(untied)


def test_engines_that_adopt_one_module_drop_their_caches_together():
    model = Probe()
    with (
        prefetch.Engine(model, copy=False, cache="1MB") as first,
        prefetch.Engine(model, copy=False, cache="1MB") as second,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        assert first.infer(sample(1))[0] == second.infer(sample(1))[0] == 1
        for updated, other, scale in (first, second, 2), (second, first, 3):
            with pytest.warns(RuntimeWarning, match="another engine has adopted"):
                updated.update(weights(scale))
            assert other.infer(sample(1))[0] == scale
        assert len(list(pool.map(lambda x: x.update(weights(4)), [first, second] * 8))) == 16
        second.close()
        first.update(weights(5))
        assert first.infer(sample(1))[0] == 5


def test_a_copy_that_still_reaches_the_original_warns_and_refuses_updates():
    class Sealed(Probe):
        def __deepcopy__(self, memo):
            return self

    with pytest.warns(RuntimeWarning, match="still reaches the original.*factory="):
        engine = prefetch.Engine(Sealed())
    with engine, pytest.raises(RuntimeError, match="can't be updated"):
        engine.update(weights(2))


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


def test_a_state_dict_of_a_model_that_merges_weights_warns():
    with prefetch.Engine(zoo.build("table_in_eval", 0), device="cpu") as engine:
        engine.update(zoo.build("table_in_eval", 1).state_dict())
    engine = prefetch.Engine(model := zoo.build("merged_in_eval", 0), device="cpu")
    with engine, pytest.warns(RuntimeWarning, match="Pass the module itself"):
        engine.update(model.state_dict())


HIDING_PLACES = {
    "x.mean": lambda model, x: setattr(model, "x", types.SimpleNamespace(mean=x)),
    "x.0": lambda model, x: setattr(model, "x", [x]),
    "x": lambda model, x: setattr(model, "x", x.numpy()),
    "sparse": lambda model, x: model.register_buffer("sparse", x.to_sparse(), persistent=False),
}


@pytest.mark.parametrize("name", HIDING_PLACES)
def test_values_that_an_update_can_not_load_warn_only_if_they_differ(name):
    def make(value):
        HIDING_PLACES[name](model := Probe(), torch.full((2,), value))
        return model

    with prefetch.Engine(make(1.0), device="cpu") as engine:
        engine.update(make(1.0))
        with pytest.warns(RuntimeWarning, match=f"did not load '{name}'"):
            engine.update(make(2.0))


def test_state_that_can_not_be_read_is_no_error():
    model = Probe()
    model.bits = torch.zeros(2, dtype=torch.uint8).view(torch.bits8)
    model.register_buffer("table", torch.ones(2), persistent=False)
    with prefetch.Engine(model, device="cpu") as engine:
        model.table = torch.empty(2, device="meta")
        with pytest.warns(RuntimeWarning, match="did not load 'table',"):
            assert engine.update(model) == 1
