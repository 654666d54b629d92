"""The observations of a control loop's last steps, for `chunks(history=n)`."""

import sys
from typing import Any, NamedTuple

import numpy as np

from prefetch._data import leaves, text, validate
from prefetch._data import tree as trees
from prefetch._data.errors import InputError
from prefetch._data.layout import Array
from prefetch._data.tree import Tree, UnsupportedValue

_ABSENT = "absent or None"


class _Text(NamedTuple):
    """A leaf that can't be stacked, such as a task's description. Only the newest is passed on."""

    value: Any


class Frame(NamedTuple):
    """A copy of one step's observation, since environments reuse their arrays."""

    tree: Tree
    values: list[Any]


class History:
    """The last `length` frames. Each change is one assignment, so Ctrl-C leaves it whole."""

    def __init__(self, length: int, batched: bool) -> None:
        self._length = validate.count("history", length)
        self._batched = batched
        self._frames: list[Frame] = []  # the oldest first
        self._step = 0  # that the newest frame is for

    def frame_of(self, obs: Any) -> Frame:
        try:
            tree, values = trees.flatten(obs, sample=True)
        except UnsupportedValue as problem:
            raise InputError(problem.describe("obs")) from None
        located = zip(values, trees.paths(tree), strict=True)
        frame = Frame(tree, [_copied(value, path) for value, path in located])
        if self._batched:
            _check_rows(frame, None)
        return frame

    def begin(self, frame: Frame) -> None:
        """Starts an episode, whose first frame stands in for the steps before it."""
        self._frames, self._step = [frame] * self._length, 0

    def record(self, frame: Frame, step: int, unstarted: Array) -> None:
        """Adds this step's frame, in place of any from an earlier attempt at the same step.

        For the environments in the mask `unstarted`, it is the first frame of an episode.
        """
        if unstarted.all():
            older = [frame] * (self._length - 1)
        else:
            older = self._frames[:-1] if step == self._step else self._frames[1:]
            if older:
                _check_alike(older[-1], frame)
            if unstarted.any():
                _check_rows(frame, len(unstarted))
                older = [_with_rows_of(frame, unstarted, old) for old in older]
        self._frames, self._step = [*older, frame], step

    def stacked(self) -> Any:
        """Returns one observation whose leaves have an axis of steps, after the rows if batched."""
        columns = zip(*(frame.values for frame in self._frames), strict=True)
        return trees.unflatten(self._frames[-1].tree, map(self._stack, columns))

    def _stack(self, column: tuple[Any, ...]) -> Any:
        newest, axis = column[-1], 1 if self._batched else 0
        if leaves.is_tensor(newest):
            torch = sys.modules["torch"]
            return torch.stack([torch.as_tensor(x).to(newest.device) for x in column], axis)
        return np.stack(column, axis) if _is_numeric(newest) else newest.value


def _copied(value: Any, path: trees.Path) -> Any:
    if leaves.is_tensor(value):
        return value.detach().clone()
    if isinstance(value, (str, bytes)) or (type(value) is np.ndarray and value.dtype.kind == "S"):
        return _Text(value)
    is_image = hasattr(value, "__array_interface__") and not hasattr(value, "__array__")
    try:
        if text.strings_in(value) is not None:
            return _Text(value)
        return leaves.inspect(np.asarray(value) if is_image else value)[1].copy()
    except UnsupportedValue as problem:
        where = trees.spell("obs", path)
        raise InputError(f"history can't keep {where}, which {problem.reason}") from None


def _check_rows(frame: Frame, rows: int | None) -> None:
    """Checks that every leaf has this many rows, or as many as the first if `rows` is `None`."""
    for path, shape in _shapes(frame).items():
        if isinstance(shape, tuple):
            rows = shape[0] if rows is None and shape else rows
            if shape[:1] != (rows,):
                raise InputError(
                    f"{trees.spell('obs', path)} has the shape {shape}, but with history and "
                    "batched=True each leaf needs a row for each environment"
                )


def _shapes(frame: Frame) -> dict[trees.Path, tuple[int, ...] | str]:
    shapes = [tuple(x.shape) if _is_numeric(x) else "text" for x in frame.values]
    return dict(zip(trees.paths(frame.tree), shapes, strict=True))


def _is_numeric(value: Any) -> bool:
    return type(value) is not _Text


def _check_alike(old: Frame, new: Frame) -> None:
    before, now = _shapes(old), _shapes(new)
    if before == now:
        return
    for path in (*before, *now):
        if (was := before.get(path, _ABSENT)) != (shape := now.get(path, _ABSENT)):
            raise InputError(
                f"history needs the same shapes all episode, but {trees.spell('obs', path)} was "
                f"{was} and is {shape}; leave it out, or call reset() first"
            )


def _with_rows_of(new: Frame, rows: Array, old: Frame) -> Frame:
    """Returns the old frame, with the new one's values in the rows of this mask."""

    def mixed(newer: Any, older: Any) -> Any:
        if not _is_numeric(newer):
            return older
        chosen = rows.reshape(-1, *[1] * (newer.ndim - 1))
        if not leaves.is_tensor(newer):
            return np.where(chosen, newer, older)
        torch = sys.modules["torch"]
        return newer.where(*(torch.as_tensor(x, device=newer.device) for x in (chosen, older)))

    return Frame(old.tree, list(map(mixed, new.values, old.values)))
