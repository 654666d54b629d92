"""How often the inference thread gives up the GIL between two batches on a GPU."""

import os

import pytest

from tests.cuda.support import standin_only
from tests.support import output_of, python

pytestmark = pytest.mark.cuda


RELEASES = """
    import numpy as np, prefetch
    from prefetch._core.core import Core
    from tests.cuda.support import GRAPHED, echo, prove_graphs, standin

    counts, finish = [], Core.finish

    def counting(*arguments):
        counts.append(standin.gil_releases())
        finish(*arguments)

    Core.finish = counting
    standin.set_seed(0)
    with prefetch.Engine(echo, **GRAPHED) as engine:
        prove_graphs(engine)
        engine.infer(np.zeros((160, 4), np.float32), batched=True)  # so it never waits for a caller
    print(max(np.diff(counts)))
"""


@standin_only
def test_a_small_batch_gives_up_the_gil_twice():
    environment = os.environ | {"LD_PRELOAD": os.environ["CUDA_STANDIN"]}
    releases = output_of(python(RELEASES, env=environment)).strip()
    if releases == "0":
        pytest.skip("this Python is linked statically, so its calls can't be counted")
    assert releases == "2"
