import concurrent.futures
import threading

import pytest

from prefetch._torch.cuda import lock
from tests.support import PATIENCE, until


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield pool


def test_two_slow_engines_can_not_take_turns_for_ever(pool, monkeypatch):
    monkeypatch.setattr(lock, "_SHORT_PASS", 0)
    gate, entered = lock.DeviceLock(), [threading.Semaphore(0) for _ in range(2)]
    leave, stop = [threading.Semaphore(0) for _ in range(2)], threading.Event()

    def engine(index):
        while not stop.is_set():
            with gate:
                entered[index].release()
                leave[index].acquire(timeout=PATIENCE)

    def capture():
        with gate.exclusive():
            stop.set()

    pool.submit(engine, 0)
    assert entered[0].acquire(timeout=PATIENCE)
    capturing = pool.submit(capture)
    until(lambda: gate._changed._waiters)
    pool.submit(engine, 1)  # it starts while only the first is barred
    assert entered[1].acquire(timeout=PATIENCE)
    leave[0].release()
    until(lambda: len(gate._working) == 1 and isinstance(gate._is_barred.__self__, frozenset))
    until(lambda: all(map(gate._is_barred, gate._working)))
    leave[1].release()
    try:
        capturing.result(10)
    finally:
        stop.set()
        for semaphore in leave:
            semaphore.release(2)
