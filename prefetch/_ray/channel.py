"""The channel over Ray.

One I/O thread owns the router and makes the calls to replicas. Callers only post to the inbox, and
Ray's callbacks to `_events`. A replica has at most two exchanges in flight, and what arrives
meanwhile travels in the next: that is how requests come to share a round trip.
"""

import concurrent.futures
import contextlib
import functools
import time
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import ray

from prefetch._calls.channel import Channel
from prefetch._data.errors import Fault, warn_from_thread
from prefetch._data.messages import (
    Cancel,
    Command,
    Freeze,
    GetStats,
    Info,
    Operation,
    Promote,
    Release,
    Reply,
    Request,
    Update,
)
from prefetch._ray.registry import OUTAGE_LIMIT, PROMISE, merge_replies
from prefetch._ray.router import Route, Router
from prefetch._system.signals import Bell
from prefetch._system.threads import Thread, let_a_waiting_thread_run
from prefetch._transport import frames

_MOST_EXCHANGES = 2  # in flight to one replica
# Seconds that the registry always gets, or a reader that polls with `get(0)` would never succeed.
_ROUND_TRIP = 1.0
_GONE = Fault.gone("the engine's actors are gone: it was closed, or its owner died")

_decode = frames.decoder(frames.FROM_ENGINE)

Future = concurrent.futures.Future[Any]


class Actors(msgspec.Struct, frozen=True):
    """An invitation to an engine on a Ray cluster."""

    registry: Any
    replicas: list[Any]
    info: Info

    def connect(self) -> "RayChannel":
        require_cluster()
        return RayChannel(self, owner=False)


def require_cluster() -> None:
    """Ray would start a cluster of its own at the first remote call."""
    if not ray.is_initialized():
        raise RuntimeError("this process has not joined a Ray cluster; call ray.init() first")


def kill(actors: list[Any]) -> None:
    for actor in actors:
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # the cluster may be shutting down
                ray.kill(actor)


class _Peer:
    def __init__(self, actor: Any, route: Route) -> None:
        self.actor, self.route = actor, route
        self.session = uuid.uuid4().hex
        self.exchanges = 0
        self.sent = 0  # exchanges so far, under this session's name
        self.lost = False  # for good


