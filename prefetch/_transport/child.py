"""The process of an isolated engine. `spawn` describes its lifeline and tripwire."""

import concurrent.futures
import contextlib
import fcntl
import gc
import logging
import os
import pickle
import selectors
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import IO, TYPE_CHECKING, NoReturn

import msgspec

from prefetch._data.errors import Fault

if TYPE_CHECKING:
    from prefetch._core.core import Core
    from prefetch._transport.server import SocketServer

Started = concurrent.futures.Future[tuple["Core", "SocketServer"]]

CLOSE, DRAIN = b"!", b"."  # what the owner may ask on the lifeline
OWNERS_SIGNALS = signal.SIGTERM, signal.SIGINT
_F_SETSIG = 10  # which some builds of Python lack


class _Forwarder(logging.Handler):
    def __init__(self, forward: Callable[[int, str], None]) -> None:
        super().__init__()
        self._forward = forward

    def emit(self, record: logging.LogRecord) -> None:
        self._forward(record.levelno, record.getMessage())


def main() -> NoReturn:
    _leave_signals_to_the_owner()
    lifeline, reports = open(os.dup(0), "rb"), open(int(sys.argv[1]), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        _arm(int(sys.argv[2]))
    listeners = socket.socket(fileno=int(sys.argv[3]))
    listeners.set_inheritable(False)
    del sys.argv[1:]
    pickled = lifeline.read(int.from_bytes(lifeline.read(8), "little"))
    started: Started = concurrent.futures.Future()
    threading.Thread(
        target=_serve_the_owner, args=(lifeline, listeners, started), daemon=True
    ).start()

    _keep_freed_memory()
    try:
        # Slow imports, so only now that the lifeline is watched. What they make lives for good, so
        # the collector would walk it in vain: during the import, and later between two passes.
        gc.disable()
        from prefetch._core.core import Core
        from prefetch._torch.model.pickling import loading, unpack
        from prefetch._torch.run.runner import loader
        from prefetch._transport.server import SocketServer

        gc.freeze()
        gc.enable()
        with loading():
            model, options = unpack(pickle.loads(pickled))
            core = Core(options, loader(model, options))
        server = SocketServer(core)
    except BaseException as error:
        _report(reports, (None, Fault.of_start(error, "the engine's process")))
        _exit(1)
    del pickled, model
    log = logging.getLogger("prefetch")
    log.setLevel(logging.DEBUG)  # the owner's logger decides what to show
    log.propagate = False
    log.addHandler(_Forwarder(server.forward_log))
    started.set_result((core, server))
    _report(reports, (server.connect_info, None))
    server.join()
    _exit(0)


def _serve_the_owner(lifeline: IO[bytes], listeners: socket.socket, started: Started) -> None:
    """Exits with the owner, closes the engine when it asks, and takes the sockets of `serve`."""
    either = selectors.DefaultSelector()
    for each in lifeline, listeners:
        either.register(each, selectors.EVENT_READ)
    while True:
        if lifeline not in [key.fileobj for key, _ in either.select()]:
            _take_a_listener(listeners, started.result()[1])
        elif (request := os.read(lifeline.fileno(), 1)) == CLOSE:
            started.add_done_callback(lambda done: done.result()[0].stop())
        elif request == DRAIN:
            started.result()[1].drain()
        else:
            os._exit(1)


def _take_a_listener(requests: socket.socket, server: "SocketServer") -> None:
    from prefetch._transport.acceptor import ListenerConfig

    with contextlib.suppress(OSError, msgspec.DecodeError):  # The owner has gone.
        data, descriptors, _, _ = socket.recv_fds(requests, 4096, 1)
        config = msgspec.msgpack.decode(data, type=ListenerConfig)
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            server.add_listener(socket.socket(fileno=descriptors[0]), config)
        else:
            server.remove_listener(config.name)
        requests.send(data)


def _leave_signals_to_the_owner() -> None:
    """A service manager signals every process of a service, but the owner may still need this one.

    It takes a handler that does nothing, since the model's own processes would inherit `SIG_IGN`.
    """
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, OWNERS_SIGNALS)
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, OWNERS_SIGNALS)

    def do_nothing(*_: object) -> None:
        pass

    def restore() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is do_nothing:
                signal.signal(number, handler)
        unblock()

    usual = {number: signal.signal(number, do_nothing) for number in OWNERS_SIGNALS}
    for number in OWNERS_SIGNALS:
        signal.siginterrupt(number, False)  # A model's C code may not expect `EINTR`.
    # A fork keeps even a handler. Blocking saves a signal that comes before that has been undone.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
    unblock()


def _keep_freed_memory() -> None:
    """Or glibc would give a pass's temporaries back, and the next pass would fault them in again.

    It keeps twice as much as the largest block that it has seen freed, up to 32 MiB.
    """
    bytes(16 << 20)


def _arm(tripwire: int) -> None:
    os.set_inheritable(tripwire, False)
    fcntl.fcntl(tripwire, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(tripwire, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(tripwire, fcntl.F_SETFL, os.O_ASYNC)


def _report(reports: IO[bytes], report: object) -> None:
    data = msgspec.msgpack.encode(report)
    with contextlib.suppress(OSError), reports:
        reports.write(len(data).to_bytes(8, "little") + data)


def _exit(code: int) -> NoReturn:
    """Without finalizing the interpreter, which a thread inside torch would turn into an abort."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)
