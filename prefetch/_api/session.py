"""A recurrent model's state, kept with the engine.

The engine keeps both the state that a step starts from and the one that it ends with. Each step
names the one to start from, and that is the last whose result has reached the caller.
"""

import itertools
from typing import Any, NamedTuple

import msgspec
import numpy as np

from prefetch._calls.binding import Binding, Lease
from prefetch._data import decode, validate
from prefetch._data import tree as trees
from prefetch._data.decode import ResultFormat
from prefetch._data.encode import InitialState, require_rows
from prefetch._data.errors import Fault, InputError
from prefetch._data.layout import Leaf, Target, layout_of
from prefetch._data.messages import STEP, TOKEN_SIZE, Part, Reply, Request
from prefetch._data.rows import Rows
from prefetch._system.process import ClosedByWith

_BUSY = "a session takes one step at a time; give each thread or task a session of its own"


class _Shards(NamedTuple):
    """A session's rows in shards of at most a batch. To the engine, each shard is a session."""

    bounds: list[int]
    initial: list[Rows]
    lease: Lease
    target: Target
    encode: Any


class Session(ClosedByWith):
    """Steps a recurrent model, whose state stays on the engine's device. Made by `Handle.session`.

    A step that returns has advanced the state exactly once, and one that raises has not.
    """

    def __init__(
        self, binding: Binding, owner: object, state: Any, batched: bool, axis: int
    ) -> None:
        binding.check()
        binding.channel.sessions.check()  # before the state is copied
        self._binding, self._owner = binding, owner  # which keeps the engine open
        self._batched = validate.flag("batched", batched)
        self._axis = validate.count("axis", axis, least=0)
        self._initial: InitialState | None = InitialState(state, batched, self._axis, binding.info)
        self._shards: _Shards | None = None  # made at the first step, which shows the rows
        self._serials = itertools.count(1)
        self._base = 0  # the serial of the last step that returned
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
        """A copy of the present state, in the form in which `Handle.session` takes one."""
        while True:
            initial, base, shards = self._check(), self._base, self._shards
            if not (base and shards):
                return initial.value()
            target = msgspec.structs.replace(shards.target, reads=True)
            nothing = Rows(
                layout_of(trees.LEAF, (Leaf("uint8", (0,)),), target), shards.bounds[-1], (b"",)
            )
            requests = self._requests(shards, nothing, base, 0, b"")
            reply = _joined(requests, self._binding.channel.call_all(requests, None))
            if reply.rows or base == self._base:  # or else another thread has stepped on
                layout, arrays = decode.arrays_of(reply, initial.result_format)
                moved = [np.moveaxis(x, 0, initial.given_axis).copy() for x in arrays]
                initial.refuse_if_ambiguous(moved)
                return decode.present(layout, moved, initial.result_format)

    def step(self, x: Any, *, reset: Any = None, timeout: float | None = None) -> Any:
        """Blocks for the model's `y` for `x`, and advances the state.

        Args:
            x: The sample. If the session is batched, it has a row for each environment.
            reset: Start from the initial state. If the session is batched, it may be a mask.
            timeout: The most seconds to wait.

        Raises:
            RuntimeError: Another thread or task is stepping this session.
            Error, TimeoutError: As for `infer`. The state has not advanced.
        """
        stepping, claim, serial = self._stepping, object(), next(self._serials)
        try:
            if stepping.setdefault(0, claim) is not claim:
                raise RuntimeError(_BUSY)
            requests, form = self._prepared(x, reset, serial)
            replies = self._binding.channel.call_all(requests, validate.seconds(timeout))
            result, version = self._outcome(requests, replies, form)
            self._base, self._version = serial, version  # from here on, no call lets Ctrl-C in
            return result
        finally:
            if 0 in stepping and stepping[0] is claim:
                del stepping[0]

    async def astep(self, x: Any, *, reset: Any = None, timeout: float | None = None) -> Any:
        """Like `step`, for asyncio and trio. One that is cancelled has not advanced the state."""
        stepping, claim, serial = self._stepping, object(), next(self._serials)
        try:
            if stepping.setdefault(0, claim) is not claim:
                raise RuntimeError(_BUSY)
            requests, form = self._prepared(x, reset, serial)
            replies = await self._binding.channel.acall_all(requests, validate.seconds(timeout))
            result, version = self._outcome(requests, replies, form)
            self._base, self._version = serial, version
            return result
        finally:
            if 0 in stepping and stepping[0] is claim:
                del stepping[0]

    def close(self) -> None:
        """Frees the state. It is idempotent, and does not wait."""
        self._initial = None
        if shards := self._shards:
            shards.lease.end()
        self._shards = self._owner = None
        self._binding = Binding(self._binding.channel)  # the old one may keep frozen weights

    def __reduce__(self) -> Any:
        raise TypeError("a Session can't be pickled or copied; start one from its .state instead")

    def __repr__(self) -> str:
        return f"<prefetch.Session {'open' if self._initial else 'closed'}>"

    def _check(self) -> InitialState:
        if (initial := self._initial) is None:
            raise Fault.released("session").exception()
        self._binding.check()
        return initial

    def _prepared(self, x: Any, reset: Any, serial: int) -> tuple[list[Request], ResultFormat]:
        initial, shards = self._check(), self._shards
        if shards is None:
            self._binding.channel.sessions.check()  # before the sample is copied
            require_rows(rows := self._binding.encode(x, self._batched)[0])
            shards = self._shards = self._cut(initial, rows.count)
        rows, form = shards.encode(x, self._batched)
        if rows.count != shards.bounds[-1] or rows.layout.whole:
            require_rows(rows)
            raise InputError(f"sample has {rows.count} rows, but the state has {shards.bounds[-1]}")
        if not self._base:
            self._check_first_step(shards, rows)
        mask = b"" if reset is None or reset is False else self._mask(reset, rows.count)
        return self._requests(shards, rows, self._base, serial, mask), form

    def _cut(self, initial: InitialState, count: int) -> _Shards:
        binding, longest = self._binding, self._binding.info.max_batch
        starts = range(0, count, longest)
        binding.channel.sessions.check(len(starts))  # before the state is copied into shards
        digest, states = initial.cut(count, longest)
        target = msgspec.structs.replace(binding.target, state=digest, axis=self._axis)
        encode = binding.channel.encoder.for_target(target).encode
        lease = Lease(binding.channel, binding.channel.sessions, len(states))
        return _Shards([*starts, count], states, lease, target, encode)

    def _check_first_step(self, shards: _Shards, rows: Rows) -> None:
        """Until a step has returned, each shard's state travels in one message with its rows."""
        limit, pool = self._binding.info.largest_message, self._binding.channel.pool
        size = shards.initial[0].layout.row_bytes
        if not (pool and pool.shared):
            # The first shard is the longest, and each of several also takes the first row along.
            size += (shards.bounds[1] + (len(shards.initial) > 1)) * rows.layout.row_bytes
        if 0 < limit < size:
            why = trees.too_large_to_serve(size, limit)
            raise InputError(f"a first step, with its session's state, {why}")

    def _mask(self, reset: Any, count: int) -> bytes:
        if reset is True:
            return b"\1" * count
        mask = validate.mask("reset", reset, {(), (count,)} if self._batched else {()})
        return np.broadcast_to(mask, count).tobytes() if mask.any() else b""

    def _requests(
        self, shards: _Shards, rows: Rows, base: int, serial: int, mask: bytes
    ) -> list[Request]:
        requests, next_id = [], self._binding.channel.next_id
        first = rows.slice(0, 1) if len(shards.initial) > 1 else None
        for shard, token in enumerate(shards.lease.tokens):
            start, stop = shards.bounds[shard], shards.bounds[shard + 1]
            step = STEP.pack(token, base, serial) + mask[start:stop]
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
