"""x"""

from typing import Protocol, Self

import msgspec

from prefetch._data.layout import Layout
from prefetch._data.rows import Rows


class Output(msgspec.Struct):
    """The real rows' results, and each stage's seconds. Also a flight that has already landed."""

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
    """A batch that has been launched."""

    @property
    def layout(self) -> Layout: ...

    def done(self) -> bool: ...

    def result(self) -> Output:
        """Waits for the device. Call it once, and in the order of launching."""
