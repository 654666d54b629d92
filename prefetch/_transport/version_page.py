"""Lets a client read the version without asking. Having no name, it leaves nothing behind."""

import mmap
import os
import tempfile

from prefetch._system.memory import has_memfd, mapped, memfd

_SIZE = 8


class VersionPage:
    def __init__(self, descriptor: int | None = None) -> None:
        """A new page, or the one behind `descriptor`, which this takes over."""
        if descriptor is None:
            if has_memfd():
                descriptor = memfd("prefetch-version")
            else:
                with tempfile.TemporaryFile() as file:
                    descriptor = os.dup(file.fileno())
            os.ftruncate(descriptor, _SIZE)
        os.set_inheritable(descriptor, False)
        self.file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 (see `close`)
        # Its one item is the version. The mapping holds no descriptor, and lasts as long as this.
        self.cell = memoryview(mapped(descriptor, _SIZE, mmap.MAP_SHARED)).cast("B").cast("Q")

    def close(self) -> None:
        self.file.close()
