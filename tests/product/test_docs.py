"""Each page's Python blocks run as one script, its commands work, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.product.support import run
from tests.support import ROOT, SECRET, Script

PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
NEEDS = {
    "language.md": "transformers",
    "migrating.md": "tensordict",
    "ray.md": "ray",
    "recipes.md": "stable_baselines3",
}
MARKS = {"README.md": (), "ray.md": pytest.mark.ray}  # every other page is slow
USERS_CODE = """
import numpy, torch
make = factory = lambda: (torch.nn.Linear(3, 2), numpy.zeros(3))
files = lambda: (range(9), lambda n: numpy.full(3, n, float))
"""


def code_of(name, language="python"):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.S | re.M)
    return "\n".join(blocks)


def commands(program):
    lines = [line for name in PAGES for line in code_of(name, "sh").splitlines()]
    words = [shlex.split(line, comments=True) for line in lines if line.startswith(program)]
    assert words
    return pytest.mark.parametrize("words", words, ids=" ".join)


@pytest.fixture
def project(tmp_path):
    for module in "my_package/models.py", "package/module.py":
        (tmp_path / module).parent.mkdir()
        (tmp_path / module).write_text(USERS_CODE)
    return tmp_path


@commands("make")
def test_make_has_the_target(words):
    """Running it would run these tests. test_install.py runs the lines with pip."""
    assert subprocess.check_output([*words, "--dry-run"], cwd=ROOT)


@pytest.mark.slow
@commands("prefetch tune")
def test_tune_runs(words, project):
    assert "prefetch.Engine(model" in run("-m", *words, "--budget", 0.1, cwd=project).stdout


@pytest.mark.slow
@commands("prefetch serve")
def test_serve_runs(words, project):
    certificate = pytest.importorskip("trustme").CA().issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(project / "cert.pem")
    certificate.private_key_pem.write_to_path(project / "key.pem")
    scheme = words[place := words.index("--listen") + 1].partition(":")[0]
    words[place] = f"{scheme}://127.0.0.1:0"
    options = {"cwd": project, "env": os.environ | {"PREFETCH_SECRET": SECRET}}
    with Script([sys.executable, "-m", *words], stdout=subprocess.PIPE, **options) as server:
        assert f"at {scheme}://127.0.0.1:".encode() in server.stdout.readline()
        server.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=MARKS.get(name, pytest.mark.slow))
        for name in PAGES
        if code_of(name)
    ],
)
def test_code_runs(name, tmp_path):
    pytest.importorskip(NEEDS.get(name, "torch"))
    prelude = "from examples.local_ray import confine; confine()\n" * (name == "ray.md")
    (tmp_path / "page.py").write_text(prelude + code_of(name))
    assert "Traceback" not in run("page.py", cwd=tmp_path).stderr


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / (path or name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
