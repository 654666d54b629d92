"""Which action belongs to which step, and when to ask for more. It has no thread, clock or model.

A `Timeline` never changes: each operation returns a new one. So the queue makes every change with
one assignment, and an operation that an error or Ctrl-C cuts short has changed nothing.

Actions are kept as one array per leaf, shaped (environments, steps, ...), and index 0 of the steps
is the current one. An unbatched queue has one environment. A mask has a bool for each environment.
"""

import math
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from prefetch._data.layout import Array

Leaves = list[Array]
LeafBlend = float | Callable[[Leaves, Leaves], Leaves]  # a function gets one step's two actions

_REMEMBERED_DELAYS = 5


class Schedule(msgspec.Struct, frozen=True):
    """The options of `chunks` that decide when chunks are asked for and take effect."""

    refill_at: int | float | None  # a number of actions, a share of the horizon, or None for "auto"
    delay: int | None
    waits_when_empty: bool = True  # false with `on_empty`


class ChunkRequest(msgspec.Struct, frozen=True, eq=False):
    start: int  # the step that row 0 of the chunk is for
    first: Array  # a mask of the environments whose episodes it starts
    refill: Array  # a mask of the environments whose actions it extends
    call: Any = None  # how the queue finds the reply; the timeline only carries it along


class Timeline(msgspec.Struct, frozen=True, eq=False):
    schedule: Schedule
    in_hand: Array  # how many actions each environment has, the current step's included
    unstarted: Array  # a mask of the environments that have had no chunk in this episode
    versions: Array  # of the weights behind each action, shaped (environments, steps)
    actions: Leaves = []
    now: int = 0
    horizon: int = 0  # of the latest chunk
    requests: tuple[ChunkRequest, ...] = ()  # those whose chunks have not been taken in yet
    last_asked: int = -1  # the step of the latest request
    delays: tuple[int, ...] = ()  # how many steps the last few refills took
    last_played: tuple[Leaves, Array] | None = None  # an action, and each environment's version

    @staticmethod
    def empty(schedule: Schedule, environments: int, delays: tuple[int, ...] = ()) -> "Timeline":
        return Timeline(
            schedule,
            in_hand=np.zeros(environments, np.int64),
            unstarted=np.ones(environments, bool),
            versions=np.zeros((environments, 0), np.int64),
            delays=delays,
        )

    @property
    def environments(self) -> int:
        return len(self.in_hand)

    @property
    def any_unstarted(self) -> bool:
        return bool(self.unstarted.any())

    @property
    def all_unstarted(self) -> bool:
        return bool(self.unstarted.all())

    @property
    def holds_actions(self) -> bool:
        """Whether an earlier action may still come out, so that a new chunk must be like it."""
        may_repeat_the_last = not (self.schedule.waits_when_empty or self.all_unstarted)
        return bool(self.in_hand.any()) or may_repeat_the_last

    @property
    def remaining(self) -> int:
        return int(self.in_hand.min())

    def remaining_with(self, horizons: dict[ChunkRequest, int]) -> int:
        """Also counts the chunks that have arrived, and that the next step will take in."""
        counts = self.in_hand
        for request, horizon in horizons.items():
            covered = request.first | (request.refill & self._is_due(request))
            unplayed = request.start + horizon - self.now
            counts = np.where(covered, np.maximum(counts, unplayed), counts)
        return int(counts.min())

    def unplayed(self) -> Leaves:
        return [leaf[:, : self.remaining].copy() for leaf in self.actions]

    @property
    def late(self) -> bool:
        """Whether this step lacks an action, or a chunk that is due."""
        return any(map(self.needs, self.requests))

    @property
    def must_wait(self) -> bool:
        return self.late if self.schedule.waits_when_empty else self.any_unstarted

    @property
    def can_play(self) -> bool:
        """Whether this step could do without any further chunk."""
        return self.remaining > 0 or not (self.schedule.waits_when_empty or self.any_unstarted)

    # ---- Asking for a chunk

    def expected_delay(self) -> int | None:
        """Returns the set delay, or the second longest of the last few that were measured.

        One spike then changes nothing, and two are soon forgotten.
        """
        if self.schedule.delay is not None or not self.delays:
            return self.schedule.delay
        return sorted(self.delays)[-2 if len(self.delays) > 2 else -1]

    def refill_threshold(self) -> int:
        refill_at = self.schedule.refill_at
        if isinstance(refill_at, float):
            return math.floor(refill_at * self.horizon + 1e-9)
        if refill_at is not None:
            return refill_at
        # An old plan can't correct a disturbance, so "auto" does not wait until it has to ask.
        after_a_fifth = self.horizon * 4 // 5
        if (delay := self.expected_delay()) is None:
            return max(after_a_fifth, 1)
        margin = delay // 2 + 2 if self.schedule.delay is None else 0
        return max(after_a_fifth, delay + margin)

    def next_request(self) -> ChunkRequest | None:
        """Returns the request that this step should make, if any."""
        repeatable = self.schedule.delay is not None and self.schedule.waits_when_empty
        if repeatable and self.requests and self.late:
            # With a set delay, runs must repeat. So nothing is asked until the late chunk is in,
            # just as if it had come on time.
            return None
        first, refill = self.unstarted.copy(), ~self.unstarted
        refilling = False
        for request in self.requests:
            first &= ~request.first
            refilling |= bool(request.refill.any())
        fewest = self.in_hand[refill].min(initial=np.iinfo(np.int64).max)
        has_just_asked = self.last_asked == self.now and fewest > 0
        if refilling or has_just_asked or fewest > self.refill_threshold():
            refill[:] = False
        return ChunkRequest(self.now, first, refill) if first.any() or refill.any() else None

    def with_request(self, request: ChunkRequest) -> "Timeline":
        return replace(self, requests=(*self.requests, request), last_asked=self.now)

    def without_request(self, request: ChunkRequest) -> "Timeline":
        """Forgets a request that failed, so that even this same step may ask again."""
        others = tuple(other for other in self.requests if other is not request)
        return replace(self, requests=others, last_asked=-1)

    def needs(self, request: ChunkRequest) -> bool:
        """Whether this step has to wait for the request."""
        if request.first.any() or (self.in_hand[request.refill] == 0).any():
            return True
        return self.schedule.delay is not None and self._is_due(request)

    def accepts(self, request: ChunkRequest) -> bool:
        """Whether this step should take in the request's chunk or error, once that has come."""
        return self.schedule.delay is None or self.needs(request)

    def _is_due(self, request: ChunkRequest) -> bool:
        return self.now >= request.start + (self.schedule.delay or 0)

    # ---- Taking a chunk in

    def with_chunk(
        self, request: ChunkRequest, chunk: Leaves, version: int, blend: LeafBlend
    ) -> "Timeline":
        """Takes in the chunk for the environments that are due.

        A chunk that starts some episodes may come before its delay is over for the others. The
        request then stays open for those.
        """
        self._check_fit(chunk)
        ran_out = (self.in_hand[request.refill] == 0).any()
        refill = request.refill & (self._is_due(request) or ran_out)
        passed = self.now - request.start
        new = [leaf[:, passed:] for leaf in chunk]
        merged = self._merged(request.first | refill, new, version, blend)
        rest = replace(request, first=np.zeros_like(request.first), refill=request.refill & ~refill)
        delays = self.delays
        if refill.any() and not request.first.any():
            delays = (*delays, passed)[-_REMEMBERED_DELAYS:]
        return replace(
            merged,
            unstarted=self.unstarted & ~(request.first & (merged.in_hand > 0)),
            horizon=chunk[0].shape[1],
            requests=_still_open([rest if each is request else each for each in self.requests]),
            delays=delays,
        )

    def _check_fit(self, chunk: Leaves) -> None:
        horizon, delay, share = chunk[0].shape[1], self.schedule.delay, self.schedule.refill_at
        if self.holds_actions and (old := _describe(self.actions)) != (new := _describe(chunk)):
            raise ValueError(f"the actions changed from {old} to {new}")
        if delay is not None and horizon < 2 * delay:
            raise ValueError(
                f"delay={delay} needs chunks of at least {2 * delay} actions, but H is {horizon}: "
                f"{delay} pass before a chunk takes effect, and {delay} more before the next does"
            )
        if delay and isinstance(share, float) and share * horizon + 1e-9 < delay:
            raise ValueError(
                f"refill_at={share} of H={horizon} is fewer actions than delay={delay}"
            )

    def _merged(self, mask: Array, new: Leaves, version: int, blend: LeafBlend) -> "Timeline":
        """Gives these environments the new actions, blended with those that they still have."""
        steps, held = new[0].shape[1], int(self.in_hand.max())
        length = max(steps, held)
        actions = [np.zeros((len(x), length, *x.shape[2:]), x.dtype) for x in new]
        versions = np.zeros((self.environments, length), np.int64)
        if held:
            versions[:, :held] = self.versions[:, :held]
            for target, old in zip(actions, self.actions, strict=True):
                target[:, :held] = old[:, :held]

        covered = mask[:, None] & (np.arange(length) < steps)
        overlap = covered & (np.arange(length) < self.in_hand[:, None])
        blended = _blended(actions, new, int(overlap.any(axis=0).sum()), blend)
        for target, plain, mixed in zip(actions, new, blended, strict=True):
            target[covered] = plain[covered[:, :steps]]
            target[overlap] = mixed[overlap[:, : mixed.shape[1]]]
        versions[covered & ~overlap if blend == 0 else covered] = version
        in_hand = np.where(mask, np.maximum(self.in_hand, steps), self.in_hand)
        return replace(self, actions=actions, versions=versions, in_hand=in_hand)

    # ---- Moving on

    def play(self, fallback: Callable[[Leaves], Leaves]) -> tuple[Leaves, int, "Timeline"]:
        """Returns a copy of this step's action, its oldest version, and the next step's timeline.

        An environment that has no action gets its part of `fallback(last action)`.
        """
        if self.last_played is None or self.in_hand.all():
            action, versions = [leaf[:, 0] for leaf in self.actions], self.versions[:, 0]
        else:
            action = [leaf.copy() for leaf in self.last_played[0]]
            versions = self.last_played[1].copy()
            for target, value in zip(action, fallback(action), strict=True):
                target[...] = value
            if (has_one := self.in_hand > 0).any():
                versions[has_one] = self.versions[has_one, 0]
                for target, leaf in zip(action, self.actions, strict=True):
                    target[has_one] = leaf[has_one, 0]
        following = replace(self.advanced(), last_played=(action, versions))
        return [leaf.copy() for leaf in action], int(versions.min()), following

    def advanced(self) -> "Timeline":
        return replace(
            self,
            now=self.now + 1,
            in_hand=np.maximum(self.in_hand - 1, 0),
            actions=[leaf[:, 1:] for leaf in self.actions],
            versions=self.versions[:, 1:],
        )

    def restarted(self, mask: Array) -> "Timeline":
        """Starts a new episode in these environments, which no open request then serves."""
        starting = [request for request in self.requests if request.first[mask].any()]
        if self.unstarted[mask].all() and not starting:
            return self  # so that a hook which resets them every time lets its step go on
        requests = [
            replace(request, first=request.first & ~mask, refill=request.refill & ~mask)
            for request in self.requests
        ]
        return replace(
            self,
            in_hand=np.where(mask, 0, self.in_hand),
            unstarted=self.unstarted | mask,
            requests=_still_open(requests),
        )


