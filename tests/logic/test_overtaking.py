import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from prefetch._data.messages import DIRECT, STREAM, Cancel, Promote, Request
from prefetch._ray.overtaking import Overtaking
from tests.logic.support import rows_of

IDS = st.sets(st.integers(0, 7))


@given(IDS, IDS, st.randoms(use_true_random=False))
def test_any_order_of_arrival_leaves_the_same_calls(cancelled, promoted, random):
    messages = [Request(number, rows_of([0]), None, STREAM) for number in range(8)]
    messages += [Promote(list(promoted)), *map(Cancel, cancelled)]
    random.shuffle(messages)
    overtaking, waiting = Overtaking(8), {}
    for exchange in messages[:5], messages[5:]:
        for message in overtaking.mend(exchange):
            match message:
                case Request():
                    waiting[message.id] = message.priority
                case Cancel():
                    waiting.pop(message.id, None)
                case Promote():
                    waiting |= dict.fromkeys(waiting.keys() & message.ids, DIRECT)
    assert waiting == {n: DIRECT if n in promoted else STREAM for n in set(range(8)) - cancelled}


def test_cancellations_of_calls_long_past_are_forgotten():
    overtaking = Overtaking(8)
    tracemalloc.start()
    for number in range(20_000):
        overtaking.mend([Cancel(number)])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 100_000
