"""Strings in samples and in results."""

import enum
import logging
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import prefetch
from prefetch import args
from tests.support import HAS_GIL, Probe, is_a_check, sample, until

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


METHODS = ["echo", "spell", "act", "add", "tell"]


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
    for prompt in [], "go", np.array([], object):
        obs = {"state": np.zeros((0, 2), int), "prompt": prompt}
        assert reader.method("act").infer(obs, batched=True).shape == (0, 4)


def test_no_rows_are_tried_with_a_real_text_if_one_has_come():
    def model(x):
        return x["reward"].abs() + torch.tensor([{"go": 1}[task] for task in x["task"]])

    with prefetch.Engine(model) as engine:
        assert engine.infer({"reward": 1.0, "task": "go"}) == 2
        assert engine.infer({"reward": np.zeros(0), "task": []}, batched=True).shape == (0,)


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
    samples = [{"pair": (one, other), "n": len(one)} for one, other in texts]
    assert echo.infer(samples[0]) == samples[0]
    assert echo.infer_many(samples) == list(echo.stream(iter(samples))) == samples
    columns = {"one": [one for one, _ in texts], "other": [other for _, other in texts]}
    assert echo.infer(columns, batched=True) == columns
    pairs = list(map(list, texts))
    assert echo.infer(np.array(texts, object), batched=True) == pairs
    assert echo.infer(pairs, batched=True) == pairs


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
    assert list(reader.stream("ab", prepare=str.upper)) == [code("A"), code("B")]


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


def test_chunks_select_the_actions_beside_a_text(reader):
    echo, obs = reader.method("echo"), {"plan": np.arange(3), "why": "because"}
    assert echo.chunks(select="plan").step(obs) == 0
    for select in None, "why":
        with pytest.raises(prefetch.ModelError, match="numbers, with one H"):
            echo.chunks(select=select).step(obs)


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
        assert cached.method("echo").infer(np.array(pair)) == list(pair)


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
        texts = 600_000 if HAS_GIL else 750_000  # Without a GIL, the allocator rounds sizes up.
        assert texts < engine.stats().cache_bytes < texts + 10_000


