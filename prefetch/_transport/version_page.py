"""Lets a client read the version without asking. Having no name, it leaves nothing behind."""

import mmap
import os
import struct
import tempfile

from prefetch._system.memory import has_memfd, memfd

_VERSION = struct.Struct("Q")


class VersionPage:
    def __init__(self, descriptor: int | None = None) -> None:
        """A new page, or the one behind `descriptor`, which this takes over."""
        if descriptor is None:
            if has_memfd():
                descriptor = memfd("prefetch-version")
            else:
                with tempfile.TemporaryFile() as file:
                    descriptor = os.dup(file.fileno())
            os.ftruncate(descriptor, _VERSION.size)
        os.set_inheritable(descriptor, False)
        self.file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 (see `close`)
        self._memory = mmap.mmap(descriptor, _VERSION.size)
        self._last = 0

    def read(self) -> int:
        try:
            return int(_VERSION.unpack_from(self._memory)[0])
        except (TypeError, ValueError):  # closed
            return self._last

    def write(self, version: int) -> None:
        self._memory[:] = _VERSION.pack(version)

    def close(self) -> None:
        self._last = self.read()
        self._memory.close()
        self.file.close()
