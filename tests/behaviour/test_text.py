"""Strings in samples and in results."""

import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import prefetch
from prefetch import args
from tests.support import Probe, sample, until

LIMIT = 4 << 20
ODD = [
    "",
    " ",
    "cups",
    "a\0",
    "\0",
    "naïve",
    "杯子を重ねる",
    "🤖" * 9,
    "\ud83e",
    "\udcff",
    "é" * 70_000,
]


def code(text):
    return zlib.crc32(text.encode(errors="surrogatepass"))


def codes(texts):
    assert type(texts) is list and {type(text) for text in texts} == {str}
    return torch.tensor(list(map(code, texts)))


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, texts):
        return codes(texts) + self.shift

    def echo(self, sample):
        return sample

    def first(self, pairs):
        return [one for one, _ in pairs]

    def spell(self, numbers):
        return {"word": ["x" * n for n in numbers.tolist()], "next": numbers + 1}

    def act(self, obs):
        return (codes(obs["prompt"]) + obs["state"].flatten(1).sum(1))[:, None] + torch.arange(4)

    def add(self, text, state):
        state = state + codes(text)[:, None]
        return [f"{x}: {total}" for x, total in zip(text, state[:, 0].tolist(), strict=True)], state

    def tell(self, x, prompt):
        return [
            repr(prompt if type(prompt) is str else prompt[row : row + 1]) for row in range(len(x))
        ]


METHODS = ["echo", "first", "spell", "act", "add", "tell"]


@pytest.fixture(scope="module")
def reader(start_once):
    return start_once(Reader(), methods=METHODS, max_batch=4)


@pytest.fixture(scope="module")
def cached(start_once):
    return start_once(Reader(), methods=METHODS, max_batch=4, cache="8MiB")


@pytest.fixture(autouse=True)
def no_warnings(recwarn):
    """Each of the library's warnings here would mean that rows have stopped sharing batches."""
    yield
    assert not [str(x.message) for x in recwarn if str(x.message).startswith("prefetch")]


def test_the_model_gets_a_list_with_a_string_for_each_row(reader):
    expected = list(map(code, ODD))
    assert [reader.infer(text) for text in ODD] == expected
    assert reader.infer_many(ODD) == expected
    assert reader.infer(ODD, batched=True).tolist() == expected
    assert reader.proxy()("cups") == code("cups")
    assert reader.proxy(batched=True)(ODD).tolist() == expected


def test_texts_of_any_lengths_share_a_batch(reader):
    reader.infer_many(["warm", "up"])
    before = reader.stats().batches
    texts = ["", "x" * LIMIT, "é", "y" * 1000]
    assert reader.infer_many(texts) == list(map(code, texts))
    assert reader.stats().batches == before + 1


def test_the_texts_of_separate_calls_share_a_batch(start, gate):
    def model(probe, x):
        if not isinstance(x, dict):  # the call that keeps it busy
            return probe(x)
        return probe(x["x"])[:, 0] + torch.tensor(list(map(len, x["text"])))

    handle = start(Probe(gate), forward=model)
    gate.occupy(handle)
    futures = [handle.submit({"x": sample(n), "text": "t" * 100**n}) for n in range(3)]
    handle.stats()  # which follows the calls to the engine
    gate.open()
    assert [future.result() for future in futures] == [1, 101, 10_002]
    assert gate.batches[1:] == [[0, 1, 2]]


@pytest.mark.parametrize(
    "column",
    [tuple, np.array, lambda x: np.array(x, object), lambda x: list(map(np.str_, x))],
    ids=["a DataLoader's tuple", "array", "objects", "scalars"],
)
def test_a_column_of_strings_may_have_other_types(reader, column):
    texts = ["one", "", "trois", "四", "five"]
    assert reader.infer(column(texts), batched=True).tolist() == list(map(code, texts))
    assert list(reader.stream(column(texts))) == list(map(code, texts))


def test_a_single_string_stands_for_every_row(reader):
    state = np.arange(6)[:, None]
    got = reader.method("act").infer({"state": state, "prompt": "go"}, batched=True)
    assert got[:, 0].tolist() == [code("go") + n for n in range(6)]


def test_no_rows_give_an_empty_result(reader):
    assert reader.infer([], batched=True).shape == (0,)
    for prompt in [], "go":
        obs = {"state": np.zeros((0, 2), int), "prompt": prompt}
        assert reader.method("act").infer(obs, batched=True).shape == (0, 4)


def test_the_model_may_return_strings(reader):
    spell = reader.method("spell")
    assert spell.infer(np.int64(3)) == {"word": "xxx", "next": 4}
    sizes = [0, 100_000, 1, 2, 3, 5, 0]  # which takes two batches
    assert spell.infer(torch.tensor(sizes), batched=True)["word"] == ["x" * n for n in sizes]
    assert [x["word"] for x in spell.stream(np.array(sizes))] == ["x" * n for n in sizes]


