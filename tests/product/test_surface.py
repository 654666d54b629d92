"""What programs are written against. A change here breaks them, unless it only adds."""

import inspect

import pytest

import prefetch
from tests.product.support import run
from tests.support import Probe, sample

HANDLE = {
    "infer_many": "(samples, *, keys=None, timeout=None)",
    "ainfer_many": "(samples, *, keys=None, timeout=None)",
    "session": "(state, *, batched=False, axis=0)",
    "proxy": "(*, batched=False)",
    "method": "(name)",
    "frozen": "(weights=None)",
    "infer": "(x, *, batched=False, key=None, timeout=None)",
    "ainfer": "(x, *, batched=False, key=None, timeout=None)",
    "submit": "(x, *, batched=False, key=None, timeout=None)",
    "prefetch": "(x, *, batched=False, key=None)",
    "stream": "(source, *, capacity=None, batched=False, prepare=None, max_staleness=0, "
    "workers=1, start=0)",
    "chunks": "(*, refill_at='auto', delay=None, blend=1.0, prepare=None, batched=False, "
    "history=None, on_empty='wait', select=None)",
    "version": None,
    "stats": "()",
}
SHARED = HANDLE | {
    "update": "(weights, *, strict=True)",
    "aupdate": "(weights, *, strict=True)",
    "close": "()",
    "aclose": "()",
}
MEMBERS = {
    "Engine": SHARED
    | {"warmup": "(x, *, method=None)", "client": "()", "profile": "(path)"}
    | dict.fromkeys(["close", "aclose"], "(timeout=None)")
    | {"serve": "(address, *, secret=None, ssl=None, allow_update=False, metadata=None)"},
    "Server": {"address": None, "close": "()"},
    "Client": SHARED,
    "Handle": HANDLE,
    "Session": dict.fromkeys(["step", "astep"], "(x, *, reset=None, advance=True, timeout=None)")
    | {"close": "()", "state": None, "version": None},
    "Stream": {"get": "(timeout=None)", "aget": "()", "items": "()", "close": "()"}
    | dict.fromkeys(["ready", "waits", "wait_time"]),
    "ActionQueue": {"step": "(obs, timeout=None)", "astep": "(obs)", "reset": "(mask=None)"}
    | dict.fromkeys(["remaining", "version", "waits"]),
}
ERRORS = ["BrokenError", "ClosedError", "EndOfStream", "Error", "InputError", "ModelError"]
ERRORS += ["OverloadedError"]


def spelling(function):
    _, *parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_names():
    assert set(prefetch.__all__) == {
        *MEMBERS,
        *ERRORS,
        "Future",
        "Item",
        "Latency",
        "Stats",
        "args",
        "connect",
    }
    assert all(getattr(prefetch, name).__doc__ for name in prefetch.__all__)
    assert all(issubclass(getattr(prefetch, name), prefetch.Error) for name in ERRORS)
    assert prefetch.Item._fields == ("index", "input", "output", "version", "error")
    assert prefetch.Stats.__struct_fields__ == (
        *("requests", "rows", "hits", "joined", "hints", "hints_used", "pending", "batches"),
        *("cache_bytes", "version", "recompiles", "latency"),
        *("waiting", "running_for", "failed_passes", "refused"),
    )


def test_constructor():
    assert spelling(prefetch.Engine.__init__) == (
        "(model=None, *, copy=True, forward=None, example=None, device='auto', max_batch=64, "
        "max_pending=4096, cache=0, isolate=False, seed=None, dtype='auto', autocast=None, "
        "compile=False, cuda_graphs=False, pad=None, unpad=False, threads=None, "
        "factory=None, ragged=False, methods=(), pad_side='right', check=True)"
    )


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    public = {key: x for key, x in inspect.getmembers(getattr(prefetch, name)) if key[0] != "_"}
    assert {key: spelling(x) if callable(x) else None for key, x in public.items()} == MEMBERS[name]
    assert all(member.__doc__ for member in public.values())


def test_reprs_say_what_matters():
    with prefetch.Engine(Probe(), device="cpu", max_batch=8) as engine:
        stream = engine.stream([sample(1)], capacity=5)
        assert all(part in repr(engine) for part in ["Probe", "cpu", "8", "version 0"])
        assert "/5 ready" in repr(stream)
        stream.get()
        assert "requests=1" in repr(engine.stats())
        assert "0 in hand, 0 steps waited" in repr(engine.chunks())
    assert "closed" in repr(engine) and "closed" in repr(stream)


@pytest.mark.parametrize(
    ("extra", "package"), [("ray", "ray"), ("prometheus", "prometheus_client")]
)
def test_a_missing_extra_is_named(extra, package):
    code = f"import sys; sys.modules['{package}'] = None; import prefetch.{extra}"
    assert f"extra '{extra}'" in run("-c", code, code=1).stderr


def test_a_ray_engine_never_starts_a_cluster(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("it started one"))
    import prefetch.ray

    assert spelling(prefetch.ray.Engine.__init__) == (
        "(model=None, *, replicas=1, actor_options=None, **engine_options)"
    )
    with pytest.raises(RuntimeError, match=r"ray\.init"):
        prefetch.ray.Engine(Probe())
