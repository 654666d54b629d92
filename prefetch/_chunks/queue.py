"""`ActionQueue`: ties a timeline of actions to an engine, and to the user's values and hooks.

Ctrl-C can land after any call, and a signal handler or a hook may itself use the queue. So each
change is first worked out on the side, as a new `Timeline`, and then made by `_commit` in one
assignment. The timeline lists a request only after it has been sent, and a request is withdrawn
only after the timeline has let go of it. A step therefore never waits for a reply that can't come.
"""

import functools
import math
import numbers
import time
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from prefetch._calls.binding import Binding, Owner
from prefetch._calls.waiters import Notifier, Ticket, checkpoint
from prefetch._chunks.actions import ActionFormat, read_chunk, selected
from prefetch._chunks.history import History
from prefetch._chunks.timeline import (
    ChunkRequest,
    LeafBlend,
    Leaves,
    OldPlanDetector,
    Schedule,
    Timeline,
)
from prefetch._data import validate
from prefetch._data.decode import ResultFormat
from prefetch._data.encode import require_rows
from prefetch._data.errors import Fault, InputError
from prefetch._data.messages import Reply, Request
from prefetch._data.rows import Rows
from prefetch._system.signals import new_reentrant_lock, reraise_interruption

T = TypeVar("T")

RefillAt = int | float | Literal["auto"]
Blend = float | Callable[[Any, Any], Any]
Prepare = Callable[[Any, Any, int], Any] | None
OnEmpty = Literal["wait", "hold"] | Callable[[Any], Any]


class _Call(NamedTuple):
    """A chunk that has been asked of the engine."""

    ticket: Ticket
    form: ResultFormat
    binding: Binding
    sent: float  # by the clock
    cpu_time: float  # of the loop's thread, when it was sent


class _FirstChunk(NamedTuple):
    """The timing of an episode's first chunk, which shows the model's speed before any refill."""

    took: float = 0.0
    arrived: float = 0.0
    step: int = 0


class _Step(msgspec.Struct):
    """One call of `step`, which makes a further attempt whenever a chunk arrives."""

    obs: Any
    waited: bool = False
    played: bool = False


class _Superseded(Exception):
    """A hook or a signal handler has changed the queue in the middle of another change."""


