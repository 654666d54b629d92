import concurrent.futures
import logging
import os
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import prefetch
from tests.support import output_of, python, slow

pytestmark = pytest.mark.timeout(600)
X = np.random.default_rng(0).random((24, 4), np.float32)
QUICK = {"backend": "aot_eager"}  # traces like the default, but builds no C++


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        return self.layer(x).tanh(), torch.full((x.shape[0],), torch.compiler.is_compiling())


class BrokenGraph(Net):
    def forward(self, x):
        x = x + 0
        torch._dynamo.graph_break()
        return super().forward(x)


def check_every_size(engine, model):
    for rows in range(1, len(X) + 1):
        result, compiled = engine.infer(X[:rows], batched=True)
        assert_allclose(result, model(torch.from_numpy(X[:rows]))[0].detach(), atol=1e-5)
        assert compiled.all()
    assert engine.stats().recompiles == 0


@pytest.mark.parametrize(
    ("kind", "compile", "isolate"),
    [
        slow(Net, True, False),
        slow(Net, {"mode": "reduce-overhead"}, False),
        (Net, QUICK | {"dynamic": False, "fullgraph": True}, False),
        slow(Net, QUICK, True),
        (BrokenGraph, QUICK, False),
    ],
)
def test_no_size_and_no_update_recompiles(kind, compile, isolate):
    model = kind()
    options = {"example": X[0], "max_batch": len(X), "compile": compile, "isolate": isolate}
    with prefetch.Engine(model, **options) as engine:
        check_every_size(engine, model)
        engine.update(torch.compile(model := kind()))
        check_every_size(engine, model)


def test_engines_compile_side_by_side_while_another_serves():
    def start_and_check(threads):
        with prefetch.Engine(model, threads=threads, device=["cpu", "cpu"], **options) as engine:
            if torch.__version__ < "2.13":  # which runs eagerly while another thread traces
                both_started.wait(300)
            check_every_size(engine, model)

    model, done, both_started = Net(), threading.Event(), threading.Barrier(2)
    options = {"example": X[0], "max_batch": len(X), "compile": QUICK}
    expected = model(torch.from_numpy(X))[0].detach()
    with (
        prefetch.Engine(model, **options) as first,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        others = pool.submit(lambda: list(pool.map(start_and_check, [1, 2])))
        others.add_done_callback(lambda _: done.set())
        while not done.wait(0.005):
            assert_allclose(first.infer(X, batched=True)[0], expected, atol=1e-5)
        others.result()
        check_every_size(first, model)


def test_a_new_shape_counts_as_a_recompile_unless_it_is_warmed_up(caplog):
    caplog.set_level(logging.DEBUG, "prefetch")
    with prefetch.Engine(torch.sin, example=X[0], max_batch=2, compile=QUICK) as engine:
        assert "warm-up on cpu: batch size 2" in caplog.text
        engine.warmup(X)
        engine.infer(X)
        assert engine.stats().recompiles == 0
        engine.infer(X[None])
        assert engine.stats().recompiles == 1


def test_bad_arguments_to_compile():
    with pytest.raises(ValueError, match="compile"):
        prefetch.Engine(Net(), compile={"mode": "fastest"})
    with pytest.raises(TypeError, match="speed"):
        prefetch.Engine(Net(), compile={"speed": 11})


@pytest.mark.slow
@pytest.mark.parametrize("start", ["Engine(f, compile=quick)", "Engine(torch.compile(f, **quick))"])
def test_compiling_goes_on_after_the_first_thread_that_did_has_ended(start):
    code = f"""
    import torch
    from prefetch import Engine
    quick = {QUICK}
    for f in lambda x: x + 1, lambda x: x + 2:
        with {start} as engine:
            print(engine.infer(0))
    print(torch.compile(lambda x: x + 3, **quick)(torch.tensor(0)).item())
    """
    scrubbing = os.environ | {"MALLOC_PERTURB_": "85"}  # so that freed memory does not work by luck
    assert output_of(python(code, env=scrubbing)).split() == ["1", "2", "3"]


NAMELESS = """
    import getpass, os, torch, prefetch

    try:
        getpass.getuser()
    except (KeyError, OSError):
        print("nameless")
    with prefetch.Engine(torch.sin, example=[0.0], max_batch=1, compile=True) as engine:
        print(engine.infer([0.0])[0])
"""


@pytest.mark.slow
def test_a_uid_without_a_name_compiles_into_the_cache_folder(tmp_path):
    unshare = ["unshare", "--map-user=54321", "--map-group=54321"]
    if os.system(" ".join([*unshare, "true"])):
        pytest.skip("needs a user namespace, to become another user")
    names = "USER", "LOGNAME", "LNAME", "USERNAME"
    env = {key: value for key, value in os.environ.items() if key not in names}
    env["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    process = python(NAMELESS, under=unshare, env=env)
    assert output_of(process, patience=500).split() == ["nameless", "0.0"]
    assert any(tmp_path.rglob("*.so"))


def test_methods_and_constants_compile_but_not_without_bound():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def named(_, x, name):
        return x * len(name)

    options = {"compile": {"backend": backend}, "max_batch": 1, "methods": {"named": named}}
    with prefetch.Engine(torch.nn.Identity(), device="cpu", **options) as engine:
        assert [engine.proxy().named([1.0], "a" * n)[0] for n in range(40)] == list(range(40))
        assert len(graphs) == 7
        engine.warmup(prefetch.args([1.0], "b" * 50), method="named")
        assert engine.proxy().named([2.0], "b" * 50) == 100 and len(graphs) == 8
        assert engine.frozen().proxy().named([2.0], "a") == 2 and len(graphs) == 8
