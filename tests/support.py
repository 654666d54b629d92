"""A model whose passes a test can watch and hold, in whatever process it runs."""

import os
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import weakref
from multiprocessing import connection
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parent.parent
PATIENCE = 30
SECRET = "for the tests, on loopback"
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="torch 2.16 removed TorchScript")
either = pytest.mark.parametrize(
    "isolate",
    [
        pytest.param(False, id="in-process"),
        pytest.param(True, id="isolated", marks=pytest.mark.slow),
    ],
)

# Values that make `Probe` misbehave.
RAISE, EXIT, UNPICKLABLE, WRONG_ROWS, DIE, OTHER_STRUCTURE = -1, -2, -3, -4, -5, -6


def slow(*values):
    """A case of a parametrized test that is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sample(value, width=2):
    return np.full(width, value, np.float32)


def rows(*values):
    return np.stack([sample(value) for value in values])


def until(condition, patience=PATIENCE):
    """For state that announces itself by no event, such as a counter in another process."""
    deadline, pause = time.monotonic() + patience, 1e-4
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(2 * pause, 0.002)
    return outcome


class Script(subprocess.Popen):
    def __exit__(self, kind, *rest):
        if kind:  # or a test that fails, or times out, would wait for it for ever
            self.kill()
        super().__exit__(kind, *rest)


def python(code, *arguments, under=(), **options):
    """Start a script of its own, with no `__main__` guard."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT} | options
    command = [*under, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return Script(command, text=True, **options)


def script(code, isolate, *arguments, **options):
    start = f"import os, sys, time, numpy as np, torch, prefetch; isolate = {isolate}\n"
    return python(start + textwrap.dedent(code), *arguments, **options)


def output_of(process, patience=100):
    try:
        out, err = process.communicate(timeout=patience)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def state_of(pid):
    """Of its main thread, as Linux's letter; `None` where there is none to read."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def is_running(pid):
    return state_of(pid) not in ("Z", None)


def shared_files():
    """But for the mark that LLVM's OpenMP leaves for every process that loads it."""
    return {path for path in Path("/dev/shm").glob("*") if not path.name.startswith("__KMP_")}


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


def is_a_check():
    """Whether the running pass is one of the engine's own, on a scratch copy."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        frame.f_globals.get("__name__", "").endswith("_torch.run.trials") for frame in frames
    )


class Probe(torch.nn.Module):
    """Returns `x * scale + shift`; with a horizon, that plus 0, 1, 2... along a new axis."""

    def __init__(self, gate=None, horizon=None):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.shift = torch.nn.Parameter(torch.zeros(()))
        self.address = gate and gate.address
        self.horizon = horizon

    def forward(self, x):
        values = x.reshape(len(x), -1)[:, 0].tolist()
        scaled = x * self.scale  # before the gate, and the shift after: mixed weights would show
        if self.address and not is_a_check():
            with connection.Client(self.address) as gate:
                gate.send((values, (os.getpid(), threading.get_ident())))
                gate.recv()
        if RAISE in values:
            raise KeyError("a bad sample")
        if EXIT in values:
            raise SystemExit(3)
        if UNPICKLABLE in values:
            raise Unpicklable
        if DIE in values and not is_a_check():
            os._exit(9)
        y = scaled + self.shift
        if WRONG_ROWS in values:
            return torch.cat([y, y])
        if OTHER_STRUCTURE in values:
            return {"y": y}
        return y if self.horizon is None else y[:, None] + torch.arange(self.horizon)[:, None]


class Counted(Probe):
    """Says how many copies of it are alive in its process."""

    alive = weakref.WeakSet()  # noqa: RUF012

    def __setstate__(self, state):
        super().__setstate__(state)
        self.alive.add(self)

    def copies(self, x):
        return x * 0 + sum(other.address == self.address for other in self.alive)


def weights(scale, shift=0.0):
    return {"scale": torch.tensor(float(scale)), "shift": torch.tensor(float(shift))}


class Gate:
    """Records each pass of a `Probe`, and holds passes while it is shut."""

    def __init__(self):
        self._listener = connection.Listener(backlog=16)
        self.address = self._listener.address
        self.batches = []
        self.threads = set()
        self._held = []
        self._shut = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def seen(self):
        return [value for batch in self.batches for value in batch]

    @property
    def pid(self):
        return next(iter(self.threads))[0]

    def _serve(self):
        while True:
            model = self._listener.accept()
            try:
                report = model.recv()
            except EOFError:
                continue
            if report is None:
                return
            with self._changed:
                self.batches.append(report[0])
                self.threads.add(report[1])
                self._held.append(model)
                if not self._shut:
                    self._release()
                self._changed.notify_all()

    def _release(self):
        while self._held:
            with self._held.pop() as model:
                try:
                    model.send(None)
                except OSError:
                    continue

    def shut(self):
        self._shut = True

    def wait_for_pass(self, count=1):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self._held) >= count, PATIENCE)

    def occupy(self, engine, value=1000):
        """Keep the model busy with one call, whose future this returns."""
        self.shut()
        future = engine.submit(sample(value))
        self.wait_for_pass()
        return future

    def let_one_through(self):
        self.wait_for_pass()
        with self._changed:
            self._release()

    def open(self):
        with self._changed:
            self._shut = False
            self._release()

    def close(self):
        with connection.Client(self.address) as own:
            own.send(None)
            self._thread.join()
        self._listener.close()
