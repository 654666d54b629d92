"""Models as people write them. Each takes rows of four floats, and is built with random weights."""

import contextlib
import functools
import types
import warnings
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves

from tests.support import HAS_GIL, HAS_TORCHSCRIPT

KINDS = {}
REMOVED = set() if HAS_TORCHSCRIPT else {"scripted", "traced", "scripted_in_part"}
if not HAS_GIL:  # There torch 2.16 now and then crashes in `dynamo_eval_custom_code`.
    REMOVED |= {"compiled", "compiled_forward", "compiled_in_place", "closure_on_a_compiled_part"}
Verdict = namedtuple("Verdict", "value policy")


def kind(make):
    KINDS[make.__name__] = make
    return make


def available():
    return [name for name in KINDS if name not in REMOVED]


def build(name, seed):
    if name in REMOVED:
        pytest.skip("this torch can't run such a model")
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates much that is still in use
        torch.manual_seed(seed)
        return KINDS[name]()


def batch(seed, count=3):
    return np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)


def answer(model, x):
    """What the model itself gives in eval mode. It is left in the mode that it was in."""
    training = model.training
    with contextlib.suppress(NotImplementedError):
        model.eval()
    with torch.no_grad():
        output = model(torch.from_numpy(x))
    with contextlib.suppress(NotImplementedError):
        model.train(training)
    return output


def assert_same(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


def scramble(model):
    """As a training step would."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter))


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 4))


class Wrapper(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = mlp() if inner is None else inner

    def forward(self, x):
        return self.inner(x)


# ---- Ways back to the module that `deepcopy` does not follow


@kind
def closure_as_forward():
    model = Wrapper()
    model.forward = lambda x: model.inner(x) + 1
    return model


@kind
def wrapped_forward():
    model = Wrapper()
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    return model


@kind
def partial_as_forward():
    model = Wrapper()
    model.forward = functools.partial(Wrapper.forward, model)
    return model


@kind
def closure_as_hook():
    model = Wrapper()
    model.register_forward_hook(lambda _, args, y: y + model.inner(args[0]))
    return model


@kind
def closure_on_a_weight():
    model = Wrapper()
    bias = model.inner[3].bias
    model.inner.register_forward_pre_hook(lambda _, args: args[0] * bias)
    return model


class Child(nn.Module):
    def __init__(self, parent):
        super().__init__()
        self.ref, self.proxy = weakref.ref(parent), [weakref.proxy(parent)]

    def forward(self, x):
        return self.ref().net(x) + self.proxy[0].net(-x)


@kind
def weak_references():
    model = Wrapper(nn.Identity())
    model.net, model.inner = mlp(), Child(model)
    return model


@kind
def closure_on_an_agent():
    agent = types.SimpleNamespace(model=Wrapper(), gain=2)
    agent.model.forward = lambda x: agent.model.inner(x) * agent.gain
    return agent.model


@kind
def global_in_a_script():
    scope = {"__name__": "__main__", "model": Wrapper()}
    exec("def helper(x): return model.inner(x)\nmodel.forward = lambda x: helper(x)", scope)
    return scope["model"]


@kind
def compiled_forward():
    model = Wrapper()
    model.forward = torch.compile(model.forward, backend="eager")
    return model


@kind
def closure_on_a_compiled_part():
    model = Wrapper()
    fast = torch.compile(model.inner, backend="eager")
    model.forward = lambda x: fast(x)
    return model


@kind
def compiled_in_place():
    model = Wrapper()
    model.compile(backend="eager")
    return model


# ---- Kinds that plain pickle refuses


@kind
def compiled():
    return torch.compile(Wrapper(), backend="eager")


@kind
def parametrized():
    model = mlp()
    parametrizations.weight_norm(model[0])
    parametrizations.spectral_norm(model[3])
    return model


@kind
def orthogonal():
    return parametrizations.orthogonal(nn.Linear(4, 4))


@kind
def older_norms_and_pruning():
    model = nn.Sequential(*mlp(), nn.Linear(4, 4))
    nn.utils.weight_norm(model[0])
    nn.utils.spectral_norm(model[3])
    prune.l1_unstructured(model[4], "weight", 0.5)
    return model


@kind
def scripted():
    return torch.jit.script(mlp())


@kind
def traced():
    return torch.jit.trace(mlp().eval(), torch.ones(2, 4))


@kind
def scripted_in_part():
    return with_a_script_function(torch.jit.script(mlp()))


@kind
def with_a_script_function(inner=None):
    """Torch 2.16 still makes these, though it has no `torch.jit.script` or `torch.jit.save`."""
    model = Wrapper(inner)
    model.squash = torch.jit.CompilationUnit("def f(x):\n    return x.tanh()\n").f
    model.register_forward_hook(lambda own, _, y: own.squash(y))
    return model


@kind
def exported():
    rows = {0: torch.export.Dim.DYNAMIC}
    model = Wrapper().eval()
    return torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=[rows]).module()


@kind
def fx_traced():
    return torch.fx.symbolic_trace(mlp())


# ---- State beyond parameters


@kind
def batch_norm():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model(torch.randn(16, 4))
    return model


@kind
def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


@kind
class table_in_eval(nn.Linear):
    """As LeViT's attention biases."""

    def __init__(self):
        super().__init__(4, 4)
        self.tables = {}

    def train(self, mode=True):
        self.tables = {} if mode else self.tables
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return x @ self.weight.exp()
        if "cpu" not in self.tables:
            self.tables["cpu"] = self.weight.exp()
        return x @ self.tables["cpu"]


@kind
class table_at_eval(nn.Linear):
    """As TinyViT's."""

    def __init__(self):
        super().__init__(4, 4)

    def train(self, mode=True):
        self.table = None if mode else self.weight.detach().exp()
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight.exp() if self.training else self.table)


