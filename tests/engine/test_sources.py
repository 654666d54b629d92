"""Whatever a stream's source is, each element gets what a call would get. No channel affects it."""

import collections
import dataclasses
import random
import threading

import numpy as np
import pytest
import torch

import prefetch
from tests.internals import busy_stream_threads
from tests.support import PATIENCE, until

Pair = collections.namedtuple("Pair", ["frame", "label"])


@dataclasses.dataclass(frozen=True)
class Record:
    frame: np.ndarray


@pytest.fixture(scope="module")
def engine():
    with prefetch.Engine(lambda x: x, max_batch=4, device="cpu") as engine:
        yield engine


def described(value):
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(described, value))
    return type(value), value.dtype, value.shape, value.tolist()


SAMPLES = [
    lambda n: np.full(3, n, np.float32),
    lambda n: np.full(3, n, np.float64),
    lambda n: np.full(3, n, np.int32),
    lambda n: np.full(3, n, ">f4"),
    lambda n: np.full((3, 1), n, np.float32),
    lambda n: np.arange(n, n + 6, dtype=np.float32)[::2],
    lambda n: np.arange(n, n + 6, dtype=np.float32).reshape(2, 3).T,
    lambda n: np.full(40_000, n, np.float32),
    lambda n: np.ma.array(np.full(3, n, np.float32), mask=[0, 1, 0]),
    lambda n: torch.full((3,), n),
    lambda n: torch.full((3,), float(n), requires_grad=True),
    lambda n: torch.tensor(n),
    lambda n: n,
    lambda n: n + 2**63,
    lambda n: n + 0.5,
    lambda n: n % 2 == 0,
    np.float32,
    lambda n: [n, n],
    lambda n: {"a": np.full(2, n), "b": torch.full((1,), n)},
    lambda n: {"a": np.full(2, n), "c": float(n)},
    lambda n: {"a": np.full(2, n), "c": (n, np.full(1, n))},
    lambda n: {"a": np.full(2, n)},
    lambda n: (np.full(2, n), np.float32(n)),
    lambda n: (np.full(2, n),),
    lambda n: {},
    lambda n: None,
]


def outcome_of(call):
    try:
        return described(call())
    except prefetch.InputError:
        return prefetch.InputError


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_samples_gets_what_each_would_get_alone(engine, seed):
    draw = random.Random(seed)
    for usual in SAMPLES:
        other, share = draw.choice(SAMPLES), draw.choice([0, 0.2])
        samples = [(other if draw.random() < share else usual)(n) for n in range(11)]
        expected = [outcome_of(lambda x=x: engine.infer(x)) for x in samples]
        for source in samples, tuple(samples), (x for x in samples):
            stream = engine.stream(source, capacity=draw.choice([1, 6, None]))
            assert [outcome_of(stream.get) for _ in samples] == expected
            assert list(stream) == []
        if prefetch.InputError not in expected:
            assert list(map(described, engine.infer_many(samples))) == expected


def test_samples_that_differ_only_in_dtype_keep_their_values(engine):
    samples = [np.full(3, n, dtype) for n in range(4) for dtype in (np.float32, np.int32)]
    for results in engine.stream(samples), engine.stream(iter(samples)), engine.infer_many(samples):
        assert list(map(described, results)) == list(map(described, samples))


@pytest.mark.parametrize(
    "source",
    [range(3, 40, 2), np.arange(38.0).reshape(19, 2), np.arange(19), torch.arange(38).view(19, 2)],
    ids=["range", "array", "scalars", "tensor"],
)
def test_a_source_in_hand_needs_no_thread_and_gives_results_of_their_own(source):
    with prefetch.Engine(lambda x: x, max_batch=4, device="cpu") as engine:
        stream = engine.stream(source, start=2, capacity=8)
        until(lambda: stream.ready == 8)
        assert busy_stream_threads(engine) == 0
        items = list(stream.items())
        assert [x.index for x in items] == list(range(2, 19))
        for item in items:
            assert np.array_equal(item.input, source[item.index])
            assert described(item.output) == described(engine.infer(item.input))
            assert not isinstance(item.output, np.ndarray) or item.output.flags.owndata


def test_a_large_capacity_fills_with_nobody_reading(engine):
    before = engine.stats().rows
    with engine.stream(range(1000), capacity=400):
        until(lambda: engine.stats().rows == before + 400)


def test_an_element_that_blocks_is_never_read_by_a_reader(engine):
    class Lazy:
        def __array__(self, dtype=None, copy=None):
            assert release.wait(PATIENCE)
            return np.array(-1)

    release = threading.Event()
    stream = engine.stream([*range(8), Lazy()], capacity=4)
    assert [stream.get(PATIENCE) for _ in range(8)] == list(range(8))
    release.set()
    assert list(stream) == [-1]


