"""Whether an update fits a model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from prefetch._data.messages import Update

_MOST_LISTED = 8
_NOTHING = (
    "prefetch: this update loads nothing, so the answers stay as they were. {} A frozen "
    "TorchScript module has its weights in its code, and needs a new engine."
)


class Entry(NamedTuple):
    """Part of a model's state. A state dict has the first two kinds."""

    kind: Literal["dense", "packed", "transient", "attribute"]
    shape: tuple[int, ...] | None  # `None` takes any


def fitted(own: dict[str, Entry], update: Update) -> tuple[Update, list[str]]:
    """What the model takes of the update, by its own names, and warnings. Or `ValueError`."""
    given = {name: Entry("dense", tuple(x.shape)) for name, x in update.weights.items()}
    given |= {name: Entry("packed", x.shape) for name, x in update.packed.items()}
    optional = set(update.learner.transient if update.learner else ())
    names = _own_names(own, [*given, *(update.learner.attributes if update.learner else ())])
    taken = {
        name: names[name]
        for name in given
        if name in names and own[names[name]].kind != "attribute"
    }
    needed = {name for name, entry in own.items() if entry.kind in ("dense", "packed")}
    missing = sorted(needed.difference(taken.values())) if update.strict else []
    unknown = [name for name in given if name not in taken]

    problems = [_misfit(name, given[name], own[taken[name]], update) for name in taken]
    problems += [f"{name!r} is missing" for name in missing if not name.endswith("_extra_state")]
    if update.strict or not taken:
        problems += [f"{name!r} is not in the model" for name in unknown if name not in optional]
    if any(problems):
        raise ValueError(f"the weights don't fit the model: {_some(filter(None, problems))}")

    warnings = []
    if left_out := missing + [name for name in unknown if name in optional]:
        warnings.append(f"prefetch: update did not load {listed(left_out)}, which one side lacks.")
    learner = update.learner and replace(
        update.learner,
        transient=[],
        attributes={
            names[name]: x for name, x in update.learner.attributes.items() if name in names
        },
    )
    weights = {taken[name]: x for name, x in update.weights.items() if name in taken}
    packed = {taken[name]: x for name, x in update.packed.items() if name in taken}
    return Update(False, weights, packed, learner), warnings


def emptiness(update: Update) -> list[str]:
    """A warning, if there is nothing in it."""
    if update.weights or update.packed:
        return []
    return [_NOTHING.format("The module has no state." if update.learner else "It is empty.")]


def _misfit(name: str, given: Entry, own: Entry, update: Update) -> str | None:
    if given.kind == "packed" and own.kind != "packed":
        return f"{name!r} is a {update.packed[name].kind}; expected a dense tensor or an array"
    if given.kind == "dense" and own.kind == "packed":
        return f"{name!r} is a dense tensor, but the model's is quantised, sparse or no tensor"
    if own.shape is not None and given.shape != own.shape:
        return f"{name!r} has shape {given.shape}, expected {own.shape}"
    return None


def _own_names(own: Mapping[str, Entry], given: list[str]) -> dict[str, str]:
    """Either side may be wrapped, in whole or in part, by DDP or DataParallel."""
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


def place_of(module: str) -> str:
    """A submodule's name, the same inside any wrappers. A wrapper has that of what it wraps."""
    return ".".join(x for x in module.split(".") if x not in ("module", "_orig_mod"))


def listed(names: Iterable[str]) -> str:
    return _some(map(repr, sorted(names)), ", ")


def _some(texts: Iterable[str], separator: str = "; ") -> str:
    every = list(texts)
    more = [f"and {len(every) - _MOST_LISTED} more"] if len(every) > _MOST_LISTED else []
    return separator.join(every[:_MOST_LISTED] + more)
