from prefetch._calls.waiters import RelayedWaiter, wake


def test_callers_that_give_up_once_woken_pass_the_wake_on():
    *leavers, last = waiters = [RelayedWaiter() for _ in range(8)]
    wake(waiters)
    for waiter in leavers:
        waiter.give_up()
    assert last.wait(0)
