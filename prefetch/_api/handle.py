"""The calls that engines, clients, and the handles made from them share."""

import abc
from collections.abc import AsyncIterable, Iterable
from typing import Any, Self

from prefetch._api import updates
from prefetch._api.future import Future
from prefetch._api.many import Many
from prefetch._api.proxy import Proxy
from prefetch._api.session import Session
from prefetch._api.updates import Owner
from prefetch._calls.binding import Binding, FrozenWeights, Lease
from prefetch._calls.channel import Channel
from prefetch._calls.waiters import checkpoint, run_to_its_end, task_waiter
from prefetch._chunks.queue import ActionQueue, Blend, OnEmpty, Prepare, RefillAt
from prefetch._data import validate
from prefetch._data.decode import result_of
from prefetch._data.messages import HINT, Freeze, Info, Reply, Request
from prefetch._data.rows import Keys
from prefetch._data.stats import Stats
from prefetch._stream import feeder
from prefetch._stream.stream import Stream
from prefetch._system import process
from prefetch._system.process import refuse_to_block, this_thread


class Handle(abc.ABC):
    """A way to call a model: an engine, a client, or what their `method` and `frozen` return.

    Any number of threads and tasks may use one at the same time. A **sample** is an array, a
    tensor or a number, or a dict, tuple, list or dataclass of them. A result has the model's own
    structure, with tensors if the sample had any and NumPy arrays otherwise.
    """

    _binding: Binding | None = None
    _ownership: Owner | None = None
    _info: Info
    _method = ""
    _weights: FrozenWeights | None = None

    @property
    def _root(self) -> "Handle":
        """The engine or the client that it was made from."""
        return self

    @property
    def _reconnects(self) -> bool:
        """Whether it may get another binding, after this one has broken."""
        return False

    @abc.abstractmethod
    def _connect(self) -> Binding:
        """Returns the binding, where `_binding` is not set yet."""

    async def _aconnect(self) -> Binding:
        return self._connect()

    # ---- Calls

    def infer(
        self,
        x: Any,
        *,
        batched: bool = False,
        key: Keys | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Blocks for the model's result for one sample, which shares a batch with other callers'.

        Args:
            x: The sample, without a batch axis. It is copied before the call waits.
            batched: `x` has a leading batch axis already, and so will the result.
            key: Stands for the sample in the cache: an int, str or bytes, or one for each row.
            timeout: The most seconds to wait. The engine knows of it, and refuses the call as soon
                as it can tell that those ahead would make it late.

        Raises:
            InputError: The sample can't be used.
            ModelError: The model raised on it.
            TimeoutError: The time ran out. If the call still waited, the model never sees it.
            OverloadedError: The engine refused the call. This is a `TimeoutError` too.
            ClosedError, BrokenError: The engine is gone.
        """
        binding = self._binding or self._connect()
        if timeout is not None:
            timeout = validate.seconds(timeout)
        message, form = binding.request_for(x, batched, key)
        if type(message) is Request:
            if this_thread.inside:
                refuse_to_block()
            if timeout is not None:
                message = message.within(timeout)
            return result_of(binding.channel.call(message), form)
        return result_of(message, form)  # type: ignore[arg-type]

    async def ainfer(
        self,
        x: Any,
        *,
        batched: bool = False,
        key: Keys | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Like `infer`, for asyncio and trio.

        A call that is cancelled while it waits never reaches the model.
        """
        binding = self._binding or await self._aconnect()
        if timeout is not None:
            timeout = validate.seconds(timeout)
        message, form = binding.request_for(x, batched, key)
        if type(message) is not Request:
            await checkpoint()
            return result_of(message, form)  # type: ignore[arg-type]
        if this_thread.inside:
            refuse_to_block()
        waiter: Any = task_waiter()
        try:
            if timeout is None:
                binding.channel.post(message, waiter)
                await waiter
            else:
                binding.channel.post(message := message.within(timeout), waiter)
                binding.channel.hurry(timeout)
                await waiter.within(timeout)
                if waiter.reply is None:
                    raise binding.channel.timed_out([message])
        except GeneratorExit:  # The task is being collected with its loop, on whichever thread.
            raise
        except BaseException:
            binding.channel.cancel(message.id)
            raise
        return result_of(waiter.reply, form)

    def infer_many(
        self, samples: Iterable[Any], *, keys: Keys | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Blocks for a list with the result of each sample, as `infer` would give it.

        Args:
            samples: They may differ in shape.
            keys: One cache key for each sample.
            timeout: The most seconds to wait for all of them.

        Raises:
            Error: That of the first sample that failed. Its text names the index.
        """
        binding, timeout = self._binding or self._connect(), validate.seconds(timeout)
        many = Many(binding, samples, keys)
        replies = binding.channel.call_all(many.messages, timeout)
        if many.is_sent_again(replies):
            replies = binding.channel.call_all(many.messages, timeout)
        return many.results(replies)

    async def ainfer_many(
        self, samples: Iterable[Any], *, keys: Keys | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Like `infer_many`, for asyncio and trio."""
        binding, timeout = self._binding or await self._aconnect(), validate.seconds(timeout)
        many = Many(binding, samples, keys)
        replies = await binding.channel.acall_all(many.messages, timeout)
        if many.is_sent_again(replies):
            replies = await binding.channel.acall_all(many.messages, timeout)
        return many.results(replies)

    def submit(
        self,
        x: Any,
        *,
        batched: bool = False,
        key: Keys | None = None,
        timeout: float | None = None,
    ) -> Future:
        """Starts a call as `infer` does, and returns its `Future` without waiting for the result.

        It blocks while `max_pending` rows are waiting already. `timeout` limits only that wait for
        room, after which it raises `TimeoutError`.
        """
        binding, timeout = self._binding or self._connect(), validate.seconds(timeout)
        message, form = binding.request_for(x, batched, key)
        future = Future(binding, message.id, form, self)
        if isinstance(message, Request):
            binding.channel.submit(message, future._waiter(), timeout)
        else:
            future._reply = message
            future._settle()
        return future

    def prefetch(self, x: Any, *, batched: bool = False, key: Keys | None = None) -> None:
        """Hints that `x` will be asked for, so that its result may be in the cache by then.

        It never blocks. Hints go after all other work, and a busy engine may drop them. The
        arguments are those of `infer`. To have results computed ahead of a loop, use `stream`.

        Raises:
            ValueError: The engine has no cache.
        """
        binding = self._binding or self._connect()
        if not binding.info.cached:
            raise ValueError(
                "to have results computed ahead of a loop, iterate over stream(data). prefetch(x) "
                'is a hint for the cache, which needs Engine(model, cache="256MiB")'
            )
        binding.check()
        rows, _ = binding.encode(x, batched)
        channel, keys = binding.channel, binding.keys_of(rows, batched, key)
        channel.hint(Request(channel.next_id(), rows, keys, priority=HINT))

    # ---- What is built on calls

    def stream(
        self,
        source: Iterable[Any] | AsyncIterable[Any],
        *,
        capacity: int | None = None,
        batched: bool = False,
        prepare: feeder.Prepare = None,
        max_staleness: int | None = 0,
        workers: int = 1,
        start: int = 0,
    ) -> Stream:
        """Returns a `Stream` of the results for a source's elements, computed ahead of its readers.

        Args:
            source: An iterable, sync or async. It may be endless.
            capacity: The most elements that have been taken and not yet handed out. By default
                that is four batches' worth.
            batched: Each element is a batch, with a leading axis of rows.
            prepare: `prepare(element)` turns an element into a sample.
            max_staleness: A result more than this many updates old is computed again. `None`
                keeps it, however old it is.
            workers: How many threads run `prepare`.
            start: How many elements to skip first.
        """
        binding = self._binding or self._connect()
        return Stream(
            binding, self, source, capacity, batched, prepare, max_staleness, workers, start
        )

    def chunks(
        self,
        *,
        refill_at: RefillAt = "auto",
        delay: int | None = None,
        blend: Blend = 1.0,
        prepare: Prepare = None,
        batched: bool = False,
        history: int | None = None,
        on_empty: OnEmpty = "wait",
        select: str | None = None,
    ) -> ActionQueue:
        """Returns an `ActionQueue`, for a model that gives `(H, ...)` actions for an observation.

        Args:
            refill_at: The next chunk is asked for once so many actions remain: a count, a share of
                H, or "auto".
            delay: A chunk takes effect exactly so many steps later. With `None`, on arrival.
            blend: Where chunks overlap, the new one's weight, or `f(old, new)`.
            prepare: `prepare(obs, remaining, delay)` returns the sample.
            batched: Observations and actions have a leading axis of environments.
            history: Each leaf of the sample holds the values of so many last steps.
            on_empty: With no action in hand, a step waits ("wait"), repeats the last ("hold"), or
                returns `on_empty(last)`.
            select: The part of the output that is the chunk, such as "actions" or "0.arm".
        """
        binding = self._binding or self._connect()
        return ActionQueue(
            binding, self, refill_at, delay, blend, prepare, batched, history, on_empty, select
        )

    def session(self, state: Any, *, batched: bool = False, axis: int = 0) -> Session:
        """Returns a `Session`, for a recurrent model whose `model(x, state)` gives `(y, state)`.

        Args:
            state: The initial state, without a batch axis.
            batched: The state and each `x` have a leading axis of environments.
            axis: Where the model's state has its batch axis. `nn.LSTM` and `nn.GRU` need 1.
        """
        return Session(self._binding or self._connect(), self, state, batched, axis)

    def proxy(self, *, batched: bool = False) -> Proxy:
        """Returns a stand-in for the model, for code that was written to call a module.

        `p(...)` and `p.name(...)` take the arguments of the model and of its `methods`, and block.
        With `batched`, those arguments have a batch axis already.
        """
        return Proxy(self, validate.flag("batched", batched))

    def method(self, name: str) -> "Handle":
        """Returns a handle on one of the engine's `methods`, with this handle's weights.

        Raises:
            ValueError: The engine has no such method.
        """
        _check_method(name, self._root._info)
        return Derived(self._root, name, self._weights)

    def frozen(self, weights: Any = None) -> "Frozen":
        """Returns a handle that no update changes. It is a context manager.

        Closing it, dropping it, or this process's death frees its copy of the weights.

        Args:
            weights: Whatever `update` takes. By default, this handle's present weights.
        """
        refuse_to_block()
        binding = self._binding or self._connect()
        binding.check()
        channel, older = binding.channel, self._weights
        lease = Lease(channel, channel.frozen)
        (token,) = lease.tokens
        try:
            if weights is not None:
                update = updates.snapshot(channel, weights, True, self._ownership)
                freeze = Freeze(token, token, update)
            elif older:
                freeze = Freeze(token, older.name)
            else:  # An adopted module can change with no update, so its version is no name for it.
                freeze = Freeze(token, token if binding.info.adopted else b"")
            version = updates.version_from(channel.command(freeze).wait(), stacklevel=3)
        except BaseException:
            lease.end()
            raise
        version = older.version if older and weights is None else version
        kept = FrozenWeights(freeze.name_at(version), version, token, binding.info.identity, lease)
        frozen = Frozen(self._root, self._method, kept)
        frozen._connect()  # Now, while this is the connection that holds the weights.
        return frozen

    @property
    def version(self) -> int:
        """The number of updates so far; for a frozen handle, up to when it was made."""
        binding = self._binding or self._connect()
        return binding.weights.version if binding.weights else binding.channel.version()

    def stats(self) -> Stats:
        """Returns the engine's counters and latencies, over all its clients.

        It does not wait for a pass, so it works even while the model hangs.
        """
        return (self._binding or self._connect()).channel.stats()


class Derived(Handle):
    """What `method` returns. It follows its engine or client, even to a new connection."""

    def __init__(self, root: Handle, method: str, weights: FrozenWeights | None) -> None:
        self._origin, self._method, self._weights = root, method, weights
        self._ownership = root._ownership
        self._last: Binding | None = None

    @property
    def _root(self) -> Handle:
        return self._origin

    @property
    def _info(self) -> Info:  # type: ignore[override]
        return self._root._info

    @property
    def _reconnects(self) -> bool:
        """Frozen weights go with the connection that holds them."""
        return self._root._reconnects and not self._weights

    def _connect(self) -> Binding:
        channel = (self._root._binding or self._root._connect()).channel
        if (binding := self._last) is None or binding.channel is not channel:
            if self._weights:
                self._weights.check_kept_for(channel)
            if self._method:
                _check_method(self._method, channel.info)
            process.fork_aware.add(self)
            binding = self._last = Binding(channel, self._method, self._weights)
        if not self._reconnects:
            self._binding = binding
        return binding

    async def _aconnect(self) -> Binding:
        if not self._root._binding:
            await self._root._aconnect()
        return self._connect()

    def _after_fork(self) -> None:
        self._binding = self._last = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._root, self._method, self._weights)

    def __repr__(self) -> str:
        said = [f"method {self._method!r}"] if self._method else []
        if weights := self._weights:
            said.append("closed" if weights.closed else f"frozen at version {weights.version}")
        return f"<prefetch.Handle {', '.join(said)}>"


def _check_method(name: str, info: Info) -> None:
    if name not in info.methods:
        known = list(info.methods)
        raise ValueError(f"the engine has no method {name!r}; its methods= are {known}")


class ClosableHandle(Handle, process.ClosedByWith):
    """A handle that is a context manager, sync and async."""

    async def aclose(self) -> None:
        """Like `close`, for asyncio and trio. It finishes even if its task is cancelled."""
        await run_to_its_end(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Frozen(Derived, ClosableHandle):
    """A handle on weights that no update changes. Made by `Handle.frozen`."""

    _weights: FrozenWeights

    def close(self) -> None:
        """Frees its weights, unless another handle has them. It is idempotent, and never waits."""
        self._weights.closed = True
        if self._weights.lease:
            self._weights.lease.end()


class RootHandle(ClosableHandle):
    """An engine or a client. It has a channel of its own, and may update the model."""

    _channel: Channel | None = None

    def update(self, weights: Any, *, strict: bool = True) -> int:
        """Loads new weights, whole or not at all. Calls made after it returns see only those.

        Args:
            weights: A module, a state dict or a `TensorDict`. It is copied, so training can go on.
                A module also brings its flags, numbers and other attributes.
            strict: `False` lets either side have names that the other lacks.

        Returns:
            The new version.

        Raises:
            ValueError: The weights don't fit the model, which keeps its old ones.
            PermissionError: The engine is served without `allow_update`.
        """
        refuse_to_block()
        channel = self._channel or self._connect().channel
        reply = channel.command(updates.snapshot(channel, weights, strict, self._ownership)).wait()
        self._note_update(channel, reply)
        return updates.version_from(reply, stacklevel=3)

    async def aupdate(self, weights: Any, *, strict: bool = True) -> int:
        """Like `update`, for asyncio and trio. Cancelling it ends the wait, and not the update."""
        refuse_to_block()
        channel = self._channel or (await self._aconnect()).channel
        ticket = channel.command(updates.snapshot(channel, weights, strict, self._ownership))
        await checkpoint()
        reply = await ticket.group.auntil(lambda: ticket.reply)
        self._note_update(channel, reply)
        return updates.version_from(reply, stacklevel=3)

    def _note_update(self, channel: Channel, reply: Reply) -> None:
        """A client that reconnects must know which run of the engine has its weights."""
