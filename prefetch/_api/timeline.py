"""Which action belongs to which step. Plain logic: no thread, no clock, no model.

Arrays are shaped (environments, steps, ...), one per leaf of an action; an unbatched queue has one
environment. Each environment's actions form one run that starts at the current step.

Each change is worked out first and then assigned with no call between, so Ctrl-C leaves it whole.
"""

import math
from collections import deque
from collections.abc import Callable

import msgspec
import numpy as np

from prefetch._data.layout import Array

Leaves = list[Array]
Blend = float | Callable[[Leaves, Leaves], Leaves]  # the callable gets one step's two actions
StandIn = Callable[[Leaves], Leaves]  # from the last action, for a step that has none

_REMEMBERED_DELAYS = 5


class ChunkRequest(msgspec.Struct, eq=False):
    start: int  # the step of its row 0
    first: Array  # the environments whose episodes it starts
    refill: Array  # the environments whose runs it extends


class Timeline:
    def __init__(
        self,
        environments: int,
        refill_at: int | float | None,
        delay: int | None,
        blend: Blend,
        stand_in: StandIn | None = None,
    ) -> None:
        """`refill_at` is a number of actions, a share of the horizon, or `None` for "auto"."""
        self.now = 0
        self.requests: list[ChunkRequest] = []
        self.delays: deque[int] = deque(maxlen=_REMEMBERED_DELAYS)  # in steps, as measured
        self._refill_at = refill_at
        self._delay = delay
        self._blend = blend
        self._stand_in = stand_in
        self._horizon = 0
        self._actions: Leaves = []
        self._versions: Array = np.zeros((environments, 0), np.int64)
        self._runs: Array = np.zeros(environments, np.int64)
        self._fresh: Array = np.ones(environments, bool)  # without a chunk in this episode yet
        self._asked_at = -1
        self._last: tuple[Leaves, Array] = [], self._runs  # the action played, and its versions

    @property
    def environments(self) -> int:
        return len(self._runs)

    @property
    def starting(self) -> bool:
        return bool(self._fresh.any())

    @property
    def all_starting(self) -> bool:
        return bool(self._fresh.all())

    @property
    def fresh(self) -> Array:
        """The environments whose episodes have had no chunk yet."""
        return self._fresh

    @property
    def any_held(self) -> bool:
        """Whether an action in today's form may still come out."""
        return bool(self._runs.any() or (self._stand_in and not self.all_starting))

    @property
    def remaining(self) -> int:
        return int(self._runs.min())

    def remaining_with(self, horizons: dict[ChunkRequest, int]) -> int:
        """Also counting chunks that have arrived, and that the next step will take in."""
        runs = self._runs
        for request, horizon in horizons.items():
            covered = request.first | (request.refill & self._is_due(request))
            runs = np.where(covered, np.maximum(runs, request.start + horizon - self.now), runs)
        return int(runs.min())

    def unplayed(self) -> Leaves:
        return [leaf[:, : self.remaining].copy() for leaf in self._actions]

    @property
    def late(self) -> bool:
        """Whether this step lacks an action, or a chunk that is due."""
        return any(map(self.needs, self.requests))

    @property
    def must_wait(self) -> bool:
        return self.late if self._stand_in is None else self.starting

    def expected_delay(self) -> int | None:
        """The second longest of the last few: one spike changes nothing, and two soon pass."""
        if self._delay is not None or not self.delays:
            return self._delay
        return sorted(self.delays)[-2 if len(self.delays) > 2 else -1]

    def threshold(self) -> int:
        if isinstance(self._refill_at, float):
            return math.floor(self._refill_at * self._horizon + 1e-9)
        if self._refill_at is not None:
            return self._refill_at
        # An old plan can't correct a disturbance, so "auto" does not wait until it has to ask.
        after_a_fifth = self._horizon * 4 // 5
        if (delay := self.expected_delay()) is None:
            return max(after_a_fifth, 1)
        return max(after_a_fifth, delay if self._delay is not None else delay + delay // 2 + 2)

    # ---- Asking

    def wanted(self) -> ChunkRequest | None:
        """The request that this step should make. It counts once it is passed to `ask`."""
        if (
            self._delay is not None
            and self._stand_in is None
            and any(map(self.needs, self.requests))
        ):
            return None  # until that has landed, so that its lateness can't change what is asked
        first, refill = self._fresh.copy(), ~self._fresh
        refilling = False
        for request in self.requests:
            first &= ~request.first
            refilling |= bool(request.refill.any())
        low = self._runs[refill].min(initial=np.iinfo(np.int64).max)
        if refilling or low > self.threshold() or (self._asked_at == self.now and low > 0):
            refill[:] = False
        return ChunkRequest(self.now, first, refill) if first.any() or refill.any() else None

    def ask(self, request: ChunkRequest) -> None:
        self.requests, self._asked_at = [*self.requests, request], self.now

    def needs(self, request: ChunkRequest) -> bool:
        """Whether this step has to wait for the request."""
        if request.first.any() or (self._runs[request.refill] == 0).any():
            return True
        return self._delay is not None and self._is_due(request)

    def takes_in(self, request: ChunkRequest) -> bool:
        """Whether the request's outcome, once it is there, matters at this step."""
        return self._delay is None or self.needs(request)

    def _is_due(self, request: ChunkRequest) -> bool:
        return self.now >= request.start + (self._delay or 0)

    # ---- Answers

    def drop(self, request: ChunkRequest) -> None:
        self.requests, self._asked_at = self._without(request), -1

    def _without(self, request: ChunkRequest) -> list[ChunkRequest]:
        return [other for other in self.requests if other is not request]

    def land(self, request: ChunkRequest, chunk: Leaves, version: int) -> None:
        """Take in the part of a chunk that is due. If this raises, nothing has changed."""
        self._check_fit(chunk)
        starved = (self._runs[request.refill] == 0).any()
        refill = request.refill & (self._is_due(request) or starved)
        passed = self.now - request.start
        new = [leaf[:, passed:] for leaf in chunk]
        merged = self._merged(request.first | refill, new, version)
        nobody, later = np.zeros_like(request.first), request.refill & ~refill
        requests = self.requests if later.any() else self._without(request)
        if refill.any() and not request.first.any():
            self.delays.append(passed)
        self._actions, self._versions, self._runs = merged
        self._horizon = chunk[0].shape[1]
        self._fresh &= ~(request.first & (self._runs > 0))
        request.first, request.refill, self.requests = nobody, later, requests

    def _check_fit(self, chunk: Leaves) -> None:
        horizon, delay = chunk[0].shape[1], self._delay
        if self.any_held and _forms(chunk) != _forms(self._actions):
            raise ValueError(f"the actions changed from {_forms(self._actions)} to {_forms(chunk)}")
        if delay is not None and horizon < 2 * delay:
            raise ValueError(
                f"delay={delay} needs chunks of at least {2 * delay} actions, but H is {horizon}: "
                f"{delay} pass before a chunk takes effect, and {delay} more before the next does"
            )
        share = self._refill_at
        if delay and isinstance(share, float) and share * horizon + 1e-9 < delay:
            raise ValueError(
                f"refill_at={share} of H={horizon} is fewer actions than delay={delay}"
            )

    def _merged(self, chosen: Array, new: Leaves, version: int) -> tuple[Leaves, Array, Array]:
        """The actions, their versions and the runs."""
        steps, held = new[0].shape[1], int(self._runs.max())
        length = max(steps, held)
        actions = [np.zeros((len(x), length, *x.shape[2:]), x.dtype) for x in new]
        versions = np.zeros((self.environments, length), np.int64)
        if held:
            versions[:, :held] = self._versions[:, :held]
            for target, old in zip(actions, self._actions, strict=True):
                target[:, :held] = old[:, :held]

        covered = chosen[:, None] & (np.arange(length) < steps)
        overlap = covered & (np.arange(length) < self._runs[:, None])
        blended = self._blended(actions, new, int(overlap.any(axis=0).sum()))
        for target, plain, mixed in zip(actions, new, blended, strict=True):
            target[covered] = plain[covered[:, :steps]]
            target[overlap] = mixed[overlap[:, : mixed.shape[1]]]
        versions[covered & ~overlap if self._blend == 0 else covered] = version
        return actions, versions, np.where(chosen, np.maximum(self._runs, steps), self._runs)

    def _blended(self, old: Leaves, new: Leaves, steps: int) -> Leaves:
        old, new = [x[:, :steps].copy() for x in old], [x[:, :steps].copy() for x in new]
        blend = self._blend
        if callable(blend):
            for step in range(steps):
                mixed = blend([x[:, step].copy() for x in old], [x[:, step].copy() for x in new])
                for target, value in zip(new, mixed, strict=True):
                    target[:, step] = value
            return new
        if blend in (0, 1):
            return new if blend else old
        # A mean of two discrete actions is neither of them, so those come from the new chunk.
        return [
            (1 - blend) * a + blend * b if b.dtype.kind in "fc" else b
            for a, b in zip(old, new, strict=True)
        ]

    # ---- Time

    def play(self) -> tuple[Leaves, int]:
        """This step's action and its oldest version. Without a stand-in, all must have one."""
        if self._stand_in is None or self._runs.all():
            action, versions = [leaf[:, 0] for leaf in self._actions], self._versions[:, 0]
        else:
            action, versions = self._filled_in(self._stand_in)
        played = [leaf.copy() for leaf in action], int(versions.min())
        self._last = action, versions
        self.advance()
        return played

    def _filled_in(self, stand_in: StandIn) -> tuple[Leaves, Array]:
        action, versions = [leaf.copy() for leaf in self._last[0]], self._last[1].copy()
        for target, value in zip(action, stand_in(action), strict=True):
            target[...] = value
        if (have := self._runs > 0).any():
            versions[have] = self._versions[have, 0]
            for target, leaf in zip(action, self._actions, strict=True):
                target[have] = leaf[have, 0]
        return action, versions

    def advance(self) -> None:
        runs, actions = np.maximum(self._runs - 1, 0), [leaf[:, 1:] for leaf in self._actions]
        self._runs, self._actions, self._versions = runs, actions, self._versions[:, 1:]
        self.now += 1

    def reset(self, mask: Array) -> None:
        for request in self.requests:  # cut short, this only loses a refill
            request.first, request.refill = request.first & ~mask, request.refill & ~mask
        self.requests = [r for r in self.requests if r.first.any() or r.refill.any()]
        self._runs, self._fresh = np.where(mask, 0, self._runs), self._fresh | mask


def _forms(leaves: Leaves) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape[2:])}" for leaf in leaves]
