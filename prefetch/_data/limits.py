"""What one connection to a served engine may hold. Its client and the engine both keep count."""

import msgspec


class Quota(msgspec.Struct, eq=False):
    """The sessions, or the frozen handles, of one connection."""

    what: str
    most: int  # or 0 for no limit
    tokens: set[bytes] = set()

    def check(self, more: int = 1) -> None:
        """Raises `RuntimeError` unless there is room for so many more."""
        if 0 < self.most < len(self.tokens) + more:
            raise RuntimeError(
                f"a connection may hold at most {self.most:,} {self.what}; close those that you "
                "are done with"
            )

    def add(self, tokens: list[bytes]) -> None:
        """Adds them all, or raises as `check` does. Those that it has already take no more room."""
        self.check(len(set(tokens) - self.tokens))
        self.tokens.update(tokens)
