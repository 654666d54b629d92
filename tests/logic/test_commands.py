"""How the commands read their flags, and how `tune` chooses."""

import argparse

import numpy as np
import pytest
import torch

from prefetch._cli import serve, tune


def test_flags_become_the_engines_options():
    serve.add_arguments(parser := argparse.ArgumentParser())
    flags = (
        "--listen x --device cpu,0 --max-pending 1GiB --pad ids=0 x=-1.5 --unpad a b --dtype none"
    )
    assert serve.engine_options(parser.parse_args(flags.split())) == {
        **{"device": ["cpu", 0], "max_pending": "1GiB", "pad": {"ids": 0, "x": -1.5}},
        **{"unpad": ["a", "b"], "dtype": None, "copy": False},
    }


@pytest.mark.slow
def test_tune_never_picks_options_that_change_the_answer():
    tuner = tune.Tuner(tune.Job(lambda x: x + x.element_size(), np.zeros(2)), 4, extras=[])
    tuner.changes = [{"max_batch": 4}, {"max_batch": 256, "dtype": torch.float16}]
    report = tuner.run(lambda *_: None)
    assert [trial.agrees for trial in report.trials] == [True, False]
    assert report.best.options == {"max_batch": 4}
