"""An update carries all that the answer depends on, and not only the weights."""

import copy
import decimal
import functools
import importlib
import sys
import textwrap
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import prefetch
from tests import zoo
from tests.support import SECRET, output_of, python, until

pytestmark = pytest.mark.filterwarnings("error:prefetch. (?!.*GIL)")
X = zoo.batch(0)


def check(handle, model):
    zoo.assert_same(handle.infer(torch.from_numpy(X), batched=True), zoo.answer(model, X))


CHANGES = {
    "a number": lambda m: setattr(m.config, "clip", (-0.1, 0.1)),
    "a list": lambda m: m.config.gains["out"].reverse(),
    "a tensor": lambda m: m.offset.add_(1),
    "an array": lambda m: m.stats.mean.fill(3),
    "a large array": lambda m: setattr(m.stats, "mean", np.ones((70_000, 4))[5]),
    "a new helper": lambda m: setattr(m, "stats", zoo.RunningStats()),
    "an unregistered module": lambda m: m.helpers[0].bias.data.add_(1),
    "a distribution": lambda m: setattr(m, "prior", torch.distributions.Laplace(m.offset, 2.0)),
    "another layer": lambda m: m.inner.__setitem__(1, nn.Softplus(3)),
    "one more layer": lambda m: m.inner.append(nn.Sigmoid()),
    "one layer fewer": lambda m: m.inner.pop(-1),
}


@pytest.mark.conformance
def test_plain_data_arrives_wherever_it_is(start):
    engine = start(learner := zoo.build("plain_attributes", 0), cache="1MB")
    for change in CHANGES.values():
        before, frozen = copy.deepcopy(learner), engine.frozen()
        change(learner)
        with engine.frozen(learner) as ahead:
            check(ahead, learner)
        check(engine, before)
        engine.update(learner)
        check(engine, learner)
        check(frozen, before)


def test_an_update_is_a_snapshot_and_a_state_dict_carries_no_attributes(start):
    engine = start(first := zoo.build("plain_attributes", 0))
    learner = copy.deepcopy(first)
    engine.update(learner)
    for change in CHANGES.values():
        change(learner)
    check(engine, first)
    engine.update(learner.state_dict())
    check(engine, first)


@pytest.mark.conformance
def test_only_the_owner_sends_what_is_no_data(start):
    class Scaled(zoo.Wrapper):
        scale = decimal.Decimal(1)

        def forward(self, x):
            return self.inner(x) * float(self.scale)

    start(model := Scaled())
    owner, learner = start.engines[0], copy.deepcopy(model)
    changes = {
        "'scale', a Decimal": lambda: setattr(learner, "scale", decimal.Decimal(3)),
        "hooks": lambda: learner.register_forward_hook(lambda _, x, y: y + learner.inner(*x)),
        "a Hook": lambda: learner.inner.register_forward_hook(Hook()),
    }
    with owner.client() as client:
        for message, change in changes.items():
            change()
            with pytest.raises(ValueError, match=f"{message}.*owner, or pass a state dict"):
                client.update(learner)
            owner.update(learner)
            check(client, learner)
            zoo.scramble(learner)
            client.update(learner)
            check(client, learner)


