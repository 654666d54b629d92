"""Each page's Python blocks run as one script, and its links lead somewhere."""

import re

import pytest

from tests.product.support import run
from tests.support import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NEEDS = {"migrating.md": "tensordict", "ray.md": "ray"}


def code_of(name):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.S | re.M))


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.ray] * (n == "ray.md")) for n in PAGES if code_of(n)],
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