@pytest.mark.parametrize(
    ("sample", "batched", "message"),
    [
        ("x" * (LIMIT + 1), False, "sample has a text of over 4,194,304 bytes"),
        ({"a": ["", "é" * (LIMIT // 2 + 1)]}, True, r"sample\['a'\] has a text of over"),
        ({"x": np.zeros(600), "a": "x" * LIMIT}, True, "the limit for a call|served engine"),
        (["x" * LIMIT] * 100_000, True, "the limit for a call"),
        (np.broadcast_to("", 2**31), False, "the limit for a call"),
        (np.zeros((1000, 0), str), False, "empty rows"),
        ("cups", True, "has no batch axis"),
        (["a", None], True, "holds strings, but also None at index 1"),
        (np.array([float("nan"), "a"], object), True, "also nan at index 0"),
        (np.ma.array(["a", "b"], mask=[0, 1]), True, "masked"),
        (args(np.ones(1), mode=enum.StrEnum("Mode", "a").a), False, "is a Mode; pass a plain str"),
        (b"cups", False, "decode it"),
        (args("cups"), False, r"np\.str_"),
    ],
    ids=range(13),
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
        pytest.warns(RuntimeWarning, match="beside other texts"),
    ):
        assert engine.infer_many(["a", "bbb", "cc"]) == ["a", "bbb", "cc"]


def test_one_string_for_a_whole_batch_comes_back_as_it_is():
    with prefetch.Engine(" ".join) as engine, pytest.warns(RuntimeWarning, match="no batch axis"):
        assert engine.infer(["a", "b"], batched=True) == "a b"
        assert engine.infer("c") == "c"


def words_of(texts):
    """Pads each text's tokens, which are the lengths of its words, to the longest text's."""
    rows = [torch.tensor(list(map(len, text.split()))).float() for text in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


@pytest.mark.parametrize("model", [lambda x: words_of(x).mean(1), words_of], ids=["mean", "each"])
@pytest.mark.parametrize(
    ("earlier", "last"),
    [(1, ["a b c", "abcde"]), (6, ["stop", "put the red cup on the top shelf"])],
    ids=["as long", "far apart"],
)
def test_padding_that_shows_is_found_after_texts_that_needed_none(model, earlier, last):
    with prefetch.Engine(model, cache="1MiB") as engine:
        for n in range(earlier):
            engine.infer_many([f"pick cup {n}", f"open drawer {n}"])
        with pytest.warns(RuntimeWarning, match="beside other texts"):
            results = engine.infer_many(last)
        for text, result in zip(last, results, strict=True):
            assert result.tolist() == engine.infer(text).tolist() == model([text])[0].tolist()


def test_padding_that_does_no_harm_is_tried_only_a_few_times(caplog):
    def model(texts):
        if is_a_check():
            logging.warning("a trial")
        return words_of(texts).sum(1)

    with prefetch.Engine(model) as engine:
        for n in range(1, 200):
            assert engine.infer_many(["a", "bb " * n]) == [1, 2 * n]
        assert engine.stats().batches == 199
    assert 0 < caplog.text.count("a trial") < 60


class Instructed(torch.nn.Module):
    gain = 1

    def __init__(self):
        super().__init__()
        self.goal = torch.zeros(())

    def switch(self, texts):
        self.gain = 2 if texts[0] == "fast" else 1
        return torch.zeros(len(texts))

    def aim(self, texts):
        self.goal = torch.tensor(len(texts[0]))
        return torch.zeros(len(texts))

    def act(self, x):
        return x * (self.gain + self.goal)


@pytest.mark.parametrize(
    "calls",
    [
        ["slow", 5, "fast", 5, "slow", 5],
        [5, "fast", 5, "slow", 5],
        ["fast", "slow", 5, "fast", 5],
        ["slow", 0, "faster", 0, 5, "slow", 5],
    ],
)
def test_a_text_that_one_method_leaves_for_another_is_state(calls):
    direct, setter = Instructed(), "aim" if "faster" in calls else "switch"
    with (
        prefetch.Engine(Instructed(), methods=[setter, "act"], cache="1MiB") as engine,
        pytest.warns(RuntimeWarning, match="keeps state"),
    ):
        for x in calls:
            if isinstance(x, str):
                engine.method(setter).infer(x)
                getattr(direct, setter)([x])
            else:
                assert engine.method("act").infer(np.int64(x)) == direct.act(x)


def test_a_large_call_with_a_ragged_result_of_numbers_is_checked():
    with (
        prefetch.Engine(lambda x, _: x.tolist(), ragged=True) as engine,
        pytest.warns(RuntimeWarning, match="differ in their number of rows"),
    ):
        assert len(engine.infer(args(np.arange(5000), np.ones(3)), batched=True)) == 5000


def test_a_history_hands_prepare_texts_with_gaps(reader):
    def prepare(obs, *_):
        return obs | {"prompt": [text or "wait" for text in obs["prompt"]]}

    queue = reader.method("act").chunks(history=2, batched=True, prepare=prepare)
    obs = {"state": np.zeros((2, 1), int), "prompt": ["a", None]}
    assert queue.step(obs).tolist() == [code("a"), code("wait")]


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


def test_texts_count_against_a_limit_in_bytes(gate):
    def model(probe, x):
        return probe(x) if torch.is_tensor(x) else torch.tensor(list(map(len, x)))

    with prefetch.Engine(Probe(gate), forward=model, max_pending="1MB") as engine:
        gate.occupy(engine)
        first = engine.submit("x" * 600_000)
        try:
            with pytest.raises(TimeoutError):
                engine.submit("x" * 600_000, timeout=0)
        finally:
            gate.open()
        assert first.result() == 600_000
        assert list(engine.stream(["x" * 2_000_000, ""] * 2)) == [2_000_000, 0] * 2
