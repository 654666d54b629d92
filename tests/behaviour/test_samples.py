"""Inputs as people pass them, through a model that returns its input."""

import collections
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import prefetch
from tests.support import Probe, sample, until

Point = collections.namedtuple("Point", "x y")
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def echo(start_once):
    return start_once(lambda x: x, max_batch=8, dtype=torch.float32)


def same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            same(got[key], expected[key])
    elif isinstance(expected, (tuple, list)):
        for pair in zip(got, expected, strict=True):
            same(*pair)
    elif torch.is_tensor(expected):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    elif expected is not None:
        np.testing.assert_array_equal(got, expected, strict=True)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


CLEAN = {
    "float64": (GRID.astype(np.float64), GRID),
    "float16": (GRID.astype(np.float16), GRID),
    "longdouble": (GRID.astype(np.longdouble), GRID),
    "list": (GRID.tolist(), GRID),
    "float": (1.5, np.float32(1.5)),
    "int": (7, np.int64(7)),
    "bool": (True, np.bool_(True)),
    "numpy scalar": (np.float64(2), np.float32(2)),
    "0-d array": (np.array(3, np.int16), np.int16(3)),
    "uint8": (GRID.astype(np.uint8), GRID.astype(np.uint8)),
    "fortran": (np.asfortranarray(GRID), GRID),
    "strided": (GRID[:, ::2], GRID[:, ::2].copy()),
    "reversed": (GRID[::-1], GRID[::-1].copy()),
    "read-only": (read_only(GRID), GRID),
    "big-endian": (GRID.astype(">f4"), GRID),
    "big-endian int": (GRID.astype(">i4"), GRID.astype(np.int32)),
    "empty": (np.zeros((0, 3)), np.zeros((0, 3), np.float32)),
    "empty list": ([], np.zeros(0, np.float32)),
    "grad": (torch.ones(2, requires_grad=True) * 2, torch.full((2,), 2.0)),
    "bfloat16": (torch.ones(2, dtype=torch.bfloat16), torch.ones(2)),
    "transposed": (torch.from_numpy(GRID).T, torch.from_numpy(GRID.T.copy())),
    "none": ({"a": None, "b": 1}, {"a": None, "b": np.int64(1)}),
    "named": (Point(GRID, 2), Point(GRID, np.int64(2))),
    "mapping": (types.MappingProxyType({"b": GRID, 3: GRID}), {3: GRID, "b": GRID}),
    "user dict": (collections.UserDict(a=GRID), {"a": GRID}),
    "mixed": ([torch.ones(2), np.zeros(1)], [torch.ones(2), torch.zeros(1)]),
    "float64 tensor": (torch.tensor(2, dtype=torch.float64), torch.tensor(2.0)),
    "casts in a dict": (
        {"b": GRID.astype(">f8"), "a": np.ones(3, np.uint8), "c": np.array(2, np.int32)},
        {"a": np.ones(3, np.uint8), "b": GRID, "c": np.int32(2)},
    ),
    "empty leaf": ((np.zeros(0, np.uint8), GRID), (np.zeros(0, np.uint8), GRID)),
}


@pytest.mark.parametrize("name", CLEAN)
def test_messy_input_gives_the_clean_result(echo, name):
    messy, clean = CLEAN[name]
    for _ in range(2):  # the second call takes the encoder's shortcut
        same(echo.infer(messy), clean)


