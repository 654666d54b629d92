"""The frames of openpi's protocol, against the codec of openpi's own client."""

import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from openpi_client import msgpack_numpy as theirs

from prefetch import InputError
from prefetch._data.openpi import decode, encode
from tests.support import HAS_GIL

NUMBERS = st.sampled_from(["?", "u1", "<i2", ">i4", "<u8", "<f2", ">f4", "<f8"]).map(np.dtype)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
PLAIN = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
LEAVES = st.one_of(
    PLAIN,
    arrays.arrays(NUMBERS | st.just("<U3"), SHAPES),
    NUMBERS.flatmap(arrays.from_dtype),
)


def nested(leaves, keys):
    def containers(parts):
        return st.lists(parts, max_size=3) | st.dictionaries(keys, parts, max_size=3)

    return st.recursive(leaves, containers, max_leaves=6)


VALUES = nested(LEAVES, st.text(max_size=3))
DTYPES = st.sampled_from(["|O", "O8", "V8", "<f4,O", "<M8[s]", "<f3", "<U0", "<U999999999", "T"])
FORGED = st.fixed_dictionaries(
    {
        b"data": st.binary(max_size=8) | PLAIN,
        b"dtype": DTYPES | NUMBERS.map(lambda dtype: dtype.str) | nested(PLAIN, st.text()),
    },
    optional={
        b"__ndarray__": PLAIN,
        b"__npgeneric__": PLAIN,
        b"shape": st.lists(st.integers(-1, 2) | PLAIN, max_size=3) | PLAIN,
    },
)


@st.composite
def damaged(draw):
    frame = theirs.packb(draw(VALUES))
    start = draw(st.integers(0, len(frame)))
    end = draw(st.integers(start, len(frame)))
    return frame[:start] + draw(st.binary(max_size=5)) + frame[end:]


BAD_FRAMES = st.binary() | damaged() | nested(FORGED, PLAIN).map(msgpack.packb)


@settings(max_examples=50)
@given(VALUES)
def test_each_side_reads_what_the_other_writes(value):
    frame = theirs.packb(value)  # Equal frames mean equal types, shapes and bits.
    assert theirs.packb(decode(frame)) == frame
    assert theirs.packb(theirs.unpackb(encode(value))) == frame


def test_bytes_are_read_as_text_and_sent_as_they_are():
    data = "杯子".encode()
    value = [data, np.bytes_(data), np.array([data])]
    first, second, array = decode(theirs.packb(value))
    assert [first, second, *array] == ["杯子"] * 3
    assert theirs.unpackb(encode(value)) == value


def test_int_keys_are_sent_as_strings():
    assert theirs.unpackb(encode({"aux": ({0: 1},)})) == {"aux": [{"0": 1}]}


def with_text_for_bytes(value):
    if isinstance(value, dict):
        return {key: with_text_for_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_text_for_bytes, value))
    return value.decode() if isinstance(value, bytes) else value


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_bad_frame_is_refused_or_read_as_openpi_reads_it(count):
    @settings(max_examples=count)
    @given(BAD_FRAMES)
    def check(frame):
        try:
            value = decode(frame)
        except InputError:
            return
        assert theirs.packb(value) == theirs.packb(with_text_for_bytes(theirs.unpackb(frame)))

    check()


def array(**changes):
    fields = {"__ndarray__": True, "data": bytes(8), "dtype": "<f4", "shape": [2]} | changes
    return msgpack.packb({"x": {name.encode(): value for name, value in fields.items()}})


def scalar(data, dtype):
    return msgpack.packb({b"__npgeneric__": True, b"data": data, b"dtype": dtype})


BAD = {
    "objects": (array(dtype="|O", shape=[1]), r"observation\['x'\].*dtype is '\|O'"),
    "objects in a field": (array(dtype=[["a", "O"]], shape=[1]), "Expected `str`"),
    "too few bytes": (array(shape=[3]), r"8 bytes are no array of float32 with shape \(3,\)"),
    "too many bytes": (array(shape=[1]), "8 bytes are no array"),
    "a negative size": (array(shape=[-1]), ">= 0"),
    "endless nothing": (array(dtype="<U0", data=b"", shape=[2**40]), "no array"),
    "no Unicode": (array(dtype="<U1", data=b"\xff" * 8), "no valid text"),
    "a JPEG": (msgpack.packb({"x": b"\xff\xd8"}), "as an array of uint8"),
    "many strings": (theirs.packb(np.full(70_000, "a")), "65,536 values"),
    "strides": (array(strides=[0]), "needs str keys"),
    "an int key": (msgpack.packb({1: 2}), "needs str keys"),
    "an overflow": (scalar(300, "|u1"), "out of bounds"),
    "a size for a string": (scalar(2**40, "|S1"), "Expected `bytes`"),
    "an extension": (msgpack.packb([msgpack.ExtType(1, b"")]), "extension"),
    "nothing": (b"", "not one value"),
    "two values": (b"\x01\x02", "not one value"),
    "a list that never comes": (b"\xdd\xff\xff\xff\xff", "not one value"),
    "many short lists": (msgpack.packb([[0] * 3] * 2**14 + [0]), "65,536 values"),
    "deep": (b"\x91" * 40 + b"\x00", "nested more than 32"),
    "deeper than the stack": (b"\x91" * 1_000_000 + b"\x00", "not one value"),
    "many empty maps": (b"\xdd\x00\x20\x00\x00" + b"\x80" * 2**21, "send arrays"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_refusal_says_why_and_costs_little_memory(name):
    frame, why = BAD[name]
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=why):
            decode(frame)
        assert tracemalloc.get_traced_memory()[1] < (5e6 if HAS_GIL else 6e6)  # for longer headers
    finally:
        tracemalloc.stop()
