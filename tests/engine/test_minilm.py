import concurrent.futures

import numpy as np
import pytest
import torch

import prefetch

transformers = pytest.importorskip("transformers")
NAME = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_padded_texts_share_batches_and_get_what_they_get_alone():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModel.from_pretrained(NAME)
    random = np.random.default_rng(0)
    words = ["the", "robot", "searches", "a", "tree", "of", "unforeseeable", "moves", "again"]
    lengths = [0, 1, 300, *random.integers(2, 14, 40), *random.integers(14, 90, 17)]
    samples = [tokenizer(" ".join(random.choice(words, length))) for length in lengths]
    with (
        prefetch.Engine(
            model,
            forward=lambda model, batch: model(**batch),
            pad=dict.fromkeys(samples[0], 0),
            unpad=["last_hidden_state"],
        ) as engine,
        concurrent.futures.ThreadPoolExecutor(5) as pool,
    ):
        results = list(pool.map(engine.infer, samples))
        assert engine.stats().batches < len(samples)
    for sample, result in zip(samples, results, strict=True):
        with torch.no_grad():
            alone = model(**{name: torch.tensor([ids]) for name, ids in sample.items()})
        assert list(result) == list(alone)
        for name in result:
            np.testing.assert_allclose(result[name], alone[name][0], atol=1e-4)
