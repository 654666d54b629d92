"""The engine: the handle that starts the model, and ends it."""

import contextlib
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from prefetch._api.client import Client, Connector
from prefetch._api.handle import RootHandle
from prefetch._api.server import NEEDS_UNIX, Host, ServedAddress, Server
from prefetch._api.updates import Owner
from prefetch._calls import trace
from prefetch._calls.binding import Binding
from prefetch._calls.channel import Channel
from prefetch._calls.waiters import run_to_its_end
from prefetch._core.channel import DeviceChannel, LocalChannel
from prefetch._core.core import Core
from prefetch._data import validate
from prefetch._data.errors import Fault
from prefetch._data.messages import StartProfile, StopProfile, Warmup
from prefetch._data.options import Options, on_current_gpu
from prefetch._system.process import (
    has_unix_sockets,
    may_wait_for_threads,
    refuse_to_block,
    this_thread,
)
from prefetch._system.threads import off_main_thread, refuse_green_threads

if TYPE_CHECKING:
    import ssl

    import torch

_LEFT_BEHIND = "prefetch: a pass outlasted close(), so the thread {} is left behind."
_profiling: dict[int, object] = {}  # by process, so that a forked child starts without


class BaseEngine(RootHandle):
    """What this machine's engine and Ray's share: they start the model, and end it."""

    _channel: Channel
    _binding: Binding
    _summary: str

    def _start(self, channel: Channel, example: Any) -> None:
        try:
            off_main_thread(channel.open)
            self._channel, self._binding, self._info = channel, Binding(channel), channel.info
            channel.when_collected(self, channel.stop)
            if example is not None:
                self._warm_up(self._binding, example, stacklevel=4)
        except BaseException as error:
            channel.stop()
            # After Ctrl-C, it does not wait for a compilation.
            if isinstance(error, Exception) and "_channel" in vars(self):
                self.close()
            raise

    def _connect(self) -> Binding:
        return self._binding

    def warmup(self, x: Any, *, method: str | None = None) -> None:
        """Warms up for one more shape of sample, as `example` does. Other calls wait meanwhile.

        Args:
            x: A sample, without a batch axis.
            method: One of `methods`, in place of the model's own call.

        Raises:
            ModelError: The model raised on it.
        """
        binding = self._binding if method is None else self.method(method)._connect()
        self._warm_up(binding, x, stacklevel=3)

    def _warm_up(self, binding: Binding, x: Any, stacklevel: int) -> None:
        refuse_to_block()
        row, _ = binding.encode(x, False)
        for message in self._channel.command(Warmup(row)).wait().outcome() or ():
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)

    @contextlib.contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Traces this process's waits, the batches and the model's operators, within a `with`.

        Args:
            path: Where to write the trace, as Chrome's JSON, which Perfetto opens.

        Raises:
            RuntimeError: Another profile is running in this process.
        """
        refuse_to_block()
        channel, target = self._channel, Path(path).absolute()
        pid, claim = os.getpid(), object()
        try:
            if _profiling.setdefault(pid, claim) is not claim:
                raise RuntimeError("another profile is running in this process")
            target.touch()  # A path that can't be written should fail now, and not after the run.
            waits = trace.Waits()
            try:
                channel.command(StartProfile()).wait().outcome()
                channel.calls.waits = waits
                yield
            finally:
                channel.calls.waits = None
                off_main_thread(_write_profile, channel, target, waits)
        finally:
            if pid in _profiling and _profiling[pid] is claim:  # No call, so Ctrl-C can't stop it.
                del _profiling[pid]

    def close(self, timeout: float | None = None) -> None:
        """Waits for the batch in flight, fails what waits with `ClosedError`, and frees everything.

        It is idempotent.

        Args:
            timeout: After so many seconds the calls in flight fail too. The model's process is
                then killed, or its thread in this process is left behind, with a warning.
        """
        self._channel.close(Fault.closed(), validate.seconds(timeout))
        self._after_closing()

    async def aclose(self, timeout: float | None = None) -> None:
        """Like `close`, for asyncio and trio. It finishes even if its task is cancelled."""
        await run_to_its_end(self.close, timeout)

    def _after_closing(self) -> None:
        pass

    def __repr__(self) -> str:
        fault = self._channel.fault
        state = fault.type.removesuffix("Error").lower() if fault else f"version {self.version}"
        return f"<prefetch.Engine {self._summary}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Engine can't be pickled or copied; send engine.client() instead")


def _write_profile(channel: Channel, target: Path, waits: trace.Waits) -> None:
    with tempfile.TemporaryDirectory() as folder:
        operators = Path(folder, "operators.json")
        if not channel.fault:
            channel.command(StopProfile(str(operators))).wait().outcome()
        trace.write(target, operators, waits)


class Engine(BaseEngine):
    """Runs a model on one long-lived inference thread, for any number of callers.

    Returns once the model is loaded and, given `example`, warm. A context manager, sync and async.

    Args:
        model: An `nn.Module`, a bound method of one, or any callable. A module is copied, and put
            in eval mode.
        copy: `False` adopts the module itself.
        forward: `forward(model, batch)` replaces `model(batch)`.
        example: A sample to warm up with.
        device: "auto" (the current CUDA device, or else the CPU), any torch device, or a list for
            one replica and one thread each.
        max_batch: The most rows in one forward pass.
        max_pending: The most rows that one process's calls, or one stream, may have waiting; or a
            size such as "1GiB" for their bytes. Beyond it, callers wait.
        cache: The bytes for results kept by input: an int, or text such as "256MiB".
        isolate: Put the inference thread in a process of its own, out of reach of this one's GIL.
        seed: Seeds the model's random numbers. Needs `isolate`.
        dtype: What floating leaves are cast to. "auto" casts only those that the model raises on,
            and `None` casts none.
        autocast: A dtype such as `torch.bfloat16`.
        compile: `True`, or a dict of `torch.compile` arguments.
        cuda_graphs: Replay CUDA graphs captured for the warmed-up shapes.
        pad: A fill value, or one by leaf name, for samples that differ in length.
        unpad: `True`, or the names of output leaves, to cut back to the sample's own length.
        threads: Torch's CPU threads for the inference thread. By default, half the cores.
        factory: In place of `model`: builds it where it will run, once per replica, uncopied.
        ragged: The model returns a list with one element per row, each of its own shapes.
        methods: The model's other entry points: names of its methods (dots reach a submodule), or a
            mapping from a name to `f(model, ...)`.
        pad_side: "left" for decoders. `unpad` cuts the same side.
        check: Compare batching, padding and caching with the plain call, once, and do without any
            that changes the answer. `False` takes your word that rows are independent, padding is
            masked, and the model neither samples nor keeps state.
    """

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        *,
        copy: bool = True,
        forward: Callable[..., Any] | None = None,
        example: Any = None,
        device: "str | int | torch.device | Sequence[str | int | torch.device]" = "auto",
        max_batch: int = 64,
        max_pending: int | str = 4096,
        cache: int | float | str = 0,
        isolate: bool = False,
        seed: int | None = None,
        dtype: "Literal['auto'] | torch.dtype | None" = "auto",
        autocast: "torch.dtype | None" = None,
        compile: bool | Mapping[str, Any] = False,
        cuda_graphs: bool = False,
        pad: float | Mapping[str, float] | None = None,
        unpad: bool | str | Sequence[str] = False,
        threads: int | None = None,
        factory: Callable[[], Callable[..., Any]] | None = None,
        ragged: bool = False,
        methods: Collection[str] | Mapping[str, Callable[..., Any]] = (),
        pad_side: Literal["right", "left"] = "right",
        check: bool = True,
    ) -> None:
        options = Options.checked(**locals())
        if options.isolate and not has_unix_sockets():
            raise ValueError(f"isolate=True {NEEDS_UNIX}")
        refuse_green_threads(sockets=options.isolate)
        self._summary = options.summary(model) + (", isolated" if options.isolate else "")
        options, self._ownership = on_current_gpu(options), Owner(model, options)
        self._lock = threading.Lock()  # The main thread never takes it.
        self._connector: Connector | None = None
        self._server: Any = None  # in this process, once there is a client
        self._host: Host
        self._served: list[ServedAddress] = []
        self._core: Core | None = None
        # These are imported only here, since the one needs POSIX, and the other torch.
        if options.isolate:
            from prefetch._transport.spawn import spawn

            channel, self._connector, self._host = spawn(self._ownership.pack(model, options))
            self._start(channel, example)
        else:
            from prefetch._torch.cuda.streams import follower_of_callers
            from prefetch._torch.model.update import snapshot
            from prefetch._torch.run.runner import loader

            self._core = Core(options, loader(model, options))
            try:
                if follow := follower_of_callers(options.devices):
                    self._start(DeviceChannel(self._core, snapshot, follow), example)
                else:
                    self._start(LocalChannel(self._core, snapshot), example)
            except BaseException:
                self._core.stop()
                raise

    def client(self) -> Client:
        """Returns a handle for other processes of this user on this machine.

        It can be pickled, or inherited by a fork. All clients share batches, and the cache.
        """
        self._channel.check()
        if not has_unix_sockets():
            raise RuntimeError(f"client() {NEEDS_UNIX}")
        refuse_green_threads(sockets=True)
        return Client(self._connector or off_main_thread(self._start_the_server), owner=self)

    def _start_the_server(self) -> Connector:
        with self._lock:
            if self._connector is None:
                from prefetch._transport.server import SocketServer

                assert self._core
                self._host = self._server = SocketServer(self._core)
                self._connector = self._server.connect_info
            return self._connector

    def serve(
        self,
        address: str | os.PathLike[str],
        *,
        secret: str | bytes | Literal[False] | None = None,
        ssl: "ssl.SSLContext | Literal[False] | None" = None,
        allow_update: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> Server:
        """Lets other programs `prefetch.connect` to this engine, and returns the `Server`.

        Args:
            address: A path, for programs of this user on this machine, or "tcp://host:port". For
                openpi's clients it is "ws://host:port", or "wss://host:port" with `ssl`.
            secret: At least 16 long. All but a path need one, by default `PREFETCH_SECRET`. It is
                the `api_key` of openpi's clients, and `False` serves those that have none.
            ssl: A server's context. Beyond loopback it is needed, or else `False` for a network
                that is encrypted already.
            allow_update: Let clients send weights.
            metadata: What openpi's clients are told as they connect.

        Raises:
            ValueError: The address is beyond loopback, and `ssl` is `None`.
            OSError: The address is taken, or is not this machine's.
            ImportError: The address is a websocket's, and the extra `openpi` is not installed.
        """
        served = ServedAddress(address, secret, ssl, allow_update, metadata)
        self.client()  # which starts the server
        served.open(self._host, self._channel)
        self._served = [each for each in (*self._served, served) if each.is_open]
        return Server(served, self)

    def _drain(self, timeout: float) -> None:
        """Gives up the addresses. The engine closes once their clients have their answers."""
        for served in self._served:
            served.drain(timeout)
        self._host.drain()

    def _after_closing(self) -> None:
        if self._channel.forked or this_thread.inside or not may_wait_for_threads():
            return
        if self._server:
            self._server.join()
        for served in self._served:
            off_main_thread(served.close)
        for name in self._core.take_stragglers() if self._core else ():
            warnings.warn(_LEFT_BEHIND.format(name), RuntimeWarning, stacklevel=3)
