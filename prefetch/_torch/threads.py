"""Torch's CPU threads for one inference thread, leaving everyone else's as they were."""

import os
import threading

import torch

from prefetch._system.process import after_fork

_lock = threading.Lock()
after_fork(lambda: _lock._at_fork_reinit())  # type: ignore[attr-defined]


def limit_this_thread(threads: int | None, replicas: int) -> None:
    """By default the replicas share half the cores, and the consumers get the rest."""
    with _lock:
        default = torch.get_num_threads()  # also makes the setting below stick to this thread
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = threads or max(1, min(default, (cores or 1) // 2) // replicas)
        if threads != default:
            torch.set_num_threads(threads)
            # That also changed the default for new threads, which only another thread can undo.
            restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
            restorer.start()
            restorer.join()
