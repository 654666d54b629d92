"""The actor that knows the current version and weights. It is not on the path of any call.

A replica joins before it answers anything, and gets the current state in the same step. From then
on each update reaches it, or it is restarted. So no replica answers with weights that are older
than the last update that returned.

Ray does not tell an actor of a caller's death, but it does fail the references that the dead
process made. So each client makes a *lifeline*: a call that returns only when that client leaves.
Whoever keeps something for the client waits for that call's reference. This needs nothing of the
client's Python threads, so one that only stands still loses nothing.
"""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import ray
from msgspec.structs import astuple, replace

from prefetch._data.errors import Fault
from prefetch._data.fitting import Entry, fitted
from prefetch._data.messages import (
    Freeze,
    GetShapes,
    GetStats,
    Info,
    Learner,
    Operation,
    Replay,
    Reply,
    StopProfile,
    Update,
    Warmup,
)
from prefetch._data.stats import STAGES, Latency, Stats
from prefetch._torch.model.pickling import PickledModel

# Seconds for which a stream may rely on a version that it was told. No update returns before then.
PROMISE = 0.025
OUTAGE_LIMIT = 60.0  # seconds with no replica up, before the engine counts as broken
# A replica that dies more often while it loads is probably being killed by its own model.
_RESTARTS_WHILE_LOADING = 2


async def until_gone(lifeline: Any) -> None:
    """Returns when the lifeline's client has left or died."""
    with contextlib.suppress(ray.exceptions.RayError):
        await lifeline


async def _ready(replica: Any) -> Any:
    """Returns what the replica's `ready` does, even if it has to restart on the way.

    Ray's own retries can't set the limit: it uses them up while a lost node is out of reach.
    """
    for _ in range(_RESTARTS_WHILE_LOADING):
        with contextlib.suppress(ray.exceptions.RayActorError):
            return await replica.ready.remote()
        # This waits only for the new process. `ready` also loads the model, so retrying it without
        # a limit would never end if the model kills each process.
        restarted = replica.__ray_ready__.options(max_task_retries=-1).remote()
        with contextlib.suppress(TimeoutError):  # the next call fails with Ray's reason
            await asyncio.wait_for(restarted, OUTAGE_LIMIT)
    return await replica.ready.remote()


