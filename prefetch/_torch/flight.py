"""What a runner gives the core for a batch. This file does not need torch."""

from typing import Protocol, Self

import msgspec

from prefetch._data.layout import Layout
from prefetch._data.rows import Rows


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
