"""Runs a signal handler at each point in turn where CPython looks for signals."""

import dis
import gc
import itertools
import signal
import sys
from pathlib import Path

import prefetch

_LIBRARY = str(Path(prefetch.__file__).parent)
_ITS_TOOLS = "threading", "contextlib", "queue", "concurrent.futures._base", "weakref"
_LOOPS = "asyncio.events", "trio._core._entry_queue"
_JUMPS_BACK = {
    code for name, code in dis.opmap.items() if "BACKWARD" in name and "NO_INTERRUPT" not in name
}


def _counts(frame):
    """The library's own code, and what it calls of the standard library's locks and the like."""
    while frame and frame.f_globals.get("__name__") in _ITS_TOOLS:
        frame = frame.f_back
    caller = frame
    while caller and caller.f_code.co_filename.startswith(_LIBRARY):
        caller = caller.f_back
    # What is raised between two steps of a task is the loop's: asyncio loses the task, trio ends.
    return caller is not frame and caller.f_globals.get("__name__") not in _LOOPS


class Moment:
    def __init__(self, index):
        self.where = None  # until the handler has run
        self._index = index

    def run(self, call, handler):
        """The handler runs as a function starts, or as a builtin returns."""
        passed = itertools.count()

        def hook(frame, event, _):
            if event in ("call", "c_return") and _counts(frame) and next(passed) == self._index:
                self.where = f"{frame.f_code.co_filename}:{frame.f_lineno} ({event})"
                handler(signal.SIGINT, frame)

        gc.disable()  # Python drops what is raised inside another object's finalizer
        sys.setprofile(hook)
        try:
            return call()
        finally:
            sys.setprofile(None)
            gc.enable()


class LoopMoment(Moment):
    def run(self, call, handler):
        """The handler runs as a loop jumps back for its next turn."""
        passed = itertools.count()

        def hook(frame, event, _):
            if not _counts(frame):
                return None
            frame.f_trace, frame.f_trace_opcodes = hook, True
            jumps_back = event == "opcode" and frame.f_code.co_code[frame.f_lasti] in _JUMPS_BACK
            if jumps_back and next(passed) == self._index:
                self.where = f"{frame.f_code.co_filename}:{frame.f_lineno} (a loop's turn)"
                handler(signal.SIGINT, frame)
            return hook

        gc.disable()
        sys.settrace(hook)
        try:
            return call()
        finally:
            sys.settrace(None)
            gc.enable()


def moments_and_loop_turns():
    yield from moments()
    for index in itertools.count():
        yield (moment := LoopMoment(index))
        if moment.where is None:
            return


def moments():
    """Until a call has ended before its moment came."""
    for index in itertools.count():
        yield (moment := Moment(index))
        if moment.where is None:
            assert index, "the call never entered the library"
            return