class Registry:
    """All its methods run on the actor's event loop, so they interleave only at an `await`."""

    def __init__(self, model: PickledModel) -> None:
        self._model = model
        self._replicas: list[Any] = []
        self._members: dict[int, object] = {}  # by index, a token of the process that joined
        self._ranks: dict[int, tuple[str, int]] = {}  # by index, its node and its rank there
        self._starts: Counter[int] = Counter()  # by index
        self._last_stats: dict[tuple[int, int], Stats] = {}  # by index and start
        self._version = 0  # that every replica has
        self._newest = 0  # one ahead while an update is on its way to them
        self._promised_until = 0.0
        self._replay: Replay | None = None  # the updates so far, for a replica that restarts
        self._warmups: list[Warmup] = []
        self._frozen = FrozenHandles()
        self._left: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)  # by client
        self._watchers: dict[str, asyncio.Task[None]] = {}  # by client
        self._closed = False
        self._entries: dict[str, Entry] | None = None  # of the model's state, by name
        self._updating = asyncio.Lock()
        self._changed = asyncio.Condition()

    async def start(self, replicas: list[Any]) -> Info | Fault:
        """Waits until every replica is ready, and returns their settings or the first failure."""
        self._replicas = replicas
        answers: list[Info | Fault] = await asyncio.gather(*map(_ready, replicas))
        return next((answer for answer in answers if isinstance(answer, Fault)), answers[0])

    async def model(self, index: int, node: str) -> tuple[PickledModel, int]:
        """Returns the model, and the replica's rank among those on its node, which picks its GPU.

        A replica that restarts on the same node keeps its rank.
        """
        if index not in self._ranks or self._ranks[index][0] != node:
            taken = {rank for where, rank in self._ranks.values() if where == node}
            self._ranks[index] = node, next(n for n in itertools.count() if n not in taken)
        return self._model, self._ranks[index][1]

    async def join(self, index: int) -> tuple[int, Update | None, list[Warmup], list[Freeze]]:
        """Makes a replica a target of updates, and returns what it has to catch up with."""
        self._members[index] = object()
        self._starts[index] += 1
        frozen = self._frozen.to_restore(self._newest)
        return self._newest, self._replay, list(self._warmups), frozen

    async def version(self) -> int:
        return self._version

    async def promise(self) -> int:
        """Returns the version, and keeps any newer update from returning for `PROMISE` seconds."""
        self._promised_until = time.monotonic() + PROMISE
        return self._version

    async def news(self, known: int) -> int | Fault:
        """Returns when the version is no longer `known`, or the engine has been closed."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or self._version != known)
        return Fault.closed() if self._closed else self._version

    async def update(self, boxed: list[Any]) -> Reply:
        """Loads an update on every replica that has joined, and restarts those that miss it.

        `boxed` holds a reference to the update. The list keeps Ray from resolving it, so that it
        can go on to the replicas, and the weights are stored only once.
        """
        update: Update = await boxed[0]
        async with self._updating:
            if isinstance(replay := await self._replay_with(update), Fault):
                return Reply(0, fault=replay)
            before, self._replay, self._newest = self._replay, replay, self._newest + 1
            members = dict(self._members)
            outcomes = await asyncio.gather(*(self._load(index, boxed[0]) for index in members))
            if self._members == members and {type(outcome) for outcome in outcomes} == {Fault}:
                self._newest, self._replay = self._version, before  # each has refused it whole
                return Reply(0, fault=outcomes[0])
            for (index, token), outcome in zip(members.items(), outcomes, strict=True):
                if not isinstance(outcome, list) and self._members.get(index) is token:
                    del self._members[index]  # it may still be answering, with the old weights
                    ray.kill(self._replicas[index], no_restart=False)
            self._version, promised_until = self._newest, self._promised_until
            await self._announce()
            await asyncio.sleep(promised_until - time.monotonic())
            return Reply(0, version=self._version, value=_warnings_in(outcomes))

    async def _replay_with(self, update: Update) -> Replay | Fault:
        """Returns the updates that a restarted replica would need, if this one came last."""
        # A lazy weight gets its shape from its first update, so ask again while there is one.
        if self._entries is None or Entry("dense", None) in self._entries.values():
            if isinstance(replies := await self.perform(GetShapes()), Fault):
                return replies
            self._entries = replies[0]
        try:
            fit = fitted(self._entries, update)
        except ValueError as error:
            return Fault.of(error)
        before = [*self._replay.earlier, replace(self._replay, earlier=())] if self._replay else []
        earlier = tuple(old for old in before if not self._replaces(fit, old))
        return Replay(update.strict, update.weights, update.packed, update.learner, earlier)

    def _replaces(self, new: Update, old: Update) -> bool:
        """Whether a restarted replica can do without the old update."""
        old = fitted(self._entries or {}, old)
        covers = {*old.weights, *old.packed} <= {*new.weights, *new.packed}
        return covers and _detail(old) <= _detail(new)

    async def freeze(self, boxed: list[Any], client: str, lifeline: list[Any]) -> Reply:
        """Freezes weights on every replica, and keeps them for restarts. It is boxed as above."""
        freeze: Freeze = await boxed[0]
        async with self._updating:
            weights: Update | Fault | None = None  # if they have a name, they are kept already
            if freeze.update:
                weights = await self._replay_with(freeze.update)
            elif not freeze.name:
                weights = self._replay or Update(strict=False, weights={})
            if isinstance(weights, Fault):
                return Reply(0, fault=weights)
            self._frozen.add(freeze.token, client, freeze.name_at(self._version), weights)
            await self.watch(client, lifeline)  # again, in case the client has gone meanwhile
            if isinstance(replies := await self.perform(boxed[0]), Fault):
                await self.release([freeze.token])
                return Reply(0, fault=replies)
            return Reply(0, version=self._version, value=_warnings_in(replies))

    async def release(self, tokens: list[bytes]) -> None:
        if not tokens:
            return
        self._frozen.release(tokens)
        for replica in self._replicas:
            replica.release.remote(tokens)

    async def lifeline(self, client: str) -> None:
        await self._left[client].wait()

    async def leave(self, client: str) -> None:
        self._left[client].set()

    async def watch(self, client: str, lifeline: list[Any]) -> None:
        """Sees to it that nothing of the client's outlasts its lifeline, which is boxed."""
        if client not in self._watchers:
            self._watchers[client] = asyncio.create_task(self._forget(client, lifeline[0]))

    async def _forget(self, client: str, lifeline: Any) -> None:
        await until_gone(lifeline)
        await self.leave(client)  # a dead client's call would wait here for ever
        async with self._updating:  # so that the release can't overtake a freeze
            del self._left[client], self._watchers[client]
            await self.release(self._frozen.held_by(client))

    async def _load(self, index: int, update: Any) -> Any:
        """Returns the replica's warnings or its refusal, or `None` if it is out of reach."""
        try:
            return await self._replicas[index].load.remote(update, self._newest)
        except ray.exceptions.RayError:
            return None

    async def perform(self, op: Operation) -> list[Any] | Fault:
        """Returns the replies of the replicas that are up, or the first fault among them."""
        calls = [replica.perform.remote(op) for replica in self._replicas]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        replies = [reply for reply in outcomes if not isinstance(reply, BaseException)]
        if fault := next((reply for reply in replies if isinstance(reply, Fault)), None):
            return fault
        if isinstance(op, Warmup):
            self._warmups.append(op)
        if isinstance(op, GetStats) and replies:
            replies += self._stats_of_the_dead(outcomes)
        return replies or Fault("RuntimeError", "no replica is up at the moment")

    def _stats_of_the_dead(self, outcomes: list[Any]) -> list[Stats]:
        """Notes these stats, and returns the last counts of the processes that are not among them.

        Without those the sums would fall, which a monitoring system takes for a start from zero.
        """
        alive = {(n, self._starts[n]): x for n, x in enumerate(outcomes) if isinstance(x, Stats)}
        self._last_stats |= alive
        dead = [stats for run, stats in self._last_stats.items() if run not in alive]
        return [_counters_of(stats, self._version) for stats in dead]

    async def close(self) -> None:
        await asyncio.gather(*(r.close.remote() for r in self._replicas), return_exceptions=True)
        self._closed = True
        await self._announce()

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()


