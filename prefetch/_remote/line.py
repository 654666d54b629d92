"""A link's second connection, on which one blocked caller at a time sends and receives by itself.

That saves waking the link's reader thread, which is much of what a lone caller's call costs. A line
is only a shortcut: after any trouble it stays shut, and the link takes the job.
"""

import contextlib
import socket
import threading

from prefetch._remote import handshake, wire
from prefetch._remote.sockets import NO_SIGNAL, receive
from prefetch._values.layout import layout_from
from prefetch._values.port import Job

_LAST_ANSWER = 1.0  # seconds for a caller to finish reading from an engine that has ended


class Line:
    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.open = False
        self._in_use = threading.Lock()

    def connect(self, path: str, secret: bytes) -> None:
        with contextlib.suppress(OSError):
            handshake.widen_buffer(self.socket)
            self.socket.connect(path)
            handshake.introduce(self.socket, secret).close()
            (frame,) = wire.frames([wire.Subscribe(updates=False, logs=False)])
            self.socket.sendall(frame, NO_SIGNAL)
            self._decoder = wire.Decoder(wire.FROM_ENGINE)
            self.open = True

    def call(self, job: Job) -> bool:
        """Blocks. Returns whether the job now has its outcome."""
        if not (self.open and self._in_use.acquire(False)):
            return False
        try:
            if not self.open:  # the last caller has only just shut it
                return False
            self.open = False  # until the answer is read, so that no later call can get it
            self._exchange(job)
            self.open = True
            return True
        except (OSError, EOFError):
            return False
        finally:
            if not self.open:
                self.hang_up()  # which cancels the job, after Ctrl-C
            self._in_use.release()

    def _exchange(self, job: Job) -> None:
        call = wire.Call(0, job.layout.code, job.rows, job.priority, job.keys, job.data)
        for buffer in wire.frames([call]):
            self.socket.sendall(buffer, NO_SIGNAL)
        while True:
            for message in receive(self.socket, self._decoder):
                if type(message) is wire.Answer:
                    job.output = layout_from(message.layout)
                    job.result, job.version = message.data, message.version
                    return
                if type(message) is wire.Failure:
                    job.fault = message.fault
                    return

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._in_use.acquire(timeout=_LAST_ANSWER)
        self.hang_up()
        self.socket.close()