@kind
class merged_in_eval(nn.Linear):
    """As LoRA's layers."""

    def __init__(self):
        super().__init__(4, 4)
        self.low, self.merged = nn.Parameter(torch.randn(4, 1)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.low.data @ self.low.data.T
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.low @ self.low.T)


@kind
class transient_buffer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.randn(4), persistent=False)

    def forward(self, x):
        return super().forward(x - self.mean)


@kind
class tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.temperature = mlp(), 0.5 + torch.rand(()).item()
        self.greedy = bool(torch.rand(()) < 0.5)

    def forward(self, x):
        logits = self.inner(x) / self.temperature
        return (logits * 5 if self.greedy else logits).softmax(1)


class RunningStats:
    def __init__(self):
        self.mean, self.count = torch.randn(4).numpy(), np.float64(torch.rand(()) + 1)

    def __call__(self, x):
        return (x - torch.from_numpy(self.mean).to(x)) / float(self.count)


@kind
class plain_attributes(Wrapper):
    def __init__(self):
        super().__init__()
        self.stats, self.offset = RunningStats(), torch.randn(4)
        self.config = types.SimpleNamespace(gains={"out": torch.rand(4).tolist()}, clip=(-9, 9))
        self.helpers = [nn.Linear(4, 4)]  # which is in no state dict
        self.prior = torch.distributions.Normal(torch.randn(4), 1.0)

    def forward(self, x):
        y = self.inner(self.helpers[0](self.stats(x) + self.offset)) + self.prior.log_prob(x)
        return y.clamp(*self.config.clip) * x.new_tensor(self.config.gains["out"])


