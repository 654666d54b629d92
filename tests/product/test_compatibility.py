"""`released.txt` holds the surface of every release up to 0.3.0. A later one only adds lines."""

import re
from pathlib import Path

import pytest

RELEASED = set(Path(__file__).with_name("released.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def today():
    pytest.importorskip("ray")
    pytest.importorskip("prometheus_client")
    from tests.product.surface import facts

    return facts()


def test_everything_released_is_still_there(today):
    assert "prefetch.Engine.__init__ has the default max_batch=64" in RELEASED
    assert not {fact for fact in RELEASED - today if " requires " not in fact}


def test_no_released_call_requires_more(today):
    calls = {re.split(" is | takes ", fact)[0] for fact in RELEASED}
    required = {
        fact for fact in today if " requires " in fact and fact.split(" requires ")[0] in calls
    }
    assert required <= RELEASED
