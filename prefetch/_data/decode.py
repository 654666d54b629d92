"""From a reply to the caller's result, in memory of its own.

`present(*arrays_of(...))` is the general way, and handles every result. `result_of` and
`outcomes_of` run for each call and each batch of a stream, so they make the commonest results
directly, with the same outcome.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from prefetch._data import leaves, text
from prefetch._data import tree as trees
from prefetch._data.layout import TEXT, Array, Layout, Leaf
from prefetch._data.messages import Part, Reply
from prefetch._data.rows import Rows, unpack_ragged
from prefetch._system.signals import reraise_interruption

_ndarray = np.ndarray

# The results by row, with `None` for each row that has an error; and those errors by row.
Outcomes = tuple[list[Any], dict[int, BaseException]]


class ResultFormat(msgspec.Struct, frozen=True, gc=False):
    """How the caller wants its result, which follows from how it gave its sample."""

    batched: bool = False  # with a leading axis of rows
    tensors: bool = False  # as torch tensors, not as NumPy arrays


# The encoder returns only these four, so the fast paths can recognise them with `is`.
SINGLE, BATCHED = ResultFormat(), ResultFormat(batched=True)
AS_TENSOR, AS_TENSORS = ResultFormat(tensors=True), ResultFormat(batched=True, tensors=True)


def result_of(reply: Reply | Part, result_format: ResultFormat) -> Any:
    """Returns a call's result, or raises the reply's error."""
    rows = reply.rows
    if rows is None or not (layout := rows.layout).fields:
        return present(*arrays_of(reply, result_format), result_format)

    if layout.bare:  # the result is one array
        shape, dtype = layout.bare
        if result_format is SINGLE and shape:
            return _ndarray(shape, dtype, rows.leaves[0]).copy()
        if result_format is BATCHED:
            return _ndarray((rows.count, *shape), dtype, rows.leaves[0]).copy()
    if result_format.batched:
        return present(*arrays_of(reply, result_format), result_format)

    # The result is one row of any structure. A NumPy leaf without axes becomes a scalar.
    values: list[Any] = []
    for (shape, dtype), data in zip(layout.fields, rows.leaves):  # noqa: B905 (a keyword is slow)
        array = _ndarray(shape, dtype, data)
        values.append(array.copy() if shape or result_format.tensors else array[()])
    if result_format.tensors:
        values = list(map(leaves.tensors().wrap, values))
    return layout.build(values)


def outcome_of(reply: Reply, result_format: ResultFormat) -> tuple[Any, Exception | None]:
    """Returns the result or the call's error. What a signal handler raises is still raised."""
    try:
        return result_of(reply, result_format), None
    except Exception as error:
        reraise_interruption(error)
        return None, error


def arrays_of(reply: Reply | Part, result_format: ResultFormat) -> tuple[Layout, list[Array]]:
    """Returns one new array for each leaf, in its storage dtype and with a leading axis of rows.

    Raises the reply's error if it has no rows.
    """
    if reply.rows is None:
        raise reply.fault.exception() if reply.fault else RuntimeError("the reply has no rows")
    return reply.rows.layout, [array.copy() for array in reply.rows.arrays()]


def present(
    layout: Layout, arrays: list[Array], result_format: ResultFormat, own_mappings: bool = False
) -> Any:
    """Builds the structure that users get, from arrays such as `arrays_of` returns.

    With `own_mappings`, a mapping that was also a dataclass gets its class back.
    """
    if layout.tree == trees.RAGGED:
        elements = [
            trees.unflatten(tree, iter(_values(described, own, result_format)), own_mappings)
            for tree, described, own in map(unpack_ragged, arrays[0])
        ]
        return elements if result_format.batched else elements[0]
    if layout.whole or not result_format.batched:
        arrays = [array[0, ...].copy() for array in arrays]
    values = _values(layout.leaves, arrays, result_format)
    if own_mappings:
        return trees.unflatten(layout.tree, iter(values), own_mappings=True)
    return layout.build(values)


def _values(
    described: Sequence[Leaf], arrays: list[Array], result_format: ResultFormat
) -> list[Any]:
    """Makes a tensor, an array, a NumPy scalar or text of each array."""
    values: list[Any] = []
    for array, (dtype, _) in zip(arrays, described, strict=True):
        if dtype == TEXT:
            values.append(text.shown(array))
        elif result_format.tensors:
            values.append(leaves.tensors().wrap(array, dtype))
        else:
            array = leaves.widen(array) if dtype == "bfloat16" else array
            values.append(array if array.ndim else array[()])
    return values


# ---- Replies in which each row is a sample of its own, for streams and `infer_many`


def part_with(reply: Reply, row: int) -> Part:
    """Returns the part of the reply that this row is in. A reply without parts counts as one."""
    if not reply.parts:
        return Part(0, reply.rows, reply.version, reply.fault)
    return reply.parts[bisect.bisect(reply.parts, row, key=lambda part: part.first) - 1]


def outcomes_of(reply: Reply, formats: Sequence[ResultFormat]) -> Outcomes:
    """Returns an outcome for each format: one row each, or all rows for a single batched format."""
    rows, first = reply.rows, formats[0]
    if rows and rows.layout.fields and not first.batched and formats.count(first) == len(formats):
        try:
            return _all_rows(rows, first), {}
        except MemoryError:  # there may be enough for some rows, so each is tried by itself
            pass
    results: list[Any] = []
    errors: dict[int, BaseException] = {}
    for row, result_format in enumerate(formats):
        part = part_with(reply, row)
        try:
            own = part.rows
            if own and not result_format.batched:
                own = own.slice(row - part.first, row - part.first + 1)
            results.append(result_of(Part(row, own, part.version, part.fault), result_format))
        except Exception as error:
            reraise_interruption(error)
            results.append(None)
            errors[row] = error
    return results, errors


def _all_rows(rows: Rows, result_format: ResultFormat) -> list[Any]:
    """Makes each row's result. An array, a flat dict or a flat tuple takes no Python call a row.

    They are copies and not views, or one that is kept would keep all the others alive.
    """
    layout = rows.layout
    columns: list[Any] = []
    for (shape, dtype), data in zip(layout.fields, rows.leaves):  # noqa: B905 (a keyword is slow)
        array = _ndarray((rows.count, *shape), dtype, data)
        if result_format.tensors:
            columns.append(map(leaves.tensors().wrap, map(np.array, array)))
        else:
            columns.append(map(_ndarray.copy, array) if shape else array)
    if layout.bare:
        return list(columns[0])
    values = zip(*columns, strict=True)
    if layout.flat_dict:
        return list(map(dict, map(zip, itertools.repeat(layout.tree.keys), values)))
    return list(values if layout.flat_tuple else map(layout.build, values))
