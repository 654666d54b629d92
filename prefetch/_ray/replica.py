"""A Ray actor with an engine core of its own. All its methods run on the actor's event loop."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import ray

from prefetch._data.errors import Fault
from prefetch._data.messages import (
    Command,
    Freeze,
    Info,
    Operation,
    Release,
    Reply,
    Request,
    StopProfile,
    Update,
)
from prefetch._data.options import on_gpu
from prefetch._torch.model.pickling import PickledModel, loading, unpack
from prefetch._transport import frames
from prefetch._transport.frames import Messages

if TYPE_CHECKING:
    from prefetch._core.core import Core

_FORGOTTEN_AFTER = 600  # seconds without an exchange, as when a caller's process died


_decode = frames.decoder(frames.TO_ENGINE)


class _Caller:
    """A peer whose replies wait here until an exchange fetches them."""

    def __init__(self, core: "Core") -> None:
        self.last_seen: float | None = None  # `None` while an exchange waits
        self._core = core
        self._taken = 0  # the number of the last exchange whose messages have been posted
        self._turns = asyncio.Condition()
        self._loop = asyncio.get_running_loop()
        self._answers: deque[Reply] = deque()
        self._waiting = asyncio.Event()

    def deliver(self, replies: list[Reply]) -> None:
        self._answers.extend(replies)
        self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._answers:
            self._waiting.set()

    def dismiss(self) -> None:
        """Let the exchange that waits return."""
        self._waiting.set()

    async def exchange(self, messages: Messages, number: int = 0, after: int = 0) -> Messages:
        """Ray may deliver two exchanges in either order, so this waits for the one `after`.

        Otherwise a cancellation could come before its call, and a model with state get its calls
        out of order.
        """
        async with self._turns:
            await self._turns.wait_for(lambda: self._taken >= after)
            self._taken = max(number, self._taken)
            self._turns.notify_all()  # whoever this wakes runs only once these are posted
        self.dismiss()
        self._waiting = mine = asyncio.Event()
        self.last_seen = None
        for message in messages:
            if type(message) is Request and (hit := self._core.answer(message)):
                self._answers.append(hit)
            else:
                self._core.post(self, message)
        if not self._answers:
            await mine.wait()
        if self._waiting is mine:
            self.last_seen = time.monotonic()
        return [self._answers.popleft() for _ in range(len(self._answers))]


class Replica:
    _core: "Core"

    def __init__(self, registry: str, index: int) -> None:
        self._registry = ray.get_actor(registry)
        self._index = index
        self._callers: dict[str, _Caller] = {}
        self._warnings: deque[frames.Warned] = deque()  # for whoever calls next
        self._starting: asyncio.Task[Info | Fault] | None = None

    def updated(self) -> None:
        pass

    def warned(self, message: str) -> None:
        self._warnings.append(frames.Warned(message))

    def ended(self, fault: Fault) -> None:
        if fault.type == "BrokenError":
            os._exit(1)  # only a new process recovers from a fatal CUDA error, and Ray starts one

    async def ready(self) -> Info | Fault:
        """Returns once this replica has the current weights, and gets every later update."""
        self._starting = self._starting or asyncio.create_task(self._start())
        return await self._starting

    async def _start(self) -> Info | Fault:
        try:
            node = ray.get_runtime_context().get_node_id()
            pickled, rank = await self._registry.model.remote(self._index, node)
            self._core = await asyncio.to_thread(self._load, pickled, rank)
            self._core.listen(self)
            version, update, warmups, frozen = await self._registry.join.remote(self._index)
            for op in [*warmups, *(x for x in frozen if x.update), *([update] if update else [])]:
                await self._restore(op)
            self._core.resume_at(version)
            for op in [x for x in frozen if not x.update]:
                await self._restore(op)
        except Exception as error:
            return Fault.of_start(error, f"replica {self._index}")
        return self._core.info

    async def _restore(self, op: Operation) -> None:
        """Frozen weights that can't be had again fail their own handle's calls, and no others."""
        with contextlib.suppress(*[Exception] * isinstance(op, Freeze)):
            await self._perform(op)

    def _load(self, pickled: PickledModel, rank: int) -> "Core":
        import torch  # a client imports this module, but not torch

        from prefetch._core.core import Core

        if torch.cuda.is_available() and not ray.get_gpu_ids() and not pickled.tied_to_a_gpu:
            devices = on_gpu(pickled.devices, rank % torch.cuda.device_count())
            pickled = pickled._replace(devices=devices)
        with loading():
            model, options = unpack(pickled)
            if options.seed is not None:
                options = msgspec.structs.replace(options, seed=options.seed + self._index)
            return Core(model, options)

    async def _require_ready(self) -> None:
        if isinstance(outcome := await self.ready(), Fault):
            raise outcome.exception()

    async def exchange(self, caller: str, messages: bytes, number: int, after: int) -> bytes:
        """Takes calls, and returns as soon as there are answers or a newer exchange has come."""
        await self._require_ready()
        if caller not in self._callers:
            self._forget_the_silent()
            self._callers[caller] = _Caller(self._core)
        replies = await self._callers[caller].exchange(_decode(messages), number, after)
        warnings = [self._warnings.popleft() for _ in range(len(self._warnings))]
        try:
            return bytes(frames.encode(replies + warnings))
        except msgspec.EncodeError:
            return bytes(frames.encode([*map(frames.sendable, replies), *warnings]))

    async def leave(self, caller: str) -> None:
        if known := self._callers.pop(caller, None):
            self._core.post(known, None)
            known.dismiss()

    async def release(self, tokens: list[bytes]) -> None:
        await self._require_ready()
        self._core.post(_Caller(self._core), Release(tokens))

    def _forget_the_silent(self) -> None:
        long_ago = time.monotonic() - _FORGOTTEN_AFTER
        for name, caller in list(self._callers.items()):
            if caller.last_seen is not None and caller.last_seen < long_ago:
                del self._callers[name]  # what it holds has a lease of its own

    async def load(self, update: Update, version: int) -> list[str] | Fault:
        """Returns warnings, or why the update does not fit."""
        await self._require_ready()
        if self._core.version != version - 1:
            return []
        try:
            return list(await self._perform(update))
        except ValueError as error:
            return Fault.of(error)

    async def perform(self, op: Operation) -> Any:
        """The reply, or a `Fault`. For `StopProfile`, the trace itself."""
        await self._require_ready()
        try:
            if not isinstance(op, StopProfile):
                return await self._perform(op)
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "trace.json")
                await self._perform(StopProfile(str(path)))
                return path.read_bytes() if path.exists() else None
        except Exception as error:
            return Fault.of(error)

    async def _perform(self, op: Operation) -> Any:
        (reply,) = await _Caller(self._core).exchange([Command(0, op)])
        return reply.outcome()

    async def close(self) -> None:
        await self._require_ready()
        await asyncio.to_thread(self._core.close)