def _detail(update: Update) -> int:
    """Ranks what an update carries: weights alone, also a module's attributes, or also its code."""
    if not isinstance(update.learner, Learner):
        return 0
    return 2 if update.learner.code else 1


# ---- Frozen handles


class FrozenHandles:
    """The cluster's frozen handles, and their weights for a replica that restarts. Plain state."""

    def __init__(self) -> None:
        self._clients: dict[bytes, str] = {}  # by token
        self._names: dict[bytes, bytes] = {}  # of the handles' weights, by token
        self._weights: dict[bytes, Update] = {}  # by name, as a change of the first weights

    def add(self, token: bytes, client: str, name: bytes, weights: Update | None) -> None:
        """Ties a frozen handle to named weights. `weights` is used only if the name is new."""
        self._clients[token] = client
        if weights:
            self._weights.setdefault(name, weights)
        if name in self._weights:
            self._names[token] = name

    def held_by(self, client: str) -> list[bytes]:
        return [token for token, holder in self._clients.items() if holder == client]

    def release(self, tokens: list[bytes]) -> None:
        for token in tokens:
            self._clients.pop(token, None)
            self._names.pop(token, None)
        self._weights = {name: self._weights[name] for name in self._names.values()}

    def to_restore(self, version: int) -> list[Freeze]:
        """Returns what a replica that restarts must freeze.

        An entry without an update is for the weights of `version`, which that replica loads anyway.
        """
        present = Freeze.name_of_version(version)
        return [
            Freeze(token, name, None if name == present else self._weights[name])
            for token, name in self._names.items()
        ]


# ---- The replicas' replies to an operation


def merge_replies(op: Operation, replies: Any) -> Any:
    """Turns what `Registry.perform` returned into the reply that one engine would give.

    It runs in the caller's process, since that is where a profile's file belongs.
    """
    match op:
        case GetStats():
            return _summed_stats(replies)
        case Warmup():
            return _warnings_in(replies)
        case StopProfile(path):
            if traces := [json.loads(trace) for trace in replies if trace]:
                events = [event for trace in traces for event in trace["traceEvents"]]
                Path(path).write_text(json.dumps(traces[0] | {"traceEvents": events}))
            return None
    return replies


def _warnings_in(replies: list[Any]) -> list[str]:
    """Returns each warning once, though every replica gives it."""
    lists = [reply for reply in replies if isinstance(reply, list)]
    return list(dict.fromkeys(itertools.chain.from_iterable(lists)))


def _counters_of(stats: Stats, version: int) -> Stats:
    """Leaves out all that describes the present."""
    latency = {stage: Latency(sum=x.sum, count=x.count) for stage, x in stats.latency.items()}
    return replace(stats, pending=0, cache_bytes=0, running_for=0, version=version, latency=latency)


def _summed_stats(replicas: list[Stats]) -> Stats:
    """Counters add up. Percentiles don't, so each is the slowest replica's."""
    counters = set(Stats.__struct_fields__) - {"version", "latency", "running_for"}
    totals: dict[str, Any] = {name: sum(getattr(s, name) for s in replicas) for name in counters}
    latency = {}
    for stage in STAGES:
        p50, p90, p99, seconds, calls = zip(
            *[astuple(stats.latency[stage]) for stats in replicas], strict=True
        )
        latency[stage] = Latency(max(p50), max(p90), max(p99), sum(seconds), sum(calls))
    totals["running_for"] = max(stats.running_for for stats in replicas)
    return Stats(**totals, version=min(stats.version for stats in replicas), latency=latency)