class RayChannel(Channel):
    def __init__(self, actors: Actors, owner: bool) -> None:
        super().__init__(actors.info, pool=None)
        self._registry = actors.registry
        self._owner = owner
        self._router = Router(len(actors.replicas), actors.info.max_batch)
        self._peers = list(map(_Peer, actors.replicas, self._router.routes))
        self._events: deque[Callable[[], object]] = deque()
        self._bell = Bell()
        self._commands = 0  # without a reply yet
        self._version, self.version_expires = 0, 0.0
        self.version_cell = self
        self._warned: set[str] = set()
        self._closing = False
        self._name = uuid.uuid4().hex
        self._lifeline: list[Any] = []  # boxed, so that Ray does not wait for it
        self._frozen: set[bytes] = set()  # the tokens of this process's frozen handles
        # Once the replicas have ended every request. Their answers may still be on the way.
        self._drained = False
        self._verdict: Fault | None = None  # ends the loop
        self._fault: Fault | None = None  # the loop has ended
        self._deadline: float | None = None
        self._thread = Thread("prefetch-io", self._run)

    # ---- The channel

    def fresh_version(self) -> int:
        if not self._fault and ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                self._learn(ray.get(self._registry.version.remote()))
        return self._version

    def __getitem__(self, _: int) -> int:
        """As the `version_cell`. Asking the registry for each row would be far too slow."""
        return self.version_within(None)

    def version_within(self, timeout: float | None) -> int:
        now = time.monotonic()
        if now > self.version_expires and not self._fault and ray.is_initialized():
            patience = None if timeout is None else max(timeout, _ROUND_TRIP)
            try:
                self._learn(ray.get(self._registry.promise.remote(), timeout=patience))
                self.version_expires = now + PROMISE
            except ray.exceptions.GetTimeoutError:
                raise TimeoutError(f"the registry did not answer in {patience:g} s") from None
            except ray.exceptions.RayError:  # the channel's thread is about to end the stream
                pass
        return self._version

    def _learn(self, version: int) -> None:
        """Several threads ask the registry, and an older answer may be the last to get here."""
        if version > self._version:  # not `max`, since threads may switch at any call
            self._version = version

    def known_version(self) -> int:
        return self._version

    def _start(self) -> None:
        self._thread.start()

    def _wake(self) -> None:
        self._bell.ring()

    def let_it_leave(self) -> None:
        let_a_waiting_thread_run()

    def stop(self) -> None:
        self._tell(self._begin_to_close)

    def _join(self, timeout: float | None) -> None:
        self.stop()
        self._thread.join(timeout)
        self._tell(lambda: self._conclude(Fault.closed()))  # which kills the replicas
        self._thread.join()

    def at_exit(self) -> None:
        super().at_exit()
        self._tell(lambda: self._conclude(Fault.closed()))
        self._thread.join(2)

    def _tell(self, event: Callable[[], object]) -> None:
        try:
            self._events.append(event)
            self._bell.ring()
        except BaseException:  # after Ctrl-C, the event must not lie there unseen
            self._bell.ring()
            raise

    # ---- The channel's thread

    def _run(self) -> None:
        try:
            self._lifeline = [self._registry.lifeline.remote(self._name)]
            self._registry.watch.remote(self._name, self._lifeline)
            self._when(self._lifeline[0], self._given_up_on)
            self._watch_news(self._version)
            while not self._verdict:
                self._turn()
            fault = self._verdict
        except BaseException as error:
            fault = Fault.broken("the connection to Ray failed", error)
        self._fault = fault
        self.calls.deliver(self._router.replies)
        self.ended(fault)
        if self._owner:
            kill([self._registry, *(peer.actor for peer in self._peers)])
        elif ray.is_initialized():
            with contextlib.suppress(Exception):
                self._registry.leave.remote(self._name)

    def _turn(self) -> None:
        router = self._router
        # Ray runs no callback after `ray.shutdown()`, so a waiting call has to look for itself.
        busy = router.open or self._commands or self._closing
        self.calls.wake_at = [1]
        self._bell.wait(0 if self.calls.inbox else 1 if busy else None)
        for _, message, _ in self.calls.take(self.fault):
            self._act_on(message)
        for _ in range(len(self._events)):
            self._events.popleft()()
        if not ray.is_initialized():
            self._conclude(Fault.closed() if self._closing else Fault.broken("Ray was shut down"))
            return
        if self._deadline is not None and time.monotonic() > self._deadline:
            self._conclude(Fault.broken(f"no replica has been up for {OUTAGE_LIMIT:.0f} s"))
        router.dispatch()
        for peer in self._peers:
            has_news = peer.route.outbox and peer.exchanges < _MOST_EXCHANGES
            if has_news or (peer.route.shares and not peer.exchanges):
                messages, peer.route.outbox = bytes(frames.encode(peer.route.outbox)), []
                after = peer.sent if peer.exchanges else 0
                # Any of the first exchanges may be the one that arrives first.
                lifeline = self._lifeline if peer.sent < _MOST_EXCHANGES else None
                peer.exchanges, peer.sent = peer.exchanges + 1, peer.sent + 1
                answered = functools.partial(self._answered, peer, peer.session)
                exchange = peer.actor.exchange.remote
                self._when(exchange(peer.session, messages, peer.sent, after, lifeline), answered)
        if self._drained and not any(route.shares for route in router.routes):
            self._conclude(Fault.closed())
        ended, router.replies = router.replies, []
        if ended:
            self.calls.deliver(ended)
            if self.calls.held:  # There may be room for them now.
                self._bell.ring()

    def _when(self, reference: Any, then: Callable[[Future], object]) -> None:
        reference.future().add_done_callback(lambda done: self._tell(lambda: then(done)))

    def _conclude(self, fault: Fault) -> None:
        self._verdict = self._verdict or fault

    def _answered(self, peer: _Peer, session: str, done: Future) -> None:
        if session != peer.session:
            return
        peer.exchanges -= 1
        if not (error := done.exception()) and (answer := done.result()):
            messages = _decode(answer)
            while messages and type(messages[-1]) is frames.Warned:
                self._warn_once(messages.pop().text)
            self._router.answered(peer.route, messages)
            return
        self._router.died(peer.route, had_them=error is not None)
        peer.session, peer.exchanges, peer.sent = uuid.uuid4().hex, 0, 0
        if not any(route.up for route in self._router.routes):
            self._deadline = self._deadline or time.monotonic() + OUTAGE_LIMIT
        # With retries, this call outlasts a restart, and fails only if there will be none.
        ready = peer.actor.ready.options(max_task_retries=-1).remote()
        self._when(ready, functools.partial(self._restarted, peer))

    def _warn_once(self, message: str) -> None:
        """Each replica has its own to give."""
        if (advice := message.partition("\n")[0]) not in self._warned:
            self._warned.add(advice)
            warn_from_thread(message)

    def _restarted(self, peer: _Peer, done: Future) -> None:
        outcome = done.exception() or done.result()
        if isinstance(outcome, Info):
            peer.route.up, self._deadline = True, None
            return
        peer.lost = True
        if all(other.lost for other in self._peers):
            cause = outcome.message if isinstance(outcome, Fault) else outcome
            self._conclude(Fault.broken(f"no replica is left; the last one's fate: {cause}"))

    def _given_up_on(self, done: Future) -> None:
        """The lifeline has ended. If the registry has died, `_heard` has the reason."""
        if not done.exception():
            self._conclude(Fault.broken("Ray has taken this process for dead; make a new client"))

    def _watch_news(self, known: int) -> None:
        self._when(self._registry.news.remote(known), self._heard)

    def _heard(self, done: Future) -> None:
        news = _GONE if done.exception() else done.result()
        if not isinstance(news, Fault):
            self._learn(news)
            self._watch_news(news)
            self.updated()
        elif not self._closing:
            self._conclude(news)

    def _act_on(self, event: object) -> None:
        match event:
            case Request():
                self._router.add(event)
            case Cancel():
                self._router.withdraw(event)
            case Promote(numbers):
                for number in numbers:
                    self._router.promote(number)
            case Release(tokens):
                self._frozen.difference_update(tokens)
                if frozen := self._router.release(tokens):
                    self._registry.release.remote(frozen)
            case Command(number, operation):
                self._ask(number, operation)

    def _ask(self, number: int, op: Operation) -> None:
        require_cluster()
        if isinstance(op, Update):
            reference = self._registry.update.remote([ray.put(op)])
            op = Update(op.strict, {})
        elif isinstance(op, Freeze):
            self._frozen.add(op.token)
            reference = self._registry.freeze.remote([ray.put(op)], self._name, self._lifeline)
            op = Freeze(op.token)
        else:
            reference = self._registry.perform.remote(op)
        self._commands += 1
        self._when(reference, functools.partial(self._replied, number, op))

    def _replied(self, number: int, op: Operation, done: Future) -> None:
        value = _GONE if done.exception() else done.result()
        self._commands -= 1
        if isinstance(op, Freeze) and op.token not in self._frozen:
            self._registry.release.remote([op.token])  # The first release may have overtaken it.
        if isinstance(value, Fault):
            self._router.replies.append(Reply(number, fault=value))
        elif isinstance(value, Reply):
            self._router.replies.append(msgspec.structs.replace(value, id=number))
        else:
            self._router.replies.append(Reply(number, value=merge_replies(op, value)))

    def _begin_to_close(self) -> None:
        if not self._owner or not ray.is_initialized():
            self._conclude(Fault.closed("engine" if self._owner else "client"))
        elif not self._closing:
            self._closing = True
            self._when(self._registry.close.remote(), self._replicas_closed)

    def _replicas_closed(self, _: Future) -> None:
        def finish(done: Future) -> None:
            if not done.exception() and not isinstance(done.result(), Fault):
                self.last_stats = merge_replies(GetStats(), done.result())
            self._drained = True

        self._when(self._registry.perform.remote(GetStats()), finish)
