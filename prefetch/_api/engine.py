"""The engine on this machine."""

import os
import socket
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from prefetch._api.base_engine import BaseEngine
from prefetch._api.client import Client
from prefetch._api.server import Server
from prefetch._api.serving import NEEDS_UNIX, Host, ServedAddress
from prefetch._api.updates import Owner
from prefetch._calls.channel import Invitation
from prefetch._calls.waiters import relay
from prefetch._data.options import Options, on_current_gpu
from prefetch._system.process import may_wait_for_threads, this_thread
from prefetch._system.threads import off_main_thread, refuse_green_threads

if TYPE_CHECKING:
    import ssl

    import torch

_LEFT_BEHIND = "prefetch: a pass outlasted close(), so the thread {} is left behind."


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
        options = Options.checked(
            model,
            copy=copy,
            forward=forward,
            device=device,
            max_batch=max_batch,
            max_pending=max_pending,
            cache=cache,
            isolate=isolate,
            seed=seed,
            dtype=dtype,
            autocast=autocast,
            compile=compile,
            cuda_graphs=cuda_graphs,
            pad=pad,
            unpad=unpad,
            threads=threads,
            factory=factory,
            ragged=ragged,
            methods=methods,
            pad_side=pad_side,
            check=check,
        )
        if options.isolate and not hasattr(socket, "AF_UNIX"):
            raise ValueError(f"isolate=True {NEEDS_UNIX}")
        refuse_green_threads(sockets=options.isolate)
        self._summary = options.summary(model) + ", isolated" * options.isolate
        options, self._ownership = on_current_gpu(options), Owner(model, options)
        self._lock = threading.Lock()  # never taken on the main thread
        self._invitation: Invitation | None = None
        self._server: Any = None
        self._host: Host
        self._served: list[ServedAddress] = []
        # Imported here: the core needs torch, and the child needs POSIX.
        if options.isolate:
            from prefetch._transport.spawn import spawn

            pickled = self._ownership.pack(model, options)
            channel, self._invitation, self._host = spawn(pickled)
            self._start(channel, example)
        else:
            from prefetch._core.channel import LocalChannel
            from prefetch._core.core import Core

            self._core = Core(model, options)
            self._core.asleep = relay
            try:
                self._start(LocalChannel(self._core), example)
            except BaseException:
                self._core.stop()
                raise

    def client(self) -> Client:
        """A picklable handle for other processes of this user on this machine."""
        self._dispatcher.check()
        if not hasattr(socket, "AF_UNIX"):
            raise RuntimeError(f"client() {NEEDS_UNIX}")
        refuse_green_threads(sockets=True)
        return Client(self._invitation or off_main_thread(self._invite), self)

    def _invite(self) -> Invitation:
        with self._lock:
            if self._invitation is None:
                from prefetch._transport.server import SocketServer

                self._host = self._server = SocketServer(self._core)
                self._invitation = self._server.invitation
            return self._invitation

    def serve(
        self,
        address: str | os.PathLike[str],
        *,
        secret: str | bytes | None = None,
        ssl: "ssl.SSLContext | None" = None,
        allow_update: bool = False,
    ) -> Server:
        """Let other programs `prefetch.connect` to this engine.

        Args:
            address: A path, for programs of this user on this machine, or "tcp://host:port".
            secret: At least 16 long. TCP needs one, by default `PREFETCH_SECRET`.
            ssl: A server's context. Without it, traffic can be read and changed on the way.
            allow_update: Let clients send weights.
        """
        served = ServedAddress(address, secret, ssl, allow_update)
        self.client()  # which starts the server
        served.open(self._host, self._dispatcher)
        self._served = [each for each in (*self._served, served) if each.is_open]
        return Server(served, self)

    def _after_closing(self) -> None:
        if self._dispatcher.forked or this_thread.inside or not may_wait_for_threads():
            return
        if self._server:
            self._server.join()
        for served in self._served:
            off_main_thread(served.close)
        for name in self._core.take_stragglers() if "_core" in vars(self) else ():
            warnings.warn(_LEFT_BEHIND.format(name), RuntimeWarning, stacklevel=3)
