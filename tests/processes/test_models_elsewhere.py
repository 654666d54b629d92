"""A model in another process is the same model: its code, its settings, or its factory."""

import importlib.util
import os
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch

import prefetch
from tests.support import Probe, sample, weights

elsewhere = pytest.mark.parametrize(
    "start", ["isolated", pytest.param("ray", marks=pytest.mark.ray)], indirect=True
)
NET = """
    import torch

    GAIN = 3

    def amplify(x):
        return x * GAIN

    class Net(torch.nn.Module):
        def forward(self, x):
            return amplify(x)
"""


@elsewhere
@pytest.mark.parametrize("name", ["loaded_by_path", "colorsys"], ids=["unknown", "shadowing"])
def test_code_that_was_loaded_by_path(start, tmp_path, monkeypatch, name):
    (path := tmp_path / "net.py").write_text(textwrap.dedent(NET))
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    path.unlink()
    assert start(module.Net()).infer(2) == 6


@elsewhere
def test_code_that_torch_hub_has_loaded(start, tmp_path):
    (tmp_path / "hub_models").mkdir()
    (tmp_path / "hub_models" / "__init__.py").touch()
    (tmp_path / "hub_models" / "net.py").write_text(textwrap.dedent(NET))
    (tmp_path / "hubconf.py").write_text("from hub_models.net import Net as net")
    try:
        assert start(torch.hub.load(str(tmp_path), "net", source="local")).infer(2) == 6
    finally:
        del sys.modules["hub_models"], sys.modules["hub_models.net"]


def report_settings(x):
    found = [
        torch.get_default_dtype() is torch.float64,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision() == "high",
        torch.backends.cudnn.benchmark,
        not torch.backends.cuda.flash_sdp_enabled(),
    ]
    return torch.tensor([found])


@elsewhere
def test_the_programs_torch_settings(start):
    def switch(on):
        torch.set_default_dtype(torch.float64 if on else torch.float32)
        torch.use_deterministic_algorithms(on)
        torch.set_float32_matmul_precision("high" if on else "highest")
        torch.backends.cudnn.benchmark = on
        torch.backends.cuda.enable_flash_sdp(not on)

    switch(True)
    try:
        assert start(report_settings).infer(0).tolist() == [True] * 5
    finally:
        switch(False)


def locked():
    model = Probe()
    model.lock, model.home = threading.Lock(), (os.getpid(), threading.get_ident())
    return model


def at_home(model, x):
    return model(x) * (model.home == (os.getpid(), threading.get_ident()))


def test_a_factory_builds_the_model_where_it_runs(start):
    with pytest.raises(TypeError, match="factory="):
        start(locked())
    engine = start(None, factory=locked, forward=at_home, example=sample(0))
    engine.update(weights(2))
    assert engine.infer(sample(3))[0] == 6


def test_a_factory_runs_once_for_each_replica():
    built = []

    def factory():
        built.append(Probe())
        return built[-1]

    with prefetch.Engine(factory=factory, device=["cpu", "cpu"]) as engine:
        engine.update(weights(2))
    assert [(model.scale, model.training) for model in built] == [(2, False)] * 2


@pytest.mark.slow
def test_a_seed_covers_the_factory():
    torch.manual_seed(5)
    expected = torch.nn.Linear(2, 1).bias.item()
    with prefetch.Engine(factory=lambda: torch.nn.Linear(2, 1), isolate=True, seed=5) as engine:
        assert engine.infer(np.zeros(2))[0] == expected


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({}, TypeError, "model must be a module or a callable"),
        ({"model": Probe(), "factory": Probe}, TypeError, "not both"),
        ({"factory": Probe()}, TypeError, "a function that returns the model"),
        ({"factory": lambda: None}, TypeError, r"what factory\(\) returns must be a module"),
        ({"factory": lambda: 1 / 0}, ZeroDivisionError, "division"),
    ],
)
def test_a_bad_factory(given, error, message):
    with pytest.raises(error, match=message):
        prefetch.Engine(**given)