@kind
class growing_bank(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("bank", torch.randn(torch.randint(2, 20, ()), 4), persistent=False)

    def forward(self, x):
        return (super().forward(x)[:, None] - self.bank).square().sum(2).amin(1)


@kind
def any_activation():
    return nn.Sequential(nn.Linear(4, 4), [nn.ReLU, nn.Tanh, nn.ELU][torch.randint(3, ())]())


@kind
class mixed_dtypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Embedding(2, 4).bfloat16(), nn.Linear(4, 4)
        self.register_buffer("origin", 1e9 + torch.rand(4, dtype=torch.float64))

    def forward(self, x):
        seen = self.backbone((x[:, 0] > 0).long()).float()
        return self.head(x + seen), x + self.origin - 1e9


@kind
class extra_state(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.heat, self.offset = torch.rand(()).item(), torch.randn(4)

    def get_extra_state(self):
        return {"heat": self.heat, "offset": self.offset}

    def set_extra_state(self, state):
        self.heat, self.offset = state["heat"], state["offset"]

    def forward(self, x):
        return super().forward(x) * self.heat + self.offset


@kind
class rebinds_under_inference_mode(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.randn(4))

    @torch.inference_mode()
    def forward(self, x):
        self.scale = self.scale.clone()
        return x * self.scale


@kind
def lazy():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    model(torch.randn(16, 4))
    return model


@kind
def quantised():
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(model.eval(), inplace=True)(torch.randn(64, 4))
    return quantization.convert(model)


@kind
def fake_quantised():
    quantization = torch.ao.quantization
    model = nn.Sequential(nn.Linear(4, 4))
    model.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    quantization.prepare_qat(model, inplace=True)(torch.randn(64, 4))
    return model.apply(quantization.disable_observer)


@kind
def data_parallel():
    return nn.DataParallel(mlp())


# ---- Outputs


@kind
class recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, num_layers=2, batch_first=True)

    def forward(self, x):
        y, (h, c) = self.lstm(x.reshape(-1, 2, 2))
        return y, (h.movedim(1, 0), c.movedim(1, 0))


@kind
class structured(Wrapper):
    def forward(self, x):
        y = self.inner(x)
        heads = [{"logit": y[:, head]} for head in range(3)]
        return {"verdict": Verdict(y[:, 0], y), "heads": heads, "square": y[:, None] * y[..., None]}


# ---- Heads that a check could take for a fault. Each gets four scores a row.


def sampled(scores):
    choice = torch.distributions.Categorical(logits=scores)
    action = choice.sample()
    return action, choice.log_prob(action), torch.distributions.Normal(scores, 1).sample()


HEADS = {
    "sampled actions": sampled,
    "NumPy noise": lambda y: y + torch.from_numpy(np.random.normal(size=y.shape)).float(),
    "NaN": lambda y: (y.log(), (-y).log(), y / 0),
    "squeezed": lambda y: y[:, :1].squeeze(),
}


def with_head(head, forward=lambda model, x: model(x)):
    """A `forward` that gives the head four of the model's numbers, whatever its output is."""

    def both(model, x):
        leaf = next(y for y in tree_leaves(forward(model, x)) if y.is_floating_point())
        return head(leaf.reshape(len(leaf), -1).float().repeat(1, 4)[:, :4])

    return both


# ---- Kinds that an optimisation would get wrong. They take rows of any length.

UNRULY = {}


def unruly(kind):
    UNRULY[kind.__name__] = kind
    return kind


class Sequences(nn.Module):
    """With a plain attribute, and a head in another precision."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 4), nn.Linear(4, 2).double()
        self.gain = 1 + torch.rand(()).item()

    def forward(self, x):
        return self.head(self.pool(self.embed(x[..., None].float()).tanh()).double()) * self.gain


@unruly
class unmasked_mean(Sequences):
    def pool(self, tokens):
        return tokens.mean(1)


@unruly
class causal(Sequences):
    def pool(self, tokens):
        return tokens.cumsum(1)


@unruly
class duelling(Sequences):
    def pool(self, tokens):
        return tokens[:, 0] - tokens[:, 0].mean()


@unruly
class time_first(Sequences):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def pool(self, tokens):
        return self.lstm(tokens)[0]


@unruly
class running_mean(Sequences):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.count = 1

    def pool(self, tokens):
        self.total += tokens[:, 0].sum(0)
        self.count += len(tokens)
        return tokens[:, 0] - self.total / self.count


@unruly
class sampling(Sequences):
    """Its noise is a leaf of its own, so that the rest can be compared."""

    def pool(self, tokens):
        return tokens[:, 0]

    def forward(self, x):
        return {"y": super().forward(x), "noise": torch.rand(len(x), dtype=torch.float64)}
