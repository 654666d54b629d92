import ctypes
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefetch._system import pool as pools
from prefetch._system.memory import copy_on_write, has_memfd
from prefetch._system.pool import LARGE, Pool
from tests.support import until

pytestmark = pytest.mark.skipif(not has_memfd(), reason="needs memfd")
either = pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])


def filled(pool, size, value):
    block = pool.take(size)
    block[:] = value
    return block


@either
@given(st.lists(st.tuples(st.integers(LARGE, 5 * LARGE), st.integers(0, 9)), max_size=30))
def test_a_block_keeps_its_bytes_whatever_is_taken_or_shrunk(shared, steps):
    pool, held = Pool(shared), {}
    for size, name in steps:
        held[name] = filled(pool, size, name + 1), size
        if name % 2:
            pool._shrink()
    pool.close()
    for name, (block, size) in held.items():
        assert len(block) == size and (block == name + 1).all()


@either
@pytest.mark.parametrize("view", [lambda x: x[5:][5:], lambda x: np.ndarray(2, "f4", x[8:])[1:]])
def test_a_block_is_used_again_only_when_its_last_view_has_gone(shared, view):
    pool = Pool(shared)
    block = pool.take(LARGE)
    place, kept = block.place(), view(block)
    del block
    other = pool.take(LARGE)
    assert other.place() != place
    del kept
    assert pool.take(LARGE).place() == place
    pool.close()
    assert pool.take(LARGE) is None


@either
def test_it_shrinks_after_a_burst(shared, monkeypatch):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    monkeypatch.setattr(pools, "_SHRINK_EVERY", 0.01)
    pool = Pool(shared)
    kept, *burst = [filled(pool, 8 << 20, 1) for _ in range(13)]
    peak = resident()
    burst.clear()
    until(lambda: resident() < peak - (80 << 20))
    assert (kept == 1).all()
    pool.close()


def test_writes_to_a_copy_on_write_view_reach_nobody():
    pool = Pool(shared=True)
    block = filled(pool, LARGE, 1)
    view = copy_on_write(block)
    view += 1
    assert (block == 1).all() and copy_on_write(block) is None is copy_on_write(block[4096:])
    del view
    assert (copy_on_write(block) == 1).all()

    place, view = block.place(), copy_on_write(block)
    del block
    assert filled(pool, LARGE, 3).place() != place and (view == 1).all()
    pool.close()


def test_locked_memory_is_never_read_through_a_view():
    pool = Pool(shared=True)
    block = filled(pool, LARGE, 1)
    overlay = block.place()[0]._overlay
    if ctypes.CDLL(None).mlock(overlay, ctypes.c_size_t(8192)):  # as `mlockall` does
        pytest.skip("this process may not lock memory")
    block[:] = 7
    assert copy_on_write(block) is None
    pool.close()
