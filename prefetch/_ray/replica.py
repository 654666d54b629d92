"""A replica, which is a Ray actor with an engine core of its own, and `launch`, which starts them.

An actor can only answer calls. So a calling process keeps an *exchange* open: one actor call that
brings its new messages, and returns with whatever replies are ready for it.
"""

import asyncio
import contextlib
import math
import os
import tempfile
import uuid
from collections import deque
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prefetch._core.core import Core
from prefetch._data.errors import BrokenError, Fault
from prefetch._data.messages import (
    Command,
    Freeze,
    Info,
    Operation,
    Pause,
    Release,
    Reply,
    Request,
    StopProfile,
    Update,
)
from prefetch._data.options import on_gpu
from prefetch._ray.channel import Actors, kill, require_cluster
from prefetch._ray.registry import Registry, until_gone
from prefetch._system.process import usable_cores
from prefetch._torch.model.pickling import PickledModel, loading, unpack
from prefetch._transport import frames
from prefetch._transport.backlog import MOST_UNREAD, bytes_in
from prefetch._transport.frames import Messages

_WAITING_CALLS = 100_000  # every client keeps a few calls waiting on each actor
_DEFAULTS = {"max_restarts": -1, "max_concurrency": _WAITING_CALLS, "scheduling_strategy": "SPREAD"}

_decode = frames.decoder(frames.TO_ENGINE)


class _Caller:
    """One calling process. Its replies wait here until an exchange fetches them."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._posted = 0  # the number of the last exchange whose messages were posted
        self._turns = asyncio.Condition()
        self._loop = asyncio.get_running_loop()
        self._replies: deque[Reply] = deque()
        self._waiting = asyncio.Event()
        self._unread = 0  # bytes of results that have come since the last exchange returned

    def deliver(self, replies: list[Reply]) -> None:
        """Called on one of the core's threads. The other methods run on the event loop."""
        self._replies.extend(replies)
        self._loop.call_soon_threadsafe(self._wake, bytes_in(replies))

    def _wake(self, size: int) -> None:
        if self._replies:
            self._waiting.set()
            # A caller that has stalled fetches nothing, and its results would pile up here.
            if self._unread < MOST_UNREAD <= self._unread + size:
                self._core.post(self, Pause(True))
            self._unread += size

    def end_exchange(self) -> None:
        """Lets the exchange that is waiting return, even with no replies."""
        self._waiting.set()

    async def exchange(self, messages: Messages, number: int = 0, after: int = 0) -> Messages:
        """Posts the messages, and returns once there are replies or a newer exchange has come.

        Ray may deliver two exchanges in either order, so this first waits for the one numbered
        `after`. Otherwise a cancellation could come before its call, and a model with state could
        get its calls out of order.
        """
        async with self._turns:
            await self._turns.wait_for(lambda: self._posted >= after)
            self._posted = max(number, self._posted)
            self._turns.notify_all()  # whoever this wakes runs only once these are posted
        self.end_exchange()
        self._waiting = mine = asyncio.Event()
        for message in messages:
            if type(message) is Request and (hit := self._core.answer(message)):
                self._replies.append(hit)
            else:
                self._core.post(self, message)
        if not self._replies:
            await mine.wait()
        if self._unread >= MOST_UNREAD:
            self._core.post(self, Pause(False))
        self._unread = 0
        return [self._replies.popleft() for _ in range(len(self._replies))]


