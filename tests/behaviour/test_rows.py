"""A caller gets its own rows, whole, or an error that names the leaf and the fix."""

import collections

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import prefetch
from tests.support import Probe, sample, until

X = np.random.default_rng(0).normal(size=(8, 5, 3)).astype(np.float32)


def lstm(layers=2):
    torch.manual_seed(0)
    return nn.LSTM(3, 4, num_layers=layers, batch_first=True)


def in_one_batch(engine, gate, samples):
    """Their futures. The model must pass `gate` for the sample that keeps it busy."""
    gate.occupy(engine)
    futures = list(map(engine.submit, samples))
    until(lambda: engine.stats().pending == len(samples) + 1)
    gate.open()
    return futures


class Gated(nn.Module):
    def __init__(self, gate, inner):
        super().__init__()
        self.probe, self.inner = Probe(gate), inner

    def forward(self, x):
        return self.probe(x) if x.shape[1:] == (2,) else self.inner(x)


# ---- The batch axis


@pytest.mark.parametrize("layers", [2, 3])
@pytest.mark.parametrize("callers", [2, 3, 4, 6, 8])
def test_a_state_whose_batch_axis_is_second_is_never_dealt_out(gate, layers, callers):
    with prefetch.Engine(Gated(gate, lstm(layers)), device="cpu") as engine:
        for future in in_one_batch(engine, gate, X[:callers]):
            with pytest.raises(prefetch.ModelError, match=r"output\[1\]\[0\].*movedim") as caught:
                future.result()
            assert caught.value.kind == "ValueError"


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_batched_call_gets_an_output_with_another_batch_axis_as_it_is(start, rows):
    engine, x = start(lstm(), max_batch=4, cache="1MB"), torch.from_numpy(X[:rows])
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(engine.infer(x, batched=True), lstm()(x))
        torch.testing.assert_close(list(engine.stream([x] * 9, batched=True)), [lstm()(x)] * 9)


@pytest.mark.parametrize("max_batch", [2, 64])
def test_an_example_shows_the_axis_at_the_start(max_batch):
    with pytest.warns(RuntimeWarning, match="runs alone.*movedim.*session"):
        prefetch.Engine(lstm(), example=X[0], max_batch=max_batch).close()


def test_a_constant_leaf_is_not_found_by_halving(gate):
    with prefetch.Engine(Gated(gate, lambda x: (x, torch.arange(2))), device="cpu") as engine:
        for future in in_one_batch(engine, gate, X):
            with pytest.raises(prefetch.ModelError, match=r"output\[1\]"):
                future.result()


def test_a_sample_that_spoils_the_row_count_fails_alone(gate):
    with prefetch.Engine(Gated(gate, lambda x: x[x[:, 0] >= 0]), device="cpu") as engine:
        values = [1, 2, 3, -1, 4]
        futures = in_one_batch(engine, gate, [sample(value, 4) for value in values])
        assert isinstance(futures.pop(3).exception(), prefetch.ModelError)
        assert [future.result()[0] for future in futures] == [1, 2, 3, 4]


# ---- Lists


def detector(x):
    """As many boxes as the image's first value says."""
    return [{"boxes": image.expand(int(image[0]), -1), "count": image[0]} for image in x]


def one_box_each(x):
    return [{"boxes": image.expand(len(x), -1)} for image in x]


@pytest.mark.parametrize("model", [detector, one_box_each])
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_list_that_follows_the_rows_is_not_dealt_out(model, rows):
    x = torch.full((rows, 4), float(rows))
    with prefetch.Engine(model, device="cpu") as engine:
        torch.testing.assert_close(engine.infer(x, batched=True), model(x))
        with pytest.raises(prefetch.ModelError, match="ragged=True"):
            engine.infer_many(x)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_list_of_a_fixed_length_is_structure(rows):
    with prefetch.Engine(lambda x: [{"y": x * n} for n in range(rows)], device="cpu") as engine:
        heads = engine.infer(X[:rows], batched=True)
    assert_array_equal([head["y"] for head in heads], [X[:rows] * n for n in range(rows)])


