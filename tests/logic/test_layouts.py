"""Equal layouts are one object for as long as anything holds them, and no longer."""

import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

from prefetch._data import layout as layouts
from prefetch._data.layout import Leaf, layout_from, layout_of
from prefetch._data.tree import LEAF


def of_lengths(lengths):
    return [layout_of(LEAF, (Leaf("int16", (length, 7)),)) for length in lengths]


def test_a_layout_that_every_cache_has_dropped_is_still_the_only_one():
    [held] = of_lengths([0])
    for other in of_lengths(range(1, 1100)):
        layout_from(other.code)
    assert held is layout_from(held.code) is pickle.loads(pickle.dumps(held)) is of_lengths([0])[0]


def test_layouts_that_nothing_holds_are_forgotten():
    first = weakref.ref(of_lengths([10_000])[0])
    for length in range(10_001, 30_000):
        of_lengths([length])
    assert first() is None
    assert len(layouts._live._references) < 15_000


def test_threads_that_race_to_make_a_layout_get_the_same_one():
    lengths, interval = range(40_000, 42_000), sys.getswitchinterval()
    of_lengths(lengths)  # which leaves dead entries in their way
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(of_lengths, [lengths] * 4)
    finally:
        sys.setswitchinterval(interval)
    assert others == [first] * 3