def test_a_str_argument_is_a_constant_and_a_numpy_string_is_a_text(reader):
    tell, x = reader.method("tell"), np.zeros(1)
    assert tell.infer(args(x, "go")) == "'go'"
    assert [tell.infer(args(x, prompt=np.str_(text))) for text in ("go", "on")] == [
        "['go']",
        "['on']",
    ]
    assert tell.infer(args(np.zeros(2), ["a", "b"]), batched=True) == ["['a']", "['b']"]


TEXTS = st.text(st.characters(), max_size=6) | st.sampled_from(ODD)


@settings(max_examples=25)
@given(texts=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=11), uses_cache=st.booleans())
def test_texts_come_back_as_they_went(reader, cached, texts, uses_cache):
    echo = (cached if uses_cache else reader).method("echo")
    samples = [{"pair": [one, other], "n": len(one)} for one, other in texts]
    assert echo.infer(samples[0]) == samples[0]
    assert echo.infer_many(samples) == list(echo.stream(iter(samples))) == samples
    columns = {"one": [one for one, _ in texts], "other": [other for _, other in texts]}
    assert echo.infer(columns, batched=True) == columns
    first = (cached if uses_cache else reader).method("first")
    assert first.infer(np.array(texts, object), batched=True) == columns["one"]


def test_streams_take_texts(reader):
    texts = ODD * 3
    for source in texts, iter(texts):
        items = list(reader.stream(source).items())
        assert [(x.input, x.output) for x in items] == [(text, code(text)) for text in texts]
    loader = torch.utils.data.DataLoader([(text, n) for n, text in enumerate(ODD)], batch_size=5)
    batches = list(reader.method("echo").stream(loader, batched=True))
    assert [text for texts, _ in batches for text in texts] == ODD
    with pytest.raises(TypeError, match="source is one str"):
        reader.stream("cups")


@pytest.mark.parametrize("history", [None, 2])
def test_chunks_take_a_prompt(reader, history):
    act = reader.method("act")
    obs = {"state": np.zeros(2, int), "prompt": "go"}
    assert act.chunks(history=history).step(obs) == code("go")
    queue = act.chunks(history=history, batched=True)
    for prompt, each in (
        (["a", "bc"], ["a", "bc"]),
        (np.array(["e", "f"], object), "ef"),
        ("d", "dd"),
    ):
        obs = {"state": np.zeros((2, 1), int), "prompt": prompt}
        assert queue.step(obs).tolist() == list(map(code, each))
        queue.reset()


def test_sessions_take_and_return_texts(reader):
    add, a, b = reader.method("add"), code("a"), code("bb")
    with add.session(np.zeros(1, int)) as session:
        assert [session.step(text) for text in ("a", "bb")] == [f"a: {a}", f"bb: {a + b}"]
    with add.session(np.zeros((6, 1), int), batched=True) as session:  # which has two shards
        session.step(["a"] * 6)
        assert session.step(["a"] * 5 + ["bb"]) == [f"a: {2 * a}"] * 5 + [f"bb: {a + b}"]
    with pytest.raises(prefetch.InputError, match=r"state\['said'\] is text"):
        add.session({"said": "a"})


def test_a_text_has_one_cache_key_in_any_kind_of_call(cached):
    texts = [f"cached {text}" for text in ODD]
    cached.infer(texts, batched=True)
    rows = cached.stats().rows
    assert (
        [cached.infer(text) for text in texts] == cached.infer_many(texts) == list(map(code, texts))
    )
    assert cached.stats().rows == rows


def test_keys_tell_where_one_text_ends(cached):
    for pair in ("ab", "c"), ("a", "bc"), ("abc", ""), ("", "abc"):
        assert cached.method("echo").infer(pair) == pair
        assert cached.method("first").infer(np.array(pair)) == pair[0]


def test_hinted_texts_are_hits(cached):
    before = cached.stats().rows
    cached.prefetch(["soon", "later", "soon"], batched=True)
    until(lambda: cached.stats().rows == before + 2)
    assert cached.infer_many(["later", "soon"]) == [code("later"), code("soon")]
    assert cached.stats().rows == before + 2


def test_the_cache_counts_the_texts_that_it_keeps():
    with prefetch.Engine(Reader(), methods=METHODS, cache="1MiB") as engine:
        spell = engine.method("spell")
        spell.infer(np.array([1, 600_000, 2, 600_001, 3]), batched=True)
        assert 600_000 < engine.stats().cache_bytes < 610_000


