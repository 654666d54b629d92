"""A recurrent model's state, kept with the engine.

The engine keeps both the state that a step starts from and the one that it ends with. Each step
names the one to start from, and that is the last whose result has reached the caller.
"""

import itertools
from typing import Any, NamedTuple

import msgspec
import numpy as np

from prefetch._calls.binding import Binding, Lease, Owner
from prefetch._data import decode, validate
from prefetch._data import tree as trees
from prefetch._data.decode import ResultFormat
from prefetch._data.encode import require_rows
from prefetch._data.errors import Fault, InputError
from prefetch._data.layout import Leaf, Target, layout_of
from prefetch._data.messages import RESET_SOME, SAVED, STEP, TOKEN_SIZE, Part, Reply, Request
from prefetch._data.rows import Rows
from prefetch._data.states import GivenState
from prefetch._system.process import ClosedByWith

_BUSY = "a session takes one step at a time; give each thread or task a session of its own"


class _Shards(NamedTuple):
    """A session's rows in shards of at most a batch. To the engine, each shard is a session."""

    bounds: list[int]
    initial: list[Rows]
    start: int  # stands for a serial until a step has advanced: 0 for the initial state, or `SAVED`
    lease: Lease
    target: Target
    encode: Any


class Session(ClosedByWith):
    """Steps a recurrent model, whose state stays on the engine's device. Made by `Handle.session`.

    A step that returns has advanced the state exactly once, and one that raises has not.
    """

    def __init__(
        self, binding: Binding, owner: Owner, state: Any, batched: bool, axis: int
    ) -> None:
        binding.check()
        binding.channel.sessions.check()  # before the state is copied
        self._binding = binding
        self._owner: Owner | None = owner  # which keeps the engine open
        self._batched = validate.flag("batched", batched)
        self._axis = validate.count("axis", axis, least=0)
        self._initial: GivenState | None = GivenState(state, batched, self._axis, binding.info)
        self._saved: GivenState | None = None  # the last that `state` was set to
        self._count: int | None = None  # of rows
        self._shards: _Shards | None = None  # made at the first step, which shows the rows
        self._serials = itertools.count(1)
        self._base = 0  # the serial of the last step that advanced the state
        self._version: int | None = None
        # Not a Lock: Ctrl-C could land before `release`. The holder's claim is under the key 0, and
        # `del stepping[0]` is no call, so nothing can interrupt it.
        self._stepping: dict[int, object] = {}

    @property
    def version(self) -> int | None:
        """The version of the weights that took the last step; `None` before the first."""
        return self._version

    @property
    def state(self) -> Any:
        """A copy of the present state, in the form in which `Handle.session` takes one.

        Setting it frees the old state, and revives a session that was lost. `reset` still goes back
        to the initial state.

        Raises:
            InputError: The new state lacks the initial one's structure, axes or number of rows.
            RuntimeError: It is set while another thread or task is stepping this session.
        """
        while True:
            initial, base, shards = self._check(), self._base, self._shards
            if not (base and shards):
                return (self._saved or initial).value(initial.result_format.tensors)
            target = msgspec.structs.replace(shards.target, reads=True)
            nothing = Rows(
                layout_of(trees.LEAF, (Leaf("uint8", (0,)),), target), shards.bounds[-1], (b"",)
            )
            requests = self._requests(shards, nothing, base, 0, b"")
            reply = _joined(requests, shards.lease.channel.call_all(requests, None))
            if reply.rows or base == self._base:  # or else another thread has moved it on
                layout, arrays = decode.arrays_of(reply, initial.result_format)
                moved = [np.moveaxis(x, 0, initial.given_axis).copy() for x in arrays]
                initial.refuse_if_ambiguous(moved)
                return decode.present(layout, moved, initial.result_format)

    @state.setter
    def state(self, state: Any) -> None:
        """The engine forgets the session, and the next step opens it anew with both states."""
        stepping, claim = self._stepping, object()
        try:
            if stepping.setdefault(0, claim) is not claim:
                raise RuntimeError(_BUSY)
            initial, owner, binding = self._initial, self._owner, self._binding
            if not (initial and owner):
                raise Fault.released("session").exception()
            if owner._reconnects:
                binding = owner._binding or owner._connect()
            binding.check()
            saved = GivenState(state, self._batched, self._axis, binding.info)
            initial.check_replacement(saved, self._count, binding.info)
            old = self._shards
            self._saved, self._base, self._shards, self._binding = saved, 0, None, binding
            if old:
                old.lease.end()
        finally:
            if 0 in stepping and stepping[0] is claim:
                del stepping[0]

    def step(
        self, x: Any, *, reset: Any = None, advance: bool = True, timeout: float | None = None
    ) -> Any:
        """Blocks for the model's `y` for `x`, and advances the state.

        Args:
            x: The sample. If the session is batched, it has a row for each environment.
            reset: Start from the initial state. If the session is batched, it may be a mask.
            advance: With `False`, the state stays as it was, even where `reset` is given.
            timeout: The most seconds to wait.

        Raises:
            RuntimeError: Another thread or task is stepping this session.
            ValueError: `reset` names only some rows, but the state has changed its shapes.
            Error, TimeoutError: As for `infer`. The state has not advanced.
        """
        stepping, claim = self._stepping, object()
        try:
            if stepping.setdefault(0, claim) is not claim:
                raise RuntimeError(_BUSY)
            requests, form, base = self._prepared(x, reset, advance)
            replies = self._binding.channel.call_all(requests, validate.seconds(timeout))
            result, version = self._outcome(requests, replies, form)
            self._base, self._version = base, version  # from here on, no call lets Ctrl-C in
            return result
        finally:
            if 0 in stepping and stepping[0] is claim:
                del stepping[0]

    async def astep(
        self, x: Any, *, reset: Any = None, advance: bool = True, timeout: float | None = None
    ) -> Any:
        """Like `step`, for asyncio and trio. One that is cancelled has not advanced the state."""
        stepping, claim = self._stepping, object()
        try:
            if stepping.setdefault(0, claim) is not claim:
                raise RuntimeError(_BUSY)
            requests, form, base = self._prepared(x, reset, advance)
            replies = await self._binding.channel.acall_all(requests, validate.seconds(timeout))
            result, version = self._outcome(requests, replies, form)
            self._base, self._version = base, version
            return result
        finally:
            if 0 in stepping and stepping[0] is claim:
                del stepping[0]

    def close(self) -> None:
        """Frees the state. It is idempotent, and does not wait."""
        self._initial = None
        if shards := self._shards:
            shards.lease.end()
        self._shards = self._saved = self._owner = None
        self._binding = Binding(self._binding.channel)  # the old one may keep frozen weights

    def __reduce__(self) -> Any:
        raise TypeError("a Session can't be pickled or copied; start one from its .state instead")

    def __repr__(self) -> str:
        return f"<prefetch.Session {'open' if self._initial else 'closed'}>"

    def _check(self) -> GivenState:
        if (initial := self._initial) is None:
            raise Fault.released("session").exception()
        self._binding.check()
        return initial

    def _prepared(
        self, x: Any, reset: Any, advance: bool
    ) -> tuple[list[Request], ResultFormat, int]:
        """Returns a step's requests, its result's format, and the base once it has returned."""
        initial, shards, serial = self._check(), self._shards, next(self._serials)
        base = serial if advance is True or validate.flag("advance", advance) else self._base
        if shards is None:
            self._binding.channel.sessions.check()  # before the sample is copied
            require_rows(rows := self._binding.encode(x, self._batched)[0])
            shards = self._shards = self._cut(initial, self._count or rows.count)
        rows, form = shards.encode(x, self._batched)
        if rows.count != shards.bounds[-1] or rows.layout.whole:
            require_rows(rows)
            raise InputError(f"sample has {rows.count} rows, but the state has {shards.bounds[-1]}")
        if not self._base:
            self._check_first_step(shards, rows)
        mask = b"" if reset is None or reset is False else self._mask(reset, rows.count)
        return self._requests(shards, rows, self._base, serial, mask), form, base

    def _cut(self, initial: GivenState, count: int) -> _Shards:
        binding, longest = self._binding, self._binding.info.max_batch
        starts = range(0, count, longest)
        binding.channel.sessions.check(len(starts))  # before the state is copied into shards
        digest, states = initial.cut(count, longest, self._saved)
        target = msgspec.structs.replace(binding.target, state=digest, axis=self._axis)
        encode = binding.channel.encoder.for_target(target).encode
        lease = Lease(binding.channel, binding.channel.sessions, len(states))
        self._count = count
        return _Shards([*starts, count], states, SAVED if self._saved else 0, lease, target, encode)

    def _check_first_step(self, shards: _Shards, rows: Rows) -> None:
        """Until a step has returned, each shard's state travels in one message with its rows."""
        limit, pool = self._binding.info.largest_message, self._binding.channel.pool
        size = shards.initial[0].layout.row_bytes
        if not (pool and pool.shared):
            # The first shard is the longest, and each of several also takes the first row along.
            size += rows.slice(0, shards.bounds[1]).size()
            size += rows.slice(0, 1).size() if len(shards.initial) > 1 else 0
        if 0 < limit < size:
            why = trees.too_large_to_serve(size, limit)
            raise InputError(f"a first step, with its session's state, {why}")

    def _mask(self, reset: Any, count: int) -> bytes:
        if reset is True:
            return b"\1" * count
        mask = validate.mask("reset", reset, {(), (count,)} if self._batched else {()})
        if mask.all():
            return b"\1" * count
        return (mask * np.uint8(RESET_SOME)).tobytes() if mask.any() else b""

    def _requests(
        self, shards: _Shards, rows: Rows, base: int, serial: int, mask: bytes
    ) -> list[Request]:
        requests, next_id = [], shards.lease.channel.next_id
        first = rows.slice(0, 1) if len(shards.initial) > 1 else None
        for shard, token in enumerate(shards.lease.tokens):
            start, stop = shards.bounds[shard], shards.bounds[shard + 1]
            step = STEP.pack(token, base or shards.start, serial) + mask[start:stop]
            initial = None if base else shards.initial[shard]
            own = rows.slice(start, stop)
            requests.append(Request(next_id(), own, step=step, initial=initial, first=first))
        return requests

    def _outcome(
        self, requests: list[Request], replies: list[Reply], form: ResultFormat
    ) -> tuple[Any, int]:
        binding = self._binding
        reply = replies[0] if len(replies) == 1 else _joined(requests, replies)
        if self._initial is None:  # the release may have overtaken a first step
            binding.channel.release([x.step[:TOKEN_SIZE] for x in requests if x.step])
            self._check()
        return decode.result_of(reply, form), binding.version_of(reply.version)


def _joined(requests: list[Request], replies: list[Reply]) -> Reply:
    if failed := next((reply for reply in replies if reply.fault), None):
        return failed
    parts = [Part(shard, reply.rows, reply.version) for shard, reply in enumerate(replies)]
    return Reply.assembled(requests[0], parts)
