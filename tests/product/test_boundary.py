"""Outside tests/logic, only tests/internals.py reaches the package's private parts."""

import re

from tests.support import ROOT

# The text is searched, and not the syntax, since many tests hold their scripts in strings.
PRIVATE = re.compile(r"(?:\w+\.)*\w*[\w)\]]\._[A-Za-z]\w*|from prefetch import _\w+|tests\.logic")
NOT_THE_PACKAGES = re.compile(r"self\._\w+$|(torch|os|argparse|trio|concurrent)\.")
OTHER_LIBRARIES_NAMES = "._fields", "._actions", "._modules", "._ws"


def test_no_other_test_names_a_private_part():
    tests = ROOT / "tests"
    found = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in tests.rglob("*.py")
        if path.relative_to(tests).parts[0] not in ("logic", "cuda-standin", "internals.py")
        and not path.samefile(__file__)
        for name in PRIVATE.findall(path.read_text())
        if not (NOT_THE_PACKAGES.match(name) or name.endswith(OTHER_LIBRARIES_NAMES))
    ]
    assert found == []