@pytest.mark.parametrize(
    ("sample", "batched", "message"),
    [
        ("x" * (LIMIT + 1), False, "sample has a text of over 4,194,304 bytes"),
        ({"a": ["", "é" * (LIMIT // 2 + 1)]}, True, r"sample\['a'\] has a text of over"),
        ({"x": np.zeros(600), "a": "x" * LIMIT}, True, "the limit for a call|served engine"),
        (["x" * LIMIT] * 100_000, True, "the limit for a call"),
        ("cups", True, "has no batch axis"),
        (["a", None], True, "holds strings, but also None at index 1"),
        (np.array([float("nan"), "a"], object), True, "also nan at index 0"),
        (b"cups", False, "decode it"),
        (args("cups"), False, r"np\.str_"),
    ],
    ids=range(9),
)
def test_bad_texts_are_refused(reader, sample, batched, message):
    with pytest.raises(prefetch.InputError, match=message):
        reader.infer(sample, batched=batched)
    assert reader.infer("fine") == code("fine")


def test_a_text_that_fails_fails_alone():
    with prefetch.Engine(lambda texts: torch.tensor(list(map(int, texts)))) as engine:
        items = list(engine.stream(["1", "2", "three", "4"]).items())
    assert [item.output for item in items] == [1, 2, None, 4]
    assert "three" in str(items[2].error)


def test_texts_go_beside_padded_leaves():
    def model(x):
        return {"sum": x["ids"].sum(1), "tag": [tag.upper() for tag in x["tag"]], "ids": x["ids"]}

    samples = [{"ids": np.arange(1, n), "tag": "t" * n} for n in (3, 9, 5)]
    with prefetch.Engine(model, pad={"ids": 0}) as engine:
        results = engine.infer_many(samples)
        assert engine.stats().batches == 1
    assert [(x["sum"], x["tag"], len(x["ids"])) for x in results] == [
        (3, "TTT", 2),
        (36, "T" * 9, 8),
        (10, "TTTTT", 4),
    ]
    with (
        prefetch.Engine(model, pad=0) as engine,
        pytest.raises(prefetch.InputError, match="no `pad`"),
    ):
        engine.infer("cups")


@pytest.mark.parametrize("each", [str.split, str.upper, len, lambda text: {"words": text.split()}])
def test_ragged_results_may_hold_strings(each):
    texts = ["stack the cups", "", "go", "\ud83e x"]
    with prefetch.Engine(lambda texts: list(map(each, texts)), ragged=True) as engine:
        assert (
            engine.infer(texts, batched=True) == engine.infer_many(texts) == list(map(each, texts))
        )


def test_a_model_that_mixes_texts_runs_each_call_alone():
    def shorten(texts):
        return [text[: min(map(len, texts))] for text in texts]

    with (
        prefetch.Engine(shorten) as engine,
        pytest.warns(RuntimeWarning, match="beside other rows"),
    ):
        assert engine.infer_many(["a", "bbb", "cc"]) == ["a", "bbb", "cc"]


def test_one_string_for_a_whole_batch_comes_back_as_it_is():
    with prefetch.Engine(" ".join) as engine, pytest.warns(RuntimeWarning, match="no batch axis"):
        assert engine.infer(["a", "b"], batched=True) == "a b"
        assert engine.infer("c") == "c"


class Instructed(torch.nn.Module):
    goal = ""

    def instruct(self, texts):
        self.goal = texts[0]
        return torch.zeros(len(texts))

    def act(self, x):
        return x + len(self.goal)


@pytest.mark.parametrize("acts_first", [False, True])
def test_a_text_that_one_method_leaves_for_another_is_state(acts_first):
    with (
        prefetch.Engine(Instructed(), methods=["instruct", "act"], cache="1MiB") as engine,
        pytest.warns(RuntimeWarning, match="keeps state"),
    ):
        if acts_first:
            assert engine.method("act").infer(np.int64(0)) == 0
        for goal in "a", "bbb", "a":
            engine.method("instruct").infer(goal)
            assert engine.method("act").infer(np.int64(0)) == len(goal)


def test_a_model_that_remembers_its_embeddings_still_shares_batches():
    known = {}

    def model(texts):
        for text in set(texts) - known.keys():
            known[text] = torch.tensor(list(text.encode())).float().mean()
        return torch.stack([known[text] for text in texts])

    with prefetch.Engine(model) as engine:
        assert engine.infer_many(["a", "c", "ac", "a"]) == [97, 99, 98, 97]
        assert engine.stats().batches == 1


@pytest.mark.slow
def test_batches_with_text_are_not_compiled():
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        return graph

    with pytest.warns(RuntimeWarning, match="neither compiled nor graphed"):
        engine = prefetch.Engine(Reader(), example="a", compile={"backend": backend})
    with engine:
        assert engine.infer_many(ODD) == list(map(code, ODD))
    assert not compiled


def test_prompts_that_are_passed_as_constants_get_a_warning():
    with (
        prefetch.Engine(Reader(), methods=METHODS) as engine,
        pytest.warns(match=r"np\.str_\(prompt"),
    ):
        for n in range(8):
            engine.method("tell").infer(args(np.zeros(1), f"stack {n} cups"))
