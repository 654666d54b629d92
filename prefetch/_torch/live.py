"""Lists and dicts that show another's contents as they are now, but for some values.

A config or a pool of opponents that also holds the module goes on changing after the copy. Code
in C reads the contents as they were then.
"""

from collections.abc import Iterable, MutableMapping, MutableSequence
from typing import Any

# Their methods come before the builtins', in an order that the stubs deny.
_Sequence: Any = MutableSequence
_Mapping: Any = MutableMapping


class Live:
    _source: Any
    _twins: dict[int, tuple[Any, Any]]  # by id: a value, and what stands for it

    def _shown(self, value: Any) -> Any:
        return self._twins[id(value)][1] if id(value) in self._twins else value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return list(map(self._shown, self._source[key]))
        return self._shown(self._source[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._source[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._source[key]

    def __len__(self) -> int:
        return len(self._source)


class LiveList(Live, _Sequence, list[Any]):  # type: ignore[misc]
    def insert(self, index: Any, value: Any) -> None:
        self._source.insert(index, value)


class LiveDict(Live, _Mapping, dict[Any, Any]):  # type: ignore[misc]
    def __iter__(self) -> Any:
        return iter(self._source)

    def __contains__(self, key: object) -> bool:
        return key in self._source


def over(source: Any) -> Any:
    """Pass it to `fill` before it is used."""
    live = LiveDict() if isinstance(source, dict) else LiveList()
    live._source, live._twins = source, {}
    return live


def fill(live: Any, twins: Iterable[tuple[Any, Any]]) -> None:
    live._twins = {id(value): (value, twin) for value, twin in twins if twin is not value}
    if isinstance(live, dict):
        dict.update(live, list(live.items()))
    else:
        list.extend(live, list(map(live._shown, live._source)))
