import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from prefetch._core.cache import Cache, cost
from prefetch._data.layout import Leaf, layout_of
from prefetch._data.rows import Rows
from prefetch._data.tree import LEAF
from tests.support import HAS_GIL, linux_only, output_of, python

CAPACITY = 3000
KEYS = st.lists(st.integers(0, 9).map(lambda n: bytes([n])), min_size=1, max_size=7, unique=True)


def layout(size):
    return layout_of(LEAF, (Leaf("uint8", (size,)),))


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache = Cache(CAPACITY)
        self.model = []  # (key, data), the least recently used first

    def cost(self, pairs):
        return sum(cost(1, layout(len(data))) for _, data in pairs)

    @rule(keys=KEYS)
    def look_up(self, keys):
        found = [(key, dict(self.model).get(key)) for key in keys]
        sizes, rows = {data and len(data) for _, data in found}, self.cache.peek(keys)
        whole = None not in sizes and len(sizes) == 1
        assert (rows and rows.leaves) == ((b"".join(x for _, x in found),) if whole else None)
        self.cache.use(keys)
        used = [pair for pair in found if pair in self.model]
        self.model = [pair for pair in self.model if pair not in used] + used

    @rule(keys=KEYS, size=st.sampled_from([0, 10, 500, 2400, 4000]))
    def store(self, keys, size):
        if not (new := {key: key * size for key in keys if key not in dict(self.model)}):
            return
        self.cache.put(list(new), Rows(layout(size), len(new), (b"".join(new.values()),)))
        fitting = CAPACITY // cost(1, layout(size))
        self.model += list(new.items())[-fitting:] if fitting else []
        while self.cost(self.model) > CAPACITY:
            del self.model[0]

    @invariant()
    def holds_what_the_model_holds(self):
        assert set(self.cache.entries) == set(dict(self.model))
        assert self.cache.size == self.cost(self.model) <= CAPACITY


TestCache = CacheMachine.TestCase

FILL = """
    import sys, numpy as np
    from prefetch._core.cache import Cache
    from prefetch._data.messages import Info
    from prefetch._data.encode import Encoder

    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * 4096

    capacity, key_size, result_size, leaves, turnovers = map(int, sys.argv[1:])
    encode = Encoder(Info(1, 1, True, None, None, False)).encode
    rows, _ = encode([np.ones((16, result_size), "u1")] * leaves, True)
    cache, before, number = Cache(capacity), resident(), 0
    for _ in range(turnovers):
        for _ in range(capacity // (key_size + leaves * result_size + 400) // 16):
            number += 16
            cache.put([key.to_bytes(key_size) for key in range(number, number + 16)], rows)
        print(resident() - before)
"""


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    ("capacity", "key", "result", "leaves", "turnovers"),
    [
        (8 << 20, 32, 36, 1, 100),
        (20 << 20, 9, 4, 1, 5),
        (30 << 20, 144, 120, 1, 5),
        (40 << 20, 32, 1536, 1, 5),
        (20 << 20, 32, 16, 9, 5),
    ],
)
def test_the_bound_holds_for_the_memory_of_the_process(capacity, key, result, leaves, turnovers):
    grown = output_of(python(FILL, capacity, key, result, leaves, turnovers))
    grown = list(map(int, grown.split()))
    # Without a GIL the cache allows for the allocator's worst rounding, which some sizes escape.
    assert capacity / (2 if HAS_GIL else 2.5) < max(grown) <= capacity
