"""What the core asks of a replica of the model, and what it gets back. Neither needs torch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import msgspec

from prefetch._data.errors import Fault
from prefetch._data.layout import Layout
from prefetch._data.messages import Operation, Release
from prefetch._data.rows import Rows
from prefetch._system.pool import Pool


class Output(msgspec.Struct):
    """The results of a batch's real rows, and the seconds that each stage took.

    It is also a `Flight` that has already finished.
    """

    rows: Rows
    upload: float
    compute: float
    download: float
    each: list[Rows] | None = None  # each part's result, where it is not just its share of `rows`

    @property
    def layout(self) -> Layout:
        return self.rows.layout

    def done(self) -> bool:
        return True

    def result(self) -> Self:
        return self


class Flight(Protocol):
    """A batch that has been launched, and may still be running on the device."""

    @property
    def layout(self) -> Layout: ...

    def done(self) -> bool: ...

    def result(self) -> Output:
        """Waits for the device. Call it once, and in the order of launching."""


class Runner(Protocol):
    """One replica. Only the inference thread that has loaded it ever uses it."""

    depth: int  # how many batches may be in flight at once
    entry_names: tuple[str, ...]

    @property
    def recompiles(self) -> int: ...

    @property
    def launch(self) -> Callable[[list[Rows], int, Sequence[Any]], Flight]:
        """Starts a batch, from its items' rows, the count of those rows, and the items."""

    @property
    def diagnose(self) -> Callable[[BaseException], Fault]:
        """Turns what `launch` has raised into the fault that the batch's callers get."""

    def perform(self, op: Operation | Release, version: int) -> Any: ...

    def close(self) -> None: ...


# Loads the replica with this index. It gets a pool for its results, and a way to warn the owner.
LoadRunner = Callable[[int, Pool, Callable[[str], None]], Runner]
