"""Starts an isolated engine's process, and ends it.

The child gets its model on stdin, which then serves as its lifeline: a byte asks it to close or to
drain, and the end of the file, however that comes about, makes it exit at once. That takes the GIL,
so there is also a tripwire: a pipe that is never written, and at whose end Linux kills the child.
(The system's `PR_SET_PDEATHSIG` would follow the thread that started it, and not the process.) A
socket pair brings the child the listening sockets of `serve`.
"""

import contextlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

import msgspec

from prefetch._data.errors import BrokenError, Fault
from prefetch._data.stats import Stats
from prefetch._system import process
from prefetch._system.signals import reraise_interruption
from prefetch._system.threads import off_main_thread
from prefetch._torch.model.pickling import PickledModel
from prefetch._transport import frames
from prefetch._transport.acceptor import ListenerConfig
from prefetch._transport.child import CLOSE, DRAIN, OWNERS_SIGNALS
from prefetch._transport.client import ConnectInfo, SocketChannel
from prefetch._transport.sockets import hang_up

Report = tuple[ConnectInfo | None, Fault | None]
_BUSY_CHILD = 2.0  # seconds to wait for its echo, which a pass that holds its GIL delays

# Not `multiprocessing`, which would run the user's main module again.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; from prefetch._transport.child import main; main()"
)


def spawn(model: PickledModel) -> tuple[SocketChannel, ConnectInfo, "_Child"]:
    pickled = pickle.dumps(model)
    child = off_main_thread(_Child)
    try:
        connect_info = off_main_thread(child.load, pickled)
        return off_main_thread(_OwnersChannel, connect_info, child), connect_info, child
    except BaseException:
        off_main_thread(child.end, 0)
        raise


def _pipe() -> tuple[io.FileIO, io.FileIO]:
    reading, writing = os.pipe()
    return io.FileIO(reading, "r"), io.FileIO(writing, "w")


class _Child:
    def __init__(self) -> None:
        paths = [str(path) for path in sys.path]
        with process.no_fork, contextlib.ExitStack() as theirs:
            self._reports, report = _pipe()
            tripwire, self._tripwire = _pipe()
            self._listeners, listeners = socket.socketpair(type=socket.SOCK_DGRAM)
            self._listeners.settimeout(_BUSY_CHILD)
            ends: list[Any] = [report, tripwire, listeners]
            passed = [theirs.enter_context(end).fileno() for end in ends]
            # The child inherits this thread's mask, which shields it until it has its handlers.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, OWNERS_SIGNALS)
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, passed), *paths],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=passed,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
            self._lifeline: Any = self._process.stdin
            process.fork_aware.add(self)
        process.exit_aware.add(self)
        self._asking = threading.Lock()

    def load(self, pickled: bytes) -> ConnectInfo:
        self.send(len(pickled).to_bytes(8, "little"), pickled)
        with io.BufferedReader(self._reports) as reports:
            if not (size := int.from_bytes(reports.read(8), "little")):
                fate = self.fate()
                raise BrokenError(f"the engine's process {fate} while starting; see its stderr")
            connect_info, fault = msgspec.msgpack.decode(reports.read(size), type=Report)
        if connect_info is None:
            raise (fault or Fault.broken("the engine's process did not start")).exception()
        return connect_info

    def send(self, *buffers: bytes) -> None:
        try:
            for buffer in buffers:
                rest = memoryview(buffer)
                while rest:
                    rest = rest[self._lifeline.write(rest) :]
        except (OSError, ValueError) as error:  # it has ended, which shows elsewhere
            reraise_interruption(error)

    def add_listener(self, listener: socket.socket, config: ListenerConfig) -> None:
        with listener:
            self._ask(config, [listener.fileno()])

    def remove_listener(self, name: bytes) -> None:
        self._ask(ListenerConfig(name, b""), [])

    def _ask(self, config: ListenerConfig, descriptors: list[int]) -> None:
        """The child echoes what it has done. A pass that holds its GIL leaves that for later."""
        request = msgspec.msgpack.encode(config)
        with self._asking, contextlib.suppress(OSError):
            socket.send_fds(self._listeners, [request], descriptors)
            while self._listeners.recv(4096) not in (request, b""):
                pass

    def kill(self) -> None:
        self._process.kill()

    def ask_to_close(self) -> None:
        self.send(CLOSE)

    def drain(self) -> None:
        self.send(DRAIN)

    def fate(self) -> str:
        try:
            code = self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            return "dropped the connection"
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def end(self, patience: float) -> None:
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._let_go()

    def _let_go(self) -> None:
        self._lifeline.close()
        self._tripwire.close()
        self._listeners.close()

    def at_exit(self) -> None:
        self.ask_to_close()
        self.end(0.3)

    def _after_fork(self) -> None:
        self._let_go()
        self._process.returncode = 0  # not this process's child: don't warn that it still runs


class _OwnersChannel(SocketChannel):
    """Closing it closes the engine, and the child ends with it."""

    def __init__(self, to: ConnectInfo, child: _Child) -> None:
        assert to.info
        super().__init__(to, to.info)
        self._child = child

    def _start(self) -> None:
        super()._start()
        self._connected.wait()

    def stop(self) -> None:
        if not self._stopped:
            self._child.ask_to_close()
        self._stopped = True

    def _join(self, timeout: float | None) -> None:
        self.stop()
        if timeout is not None and threading.current_thread() is not self._thread:
            self._thread.join(timeout)
            if self._thread.is_alive():
                self._end = self._end or Fault.closed()
                self._child.kill()
                hang_up(self._endpoint.socket)
        super()._join(timeout)

    def _serve(self) -> None:
        self._endpoint.send([frames.Subscribe(updates=True, logs=True)])
        super()._serve()

    def _heard_last_stats(self, stats: Stats | None) -> None:
        self.last_stats = stats

    def _why_gone(self, was_connected: bool) -> Fault:
        return Fault.broken(f"the engine's process {self._child.fate()}")

    def _release(self) -> None:
        super()._release()
        self._child.ask_to_close()
        self._child.end(3)
