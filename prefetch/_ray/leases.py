"""The sessions and frozen handles of a cluster. Plain state: no Ray, and the time is passed in.

Ray tells an actor nothing of a caller's death, so each process renews what it holds.
"""

from prefetch._data.messages import Freeze, Update

LEASE = 60.0  # seconds


class Leases:
    def __init__(self) -> None:
        self._ends: dict[bytes, float] = {}  # by token
        self._names: dict[bytes, bytes] = {}  # of the frozen handles' weights, by token
        self._weights: dict[bytes, Update] = {}  # by name, as a change of the first weights

    def renew(self, tokens: list[bytes], now: float) -> None:
        self._ends |= dict.fromkeys(tokens, now + LEASE)

    def expired(self, now: float) -> list[bytes]:
        return [token for token, end in self._ends.items() if end < now]

    def freeze(self, token: bytes, name: bytes, weights: Update | None) -> None:
        """`weights` counts only if the name is new."""
        if weights:
            self._weights.setdefault(name, weights)
        if name in self._weights:
            self._names[token] = name

    def release(self, tokens: list[bytes]) -> None:
        for token in tokens:
            self._ends.pop(token, None)
            self._names.pop(token, None)
        self._weights = {name: self._weights[name] for name in self._names.values()}

    def to_restore(self, version: int) -> list[Freeze]:
        """For a replica that restarts. Those without an update are on that version's weights."""
        present = Freeze.name_of_version(version)
        return [
            Freeze(token, name, None if name == present else self._weights[name])
            for token, name in self._names.items()
        ]
