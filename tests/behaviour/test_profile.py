import concurrent.futures
import json

import pytest
import torch

from tests.support import Probe, sample


@pytest.mark.conformance
def test_one_trace_holds_the_waits_the_batches_and_the_operators(start, tmp_path):
    start(Probe(), example=sample(0), check=False)
    (engine,) = start.engines
    with engine.profile(tmp_path / "trace.json"), concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [y[0] for y in pool.map(engine.infer, map(sample, range(20)))] == list(range(20))
        with pytest.raises(RuntimeError, match="another profile"), engine.profile(tmp_path / "x"):
            pass
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    def starts(prefix):
        return [e["ts"] for e in events if e["name"].startswith(prefix) and e["ph"] == "X"]

    waits, batches, operators = map(starts, ["prefetch: wait", "prefetch: batch", "aten::mul"])
    assert len(waits) == 20 and len(batches) == len(operators) == engine.stats().batches
    assert abs(min(waits) - min(batches)) < 10e6  # microseconds: they share a clock


@pytest.mark.parametrize("start", ["in-process"], indirect=True)
def test_a_profile_that_cannot_start_leaves_the_next_one_free(start, tmp_path):
    engine = start(Probe())
    with pytest.raises(OSError), engine.profile(tmp_path / "no" / "folder.json"):
        pass
    with (
        torch.profiler.profile(),
        pytest.raises(RuntimeError, match="already running"),
        engine.profile(tmp_path / "second.json"),
    ):
        pass
    with pytest.raises(KeyError), engine.profile(tmp_path / "trace.json"):
        engine.infer(sample(1))
        raise KeyError
    assert "aten::mul" in (tmp_path / "trace.json").read_text()
