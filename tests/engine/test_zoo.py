"""Every kind of model, through every kind of engine, against the model itself."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import prefetch
from tests import zoo
from tests.support import slow

pytestmark = [
    pytest.mark.filterwarnings("error:prefetch. (?!.*GIL)"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


class Herd(nn.ModuleDict):
    """Many kinds for the price of one process."""

    def __init__(self, names, seed):
        names = sorted(names, key="exported".__eq__)  # last, since `eval` stops there
        super().__init__({name: zoo.build(name, seed) for name in names})

    def forward(self, x):
        return {name: model(x) for name, model in self.items()}


def check(engine, model, x):
    zoo.assert_same(engine.infer(torch.from_numpy(x), batched=True), zoo.answer(model, x))


@pytest.mark.parametrize("name", zoo.KINDS)
def test_the_copy_is_private_and_an_update_makes_it_answer_as_the_learner(name):
    model, x = zoo.build(name, 0), zoo.batch(0)
    with prefetch.Engine(model, device="cpu", cache="1MB") as engine:
        zoo.scramble(model)
        check(engine, zoo.build(name, 0), x)
        for seed in 1, 2:
            learner = zoo.build(name, seed)
            if seed == 2 and name != "exported":
                learner.eval()
            assert engine.update(learner) == seed
            check(engine, learner, x)


@pytest.mark.quick_on("in-process", "isolated", "client", "tcp", "ray")
def test_every_kind_travels(start):
    engine = start(model := Herd(zoo.available(), 0))
    check(engine, model, zoo.batch(0))
    engine.update(learner := Herd(zoo.available(), 1))
    check(engine, learner, zoo.batch(0))


@pytest.mark.parametrize("name", ["compiled", "exported", "orthogonal", "scripted"])
@pytest.mark.parametrize(
    "start", ["isolated", pytest.param("ray", marks=pytest.mark.ray)], indirect=True
)
def test_kinds_that_pickle_refuses_travel_on_their_own(start, name):
    engine = start(zoo.build(name, 0))
    check(engine, zoo.build(name, 0), zoo.batch(0))
    engine.update(learner := zoo.build(name, 1))
    check(engine, learner, zoo.batch(0))


def draw_options(draw):
    options = {"max_batch": draw.choice([1, 2, 3, 4, 64]), "cache": draw.choice([0, "1MB"])}
    if draw.random() < 0.5:
        options["example"] = zoo.batch(9)[0]
    return options


def use_at_random(draw, engine, names):
    model = Herd(names, 0)
    for _ in range(12):
        x = zoo.batch(draw.randrange(3), draw.randint(1, 5))
        samples, expected = list(torch.from_numpy(x)), zoo.answer(model, x)
        match draw.choice(["update", "train", "batch", "submit", "stream"]):
            case "update":
                engine.update(model := Herd(names, draw.randrange(100)))
                continue
            case "train":
                zoo.scramble(model)
                engine.update(model)
                continue
            case "batch":
                check(engine, model, x)
                continue
            case "submit":
                results = [future.result() for future in list(map(engine.submit, samples))]
            case "stream":
                results = list(engine.stream(samples))
        zoo.assert_same(tree_map(lambda *rows: torch.stack(rows), *results), expected, 1e-3)


@pytest.mark.parametrize("seed", [*range(15), *map(slow, range(15, 30))])
def test_random_models_options_calls_and_updates_in_process(seed):
    draw = random.Random(seed)
    names, options = draw.sample(zoo.available(), 3), draw_options(draw)
    options |= draw.choice([{}, {"copy": False}, {"device": ["cpu", "cpu"]}])
    source = draw.choice([{"model": Herd(names, 0)}, {"factory": lambda: Herd(names, 0)}])
    if "factory" in source and "device" in options:
        source = {"model": Herd(names, 0)}  # two threads can't each seed torch's one generator
    with prefetch.Engine(**source, **{"device": "cpu"} | options) as engine:
        use_at_random(draw, engine, names)


@pytest.mark.parametrize("seed", range(2))
def test_random_models_options_calls_and_updates(start, seed):
    draw = random.Random(f"{start.channel} {seed}")
    names = draw.sample(zoo.available(), 8)
    use_at_random(draw, start(Herd(names, 0), **draw_options(draw)), names)


def call_at_random(draw, engine, model):
    """Pairs of the engine's answer and the model's, which gets the same calls in the same order."""
    length, dtype = draw.choice([1, 3, 5, 18]), draw.choice([torch.float32, torch.float64])
    pool = torch.arange(1, 3 * length + 1, dtype=dtype).sin().view(3, length)  # so that rows repeat
    x = pool[draw.choices(range(3), k=draw.randint(1, 6))]
    how = draw.choice(["batch", "infer", "many", "submit", "stream"])
    if how == "batch":
        return [(engine.infer(x, batched=True), model(x))]
    samples = [row[: draw.randint(1, length)] for row in x]
    results = {
        "infer": lambda: list(map(engine.infer, samples)),
        "many": lambda: engine.infer_many(samples),
        "submit": lambda: [future.result() for future in list(map(engine.submit, samples))],
        "stream": lambda: list(engine.stream(samples)),
    }[how]()
    expected = [tree_map(lambda leaf: leaf[0], model(row[None])) for row in samples]
    return zip(results, expected, strict=True)


@pytest.mark.conformance
@pytest.mark.parametrize("name", zoo.UNRULY)
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 3))])
def test_unruly_models_answer_as_when_they_are_called_directly(start, name, seed):
    warnings.filterwarnings("ignore", "prefetch: the model")
    draw, noises = random.Random(f"{start.channel} {name} {seed}"), []
    options = {"max_batch": draw.choice([1, 2, 4, 64]), "cache": "1MB", "pad": 0}
    options |= {"pad_side": draw.choice(["left", "right"]), "unpad": draw.random() < 0.5}
    if draw.random() < 0.5:
        options["example"] = torch.zeros(draw.choice([3, 16]))
    torch.manual_seed(seed)
    engine, model = start(copy.deepcopy(model := zoo.UNRULY[name]()), **options), model.eval()
    for step in range(24):
        if step % 8 == 7:
            engine.update(model := zoo.UNRULY[name]().eval())
        with torch.no_grad():
            for got, expected in call_at_random(draw, engine, model):
                if name == "sampling":
                    noises += got.pop("noise").reshape(-1).tolist()
                    del expected["noise"]
                zoo.assert_same(got, expected)
    assert len(set(noises)) == len(noises)


@pytest.mark.parametrize(
    "name", ["table_in_eval", "table_at_eval", "merged_in_eval", "transient_buffer"]
)
def test_compiled_code_sees_an_update(name):
    options = {"compile": {"backend": "aot_eager"}, "example": zoo.batch(0)[0], "max_batch": 2}
    with prefetch.Engine(zoo.build(name, 0), device="cpu", **options) as engine:
        check(engine, zoo.build(name, 0), zoo.batch(0))
        before = engine.stats().recompiles
        if name == "table_in_eval" and "2.9" <= torch.__version__ < "2.11":
            before += 1  # these notice the table that the first pass made only after an update
        for seed in 1, 2, 3:
            engine.update(learner := zoo.build(name, seed))
            check(engine, learner, zoo.batch(0))
        assert engine.stats().recompiles == before