class Replica:
    """Its coroutines run on the actor's event loop. The core calls the three plain methods."""

    _core: Core

    def __init__(self, registry: str, index: int) -> None:
        self._registry = ray.get_actor(registry)
        self._index = index
        self._callers: dict[str, _Caller] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}  # by caller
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
            for warmup in warmups:
                await self._perform(warmup)
            # Older frozen weights are kept as changes of the first ones, so they come before the
            # update. Those without an update of their own are the current weights.
            await self._refreeze([freeze for freeze in frozen if freeze.update])
            if update:
                await self._perform(update)
            self._core.resume_at(version)
            await self._refreeze([freeze for freeze in frozen if not freeze.update])
        except Exception as error:
            return Fault.of_start(error, f"replica {self._index}")
        return self._core.info

    async def _refreeze(self, frozen: list[Freeze]) -> None:
        """Frozen weights that can't be had again fail their own handle's calls, and no others."""
        for freeze in frozen:
            with contextlib.suppress(Exception):
                await self._perform(freeze)

    def _load(self, pickled: PickledModel, rank: int) -> Core:
        import torch  # a client imports this module, but not torch

        from prefetch._torch.run.runner import loader

        if torch.cuda.is_available() and not ray.get_gpu_ids() and not pickled.tied_to_a_gpu:
            devices = on_gpu(pickled.devices, rank % torch.cuda.device_count())
            pickled = pickled._replace(devices=devices)
        with loading():
            model, options = unpack(pickled)
            if options.seed is not None:
                options = msgspec.structs.replace(options, seed=options.seed + self._index)
            if options.threads is None:
                threads = _default_threads(options.processes, rank) // len(options.devices)
                options = msgspec.structs.replace(options, threads=max(1, threads))
            return Core(options, loader(model, options))

    async def _require_ready(self) -> None:
        if isinstance(outcome := await self.ready(), Fault):
            raise outcome.exception()

    async def exchange(
        self, caller: str, messages: bytes, number: int, after: int, lifeline: list[Any] | None
    ) -> bytes | None:
        """Takes a process's encoded messages, and returns its encoded replies and any warnings.

        A caller's first exchanges bring its lifeline, boxed. If a later one finds it unknown, this
        replica has restarted since. It then takes nothing, and returns `None`.
        """
        await self._require_ready()
        if caller not in self._callers:
            if not lifeline:
                return None
            self._callers[caller] = _Caller(self._core)
            self._watchers[caller] = asyncio.create_task(self._forget(caller, lifeline[0]))
        replies = await self._callers[caller].exchange(_decode(messages), number, after)
        warnings = [self._warnings.popleft() for _ in range(len(self._warnings))]
        try:
            return bytes(frames.encode(replies + warnings))
        except msgspec.EncodeError:
            return bytes(frames.encode([*map(frames.sendable, replies), *warnings]))

    async def _forget(self, caller: str, lifeline: Any) -> None:
        """Drops the caller's requests and sessions, once it has left or died."""
        await until_gone(lifeline)
        del self._watchers[caller]
        self._core.post(known := self._callers.pop(caller), None)
        known.end_exchange()

    async def release(self, tokens: list[bytes]) -> None:
        await self._require_ready()
        self._core.post(_Caller(self._core), Release(tokens))

    async def load(self, update: Update, version: int) -> list[str] | Fault:
        """Loads the update that makes `version`. Returns warnings, or why it does not fit."""
        await self._require_ready()
        if self._core.version != version - 1:  # it has restarted, and got this update as it joined
            return []
        try:
            return list(await self._perform(update))
        except ValueError as error:
            return Fault.of(error)

    async def perform(self, op: Operation) -> Any:
        """Returns the operation's reply, or a `Fault`.

        For `StopProfile` it returns the trace itself, since the path is on the caller's machine.
        """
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


def _default_threads(replicas: int, rank: int) -> int:
    """This replica's share of half of its node's cores.

    Torch's own default is no guide here, since Ray sets that to 1.
    """
    nodes = {x["NodeID"]: x["Resources"].get("CPU", 0) for x in ray.nodes() if x["Alive"]}
    # The others may not have been placed yet, but by default Ray spreads them evenly.
    neighbours = max(rank + 1, math.ceil(replicas / max(1, sum(map(bool, nodes.values())))))
    own = int(nodes.get(ray.get_runtime_context().get_node_id(), 0))
    return min(usable_cores(), own) // 2 // neighbours


def launch(pickled: PickledModel, count: int, actor_options: dict[str, Any]) -> Actors:
    """Starts a registry and `count` replicas on the cluster, and waits until they are ready."""
    require_cluster()
    # The registry can't be restarted, so it shares the fate of the node that owns the engine.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote: Any = ray.remote
    # Replicas get its name: Ray warns of a handle among the arguments of an actor that restarts.
    name = f"prefetch-{uuid.uuid4().hex}"
    registry = (
        remote(Registry)
        .options(name=name, num_cpus=0, max_concurrency=_WAITING_CALLS, scheduling_strategy=here)
        .remote(pickled)
    )
    replicas: list[Any] = []
    try:
        # The channel retries calls itself, on another replica.
        kind = remote(Replica).options(**_DEFAULTS | actor_options | {"max_task_retries": 0})
        replicas.extend(kind.remote(name, index) for index in range(count))
        try:
            info = ray.get(registry.start.remote(replicas))
        except ray.exceptions.RayError as error:
            raise BrokenError(f"a replica failed to start: {error}") from None
        if isinstance(info, Fault):
            raise info.exception()
    except BaseException:
        kill([registry, *replicas])
        raise
    return Actors(registry, replicas, info)