def test_memory_map(echo, tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    same(echo.infer(np.load(tmp_path / "grid.npy", mmap_mode="r"), batched=True), GRID)


def test_tensordict(echo):
    tensordict = pytest.importorskip("tensordict")
    plain = {"a": torch.ones(3, 2), "b": {"c": torch.zeros(3)}}
    same(echo.infer(tensordict.TensorDict(plain, [3]), batched=True), plain)
    same(echo.infer(tensordict.TensorDict(plain)), plain)


def test_key_order_makes_no_difference(echo):
    a, b = np.float32([1]), np.float32([2])
    for x in [{"a": a, "b": b}, {"b": b, "a": a}] * 2:
        same(echo.infer(x), {"a": a, "b": b})


@pytest.mark.parametrize("count", [0, 1, 8, 9, 100])
def test_any_number_of_rows(echo, count):
    x = {"a": np.arange(count * 3, dtype=np.float32).reshape(count, 3), "b": np.arange(count)}
    same(echo.infer(x, batched=True), x)
    same(echo.infer(x["a"], batched=True), x["a"])


def cyclic(kind):
    if kind is dict:
        x = {}
        x["self"] = x
    else:
        x = []
        x += [x, x]
    return x


def doubled(x, times, kind):
    for _ in range(times):
        x = kind([x, x])
    return x


REFUSED = {
    "encoded text": ({"text": b"hello"}, r"sample\['text'\] is a bytes"),
    "an array of them": ({"a": [np.ones(1), np.array([b"x"])]}, r"sample\['a'\]\[1\] .* bytes"),
    "ragged": ({"ids": [[1, 2], [3]]}, r"sample\['ids'\] is a ragged"),
    "objects": (Point(1, np.array([None])), r"sample\['y'\] .* object"),
    "set": ((1, {2}), r"sample\[1\] is a set"),
    "masked": (np.ma.array([1.0, 2.0], mask=[0, 1]), "masked"),
    "sparse": (torch.eye(2).to_sparse(), "sparse"),
    "key": ({1.5: 1}, "key 1.5"),
    "nothing": (None, "no array"),
    "cyclic dict": (cyclic(dict), "contains itself"),
    "cyclic list": (cyclic(list), "contains itself"),
    "list bomb": (doubled(1.0, 31, list), "pass an array"),
    "tuple bomb": (doubled(None, 31, tuple), "too many"),
    "leaves": (tuple(range(5000)), "limit is 4096"),
    "bytes": (np.broadcast_to(np.float32(0), 2**31), "limit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_is_refused_by_name(echo, name):
    x, text = REFUSED[name]
    with pytest.raises(prefetch.InputError, match=text):
        echo.submit(x)
    assert echo.infer(1) == 1


@pytest.mark.filterwarnings("ignore:prefetch. the model is given leaves that differ")
def test_a_batch_whose_leaves_differ_in_rows_goes_whole(echo):
    uneven = {"a": GRID, "b": np.arange(30), "c": np.int64(3)}
    same(echo.infer(uneven, batched=True), uneven)
    for keeps_rows in echo.chunks(batched=True), echo.session(GRID, batched=True):
        with pytest.raises(prefetch.InputError, match="differ in their number of rows"):
            keeps_rows.step(uneven)
    with pytest.raises(prefetch.InputError, match="no batch axis"):
        echo.infer(1.0, batched=True)


@pytest.mark.parametrize("option", [{"timeout": -1}, {"timeout": "1"}, {"key": 1.5}])
def test_bad_arguments(echo, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        echo.infer(1, **option)


def test_a_result_is_the_callers_own(echo):
    x = np.ones((4, 3), np.float32)
    future = echo.submit(x, batched=True)
    x[:] = 5
    result = future.result()
    assert (result == 1).all() and result.flags.owndata and result.flags.writeable

    with torch.inference_mode():
        tensor = echo.infer(torch.ones(3))
    layer = torch.nn.Linear(3, 1)
    layer(tensor).backward()
    assert layer.weight.grad.tolist() == [[1, 1, 1]]
    assert tensor.untyped_storage().nbytes() == 12


arrays = hnp.arrays(
    st.sampled_from(["bool", "uint8", "int16", "int64", "float32", "complex64"]),
    hnp.array_shapes(min_dims=1, min_side=0, max_side=3),
)
structures = st.recursive(
    arrays,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.tuples(inner, st.none(), inner)
        | st.dictionaries(st.text("abc", max_size=2) | st.integers(0, 2), inner, min_size=1)
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(structures, min_size=1, max_size=4))
def test_any_structures_come_back_whole(echo, samples):
    futures = [(echo.submit(x), x) for x in samples * 3]
    for future, x in futures:
        same(future.result(), x)


def test_equal_shapes_share_a_batch_however_many_shapes_wait(start, gate):
    """The shapes outnumber every cache of layouts, in the caller and behind a socket."""
    shapes = 1100
    engine = start(Probe(gate), check=False)
    gate.occupy(engine)
    futures = [engine.submit(sample(1, 5 + n)) for _ in range(2) for n in range(shapes)]
    until(lambda: engine.stats().pending == len(futures) + 1)
    gate.open()
    for future in futures:
        future.result()
    assert engine.stats().batches == shapes + 1