def _still_open(requests: list[ChunkRequest]) -> tuple[ChunkRequest, ...]:
    return tuple([each for each in requests if each.first.any() or each.refill.any()])


def _blended(old: Leaves, new: Leaves, steps: int, blend: LeafBlend) -> Leaves:
    """Blends the first `steps` actions of two chunks."""
    old, new = [x[:, :steps].copy() for x in old], [x[:, :steps].copy() for x in new]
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


def _describe(leaves: Leaves) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape[2:])}" for leaf in leaves]


# ---- Noticing a loop that misses no tick, and yet acts on old plans

_WATCHED_REFILLS, _ENOUGH_REFILLS = 8, 6  # of the last 8, 6 must show the same trouble
_BUSY_SHARE = 1 / 3  # of the time, beyond which the loop's thread counts as computing
_SLOWDOWN = 1.5  # over the first chunk's time, during which the loop only waited

_STARVED = (
    "this loop's own Python holds the GIL that the model needs, so its chunks come late. "
    "Engine(..., isolate=True) puts the model out of its reach."
)
_USED_UP = (
    "chunks arrive with most of their actions already past, so this loop acts on old plans. Use a "
    "faster model or device, longer chunks, or a slower loop. A simulator that outruns real time "
    "needs chunks(delay=n), without on_empty."
)