def test_ragged_gives_each_caller_its_own_element(start):
    engine = start(detector, ragged=True, max_batch=2, cache="1MB", example=sample(1))
    counts = [3, 0, 200, 1, 3]
    batch = np.stack([sample(count) for count in counts])
    singles = [future.result() for future in list(map(engine.submit, batch))]
    for found in singles, engine.infer(batch, batched=True), list(engine.stream(batch)):
        assert [each["boxes"].shape for each in found] == [(count, 2) for count in counts]
        assert [each["count"] for each in found] == counts
    assert_array_equal(engine.infer(torch.full((2,), 2.0))["boxes"], torch.full((2, 2), 2.0))
    assert engine.infer(batch[:0], batched=True) == []


def test_ragged_elements_differ_in_structure_and_span_batches():
    elements = [None, {"a": np.ones(300, np.int8)}, (1.5, [])]
    with prefetch.Engine(lambda x: [elements[n] for n in x], ragged=True, max_batch=1) as engine:
        np.testing.assert_equal(engine.infer(np.arange(3), batched=True), elements)


@pytest.mark.parametrize(
    ("model", "message"),
    [(lambda x: x, "must be a list of 1"), (lambda x: [{"a": b"cat"}], r"output\[0\]\['a'\]")],
)
def test_ragged_refuses_any_other_output(model, message):
    with (
        prefetch.Engine(model, ragged=True) as engine,
        pytest.raises(prefetch.ModelError, match=message),
    ):
        engine.infer(1)


def test_an_empty_list_passes_through(start):
    result = start(lambda x: {"y": x, "attentions": [], "more": ()}).infer(3)
    assert result == {"y": 3, "attentions": [], "more": ()}


# ---- Padding


@pytest.mark.parametrize("lengths", [[5, 16, 20], [16, 5], [20, 5]])
@pytest.mark.parametrize("cache", [0, "1MB"])
def test_unpad_leaves_a_feature_axis_of_the_padded_length_alone(lengths, cache):
    def model(x):
        return {"tokens": x * 2, "pooled": x.sum(1, keepdim=True).expand(-1, 16)}

    with prefetch.Engine(model, pad=0, unpad=True, cache=cache) as engine:
        for length in lengths * 2:
            result = engine.infer(np.ones(length))
            assert result["tokens"].tolist() == [2] * length
            assert result["pooled"].tolist() == [length] * 16


@pytest.mark.parametrize(
    "model",
    [
        lambda x: nn.functional.pad(x, (0, -x.shape[1] % 2)),
        lambda x: nn.functional.pad(x, (0, -x.shape[1] % 16)),
        lambda x: x[:, :16],
        lambda x: x[:, ::2],
        lambda x: x[:, None] * x[..., None],
    ],
    ids=["to even", "in windows", "truncating", "strided", "pairs"],
)
@pytest.mark.parametrize("unpad", [False, True])
def test_an_output_that_follows_the_length_in_any_way_has_its_own_shape(model, unpad):
    samples = [torch.rand(length) for length in (15, 16, 6, 5, 30, 20, 17, 24)]
    with prefetch.Engine(model, pad=0, unpad=unpad, device="cpu") as engine:
        for chosen in samples[:2], samples, samples[::-1]:
            expected = [model(x[None])[0] for x in chosen]
            torch.testing.assert_close(engine.infer_many(chosen), expected)


@pytest.mark.parametrize("later", [(17, 19), (18, 20)])
def test_an_output_that_is_truncated_follows_the_length_only_below_its_limit(later):
    with prefetch.Engine(lambda x: x[:, :20], pad=0, device="cpu") as engine:
        for lengths in (21, 22, 24), later:
            samples = [torch.rand(length) for length in lengths]
            torch.testing.assert_close(engine.infer_many(samples), [x[:20] for x in samples])


