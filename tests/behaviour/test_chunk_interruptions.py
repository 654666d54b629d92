"""Signal handlers at every moment of an action queue's calls.

Every observation of an episode is the same x, and a chunk is x, x + 1, ... x + 5. The options make
runs repeat, so an action shows both its episode and how many steps have counted.
"""

import asyncio
import contextlib
import threading
from functools import partial

import numpy as np
import pytest

from tests.internals import has_open_calls
from tests.moments import moments_and_loop_turns
from tests.support import PATIENCE, Probe, rows, sample, slow, until

pytestmark = pytest.mark.quick_on("in-process")

ROWS_PLAYED = [0, 1, *[2, 3, 4, 5] * 4]
FIRST, ASKS, TAKES_IN = 0, 4, 6  # with the plain options, the steps that do more than play
HOOKS = {
    "batched": True,
    "history": 2,
    "prepare": lambda obs, *_: obs[:, -1],
    "blend": lambda old, new: new,
    "refill_at": 3,  # so that chunks overlap
}
OPTIONS = {
    "plain": {},
    "hooks": HOOKS,
    "on_empty": {"on_empty": "hold"},
    "no delay": {"delay": None, "refill_at": 0},
}
EXPECTED = {
    "hooks": [0, 1, *[2, 3, 4] * 5],
    "no delay": [0, 1, 2, 3, 4, 5] * 3,
}


@pytest.fixture(scope="module")
def handle(start_once):
    return start_once(Probe(horizon=6))


class Loop:
    def __init__(self, handle, name):
        self.handle, self.name = handle, name
        self.actions = handle.chunks(**{"refill_at": 2, "delay": 2} | OPTIONS[name])
        self.expected = EXPECTED.get(name, ROWS_PLAYED)

    def obs(self, x):
        if self.name == "on_empty":  # no step waits then, so let the chunk in flight arrive
            until(lambda: not has_open_calls(self.handle))
        return rows(x, x) if self.name == "hooks" else sample(x)

    def play(self, x, steps):
        """The rows that the next steps play, in the last environment."""
        played = [self.actions.step(self.obs(x), PATIENCE) for _ in range(steps)]
        return [np.ravel(action)[-1] - x for action in played]


def raising(kind):
    def handler(number, frame):
        raise kind

    return handler


def step(actions, obs):
    actions.step(obs)


def astep(actions, obs):
    async def main():
        await actions.astep(obs)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            loop.run_until_complete(task := loop.create_task(main()))
        finally:
            task.cancel()
            loop.run_until_complete(asyncio.gather(task, return_exceptions=True))


@pytest.mark.parametrize(
    ("name", "call", "kind"),
    [
        ("plain", step, KeyboardInterrupt),
        slow("plain", step, TimeoutError),
        slow("plain", astep, KeyboardInterrupt),
        slow("hooks", step, KeyboardInterrupt),
        slow("hooks", step, RuntimeError),
        slow("on_empty", step, KeyboardInterrupt),
        slow("no delay", step, KeyboardInterrupt),
    ],
)
@pytest.mark.parametrize("before", [FIRST, slow(3), ASKS, slow(5), TAKES_IN])
def test_an_interrupted_step_counts_once_or_not_at_all(handle, name, call, kind, before):
    for moment in moments_and_loop_turns():
        loop = Loop(handle, name)
        loop.play(100, before)
        with contextlib.suppress(kind):
            moment.run(partial(call, loop.actions, loop.obs(100)), raising(kind))
        allowed = loop.expected[before:][:7], loop.expected[before + 1 :][:7]
        assert loop.play(100, 7) in allowed, moment.where
    until(lambda: not has_open_calls(handle))


@pytest.mark.parametrize("name", ["plain", "hooks"])
def test_an_interrupted_reset_happens_wholly_or_not_at_all(handle, name):
    mask = [False, True] if name == "hooks" else None
    for moment in moments_and_loop_turns():
        loop = Loop(handle, name)
        loop.play(100, 5)  # which leaves a request open
        with contextlib.suppress(KeyboardInterrupt):
            moment.run(partial(loop.actions.reset, mask), raising(KeyboardInterrupt))
        assert loop.play(100, 2) in (loop.expected[:2], loop.expected[5:7]), moment.where
        loop.play(100, 6)
    until(lambda: not has_open_calls(handle))


@pytest.mark.parametrize("before", [FIRST, ASKS, TAKES_IN])
def test_a_handler_may_reset_the_queue_whose_step_it_interrupts(handle, before):
    for moment in moments_and_loop_turns():
        loop = Loop(handle, "plain")
        loop.play(100, before)
        call = partial(loop.actions.step, sample(100), PATIENCE)
        moment.run(call, lambda *_, loop=loop: loop.actions.reset())
        if moment.where:
            assert loop.play(100, 7) in (ROWS_PLAYED[:7], ROWS_PLAYED[1:8]), moment.where


def test_an_interrupted_reset_strands_no_step_that_waits_on_another_thread(start, gate):
    handle = start(Probe(gate, horizon=6))
    for moment in moments_and_loop_turns():
        actions = handle.chunks()
        gate.shut()
        (waiting := threading.Thread(target=actions.step, args=[sample(0)], daemon=True)).start()
        gate.wait_for_pass()
        with contextlib.suppress(KeyboardInterrupt):
            moment.run(actions.reset, raising(KeyboardInterrupt))
        gate.open()
        waiting.join(PATIENCE)
        assert not waiting.is_alive(), moment.where
        until(lambda: not has_open_calls(handle) and handle.stats().pending == 0)
