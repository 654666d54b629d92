"""The benchmarks that check more than speed, in a short form."""

import pytest

from tests.product.support import run
from tests.support import linux_only


@pytest.mark.slow
@linux_only
@pytest.mark.timeout(310)
def test_soak():
    out = run("benchmarks/soak.py", "--seconds", 15, "--calls", 50_000, timeout=300).stdout
    assert "none lost, wrong or hung" in out


@pytest.mark.slow
@linux_only
def test_openpis_robots_get_their_own_answers():
    out = run("benchmarks/robots.py", "8 robots", "--rounds", 1, "--seconds", 0.1).stdout
    assert "| prefetch |" in out and "| one at a time |" in out


@pytest.mark.cuda
def test_gpu_benchmark():
    works = "U-Net", "one caller", "busy", "recurrent"
    out = run("benchmarks/gpu.py", *works, "--rounds", 1).stdout
    assert all(x in out for x in ["2 callers, graphed", "beside a learner", "a session of"])
    assert "| prefetch, graphed and isolated |" in out
    assert all(f"| {name} |" in out for name in ["DataLoader", "pipeline by hand", "ideal"])
