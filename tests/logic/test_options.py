import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import prefetch
from prefetch._data import validate
from prefetch._data.layout import round_up


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("256MiB", 256 << 20),
        ("256 mb", 256_000_000),
        (" 1.5G ", 1_500_000_000),
        ("2Gi", 2 << 30),
        ("1_000 bytes", 1000),
        ("2e9", 2_000_000_000),
        (2e9, 2_000_000_000),
        (np.int64(7), 7),
        ("0", 0),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert validate.size("cache", typed) == size


@pytest.mark.parametrize("typed", ["", "lots", "1,5G", "-1", -1, 0.5, float("nan"), "5 MiBs", True])
def test_other_sizes_are_refused_with_the_accepted_forms(typed):
    with pytest.raises((ValueError, TypeError), match="256MiB"):
        validate.size("cache", typed)


@given(st.integers(1, 10**6))
def test_filler_is_at_most_a_third(count):
    assert count <= round_up(count) == round_up(round_up(count)) <= count * 1.5


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"max_batch": 0}, ValueError, "max_batch"),
        ({"max_pending": 1.5}, TypeError, "max_pending"),
        ({"threads": True}, TypeError, "threads"),
        ({"isolate": "yes"}, TypeError, "isolate"),
        ({"isolate": True, "copy": False}, ValueError, "copy=False"),
        ({"seed": 1}, ValueError, "isolate"),
        ({"dtype": torch.int32}, ValueError, "torch.float32"),
        ({"autocast": torch.float64}, ValueError, "torch.bfloat16"),
        ({"compile": "fast"}, TypeError, "compile"),
        ({"pad": "zero"}, TypeError, "pad"),
        ({"unpad": True}, ValueError, "needs pad"),
        ({"forward": 3}, TypeError, "forward"),
        ({"device": []}, ValueError, "device"),
        ({"device": "gpu"}, ValueError, "'gpu'"),
        ({"device": ["cpu", "meta"]}, ValueError, "'meta'"),
        ({"example": b"text"}, prefetch.InputError, "bytes"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        prefetch.Engine(torch.nn.Identity(), **options)


@pytest.mark.parametrize("model", [None, "model.pt", torch.nn.Identity])
def test_what_is_no_model(model):
    with pytest.raises(TypeError, match="model must be"):
        prefetch.Engine(model)
