"""How many rows fit in memory, learnt from passes that ran out of it."""

import torch

from prefetch._data.layout import Layout, clear_if_full

_FIRST_PROBE = 256  # passes; the memory may have been another program's, and free again by then
_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",
    "unable to find an engine",  # no cuDNN plan found room for its workspace
    "CUBLAS_STATUS_NOT_INITIALIZED",  # there was no room for a handle
)


def is_exhausted(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


class RowLimits:
    def __init__(self) -> None:
        self.limits: dict[bytes, int] = {}  # by layout code
        self._probe_after = self._passes_left = _FIRST_PROBE
        self._probing = False

    def ran_out(self, layout: Layout, rows: int) -> None:
        clear_if_full(self.limits)
        self.limits[layout.code] = (rows + 1) // 2
        if self._probing:
            self._probing = False
            self._probe_after *= 2
        self._passes_left = self._probe_after

    def limit(self, layout: Layout) -> int | None:
        """Asked once per batch. Ever more rarely, it allows twice the rows, to see if they fit."""
        if layout.code in self.limits:
            self._passes_left -= 1
            if self._passes_left <= 0:
                self._probing, self._passes_left = True, self._probe_after
                self.limits[layout.code] *= 2
        return self.limits.get(layout.code)
