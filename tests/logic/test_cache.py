import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from prefetch._core.cache import Cache, Entry, cost
from tests.logic.support import ANSWER
from tests.support import linux_only, output_of, python

CAPACITY = 3000
KEYS = st.integers(0, 9).map(lambda number: bytes([number]))


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache = Cache(CAPACITY)
        self.model = []  # (key, data), the least recently used first

    def cost(self, pairs):
        return sum(cost(key, Entry(ANSWER, data, 0, False)) for key, data in pairs)

    @rule(key=KEYS, size=st.sampled_from([0, 10, 500, 2500, 4000]))
    def look_up_or_store(self, key, size):
        entry, known = self.cache.use(key), dict(self.model).get(key)
        assert (entry and entry.data) == known
        pair = key, key * size if known is None else known
        if known is None:
            self.cache.put(key, Entry(ANSWER, pair[1], 0, hinted=False))
        if self.cost([pair]) <= CAPACITY:
            self.model = [other for other in self.model if other != pair] + [pair]
        while self.cost(self.model) > CAPACITY:
            del self.model[0]

    @rule()
    def clear(self):
        self.cache.clear()
        self.model = []

    @invariant()
    def holds_what_the_model_holds(self):
        assert set(self.cache.entries) == set(dict(self.model))
        assert self.cache.size == self.cost(self.model) <= CAPACITY


TestCache = CacheMachine.TestCase

FILL = """
    import sys
    from prefetch._core.cache import Cache, Entry

    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * 4096

    capacity, key_size, result_size, turnovers = map(int, sys.argv[1:])
    cache, before, number = Cache(capacity), resident(), 0
    for _ in range(turnovers):
        for _ in range(max(len(cache.entries), capacity // (key_size + result_size + 400))):
            number += 1
            key, data = number.to_bytes(key_size), number.to_bytes(result_size)
            cache.put(key, Entry(None, data, 0, False))
        print(resident() - before)
"""


@linux_only
@pytest.mark.parametrize(
    ("capacity", "key", "result", "turnovers"),
    [(8 << 20, 32, 36, 100), (20 << 20, 9, 4, 5), (30 << 20, 144, 120, 5), (40 << 20, 32, 1536, 5)],
)
def test_the_bound_holds_for_the_memory_of_the_process(capacity, key, result, turnovers):
    grown = list(map(int, output_of(python(FILL, capacity, key, result, turnovers)).split()))
    assert capacity / 2 < max(grown) <= capacity
