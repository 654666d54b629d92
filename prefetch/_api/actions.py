"""Action chunks for a control loop: the timeline, tied to an engine."""

import math
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prefetch._api import chunk_options
from prefetch._api.advisor import Advisor
from prefetch._api.chunk_options import Blend, OnEmpty, Prepare, RefillAt
from prefetch._api.history import History
from prefetch._api.timeline import ChunkRequest, Leaves, Timeline
from prefetch._calls.binding import Binding
from prefetch._calls.loops import checkpoint
from prefetch._calls.waiters import Signal, Ticket
from prefetch._data import decode, leaves, validate
from prefetch._data import tree as trees
from prefetch._data.decode import ResultFormat
from prefetch._data.encode import require_rows
from prefetch._data.errors import Fault, InputError, ModelError
from prefetch._data.layout import Layout, Leaf, layout_of
from prefetch._data.messages import Reply, Request
from prefetch._data.rows import Rows
from prefetch._data.tree import UnsupportedValue
from prefetch._system.locks import new_reentrant_lock

if TYPE_CHECKING:
    from prefetch._api.handle import Handle


class _FirstChunk(NamedTuple):
    """An episode's, which shows the model's speed before any refill has."""

    took: float = 0.0
    at: float = 0.0  # when it was asked for; and once it has come, when it came
    step: int = 0