@pytest.mark.conformance
def test_an_attribute_may_become_a_layer_or_a_buffer_and_back(start):
    class Squashed(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * self.gain
            return self.squash(y) if self.squash else y

    def plain():
        (model := Squashed(4, 4)).gain, model.squash = 2.0, None
        return model

    engine, learner = start(plain()), plain()
    del learner.gain
    learner.register_buffer("gain", torch.tensor(3.0), persistent=False)
    learner.squash = nn.Tanh()
    for each in learner, plain():
        engine.update(each)
        check(engine, each)


class Delegating:
    """As stable-baselines3's `VecNormalize`, a copy of which can't be copied."""

    def __init__(self, env, mean):
        self.env, self.mean = env, mean

    def __getattr__(self, name):
        return getattr(self.env, name)

    def __getstate__(self):
        return {"mean": self.mean}

    def __setstate__(self, state):
        vars(self).update(state)


def test_a_helper_that_can_be_copied_only_once():
    class Normalised(nn.Linear):
        def forward(self, x):
            return super().forward(x - self.normaliser.mean)

    (learner := Normalised(4, 4)).normaliser = Delegating("an environment", 0.0)
    with prefetch.Engine(learner) as engine:
        learner.normaliser.mean = 5.0
        engine.update(learner)
        check(engine, learner)


class Hook(zoo.RunningStats):
    def __call__(self, module, args, output):
        return super().__call__(output)


class Agent(nn.Linear):
    """As many a DQN: it holds its optimiser, its replay buffer and its log."""

    def __init__(self):
        super().__init__(4, 4)
        self.optimiser, self.replay = torch.optim.Adam(self.parameters()), Untouchable()
        self.rng, self.device = np.random.default_rng(0), "cpu"

    def remember(self, step):
        self.replay.append(step)

    def noise(self, x):
        return x * 0 + self.rng.normal()


class Untouchable(list):
    def __iter__(self):
        assert not self, "an update has read the replay buffer"
        return super().__iter__()


def test_what_no_pass_reads_stays_behind(start):
    engine = start(Agent(), methods=["noise"])
    (learner := Agent()).remember(X)
    learner.log = threading.Lock()
    noises = set()
    for _ in range(3):
        engine.update(learner)
        noises.add(float(engine.proxy().noise(np.float64(1))))
    check(engine, learner)
    assert len(noises) == 3  # with the learner's generator, each update would repeat the draws


def test_an_attribute_that_is_named_only_by_a_helper_or_a_string_is_read(start):
    def table_of(module):
        return module.first.values

    class Indirect(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.which = "chosen"
            for name in "first", "bank_0", "chosen", "by_forward":
                setattr(self, name, types.SimpleNamespace(values=torch.full((4,), value)))

        def forward(self, x):
            others = getattr(self, f"bank_{len(x) // 9}"), getattr(self, self.which)
            return x + table_of(self) + sum(other.values for other in others)

    engine = start(Indirect(1.0), forward=lambda model, x: model(x) + model.by_forward.values)
    engine.update(Indirect(2.0))
    assert engine.infer(np.zeros(4)).tolist() == [8] * 4


class Dispatching(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.stats, self.mode, self.out = zoo.RunningStats(), "normalised", torch.float32
        if way == "hook":
            self.register_forward_pre_hook(self.before)
        ways = {"method": self.as_normalised, "table": {"x": self.as_normalised}}
        self.way = (ways | {"partial": functools.partial(self.as_normalised)}).get(way, way)

    def as_normalised(self, x):
        return self.stats(x)

    def before(self, _, args):
        return self.as_normalised(*args)

    def forward(self, x):
        if self.way == "prefix":
            return getattr(self, f"as_{self.mode}")(x)
        call = self.way["x"] if type(self.way) is dict else self.way
        return (call(x) if callable(call) else x).to(self.out)


@pytest.mark.parametrize("way", ["method", "table", "partial", "hook", "prefix", "argument"])
def test_an_attribute_whose_reader_is_reached_indirectly_is_read(start, way):
    def by_argument(model, x, name="as_normalised".upper()):  # noqa: B008
        return getattr(model, name.lower())(x)

    forward = by_argument if way == "argument" else None
    engine, learner = start(Dispatching(way), forward=forward), Dispatching(way)
    learner.out = torch.float64
    engine.update(learner)
    x = torch.from_numpy(X)
    zoo.assert_same(engine.infer(x, batched=True), (forward or nn.Module.__call__)(learner, x))


def test_a_table_that_was_derived_from_the_old_weights_goes(start):
    class Lazy(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "table"):
                self.table = self.weight.exp()
            return x @ self.table

    engine = start(Lazy(4, 4))
    engine.infer(X[0])
    engine.update(learner := Lazy(4, 4))
    check(engine, learner)


def test_a_learner_with_more_heads_gives_what_the_two_have_in_common(start):
    engine, learner = start(zoo.build("tempered", 0)), zoo.build("tempered", 1)
    learner.critic = nn.Linear(4, 1)
    engine.update(learner, strict=False)
    check(engine, learner)


def test_an_adopted_module_is_changed_in_place():
    model, learner = zoo.build("plain_attributes", 0), zoo.build("plain_attributes", 1)
    with prefetch.Engine(model, copy=False) as engine:
        engine.update(learner)
        check(engine, learner)
        zoo.assert_same(zoo.answer(model, X), zoo.answer(learner, X))


def test_a_module_in_eval_mode_keeps_its_layers_modes(start):
    def answers():
        return len({engine.infer(X[0]).tobytes() for _ in range(9)})

    (learner := zoo.mlp().eval())[2].train()
    engine = start(learner)
    seen = [answers() > 1]
    for change in learner.train, learner.eval, learner[2].train:
        change()
        engine.update(learner)
        seen.append(answers() > 1)
    assert seen == [True, False, False, True]


def test_compiled_code_never_answers_with_an_old_number():
    options = {"compile": {"backend": "aot_eager"}, "example": X[0], "max_batch": 3}
    with prefetch.Engine(learner := zoo.build("tempered", 0), device="cpu", **options) as engine:
        learner.steps = 1000  # which no pass reads
        engine.update(learner)
        learner.temperature = 0.1
        with pytest.warns(RuntimeWarning, match="changed 'temperature'.*in a buffer"):
            engine.update(learner)
        check(engine, learner)


# ---- The program around the model

SETTINGS = """
import types, torch
SCALE, OPTIONS = 1.0, types.SimpleNamespace(shift=0.0)
class Net(torch.nn.Linear):
    power = 1
    def forward(self, x):
        return (super().forward(x / SCALE) + OPTIONS.shift) ** self.power
"""


@pytest.mark.parametrize(
    "start", ["isolated", pytest.param("ray", marks=pytest.mark.ray)], indirect=True
)
@pytest.mark.quick_on("isolated", "ray")
def test_another_process_follows_the_programs_settings_and_closures(start, tmp_path, monkeypatch):
    (tmp_path / "my_settings.py").write_text(SETTINGS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_settings", raising=False)
    settings, gains = importlib.import_module("my_settings"), [1.0]
    settings.SCALE, first = 255.0, settings.Net(4, 4)
    engine = start(first, forward=lambda _, x: first(x) * gains[0])
    check(engine, first)
    settings.SCALE, settings.OPTIONS.shift, settings.Net.power, gains[0] = 2.0, 1.0, 2, -1.0
    engine.update(learner := settings.Net(4, 4))
    zoo.assert_same(-engine.infer(torch.from_numpy(X), batched=True), zoo.answer(learner, X))


GLOBALS = """
import argparse, dataclasses, numpy, torch
@dataclasses.dataclass
class Flags:
    sign: int = 1
SCALE, ARGS, CONFIG, FLAGS = 1.0, argparse.Namespace(shift=0.0, seed=0), {"gain": 1.0}, Flags()
RANK, DEVICE, LOG, CALLS, STATS, MEAN = 0, "cpu", [], 0, {"rows": 0}, numpy.zeros(4, "f")
def scaled(x):
    global CALLS
    CALLS += 1
    LOG.append(len(x))
    STATS["rows"] += len(x)
    return (x.to(DEVICE).exp().log() - torch.from_numpy(MEAN)) / SCALE
class Net(torch.nn.Linear):
    power = 1
    @torch.no_grad()
    def forward(self, x):
        y = super().forward(scaled(x)) + ARGS.shift
        return y**self.power * CONFIG["gain"] * FLAGS.sign
    def log(self):
        return RANK
"""


def test_a_clients_update_is_refused_if_a_global_that_a_pass_reads_differs(tmp_path, monkeypatch):
    (tmp_path / "my_globals.py").write_text(GLOBALS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_globals", raising=False)
    own = importlib.import_module("my_globals")
    changes = {
        "SCALE in scaled": lambda: setattr(own, "SCALE", 2.0),
        "ARGS.shift in Net.forward": lambda: setattr(own.ARGS, "shift", 1.0),
        "CONFIG.gain in Net.forward": lambda: own.CONFIG.update(gain=3.0),
        "FLAGS.sign in Net.forward": lambda: setattr(own.FLAGS, "sign", -1),
        "Net.power": lambda: setattr(own.Net, "power", 2),
    }
    with prefetch.Engine(own.Net(4, 4), isolate=True) as engine, engine.client() as client:
        for name, change in changes.items():
            change()
            with pytest.raises(ValueError, match=f"engine's for '{name}'. A client can't"):
                client.update(own.Net(4, 4))
            engine.update(own.Net(4, 4))
            client.infer(X[0])
            # None of these is a setting of a pass.
            own.RANK = own.ARGS.seed = own.CONFIG["seed"] = engine.version
            own.DEVICE = f"cpu:{engine.version}"
            client.update(learner := own.Net(4, 4))
            check(client, learner)
        own.MEAN += 1
        with pytest.raises(ValueError, match="'MEAN in scaled'"):
            client.update(learner)


SPAWNS_A_LEARNER = """
import multiprocessing, torch, prefetch
HEAT = 1.0
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) / HEAT
def learn(client):
    global HEAT
    print(client.update(Net(4, 4)))
    HEAT = 0.5
    try:
        client.update(Net(4, 4))
    except ValueError as error:
        print("HEAT" in str(error))
if __name__ == "__main__":
    with prefetch.Engine(Net(4, 4)) as engine:
        child = multiprocessing.get_context("spawn").Process(target=learn, args=[engine.client()])
        child.start(), child.join()
"""


@pytest.mark.slow
def test_a_spawned_learners_globals_are_compared_too(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNS_A_LEARNER)
    code = "import runpy; runpy.run_path('train.py', run_name='__main__')"
    assert output_of(python(code, cwd=tmp_path)) == "1\nTrue\n"


def test_a_scripts_cached_functions_and_sets_travel():
    code = """
        import functools, torch, prefetch
        @functools.lru_cache(8)
        def power(n):
            return 2 * power(n - 1) if n else 1
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.names = frozenset("abcdefghij")  # in another order in each process
            @functools.cached_property
            def count(self):
                return len(self.names)
            def forward(self, x):
                return x * power(3) + self.count
        with prefetch.Engine(Net(), isolate=True) as engine, engine.client() as client:
            client.update(Net())
            engine.update(Net())
            print(engine.infer(4))
    """
    assert output_of(python(textwrap.dedent(code))) == "42\n"


STARTS_AT_IMPORT = """
import os, torch, prefetch
os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "x"
assert len(os.environ["DEPTH"]) < 3, "the fuse"
class Double(torch.nn.Module):
    def forward(self, x):
        return 2 * x
def build():
    import service
    return Double()
engine = prefetch.Engine({}, isolate=True)
"""


def test_a_module_that_starts_an_engine_at_import_is_not_imported_again(tmp_path):
    (tmp_path / "service.py").write_text(STARTS_AT_IMPORT.format("Double()"))
    code = "import service as s; s.engine.update(s.Double()); print(s.engine.infer(21))"
    assert output_of(python(code, cwd=tmp_path)) == "42\n"


@pytest.mark.slow
def test_a_factory_that_imports_such_a_module_is_stopped(tmp_path):
    (tmp_path / "service.py").write_text(STARTS_AT_IMPORT.format("factory=build"))
    code = """
        try:
            import service
        except Exception as error:
            print(error)
    """
    assert "starts another such engine" in output_of(python(textwrap.dedent(code), cwd=tmp_path))


# ---- Clients of a named address


def test_a_key_belongs_to_its_connection():
    with prefetch.Engine(lambda x: x * 2, cache="1MB") as engine:
        address = engine.serve("tcp://127.0.0.1:0", secret=SECRET).address
        for value in 1, 5:
            with prefetch.connect(address, secret=SECRET) as client:
                answers = [client.infer(value, key=0), client.infer(9, key=0), client.infer(7)]
                assert answers == [2 * value, 2 * value, 14]
        assert engine.stats().hits == 3


def test_a_client_whose_update_was_lost_in_a_restart_must_update_again(tmp_path):
    model, learner, path = zoo.mlp(), zoo.mlp(), tmp_path / "engine"
    with prefetch.Engine(model) as engine:
        engine.serve(path, allow_update=True)
        trainer, actor = prefetch.connect(path), prefetch.connect(path)
        trainer.update(learner)
    with prefetch.Engine(model) as engine, trainer, actor:
        until(lambda: "reconnecting" in repr(trainer) and "reconnecting" in repr(actor))
        engine.serve(path, allow_update=True)
        until(lambda: "reconnecting" not in repr(trainer) + repr(actor))
        check(actor, model)
        with pytest.raises(prefetch.BrokenError, match="lost this client's last update"):
            trainer.infer(X[0])
        trainer.update(learner)
        check(trainer, learner)
