import pytest

from tests.support import output_of, python


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("library", "count"), [("torchvision", 5), ("transformers", 6), ("stable_baselines3", 5)]
)
def test_real_architectures_answer_as_they_do_alone(library, count):
    process = python(f"from tests import architectures; architectures.main({library!r})")
    assert len(output_of(process, 380).splitlines()) == count
