"""Arguments, constants, dataclasses, methods, proxies and `infer_many`."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import prefetch
from prefetch import args
from tests.support import RAISE, Probe, rows, sample, until, weights


@dataclasses.dataclass(frozen=True, slots=True)
class Pose:
    place: np.ndarray
    speed: float


class Agent(Probe):
    def __init__(self, gate=None):
        super().__init__(gate)
        self.head = Probe()

    def act(self, x, other=None, *, mode="plain", gain=1):
        y = self(x) * gain + (0 if other is None else other.reshape(len(x), -1))
        return -y if mode == "negated" else y

    def value(self, x):
        return self(x) + 100

    def kinds(self, x, constant):
        return x * 0 + [None.__class__, bool, int, float, str].index(type(constant))

    def move(self, pose):
        assert type(pose) is Pose
        return {"next": Pose(pose.place + pose.speed[:, None], pose.speed)}

    def secret(self, x):
        return x


METHODS = ["act", "value", "kinds", "move", "head.forward"]


@pytest.fixture(scope="module")
def agent(start_once):
    return start_once(Agent(), methods=METHODS, cache="1MB", max_batch=4)


# ---- Arguments


def test_arguments_reach_the_model_by_place_and_by_name(agent):
    act = agent.method("act")
    for _ in range(2):
        assert_array_equal(act.infer(args(sample(1), np.float64(2), gain=3)), sample(5))
        assert_array_equal(act.infer(args(sample(1), mode="negated", other=[1, 1])), sample(-2))
        assert_array_equal(act.infer(args(x=sample(1), other=sample(2), gain=2)), sample(4))
        assert_array_equal(act.infer(args(rows(1, 2), None, gain=2), batched=True), rows(2, 4))
        assert torch.equal(act.infer(args(torch.ones(2), gain=0.5)), torch.full((2,), 0.5))


def test_constants_that_differ_in_type_share_no_entry_even_under_one_key(agent):
    kinds = agent.method("kinds")
    for key in None, "same":
        found = [kinds.infer(args(sample(1), x), key=key)[0] for x in [None, True, 1, 1.0, "1"]]
        assert found == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("value", [-0.0, float("nan"), 2**70, "\udc80 é", 1e-320])
def test_a_constant_arrives_as_it_is(value):
    seen = []
    with prefetch.Engine(lambda x, c: seen.append(c) or x) as engine:
        for constant in 0.0, value:
            engine.infer(args(sample(1), constant))
    assert repr(seen[-1]) == repr(value)


def test_only_equal_constants_share_a_batch(start, gate):
    engine = start(Agent(gate), methods=["act"])
    gate.occupy(engine)
    futures = [engine.method("act").submit(args(sample(n, 5), gain=n % 2)) for n in range(1, 5)]
    until(lambda: engine.stats().pending == 5)
    gate.open()
    assert [future.result()[0] for future in futures] == [1, 0, 3, 0]
    assert sorted(map(sorted, gate.batches)) == [[1, 3], [2, 4], [1000]]


def test_arguments_work_wherever_a_sample_does(start):
    def forward(model, x, *, gain):
        return model(x) * gain

    example = args(sample(0), gain=2)
    engine = start(Probe(horizon=2), forward=forward, example=example, cache="1MB")
    stream = engine.stream([1, 2], prepare=lambda n: args(sample(n), gain=2))
    assert [result[0, 0] for result in stream] == [2, 4]
    assert engine.chunks(prepare=lambda x, *_: args(x, gain=3)).step(sample(1))[0] == 3
    engine.prefetch(args(sample(7), gain=2))
    until(lambda: engine.stats().rows == 4)
    assert engine.infer(args(sample(7), gain=2))[0, 0] == 14 and engine.stats().hints_used == 1


def test_a_python_number_for_each_row_warns_once():
    with prefetch.Engine(lambda x, n: x * n) as engine:
        for n in range(200):  # a setting that changes now and then
            engine.infer(args(sample(1), n // 20))
        with pytest.warns(RuntimeWarning, match="NumPy scalar") as caught:
            found = [engine.infer(args(sample(1), n))[0] for n in range(200)]
    assert found == list(range(200)) and [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (args(3, "a"), "holds no array"),
        (args(sample(1), names=[b"a"]), r"sample\['names'\]\[0\] is a bytes"),
        ({"a": args(sample(1))}, "only be a whole sample"),
    ],
)
def test_unusable_arguments(agent, x, message):
    with pytest.raises(prefetch.InputError, match=message):
        agent.infer(x)


def test_dataclasses_are_structure(agent, start_once):
    if start_once.channel == "tcp":
        start_once.engines[0].warmup(Pose(sample(0), 0.0), method="move")
    result = agent.method("move").infer(Pose(sample(1), 2.0))["next"]
    assert type(result) is Pose and (result.place.tolist(), result.speed) == ([3, 3], 2)


@pytest.mark.slow
def test_a_dataclass_that_the_caller_lacks_comes_back_as_one_like_it():
    def model(x):
        return dataclasses.make_dataclass("Private", ["y"])(x + 1)

    with prefetch.Engine(model, isolate=True) as engine:
        result = pickle.loads(pickle.dumps(engine.infer(1)))
    assert (type(result).__name__, dataclasses.asdict(result)) == ("Private", {"y": 2})


# ---- Methods


def test_methods_share_weights_version_and_stats_but_no_cache_entry(start):
    functions = {"value": Agent.value, "doubled": lambda model, x: model(x) * 2}
    engine = start(Agent(), methods=functions, cache="1MB")
    handles = [engine, engine.method("value"), engine.method("doubled")]
    engine.update(weights(3), strict=False)
    for key in None, "k", None, "k":
        assert [handle.infer(sample(1), key=key)[0] for handle in handles] == [3, 103, 6]
    assert all(isinstance(handle, prefetch.Handle) and handle.version == 1 for handle in handles)
    assert (handles[1].stats().rows, engine.stats().hits) == (6, 6)


def test_nothing_else_of_the_model_can_be_called(agent):
    with pytest.raises(ValueError, match=r"no method 'secret'.*\['act', 'value'"):
        agent.method("secret")
    for name in "secret", "training", "__len__":
        with pytest.raises(AttributeError, match="methods="):
            getattr(agent.proxy(), name)


@pytest.mark.parametrize(
    ("methods", "error"),
    [(["nope"], ValueError), (["scale"], ValueError), ([len], TypeError), ({"a": 3}, TypeError)],
)
def test_bad_methods(methods, error):
    with pytest.raises(error, match="methods"):
        prefetch.Engine(Agent(), methods=methods)


def test_a_busy_method_starves_no_other(start, gate):
    engine = start(Agent(gate), methods=["value"], max_batch=2)
    with engine.frozen() as frozen:
        gate.occupy(engine)
        futures = [engine.submit(sample(1)) for _ in range(20)]
        futures += [engine.method("value").submit(sample(2)), frozen.submit(sample(3))]
        until(lambda: engine.stats().pending == 23)
        gate.open()
        assert [future.result()[0] for future in futures] == [1] * 20 + [102, 3]
    assert {2, 3} <= {batch[0] for batch in gate.batches[:4]}


def test_a_method_warms_up():
    sizes = []
    methods = {"count": lambda _, x: sizes.append(len(x)) or x}
    with prefetch.Engine(Probe(), methods=methods, device="cpu") as engine:
        engine.warmup(sample(1, 3), method="count")
    assert sizes == [1, 2, 16, 64]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_applies_to_each_method_where_its_leaves_are(start, side):
    def last(_, ids, scale):
        return {"ids": ids, "ends": ids[:, [0, -1]] * scale, "wide": ids[:, :1].expand(-1, 16)}

    methods = {"last": last, "first": lambda _, x: x["ids"][:, 0]}
    engine = start(Probe(), methods=methods, pad={"ids": 0}, unpad=True, pad_side=side)
    result = engine.proxy().last(ids=[1, 2, 3], scale=2)
    assert result["ids"].tolist() == [1, 2, 3] and result["wide"].shape == (16,)
    assert result["ends"].tolist() == [2, 6]
    assert engine.proxy().first({"ids": [5]}) == 5
    assert_array_equal(engine.infer(sample(1)), sample(1))


def test_a_sample_without_its_mask_is_not_padded():
    def model(ids, mask=None):
        return (ids * (1 if mask is None else mask)).sum(1) / (
            ids.shape[1] if mask is None else mask.sum(1)
        )

    options = {"methods": {"other": model}, "pad": {"ids": 0, "mask": 0}, "device": "cpu"}
    with prefetch.Engine(model, **options) as engine:
        engine.warmup(prefetch.args(ids=[2, 4], mask=[1, 1]))
        with pytest.warns(RuntimeWarning, match="another answer when padded"):
            engine.warmup(prefetch.args(ids=[2, 4]))
        assert engine.infer_many([prefetch.args(ids=[3] * n) for n in (1, 5)]) == [3, 3]


def test_pad_names_a_lone_argument_by_its_place():
    options = {"pad": {"0": 1}, "check": False, "device": "cpu"}
    with prefetch.Engine(lambda x, k=1: x.sum(1) * k, **options) as engine:
        assert [engine.proxy()([0]), engine.proxy()([0], 2)] == [15, 30]


@pytest.mark.parametrize("first", [False, True])
def test_what_unpad_learns_of_one_constant_does_not_hold_for_another(first):
    def model(x, pool):
        hidden = x[:, :, None].expand(-1, -1, 16)
        return hidden.sum(1) if pool else hidden

    with prefetch.Engine(model, pad=0, unpad=True, device="cpu") as engine:
        for pool in first, not first:
            assert engine.proxy()(np.ones(5), pool).shape == ((16,) if pool else (5, 16))


def test_what_one_constant_shows_of_the_batch_axis_does_not_hold_for_another():
    def model(x, layers_first):
        return torch.stack([x, -x], 0 if layers_first else 1)

    with prefetch.Engine(model, device="cpu") as engine:
        engine.proxy(batched=True)(rows(1, 2), False)
        with pytest.raises(prefetch.ModelError, match="movedim"):
            engine.infer_many([prefetch.args(sample(n), True) for n in (1, 2)])


class Actor:
    @dataclasses.dataclass
    class Out:
        y: torch.Tensor


class Critic:
    @dataclasses.dataclass
    class Out:
        y: torch.Tensor


def test_nested_classes_of_one_name_are_told_apart(start):
    methods = {"actor": lambda _, x: Actor.Out(x), "critic": lambda _, x: Critic.Out(x)}
    net = start(Probe(), methods=methods, cache="1MB").proxy()
    kinds = [type(call(sample(1))) for call in (net.actor, net.critic, net.actor)]
    assert kinds == [Actor.Out, Critic.Out, Actor.Out]


# ---- Proxies


def test_a_proxy_stands_in_for_the_model(agent):
    one, many = agent.proxy(), agent.proxy(batched=True)
    assert one.eval() is one
    assert_array_equal(one(sample(2)), sample(2))
    assert_array_equal(one.head.forward(sample(2)), sample(2))
    assert_array_equal(many.act(rows(1, 2), mode="negated"), rows(-1, -2))
    assert torch.equal(many.value(torch.ones(9, 2)), torch.full((9, 2), 101.0))
    with pytest.raises(ValueError, match="no method 'head'"):
        one.head(sample(1))


@pytest.mark.conformance
def test_a_clients_handles_can_be_pickled_and_an_engines_can_not(start):
    start(Agent(), methods=METHODS)
    engine = start.engines[0]
    with engine.client() as client, client.frozen() as frozen:
        engine.update(weights(2), strict=False)
        sent = [client.method("value"), frozen.method("value"), frozen.proxy().value]
        value, old, proxy = pickle.loads(pickle.dumps(sent))
        assert (value.infer(1.0), old.infer(1.0), proxy([1.0])) == (102, 101, [101])
    with pytest.raises(TypeError, match=r"engine\.client"):
        pickle.dumps(engine.method("value"))


# ---- Many


@pytest.mark.parametrize(
    "samples",
    [
        [],
        [sample(n) for n in range(11)],
        list(np.arange(6.0).reshape(3, 2)),
        list(np.arange(12).reshape(2, 3, 2).transpose(0, 2, 1)),
        [sample(1), torch.ones(3), sample(2), 4.0, sample(1), sample(5, 50_000), sample(6, 50_000)],
    ],
    ids=["none", "alike", "cast", "strided", "mixed"],
)
def test_infer_many_gives_what_infer_gives(agent, samples):
    for _ in range(2):
        for got, x in zip(agent.infer_many(iter(samples)), samples, strict=True):
            expected = agent.infer(x)
            assert type(got) is type(expected) and got.dtype == expected.dtype
            assert_array_equal(got, expected)
            assert not isinstance(got, np.ndarray) or got.flags.owndata


def test_infer_many_shares_batches_and_the_cache(start, gate):
    engine = start(Probe(gate), cache="1MB")
    assert engine.infer(sample(1), key="a")[0] == 1
    for _ in range(4):
        results = engine.infer_many(map(sample, [9, 2, 3]), keys=["a", "b", 3])
        assert [result[0] for result in results] == [1, 2, 3]
    assert gate.batches == [[1], [2, 3]]


@pytest.mark.anyio
async def test_ainfer_many(agent):
    results = await agent.method("value").ainfer_many([sample(1), sample(2, 3)], keys=[1, 2])
    assert [result.tolist() for result in results] == [[101] * 2, [102] * 3]


def test_infer_many_names_the_first_that_fails(agent):
    with pytest.raises(prefetch.ModelError, match=r"at index 1: .*KeyError") as caught:
        agent.infer_many([sample(1), sample(RAISE, 3), sample(RAISE), sample(2, 3)])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(prefetch.InputError, match="at index 2: sample is a bytes"):
        agent.infer_many([1, 2, b"three"])
    with pytest.raises(ValueError, match="got 1 for 2"):
        agent.infer_many([1, 2], keys=[1])
    with pytest.raises(TypeError, match="list of samples"):
        agent.infer_many({"x": 1})


def test_infer_many_that_times_out_never_reaches_the_model(start, gate):
    engine = start(Probe(gate))
    busy = gate.occupy(engine)
    with pytest.raises(TimeoutError):
        engine.infer_many([sample(1), sample(2, 3)], timeout=0.01)
    until(lambda: engine.stats().pending == 1)
    gate.open()
    assert busy.result()[0] == engine.infer(sample(1000))[0] and set(gate.seen) == {1000}


def test_a_method_that_returns_a_distribution_is_told_what_to_return():
    methods = {"policy": lambda model, x: torch.distributions.Categorical(logits=model(x))}
    with (
        prefetch.Engine(torch.nn.Linear(2, 2), methods=methods, device="cpu") as engine,
        pytest.raises(prefetch.ModelError, match=r"is a Categorical.*its parameters or a sample"),
    ):
        engine.proxy().policy(np.ones(2))


class WithoutForward(torch.nn.Module):
    temperature = 1.0

    def act(self, obs):
        return obs.softmax(1) / self.temperature

    def compare(self, one, other):
        return one > other


@pytest.mark.conformance
def test_an_example_is_for_the_methods_of_a_module_without_forward(start):
    engine = start(WithoutForward(), methods=["compare", "act"], example=sample(0))
    assert engine.proxy().act(sample(1)).tolist() == [0.5, 0.5]
    with pytest.raises(prefetch.InputError, match=r"batched=True"):
        engine.proxy().act(rows(1, 2))
    start.engines[0].warmup(rows(1, 2), method="act")
    assert engine.proxy().act(rows(1, 2)).shape == (2, 2)
    with pytest.raises(AttributeError, match=r"update\(\)"):
        engine.proxy().temperature = 0.1


def test_an_example_that_no_method_takes_raises():
    with pytest.raises(prefetch.ModelError, match="missing 1 required"):
        prefetch.Engine(WithoutForward(), methods=["compare"], example=sample(0))


def test_a_dataclass_attribute_that_would_fall_back_to_its_default_is_refused():
    @dataclasses.dataclass
    class Frame:
        pixels: object
        scale = 1.0

        def __post_init__(self):
            self.scale = 255.0

    with prefetch.Engine(lambda x: Frame(x)) as engine:
        with pytest.raises(prefetch.InputError, match=r"\['scale'\].*init=False"):
            engine.infer(Frame(sample(1)))
        with pytest.raises(prefetch.ModelError, match=r"\['scale'\].*init=False"):
            engine.infer(sample(1))
