import threading

from prefetch._system.signals import Bell
from tests.support import PATIENCE


def test_one_wait_uses_up_all_rings():
    bell = Bell()
    bell.ring()
    bell.ring()
    assert [bell.wait(), bell.wait(-1)] == [True, False]


def test_a_deadline_that_passes_as_the_wait_begins_still_ends_it():
    def wait_briefly():
        for _ in range(20_000):
            bell.ring()
            bell.wait()
            bell.wait(1e-9)

    bell, thread = Bell(), threading.Thread(target=wait_briefly, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert not thread.is_alive()
