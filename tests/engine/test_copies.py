"""What leads to the module is redirected to the copy, or refused. All else stays shared."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn

import prefetch
from tests.support import either, needs_torchscript, sample


def summing(weight):
    model = nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, weight)
    return model


@dataclasses.dataclass(slots=True)
class Agent:
    net: nn.Module

    def act(self, _, x):
        return self.net(x)


def through(wrap, use):
    def make(model):
        holder = wrap(model)
        return lambda _, x: use(holder)(x)

    return make


def as_an_attribute(owner, model):
    owner.net = model
    return lambda _, x: owner.net(x)


ROUTES = {
    "slots": lambda model: Agent(model).act,
    "class": lambda model: as_an_attribute(type("Globals", (), {}), model),
    "module": lambda model: as_an_attribute(types.ModuleType("registry"), model),
    "deque": through(lambda model: collections.deque([model]), lambda x: x[0]),
    "traced": through(lambda model: torch.jit.trace(model, torch.ones(1, 2)), lambda x: x),
    "view": through(lambda model: model.weight.detach(), lambda w: lambda x: x @ w.T),
    "array": through(lambda model: model.weight.detach().numpy(), lambda w: lambda x: x @ w.T),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("route", "isolate"),
    [
        *(pytest.param(x, False, marks=needs_torchscript if x == "traced" else ()) for x in ROUTES),
        pytest.param("traced", True, marks=[needs_torchscript, pytest.mark.slow]),
        pytest.param("view", True, marks=pytest.mark.slow),
    ],
)
def test_a_pass_that_reads_the_learner_is_refused(route, isolate):
    forward = ROUTES[route](model := summing(1))
    with prefetch.Engine(model, forward=forward, isolate=isolate, device="cpu") as engine:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"reads the learner's.*copy=False"):
                engine.infer(sample(1))


def test_a_refused_pass_leaves_the_learners_statistics_alone():
    pool = collections.deque([nn.BatchNorm1d(2)])
    with pytest.raises(RuntimeError, match="reads the learner's"):
        prefetch.Engine(pool[0], forward=lambda _, x: pool[0](x), example=sample(9), device="cpu")
    assert pool[0].num_batches_tracked == 0 and not pool[0].running_mean.any()


def test_a_config_or_a_pool_that_holds_the_module_stays_the_programs():
    model = summing(1)
    config, pool = {"model": model, "gain": 1}, [model]

    def forward(_, x):
        return config["model"](x) * config["gain"] + sum(each(x) for each in pool)

    with prefetch.Engine(model, forward=forward, device="cpu") as engine, engine.frozen() as old:
        engine.update(summing(10))
        config["gain"] = 2
        pool.append(summing(100))
        assert (engine.infer(sample(1)), old.infer(sample(1))) == (40 + 20 + 200, 4 + 2 + 200)


class Mirrored(dict):
    """A config that keeps each entry as an attribute too, as `EasyDict` does."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


@pytest.mark.parametrize("kind", [collections.OrderedDict, collections.defaultdict, Mirrored])
def test_an_update_brings_the_changes_to_any_dict_that_holds_the_module(kind):
    model, config = summing(1), kind()
    for key, value in {"model": model, "gain": 1, "bonus": 100}.items():
        config[key] = value
    entry = getattr if kind is Mirrored else kind.__getitem__

    def forward(_, x):
        return entry(config, "model")(x) * entry(config, "gain") + config.get("bonus", 0)

    with prefetch.Engine(model, forward=forward, device="cpu") as engine, engine.frozen() as old:
        config["gain"] = 2
        del config["bonus"]
        engine.update(summing(10))
        assert (engine.infer(sample(1)), old.infer(sample(1))) == (40, 102)


def test_an_update_brings_the_changes_to_a_set_that_holds_the_module():
    pool = {model := summing(1), leaving := summing(1000)}

    def forward(_, x):
        return sum(each(x) for each in pool)

    with prefetch.Engine(model, forward=forward, device="cpu") as engine:
        pool ^= {leaving, summing(100)}
        engine.update(summing(10))
        assert engine.infer(sample(1)) == 20 + 200


COUNTING = """
def forward(model, x):
    global steps
    steps += 1
    return {} * steps
"""


@pytest.mark.filterwarnings("error")
def test_a_function_that_assigns_a_global_keeps_the_programs():
    model = nn.ModuleDict({"head": summing(1)})
    scope = {"__name__": "__main__", "head": model.head, "steps": 0}
    exec(COUNTING.format("model.head(x)"), scope)
    with prefetch.Engine(model, forward=scope["forward"], device="cpu") as engine:
        assert (engine.infer(sample(1)), scope["steps"]) == (2, 1)
    exec(COUNTING.format("head(x)"), scope)
    with pytest.raises(RuntimeError, match="reads the learner's"):
        prefetch.Engine(model, forward=scope["forward"], example=sample(1), device="cpu")


@needs_torchscript
@either
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:prefetch")
def test_a_traced_module_keeps_its_hooks(isolate):
    model = torch.jit.trace(summing(1), torch.ones(1, 2))
    model.register_forward_hook(lambda _, args, y: y + model.weight.sum() * 100)
    with prefetch.Engine(model, isolate=isolate, device="cpu") as engine:
        engine.update(summing(3))
        assert engine.infer(sample(1)) == 606