class OldPlanDetector:
    """Watches a queue's refills, and has one warning for it at most."""

    def __init__(self, shares_the_gil: bool) -> None:
        self.warning: str | None = None  # until the queue takes it
        self._shares_the_gil = shares_the_gil
        self._troubles: list[list[str]] = []  # for each of the last refills
        self._done = False

    def note(
        self, *, passed: int, horizon: int, took: float, cpu_time: float, first_took: float
    ) -> None:
        """Records a refill that took `passed` steps and `took` seconds.

        `cpu_time` is how much of that time the loop's thread computed.
        """
        if self._done:
            return
        at_least = took * (passed - 1) / max(passed, 1)  # it came at some time in the last step
        # The first chunk is no measure if the model was cold then, so steps are counted too.
        slow = at_least > _SLOWDOWN * first_took or passed - 1 > horizon / 4
        troubles = []
        if self._shares_the_gil and slow and cpu_time > _BUSY_SHARE * took:
            troubles.append(_STARVED)
        if passed > horizon / 2:
            troubles.append(_USED_UP)
        self._troubles = [*self._troubles, troubles][-_WATCHED_REFILLS:]
        for trouble in troubles:
            if sum(trouble in seen for seen in self._troubles) >= _ENOUGH_REFILLS:
                self.warning, self._done = trouble, True
                return