def test_padding_stays_for_a_model_that_needs_it():
    def in_eights(x):
        return {"tokens": x.unflatten(1, (-1, 8)).flatten(1), "pooled": x[:, :1].expand(-1, 16)}

    with prefetch.Engine(nn.Linear(16, 16), pad=0, unpad=True) as engine:
        assert [engine.infer(np.ones(n)).shape for n in (5, 16, 7)] == [(5,), (16,), (7,)]
    with prefetch.Engine(in_eights, pad=0, unpad=True, device="cpu") as engine:
        for lengths in [8], [5], [13, 3, 8], [20]:
            results = engine.infer_many([np.ones(n) for n in lengths])
            assert [tuple(map(len, x.values())) for x in results] == [(n, 16) for n in lengths]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: {"value": x.sum(1), "log_std": torch.zeros(3)}, "log_std.*first axis"),
        (lambda x: x.unbind(0), "ragged=True"),
    ],
)
def test_the_first_batch_deals_out_no_leaf_that_has_its_size_by_chance(model, message):
    engine = prefetch.Engine(model, device="cpu")
    with engine, pytest.raises(prefetch.ModelError, match=message):
        engine.infer_many(np.ones((3, 3)))


# ---- Samples


def concatenate(obs):
    return torch.cat(list(obs["state"].values()), 1)


def test_keys_come_in_the_order_of_the_first_sample_and_share_the_cache(start):
    engine = start(concatenate, cache="1MB")
    assert engine.infer({"state": {"z": [1], "a": [2]}}).tolist() == [1, 2]
    assert engine.infer({"state": {"a": [2], "z": [1]}}).tolist() == [1, 2]
    assert engine.infer({"state": {"a": [4, 5], "z": [3]}}).tolist() == [3, 4, 5]
    assert engine.stats().hits == 1


def test_the_example_sets_the_order_for_every_client(start):
    engine = start(lambda obs: torch.stack(list(obs.values()), 1), example={"z": 0, "a": 0})
    with start.engines[0].client() as client:
        for handle in client, engine, client:
            assert handle.infer({"a": np.array(2), "z": np.array(1)}).tolist() == [1, 2]


@pytest.mark.parametrize(
    "ints", [[1, 2**63], [[2**64 - 1], [0]], 2**63, [np.uint64(2**63 + 1), 1], [-1, 2**63 - 1]]
)
def test_large_ints_stay_exact(ints):
    with prefetch.Engine(lambda x: x) as engine:
        result = engine.infer(ints)
    assert result.dtype.kind in "iu" and result.tolist() == ints


@pytest.mark.parametrize("ints", [[-1, 2**63], [2**64], 2**64])
def test_ints_that_fit_no_dtype_are_refused(ints):
    with (
        prefetch.Engine(lambda x: x) as engine,
        pytest.raises(prefetch.InputError, match="neither int64 nor uint64"),
    ):
        engine.infer(ints)


def test_a_named_tuple_that_is_defined_again_comes_back_as_the_new_class(start):
    for _ in range(2):
        kind = collections.namedtuple("Step", "value logits")
        assert type(start(lambda x, kind=kind: kind(x, x)).infer(1)) is kind


# ---- Failures


def test_one_absurd_sample_sets_no_limit_for_the_others(gate):
    sizes = []

    def greedy(x):
        sizes.append(len(x))
        return x + torch.empty(int(x.max())).numel() * 0

    with prefetch.Engine(Gated(gate, greedy), device="cpu") as engine:
        futures = in_one_batch(engine, gate, [sample(value, 1) for value in (1, 2, 1e17, 3)])
        assert [bool(future.exception()) for future in futures] == [False, False, True, False]
        sizes.clear()
        assert_allclose(engine.infer(np.ones((8, 1)), batched=True), np.ones((8, 1)))
    assert sizes == [8]


def one_at_a_time(x):
    return x * x[:, 0].item()


def test_a_model_that_works_only_on_single_rows_warns_once(start):
    engine = start(one_at_a_time)
    with pytest.warns(RuntimeWarning, match="fails on every batch.*max_batch=1") as caught:
        for _ in range(2):
            results = engine.infer(np.arange(8)[:, None], batched=True)
        until(lambda: engine.stats() and caught.list)
    assert len(caught) == 1 and [result[0] for result in results] == [n * n for n in range(8)]
    assert engine.stats().failed_passes == 0


@pytest.mark.filterwarnings("error:prefetch")
def test_one_bad_sample_is_no_cause_for_that_warning(gate):
    with prefetch.Engine(Probe(gate), device="cpu") as engine:
        for place in range(8):
            samples = [sample(-1 if n == place else n) for n in range(8)]
            futures = in_one_batch(engine, gate, samples)
            assert sum(bool(future.exception()) for future in futures) == 1
