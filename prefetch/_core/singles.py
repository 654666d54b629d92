"""Notices a model that fails on every batch, and is served only because its rows work alone."""

from prefetch._data.errors import Fault


class SinglesWatch:
    def __init__(self) -> None:
        self.failures = 0  # of batches, since one last worked or a single row failed
        self._singles = 0
        self._last: Fault | None = None

    def failed(self, rows: int, fault: Fault) -> None:
        self.failures = self.failures + 1 if rows > 1 else 0
        self._singles = self._singles if self.failures > 1 else 0
        self._last = fault

    def worked(self, rows: int) -> str | None:
        """After a failure. Returns a warning, once halving has led to nothing but good rows."""
        self._singles += 1
        if rows > 1:
            self.failures = 0
        if self._last is None or not 1 < self.failures < self._singles:
            return None
        self.failures = 0
        return (
            "prefetch: the model fails on every batch but works on single rows, so n calls take "
            "2n - 1 passes. Make it treat a batch row by row, or pass max_batch=1.\n"
            f"On a batch it raised {self._last.kind}: {self._last.message}"
        )
