"""A call gets what the model itself would give it, whatever the model does with its rows."""

import collections
import copy
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import prefetch
from tests import zoo
from tests.support import PATIENCE, Probe, is_a_check, sample, until, weights

pytestmark = [
    pytest.mark.filterwarnings("ignore:prefetch. the (model|method)"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantiz.*:UserWarning"),
]
X = torch.from_numpy(zoo.batch(0, 12))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def one_by_one(model, rows):
    return [model(row[None])[0] for row in rows]


# ---- Rows that depend on each other


def centred(x):
    return x - x.mean(0)


@pytest.mark.conformance
@pytest.mark.parametrize("cache", [0, "1MB"])
def test_a_model_that_mixes_rows_gets_each_call_alone_and_whole(start, cache):
    engine = start(centred, max_batch=4, cache=cache)
    for _ in range(2):
        assert_close(engine.infer(X, batched=True), centred(X))
        assert_close(engine.infer_many(X), one_by_one(centred, X))
        assert_close([x.result() for x in list(map(engine.submit, X))], one_by_one(centred, X))
        assert_close(list(engine.stream(X)), one_by_one(centred, X))
        assert_close(list(engine.stream([X, -X], batched=True)), [centred(X), centred(-X)])
    assert engine.stats().pending == 0


@pytest.mark.parametrize("cache", [0, "1MB"])
@pytest.mark.parametrize("max_batch", [1, 4])
def test_equal_rows_do_not_pass_for_proof(cache, max_batch):
    late = torch.cat([X[:1].expand(9, -1), X[1:2]])
    with prefetch.Engine(centred, max_batch=max_batch, cache=cache, example=X[0]) as engine:
        engine.infer_many(late[:9])
        assert_close(engine.infer(late, batched=True), centred(late))


def test_rows_that_get_the_same_answer_do_not_pass_for_proof():
    def model(x):
        return centred(x[:, :1])

    x = X[:3].clone()
    x[1, 0] = x[0, 0]
    with prefetch.Engine(model) as engine:
        assert_close(engine.infer_many(x), one_by_one(model, x))


def test_mixing_that_a_choice_or_a_draw_hides_is_found():
    def choose(x):
        return (x + 1e-2 * x.mean(0)).argmax(1)

    def draw(x):
        return torch.multinomial(centred(x).softmax(1), 1)

    for model in choose, draw:
        with prefetch.Engine(model, example=X[0]) as engine:
            engine.infer_many(X)
            assert engine.stats().batches == len(X)


def test_mixing_that_only_an_update_brings_is_found():
    class Head(nn.Linear):
        mixes = True

        def forward(self, x):
            return centred(super().forward(x)) if self.mixes else super().forward(x)

    silent, unmixed, learner = Head(4, 4), Head(4, 4), Head(4, 4)
    nn.init.zeros_(silent.weight), nn.init.zeros_(silent.bias)
    unmixed.mixes, learner.mixes = False, True
    for first in silent, unmixed:
        with prefetch.Engine(first) as engine:
            engine.infer_many(X)
            engine.update(learner)
            assert_close(engine.infer_many(X), one_by_one(learner, X))


@pytest.mark.parametrize("start_at", [0, 1e-5])
def test_a_mixing_branch_that_starts_small_is_found_once_it_has_grown(start_at):
    class Gated(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = nn.Parameter(torch.full((4,), float(scale)))

        def forward(self, x):
            return x + self.scale * x.mean(0)

    with prefetch.Engine(Gated(start_at)) as engine:
        engine.infer_many(X)
        engine.update(learner := Gated(1))
        assert_close(engine.infer_many(X), one_by_one(learner, X))


def test_faint_mixing_that_only_one_of_two_rows_shows_is_found_once_it_has_grown():
    class Lagged(nn.Linear):
        def forward(self, x):
            return x + self.weight * (x.cumsum(0) - x)[:, :1]

    def build(weight):
        nn.init.constant_((model := Lagged(1, 1)).weight, weight)
        return model

    with prefetch.Engine(build(1e-5)) as engine:
        engine.infer_many(X)
        engine.update(learner := build(1))
        assert_close(engine.infer_many(X), one_by_one(learner, X))


@pytest.mark.parametrize(("off", "on"), [(0.0, 0.5), (0, 1), ("none", "mean"), (False, True)])
def test_mixing_that_a_constant_switches_on_is_found(off, on):
    def model(x, baseline):
        return centred(x) if baseline == on else x

    with prefetch.Engine(model, max_batch=4) as engine:
        for value in off, on:
            assert_close(engine.proxy(batched=True)(X, value), model(X, value))


def test_mixing_that_an_attribute_switches_on_by_leaving_zero_is_found():
    class Baseline(nn.Module):
        def forward(self, x):
            return x - self.weight * x.mean(0)

    (learner := Baseline()).weight = 0.0
    with prefetch.Engine(learner) as engine:
        engine.infer_many(X)
        learner.weight = 0.5
        engine.update(learner)
        assert_close(engine.infer_many(X), one_by_one(learner, X))


def test_only_the_method_that_mixes_is_slowed():
    methods = {"mixes": lambda model, x: centred(model(x))}
    with prefetch.Engine(nn.Linear(4, 4), methods=methods) as engine:
        with pytest.warns(RuntimeWarning, match="'mixes' gives a row another answer") as caught:
            engine.method("mixes").infer_many(X)
            until(lambda: caught.list)
        engine.infer_many(X)
        assert (len(caught), engine.stats().batches) == (1, len(X) + 1)


@pytest.mark.conformance
def test_sessions_of_a_model_that_mixes_rows(start):
    engine = start(lambda x, state: (centred(x) + state, state + x), max_batch=8)
    with engine.session(torch.zeros(8, 4), batched=True) as session:
        assert_close(
            [session.step(X[:8]) for _ in range(2)], [centred(X[:8]) + n * X[:8] for n in (0, 1)]
        )
    with pytest.raises(ValueError, match="raise max_batch"):
        engine.session(torch.zeros(12, 4), batched=True).step(X)


def test_a_model_that_takes_only_whole_calls():
    def in_threes(x):
        return x.view(-1, 3, 4).cumsum(1).view(-1, 4)

    advice = pytest.warns(RuntimeWarning, match="belong together one sample")
    with prefetch.Engine(in_threes, max_batch=4) as engine, advice as caught:
        assert_close(engine.infer(X, batched=True), in_threes(X))
        until(lambda: caught.list)
    assert_batched(lambda x: in_threes(x).view_as(x), X.view(4, 3, 4))


@pytest.mark.conformance
def test_an_argument_that_all_rows_share(start):
    engine = start(lambda images, labels: images @ labels.T, max_batch=4, cache="1MB")
    for images, labels in (X[:1], X[:3]), (X, X), (X[:2], X[:2]):
        assert_close(engine.proxy(batched=True)(images, labels), images @ labels.T)


def test_a_recurrent_predict_is_told_of_sessions_and_works_in_one():
    def predict(lstm, obs, state=None):
        """As stable-baselines3's, whose state is arrays with the rows at axis 1."""
        y, state = lstm(obs[None], state)
        return y[0].numpy(), tuple(leaf.numpy() for leaf in state)

    lstm, zeros = nn.LSTM(4, 3), torch.zeros(1, 3)
    with prefetch.Engine(lstm, forward=predict, device="cpu") as engine:
        with pytest.warns(RuntimeWarning, match="belongs in a session, with axis=1") as caught:
            engine.warmup(X[0])
        assert "ragged" not in str(caught[0].message)
        with engine.session((zeros, zeros), axis=1) as session:
            assert_close(torch.stack([session.step(x) for x in X]), lstm(X)[0])


# ---- State inside the model


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.memory = nn.GRUCell(4, 4), None

    def forward(self, x):
        self.memory = self.cell(x, self.memory)
        return self.memory


@pytest.mark.conformance
def test_a_model_that_keeps_state_sees_each_call_once_and_in_order(start):
    engine, direct = start(model := Remembering(), example=X[0], cache="1MB"), copy.deepcopy(model)
    futures = list(map(engine.submit, X))
    later = engine.infer_many(X)
    # The values show the order of the passes. On Ray, their replies may overtake each other.
    earlier = [future.result(PATIENCE) for future in futures]
    assert_close([*earlier, *later], one_by_one(direct, [*X, *X]))
    stream = engine.stream(X)
    assert_close([next(stream) for _ in range(3)], one_by_one(direct, X[:3]))
    direct.cell.bias_hh += 1
    engine.update(direct.state_dict())
    until(lambda: stream.ready)
    assert_close([next(stream) for _ in range(3)], one_by_one(direct, X[3:6]))
    stream.close()
    assert_close(engine.infer(X[0]), direct(X[:1])[0])


def test_several_replicas_keep_one_state():
    direct = copy.deepcopy(model := Remembering())
    with prefetch.Engine(model, device=["cpu", "cpu"]) as engine:
        futures = list(map(engine.submit, X))
        assert_close([future.result() for future in futures], one_by_one(direct, X))


@pytest.mark.parametrize("attempt", range(4))  # which replica gets the first call is chance
def test_a_call_that_one_replica_is_still_checking_is_not_overtaken(attempt):
    arrived, opened = threading.Event(), threading.Event()

    def forward(model, x):
        if x[0].equal(X[0]):
            arrived.set(), opened.wait()
        return model(x)

    direct = copy.deepcopy(model := Remembering())
    with prefetch.Engine(model, forward=forward, device=["cpu", "cpu"]) as engine:
        try:
            with pytest.warns(RuntimeWarning, match="keeps state") as caught:
                futures = [engine.submit(X[0])]
                arrived.wait()
                futures += map(engine.submit, X[1:])
                until(lambda: caught.list)
        finally:
            opened.set()
        assert_close([future.result() for future in futures], one_by_one(direct, X))


def test_a_lone_caller_stays_on_one_replica():
    def model(x):
        return x * 0 + threading.get_native_id()

    with prefetch.Engine(model, device=["cpu", "cpu"], check=False) as engine:
        threads = {int(engine.infer(0)) for _ in range(200)}
    assert len(threads) == 1


@pytest.mark.conformance
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_frozen_handle_has_a_state_of_its_own(start, calls_before):
    engine = start(live := Remembering())
    assert_close(engine.infer_many(X[:calls_before]), one_by_one(live, X[:calls_before]))
    with engine.frozen() as handle:
        frozen = copy.deepcopy(live)
        for x in X[:3]:
            assert_close(engine.infer(x), live(x[None])[0])
            assert_close(handle.infer(-x), frozen(-x[None])[0])
        with pytest.raises(ValueError, match=r"would share; make each with frozen\(module\)"):
            engine.frozen()
        assert_close(handle.infer(X[0]), frozen(X[:1])[0])


def test_two_frozen_handles_that_turn_out_to_share_a_state_are_refused():
    with prefetch.Engine(Remembering()) as engine:
        for handle in [engine.frozen(), engine.frozen()]:
            with pytest.raises(ValueError, match="would share"):
                handle.infer(X[0])


def in_a_closure():
    frames = collections.deque(maxlen=3)
    return lambda x: frames.append(x) or sum(frames)


def in_a_variable():
    total = 0

    def model(x):
        nonlocal total
        total = total + x
        return total

    return model


def in_a_global():
    scope = {"__name__": "__main__", "total": 0}
    exec("def model(x):\n global total\n total = total + x\n return total", scope)
    return scope["model"]


class InAnAgent:
    def __init__(self):
        self.lock, self.total = threading.Lock(), np.zeros(4, np.float32)

    def __call__(self, x):
        with self.lock:
            self.total += x.numpy().sum(0)
            return x + torch.from_numpy(self.total)


class InAParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return x + self.total.add_(x.sum(0))


class InACount(nn.Module):
    """Zeros change its count, and not yet its answers."""

    def __init__(self):
        super().__init__()
        self.total, self.count = torch.zeros(4), 1

    def forward(self, x):
        self.total, self.count = self.total + x.sum(0), self.count + len(x)
        return x - self.total / self.count


@pytest.mark.parametrize(
    "make", [in_a_closure, in_a_variable, in_a_global, InAnAgent, InAParameter, InACount]
)
@pytest.mark.parametrize("example", [None, torch.zeros(4), X[5]], ids=["none", "zeros", "row"])
def test_no_pass_of_the_engines_own_changes_the_state(make, example):
    with prefetch.Engine(make(), example=example) as engine:
        assert engine.infer(X[:0], batched=True).shape == (0, 4)
        assert_close(engine.infer_many(X), one_by_one(make(), X))


class Smoothing(nn.Module):
    """A row that is repeated is a fixed point of its state."""

    previous = None

    def forward(self, x):
        self.previous = x if self.previous is None else 0.9 * self.previous + 0.1 * x
        return self.previous


class FromTheFirstRow(nn.Module):
    origin = None

    def forward(self, x):
        self.origin = x[:1].clone() if self.origin is None else self.origin
        return x - self.origin


@pytest.mark.parametrize("example", [None, X[5]], ids=["none", "row"])
@pytest.mark.parametrize("lone_calls", [0, 2])
def test_state_that_one_row_does_not_show(example, lone_calls):
    with prefetch.Engine(Smoothing(), example=example) as engine:
        got = list(map(engine.infer, X[:lone_calls]))
        for y in engine.stream(X[lone_calls:]):
            got.append(y)
            engine.update({})
    assert_close(got, one_by_one(Smoothing(), X))


RESETS = {
    "a mask": lambda h, starts: h * ~starts[:, None],
    "where": lambda h, starts: torch.where(starts[:, None], 0, h),
    "in place": lambda h, starts: h.index_put_((starts,), torch.zeros(())),
}


@pytest.mark.parametrize("reset", RESETS)
def test_state_that_the_first_call_resets(reset):
    class Episodic(Remembering):
        def forward(self, x, starts):
            if self.memory is not None:
                self.memory = RESETS[reset](self.memory, starts)
            return super().forward(x).clone()

    with prefetch.Engine(direct := Episodic(), max_batch=4) as engine:
        for step in range(3):
            call = X + step, torch.full((len(X),), step == 0)
            assert_close(engine.proxy(batched=True)(*call), direct(*call))


class RepeatingActions(nn.Module):
    steps = 0

    def forward(self, x):
        self.action = self.action if self.steps % 3 else x.tanh()
        self.steps += 1
        return self.action


class Annealing(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += len(x)
        return x / (1 - self.steps / 1e6)


class StackingFrames(nn.Module):
    frames = None

    def forward(self, x):
        self.frames = x.expand(3, -1, -1) if self.frames is None else self.frames
        self.frames = self.frames.roll(-1, 0)
        self.frames[-1] = x
        return self.frames.mean(0)


def test_a_buffer_that_a_pass_fills_only_in_part_is_state():
    with prefetch.Engine(StackingFrames()) as engine, pytest.warns(match="keeps state"):
        engine.warmup(X[0])


@pytest.mark.parametrize("make", [RepeatingActions, Annealing])
def test_state_that_two_equal_calls_hardly_show(make):
    with prefetch.Engine(direct := make(), max_batch=4, cache="1MB") as engine:
        for x in [X, -X] * 4:
            assert_close(engine.infer(x, batched=True), direct(x), atol=0, rtol=0)


def test_warm_up_leaves_nothing_of_the_example_in_the_model():
    with prefetch.Engine(FromTheFirstRow(), example=X[5]) as engine:
        assert_close(list(map(engine.infer, X)), one_by_one(FromTheFirstRow(), X))


@pytest.mark.parametrize("other_kinds_of_call", [0, 10])
def test_a_method_that_sets_what_another_reads(other_kinds_of_call):
    class Seeking(nn.Module):
        goal = 0

        def aim(self, goal):
            self.goal = goal.clone()
            return goal

        def forward(self, x, **switches):
            return x if switches else self.goal - x

    with prefetch.Engine(Seeking(), methods=["aim"], cache="1MB") as engine:
        engine.proxy().aim(X[1])
        for number in range(other_kinds_of_call):
            engine.proxy()(X[0], **{f"switch{number}": True})
        for goal in X[1], X[2], X[1]:
            engine.proxy().aim(goal)
            assert_close(engine.infer(X[0]), goal - X[0])


@pytest.mark.parametrize("make", [InACount, Smoothing])
def test_compiling_leaves_the_state_as_it_was(make):
    options = {"compile": {"backend": "eager"}, "example": torch.zeros(4), "max_batch": 3}
    with prefetch.Engine(make(), **options) as engine:
        assert_close(engine.infer_many(X[:3]), one_by_one(make(), X[:3]))


def test_compiling_leaves_an_adopted_module_its_own_tensors():
    total = (model := InACount()).total
    prefetch.Engine(
        model, copy=False, compile={"backend": "eager"}, example=torch.zeros(4), max_batch=1
    ).close()
    assert model.total is total and model.count == 1


# ---- Draws


def explores(x):
    return x + torch.randn_like(x)


GENERATOR = np.random.default_rng(0)


class FromAGlobal(nn.Module):
    def forward(self, x):
        return x + (GENERATOR.uniform() < 1e-3)


class FromItsClass(nn.Module):
    rng = random.Random(0)

    def forward(self, x):
        return x + (self.rng.uniform(0, 1) < 1e-3)


NOISES = {
    "torch": explores,
    "numpy": lambda x: x + torch.from_numpy(np.random.normal(size=x.shape)).float(),
    "a generator": lambda x: x + torch.from_numpy(GENERATOR.normal(size=x.shape)).float(),
    "a new generator": lambda x: x + np.random.default_rng().normal(),
    "seldom": lambda x: x + (random.random() < 0.05),
    "seldom, from a global": FromAGlobal(),
    "seldom, from a class's attribute": FromItsClass(),
}


@pytest.mark.parametrize("name", NOISES)
def test_a_model_that_draws_shares_batches_but_no_results(name):
    with prefetch.Engine(NOISES[name], cache="1MB", example=X[0]) as engine:
        for _ in range(3):
            engine.infer_many([*X, *X])
        engine.prefetch(X[0])
        stats = engine.stats()
    assert (stats.rows, stats.batches, stats.hits) == (72, 3, 0)


@pytest.mark.conformance
def test_draws_are_told_apart_by_constants_and_found_after_an_update(start):
    class Dqn(nn.Module):
        epsilon = 0.0

        def forward(self, x, greedy=False, heat=0.0):
            return x if greedy or not self.epsilon + heat else explores(x)

    def answers(**constants):
        return len({float(engine.proxy()(X[0], **constants)[0]) for _ in range(4)})

    engine = start(learner := Dqn(), cache="1MB")
    assert [answers(), answers(heat=0.0), answers(heat=1.0)] == [1, 1, 4]
    learner.epsilon = 0.5
    engine.update(learner)
    before = engine.stats().hits
    assert [answers(), answers(greedy=True), engine.stats().hits - before] == [4, 1, 3]


def test_another_threads_draws_are_not_taken_for_the_models():
    asked, done = threading.Semaphore(0), threading.Semaphore(0)

    def consumer():
        while asked.acquire() and not stopped:
            random.random(), np.random.rand()
            done.release()

    def model(x):
        asked.release(), done.acquire()
        return x * 2

    stopped, thread = False, threading.Thread(target=consumer)
    thread.start()
    try:
        with prefetch.Engine(model, cache="1MB") as engine:
            engine.infer_many(X), engine.infer_many(X)
            assert engine.stats().hits == len(X)
    finally:
        stopped = True
        asked.release()


def test_the_checks_use_up_none_of_a_seeded_programs_draws():
    own = torch.Generator()

    def model(x):
        noise = (
            torch.randn(x.shape) + torch.rand(x.shape, generator=own) + torch.randint(9, x.shape)
        )
        noise += torch.poisson(x, generator=own)
        choice = torch.distributions.Categorical(logits=x).sample()
        return torch.normal(x + noise, 1.0) + torch.distributions.Beta(x, x).sample(), choice

    def seeded(call):
        torch.manual_seed(1)
        own.manual_seed(2)
        return [call(torch.full((1, 5), float(n))) for n in (1, 2, 3)]

    with prefetch.Engine(model, device="cpu") as engine:
        torch.testing.assert_close(seeded(engine.proxy(batched=True)), seeded(model))


def test_drawing_until_the_outcome_is_liked_ends():
    def legal_action(x):
        while not (action := torch.randint(3, (len(x),))).all():
            pass
        return action

    with prefetch.Engine(legal_action) as engine:
        assert engine.infer(X[0]) in (1, 2)


# ---- Floats


NOW = 1_800_000_000.0


@pytest.mark.conformance
@pytest.mark.parametrize("check", [True, False])
def test_only_the_leaves_that_the_model_raises_on_are_cast(start, check):
    def forward(net, obs):
        return net(obs["x"]), obs["time"] - NOW

    engine = start(net := nn.Linear(4, 2), forward=forward, check=check)
    y, age = engine.infer({"x": X.double(), "time": NOW + X[:, 0].double()}, batched=True)
    assert_close((y, age), (net(X), X[:, 0].double()), atol=1e-5, rtol=0)


def test_float64_meets_a_model_that_is_partly_in_half_precision():
    def forward(net, x, t):
        return net[0](x).float() + net[1](t.float())

    net, t = nn.ModuleList([nn.Linear(4, 2).bfloat16(), nn.Linear(1, 2)]), X[:, :1] + 999
    with prefetch.Engine(net, forward=forward) as engine:
        got = engine.proxy(batched=True)(X.double(), t.double())
    assert_close(got, forward(net, X.bfloat16(), t))


def test_a_bad_first_sample_gets_its_own_error_and_not_one_about_dtypes():
    def forward(net, x):
        y = net(x)
        assert not y.isnan().any(), "NaN"
        return y

    with prefetch.Engine(nn.Linear(4, 2), forward=forward) as engine:
        with pytest.raises(prefetch.ModelError, match="NaN"):
            engine.infer(np.full(4, np.nan))
        assert engine.infer(np.ones(4)).dtype == np.float32


# ---- Padding


class Text(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.words, self.gru = nn.Embedding(20, 4), nn.GRU(4, 4, batch_first=True)
        self.pool, self.lengths = pool, []

    def forward(self, ids, mask):
        self.lengths.append(ids.shape[1])
        return self.pool(self.gru(self.words(ids))[0], mask[..., None])


POOLS = {
    "masked": lambda x, mask: (x * mask).sum(1) / mask.sum(1),
    "causal": lambda x, mask: x,
    "unmasked": lambda x, mask: x.mean(1),
    "last": lambda x, mask: x[:, -1],
}


def texts(*lengths):
    return [prefetch.args(torch.randint(1, 20, (n,)), torch.ones(n)) for n in lengths]


@pytest.mark.conformance
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_never_shows(start, pool, side):
    engine = start(model := Text(POOLS[pool]), pad={"0": 0, "1": 0}, pad_side=side, cache="1MB")
    samples = texts(15, 16, 3, 9, 9, 20, 17, 1)
    expected = [model(*[x[None] for x in each.positional])[0] for each in samples]
    assert_close(engine.infer_many(samples), expected)
    assert_close(list(engine.stream(samples)), expected)


def test_filler_that_shows_only_after_training_is_found():
    class Leaky(nn.Linear):
        def forward(self, x):
            return x[:, :1] + self.weight[0] * x.mean(1, keepdim=True)

    nn.init.constant_((learner := Leaky(1, 1)).weight, 1e-6)
    samples = [X[start:, 0] for start in (9, 0, 5)]
    with prefetch.Engine(learner, pad=0) as engine:
        engine.infer_many(samples)
        learner.weight.fill_(1)
        engine.update(learner)
        assert_close(engine.infer_many(samples), one_by_one(learner, samples))


def test_filler_that_shows_only_past_some_length_is_found():
    def stretching(x):
        return x * max(1, x.shape[1] / 20)

    with prefetch.Engine(stretching, pad=0) as engine:
        for lengths in (3, 9, 16), (18, 24):
            samples = [torch.ones(n) for n in lengths]
            assert_close(engine.infer_many(samples), one_by_one(stretching, samples))


def test_a_batch_is_padded_only_to_its_longest_text(gate):
    model = nn.ModuleList([Text(POOLS["masked"]), Probe(gate)])
    methods = {"text": lambda both, *text: both[0](*text)}
    options = {"methods": methods, "pad": {"1": 0, "0": 0}, "copy": False, "device": "cpu"}
    with prefetch.Engine(model, forward=lambda both, x: both[1](x), **options) as engine:
        engine.method("text").infer(*texts(4))
        gate.occupy(engine)
        futures = list(map(engine.method("text").submit, texts(3, 7, 5)))
        gate.open()
        assert len([future.result() for future in futures]) == 3
    assert model[0].lengths == [4, 7]


# ---- No false alarms


def sampled(net, x):
    choice = torch.distributions.Categorical(logits=net(x))
    noise = torch.distributions.Dirichlet(net(x).exp()), torch.distributions.Bernoulli(logits=x)
    drawn = [each.sample() for each in (choice, *noise)]
    return drawn, [each.log_prob(y) for each, y in zip((choice, *noise), drawn, strict=True)]


ORDINARY = {
    "autocast": {"autocast": torch.bfloat16},
    "a choice in half precision": {
        "autocast": torch.bfloat16,
        "forward": lambda f, x: f(x).argmax(1),
    },
    "sampled actions": {"forward": sampled},
    "Gaussian actions": {"forward": lambda f, x: torch.distributions.Normal(f(x), 1).sample()},
    "NumPy noise": {"forward": lambda f, x: NOISES["numpy"](f(x))},
    "a coin": {"forward": lambda f, x: torch.from_numpy(np.random.rand(len(x)) < 0.5)},
    "twin critics": {"forward": lambda f, x: torch.stack([f(x), f(-x)]).max(0).values},
    "NaN": {"forward": lambda f, x: (f(x).log(), f(x) / 0)},
    "squeezed": {"forward": lambda f, x: (f(x)[:, :1].squeeze(), f(x).squeeze())},
    "square": {"forward": lambda f, x: f(x)[:, :2, None] * f(x)[:, None, :2]},
    "cancelling": {"forward": lambda f, x: nn.functional.layer_norm(f(x), [4]).mean(1)},
    "a branch": {"forward": lambda f, x: torch.cond(x.sum() > 1e9, torch.neg, torch.abs, (f(x),))},
}


def assert_batched(model, samples=X, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with prefetch.Engine(model, device="cpu", **options) as engine:
            single, many = engine.infer(samples[0]), engine.infer_many(samples)
            stats = engine.stats()
    assert (stats.batches, stats.failed_passes) == (2, 0)
    assert not [x for x in caught if str(x.message).startswith("prefetch: the m")]
    return single, many


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "a branch")) for x in ORDINARY]
)
@pytest.mark.parametrize("seed", range(3))
def test_an_ordinary_model_keeps_its_batches(name, seed):
    assert_batched(zoo.build("tempered", seed).inner, **ORDINARY[name])


@pytest.mark.parametrize("name", zoo.KINDS)
def test_no_kind_in_the_zoo_loses_its_batches_or_its_cache(name):
    assert_batched(zoo.build(name, 0), cache="1MB")


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.KINDS)
@pytest.mark.parametrize("head", zoo.HEADS)
def test_no_kind_in_the_zoo_loses_its_batches_to_its_head(name, head):
    assert_batched(zoo.build(name, 0), forward=zoo.with_head(zoo.HEADS[head]))


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.KINDS)
def test_no_kind_in_the_zoo_loses_its_batches_to_autocast(name, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM needs a newer CPU
    assert_batched(zoo.build(name, 0), autocast=torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.KINDS)
@pytest.mark.parametrize("side", ["right", "left"])
def test_no_kind_in_the_zoo_loses_its_batches_to_masked_padding(name, side):
    def masked_mean(model, tokens, mask):
        each = zoo.with_head(torch.tanh)(model, tokens.flatten(0, 1)).view(*mask.shape, -1)
        return (each * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    samples = [prefetch.args(X[:n], torch.ones(n)) for n in (2, 12, 3, 7, 9)]
    options = {"forward": masked_mean, "pad": {"0": 0, "1": 0}, "pad_side": side}
    assert_batched(zoo.build(name, 0), samples, **options)


class Bookkeeping(nn.Module):
    """It keeps much of its inputs, and no answer depends on that."""

    def __init__(self):
        super().__init__()
        self.calls, self.total, self.last, self.mask = 0, torch.zeros(4), None, None
        self.staged, self.product, self.one_hot = torch.zeros(3, 64, 4)

    def forward(self, x):
        rows, self.calls, self.last = len(x), self.calls + 1, x
        self.total = self.total + x.sum(0)
        self.mask = torch.ones_like(x[0]) + x.new_ones(4) if self.mask is None else self.mask
        self.staged[:rows, torch.arange(4)] = x
        torch.mul(self.staged[:rows], self.mask, out=self.product[:rows])
        one_hot = self.one_hot.zero_()[:rows].scatter_(1, x.argmax(1, keepdim=True), 1)
        return self.product[:rows] + one_hot


def test_logs_and_buffers_that_each_pass_fills_are_no_state():
    assert_batched(Bookkeeping(), cache="1MB")


def test_a_buffer_that_two_methods_fill_is_no_state():
    class Staging(nn.Module):
        def __init__(self):
            super().__init__()
            self.staged = torch.zeros(64, 4)

        def forward(self, x):
            return self.staged[: len(x)].copy_(x) * 2

    with prefetch.Engine(Staging(), methods={"twin": lambda model, x: model(-x)}) as engine:
        engine.infer_many(X), engine.method("twin").infer_many(X)
        assert engine.stats().batches == 2


def test_a_squeezed_row_has_the_shape_of_any_other():
    single, many = assert_batched(nn.Linear(4, 4), **ORDINARY["squeezed"])
    assert_close(single, many[0])


# ---- The cost


@pytest.mark.parametrize(("check", "most"), [(True, 7), (False, 0)])
def test_the_checks_take_a_few_passes_once_on_the_inference_thread(check, most, monkeypatch):
    passes = []
    monkeypatch.setattr(
        Probe, "note", lambda _: passes.append((is_a_check(), threading.get_ident())), raising=False
    )
    (model := Probe()).load_state_dict(weights(2, 1))
    with prefetch.Engine(model, forward=lambda net, x: net.note() or net(x), check=check) as engine:
        for width in range(1, 9):
            engine.infer_many([sample(n, width) for n in range(5)])
            engine.update(model)
    assert most // 2 <= sum(is_check for is_check, _ in passes) <= most
    assert len({thread for _, thread in passes}) == 1 and len(passes) <= 8 + most


def test_with_an_example_a_lone_caller_meets_no_check(monkeypatch):
    passes = []
    monkeypatch.setattr(Probe, "note", lambda _: passes.append(is_a_check()), raising=False)
    options = {"forward": lambda net, x: net.note() or net(x), "example": sample(0)}
    with prefetch.Engine(Probe(), **options) as engine:
        passes.clear()
        for value in range(3):
            engine.infer(sample(value))
    assert passes == [False] * 3


def test_the_checks_do_not_stop_a_function_from_being_compiled():
    graphs = []

    class Compiled(nn.Module):
        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def forward(self, x):
            return x * 2

    with prefetch.Engine(Compiled()) as engine:
        assert_close(engine.infer(X[0]), X[0] * 2)
    graphs.clear()
    Compiled()(X.double())
    assert graphs