# How a buffer is wrapped as an element, and how it is found there again.
WRAPPINGS = {
    "array": (lambda x: x, lambda x: x),
    "tensor": (torch.from_numpy, lambda x: x),
    "memoryview": (memoryview, np.asarray),
    "dict": (lambda x: {"frame": x}, lambda x: x["frame"]),
    "ordered dict": (lambda x: collections.OrderedDict(frame=x), lambda x: x["frame"]),
    "tuple": (lambda x: ([x], "label"), lambda x: x[0][0]),
    "named tuple": (lambda x: Pair(x, "label"), lambda x: x.frame),
    "dataclass": (Record, lambda x: x.frame),
    "nested dataclass": (lambda x: Record({"a": Record(x)}), lambda x: x.frame["a"].frame),
}


def camera(wrap, dtype="f4", shape=(2,), buffers=1):
    frames = [np.zeros(shape, dtype) for _ in range(buffers)]
    elements = list(map(wrap, frames))
    for number in range(30):
        frames[number % buffers][...] = number
        yield elements[number % buffers]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("name", WRAPPINGS)
def test_a_source_may_refill_its_buffers(engine, name, workers):
    def prepare(element):
        until(lambda: len(taken) >= min(3, workers))  # so that the source has moved on
        return unwrap(element)

    (wrap, unwrap), taken = WRAPPINGS[name], []
    source = (taken.append(None) or x for x in camera(wrap, buffers=1 + workers // 3))
    items = list(engine.stream(source, prepare=prepare, workers=workers).items())
    assert [(unwrap(x.input)[0], x.output[0]) for x in items] == [(n, n) for n in range(30)]
    assert type(items[0].input) is type(wrap(np.zeros(1)))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("shape", [(2, 1), (2, 40_000)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["array", "tensor", "dict"])
def test_an_input_is_the_element_as_it_was_taken(engine, name, dtype, shape, batched):
    wrap, unwrap = WRAPPINGS[name]
    items = list(engine.stream(camera(wrap, dtype, shape), batched=batched).items())
    for number in 0, 1, 29:
        got, expected = unwrap(items[number].input), unwrap(wrap(np.full(shape, number, dtype)))
        assert (type(got), got.dtype) == (type(expected), expected.dtype)
        assert np.array_equal(got, expected)
        assert np.array_equal(unwrap(items[number].output), expected)


def test_a_lists_elements_and_other_objects_are_never_copied(engine):
    records, nodes = [{"x": np.zeros(2)} for _ in range(9)], [object() for _ in range(9)]
    for source, given in (records, records), (iter(records), records), ((x for x in nodes), nodes):
        items = engine.stream(source, prepare=lambda _: 0).items()
        assert all(item.input is own for item, own in zip(items, given, strict=True))


@pytest.mark.parametrize("source_of", [list, iter])
def test_an_array_from_a_list_is_its_items_input(engine, source_of):
    arrays = [np.full(3, n, np.float32) for n in range(10)]
    for item, own in zip(engine.stream(source_of(arrays)).items(), arrays, strict=True):
        assert item.input is own
        assert item.output.tolist() == own.tolist()


def test_a_counter_is_copied_as_it_is(engine):
    counters = (collections.Counter(text) for text in ["aab"])
    (item,) = engine.stream(counters, prepare=lambda counts: counts["a"]).items()
    assert (item.input, item.output) == ({"a": 2, "b": 1}, 2)


def test_a_node_is_copied_without_its_tree(engine):
    root = {"children": []}
    root["children"] += [{"parent": root, "x": np.array(n)} for n in range(50)]
    items = engine.stream((x for x in root["children"]), prepare=lambda node: node["x"]).items()
    assert [(x.input["parent"] is root, x.output) for x in items] == [(True, n) for n in range(50)]


def test_a_nested_tensor_is_a_source_of_its_parts(engine):
    parts = [torch.ones(n + 1, 2) for n in range(6)]
    results = engine.stream(torch.nested.nested_tensor(parts, layout=torch.jagged))
    assert [y.tolist() for y in results] == [x.tolist() for x in parts]


def test_an_element_that_cannot_be_copied_ends_the_stream_with_an_error(engine):
    class Huge(np.ndarray):
        def __copy__(self):
            raise MemoryError

    with pytest.raises(prefetch.BrokenError, match="MemoryError"):
        list(engine.stream(x for x in [np.zeros(2), np.zeros(2).view(Huge), np.zeros(2)]))