class ActionQueue:
    """Hands out one action per step, from a model that returns a chunk of H actions per call.

    Make one with `Engine.chunks`. It asks for the next chunk before the current one runs out, so
    the control loop need not wait for the model. Each leaf of the model's output, or of the part
    that `select` names, must be shaped `(batch, H, ...)`. Row `i` of a chunk asked for at step `t`
    is the action for step `t + i`, and rows whose step has passed are dropped.

    Example:
        actions = engine.chunks()
        while not done:
            obs, done = robot.act(actions.step(obs))
    """

    def __init__(
        self,
        binding: Binding,
        handle: Owner,
        refill_at: RefillAt,
        delay: int | None,
        blend: Blend,
        prepare: Prepare,
        batched: bool,
        history: int | None,
        on_empty: OnEmpty,
        select: str | None,
    ) -> None:
        delay = None if delay is None else validate.count("delay", delay, least=0)
        threshold = _checked_refill_at(refill_at, delay)
        self._blend = _checked_blend(blend)
        validate.hook("prepare", prepare)
        self._prepare = prepare
        self._batched = validate.flag("batched", batched)
        self._history = None if history is None else History(history, self._batched)
        self._on_empty = _checked_on_empty(on_empty)
        if not isinstance(select, str | None):
            raise TypeError(f'select must be a name, such as "actions" or "0"; got {select!r}')
        self._select = select
        self._binding = binding
        self._handle = handle  # holding it also keeps the engine from being collected
        self._outage()
        self._changed = Notifier()  # wakes a waiting step, when a chunk arrives and on a reset
        self._lock = new_reentrant_lock()  # guards the rest; the user's hooks run under it
        schedule = Schedule(threshold, delay, waits_when_empty=self._on_empty == "wait")
        self._timeline = Timeline.empty(schedule, environments=0)  # the first step shows how many
        self._format: ActionFormat  # set with the first chunk, before any action is needed
        self._first_chunk = _FirstChunk()
        self._old_plans = OldPlanDetector(binding.channel.shares_the_gil)
        self._version: int | None = None
        self._waits = 0

    @property
    def remaining(self) -> int:
        """How many actions are in hand. If batched, it is the fewest that any environment has."""
        with self._lock:
            timeline, horizons = self._timeline, {}
            for request in timeline.requests:
                reply = request.call.ticket.reply
                rows = reply and reply.rows and selected(reply.rows, self._select)
                if rows and (shape := rows.layout.leaves[0].shape):
                    horizons[request] = shape[0]
            return timeline.remaining_with(horizons) if timeline.environments else 0

    @property
    def version(self) -> int | None:
        """The version of the weights that gave the last action, or `None` before the first."""
        return self._version

    @property
    def waits(self) -> int:
        """How many steps had to wait for a chunk, or would have waited without `on_empty`."""
        return self._waits

    def step(self, obs: Any, timeout: float | None = None) -> Any:
        """Returns this step's action, and asks for the next chunk if it is time to.

        A step that times out still counts as a step, except before an episode's first action, and
        its request stays open. A step that Ctrl-C interrupts may count in the same way. One that
        raises anything else does not count, and the actions in hand stay good.

        Args:
            obs: The current observation: a sample as for `infer`, or whatever `prepare` takes. With
                `batched=True`, each leaf is shaped `(environments, ...)`.
            timeout: The most seconds to wait for a chunk. By default there is no limit.

        Returns:
            The action, in the structure of the model's output. A leaf that the model returns as
            `(batch, H, ...)` is shaped `(...)`, or `(environments, ...)` with `batched=True`.

        Raises:
            TimeoutError: The chunk that this step needs did not come in time.
            InputError: The observation is no valid sample, or the number of environments changed.
            ModelError: A chunk failed, or has no horizon axis. The next step asks again.
            ValueError: A chunk does not fit the options or the actions in hand, `select` names no
                part of it, or a hook returned something that is no action.
            BrokenError: The engine is lost. A client that reconnects first plays what it has.
            ClosedError: The engine or client has been closed.
        """
        timeout = validate.seconds(timeout)
        step = self._begin_step(obs)
        if (action := self._change(self._play, step)) is None:
            try:
                action = self._changed.until(lambda: self._change(self._play, step), timeout)
            except BaseException as error:
                self._give_up(step, error)
                raise
        return action

    async def astep(self, obs: Any) -> Any:
        """Does what `step` does, on asyncio or trio, without blocking the event loop.

        It takes, returns and raises the same, but has no `timeout`: cancel it instead. If it is
        cancelled while it waits, it counts as a step that timed out.
        """
        await checkpoint()
        step = self._begin_step(obs)
        if (action := self._change(self._play, step)) is None:
            try:
                action = await self._changed.auntil(lambda: self._change(self._play, step))
            except GeneratorExit:
                # The task is being collected with its loop. That can happen on any thread and at
                # any point, so the lock must not be taken.
                raise
            except BaseException as error:
                self._give_up(step, error)
                raise
        return action

    def reset(self, mask: Any = None) -> None:
        """Starts a new episode. No action of the old one comes out, even from a chunk in flight.

        The next step waits for a new chunk, and plays it from row 0.

        Args:
            mask: With `batched=True`, bools shaped `(environments,)` that say which ones restart.
                The others keep their actions. By default all restart, and their number may change.

        Raises:
            ValueError: A mask was given without `batched=True`, or has the wrong shape.
        """
        if mask is not None and not self._batched:
            raise ValueError("a mask needs batched=True")
        self._change(self._restart, mask)

    def __repr__(self) -> str:
        return f"<prefetch.ActionQueue {self.remaining} in hand, {self.waits} steps waited>"

    # ---- Changing the timeline

    def _change(self, change: Callable[[Timeline, Any], T], argument: Any) -> T:
        """Runs `change` on the current timeline, and again if that was replaced meanwhile."""
        if self._binding.channel.forked:
            self._binding.check()  # raises before the lock, which the fork may have left held
        with self._lock:
            while True:
                try:
                    return change(self._timeline, argument)
                except _Superseded:
                    continue

    def _commit(self, old: Timeline, new: Timeline) -> Timeline:
        """Replaces the timeline.

        Python looks for no signal between this assignment and the caller's next call. So plain
        assignments that follow directly are a part of the same change.
        """
        if self._timeline is not old:
            raise _Superseded
        self._timeline = new
        return new

    def _restart(self, timeline: Timeline, mask: Any) -> None:
        if not timeline.environments:
            return
        everyone = np.ones(timeline.environments, bool)
        mask = everyone if mask is None else validate.mask("mask", mask, {everyone.shape})
        # A step that waits on another thread is woken first, or Ctrl-C could leave it waiting for a
        # request that is gone. It needs the lock, so it sees the queue only after this change.
        self._changed.notify()
        restarted = self._commit(timeline, timeline.restarted(mask))
        kept = [request.call.ticket for request in restarted.requests]
        for request in timeline.requests:
            if request.call.ticket not in kept:
                request.call.binding.channel.cancel(request.call.ticket.id)

    def _give_up(self, step: _Step, error: BaseException) -> None:
        """Counts a step whose wait was cut short, since the world has moved on without it."""
        if isinstance(error, TimeoutError) or not isinstance(error, Exception):
            self._change(self._skip, step)

    def _skip(self, timeline: Timeline, step: _Step) -> None:
        if not (step.played or timeline.any_unstarted):
            self._commit(timeline, timeline.advanced())

    # ---- A step

    def _begin_step(self, obs: Any) -> _Step:
        # A warnings filter may make this an error, so it comes before the step changes anything.
        if warning := self._old_plans.warning:
            self._old_plans.warning = None
            warnings.warn(f"prefetch: {warning}", RuntimeWarning, stacklevel=3)
        return _Step(self._history.frame_of(obs) if self._history else obs)

    def _play(self, timeline: Timeline, step: _Step) -> Any:
        """Returns the step's action, or `None` if it has to wait."""
        outage = self._outage()
        if not timeline.requests and timeline.all_unstarted:
            self._binding.check()
            timeline = self._start_episode(timeline, step.obs)
        else:
            if self._history:
                self._history.record(step.obs, timeline.now, timeline.unstarted)
            for open_request in timeline.requests:
                if reply := open_request.call.ticket.reply:
                    timeline = self._take_in(timeline, open_request, reply)
            if not outage and (request := timeline.next_request()):
                timeline = self._ask(timeline, timeline, request, *self._sample(timeline, step.obs))

        if timeline.must_wait and (timeline.late or not outage):
            if not step.waited:
                step.waited, self._waits = True, self._waits + 1
            return None
        if outage and not timeline.can_play:
            raise outage.exception()
        would_have_waited = self._on_empty != "wait" and (timeline.late or not timeline.remaining)
        arrays, version, following = timeline.play(self._fallback)
        action = self._format.present(arrays)
        self._commit(timeline, following)
        step.played, self._version = True, version
        if would_have_waited and not step.waited:
            self._waits += 1
        return action

    def _outage(self) -> Fault | None:
        """Returns why the engine is away, if it may come back, and raises if it is gone for good.

        The actions in hand stay good during an outage.
        """
        handle = self._handle
        channel = self._binding.channel
        if (channel.fault or channel.is_replaced) and handle._reconnects:
            self._binding = handle._binding or handle._connect()
            return self._binding.channel.fault
        self._binding.check()
        return None

    def _fallback(self, last: Leaves) -> Leaves:
        if not callable(self._on_empty):
            return last
        return self._format.apply("on_empty", self._on_empty, last)

    # ---- Asking for a chunk

    def _start_episode(self, old: Timeline, obs: Any) -> Timeline:
        """Asks for a first chunk on a new timeline, as wide as the sample has rows."""
        if self._history:
            self._history.begin(obs)
        rows, form = self._sample(old, obs)
        if not rows.count:
            raise InputError("sample has no rows; expected one per environment")
        new = Timeline.empty(old.schedule, rows.count, old.delays)
        request = ChunkRequest(new.now, first=new.unstarted, refill=~new.unstarted)
        return self._ask(old, new, request, rows, form)

    def _sample(self, timeline: Timeline, obs: Any) -> tuple[Rows, ResultFormat]:
        if self._history:
            obs = self._history.stacked()
        if self._prepare is not None:
            if timeline.any_unstarted or not timeline.environments:
                obs = self._prepare(obs, None, 0)
            else:
                unplayed = self._format.present(timeline.unplayed())
                obs = self._prepare(obs, unplayed, self._expected_delay(timeline))
        rows, form = self._binding.encode(obs, self._batched)
        require_rows(rows)
        return rows, form

    def _expected_delay(self, timeline: Timeline) -> int:
        if (delay := timeline.expected_delay()) is not None:
            return delay
        # No refill has been measured yet. So take the first chunk's time, at the loop's pace since.
        took, arrived, step = self._first_chunk
        pace = (timeline.now - step) / max(time.perf_counter() - arrived, 1e-9)
        return min(math.ceil(took * pace), timeline.remaining)

    def _ask(
        self, old: Timeline, new: Timeline, request: ChunkRequest, rows: Rows, form: ResultFormat
    ) -> Timeline:
        """Sends the request, and then replaces `old` with `new` plus that request."""
        if rows.count != new.environments:
            raise InputError(
                f"sample has {rows.count} rows, but the queue has {new.environments} "
                "environments; call reset() to change their number"
            )
        binding = self._binding
        channel = binding.channel
        ticket = Ticket(channel.next_id(), self._changed)
        call = _Call(ticket, form, binding, time.perf_counter(), time.thread_time())
        new = new.with_request(msgspec.structs.replace(request, call=call))
        try:
            channel.post(Request(ticket.id, rows, batched=form.batched), ticket)
            channel.let_it_leave()
            return self._commit(old, new)
        except BaseException:  # the timeline does not list it, so it must not keep its room
            channel.cancel(ticket.id)
            raise

    # ---- Taking a chunk in

    def _take_in(self, timeline: Timeline, request: ChunkRequest, reply: Reply) -> Timeline:
        call: _Call = request.call
        if reply.fault and reply.fault.ends_engine and self._handle._reconnects:
            # The connection took this chunk with it. That is no error while there are actions to
            # play, or if the engine is back already: the chunk is simply asked for again.
            channel = self._binding.channel
            is_over = call.binding is not self._binding or reply.fault is channel.silence
            if timeline.can_play or (is_over and not channel.fault):
                return self._commit(timeline, timeline.without_request(request))
        if not timeline.accepts(request):
            return timeline
        try:
            new_format, chunk = read_chunk(reply, call.form, self._select, timeline.environments)
            if timeline.holds_actions and self._format.layout.tree != new_format.layout.tree:
                raise ValueError(
                    f"the actions changed from {self._format.layout} to {new_format.layout}"
                )
            blend: LeafBlend = self._blend
            if callable(blend):
                blend = functools.partial(new_format.apply, "blend", blend)
            new = timeline.with_chunk(request, chunk, call.binding.version_of(reply.version), blend)
        except Exception as error:
            reraise_interruption(error)  # the chunk is sound then, and the next step takes it in
            self._commit(timeline, timeline.without_request(request))
            raise
        now, first_chunk = time.perf_counter(), self._first_chunk
        if timeline.all_unstarted:
            first_chunk = _FirstChunk(took=now - call.sent, arrived=now, step=timeline.now)
        self._commit(timeline, new)
        self._format, self._first_chunk = new_format, first_chunk

        # A loop that waits for each chunk after a set delay has chosen how old its plans are.
        has_chosen = new.schedule.delay is not None and new.schedule.waits_when_empty
        if request.refill.any() and not has_chosen:
            self._old_plans.note(
                passed=new.now - request.start,
                horizon=new.horizon,
                took=now - call.sent,
                cpu_time=time.thread_time() - call.cpu_time,
                first_took=first_chunk.took,
            )
        return new


# ---- The arguments of `chunks`


def _checked_refill_at(value: Any, delay: int | None) -> int | float | None:
    forms = 'refill_at must be "auto", a number of actions, or a share of H from 0 to 1'
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise TypeError(f"{forms}; got {value!r}")
    if value == "auto":
        return None
    if isinstance(value, numbers.Integral):
        if validate.count("refill_at", value, least=0) < (delay or 0):
            raise ValueError(f"refill_at={value} leaves too few actions to cover delay={delay}")
        return int(value)
    if isinstance(value, str) or not 0 <= float(value) <= 1:
        raise ValueError(f"{forms}; got {value!r}")
    return float(value)


def _checked_blend(value: Any) -> Blend:
    if callable(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, numbers.Real):
        raise TypeError(f"blend must be a weight or a function of two actions, got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"blend must be from 0 to 1, got {value!r}")
    return float(value)


def _checked_on_empty(value: Any) -> OnEmpty:
    if callable(value) or (isinstance(value, str) and value in ("wait", "hold")):
        return value  # type: ignore[no-any-return]
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f'on_empty must be "wait", "hold" or a function of the last action; got {value!r}')