class ActionQueue:
    """One action per step, from a model that returns `(H, ...)` of them. Made by `Engine.chunks`.

    Row `i` of a chunk asked for at step `t` is the action for step `t + i`.
    """

    def __init__(
        self,
        binding: Binding,
        handle: "Handle",
        refill_at: RefillAt,
        delay: int | None,
        blend: Blend,
        prepare: Prepare,
        batched: bool,
        history: int | None,
        on_empty: OnEmpty,
    ) -> None:
        self._delay = None if delay is None else validate.count("delay", delay, least=0)
        self._refill_at = chunk_options.checked_refill_at(refill_at, self._delay)
        self._blend = chunk_options.checked_blend(blend)
        validate.hook("prepare", prepare)
        self._prepare = prepare
        self._batched = validate.flag("batched", batched)
        self._history = None if history is None else History(history, self._batched)
        self._on_empty = chunk_options.checked_on_empty(on_empty)
        self._advisor = Advisor(binding.dispatcher.channel.shares_the_gil)
        self._binding, self._handle = binding, handle  # which keeps the engine open
        self._check()
        self._arrived = Signal()
        self._lock = new_reentrant_lock()  # guards the rest; the user's hooks run under it
        self._timeline: Timeline | None = None  # made at the first step, which shows its width
        self._asked: dict[ChunkRequest, tuple[Ticket, ResultFormat, Binding]] = {}
        self._form: tuple[Layout, ResultFormat] | None = None  # of an action
        self._first_chunk = _FirstChunk()
        self._version: int | None = None
        self._waits = 0

    @property
    def remaining(self) -> int:
        """How many actions are in hand; if batched, the run that all environments have."""
        with self._lock:
            horizons = {
                request: shape[0]
                for request, (ticket, *_) in self._asked.items()
                if ticket.reply and ticket.reply.rows
                if (shape := ticket.reply.rows.layout.leaves[0].shape)
            }
            return self._timeline.remaining_with(horizons) if self._timeline else 0

    @property
    def version(self) -> int | None:
        """The version of the weights that gave the last action; `None` before the first."""
        return self._version

    @property
    def waits(self) -> int:
        """How many steps had to wait, or would have but for `on_empty`."""
        return self._waits

    def step(self, obs: Any, timeout: float | None = None) -> Any:
        """The action for this step. Asks for the next chunk from `obs` if it is time to.

        A step that times out counts as a step, except before an episode's first action. One that
        raises anything else does not.
        """
        timeout = validate.seconds(timeout)
        self._advisor.warn()
        obs = self._history.frame_of(obs) if self._history else obs
        if (action := self._attempt(obs)) is None:
            try:
                self._waits += 1
                action = self._arrived.until(lambda: self._attempt(obs, counted=True), timeout)
            except BaseException as error:
                self._give_up(error)
                raise
        return action

    async def astep(self, obs: Any) -> Any:
        """`step` for asyncio and trio. Cancelling it while it waits counts as a time-out."""
        await checkpoint()
        self._advisor.warn()
        obs = self._history.frame_of(obs) if self._history else obs
        if (action := self._attempt(obs)) is None:
            try:
                self._waits += 1
                action = await self._arrived.auntil(lambda: self._attempt(obs, counted=True))
            except GeneratorExit:  # collected with its loop, on any thread and at any point
                raise
            except BaseException as error:
                self._give_up(error)
                raise
        return action

    def reset(self, mask: Any = None) -> None:
        """Start an episode: nothing older comes out. With a mask, only for those environments."""
        if mask is not None and not self._batched:
            raise ValueError("a mask needs batched=True")
        with self._lock:
            if (timeline := self._timeline) is None:
                return
            everyone = np.ones(timeline.environments, bool)
            timeline.reset(
                everyone if mask is None else validate.mask("mask", mask, {everyone.shape})
            )
            self._forget_finished(timeline)
        self._arrived.notify()

    def __repr__(self) -> str:
        return f"<prefetch.ActionQueue {self.remaining} in hand, {self.waits} steps waited>"

    def _give_up(self, error: BaseException) -> None:
        if isinstance(error, TimeoutError) or not isinstance(error, Exception):
            with self._lock:
                if self._timeline and not self._timeline.starting:
                    self._timeline.advance()

    def _check(self) -> Fault | None:
        """Why the engine is away, if it may come back. The actions in hand are good meanwhile."""
        handle = self._handle
        if self._binding.dispatcher.fault and handle._reconnects:
            self._binding = handle._binding or handle._connect()
            return self._binding.dispatcher.fault
        self._binding.check()
        return None

    def _attempt(self, obs: Any, counted: bool = False) -> Any:
        """This step's action, or `None` if it has to wait."""
        if self._binding.dispatcher.forked:  # and the lock may be held for good
            self._binding.check()
        with self._lock:
            away, timeline = self._check(), self._timeline
            if timeline is None or (not self._asked and timeline.all_starting):
                self._binding.check()
                timeline = self._start(obs)
            else:
                if self._history:
                    self._history.keep(obs, timeline.now, timeline.fresh)
                self._take_in(timeline)
                if not away and (request := timeline.wanted()):
                    self._send(timeline, request, *self._sample_for(obs, timeline))
            if timeline.must_wait and (timeline.late or not away):
                return None
            if away and not self._plays_on(timeline):
                raise away.exception()
            lacking = self._on_empty != "wait" and (timeline.late or not timeline.remaining)
            action, self._version = timeline.play()
            self._waits += lacking and not counted
            return self._present(action)

    def _plays_on(self, timeline: Timeline) -> bool:
        return timeline.remaining > 0 or not (self._on_empty == "wait" or timeline.starting)

    def _start(self, obs: Any) -> Timeline:
        if self._history:
            self._history.begin(obs)
        (rows, form), old = self._sample_for(obs, None), self._timeline
        if not rows.count:
            raise InputError("sample has no rows; expected one per environment")
        blend = self._blend_leaves if callable(self._blend) else self._blend
        stand_in = None if self._on_empty == "wait" else self._stand_in
        timeline = Timeline(rows.count, self._refill_at, self._delay, blend, stand_in)
        self._timeline = timeline
        timeline.delays.extend(old.delays if old else ())
        self._first_chunk = _FirstChunk(at=time.perf_counter())
        if request := timeline.wanted():
            self._send(timeline, request, rows, form)
        return timeline

    def _sample_for(self, obs: Any, timeline: Timeline | None) -> tuple[Rows, ResultFormat]:
        if self._history:
            obs = self._history.stacked()
        if self._prepare is not None:
            if timeline is None or timeline.starting:
                obs = self._prepare(obs, None, 0)
            else:
                obs = self._prepare(
                    obs, self._present(timeline.unplayed()), self._delay_of(timeline)
                )
        rows, form = self._binding.encode(obs, self._batched)
        require_rows(rows)
        if timeline and rows.count != timeline.environments:
            raise InputError(
                f"sample has {rows.count} rows, but the queue has {timeline.environments} "
                "environments; call reset() to change their number"
            )
        return rows, form

    def _delay_of(self, timeline: Timeline) -> int:
        """Until a refill is measured: the first chunk's time, at the pace of the steps since."""
        if (delay := timeline.expected_delay()) is not None:
            return delay
        took, arrived, step = self._first_chunk
        pace = (timeline.now - step) / max(time.perf_counter() - arrived, 1e-9)
        return min(math.ceil(took * pace), timeline.remaining)

    def _send(
        self, timeline: Timeline, request: ChunkRequest, rows: Rows, form: ResultFormat
    ) -> None:
        dispatcher = self._binding.dispatcher
        ticket = Ticket(dispatcher.next_id(), self._arrived)
        try:
            dispatcher.send(Request(ticket.id, rows, batched=form.batched), ticket, urgent=True)
            self._asked[request] = ticket, form, self._binding
            timeline.ask(request)
            self._advisor.asked(request)
        except BaseException:
            dispatcher.abandon(ticket.id)
            raise

    def _take_in(self, timeline: Timeline) -> None:
        for request in list(timeline.requests):
            ticket, wanted, binding = self._asked[request]
            lost = (reply := ticket.reply) and reply.fault and reply.fault.ends_engine
            back = not self._binding.dispatcher.fault and binding is not self._binding
            if lost and (self._plays_on(timeline) or back) and self._handle._reconnects:
                timeline.drop(request)
                self._forget_finished(timeline)
                continue
            if reply is None or not timeline.takes_in(request):
                continue
            starts, form = timeline.all_starting, self._form
            try:
                self._form, chunk = self._read_chunk(reply, wanted, binding)
                if timeline.any_held and form and form[0].tree != self._form[0].tree:
                    raise ValueError(f"the actions changed from {form[0]} to {self._form[0]}")
                if self._delay is None or self._on_empty != "wait":
                    horizon = chunk[0].shape[1]
                    self._advisor.note(request, horizon, timeline.now, self._first_chunk.took)
                timeline.land(request, chunk, binding.version_of(reply.version))
            except BaseException:
                self._form = form
                timeline.drop(request)
                raise
            finally:
                self._forget_finished(timeline)
            if starts:
                now = time.perf_counter()
                self._first_chunk = _FirstChunk(now - self._first_chunk.at, now, timeline.now)

    def _forget_finished(self, timeline: Timeline) -> None:
        for request in self._asked.keys() - timeline.requests:
            ticket, _, binding = self._asked.pop(request)
            binding.dispatcher.abandon(ticket.id)

    # ---- Between the timeline's arrays and the user's values

    def _read_chunk(
        self, reply: Reply, form: ResultFormat, binding: Binding
    ) -> tuple[tuple[Layout, ResultFormat], Leaves]:
        layout, arrays = decode.arrays_of(reply, form)
        horizons = {array.shape[1:2] for array in arrays}
        if layout.tree == trees.RAGGED:
            raise ValueError("chunks() needs actions of one shape, so not ragged=True")
        if len(horizons) > 1 or horizons & {(), (0,)}:
            raise ModelError(
                "ValueError",
                f"the output has no horizon axis: a row of it is {layout}, but chunks() needs "
                "every leaf as (batch, H, ...), with one H of at least 1",
            )
        # Blending needs real floats, so bfloat16 is widened here and stays so.
        arrays = [
            leaves.widen(array) if leaf.dtype == "bfloat16" else array
            for array, leaf in zip(arrays, layout.leaves, strict=True)
        ]
        action = tuple(Leaf(array.dtype.name, array.shape[2:]) for array in arrays)
        return (layout_of(layout.tree, action), form), arrays

    def _present(self, arrays: Leaves) -> Any:
        if self._form is None:
            raise AssertionError("actions come after a chunk")
        return decode.present(self._form[0], arrays, self._form[1])

    def _blend_leaves(self, old: Leaves, new: Leaves) -> Leaves:
        blend: Any = self._blend
        return self._leaves_of("blend", blend(self._present(old), self._present(new)), new)

    def _stand_in(self, last: Leaves) -> Leaves:
        if not callable(self._on_empty):
            return last
        return self._leaves_of("on_empty", self._on_empty(self._present(last)), last)

    def _leaves_of(self, hook: str, action: Any, like: Leaves) -> Leaves:
        try:
            tree, values = trees.flatten(action, sample=False)
            by_path = dict(zip(trees.paths(tree), values, strict=True))
            paths = trees.paths(self._form[0].tree) if self._form else ()
            found = [leaves.inspect(by_path[path], "float64")[1] for path in paths]
            return [np.broadcast_to(x, y.shape) for x, y in zip(found, like, strict=True)]
        except (UnsupportedValue, KeyError, ValueError):
            raise ValueError(f"{hook} must return an action, got {action!r}") from None
