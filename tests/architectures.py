"""Real architectures with random weights.

Each library gets a process of its own, since torchvision changes how transformers imports.
"""

import functools
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import prefetch
from benchmarks.models import import_torchvision
from tests import zoo


class Case(NamedTuple):
    make: Any
    x: Any  # three rows
    forward: Any = lambda model, x: model(x)
    options: Any = None
    scores: Any = None  # for a head, where `forward` gives no floats with a batch axis


def torchvision():
    models, images = import_torchvision().models, torch.randn(3, 3, 32, 32)
    detection = models.detection
    swin = {"patch_size": [4, 4], "embed_dim": 8, "depths": [2], "num_heads": [2]}
    swin |= {"window_size": [4, 4], "block": models.swin_transformer.SwinTransformerBlockV2}

    def detector():
        backbone = torch.nn.Conv2d(3, 32, 8, 8)
        backbone.out_channels = 32
        anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
        return detection.FCOS(backbone, 1, 32, 32, anchor_generator=anchors, score_thresh=0.07)

    def best_scores(model, x):
        return torch.stack([found["scores"][:1].sum() for found in model(x)])

    # The best of the boxes stand in for those that the missing operator would keep.
    detection.fcos.box_ops.batched_nms = lambda boxes, scores, *_: scores.argsort(descending=True)
    return {
        "ShuffleNet": Case(models.shufflenet_v2_x0_5, images),
        "ViT": Case(lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32), images),
        "Swin V2": Case(lambda: models.SwinTransformer(**swin), images),
        "LR-ASPP": Case(
            lambda: models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), images
        ),
        "FCOS": Case(detector, images, options={"ragged": True}, scores=best_scores),
    }


def transformers():
    import transformers as hf

    ids = torch.randint(1, 50, (3, 3))  # as long as the batch is large
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32}
    words = sizes | {"vocab_size": 50, "use_cache": False}

    def case(kind, x, **config):
        make = lambda: kind(kind.config_class(**config))  # noqa: E731
        return Case(make, x, lambda model, x: dict(model(**x)))

    levit = {"image_size": 64, "hidden_sizes": [16, 16, 16], "depths": [1, 1, 1]}
    levit |= {"num_attention_heads": [2, 2, 2], "key_dim": [4, 4, 4]}
    audio = sizes | {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10]}
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "vocab_size": 50}
    return {
        "BERT": case(hf.BertForMaskedLM, text, output_hidden_states=True, **words),
        "Llama": case(hf.LlamaForCausalLM, text, **words),
        "Mamba": case(hf.MambaModel, text, **words),
        "T5": case(hf.T5EncoderModel, text, **t5),
        "LeViT": case(hf.LevitModel, {"pixel_values": torch.randn(3, 3, 64, 64)}, **levit),
        "wav2vec 2": case(hf.Wav2Vec2Model, {"input_values": torch.randn(3, 200)}, **audio),
    }


def stable_baselines3():
    from gymnasium import spaces
    from stable_baselines3 import dqn, ppo, sac, td3

    box, choice = spaces.Box(-2, 2, (3,)), spaces.Discrete(3)
    both = spaces.Dict({"state": box, "pixels": spaces.Box(0, 255, (1, 36, 36), np.uint8)})
    states = torch.randn(3, 3)
    mixed = {"state": states, "pixels": torch.randint(255, (3, 1, 36, 36), dtype=torch.uint8)}

    def case(policy, observations, actions, x, scores=None, **options):
        make = functools.partial(policy, observations, actions, lambda _: 1e-3, **options)
        return Case(make, x, lambda model, x: model(x, deterministic=True), scores=scores)

    return {
        "PPO": case(ppo.MultiInputPolicy, both, choice, mixed),
        "PPO with gSDE": case(ppo.MlpPolicy, box, box, states, use_sde=True),
        "SAC": case(sac.MlpPolicy, box, box, states),
        "TD3": case(td3.MlpPolicy, box, box, states),
        "DQN": case(dqn.MlpPolicy, box, choice, states, scores=lambda net, x: net.q_net(x)),
    }


def run(cases, models, x):
    """All of a library's cases in one engine, to share its start."""
    return {name: cases[name](models[name], x[name]) for name in x}


def learner_of(case):
    """After a step of training, which leaves gradients and non-leaf tensors behind."""
    model = case.make()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    if not case.options:
        case.forward(model, case.x)
    return model


def compare(engine, case, model, wrap=lambda x: x, unwrap=lambda y: y):
    with torch.no_grad():
        expected = case.forward(model.eval(), case.x)
    model.train()
    got = unwrap(engine.infer(wrap(case.x), batched=True))
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)
    second = unwrap(engine.infer(wrap(tree_map(lambda leaf: leaf[1], case.x))))
    own = expected[1] if case.options else tree_map(lambda leaf: leaf[1], expected)
    torch.testing.assert_close(second, own, atol=1e-3, rtol=1e-3)


