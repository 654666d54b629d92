import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefetch._data.encode import Encoder
from prefetch._data.messages import Info
from prefetch._data.rows import Rows, cache_keys
from prefetch._system.pool import LARGE, Pool

LEAVES = st.tuples(st.sampled_from(["u1", ">i2", "f8"]), st.sampled_from([0, 1, 50, LARGE // 3]))


@pytest.fixture(scope="module")
def pool():
    pool = Pool()
    yield pool
    pool.close()


@given(st.lists(LEAVES, min_size=1, max_size=3), st.integers(1, 6), st.data())
def test_rows_keep_their_values_and_keys_however_they_are_cut(pool, leaves, count, data):
    random = np.random.default_rng(0)
    x = {
        str(name): random.integers(0, 99, (width, count)).astype(dtype).T
        for name, (dtype, width) in enumerate(leaves)
    }
    encode = Encoder(Info(4, 4, True, "float32", None, False), pool).encode
    bounds = sorted([0, count, *data.draw(st.lists(st.integers(0, count), max_size=3))])
    places = sorted(data.draw(st.sets(st.integers(0, count - 1), min_size=1)))
    singles = [encode({k: v[n] for k, v in x.items()}, False)[0] for n in range(count)]
    keys = [cache_keys(single, False, None)[0] for single in singles]
    for _ in range(2):  # the second time by the shortcut
        rows, _ = encode(x, True)
        for whole in rows, Rows.joined(rows.split(bounds), pool), Rows.joined(rows.singles()):
            assert whole.is_sound() and cache_keys(whole, True, None) == keys
            for got, wanted in zip(whole.chosen(places).arrays(), x.values(), strict=True):
                np.testing.assert_array_equal(got, wanted[places])
