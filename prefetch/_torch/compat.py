"""Works around a crash of torch 2.11 after a thread that has compiled ends."""

import functools
import sys
import threading

import torch

_keeper_lock = threading.Lock()


def make_safe_to_leave() -> None:
    """Call this on a thread that may compile, and then end before its process does.

    A CUDA build of torch 2.11 that finds no device installs a stand-in for it, which the first
    thread to compile owns and frees. The next use is a segfault. So a thread that never ends goes
    first.
    """
    exposed = torch.version.cuda and torch.__version__ < "2.13" and "torch._dynamo" in sys.modules
    if exposed and hasattr(torch._C, "_ensureCUDADeviceGuardSet") and not torch.cuda.is_available():
        with _keeper_lock:
            _start_keeper()


@functools.cache
def _start_keeper() -> None:
    installed = threading.Event()

    def keep() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            installed.set()
        threading.Event().wait()

    threading.Thread(target=keep, name="torch-device-guard", daemon=True).start()
    installed.wait()


CAN_GRAPH = torch.__version__ >= "2.11"  # 2.7 lacks what captures need; 2.8 to 2.10 are untried
