"""The actor that knows the current version and weights. It is not on the path of any call.

A replica joins before it answers anything, and gets the current state in the same step. From then
on each update reaches it, or it is restarted. So no replica answers with weights that are older
than the last update that returned.
"""

import asyncio
import itertools
import time
from typing import Any

import ray
from msgspec.structs import replace

from prefetch._data.errors import Fault
from prefetch._data.fitting import Entry, fitted
from prefetch._data.messages import (
    Freeze,
    GetShapes,
    Info,
    Learner,
    Operation,
    Replay,
    Reply,
    Update,
    Warmup,
)
from prefetch._ray.leases import LEASE, Leases
from prefetch._torch.model.pickling import PickledModel

# Seconds for which a stream may rely on a version that it was told. No update returns before then.
PROMISE = 0.025


class Registry:
    def __init__(self, model: PickledModel) -> None:
        self._model = model
        self._replicas: list[Any] = []
        self._members: dict[int, object] = {}  # by index, a token of the process that joined
        self._places: dict[int, tuple[str, int]] = {}  # by index, the node and the rank there
        self._version = 0  # that every replica has
        self._newest = 0  # one ahead while an update is on its way to them
        self._promised_until = 0.0
        self._total: Replay | None = None  # what the updates so far add up to
        self._warmups: list[Warmup] = []
        self._leases = Leases()
        self._closed = False
        self._entries: dict[str, Entry] | None = None
        self._updating = asyncio.Lock()
        self._changed = asyncio.Condition()

    async def start(self, replicas: list[Any]) -> Info | Fault:
        self._replicas = replicas
        self._sweeper = asyncio.create_task(self._release_the_expired())
        answers: list[Info | Fault] = await asyncio.gather(*(r.ready.remote() for r in replicas))
        return next((answer for answer in answers if isinstance(answer, Fault)), answers[0])

    async def model(self, index: int, node: str) -> tuple[PickledModel, int]:
        """With the replica's rank among those on its node, which a restart there keeps."""
        if index not in self._places or self._places[index][0] != node:
            taken = {rank for where, rank in self._places.values() if where == node}
            self._places[index] = node, next(n for n in itertools.count() if n not in taken)
        return self._model, self._places[index][1]

    async def join(self, index: int) -> tuple[int, Update | None, list[Warmup], list[Freeze]]:
        self._members[index] = object()
        return self._newest, self._total, list(self._warmups), self._leases.to_restore(self._newest)

    async def version(self) -> int:
        return self._version

    async def promise(self) -> int:
        self._promised_until = time.monotonic() + PROMISE
        return self._version

    async def news(self, known: int) -> int | Fault:
        """Returns when the version is no longer `known`, or the engine has been closed."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or self._version != known)
        return Fault.closed() if self._closed else self._version

    async def update(self, boxed: list[Any]) -> Reply:
        """The list keeps Ray from unpacking the reference, which goes on to the replicas."""
        update: Update = await boxed[0]
        async with self._updating:
            if isinstance(total := await self._added(update), Fault):
                return Reply(0, fault=total)
            before, self._total, self._newest = self._total, total, self._newest + 1
            members = dict(self._members)
            outcomes = await asyncio.gather(*(self._load(index, boxed[0]) for index in members))
            if self._members == members and {type(outcome) for outcome in outcomes} == {Fault}:
                self._newest, self._total = self._version, before  # each has refused it whole
                return Reply(0, fault=outcomes[0])
            for (index, token), outcome in zip(members.items(), outcomes, strict=True):
                if not isinstance(outcome, list) and self._members.get(index) is token:
                    del self._members[index]  # it may still be answering, with the old weights
                    ray.kill(self._replicas[index], no_restart=False)
            self._version, promised_until = self._newest, self._promised_until
            await self._announce()
            await asyncio.sleep(promised_until - time.monotonic())
            warnings = {x: None for each in outcomes if isinstance(each, list) for x in each}
            return Reply(0, version=self._version, value=list(warnings))

    async def _added(self, update: Update) -> Replay | Fault:
        """What the updates would add up to with this one."""
        # A lazy weight takes any shape, but only once.
        if self._entries is None or Entry("dense", None) in self._entries.values():
            if isinstance(replies := await self.perform(GetShapes()), Fault):
                return replies
            self._entries = replies[0]
        try:
            fit = fitted(self._entries, update)
        except ValueError as error:
            return Fault.of(error)
        before = [*self._total.earlier, replace(self._total, earlier=())] if self._total else []
        earlier = tuple(old for old in before if not self._replaces(fit, old))
        return Replay(update.strict, update.weights, update.packed, update.learner, earlier)

    def _replaces(self, new: Update, old: Update) -> bool:
        """Whether a restarted replica can do without the old update."""
        old = fitted(self._entries or {}, old)
        covers = {*old.weights, *old.packed} <= {*new.weights, *new.packed}
        return covers and _richness(old) <= _richness(new)

    async def freeze(self, boxed: list[Any]) -> Reply:
        freeze: Freeze = await boxed[0]
        async with self._updating:
            weights: Update | Fault | None = (
                None if freeze.name else self._total or Update(False, {})
            )
            if freeze.update:
                weights = await self._added(freeze.update)
            if isinstance(weights, Fault):
                return Reply(0, fault=weights)
            await self.renew([freeze.token])
            self._leases.freeze(freeze.token, freeze.name_at(self._version), weights)
            if isinstance(replies := await self.perform(boxed[0]), Fault):
                await self.release([freeze.token])
                return Reply(0, fault=replies)
            warnings = {x: None for each in replies for x in each or ()}
            return Reply(0, version=self._version, value=list(warnings))

    async def renew(self, tokens: list[bytes]) -> None:
        self._leases.renew(tokens, time.monotonic())

    async def release(self, tokens: list[bytes]) -> None:
        self._leases.release(tokens)
        for replica in self._replicas if tokens else ():
            replica.release.remote(tokens)

    async def _release_the_expired(self) -> None:
        while True:
            await asyncio.sleep(LEASE / 6)
            await self.release(self._leases.expired(time.monotonic()))

    async def _load(self, index: int, update: Any) -> Any:
        """The replica's warnings or its refusal; `None` if it is out of reach."""
        try:
            return await self._replicas[index].load.remote(update, self._newest)
        except ray.exceptions.RayError:
            return None

    async def perform(self, op: Operation) -> list[Any] | Fault:
        """The replies of the replicas that are up."""
        calls = [replica.perform.remote(op) for replica in self._replicas]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        replies = [reply for reply in replies if not isinstance(reply, BaseException)]
        if fault := next((reply for reply in replies if isinstance(reply, Fault)), None):
            return fault
        if isinstance(op, Warmup):
            self._warmups.append(op)
        return replies or Fault("RuntimeError", "no replica is up at the moment")

    async def close(self) -> None:
        await asyncio.gather(*(r.close.remote() for r in self._replicas), return_exceptions=True)
        self._closed = True
        await self._announce()

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()


def _richness(update: Update) -> int:
    """A module brings attributes beside its weights, and the owner's brings code too."""
    return 1 + bool(update.learner.code) if isinstance(update.learner, Learner) else 0
