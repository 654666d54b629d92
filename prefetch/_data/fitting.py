"""Matches the names and shapes in an update with those of a model, before any weight changes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from prefetch._data.messages import Update

_MOST_LISTED = 8


class Entry(NamedTuple):
    """What a model's state dict has under one name."""

    kind: Literal["dense", "packed"]
    shape: tuple[int, ...] | None  # `None` if any shape fits


def fitted(own: dict[str, Entry], update: Update) -> Update:
    """Returns the part of the update that the model takes, under the model's own names.

    The result is strict if the update has exactly the model's names.

    Raises:
        ValueError: A shape differs, no name matches, or a strict update has other names.
    """
    given = {name: Entry("dense", tuple(x.shape)) for name, x in update.weights.items()}
    given |= {name: Entry("packed", x.shape) for name, x in update.packed.items()}
    taken = _own_names(own, list(given))
    missing = sorted(own.keys() - taken.values())
    unknown = [name for name in given if name not in taken]

    problems = [_misfit(name, given[name], own[taken[name]], update) for name in taken]
    if update.strict:
        problems += [f"{name!r} is missing" for name in missing]
    if update.strict or not taken:
        problems += [f"{name!r} is not in the model" for name in unknown]
    if any(problems):
        raise ValueError(f"the weights don't fit the model: {_some(filter(None, problems))}")
    return replace(
        update,
        strict=not (missing or unknown),
        weights={taken[name]: x for name, x in update.weights.items() if name in taken},
        packed={taken[name]: x for name, x in update.packed.items() if name in taken},
    )


def _misfit(name: str, given: Entry, own: Entry, update: Update) -> str | None:
    if given.kind == "packed" and own.kind != "packed":
        return f"{name!r} is a {update.packed[name].kind}; expected a dense tensor or an array"
    if given.kind == "dense" and own.kind == "packed":
        return f"{name!r} is a dense tensor, but the model's is quantised, sparse or no tensor"
    if own.shape is not None and given.shape != own.shape:
        return f"{name!r} has shape {given.shape}, expected {own.shape}"
    return None


def _own_names(own: Mapping[str, Entry], given: list[str]) -> dict[str, str]:
    """Maps the update's names to the model's.

    DDP or DataParallel may wrap either side, in whole or in part, which adds "module." to names.
    Two names that differ only in that are matched if no third one could be meant.
    """
    names = {name: name for name in given if name in own}
    if len(names) < len(given):
        unmatched = [name for name in own if name not in names]
        theirs = [name for name in given if name not in names]
        counts = Counter(map(_unwrapped, [*unmatched, *theirs]))
        free = {_unwrapped(name): name for name in unmatched if counts[_unwrapped(name)] == 2}
        names |= {name: free[_unwrapped(name)] for name in theirs if _unwrapped(name) in free}
    return names


def _unwrapped(name: str) -> str:
    *owners, last = name.split(".")
    return ".".join([*(owner for owner in owners if owner != "module"), last])


def listed(names: Iterable[str]) -> str:
    """Lists the first few names for an error's text."""
    return _some(map(repr, sorted(names)), ", ")


def _some(texts: Iterable[str], separator: str = "; ") -> str:
    every = list(texts)
    if len(every) > _MOST_LISTED:
        every[_MOST_LISTED:] = [f"and {len(every) - _MOST_LISTED} more"]
    return separator.join(every)
