"""Joining or leaving a row that is being computed costs the same, however many wait for it."""

import sys

import pytest

from prefetch._core.scheduler import Scheduler
from tests.logic.support import request_for

PEER = "peer"


def lines_run_by(function):
    """Counts the lines of Python that run, and each turn of a loop or a comprehension again."""
    lines, usual = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(usual)
    return lines


def lines_for_each_waiter(waiters, first, later, is_running):
    """One call asks for the rows `first`. The waiters ask for `later`, and then all cancel."""
    scheduler = Scheduler(4, 4 * (waiters + 1), 1 << 20)
    requests = [request_for(later, keyed=True) for _ in range(waiters)]
    scheduler.admit(PEER, opener := request_for(first, keyed=True), 0.0)
    if is_running:
        assert scheduler.plan()

    def join_and_leave():
        for request in requests:
            scheduler.admit(PEER, request, 0.0)
        for request in opener, *requests:
            scheduler.cancel((PEER, request.id))

    lines = lines_run_by(join_and_leave)
    assert scheduler.stats().joined == waiters * len(later) and not scheduler.plan()
    return lines / waiters


@pytest.mark.parametrize("is_running", [False, True], ids=["waiting", "running"])
@pytest.mark.parametrize(
    ("first", "later"),
    [([1], [1]), ([1, 2, 3], [1, 2, 3]), ([1, 2, 3], [2])],
    ids=["one key", "a batched call", "one row of a batched call"],
)
def test_the_cost_for_each_waiter_does_not_grow_with_their_number(first, later, is_running):
    few, many = (lines_for_each_waiter(count, first, later, is_running) for count in (20, 200))
    assert many < 1.2 * few