def check_in_process(case):
    model = learner_of(case)
    with prefetch.Engine(model, forward=case.forward, device="cpu", **case.options or {}) as engine:
        compare(engine, case, model)
        engine.update(learner := learner_of(case))
        compare(engine, case, learner)
    check_that_batches_are_kept(case, model)


def check_that_batches_are_kept(case, model):
    """Any false alarm of the checks would be a warning, and so an error here."""

    def check(samples, **options):
        options = {"forward": case.forward, "device": "cpu"} | (case.options or {}) | options
        with prefetch.Engine(model, **options) as engine:
            engine.warmup(samples[0])
            engine.infer_many(samples)
            assert engine.stats().batches == 1

    rows = [tree_map(lambda leaf, n=n: leaf[n], case.x) for n in range(3)]
    check(rows, cache="1MB")
    check(rows, autocast=torch.bfloat16)
    for head in zoo.HEADS.values():
        check(rows, forward=zoo.with_head(head, case.scores or case.forward), ragged=False)
    if isinstance(case.x, dict) and "attention_mask" in case.x:
        texts = [tree_map(lambda leaf, n=n: leaf[: n + 1], row) for n, row in enumerate(rows)]
        check(texts, pad={"input_ids": 0, "attention_mask": 0})


class LoadsTorchvision:
    def __reduce__(self):
        return import_torchvision, ()


def check_isolated(cases):
    def learners():
        models = torch.nn.ModuleDict()
        models.first = LoadsTorchvision() if "torchvision" in sys.modules else None
        models._modules = vars(models).pop("_modules")  # to be unpickled after it
        models.update({name: learner_of(case) for name, case in cases.items()})
        return models

    def check_all(models):
        for name, case in cases.items():
            compare(engine, case, models[name], lambda x: {name: x}, lambda y: y[name])  # noqa: B023

    forward = functools.partial(run, {name: case.forward for name, case in cases.items()})
    with prefetch.Engine(
        models := learners(), forward=forward, isolate=True, device="cpu"
    ) as engine:
        check_all(models)
        engine.update(models := learners())
        check_all(models)


def check_proxies(library, cases):
    """The libraries' own calls, unchanged."""

    def check(model, use, **options):
        with torch.no_grad():
            expected = use(model.eval())
        with prefetch.Engine(
            model, isolate=library != "torchvision", device="cpu", **options
        ) as engine:
            got = use(engine.proxy(batched=True).eval())
        assert type(got) is type(expected)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)

    if library == "torchvision":
        check(learner_of(case := cases["FCOS"]), lambda net: net(case.x), ragged=True)
    elif library == "transformers":
        bert, tokens = learner_of(cases["BERT"]).bert, cases["BERT"].x
        check(bert, lambda net: (out := net(**tokens), out.last_hidden_state))
        check_a_left_padded_decoder(learner_of(cases["Llama"]))
    else:
        policy, obs = learner_of(cases["PPO"]), cases["PPO"].x

        def use(net):
            many = tree_map(lambda leaf: leaf[:1].expand(60, *leaf.shape[1:]), obs)
            kinds = [len(net(many, deterministic=x)[0].unique()) > 1 for x in (True, False)]
            return net(obs, deterministic=True), net.predict_values(obs), kinds

        check(policy, use, methods=["predict_values"])
        check_a_clients_update(cases["PPO with gSDE"])


def check_a_clients_update(case):
    """The policy holds its optimiser, its spaces, its noise and its last distribution."""
    options = {"forward": lambda policy, x: policy(x)[0], "device": "cpu"}
    with prefetch.Engine(learner_of(case), **options) as engine, engine.client() as client:
        client.infer(case.x[0])
        (learner := learner_of(case)).reset_noise()
        client.update(learner)
        with torch.no_grad():
            torch.testing.assert_close(client.infer(case.x, batched=True), learner(case.x)[0])


def check_a_left_padded_decoder(model):
    prompts = [torch.randint(1, 50, (length,)) for length in (3, 9, 16, 20)]
    samples = [
        prefetch.args(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        for ids in prompts
    ]
    options = {"pad": {"input_ids": 0, "attention_mask": 0}, "pad_side": "left", "unpad": True}
    with prefetch.Engine(model, device="cpu", **options) as engine, torch.no_grad():
        for ids, got in zip(prompts, engine.infer_many(samples), strict=True):
            expected = model.eval()(ids[None]).logits[0]
            torch.testing.assert_close(got["logits"], expected, atol=1e-4, rtol=1e-4)
        assert engine.stats().batches <= 3  # the first prompt may not wait for the others
        with pytest.raises(prefetch.ModelError, match="pass use_cache=False"):
            engine.proxy()(**samples[0].named | {"use_cache": True})


def main(library):
    torch.manual_seed(0)
    warnings.filterwarnings("error", "prefetch: (?!.*GIL)")
    cases = globals()[library]()
    for name, case in cases.items():
        print(name, flush=True)
        check_in_process(case)
    check_isolated({name: case for name, case in cases.items() if not case.options})
    check_proxies(library, cases)
